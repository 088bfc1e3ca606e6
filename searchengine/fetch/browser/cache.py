"""The HTTP cache that rendered pages share. It is a private cache in the terms of RFC 9111."""

import time
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass
from email.utils import mktime_tz, parsedate_tz
from urllib.request import parse_http_list

from searchengine.fetch.browser.messages import BrowserRequest, BrowserResponse
from searchengine.system import clock

# The heuristic lifetime of a static script or style, and the longest lifetime of any data.
CACHE_SECONDS = 600
_MAX_CODE_SECONDS = 86400
_MAX_VARIANTS = 8
_ENTRY_BYTES = 1000
# RFC 9110, section 15.1.
_HEURISTICALLY_CACHEABLE = (200, 203, 204, 300, 301, 308, 404, 405, 410, 414, 501)
_UNCACHED_STATUSES = (206, 304, 401, 403)
_VALIDATORS = {"etag": "If-None-Match", "last-modified": "If-Modified-Since"}

# A URL, followed by whatever else partitions the cache.
CacheKey = tuple[str, ...]


@dataclass
class CachedResponse:
    """A stored response, with the data that determines which requests may reuse it."""

    response: BrowserResponse
    # The request's value of each header that selects this response.
    selecting_headers: dict[str, str]
    expires_at: float
    size: int

    def matches_request(self, request: BrowserRequest) -> bool:
        return all(
            request.get_header(name) == value for name, value in self.selecting_headers.items()
        )

    def is_fresh(self, request: BrowserRequest) -> bool:
        """Return whether `request` may get this response without validation."""
        directives = _get_cache_directives(request)
        if "no-cache" in directives or "no-store" in directives or directives.get("max-age") == "0":
            return False
        return self.expires_at > clock.now()

    def get_conditional_headers(self) -> dict[str, str]:
        values = {
            condition: self.response.get_header(name) for name, condition in _VALIDATORS.items()
        }
        return {condition: value for condition, value in values.items() if value}

    def merge_headers(self, not_modified: BrowserResponse) -> BrowserResponse:
        """Return the stored response with the headers of the 304 that validated it."""
        replaced = {"age", "date", *(name.lower() for name, _ in not_modified.headers)}
        retained = [(k, v) for k, v in self.response.headers if k.lower() not in replaced]
        headers = (*retained, *not_modified.headers)
        return self.response._replace(headers=headers, network_seconds=not_modified.network_seconds)


class ResponseCache:
    """Holds up to `max_bytes` of responses, and evicts the least recently used URL."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._size = 0
        self._variants: OrderedDict[CacheKey, list[CachedResponse]] = OrderedDict()

    def get(self, key: CacheKey, request: BrowserRequest) -> CachedResponse | None:
        """Return the stored response that `request` selects, whether fresh or stale."""
        if key not in self._variants:
            return None
        self._variants.move_to_end(key)
        return next(
            (cached for cached in self._variants[key] if cached.matches_request(request)), None
        )

    def put(self, key: CacheKey, request: BrowserRequest, response: BrowserResponse) -> None:
        """Replace the response that `request` selects. If `response` is uncacheable, remove it."""
        variants = [
            cached for cached in self.remove_variants(key) if not cached.matches_request(request)
        ]
        cached = _create_entry(request, response)
        if cached and cached.size <= self._max_bytes // 4:
            variants = [cached, *variants[: _MAX_VARIANTS - 1]]
        if variants:
            self._variants[key] = variants
            self._size += sum(variant.size for variant in variants)
        while self._size > self._max_bytes:
            self.remove_variants(next(iter(self._variants)))

    def remove_variants(self, key: CacheKey) -> list[CachedResponse]:
        variants = self._variants.pop(key, [])
        self._size -= sum(variant.size for variant in variants)
        return variants


def _create_entry(request: BrowserRequest, response: BrowserResponse) -> CachedResponse | None:
    """Return a cache entry for `response`, or None if it is uncacheable or never reusable."""
    directives = _get_cache_directives(response)
    vary = [name.lower() for name in parse_http_list(response.get_header("vary"))]
    if (
        response.failure
        or response.status in _UNCACHED_STATUSES
        or "*" in vary
        or "no-store" in directives
        or "no-store" in _parse_directives(request.get_header("cache-control"))
    ):
        return None
    # The crawl's own cookies are added after the cache, which therefore cannot compare them.
    has_unknown_variant = "cookie" in vary and not request.is_static_file
    lifetime = 0 if has_unknown_variant else _get_remaining_lifetime(request, response, directives)
    if lifetime <= 0 and not (response.status == 200 and _has_validator(response)):
        return None
    headers = tuple((k, v) for k, v in response.headers if k.lower() != "set-cookie")
    selecting_headers = {name: request.get_header(name) for name in (*vary, "authorization")}
    texts = [request.url, *selecting_headers.values(), *(value for _, value in headers)]
    return CachedResponse(
        response._replace(headers=headers, network_seconds=0),
        selecting_headers,
        expires_at=clock.now() + lifetime,
        size=_ENTRY_BYTES + len(response.body) + sum(map(len, texts)),
    )


def _get_remaining_lifetime(
    request: BrowserRequest, response: BrowserResponse, directives: Mapping[str, str]
) -> float:
    """Return the seconds for which `response` may be reused (RFC 9111, section 4.2)."""
    if not response.status:  # The crawl rejected the request, and would do so again.
        return CACHE_SECONDS
    if "no-cache" in directives:
        return 0
    if "max-age" in directives:
        lifetime = _parse_seconds(directives["max-age"])
    elif expires := response.get_header("expires"):
        lifetime = _parse_date(expires) - (_parse_date(response.get_header("date")) or time.time())
    else:
        is_file = request.is_static_file or (request.is_code and _has_validator(response))
        return CACHE_SECONDS if is_file and response.status in _HEURISTICALLY_CACHEABLE else 0
    lifetime -= _parse_seconds(response.get_header("age"))
    if request.is_static_file and _has_validator(response) and "must-revalidate" not in directives:
        # File servers often send max-age=0, and each validation costs the host's delay. The
        # crawl accepts such a file stale, as a client does with max-stale (section 5.2.1.2).
        lifetime = max(lifetime, CACHE_SECONDS)
    return min(lifetime, _MAX_CODE_SECONDS if request.is_code else CACHE_SECONDS)


def _has_validator(response: BrowserResponse) -> bool:
    return any(map(response.get_header, _VALIDATORS))


def _get_cache_directives(message: BrowserRequest | BrowserResponse) -> dict[str, str]:
    return _parse_directives(message.get_header("cache-control") or message.get_header("pragma"))


def _parse_directives(header: str) -> dict[str, str]:
    """Return the directives of a Cache-Control `header`. The first of a repeated one wins."""
    pairs = [item.lower().partition("=") for item in reversed(parse_http_list(header))]
    return {name.strip(): value.strip(' "') for name, _, value in pairs}


def _parse_seconds(text: str) -> float:
    return float(text[:12]) if text.isascii() and text.isdecimal() else 0


def _parse_date(text: str) -> float:
    # An invalid date becomes 0, which is in the past.
    try:
        fields = parsedate_tz(text)
        return mktime_tz(fields) if fields else 0
    except ValueError, OverflowError:
        return 0
