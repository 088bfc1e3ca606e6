"""Reads pages that are labelled with their main text, and scores extracted text against it."""

import lzma
import re
from collections import Counter
from pathlib import Path
from typing import NamedTuple
from zlib import crc32

import orjson

from searchengine.urls.normalization import load_public_suffix_list

_HAN_RANGE = "\u3400-\u9fff"
split_words = re.compile(f"[{_HAN_RANGE}]|[^\\W{_HAN_RANGE}]+").findall


class LabelledPage(NamedTuple):
    """A page of the data set `source`, with its expected text and metadata."""

    source: str
    url: str
    kind: str
    body: bytes
    text: str
    title: str | None
    author: str | None
    date: str | None

    @property
    def site_hash(self):
        """Return a hash that is equal for all pages of one registered domain."""
        return crc32((load_public_suffix_list()(self.url).domain or self.text).encode())

    @property
    def is_held_out(self):
        """Return whether the page's site is in the quarter that training and tuning exclude."""
        return self.site_hash % 4 == 0

    @property
    def is_chinese(self):
        return len(re.findall(f"[{_HAN_RANGE}]", self.text)) > len(self.text) / 5


def read_labelled_pages(directory):
    for path in sorted(Path(directory).glob("*.jsonl.xz")):
        with lzma.open(path) as lines:
            for row in map(orjson.loads, lines):
                yield LabelledPage(
                    path.name.removesuffix(".jsonl.xz"),
                    row["url"] or "",
                    row["kind"],
                    row["html"].encode(),
                    row["text"] or "",
                    *map(row.get, ("title", "author", "date")),
                )


def score_text(actual_text, expected_text):
    """Return the F1 and recall of `actual_text`, over bags of words. A Han character is a word."""
    actual_words = Counter(split_words(actual_text.lower()))
    expected_words = Counter(split_words(expected_text.lower()))
    if not expected_words:
        return float(not actual_words), 1.0
    common_count = (actual_words & expected_words).total()
    f1 = 2 * common_count / (actual_words.total() + expected_words.total())
    return f1, common_count / expected_words.total()
