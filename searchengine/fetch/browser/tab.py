"""A browser tab that renders one page at a time, with all of its requests intercepted."""

import asyncio
import math
from base64 import b64decode, b64encode
from collections.abc import Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.resources import files
from typing import Any, NamedTuple, Self

import orjson
from playwright.async_api import Browser, CDPSession, Page
from playwright.async_api import Error as BrowserError

from searchengine.extract.app_shell import RENDERED_META_NAME
from searchengine.fetch.browser.messages import BrowserRequest, BrowserResponse
from searchengine.fetch.browser.options import BrowserOptions
from searchengine.fetch.browser.resources import PageResources
from searchengine.system import clock
from searchengine.urls.normalization import get_host, get_origin

_SETTLE_SCRIPT = files(__package__).joinpath("settle.js").read_text()
_SNAPSHOT_SCRIPT = files(__package__).joinpath("snapshot.js").read_text()
_BLANK_PATH = "/searchengine-blank"
_BLANK_PAGE = BrowserResponse(200, (("Content-Type", "text/html"),))
# A navigation that gets this response leaves the current page in place.
_NO_CONTENT = BrowserResponse(204)
_COMMAND_TIMEOUT_SECONDS = 5
# The time allowed for a request to reach the interceptor, or for a response to reach the page.
_TRANSIT_SECONDS = 1
_MAX_NAVIGATION_TARGETS = 4
_STORAGE_TYPES = "local_storage,indexeddb,cache_storage,file_systems"
# settle.js appends this to the URL of a fetch() whose cache mode bypasses the cache.
_NO_CACHE_FRAGMENT = "#searchengine-no-cache"


class RenderError(Exception):
    """The page could not be rendered, through its own fault. Its tab cannot be reused."""


class TabUnresponsiveError(Exception):
    """A reused tab does not respond, possibly because of the previous page."""


class RenderPreemptedError(Exception):
    """The page was waiting for its requests while another page needed its tab."""


class Snapshot(NamedTuple):
    html: str
    # The URLs that the page's scripts tried to navigate to.
    navigation_targets: list[str]


@dataclass
class _Navigation:
    """The state of one load of the page at `url`."""

    url: str
    # The page's own response, or None once the browser has received it.
    document: BrowserResponse | None
    # None if the page may make no requests.
    resources: PageResources | None = None
    navigation_targets: list[str] = field(default_factory=list)
    reload_count: int = 0
    # By request id, the time until which each unfinished request is waited for.
    request_deadlines: dict[str, float] = field(default_factory=dict)
    request_count: int = 0

    async def get_response(self, request: BrowserRequest) -> BrowserResponse | None:
        """Return the response to a subresource `request`, or None to leave it pending."""
        if self.document or not (self.resources and self.resources.admit_request(request)):
            return BrowserResponse()
        task = self.resources.start_request(request)
        return await asyncio.shield(task) if task else None

    async def get_document(self, request: BrowserRequest) -> BrowserResponse:
        """Return the response to a main-frame `request`. The page may load and reload once."""
        if request.url != self.url:
            if request.method == "GET" and len(self.navigation_targets) < _MAX_NAVIGATION_TARGETS:
                self.navigation_targets.append(request.url)
            return _NO_CONTENT
        if document := self.document:
            self.document = None
            return document
        # Some pages set a cookie and then reload.
        self.reload_count += 1
        response = await self.get_response(request) if self.reload_count == 1 else None
        return response if response and response.status == 200 else _NO_CONTENT


