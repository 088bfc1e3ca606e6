"""The back end of an embedded crawl: one worker, one SQLite file and one Bloom filter file."""

import math
import sqlite3
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from searchengine import defaults
from searchengine.frontier.bloom.filter import SeenFilter
from searchengine.frontier.bloom.sizing import PYBLOOM_SCHEDULE, compute_filter_stats
from searchengine.frontier.contract import (
    EVICTED,
    SEED_BATCH_COUNTER,
    ChangeBatch,
    Entry,
    HostLease,
    HostUpdate,
    LeaseRequest,
    LeaseResponse,
    Transition,
)
from searchengine.frontier.sqlite.view import (
    BLOOM_CAPACITY_KEY,
    BLOOM_COUNT_KEY,
    BLOOM_NAME,
    ENTRY_COLUMNS,
    JOB_LOCK_NAME,
    REQUEUE_ASSIGNMENTS,
    SqliteView,
    build_json_cte,
)
from searchengine.system import disk
from searchengine.system.database import IN_JSON_ARRAY, Database

_REVISIT_BATCH_SIZE = 2000
# A Bloom filter that lags saves a lookup only with a hit. After this many consecutive misses, the
# rest of a batch is looked up in the rows alone.
_MAX_BLOOM_MISS_RUN = 50
_BLOOM_COUNT_INTERVAL_SECONDS = 1
_MIN_CLOCK_STEP_SECONDS = 0.05
_CLOCK_SAVE_INTERVAL_SECONDS = 5


