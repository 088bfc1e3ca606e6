"""A finite crawl terminates, whatever its delay and whichever of its pages fail.

The dispatcher, the failure tracker and the SQLite back end are real. Only the clock and the
network are simulated, so hosts are released and leased again as they are in a crawl.
"""

import itertools
import random
from collections import Counter
from contextlib import closing
from types import SimpleNamespace

import pytest

from searchengine import defaults
from searchengine.crawl.policies.failures import FailurePolicy
from searchengine.fetch.network_monitor import NetworkMonitor
from searchengine.fetch.robots import RobotsRules
from searchengine.frontier.contract import ChangeBatch, Entry, Queue, compute_url_key
from searchengine.frontier.order import CrawlOrder
from searchengine.frontier.politeness import Politeness, get_next_retry
from searchengine.frontier.sqlite import backend as sqlite_backend
from searchengine.frontier.sqlite import view as sqlite_view
from searchengine.frontier.worker.dispatcher import Dispatcher
from searchengine.frontier.worker.failures import FailureTracker
from searchengine.frontier.worker.frontier import Frontier
from searchengine.frontier.worker.hosts import LeasedHosts
from searchengine.frontier.worker.leases import FetchKind
from searchengine.reasons import ErrorKind, FetchError, Reason
from tests.frontier.simulated_clock import SimulatedClock

HOST = "site.test"
SERVER_ERROR = FetchError(ErrorKind.TRANSIENT, "HTTP 500")
TIMEOUT = FetchError(ErrorKind.NO_RESPONSE, "timeout")
ERRORS = [
    SERVER_ERROR,
    TIMEOUT,
    FetchError(ErrorKind.TRANSIENT, "HTTP 429"),
    FetchError(ErrorKind.TRANSIENT, "HTTP 503", retry_after_seconds=120),
    FetchError(ErrorKind.TRANSIENT, "challenge"),
    FetchError(ErrorKind.PERMANENT, "too large"),
]


class SimulatedCrawl(SimulatedClock):
    """``pages`` maps each URL to an endless iterator of its errors, with None for a success."""

    def __init__(self, directory, monkeypatch, pages, *, delay, crawl_delay):
        super().__init__()
        time_module = SimpleNamespace(time=self.clock.now, monotonic=self.clock.now)
        for module in (sqlite_backend, sqlite_view):
            monkeypatch.setattr(module, "time", time_module)
        self.pages = pages
        self.robots = RobotsRules(delay=crawl_delay)
        self.requests = []
        self.backend = sqlite_backend.SqliteBackend(directory, bloom_capacity=10_000)
        self.backend.add_changes(
            ChangeBatch(additions=[Entry(compute_url_key(url), url, HOST) for url in pages])
        )
        self.hosts = LeasedHosts(Politeness(delay=delay), CrawlOrder(), self.clock, concurrency=8)
        self.hosts.valid_until = float("inf")
        network = NetworkMonitor(dns=None)
        network.confirmed_at = float("inf")
        self.failures = FailureTracker(self.hosts, network, self.clock)
        self.dispatcher = Dispatcher(
            self.hosts,
            self.failures,
            self.clock,
            dns=None,
            before_request=FailurePolicy(self.failures, None).before_request,
            wake=lambda: None,
        )
        self.frontier = Frontier(
            self.hosts, self.dispatcher, self.failures, network, self.clock, lambda: None
        )

    def run(self, max_requests):
        """Crawl to the end, and return the queue of each URL."""
        with closing(self.backend):
            idle_count = 0
            while self.sync_backend():
                lease = self.frontier.get_next_lease()
                idle_count = 0 if lease else idle_count + 1
                if lease:
                    self.fetch_lease(lease)
                elif idle_count > 2:
                    self.wait_for_next_event()
                assert len(self.requests) <= max_requests, Counter(self.requests)
                assert idle_count < 1000, "the crawl neither sends nor finishes"
            return {url: self.backend.find_entry(compute_url_key(url)).queue for url in self.pages}

    def sync_backend(self):
        """Commit to the back end, and return the number of unfinished URLs."""
        changes = ChangeBatch()
        request = self.hosts.build_request(changes, host_capacity=10)
        response = self.backend.sync_changes(changes, request)
        for host in self.hosts.apply_response(request, response, {}):
            self.dispatcher.reschedule_host(host)
        return response.unfinished_count

    def wait_for_next_event(self):
        self.hosts.run_periodic_tasks()
        if self.timers:
            self.advance_to_next_timer()
        else:
            self.advance(max(self.backend.find_host(HOST).wait_seconds, 0.2))

    def fetch_lease(self, lease):
        url = lease.entry.url
        self.requests.append(url)
        error = None if lease.kind is FetchKind.ROBOTS else next(self.pages[url])
        self.frontier.mark_sent(lease)
        self.advance(defaults.DOWNLOAD_TIMEOUT if error is TIMEOUT else 0.05)
        if error is not TIMEOUT:
            self.frontier.mark_first_byte(lease)
        queue = Queue.ERROR if error else Queue.DONE
        if lease.kind is FetchKind.ROBOTS:
            self.failures.record_robots(lease, self.robots)
        elif lease.kind is FetchKind.HEALTH_CHECK:
            self.failures.record_health_check(lease, error)
        elif error:
            retry = get_next_retry(lease.entry.retry_count, defaults.RETRY_TIMES)
            queue = None if self.failures.record_failure(lease, error, retry=retry) else queue
        else:
            self.failures.record_success(lease, "")
            self.failures.record_page(lease)
        self.frontier.mark_downloaded(lease)
        self.frontier.finish_lease(lease, queue, error.reason if error else Reason("stored"))


