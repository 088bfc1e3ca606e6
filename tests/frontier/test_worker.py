"""The dispatcher and the failure tracker, on a simulated clock."""

import itertools
import random

import pytest

from searchengine.crawl.policies.failures import FailurePolicy
from searchengine.fetch.network_monitor import NetworkMonitor
from searchengine.fetch.robots import MAX_AGE_SECONDS, RobotsRules
from searchengine.frontier.contract import (
    ChangeBatch,
    Entry,
    HostLease,
    LeaseRequest,
    LeaseResponse,
    Queue,
    compute_url_key,
)
from searchengine.frontier.order import CrawlOrder
from searchengine.frontier.overrides import Overrides
from searchengine.frontier.politeness import Politeness
from searchengine.frontier.worker.dispatcher import Dispatcher
from searchengine.frontier.worker.failures import FailureTracker
from searchengine.frontier.worker.frontier import Frontier, LeaseExpiredError
from searchengine.frontier.worker.hosts import LeasedHosts
from searchengine.frontier.worker.leases import FetchKind
from searchengine.reasons import ErrorKind, FetchError, Reason
from tests.frontier.simulated_clock import START, SimulatedClock

CONNECTION_REFUSED = FetchError(ErrorKind.UNREACHABLE, "connect", "refused")
HTTP_503 = FetchError(ErrorKind.TRANSIENT, "HTTP 503")


class SimulatedWorker(SimulatedClock):
    """A worker that has leased each host in ``url_counts``, with that number of URLs.

    ``requests`` has the time and URL of each request.
    """

    def __init__(self, url_counts, concurrency=8, **politeness_fields):
        super().__init__()
        self.requests = []
        politeness = Politeness(**{"obey_robots": False, **politeness_fields})
        self.hosts = LeasedHosts(politeness, CrawlOrder(), self.clock, concurrency=concurrency)
        self.hosts.valid_until = float("inf")
        self.network = NetworkMonitor(dns=None)
        self.network.confirmed_at = float("inf")
        self.failures = FailureTracker(self.hosts, self.network, self.clock)
        dispatcher = Dispatcher(
            self.hosts,
            self.failures,
            self.clock,
            dns=None,
            before_request=FailurePolicy(self.failures, None).before_request,
            wake=lambda: None,
        )
        self.frontier = Frontier(
            self.hosts, dispatcher, self.failures, self.network, self.clock, lambda: None
        )
        response = LeaseResponse([HostLease(name, "", "", 0, False) for name in url_counts])
        for name, url_count in url_counts.items():
            urls = [f"http://{name}/{index}" for index in range(url_count)]
            response.entries += [Entry(compute_url_key(url), url, name) for url in urls]
        for host in self.hosts.apply_response(LeaseRequest(), response, {}):
            dispatcher.reschedule_host(host)

    def take_lease(self):
        """Advance the clock until a lease is due and return it, or None if none ever will be."""
        while not (lease := self.frontier.get_next_lease()) and self.timers:
            self.advance_to_next_timer()
        return lease

    def fetch_next(self, error=None, *, retry="soon", latency=0, robots=None):
        """Simulate the fetch of the next lease, which fails if ``error`` is set, and return it."""
        lease = self.take_lease()
        self.requests.append((round(self.now - START, 1), lease.entry.url))
        if error is not CONNECTION_REFUSED:
            self.frontier.mark_sent(lease)
            self.advance(latency)
            self.frontier.mark_first_byte(lease)
        queue = Queue.DONE
        if error:
            is_retried = self.failures.record_failure(lease, error, retry=retry)
            queue = None if is_retried else Queue.ERROR
        elif lease.kind is FetchKind.ROBOTS:
            self.failures.record_robots(lease, robots or RobotsRules())
        else:
            self.failures.record_success(lease, "")
        self.frontier.mark_downloaded(lease)
        self.frontier.finish_lease(lease, queue, error.reason if error else Reason("fetched"))
        return lease

    def get_request_times(self):
        return [time for time, _ in self.requests]

    def take_error_reasons(self):
        """Return the reasons of the URLs that have moved to the error queue since the last call."""
        changes = ChangeBatch()
        self.hosts.build_request(changes, host_capacity=0)
        return [
            str(transition.reason)
            for transition in changes.transitions
            if transition.queue == Queue.ERROR
        ]


