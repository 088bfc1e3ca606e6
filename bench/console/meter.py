"""A ``Monitor`` extension that logs what share of the process's CPU time it used."""

import logging
import re
import time
from collections.abc import Callable
from functools import wraps
from typing import Self

from scrapy import signals
from scrapy.crawler import Crawler

from searchengine.extensions import monitor

CPU_SHARE_PATTERN = re.compile(r"monitor CPU share: ([\d.]+)")


class MeteredMonitor(monitor.Monitor):
    """Times the monitor's sampling and publishing, and logs the result when the engine stops."""

    @classmethod
    def from_crawler(cls, crawler: Crawler) -> Self:
        extension = super().from_crawler(crawler)
        extension._start_metering()
        crawler.signals.connect(extension._log_cpu_share, signals.engine_stopped)
        return extension

    def _start_metering(self) -> None:
        self._monitor_cpu_seconds = 0.0
        self._initial_cpu_seconds = time.process_time()
        self._sample_bottleneck = self._add_timing(self._sample_bottleneck)
        self._measure_heartbeat = self._add_timing(self._measure_heartbeat)
        monitor.publish_heartbeat = self._add_timing(monitor.publish_heartbeat)

    def _add_timing(self, function: Callable) -> Callable:
        """Return a wrapper of ``function`` that adds its CPU time to the monitor's total."""

        @wraps(function)
        def call_with_timing(*arguments):
            start_time = time.thread_time()
            try:
                return function(*arguments)
            finally:
                self._monitor_cpu_seconds += time.thread_time() - start_time

        return call_with_timing

    def _log_cpu_share(self) -> None:
        share = self._monitor_cpu_seconds / (time.process_time() - self._initial_cpu_seconds)
        logging.getLogger(__name__).warning("monitor CPU share: %f", share)
