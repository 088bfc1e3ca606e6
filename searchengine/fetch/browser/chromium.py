"""Manages the Chromium process, which is launched on demand and relaunched if it dies."""

import asyncio
import math
import os
import signal
from collections.abc import Callable
from contextlib import AsyncExitStack, nullcontext, suppress
from pathlib import Path

from playwright.async_api import Browser, async_playwright

from searchengine.errors import UserError
from searchengine.fetch.browser.messages import BrowserResponse
from searchengine.fetch.browser.options import BrowserOptions
from searchengine.fetch.browser.resources import PageResources
from searchengine.fetch.browser.tab import (
    RenderError,
    RenderPreemptedError,
    Snapshot,
    Tab,
    TabUnresponsiveError,
)
from searchengine.system import clock
from searchengine.urls.normalization import get_host

# This list replaces Playwright's. Chromium ignores unknown feature names.
_DISABLED_FEATURES = (
    # These look for devices or services on the network.
    "MediaRouter,DialMediaRouteProvider,WebRtcHideLocalIpsWithMdns,OptimizationHints,"
    "NetworkTimeServiceQuerying,PreconnectToSearch,Translate,"
    # These change how a page loads.
    "HttpsUpgrades,HttpsFirstBalancedModeAutoEnable,PaintHolding,DestroyProfileOnBrowserClose,"
    "AvoidUnnecessaryBeforeUnloadCheckSync,AvoidCorsURLLoaderRestartOnRedirect,"
    # These double the cost of a crawl's rendering.
    "WebUIOmniboxPopup,WebUIOmniboxAimPopup,InitialWebUI,PreloadTopChromeWebUI,AimEnabled,"
    "LensOverlay,SpareRendererForSitePerProcess,RenderDocument"
)
# Traffic that a tab does not intercept, such as a WebSocket, goes to a proxy whose name does not
# resolve. No other name or address resolves either, and WebRTC may not bypass the proxy.
_FLAGS = [
    "--proxy-server=http://nowhere.invalid:1",
    "--proxy-bypass-list=<-loopback>",
    "--host-resolver-rules=MAP * ~NOTFOUND",
    "--webrtc-ip-handling-policy=disable_non_proxied_udp",
    "--force-webrtc-ip-handling-policy=disable_non_proxied_udp",
    "--disable-quic",
    "--disable-gpu",
    "--disable-remote-fonts",
    "--blink-settings=imagesEnabled=false",
    f"--disable-features={_DISABLED_FEATURES}",
]
# By default, Playwright disables these protections.
_IGNORED_DEFAULT_FLAGS = [
    "--disable-popup-blocking",
    "--disable-ipc-flooding-protection",
    "--disable-hang-monitor",
]
_MAX_LOADS_PER_TAB = 200
_MAX_CRASHES = 3
# A page that has held its tab this long and is waiting for a request yields it to a queued page.
_TIME_SLICE_SECONDS = 20
_MAX_PREEMPTIONS = 5
_BROWSER_TIMEOUT_SECONDS = 20
_TAB_OPEN_TIMEOUT_SECONDS = 60
_MEMORY_POLL_SECONDS = 0.25
_UNLOAD_IDLE_SECONDS = 3
_CLOSE_IDLE_SECONDS = 300