def make_url(number):
    return f"http://{HOST}/{number}"


@pytest.mark.parametrize(
    ("delays", "error"),
    [({"delay": 1, "crawl_delay": 10}, SERVER_ERROR), ({"delay": 12, "crawl_delay": 0}, TIMEOUT)],
)
def test_one_failing_page_ends_in_error_under_a_long_delay(tmp_path, monkeypatch, delays, error):
    pages = {make_url(0): itertools.repeat(None), make_url(1): itertools.repeat(error)}
    crawl = SimulatedCrawl(tmp_path, monkeypatch, pages, **delays)
    assert crawl.run(max_requests=20) == {make_url(0): Queue.DONE, make_url(1): Queue.ERROR}
    assert crawl.requests.count(make_url(1)) == 1 + defaults.RETRY_TIMES


def test_a_broken_health_check_url_and_one_broken_page_lose_no_other_page(tmp_path, monkeypatch):
    pages = {make_url(number): itertools.repeat(None) for number in range(6)}
    pages[make_url(0)] = itertools.chain([None], itertools.repeat(SERVER_ERROR))
    pages[make_url(1)] = itertools.repeat(SERVER_ERROR)
    queues = SimulatedCrawl(tmp_path, monkeypatch, pages, delay=10, crawl_delay=0).run(100)
    assert [url for url, queue in queues.items() if queue != Queue.DONE] == [make_url(1)]


@pytest.mark.parametrize("seed", range(60))
def test_any_delay_and_failures_terminate_in_bounded_requests(tmp_path, monkeypatch, seed):
    rng = random.Random(seed)
    failure_rate = rng.choice([0.1, 0.5, 1])
    pages = {}
    healthy_urls = []
    for url in map(make_url, range(rng.randint(1, 20))):
        error = rng.choice(ERRORS)
        if rng.random() >= failure_rate:
            pages[url] = itertools.repeat(None)
            healthy_urls.append(url)
        else:
            always = itertools.repeat(error)
            after_one_success = itertools.chain([None], itertools.repeat(error))
            intermittently = itertools.cycle(rng.choices([None, error], k=5))
            pages[url] = rng.choice([always, always, after_one_success, intermittently])
    delay = rng.choice([0, 1, 5, 10, 300, rng.uniform(0, 30), rng.uniform(0, 300)])
    delays = rng.choice([{"delay": delay, "crawl_delay": 0}, {"delay": 0, "crawl_delay": delay}])
    crawl = SimulatedCrawl(tmp_path, monkeypatch, pages, **delays)
    # Each try may need a health check and a robots.txt. An outage is probed until it is given up.
    requests_per_page = 3 * (1 + defaults.RETRY_TIMES)
    outage_requests = defaults.HOST_GIVE_UP_SECONDS // 300
    queues = crawl.run(max_requests=requests_per_page * len(pages) + outage_requests)
    assert set(queues.values()) <= {Queue.DONE, Queue.ERROR}
    assert [url for url in healthy_urls if queues[url] != Queue.DONE] == []
