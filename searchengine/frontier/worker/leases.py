"""The in-memory records of a leased host and of a leased URL."""

import asyncio
import math
from bisect import insort
from collections import deque
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

import orjson

from searchengine.fetch.redirects import RedirectChain
from searchengine.fetch.robots import ROBOTS_KEYS, RobotsRules
from searchengine.frontier.contract import PRIORITY_PENALTY, Entry, HostLease, HostUpdate
from searchengine.frontier.entry_extra import (
    PLAIN_PAGE,
    EntryExtra,
    PageExtra,
    RequestExtra,
    SitemapExtra,
    decode_extra,
)
from searchengine.frontier.host_state import HostState
from searchengine.frontier.host_state_format import decode_host_state, encode_host_state
from searchengine.frontier.schedule import FRESH_BOOST, VisitHistory
from searchengine.reasons import Reason
from searchengine.store.catalog import PageRow
from searchengine.system.cache import put_bounded
from searchengine.system.clock import Timer
from searchengine.urls.normalization import get_origin

MAX_ORIGINS = 8


def put_for_origin(by_origin: dict[str, Any], origin: str, value: object) -> None:
    """Set ``origin`` in ``by_origin``, and keep only the latest MAX_ORIGINS items.

    The limit is needed because a host can have an origin for every port number.
    """
    put_bounded(by_origin, origin, value, MAX_ORIGINS)


class FetchKind(Enum):
    # A seed, a link, an entry of a sitemap, or the target of a redirect from one of those.
    PAGE = auto()
    # A sitemap or feed.
    SITEMAP = auto()
    # A Request that a spider or component gave to the scheduler.
    REQUEST = auto()
    # These are *unscheduled*: they obey their host's delay, but have no row in the frontier.
    AWAITED = auto()
    ROBOTS = auto()
    # A page that the host served earlier, requested again to test whether the host is healthy.
    HEALTH_CHECK = auto()


_KIND_BY_EXTRA: dict[type, FetchKind] = {
    RequestExtra: FetchKind.REQUEST,
    SitemapExtra: FetchKind.SITEMAP,
}


class ChangeSummary(NamedTuple):
    """What changed since a URL's last visit. ``validators`` are set for a sitemap or feed."""

    is_changed: bool
    link_count: int
    new_link_count: int
    is_listing: bool = False
    is_feed: bool = False
    validators: tuple[str, str] | tuple[()] = ()


@dataclass(eq=False, slots=True)
class Lease:
    """One URL, from when the back end leases it until its outcome is recorded."""

    host: Host
    entry: Entry
    kind: FetchKind
    origin: str
    extra: EntryExtra
    is_scheduled: bool
    # The URL's catalog row at the time when it was leased.
    stored_page: PageRow | None = None
    # For ROBOTS: the host that waits for the file, and the origin to which the rules apply.
    robots_target: tuple[Host, str] | None = None
    # For AWAITED: resolved when the request may be sent.
    slot_granted: asyncio.Future[None] | None = None
    # For a retry: the earliest time to send it.
    not_before: float = 0
    # Set at each dispatch: the robots.txt rules, why it must fail unsent, the concurrency groups in
    # which it holds a slot, and its host's ``applied_delay``.
    robots: RobotsRules | None = None
    rejection_reason: Reason | None = None
    limit_groups: tuple[str, ...] = ()
    delay: float = 0
    is_dispatched: bool = False
    # When the request was sent, and when the response began. Each is 0 until then.
    sent_at: float = 0
    first_byte_at: float = 0
    # The pattern of its URL, once the trap policy has computed it.
    pattern: str = ""
    change_summary: ChangeSummary | None = None
    # Further requests to its host that the page needed, such as those of its scripts.
    subrequest_count: int = 0

    @property
    def is_fresh(self) -> bool:
        """Whether the URL has just appeared as a new link on a revisited page."""
        return not self.entry.history and self.entry.rank < -FRESH_BOOST / 2

    @property
    def is_recrawl(self) -> bool:
        """Whether the URL has a stored page, and this is not a revisit of a continuous crawl."""
        return bool(self.stored_page) and not self.entry.history

    def get_visit_name(self, job_id: str) -> str:
        """Return the name of this visit. The store writes a URL only once for each name."""
        name = (
            f"{job_id}/{VisitHistory.from_json(self.entry.history).visit_count}"
            if self.entry.history
            else job_id
        )
        return f"{name}/render" if self.page_extra.must_render is not None else name

    @property
    def page_extra(self) -> PageExtra:
        """The lease's ``extra`` if it is a PageExtra, or else that of an ordinary link."""
        return self.extra if isinstance(self.extra, PageExtra) else PLAIN_PAGE

    @property
    def chain(self) -> RedirectChain | None:
        return self.extra.chain if isinstance(self.extra, (PageExtra, SitemapExtra)) else None

    @property
    def exact_url(self) -> str:
        """The URL to send if it has a part that the entry's URL lacks, or else an empty string."""
        return self.chain.exact_url if self.entry.extra and self.chain else ""

    @property
    def penalty_steps(self) -> int:
        return round(self.entry.rank / PRIORITY_PENALTY)

    @classmethod
    def from_entry(
        cls, host: Host, entry: Entry, unscheduled_kind: FetchKind | None = None
    ) -> Lease:
        extra = decode_extra(entry.extra)
        kind = unscheduled_kind or _KIND_BY_EXTRA.get(type(extra), FetchKind.PAGE)
        return cls(host, entry, kind, get_origin(entry.url), extra, not unscheduled_kind)


