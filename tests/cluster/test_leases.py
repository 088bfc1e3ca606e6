"""The guarantees of the Redis back end, beyond the contract that it shares with SQLite."""

import itertools
import random
import socket
import threading
import time
from collections import Counter
from contextlib import closing, contextmanager

import pytest

from searchengine.errors import UserError
from searchengine.frontier.bloom.sizing import REDIS_SCHEDULE, compute_stage_size
from searchengine.frontier.contract import (
    BackendUnavailableError,
    ChangeBatch,
    HostUpdate,
    LeaseRequest,
    LeasesLostError,
    Queue,
    Transition,
)
from searchengine.frontier.redis import backend as backend_module
from searchengine.frontier.redis import connection as connection_module
from searchengine.frontier.redis.backend import IdAllocator
from searchengine.frontier.redis.bloom_hashes import hash_keys
from searchengine.frontier.redis.connection import RedisConnection
from searchengine.frontier.redis.view import RedisView
from searchengine.reasons import Reason
from tests.cluster.conftest import on_redis_and_kvrocks
from tests.frontier.test_backend import (
    add_entries,
    commit_changes,
    finish_entries,
    get_host_names,
    get_keys,
    get_queue_sizes,
    make_entries,
    make_entry,
    release_host,
    request_leases,
)
from tests.project import wait_until
from tests.redis_server import KvrocksServer, RedisServer

ONE_ENTRY_ON_TEN_HOSTS = [make_entry(f"h{number}/") for number in range(10)]


class LossyProxy:
    """A TCP proxy to Redis that can close a connection instead of forwarding a sync's reply."""

    def __init__(self, redis):
        self._redis = redis
        self._is_dropping = False
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept_connections, daemon=True).start()

    def _accept_connections(self):
        while True:
            client = self._listener.accept()[0]
            upstream = socket.create_connection(("127.0.0.1", self._redis.port))
            for sockets in ((client, upstream), (upstream, client)):
                threading.Thread(target=self._forward_bytes, args=sockets, daemon=True).start()

    def _forward_bytes(self, source, target):
        while (data := source.recv(1 << 16)) and not (self._is_dropping and b'"epoch"' in data):
            target.sendall(data)
        target.shutdown(socket.SHUT_WR)

    @contextmanager
    def drop_replies(self):
        """Drop the replies to syncs within the block, and assert that it fails as a result."""
        self._is_dropping = True
        with pytest.raises(BackendUnavailableError):
            yield
        self._is_dropping = False


def add_and_finish_entries(backend, entries):
    response = add_entries(backend, *entries, max_hosts=1, entries_per_host=len(entries))
    finish_entries(backend, response.entries)


@pytest.mark.parametrize("count", [1, 4500])
@on_redis_and_kvrocks
def test_sync_whose_reply_is_lost_is_applied_once(redis, join_crawl, count):
    proxy = LossyProxy(redis)
    backend = join_crawl(proxy.port)
    entries = make_entries(count)
    increments = Counter(pages=1)
    changes = ChangeBatch(additions=entries, keyed_counters=increments, counters=increments)
    request = LeaseRequest(max_hosts=1)
    with proxy.drop_replies():
        backend.sync_changes(changes, request)
    assert backend.sync_changes(changes, request).entries == entries[:1]
    assert backend.get_keyed_counters(["pages"]) == increments
    assert backend.get_counters()["pages"] == 1
    assert get_queue_sizes(backend) == [count - 1, 1, 0, 0]


@on_redis_and_kvrocks
def test_sync_is_applied_once_if_the_session_expires_before_its_retry(redis, join_crawl):
    proxy = LossyProxy(redis)
    backend = join_crawl(proxy.port, session_seconds=1)
    changes = ChangeBatch(counters=Counter(pages=1))
    with proxy.drop_replies():
        backend.sync_changes(changes, LeaseRequest())
    time.sleep(1.05)
    with pytest.raises(LeasesLostError):
        backend.sync_changes(changes, LeaseRequest())
    backend.sync_changes(changes, LeaseRequest())
    assert backend.get_counters()["pages"] == 1


@on_redis_and_kvrocks
def test_expired_worker_loses_its_hosts_and_cannot_change_them(join_crawl):
    idle_worker = join_crawl(session_seconds=2)
    other_worker = join_crawl()
    assert idle_worker.lease_seconds == other_worker.lease_seconds < 1
    start_time = time.monotonic()
    leased = add_entries(idle_worker, make_entry("a/1"), max_hosts=1).entries
    (lease,) = wait_until(lambda: request_leases(other_worker, max_hosts=1).hosts)
    assert lease.is_taken_over and time.monotonic() - start_time >= 2
    with pytest.raises(LeasesLostError):
        finish_entries(idle_worker, leased)
    finish_entries(idle_worker, leased)
    release_host(idle_worker, "a")
    assert get_queue_sizes(other_worker) == [0, 1, 0, 0]


