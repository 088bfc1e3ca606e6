"""Copies a job into a new SQLite frontier, for a backup or to replace one that is inconsistent."""

import sqlite3
import time
from collections import Counter
from collections.abc import Iterable
from contextlib import closing, suppress
from itertools import batched
from pathlib import Path
from typing import Any

from searchengine.frontier.contract import ChangeBatch, Entry, FrontierView, Queue, StoredEntry
from searchengine.frontier.sqlite.view import (
    BLOOM_COUNT_KEY,
    BLOOM_NAME,
    ENTRY_COLUMNS,
    FRONTIER_NAME,
    JOB_LOCK_NAME,
    SqliteView,
    build_json_cte,
)
from searchengine.system import disk
from searchengine.system.database import connect_database, quarantine_database

# Set once the job has admitted its seeds. If it is missing, they are added again.
SEEDED_METADATA_KEY = "seeded"

_BATCH_SIZE = 2000
_INCONSISTENCY_COUNT_SQL = """SELECT (
    SELECT count(*) FROM queues
    LEFT JOIN (SELECT queue, count(*) AS actual FROM urls GROUP BY queue)
    USING (queue) WHERE n != ifnull(actual, 0)
) + (
    SELECT count(*) FROM hosts
    WHERE waiting != (SELECT count(*) FROM urls WHERE host = hosts.id AND queue = 0)
)"""
# The primary result codes that a file's content causes, unlike a full disk or a lock.
_CORRUPTION_CODES = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)


class FrontierImporter(SqliteView):
    """Writes to a frontier that no worker has open, and creates it if it does not exist."""

    def __init__(self, job_directory: Path) -> None:
        super().__init__(job_directory, create=True)

    def import_entries(self, entries: Iterable[StoredEntry]) -> None:
        """Add `entries` with their queues and next visits. One whose key exists is ignored."""
        for batch in batched(entries, _BATCH_SIZE, strict=False):
            by_key = {stored.entry.key: stored for stored in batch}
            unseen = [by_key[key] for key in self.filter_unseen(list(by_key))]
            now = time.time()
            with self._db.transaction():
                self._insert_entries([stored.entry for stored in unseen])
                self._db.execute(
                    f"""{build_json_cte("key, queue, reason, tries")}
                    UPDATE urls SET queue = new.queue, reason = new.reason, tries = new.tries
                    FROM new WHERE urls.key = new.key""",
                    [
                        (entry.key, queue, reason.encode(), entry.retry_count)
                        for entry, queue, reason, _ in unseen
                    ],
                )
                self._db.replace_rows(
                    "visits",
                    [
                        (entry.key, now + due_in_seconds, queue < Queue.DONE, entry.history)
                        for entry, queue, _, due_in_seconds in unseen
                        if due_in_seconds is not None
                    ],
                )

    def import_hosts(self, source: FrontierView) -> None:
        """Copy from `source` the state, due time and robots.txt rules of each imported host."""
        sql = "(SELECT id, name FROM hosts WHERE id > ? ORDER BY id LIMIT ?)"
        last_id = 0
        while rows := self._db.query_rows("id, name", sql, last_id, _BATCH_SIZE):
            last_id = rows[-1][0]
            with self._db.transaction():
                for host_id, name in rows:
                    if host := source.find_host(name):
                        self._db.execute(
                            "UPDATE hosts SET state = ?, due = ?, lease = ? WHERE id = ?",
                            host.state,
                            time.time() + host.wait_seconds,
                            host.is_leased,
                            host_id,
                        )
                    if rules := source.get_robots_rules(name):
                        self._db.replace_rows("robots", [(host_id, rules)])

    def release_entries(self) -> None:
        # Running entries go back to the waiting queue.
        self._db.execute("UPDATE urls SET queue = 0 WHERE queue = 1")


def rebuild_frontier(job_directory: Path) -> bool:
    """Replace the frontier in `job_directory` if it is inconsistent, and return whether it was.

    The new one has whatever is readable of the old one's metadata, seeds and scope. Since that
    includes the job's id, the next crawl reads the stored pages from the corpus and fetches only
    the others.
    """
    path = job_directory / FRONTIER_NAME
    with disk.acquire_lock(job_directory / JOB_LOCK_NAME):
        if _is_consistent(path):
            return False
        staging_directory = job_directory / "rebuilding"
        staging_directory.mkdir(exist_ok=True)
        for stale_path in staging_directory.iterdir():
            stale_path.unlink()
        with closing(FrontierImporter(staging_directory)) as importer:
            _import_readable_rows(path, importer)
        (job_directory / BLOOM_NAME).unlink(missing_ok=True)
        quarantine_database(path)
        (staging_directory / FRONTIER_NAME).replace(path)
        staging_directory.rmdir()
        disk.fsync_path(job_directory)
    return True


def _is_consistent(path: Path) -> bool:
    """Return whether the frontier at `path` is intact, and its counts match its rows."""
    try:
        with closing(connect_database(path)) as connection:
            is_intact = connection.execute("PRAGMA integrity_check(1)").fetchone() == ("ok",)
            return is_intact and not connection.execute(_INCONSISTENCY_COUNT_SQL).fetchone()[0]
    except sqlite3.DatabaseError as error:
        if error.sqlite_errorcode & 0xFF in _CORRUPTION_CODES:
            return False
        raise


def _import_readable_rows(path: Path, importer: FrontierImporter) -> None:
    """Copy the metadata, scope and seeds of the frontier at `path`, up to any corrupt page."""
    with closing(connect_database(path)) as connection:

        def iter_rows(sql: str) -> Iterable[tuple[Any, ...]]:
            with suppress(sqlite3.DatabaseError):
                # Otherwise SQLite rejects a file that is shorter than its header says.
                connection.execute("PRAGMA writable_schema = ON")
                yield from connection.execute(sql)

        metadata = dict(iter_rows("SELECT name, value FROM notes"))
        metadata.pop(SEEDED_METADATA_KEY, None)
        importer.set_metadata({**metadata, BLOOM_COUNT_KEY: "0"})
        # The budget counters are left out, since their URLs will be admitted again.
        counters = iter_rows(
            """SELECT name, n FROM tallies
            WHERE NOT (name GLOB 'host *' OR name GLOB 'hosts *' OR name GLOB 'domain *')"""
        )
        for batch in batched(counters, _BATCH_SIZE, strict=False):
            importer.add_changes(ChangeBatch(keyed_counters=Counter(dict(batch))))
        seeds = iter_rows(
            f"SELECT {ENTRY_COLUMNS} FROM urls CROSS JOIN hosts ON hosts.id = host WHERE depth = 0"
        )
        for batch in batched(seeds, _BATCH_SIZE, strict=False):
            importer.add_changes(ChangeBatch(additions=[Entry(*row) for row in batch]))
