"""Parses HTML into a DOM tree as a browser does, and normalizes the text of its nodes."""

import re
import time
import unicodedata

from turbohtml import Document, IncrementalParser, parse

# The Han, kana and Hangul ranges, for use in a regex character class.
CJK_RANGES = (
    "\u3007\u3041-\u3096\u30a1-\u30fa\u30fc\u3400-\u4dbf\u4e00-\u9fff\uac00-\ud7a3"
    "\U00020000-\U0002a6df\U0002a700-\U0002ebe0\U00030000-\U0003134a"
)
PARSE_TIMEOUT_SECONDS = 10.0
MAX_TAGS = 2_000_000
# A body of this size can reach no limit of the extractor. It is parsed in one call, which takes
# half as long as parsing in chunks.
SMALL_BODY_BYTES = 2 << 20
_CHUNK_BYTES = 512 << 10

# An HTML parser treats these XHTML tags as unclosed, so they would enclose the rest of the page.
_SELF_CLOSING_TAG = re.compile(rb"<(script|title|style|textarea|iframe|a)\b([^<>]*)/>")
_COMBINING_MARK = re.compile("[\u0300-\u036f\u3099\u309a]")
_COMBINING_SEQUENCE = re.compile(f".{_COMBINING_MARK.pattern}{{1,4}}")
# Hangul is excluded: Korean separates words with spaces, so its line breaks count as spaces.
_UNSPACED_RANGES = CJK_RANGES.replace("\uac00-\ud7a3", "") + "\u3001-\u301f\uff01-\uff1f"
_WRAPPED_LINE = re.compile(f"\n(?<=[{_UNSPACED_RANGES}]\n)[ \t]*(?=[{_UNSPACED_RANGES}])")
_ZERO_WIDTH_CHARACTER = re.compile("[\xad\u200b\ufeff]")


def parse_html(body: bytes) -> Document:
    """Return the tree of the UTF-8 `body`, as far as `parse_html_within_limits` reads it."""
    return parse_html_within_limits(body)[0]


def parse_html_within_limits(body: bytes) -> tuple[Document, bool]:
    """Return the tree of the UTF-8 `body`, and whether the timeout or MAX_TAGS truncated it."""
    if b"<?xml" in body[:100]:
        body = _SELF_CLOSING_TAG.sub(rb"<\1\2></\1>", body)
    if len(body) <= SMALL_BODY_BYTES:
        return parse(body, encoding="utf-8", positions=False), False
    parser = IncrementalParser(positions=False)
    tag_count = 0
    deadline = time.thread_time() + PARSE_TIMEOUT_SECONDS
    for offset in range(0, len(body), _CHUNK_BYTES):
        if tag_count > MAX_TAGS or (offset and time.thread_time() > deadline):
            return parser.close(), True
        chunk = body[offset : offset + _CHUNK_BYTES]
        parser.feed(chunk)
        tag_count += chunk.count(b"<")
    return parser.close(), False


def compose_accents(text: str) -> str:
    if not _COMBINING_MARK.search(text):
        return text
    # Normalizing the whole text would take quadratic time on a long run of combining marks.
    return _COMBINING_SEQUENCE.sub(lambda match: unicodedata.normalize("NFC", match[0]), text)


def normalize_text(text: str) -> str:
    """Return `text` with normalized characters and each run of whitespace as a single space."""
    return " ".join((text if text.isascii() else normalize_characters(text)).split())


def normalize_characters(text: str) -> str:
    """Compose accents in `text`, and remove zero-width characters and line wraps in CJK text."""
    return compose_accents(_ZERO_WIDTH_CHARACTER.sub("", _WRAPPED_LINE.sub("", text)))