class SqliteBackend(SqliteView):
    """Implements FrontierBackend for the one process that holds the job's lock.

    While the Bloom filter lags behind the rows, a key that it lacks costs one index lookup, so it
    can catch up, or be rebuilt, while the crawl runs.
    """

    lease_seconds = math.inf

    def __init__(
        self, job_directory: Path, *, bloom_capacity: int = defaults.BLOOM_CAPACITY
    ) -> None:
        self._get_attached_metadata: Callable[[], Mapping[str, str]] = dict
        self._wal_page_limit = 0
        self._bloom_count_recorded_at = -math.inf
        with ExitStack() as stack:
            stack.enter_context(disk.acquire_lock(job_directory / JOB_LOCK_NAME))
            super().__init__(job_directory, create=True)
            stack.callback(self._db.close)
            self._db.execute("PRAGMA cache_size = -32768")
            self._db.execute("PRAGMA temp_store = MEMORY")
            # Otherwise SQLite compiles a statement with `LIMIT ?` again each time that it runs.
            self._db.connection.setconfig(sqlite3.SQLITE_DBCONFIG_ENABLE_QPSG)
            with self._db.transaction():
                self._db.execute("UPDATE urls SET queue = 0 WHERE queue = 1")
                self._db.execute("UPDATE hosts SET lease = 2 WHERE lease = 1")
            self._last_row_id = self._get_last_row_id()
            self._clock = ClockStepCorrector(self._db)
            self._resize_wal()
            self._bloom = self._open_bloom(job_directory / BLOOM_NAME, bloom_capacity)
            self._recorded_bloom_count = self._bloom.row_count
            self._resources = stack.pop_all()

    def _open_bloom(self, path: Path, default_capacity: int) -> SeenFilter:
        if not self._last_row_id:  # A file would belong to a frontier that was deleted.
            path.unlink(missing_ok=True)
        capacity = self.get_metadata(BLOOM_CAPACITY_KEY).get(BLOOM_CAPACITY_KEY, default_capacity)
        bloom = SeenFilter(path, int(capacity), self._read_keys)
        self.set_metadata(
            {BLOOM_CAPACITY_KEY: str(bloom.capacity), BLOOM_COUNT_KEY: str(bloom.row_count)}
        )
        return bloom

    def _read_keys(self, row_ids: range) -> list[int]:
        source = "(SELECT key FROM urls WHERE id >= ? AND id < ? ORDER BY id)"
        return [key for (key,) in self._db.query_rows("key", source, row_ids.start, row_ids.stop)]

    def filter_unseen(self, keys: Sequence[int]) -> list[int]:
        if self._bloom.row_count == self._last_row_id:
            return self._bloom.drop_seen(keys)
        remaining = self._bloom.drop_seen(keys, _MAX_BLOOM_MISS_RUN)
        return super().filter_unseen(remaining) if remaining else []

    def has_seen(self, key: int) -> bool:
        return self._bloom.has_seen(key)

    def get_bloom_stats(self) -> dict[str, float]:
        return compute_filter_stats(self._bloom.row_count, self._bloom.capacity, PYBLOOM_SCHEDULE)

    def attach_metadata(self, get_metadata: Callable[[], Mapping[str, str]]) -> None:
        self._get_attached_metadata = get_metadata

    def sync_changes(self, changes: ChangeBatch, request: LeaseRequest) -> LeaseResponse:
        with self._db.transaction():
            self._clock.correct_due_times()
            self._record_bloom_count(_BLOOM_COUNT_INTERVAL_SECONDS)
            self._apply_changes(changes)
            if request.requeue_due_revisits:
                self._requeue_due_visits()
            response = self._grant_leases(request)
            response.unfinished_count, last_row_id, response.seed_batch_count = self._db.query_rows(
                "(SELECT sum(n) FROM queues WHERE queue < 2), (SELECT max(id) FROM urls),"
                f" coalesce((SELECT n FROM tallies WHERE name = '{SEED_BATCH_COUNTER}'), 0)",
                "(SELECT 1)",
            )[0]
        self._last_row_id = last_row_id or 0
        self._resize_wal()
        self._bloom.add_rows(self._last_row_id)
        return response

    def revoke_leases(self, host_names: Sequence[str]) -> None:
        """End the leases of a worker that died holding `host_names`, in one transaction.

        Their running URLs return to the waiting queue, and each host's next lease has
        `is_taken_over` set. A name that is not leased is ignored.
        """
        names = list(host_names)
        with self._db.transaction():
            self._requeue_running(names)
            self._db.execute(
                f"UPDATE hosts SET lease = 2 WHERE name {IN_JSON_ARRAY} AND +lease = 1", names
            )

    def _requeue_running(self, host_names: list[str]) -> None:
        self._db.execute(
            "UPDATE urls SET queue = 0"
            f" WHERE queue = 1 AND host IN (SELECT id FROM hosts WHERE name {IN_JSON_ARRAY})",
            host_names,
        )

    def _resize_wal(self) -> None:
        """Let the write-ahead log grow with the number of URLs.

        New keys are scattered over their index, so with a longer log more of them share each page
        that a checkpoint writes.
        """
        page_limit = min(max(self._last_row_id // 250_000 * 4000, 8000), 64_000)
        if page_limit != self._wal_page_limit:
            self._wal_page_limit = page_limit
            self._db.execute(f"PRAGMA wal_autocheckpoint = {page_limit}")
            self._db.execute(f"PRAGMA journal_size_limit = {2 * 4096 * page_limit}")

    def _apply_changes(self, changes: ChangeBatch) -> None:
        if changes.transitions:
            self._db.replace_rows("notes", list(self._get_attached_metadata().items()))
            self._apply_transitions({item.key: item for item in changes.transitions}.values())
        self._insert_entries(changes.additions)
        self._requeue_finished(changes.requeues)
        if changes.expedited_keys:
            self._db.execute(
                f"UPDATE visits SET due = min(due, ?) WHERE key {IN_JSON_ARRAY}",
                time.time(),
                changes.expedited_keys,
            )
        if changes.rank_boosts:
            self._db.execute(
                f"""{build_json_cte("key, amount")}
                UPDATE urls SET rank = rank - amount, queue = 0, reason = '' FROM new
                WHERE urls.key = new.key AND (+queue = 0 OR reason = '{EVICTED.encode()}')""",
                list(changes.rank_boosts.items()),
            )
        if changes.host_updates:
            self._update_hosts(changes.host_updates)
        if changes.max_waiting:
            self._evict_excess(changes.max_waiting)
        self._increment_counters(changes)

    def _apply_transitions(self, transitions: Collection[Transition]) -> None:
        # The visits are scheduled first, since only a running entry gets one.
        if visits := [(item.key, *item.next_visit) for item in transitions if item.next_visit]:
            cte = build_json_cte("key, seconds, rank, extra, history")
            self._db.execute(
                f"""{cte} INSERT INTO visits SELECT key, ? + seconds, 0, history FROM new
                WHERE (SELECT queue FROM urls WHERE urls.key = new.key) = 1 ON CONFLICT
                DO UPDATE SET due = excluded.due, called = 0, history = excluded.history""",
                visits,
                time.time(),
            )
            self._db.execute(
                f"""{cte} UPDATE urls SET rank = new.rank, extra = new.extra FROM new
                WHERE urls.key = new.key AND +urls.queue = 1""",
                visits,
            )
        self._db.execute(
            f"""{build_json_cte("key, queue, reason, tries, penalty")}
            UPDATE urls SET queue = new.queue, reason = new.reason, tries = new.tries,
            rank = rank + penalty FROM new WHERE urls.key = new.key AND +urls.queue = 1""",
            [
                (item.key, item.queue, item.reason.encode(), item.retry_count, item.rank_penalty)
                for item in transitions
            ],
        )

    def _update_hosts(self, updates: list[HostUpdate]) -> None:
        if released_names := [update.name for update in updates if update.release]:
            self._requeue_running(released_names)
        self._db.execute(
            f"""{build_json_cte("name, state, wait_seconds, release")}
            UPDATE hosts SET state = new.state, due = ? + wait_seconds, lease = NOT release,
                head = (SELECT min(rank) FROM urls WHERE host = hosts.id AND queue = 0)
            FROM new WHERE hosts.name = new.name""",
            [(item.name, item.state, item.wait_seconds, item.release) for item in updates],
            time.time(),
        )
        if robots := {item.name: item.robots for item in updates if item.robots is not None}:
            self._db.execute(
                "INSERT OR REPLACE INTO robots"
                " SELECT hosts.id, value FROM json_each(?) CROSS JOIN hosts ON name = key",
                robots,
            )

    def _evict_excess(self, max_waiting: int) -> None:
        is_evictable = "queue = 0 AND depth > 0 AND extra = ''"
        # The index is created on first use, so that crawls without a limit do not maintain it.
        self._db.execute(
            f"CREATE INDEX IF NOT EXISTS evictable_urls ON urls (rank) WHERE {is_evictable}"
        )
        self._db.execute(
            f"""UPDATE urls SET queue = 2, reason = '{EVICTED.encode()}' WHERE id IN (
                SELECT id FROM urls WHERE {is_evictable} ORDER BY rank DESC, id DESC
                LIMIT max(0, (SELECT n FROM queues WHERE queue = 0) - ?))""",
            max_waiting,
        )

    def _requeue_due_visits(self) -> None:
        source = "(SELECT key FROM visits WHERE called = 0 AND due <= ? ORDER BY due LIMIT ?)"
        rows = self._db.query_rows("key", source, time.time(), _REVISIT_BATCH_SIZE)
        if keys := [key for (key,) in rows]:
            self._db.execute(f"UPDATE visits SET called = 1 WHERE key {IN_JSON_ARRAY}", keys)
            self._db.execute(
                f"UPDATE urls SET {REQUEUE_ASSIGNMENTS} WHERE key {IN_JSON_ARRAY} AND +queue > 1",
                keys,
            )

    def _grant_leases(self, request: LeaseRequest) -> LeaseResponse:
        index, order = ("best_hosts", "head") if request.by_rank else ("due_hosts", "due")
        if request.by_rank:
            self._db.execute(
                "CREATE INDEX IF NOT EXISTS best_hosts ON hosts (head, due) WHERE ready"
            )
        now = time.time()
        due_rows = self._db.query_rows(
            "name",
            f"(SELECT name FROM hosts INDEXED BY {index} WHERE ready AND due <= ?"
            f" ORDER BY {order} LIMIT ?)",
            now + request.horizon_seconds,
            request.max_hosts + 1,
        )
        if request.host_names:
            self._add_hosts(request.host_names)
        names = request.host_names + [name for (name,) in due_rows[: request.max_hosts]]
        hosts = self._lease_hosts(names, now) if names else []
        entries = self._lease_entries(hosts, request)
        return LeaseResponse(hosts, entries, is_contended=len(due_rows) > request.max_hosts)

    def _lease_hosts(self, names: list[str], now: float) -> list[HostLease]:
        rows = self._db.query_rows(
            "name, state, coalesce(rules, ''), due, lease",
            f"hosts LEFT JOIN robots ON host = id WHERE name {IN_JSON_ARRAY} AND lease != 1",
            names,
        )
        self._db.execute(f"UPDATE hosts SET lease = 1 WHERE name {IN_JSON_ARRAY}", names)
        return [
            HostLease(name, state, robots, max(0.0, due - now), bool(lease))
            for name, state, robots, due, lease in rows
        ]

    def _lease_entries(self, new_hosts: list[HostLease], request: LeaseRequest) -> list[Entry]:
        counts = {host.name: request.entries_per_host for host in new_hosts} | request.refills
        # One query serves all hosts that get the same number of entries.
        names_by_count: dict[int, list[str]] = {}
        for name, count in counts.items():
            names_by_count.setdefault(count, []).append(name)
        source = """json_each(?) CROSS JOIN hosts ON name = value CROSS JOIN urls WHERE urls.id IN (
            SELECT id FROM urls WHERE host = hosts.id AND queue = 0 ORDER BY rank, id LIMIT ?)"""
        columns = f"rank, urls.id, {ENTRY_COLUMNS}"
        rows = [
            row
            for count, names in names_by_count.items()
            for row in sorted(self._db.query_rows(columns, source, names, count))
        ]
        if rows:
            row_ids = [row[1] for row in rows]
            self._db.execute(f"UPDATE urls SET queue = 1 WHERE id {IN_JSON_ARRAY}", row_ids)
        return [Entry._make(row[2:]) for row in rows]

    def _record_bloom_count(self, min_interval_seconds: float = 0) -> None:
        """Store the Bloom filter's key count in the metadata, for other processes to report."""
        now = time.monotonic()
        is_due = now - self._bloom_count_recorded_at >= min_interval_seconds
        if is_due and self._recorded_bloom_count != self._bloom.row_count:
            self._recorded_bloom_count = self._bloom.row_count
            self._bloom_count_recorded_at = now
            self._db.replace_rows("notes", [(BLOOM_COUNT_KEY, str(self._bloom.row_count))])

    def close(self) -> None:
        # Both writes are optional, and may fail on a full disk.
        with self._resources, suppress(OSError, sqlite3.OperationalError):
            self._bloom.save_file()
            self._record_bloom_count()


class ClockStepCorrector:
    """Shifts the stored due times, which are wall-clock times, when the system clock is stepped.

    While no worker runs, only a step backward can be distinguished from elapsed time.
    """

    def __init__(self, db: Database) -> None:
        self._db = db
        saved_time = float(db.query_value("SELECT value FROM notes WHERE name = 'clock'") or 0)
        # The wall-clock time minus the monotonic time.
        self._offset = max(saved_time, time.time()) - time.monotonic()
        self._saved_at = -math.inf

    def correct_due_times(self) -> None:
        """Apply any step since the previous call. Call it in a transaction, before using a time."""
        now, monotonic_now = time.time(), time.monotonic()
        step_seconds = now - monotonic_now - self._offset
        has_stepped = abs(step_seconds) > _MIN_CLOCK_STEP_SECONDS
        if has_stepped:
            self._db.execute("UPDATE hosts SET due = due + ?", step_seconds)
            self._db.execute("UPDATE visits SET due = due + ?", step_seconds)
        self._offset = now - monotonic_now
        if has_stepped or monotonic_now - self._saved_at >= _CLOCK_SAVE_INTERVAL_SECONDS:
            self._saved_at = monotonic_now
            self._db.execute("INSERT OR REPLACE INTO notes VALUES ('clock', ?)", repr(now))
