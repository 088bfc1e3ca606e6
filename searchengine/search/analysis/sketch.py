"""MinHash fingerprints of pages, and the comparison that detects near duplicates."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from searchengine.extract.titles import split_title
from searchengine.search.analysis.terms import (
    compute_heading_key,
    compute_heading_keys,
    encode_alphanumerics,
)
from searchengine.urls.normalization import get_host

if TYPE_CHECKING:
    from searchengine.extract.text import PageText

# About five Chinese characters, or three English words.
_SHINGLE_BYTES = 16
_MIN_TEXT_BYTES = 120
_BIN_COUNT = 256
_BAND_COUNT = 12
_BINS_PER_BAND = 3
_BIN_STARTS = np.arange(_BIN_COUNT, dtype=np.uint64) << np.uint64(56)
_HASH_MULTIPLIERS = np.uint64(0x9E3779B97F4A7C15), np.uint64(0xC2B2AE3D27D4EB4F)

# The minimum Jaccard similarity of near duplicates. An undetected template raises the similarity
# of pages on one host, and lowers it across hosts. rel=canonical can only lower the threshold.
_SAME_HOST_THRESHOLD = 0.75
_OTHER_HOST_THRESHOLD = 0.6
_CANONICAL_THRESHOLD = 0.5


class Sketch(NamedTuple):
    """The fingerprint of a page. The state database stores the fields by position."""

    # A one-permutation MinHash of the text outside links, with two bytes for each bin.
    minhash: bytes
    host: str
    # The page's own URL if it declares no canonical URL.
    canonical_url: str
    declares_canonical: bool
    title_keys: list[str]
    # The title part or heading that most likely names the page's subject.
    subject_key: str
    heading_keys: list[str]

    def compute_band_keys(self) -> list[int]:
        """Return locality-sensitive hashes, of which near duplicates almost surely share one."""
        stride = len(self.minhash) // _BAND_COUNT // 2 * 2
        bands = [self.minhash[n * stride :][: 2 * _BINS_PER_BAND] for n in range(_BAND_COUNT)]
        bands.append(self.canonical_url.encode())
        return [xxh3_64_intdigest(band, seed) >> 17 for seed, band in enumerate(bands)]


def compute_sketch(page: PageText, canonical: str | None) -> Sketch | None:
    """Return the fingerprint of `page`, or None if it has too little text to compare."""
    text = encode_alphanumerics(page.non_link_text)
    if len(text) < _MIN_TEXT_BYTES:
        return None
    title_keys = [*filter(None, map(compute_heading_key, split_title(page.metadata.title)))][:8]
    heading_keys = [*filter(None, map(compute_heading_key, page.headings[:6]))]
    shared_keys = [key for key in title_keys if key in heading_keys]
    return Sketch(
        minhash=_compute_minhash(text),
        host=get_host(page.url),
        canonical_url=canonical or page.url,
        declares_canonical=bool(canonical),
        title_keys=title_keys,
        subject_key=next(iter(shared_keys + heading_keys + title_keys), ""),
        heading_keys=compute_heading_keys(page.metadata.title, page.headings[:6])[:16],
    )


def _compute_minhash(text: bytes) -> bytes:
    # An overlapping view of the 8-byte word at every offset. A shingle is two such words.
    words = np.ndarray(len(text) - 7, "<u8", text, strides=(1,))
    half = _SHINGLE_BYTES // 2
    hashes = words[:-half] * _HASH_MULTIPLIERS[0]
    hashes ^= hashes >> np.uint64(29)
    hashes = (hashes + words[half:]) * _HASH_MULTIPLIERS[1]
    hashes ^= hashes >> np.uint64(32)
    hashes *= _HASH_MULTIPLIERS[0]
    hashes.sort()
    # An empty bin takes the minimum of the next one.
    minima = hashes.take(hashes.searchsorted(_BIN_STARTS), mode="wrap")
    return bytes((minima >> np.uint64(24)).astype("<u2"))


def is_near_duplicate(first: Sketch, second: Sketch) -> bool:
    if not _has_same_subject(first, second):
        return False
    threshold = _SAME_HOST_THRESHOLD if first.host == second.host else _OTHER_HOST_THRESHOLD
    if first.canonical_url == second.canonical_url and (
        first.declares_canonical or second.declares_canonical
    ):
        threshold = _CANONICAL_THRESHOLD
    equal_bins = np.frombuffer(first.minhash, "<u2") == np.frombuffer(second.minhash, "<u2")
    return bool(np.count_nonzero(equal_bins) >= threshold * _BIN_COUNT)


def _has_same_subject(first: Sketch, second: Sketch) -> bool:
    """Return whether the titles and headings of the two pages agree.

    This separates short pages that share most of their text because of a long template.
    """
    first_keys, second_keys = set(first.title_keys), set(second.title_keys)
    if first.host == second.host and first_keys - second_keys and second_keys - first_keys:
        return False
    return (
        not (first.subject_key and second.subject_key)
        or first.subject_key in second.heading_keys
        or second.subject_key in first.heading_keys
    )
