"""Sends redirects back through the frontier, so that every link rule and delay applies to them."""

import time
from functools import cached_property

from scrapy import Request
from scrapy.crawler import Crawler
from scrapy.downloadermiddlewares import redirect
from scrapy.exceptions import DownloadCancelledError, IgnoreRequest, NotConfigured
from scrapy.http import Response
from scrapy.utils.misc import build_from_crawler

from searchengine.adapters import EndFetch, SessionComponent, build_subrequest
from searchengine.crawl.fetch import Aborted, Cancelled, Fetch, Redirected
from searchengine.fetch.cookies import (
    REDACTED_VALUE_PREFIX,
    format_cookie_header,
    redact_set_cookie,
    select_cookies,
)
from searchengine.fetch.redirects import UnsupportedSchemeError
from searchengine.frontier.worker.leases import FetchKind, Lease
from searchengine.reasons import ErrorKind, FetchError, get_http_cause
from searchengine.system.cache import put_bounded
from searchengine.urls.actions import may_change_state
from searchengine.urls.credentials import (
    PLACEHOLDER,
    PLACEHOLDER_PREFIX,
    decode_issuer_url,
    find_placeholders,
)
from searchengine.urls.normalization import get_host
from searchengine.urls.rules import LinkRules

# A crafted URL could contain any number of placeholders.
_MAX_ISSUERS = 4
_MAX_RECORDED_FAILURES = 1024


class RedirectMiddleware(SessionComponent):
    """Ends a redirected fetch, and restores the chain's cookies and tokens for its target.

    A custom request is left to Scrapy's redirect middleware, which preserves its callback.
    """

    def __init__(self, crawler: Crawler) -> None:
        try:
            self._scrapy_middleware = build_from_crawler(redirect.RedirectMiddleware, crawler)
        except TypeError, ValueError:
            raise NotConfigured from None  # The invalid setting is reported when the session opens.
        super().__init__(crawler)
        self._token_renewer = _TokenRenewer(crawler)

    def process_request(self, request: Request) -> None:
        fetch = Fetch.for_request(request)
        if fetch.kind is not FetchKind.ROBOTS:
            self._token_renewer.require_tokens(fetch)
            continue_chain(fetch)

    def process_response(self, request: Request, response: Response) -> Request | Response:
        if response.status == 200:
            return response
        fetch = Fetch.for_request(request)
        if fetch.is_custom:
            return self._scrapy_middleware.process_response(request, response)
        is_internal = fetch.kind in (FetchKind.ROBOTS, FetchKind.HEALTH_CHECK)
        if is_internal or not self._should_follow(request, response):
            return response
        try:
            raise EndFetch(get_next_hop(fetch, response, self.session.config.max_redirects))
        except UnsupportedSchemeError as error:
            raise EndFetch(Aborted(error.reason, "scheme")) from None
        except FetchError as error:
            raise EndFetch(Aborted(error.reason)) from None

    def _should_follow(self, request: Request, response: Response) -> bool:
        meta = request.meta
        is_left_to_spider = (
            meta.get("dont_redirect")
            or meta.get("handle_httpstatus_all")
            or response.status in getattr(self.crawler.spider, "handle_httpstatus_list", ())
            or response.status in meta.get("handle_httpstatus_list", ())
        )
        if is_left_to_spider or response.status not in self.session.config.redirect_statuses:
            return False
        return bool(response.headers.get("Location"))


def continue_chain(fetch: Fetch) -> None:
    """If ``fetch`` is a redirect's target, add the chain's URLs and cookies to its request."""
    if chain := fetch.lease.chain:
        fetch.request.meta["redirect_urls"] = list(chain.visited_urls)
        cookies = [
            (name, value)
            for name, value in select_cookies(chain.cookies, fetch.lease.entry.url, time.time())
            if REDACTED_VALUE_PREFIX not in value
        ]
        if cookies:
            fetch.request.headers["Cookie"] = format_cookie_header(cookies)


def get_next_hop(fetch: Fetch, response: Response, max_redirects: int) -> Redirected:
    """Return the outcome of the redirect ``response``. Raises FetchError if it is invalid."""
    location = response.headers.get("Location") or b""
    cookies = response.headers.getlist("Set-Cookie")
    if fetch.lease.host.state.login.is_signed_in:
        cookies = [*map(redact_set_cookie, cookies)]
    return Redirected.from_location(fetch.lease, response.status, location, cookies, max_redirects)


