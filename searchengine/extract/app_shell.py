"""Measures how much content a page has before its scripts run.

An app shell is a page that has no content until a browser renders it.
"""

import re
from enum import Enum
from typing import NamedTuple

from frostwork import Page
from turbohtml import Document
from xxhash import xxh32_hexdigest

from searchengine.extract.dom import parse_html
from searchengine.extract.scan import run_query

# The name of the meta tag that marks a page as rendered by the browser.
RENDERED_META_NAME = "searchengine:rendered"
# Matches a URL on a host that serves only analytics or advertising scripts.
TRACKER_URL = re.compile(
    r"//(?:[\w-]+\.)*(?:google-analytics\.com|googletagmanager\.com|googlesyndication\.com"
    r"|googletagservices\.com|doubleclick\.net|facebook\.net|hotjar\.com|clarity\.ms|sentry\.io"
    r"|cloudflareinsights\.com|scorecardresearch\.com|hm\.baidu\.com|cnzz\.com|umeng\.com|51\.la)/"
)

_PROFILE_QUERY = (
    Page()
    .field_all("texts", ":not(script, style, title)::text")
    .field_all("hidden_texts", ":is(noscript, template, svg) ::text")
    .field_all("link_texts", "a ::text")
    .field_all("hrefs", "a::attr(href)")
    .many("scripts", "script", {"src": "./@src", "type": "./@type", "text": "::text"})
)
_SCRIPT_TAG = re.compile(rb"<(?:script|SCRIPT)")
_EXECUTABLE_SCRIPT_TYPE = re.compile(r"|module|.*(?:java|ecma)script.*|text/babel", re.IGNORECASE)
# An inline script without any of these cannot add content to its page.
_DOM_MUTATION = re.compile(
    r"HTML|[wW]rite|append|insert|replaceCh|textContent|innerText|create[A-Z]|fetch|XMLHttp|ajax"
    r"|import|\.(?:html|text|load|get\w*)\(|mount|render|Vue|eval|Worker|location|customElements"
    r"|prepend|replaceWith|nodeValue|outerText|attachShadow|axios|\.(?:after|before|post)\("
)
_EMPTY_MOUNT_POINT = re.compile(
    rb"""id=["']?(?:app|root|main|content|__next|__nuxt|q-app|svelte)["']?(?: [^<>]{0,200})?>"""
    rb"""\s*(?:(?:[Ll]oading|[Pp]lease wait)[^<]{0,20})?</(?:div|main|section)"""
)
_EMPTY_CONTAINER = re.compile(
    rb"""id=["']?([\w-]{1,40}+)[^<>]{0,200}+>\s*+(?:[Ll]oading[^<]{0,20})?</(?:div|section|ul|tbody)"""
)
_HASH_ROUTE = re.compile(r"\.?/?#(?:!?/|!)\w")
_WORD = re.compile(r"[^\W\d_]+")
_VERSION = re.compile(r"\?.*|[0-9a-f]{6,}|\d+")
# Limits on the visible text outside links, as `count_text_bytes` measures it.
_BLANK_TEXT_BYTES = 12
_SHELL_TEXT_BYTES = 60
_THIN_TEXT_BYTES = 500
# Longer hidden text is content served for crawlers, and not an "enable JavaScript" notice.
_MAX_NOTICE_BYTES = 800
MAX_SHELL_LINKS = 3
# The limits for a shell that has a static menu beside an empty mount point.
_MAX_MENU_SHELL_LINKS = 40
_MAX_MENU_SHELL_BYTES = 64 << 10


_BOILERPLATE_SELECTOR = (
    "head, script, style, noscript, template, svg, nav, header, footer, aside, button, select,"
    " div#footer, div.footer, div#header, div.header, [hidden]"
)
_CONTAINER_SELECTOR = ":is(div, section, ul, ol, tbody, p)[id], main, article"
_STATUS_TEXT = re.compile(
    r"\W*(?:loading|please wait|(?:failed|unable) to|could ?n.t load|(?:\w+ )?error\b"
    r"|something went wrong|\w{0,4}(?:加载|載入|请稍|失败))",
    re.IGNORECASE,
)
# Lengths of text in bytes: a heading, a short paragraph, and an article.
_HEADING_BYTES = 60
_PARAGRAPH_BYTES = 200
_ARTICLE_BYTES = 500


class ContentLevel(Enum):
    SHELL = "shell"
    # The page has little text outside links, or has an empty mount point of a framework.
    THIN = "thin"
    FULL = "full"