class _Interceptor:
    """Pauses each request of a tab, and fulfills it from the current `navigation`.

    This uses the DevTools protocol directly. Playwright's routes do not intercept the target of a
    redirect, and they add CORS headers that would let a page read other sites.
    """

    def __init__(self, session: CDPSession, main_frame_id: str) -> None:
        self._session = session
        self.main_frame_id = main_frame_id
        self.navigation = _Navigation("", None)
        self._tasks: set[asyncio.Task[None]] = set()
        session.on("Fetch.requestPaused", lambda event: self.spawn_task(self._on_paused(event)))
        session.on("Network.requestWillBeSent", self._on_request_started)
        session.on("Network.loadingFinished", self._on_request_ended)
        session.on("Network.loadingFailed", self._on_request_ended)

    def spawn_task(self, coroutine: Coroutine[Any, Any, None]) -> None:
        """Run `coroutine` in the background until `cancel_tasks`, ignoring any exception."""
        task = asyncio.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(lambda task: task.cancelled() or task.exception())

    def cancel_tasks(self) -> None:
        for task in self._tasks:
            task.cancel()

    def _on_request_started(self, event: dict[str, Any]) -> None:
        if event.get("type") in ("Document", "Script", "Stylesheet", "XHR", "Fetch"):
            self.navigation.request_deadlines[event["requestId"]] = clock.now() + _TRANSIT_SECONDS
            self.navigation.request_count += 1

    def _on_request_ended(self, event: dict[str, Any]) -> None:
        self.navigation.request_deadlines.pop(event["requestId"], None)

    async def _on_paused(self, event: dict[str, Any]) -> None:
        navigation = self.navigation
        network_id = event.get("networkId", "")
        request = _parse_request(event)
        navigation.request_deadlines[network_id] = math.inf
        try:
            if request.resource_type != "Document":
                response = await navigation.get_response(request)
            elif event["frameId"] == self.main_frame_id:
                response = await navigation.get_document(request)
            else:
                response = BrowserResponse()
        finally:
            if navigation.request_deadlines.pop(network_id, None) and network_id:
                navigation.request_deadlines[network_id] = clock.now() + _TRANSIT_SECONDS
        if response:
            await self._complete_request(event["requestId"], response)

    async def _complete_request(self, request_id: str, response: BrowserResponse) -> None:
        if response.status:
            parameters = {
                "requestId": request_id,
                "responseCode": response.status,
                "responsePhrase": "-",
                "responseHeaders": [
                    {"name": name, "value": value} for name, value in response.headers
                ],
                "body": b64encode(response.body).decode(),
            }
            with suppress(BrowserError):
                await self._session.send("Fetch.fulfillRequest", parameters)
                return
        await self._session.send(
            "Fetch.failRequest", {"requestId": request_id, "errorReason": "BlockedByClient"}
        )


def _parse_request(event: dict[str, Any]) -> BrowserRequest:
    fields = event["request"]
    body = b"".join(b64decode(part.get("bytes", "")) for part in fields.get("postDataEntries", ()))
    headers = fields["headers"]
    if fields.get("urlFragment") == _NO_CACHE_FRAGMENT:
        headers = {"Cache-Control": "no-cache"} | headers
    return BrowserRequest(fields["url"], fields["method"], headers, body, event["resourceType"])


