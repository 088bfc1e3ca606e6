"""The part of a host's state that decides which of its speculative URLs are requested.

URLs wait in a bounded pool, grouped by shape. A request costs one *attempt*, and the host earns
attempts through hits and linked pages. A hit also makes its shape *productive*, which means that
its URLs cost nothing until too many in a row have missed.
"""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from searchengine.frontier.contract import compute_url_key
from searchengine.frontier.entry_extra import SpeculativeUrls
from searchengine.system.cache import put_bounded
from searchengine.urls.normalization import get_path_and_query
from searchengine.urls.traps import parse_query

MAX_GROUPS = 16
MAX_POOL_SIZE = 256
MAX_UNREAD_PAGES = 128
MAX_MISS_STREAK = 16
# So many URLs of one shape are probably a list of pages.
MIN_LIST_SIZE = 8
# In a list of page keys, this stands for every stored page of the host.
ALL_PAGES = 0

_MAX_SHAPES = 32
_ATTEMPTS_PER_HIT = 2
_ATTEMPTS_PER_PAGE = 1 / 32
_MAX_CREDIT = 16
# A host with fewer linked pages gets the difference as attempts. Scripts may be its navigation.
_SMALL_SITE_PAGE_COUNT = 10
# The characters of script that each page allows its host to read, and the limit of the excess.
_SCRIPT_SIZE_PER_PAGE = 2 << 10
_MAX_SCRIPT_DEBT = 32 * _SCRIPT_SIZE_PER_PAGE

_DIGITS = re.compile(r"\d+")
_SECTION_NAME = re.compile(r"[^-]{1,20}(?:-[^-]{1,20})?")
_SUFFIX = re.compile(r"\.[a-z]{2,5}$")


def compute_url_shape(url: str) -> str:
    """Return the shape of ``url``, such as ``/news/0/*.html``, where 0 is any number.

    Unlike a trap pattern, it tells ``/news/123`` from ``/news/settings`` and ``/news/1/2``.
    """
    path, _, query = get_path_and_query(url).partition("?")
    suffix = match[0] if (match := _SUFFIX.search(path)) else ""
    segments = path.removesuffix(suffix).strip("/").split("/")
    parts = ["0" if segment.isdigit() else "*" for segment in segments]
    if (len(segments) > 1 or query) and _SECTION_NAME.fullmatch(segments[0]):
        parts[0] = _DIGITS.sub("0", segments[0])
    parameter_names = "?" + "&".join(sorted(parse_query(query)))[:40] if query else ""
    return "/" + "/".join(parts) + suffix + parameter_names


def _hash_path(url: str) -> int:
    """Return a sort key under which the first URLs of a list are a fair sample of it."""
    return compute_url_key(get_path_and_query(url))


@dataclass(slots=True)
class UrlGroup:
    """The untried URLs of one shape."""

    urls: SpeculativeUrls = field(default_factory=dict)
    request_count: int = 0
    # How many of ``urls`` are already in the job's count of rejected URLs.
    rejected_count: int = 0

    @property
    def is_untried_list(self) -> bool:
        return len(self.urls) >= MIN_LIST_SIZE and not self.request_count


