"""Classifies how much a page adds to the recent pages of its host."""

from enum import Enum, auto
from itertools import islice

from searchengine.extract.sample import PageSample
from searchengine.system.cache import GenerationalCache

_CACHE_BYTES = 12 << 20
_ENTRY_BYTES = 75
_MIN_COMPARABLE_LENGTH = 200
_MAX_RECORDED_RUNS = 30


class Novelty(Enum):
    NEW = auto()
    # It differs only in numbers, dates and the words of its URL.
    NEAR_DUPLICATE = auto()
    # Each part of it was on some other page, as in a sorted or filtered list.
    RECOMBINATION = auto()
    # Another page has the same text. It is BLANK if that text is too short to compare.
    DUPLICATE = auto()
    BLANK = auto()


class NoveltyClassifier:
    """Compares a page's text runs with a cache of recent ones. An evicted run counts as new.

    A page must not count as a duplicate of its own variants, so a page without a query is compared
    only with other pages without one.
    """

    def __init__(self) -> None:
        # By hash: 2 if a page without a query has had the text, and otherwise 1.
        self._seen = GenerationalCache[int, int](_CACHE_BYTES)

    def classify_page(self, host: str, sample: PageSample, *, has_query: bool) -> Novelty:
        level = 1 if has_query else 2
        unseen_runs = [run for run in sample.texts if self._add_key(hash((host, run)), level)]
        is_new_combination = self._add_key(hash((host, sample.texts)), level)
        # Short runs, such as headings, are the ones that vary in a number from page to page.
        words = filter(None, map(sample.get_significant_words, sorted(unseen_runs, key=len)))
        novel_runs = (run for run in words if self._add_key(hash((run, host)), level))
        if list(islice(novel_runs, _MAX_RECORDED_RUNS)):
            return Novelty.NEW
        if unseen_runs:
            return Novelty.NEAR_DUPLICATE
        if sum(map(len, sample.texts)) < _MIN_COMPARABLE_LENGTH:
            return Novelty.BLANK
        return Novelty.RECOMBINATION if is_new_combination else Novelty.DUPLICATE

    def _add_key(self, key: int, level: int) -> bool:
        if is_new := (self._seen.get(key, _ENTRY_BYTES) or 0) < level:
            self._seen.put(key, level, _ENTRY_BYTES)
        return is_new
