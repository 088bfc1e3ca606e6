"""Decides which of a rendered page's requests are sent, withheld or served from the cache."""

import asyncio
import re
from collections import Counter
from collections.abc import Awaitable, Callable

from searchengine.extract.app_shell import TRACKER_URL
from searchengine.fetch.browser.cache import CacheKey, ResponseCache
from searchengine.fetch.browser.messages import CODE_RESOURCE_TYPES, BrowserRequest, BrowserResponse
from searchengine.urls.actions import may_change_state
from searchengine.urls.command_words import is_noun, is_view, split_words
from searchengine.urls.normalization import WEB_SCHEMES, get_domain, get_host
from searchengine.urls.rules import get_file_suffix

MAX_REQUESTS = 300
MAX_BYTES = 64 << 20
_MAX_REPEATS = 10
_MAX_POST_BYTES = 64 << 10
_MAX_RELEASES = 4
_MAX_WITHHELD_ENDPOINTS = 100

# "Other" includes the scripts of web workers. "Document" is a reload of the page itself.
_ALLOWED_RESOURCE_TYPES = (*CODE_RESOURCE_TYPES, "XHR", "Fetch", "Other", "Preflight", "Document")
_CODE_SUFFIXES = ("", "js", "css", "wasm", "bin", "gz")
_MEDIA_TYPES = ("image/", "font/", "audio/", "video/")
_GRAPHQL_QUERY = re.compile(rb'"query"\s*:\s*"(?:\\n|\s)*(?:query\b|\{)')
_MUTATION = re.compile(rb"\bmutation\b")

# The second argument is whether the request is to the page's own domain.
Download = Callable[[BrowserRequest, bool], Awaitable[BrowserResponse]]


# The method, URL, body and Authorization header.
_RequestKey = tuple[str, str, bytes, str]


def _is_code_or_data(request: BrowserRequest) -> bool:
    return (
        request.resource_type in _ALLOWED_RESOURCE_TYPES
        and request.url.startswith(WEB_SCHEMES)
        and not TRACKER_URL.search(request.url)
        and not request.get_header("accept").startswith((*_MEDIA_TYPES, "text/event"))
        and get_file_suffix(request.endpoint[request.url.index("/", 8) :]) in _CODE_SUFFIXES
    )


def _is_graphql_query(request: BrowserRequest) -> bool:
    return bool(_GRAPHQL_QUERY.search(request.body))


class PostFilter:
    """Withholds a page's POST requests until the page turns out to lack content without them."""

    def __init__(self) -> None:
        # The endpoints withheld in the current load, and whether each is probably read-only.
        self.withheld: dict[str, bool] = {}
        self._released: set[str] = set()
        self._release_count = 0

    def admit_request(self, request: BrowserRequest) -> bool:
        """Return whether `request` may be sent now. If not, record it in `withheld`."""
        is_read_only = _is_graphql_query(request) or any(
            map(is_view, _get_name_words(request.endpoint))
        )
        if (
            request.endpoint in self._released
            or self._release_count == _MAX_RELEASES
            or (self._release_count and is_read_only)
        ):
            return True
        if len(self.withheld) < _MAX_WITHHELD_ENDPOINTS:
            self.withheld[request.endpoint] = is_read_only
        return False

    def release_endpoints(self) -> bool:
        """Allow more POSTs in the next load. Return False if none was withheld.

        The first release allows every POST that is probably read-only. Other endpoints follow one
        at a time, and the last release allows them all.
        """
        if not self.withheld:
            return False
        if not any(self.withheld.values()):
            # A POST to a collection, such as /api/orders, usually creates a record.
            self._released.add(min(self.withheld, key=_is_collection))
        self._release_count += 1
        self.withheld.clear()
        return True


def _get_name_words(endpoint: str) -> list[str]:
    """Return the words of the last path segment of `endpoint` that has any."""
    return next(filter(None, map(split_words, reversed(endpoint.split("/")[3:]))), [])


def _is_collection(endpoint: str) -> bool:
    return any(map(is_noun, _get_name_words(endpoint)))