class _TokenRenewer(SessionComponent):
    """Requests a token's issuer again when the vault has no usable token for a placeholder.

    That happens after a restart, in another worker, on a revisit, and after a long wait in the
    queue.
    """

    def __init__(self, crawler: Crawler) -> None:
        super().__init__(crawler)
        self._pending_placeholders: set[str] = set()
        # By URL, the error message of its last renewal.
        self._failures: dict[str, str] = {}

    @cached_property
    def _rules(self) -> LinkRules:
        return self.session.job_config.build_link_rules()

    def require_tokens(self, fetch: Fetch) -> None:
        """Return if ``fetch`` can be sent. Otherwise start a renewal, and requeue its URL.

        The renewal cannot be awaited here, as it may need the download slot that ``fetch`` holds.
        """
        url = fetch.exact_url or fetch.lease.entry.url
        placeholders = self._find_stale_placeholders(url) if PLACEHOLDER_PREFIX in url else []
        for _, _, value, *_ in fetch.lease.host.state.cookies.jar:
            if PLACEHOLDER_PREFIX in value:
                placeholders += [
                    match[0]
                    for match in PLACEHOLDER.finditer(value)
                    if not self.session.token_vault.has_token(match[0], url)
                ]
        # An awaited request has no row in the frontier, so it cannot be requeued.
        if not placeholders or fetch.kind is FetchKind.AWAITED:
            return
        if failure := self._failures.pop(url, None):
            raise FetchError(ErrorKind.TRANSIENT, "bad redirect", f"no new token: {failure}")
        if self._pending_placeholders.isdisjoint(placeholders):
            self._pending_placeholders.update(placeholders)
            self.session.start_task(self._renew_tokens(placeholders, url, fetch.lease))
        raise EndFetch(Cancelled(IgnoreRequest("its token is being renewed")))

    def _find_stale_placeholders(self, url: str) -> list[str]:
        return [
            placeholder
            for placeholder in find_placeholders(url)
            if self.session.token_vault.needs_renewal(placeholder, url)
        ]

    async def _renew_tokens(self, placeholders: list[str], url: str, lease: Lease) -> None:
        try:
            with self.session.worker.frontier.suspend_host(lease):
                await self._request_issuers(placeholders, url, lease, set())
        except (IgnoreRequest, DownloadCancelledError) as error:
            put_bounded(self._failures, url, str(error), _MAX_RECORDED_FAILURES)
        finally:
            self._pending_placeholders.difference_update(placeholders)

    async def _request_issuers(
        self, placeholders: list[str], url: str, lease: Lease, seen_issuers: set[str]
    ) -> None:
        """Request the issuers of ``placeholders``. The download handler stores their tokens."""
        for placeholder in placeholders:
            issuer = decode_issuer_url(placeholder, url)
            if not issuer or issuer in seen_issuers or len(seen_issuers) >= _MAX_ISSUERS:
                continue
            seen_issuers.add(issuer)
            if await self._is_allowed_issuer(issuer, lease):
                await self._request_issuers(
                    self._find_stale_placeholders(issuer), issuer, lease, seen_issuers
                )
                response = await self.crawler.engine.download_async(build_subrequest(issuer))
                if response.status >= 500 or response.status == 429:
                    raise IgnoreRequest(get_http_cause(response.status))
        for placeholder in placeholders:
            self.session.token_vault.mark_renewed(placeholder, url)

    async def _is_allowed_issuer(self, url: str, lease: Lease) -> bool:
        """Return whether the link rules and the scope allow a request to the issuer at ``url``.

        Any page can forge a placeholder. ``allow`` is not applied, since the issuer may be a seed.
        """
        if self._rules.check_url(url, is_page=False, is_sitemap=True):
            return False
        # The login state of another host is not available, so it is assumed to be signed in.
        is_signed_in = lease.host.state.login.is_signed_in or get_host(url) != lease.host.name
        if not self._rules.follow_action_links and may_change_state(url, is_signed_in=is_signed_in):
            return False
        return await self.session.worker.backend.is_in_scope(get_host(url))
