"""The downloader: it runs each request through the middlewares, a handler and post-processing."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from scrapy import Request, Spider, signals
from scrapy.core.downloader.handlers import DownloadHandlers
from scrapy.core.downloader.handlers.file import FileDownloadHandler
from scrapy.core.downloader.middleware import DownloaderMiddlewareManager
from scrapy.crawler import Crawler
from scrapy.downloadermiddlewares.httpproxy import HttpProxyMiddleware
from scrapy.exceptions import CloseSpider, DownloadCancelledError, IgnoreRequest
from scrapy.http import Response, TextResponse
from scrapy.utils.defer import ensure_awaitable
from scrapy.utils.deprecate import argument_is_required
from scrapy.utils.misc import build_from_crawler
from twisted.internet.defer import Deferred
from twisted.python.failure import Failure

from searchengine.adapters import (
    EndFetch,
    SessionComponent,
    build_subrequest,
    get_error,
    session_closing,
    session_opened,
)
from searchengine.crawl.fetch import (
    Aborted,
    Cancelled,
    Failed,
    Fetch,
    Outcome,
    Raised,
    Redirected,
    Replaced,
    Responded,
)
from searchengine.crawl.redaction import redact_redirect
from searchengine.crawl.session import CrawlSession
from searchengine.engine import internals
from searchengine.engine.handler import GuardedHttpHandler, ThirdPartyHandlers
from searchengine.errors import UserError
from searchengine.extract import isolated_scan
from searchengine.extract.scan import ParserPanicError, panic_guard
from searchengine.frontier.worker.frontier import LeaseExpiredError
from searchengine.frontier.worker.leases import FetchKind
from searchengine.reasons import FetchError, Reason
from searchengine.urls.normalization import WEB_SCHEMES, normalize_url

if TYPE_CHECKING:
    from searchengine.engine.rendering import Renderer

logger = logging.getLogger(__name__)

# How long requests in flight may continue after the crawl is told to stop.
GRACE_SECONDS = 2

_STOPPING_MESSAGE = "the crawl is stopping"
_SCHEDULING_SIGNALS = (signals.request_scheduled,)
_DOWNLOAD_SIGNALS = (
    signals.request_reached_downloader,
    signals.response_downloaded,
    signals.request_left_downloader,
)


class Downloader(SessionComponent):
    """Replaces Scrapy's downloader.

    It has no queues or delays, because the frontier leases a URL only when it may be requested.
    """

    # It is built when the session opens, so that an invalid setting stops the crawl then.
    _middleware_chain: MiddlewareChain

    def __init__(self, crawler: Crawler) -> None:
        super().__init__(crawler)
        self.handlers = DownloadHandlers(crawler)
        self.middleware = build_from_crawler(DownloaderMiddlewareManager, crawler)
        self.active: dict[Request, asyncio.Task[Any] | None] = {}
        self._is_stopped = False
        self._scanner = isolated_scan.AsyncIsolatedScanner()
        crawler.signals.connect(self._on_session_opened, session_opened)

    @cached_property
    def post_processor(self) -> PostDownloadProcessor:
        return PostDownloadProcessor(self.session, self._download_unscheduled)

    @cached_property
    def _third_party_handlers(self) -> ThirdPartyHandlers:
        # It is lazy because the default RETRY_EXCEPTIONS import Twisted's whole HTTP client.
        return ThirdPartyHandlers(
            self.session,
            self.handlers.download_request_async,
            self.crawler.settings.getlist("RETRY_EXCEPTIONS"),
        )

    def _on_session_opened(self) -> None:
        self.crawler.signals.connect(self.post_processor.close, session_closing)
        self.session.start_task(self._stop_after_grace_period())
        if self.crawler.settings.getpriority("RETRY_EXCEPTIONS"):
            _ = self._third_party_handlers  # This validates the setting.
        self._middleware_chain = MiddlewareChain(
            self.middleware.middlewares,
            self.crawler.spider,
            self._send_request,
            handles_response_errors=self.crawler.settings.getbool(
                "DOWNLOADER_MIDDLEWARE_RESPONSE_EXCEPTIONS"
            ),
        )

    async def _stop_after_grace_period(self) -> None:
        while not internals.is_closing(self.crawler.engine):
            await asyncio.sleep(0.1)
        await asyncio.sleep(GRACE_SECONDS)
        await self.stop()

    def needs_backout(self) -> bool:
        return self.session.worker.frontier.is_full or self.session.backlog.is_full

    async def download_fetch(self, fetch: Fetch) -> Outcome:
        """Download ``fetch``, release its slot, post-process it and return its outcome."""
        outcome = await self._run_step(fetch, self._run_middlewares)
        outcome = self.session.recorder.record_download(fetch, outcome)
        if self.post_processor.is_needed(fetch) and isinstance(outcome, Responded | Redirected):
            outcome = await self._run_step(fetch, partial(self._post_process, outcome))
            if isinstance(outcome, Failed):
                outcome = self.session.policies.after_post_processing(fetch, outcome)
        return self.session.recorder.check_before_callback(fetch, outcome)

    async def _run_step(self, fetch: Fetch, step: Callable[[Fetch], Awaitable[Outcome]]) -> Outcome:
        """Run ``step`` on ``fetch``, and convert any exception or cancellation to an outcome."""
        try:
            self._register_active(fetch.request)
            with panic_guard:
                return await step(fetch)
        except EndFetch as end:
            return end.outcome
        except FetchError as error:
            # Its frames refer to the outcome. That cycle would keep the fetch and its buffers.
            error.__context__ = None
            return Failed(error.with_traceback(None))
        except ParserPanicError as error:
            return Aborted(Reason.from_detail("unreadable", error))
        except asyncio.CancelledError:
            return Cancelled(DownloadCancelledError(_STOPPING_MESSAGE))
        except LeaseExpiredError:
            return Cancelled(IgnoreRequest("the lease on its host expired"))
        except CloseSpider as error:
            return Cancelled(error)
        except UserError as error:
            self.session.stop_with_error(error)
            return Cancelled(error)
        except IgnoreRequest as error:
            return Raised(error, is_intentional=True)
        except Exception as error:
            self.session.user_exception_count += 1
            return Raised(error, is_intentional=False)
        finally:
            self.active.pop(fetch.request, None)

    def _register_active(self, request: Request) -> None:
        """Add ``request`` to ``active``, so that ``stop`` cancels the current task."""
        if self._is_stopped:
            raise asyncio.CancelledError
        self.active[request] = asyncio.current_task()

    async def _run_middlewares(self, fetch: Fetch) -> Outcome:
        if fetch.lease.rejection_reason:
            return Aborted(fetch.lease.rejection_reason)
        is_link = fetch.kind is FetchKind.PAGE
        if is_link and internals.count_listeners(self.crawler, _SCHEDULING_SIGNALS):
            self._signal_scheduled_link(fetch.request)
        result = await self._middleware_chain.process_request(fetch.request)
        if isinstance(result, Request):
            return Replaced(result)
        return await self._scan_response(fetch, result)

    def _signal_scheduled_link(self, request: Request) -> None:
        """Send ``request_scheduled`` for a link, which had no Request when it was queued.

        As in Scrapy, a listener may drop the request by raising IgnoreRequest.
        """
        for _, result in self.crawler.signals.send_catch_log(
            signals.request_scheduled,
            request=request,
            spider=self.crawler.spider,
            dont_log=IgnoreRequest,
        ):
            if isinstance(result, Failure) and isinstance(result.value, IgnoreRequest):
                raise result.value

    async def _send_request(self, request: Request) -> Response:
        fetch = Fetch.for_request(request)
        if not internals.count_listeners(self.crawler, _DOWNLOAD_SIGNALS):
            fetch.response = await self._call_handler(fetch)
            return fetch.response
        send_signal = partial(
            self.crawler.signals.send_catch_log, request=request, spider=self.crawler.spider
        )
        send_signal(signals.request_reached_downloader)
        try:
            fetch.response = await self._call_handler(fetch)
            send_signal(signals.response_downloaded, response=fetch.response)
        finally:
            send_signal(signals.request_left_downloader)
        return fetch.response

    def _call_handler(self, fetch: Fetch) -> Awaitable[Response]:
        request = fetch.request
        name = request.meta.get("download_handler") or request.url.partition(":")[0]
        handler = internals.get_handler(self.handlers, name)
        if not isinstance(handler, GuardedHttpHandler):
            return self._third_party_handlers.download_fetch(fetch)
        if "body_file" in request.meta:
            return self.handlers.download_request_async(request)
        # The direct call is faster: Scrapy would parse the URL to select the handler.
        return handler.download_request(request)

    async def _post_process(self, outcome: Outcome, fetch: Fetch) -> Outcome:
        new_outcome = await self.post_processor.process_page(fetch, outcome)
        if new_outcome is not outcome and isinstance(new_outcome, Responded):
            new_outcome = self.session.policies.after_post_processing(fetch, new_outcome)
            if isinstance(new_outcome, Responded):
                return await self._scan_response(fetch, new_outcome.response)
        return new_outcome

    async def _scan_response(self, fetch: Fetch, response: Response) -> Outcome:
        """Detect the charset of ``response``. Scan a page with very many tags in a subprocess."""
        # The charset is detected here because a parser panic then fails only this request.
        if (
            isinstance(response, TextResponse)
            and (charset := internals.cache_charset(response))
            and fetch.expects_page
            and isolated_scan.needs_isolated_scan(response.body)
        ):
            include_anchor_text = self.session.parse_options.include_anchor_text
            fetch.markup = await self._scanner.scan_page(
                response.body, response.url, charset, include_anchor_text, True
            )
            if fetch.markup is None:
                detail = f"parsing timed out after {isolated_scan.SCAN_TIMEOUT_SECONDS} s"
                return Aborted(Reason("too complex", detail))
        return Responded(response)

    def fetch(self, request: Request) -> Deferred[Response | Request]:
        """Download a ``request`` that bypasses the scheduler. Its host's delay still applies."""
        return Deferred.fromFuture(asyncio.create_task(self._fetch_awaited(request)))

    async def _fetch_awaited(self, request: Request) -> Response | Request:
        # A URL in the shell is user input, but the target of its redirect is not.
        is_shell = internals.is_shell(self.crawler)
        is_user_input = is_shell and "redirect_times" not in request.meta
        if is_user_input and request.url.startswith("file:"):
            return await FileDownloadHandler(self.crawler).download_request(request)
        if not request.url.startswith(WEB_SCHEMES):
            raise IgnoreRequest("refused: scheme")
        if is_user_input:
            await self.session.seeder.register_user_urls([normalize_url(request.url)])
        outcome = await self._download_unscheduled(request)
        if error := get_error(outcome):
            if is_shell:
                logger.warning("Not fetched: %s", error)
            raise error
        assert isinstance(outcome, Responded | Replaced)
        return outcome.response if isinstance(outcome, Responded) else outcome.request

    async def _download_unscheduled(self, request: Request) -> Outcome:
        try:
            self._register_active(request)
            url = normalize_url(request.url)
            with self.session.backlog.count_awaited_request():
                lease = await self.session.worker.frontier.wait_for_slot(url)
        except FetchError as error:
            return Cancelled(IgnoreRequest(str(error)))
        except asyncio.CancelledError:
            return Cancelled(DownloadCancelledError(_STOPPING_MESSAGE))
        finally:
            self.active.pop(request, None)
        fetch = Fetch.register_request(request, lease)
        outcome = await self.download_fetch(fetch)
        await asyncio.shield(self.session.recorder.record_completion(fetch, outcome))
        return outcome

    async def stop(self) -> int:
        """Cancel the requests in flight, which requeues their URLs. Return their number."""
        self._is_stopped = True
        return sum(task.cancel() for task in self.active.values() if task and not task.cancelling())

    def close(self) -> None:
        self._is_stopped = True
        self._scanner.close()


