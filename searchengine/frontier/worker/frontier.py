"""A worker's frontier: its non-blocking interface for leases, and the factory of its components."""

import asyncio
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import NamedTuple

from searchengine import defaults
from searchengine.fetch.dns import DnsClient
from searchengine.fetch.network_monitor import NetworkMonitor
from searchengine.frontier.contract import Bottleneck, Entry, FrontierBackend, Queue
from searchengine.frontier.job_config import JobConfig
from searchengine.frontier.order import create_crawl_order
from searchengine.frontier.overrides import Overrides
from searchengine.frontier.politeness import Politeness
from searchengine.frontier.schedule import RevisitPolicy
from searchengine.frontier.sync_batch import CommitBatch
from searchengine.frontier.worker.dispatcher import Dispatcher, Interception
from searchengine.frontier.worker.failures import FailureTracker
from searchengine.frontier.worker.hosts import LeasedHosts
from searchengine.frontier.worker.leases import FetchKind, Host, Lease
from searchengine.frontier.worker.links import LinkBuffer
from searchengine.frontier.worker.revisit_planner import RevisitPlanner
from searchengine.frontier.worker.synchronizer import BackendThread, StoredPages, Synchronizer
from searchengine.reasons import Reason
from searchengine.system.clock import Clock, now
from searchengine.system.shared_slots import SharedSlots
from searchengine.urls.normalization import get_host

_ROBOTS_REDIRECT_TIMEOUT_SECONDS = 60
_MAX_WAIT_SECONDS = 600
_SAMPLED_HOST_COUNT = 256


class LeaseExpiredError(Exception):
    """The request was not sent, since another worker may have leased its host."""


class WorkerLoad(NamedTuple):
    request_count: int
    concurrency: int
    host_count: int
    # What most hosts wait for, or None if no host has work.
    bottleneck: Bottleneck | None
    throttled_hosts: list[str]


