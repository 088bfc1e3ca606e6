"""Tunes garbage collection, thread switching and the heap for the duration of a crawl."""

import asyncio
import ctypes
import gc
import resource
import sys
from collections.abc import Callable

from scrapy import signals
from scrapy.crawler import Crawler

from searchengine.adapters import SessionComponent, session_opened
from searchengine.system.disk import raise_open_file_limit

_GC_THRESHOLD = (50_000, 10, 20)
# The store and the frontier commit on threads, which must reacquire the GIL after each I/O call.
_SWITCH_SECONDS = 0.0005
_OPEN_FILE_LIMIT = 8192
_MEMORY_POLL_SECONDS = 1
_MAX_POLLS_BETWEEN_TRIMS = 15
# The heap is also trimmed when the peak resident size has grown by this factor since the last trim.
_TRIM_GROWTH_FACTOR = 1.1
# glibc's M_TRIM_THRESHOLD and M_MMAP_THRESHOLD. With its defaults, a large page's buffers are
# returned to the kernel when they are freed, and are faulted in again for the next page.
_MALLOC_OPTIONS = {-1: 32 << 20, -3: 4 << 20}


class Tuning(SessionComponent):
    def __init__(self, crawler: Crawler) -> None:
        super().__init__(crawler)
        crawler.signals.connect(self.apply_settings, signals.spider_opened)
        crawler.signals.connect(self.restore_settings, signals.spider_closed)
        crawler.signals.connect(self._start_trimming, session_opened)
        self._original_gc_threshold = gc.get_threshold()
        self._original_switch_seconds = sys.getswitchinterval()

    def apply_settings(self) -> None:
        gc.freeze()
        gc.set_threshold(*_GC_THRESHOLD)
        sys.setswitchinterval(_SWITCH_SECONDS)
        raise_open_file_limit(_OPEN_FILE_LIMIT)

    def restore_settings(self) -> None:
        gc.unfreeze()
        gc.set_threshold(*self._original_gc_threshold)
        sys.setswitchinterval(self._original_switch_seconds)

    def _start_trimming(self) -> None:
        # Bodies and TLS buffers fragment the heap. glibc releases the free pages only on request.
        libc = ctypes.CDLL(None)
        if trim := getattr(libc, "malloc_trim", None):
            for parameter, value in _MALLOC_OPTIONS.items():
                libc.mallopt(parameter, value)
            self.session.start_task(_trim_periodically(trim))


async def _trim_periodically(trim: Callable[[int], int]) -> None:
    """Trim the heap when it grows, but otherwise rarely: reusing a released page costs a fault."""
    while True:
        max_peak_size = _get_peak_size() * _TRIM_GROWTH_FACTOR
        for _ in range(_MAX_POLLS_BETWEEN_TRIMS):
            await asyncio.sleep(_MEMORY_POLL_SECONDS)
            if _get_peak_size() > max_peak_size:
                break
        # Errors leave cycles with large buffers, but too few objects to trigger a full collection.
        gc.collect()
        trim(0)


def _get_peak_size() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
