"""The contract that every back end implements."""

import random
from collections import Counter

import pytest

from searchengine.frontier.contract import (
    PRIORITY_PENALTY,
    ChangeBatch,
    Entry,
    HostUpdate,
    LeaseRequest,
    NextVisit,
    Queue,
    Transition,
    compute_url_key,
)
from searchengine.reasons import Reason
from searchengine.urls.normalization import get_host


def make_entry(url, **fields):
    url = url if "//" in url else f"http://{url}"
    return Entry(compute_url_key(url), url, get_host(url), **{"depth": 1, **fields})


def make_entries(count, host="a"):
    return [make_entry(f"{host}/{number}") for number in range(count)]


def request_leases(backend, **request_fields):
    return backend.sync_changes(ChangeBatch(), LeaseRequest(**request_fields))


def commit_changes(backend, **change_fields):
    return backend.sync_changes(ChangeBatch(**change_fields), LeaseRequest())


def add_entries(backend, *entries, **request_fields):
    changes = ChangeBatch(additions=list(entries))
    return backend.sync_changes(changes, LeaseRequest(**request_fields))


def finish_entries(backend, entries, queue=Queue.DONE, reason="stored", retry_count=0):
    transitions = [
        Transition(entry.key, entry.host, queue, Reason.decode(reason), retry_count)
        for entry in entries
    ]
    return commit_changes(backend, transitions=transitions)


def release_host(backend, name, wait_seconds=0.0, **request_fields):
    update = HostUpdate(name, '{"n":1}', None, wait_seconds, True)
    return backend.sync_changes(ChangeBatch(host_updates=[update]), LeaseRequest(**request_fields))


def get_queue_sizes(backend):
    counters = backend.get_counters()
    return [counters[name] for name in ("waiting", "running", "done", "error")]


def get_host_names(response):
    return [host.name for host in response.hosts]


def get_keys(entries):
    return [entry.key for entry in entries]


def test_entries_survive_a_round_trip(backend):
    entries = [
        make_entry(
            "https://a.test.:8443/x?y=%D6", rank=-1.5, parent_key=-(2**63), extra='{"k":["é"]}'
        ),
        make_entry("http://[::1]:81/", depth=7, parent_key=2**63 - 1),
    ]
    assert sorted(add_entries(backend, *entries, max_hosts=5).entries) == sorted(entries)
    assert backend.find_entry(entries[0].key) == (entries[0], Queue.RUNNING, Reason(), None)
    assert backend.find_entry(1) is None


def test_entries_of_a_host_are_leased_by_rank_then_by_arrival(backend):
    entries = [make_entry(f"a/{99 - number}", rank=number % 3) for number in range(30)]
    first_batch = add_entries(backend, *entries, max_hosts=1, entries_per_host=4).entries
    second_batch = request_leases(backend, refills={"a": 99}).entries
    assert first_batch + second_batch == sorted(entries, key=lambda entry: entry.rank)


def test_seen_key_is_not_added_again(backend):
    entries = make_entries(400)
    add_entries(backend, *entries, *entries)
    assert add_entries(backend, *entries).unfinished_count == 400
    assert backend.filter_unseen([5, *get_keys(entries), 4]) == [5, 4]
    finish_entries(backend, request_leases(backend, max_hosts=1, entries_per_host=400).entries)
    assert add_entries(backend, *entries).unfinished_count == 0
    assert backend.filter_unseen([5, *get_keys(entries), 4]) == [5, 4]
    stats = backend.get_bloom_stats()
    assert (stats["count"], stats["stages"]) == (400, 4)


@pytest.mark.parametrize("count", [1, 8, 9, 1024, 1025])
def test_batch_of_any_size_is_added_completely(backend, count):
    entries = make_entries(count)
    assert add_entries(backend, *entries, max_hosts=1, entries_per_host=2000).entries == entries


