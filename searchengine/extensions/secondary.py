"""A secondary worker: a Scrapy process that crawls for a coordinator.

It reads the job's files itself, and sends its syncs, log records and statistics to the coordinator.
"""

import asyncio
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import AsyncIterator, Callable, Mapping
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn, cast

from scrapy import Spider, signals
from scrapy.crawler import AsyncCrawlerProcess, Crawler
from scrapy.settings import Settings

from searchengine.config.loader import get_bloom_capacity
from searchengine.crawl.session import CrawlSession, ProcessRole
from searchengine.crawl.storage import DirectoryStorage, OpenJob
from searchengine.extensions.session import SessionExtension, load_spider_config
from searchengine.frontier.contract import FrontierBackend
from searchengine.frontier.sqlite.view import SqliteView
from searchengine.store.writer import CorpusWriter
from searchengine.system.shared_slots import SharedSlots
from searchengine.workers.messages import (
    REPORT_SECONDS,
    Call,
    Closed,
    ForwardedSignal,
    LogEntry,
    MetadataUpdate,
    Notification,
    Report,
    WorkerSpec,
)
from searchengine.workers.scaling import MIN_SHARED_HOST_COUNT

_PER_PROCESS_STATS_PREFIX = "memusage/"


class CoordinatorLink:
    """The connection to the coordinator. If that is lost, this process exits at once."""

    def __init__(self, descriptor: int) -> None:
        os.set_inheritable(descriptor, False)
        self._connection = Connection(descriptor)
        self._send_lock = threading.Lock()

    def send(self, message: Call | Notification) -> None:
        try:
            with self._send_lock:
                self._connection.send(message)
        except OSError:
            _exit_process(1)

    def receive(self) -> Any:
        try:
            return self._connection.recv()
        except EOFError, OSError:
            _exit_process(1)

    def call(self, call: Call) -> Any:
        """Return the coordinator's reply to `call`. Only one thread at a time may make calls."""
        self.send(call)
        return self.receive()


def _exit_process(exit_code: int) -> NoReturn:
    try:
        sys.stdout.flush()
    finally:
        os._exit(exit_code)


class SecondaryView(SqliteView):
    """Reads the frontier directly, and has the coordinator write its metadata.

    A write by another connection would wait for SQLite's lock, and clear the coordinator's cache.
    """

    lease_seconds = float("inf")

    def __init__(self, job_directory: Path, link: CoordinatorLink) -> None:
        super().__init__(job_directory)
        self._link = link
        # ``has_seen`` is called on the event loop's thread, so it has a connection of its own.
        self._lookup_view = SqliteView(job_directory)

    def set_metadata(self, metadata: Mapping[str, str | None], *, overwrite: bool = True) -> None:
        self._link.call(MetadataUpdate(metadata, overwrite))

    def has_seen(self, key: int) -> bool:
        return not self._lookup_view.filter_unseen([key])

    def close(self) -> None:
        self._lookup_view.close()
        super().close()


class LogForwarder(logging.Handler):
    """Sends log records to the coordinator."""

    def __init__(self, link: CoordinatorLink) -> None:
        # The coordinator logs the lines of a crawl's start and end, so until then only errors pass.
        super().__init__(logging.ERROR)
        self._link = link

    def emit(self, record: logging.LogRecord) -> None:
        self._link.send(LogEntry.from_record(record))


@dataclass(eq=False)
class SignalForwarder:
    """Tells the coordinator of each Scrapy signal `name`, without its arguments."""

    link: CoordinatorLink
    name: str

    def forward_signal(self) -> None:
        self.link.send(ForwardedSignal(self.name))


class SecondaryCrawler(Crawler):
    """A crawler with the spider and the settings of `spec`."""

    def __init__(
        self,
        spider_class: type[Spider],
        settings: Settings,
        spec: WorkerSpec,
        link: CoordinatorLink,
    ) -> None:
        super().__init__(spider_class, settings)
        # The spider has just added searchengine.toml, which may have changed since the crawl began.
        self.settings = settings
        self.spec = spec
        self.link = link
        self.log_forwarder = LogForwarder(link)


