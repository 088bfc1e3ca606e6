"""Starts, replaces and stops the secondary workers of an embedded crawl, and merges their logs."""

import asyncio
import logging
import pickle
import signal
import sys
import time
from collections.abc import Callable
from contextlib import AsyncExitStack, ExitStack
from functools import partial
from inspect import ismethod
from pathlib import Path

from scrapy import Spider, signals
from scrapy.extensions.closespider import CloseSpider

from searchengine.config.arguments import is_overridden
from searchengine.config.crawl import Config
from searchengine.crawl.session import CrawlSession, ProcessRole
from searchengine.engine import internals
from searchengine.errors import InvalidInputError, UserError
from searchengine.frontier.coordinator import MIN_DEDICATED_WORKERS, PRIMARY_ID, Coordinator
from searchengine.spiders.portal import PortalSpider
from searchengine.status.workers import delete_heartbeat
from searchengine.system import capacity
from searchengine.system.shared_slots import SharedSlots
from searchengine.workers import compatibility
from searchengine.workers.messages import (
    Call,
    Closed,
    ForwardedSignal,
    LogEntry,
    MetadataUpdate,
    Notification,
    Report,
    SpiderSpec,
    WorkerSpec,
)
from searchengine.workers.process import WorkerProcess
from searchengine.workers.scaling import MIN_SHARED_HOST_COUNT, AutoScaler, LoadSample

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.05
_MAX_STARTUP_SECONDS = 2
# A worker is killed if it sends no report for this long, or takes this long to stop.
_TIMEOUT_SECONDS = 30
# The wait before a worker is replaced doubles with each one that fails by itself.
_MIN_RESTART_SECONDS = 0.5
_MAX_RESTART_SECONDS = 60
# The least of a shared CONCURRENT_REQUESTS that each worker needs.
_MIN_WORKER_CONCURRENCY = 2
# The signals that Scrapy's CloseSpider extension counts, each with its arguments.
_COUNTED_SIGNALS = {
    "response_received": ("response", "request", "spider"),
    "item_scraped": ("item", "spider"),
    "spider_error": ("failure", "response", "spider"),
}