def test_no_host_is_leased_after_a_restart_until_lost_leases_have_expired(redis, join_crawl):
    first_worker = join_crawl(session_seconds=3)
    second_worker = join_crawl()
    add_entries(first_worker, make_entry("a/1"))
    request_leases(second_worker)
    redis.client.save()
    leased_at = time.monotonic()
    assert get_host_names(add_entries(first_worker, make_entry("b/1"), max_hosts=2)) == ["a", "b"]
    redis.restart()
    first_worker.set_metadata({"seeded": "a b"})
    assert first_worker.get_metadata("seeded") == {}
    with pytest.raises(LeasesLostError, match="restarted"):
        request_leases(second_worker)
    leases = wait_until(
        lambda: add_entries(second_worker, make_entry("b/1"), max_hosts=2, host_names=["c"]).hosts
    )
    assert time.monotonic() - leased_at > first_worker.lease_seconds
    assert [lease.is_taken_over for lease in leases] == [True] * 3
    with pytest.raises(LeasesLostError):
        request_leases(first_worker)


def test_failover_to_a_lagging_replica_expires_leases_and_reuses_no_id(redis, join_crawl, tmp_path):
    backend = join_crawl()
    allocate_ids = IdAllocator(backend._connection, lambda: False)
    with RedisServer(tmp_path / "replica") as replica:
        redis.client.config_set("repl-diskless-sync-delay", 0)
        replica.client.replicaof("127.0.0.1", redis.port)
        wait_until(lambda: replica.client.exists("portal:crawl"))
        backend._connection = RedisConnection(replica.connect(), "portal")
        with pytest.raises(BackendUnavailableError):
            request_leases(backend)
        replica.client.replicaof("NO", "ONE")
        last_id = allocate_ids(2000, 0) + 1999
        with pytest.raises(LeasesLostError):
            request_leases(backend)
        next_id, _ = backend._connection.run_operation("reserve_ids", count=1, above=0)
        assert int(next_id) > last_id


def test_no_id_is_allocated_twice_whatever_redis_loses(redis, join_crawl):
    rng = random.Random(0)
    allocated_ids = []
    events = (redis.client.save, redis.restart, redis.restart, redis.client.flushall, lambda: None)
    for trigger_event in events:
        connections = [join_crawl(session_seconds=0.1)._connection for _ in range(2)]
        allocators = [IdAllocator(connection, lambda: False) for connection in connections]
        highest_ids = [0, 5_000_000]
        for index in rng.choices([0, 1], k=20):
            count = rng.randrange(1, 200)
            first_id = allocators[index](count, highest_ids[index])
            assert first_id > highest_ids[index]
            highest_ids[index] = first_id + count - 1
            allocated_ids += range(first_id, first_id + count)
        trigger_event()
    assert len(allocated_ids) == len(set(allocated_ids))
    assert min(allocated_ids) > 5_000_000 and max(allocated_ids) < 2**53


@on_redis_and_kvrocks
def test_joining_worker_gets_its_fair_share_of_hosts(join_crawl):
    first_worker = join_crawl()
    assert len(add_entries(first_worker, *ONE_ENTRY_ON_TEN_HOSTS, max_hosts=50).hosts) == 10
    second_worker = join_crawl()
    assert not request_leases(second_worker, max_hosts=50).hosts
    names = request_leases(first_worker, max_hosts=50).hosts_to_release
    assert len(names) == 5
    for name in names:
        assert not release_host(first_worker, name, max_hosts=50).hosts
    assert sorted(get_host_names(request_leases(second_worker, max_hosts=50))) == sorted(names)
    for worker in (first_worker, second_worker):
        assert not request_leases(worker, max_hosts=50).hosts_to_release


@on_redis_and_kvrocks
def test_share_of_a_starting_worker_is_reserved_until_it_stalls(join_crawl):
    worker = join_crawl()
    join_crawl()
    assert len(add_entries(worker, *ONE_ENTRY_ON_TEN_HOSTS, max_hosts=50).hosts) == 5
    leases = wait_until(lambda: request_leases(worker, max_hosts=50).hosts, timeout_seconds=10)
    assert len(leases) == 5


