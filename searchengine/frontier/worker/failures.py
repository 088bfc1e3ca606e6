"""Tracks the health of each host, and decides on retries, backoff and closing an origin."""

from dataclasses import dataclass

from searchengine.fetch.network_monitor import NetworkMonitor
from searchengine.fetch.robots import RobotsRules
from searchengine.frontier.contract import Queue
from searchengine.frontier.host_state import HostState
from searchengine.frontier.politeness import (
    CLOSED_SECONDS,
    NEW_HOST_STREAK,
    NEW_HOST_TRIES,
    SLOW_PARSE_BACKOFF_FACTOR,
    SLOW_PARSE_SECONDS,
    compute_retry_backoff,
    compute_streak_backoff,
)
from searchengine.frontier.worker.hosts import LeasedHosts
from searchengine.frontier.worker.leases import FetchKind, Host, Lease, put_for_origin
from searchengine.reasons import ErrorKind, FetchError, Reason, RetryMode, get_http_cause
from searchengine.system.clock import Clock

_TOO_MANY_REQUESTS = get_http_cause(429)
_UNREACHABLE_SECONDS = 2.5
# A health check follows this many consecutive failed tries, and each doubling of that count.
_TRIES_BEFORE_HEALTH_CHECK = 3
# A URL's last try needs a health check if the host's last success is older than about this.
_HEALTHY_SECONDS = 5
# After each challenge page, a host waits at least this much longer than its delay.
_CHALLENGE_BACKOFF_SECONDS = 1
# After this many failures to reach an origin, its URLs are deprioritized by this many steps, so
# that the host's other origins go first.
_FAILURES_BEFORE_DEFERRAL = 3
_DEFERRAL_STEPS = 4
_MAX_DEFERRAL_BACKOFF_SECONDS = 5
_MIN_BACKOFF_SECONDS = 0.02


