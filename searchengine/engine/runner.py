"""Runs each scheduled request from its download to its completion, in one asyncio task."""

import asyncio
import logging
from codecs import BOM_UTF8
from collections.abc import Callable
from typing import cast

from scrapy import Request, Spider, signals
from scrapy.crawler import Crawler
from scrapy.exceptions import CloseSpider, DropItem, IgnoreRequest
from scrapy.extensions.corestats import CoreStats
from scrapy.http import Response, TextResponse
from scrapy.logformatter import LogFormatter
from scrapy.pipelines import ItemPipelineManager
from scrapy.spidermiddlewares import depth, httperror, referer, start
from scrapy.utils.log import logformatter_adapter
from twisted.python.failure import Failure

from searchengine.adapters import get_error
from searchengine.crawl.fetch import (
    Cancelled,
    Duplicate,
    Fetch,
    Outcome,
    Raised,
    Rejected,
    Replaced,
    Responded,
    SitemapParsed,
)
from searchengine.crawl.session import CrawlSession
from searchengine.engine import internals
from searchengine.engine.downloader import Downloader
from searchengine.engine.responses import build_response
from searchengine.extract.scan import panic_guard
from searchengine.frontier.contract import Queue
from searchengine.frontier.worker.leases import FetchKind
from searchengine.pipelines import StorePipeline
from searchengine.spiders.portal import PortalSpider

engine_logger = logging.getLogger("scrapy.core.engine")
scraper_logger = logging.getLogger("scrapy.core.scraper")

_PAGE_SIGNALS = (signals.response_received, signals.item_scraped)
# The kinds of fetch whose response or error goes to the spider.
_SPIDER_KINDS = (FetchKind.PAGE, FetchKind.REQUEST)
# These spider middlewares have no effect on a 2xx response or on an item.
_PASSIVE_MIDDLEWARES = {
    depth.DepthMiddleware,
    httperror.HttpErrorMiddleware,
    referer.RefererMiddleware,
    start.StartSpiderMiddleware,
}


