"""Finds the links of a signed-in page that are controls, which change state when requested.

The URL alone is classified by `urls.actions.may_change_state`. This module adds the signals that
only the markup has. It reads every link, which is too slow for an anonymous crawl.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from turbohtml import Token, TokenType, tokenize

from searchengine.extract.page import ParsedPage, mark_action_links
from searchengine.urls.actions import UrlParts, is_article, is_object_id, split_url
from searchengine.urls.command_words import is_command, is_noun, is_verb, is_view, split_words
from searchengine.urls.normalization import WEB_SCHEMES, resolve_hrefs

# Attributes with which a framework asks for confirmation or sends another method than GET.
_CONTROL_ATTRIBUTE = re.compile(r".*confirm.*|(?:data-)?hx-(?:post|put|patch|delete)")
_CONTROL_HANDLER = re.compile(r"confirm|\.submit\(", re.IGNORECASE)
_CALLED_FUNCTION = re.compile(r"\b(?!void\()(\w{1,40})\(")
_CONTROL_CLASS = re.compile(r"confirm|\b(?:btn|button|is)-(?:outline-)?danger\b", re.IGNORECASE)
_ICON_SOURCE = re.compile(r"icon|\.(?:gif|svg|ico)(?:\?|$)", re.IGNORECASE)
_ICON_FONT_CLASS = re.compile(r"material-(?:icons|symbols)")
_VIEW_ICON = re.compile(
    r"eye|view|visibility|show|open|details?|search|zoom|permalink|external|download|print|rss"
    r"|next|prev|previous|first|last|back|arrow|chevron|angle|caret"
)
_MAX_ICON_PIXELS = 32
_MIN_SLUG_WORDS = 3


@dataclass
class _Anchor:
    href: str
    attributes: dict[str, str]
    text: str = ""
    # Tooltips and alternative texts.
    titles: list[str] = field(default_factory=list)
    # The words in the classes and file names of the link and its children.
    icon_words: list[str] = field(default_factory=list)
    # The source of an image in it that is not known to be an icon.
    image_url: str = ""

    @property
    def is_icon(self) -> bool:
        """Return whether the link shows only an icon or a symbol."""
        return not (self.image_url or any(map(str.isalnum, self.text)))


def exclude_action_links(page: ParsedPage, html: str, base_url: str, charset: str) -> None:
    """Move the control links in `html` from `page.links` to `page.action_links`."""
    anchors = list(_parse_anchors(html))
    # Each record has a thumbnail of its own, so an image that repeats in many links is an icon.
    link_counts = Counter(
        image_url for image_url, _ in {(link.image_url, link.href) for link in anchors}
    )
    for anchor in anchors:
        if link_counts[anchor.image_url] > 1:
            anchor.image_url = ""
    urls = resolve_hrefs([anchor.href for anchor in anchors], base_url, charset)
    anchors_by_url: dict[str, list[_Anchor]] = defaultdict(list)
    for url, anchor in zip(urls, anchors, strict=True):
        if url.startswith(WEB_SCHEMES):
            anchors_by_url[url].append(anchor)
    controls = _find_row_controls(anchors_by_url)
    controls.update(url for url, group in anchors_by_url.items() if _is_control(url, group))
    mark_action_links(page, controls)


def _is_control(url: str, anchors: list[_Anchor]) -> bool:
    """Return whether `url` is a control, given all the `anchors` of one page that link to it."""
    is_command_link = (
        _has_control_markup(link) or _has_command_label(url, link) for link in anchors
    )
    if _is_resource(url):
        # A row's delete button often has the record's own URL, with a script that sends DELETE.
        # Another link to that URL shows that a GET only reads.
        return all(is_command_link)
    return any(is_command_link) or _is_ambiguous_icon(url, anchors)


def _is_resource(url: str) -> bool:
    """Return whether `url` has the form of a front page, a collection or one of its records."""
    parts = split_url(url)
    names = parts.names
    if parts.parameters or parts.is_script:
        # As in /article.php?id=5.
        return len(parts.parameters) == 1 and bool(names) and is_view(names[-1].lower())
    if _has_slug(parts):
        return True
    if len(names) > 1:
        return is_object_id(parts.segments[-1]) and is_noun(names[-1].lower())
    return not names or names[0] == parts.segments[0]


def _has_slug(parts: UrlParts) -> bool:
    """Return whether the path in `parts` ends in a title, as /news/5/some-long-title does."""
    name = parts.segments[-1] if parts.segments else ""
    return not parts.parameters and "-" in name and len(split_words(name)) >= _MIN_SLUG_WORDS


def _has_control_markup(anchor: _Anchor) -> bool:
    handler = anchor.attributes.get("onclick", "")
    return bool(
        any(map(_CONTROL_ATTRIBUTE.fullmatch, anchor.attributes))
        or _CONTROL_CLASS.search(anchor.attributes.get("class", ""))
        or _CONTROL_HANDLER.search(handler)
        or any(is_command(split_words(name)) for name in _CALLED_FUNCTION.findall(handler))
    )


def _has_command_label(url: str, anchor: _Anchor) -> bool:
    """Return whether the text or icon of `anchor` is a command, and not an article's title."""
    parts = split_url(url)
    has_target = parts.has_object_id or bool(parts.parameters)
    if _has_slug(parts) or (is_article(url) and not has_target):
        return False
    if anchor.is_icon and any(map(is_verb, anchor.icon_words)):
        return True
    for label in anchor.titles if anchor.is_icon else [anchor.text]:
        words = split_words(label)
        # "Reset password" may be the title of /kb/12, and "Cancel culture" that of any page.
        may_be_title = _is_resource(url) and (len(words) > 1 or not label.isascii())
        if not may_be_title and is_command(words, any_object=anchor.is_icon):
            return True
    return False


