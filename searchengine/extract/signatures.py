"""Signatures that show whether two responses are nearly the same short page."""

import re
from dataclasses import dataclass, field
from urllib.parse import quote, unquote

from frostwork import Page
from xxhash import xxh32_intdigest

from searchengine.extract import challenge_markers
from searchengine.extract.app_shell import count_text_bytes
from searchengine.extract.scan import run_query
from searchengine.urls.normalization import get_path_and_query

_SIGNATURE_QUERY = (
    Page()
    .field_all("texts", ":not(script, style, a, option)::text")
    .field_all("nested_link_texts", "a *::text")
    .field_all("headings", "title::text, h1 ::text, h2 ::text")
    .field_all("targets", "a::attr(href), img::attr(src), script::attr(src)")
    .field_all("input_types", "input::attr(type)")
)
# Limits in UTF-8 bytes outside links: for a short page, and for a page that is a single message.
_MAX_TEXT_BYTES = 3000
_MESSAGE_BYTES = 150
_MAX_HEADING_BYTES = 60
_BUCKET_COUNT = 16
_MAX_DIFFERENT_BUCKETS = 4
_TOKEN = re.compile(r"[0-9A-Za-z][0-9A-Za-z_-]*(?:[.:][0-9]+)*|[^\W0-9A-Za-z_]+")
_URL_TOKEN = re.compile(r"[0-9]+|[^\W0-9_]+")
_DIGIT = re.compile("[0-9]")
_IDENTIFIER = re.compile(r"(?<![\w-])(?=[\w-]{0,200}[0-9])[\w-]{6,}", re.ASCII)


@dataclass(slots=True)
class Signature:
    """A summary of a response that ignores its own URL, numbers and identifiers.

    It is stored in the host's state.
    """

    status: int = 0
    # The hashes of its words, XORed by bucket, so replacing a word changes at most two buckets.
    word_buckets: list[int] = field(default_factory=list)
    # Hashes of the URLs that it references, of the words and numbers that it shares with its own
    # URL, and of the identifiers in its text, such as a request id. An empty set hashes to 0.
    targets_hash: int = 0
    url_words_hash: int = 0
    identifiers_hash: int = 0
    # Whether it has a marker of a challenge page, and whether that marker is its main content.
    has_marker: bool = False
    has_prominent_marker: bool = False

    def matches(self, other: Signature) -> bool:
        """Return whether `other` is the same page, apart from identifiers and at most two words."""
        if (self.status, self.targets_hash) != (other.status, other.targets_hash):
            return False
        if self.url_words_hash and other.url_words_hash not in (0, self.url_words_hash):
            return False  # As "Story 3" at /story/3 and "Story 4" at /story/4.
        if len(self.word_buckets) != len(other.word_buckets):
            return False
        pairs = list(zip(self.word_buckets, other.word_buckets, strict=True))
        different_count = sum(left != right for left, right in pairs)
        shared_count = sum(left == right != 0 for left, right in pairs)
        return different_count <= min(_MAX_DIFFERENT_BUCKETS, shared_count / 2)


def compute_signature(body: bytes, encoding: str, url: str, status: int = 200) -> Signature | None:
    """Return the signature of the page `body`, or None if it cannot be a challenge page.

    Such a page has a long text without a marker, has a password field, or has no words other than
    its own `url`.
    """
    fields = run_query(_SIGNATURE_QUERY, body, encoding)
    link_texts = set(fields.value("nested_link_texts"))
    text = " ".join(run for run in fields.value("texts") if run not in link_texts)
    is_short = count_text_bytes(text) <= _MAX_TEXT_BYTES
    has_marker = challenge_markers.has_text_marker(text)
    if not (is_short or has_marker):
        return None
    if "password" in map(str.lower, fields.value("input_types")):
        return None
    own_text = _remove_url(text, url)
    tokens = set(_TOKEN.findall(own_text))
    words = {token for token in tokens if not _DIGIT.search(token)}
    if not words and text.strip():
        return None
    url_words = tokens & set(_URL_TOKEN.findall(unquote(get_path_and_query(url))))
    headings = (
        run for run in fields.value("headings") if count_text_bytes(run) <= _MAX_HEADING_BYTES
    )
    has_prominent_marker = (
        (has_marker and count_text_bytes(own_text) <= _MESSAGE_BYTES)
        or any(map(challenge_markers.has_heading_marker, headings))
        or challenge_markers.has_markup_marker(body)
    )
    # A long page may be a message inside a large template, or an article that quotes the marker.
    has_prominent_marker &= is_short
    has_marker = has_prominent_marker or (has_marker and is_short)
    # The links around a marked message may rotate, as does the image of a CAPTCHA.
    targets = [] if has_marker else fields.value("targets")
    return Signature(
        status=status,
        word_buckets=_fill_buckets(words),
        targets_hash=_hash_targets(
            [target for target in targets if "captcha" not in target.lower()], url
        ),
        url_words_hash=_hash_set(url_words),
        identifiers_hash=_hash_set(set(filter(_IDENTIFIER.fullmatch, tokens))),
        has_marker=has_marker,
        has_prominent_marker=has_prominent_marker,
    )


def make_redirect_signature(url: str, status: int, target: str) -> Signature:
    target_page = target.partition("?")[0]
    # A word that the source has too, as in /captcha -> /captcha/, is not a marker.
    new_words = set(_URL_TOKEN.findall(target_page)) - set(_URL_TOKEN.findall(url))
    has_prominent_marker = any(map(challenge_markers.PROMINENT_TARGET_MARKER.search, new_words))
    has_marker = has_prominent_marker or any(map(challenge_markers.TARGET_MARKER.search, new_words))
    return Signature(
        status=status,
        targets_hash=_hash_targets([target_page if has_marker else target], url),
        has_marker=has_marker,
        has_prominent_marker=has_prominent_marker,
    )


def _remove_url(text: str, url: str) -> str:
    """Return `text` without the occurrences of `url` or its path, encoded or decoded."""
    path = get_path_and_query(url)
    for part in (url, url.partition("://")[2], path) if path != "/" else (url,):
        for variant in (part, unquote(part), quote(part, safe="")):
            text = text.replace(variant, " ")
    return text


def _hash_targets(targets: list[str], url: str) -> int:
    """Hash the link `targets` without the identifiers and `url` in their queries."""
    parts = (target.partition("?") for target in targets)
    return _hash_set(
        {f"{page}?{_IDENTIFIER.sub('', _remove_url(query, url))}" for page, _, query in parts}
    )


def _hash_set(texts: set[str]) -> int:
    return xxh32_intdigest("\0".join(sorted(texts)).encode(errors="replace")) if texts else 0


def _fill_buckets(words: set[str]) -> list[int]:
    buckets = [0] * _BUCKET_COUNT
    for word in words:
        digest = xxh32_intdigest(word.encode(errors="replace"))
        buckets[digest % _BUCKET_COUNT] ^= digest >> 16
    return buckets