@dataclass(eq=False)
class OriginTracker:
    """Counts the failures of whole origins, and *closes* those that keep failing.

    The URLs of a closed origin fail without a request.
    """

    _hosts: LeasedHosts
    _network: NetworkMonitor
    _clock: Clock
    _started_at: float

    @property
    def _reset_at(self) -> float:
        """The time before which failures no longer count."""
        return max(self._network.recovered_at, self._hosts.overrides.failures_reset_at)

    def get_rejection_reason(self, lease: Lease) -> Reason | None:
        """Return why ``lease`` must fail unsent, if its origin is closed or its URL is blocked."""
        closure = lease.host.state.health.closed_origins.get(lease.origin)
        if closure and self._is_still_closed(reason := Reason.decode(closure[0]), closure[1]):
            return reason
        return self._hosts.overrides.find_block_reason(lease.entry.url, lease.host.name)

    def _is_still_closed(self, reason: Reason, closed_at: float) -> bool:
        if reason.cause in ("signed out", "challenge") and closed_at <= self._started_at:
            return False  # This run may have new credentials, or the block may be over.
        planner = self._hosts.planner
        seconds = min(CLOSED_SECONDS, planner.reopen_seconds) if planner else CLOSED_SECONDS
        return closed_at > max(self._clock.now() - seconds, self._reset_at)

    def review_failures(self, host: Host, now: float) -> bool:
        """Clear the obsolete failures of ``host``, or close its origin if it has had enough tries.

        Returns False if the host must wait until the local network is confirmed to work.
        """
        health = host.state.health
        if health.failing_since < self._reset_at:
            health.failure_count = 0
            health.outages = {}
        elif self._hosts.politeness.should_give_up(health):
            if self._network.confirmed_at < health.failed_at:
                self._network.record_failure(host.name)
                host.due_at = now + 0.5
                return False
            self.close_origin(host, health.failing_origin, Reason.decode(health.last_failure))
        return True

    def close_origin(self, host: Host, origin: str, reason: Reason) -> None:
        health = host.state.health
        put_for_origin(health.closed_origins, origin, (reason.encode(), self._clock.now()))
        health.failure_count = health.failed_url_streak = 0
        self.mark_recovered(host, origin)
        self._hosts.back_off(host, 0, str(reason))

    def mark_recovered(self, host: Host, origin: str) -> None:
        health = host.state.health
        health.outages.pop(origin, None)
        if health.suspect_origin == origin:
            health.suspect_origin = ""
        if health.failing_origin == origin or not health.failure_count:
            health.failure_count = 0
            host.state.timing.backoff_reason = ""

    def defer_for_outage(self, lease: Lease, now: float) -> bool:
        """Defer ``lease`` if its origin has an outage, and return whether it was deferred.

        The URL is deprioritized so that other origins go first. If they have no URL left, the
        host backs off.
        """
        host = lease.host
        _, _, next_try_at = host.state.health.outages.get(lease.origin, (0, 0, 0))
        if next_try_at <= now:
            return False
        if lease.is_scheduled:
            host.remove_lease(lease)
            self._hosts.deprioritize_url(lease, Reason(), max(_DEFERRAL_STEPS, lease.penalty_steps))
        if not lease.is_scheduled or (lease.penalty_steps >= _DEFERRAL_STEPS and not host.buffer):
            # It is short after a success on another origin, whose links may not be committed yet.
            seconds = min(next_try_at - now, now - host.healthy_at, _MAX_DEFERRAL_BACKOFF_SECONDS)
            self._hosts.back_off(
                host, max(seconds, _MIN_BACKOFF_SECONDS), host.state.timing.backoff_reason
            )
        return True

    def record_failure(
        self, host: Host, origin: str, error: FetchError, *, is_robots_request: bool = False
    ) -> None:
        """Count ``error`` against ``origin``, and back off the host or only that origin."""
        if error.kind == ErrorKind.REJECTED:
            self.close_origin(host, origin, error.reason)
            return
        health = host.state.health
        now = self._clock.now()
        is_robots_error = is_robots_request and error.kind != ErrorKind.UNREACHABLE
        reason = Reason("robots.txt", str(error)) if is_robots_error else error.reason
        if not health.failure_count or health.failing_origin != origin:
            health.failing_origin = origin
            health.failure_count, health.failing_since, _ = health.outages.get(origin, (0, now, 0))
        health.failure_count += 1
        health.failed_at = now
        health.last_failure = reason.encode()
        backoff_seconds = self._hosts.politeness.compute_host_backoff(health)
        origins = {*health.served_origins, *(lease.origin for lease in host.buffer)}
        if origins - {origin} and health.failure_count >= _FAILURES_BEFORE_DEFERRAL:
            outage = (health.failure_count, health.failing_since, now + backoff_seconds)
            put_for_origin(health.outages, origin, outage)
            backoff_seconds = 0
        self._hosts.back_off(host, backoff_seconds, str(reason))