def test_delay_starts_at_first_byte_and_does_not_block_other_hosts():
    worker = SimulatedWorker({"a": 2, "b": 1}, delay=5)
    worker.fetch_next(latency=0.5)
    worker.fetch_next()
    worker.fetch_next()
    assert worker.requests == [(0, "http://a/0"), (0.5, "http://b/0"), (5.5, "http://a/1")]
    assert worker.take_lease() is None


def test_host_with_delay_awaits_one_response_at_a_time():
    worker = SimulatedWorker({"a": 3}, delay=1, requests_per_host=3)
    first = worker.take_lease()
    worker.frontier.mark_sent(first)
    assert worker.take_lease() is None
    worker.frontier.mark_first_byte(first)
    assert worker.take_lease().entry.url == "http://a/1" and worker.now >= START + 1


def test_slow_host_delay_is_twice_its_latency_up_to_a_limit():
    worker = SimulatedWorker({"a": 40}, delay=1)
    for latency in [4] * 20 + [60] * 20:
        worker.fetch_next(latency=latency)
    gaps = [later - earlier for earlier, later in itertools.pairwise(worker.get_request_times())]
    assert (gaps[18], gaps[-1]) == pytest.approx((4 + 8, 60 + 30), abs=0.2)


def test_robots_txt_is_fetched_first_sets_the_delay_and_is_refetched_when_expired():
    worker = SimulatedWorker({"a": 3}, obey_robots=True)
    kinds = [worker.fetch_next(robots=RobotsRules(delay=7)).kind for _ in range(3)]
    assert kinds == [FetchKind.ROBOTS, FetchKind.PAGE, FetchKind.PAGE]
    assert worker.get_request_times() == [0, 7, 14]
    worker.advance(MAX_AGE_SECONDS)
    assert worker.take_lease().kind is FetchKind.ROBOTS


def test_requests_to_one_address_are_capped():
    worker = SimulatedWorker(dict.fromkeys("abc", 1), requests_per_address=2)
    for host in worker.hosts.by_name.values():
        host.address = "192.0.2.1"
    first, _, third = [worker.take_lease() for _ in range(3)]
    assert third is None
    worker.frontier.mark_downloaded(first)
    assert worker.take_lease().entry.host == "c"


def test_nothing_is_sent_while_paused_or_after_the_leases_expire():
    worker = SimulatedWorker({"a": 1})
    worker.frontier.apply_overrides(Overrides(paused=True))
    assert worker.take_lease() is None and worker.frontier.measure_load().bottleneck == "paused"
    worker.frontier.apply_overrides(Overrides())
    lease = worker.take_lease()
    worker.hosts.valid_until = worker.now
    with pytest.raises(LeaseExpiredError):
        worker.frontier.mark_sent(lease)


def test_urls_of_blocked_host_fail_without_a_request():
    worker = SimulatedWorker({"a": 2})
    worker.frontier.apply_overrides(Overrides(blocked_hosts=frozenset("a")))
    assert worker.take_lease() is None
    assert worker.take_error_reasons() == ["blocked: host a"] * 2


def test_retry_backoff_doubles_and_does_not_block_other_pages_of_the_host():
    worker = SimulatedWorker({"a": 2}, delay=0)
    worker.fetch_next(HTTP_503)
    worker.fetch_next()
    worker.fetch_next(HTTP_503)
    worker.fetch_next(HTTP_503)
    worker.fetch_next(HTTP_503, retry=None)
    assert [url[-1] for _, url in worker.requests] == list("01000")
    assert worker.get_request_times() == [0, 0, 1, 3, 7]
    assert worker.take_error_reasons() == ["HTTP 503"]


def test_retry_after_backs_off_the_host_and_an_excessive_value_closes_the_origin():
    worker = SimulatedWorker({"a": 3}, give_up_seconds=3600)
    worker.fetch_next(
        FetchError(ErrorKind.TRANSIENT, "HTTP 429", retry_after_seconds=600), retry=None
    )
    worker.fetch_next(FetchError(ErrorKind.TRANSIENT, "HTTP 429", retry_after_seconds=3601))
    assert worker.get_request_times() == [0, 600] and worker.take_lease() is None
    assert [reason.split(":")[0] for reason in worker.take_error_reasons()] == ["HTTP 429"] * 2 + [
        "retry-after"
    ]