class Tab:
    """A reusable tab. Its cookies and storage are cleared before it loads another host's page."""

    def __init__(
        self, page: Page, session: CDPSession, main_frame_id: str, options: BrowserOptions
    ) -> None:
        self._context = page.context
        self._session = session
        self._interceptor = _Interceptor(session, main_frame_id)
        self._options = options
        self._terminated: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.load_count = 0
        self.host = ""
        self._origins: set[str] = set()
        page.on("crash", self._on_terminated)
        page.on("close", self._on_terminated)
        page.context.on("page", lambda popup: self._interceptor.spawn_task(popup.close()))

    @classmethod
    async def open(cls, browser: Browser, options: BrowserOptions) -> Self:
        """Open a tab in a new context of `browser`, so that it shares no cookies or storage."""
        context = await browser.new_context(
            user_agent=options.user_agent, accept_downloads=False, service_workers="block"
        )
        await context.add_init_script(_SETTLE_SCRIPT)
        page = await context.new_page()
        session = await context.new_cdp_session(page)
        await session.send("Network.enable", {"maxTotalBufferSize": 0})
        await session.send("Fetch.enable")
        frame_tree = (await session.send("Page.getFrameTree"))["frameTree"]
        return cls(page, session, frame_tree["frame"]["id"], options)

    async def render_page(
        self,
        url: str,
        document: BrowserResponse,
        resources: PageResources,
        must_yield: Callable[[], bool],
    ) -> Snapshot:
        """Load `document` at `url`, run its scripts until it settles, and return its DOM.

        Time spent waiting for the page's requests does not count toward its time limit. Raises
        RenderPreemptedError if `must_yield` returns True during such a wait.
        """
        navigation = _Navigation(url.partition("#")[0], document, resources)
        await self._load_page(url, navigation)
        remaining_seconds = self._options.timeout_seconds
        settle_call = f"(async () => !!await searchengineSettle({self._options.max_scrolls}))()"
        while remaining_seconds > 0:
            while (tasks := resources.pending_tasks) and not self._terminated.done():
                if must_yield():
                    raise RenderPreemptedError
                await asyncio.wait(tasks, timeout=0.5)
            started_at = clock.now()
            request_count = navigation.request_count
            last_deadline = max(navigation.request_deadlines.values(), default=0)
            if last_deadline > started_at and not self._terminated.done():
                await asyncio.sleep(0.005)
            elif (
                await self._evaluate_script(settle_call, remaining_seconds) is True
                and request_count == navigation.request_count
            ):
                break
            remaining_seconds -= clock.now() - started_at
        html = await self._serialize_page(url)
        navigation.resources = None
        return Snapshot(html, navigation.navigation_targets)

    async def _load_page(self, url: str, navigation: _Navigation) -> None:
        is_reused = bool(self.load_count)
        try:
            await self._prepare_navigation(url)
            self.load_count += 1
            self._interceptor.navigation = navigation
            timeout = _COMMAND_TIMEOUT_SECONDS * (1 if is_reused else 6)
            await self._send_command("Page.navigate", timeout, url=url)
            if is_reused:  # The command returns before the previous page has released the process.
                await self._evaluate_script("true")
        except (RenderError, BrowserError) as error:
            raise TabUnresponsiveError if is_reused else error from None

    async def _prepare_navigation(self, url: str) -> None:
        """Clear whatever the previous page left that must not affect the page at `url`."""
        is_new_host = self.host not in ("", get_host(url))
        # A navigation that changes only the fragment would not reload the page.
        if is_new_host or "#" in url or url == self._interceptor.navigation.url:
            await self.unload_page()
        if is_new_host:
            await self._send_command("Network.clearBrowserCookies")
            for origin in self._origins:
                await self._send_command(
                    "Storage.clearDataForOrigin", origin=origin, storageTypes=_STORAGE_TYPES
                )
            self._origins.clear()
        self.host = get_host(url)
        self._origins.add(get_origin(url))

    async def _serialize_page(self, url: str) -> str:
        """Return the page's DOM as HTML, using a JavaScript world that its scripts cannot alter."""
        max_bytes = self._options.max_page_bytes or 1 << 28
        arguments = {
            "markerName": RENDERED_META_NAME,
            "url": url,
            "maxLength": max_bytes,
            "navigationTargets": self._interceptor.navigation.navigation_targets,
            "isDocsify": await self._evaluate_script("!!searchengineIsDocsify"),
        }
        world = await self._send_command(
            "Page.createIsolatedWorld", frameId=self._interceptor.main_frame_id
        )
        html = await self._evaluate_script(
            f"({_SNAPSHOT_SCRIPT})({orjson.dumps(arguments).decode()})",
            self._options.timeout_seconds,
            contextId=world["executionContextId"],
        )
        if not isinstance(html, str) or len(html.encode()) > max_bytes:
            raise RenderError("the rendered page exceeds DOWNLOAD_MAXSIZE, or could not be read")
        return html

    async def _evaluate_script(self, code: str, timeout: float = 0, **parameters: int) -> object:
        """Return the value of the JavaScript `code`, or None if it throws or the page reloads."""
        with suppress(BrowserError):
            result = await self._send_command(
                "Runtime.evaluate",
                max(timeout, _COMMAND_TIMEOUT_SECONDS),
                expression=code,
                awaitPromise=True,
                returnByValue=True,
                **parameters,
            )
            return None if "exceptionDetails" in result else result["result"].get("value")
        await asyncio.sleep(0.05)
        return None

    async def _send_command(
        self, method: str, timeout: float = _COMMAND_TIMEOUT_SECONDS, /, **parameters: Any
    ) -> Any:
        """Return the result of a DevTools `method`. Raises RenderError on a crash or timeout."""
        call: asyncio.Future[Any] = asyncio.ensure_future(self._session.send(method, parameters))
        call.add_done_callback(lambda task: task.cancelled() or task.exception())
        await asyncio.wait(
            [call, self._terminated], timeout=timeout, return_when=asyncio.FIRST_COMPLETED
        )
        if self._terminated.done():
            raise RenderError("the page crashed its tab, or exceeded RENDER_MAX_MEMORY_BYTES")
        if not call.done():
            raise RenderError("the page's scripts did not stop within RENDER_MAX_SECONDS")
        return call.result()

    async def unload_page(self) -> None:
        url = self._interceptor.navigation.url
        if url and not url.endswith(_BLANK_PATH):
            # A blank page stops the scripts. On the same origin, it keeps the renderer process.
            self._interceptor.navigation = _Navigation(get_origin(url) + _BLANK_PATH, _BLANK_PAGE)
            await self._send_command("Page.navigate", url=self._interceptor.navigation.url)

    async def close(self) -> None:
        self._interceptor.cancel_tasks()
        with suppress(Exception):  # Playwright raises a plain Exception if its driver has exited.
            await asyncio.wait_for(self._context.close(), 2 * _COMMAND_TIMEOUT_SECONDS)

    def _on_terminated(self, page: Page) -> None:
        if not self._terminated.done():
            self._terminated.set_result(None)