@dataclass(slots=True)
class SpeculationState:
    # The attempts that were earned, minus those that were spent.
    credit: float = 0
    # The pool, by shape.
    groups: dict[str, UrlGroup] = field(default_factory=dict)
    # The number of requests since its last hit, for each productive shape.
    productive_shapes: dict[str, int] = field(default_factory=dict)
    # The number of pages that links led to, for each of their latest shapes.
    page_shapes: dict[str, int] = field(default_factory=dict)
    # The characters of script that were read beyond the host's allowance.
    script_debt: int = 0
    # The pages whose scripts were not fully read, or whose URLs did not fit in the pool.
    unread_page_keys: list[int] = field(default_factory=list)

    @property
    def page_count(self) -> int:
        return sum(self.page_shapes.values())

    def count_attempts(self, initial_attempts: int) -> int:
        small_site_attempts = max(0, _SMALL_SITE_PAGE_COUNT - self.page_count)
        return initial_attempts + small_site_attempts + math.floor(self.credit)

    def record_linked_page(self, url: str, *, is_revisit: bool) -> None:
        self.credit = min(self.credit + _ATTEMPTS_PER_PAGE, _MAX_CREDIT)
        if not is_revisit:
            shape = compute_url_shape(url)
            put_bounded(self.page_shapes, shape, self.page_shapes.get(shape, 0) + 1, _MAX_SHAPES)

    def record_script_size(self, size: int) -> None:
        debt = self.script_debt + size - _SCRIPT_SIZE_PER_PAGE
        self.script_debt = min(max(0, debt), _MAX_SCRIPT_DEBT)

    def record_hit(self, shape: str) -> None:
        self.credit = min(self.credit + _ATTEMPTS_PER_HIT, _MAX_CREDIT)
        self.mark_productive(shape)

    def mark_productive(self, shape: str) -> None:
        put_bounded(self.productive_shapes, shape, 0, _MAX_SHAPES)

    def mark_unread(self, page_keys: Iterable[int]) -> None:
        """Add ``page_keys`` to the unread pages. Those beyond the limit become ``ALL_PAGES``."""
        keys = list(dict.fromkeys([*self.unread_page_keys, *page_keys]))
        if len(keys) > MAX_UNREAD_PAGES:
            keys = list(dict.fromkeys([*keys[:MAX_UNREAD_PAGES], ALL_PAGES]))
        self.unread_page_keys = keys

    def add_urls(self, urls: SpeculativeUrls) -> dict[str, SpeculativeUrls]:
        """Add ``urls`` to the pool. Return, by shape, the new or old URLs that do not fit in it."""
        for url, source in urls.items():
            self.groups.setdefault(compute_url_shape(url), UrlGroup()).urls.setdefault(url, source)
        worst_shapes = sorted(self.groups, key=self._score_group, reverse=True)[MAX_GROUPS:]
        overflow = {shape: self.groups.pop(shape).urls for shape in worst_shapes}
        limit = MAX_POOL_SIZE
        while sum(min(len(group.urls), limit) for group in self.groups.values()) > MAX_POOL_SIZE:
            limit //= 2
        for shape, group in self.groups.items():
            if len(group.urls) > limit:
                items = [(url, group.urls[url]) for url in sorted(group.urls, key=_hash_path)]
                group.urls = dict(items[:limit])
                overflow[shape] = dict(items[limit:])
        return overflow

    def take_urls(self, initial_attempts: int, max_count: int) -> SpeculativeUrls:
        """Remove and return the best URLs that the host can afford, up to ``max_count``.

        The results of the URLs that were taken earlier must have been recorded.
        """
        self.productive_shapes = {
            shape: count
            for shape, count in self.productive_shapes.items()
            if count < MAX_MISS_STREAK
        }
        urls: SpeculativeUrls = {}
        while len(urls) < max_count and (shape := self.find_best_shape()):
            if shape in self.productive_shapes:
                self.productive_shapes[shape] += 1
            elif self.count_attempts(initial_attempts) > 0:
                self.credit -= 1
            else:
                break
            group = self.groups[shape]
            group.request_count += 1
            url = min(group.urls, key=_hash_path)
            urls[url] = group.urls.pop(url)
        return urls

    def find_best_shape(self) -> str | None:
        """Return the shape whose URLs are most likely to be pages, or None if the pool is empty."""
        shapes = (shape for shape, group in self.groups.items() if group.urls)
        return max(shapes, key=self._score_group, default=None)

    def _score_group(self, shape: str) -> float:
        """Rank productive shapes first, then large, rarely tried groups like the linked pages."""
        group = self.groups[shape]
        if group.urls and shape in self.productive_shapes:
            return math.inf
        resemblance = 3 if shape in self.page_shapes else 1
        return resemblance * math.log2(2 * len(group.urls) or 1) / (1 + 2 * group.request_count)
