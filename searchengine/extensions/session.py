"""Opens a crawl session from Scrapy's settings and spider, closes it, and reports its errors."""

import asyncio
import logging
import sys
import threading
from collections.abc import Callable, Mapping
from contextlib import AsyncExitStack
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

from scrapy import Spider, signals
from scrapy.crawler import Crawler
from scrapy.exceptions import CloseSpider
from scrapy.extensions.feedexport import FeedExporter
from scrapy.settings import BaseSettings
from twisted.python.failure import Failure

from searchengine import defaults
from searchengine.adapters import SessionOwner, session_closing, session_opened
from searchengine.config import names, project
from searchengine.config.arguments import check_arguments, read_file_values, read_job_overrides
from searchengine.config.crawl import Config
from searchengine.config.job_config_update import FileValues
from searchengine.config.job_record import JobRecord
from searchengine.config.loader import get_bloom_capacity, load_config
from searchengine.config.location import JOBS_DIRECTORY_NAME, resolve_job_directory
from searchengine.config.secrets import get_authorization_header, mask_logged_settings
from searchengine.config.values import get_bool, get_string_list
from searchengine.crawl.session import SESSION_ERRORS, CrawlSession, ProcessRole
from searchengine.crawl.storage import DirectoryStorage, OpenJob, Storage, open_job
from searchengine.engine import internals
from searchengine.engine.downloader import Downloader
from searchengine.engine.handler import GuardedHttpHandler
from searchengine.engine.responses import decode_body
from searchengine.errors import InvalidInputError, UserError
from searchengine.fetch.dns import DnsClient
from searchengine.frontier.bloom.sizing import MIN_CAPACITY
from searchengine.middlewares.listings import ListingsMiddleware
from searchengine.middlewares.robots import RobotsMiddleware
from searchengine.spiders.portal import PortalSpider
from searchengine.system.terminal import sanitize_line
from searchengine.workers.pool import WorkerPool, create_pool

logger = logging.getLogger(__name__)


class SessionExtension(SessionOwner):
    """Owns the crawl session. The scheduler opens and closes it, and other components use it."""

    def __init__(self, crawler: Crawler) -> None:
        self._crawler = crawler
        # The first error that failed the crawl.
        self._error_message = ""
        self._resources = AsyncExitStack()
        self._pool: WorkerPool | None = None
        self._stop_task: asyncio.Future[None] | None = None
        crawler.signals.connect(self._require_session, signals.spider_opened)

    @classmethod
    def from_crawler(cls, crawler: Crawler) -> Self:
        mask_logged_settings()
        return cls(crawler)

    def _require_session(self) -> None:
        # It is connected late, so that the error is the last line and decides the exit status.
        self._crawler.signals.connect(self._report_error, signals.spider_closed)
        if not self.session:
            self._error_message = self._error_message or f"SCHEDULER must be {defaults.SCHEDULER}"
            raise CloseSpider("trouble", error=True)

    async def open(self, spider: Spider, wake: Callable[[], None]) -> None:
        """Start the session. If that fails, ``session`` stays None and the spider is closed."""
        try:
            session = await self._create_session(spider, wake)
            await session.start()
            if self._pool:
                session.start_task(self._pool.run(session))
        except SESSION_ERRORS as error:
            self._error_message = str(error)
            await self._resources.aclose()
            return
        self.session = session
        for _, result in self._crawler.signals.send_catch_log(session_opened):
            if isinstance(result, Failure):
                self._stop_with_error(UserError(f"a component could not start: {result.value!r}"))

    async def _create_session(self, spider: Spider, wake: Callable[[], None]) -> CrawlSession:
        _validate_setup(spider)
        config = load_spider_config(spider, {})
        is_one_off = internals.is_one_off(self._crawler)
        overrides: dict[str, Any] = {}
        file_values = FileValues()
        storage: Storage
        if is_one_off:
            # Scrapy's fetch, shell and parse commands leave no files.
            temporary_directory = TemporaryDirectory(ignore_cleanup_errors=True)
            directory = Path(self._resources.enter_context(temporary_directory))
            storage = DirectoryStorage(directory / "job", True, MIN_CAPACITY)
            config = replace(config, data_dir=directory / "data", min_free_bytes=0, warc_dir=None)
        else:
            project.check_file_is_present()
            overrides = read_job_overrides(spider)
            has_default_seeds = type(spider).start is PortalSpider.start
            file_values = read_file_values(spider, overrides, has_default_seeds=has_default_seeds)
            storage = _create_storage(spider)
        self._pool = create_pool(spider, config, self._resources) if not is_one_off else None
        record = JobRecord() if is_one_off else JobRecord.load()
        job = await asyncio.to_thread(open_job, storage, config, overrides, file_values, record)
        if job.config.settings != overrides.get("settings", {}):
            config = load_spider_config(spider, job.config.settings)
        role = self._pool.primary_role if self._pool else ProcessRole()
        return self._build_session(config, job, role, wake)

    def _build_session(
        self, config: Config, job: OpenJob, role: ProcessRole, wake: Callable[[], None]
    ) -> CrawlSession:
        dns = DnsClient(
            servers=config.dns_servers, cache_size=config.dns_cache_size, timeout=config.dns_timeout
        )
        self._resources.push_async_callback(dns.close)
        return CrawlSession(
            config,
            job,
            dns=dns,
            resources=self._resources,
            wake=wake,
            on_error=self._stop_with_error,
            decode_body=decode_body,
            allowed_networks=get_string_list(self._crawler.settings, "ALLOWED_NETWORKS"),
            is_one_off=internals.is_one_off(self._crawler),
            role=role,
        )

    def _stop_with_error(self, error: Exception) -> None:
        """Close the spider with a non-zero exit status. The job can be resumed."""
        # The shell exits with the session open, which ends the session's threads.
        is_exiting = isinstance(error, RuntimeError) or not threading.main_thread().is_alive()
        if self._error_message or (is_exiting and internals.is_shell(self._crawler)):
            return
        if not isinstance(error, SESSION_ERRORS):
            logger.error("Stopping the crawl after an unexpected error", exc_info=error)
        self._error_message = str(error) or repr(error)
        self._stop_task = asyncio.ensure_future(
            self._crawler.engine.close_spider_async(reason="trouble", mode="fast", error=True)
        )

    async def close(self, reason: str) -> None:
        if not self.session:
            return
        if self._pool:
            await self.session.run_guarded(self._pool.stop_workers())
        is_finished = reason == "finished"
        error_message = await self.session.stop(is_finished=is_finished and not self._error_message)
        self._error_message = self._error_message or error_message
        await self._crawler.signals.send_catch_log_async(
            session_closing,
            reason=reason,
            error_message=self._error_message,
            dont_log=SESSION_ERRORS,
        )
        await self.session.run_guarded(self._resources.aclose())
        if is_finished and not self._error_message:
            self.session.storage.discard_state()

    def _report_error(self) -> None:
        if self._error_message:
            settings = self._crawler.settings
            self._crawler.stats.set_value("finish_reason_error", True)
            logger.error("%s", sanitize_line(self._error_message))
            if settings["LOG_FILE"] or not settings.getbool("LOG_ENABLED"):
                print(f"error: {sanitize_line(self._error_message)}", file=sys.stderr)