class Runner:
    """Replaces the engine's code path from the scheduler to the item pipelines.

    That path takes more CPU time than parsing a page. So a page skips the steps that no user code
    can observe:

    - the scraper and spider middlewares, unless there is a custom callback or spider middleware;
    - also the signals, log messages and pipeline manager, unless one of them has a consumer;
    - and then also decoding, if the body is UTF-8.

    ``get_unscheduled_request`` returns the next request that an awaited one depends on, such as a
    robots.txt. ``discard_request`` is called with the key of each custom request that has finished.
    """

    def __init__(
        self,
        crawler: Crawler,
        spider: Spider,
        session: CrawlSession,
        get_unscheduled_request: Callable[[], Request | None],
        discard_request: Callable[[int], None],
    ) -> None:
        self._crawler = crawler
        self._spider = spider
        self._session = session
        self._get_unscheduled_request = get_unscheduled_request
        self._discard_request = discard_request
        self._downloader = cast(Downloader, crawler.engine.downloader)
        self._skips_scraper = _can_skip_scraper(crawler, spider)
        self._has_default_read_page = _has_default_method(spider, "read_page")
        self._store_pipeline = _find_sole_pipeline(crawler)
        # The outcomes of the fetches in progress for which user code has raised an exception.
        self._raised_outcomes: dict[Fetch, Raised] = {}
        self._hooks = internals.EngineHooks(crawler.engine, self._start_request)
        crawler.signals.connect(self._record_exception, signals.spider_error)
        crawler.signals.connect(self._record_exception, signals.item_error)

    @property
    def blocks_scheduled_requests(self) -> bool:
        return self._downloader.post_processor.blocks_scheduled_requests

    def wake_engine(self) -> None:
        """Make the engine poll the scheduler. If it is paused, serve only awaited requests."""
        self._hooks.wake()
        if self._session.backlog.awaited_count:
            engine = self._crawler.engine
            if engine.paused or not engine.running:
                asyncio.get_running_loop().call_soon(self._start_unscheduled_requests)

    def _start_unscheduled_requests(self) -> None:
        while self._session.backlog.awaited_count and (request := self._get_unscheduled_request()):
            self._start_request(request)

    def _start_request(self, request: Request) -> None:
        self._hooks.run_task(request, self._run_fetch(Fetch.for_request(request)))

    async def _run_fetch(self, fetch: Fetch) -> None:
        try:
            outcome = await self._downloader.download_fetch(fetch)
            if fetch.kind in _SPIDER_KINDS and isinstance(outcome, Responded):
                outcome = await self._scrape_response(fetch, outcome)
            else:
                await self._report_outcome(fetch, outcome)
            outcome = self._raised_outcomes.pop(fetch, outcome)
            if fetch.lease.delay:  # A group commit resumes all of its pages at once.
                await self._session.backlog.wait_for_own_iteration()
            queue = await self._session.recorder.record_completion(fetch, outcome)
            if fetch.kind is FetchKind.REQUEST and queue in (Queue.DONE, Queue.ERROR):
                self._discard_request(fetch.lease.entry.key)
        except Exception as error:
            self._session.stop_with_error(error)
        finally:
            self._session.backlog.remove_response(fetch)

    def _record_exception(self, failure: Failure, response: object) -> None:
        self._session.user_exception_count += 1
        if (fetch := Fetch.find_by_result(response)) and failure.value:
            self._raised_outcomes[fetch] = Raised(
                failure.value, is_intentional=isinstance(failure.value, IgnoreRequest)
            )

    async def _report_outcome(self, fetch: Fetch, outcome: Outcome) -> None:
        """Report to Scrapy an ``outcome`` that has no response for a callback."""
        request = fetch.request
        if (
            fetch.transfer
            and fetch.transfer.status
            and isinstance(outcome, Responded | Rejected | Duplicate | SitemapParsed)
        ):
            response = fetch.response or build_response(request, fetch.transfer)
            response.request = request
            self._signal_response(response)
        if isinstance(outcome, Replaced):
            await self._hooks.pass_to_scraper(outcome.request, request)
        elif (error := get_error(outcome)) and self._needs_scraper(fetch, outcome, error):
            failure = Failure(error, type(error), error.__traceback__)  # type: ignore[no-untyped-call]
            await self._hooks.pass_to_scraper(failure, request)

    def _needs_scraper(self, fetch: Fetch, outcome: Outcome, error: BaseException) -> bool:
        """Return whether ``error`` closes the spider, must be logged, or can reach user code."""
        if isinstance(outcome, Cancelled):
            return isinstance(error, CloseSpider)
        has_user_code = bool(fetch.request.errback) or not self._skips_scraper
        return not isinstance(error, IgnoreRequest) or (
            fetch.kind in _SPIDER_KINDS and has_user_code
        )

    async def _scrape_response(self, fetch: Fetch, outcome: Responded) -> Outcome:
        request = fetch.request
        response = outcome.response
        response.request = response.request or request
        if fetch.is_speculative_miss:  # It is expected, so it goes to no errback and no log.
            return outcome
        is_page = response.request is request and not (request.callback or request.cb_kwargs)
        self._session.backlog.add_response(fetch, len(response.body))
        if self._skips_scraper and is_page and 200 <= response.status < 300:
            await self._parse_directly(fetch, response)
        else:
            self._signal_response(response)
            await self._hooks.pass_to_scraper(response, request)
        is_noindex = fetch.spider_output and "noindex" in fetch.spider_output.page.directives
        return Rejected("noindex") if is_noindex and response.status < 300 else outcome

    async def _parse_directly(self, fetch: Fetch, response: Response) -> None:
        """Parse ``response`` and process its item without Scrapy's scraper."""
        # The other responses of this event-loop iteration release their download slots first.
        if fetch.lease.delay:
            await self._session.backlog.wait_for_own_iteration()
        else:
            await asyncio.sleep(0)
        try:
            with panic_guard:
                if self._has_default_read_page and isinstance(response, TextResponse):
                    fetch.parsed_response = await self._session.parser.parse_response(
                        fetch, response
                    )
                if self._store_pipeline and not self._has_listeners():
                    await self._store_page(self._store_pipeline, fetch, response)
                else:
                    await self._run_pipelines(response)
        except Exception as error:
            self._hooks.report_callback_error(error, response)

    def _signal_response(self, response: Response) -> None:
        request = response.request
        assert request
        if log_entry := self._crawler.logformatter.crawled(request, response, self._spider):
            engine_logger.log(*logformatter_adapter(log_entry), extra={"spider": self._spider})
        self._crawler.signals.send_catch_log(
            signals.response_received, response=response, request=request, spider=self._spider
        )

    def _has_listeners(self) -> bool:
        """Return whether debug logging is on, or a page's signals have a non-default listener."""
        # CoreStats is connected once to each signal.
        return (
            internals.count_listeners(self._crawler, _PAGE_SIGNALS) != len(_PAGE_SIGNALS)
            or _has_debug_handler(engine_logger)
            or _has_debug_handler(scraper_logger)
        )

    async def _run_pipelines(self, response: Response) -> None:
        self._signal_response(response)
        for item in self._spider.parse(response):
            await self._crawler.engine.scraper.start_itemproc_async(item, response=response)

    async def _store_page(self, pipeline: StorePipeline, fetch: Fetch, response: Response) -> None:
        stats = self._crawler.stats
        stats.inc_value("response_received_count")
        raw_response = _get_utf8_response(response) if self._has_default_read_page else None
        fetch.stays_undecoded = raw_response is not None
        for item in self._spider.parse(response):
            try:
                if raw_response:
                    await pipeline.store_item(item, raw_response)
                else:
                    await pipeline.process_item(item)
            except DropItem:  # The page was removed, or the store failed and the crawl is stopping.
                return
            stats.inc_value("item_scraped_count")


