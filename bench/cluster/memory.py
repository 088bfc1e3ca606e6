"""Redis memory per URL and per host, including the Bloom filter."""

from collections import Counter
from collections.abc import Iterator
from random import Random

import redis
from scrapy import Request, Spider
from scrapy_redis.dupefilter import RFPDupeFilter
from scrapy_redis.queue import PriorityQueue

from bench.harness.table import Table
from bench.harness.webs import ROBOTS_TXT
from searchengine.frontier.contract import (
    ChangeBatch,
    Entry,
    HostUpdate,
    LeaseRequest,
    Queue,
    Transition,
    compute_url_key,
)
from searchengine.frontier.host_state import HealthState, HostState
from searchengine.frontier.host_state_format import encode_host_state
from searchengine.frontier.redis.backend import RedisBackend, RedisOptions
from searchengine.frontier.redis.connection import RedisConnection
from searchengine.reasons import Reason

_URLS_PER_HOST = 1000


def generate_entries(count: int, urls_per_host: int = _URLS_PER_HOST) -> Iterator[Entry]:
    """Yield `count` entries whose URLs have 80 characters."""
    rng = Random(0)
    for number in range(count):
        host = f"www.site{number // urls_per_host:06d}.example"
        url = f"https://{host}/news/2025/{rng.getrandbits(136):034x}.html"
        yield Entry(compute_url_key(url), url, host, 3, 3, rng.getrandbits(63))


def _read_used_bytes(client: redis.Redis) -> int:
    """Return the memory that the server uses, without its log and client buffers."""
    info = client.info("memory")
    return info["used_memory"] - info["mem_not_counted_for_evict"] - info["mem_clients_normal"]


def _finish_all_entries(backend: RedisBackend) -> None:
    health = HealthState(served_origins={"https://www.site000000.example": "192.0.2.1"})
    state = encode_host_state(HostState(health=health))
    request = LeaseRequest(max_hosts=500, entries_per_host=4)
    response = backend.sync_changes(ChangeBatch(), request)
    while response.entries:
        transitions = [
            Transition(entry.key, entry.host, Queue.DONE, Reason("stored"))
            for entry in response.entries
        ]
        updates = [HostUpdate(host.name, state, ROBOTS_TXT, 0, True) for host in response.hosts]
        changes = ChangeBatch(transitions=transitions, host_updates=updates)
        response = backend.sync_changes(changes, request)


def _measure_searchengine(
    client: redis.Redis,
    count: int,
    *,
    urls_per_host: int = _URLS_PER_HOST,
    forget_done: bool = False,
) -> tuple[float, float]:
    """Return the bytes per URL while all `count` URLs wait, and when all are done."""
    client.flushall()
    initial_bytes = _read_used_bytes(client)
    options = RedisOptions(bloom_capacity=count * 21 // 20, session_seconds=600)
    backend = RedisBackend(RedisConnection(client, "portal"), options, forget_done=forget_done)
    entries = list(generate_entries(count, urls_per_host))
    counters = Counter(
        f"{prefix} {entry.host}" for entry in entries for prefix in ("host", "domain", "hosts")
    )
    backend.add_changes(ChangeBatch(additions=entries, keyed_counters=counters))
    waiting_bytes = _read_used_bytes(client) - initial_bytes
    _finish_all_entries(backend)
    return waiting_bytes / count, (_read_used_bytes(client) - initial_bytes) / count


def _measure_scrapy_redis(client: redis.Redis, count: int) -> tuple[float, float]:
    """Return the same values as `_measure_searchengine`, for scrapy-redis's queue and filter."""
    client.flushall()
    initial_bytes = _read_used_bytes(client)
    queue = PriorityQueue(client, Spider("stock"), "queue")
    dupefilter = RFPDupeFilter(client, "seen")
    for entry in generate_entries(count):
        request = Request(entry.url, meta={"depth": entry.depth})
        dupefilter.request_seen(request)
        queue.push(request)
    waiting_bytes = _read_used_bytes(client) - initial_bytes
    queue.clear()
    return waiting_bytes / count, (_read_used_bytes(client) - initial_bytes) / count


def print_report(client: redis.Redis, count: int) -> None:
    print(f"\n{__doc__} {count:,} URLs of 80 characters, {_URLS_PER_HOST:,} per host.\n")
    table = Table("Bytes per", "Waiting", "Done", label_width=36)

    def print_row(label: str, sizes: tuple[float, float]) -> None:
        table.print_row(label, *(f"{size:,.0f}" for size in sizes))

    print_row("URL", _measure_searchengine(client, count))
    print_row("URL, with REDIS_FORGET_DONE", _measure_searchengine(client, count, forget_done=True))
    print_row("host with one URL", _measure_searchengine(client, count // 10, urls_per_host=1))
    print_row("URL in scrapy-redis (a tenth as many)", _measure_scrapy_redis(client, count // 10))
