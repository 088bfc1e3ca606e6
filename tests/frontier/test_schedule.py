"""The revisit policy's intervals, and how the planner fits them to a host's request rate."""

import heapq
from functools import partial
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bench.freshness import month
from searchengine.frontier.contract import Entry, Queue
from searchengine.frontier.schedule import (
    DAY_SECONDS,
    FRESH_BOOST,
    MAX_INTERVAL_SECONDS,
    RevisitPolicy,
    VisitHistory,
)
from searchengine.frontier.worker.leases import ChangeSummary, Host, Lease
from searchengine.frontier.worker.revisit_planner import RevisitPlanner
from searchengine.reasons import Reason

POLICY = RevisitPolicy(60)
START_TIME = 1e9


def simulate_visits(history, new_link_counts):
    """Return the interval after each punctual visit, with `history` serialized between visits."""
    now = START_TIME
    intervals = []
    for count in new_link_counts:
        interval = POLICY.record_success(history, now, changed=bool(count), new_link_count=count)
        intervals.append(interval)
        history = VisitHistory.from_json(history.to_json())
        now += interval
    return intervals


def test_hub_interval_grows_while_idle_and_shrinks_with_new_links():
    intervals = simulate_visits(VisitHistory(is_hub=True), [0] * 15 + [5] * 5)
    assert intervals[0] == 60 and intervals[14] > 3600
    assert all(earlier <= later for earlier, later in pairwise(intervals[:15]))
    assert intervals[15] < intervals[14] / 10 and intervals[-1] < 120


def test_page_is_visited_about_as_often_as_it_changes():
    assert simulate_visits(VisitHistory(), [0] * 12)[::11] == [600, MAX_INTERVAL_SECONDS]
    assert simulate_visits(VisitHistory(), [1] * 8)[-1] == 60
    assert simulate_visits(VisitHistory(is_seed=True), [0] * 12)[-1] == 6 * 3600


@settings(derandomize=True, database=None)
@given(
    st.booleans(),
    st.lists(st.tuples(st.floats(-DAY_SECONDS, 90 * DAY_SECONDS), st.integers(-1, 500))),
)
def test_interval_is_within_bounds_for_any_history(is_hub, visits):
    history = VisitHistory(is_hub=is_hub)
    now = START_TIME
    for elapsed, new_link_count in visits:
        now += elapsed
        if new_link_count < 0:
            interval = POLICY.record_failure(history, is_expected=True)
        else:
            interval = POLICY.record_success(
                history, now, changed=bool(new_link_count), new_link_count=new_link_count
            )
        history = VisitHistory.from_json(history.to_json())
        assert 60 <= interval <= MAX_INTERVAL_SECONDS
    assert history.visit_count == len(visits)


def test_policy_beats_a_fixed_interval_with_the_same_request_count():
    rng = np.random.default_rng(1)
    sites = [month.generate_site(rng, rate) for rate in (0.1, 0.2, 0.5, 1, 2, 5, 20, 500)]
    adaptive = month.simulate_sites(sites, partial(month.create_product_schedule, 60))
    interval = month.MONTH_SECONDS * len(sites) / adaptive.request_count
    fixed = month.simulate_sites(sites, partial(month.create_fixed_schedule, interval))
    assert adaptive.total_delay < fixed.total_delay / 2
    assert adaptive.missed_count <= fixed.missed_count


def make_host(delay=0):
    host = Host("h")
    host.state.timing.delay = delay
    return host


def plan_visit(host, entry, queue, reason, *, summary=None, now=START_TIME, subrequest_count=0):
    """Return the next visit of `entry` after a fetch that ended in `queue` with `reason`."""
    lease = Lease.from_entry(host, entry)
    lease.change_summary = summary
    lease.subrequest_count = subrequest_count
    return RevisitPlanner(POLICY).plan_next_visit(lease, queue, Reason.decode(reason), now)


def get_first_interval(host, path, depth, summary):
    entry = Entry(1, f"http://h{path}", "h", depth)
    return plan_visit(host, entry, Queue.DONE, "stored", summary=summary).delay_seconds


