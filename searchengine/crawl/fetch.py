"""One request from its lease to its end, and the outcomes in which it can end.

Components return an outcome, and only the recorder and the policies act on it.
"""

import asyncio
import math
import time
from abc import ABC
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import UTC
from email.utils import parsedate_to_datetime
from typing import TYPE_CHECKING, NamedTuple, cast

from searchengine.crawl.novelty import Novelty
from searchengine.extract.page import ParsedPage
from searchengine.extract.response_parser import ResponseInfo
from searchengine.extract.scan import ScanResult
from searchengine.extract.sitemaps import Sitemap
from searchengine.fetch.redirects import PERMANENT_REDIRECT_STATUSES, RedirectChain
from searchengine.fetch.robots import RobotsRules
from searchengine.fetch.transfer import Transfer
from searchengine.frontier.contract import Queue
from searchengine.frontier.entry_extra import PageExtra, SitemapExtra
from searchengine.frontier.worker.leases import FetchKind, Lease
from searchengine.items import PageItem
from searchengine.reasons import ErrorKind, FetchError, Reason, RetryMode, get_http_cause
from searchengine.store.writer import WriteResult
from searchengine.urls.normalization import get_host, strip_credentials
from searchengine.urls.rules import Rule

if TYPE_CHECKING:
    from scrapy.http import Request, Response, TextResponse

# The flag of a response that was built from the corpus.
STORED_COPY = "stored copy"
# The key in ``meta`` of a request that is only a part of a page's fetch.
SUBREQUEST = "for_a_page"
# The key in ``meta`` of a request that is sent without credentials.
ANONYMOUS = "anonymous"

# By ``Request.id``. They cannot be in ``meta``, which spiders copy and the frontier stores.
_open_fetches: dict[int, Fetch] = {}
_LARGE_BODY_BYTES = 640 << 10
# The most requests that start in one iteration of the event loop. When the crawl is CPU-bound, this
# keeps iterations short, so that commits and timers are not delayed and few pages are in memory.
_MAX_BURST = 48
_MAX_BUSY_BURST = 6
_MAX_QUEUED_RESPONSES = 32
# The share of the queued responses that one iteration takes.
_RESUMED_SHARE = 0.25
_OVERLOAD_STATUSES = (429, 502, 503, 504)
_CUSTOM_KINDS = (FetchKind.REQUEST, FetchKind.AWAITED)


_MAX_TARGET_LENGTH = 500


class TextContent(ABC):
    """A response with a text body. The adapter registers its classes, so Scrapy is not imported."""

    encoding: str
    text: str


class HtmlContent(TextContent):
    """A response with an HTML body."""


class ParsedResponse(NamedTuple):
    response: TextResponse
    source: ResponseInfo
    page: ParsedPage
    cpu_seconds: float


class SpiderOutput(NamedTuple):
    page: ParsedPage
    item: PageItem
    cpu_seconds: float