class PostDownloadProcessor:
    """Runs rendering and login checks after the host's download slot is released.

    In a downloader middleware, their requests would deadlock on that slot. ``download`` sends a
    request when its host is next due.
    """

    def __init__(
        self, session: CrawlSession, download: Callable[[Request], Awaitable[Outcome]]
    ) -> None:
        self._session = session
        self._download = download
        self._renderer: Renderer | None = None
        if session.config.browser:
            from searchengine.engine.rendering import Renderer  # Playwright is optional.

            self._renderer = Renderer(session, download)

    @property
    def blocks_scheduled_requests(self) -> bool:
        """Whether only awaited requests may be sent: during a sign-in, or a rendering backlog."""
        is_renderer_full = bool(self._renderer and self._renderer.is_full)
        return is_renderer_full or self._session.login_monitor.is_signing_in

    def is_needed(self, fetch: Fetch) -> bool:
        is_signed_in = fetch.lease.host.state.login.is_signed_in
        return fetch.expects_page and bool(self._renderer or is_signed_in)

    async def process_page(self, fetch: Fetch, outcome: Outcome) -> Outcome:
        if self._renderer:
            new_outcome = await self._renderer.render_if_needed(fetch, outcome)
            if new_outcome is not outcome and isinstance(new_outcome, Redirected):
                new_outcome = redact_redirect(new_outcome, self._session.token_vault)
            outcome = new_outcome
        if fetch.lease.host.state.login.is_signed_in:
            monitor = self._session.login_monitor
            outcome = await monitor.check_outcome(fetch, outcome, self._download_reference_page)
        return outcome

    async def _download_reference_page(self, url: str) -> Outcome:
        outcome = await self._download(build_subrequest(url))
        if isinstance(outcome, Cancelled):
            raise EndFetch(outcome)
        return outcome

    async def close(self) -> None:
        if self._renderer:
            await self._renderer.close()


