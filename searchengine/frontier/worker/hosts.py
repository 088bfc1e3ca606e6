"""The hosts that a worker has leased, and their changes that await the next sync."""

import asyncio
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

from searchengine.frontier.contract import (
    PRIORITY_PENALTY,
    ChangeBatch,
    LeaseRequest,
    LeaseResponse,
    Queue,
    Transition,
)
from searchengine.frontier.order import CrawlOrder
from searchengine.frontier.overrides import Overrides
from searchengine.frontier.politeness import DELAY_MARGIN_SECONDS, Politeness
from searchengine.frontier.worker.leases import Host, Lease, put_for_origin
from searchengine.frontier.worker.revisit_planner import RevisitPlanner
from searchengine.reasons import Cause, Reason
from searchengine.store.catalog import PageRow
from searchengine.system.clock import Clock

MAX_HOSTS = 4096
MAX_ROBOTS_BYTES = 16 << 20
# A host is leased this long before it is due.
HORIZON_SECONDS = 0.4
_MAX_COMPETING_HOSTS = 16
_SAVE_BATCH_SIZE = 50
# A host that backs off for longer than this is released, so that it takes no memory.
MAX_LEASED_BACKOFF_SECONDS = 5
_DISCARD_BATCH_SIZE = 500
_MAX_BUFFERED_RETRIES = 32


@dataclass(eq=False)
class RefillPlanner:
    """Decides how many more URLs to lease for each host, and when to release a host."""

    _order: CrawlOrder
    # Whether the last sync left due hosts unleased.
    is_contended: bool = False
    # Hosts whose URLs are being finished without a request, each with how many more to lease.
    discard_counts: Counter[Host] = field(default_factory=Counter)

    def should_release(self, host: Host, now: float) -> bool:
        if host.open_count or host.awaits_robots or host.unscheduled:
            return False
        if host.is_release_requested or host.due_at - now > MAX_LEASED_BACKOFF_SECONDS:
            return True
        if host.retries or host.is_resolving or host in self.discard_counts:
            return False
        return self.is_competing(host) or (
            not host.buffer and (host.is_exhausted or self.is_contended)
        )

    def is_competing(self, host: Host) -> bool:
        """Return whether ``host`` is released at each sync, to be ranked again by its best URL."""
        return self._order.ranks_hosts and not host.state.timing.delay

    def get_batch_size(self, delay: float) -> int:
        """Return the number of URLs that a host with ``delay`` can send in half a second."""
        return min(self._order.lookahead, int(0.5 / max(delay, 0.001)) + 1)

    def get_refill_count(self, host: Host) -> int:
        if host in self.discard_counts:
            return min(self.discard_counts[host], _DISCARD_BATCH_SIZE) if not host.buffer else 0
        batch_size = int(min(self.get_batch_size(host.state.timing.delay), host.lookahead))
        if self.is_competing(host) and not host.retries:
            return 0
        if host.is_exhausted or host.is_release_requested or len(host.buffer) > batch_size // 2:
            return 0
        if (self.is_contended and not host.retries) or len(host.retries) >= _MAX_BUFFERED_RETRIES:
            return 0
        return 0 if self._order.waits_for_links and host.open_count else batch_size


