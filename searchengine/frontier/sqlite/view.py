"""Access to a SQLite frontier from any process, whether or not a worker is running."""

import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

from searchengine import defaults
from searchengine.errors import Damaged, InvalidInputError
from searchengine.frontier.bloom.sizing import (
    PYBLOOM_SCHEDULE,
    REDIS_SCHEDULE,
    compute_filter_stats,
)
from searchengine.frontier.contract import (
    ChangeBatch,
    Entry,
    HostSummary,
    Queue,
    RevisitCounts,
    StoredEntry,
)
from searchengine.frontier.migrations import migrate_reason_to_version_2
from searchengine.reasons import Reason
from searchengine.system.database import IN_JSON_ARRAY, Database, DatabaseFormat, build_json_columns

FRONTIER_NAME = "frontier.sqlite"
BLOOM_NAME = "seen.bloom"
JOB_LOCK_NAME = "job.lock"
# The metadata keys of the Bloom filter's first-stage capacity, and of the number of its keys.
BLOOM_CAPACITY_KEY = "bloom"
BLOOM_COUNT_KEY = "bloom/count"
# The fields of an Entry, from a join of `urls` and `hosts`.
ENTRY_COLUMNS = (
    "urls.key, iif(secure, 'https://', 'http://') || name || tail, name, depth, rank,"
    " urls.parent, extra, tries, ifnull((SELECT history FROM visits WHERE key = urls.key), '')"
)
# The assignments that requeue a row of `urls`.
REQUEUE_ASSIGNMENTS = "queue = 0, tries = 0, reason = ''"

_HTTP_PREFIX_LENGTH = len("http://")
_REQUEUE_BATCH_SIZE = 20_000
_LIST_BATCH_SIZE = 2000
_SCAN_BATCH_SIZE = 200_000
# Its parameters are the host twice and then the cause twice. NULL matches any.
_HOST_AND_CAUSE_FILTER = """(? IS NULL OR host = (SELECT id FROM hosts WHERE name = ?))
    AND (? IS NULL OR instr(replace(reason, char(9), ':') || ':', ? || ':') = 1)"""
# The longest that SQLite's busy handler sleeps between two attempts to get a lock.
_BUSY_POLL_SECONDS = 0.1
_HOST_SUMMARY_COLUMNS = "name, waiting, errors, due, lease = 1, state"

# The schedule of a continuous crawl. `called` is 0 until the URL is requeued for the visit, and
# then 1. It is _CANCELLED in a row that only keeps the URL's history.
_CANCELLED = 2
_VISITS_SCHEMA = (
    "CREATE TABLE IF NOT EXISTS visits "
    "(key INTEGER PRIMARY KEY, due REAL, called INTEGER, history TEXT)",
    "CREATE INDEX IF NOT EXISTS due_visits ON visits (called, due)",
    """CREATE TRIGGER IF NOT EXISTS visit_added AFTER INSERT ON visits BEGIN
        INSERT INTO counters VALUES ('scheduled', 1) ON CONFLICT DO UPDATE SET n = n + 1;
    END""",
)


def _migrate_to_version_2(db: Database) -> None:
    db.connection.create_function("migrated", 1, migrate_reason_to_version_2, deterministic=True)
    db.execute("UPDATE urls SET reason = migrated(reason) WHERE queue = 2 AND instr(reason, ' ')")


def _migrate_to_version_3(db: Database) -> None:
    for statement in _VISITS_SCHEMA:
        db.execute(statement)


_SCHEMA = ";".join([files(__package__).joinpath("schema.sql").read_text(), *_VISITS_SCHEMA])
FORMAT = DatabaseFormat(_SCHEMA, [_migrate_to_version_2, _migrate_to_version_3])


