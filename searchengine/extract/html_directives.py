"""Reads the display directives that a stored page declares in its own HTML."""

import re

from turbohtml import Text

from searchengine.extract.directives import parse_directives, select_display_directives
from searchengine.extract.dom import parse_html, parse_html_within_limits
from searchengine.extract.page import ParseOptions

DATA_NOSNIPPET = "data-nosnippet"
# Most pages have none of these and are not parsed. "max-snippet:-1" restricts nothing.
_KEYWORDS = re.compile(rb"nosnippet|max-snippet(?!:-1)|unavailable.after")
_PRODUCT_TOKEN = ParseOptions().product_token


def read_html_directives(body: bytes) -> set[str]:
    """Return the display directives of the meta tags in the UTF-8 `body`.

    The result includes DATA_NOSNIPPET if an element has that attribute, or may have it past the
    parser's limits.
    """
    lowered = body.lower()
    if not ((b"snippet" in lowered or b"unavailable" in lowered) and _KEYWORDS.search(lowered)):
        return set()
    document, is_truncated = parse_html_within_limits(body)
    metas = [
        (meta.attr("name") or "", meta.attr("content") or "")
        for meta in document.select("meta[name]")
    ]
    directives = select_display_directives(parse_directives(metas, [], _PRODUCT_TOKEN))
    if is_truncated or document.select_one(f"[{DATA_NOSNIPPET}]") is not None:
        directives.add(DATA_NOSNIPPET)
    return directives


def has_header_only_directives(body: bytes, stored_directives: str) -> bool:
    """Return whether `stored_directives` has a display directive that `body` does not state."""
    return bool(select_display_directives(stored_directives.split()) - read_html_directives(body))


def remove_nosnippet_content(body: bytes) -> bytes:
    """Return the UTF-8 `body` without the content of its `data-nosnippet` elements."""
    document = parse_html(body)
    for element in document.select(f"[{DATA_NOSNIPPET}]:not(html), html[{DATA_NOSNIPPET}] > body"):
        if element.tag in ("img", "meta"):
            element.attrs.clear()
        else:
            element.clear()
            # The space keeps the words on either side apart.
            element.append(Text(" "))
    return document.serialize().encode()