@dataclass(slots=True, eq=False)
class Fetch:
    """A request with its lease, and the results of each step that has processed it.

    Each optional field is set only by the component that its comment names.
    """

    request: Request
    lease: Lease
    kind: FetchKind
    # Whether the response is for a portal spider's ``parse``, and so must be a page.
    expects_page: bool
    # The credentials middleware: headers to send. On the request they would be copied and stored.
    credentials: dict[str, str] | None = None
    # The download handler: the request and response as they were transferred.
    transfer: Transfer | None = None
    # The downloader: the handler's response, and the scan of a page that needed a subprocess.
    response: Response | None = None
    markup: ScanResult | None = None
    # The cookie middleware: whether the response set a cookie that the host did not have.
    has_new_cookie: bool = False
    # A policy: whether the response is not the URL's content, and so is not counted as a page.
    is_response_rejected: bool = False
    # The trap policy: what the page adds to its host's others, if it was compared with them.
    novelty: Novelty | None = None
    # The runner: the parsed page, and whether its body is stored without being decoded.
    parsed_response: ParsedResponse | None = None
    stays_undecoded: bool = False
    # The spider.
    spider_output: SpiderOutput | None = None

    @classmethod
    def register_request(
        cls, request: Request, lease: Lease, *, expects_page: bool = False
    ) -> Fetch:
        fetch = _open_fetches[request.id] = cls(request, lease, lease.kind, expects_page)
        return fetch

    def unregister_request(self) -> None:
        del _open_fetches[self.request.id]

    @staticmethod
    def for_request(request: Request) -> Fetch:
        return _open_fetches[request.id]

    @staticmethod
    def find_by_id(request_id: int | None) -> Fetch | None:
        return _open_fetches.get(request_id) if request_id else None

    @staticmethod
    def find_by_result(result: object) -> Fetch | None:
        """Return the open fetch of ``result``, which is a response or a failure, or None."""
        request = getattr(result, "request", None)
        return _open_fetches.get(request.id) if request else None

    @property
    def is_custom(self) -> bool:
        """Whether a spider or component created the request, rather than the frontier."""
        return self.kind in _CUSTOM_KINDS

    @property
    def is_stored(self) -> bool:
        """Whether the store has accepted the spider's item."""
        return bool(self.spider_output and self.spider_output.item.result)

    @property
    def is_speculative(self) -> bool:
        """Whether the URL was only inferred from a script, and has no stored page."""
        return self.lease.page_extra.is_speculative and not self.lease.stored_page

    @property
    def is_speculative_miss(self) -> bool:
        """Whether a speculative URL got an error status that does not indicate server overload."""
        status = self.response.status if self.response else 0
        return status >= 400 and status not in _OVERLOAD_STATUSES and self.is_speculative

    @property
    def may_carry_credentials(self) -> bool:
        """Whether the request is neither anonymous nor plain HTTP to a host that serves HTTPS."""
        lease = self.lease
        # Index 4 is the "s" of "https".
        is_downgrade = lease.origin[4] != "s" and any(
            origin[4] == "s" for origin in lease.host.state.health.served_origins
        )
        return not (is_downgrade or self.request.meta.get(ANONYMOUS))

    @property
    def exact_url(self) -> str:
        """The URL to send if a redirect requires a part that normalization drops, or else ""."""
        return self.lease.exact_url


