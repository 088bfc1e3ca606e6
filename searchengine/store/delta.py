"""Find the records and URLs of a corpus that have changed since a cursor or a time."""

import sqlite3
from collections.abc import Iterator, Sequence
from itertools import batched
from typing import NamedTuple

from searchengine.errors import InvalidInputError
from searchengine.store.catalog import DocRow, PageRow
from searchengine.store.changelog import Change, ChangeLog, Cursor
from searchengine.store.shards import BATCH_SIZE, ShardSet

_SCHEMA = """
CREATE TABLE urls (url TEXT PRIMARY KEY) WITHOUT ROWID;
CREATE TABLE docs (id INTEGER PRIMARY KEY)
"""


class ChangeBatch(NamedTuple):
    """The records whose URLs may have changed, the ids of dropped records, and the next cursor."""

    rows: list[DocRow]
    dropped_ids: list[int]
    cursor: Cursor


def get_change_logs(corpus: ShardSet) -> list[ChangeLog]:
    """Return the change log of each shard and of each existing removal database."""
    corpus.get_blocklist()  # This opens a removal database that has just been created.
    removal_logs = (database.change_log for database in corpus.removal_databases)
    return [*(shard.change_log for shard in corpus.shards), *filter(None, removal_logs)]


def get_latest_cursor(corpus: ShardSet) -> Cursor:
    return {log.identity: log.get_last_sequence_number() for log in get_change_logs(corpus)}


def read_changes_after(corpus: ShardSet, cursor: Cursor, limit: int = 1000) -> ChangeBatch:
    """Read up to `limit` changes after `cursor` from each change log.

    Start with an empty cursor, and stop when the returned cursor is unchanged. A record can appear
    in more than one batch.
    """
    corpus.refresh()
    next_cursor = {}
    changes = []
    dropped_ids = []
    for log in get_change_logs(corpus):
        after = cursor.get(log.identity, 0)
        last = max(after, min(log.get_last_sequence_number(), after + limit))
        next_cursor[log.identity] = last
        changes += log.read_changes(after, last)
        dropped_ids += log.read_dropped_ids(after, last)
    return ChangeBatch(find_affected_records(corpus, changes), dropped_ids, next_cursor)


def find_affected_records(corpus: ShardSet, changes: Sequence[Change]) -> list[DocRow]:
    """Return, in id order, the records that may have gained or lost a URL through `changes`."""
    digests = {digest for _, _, digest in changes}
    if len(corpus.shards) > 1:
        # A new row in one shard supersedes the URL's rows in the others.
        pages = corpus.find_page_rows("url", [url for _, url, _ in changes])
        digests.update(page.digest for page in pages)
    return sorted(corpus.find_doc_rows("digest", [*filter(None, digests)]))


class CorpusDelta:
    """The records and URLs that have changed after `since`, which is a cursor or a timestamp.

    A change is dated by its commit, not by its fetch. The changed ids and URLs are listed in a
    temporary database, because they can be the whole corpus.
    """

    def __init__(self, corpus: ShardSet, since: Cursor | float) -> None:
        if isinstance(since, dict) and since.keys() - get_latest_cursor(corpus).keys():
            raise InvalidInputError(
                "that export is of another corpus, or this one has been merged or rebuilt since;"
                " make a full export again"
            )
        self._corpus = corpus
        self._db = sqlite3.connect("")
        self._db.executescript(_SCHEMA)
        self._since = since
        self.load_changes()

    def load_changes(self) -> Cursor:
        """Add the changes since the last call, and return the cursor up to which all are loaded."""
        cursor = get_latest_cursor(self._corpus)
        for log in get_change_logs(self._corpus):
            for changes in self._iter_change_batches(log, self._since):
                ids = [(row.id,) for row in find_affected_records(self._corpus, changes)]
                urls = [(url,) for _, url, _ in changes]
                self._db.executemany("REPLACE INTO urls VALUES (?)", urls)
                self._db.executemany("REPLACE INTO docs VALUES (?)", ids)
        self._since = cursor
        return cursor

    def _iter_change_batches(self, log: ChangeLog, since: Cursor | float) -> Iterator[list[Change]]:
        if isinstance(since, dict):
            after = since.get(log.identity, 0)
        else:
            after, last_untimed = log.find_last_before(since)
            # A change without a commit time is no later than the last fetch of its URL.
            for changes in _iter_batches(log, 0, last_untimed):
                pages = self._corpus.get_pages([url for _, url, _ in changes])
                yield [change for change in changes if pages[change[1]].checked_at >= since]
        yield from _iter_batches(log, after, log.get_last_sequence_number())

    def iter_current_rows(self) -> Iterator[tuple[DocRow, list[str]]]:
        """Yield the row and URLs of each current document that is new or gained or lost a URL."""
        id_rows = self._db.execute("SELECT id FROM docs ORDER BY id")
        for batch in batched(id_rows, BATCH_SIZE, strict=False):
            rows = self._corpus.get_records([doc_id for (doc_id,) in batch])
            urls = self._corpus.get_current_urls([*rows.values()])
            yield from ((rows[doc_id], urls[doc_id]) for doc_id in sorted(urls))

    def iter_removed_pages(self) -> Iterator[PageRow]:
        """Yield the latest row of each changed URL that no longer has a page."""
        url_rows = self._db.execute("SELECT url FROM urls ORDER BY url")
        for batch in batched(url_rows, BATCH_SIZE, strict=False):
            pages = self._corpus.get_pages([url for (url,) in batch])
            yield from (pages[url] for url in sorted(pages) if not pages[url].digest)

    def contains_record(self, doc_id: int) -> bool:
        """Return whether the record `doc_id` is new, or has gained or lost a URL."""
        return bool(self._db.execute("SELECT 1 FROM docs WHERE id = ?", [doc_id]).fetchone())

    def is_new_url(self, url: str) -> bool:
        """Return whether `url` was first stored within this delta, and has not changed since."""
        is_changed = self._db.execute("SELECT 1 FROM urls WHERE url = ?", [url]).fetchone()
        return bool(is_changed) and not self._corpus.get_pages([url])[url].change_count

    def close(self) -> None:
        self._db.close()


def _iter_batches(log: ChangeLog, after: int, last: int) -> Iterator[list[Change]]:
    return (
        log.read_changes(start, min(start + BATCH_SIZE, last))
        for start in range(after, last, BATCH_SIZE)
    )
