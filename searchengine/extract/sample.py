"""Reduces a page to a set of text runs, so that two pages can be compared for new content."""

import re
from typing import NamedTuple
from urllib.parse import unquote_plus

from frostwork import Page
from xxhash import xxh3_64_intdigest

from searchengine.extract.scan import run_query

_SAMPLE_QUERY = (
    Page()
    .field_all("texts", ":not(script, style)::text")
    .field_all("images", "img::attr(src)")
    .field_all("hrefs", "a::attr(href)")
)
# Times of day, page generation times and hashes.
_NOISE = re.compile(
    r"\d\d?:\d\d(?::\d\d)?|\d\.\d+ ?(?:s|ms|sec\w*|秒)\b|\b(?=\d*[a-f])(?=[a-f]*\d)[0-9a-f]{7,}\b"
)
_DIGIT = re.compile("[0-9]")
_WORD = re.compile(r"[^\W\d_]+")
_CALENDAR_WORDS = """january february march april may june july august september october november
    december jan feb mar apr jun jul aug sep oct nov dec monday tuesday wednesday thursday friday
    saturday sunday mon tue wed thu fri sat sun""".split()  # noqa: SIM905
# It is applied to a lower-case title, since re.IGNORECASE makes the search several times as slow.
_NOT_FOUND = re.compile(
    b"not (?:be )?found|(?:does not|doesn.t) exist|404 error|error 404|"
    + b"|".join(
        re.escape(words.encode(charset).lower())
        for words in ("不存在", "找不到", "未找到", "没有找到", "404页面", "404错误")
        for charset in ("utf-8", "gbk")
    )
)
_TITLE = re.compile(rb"<(?:title|TITLE)[^>]*>([^<]{0,300})")
_TITLE_SEARCH_BYTES = 8192


class PageSample(NamedTuple):
    """The content of a page, in a form that can be compared with another page's."""

    # The text runs without their volatile parts, and the image URLs.
    texts: frozenset[str]
    image_urls: frozenset[str]
    hrefs: list[str]
    # The words of the page's URL, and the names of months and weekdays.
    ignored_words: set[str]

    def get_significant_words(self, text: str) -> str:
        """Return the words of `text` without numbers and `ignored_words`; "" for an image URL."""
        if text in self.image_urls:
            return ""
        words = _WORD.findall(text.lower())
        return " ".join([word for word in words if word not in self.ignored_words])


def extract_sample(body: bytes, url: str, encoding: str) -> PageSample:
    fields = run_query(_SAMPLE_QUERY, body, encoding)
    texts = {*map(str.strip, fields.value("texts"))}
    texts_with_digits = {*filter(_DIGIT.search, texts)}
    texts = texts - texts_with_digits | {_NOISE.sub("", text) for text in texts_with_digits}
    ignored_words = {*_WORD.findall(f"{url} {unquote_plus(url)}".lower()), *_CALENDAR_WORDS}
    image_urls = frozenset(source.partition("?")[0][:300] for source in fields.value("images"))
    return PageSample(image_urls | texts, image_urls, fields.value("hrefs"), ignored_words)


def compute_fingerprint(texts: frozenset[str]) -> int:
    """Return a 52-bit hash of `texts`, which is stable across processes and exact in JSON."""
    return xxh3_64_intdigest("\0".join(sorted(texts)).encode(errors="replace")) >> 12


def find_raw_title(body: bytes) -> bytes:
    """Return the undecoded title from the start of `body`, without parsing the page."""
    match = _TITLE.search(body, 0, _TITLE_SEARCH_BYTES)
    return match[1] if match else b""


def has_not_found_title(body: bytes) -> bool:
    return bool(_NOT_FOUND.search(find_raw_title(body).lower()))
