"""Replaces a page's response with the HTML that a browser renders from it, where that is needed."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable
from functools import partial

from scrapy import Request
from scrapy.exceptions import IgnoreRequest
from scrapy.http import HtmlResponse, Response

from searchengine.adapters import EndFetch
from searchengine.crawl.fetch import (
    ANONYMOUS,
    SUBREQUEST,
    Aborted,
    Cancelled,
    Failed,
    Fetch,
    Outcome,
    Redirected,
    Responded,
    get_header,
    get_reason,
)
from searchengine.crawl.requeues import iter_stored_pages
from searchengine.crawl.session import CrawlSession
from searchengine.engine.responses import make_html_response
from searchengine.extract.app_shell import (
    RENDERED_META_NAME,
    ContentLevel,
    PageProfile,
    compute_page_profile,
    has_scripts,
    lacks_content,
)
from searchengine.extract.isolated_scan import needs_isolated_scan
from searchengine.fetch.browser.cache import ResponseCache
from searchengine.fetch.browser.chromium import Chromium
from searchengine.fetch.browser.messages import BrowserRequest, BrowserResponse
from searchengine.fetch.browser.render_policy import RenderPolicy
from searchengine.fetch.browser.resources import PageResources
from searchengine.fetch.browser.tab import RenderError, Snapshot
from searchengine.frontier.entry_extra import PageExtra, decode_extra
from searchengine.frontier.worker.leases import Lease
from searchengine.reasons import ErrorKind, FetchError, Reason, RetryMode, get_http_cause
from searchengine.urls.normalization import get_host
from searchengine.urls.traps import compute_url_pattern

_MAX_RESOURCE_ATTEMPTS = 3
_RESOURCE_TIMEOUT_SECONDS = 20
# The limit on a page's network time, as a multiple of the rendering timeout.
_NETWORK_TIMEOUT_FACTOR = 6
# At either limit on the pages that are being rendered, no scheduled request is started.
_MAX_PENDING_PAGES = 512
_MAX_PENDING_BYTES = 64 << 20
_POLL_SECONDS = 0.02
# The placeholder profile of a page that has too many tags to be parsed on the event loop.
_LARGE_PAGE_PROFILE = PageProfile(ContentLevel.FULL, "", True, frozenset(), frozenset())
_RENDERED_TAG = f'<meta name="{RENDERED_META_NAME}">'.encode()
# Both tuples hold prefixes of header names.
_OMITTED_REQUEST_HEADERS = (
    "host",
    "user-agent",
    "accept-encoding",
    "connection",
    "content-length",
    "sec-",
)
_FORWARDED_RESPONSE_HEADERS = (
    b"content-type", b"set-cookie", b"location", b"cache-control", b"access-control-", b"x-",
    b"age", b"date", b"etag", b"expires", b"last-modified", b"pragma", b"retry-after", b"vary",
)  # fmt: skip


class Renderer:
    """Decides which pages to render, and renders them in Chromium.

    The browser's requests are sent by ``download``, which waits until their host is due.
    """

    def __init__(
        self, session: CrawlSession, download: Callable[[Request], Awaitable[Outcome]]
    ) -> None:
        assert session.config.browser
        self._config = session.config
        self._options = session.config.browser
        self._frontier = session.worker.frontier
        self._links = session.worker.links
        self._download = download
        self._chromium = Chromium(self._options)
        self._history = _RenderHistory(session)
        self._cache = ResponseCache(self._options.cache_bytes)
        self._pending_page_count = 0
        self._pending_bytes = 0
        # The fetches to cancel, because another worker is waiting for their host.
        self._preempted_fetches: set[Fetch] = set()

    @property
    def is_full(self) -> bool:
        return (
            self._pending_page_count >= _MAX_PENDING_PAGES
            or self._pending_bytes >= _MAX_PENDING_BYTES
        )

    async def render_if_needed(self, fetch: Fetch, outcome: Outcome) -> Outcome:
        # Without a transfer, the response is a copy that was processed and stored before a crash.
        is_download = fetch.transfer and fetch.request.method == "GET"
        if not (is_download and isinstance(outcome, Responded)):
            return outcome
        response = outcome.response
        if not (
            response.status == 200
            and isinstance(response, HtmlResponse)
            and has_scripts(response.body)
        ):
            return outcome
        lease = fetch.lease
        url = lease.entry.url
        served = _compute_profile(response.body, response.encoding)
        policy = RenderPolicy(
            lease.host.state.rendering.page_kinds, compute_url_pattern(url), served
        )
        is_forced = self._options.renders_all_pages or "#" in url or served.has_route_links
        stored = await self._history.read_rendered_profile(lease)
        if not (is_forced or stored or lease.page_extra.must_render or policy.should_render()):
            if served.script_signature:
                self._history.record_skip(fetch)
            return outcome
        outcome = await self._render_page(
            fetch, response, served, stored, policy, is_forced=is_forced
        )
        if policy.must_requeue and not stored:
            with self._frontier.suspend_host(lease):
                await self._history.requeue_skipped_pages(lease, policy)
        return outcome

    async def _render_page(
        self,
        fetch: Fetch,
        response: HtmlResponse,
        served: PageProfile,
        stored: PageProfile | None,
        policy: RenderPolicy,
        *,
        is_forced: bool,
    ) -> Outcome:
        """Return the rendered page, an error, or ``response`` if rendering adds nothing to it.

        ``served`` describes ``response``, and ``stored`` the page's record if that was rendered.
        With ``is_forced``, the rendered page is returned even if it has no more content.
        """
        lease = fetch.lease
        is_route = "#" in lease.entry.url
        # The served HTML must not replace a stored page that has content from its scripts.
        is_required = (
            served.content_level is ContentLevel.SHELL
            or is_route
            or stored
            or (policy.has_gained and lease.stored_page)
        )
        try:
            snapshot, resources = await self._take_snapshot(fetch, response)
        except RenderError as error:
            policy.record_failure()
            self._links.counters["render/failed"] += 1
            reason = Reason.from_detail("not rendered", error)
            return Aborted(reason) if is_required else Responded(response)
        self._links.counters["render/pages"] += 1
        page = make_html_response(response, snapshot.html.encode(), "text/html; charset=utf-8")
        rendered = _compute_profile(page.body, "utf-8")
        is_empty = rendered.content_level is ContentLevel.SHELL
        if is_empty and resources.was_unauthorized and lease.host.state.login.is_signed_in:
            return Responded(page.replace(status=401))
        has_lost_content = stored is not None and _has_lost_content(served, stored, rendered)
        if (is_required or policy.has_gained) and (
            failure := self._find_failure(
                lease, rendered, resources, has_lost_content=has_lost_content
            )
        ):
            return failure
        if rendered is not _LARGE_PAGE_PROFILE:
            if served.loses_content_in(rendered) and not is_route:
                policy.record_failure()
                reason = Reason.from_detail("not rendered", "its scripts removed most of its text")
                return Aborted(reason) if stored else Responded(response)
            is_gain = policy.record_render(rendered, has_failed_request=bool(resources.any_failure))
            if not (is_gain or is_forced):
                return Responded(response)
        targets = snapshot.navigation_targets
        if targets and is_empty and rendered.words <= served.words and not fetch.is_custom:
            return Redirected.from_location(
                lease, 302, targets[0].encode(), (), self._config.max_redirects
            )
        # The validators apply only to the served HTML, and not to what its scripts load.
        page.headers.pop("ETag", None)
        page.headers.pop("Last-Modified", None)
        fetch.markup = None
        return Responded(page)

    def _find_failure(
        self,
        lease: Lease,
        rendered: PageProfile,
        resources: PageResources,
        *,
        has_lost_content: bool,
    ) -> Outcome | None:
        """Return the error outcome for a page that is incomplete because a resource failed.

        An incomplete page that is new and not empty is accepted at its second or last attempt.
        """
        retry_count = lease.entry.retry_count
        is_empty = rendered.content_level is ContentLevel.SHELL
        retry: RetryMode = "soon" if retry_count < self._config.retry_times else None
        is_acceptable = not (is_empty or lease.stored_page) and (retry_count or not retry)
        detail = resources.same_site_or_script_failure if is_empty else resources.same_site_failure
        if has_lost_content:
            detail = detail or resources.any_failure
        if detail and not is_acceptable:
            return Failed(FetchError(ErrorKind.TRANSIENT, "not rendered", detail), retry)
        if rendered.is_blank and resources.rejection_reason:
            return Aborted(Reason.from_detail("not rendered", resources.rejection_reason))
        return None

    async def _take_snapshot(
        self, fetch: Fetch, response: HtmlResponse
    ) -> tuple[Snapshot, PageResources]:
        """Load ``response`` in the browser. Return the snapshot and the state of its requests.

        While the page lacks content, it is loaded again with more of its POST requests allowed.
        """
        url = fetch.exact_url or fetch.lease.entry.url
        type_parameters = get_header(response, "Content-Type").partition(";")[2]
        if response.encoding == "utf-8":
            type_parameters = "charset=utf-8"
        document = _to_browser_response(
            make_html_response(response, response.body, f"text/html; {type_parameters}")
        )
        request_counts: Counter[str] = Counter()
        resources = PageResources(
            url,
            partial(self._fetch_resource, fetch, request_counts),
            self._cache,
            max_network_seconds=_NETWORK_TIMEOUT_FACTOR * self._options.timeout_seconds,
            signed_in=fetch.lease.host.state.login.is_signed_in,
            allows_actions=self._links.rules.follow_action_links,
        )
        self._pending_page_count += 1
        self._pending_bytes += len(response.body)
        try:
            with self._frontier.suspend_host(fetch.lease):
                snapshot = await self._chromium.render_page(url, document, resources)
                while (
                    _needs_posts(snapshot, response, resources)
                    and resources.post_filter.release_endpoints()
                ):
                    snapshot = await self._chromium.render_page(url, document, resources)
            self._report_skipped_requests(fetch, resources)
            return snapshot, resources
        finally:
            # The page's host stays suspended for as long as its most requested host takes.
            fetch.lease.subrequest_count += max(request_counts.values(), default=0)
            self._pending_page_count -= 1
            self._pending_bytes -= len(response.body)
            await resources.close()
            if fetch in self._preempted_fetches:
                self._preempted_fetches.remove(fetch)
                raise EndFetch(Cancelled(IgnoreRequest("another worker needs its host")))

    def _report_skipped_requests(self, fetch: Fetch, resources: PageResources) -> None:
        """Count under the rule ``action`` the requests that were not sent as they may be unsafe."""
        endpoints = sorted({*resources.skipped_actions, *resources.post_filter.withheld})
        self._links.count_rejection("action", len(endpoints))
        host_name = fetch.lease.host.name
        if example := self._links.skipped_urls.count_urls(host_name, "action", endpoints):
            self._links.examples["action"] = example

    async def _fetch_resource(
        self,
        page_fetch: Fetch,
        request_counts: Counter[str],
        browser_request: BrowserRequest,
        is_same_site: bool,
    ) -> BrowserResponse:
        """Download a resource of the page, and count each attempt by host in ``request_counts``.

        Only scripts and same-site resources are retried.
        """
        url = browser_request.url
        rule = self._links.rules.check_url(url, is_page=False, is_sitemap=True, allow_offsite=True)
        if rule == "deny":
            return BrowserResponse(rejection_reason="refused: deny")
        is_retried = is_same_site or browser_request.resource_type == "Script"
        network_seconds = 0.0
        for _ in range(_MAX_RESOURCE_ATTEMPTS if is_retried else 1):
            request_counts[get_host(url)] += 1
            request = self._build_request(page_fetch, browser_request, is_same_site)
            response = await self._send_request(page_fetch, request)
            network_seconds += response.network_seconds
            if not response.failure or network_seconds >= _RESOURCE_TIMEOUT_SECONDS:
                break
        return response._replace(network_seconds=network_seconds)

    def _build_request(
        self, page_fetch: Fetch, browser_request: BrowserRequest, is_same_site: bool
    ) -> Request:
        """Convert ``browser_request`` to a Scrapy request.

        Credentials and cookies go only to the page's host, or to its site if the host is signed in.
        """
        host = page_fetch.lease.host
        is_trusted = get_host(browser_request.url) == host.name or (
            is_same_site and host.state.login.is_signed_in
        )
        meta = {
            SUBREQUEST: True,
            ANONYMOUS: not is_trusted,
            "host_cookies": True,
            "dont_merge_cookies": not is_trusted,
            "dont_redirect": True,
            "verbatim_url": True,
            "download_timeout": min(_RESOURCE_TIMEOUT_SECONDS, self._config.http.timeout),
        }
        headers = {
            name: value
            for name, value in browser_request.headers.items()
            if not name.lower().startswith(_OMITTED_REQUEST_HEADERS)
        }
        return Request(
            browser_request.url,
            method=browser_request.method,
            headers=headers,
            body=browser_request.body,
            meta=meta,
            dont_filter=True,
        )

    async def _send_request(self, page_fetch: Fetch, request: Request) -> BrowserResponse:
        """Download ``request`` once. Cancel it if its host stalls or the page is preempted."""
        task = asyncio.ensure_future(self._download(request))
        host_name = get_host(request.url)
        try:
            while not (await asyncio.wait([task], timeout=1))[0]:
                if self._frontier.must_release_host(page_fetch.lease, host_name):
                    self._preempted_fetches.add(page_fetch)
                is_preempted = page_fetch in self._preempted_fetches
                if is_preempted or self._frontier.is_host_stalled(host_name):
                    return BrowserResponse(
                        failure="its host is failing", network_seconds=_RESOURCE_TIMEOUT_SECONDS
                    )
        finally:
            task.cancel()
        match task.result():
            case Responded(response):
                is_transient = response.status in self._config.retry_statuses
                return _to_browser_response(response)._replace(
                    failure=get_http_cause(response.status) if is_transient else "",
                    network_seconds=request.meta.get("download_latency", 0),
                )
            case Failed(error) if error.kind not in (ErrorKind.PERMANENT, ErrorKind.REJECTED):
                seconds = _RESOURCE_TIMEOUT_SECONDS if error.reason.cause == "timeout" else 0
                return BrowserResponse(failure=str(error), network_seconds=seconds)
            case Cancelled():
                return BrowserResponse(failure="the request was cancelled")
        return BrowserResponse(rejection_reason=str(get_reason(task.result())))

    async def close(self) -> None:
        await self._chromium.close()


class _RenderHistory:
    """Looks up whether stored pages were rendered, and requeues those that were wrongly skipped."""

    def __init__(self, session: CrawlSession) -> None:
        self._session = session
        # By request id, the host name of each skipped page that may not be stored yet.
        self._skipped_hosts: dict[int, str] = {}

    async def read_rendered_profile(self, lease: Lease) -> PageProfile | None:
        """Return the profile of the page's current record, if that record was rendered."""
        page = lease.stored_page
        # A rendered page is stored without validators.
        if not page or page.etag or page.last_modified:
            return None
        body = await asyncio.to_thread(self._session.store.read_body, page)
        return _compute_profile(body, "utf-8") if body and _RENDERED_TAG in body else None

    def record_skip(self, fetch: Fetch) -> None:
        self._remove_finished_skips()
        self._skipped_hosts[fetch.request.id] = fetch.lease.host.name

    async def requeue_skipped_pages(self, lease: Lease, policy: RenderPolicy) -> None:
        """Requeue the host's pages of the class of ``policy`` that were stored unrendered."""
        host = lease.host
        links = self._session.worker.links
        pattern = compute_url_pattern(lease.entry.url)
        # The skipped pages that are still in progress must be stored first.
        self._remove_finished_skips()
        for request_id in [key for key, name in self._skipped_hosts.items() if name == host.name]:
            while Fetch.find_by_id(request_id):
                await asyncio.sleep(_POLL_SECONDS)
        async for entry, page in iter_stored_pages(
            host, self._session.config.data_dir, self._session.worker.backend
        ):
            extra = decode_extra(entry.extra)
            was_requeued = isinstance(extra, PageExtra) and extra.must_render is not None
            is_done = entry.key == lease.entry.key or was_requeued
            if is_done or compute_url_pattern(entry.url) != pattern:
                continue
            body = await asyncio.to_thread(self._session.store.read_body, page)
            if not body or _RENDERED_TAG in body:
                continue
            profile = _compute_profile(body, "utf-8")
            if (
                profile.script_signature
                and RenderPolicy(host.state.rendering.page_kinds, pattern, profile).page_class
                == policy.page_class
            ):
                links.requeue_entry(
                    links.make_entry(entry.url, entry.depth, extra=PageExtra(must_render=True))
                )
                links.counters["render/requeued"] += 1
        policy.mark_requeued()

    def _remove_finished_skips(self) -> None:
        self._skipped_hosts = {
            request_id: host_name
            for request_id, host_name in self._skipped_hosts.items()
            if Fetch.find_by_id(request_id)
        }