class PageProfile(NamedTuple):
    """The properties of a page's HTML that decide whether rendering it is useful."""

    content_level: ContentLevel
    # A hash that is equal for pages with the same scripts and the same empty containers. It is
    # empty if no script can change the content.
    script_signature: str
    # Whether a script that can change the content is loaded from a file.
    has_external_scripts: bool
    words: frozenset[str]
    hrefs: frozenset[str]
    # Whether the page has no links, and no more text than "Loading...".
    is_blank: bool = False

    @property
    def has_route_links(self) -> bool:
        return bool(self.script_signature) and any(map(_HASH_ROUTE.match, self.hrefs))

    def loses_content_in(self, rendered: PageProfile) -> bool:
        """Return whether `rendered` has lost more than half of this page's words.

        That happens when a script clears the page and then fails to fill it.
        """
        is_shell = self.content_level is ContentLevel.SHELL
        return not is_shell and 2 * len(rendered.words) + 20 < len(self.words)


def has_scripts(body: bytes) -> bool:
    return bool(_SCRIPT_TAG.search(body))


def may_be_app_shell(body: bytes, link_count: int) -> bool:
    """Return whether `body` could be an app shell, by a check that is fast enough for all pages."""
    if link_count <= MAX_SHELL_LINKS:
        return has_scripts(body)
    return (
        link_count <= _MAX_MENU_SHELL_LINKS
        and len(body) < _MAX_MENU_SHELL_BYTES
        and bool(_EMPTY_MOUNT_POINT.search(body))
    )


def compute_page_profile(body: bytes, encoding: str) -> PageProfile:
    fields = run_query(_PROFILE_QUERY, body, encoding)
    total_bytes, hidden_bytes, link_bytes = (
        count_text_bytes("".join(fields.value(name)))
        for name in ("texts", "hidden_texts", "link_texts")
    )
    text_bytes = total_bytes - min(hidden_bytes, _MAX_NOTICE_BYTES) - link_bytes
    hrefs = frozenset(fields.value("hrefs"))
    if _EMPTY_MOUNT_POINT.search(body):
        level = ContentLevel.SHELL if text_bytes < 3 * _SHELL_TEXT_BYTES else ContentLevel.THIN
    elif text_bytes < _SHELL_TEXT_BYTES and len(hrefs) <= MAX_SHELL_LINKS:
        level = ContentLevel.SHELL
    else:
        level = ContentLevel.THIN if text_bytes < _THIN_TEXT_BYTES else ContentLevel.FULL
    scripts = [(_identify_script(script), script["src"]) for script in fields.value("scripts")]
    names = sorted({name for name, _ in scripts if name})
    if names:
        container_ids = map(bytes.decode, _EMPTY_CONTAINER.findall(body))
        names += sorted({_VERSION.sub("", container_id) for container_id in container_ids})
    return PageProfile(
        content_level=level,
        script_signature=xxh32_hexdigest(" ".join(names).encode(errors="replace")) if names else "",
        has_external_scripts=any(name and source for name, source in scripts),
        words=frozenset(_WORD.findall(" ".join(fields.value("texts")))),
        hrefs=hrefs,
        is_blank=text_bytes <= _BLANK_TEXT_BYTES and not hrefs,
    )


def count_text_bytes(text: str) -> int:
    """Return the UTF-8 size of `text` without whitespace, so a Han character counts as three."""
    return len("".join(text.split()).encode(errors="replace"))


def _identify_script(script: dict[str, str | None]) -> str:
    """Return a version-independent name for `script`, or "" if it cannot change the content."""
    source = script["src"] or ""
    is_executable = _EXECUTABLE_SCRIPT_TYPE.fullmatch((script["type"] or "").strip())
    if not is_executable or TRACKER_URL.search(source):
        return ""
    if source:
        return _VERSION.sub("", source.rpartition("/")[2]) or "script"
    code = script["text"] or ""
    is_tracker = len(code) < 1000 and TRACKER_URL.search(code.replace("www.google", "//google"))
    return "" if is_tracker else " ".join(sorted({*_DOM_MUTATION.findall(code)}))


def lacks_content(rendered_body: bytes, served_body: bytes) -> bool:
    """Return whether `rendered_body` has too little text outside its navigation to be complete.

    A loading or error message, or a container that `served_body` leaves for scripts to fill,
    raises the amount of text that is required. Both bodies are UTF-8.
    """
    document = parse_html(rendered_body).remove(_BOILERPLATE_SELECTOR)
    links = document.select("a[href]")
    length = count_text_bytes(document.text) - sum(count_text_bytes(link.text) for link in links)
    if length >= _ARTICLE_BYTES:
        return False
    if any(map(_STATUS_TEXT.match, document.stripped_strings)):
        return True
    if length >= _PARAGRAPH_BYTES:
        return False
    if _has_empty_container(document):
        return True
    if length >= _HEADING_BYTES:
        return False
    # A list of links is content, unless it may be a menu that a script rendered.
    return len(links) <= MAX_SHELL_LINKS or _has_empty_container(
        parse_html(served_body).remove(_BOILERPLATE_SELECTOR)
    )


def _has_empty_container(document: Document) -> bool:
    return any(not element.text.strip() for element in document.select(_CONTAINER_SELECTOR))
