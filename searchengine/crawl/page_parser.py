"""Parses a crawl's pages, on the event loop or in a subprocess."""

import asyncio
import re
import sys
from collections.abc import Callable, Coroutine, Iterable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from searchengine.crawl.fetch import STORED_COPY, Fetch, ParsedResponse, get_header_values
from searchengine.extract import response_parser
from searchengine.extract.page import ParsedPage, ParseOptions
from searchengine.extract.response_parser import ResponseInfo, ScriptMode, parse_response
from searchengine.fetch.redirects import resolve_location
from searchengine.frontier.speculation_state import compute_url_shape
from searchengine.frontier.worker.leases import Lease
from searchengine.reasons import FetchError
from searchengine.system import clock
from searchengine.system.capacity import count_available_cores
from searchengine.system.offload_process import OffloadProcess
from searchengine.urls.normalization import get_domain, get_host, normalize_url

if TYPE_CHECKING:
    from scrapy.http import TextResponse

_HEADERS = (b"X-Robots-Tag", b"Refresh", b"Link")
# A smaller page takes less time to parse than to pass to the subprocess.
_MIN_OFFLOADED_BYTES = 12 << 10
_SHARED_MEMORY_BYTES = 8 << 20
# The subprocess starts once parsing takes this share of the event loop's time, over this window.
_BUSY_SHARE = 0.15
_WINDOW_SECONDS = 0.3
_RESTART_SECONDS = 10
# The scripts of a smaller page take too little time to be worth skipping.
_MIN_SKIPPED_PAGE_BYTES = 32 << 10


_QUOTED = r'"(?:[^"\\]|\\.)*+"'
_LINK = re.compile(rf'<([^<>]*+)>((?:[^,"]++|{_QUOTED})*+)')
_PARAMETER = re.compile(rf'\s*+([^\s=;"]++)\s*+(?:=\s*+({_QUOTED}|[^;]*+))?')


def choose_script_mode(lease: Lease, body_size: int) -> ScriptMode:
    """Return how much of the scripts of the page of ``lease`` its host can use."""
    if lease.host.state.login.is_signed_in:
        return "none"
    state = lease.host.state.speculation
    # In a recrawl, scripts may be the only path to other stored pages.
    if state.productive_shapes or not lease.entry.depth or lease.is_recrawl:
        return "all"
    is_affordable = body_size < _MIN_SKIPPED_PAGE_BYTES or not state.script_debt
    if is_affordable or compute_url_shape(lease.entry.url) not in state.page_shapes:
        return "sample"
    return "none"


def build_response_info(fetch: Fetch | None, response: TextResponse) -> ResponseInfo:
    """Return what the parser needs to know about ``response``, apart from its body."""
    url = fetch.lease.entry.url if fetch and not fetch.is_custom else normalize_url(response.url)
    charset = response.encoding
    if fetch and fetch.lease.stored_page and STORED_COPY in response.flags:
        charset = fetch.lease.stored_page.charset
    robots, refreshes, link_headers = get_header_values(response, _HEADERS)
    script_mode = choose_script_mode(fetch.lease, len(response.body)) if fetch else "none"
    refresh = refreshes[0] if refreshes else ""
    canonical_url = find_canonical_url(link_headers, url)
    domain = get_domain(get_host(url))
    is_signed_in = bool(fetch and fetch.lease.host.state.login.is_signed_in)
    return ResponseInfo(
        url,
        domain,
        response.encoding,
        charset,
        robots,
        refresh,
        script_mode,
        canonical_url,
        is_signed_in,
    )


class PageParser:
    """Parses pages, and offloads the large ones to a subprocess once the event loop is busy.

    ``has_spare_core`` returns False while other workers could use the other cores instead.
    """

    def __init__(
        self,
        options: ParseOptions,
        has_spare_core: Callable[[], bool],
        spawn: Callable[[Coroutine[Any, Any, None]], object],
    ) -> None:
        self._options = options
        self._has_spare_core = has_spare_core
        self._spawn = spawn
        self._may_start = sys.platform == "linux" and count_available_cores() > 1
        self.has_subprocess = False
        self._subprocess = OffloadProcess(_SHARED_MEMORY_BYTES)
        self._window_start = clock.now()
        self._window_parse_seconds = 0.0

    async def parse_response(self, fetch: Fetch, response: TextResponse) -> ParsedResponse:
        body = response.body
        source = build_response_info(fetch, response)
        should_offload = (
            len(body) > _MIN_OFFLOADED_BYTES and not fetch.markup and self._has_spare_core()
        )
        call = (
            self._subprocess.submit_call(body, [*source], self._options) if should_offload else None
        )
        if call and (result := await call):
            fields, cpu_seconds = result
            page = ParsedPage(**fields | {"directives": set(fields["directives"])})
        else:
            page, cpu_seconds = parse_response(body, source, self._options, fetch.markup)
            if should_offload and self._may_start:
                self._record_parse_time(cpu_seconds)
        return ParsedResponse(response, source, page, cpu_seconds)

    def _record_parse_time(self, seconds: float) -> None:
        self._window_parse_seconds += seconds
        if (elapsed := clock.now() - self._window_start) > _WINDOW_SECONDS:
            if self._window_parse_seconds > _BUSY_SHARE * elapsed:
                self._may_start = False
                self._spawn(self._run_subprocess())
            self._window_start = clock.now()
            self._window_parse_seconds = 0

    async def _run_subprocess(self) -> None:
        self.has_subprocess = True
        await self._subprocess.run(response_parser.__name__)
        self.has_subprocess = False
        await asyncio.sleep(_RESTART_SECONDS)
        self._may_start = True


def find_canonical_url(headers: Iterable[str], page_url: str) -> str:
    """Return the absolute target of the first `rel=canonical` link, or an empty string.

    `headers` are the values of the Link headers of `page_url`, decoded as Latin-1.
    """
    for header in headers:
        if "canonical" not in header.lower():
            continue
        for target, parameter_text in _LINK.findall(header):
            # Reversed, as only the first occurrence of a parameter counts.
            parameters = {
                name: value.strip("\"' ")
                for name, value in reversed(_PARAMETER.findall(parameter_text.lower()))
            }
            # With an `anchor` parameter, the link describes another resource.
            if "canonical" in parameters.get("rel", "").split() and not parameters.get("anchor"):
                with suppress(FetchError):
                    return resolve_location(target.encode("latin-1"), page_url)
    return ""
