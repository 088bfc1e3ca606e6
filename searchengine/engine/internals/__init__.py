"""Every use of a private API of Scrapy or PyDispatcher.

``check_private_names`` verifies at the start of a crawl that the names exist, and
tests/test_internals.py detects changes in the code behind them.
"""

import asyncio
from collections.abc import Callable, Collection, Coroutine
from functools import lru_cache
from importlib.metadata import version
from operator import attrgetter
from typing import Any

from pydispatch import dispatcher
from scrapy import Request, signals
from scrapy.core.downloader.handlers import DownloadHandlers
from scrapy.core.engine import EngineState, ExecutionEngine
from scrapy.crawler import Crawler
from scrapy.http import Response, TextResponse
from scrapy.http import request as request_module
from scrapy.utils.defer import maybe_deferred_to_future
from twisted.python.failure import Failure
from w3lib.encoding import html_body_declared_encoding, http_content_type_encoding, read_bom

from searchengine.crawl.fetch import get_header
from searchengine.errors import UserError
from searchengine.urls.normalization import load_public_suffix_list

_ANY_SENDER = id(dispatcher.Any)
_CLOSING_STATES = (EngineState.SPIDER_CLOSING, EngineState.STOPPING, EngineState.STOPPED)
_parse_header_charset = lru_cache(maxsize=64)(http_content_type_encoding)
_ENGINE_ATTRIBUTES = [
    "_start_scheduled_request",
    "_handle_downloader_output",
    "scraper._handle_spider_error",
    "_slot.nextcall.schedule",
    "_slot.scheduler",
    "_slot.add_request",
    "_slot.remove_request",
]


def check_private_names(crawler: Crawler) -> None:
    """Raise UserError if an installed library lacks a private name that this package uses."""
    for library, instance, names in (
        ("scrapy", crawler.engine, _ENGINE_ATTRIBUTES),
        ("scrapy", crawler, ["_started"]),
        ("scrapy", DownloadHandlers, ["_get_handler"]),
        ("scrapy", request_module, ["_active_crawler.set"]),
        ("scrapy", TextResponse, ["_encoding"]),
        ("pydispatcher", dispatcher, ["connections.get", "getReceivers", "liveReceivers"]),
    ):
        _require_attributes(library, instance, names)


def _require_attributes(library: str, owner: object, names: list[str]) -> None:
    for name in names:
        try:
            attrgetter(name)(owner)
        except AttributeError:
            raise UserError(
                f"{library} {version(library)} has no {name}, which searchengine needs;"
                " install the version in searchengine's requirements"
            ) from None


class EngineHooks:
    """Patches ``engine`` to pass each scheduled request to ``start_request``, for the runner."""

    def __init__(self, engine: ExecutionEngine, start_request: Callable[[Request], None]) -> None:
        assert engine._slot
        self._engine = engine
        self._slot = engine._slot
        self._start_request = start_request
        self._tasks: dict[Request, asyncio.Task[None]] = {}
        # Makes the engine poll the scheduler now. Otherwise it polls every 5 s.
        self.wake: Callable[[], None] = self._slot.nextcall.schedule
        engine._start_scheduled_request = self._start_next_request  # type: ignore[method-assign]

    def _start_next_request(self) -> bool:
        request = self._slot.scheduler.next_request()
        if request is None:
            self._engine.signals.send_catch_log(signals.scheduler_empty)
            return False
        self._start_request(request)
        return True

    def run_task(self, request: Request, coroutine: Coroutine[Any, Any, None]) -> None:
        """Run ``coroutine`` as a task that the engine waits for on closing. It must not raise."""
        self._slot.add_request(request)
        self._tasks[request] = asyncio.create_task(self._run_in_slot(request, coroutine))

    async def _run_in_slot(self, request: Request, coroutine: Coroutine[Any, Any, None]) -> None:
        request_module._active_crawler.set(self._engine.crawler)  # for ``await Request(...)``
        try:
            await coroutine
        finally:
            del self._tasks[request]
            self._slot.remove_request(request)
            self.wake()

    async def pass_to_scraper(self, result: Request | Response | Failure, request: Request) -> None:
        """Pass ``result`` to the engine, which runs the callback or errback and the pipelines."""
        await maybe_deferred_to_future(self._engine._handle_downloader_output(result, request))

    def report_callback_error(self, error: Exception, response: Response) -> None:
        assert response.request
        self._engine.scraper._handle_spider_error(error, response.request, response)


def is_closing(engine: ExecutionEngine) -> bool:
    return engine.state in _CLOSING_STATES


def is_shell(crawler: Crawler) -> bool:
    """Return whether this is Scrapy's shell, which opens a spider but does not start the crawl."""
    return not crawler._started


def is_one_off(crawler: Crawler) -> bool:
    """Return whether the command is ``shell``, ``fetch``, ``view``, ``parse`` or ``check``."""
    # All but the shell replace the spider's ``start`` method.
    return is_shell(crawler) or crawler.spidercls.start.__module__.startswith("scrapy.commands.")


def get_handler(handlers: DownloadHandlers, name: str) -> object:
    return handlers._get_handler(name)


def cache_charset(response: TextResponse) -> str:
    """Return the charset of ``response``, and cache it. Scrapy would detect it at each access."""
    # These are the steps of ``response.encoding``, which keeps a weak dictionary entry for each.
    response._encoding = charset = (
        response._encoding
        or read_bom(response.body)[0]
        or _parse_header_charset(get_header(response, "Content-Type"))
        or html_body_declared_encoding(response.body)
        or response.encoding
    )
    return charset


def keep_cookies_offline() -> None:
    """Make Scrapy's cookie middleware use the bundled Public Suffix List, not a downloaded one."""
    from scrapy.downloadermiddlewares import cookies  # It imports requests, which is slow.

    _require_attributes("scrapy", cookies, ["_split_domain"])
    cookies._split_domain = load_public_suffix_list()


def get_listeners(crawler: Crawler, signal: object) -> list[object]:
    """Return the receivers of ``signal``, without those that are connected to all signals."""
    receivers = [
        *dispatcher.getReceivers(crawler, signal),
        *dispatcher.getReceivers(dispatcher.Any, signal),
    ]
    return list(dispatcher.liveReceivers(receivers))


def count_listeners(crawler: Crawler, signals: Collection[object]) -> int:
    """Return the number of receivers of ``signals``.

    This is far faster than sending a signal with no receiver, which takes as long as a middleware.
    """
    count = 0
    for sender in (id(crawler), _ANY_SENDER):
        if receivers_by_signal := dispatcher.connections.get(sender):
            for signal in signals:
                if signal in receivers_by_signal:
                    count += len(receivers_by_signal[signal])
            if dispatcher.Any in receivers_by_signal:
                count += len(receivers_by_signal[dispatcher.Any])
    return count
