"""Loads real pages, and rewrites their links to point into a test web."""

import lzma
import os
import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from random import Random

import orjson

from searchengine.extract.challenge_markers import has_markup_marker

# The environment variable with the path of a *.jsonl.xz file, or of a directory of such files.
# Each line has one page in the key "html".
PAGES_VARIABLE = "BENCH_PAGES"
_MAX_BLOCK_PAGE_BYTES = 32 << 10
_LINK_PATTERN = re.compile(
    rb"""(<(?:a|area)\b[^<>]*?\shref\s*=\s*)("[^"<>]*"|'[^'<>]*'|[^\s"'<>\\]+)""", re.IGNORECASE
)
_PATH_STRING_PATTERN = re.compile(rb"""(?<=["'])(?:\\?/[\w-]+)++\\?/?(?:\.html?)?(?=\\?["'])""")
_NON_NAVIGATING_PATTERN = re.compile(rb"""["']?\s*(?:#|javascript:|mailto:|tel:)""", re.IGNORECASE)
# Tags that would lead a crawler out of the test web, or that only some of the crawlers obey.
_CRAWL_DIRECTIVE_PATTERN = re.compile(
    rb"<base\b[^<>]*>|<meta\b[^<>]*(?:robots|refresh)[^<>]*>|<i?frame\b[^<>]*>"
    rb"""|<link\b[^<>]*rel=["']?(?:next|prev|alternate)[^<>]*>""",
    re.IGNORECASE,
)


class UnavailableError(Exception):
    """A program or data set that the benchmark needs is not installed."""


@cache
def load_real_pages() -> list[bytes]:
    """Return the pages that ``BENCH_PAGES`` names, shuffled reproducibly to mix their sources."""
    location = os.environ.get(PAGES_VARIABLE)
    if not location:
        raise UnavailableError(f"the environment variable {PAGES_VARIABLE} is not set")
    root = Path(location)
    paths = sorted(root.glob("*.jsonl.xz")) if root.is_dir() else [root]
    pages = []
    for path in paths:
        with lzma.open(path) as lines:
            pages += [orjson.loads(line)["html"].encode() for line in lines]
    # A saved block page is not content. A crawl would spend its last 30 s waiting to retry it.
    pages = [page for page in pages if not _is_block_page(page)]
    if not pages:
        raise UnavailableError(f"{PAGES_VARIABLE}={location} contains no pages")
    Random(0).shuffle(pages)
    return pages


def _is_block_page(html: bytes) -> bool:
    return len(html) <= _MAX_BLOCK_PAGE_BYTES and has_markup_marker(html)


def _get_link_path(link: bytes) -> bytes:
    """Return ``link`` without its quotes, backslashes and origin. A bare origin is kept."""
    return re.sub(rb"^(?:https?:)?//[^/]*(?=/.)", b"", link.strip(b"\"'").replace(b"\\", b""))


class PageTemplate:
    """A real page whose link targets can be replaced.

    A rendered page has as many links as the original. Links that shared a target still share one,
    and so do the string literals in scripts that contained that target's path.
    """

    def __init__(self, html: bytes) -> None:
        html = _CRAWL_DIRECTIVE_PATTERN.sub(b"", html)
        # wget2 would fetch the images that styles refer to, and it crashes on some of those styles.
        html = html.replace(b"url(", b"uri(").replace(b"@import", b"@impart")
        target_indexes: dict[bytes, int] = {}
        # Maps a span of the HTML to the index of its target and the format of its replacement.
        replacements: dict[tuple[int, int], tuple[int, bytes]] = {}
        for link in _LINK_PATTERN.finditer(html):
            if not _NON_NAVIGATING_PATTERN.match(link[2]):
                index = target_indexes.setdefault(_get_link_path(link[2]), len(target_indexes))
                replacements[link.span(2)] = (index, b'"%s"')
        for literal in _PATH_STRING_PATTERN.finditer(html):
            path = _get_link_path(literal[0])
            if path in target_indexes:
                replacements.setdefault(literal.span(), (target_indexes[path], b"%s"))
        # Each segment is the unchanged HTML before a replacement, followed by that replacement.
        self._segments: list[tuple[bytes, int, bytes]] = []
        offset = 0
        for (start, end), (index, href_format) in sorted(replacements.items()):
            if start >= offset:
                self._segments.append((html[offset:start], index, href_format))
                offset = end
        self._tail = html[offset:]
        self.link_count = len(target_indexes)

    def render_html(self, name: str, hrefs: Sequence[str], required_hrefs: Sequence[str]) -> bytes:
        """Return the page with its ``link_count`` distinct targets replaced by ``hrefs``.

        ``name`` makes the page unique. It and the links to ``required_hrefs`` are inserted at the
        start of the body, where every crawler finds them.
        """
        html = b"".join(
            prefix + href_format % hrefs[index].encode()
            for prefix, index, href_format in self._segments
        )
        html += self._tail
        body_offset = re.search(rb"<body\b[^<>]*>|\Z", html, re.IGNORECASE).end()
        required_links = "".join(f'<a href="{href}"></a>' for href in required_hrefs)
        return html[:body_offset] + f"<p>{name}{required_links}</p>".encode() + html[body_offset:]


@cache
def load_page_template(index: int) -> PageTemplate:
    return PageTemplate(load_real_pages()[index])
