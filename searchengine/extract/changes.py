"""Compare the content of two versions of a page, position by position.

A page's content is a sequence of fields: its text blocks, the components of its link and media
URLs, and its metadata. A position is a token of a field, or a whole field. This module only finds
the positions that differ. `store.volatility` decides which of them may be ignored.
"""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from typing import NamedTuple

from turbohtml import Document, Element
from xxhash import xxh3_64_intdigest

from searchengine.extract.blocks import PageLayout
from searchengine.extract.dom import parse_html
from searchengine.extract.element_flags import combine_flags

# A larger page would delay the commit of its group, and might be parsed only in part.
_MAX_BYTES = 2 << 20
_MAX_TAGS = 30_000

# For each attribute, the elements on which it is content.
_URL_ATTRIBUTES = {
    "href": "a, area, base, link:is([rel~=canonical], [rel~=next], [rel~=prev], [rel~=alternate])",
    "src": "iframe, frame, embed, img, source, video, audio",
    "data-src": "img",
    "data": "object",
}
_TEXT_ATTRIBUTES = {
    "alt": "img",
    "content": "meta:not([name*=csrf i])",
    "datetime": "time",
    "lang": "html",
    "rel": "a",
    "srcset": "img, source",
    "value": "input:not([type=hidden i])",
}
# Elements whose text is content, although it is in no text block.
_TEXT_ELEMENTS = 'select, textarea, svg text, script[type*="ld+json" i]'
# Elements in which, as in the main text, every difference is a change.
_STRICT_ELEMENTS = "title, [data-nosnippet]"
_STRICT_ATTRIBUTE_ELEMENTS = "meta:is([name*=bot i], [name*=spider i], [name*=searchengine i])"
_MAIN_URL_ELEMENTS = (
    ":is(main, article, [role=main]) :is([href], [src], [data-src], [data])"
    ":not(:is(nav, aside, footer) *)"
)
_MAIN_FLAGS = combine_flags("main article")
_FOOTER_FLAGS = combine_flags("footer .footer")
_PERIPHERAL_FLAGS = combine_flags("nav aside .side") | _FOOTER_FLAGS

_URL = re.compile(r"((?:[^/?#]*//[^/?#]*)?)([^?#]*)(?:\?([^#]*))?(.*)", re.DOTALL)
# A number, timestamp or identifier is one token. Joining the tokens gives the text back.
_TOKEN = re.compile(
    r"(?:[A-Za-z0-9]|(?<=\d)[.,:/](?=\d)|(?<=\w)[-_+](?=\w)|(?<=\d) (?=\d\d?:\d\d))+"
    r"|[^\W_A-Za-z0-9]+|.",
    re.DOTALL,
)
_DIGIT = re.compile(r"\d")
# A printed date can change in two words. A field with more changed words has been rewritten.
_MAX_CHANGED_WORDS = 2


class ContentPosition(NamedTuple):
    """A token of a field that has `token_count` tokens. With a count of 0, the whole field."""

    field_id: int
    token_count: int = 0
    token_index: int = 0


class Difference(NamedTuple):
    """A position whose value differs between two versions.

    `context_hash` identifies the position together with the unchanged words of its field, so it
    is equal on the pages of one template. For a whole field, `margins` are the numbers of
    unchanged tokens at its start and end.
    """

    context_hash: int
    margins: tuple[int, int] = (0, 0)


@dataclass
class _Field:
    text: str
    is_strict: bool = False
    is_single_token: bool = False
    block_index: int | None = None

    @cached_property
    def tokens(self) -> list[str]:
        return [self.text] if self.is_single_token else _TOKEN.findall(self.text)


def hash_text(text: str) -> int:
    """Return a 63-bit hash of `text` that is the same in every process."""
    return xxh3_64_intdigest(text.encode(errors="surrogatepass")) >> 1


class PageContent:
    """The fields of one version of a page. A page over the size limits has none."""

    def __init__(self, body: bytes) -> None:
        self._body = body
        self.fields: dict[int, _Field] = {}
        self.is_oversized = len(body) > _MAX_BYTES or body.count(b"<") > _MAX_TAGS
        if not self.is_oversized:
            occurrences = Counter[str]()
            for name, field in _extract_fields(parse_html(body)):
                occurrences[name] += 1
                self.fields[hash_text(f"{name} {occurrences[name]}")] = field

    def get_value(self, position: ContentPosition) -> str | None:
        """Return the text at `position`, or None if the page has no such position."""
        if position.field_id not in self.fields:
            return None
        if not position.token_count:
            return self.fields[position.field_id].text
        tokens = self.fields[position.field_id].tokens
        return tokens[position.token_index] if len(tokens) == position.token_count else None

    def find_differences(self, other: PageContent) -> dict[ContentPosition, Difference] | None:
        """Return the positions at which `other` differs.

        Return None if the versions cannot be compared by position: a field was added, removed or
        moved, or a version is over the size limits.
        """
        if self.is_oversized or other.is_oversized or [*self.fields] != [*other.fields]:
            return None
        differences: dict[ContentPosition, Difference] = {}
        for field_id, field in self.fields.items():
            other_field = other.fields[field_id]
            if field.text != other_field.text:
                differences |= _compare_tokens(field_id, field.tokens, other_field.tokens)
        return differences

    def is_main_content(self, position: ContentPosition) -> bool:
        """Return whether `position` is in main text or a strict field, where any change counts."""
        field = self.fields[position.field_id]
        return field.is_strict or (
            field.block_index is not None and self._main_mask[field.block_index]
        )

    @cached_property
    def _main_mask(self) -> list[bool]:
        """Return, for each block, whether it is main text or is enclosed by the main text.

        The classifier drops some short lines, which a site's template may add back at extraction.
        """
        # Importing the classifier takes longer than a small crawl, which seldom needs it.
        from searchengine.extract.text import PageText

        page = PageText(self._body)
        indexes = [index for index, is_main in enumerate(page.main_mask) if is_main]
        span = range(indexes[0], indexes[-1]) if indexes else range(0)
        mask = []
        for index, block in enumerate(page.blocks):
            is_in_main = bool(block.container.inherited_flags & _MAIN_FLAGS)
            if block.container.flags & _FOOTER_FLAGS and not is_in_main:
                # On a page without prose, the classifier may select the footer.
                mask.append(False)
            else:
                is_peripheral = bool(block.container.inherited_flags & _PERIPHERAL_FLAGS)
                is_enclosed = (is_in_main or index in span) and not is_peripheral
                mask.append(page.main_mask[index] or is_enclosed)
        return mask