class LeasedHosts:
    """Holds the leased hosts, builds each sync's request and applies its response."""

    def __init__(
        self,
        politeness: Politeness,
        order: CrawlOrder,
        clock: Clock,
        *,
        concurrency: int,
        planner: RevisitPlanner | None = None,
    ) -> None:
        self._now = clock.now
        self.politeness = politeness
        self.order = order
        self.concurrency = concurrency
        # None unless the crawl is continuous.
        self.planner = planner
        self.overrides = Overrides()
        self.by_name: dict[str, Host] = {}
        # The leases that are downloading.
        self.active_leases: dict[Lease, None] = {}
        # The hosts that most recently throttled the crawl.
        self.throttled_hosts: dict[str, None] = {}
        self.refills = RefillPlanner(order)
        # The host leases are certain to be valid until this time.
        self.valid_until = 0.0
        # Set to start the next sync before its timer expires.
        self.sync_requested = asyncio.Event()
        self._transitions: list[Transition] = []
        # The hosts that the next sync considers, and those whose state it also saves.
        self._dirty_hosts: dict[Host, None] = {}
        self._unsaved_hosts: set[Host] = set()
        self.error_requeues: set[tuple[str, Cause]] = set()
        # The hosts that the back end has asked this worker to release. Each sync lists them all.
        self._hosts_to_release: list[Host] = []
        self._save_backlog: list[Host] = []
        self._is_over_memory_limit = False

    @property
    def has_pending_release(self) -> bool:
        """Whether only a pending commit delays the release of a host that another worker needs."""
        return any(host.is_leased and not host.active_count for host in self._hosts_to_release)

    def update_delay(self, host: Host) -> float:
        override = self.overrides.delays.get(host.name)
        host.state.timing.delay = self.politeness.compute_delay(host.name, host.state, override)
        return host.state.timing.delay

    def mark_dirty(self, host: Host, *, save: bool = False) -> None:
        self._dirty_hosts[host] = None
        if save:
            self._unsaved_hosts.add(host)
        self.sync_requested.set()

    def back_off(self, host: Host, seconds: float, reason: str) -> None:
        host.due_at = max(host.due_at, self._now() + seconds + DELAY_MARGIN_SECONDS)
        host.state.timing.backoff_reason = reason
        if host.state.health.throttle_count:
            put_for_origin(self.throttled_hosts, host.name, None)
        self.mark_dirty(host, save=True)

    def request_host(self, name: str) -> Host:
        """Return the host ``name``. If it is not leased, the next sync requests it."""
        host = self.by_name.get(name) or self.by_name.setdefault(name, Host(name))
        self.mark_dirty(host)
        return host

    def record_transition(
        self, lease: Lease, queue: Queue, reason: Reason, penalty: float = 0
    ) -> None:
        host = lease.host
        entry = lease.entry
        if host.is_leased and lease.is_scheduled:
            next_visit = None
            if self.planner and queue >= Queue.DONE:
                next_visit = self.planner.plan_next_visit(lease, queue, reason, self._now())
                self._unsaved_hosts.add(host)
            self._transitions.append(
                Transition(
                    entry.key, host.name, queue, reason, entry.retry_count, penalty, next_visit
                )
            )
        if not lease.sent_at and (penalty or queue == Queue.ERROR or reason.cause == "copy"):
            self.refills.discard_counts[host] += _DISCARD_BATCH_SIZE if queue == Queue.ERROR else 2
        self.mark_dirty(host)

    def deprioritize_url(self, lease: Lease, reason: Reason, steps: int = 1) -> None:
        """Requeue the URL of ``lease`` behind all URLs that have fewer than ``steps`` penalties."""
        self.record_transition(
            lease, Queue.WAITING, reason, (steps - lease.penalty_steps) * PRIORITY_PENALTY
        )
        lease.host.is_exhausted = False

    def requeue_errors(self, host: Host, cause: Cause) -> None:
        self.error_requeues.add((host.name, cause))
        self.mark_dirty(host, save=True)

    def close_lease(self, lease: Lease) -> None:
        lease.host.open_count -= 1
        lease.host.is_exhausted = False
        self.mark_dirty(lease.host)

    def run_periodic_tasks(self) -> None:
        """Recheck exhausted hosts and memory use, and save some hosts. Call it once a second."""
        # Other workers may have added URLs to any host.
        for host in self.by_name.values():
            if host.is_exhausted or not host.is_leased:
                host.is_exhausted = False
                self._dirty_hosts[host] = None
        self._is_over_memory_limit = (
            sum(host.robots_bytes for host in self.by_name.values()) > MAX_ROBOTS_BYTES
        )
        # Hosts are saved in rotation. A healthy one could otherwise stay unsaved for days.
        self._save_backlog = self._save_backlog or list(self.by_name.values())
        for host in self._save_backlog[-_SAVE_BATCH_SIZE:]:
            if host.is_leased:
                self.mark_dirty(host, save=True)
        del self._save_backlog[-_SAVE_BATCH_SIZE:]

    def build_request(
        self, changes: ChangeBatch, *, host_capacity: int, closing: bool = False
    ) -> LeaseRequest:
        """Move the pending transitions and host updates to ``changes``, and return the request.

        It requests up to ``host_capacity`` more hosts. With ``closing``, every host is dropped.
        """
        now = self._now()
        changes.transitions, self._transitions = self._transitions, []
        dirty_hosts, self._dirty_hosts = self._dirty_hosts, {}
        request = LeaseRequest(
            horizon_seconds=HORIZON_SECONDS,
            by_rank=self.order.ranks_hosts,
            entries_per_host=self.refills.get_batch_size(self.politeness.delay),
            requeue_due_revisits=bool(self.planner),
        )
        for host in list(self.by_name.values() if closing else dirty_hosts):
            if self.by_name.get(host.name) is not host:
                continue
            if not host.is_leased:
                if host.unscheduled and not closing:
                    request.host_names.append(host.name)
                else:
                    del self.by_name[host.name]
            elif closing or self.refills.should_release(host, now):
                changes.host_updates.append(host.build_update(now, release=not host.active_count))
                self._drop_host(host)
            else:
                if host in self._unsaved_hosts:
                    changes.host_updates.append(host.build_update(now, release=False))
                if refill_count := self.refills.get_refill_count(host):
                    request.refills[host.name] = refill_count
        self._unsaved_hosts.clear()
        self.refills.discard_counts.clear()
        if self.order.ranks_hosts and not self.politeness.delay:
            host_capacity = min(host_capacity, _MAX_COMPETING_HOSTS)
        if not closing and not self._is_over_memory_limit:
            request.max_hosts = max(0, min(host_capacity, MAX_HOSTS - len(self.by_name)))
        return request

    def _drop_host(self, host: Host) -> None:
        host.is_leased = False
        del self.by_name[host.name]
        if host.timer:
            host.timer.cancel()
        host.buffer.clear()
        host.retries.clear()

    def apply_response(
        self, request: LeaseRequest, response: LeaseResponse, stored_pages: Mapping[str, PageRow]
    ) -> list[Host]:
        """Add the hosts and URLs that ``response`` leases, and return the hosts that changed."""
        now = self._now()
        self.refills.is_contended = response.is_contended
        changed_hosts = [self.by_name[name] for name in request.refills]
        for host_lease in response.hosts:
            name = host_lease.name
            host = self.by_name.get(name) or self.by_name.setdefault(name, Host(name))
            host.restore_state(host_lease)
            delay = self.update_delay(host)
            min_wait = delay + DELAY_MARGIN_SECONDS if host_lease.is_taken_over else 0
            host.due_at = now + max(host_lease.wait_seconds, min_wait)
            changed_hosts.append(host)
        refilled_hosts = set()
        for entry in response.entries:
            host = self.by_name[entry.host]
            lease = Lease.from_entry(host, entry)
            lease.stored_page = stored_pages.get(entry.url)
            host.add_lease(lease, now)
            refilled_hosts.add(host)
        for host in changed_hosts:
            # A host whose pages finished meanwhile may have new links, so it is not exhausted.
            if host not in refilled_hosts and host not in self._dirty_hosts:
                host.is_exhausted = True
                self.mark_dirty(host)
            elif self.refills.is_competing(host):
                self._dirty_hosts[host] = None
        self._hosts_to_release = list(
            filter(None, map(self.by_name.get, response.hosts_to_release))
        )
        for host in self._hosts_to_release:
            host.is_release_requested = True
            self.mark_dirty(host)
        return changed_hosts

    def drop_all_hosts(self) -> list[Lease]:
        """Drop every host and pending transition, and return the waiting unscheduled leases."""
        unscheduled = [lease for host in self.by_name.values() for lease in host.unscheduled]
        for host in list(self.by_name.values()):
            self._drop_host(host)
        self._transitions.clear()
        return unscheduled