class ResponseBacklog:
    """Limits the total size of the responses in open fetches. A ``max_bytes`` of 0 is no limit."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes or math.inf
        self._sizes: dict[Fetch, int] = {}
        self.total_bytes = 0
        # The number of AWAITED requests that wait for a download slot.
        self.awaited_count = 0
        self._capacity_freed = asyncio.Event()
        # The responses that wait for an iteration of the event loop.
        self._queue: deque[asyncio.Future[None]] = deque()

    def add_response(self, fetch: Fetch, size: int) -> None:
        """Count ``size`` bytes for ``fetch``, in place of any earlier size."""
        # A very large body counts for more, as it may be a list of URLs that grows when parsed.
        size += 3 * max(0, size - _LARGE_BODY_BYTES)
        self.total_bytes += size - self._sizes.get(fetch, 0)
        self._sizes[fetch] = size

    def remove_response(self, fetch: Fetch) -> None:
        self.total_bytes -= self._sizes.pop(fetch, 0)
        self._capacity_freed.set()

    @contextmanager
    def count_awaited_request(self) -> Iterator[None]:
        """Include one more request in ``awaited_count`` for the duration of the block."""
        self.awaited_count += 1
        self._capacity_freed.set()
        try:
            yield
        finally:
            self.awaited_count -= 1

    @property
    def is_full(self) -> bool:
        """Whether new downloads must wait.

        They never do while a callback awaits one, since it holds its own response until then.
        """
        return self.total_bytes > self._max_bytes and not self.awaited_count

    async def wait_for_capacity(self) -> None:
        while self.is_full:
            self._capacity_freed.clear()
            await self._capacity_freed.wait()

    def wait_for_own_iteration(self) -> asyncio.Future[None]:
        """Return a future that is resolved in FIFO order, with few others in its loop iteration.

        Timers and sockets are then served between pages, and not after a whole burst of them. That
        matters to a host with a delay, since each late timer or first byte lengthens the delay.
        """
        loop = asyncio.get_running_loop()
        if not self._queue:
            loop.call_soon(self._resume_responses)
        self._queue.append(loop.create_future())
        return self._queue[-1]

    def _resume_responses(self) -> None:
        # A long queue means a CPU-bound crawl, and a page costs less CPU time in a batch.
        for _ in range(math.ceil(len(self._queue) * _RESUMED_SHARE)):
            future = self._queue.popleft()
            if not future.cancelled():
                future.set_result(None)
        if self._queue:
            asyncio.get_running_loop().call_soon(self._resume_responses)

    @property
    def max_new_requests(self) -> int:
        """The number of requests that may start in one iteration of the event loop.

        While responses wait for an iteration, more requests would only wait in memory behind them.
        """
        if not self._queue:
            return _MAX_BURST
        return _MAX_BUSY_BURST if len(self._queue) < _MAX_QUEUED_RESPONSES else 0

    @property
    def has_capacity_during_commit(self) -> bool:
        """Whether enough capacity remains for the responses that arrive during a group commit."""
        return self.total_bytes <= self._max_bytes / 2


def get_header(message: Request | Response, name: str) -> str:
    """Return the last value of the header ``name`` of ``message``, or "" if it has none."""
    key = name.encode()
    headers = message.headers
    # Scrapy's slower lookup is needed only if the name is missing, or is in another case.
    values = dict.get(headers, key) or headers.getlist(key)
    return values[-1].decode("latin-1") if values else ""


def get_header_values(response: Response, names: Sequence[bytes]) -> list[list[str]]:
    """Return the decoded values of each header in ``names``, which must be in title case.

    It bypasses Scrapy's lookup, which scans every header for each missing name.
    """
    headers = cast("dict[bytes, list[bytes]]", response.headers)
    if not b"-".join(headers).istitle():
        headers = {name.title(): values for name, values in dict.items(headers)}
    groups = [dict.get(headers, name) for name in names]
    return [[raw.decode("latin-1") for raw in group if raw] if group else [] for group in groups]


def make_http_error(response: Response) -> FetchError:
    return FetchError(
        ErrorKind.TRANSIENT,
        get_http_cause(response.status),
        retry_after_seconds=_parse_retry_after(response),
    )


def _parse_retry_after(response: Response) -> float:
    """Return the Retry-After of ``response`` in seconds. A date is relative to its Date header."""
    value = get_header(response, "Retry-After").strip()
    if value.replace(".", "", 1).isdecimal():
        return min(float(value), 1e12)
    if not (retry_time := _parse_http_date(value)):
        return 0
    return max(0, retry_time - (_parse_http_date(get_header(response, "Date")) or time.time()))


def _parse_http_date(text: str) -> float | None:
    try:
        parsed = parsedate_to_datetime(text)
        return parsed.replace(tzinfo=parsed.tzinfo or UTC).timestamp()
    except ValueError, OverflowError:
        return None


@dataclass(frozen=True, slots=True)
class Responded:
    """The middlewares passed a response on, whatever its status."""

    response: Response


@dataclass(frozen=True, slots=True)
class Redirected:
    """The response was a redirect. ``extra`` is for the target's entry, and has the chain."""

    status: int
    target: str
    extra: PageExtra | SitemapExtra

    @classmethod
    def from_location(
        cls, lease: Lease, status: int, location: bytes, cookies: Iterable[bytes], limit: int
    ) -> Redirected:
        """Return the next hop of the lease's chain. Raises FetchError if it cannot be followed."""
        extra = lease.extra if isinstance(lease.extra, SitemapExtra) else lease.page_extra
        chain = replace(extra.chain) if extra.chain else RedirectChain()
        target = chain.follow_redirect(lease.entry.url, location, cookies, limit)
        return cls(status, target, replace(extra, chain=chain))

    @property
    def chain(self) -> RedirectChain:
        assert self.extra.chain
        return self.extra.chain

    @property
    def is_permanent(self) -> bool:
        return self.status in PERMANENT_REDIRECT_STATUSES

    @property
    def returns_to_chain(self) -> bool:
        """Whether the target is an earlier URL of the chain, as after a cookie was set."""
        return self.target in self.chain.visited_urls

    def is_temporary_within(self, host_name: str) -> bool:
        return not self.is_permanent and get_host(self.target) == host_name

    def replace_target(self, target: str, *, exact_url: str) -> Redirected:
        """Return a copy that the frontier knows as ``target``, and requests as ``exact_url``."""
        chain = replace(self.chain, exact_url=exact_url)
        return Redirected(self.status, target, replace(self.extra, chain=chain))


@dataclass(frozen=True, slots=True)
class Replaced:
    """A middleware returned another request, as Scrapy's redirect middleware does."""

    request: Request


@dataclass(frozen=True, slots=True)
class SitemapParsed:
    sitemap: Sitemap