def _extract_fields(document: Document) -> Iterator[tuple[str, _Field]]:
    """Yield each field of `document` with a name for its kind and location."""
    main_elements = set(document.select(_MAIN_URL_ELEMENTS))
    for name, element, url in _select_attributes(document, _URL_ATTRIBUTES):
        yield from _split_url(name, url, is_in_main=element in main_elements)
    strict_elements = set(document.select(_STRICT_ATTRIBUTE_ELEMENTS))
    for name, element, text in _select_attributes(document, _TEXT_ATTRIBUTES):
        key = element.attr("name") or element.attr("property") if element.tag == "meta" else ""
        yield f"{name} {key}", _Field(text, is_strict=element in strict_elements)
    for element in document.select(_STRICT_ELEMENTS):
        yield f"strict {element.tag}", _Field(element.text, is_strict=True)
    for element in document.select(_TEXT_ELEMENTS):
        yield element.tag, _Field(element.text)

    # PageLayout removes the scripts from the document.
    scripts = [script.text for script in document.select("script")]
    layout = PageLayout(document)
    for index, (block, path_hash) in enumerate(
        zip(layout.blocks, layout.compute_path_hashes(), strict=True)
    ):
        yield f"block {path_hash}", _Field(block.text, block_index=index)
    if not layout.blocks:
        # The content of a page without text is in its scripts.
        yield from (("inline script", _Field(script)) for script in scripts)


def _select_attributes(
    document: Document, selectors: dict[str, str]
) -> Iterator[tuple[str, Element, str]]:
    """Yield a field name, the element and the value for each attribute in `selectors`."""
    for attribute, selector in selectors.items():
        for element in document.select(f":is({selector})[{attribute}]"):
            parent_tag = getattr(element.parent, "tag", "")
            yield f"{parent_tag} {element.tag} {attribute}", element, element.attr(attribute) or ""


def _split_url(name: str, url: str, *, is_in_main: bool) -> Iterator[tuple[str, _Field]]:
    """Yield a field for the origin, path, fragment and each query parameter of `url`."""
    origin, path, query, fragment = _URL.findall(url)[0]
    yield f"{name} origin", _Field(origin, is_single_token=True)
    yield f"{name} path", _Field(path, is_strict=is_in_main)
    if fragment:
        yield f"{name} fragment", _Field(fragment)
    for parameter in query.split("&") if query else ():
        key, separator, _ = parameter.rstrip("=").partition("=")
        yield f"{name} ?{key if separator else ''}", _Field(parameter, is_single_token=True)


def _compare_tokens(
    field_id: int, old: list[str], new: list[str]
) -> dict[ContentPosition, Difference]:
    """Return a difference for each changed token, or one for the field if its structure changed."""
    pairs = list(zip(old, new, strict=False))
    changed = {index: pair for index, pair in enumerate(pairs) if pair[0] != pair[1]}
    if len(old) == len(new) and _has_same_structure([*changed.values()]):
        words = [left for left, right in pairs if left == right and not _DIGIT.search(left)]
        words_hash = hash_text("".join(words))
        positions = (ContentPosition(field_id, len(new), index) for index in changed)
        return {
            position: Difference(hash_text(f"{tuple(position)} {words_hash}"))
            for position in positions
        }
    prefix = _get_common_prefix(old, new)
    suffix = _get_common_prefix(old[len(prefix) :][::-1], new[len(prefix) :][::-1])
    context_hash = hash_text(f"{field_id} {prefix} {suffix}")
    return {ContentPosition(field_id): Difference(context_hash, (len(prefix), len(suffix)))}


def _get_common_prefix(old: list[str], new: list[str]) -> list[str]:
    pairs = takewhile(lambda pair: pair[0] == pair[1], zip(old, new, strict=False))
    return [token for token, _ in pairs]


def _has_same_structure(changed_pairs: list[tuple[str, str]]) -> bool:
    """Return whether `changed_pairs` has few words, and no number became a word or the reverse."""
    word_count = 0
    for pair in changed_pairs:
        if not all(map(_DIGIT.search, pair)):
            word_count += 1
            if any(_DIGIT.search(token) and not any(map(str.isalpha, token)) for token in pair):
                return False
    return word_count <= _MAX_CHANGED_WORDS