class SecondarySession(SessionExtension):
    """Joins the job that the coordinator has opened, and reports to it."""

    _crawler: SecondaryCrawler

    def __init__(self, crawler: SecondaryCrawler) -> None:
        super().__init__(crawler)
        self._shutdown_task: asyncio.Future[None] | None = None
        crawler.signals.connect(self._report_and_exit, signals.spider_closed)
        # The signal manager holds only weak references to its listeners.
        self._forwarders = [
            SignalForwarder(crawler.link, name) for name in crawler.spec.forwarded_signals
        ]
        for forwarder in self._forwarders:
            crawler.signals.connect(forwarder.forward_signal, getattr(signals, forwarder.name))
        threading.Thread(target=self._report_periodically, daemon=True).start()

    async def open(self, spider: Spider, wake: Callable[[], None]) -> None:
        # Only the coordinator's spider yields start requests.
        spider.start = _yield_nothing  # type: ignore[method-assign]
        await super().open(spider, wake)
        if self.session:
            self.session.is_new_job = self._crawler.spec.is_new_job
            self._crawler.log_forwarder.setLevel(self._crawler.spec.handler_level)
            for signal_number in (signal.SIGTERM, signal.SIGINT):
                asyncio.get_running_loop().add_signal_handler(signal_number, self._shut_down)

    async def _create_session(self, spider: Spider, wake: Callable[[], None]) -> CrawlSession:
        spec = self._crawler.spec
        link = self._crawler.link
        config = load_spider_config(spider, spec.job_config.settings)
        writer = CorpusWriter(
            config.data_dir,
            job=spec.job_config.job_id,
            max_raw_bytes=config.max_raw_bytes,
            is_secondary=True,
        )
        storage = DirectoryStorage(spec.job_directory, False, get_bloom_capacity(spider.settings))
        # The role sends each sync to the coordinator, so the view needs no methods for leases.
        backend = cast(FrontierBackend, SecondaryView(spec.job_directory, link))
        role = ProcessRole(
            commit_batch=lambda _backend, _policy, batch: link.call(batch),
            address_slots=SharedSlots(spec.address_slot_descriptors),
            shares_hosts=lambda host_count: host_count >= MIN_SHARED_HOST_COUNT,
            is_secondary=True,
        )
        job = OpenJob(spec.job_config, storage, backend, writer, [])
        return self._build_session(config, job, role, wake)

    def _shut_down(self) -> None:
        self._crawler.log_forwarder.setLevel(max(logging.WARNING, self._crawler.spec.handler_level))
        self._shutdown_task = asyncio.ensure_future(
            self._crawler.engine.close_spider_async(reason="shutdown")
        )

    def _report_periodically(self) -> None:
        while True:
            self._crawler.link.send(self._build_report())
            time.sleep(REPORT_SECONDS)

    def _build_report(self) -> Report:
        stats = {
            name: value
            for name, value in self._crawler.stats.get_stats().copy().items()
            if type(value) is int and not name.startswith(_PER_PROCESS_STATS_PREFIX)
        }
        exception_count = self.session.user_exception_count if self.session else 0
        return Report(time.process_time(), stats, exception_count)

    def _report_and_exit(self, reason: str, error: bool) -> None:
        """Send the last message, and exit. The coordinator logs any error."""
        self._crawler.link.send(Closed(self._build_report(), reason, self._error_message, error))
        _exit_process(0)


async def _yield_nothing() -> AsyncIterator[Any]:
    return
    yield


def run_worker(descriptor: int) -> NoReturn:
    """Crawl for the coordinator that is connected to the socket `descriptor`."""
    link = CoordinatorLink(descriptor)
    spec: WorkerSpec = link.receive()
    sys.path[:0] = spec.import_path
    spider_class, arguments, keyword_arguments, settings = spec.load_spider()
    process = AsyncCrawlerProcess(settings)
    crawler = SecondaryCrawler(spider_class, settings, spec, link)
    for name, level in spec.logger_levels.items():
        logging.getLogger(name).setLevel(level)
    logging.root.addHandler(crawler.log_forwarder)
    process.crawl(crawler, *arguments, **keyword_arguments)
    process.start(install_signal_handlers=False)
    _exit_process(1)