@dataclass(frozen=True, slots=True)
class RobotsParsed:
    rules: RobotsRules
    sitemaps: list[str]


@dataclass(frozen=True, slots=True)
class Rejected:
    """A link rule rejected the URL or its response."""

    rule: Rule
    detail: str = ""


@dataclass(frozen=True, slots=True)
class Duplicate:
    """The page was fetched before, at a URL that differs only in a session id."""


@dataclass(frozen=True, slots=True)
class Failed:
    """The download failed, which also counts against the host."""

    error: FetchError
    retry: RetryMode = None


@dataclass(frozen=True, slots=True)
class Aborted:
    """An error that a retry would not fix, and that does not count against the host."""

    reason: Reason
    # The rule under which to count the rejection of a redirect's target.
    rejecting_rule: Rule | None = None


@dataclass(frozen=True, slots=True)
class Raised:
    """A middleware, callback or pipeline raised an exception."""

    error: BaseException
    # Whether it was an IgnoreRequest, and so not a bug.
    is_intentional: bool


@dataclass(frozen=True, slots=True)
class Cancelled:
    """The URL waits again, as if it had not been tried. A caller that awaits it gets ``error``."""

    error: Exception


@dataclass(frozen=True, slots=True)
class Postponed:
    """A policy has kept the lease for another try."""


type Outcome = (
    Responded
    | Redirected
    | Replaced
    | SitemapParsed
    | RobotsParsed
    | Rejected
    | Duplicate
    | Failed
    | Aborted
    | Raised
    | Cancelled
    | Postponed
)


@dataclass(slots=True)
class Completion:
    """The result of a fetch on its way to the frontier. Policies read it, and may change it."""

    outcome: Outcome
    # Where the URL goes, and why. Without a queue, its lease is kept for a retry.
    queue: Queue | None
    reason: Reason
    is_overridden: bool = False
    # The page whose links are to be followed.
    page: ParsedPage | None = None
    # For a URL that had a stored page: the results of writing its new version, or its removal.
    write_result: WriteResult | None = None
    removal_result: WriteResult | None = None
    # What the link scheduler has queued: a page's links, a redirect's target or sitemap entries.
    followed_page: ParsedPage | None = None
    followed_redirect: Redirected | None = None
    new_entry_count: int | None = None

    @property
    def is_accepted(self) -> bool:
        """Whether the outcome is the URL's final one, and no policy has overridden it."""
        return not self.is_overridden and self.queue in (Queue.DONE, Queue.ERROR)

    def override_result(self, queue: Queue, reason: Reason) -> None:
        """Discard the outcome and its links, and send the URL to ``queue``."""
        self.queue = queue
        self.reason = reason
        self.is_overridden = True


def get_reason(outcome: Outcome) -> Reason:
    match outcome:
        case Responded(response):
            return Reason("fetched" if response.status < 300 else get_http_cause(response.status))
        case Redirected(status, target):
            return Reason("redirect", str(status), target=target[:_MAX_TARGET_LENGTH])
        case SitemapParsed(sitemap):
            return Reason("listing", str(len(sitemap.pages) + len(sitemap.sitemaps)))
        case Rejected(rule, detail):
            return Reason("refused", f"{ascii(detail)[1:-1]:.60}", rule)
        case Duplicate():
            return Reason("copy")
        case Failed(error):
            return error.reason
        case Aborted(reason):
            return reason
        case Raised(is_intentional=True):
            return Reason("ignored")
        case Raised(exception):
            return Reason.from_detail("exception", f"{exception!r:.200}")
        case Replaced(request) if statuses := request.meta.get("redirect_reasons"):
            target = strip_credentials(request.url)[:_MAX_TARGET_LENGTH]
            return Reason("redirect", str(statuses[-1]), target=target)
        case Replaced() | RobotsParsed():
            return Reason("fetched")
        case Cancelled() | Postponed():
            return Reason()


def get_queue(outcome: Outcome) -> Queue | None:
    """Return the queue to which ``outcome`` sends its URL, or None if the lease is retried."""
    match outcome:
        case Responded(response):
            return Queue.DONE if response.status < 300 else Queue.ERROR
        case Postponed():
            return None
        case Cancelled():
            return Queue.WAITING
        case Failed() | Aborted() | Raised(is_intentional=False):
            return Queue.ERROR
    return Queue.DONE