def create_pool(spider: Spider, config: Config, resources: AsyncExitStack) -> WorkerPool | None:
    """Return a pool for the crawl of `spider`, or None if it stays in one process.

    Raises InvalidInputError if CRAWL_WORKERS is a number that the crawl cannot have.
    """
    settings = spider.settings
    is_automatic = config.worker_count is None
    max_count = config.worker_count or capacity.count_available_cores()
    if max_count == 1:
        return None
    # The memory limit would apply to each worker, and not to their sum.
    if is_automatic and (compatibility.has_user_code(spider) or settings["MEMUSAGE_LIMIT_MB"]):
        return None
    obstacle = compatibility.find_obstacle(spider, config)
    total_concurrency = None
    if is_overridden(settings, "CONCURRENT_REQUESTS"):
        total_concurrency = config.concurrency
        if is_automatic:
            max_count = min(max_count, total_concurrency // _MIN_WORKER_CONCURRENCY)
        elif total_concurrency < _MIN_WORKER_CONCURRENCY * max_count:
            obstacle = f"each worker needs {_MIN_WORKER_CONCURRENCY} of CONCURRENT_REQUESTS"
    if obstacle and not is_automatic:
        raise InvalidInputError(f"CRAWL_WORKERS cannot be {max_count}: {obstacle}")
    if obstacle or max_count <= 1:
        return None
    assert isinstance(spider, PortalSpider)
    # A worker starts as this process has, unless that is a program that has done other work.
    startup_seconds = min(time.process_time(), _MAX_STARTUP_SECONDS)
    scaler = AutoScaler(max_count, startup_seconds, capacity.read_available_memory_bytes)
    return WorkerPool(
        spider,
        Coordinator(total_concurrency),
        SharedSlots.create(resources.enter_context(ExitStack())),
        scaler if is_automatic else max_count,
    )


class WorkerPool:
    """Keeps the crawl at the number of workers that `size` gives, which may be an AutoScaler.

    This process is one of those workers while there are fewer than MIN_DEDICATED_WORKERS.
    """

    _session: CrawlSession

    def __init__(
        self,
        spider: PortalSpider,
        coordinator: Coordinator,
        address_slots: SharedSlots,
        size: AutoScaler | int,
    ) -> None:
        self._spider = spider
        self._crawler = spider.crawler
        self._coordinator = coordinator
        self._address_slots = address_slots
        self._size = size
        self.primary_role = ProcessRole(
            partial(coordinator.commit_batch, PRIMARY_ID), address_slots, self._shares_hosts
        )
        # Each worker, with the task that cleans up after it.
        self._workers: dict[WorkerProcess, asyncio.Task[None]] = {}
        self._is_closing = False
        self._restart_seconds = _MIN_RESTART_SECONDS
        self._next_start_time = 0.0
        self._close_task: asyncio.Future[None] | None = None

    def _shares_hosts(self, host_count: int) -> bool:
        return host_count >= MIN_SHARED_HOST_COUNT and bool(self._workers)

    async def run(self, session: CrawlSession) -> None:
        self._session = session
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            self._kill_unresponsive_workers()
            self._measure_load()
            self._adjust_workers()

    async def stop_workers(self) -> None:
        """Stop every worker, and wait until its changes are committed."""
        self._is_closing = True
        if self._workers:
            self._adjust_workers()
            await asyncio.wait(self._workers.values())

    def _kill_unresponsive_workers(self) -> None:
        # Polls are counted, so the time for which this process was suspended or busy is not.
        for worker in self._workers:
            worker.waited_seconds += _POLL_SECONDS
            if worker.waited_seconds > _TIMEOUT_SECONDS:
                logger.warning("Worker %d has not responded for %d s", worker.pid, _TIMEOUT_SECONDS)
                worker.waited_seconds = 0
                worker.kill()

    def _measure_load(self) -> None:
        if not isinstance(self._size, AutoScaler):
            return
        workers = self._workers
        is_stable = all(worker.has_joined and not worker.is_stopping for worker in workers)
        if not is_stable or len(workers) != self._get_process_count():
            self._size.reset_windows()
            return
        sample = LoadSample(
            time=time.monotonic(),
            cpu_seconds=time.process_time() + sum(worker.report.cpu_seconds for worker in workers),
            finished_count=self._coordinator.finished_count,
            unfinished_count=self._coordinator.unfinished_count,
            host_count=self._coordinator.leased_host_count,
            has_parser_subprocess=self._session.parser.has_subprocess,
        )
        self._size.record_load(sample)

    def _get_process_count(self) -> int:
        """Return the number of secondary workers that should be running."""
        engine = self._crawler.engine
        self._is_closing |= internals.is_closing(engine)
        has_work = self._coordinator.unfinished_count or self._session.job_config.continuous
        if self._is_closing or engine.paused or not has_work:
            return 0
        count = self._size.worker_count if isinstance(self._size, AutoScaler) else self._size
        return count if count >= MIN_DEDICATED_WORKERS else count - 1

    def _adjust_workers(self) -> None:
        process_count = self._get_process_count()
        running_workers = [worker for worker in self._workers if not worker.is_stopping]
        for worker in running_workers[process_count:]:
            worker.request_stop()
        while len(self._workers) < process_count and time.monotonic() >= self._next_start_time:
            try:
                worker = WorkerProcess(
                    self._build_spec(), self._handle_call, self._apply_notification
                )
            except OSError as error:
                logger.warning("A worker could not be started: %s", error)
                self._delay_restart()
            else:
                self._workers[worker] = self._session.start_task(self._clean_up_after(worker))

    def _delay_restart(self) -> None:
        self._next_start_time = time.monotonic() + self._restart_seconds
        self._restart_seconds = min(2 * self._restart_seconds, _MAX_RESTART_SECONDS)

    def _build_spec(self) -> WorkerSpec:
        session = self._session
        assert session.storage.directory
        loggers = [logging.root, *logging.root.manager.loggerDict.values()]
        # ``runspider`` imports a top-level module from a directory that it then takes off the path.
        spider_module = sys.modules[type(self._spider).__module__]
        spider_path = None if spider_module.__package__ else spider_module.__file__
        return WorkerSpec(
            pickled_spider=pickle.dumps(SpiderSpec.from_spider(self._spider)),
            import_path=[str(Path(spider_path).parent)] if spider_path else [],
            job_directory=session.storage.directory,
            job_config=session.job_config,
            is_new_job=session.is_new_job,
            address_slot_descriptors=self._address_slots.descriptors,
            forwarded_signals=[name for name in _COUNTED_SIGNALS if self._list_counters(name)],
            logger_levels={
                item.name: item.level for item in loggers if isinstance(item, logging.Logger)
            },
            handler_level=min(
                (handler.level for handler in logging.root.handlers), default=logging.WARNING
            ),
        )

    def _list_counters(self, signal_name: str) -> list[Callable[..., None]]:
        """Return the methods by which the CloseSpider extension counts the signal `signal_name`."""
        listeners = internals.get_listeners(self._crawler, getattr(signals, signal_name))
        return [
            listener
            for listener in listeners
            if ismethod(listener) and isinstance(listener.__self__, CloseSpider)
        ]

    def _handle_call(self, worker: WorkerProcess, call: Call) -> object:
        backend = self._session.worker.backend
        if isinstance(call, MetadataUpdate):
            return backend.call_from_thread(
                lambda view: view.set_metadata(call.metadata, overwrite=call.overwrite)
            )
        commit_batch = partial(self._coordinator.commit_batch, worker.pid)
        return backend.call_from_thread(commit_batch, backend.admission, call)

    def _apply_notification(self, worker: WorkerProcess, notification: Notification) -> None:
        match notification:
            case LogEntry(logger_name, level, text):
                extra = {"spider": self._spider}
                logging.getLogger(logger_name).log(level, "%s", text, extra=extra)
            case ForwardedSignal(name):
                for count_signal in self._list_counters(name):
                    count_signal(**dict.fromkeys(_COUNTED_SIGNALS[name]))
            case Report() if not worker.last_message:
                self._apply_report(worker, notification)
            case Closed(report):
                self._apply_report(worker, report)
                worker.last_message = notification

    def _apply_report(self, worker: WorkerProcess, report: Report) -> None:
        """Add what `worker` has counted since its previous report to this process's totals."""
        previous, worker.report = worker.report, report
        if not worker.is_stopping:
            worker.waited_seconds = 0
        self._session.user_exception_count += (
            report.user_exception_count - previous.user_exception_count
        )
        stats = self._crawler.stats
        for name, value in report.stats.items():
            if name.endswith("max"):
                stats.max_value(name, value)
            else:
                stats.inc_value(name, value - previous.stats.get(name, 0))

    async def _clean_up_after(self, worker: WorkerProcess) -> None:
        """Wait for the exit of `worker`, and then give its hosts to the others."""
        session = self._session
        try:
            exit_code = await worker.wait_for_exit()
            # A page that it had written must be in the catalog before its URL is leased again.
            await session.store.recover_commit()
            await session.worker.backend.call(self._coordinator.remove_worker, worker.pid)
            await session.worker.backend.call(delete_heartbeat, worker.pid)
            session.worker.synchronizer.request_sync()
            self._handle_exit(worker, exit_code)
        finally:
            del self._workers[worker]

    def _handle_exit(self, worker: WorkerProcess, exit_code: int) -> None:
        """Close the crawl if `worker` closed for a reason of its own, or report that it died."""
        closed = worker.last_message
        if closed and worker.has_joined and closed.error_message:
            raise UserError(closed.error_message)
        if closed and worker.has_joined and closed.reason != "shutdown":
            self._is_closing = True
            self._close_task = asyncio.ensure_future(
                self._crawler.engine.close_spider_async(reason=closed.reason, error=closed.is_error)
            )
        elif not worker.is_stopping:
            logger.warning(
                "Worker %d %s, and will be replaced", worker.pid, _describe_exit(exit_code, closed)
            )
            # A kill or a request to shut down came from outside, so it is not likely to recur.
            if exit_code == -signal.SIGKILL or (closed and not closed.error_message):
                self._restart_seconds = _MIN_RESTART_SECONDS
            self._delay_restart()
            if isinstance(self._size, AutoScaler):
                self._size.record_death()


def _describe_exit(exit_code: int, closed: Closed | None) -> str:
    if closed and closed.error_message:
        return f"could not start ({closed.error_message})"
    if exit_code < 0:
        return f"was killed by signal {-exit_code}"
    return f"exited with status {exit_code}"