def _has_debug_handler(logger: logging.Logger) -> bool:
    """Return whether a DEBUG record of ``logger`` would reach a filter or be emitted.

    Scrapy sets its loggers to DEBUG, and applies LOG_LEVEL only to the root logger's handlers.
    """
    if not logger.isEnabledFor(logging.DEBUG):
        return False
    ancestor: logging.Logger | None = logger
    while ancestor:
        for handler in ancestor.handlers:
            if handler.level <= logging.DEBUG and not isinstance(handler, logging.NullHandler):
                return True
        ancestor = ancestor.parent if ancestor.propagate else None
    return bool(logger.filters)


def _can_skip_scraper(crawler: Crawler, spider: Spider) -> bool:
    middleware_types = set(map(type, crawler.engine.scraper.spidermw.middlewares))
    return _has_default_method(spider, "parse") and middleware_types <= _PASSIVE_MIDDLEWARES


def _has_default_method(spider: Spider, name: str) -> bool:
    return getattr(getattr(spider, name, None), "__func__", None) is getattr(PortalSpider, name)


def _find_sole_pipeline(crawler: Crawler) -> StorePipeline | None:
    """Return the store pipeline if it is the only one, and Scrapy's item handling is unmodified."""
    manager = crawler.engine.scraper.itemproc
    components = (manager, crawler.logformatter, crawler.get_extension(CoreStats))
    if tuple(map(type, components)) != (ItemPipelineManager, LogFormatter, CoreStats):
        return None
    match manager.middlewares:
        case [pipeline] if type(pipeline) is StorePipeline:
            return pipeline
    return None


def _get_utf8_response(response: Response) -> TextResponse | None:
    """Return ``response`` if its body can be stored without decoding, and otherwise None.

    The pipeline needs the text of a page at a hash route, and a record has no byte order mark.
    """
    if not isinstance(response, TextResponse) or response.encoding != "utf-8":
        return None
    return None if "#" in response.url or response.body.startswith(BOM_UTF8) else response