class PageResources:
    """Filters and fetches the requests of one page, and replays their responses on a reload.

    `max_network_seconds` limits their total network time, which excludes waits for a host's delay.
    `allows_actions` disables the checks for ambiguous URLs and for unneeded POSTs.
    """

    def __init__(
        self,
        page_url: str,
        download: Download,
        cache: ResponseCache,
        *,
        max_network_seconds: float,
        signed_in: bool,
        allows_actions: bool = False,
    ) -> None:
        self._host = get_host(page_url)
        self._download = download
        self._cache = cache
        self._remaining_seconds = max_network_seconds
        self._remaining_bytes = MAX_BYTES
        self._signed_in = signed_in
        self._allows_actions = allows_actions
        # By request, and by its index among the identical requests of one load.
        self._tasks: dict[tuple[_RequestKey, int], asyncio.Task[BrowserResponse]] = {}
        self._request_counts: Counter[_RequestKey] = Counter()
        # By URL: the latest request and its response.
        self._latest_responses: dict[str, tuple[BrowserRequest, BrowserResponse]] = {}
        self.post_filter = PostFilter()
        # The endpoints that were not requested only because they might change state.
        self.skipped_actions: set[str] = set()
        # Why a request that the page may need was permanently rejected.
        self.rejection_reason = ""

    def admit_request(self, request: BrowserRequest) -> bool:
        """Return whether `request` may be sent, and record it if it is withheld as an action."""
        if not _is_code_or_data(request):
            return False
        if request.method in ("GET", "HEAD", "OPTIONS"):
            return not self._is_action(request)
        if not self._may_be_read_only(request) or self._is_action(request):
            return False
        return self._allows_actions or self.post_filter.admit_request(request)

    def _may_be_read_only(self, request: BrowserRequest) -> bool:
        """Return whether `request` is a POST that may be read-only, and so may be sent."""
        return (
            request.method == "POST"
            and request.resource_type in ("XHR", "Fetch")
            and len(request.body) <= _MAX_POST_BYTES
            and not _MUTATION.search(request.body)
            and self._is_same_site(request.url)
            and (not self._signed_in or _is_graphql_query(request))
        )

    def _is_action(self, request: BrowserRequest) -> bool:
        """Return whether `request` may change state, and record it if it is only ambiguous."""
        if request.is_static_file or request.resource_type == "Document":
            return False
        if may_change_state(request.url, is_signed_in=False):
            return True
        is_signed_in = self._signed_in and self._is_same_site(request.url)
        if self._allows_actions or not may_change_state(
            request.url, is_signed_in=is_signed_in, method=request.method
        ):
            return False
        if len(self.skipped_actions) < MAX_REQUESTS:
            self.skipped_actions.add(request.endpoint)
        self.rejection_reason = f"{request.endpoint[:200]}: refused: action"
        return True

    def start_request(self, request: BrowserRequest) -> asyncio.Task[BrowserResponse] | None:
        """Return the task that fetches `request`, or None if the page has exceeded a limit.

        The caller should then leave the request pending, which stops a script's retry loop.
        """
        key = (request.method, request.url, request.body, request.get_header("authorization"))
        index = self._request_counts[key]
        if index >= _MAX_REPEATS:
            return None
        if (key, index) not in self._tasks:
            if (
                len(self._tasks) >= MAX_REQUESTS
                or min(self._remaining_seconds, self._remaining_bytes) <= 0
            ):
                self.rejection_reason = (
                    "the page exceeded its limit on requests, bytes or network time"
                )
                return None
            previous = self._tasks.get((key, index - 1))
            self._tasks[key, index] = asyncio.create_task(self._fetch_in_order(request, previous))
        self._request_counts[key] += 1
        return self._tasks[key, index]

    async def _fetch_in_order(
        self, request: BrowserRequest, previous: asyncio.Task[BrowserResponse] | None
    ) -> BrowserResponse:
        if previous:  # Its response may be reusable.
            await asyncio.wait([previous])
        response = await self._fetch_through_cache(request)
        self._latest_responses[request.url] = (request, response)
        if response.rejection_reason and request.resource_type != "Stylesheet":
            self.rejection_reason = f"{request.endpoint[:200]}: {response.rejection_reason}"
        return response if self._remaining_bytes >= 0 else BrowserResponse()

    async def _fetch_through_cache(self, request: BrowserRequest) -> BrowserResponse:
        key = self._get_cache_key(request)
        if request.method != "GET" or request.resource_type == "Document":
            if request.method == "POST":
                self._cache.remove_variants(key)
            return await self._send_request(request)
        cached = self._cache.get(key, request)
        if cached and cached.is_fresh(request):
            return cached.response
        response = await self._send_request(
            request, cached.get_conditional_headers() if cached else {}
        )
        if cached and response.status == 304:
            response = cached.merge_headers(response)
        self._cache.put(key, request, response)
        return response

    def _get_cache_key(self, request: BrowserRequest) -> CacheKey:
        """Return the URL of `request`, partitioned by host for cookies and by origin for CORS."""
        is_same_host = get_host(request.url) == self._host
        origin = "" if is_same_host else request.get_header("origin")
        return (request.url, self._host if self._is_same_site(request.url) else "", origin)

    async def _send_request(
        self, request: BrowserRequest, conditions: dict[str, str] | None = None
    ) -> BrowserResponse:
        """Download `request` with the cache's `conditions` in place of any that a script set."""
        headers = {k: v for k, v in request.headers.items() if not k.lower().startswith("if-")}
        request = request._replace(headers=headers | (conditions or {}))
        response = await self._download(request, self._is_same_site(request.url))
        self._remaining_seconds -= response.network_seconds
        self._remaining_bytes -= len(response.body)
        return (
            BrowserResponse()
            if response.get_header("content-type").startswith(_MEDIA_TYPES)
            else response
        )

    @property
    def same_site_failure(self) -> str:
        """A transient failure on the page's own domain, unless a later attempt succeeded."""
        return self._find_failure(lambda request: self._is_same_site(request.url))

    @property
    def same_site_or_script_failure(self) -> str:
        """The `same_site_failure`, or else a transient failure of a script on any domain."""
        return self.same_site_failure or self._find_failure(
            lambda request: request.resource_type == "Script"
        )

    @property
    def any_failure(self) -> str:
        """A transient failure of any request on any domain, except for a stylesheet."""
        return self._find_failure(lambda request: request.resource_type != "Stylesheet")

    def _find_failure(self, predicate: Callable[[BrowserRequest], bool]) -> str:
        for request, response in self._latest_responses.values():
            if response.failure and predicate(request):
                return f"{request.endpoint[:200]}: {response.failure}"
        return ""

    @property
    def was_unauthorized(self) -> bool:
        """Whether the last response for a URL of the page's own domain was a 401."""
        return any(
            response.status == 401 and self._is_same_site(request.url)
            for request, response in self._latest_responses.values()
        )

    def _is_same_site(self, url: str) -> bool:
        return get_domain(get_host(url)) == get_domain(self._host)

    @property
    def pending_tasks(self) -> list[asyncio.Task[BrowserResponse]]:
        return [task for task in self._tasks.values() if not task.done()]

    def restart_replay(self) -> None:
        self._request_counts.clear()

    async def close(self) -> None:
        for task in self._tasks.values():
            task.cancel()
        await asyncio.gather(*self._tasks.values(), return_exceptions=True)