@on_redis_and_kvrocks
def test_host_requested_by_name_is_released_and_reserved_for_the_requester(join_crawl):
    owner = join_crawl()
    requester = join_crawl()
    add_entries(owner, make_entry("a/1"), max_hosts=1)
    assert not request_leases(requester, host_names=["a"]).hosts
    assert request_leases(owner).hosts_to_release == ["a"]
    assert not release_host(owner, "a", 1, max_hosts=1, horizon_seconds=1.5).hosts
    (lease,) = request_leases(requester, host_names=["a"]).hosts
    assert lease.wait_seconds > 0 and not lease.is_taken_over


def compute_bit_indexes(keys, size):
    return {
        index * size.bits_per_slice + (a + index * b + index * index * c) % size.bits_per_slice
        for a, b, c in hash_keys(keys).tolist()
        for index in range(size.slice_count)
    }


def test_bloom_hashes_are_those_of_the_stored_format():
    assert hash_keys([0, -(2**63), 2**63 - 1]).tolist() == [
        [3884842018284, 1897880201862, 116256956928],
        [1239014344778, 3374747017880, 1677622509344],
        [728523166904, 4158333977090, 4055897032381],
    ]


@pytest.mark.parametrize("forget_done", [False, True])
def test_bloom_filter_sets_the_bits_that_the_hashes_define(redis, join_crawl, forget_done):
    backend = join_crawl(bloom_capacity=100, chunk_bits=1024, forget_done=forget_done)
    entries = make_entries(500)
    add_and_finish_entries(backend, entries)
    keys = get_keys(entries)
    for stage_number, stage_keys in enumerate([keys[:100], keys[100:300], keys[300:]], 1):
        set_bits = set()
        for key in redis.client.keys(f"*:bloom:{stage_number}:*"):
            start = int(key.rsplit(b":")[-1]) * 1024
            data = redis.client.get(key)
            assert len(data) <= 128
            set_bits |= {
                start + bit for bit in range(len(data) * 8) if data[bit // 8] & (128 >> bit % 8)
            }
        size = compute_stage_size(stage_number - 1, 100, REDIS_SCHEDULE)
        assert set_bits == compute_bit_indexes(stage_keys, size)
    absent_keys = list(range(3000))
    assert backend.filter_unseen(absent_keys) == absent_keys


@on_redis_and_kvrocks
def test_bloom_filter_contains_exactly_the_finished_urls(join_crawl):
    backend = join_crawl(bloom_capacity=1000, chunk_bits=10_000, forget_done=True)
    entries = make_entries(1500)
    add_entries(backend, *entries)
    request = LeaseRequest(refills={"a": 500}, max_hosts=1, entries_per_host=500)
    while leased := backend.sync_changes(ChangeBatch(), request).entries:
        finish_entries(backend, leased)
    assert backend.filter_unseen([*range(500), *get_keys(entries)]) == [*range(500)]


def test_bloom_filter_can_exceed_the_size_limit_of_a_string(redis, join_crawl):
    capacity = 145_000_000
    size = compute_stage_size(0, capacity, REDIS_SCHEDULE)
    assert size.slice_count * size.bits_per_slice > 2**32
    backend = join_crawl(bloom_capacity=capacity, forget_done=True)
    entries = make_entries(100)
    add_and_finish_entries(backend, entries)
    assert backend.filter_unseen([1, *get_keys(entries)]) == [1]
    keys = redis.client.keys("*:bloom:*")
    assert sum(map(redis.client.strlen, keys)) > 512 << 20
    assert sum(map(redis.client.bitcount, keys)) == 100 * size.slice_count


def test_bloom_false_positive_skips_no_url_without_forget_done(redis, join_crawl):
    backend = join_crawl()
    entry = make_entry("a/1")
    (key,) = redis.client.keys("*:bloom:*")
    redis.client.set(key, b"\xff" * redis.client.strlen(key))
    assert backend.filter_unseen([entry.key]) == [entry.key]
    assert add_entries(backend, entry).unfinished_count == 1
    assert join_crawl(forget_done=True).filter_unseen([1]) == []


@on_redis_and_kvrocks
def test_forget_done_deletes_the_row_but_the_url_stays_seen_and_can_be_requeued(join_crawl):
    backend = join_crawl(forget_done=True)
    (entry,) = add_entries(backend, make_entry("a/1"), max_hosts=1).entries
    finish_entries(backend, [entry])
    assert backend.find_entry(entry.key) is None
    assert add_entries(backend, entry).unfinished_count == 0
    response = backend.sync_changes(ChangeBatch(requeues=[entry]), LeaseRequest(refills={"a": 1}))
    assert response.entries == [entry]
    assert get_queue_sizes(backend) == [0, 1, 0, 0]


@on_redis_and_kvrocks
def test_url_added_in_the_sync_that_deletes_its_row_is_ignored(join_crawl):
    backend = join_crawl(forget_done=True)
    (entry,) = add_entries(backend, make_entry("a/1"), max_hosts=1).entries
    transition = Transition(entry.key, "a", Queue.DONE, Reason("stored"))
    response = commit_changes(backend, transitions=[transition], additions=[entry])
    assert response.unfinished_count == 0


@on_redis_and_kvrocks
def test_url_that_failed_before_is_counted_once_in_the_bloom_filter(join_crawl):
    backend = join_crawl()
    leased = add_entries(backend, make_entry("a/1"), max_hosts=1).entries
    finish_entries(backend, leased, Queue.ERROR, "dns")
    assert backend.requeue_errors() == 1
    finish_entries(backend, request_leases(backend, refills={"a": 1}).entries)
    assert get_queue_sizes(backend) == [0, 0, 1, 0]
    assert backend.get_bloom_stats()["count"] == 1


@on_redis_and_kvrocks
def test_additions_requeues_and_evictions_work_across_chunks(join_crawl):
    backend = join_crawl()
    entries = [make_entry(f"a/{number}", rank=number) for number in range(7000)]
    leased = add_entries(backend, *entries, max_hosts=1, entries_per_host=2500).entries
    finish_entries(backend, leased, Queue.ERROR, "dns: x")
    assert backend.requeue_errors(cause="dns") == 2500
    wait_until(lambda: commit_changes(backend, max_waiting=10).unfinished_count == 10)
    assert request_leases(backend, refills={"a": 99}).entries == entries[:10]


@on_redis_and_kvrocks
def test_many_hosts_are_leased_and_released_in_chunks(join_crawl):
    backend = join_crawl()
    entries = (make_entry(f"h{number % 600}/{number}") for number in range(9600))
    response = add_entries(backend, *entries, max_hosts=600, entries_per_host=16)
    assert len({entry.host for entry in response.entries}) == 600
    assert len(response.entries) < 9600
    updates = [HostUpdate(name, "", None, 0, True) for name in get_host_names(response)]
    commit_changes(backend, host_updates=updates, counters=Counter(pages=1))
    assert get_queue_sizes(backend) == [9600, 0, 0, 0]
    assert backend.get_counters()["pages"] == 1


def test_sync_that_exceeds_maxmemory_applies_fully_and_the_next_not_at_all(redis, join_crawl):
    backend = join_crawl()
    redis.client.config_set("maxmemory", redis.client.info("memory")["used_memory"] + 400_000)
    entries = make_entries(20_000)
    with pytest.raises(UserError, match="out of memory"):
        for start in range(0, len(entries), 500):
            add_entries(backend, *entries[start : start + 500])
    assert start and get_queue_sizes(backend) == [start, 0, 0, 0]
    redis.client.config_set("maxmemory", 0)
    assert len(backend.filter_unseen(get_keys(entries[: start + 500]))) == 500


def test_allkeys_eviction_policy_stops_a_worker(redis, join_crawl):
    redis.client.config_set("maxmemory-policy", "volatile-lru")
    backend = join_crawl()
    redis.client.config_set("maxmemory-policy", "allkeys-lru")
    with pytest.raises(UserError, match="noeviction"):
        join_crawl()
    with pytest.raises(UserError, match="noeviction"):
        wait_until(lambda: not request_leases(backend))


@on_redis_and_kvrocks
def test_newer_format_is_rejected(join_crawl, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(backend_module, "FORMAT_VERSION", 99)
        patch.setattr(connection_module, "FORMAT_VERSION", 99)
        join_crawl()
    with pytest.raises(UserError, match="format version 99"):
        join_crawl()


@pytest.mark.servers
@pytest.mark.parametrize("redis", [KvrocksServer], indirect=True)
def test_script_is_atomic_when_kvrocks_is_killed(redis, join_crawl):
    for iteration in range(8):
        backend = join_crawl()
        kill_timer = threading.Timer(0.1 + iteration / 37, redis.process.kill)
        kill_timer.start()
        with pytest.raises(BackendUnavailableError):
            for batch in itertools.count():
                urls = (f"h{number % 50}/{iteration}-{batch}-{number}" for number in range(1000))
                add_entries(backend, *map(make_entry, urls))
        kill_timer.join()
        redis.restart()
        with closing(RedisView(RedisConnection(redis.connect(), "portal"))) as view:
            row_count = sum(1 for _ in view.iter_entries(Queue.WAITING))
            assert row_count == view.get_counters()["waiting"]
            assert row_count % 1000 == 0
    assert row_count