class Frontier:
    """Dispatches leases, and follows each one until it is finished.

    A lease comes from ``get_next_lease`` or ``wait_for_slot``. The caller may then call
    ``mark_sent`` and ``mark_first_byte``, and must call ``mark_downloaded`` and ``finish_lease``,
    in that order.
    """

    def __init__(
        self,
        hosts: LeasedHosts,
        dispatcher: Dispatcher,
        failures: FailureTracker,
        network: NetworkMonitor,
        clock: Clock,
        wake: Callable[[], None],
    ) -> None:
        self._hosts = hosts
        self._dispatcher = dispatcher
        self._failures = failures
        self._network = network
        self._now, self._call_later = clock
        self._wake = wake
        self._burst_count = 0

    @property
    def is_full(self) -> bool:
        return self._dispatcher.active_count >= self._hosts.concurrency

    def get_next_lease(
        self, *, unscheduled_only: bool = False, max_burst: float = math.inf
    ) -> Lease | None:
        """Return a lease that may be sent now, or None. ``wake`` is called when one may be due.

        After ``max_burst`` leases in a row it returns None once, so the event loop can run.
        """
        if self._failures.is_paused or self._now() >= self._hosts.valid_until:
            return None
        if self._burst_count >= max_burst:
            self._burst_count = 0
            self._wake()
            return None
        lease = self._dispatcher.get_next_lease(unscheduled_only=unscheduled_only)
        self._burst_count = self._burst_count + 1 if lease else 0
        return lease

    async def wait_for_slot(self, url: str) -> Lease:
        """Wait until an unscheduled request for ``url`` may be sent, and return its lease."""
        lease = self._add_unscheduled(Entry(0, url, get_host(url)), FetchKind.AWAITED)
        lease.slot_granted = asyncio.get_running_loop().create_future()
        try:
            await lease.slot_granted
        except asyncio.CancelledError:
            if lease in lease.host.unscheduled:
                lease.host.unscheduled.remove(lease)
                self._hosts.mark_dirty(lease.host)
            elif lease.is_dispatched:
                self._dispatcher.mark_downloaded(lease)
                self._hosts.close_lease(lease)
            raise
        return lease

    @contextmanager
    def suspend_host(self, lease: Lease) -> Iterator[None]:
        """Let the host of ``lease`` send only unscheduled requests while the context is open."""
        lease.host.suspension_count += 1
        try:
            yield
        finally:
            lease.host.suspension_count -= 1
            self._call_later(0, self._dispatcher.reschedule_host, lease.host)

    def save_host(self, host: Host) -> None:
        self._hosts.mark_dirty(host, save=True)

    def is_host_stalled(self, host_name: str) -> bool:
        """Return whether ``host_name`` is backing off for too long for a request to wait for it."""
        host = self._hosts.by_name.get(host_name) or Host(host_name)
        return host.due_at - self._now() > (
            1 if host.state.health.failure_count > 1 else _MAX_WAIT_SECONDS
        )

    def must_release_host(self, lease: Lease, other_host_name: str) -> bool:
        """Return whether ``lease`` must stop waiting for ``other_host_name`` to avoid a deadlock.

        Two workers may each hold a host for an open page that needs the other worker's host. The
        one whose host name sorts first yields.
        """
        other_host = self._hosts.by_name.get(other_host_name)
        return (
            lease.host.is_release_requested
            and not (other_host and other_host.is_leased)
            and lease.host.name < other_host_name
        )

    def redirect_robots(self, source: Lease, url: str, extra: str) -> None:
        """Continue the robots.txt request ``source`` at ``url``, which may be on another host."""
        entry = source.entry._replace(url=url, host=get_host(url), extra=extra)
        lease = self._add_unscheduled(entry, FetchKind.ROBOTS)
        lease.robots_target = source.robots_target
        self._call_later(
            _ROBOTS_REDIRECT_TIMEOUT_SECONDS + 2 * lease.host.state.timing.delay,
            self._expire_lease,
            lease,
        )

    def _add_unscheduled(self, entry: Entry, kind: FetchKind) -> Lease:
        host = self._hosts.request_host(entry.host)
        host.unscheduled.append(lease := Lease.from_entry(host, entry, kind))
        self._call_later(0, self._dispatcher.reschedule_host, host)
        return lease

    def _expire_lease(self, lease: Lease) -> None:
        if lease in lease.host.unscheduled:
            self._dispatcher.abandon_lease(lease, f"timed out waiting for {lease.host.name}")

    def mark_sent(self, lease: Lease) -> None:
        """Record that ``lease`` is about to be sent. Raises LeaseExpiredError if it must not be."""
        now = self._now()
        if not (lease.host.is_leased and now < self._hosts.valid_until):
            raise LeaseExpiredError
        lease.sent_at = now
        self._network.has_connected = True

    def mark_first_byte(self, lease: Lease, url: str = "", address: str = "") -> None:
        """Record that the response to ``lease`` has begun, which starts the host's delay.

        ``address`` is the peer's IP address for ``url``. Both are the proxy's if there is one.
        """
        if not lease.first_byte_at:
            self._dispatcher.mark_first_byte(lease)
        if address:
            self._network.record_response(url, address)

    def mark_downloaded(self, lease: Lease) -> None:
        """Release the download slot of ``lease``. Report its result to FailureTracker first."""
        self._dispatcher.mark_downloaded(lease)
        if lease.robots_target:
            self._dispatcher.reschedule_host(lease.robots_target[0])
            self._hosts.mark_dirty(lease.robots_target[0])
        if self._dispatcher.ready_hosts:  # They may have waited for this download's slot.
            self._wake()

    def finish_lease(self, lease: Lease, queue: Queue | None, reason: Reason) -> None:
        """Close ``lease`` and move its URL to ``queue``, which is None if it awaits a retry."""
        if queue is not None:
            self._hosts.record_transition(lease, queue, reason)
        self._hosts.close_lease(lease)

    def apply_overrides(self, overrides: Overrides) -> None:
        previous, self._hosts.overrides = self._hosts.overrides, overrides
        if overrides != previous:
            for host in list(self._hosts.by_name.values()):
                self._hosts.update_delay(host)
                self._dispatcher.reschedule_host(host)
            self._wake()

    def measure_load(self) -> WorkerLoad:
        return WorkerLoad(
            request_count=self._dispatcher.active_count,
            concurrency=self._hosts.concurrency,
            host_count=len(self._hosts.by_name),
            bottleneck=self._find_bottleneck(),
            throttled_hosts=list(self._hosts.throttled_hosts),
        )

    def _find_bottleneck(self) -> Bottleneck | None:
        if self._failures.is_paused:
            return "paused" if self._hosts.overrides.paused else "network"
        if self.is_full:
            return "concurrency"
        now = self._now()
        hosts = islice(self._hosts.by_name.values(), _SAMPLED_HOST_COUNT)
        counts = Counter(filter(None, (self._find_host_bottleneck(host, now) for host in hosts)))
        return counts.most_common(1)[0][0] if counts else None

    def _find_host_bottleneck(self, host: Host, now: float) -> Bottleneck | None:
        if host.is_resolving:
            return "dns"
        if host.active_count or host.due_at > now or host.retries or host.awaits_robots:
            return "politeness"
        if host.suspension_count:
            return "browser"
        if host.buffer:
            # With a slot free, only backpressure from the pipelines leaves a ready host waiting.
            has_backpressure = (
                host in self._dispatcher.ready_hosts and not self._dispatcher.active_count
            )
            return "disk" if has_backpressure else "politeness"
        if host.open_count:
            return "disk"
        return None if host.is_exhausted else "frontier"


