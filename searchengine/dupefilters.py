"""A Scrapy duplicate filter that is backed by the frontier's Bloom filter."""

import logging

from scrapy import Request, Spider
from scrapy.crawler import Crawler
from scrapy.dupefilters import BaseDupeFilter

from searchengine.adapters import SessionComponent
from searchengine.adapters.requests import compute_request_key
from searchengine.system.cache import GenerationalCache

logger = logging.getLogger(__name__)

_CACHE_BYTES = 8 << 20
_ENTRY_BYTES = 100


class BloomDupeFilter(SessionComponent, BaseDupeFilter):
    """Filters requests by the Bloom filter that links use, and by a cache of recent keys.

    The Bloom filter gets a key only when the frontier commits it, and a look-up never blocks. A
    duplicate that passes this filter is dropped on admission to the frontier.
    """

    def __init__(self, crawler: Crawler) -> None:
        super().__init__(crawler)
        self._recent_keys: GenerationalCache[int, bool] = GenerationalCache(_CACHE_BYTES)
        self._epoch = 0

    def request_seen(self, request: Request) -> bool:
        backend = self.session.worker.backend
        if self._epoch != backend.epoch:
            self._epoch = backend.epoch
            self._recent_keys.clear()
        key = compute_request_key(request, self.crawler)
        if self._recent_keys.get(key, _ENTRY_BYTES) or backend.has_seen(key):
            return True
        self._recent_keys.put(key, True, _ENTRY_BYTES)
        return False

    def log(self, request: Request, spider: Spider) -> None:
        if self.crawler.settings.getbool("DUPEFILTER_DEBUG"):
            logger.debug("Filtered duplicate request: %s", request)
        self.crawler.stats.inc_value("dupefilter/filtered")
