"""Selects the requests that politeness allows now, and tracks when each host is next due."""

import asyncio
from collections import Counter
from collections.abc import Callable
from typing import Literal, NamedTuple

from searchengine.fetch import robots
from searchengine.fetch.dns import DnsClient, DnsResult
from searchengine.frontier.contract import Entry, Queue
from searchengine.frontier.politeness import DELAY_MARGIN_SECONDS
from searchengine.frontier.worker.failures import FailureTracker
from searchengine.frontier.worker.hosts import LeasedHosts
from searchengine.frontier.worker.leases import FetchKind, Host, Lease
from searchengine.reasons import ErrorKind, FetchError
from searchengine.system.clock import Clock, Timer
from searchengine.system.shared_slots import SharedSlots

# These are dispatched even if they are rejected, since a spider or a policy awaits their outcome.
_AWAITED_KINDS = (FetchKind.REQUEST, FetchKind.AWAITED, FetchKind.HEALTH_CHECK)
_FAILING_GROUP = "failing"
_MAX_QUEUED_HOSTS = 64
# How often to check whether another process has released a slot.
_POLL_SECONDS = 0.01
_QUEUE_FULL_BACKOFF_SECONDS = 6


class HealthCheck(NamedTuple):
    """A request for ``url``, which must end before the host's scheduled URLs are sent."""

    url: str


# A policy's alternative to sending a URL. With "skipped", the policy has already recorded the URL's
# transition.
type Interception = Literal["skipped"] | HealthCheck | None