def _is_ambiguous_icon(url: str, anchors: list[_Anchor]) -> bool:
    """Return whether only icons link to the object at `url`, and none of them denotes a view."""
    if not all(anchor.is_icon for anchor in anchors):
        return False
    parts = split_url(url)
    words = split_words(parts.names[-1]) if parts.names else []
    is_view_url = words and all(map(is_view, words)) and not parts.parameters
    has_view_icon = any(
        _VIEW_ICON.fullmatch(word)
        for anchor in anchors
        for word in (*anchor.icon_words, *split_words(" ".join(anchor.titles)))
    )
    return parts.has_object_id and not (is_view_url or has_view_icon)


def _find_row_controls(anchors_by_url: dict[str, list[_Anchor]]) -> set[str]:
    """Return the URLs of the form /collection/ID/word that repeat for several ids.

    A word that follows every id is not a slug. Unless it is a noun, it is treated as an operation.
    """
    urls_by_operation: dict[tuple[str, ...], set[str]] = defaultdict(set)
    for url, anchors in anchors_by_url.items():
        segments = split_url(url).segments
        if len(segments) < 3 or not is_object_id(segments[-2]):
            continue
        word = segments[-1].lower()
        is_label = any(split_words(anchor.text) == [word] for anchor in anchors)
        if is_label and not is_noun(word) and not is_article(url):
            urls_by_operation[(*segments[:-2], word)].add(url)
    return {url for urls in urls_by_operation.values() if len(urls) > 1 for url in urls}


def _parse_anchors(html: str) -> Iterator[_Anchor]:
    """Yield the links of `html`. The tokenizer takes linear time on any markup."""
    anchor = None
    is_icon_name = False
    for token in tokenize(html):
        if token.tag == "a":
            if anchor:
                yield anchor
            anchor = None
            href = (token.attr("href") or "").strip()
            if token.type == TokenType.START_TAG and href and not href.startswith("#"):
                anchor = _Anchor(href, {name: value or "" for name, value in token.attrs or ()})
        if not anchor:
            continue
        if token.type == TokenType.START_TAG:
            _add_element_labels(anchor, token)
            # The text of an SVG title or of an icon font's element is not displayed as text.
            is_icon_font = bool(_ICON_FONT_CLASS.search(token.attr("class") or ""))
            is_icon_name = token.tag == "title" or is_icon_font
        elif token.type == TokenType.TEXT and is_icon_name:
            anchor.titles.append(token.data or "")
        elif token.type == TokenType.TEXT:
            anchor.text += token.data or ""
        else:
            is_icon_name = False
    if anchor:
        yield anchor


def _add_element_labels(anchor: _Anchor, token: Token) -> None:
    anchor.titles += filter(None, map(token.attr, ("title", "aria-label", "alt")))
    anchor.icon_words += split_words(token.attr("class") or "")
    if token.tag == "use":
        anchor.icon_words += split_words(token.attr("href") or token.attr("xlink:href") or "")
    elif token.tag == "img":
        source = token.attr("data-src") or token.attr("src") or ""
        file_words = split_words(source.rpartition("/")[2].partition(".")[0])
        width = token.attr("width") or ""
        is_small = width.isdecimal() and len(width) < 4 and int(width) <= _MAX_ICON_PIXELS
        if is_small or _ICON_SOURCE.search(source) or is_command(file_words):
            anchor.icon_words += file_words
        elif not is_command(split_words(token.attr("alt") or "")):
            anchor.image_url = source