class SqliteView:
    """Implements FrontierView on the database in `job_directory`."""

    def __init__(self, job_directory: Path, *, create: bool = False) -> None:
        path = job_directory / FRONTIER_NAME
        if not create and not path.exists():
            raise InvalidInputError(
                f"there is no crawl in {job_directory}; give its directory with -s JOBDIR"
            )
        try:
            self._db = Database(
                path, FORMAT, lock_path=job_directory / JOB_LOCK_NAME, create=create
            )
        except Damaged as error:
            raise Damaged(
                f"{error}; run searchengine verify --rebuild, or delete {job_directory} and run the"
                " crawl again. The stored pages are safe"
            ) from error

    def filter_unseen(self, keys: Sequence[int]) -> list[int]:
        source = "json_each(?) CROSS JOIN urls ON urls.key = value"
        seen_keys = {key for (key,) in self._db.query_rows("value", source, list(keys))}
        return [key for key in keys if key not in seen_keys] if seen_keys else list(keys)

    def get_keyed_counters(self, names: Sequence[str]) -> dict[str, int]:
        source = "json_each(?) CROSS JOIN tallies ON name = value"
        return dict(self._db.query_rows("name, n", source, list(names)))

    def iter_keyed_counters(self, prefix: str) -> Iterator[tuple[str, int]]:
        source = "(SELECT * FROM tallies WHERE name > ? AND name < ? AND n ORDER BY name LIMIT ?)"
        last_name = prefix
        upper_bound = prefix + "\U0010ffff"
        while rows := self._db.query_rows(
            "name, n", source, last_name, upper_bound, _LIST_BATCH_SIZE
        ):
            yield from map(tuple, rows)
            last_name = rows[-1][0]

    def delete_keyed_counters(self, names: Sequence[str]) -> None:
        self._db.execute(f"DELETE FROM tallies WHERE name {IN_JSON_ARRAY}", list(names))

    def exclude_entries(self, reasons: Mapping[int, Reason]) -> None:
        with self._db.transaction():
            self._db.execute(
                f"UPDATE visits SET due = NULL, called = {_CANCELLED} WHERE key {IN_JSON_ARRAY}",
                list(reasons),
            )
            self._db.execute(
                f"""{build_json_cte("key, reason")}
                UPDATE urls SET queue = 2, tries = 0, reason = new.reason FROM new
                WHERE urls.key = new.key""",
                [(key, reason.encode()) for key, reason in reasons.items()],
            )

    def add_changes(self, changes: ChangeBatch) -> None:
        with self._db.transaction():
            self._insert_entries(changes.additions)
            self._requeue_finished(changes.requeues)
            self._increment_counters(changes)

    def _requeue_finished(self, entries: list[Entry]) -> None:
        for entry in entries:
            self._db.execute(
                f"UPDATE urls SET {REQUEUE_ASSIGNMENTS}, extra = ? WHERE key = ? AND queue > 1",
                entry.extra,
                entry.key,
            )

    def _insert_entries(self, entries: list[Entry]) -> None:
        if not entries:
            return
        host_ids = self._assign_host_ids(list(dict.fromkeys([entry.host for entry in entries])))
        columns = ("key", "host", "secure", "tail", "depth", "rank", "parent", "extra")
        cells: list[object] = []
        for key, url, host, depth, rank, parent_key, extra, _, _ in entries:
            secure = 1 if url[4] == "s" else 0
            tail = url[_HTTP_PREFIX_LENGTH + secure + len(host) :]
            cells += (key, host_ids[host], secure, tail, depth, rank, parent_key, extra)
        inserted_count = self._db.insert_new_rows("urls", columns, cells)
        # These counts are updated in bulk, since a trigger would run once for each row.
        self._db.execute(
            """UPDATE hosts
            SET waiting = waiting + n, head = min(coalesce(head, min_rank), min_rank)
            FROM (
                SELECT host, count(*) AS n, min(rank) AS min_rank FROM urls NOT INDEXED
                WHERE id > (SELECT max(id) FROM urls) - ? GROUP BY host
            ) WHERE id = host""",
            inserted_count,
        )
        self._db.execute("UPDATE queues SET n = n + ? WHERE queue = 0", inserted_count)

    def _assign_host_ids(self, names: list[str]) -> dict[str, int]:
        """Return the id of each of the distinct `names`, after adding the hosts that are new."""
        source = "json_each(?) CROSS JOIN hosts ON name = value"
        host_ids = dict(self._db.query_rows("name, hosts.id", source, names))
        if new_names := [name for name in names if name not in host_ids]:
            self._add_hosts(new_names)
            host_ids.update(self._db.query_rows("name, hosts.id", source, new_names))
        return host_ids

    def _add_hosts(self, names: list[str]) -> None:
        sql = "INSERT OR IGNORE INTO hosts (name, due) SELECT value, ? FROM json_each(?)"
        self._db.execute(sql, time.time(), names)

    def _increment_counters(self, changes: ChangeBatch) -> None:
        for table, amounts in (("tallies", changes.keyed_counters), ("counters", changes.counters)):
            if amounts:
                self._db.execute(
                    f"INSERT INTO {table} SELECT key, value FROM json_each(?) WHERE true"
                    " ON CONFLICT DO UPDATE SET n = n + excluded.n",
                    dict(amounts),
                )

    def get_counters(self) -> dict[str, int]:
        rows = self._db.query_rows("queue, n", "queues")
        queue_sizes = {Queue(queue).name.lower(): size for queue, size in rows}
        host_count = self._db.query_value("SELECT max(id) FROM hosts") or 0
        counters = dict(self._db.query_rows("name, n", "counters WHERE n"))
        return {**counters, **queue_sizes, "hosts": host_count}

    def get_metadata(self, prefix: str) -> dict[str, str]:
        source = "notes WHERE name BETWEEN ? AND ?"
        return dict(self._db.query_rows("name, value", source, prefix, prefix + "\U0010ffff"))

    def set_metadata(self, metadata: Mapping[str, str | None], *, overwrite: bool = True) -> None:
        with self._db.transaction():
            self._db.execute(
                f"INSERT OR {'REPLACE' if overwrite else 'IGNORE'} INTO notes"
                " SELECT key, value FROM json_each(?) WHERE value IS NOT NULL",
                dict(metadata),
            )
            if deleted_keys := [key for key, value in metadata.items() if value is None]:
                self._db.execute(f"DELETE FROM notes WHERE name {IN_JSON_ARRAY}", deleted_keys)

    def find_entry(self, key: int) -> StoredEntry | None:
        return next(iter(self._read_entries("WHERE key = ?", key)), None)

    def list_recent_errors(self, limit: int) -> list[StoredEntry]:
        return self._read_entries("WHERE queue = 3 ORDER BY id DESC LIMIT ?", limit)

    def iter_entries(
        self, queue: Queue, *, host: str | None = None, cause: str | None = None
    ) -> Iterator[StoredEntry]:
        last_row_id = self._get_last_row_id()
        cursor = 0
        while cursor < last_row_id:
            # Only errors have an index by id. Other queues are scanned in ranges, to bound a read.
            max_id = last_row_id if queue == Queue.ERROR else cursor + _SCAN_BATCH_SIZE
            ids = self._find_row_ids(queue, host, cause, (cursor, max_id), _LIST_BATCH_SIZE)
            yield from self._read_entries(f"WHERE id {IN_JSON_ARRAY}", ids) if ids else ()
            cursor = ids[-1] if len(ids) == _LIST_BATCH_SIZE else max_id

    def _find_row_ids(
        self,
        queue: Queue,
        host: str | None,
        cause: str | None,
        id_range: tuple[int, int],
        limit: int,
    ) -> list[int]:
        """Return the first `limit` matching row ids in `id_range`, which excludes its start."""
        source = f"""(SELECT id FROM urls WHERE queue = {queue:d} AND {_HOST_AND_CAUSE_FILTER}
            AND id > ? AND id <= ? ORDER BY id LIMIT ?)"""
        rows = self._db.query_rows("id", source, host, host, cause, cause, *id_range, limit)
        return [row_id for (row_id,) in rows]

    def get_robots_rules(self, host: str) -> str:
        sql = "SELECT rules FROM robots WHERE host = (SELECT id FROM hosts WHERE name = ?)"
        return str(self._db.query_value(sql, host) or "")

    def _read_entries(self, clause: str, parameter: object) -> list[StoredEntry]:
        source = f"(SELECT * FROM urls {clause}) AS urls CROSS JOIN hosts ON hosts.id = host"
        columns = (
            f"{ENTRY_COLUMNS}, queue, reason, (SELECT due FROM visits WHERE key = urls.key) - ?"
        )
        rows = self._db.query_rows(columns, source, time.time(), parameter)
        return [
            StoredEntry(Entry(*entry), Queue(queue), Reason.decode(reason), due_in_seconds)
            for *entry, queue, reason, due_in_seconds in rows
        ]

    def count_revisits(self, overdue_seconds: float) -> RevisitCounts:
        due_count = "(SELECT count(*) FROM visits WHERE called IN (0, 1) AND due <= ?)"
        sql = f"""SELECT ifnull((SELECT n FROM counters WHERE name = 'scheduled'), 0)
            - (SELECT count(*) FROM visits WHERE called = {_CANCELLED}), {due_count}, {due_count}"""
        now = time.time()
        return RevisitCounts(*self._db.execute(sql, now, now - overdue_seconds).fetchall()[0])

    def find_host(self, name: str) -> HostSummary | None:
        rows = self._db.query_rows(_HOST_SUMMARY_COLUMNS, "hosts WHERE name = ?", name)
        return _build_host_summary(rows[0]) if rows else None

    def list_top_hosts(self, limit: int) -> list[HostSummary]:
        sources = (
            "(SELECT * FROM hosts WHERE waiting OR lease = 1 ORDER BY waiting DESC LIMIT ?)",
            "(SELECT * FROM hosts WHERE errors ORDER BY errors DESC LIMIT ?)",
        )
        summaries = {
            row[0]: _build_host_summary(row)
            for source in sources
            for row in self._db.query_rows(_HOST_SUMMARY_COLUMNS, source, limit)
        }
        return list(summaries.values())

    def requeue_errors(self, *, host: str | None = None, cause: str | None = None) -> int:
        requeued_count = 0
        cursor = 0
        while ids := self._find_row_ids(
            Queue.ERROR, host, cause, (cursor, sys.maxsize), _REQUEUE_BATCH_SIZE
        ):
            # The pause between batches lets a running worker get the write lock.
            time.sleep(_BUSY_POLL_SECONDS if cursor else 0)
            requeued_count += self._db.execute(
                f"UPDATE urls SET {REQUEUE_ASSIGNMENTS} WHERE id {IN_JSON_ARRAY} AND +queue = 3",
                ids,
            ).rowcount
            cursor = ids[-1]
        return requeued_count

    def shorten_host_wait(self, host: str, wait_seconds: float) -> None:
        self._db.execute(
            "UPDATE hosts SET due = min(due, ?) WHERE name = ?", time.time() + wait_seconds, host
        )

    def get_bloom_stats(self) -> dict[str, float]:
        metadata = self.get_metadata(BLOOM_CAPACITY_KEY)
        capacity = int(metadata.get(BLOOM_CAPACITY_KEY, defaults.BLOOM_CAPACITY))
        if BLOOM_COUNT_KEY in metadata:
            return compute_filter_stats(int(metadata[BLOOM_COUNT_KEY]), capacity, PYBLOOM_SCHEDULE)
        # The job's filter is still in format 1, or the job was converted from Redis.
        return compute_filter_stats(self._get_last_row_id(), capacity, REDIS_SCHEDULE)

    def _get_last_row_id(self) -> int:
        return self._db.query_value("SELECT max(id) FROM urls") or 0

    def close(self) -> None:
        self._db.close()


def build_json_cte(columns: str) -> str:
    """Return a WITH clause that reads a JSON parameter as the table `new`, with `columns`."""
    values = build_json_columns(columns.count(",") + 1)
    return f"WITH new ({columns}) AS MATERIALIZED (SELECT {values} FROM json_each(?))"


def _build_host_summary(row: list[Any]) -> HostSummary:
    name, waiting_count, error_count, due, is_leased, state = row
    wait_seconds = max(0.0, due - time.time())
    return HostSummary(name, waiting_count, error_count, wait_seconds, bool(is_leased), state)