def test_seeds_feeds_and_shallow_list_pages_start_as_hubs():
    expected = {
        ("/", 0, ChangeSummary(False, 0, 0)): 60,
        ("/sport/", 1, ChangeSummary(False, 80, 0)): 60,
        ("/list_2.html", 2, ChangeSummary(False, 80, 30)): 60,
        ("/feed", 9, ChangeSummary(False, 20, 0, is_listing=True, is_feed=True)): 60,
        ("/sitemap.xml", 1, ChangeSummary(False, 500, 0, is_listing=True)): 600,
        ("/2027/story-41.html", 1, ChangeSummary(False, 80, 2)): 600,
        ("/about", 1, ChangeSummary(False, 2, 0)): 600,
        ("/sport/", 3, ChangeSummary(False, 80, 30)): 600,
    }
    assert {case: get_first_interval(make_host(), *case) for case in expected} == expected


@pytest.mark.parametrize(
    ("reason", "expected_interval"),
    [
        ("HTTP 503", 600),
        ("HTTP 404", DAY_SECONDS),
        ("trap", None),
        ("refused\tbinary\t", None),
        ("HTTP 403", 120),
        ("HTTP 429", 120),
        ("challenge", 120),
        ("timeout", 600),
    ],
)
def test_first_interval_after_a_failure_depends_on_its_cause(reason, expected_interval):
    visit = plan_visit(make_host(), Entry(1, "http://h/a", "h", 1), Queue.ERROR, reason)
    assert (visit and visit.delay_seconds) == expected_interval


def test_hubs_use_at_most_half_of_the_host_request_rate():
    host = make_host(delay=1)
    summary = ChangeSummary(False, 80, 0)
    intervals = [get_first_interval(host, "/a/", 1, summary) for _ in range(300)]
    assert intervals[0] == 60 and round(intervals[-1]) == 600


def get_failure_intervals(host, cause, count, rank=0):
    entry = Entry(1, "http://h/a", "h", 1, rank)
    intervals = []
    for _ in range(count):
        visit = plan_visit(host, entry, Queue.ERROR, cause)
        entry = entry._replace(history=visit.history, rank=visit.rank)
        intervals.append(visit.delay_seconds)
    return intervals


def test_failure_intervals_triple_from_the_first():
    assert get_failure_intervals(make_host(), "challenge", 4) == [120, 360, 1080, 3240]
    assert get_failure_intervals(make_host(), "HTTP 404", 2, rank=-FRESH_BOOST) == [600, 1800]


def test_first_retries_of_a_new_link_are_not_delayed_on_a_busy_host():
    host = make_host(delay=1)
    host.state.revisits.page_rate = 25
    first, second, third = get_failure_intervals(host, "HTTP 403", 3)
    assert (first, second) == (120, 360)
    assert third > 100 * 1080


def test_failed_speculative_url_is_revisited_as_speculative():
    entry = Entry(1, "http://h/a", "h", 1, extra='{"guess":true}')
    visit = plan_visit(make_host(), entry, Queue.DONE, Reason("wrong guess", "HTTP 404").encode())
    assert (visit.delay_seconds, visit.extra) == (DAY_SECONDS, '{"guess":true}')


def simulate_rendered_hubs(page_count, subrequest_count):
    """Return the share of revisits in the loads until each of `page_count` hubs has loaded once.

    The host has a delay of 1 s, and due revisits go before the backlog.
    """
    host = make_host(delay=1)
    backlog = [Entry(key, f"http://h/{key}/section/", "h", 1) for key in range(page_count)]
    fields = {"summary": ChangeSummary(False, page_count, 0), "subrequest_count": subrequest_count}
    schedule = []
    now = START_TIME
    load_count = 0
    while backlog:
        entry = heapq.heappop(schedule)[1] if schedule and schedule[0][0] <= now else backlog.pop()
        now += 1 + subrequest_count
        load_count += 1
        visit = plan_visit(host, entry, Queue.DONE, "stored", now=now, **fields)
        heapq.heappush(schedule, (now + visit.delay_seconds, entry._replace(history=visit.history)))
    return 1 - page_count / load_count


@pytest.mark.parametrize(("page_count", "subrequest_count"), [(30, 10), (60, 10), (200, 40)])
def test_rendered_revisits_use_at_most_half_of_the_loads(page_count, subrequest_count):
    assert simulate_rendered_hubs(page_count, subrequest_count) <= 0.5