def test_host_is_leased_once_and_only_when_due(backend):
    assert add_entries(backend, *make_entries(2), max_hosts=0).is_contended
    assert get_host_names(request_leases(backend, max_hosts=5)) == ["a"]
    assert not request_leases(backend, max_hosts=5).hosts
    assert not release_host(backend, "a", 100, max_hosts=5).hosts
    assert get_queue_sizes(backend) == [2, 0, 0, 0]
    (host,) = request_leases(backend, max_hosts=5, horizon_seconds=101).hosts
    assert (host.state, host.is_taken_over) == ('{"n":1}', False)
    assert host.wait_seconds == pytest.approx(100, abs=5)
    release_host(backend, "a", 100)
    backend.shorten_host_wait("a", 0)
    assert request_leases(backend, max_hosts=5, horizon_seconds=1).hosts


def test_hosts_are_leased_round_robin(backend):
    add_entries(backend, *make_entries(2), max_hosts=1)
    add_entries(backend, make_entry("b/1"))
    assert release_host(backend, "a", 0.01, max_hosts=1, horizon_seconds=1).hosts[0].name == "b"


def test_hosts_are_leased_by_boosted_rank(backend):
    add_entries(
        backend, make_entry("a/", rank=3), make_entry("b/", rank=1), make_entry("c/", rank=2)
    )
    changes = ChangeBatch(rank_boosts={make_entry("c/").key: 1.5})
    response = backend.sync_changes(changes, LeaseRequest(max_hosts=1, by_rank=True))
    assert response.entries == [make_entry("c/", rank=0.5)]


def test_host_requested_by_name_is_leased_even_if_unknown(backend):
    assert get_host_names(request_leases(backend, host_names=["new"])) == ["new"]


def test_crash_frees_leases_and_keeps_host_due_times(storage):
    backend = storage.open_backend()
    first, second = add_entries(backend, *make_entries(2), max_hosts=1, entries_per_host=2).entries
    finish_entries(backend, [first])
    finish_entries(backend, [second], Queue.RUNNING, "HTTP 500", retry_count=2)
    commit_changes(backend, host_updates=[HostUpdate("a", "state", "rules", 50, False)])
    storage.simulate_crash(backend)
    backend = storage.open_backend()
    assert backend.filter_unseen([first.key, second.key]) == []
    response = request_leases(backend, max_hosts=1, horizon_seconds=60, entries_per_host=5)
    assert response.entries == [second._replace(retry_count=2)]
    assert response.hosts == [("a", "state", "rules", pytest.approx(48, abs=5), True)]
    backend.close()


@pytest.mark.parametrize("storage", ["sqlite"], indirect=True)
def test_revoked_lease_requeues_running_entries_and_is_taken_over(backend):
    entries = make_entries(2)
    add_entries(backend, *entries, make_entry("b/1"), max_hosts=2, entries_per_host=2)
    add_entries(backend, make_entry("free/1"))
    assert not request_leases(backend, host_names=["a", "b"]).hosts
    backend.revoke_leases(("a", "free", "unknown"))
    assert get_queue_sizes(backend) == [3, 1, 0, 0]
    response = request_leases(backend, max_hosts=5, entries_per_host=2)
    assert {host.name: host.is_taken_over for host in response.hosts} == {"a": True, "free": False}
    assert response.entries == [*entries, make_entry("free/1")]


def test_errors_are_counted_by_cause_and_can_be_requeued(backend):
    entries = map(make_entry, ("a/1", "a/2", "b/1"))
    leased = add_entries(backend, *entries, max_hosts=2, entries_per_host=2).entries
    for entry in leased:
        reason = "dns: x" if entry.url.endswith("1") else "HTTP 404"
        finish_entries(backend, [entry], Queue.ERROR, reason, retry_count=3)
    counters = backend.get_counters()
    assert (counters["error/dns"], counters["error/HTTP 404"]) == (2, 1)
    assert [str(error.reason) for error in backend.list_recent_errors(2)] == ["dns: x", "HTTP 404"]
    assert backend.find_host("a").error_count == 2
    assert backend.requeue_errors(host="a", cause="dns") == 1
    assert backend.get_counters()["error/dns"] == 1
    assert backend.requeue_errors() == 2
    assert backend.find_entry(leased[0].key) == (leased[0], Queue.WAITING, Reason(), None)
    assert [(host.name, host.waiting_count) for host in backend.list_top_hosts(1)] == [("a", 2)]