def test_unreachable_new_origin_is_closed_after_six_tries():
    worker = SimulatedWorker({"a": 2})
    leases = [worker.fetch_next(CONNECTION_REFUSED) for _ in range(6)]
    assert worker.get_request_times() == [0, 1, 3, 7, 15, 31] and worker.take_lease() is None
    assert leases[-1].entry.retry_count == 0
    assert worker.take_error_reasons() == ["connect: refused"] * 2


def test_origin_that_has_responded_is_retried_for_give_up_seconds():
    worker = SimulatedWorker({"a": 2}, give_up_seconds=6 * 3600)
    worker.fetch_next()
    while worker.now < START + 6 * 3600:
        assert not worker.hosts.by_name["a"].state.health.closed_origins
        worker.fetch_next(CONNECTION_REFUSED)
    assert max(
        later - earlier for earlier, later in itertools.pairwise(worker.get_request_times())
    ) == pytest.approx(3600, abs=0.2)
    assert worker.take_lease() is None and worker.take_error_reasons() == ["connect: refused"]


def test_no_origin_is_closed_until_the_local_network_is_confirmed():
    worker = SimulatedWorker({"a": 1})
    worker.network.confirmed_at = 0
    for _ in range(6):
        worker.fetch_next(CONNECTION_REFUSED)
    for _ in range(100):
        worker.advance(1)
        assert worker.frontier.get_next_lease() is None
    worker.failures.reset_failures()
    worker.fetch_next()
    assert not worker.take_error_reasons()


def test_retry_count_is_unchanged_during_local_network_outage():
    worker = SimulatedWorker({"a": 1})
    lease = worker.take_lease()
    worker.network.down_since = START
    assert (
        worker.failures.record_failure(lease, HTTP_503, retry=None) and lease.entry.retry_count == 0
    )


@pytest.mark.parametrize("seed", range(10))
def test_requests_are_never_closer_than_the_delay_for_any_mix_of_responses(seed):
    rng = random.Random(seed)
    worker = SimulatedWorker(dict.fromkeys("abc", 40), delay=2, obey_robots=True)
    timeout = FetchError(ErrorKind.NO_RESPONSE, "timeout")
    for _ in range(60):
        worker.fetch_next(rng.choice([None] * 6 + [HTTP_503, timeout]), latency=rng.random())
    for name in "abc":
        times = [time for time, url in worker.requests if f"//{name}/" in url]
        assert min(later - earlier for earlier, later in itertools.pairwise(times)) >= 1.95


def test_retry_count_is_unchanged_while_host_health_check_fails():
    worker = SimulatedWorker({"a": 5}, delay=0)
    worker.failures.record_page(worker.fetch_next())
    leases = [worker.fetch_next(HTTP_503) for _ in range(3)]
    for _ in range(8):
        lease = worker.take_lease()
        leases.append(lease)
        if lease.kind is FetchKind.HEALTH_CHECK:
            worker.failures.record_health_check(lease, HTTP_503)
        else:
            assert worker.failures.record_failure(lease, HTTP_503)
        worker.frontier.mark_downloaded(lease)
        worker.frontier.finish_lease(lease, None, Reason())
    assert [lease.kind for lease in leases].count(FetchKind.HEALTH_CHECK) == 6
    assert sum(lease.entry.retry_count for lease in set(leases)) == 3
    assert worker.now > START + 60 and not worker.take_error_reasons()


def test_host_that_backs_off_while_ready_resumes_after_the_backoff():
    worker = SimulatedWorker({"a": 2}, delay=0)
    worker.failures.charge_cpu_time(worker.fetch_next().host, cpu_seconds=0.1)
    worker.fetch_next()
    assert worker.get_request_times() == [0, 3]


def test_a_blocked_health_check_url_does_not_stall_its_host():
    worker = SimulatedWorker({"a": 5}, delay=0)
    worker.failures.record_page(worker.fetch_next())
    for _ in range(3):
        worker.fetch_next(HTTP_503)
    worker.frontier.apply_overrides(Overrides(blocked_patterns=("/0$",)))
    health_check = worker.take_lease()
    assert (
        health_check.kind is FetchKind.HEALTH_CHECK
        and health_check.rejection_reason.cause == "blocked"
    )
    worker.failures.record_health_check(health_check, None)
    worker.frontier.mark_downloaded(health_check)
    worker.frontier.finish_lease(health_check, Queue.ERROR, health_check.rejection_reason)
    assert worker.take_lease().kind is FetchKind.PAGE
