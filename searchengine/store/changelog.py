"""The log of changed URLs, which the indexer and `export --since` read incrementally."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from searchengine.system.database import Database, build_json_columns

SCHEMA = "CREATE TABLE IF NOT EXISTS changes (seq INTEGER PRIMARY KEY, url TEXT, digest TEXT)"
# These tables are created on first use. The changes after a commit's `seq` were made at its `time`
# or later. Each dropped record has its own row in `changes`, with a null URL and digest.
_COMMITS_TABLE = "commits (seq INTEGER PRIMARY KEY, time REAL)"
_DROPPED_TABLE = "dropped (seq INTEGER PRIMARY KEY, id INTEGER)"

# Maps the identity of each log to the last sequence number that a reader has processed.
Cursor = dict[str, int]
# A sequence number, a URL, and the digest of a body that the URL gained or lost.
Change = tuple[int, str, str | None]


@dataclass(eq=False)
class ChangeLog:
    """The change log in `db`. The methods that write must be called inside a transaction."""

    db: Database
    identity: str

    def get_last_sequence_number(self) -> int:
        return self.db.query_value("SELECT max(seq) FROM changes") or 0

    def read_changes(self, after: int, last: int) -> list[Change]:
        """Return the URL changes whose sequence number is above `after` and at most `last`."""
        source = "changes WHERE seq > ? AND seq <= ? AND url NOTNULL"
        return self.db.query_rows("seq, url, digest", source, after, last)

    def read_dropped_ids(self, after: int, last: int) -> list[int]:
        """Return the ids that were dropped at sequence numbers above `after`, up to `last`."""
        if not self.db.has_table("dropped"):
            return []
        rows = self.db.query_rows("id", "dropped WHERE seq > ? AND seq <= ?", after, last)
        return [doc_id for (doc_id,) in rows]

    def find_last_before(self, timestamp: float) -> tuple[int, int]:
        """Return the last sequence number before `timestamp`, and the last without a commit time.

        The first release logged its changes without commit times.
        """
        last = self.get_last_sequence_number()
        if not self.db.has_table("commits"):
            return last, last
        sql = "SELECT ifnull(min(seq), ?) FROM commits WHERE time >= ?"
        return (
            self.db.query_value(sql, last, timestamp),
            self.db.query_value("SELECT min(seq) FROM commits"),
        )

    def get_commit_time(self, sequence_number: int) -> float | None:
        """Return when the change `sequence_number` was committed, or None if it has no time."""
        sql = "SELECT time FROM commits WHERE seq < ? ORDER BY seq DESC LIMIT 1"
        return self.db.query_value(sql, sequence_number) if self.db.has_table("commits") else None

    def record_commit_time(self) -> None:
        """Record the current time as the commit time of the changes that are appended next."""
        self.db.execute(f"CREATE TABLE IF NOT EXISTS {_COMMITS_TABLE}")
        self.db.execute(
            "REPLACE INTO commits SELECT ifnull(max(seq), 0), ? FROM changes", time.time()
        )

    def append_changes(self, changes: Sequence[tuple[str, str | None]]) -> None:
        """Append `changes`, which are pairs of a URL and a digest, with the current time."""
        self.record_commit_time()
        self.db.execute(
            f"INSERT INTO changes (url, digest) SELECT {build_json_columns(2)} FROM json_each(?)",
            list(changes),
        )

    def append_dropped_ids(self, ids: Sequence[int]) -> None:
        self.db.execute(f"CREATE TABLE IF NOT EXISTS {_DROPPED_TABLE}")
        rows = [*enumerate(ids, self.get_last_sequence_number() + 1)]
        self.db.replace_rows("dropped", rows)
        self.db.replace_rows("changes", [(number, None, None) for number, _ in rows])