class FrontierWorker(NamedTuple):
    """A worker's components. URLs enter through ``links``, and leave ``frontier`` as leases."""

    links: LinkBuffer
    frontier: Frontier
    hosts: LeasedHosts
    failures: FailureTracker
    synchronizer: Synchronizer
    backend: BackendThread


def create_worker(
    backend: FrontierBackend,
    job_config: JobConfig,
    politeness: Politeness,
    network: NetworkMonitor,
    *,
    concurrency: int,
    capacity: int,
    revisit_seconds: float = defaults.REVISIT_MIN_SECONDS,
    dns: DnsClient | None,
    commit_batch: CommitBatch,
    address_slots: SharedSlots | None,
    get_stored_pages: Callable[[Sequence[str]], StoredPages],
    before_request: Callable[[Lease], Interception],
    wake: Callable[[], None],
) -> FrontierWorker:
    """Build a worker on ``backend``. ``dns`` is None if a proxy resolves host names.

    ``wake`` must schedule a call of ``Frontier.get_next_lease``. ``capacity`` is the maximum number
    of waiting URLs, or 0 for no limit. ``address_slots`` extends the limit on the requests to an
    address to other processes.
    """
    clock = Clock(now, asyncio.get_running_loop().call_later)
    order = create_crawl_order(job_config.order, job_config.topics)
    links = LinkBuffer(
        job_config.build_link_rules(), order, capacity=capacity, has_seen=backend.has_seen
    )
    planner = RevisitPlanner(RevisitPolicy(revisit_seconds)) if job_config.continuous else None
    hosts = LeasedHosts(politeness, order, clock, concurrency=concurrency, planner=planner)
    failures = FailureTracker(hosts, network, clock)
    dispatcher = Dispatcher(
        hosts,
        failures,
        clock,
        dns=dns,
        address_slots=address_slots,
        before_request=before_request,
        wake=wake,
    )
    thread = BackendThread(backend, job_config.build_admission_policy())
    synchronizer = Synchronizer(
        thread,
        links,
        hosts,
        dispatcher,
        network,
        commit_batch=commit_batch,
        get_stored_pages=get_stored_pages,
        is_paused=lambda: failures.is_paused,
        wake=wake,
    )
    frontier = Frontier(hosts, dispatcher, failures, network, clock, wake)
    return FrontierWorker(links, frontier, hosts, failures, synchronizer, thread)