class Chromium:
    """A browser with a pool of tabs. Opening a tab costs more than a render, so they are reused."""

    def __init__(self, options: BrowserOptions) -> None:
        self._options = options
        self._browser: Browser | None = None
        self._exit_stack = AsyncExitStack()
        self._launch_lock = asyncio.Lock()
        self._crash_retry_lock = asyncio.Lock()
        self._tab_slots = asyncio.Semaphore(options.max_tabs)
        # The time at which each idle tab was last used.
        self._idle_tabs: dict[Tab, float] = {}
        self._active_count = self._waiting_count = 0

    async def render_page(
        self, url: str, document: BrowserResponse, resources: PageResources
    ) -> Snapshot:
        """Render `document` at `url` and return its DOM, or raise RenderError.

        If the browser dies, the pages that were open are retried one at a time.
        """
        crash_count = preemption_count = 0
        while crash_count < _MAX_CRASHES:
            resources.restart_replay()
            try:
                async with self._crash_retry_lock if crash_count else nullcontext():
                    is_preemptible = preemption_count < _MAX_PREEMPTIONS
                    return await self._render_in_slot(url, document, resources, is_preemptible)
            except RenderPreemptedError:
                preemption_count += 1
                await asyncio.gather(*resources.pending_tasks, return_exceptions=True)
            except ConnectionError:
                crash_count += 1
        raise RenderError("the page crashed the browser")

    async def _render_in_slot(
        self, url: str, document: BrowserResponse, resources: PageResources, is_preemptible: bool
    ) -> Snapshot:
        self._waiting_count += 1
        try:
            await self._tab_slots.acquire()
        finally:
            self._waiting_count -= 1
        self._active_count += 1
        preempt_at = clock.now() + _TIME_SLICE_SECONDS if is_preemptible else math.inf
        try:
            return await self._render_in_tab(
                url,
                document,
                resources,
                lambda: self._waiting_count > 0 and clock.now() > preempt_at,
            )
        finally:
            self._active_count -= 1
            self._tab_slots.release()

    async def _render_in_tab(
        self,
        url: str,
        document: BrowserResponse,
        resources: PageResources,
        must_yield: Callable[[], bool],
    ) -> Snapshot:
        """Render in an idle tab, or else a new one. Raises ConnectionError if the browser dies."""
        browser = await self._ensure_browser()
        # A tab that last showed the same host need not be cleared.
        tab = min(self._idle_tabs, key=lambda tab: tab.host != get_host(url), default=None)
        try:
            if tab:
                del self._idle_tabs[tab]
                try:
                    snapshot = await tab.render_page(url, document, resources, must_yield)
                except TabUnresponsiveError:
                    await tab.close()
                    tab = None
            if not tab:
                tab = await asyncio.wait_for(
                    Tab.open(browser, self._options), _TAB_OPEN_TIMEOUT_SECONDS
                )
                snapshot = await tab.render_page(url, document, resources, must_yield)
        except Exception as error:  # Playwright raises a plain Exception if its driver has exited.
            if tab:
                await tab.close()
            if not await self._is_alive(browser):
                raise ConnectionError from None
            if isinstance(error, RenderError | RenderPreemptedError):
                raise
            raise RenderError(str(error).partition("\n")[0] or "no tab could be opened") from None
        if tab.load_count < _MAX_LOADS_PER_TAB:
            self._idle_tabs[tab] = clock.now()
        else:
            await tab.close()
        return snapshot

    async def _clean_up_idle_tabs(self) -> None:
        while True:
            await asyncio.sleep(_UNLOAD_IDLE_SECONDS)
            for tab in [*self._idle_tabs]:
                idle_since = self._idle_tabs.get(tab, math.inf)
                if idle_since < clock.now() - _UNLOAD_IDLE_SECONDS:
                    del self._idle_tabs[tab]
                    with suppress(Exception):
                        if idle_since > clock.now() - _CLOSE_IDLE_SECONDS:
                            await tab.unload_page()
                            self._idle_tabs[tab] = idle_since
                    if tab not in self._idle_tabs:
                        await tab.close()

    async def _is_alive(self, browser: Browser) -> bool:
        """Return whether `browser` responds. If it does not, the next render launches a new one."""
        with suppress(Exception):
            async with asyncio.timeout(_BROWSER_TIMEOUT_SECONDS):
                await (await browser.new_browser_cdp_session()).detach()
            return True
        if self._browser is browser:
            self._browser = None
        return False

    async def _ensure_browser(self) -> Browser:
        async with self._launch_lock:
            if not (self._browser and self._browser.is_connected()):
                await self.close()
                self._browser = await self._launch_browser()
            return self._browser

    async def _launch_browser(self) -> Browser:
        path = self._options.executable_path
        try:
            playwright = await self._exit_stack.enter_async_context(async_playwright())
            browser = await playwright.chromium.launch(
                executable_path=path,
                args=_FLAGS,
                ignore_default_args=_IGNORED_DEFAULT_FLAGS,
                chromium_sandbox=os.geteuid() != 0,
                handle_sigint=False,
            )
        except Exception as error:
            is_sandbox_error = "sandboxing failed" in str(error)
            detail = "this system does not allow its sandbox" if is_sandbox_error else str(error)
            raise UserError(f"{path} could not start: {detail[:300]}") from None
        for coroutine in (self._enforce_memory_limit(browser), self._clean_up_idle_tabs()):
            self._exit_stack.callback(asyncio.create_task(coroutine).cancel)
        return browser

    async def _enforce_memory_limit(self, browser: Browser) -> None:
        with suppress(Exception):
            session = await browser.new_browser_cdp_session()
            while True:
                await asyncio.sleep(_MEMORY_POLL_SECONDS * (1 if self._active_count else 4))
                for process in (await session.send("SystemInfo.getProcessInfo"))["processInfo"]:
                    with suppress(OSError):
                        if _read_private_memory(process["id"]) > self._options.max_memory_bytes:
                            os.kill(process["id"], signal.SIGKILL)

    async def close(self) -> None:
        # If the crawl is killed, Playwright's driver closes the browser when its stdin closes.
        self._browser = None
        self._idle_tabs.clear()
        with suppress(Exception):
            await asyncio.wait_for(self._exit_stack.aclose(), _BROWSER_TIMEOUT_SECONDS)


def _read_private_memory(process_id: int) -> int:
    """Return the resident bytes of `process_id`, excluding mapped files and shared memory."""
    _, resident, shared, *_ = map(int, Path(f"/proc/{process_id}/statm").read_text().split())
    return (resident - shared) * os.sysconf("SC_PAGE_SIZE")
