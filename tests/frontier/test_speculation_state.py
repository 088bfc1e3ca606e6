"""The ranking and the limits of a host's speculative URLs."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from searchengine.frontier import speculation_state
from searchengine.frontier.speculation_state import ALL_PAGES, SpeculationState, compute_url_shape

ORIGIN = "http://a.test"


def make_urls(paths, page_key=1):
    return {ORIGIN + path: (1, page_key) for path in paths}


@pytest.mark.parametrize(
    ("path", "shape"),
    [
        ("/", "/*"),
        ("/about/", "/*"),
        ("/news/123.html", "/news/0.html"),
        ("/news/settings", "/news/*"),
        ("/2024/05/a-title", "/0/0/*"),
        ("/a-long-title/index.html", "/*/*.html"),
        ("/read.php?page=2&id=7", "/read.php?id&page"),
    ],
)
def test_url_has_the_expected_shape(path, shape):
    assert compute_url_shape(ORIGIN + path) == shape


def test_first_attempts_sample_a_whole_list():
    state = SpeculationState()
    state.add_urls(make_urls(f"/{n}" for n in range(1000)))
    urls = state.take_urls(3, 100)
    assert {int(url.rpartition("/")[2]) // 250 for url in urls} == {0, 1, 2, 3}


def test_attempts_alternate_between_lists_before_a_single_url():
    state = SpeculationState()
    state.add_urls(make_urls(["/single", *(f"/b/{n}" for n in range(8))]))
    state.add_urls(make_urls(f"/a/{n}" for n in range(40)))
    assert [*map(compute_url_shape, state.take_urls(3, 3))] == ["/a/0", "/b/0", "/a/0"]


def test_pages_and_hits_earn_attempts_up_to_a_limit():
    state = SpeculationState()
    counts = {}
    for page_count in range(1, 2001):
        state.record_linked_page(f"{ORIGIN}/{page_count}", is_revisit=False)
        counts[page_count] = state.count_attempts(3)
    assert [counts[n] for n in (1, 10, 31, 32, 320, 2000)] == [12, 3, 3, 4, 13, 19]
    state.credit = 0
    state.record_hit("/a/0")
    assert state.count_attempts(3) == 5


def test_productive_shape_needs_no_attempts_until_it_has_a_streak_of_misses():
    state = SpeculationState(credit=-100)
    state.add_urls(make_urls(["/other", *(f"/a/{n}" for n in range(40))]))
    assert not state.take_urls(3, 8)
    state.record_hit("/a/0")
    assert [len(state.take_urls(3, 8)) for _ in range(3)] == [8, 8, 0]
    assert not state.productive_shapes


def test_large_scripts_leave_a_bounded_number_of_pages_unread():
    state = SpeculationState()
    state.record_script_size(2000)
    assert not state.script_debt
    state.record_script_size(10**7)
    for _ in range(32):
        assert state.script_debt
        state.record_script_size(0)
    assert not state.script_debt


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 40), st.integers(1, 200)), max_size=40))
def test_every_url_is_in_the_bounded_pool_or_in_the_overflow(pages):
    state = SpeculationState()
    all_urls = []
    overflow_urls = []
    for page_key, (depth, url_count) in enumerate(pages, 1):
        urls = make_urls((f"/{page_key}-{n}" + "/x" * depth for n in range(url_count)), page_key)
        all_urls += urls
        for overflow in state.add_urls(urls).values():
            overflow_urls += overflow
        assert len(state.groups) <= speculation_state.MAX_GROUPS
        pool_size = sum(len(group.urls) for group in state.groups.values())
        assert pool_size <= speculation_state.MAX_POOL_SIZE
    pooled_urls = [url for group in state.groups.values() for url in group.urls]
    assert sorted(pooled_urls + overflow_urls) == sorted(all_urls)


def test_unread_pages_beyond_the_limit_stand_for_all_pages():
    state = SpeculationState()
    state.mark_unread(range(1, 1000))
    assert state.unread_page_keys == [*range(1, speculation_state.MAX_UNREAD_PAGES + 1), ALL_PAGES]