def _validate_setup(spider: Spider) -> None:
    internals.check_private_names(spider.crawler)
    project.check_settings(spider.settings)
    if isinstance(spider, PortalSpider):
        user_classes = [cls for cls in type(spider).__mro__ if cls not in PortalSpider.__mro__]
        check_arguments(spider.argument_names, user_classes)
    get_authorization_header(spider)  # It validates the HTTP authentication settings.
    if get_bool(spider.settings, "COOKIES_ENABLED"):
        internals.keep_cookies_offline()
    _reject_unsupported_features(spider.crawler)


def _reject_unsupported_features(crawler: Crawler) -> None:
    """Raise InvalidInputError for a setting or signal listener that would have no effect."""
    downloader: object = crawler.engine.downloader
    if not isinstance(downloader, Downloader):
        raise InvalidInputError(f"DOWNLOADER must be {defaults.DOWNLOADER}")
    unsupported_settings = dict(names.UNSUPPORTED_SETTINGS)
    unsupported_signals = list(names.UNSUPPORTED_SIGNALS)
    handlers = (internals.get_handler(downloader.handlers, scheme) for scheme in ("http", "https"))
    if all(isinstance(handler, GuardedHttpHandler) for handler in handlers):
        unsupported_settings |= names.HANDLER_UNSUPPORTED_SETTINGS
        unsupported_signals += names.HANDLER_UNSUPPORTED_SIGNALS
    names.reject_unsupported_settings(crawler.settings, unsupported_settings)
    for signal_name in unsupported_signals:
        for listener in internals.get_listeners(crawler, getattr(signals, signal_name)):
            if not isinstance(getattr(listener, "__self__", None), FeedExporter):
                listener_name = getattr(listener, "__qualname__", listener)
                raise InvalidInputError(
                    f"the signal {signal_name} is not supported, and {listener_name} listens to it"
                )


def load_spider_config(spider: Spider, saved_settings: Mapping[str, Any]) -> Config:
    """Return the configuration from the settings of ``spider`` and the job's ``saved_settings``.

    robots.txt and sitemaps are turned off if their middleware is disabled.
    """
    settings = BaseSettings(spider.settings)
    settings.setdict(dict(saved_settings), "cmdline")
    config = load_config(settings)
    has_robots = spider.crawler.get_downloader_middleware(RobotsMiddleware) is not None
    has_sitemaps = spider.crawler.get_downloader_middleware(ListingsMiddleware) is not None
    politeness = config.politeness
    return replace(
        config,
        politeness=replace(politeness, obey_robots=politeness.obey_robots and has_robots),
        # Another spider's ``parse`` does not expect the pages that a sitemap lists.
        sitemaps_enabled=(
            config.sitemaps_enabled and has_sitemaps and isinstance(spider, PortalSpider)
        ),
    )


def _create_storage(spider: Spider) -> Storage:
    if spider.settings["REDIS_URL"]:
        # An embedded crawl does not import the Redis client.
        from searchengine.engine.redis_storage import RedisStorage

        return RedisStorage(spider.crawler)
    capacity = get_bloom_capacity(spider.settings)
    directory, is_temporary = resolve_job_directory(spider)
    is_temporary = is_temporary or directory.parent.name == JOBS_DIRECTORY_NAME
    return DirectoryStorage(directory, is_temporary, capacity)