class ConcurrencyLimiter:
    """Limits the concurrent requests of each *group*: an IP address, or all failing hosts.

    ``reschedule_host`` is called for a queued host when a slot is released, and returns whether
    that host is then ready to send. With ``address_slots``, the requests of other worker processes
    count towards the limit of an address.
    """

    def __init__(
        self,
        hosts: LeasedHosts,
        clock: Clock,
        reschedule_host: Callable[[Host], bool],
        address_slots: SharedSlots | None,
    ) -> None:
        self._hosts = hosts
        self._call_later = clock.call_later
        self._reschedule_host = reschedule_host
        self._address_slots = address_slots if hosts.politeness.requests_per_address else None
        self._active_counts: Counter[str] = Counter()
        self._queued_hosts: dict[str, dict[Host, None]] = {}
        # The addresses whose last slots other processes hold, each with the timer of its next poll.
        self._poll_timers: dict[str, Timer] = {}

    def acquire_slots(self, host: Host) -> tuple[str, ...] | None:
        """Take a slot in each group of ``host``, and return the groups.

        If one of them is full, make the host wait and return None.
        """
        groups: tuple[str, ...] = (host.address,) if host.address else ()
        if host.state.health.failure_count or host.state.health.failed_url_streak:
            groups += (_FAILING_GROUP,)
        for group in groups:
            limit = (
                max(1, self._hosts.concurrency // 2)
                if group == _FAILING_GROUP
                else self._hosts.politeness.requests_per_address
            )
            if self._active_counts[group] >= limit > 0:
                self._queue_host(host, group)
                return None
        if host.address and not self._acquire_shared_slot(host.address):
            self._queue_host(host, host.address)
            return None
        for group in groups:
            self._active_counts[group] += 1
        return groups

    def _acquire_shared_slot(self, address: str) -> bool:
        if not self._address_slots:
            return True
        if address in self._poll_timers:
            return False
        if self._address_slots.try_acquire(address, self._hosts.politeness.requests_per_address):
            return True
        self._poll_timers[address] = self._call_later(_POLL_SECONDS, self._resume_group, address)
        return False

    def _queue_host(self, host: Host, group: str) -> None:
        queued_hosts = self._queued_hosts.setdefault(group, {})
        if len(queued_hosts) < _MAX_QUEUED_HOSTS or host.unscheduled:
            queued_hosts[host] = None
        else:
            self._hosts.back_off(
                host, _QUEUE_FULL_BACKOFF_SECONDS, "too many hosts wait for its address"
            )
            self._reschedule_host(host)

    def release_slots(self, groups: tuple[str, ...]) -> None:
        for group in groups:
            self._active_counts[group] -= 1
            if not self._active_counts[group]:
                del self._active_counts[group]
            if self._address_slots and group != _FAILING_GROUP:
                self._address_slots.release(group)
            if group in self._queued_hosts:
                self._resume_group(group)

    def _resume_group(self, group: str) -> None:
        """Reschedule the hosts that wait for ``group``, until one of them is ready to send."""
        if timer := self._poll_timers.pop(group, None):
            timer.cancel()
        # An idle group releases no further slot, and other processes may have released several.
        resumes_all = bool(timer) or group not in self._active_counts
        queued_hosts = self._queued_hosts.get(group)
        while queued_hosts:
            host = next(iter(queued_hosts))
            del queued_hosts[host]
            if self._reschedule_host(host) and not resumes_all:
                break
        if not queued_hosts:
            self._queued_hosts.pop(group, None)


class Dispatcher:
    """Keeps the set of hosts that are ready to send, and takes leases from them.

    A host's delay runs from the first byte of a response, the earliest time at which the server has
    certainly received the request. So a host with a delay awaits one response at a time.

    ``before_request`` may skip a scheduled URL, or require a health check before it.
    """

    def __init__(
        self,
        hosts: LeasedHosts,
        failures: FailureTracker,
        clock: Clock,
        *,
        dns: DnsClient | None,
        address_slots: SharedSlots | None = None,
        before_request: Callable[[Lease], Interception],
        wake: Callable[[], None],
    ) -> None:
        self._hosts = hosts
        self._failures = failures
        self._politeness = hosts.politeness
        self._now, self._call_later = clock
        self._dns = dns
        self._before_request = before_request
        self._wake = wake
        self._limiter = ConcurrencyLimiter(
            hosts, clock, self._reschedule_and_check_ready, address_slots
        )
        self.ready_hosts: dict[Host, None] = {}
        self.active_count = 0

    def reschedule_host(self, host: Host) -> None:
        """Mark ``host`` as ready, or set its timer. Call it whenever it may have become due."""
        if host.timer:
            host.timer.cancel()
            host.timer = None
        now = self._now()
        send_time = self._get_next_send_time(host, now)
        if send_time is None:
            return
        if send_time > now:
            host.timer = self._call_later(send_time - now + 0.0005, self.reschedule_host, host)
        elif host.address is not None or self._resolve_address(host):
            self.ready_hosts[host] = None
            self._wake()

    def _reschedule_and_check_ready(self, host: Host) -> bool:
        self.reschedule_host(host)
        return host in self.ready_hosts

    def _get_next_send_time(self, host: Host, now: float) -> float | None:
        """Return when ``host`` may next send, or None if that depends on a future event."""
        if (
            not host.is_leased
            or host.is_resolving
            or (host.awaiting_response_count and host.state.timing.delay)
        ):
            return None
        if host.active_count and host.active_count >= self._politeness.get_concurrency(host.name):
            return None
        if host.peek_lease(now):
            return host.due_at
        if host.retries and not host.is_suspended:
            return max(host.due_at, host.retries[0].not_before)
        return None

    def _resolve_address(self, host: Host) -> bool:
        """Set ``host.address`` and return True, or start a DNS lookup and return False.

        The lookup precedes dispatch so that a slow one holds no download slot.
        """
        if not self._dns:
            host.address = ""
        elif result := self._dns.get_cached_result(host.name):
            host.address = min(result.addresses, default="")
        else:
            host.is_resolving = True
            self._dns.start_lookup(host.name).add_done_callback(
                lambda task: self._finish_lookup(host, task)
            )
        return not host.is_resolving

    def _finish_lookup(self, host: Host, task: asyncio.Task[DnsResult]) -> None:
        if not task.cancelled():
            host.address = min(task.result().addresses, default="")
            host.is_resolving = False
            self.reschedule_host(host)

    def get_next_lease(self, *, unscheduled_only: bool = False) -> Lease | None:
        """Dispatch and return the next lease that may be sent now, or return None.

        An AWAITED lease is never returned. Its ``slot_granted`` future is resolved instead.
        """
        while (
            candidates := [host for host in self.ready_hosts if host.unscheduled]
            if unscheduled_only
            else self.ready_hosts
        ):
            now = self._now()
            if not (host := self._hosts.order.select_host(candidates, now)):
                break
            del self.ready_hosts[host]
            send_time = self._get_next_send_time(host, now)
            # The host may have backed off since it became ready.
            if send_time is None or send_time > now:
                self.reschedule_host(host)
            elif lease := self._take_lease(host, now):
                if not lease.slot_granted:
                    return lease
                if not lease.slot_granted.done():
                    lease.slot_granted.set_result(None)
        return None

    def _take_lease(self, host: Host, now: float) -> Lease | None:
        """Dispatch the next lease of ``host``, or a robots.txt request if that must come first."""
        lease = self._find_sendable_lease(host, now)
        if not lease:
            self.reschedule_host(host)
            return None
        if (groups := self._limiter.acquire_slots(host)) is None:
            return None
        if self._needs_robots(lease, now):
            url = lease.origin + "/robots.txt"
            entry = Entry(0, url, host.name, lease.entry.depth, parent_key=lease.entry.key)
            robots_target = (host, lease.origin)
            lease = Lease.from_entry(host, entry, FetchKind.ROBOTS)
            lease.robots_target = robots_target
            host.awaits_robots = True
        else:
            host.remove_lease(lease)
        lease.limit_groups = groups
        lease.sent_at = lease.first_byte_at = 0
        lease.delay = host.applied_delay
        lease.is_dispatched = True
        self.active_count += 1
        host.open_count += 1
        host.active_count += 1
        host.awaiting_response_count += 1
        self._hosts.active_leases[lease] = None
        self._hosts.mark_dirty(host)
        if self._politeness.get_concurrency(host.name) > 1:
            self.reschedule_host(host)
        return lease

    def _find_sendable_lease(self, host: Host, now: float) -> Lease | None:
        """Return the next lease of ``host`` to dispatch, after removing those that are not sent."""
        health = host.state.health
        if health.failure_count and not self._failures.origins.review_failures(host, now):
            return None
        while (lease := host.peek_lease(now)) and lease.kind is not FetchKind.ROBOTS:
            lease.rejection_reason = self._failures.origins.get_rejection_reason(lease)
            if lease.rejection_reason and lease.kind in _AWAITED_KINDS:
                break
            if lease.rejection_reason:
                host.remove_lease(lease)
                self._hosts.record_transition(lease, Queue.ERROR, lease.rejection_reason)
            elif health.outages and self._failures.origins.defer_for_outage(lease, now):
                if host.due_at > now:
                    return None
            elif not (interception := lease.is_scheduled and self._before_request(lease)):
                break
            elif isinstance(interception, HealthCheck):
                entry = Entry(0, interception.url, host.name)
                host.health_check = Lease.from_entry(host, entry, FetchKind.HEALTH_CHECK)
                host.unscheduled.appendleft(host.health_check)
            else:
                host.remove_lease(lease)
        if lease and health.throttled_until > now:
            # An operator's command made the host due before the end of its Retry-After.
            self._hosts.back_off(
                host, health.throttled_until - now, host.state.timing.backoff_reason
            )
            return None
        return lease

    def _needs_robots(self, lease: Lease, now: float) -> bool:
        """Set ``lease.robots``, and return whether those rules are missing or have expired."""
        if (
            lease.kind is FetchKind.ROBOTS
            or lease.rejection_reason
            or not self._politeness.obey_robots
        ):
            return False
        lease.robots = lease.host.robots.get(lease.origin)
        return not lease.robots or now - lease.robots.fetched_at >= robots.MAX_AGE_SECONDS

    def mark_first_byte(self, lease: Lease, *, has_response: bool = True) -> None:
        """Start the host's delay, since the response to ``lease`` has begun or will never arrive.

        Without ``has_response`` the latency is not updated, so one timeout does not slow the host.
        """
        host = lease.host
        now = lease.first_byte_at = self._now()
        host.awaiting_response_count -= 1
        if lease.sent_at:
            if has_response:
                timing = host.state.timing
                timing.latency = round(0.7 * timing.latency + 0.3 * (now - lease.sent_at), 4)
            host.applied_delay = self._hosts.update_delay(host)
            if host.applied_delay:
                host.due_at = max(host.due_at, now + host.applied_delay + DELAY_MARGIN_SECONDS)
            if self._politeness.get_concurrency(host.name) > 1:
                self._call_later(0, self.reschedule_host, host)

    def mark_downloaded(self, lease: Lease) -> None:
        """Release the download slots of ``lease``. Any backoff must have been set already."""
        if lease is lease.host.health_check:
            lease.host.health_check = None
        if not lease.first_byte_at:
            self.mark_first_byte(lease, has_response=False)
        self.active_count -= 1
        lease.host.active_count -= 1
        self._limiter.release_slots(lease.limit_groups)
        del self._hosts.active_leases[lease]
        self.reschedule_host(lease.host)

    def abandon_lease(self, lease: Lease, detail: str) -> None:
        """Fail an unscheduled ``lease`` that has not been dispatched, with the error ``detail``."""
        lease.host.unscheduled.remove(lease)
        self._hosts.mark_dirty(lease.host)
        error = FetchError(ErrorKind.TRANSIENT, "no turn", detail)
        if lease.slot_granted:
            if not lease.slot_granted.done():
                lease.slot_granted.set_exception(error)
        elif lease.robots_target:
            self._failures.record_failure(lease, error)
            self.reschedule_host(lease.robots_target[0])