def test_finished_entry_can_be_requeued_with_a_new_extra(backend):
    (entry,) = add_entries(backend, make_entry("a/1"), max_hosts=1).entries
    requeued = entry._replace(extra='{"cookies":1}')
    transition = Transition(entry.key, "a", Queue.DONE, Reason("redirect"))
    changes = ChangeBatch(transitions=[transition], requeues=[requeued])
    assert backend.sync_changes(changes, LeaseRequest(refills={"a": 1})).entries == [requeued]


def test_max_waiting_evicts_the_least_important_entry_and_a_boost_requeues_it(backend):
    seed = make_entry("a/", depth=0, rank=9)
    minor = make_entry("a/minor", rank=5)
    major = make_entry("b/major", rank=1)
    commit_changes(backend, additions=[seed, minor, major], max_waiting=2)
    assert backend.find_entry(minor.key)[1:3] == (Queue.DONE, Reason("evicted"))
    commit_changes(backend, rank_boosts={minor.key: 5}, max_waiting=2)
    queues = [backend.find_entry(entry.key).queue for entry in (seed, minor, major)]
    assert queues == [Queue.WAITING, Queue.WAITING, Queue.DONE]


def test_counters_accumulate(backend):
    for _ in range(2):
        backend.add_changes(
            ChangeBatch(keyed_counters=Counter({"host a": 2}), counters=Counter({"status/200": 3}))
        )
    assert backend.get_keyed_counters(["host a", "host b"]) == {"host a": 4}
    assert backend.get_counters()["status/200"] == 6


def test_keyed_counters_are_listed_by_prefix_across_batches(backend):
    expected = {f"seed {number}": 1 for number in range(4500)}
    backend.add_changes(ChangeBatch(keyed_counters=Counter({**expected, "host a": 1})))
    assert dict(backend.iter_keyed_counters("seed ")) == expected


def test_metadata_is_written_deleted_and_read_by_prefix(backend):
    backend.set_metadata({"x/1": "{}", "x/2": "二", "y": "3"})
    backend.set_metadata({"x/1": "ignored", "x/3": "new"}, overwrite=False)
    backend.set_metadata({"x/2": None})
    assert backend.get_metadata("x/") == {"x/1": "{}", "x/3": "new"}