class MiddlewareChain:
    """Calls the downloader ``middlewares`` around ``download``, in the same order as Scrapy.

    Scrapy's manager also tracks response sizes, and its overhead for each call exceeds the run time
    of most middlewares.

    With ``handles_response_errors``, an exception from ``process_response`` goes to the
    ``process_exception`` methods of the middlewares that have not processed the response yet.
    """

    def __init__(
        self,
        middlewares: Sequence[object],
        spider: Spider | None,
        download: Callable[[Request], Awaitable[Response]],
        *,
        handles_response_errors: bool,
    ) -> None:
        # Each method is paired with the index of its middleware in the order of response handling.
        def get_methods(name: str) -> list[tuple[int, Callable[..., Any]]]:
            return [
                (index, _bind_spider(getattr(middleware, name), spider))
                for index, middleware in enumerate(reversed(middlewares))
                if hasattr(middleware, name)
            ]

        self._download = download
        self._handles_response_errors = handles_response_errors
        self._request_methods = [
            _skip_unused_proxy_middleware(method)
            for _, method in reversed(get_methods("process_request"))
        ]
        self._response_methods = get_methods("process_response")
        self._exception_methods = get_methods("process_exception")

    async def process_request(self, request: Request) -> Request | Response:
        try:
            for method in self._request_methods:
                output = method(request=request)
                if output is not None and (result := await _resolve_output(method, output)):
                    break
            else:
                result = await self._download(request)
        except Exception as error:
            result, _ = await self._process_exception(request, error, 0)
        start_index = 0
        for index, method in self._response_methods:
            if isinstance(result, Request):
                break
            if index < start_index:
                continue
            try:
                output = method(request=request, response=result)
                if output is result:
                    continue
                output = await ensure_awaitable(output)
            except Exception as error:
                # EndFetch carries an outcome, and is not an error to recover from.
                if not self._handles_response_errors or isinstance(error, EndFetch):
                    raise
                output, start_index = await self._process_exception(request, error, index + 1)
            result = _check_output(method, output)
        return result

    async def _process_exception(
        self, request: Request, error: Exception, start_index: int
    ) -> tuple[Request | Response, int]:
        """Pass ``error`` to the middlewares from ``start_index``, and raise it if none handles it.

        Returns the first result, and the index of the middleware after the one that returned it.
        """
        for index, method in self._exception_methods:
            if index >= start_index and not isinstance(error, CloseSpider):
                output = method(request=request, exception=error)
                if output is not None and (result := await _resolve_output(method, output)):
                    return result, index + 1
        raise error


def _bind_spider(method: Callable[..., Any], spider: Spider | None) -> Callable[..., Any]:
    return partial(method, spider=spider) if argument_is_required(method, "spider") else method


def _skip_unused_proxy_middleware(method: Callable[..., Any]) -> Callable[..., Any]:
    """Return ``method``, wrapped if it belongs to Scrapy's proxy middleware and no proxy is set.

    The wrapper skips a request with no headers and no ``proxy``, which ``method`` would not change.
    """
    owner = getattr(method, "__self__", None)
    if type(owner) is not HttpProxyMiddleware or owner.proxies:
        return method
    return lambda request: method(request) if request.headers or "proxy" in request.meta else None


async def _resolve_output(method: object, output: object) -> Request | Response | None:
    """Return the ``output`` of a ``method`` that may return None, awaited if it is awaitable."""
    result = await ensure_awaitable(output)
    return None if result is None else _check_output(method, result)


def _check_output(method: object, output: object) -> Request | Response:
    if not isinstance(output, Request | Response):
        raise TypeError(f"{method} must return a Request or a Response, not {output!r:.50}")
    return output
