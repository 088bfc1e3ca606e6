"""A worker's access to a Redis frontier, and the allocation of document ids from Redis."""

import secrets
import time
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple
from urllib.parse import unquote_to_bytes

from searchengine import defaults
from searchengine.errors import UserError
from searchengine.frontier.bloom.sizing import REDIS_SCHEDULE, compute_stage_size
from searchengine.frontier.contract import (
    BackendUnavailableError,
    ChangeBatch,
    LeaseRequest,
    LeaseResponse,
    LeasesLostError,
)
from searchengine.frontier.redis import wire
from searchengine.frontier.redis.connection import FORMAT_VERSION, RedisConnection
from searchengine.frontier.redis.view import RedisView

_POLICY_CHECK_INTERVAL_SECONDS = 2
_MAX_URLS = 1 << 42
_FEED_BATCH_SIZE = 1000
_ID_BLOCK_SIZE = 500
# If an id is further ahead of Redis's clock than this, the clock was stepped back.
_MAX_ID_WAIT_SECONDS = 10


@dataclass(frozen=True, kw_only=True)
class RedisOptions:
    """The options of a shared crawl. Those of the worker that creates it apply to all workers."""

    bloom_capacity: int = defaults.BLOOM_CAPACITY
    # The size of each Redis string of the Bloom filter.
    chunk_bits: int = 1 << 27
    # A session expires this long after its last sync. Its leases are usable for 40% of that time.
    session_seconds: float = defaults.REDIS_LEASE_SECONDS

    def build_crawl_record(self) -> dict[str, object]:
        """Return the initial fields of the stored crawl record, which `crawl.lua` describes."""
        stage_count = (_MAX_URLS // self.bloom_capacity).bit_length() + 1
        sizes = (
            compute_stage_size(stage, self.bloom_capacity, REDIS_SCHEDULE)
            for stage in range(stage_count)
        )
        return {
            "version": FORMAT_VERSION,
            "shapes": [(size.capacity, size.slice_count, size.bits_per_slice) for size in sizes],
            "chunk_bits": self.chunk_bits,
            "session_seconds": self.session_seconds,
            "lease_seconds": self.session_seconds * 0.4,
        }


class FeedBatch(NamedTuple):
    name: str
    items: list[bytes]


class RedisBackend(RedisView):
    """Implements FrontierBackend for one of the workers that share a crawl.

    All of the worker's leases belong to one session, which each sync renews. Syncs have sequence
    numbers, so one whose reply was lost can be sent again, and is applied only once.
    """

    def __init__(
        self, connection: RedisConnection, options: RedisOptions, *, forget_done: bool = False
    ) -> None:
        super().__init__(connection)
        connection.check_eviction_policy()
        self._policy_checked_at = time.monotonic()
        self._session = _generate_id()
        # The session that replaces this one when it expires.
        self._next_session = _generate_id()
        self._sequence_number = 1
        # The batch of a sync that has had no reply yet, and its chunks that remain to be sent.
        self._unacknowledged_changes: ChangeBatch | None = None
        self._pending_chunks: deque[dict[str, Any]] = deque()
        # A batch that was applied although its sync raised LeasesLostError.
        self._applied_changes: ChangeBatch | None = None
        self._get_attached_metadata: Callable[[], Mapping[str, str]] = dict
        self.lease_seconds: float
        connection.crawl_id, self.lease_seconds = connection.run_operation(
            "join_crawl",
            id=_generate_id(),
            new_crawl=options.build_crawl_record(),
            session=self._session,
            forget_done=forget_done,
        )
        while connection.run_operation("allocate_bloom_chunk"):
            pass

    def has_seen(self, key: int) -> bool:
        # The answer would need a blocking round trip to Redis.
        return False

    def attach_metadata(self, get_metadata: Callable[[], Mapping[str, str]]) -> None:
        self._get_attached_metadata = get_metadata

    def sync_changes(self, changes: ChangeBatch, request: LeaseRequest) -> LeaseResponse:
        if time.monotonic() - self._policy_checked_at > _POLICY_CHECK_INTERVAL_SECONDS:
            self._connection.check_eviction_policy()
            self._policy_checked_at = time.monotonic()
        if self._unacknowledged_changes is None:
            new_changes = ChangeBatch() if changes is self._applied_changes else changes
            self._pending_chunks = deque(wire.encode_changes(new_changes))
        elif (
            changes is not self._unacknowledged_changes and changes != self._unacknowledged_changes
        ):
            raise UserError("cannot send new changes to Redis: the previous sync got no reply")
        self._unacknowledged_changes = changes
        while len(self._pending_chunks) > 1:
            self._send_next_chunk(None)
        reply = self._send_next_chunk(request)
        self._unacknowledged_changes = self._applied_changes = None
        self._epoch = reply["epoch"]
        return wire.decode_lease_response(reply["leases"])

    def _send_next_chunk(self, request: LeaseRequest | None) -> Any:
        chunk = self._pending_chunks[0]
        reply = self._connection.run_operation(
            "sync_changes",
            session=self._session,
            next_session=self._next_session,
            sequence_number=self._sequence_number,
            changes=chunk,
            lease_request=request and wire.LEASE_REQUEST_KEYS.encode(request),
            metadata=self._get_attached_metadata() if chunk.get("transitions") else None,
        )
        if reply.get("is_expired"):
            # The caller will send the same batch again, and its counters must not be added twice.
            if reply["is_applied"] and request:
                self._applied_changes = self._unacknowledged_changes
            self._unacknowledged_changes = None
            self._session = self._next_session
            self._next_session = _generate_id()
            self._sequence_number = 1
            has_restarted = reply["epoch"] not in (0, self._epoch)
            raise LeasesLostError("Redis has restarted" if has_restarted else "its session expired")
        self._sequence_number += 1
        self._pending_chunks.popleft()
        return reply

    def read_feed(self, key: str) -> FeedBatch:
        """Return a batch of the feed at `key`. All workers get it until one acknowledges it."""
        name, items = self._connection.run_operation(
            "read_feed", feed_key=key, limit=_FEED_BATCH_SIZE, batch_name=_generate_id()
        )
        return FeedBatch(name, list(map(unquote_to_bytes, items)))

    def acknowledge_feed_batch(self, batch: FeedBatch) -> None:
        """Delete `batch`, whose URLs are committed, unless Redis has restarted since the commit."""
        self._connection.run_operation(
            "acknowledge_feed_batch", batch_name=batch.name, epoch=self._epoch
        )

    def close(self) -> None:
        with suppress(UserError):
            self._connection.run_operation("leave_crawl", session=self._session)
        super().close()


def _generate_id() -> str:
    return secrets.token_hex(5)


@dataclass(eq=False)
class IdAllocator:
    """Allocates document ids from blocks that it reserves in Redis.

    While Redis is unavailable, a call blocks until `is_stopping` returns True.
    """

    connection: RedisConnection
    is_stopping: Callable[[], bool]
    _next_id: int = 0
    _block_end: int = 0

    def __call__(self, count: int, highest: int) -> int:
        """Return the first of `count` consecutive unused ids, which are all above `highest`."""
        if self._next_id <= highest or self._next_id + count > self._block_end:
            block_size = max(count, _ID_BLOCK_SIZE)
            self._next_id = self._reserve_block(block_size, highest)
            self._block_end = self._next_id + block_size
        self._next_id += count
        return self._next_id - count

    def _reserve_block(self, count: int, above: int) -> int:
        while True:
            try:
                first_id, wait_seconds = self.connection.run_operation(
                    "reserve_ids", count=count, above=above
                )
            except BackendUnavailableError:
                if self.is_stopping():
                    raise
                time.sleep(0.2)
            else:
                time.sleep(wait_seconds if 0 < wait_seconds < _MAX_ID_WAIT_SECONDS else 0)
                return int(first_id)