@pytest.mark.parametrize("seed", range(3))
def test_every_url_is_in_exactly_one_queue(storage, seed):
    rng = random.Random(seed)
    backend = storage.open_backend()
    expected_queues = {}
    leased_hosts = set()
    running = []
    for step in range(150):
        if step % 60 == 59:
            storage.simulate_crash(backend)
            backend = storage.open_backend()
            expected_queues |= dict.fromkeys(get_keys(running), Queue.WAITING)
            leased_hosts.clear()
            running.clear()
        changes = ChangeBatch()
        for entry in rng.sample(running, len(running) // 2):
            running.remove(entry)
            queue = rng.choice([Queue.DONE, Queue.ERROR, Queue.WAITING])
            expected_queues[entry.key] = queue
            changes.transitions.append(Transition(entry.key, entry.host, queue, Reason("cause")))
        for _ in range(rng.randrange(6)):
            entry = make_entry(f"h{rng.randrange(5)}/{rng.randrange(80)}", rank=rng.random())
            changes.additions.append(entry)
            expected_queues.setdefault(entry.key, Queue.WAITING)
        for name in rng.sample(sorted(leased_hosts), len(leased_hosts) // 2):
            leased_hosts.remove(name)
            changes.host_updates.append(HostUpdate(name, "", None, 0, True))
            expected_queues |= {entry.key: Queue.WAITING for entry in running if entry.host == name}
            running = [entry for entry in running if entry.host != name]
        refills = dict.fromkeys(leased_hosts, 1)
        request = LeaseRequest(refills, max_hosts=2, horizon_seconds=1, entries_per_host=2)
        response = backend.sync_changes(changes, request)
        assert leased_hosts.isdisjoint(get_host_names(response))
        leased_hosts.update(get_host_names(response))
        for entry in response.entries:
            assert expected_queues[entry.key] == Queue.WAITING
            assert entry.host in leased_hosts
            expected_queues[entry.key] = Queue.RUNNING
        running += response.entries
        expected_sizes = Counter(expected_queues.values())
        assert get_queue_sizes(backend) == [expected_sizes[queue] for queue in Queue]
    assert {key: backend.find_entry(key).queue for key in expected_queues} == expected_queues
    backend.close()


def test_rank_penalty_deprioritizes_an_entry_and_listings_filter_by_queue(backend):
    entries = make_entries(3)
    add_entries(backend, *entries, max_hosts=1, horizon_seconds=1, entries_per_host=2)
    first_key, second_key, third_key = get_keys(entries)
    transitions = [
        Transition(first_key, "a", Queue.WAITING, rank_penalty=PRIORITY_PENALTY),
        Transition(second_key, "a", Queue.DONE, Reason("refused", rule="robots")),
    ]
    changes = ChangeBatch(transitions=transitions)
    response = backend.sync_changes(changes, LeaseRequest(refills={"a": 1}))
    assert get_keys(response.entries) == [third_key]
    [waiting] = backend.iter_entries(Queue.WAITING, host="a")
    assert (waiting.entry.key, waiting.entry.rank) == (first_key, PRIORITY_PENALTY)
    [rejected] = backend.iter_entries(Queue.DONE, cause="refused")
    assert rejected.entry.key == second_key
    assert not list(backend.iter_entries(Queue.DONE, cause="stored"))
    assert not list(backend.iter_entries(Queue.ERROR))


def schedule_visits(backend, entries, delay_seconds, rank=-5, history='{"visits":1}'):
    visit = NextVisit(delay_seconds, rank, '{"listing":1}', history)
    transitions = [
        Transition(entry.key, entry.host, Queue.DONE, Reason("stored"), 2, 0, visit)
        for entry in entries
    ]
    commit_changes(backend, transitions=transitions)


def test_scheduled_entry_is_requeued_when_it_is_due(storage):
    backend = storage.open_backend()
    due, future, overdue, backlog = map(make_entry, ("a/due", "a/future", "a/overdue", "a/backlog"))
    add_entries(backend, due, future, overdue, backlog, max_hosts=1, entries_per_host=3)
    schedule_visits(backend, [due], 0)
    schedule_visits(backend, [future], 500)
    schedule_visits(backend, [overdue], -900, rank=-6)
    schedule_visits(backend, [backlog], 0)  # This is ignored, since the entry is not running.
    storage.simulate_crash(backend)
    backend = storage.open_backend()
    assert backend.count_revisits(300) == (3, 2, 1)
    assert backend.find_entry(future.key).due_in_seconds == pytest.approx(500, abs=60)
    assert backend.find_entry(backlog.key).due_in_seconds is None
    assert request_leases(backend, max_hosts=1, entries_per_host=0).entries == []
    assert get_queue_sizes(backend) == [1, 0, 3, 0]

    leased = request_leases(backend, refills={"a": 9}, requeue_due_revisits=True).entries
    visit_fields = {"extra": '{"listing":1}', "history": '{"visits":1}'}
    assert leased == [
        overdue._replace(rank=-6, **visit_fields),
        due._replace(rank=-5, **visit_fields),
        backlog,
    ]
    assert backend.count_revisits(300) == (3, 2, 1)
    schedule_visits(backend, leased[:2], 100, history='{"visits":2}')
    assert backend.count_revisits(300) == (3, 0, 0)
    request = LeaseRequest(refills={"a": 9}, requeue_due_revisits=True)
    [expedited] = backend.sync_changes(ChangeBatch(expedited_keys=[due.key, 1]), request).entries
    assert (expedited.url, expedited.history) == (due.url, '{"visits":2}')
    backend.close()