class FailureTracker:
    """Attributes each failure to a URL or to its origin, and schedules the retry.

    A failure to reach a host counts against the origin, and the URL waits. A bad response counts
    against the URL, unless a *health check* fails too: a request for a page that the origin served
    earlier.
    """

    def __init__(self, hosts: LeasedHosts, network: NetworkMonitor, clock: Clock) -> None:
        self._now = clock.now
        self._hosts = hosts
        self._politeness = hosts.politeness
        self._network = network
        self.origins = OriginTracker(hosts, network, clock, clock.now())

    @property
    def is_paused(self) -> bool:
        """Whether the crawl is paused by an operator, or by an outage of the local network."""
        return self._hosts.overrides.paused or bool(self._network.down_since)

    @property
    def outage_seconds(self) -> float:
        """The duration of the local network's current outage, or 0."""
        return self._now() - self._network.down_since if self._network.down_since else 0

    def reset_failures(self) -> None:
        self._network.recovered_at = self._now()

    def find_unreachable_seed(self, *, all_seeded: bool) -> HostState | None:
        """Return the state of the host with most failures, if no seed seems to be reachable.

        ``all_seeded`` says that every seed has been added. After any connection, it returns None.
        """
        states = [host.state for host in self._hosts.by_name.values()]
        failing = [
            state
            for state in states
            if state.health.failure_count
            and state.health.failing_since >= self._network.recovered_at
        ]
        if self._network.has_connected or not failing:
            return None
        worst = max(failing, key=lambda state: state.health.failure_count)
        all_fail = (
            all_seeded and not self._hosts.refills.is_contended and len(failing) == len(states)
        )
        is_lasting = worst.health.failed_at - worst.health.failing_since >= _UNREACHABLE_SECONDS
        has_used_most_tries = worst.health.failure_count >= NEW_HOST_TRIES - 2
        return worst if (all_fail and is_lasting) or has_used_most_tries else None

    def record_success(self, lease: Lease, address: str) -> None:
        """Record that ``lease`` got a response from ``address`` that needs no retry."""
        health = lease.host.state.health
        health.failed_url_streak = health.failed_try_streak = 0
        lease.host.healthy_at = self._now()
        if (
            health.failure_count
            or health.suspect_origin
            or lease.host.state.timing.backoff_reason
            or health.outages
        ):
            self.origins.mark_recovered(lease.host, lease.origin)
        if lease.origin not in health.served_origins:
            put_for_origin(health.served_origins, lease.origin, address)
            self._hosts.mark_dirty(lease.host, save=True)

    def record_page(self, lease: Lease) -> None:
        """Make the URL of ``lease``, which returned a page, its host's health-check URL."""
        lease.host.state.health.check_url = lease.entry.url

    def get_health_check_url(self, lease: Lease) -> str | None:
        """Return the URL to request before ``lease``, if its origin needs a health check."""
        host = lease.host
        health = host.state.health
        if not health.has_check_url(lease.origin):
            return None
        if health.suspect_origin == lease.origin:
            # Every third request is for another page, since the health-check URL may be broken.
            return health.check_url if health.failure_count % 3 != 2 else None
        is_last_try = lease.entry.retry_count and lease.penalty_steps and health.failed_try_streak
        is_stale = (
            not health.passed_check
            and self._now() - host.healthy_at > _HEALTHY_SECONDS + 3 * host.state.timing.delay
        )
        return health.check_url if is_last_try and is_stale else None

    def record_health_check(self, lease: Lease, error: FetchError | None) -> None:
        host = lease.host
        if error and error.kind != ErrorKind.PERMANENT:
            host.state.health.suspect_origin = lease.origin
            self.record_failure(lease, error)
        else:
            host.healthy_at = self._now()
            host.state.health.passed_check = bool(host.state.health.failed_try_streak)
            self.origins.mark_recovered(host, lease.origin)

    def charge_cpu_time(self, host: Host, cpu_seconds: float) -> None:
        """Back off ``host`` after a page that is slow to parse, so that it cannot starve others."""
        if cpu_seconds > SLOW_PARSE_SECONDS and host.is_leased:
            self._hosts.back_off(
                host, cpu_seconds * SLOW_PARSE_BACKOFF_FACTOR, "its pages are slow to parse"
            )

    def record_robots(self, lease: Lease, robots: RobotsRules) -> None:
        """Store the ``robots`` rules that ``lease`` fetched, and apply their Crawl-delay."""
        host, origin = self.end_robots_wait(lease)
        robots.fetched_at = self._now()
        put_for_origin(host.robots, origin, robots)
        host.is_robots_dirty = True
        if host.state.health.suspect_origin != origin:
            self.origins.mark_recovered(host, origin)
        max_delay = self._politeness.max_crawl_delay
        delays = (rules.delay for rules in host.robots.values() if rules.delay <= max_delay)
        host.state.timing.crawl_delay = max(delays, default=0)
        if robots.delay > max_delay:
            del host.robots[origin]
            detail = f"{robots.delay:.0f} s is over ROBOTSTXT_MAX_CRAWL_DELAY"
            self.origins.close_origin(host, origin, Reason("crawl-delay", detail))
        self._hosts.back_off(host, self._hosts.update_delay(host), host.state.timing.backoff_reason)

    def end_robots_wait(self, lease: Lease) -> tuple[Host, str]:
        """End a host's wait for the robots.txt of ``lease``, and return that host and origin."""
        assert lease.robots_target
        lease.robots_target[0].awaits_robots = False
        return lease.robots_target

    def record_failure(self, lease: Lease, error: FetchError, *, retry: RetryMode = None) -> bool:
        """Record that ``lease`` failed with ``error``, and return whether it will be retried.

        ``retry`` is the kind of retry that the URL has left. A failure of its whole origin does not
        increment the URL's retry count.
        """
        host = lease.host
        health = host.state.health
        if error.kind in (ErrorKind.UNREACHABLE, ErrorKind.NO_RESPONSE):
            self._network.record_failure(host.name, is_dns_failure=error.reason.cause == "dns")
            host.address = None
        if error.retry_after_seconds > self._politeness.give_up_seconds:
            detail = f"{error.retry_after_seconds:.0f} s is over HOST_GIVE_UP_SECONDS"
            error = FetchError(ErrorKind.REJECTED, "retry-after", detail)
        elif error.retry_after_seconds:
            self._hosts.back_off(host, error.retry_after_seconds, f"{error}: it sent Retry-After")
        if error.retry_after_seconds or error.reason.cause == _TOO_MANY_REQUESTS:
            health.throttle_count += 1
            health.throttled_delay = lease.delay
            health.throttled_until = self._now() + error.retry_after_seconds
        if lease.kind is FetchKind.ROBOTS:
            self.origins.record_failure(*self.end_robots_wait(lease), error, is_robots_request=True)
            return False
        is_outage = (
            health.suspect_origin == lease.origin
            and error.kind != ErrorKind.PERMANENT
            and (
                lease.kind is FetchKind.HEALTH_CHECK
                or (lease.is_scheduled and health.failure_count > 0)
            )
        )
        if is_outage or error.kind in (ErrorKind.UNREACHABLE, ErrorKind.REJECTED):
            self.origins.record_failure(host, lease.origin, error)
            if error.kind == ErrorKind.REJECTED or not lease.is_scheduled:
                return False
            if is_outage:
                # The page may be broken too, so other URLs test whether the outage is over.
                return self._deprioritize_for_retry(lease, error)
            host.buffer.appendleft(lease)
            return True
        return error.kind != ErrorKind.PERMANENT and self._record_page_failure(lease, error, retry)

    def _deprioritize_for_retry(self, lease: Lease, error: FetchError) -> bool:
        """Requeue ``lease`` behind its host's other URLs, and return whether that was done.

        A continuous crawl leaves a page to its next visit, which comes before the backlog ends.
        """
        if self._hosts.planner and lease.kind is not FetchKind.REQUEST:
            return False
        self._hosts.deprioritize_url(lease, error.reason, lease.penalty_steps + 1)
        return True

    def _record_page_failure(self, lease: Lease, error: FetchError, retry: RetryMode) -> bool:
        """Count ``error`` against the URL of ``lease``, and return whether it will be retried."""
        host = lease.host
        health = host.state.health
        if self._network.down_since and lease.is_scheduled:
            host.buffer.appendleft(lease)
            return True
        tries = lease.entry.retry_count + 1
        lease.entry = lease.entry._replace(retry_count=tries)
        health.last_failure = error.reason.encode()
        health.failed_try_streak += 1
        health.passed_check = False
        multiple, remainder = divmod(health.failed_try_streak, _TRIES_BEFORE_HEALTH_CHECK)
        if not remainder and multiple.bit_count() == 1 and health.has_check_url(lease.origin):
            health.suspect_origin = lease.origin
        if tries == 1:
            health.failed_url_streak += 1
            if seconds := compute_streak_backoff(health.failed_url_streak):
                self._hosts.back_off(
                    host, seconds, f"{error}: {health.failed_url_streak} consecutive pages failed"
                )
        if error.reason.cause == _TOO_MANY_REQUESTS and not error.retry_after_seconds:
            self._hosts.back_off(host, compute_retry_backoff(tries), f"{error}: rate limited")
        if error.reason.cause == "challenge":
            self._hosts.back_off(
                host, host.state.timing.delay + _CHALLENGE_BACKOFF_SECONDS, str(error.reason)
            )
        if error.kind == ErrorKind.NO_RESPONSE and (tries > 1 or health.failed_url_streak > 1):
            # Requesting robots.txt again distinguishes a dead host from a dead page.
            host.robots.pop(lease.origin, None)
        if health.failed_url_streak >= NEW_HOST_STREAK and not health.served_origins:
            self.origins.close_origin(host, lease.origin, error.reason)
        if not retry or not lease.is_scheduled:
            return False
        if retry == "last":
            if is_requeued := self._deprioritize_for_retry(lease, error):
                health.last_try_at = self._now() + self._politeness.last_try_seconds
                self._hosts.mark_dirty(host, save=True)
            return is_requeued
        host.add_retry(lease, self._now() + compute_retry_backoff(tries))
        self._hosts.record_transition(lease, Queue.RUNNING, error.reason)
        return True