@dataclass(eq=False)
class Host:
    """A host in a worker's memory: its persistent ``state``, its leased URLs and its scheduling."""

    name: str
    state: HostState = field(default_factory=HostState)
    # The robots.txt rules by origin, their encoded size, and whether they need to be saved.
    robots: dict[str, RobotsRules] = field(default_factory=dict)
    robots_bytes: int = 0
    is_robots_dirty: bool = False
    due_at: float = 0.0
    # The delay from which ``due_at`` was computed. A new override applies from the next response.
    applied_delay: float = 0.0
    # False until the back end has leased the host, and again once it is released.
    is_leased: bool = False
    # The leases that await dispatch. ``retries`` is sorted by ``not_before``.
    buffer: deque[Lease] = field(default_factory=deque)
    retries: list[Lease] = field(default_factory=list)
    unscheduled: deque[Lease] = field(default_factory=deque)
    # Dispatched leases that are not finished; that are downloading; that have no response yet.
    open_count: int = 0
    active_count: int = 0
    awaiting_response_count: int = 0
    awaits_robots: bool = False
    # Downloaded pages that need subrequests. No scheduled URL is sent until they are done.
    suspension_count: int = 0
    # No scheduled URL is sent while a health check is open.
    health_check: Lease | None = None
    # The time of the last successful response.
    healthy_at: float = 0.0
    # While a host alternates between deprioritized and ordinary URLs, ``lookahead`` limits how many
    # are leased. Otherwise new ordinary URLs would wait behind a buffer of deprioritized ones.
    is_last_deprioritized: bool = False
    lookahead: float = math.inf
    # Whether the back end had no more URLs for the host.
    is_exhausted: bool = False
    # Whether entries that outrank the speculative ones in ``buffer`` may have been added since
    # those were leased, and whether the next round of speculative URLs is known to be queued.
    has_new_entries: bool = False
    has_queued_round: bool = False
    is_release_requested: bool = False
    # The IP address: None before the lookup, and empty if there is none or a proxy resolves it.
    address: str | None = None
    is_resolving: bool = False
    timer: Timer | None = None

    def restore_state(self, lease: HostLease) -> None:
        self.is_leased = True
        if lease.state:
            self.state = decode_host_state(lease.state)
            self.applied_delay = self.state.timing.delay
        if lease.robots:
            self.robots = {
                origin: ROBOTS_KEYS.decode(rules)
                for origin, rules in orjson.loads(lease.robots).items()
            }
            self.robots_bytes = len(lease.robots)

    def build_update(self, now: float, *, release: bool) -> HostUpdate:
        robots = None
        if self.is_robots_dirty:
            robots = orjson.dumps(
                self.robots, ROBOTS_KEYS.encode, orjson.OPT_PASSTHROUGH_DATACLASS
            ).decode()
            self.is_robots_dirty = False
            self.robots_bytes = len(robots)
        state = encode_host_state(self.state)
        return HostUpdate(self.name, state, robots, max(0.0, self.due_at - now), release)

    @property
    def is_suspended(self) -> bool:
        return (
            self.awaits_robots
            or self.is_release_requested
            or self.health_check is not None
            or self.suspension_count > 0
        )

    def peek_lease(self, now: float) -> Lease | None:
        """Return the lease to send next. While ``awaits_robots``, only a ROBOTS lease qualifies."""
        for lease in self.unscheduled:
            if lease.kind is FetchKind.ROBOTS or not self.awaits_robots:
                return lease
        if self.is_suspended:
            return None
        if self.retries and self.retries[0].not_before <= now:
            return self.retries[0]
        return self.buffer[0] if self.buffer else None

    def add_lease(self, lease: Lease, now: float) -> None:
        if lease.entry.retry_count and lease.penalty_steps and self.state.health.last_try_at > now:
            self.add_retry(lease, self.state.health.last_try_at)
        else:
            self.buffer.append(lease)
        is_deprioritized = lease.entry.rank > PRIORITY_PENALTY / 2
        self.lookahead = (
            2 if is_deprioritized and not self.is_last_deprioritized else self.lookahead + 0.5
        )
        self.is_last_deprioritized = is_deprioritized

    def add_retry(self, lease: Lease, not_before: float) -> None:
        lease.not_before = not_before
        insort(self.retries, lease, key=lambda retry: retry.not_before)

    def remove_lease(self, lease: Lease) -> None:
        if self.buffer and self.buffer[0] is lease:
            self.buffer.popleft()
        else:
            (self.retries if lease.is_scheduled else self.unscheduled).remove(lease)