def _compute_profile(body: bytes, encoding: str) -> PageProfile:
    if needs_isolated_scan(body):
        return _LARGE_PAGE_PROFILE
    return compute_page_profile(body, encoding)


def _needs_posts(snapshot: Snapshot, response: HtmlResponse, resources: PageResources) -> bool:
    """Return whether the page lacks content that a withheld POST request might load."""
    if not resources.post_filter.withheld:
        return False
    body = snapshot.html.encode()
    if needs_isolated_scan(body) or needs_isolated_scan(response.body):
        return False
    return lacks_content(body, response.text.encode(errors="replace"))


def _has_lost_content(served: PageProfile, stored: PageProfile, rendered: PageProfile) -> bool:
    """Return whether scripts added under half as many words as they did to the ``stored`` page."""
    if rendered is _LARGE_PAGE_PROFILE:
        return False
    if stored is _LARGE_PAGE_PROFILE:
        return True
    return 2 * len(rendered.words - served.words) < len(stored.words - served.words)


def _to_browser_response(response: Response) -> BrowserResponse:
    headers = tuple(
        (name.decode("latin-1"), value.decode("latin-1"))
        for name, values in response.headers.items()
        if name.lower().startswith(_FORWARDED_RESPONSE_HEADERS)
        for value in values
    )
    return BrowserResponse(response.status, headers, response.body)
