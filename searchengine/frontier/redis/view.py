"""Access to a Redis frontier from any process."""

import uuid
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from searchengine.errors import InvalidInputError
from searchengine.frontier.bloom.sizing import REDIS_SCHEDULE, compute_filter_stats
from searchengine.frontier.contract import (
    ChangeBatch,
    HostSummary,
    Queue,
    RevisitCounts,
    StoredEntry,
)
from searchengine.frontier.redis import wire
from searchengine.frontier.redis.connection import CrawlMissingError, RedisConnection
from searchengine.reasons import Reason

_BACKEND_COUNTERS = (*(queue.name.lower() for queue in Queue), "hosts")


class RedisView:
    """Implements FrontierView with the operations of the Lua script."""

    def __init__(self, connection: RedisConnection) -> None:
        self._connection = connection
        # Only a worker has these: its session, and the epoch of its latest commit.
        self._session: str | None = None
        self._epoch: int | None = None
        # The batch of an interrupted `add_changes`, and the token that makes its retry idempotent.
        self._pending_addition: tuple[ChangeBatch, str] | None = None

    @classmethod
    def open_existing(cls, connection: RedisConnection) -> RedisView:
        try:
            connection.run_operation("get_crawl_id")
        except CrawlMissingError:
            connection.close()
            raise InvalidInputError(
                f"there is no crawl named {connection.name!r} in Redis at {connection.address}"
            ) from None
        return cls(connection)

    def filter_unseen(self, keys: Sequence[int]) -> list[int]:
        return [
            chunk[index]
            for chunk in wire.iter_chunks(keys)
            for index in self._connection.run_operation(
                "filter_unseen",
                hashes=wire.encode_bloom_hashes(chunk),
                keys=list(map(wire.encode_key, chunk)),
                session=self._session,
            )
        ]

    def get_keyed_counters(self, names: Sequence[str]) -> dict[str, int]:
        counts = [
            int(count)
            for chunk in wire.iter_chunks(names)
            for count in self._connection.run_operation("get_keyed_counters", names=chunk)
        ]
        return {name: count for name, count in zip(names, counts, strict=True) if count}

    def iter_keyed_counters(self, prefix: str) -> Iterator[tuple[str, int]]:
        for rows in self._iter_batch_results("scan_keyed_counters", prefix=prefix):
            yield from ((name, int(count)) for name, count in rows)

    def delete_keyed_counters(self, names: Sequence[str]) -> None:
        for chunk in wire.iter_chunks(names):
            self._connection.run_operation("delete_keyed_counters", names=chunk)

    def exclude_entries(self, reasons: Mapping[int, Reason]) -> None:
        pairs = [(wire.encode_key(key), reason.encode()) for key, reason in reasons.items()]
        for chunk in wire.iter_chunks(pairs):
            self._connection.run_operation("exclude_entries", reasons=chunk)

    def add_changes(self, changes: ChangeBatch) -> None:
        if not self._pending_addition or self._pending_addition[0] != changes:
            self._pending_addition = changes, uuid.uuid4().hex
        for index, chunk in enumerate(wire.encode_changes(changes)):
            self._connection.run_operation(
                "add_changes", changes=chunk, token=f"{self._pending_addition[1]}-{index}"
            )
        self._pending_addition = None

    def get_counters(self) -> dict[str, int]:
        fields = list(self._connection.run_operation("get_counters"))
        counts = zip(fields[::2], map(int, fields[1::2]), strict=True)
        return dict.fromkeys(_BACKEND_COUNTERS, 0) | {
            name: count for name, count in counts if count
        }

    def count_revisits(self, overdue_seconds: float) -> RevisitCounts:
        return RevisitCounts(
            *self._connection.run_operation("count_revisits", overdue_seconds=overdue_seconds)
        )

    def get_metadata(self, prefix: str) -> dict[str, str]:
        return dict(self._connection.run_operation("get_metadata", prefix=prefix))

    def set_metadata(self, metadata: Mapping[str, str | None], *, overwrite: bool = True) -> None:
        """Write `metadata`, unless this is a worker and Redis has restarted since its last sync.

        A worker's metadata describes its commits, which the restart may have lost.
        """
        self._connection.run_operation(
            "set_metadata", metadata=dict(metadata), overwrite=overwrite, epoch=self._epoch
        )

    def find_entry(self, key: int) -> StoredEntry | None:
        rows = self._connection.run_operation("find_entry", key=wire.encode_key(key))
        return wire.decode_stored_entry(rows[0]) if rows else None

    def list_recent_errors(self, limit: int) -> list[StoredEntry]:
        rows = self._connection.run_operation("list_recent_errors", limit=limit)
        return list(map(wire.decode_stored_entry, rows))

    def iter_entries(
        self, queue: Queue | None, *, host: str | None = None, cause: str | None = None
    ) -> Iterator[StoredEntry]:
        """Yield the matching entries. A `queue` of None matches all, and misses none that moves."""
        for rows in self._iter_batch_results("scan_entries", queue=queue, host=host, cause=cause):
            yield from map(wire.decode_stored_entry, rows)

    def _iter_batch_results(self, operation: str, **arguments: object) -> Iterator[Any]:
        """Run `operation` until it returns False as its cursor, and yield each batch's result."""
        cursor = None
        while cursor is not False:
            result, cursor = self._connection.run_operation(operation, cursor=cursor, **arguments)
            yield result

    def get_robots_rules(self, host: str) -> str:
        return str(self._connection.run_operation("get_robots_rules", name=host))

    def find_host(self, name: str) -> HostSummary | None:
        rows = self._connection.run_operation("find_host", name=name)
        return HostSummary(*rows[0]) if rows else None

    def list_top_hosts(self, limit: int) -> list[HostSummary]:
        rows = self._connection.run_operation("list_top_hosts", limit=limit)
        return list({row[0]: HostSummary(*row) for row in rows}.values())

    def requeue_errors(self, *, host: str | None = None, cause: str | None = None) -> int:
        return sum(map(int, self._iter_batch_results("requeue_errors", host=host, cause=cause)))

    def shorten_host_wait(self, host: str, wait_seconds: float) -> None:
        self._connection.run_operation("shorten_host_wait", name=host, wait_seconds=wait_seconds)

    def get_bloom_stats(self) -> dict[str, float]:
        count, capacity = self._connection.run_operation("get_bloom_size")
        return compute_filter_stats(count, capacity, REDIS_SCHEDULE)

    def close(self) -> None:
        self._connection.close()
