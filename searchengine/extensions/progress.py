"""Reports the progress of a crawl while it runs, and a summary when it ends."""

import asyncio
import logging
import sys
import time
from collections import Counter, deque
from datetime import timedelta

from scrapy.crawler import Crawler

from searchengine.adapters import SessionComponent, session_closing, session_opened
from searchengine.config.location import format_job_options
from searchengine.status.formatting import format_count
from searchengine.status.skipped_urls import read_most_skipped_urls
from searchengine.system.terminal import sanitize_line

logger = logging.getLogger(__name__)

_RATE_SAMPLE_COUNT = 6
_MAX_LISTED_HOSTS = 5
_MAX_LISTED_CAUSES = 3
_MAX_LISTED_ERRORS = 4


class Progress(SessionComponent):
    """Shows a live display on a terminal. Otherwise it logs a line every LOGSTATS_INTERVAL."""

    def __init__(self, crawler: Crawler) -> None:
        super().__init__(crawler)
        crawler.signals.connect(self._start_reporting, session_opened)
        self._start_time = time.monotonic()
        # Recent (time, fetched page count) pairs, from which the rate is computed.
        self._samples: deque[tuple[float, int]] = deque(maxlen=_RATE_SAMPLE_COUNT)
        self._initial_counters: Counter[str] = Counter()

    def _start_reporting(self) -> None:
        if self.session.is_one_off:
            return
        self._initial_counters = self.session.supervisor.counters
        self._samples.append((self._start_time, self._initial_counters["fetched"]))
        settings = self.crawler.settings
        self.crawler.signals.connect(self.log_summary, session_closing)
        logger.info(
            "Crawling into %s. If it stops, run the same command %s to resume.",
            self.session.config.data_dir,
            self.session.storage.resume_instructions,
        )
        if sys.stderr.isatty() and settings.getbool("LOG_ENABLED"):
            self.session.start_task(self._display_periodically())
        if not sys.stderr.isatty() or settings["LOG_FILE"]:
            self.session.start_task(self._log_periodically(settings.getfloat("LOGSTATS_INTERVAL")))

    def _format_metrics(self) -> dict[str, str]:
        counters = self.session.supervisor.counters
        now = time.monotonic()
        oldest_time, oldest_count = self._samples[0]
        self._samples.append((now, counters["fetched"]))
        return {
            "pages": f"{counters['fetched']:,}",
            "pages/s": f"{(counters['fetched'] - oldest_count) / max(now - oldest_time, 1):,.1f}",
            "stored": f"{counters['pages/stored']:,}",
        } | {
            name: f"{counters[name]:,}" for name in ("waiting", "running", "done", "error", "hosts")
        }

    def _format_status(self) -> str:
        bottleneck = self.session.worker.frontier.measure_load().bottleneck
        counters = self.session.supervisor.counters
        if bottleneck in ("paused", "network"):
            return "paused" if bottleneck == "paused" else "paused: the network is down"
        if counters["waiting"] and not counters["running"]:
            return "every host with waiting URLs is delayed or in backoff; see: searchengine status"
        return _format_top_errors(counters)

    async def _log_periodically(self, interval_seconds: float) -> None:
        while interval_seconds:
            await asyncio.sleep(interval_seconds)
            metrics = ", ".join(f"{value} {name}" for name, value in self._format_metrics().items())
            logger.info("%s", "; ".join(filter(None, [metrics, self._format_status()])))

    async def _display_periodically(self) -> None:
        from searchengine.extensions.display import Display

        with Display() as display:
            while True:
                display.show_metrics(
                    self._format_metrics(), self._format_elapsed(), self._format_status()
                )
                await asyncio.sleep(1)

    def _format_elapsed(self) -> str:
        return str(timedelta(seconds=round(time.monotonic() - self._start_time)))

    async def log_summary(self, reason: str) -> None:
        counters = self.session.supervisor.counters
        for name, value in (counters - self._initial_counters).items():
            if "/" in name or name in ("requests", "bytes"):
                self.crawler.stats.set_value(f"crawl/{name}", value)
        for line in self._format_summary(reason, counters):
            logger.info("%s", line)
        if counters["documents"]:
            logger.info(
                "Passed over %s (PDF, Office, text). To read them: start a new crawl with"
                " -s DOCUMENTS_ENABLED=1",
                format_count(counters["documents"], "document"),
            )
        is_job_retained = reason != "finished" or not self.session.storage.is_temporary
        job_options = format_job_options(self.crawler.settings) if is_job_retained else None
        backend = self.session.worker.backend
        for host_skips in await backend.call(read_most_skipped_urls, _MAX_LISTED_HOSTS):
            for skip in host_skips[:_MAX_LISTED_CAUSES]:
                cause = f"{skip.cause} ({skip.description})" if skip.description else skip.cause
                message = (
                    f"Left out of {skip.host}: {skip.count_text}, for {cause}."
                    f" To fetch them: {skip.describe_fix(job_options)}"
                )
                logger.warning("%s", sanitize_line(message))

    def _format_summary(self, reason: str, counters: Counter[str]) -> list[str]:
        storage = self.session.storage
        run_counters = counters - self._initial_counters
        is_finished = reason == "finished"
        has_progressed = run_counters["done"] or run_counters["error"]
        if is_finished and self._initial_counters["hosts"] and not has_progressed:
            return [
                "This crawl is already finished."
                f" To start a new one, {storage.restart_instructions}."
            ]
        page_counts = ", ".join(
            f"{count:,} {result}"
            for result in ("stored", "alias", "unchanged", "removed")
            if (count := run_counters[f"pages/{result}"])
        )
        status = "Finished" if is_finished else f"Stopped ({reason})"
        lines = [
            f"{status} after {self._format_elapsed()}. Pages: {page_counts or 'none'}."
            f" {_format_top_errors(counters)}",
            f"The pages are in {self.session.config.data_dir.resolve()}",
        ]
        if not is_finished:
            lines.append(
                f"{counters['waiting'] + counters['running']:,} URLs are waiting."
                f" To resume, run the same command {storage.resume_instructions}"
            )
        return [line.strip() for line in lines]


def _format_top_errors(counters: Counter[str]) -> str:
    errors = Counter({name: count for name, count in counters.items() if name.startswith("error/")})
    text = ", ".join(
        f"{count:,} {name.removeprefix('error/')}"
        for name, count in errors.most_common(_MAX_LISTED_ERRORS)
    )
    return sanitize_line(f"Errors: {text}") if text else ""
