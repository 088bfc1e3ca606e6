"""The indexer's SQLite database: the source of truth from which the inverted index is written.

One transaction changes a page, adds it to `queue` and advances the corpus cursor. An entry leaves
the queue only after the inverted index has committed its page, and writing a page is idempotent.
A kill at any instant therefore loses nothing.

The database also clusters near duplicates. A cluster's id is that of its first page, and a page
joins only if it is similar to that page, so a chain of small edits never joins dissimilar pages.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import orjson

from searchengine.errors import UserError
from searchengine.extract.template import MIN_TEMPLATE_PAGES
from searchengine.search.analysis.sketch import Sketch, is_near_duplicate
from searchengine.search.index.content import Content
from searchengine.search.index.manifest import LOCK_NAME, REBUILD_HINT
from searchengine.search.index.records import ParsedRecord
from searchengine.store.changelog import Cursor
from searchengine.store.extractor import TEMPLATE_SAMPLE_SIZE
from searchengine.store.shards import UrlDirectives
from searchengine.system.database import IN_JSON_ARRAY, Database, DatabaseFormat
from searchengine.system.key_map import KeyMap
from searchengine.urls.normalization import get_origin

# progress  The corpus cursor, the page count, and the changes since the last link analysis.
# pages     `family` is the cluster id. `indexed_pagerank` is the rank when the page was queued.
# contents  Each page's serialized `Content`.
# links     URL hashes of all links (`targets`) and of those with anchor text (`labelled`), and
#           that text (`labels`), one line for each link.
# sketches  Each page's `Sketch`: the MinHash (`minima`), and the other fields as a JSON array.
# bands     The band keys of each cluster's first page.
# queue     Pages to write to the inverted index. `urgent` is 0 if the content has not changed.
# early     Pages that were parsed while their site's template `sample` was not yet full.
_SCHEMA = """
CREATE TABLE progress (cursor TEXT, pages INTEGER, unranked INTEGER);
INSERT INTO progress VALUES ('{}', 0, 0);
CREATE TABLE pages (
    id INTEGER PRIMARY KEY, urls TEXT, family INTEGER, anchors TEXT DEFAULT '',
    pagerank REAL DEFAULT 0.15, indexed_pagerank REAL DEFAULT 0.15
);
CREATE INDEX copies ON pages (family) WHERE family != id;
CREATE TABLE contents (id INTEGER PRIMARY KEY, content BLOB);
CREATE TABLE links (id INTEGER PRIMARY KEY, targets BLOB, labelled BLOB, labels TEXT);
CREATE TABLE sketches (id INTEGER PRIMARY KEY, minima BLOB, details BLOB);
CREATE TABLE bands (key INTEGER, id INTEGER, PRIMARY KEY (key, id)) WITHOUT ROWID;
CREATE TABLE queue (seq INTEGER PRIMARY KEY AUTOINCREMENT, id INTEGER UNIQUE, urgent INTEGER);
CREATE INDEX queue_by_urgency ON queue (urgent);
CREATE TABLE early (id INTEGER PRIMARY KEY, origin TEXT, sample INTEGER);
CREATE INDEX early_by_origin ON early (origin);
CREATE INDEX early_by_sample ON early (sample)
"""
FORMAT = DatabaseFormat(_SCHEMA, secure_delete=True)
# The value of `early.sample` for a page to parse again: its site's sample has doubled or is full.
_OUTDATED = -1

_CANDIDATES_PER_BAND = 3
_CANDIDATES_SQL = f"""
SELECT id, minima, details FROM sketches WHERE id IN (
    SELECT candidate.id FROM json_each(?) AS band JOIN bands AS candidate
    ON candidate.key = band.value AND candidate.id IN (
        SELECT id FROM bands WHERE key = band.value ORDER BY id DESC LIMIT {_CANDIDATES_PER_BAND}
    )
)
"""


class IndexedPage(NamedTuple):
    """A page's stored state, from which its document in the inverted index is built."""

    id: int
    urls: list[str]
    cluster_id: int
    # The anchor texts of the links to the page, one on each line.
    anchors: str
    pagerank: float
    # A serialized `Content`.
    content: bytes


# The keys of the `page` object of an OpenSearch document.
INDEXED_PAGE_KEYS = KeyMap(
    IndexedPage,
    id="id",
    urls="urls",
    cluster_id="family",
    anchors="anchors",
    pagerank="pagerank",
    content="content",
)


class ChangeBatch(NamedTuple):
    """The effect of the corpus's changes up to `cursor`, apart from the pages to add."""

    cursor: Cursor
    updated_urls: dict[int, list[str]] = {}
    removed_ids: Sequence[int] = ()
    # The current directives of each page whose response headers may have changed.
    directives: dict[int, UrlDirectives] = {}


class StateDatabase:
    """The `state.sqlite` of the index generation in `directory`."""

    def __init__(self, directory: Path, *, create: bool = False) -> None:
        try:
            self.db = Database(
                directory / "state.sqlite",
                FORMAT,
                lock_path=directory.parent / LOCK_NAME,
                create=create,
            )
        except UserError as error:
            raise UserError(f"{error}; {REBUILD_HINT}") from error
        self.db.execute("PRAGMA cache_size = -32000")

    @property
    def cursor(self) -> Cursor:
        return dict(orjson.loads(self.db.query_value("SELECT cursor FROM progress")))

    @property
    def page_count(self) -> int:
        return int(self.db.query_value("SELECT pages FROM progress"))

    @property
    def unranked_count(self) -> int:
        """Return the number of pages that have changed since the last link analysis."""
        return int(self.db.query_value("SELECT unranked FROM progress"))

    def get_urls(self, ids: list[int]) -> dict[int, list[str]]:
        return dict(self.db.query_rows("id, json(urls)", f"pages WHERE id {IN_JSON_ARRAY}", ids))

    def get_pages(self, ids: Sequence[int]) -> list[IndexedPage]:
        rows = self.db.execute(
            "SELECT id, urls, family, anchors, pagerank, content"
            f" FROM pages JOIN contents USING (id) WHERE id {IN_JSON_ARRAY}",
            list(ids),
        )
        return [IndexedPage(doc_id, orjson.loads(urls), *values) for doc_id, urls, *values in rows]

    def apply_changes(self, added: Sequence[ParsedRecord], batch: ChangeBatch) -> None:
        """Insert the `added` pages, apply `batch` and queue the affected pages, atomically."""
        changed_ids = [*batch.removed_ids, *batch.updated_urls, *(page.id for page in added)]
        with self.db.transaction():
            reclustered_ids = self._delete_pages(list(batch.removed_ids))
            for doc_id, urls in batch.updated_urls.items():
                self.db.execute("UPDATE pages SET urls = ? WHERE id = ?", urls, doc_id)
            for page in added:
                self._insert_page(page)
            self._record_sample_sizes(added)
            updated_ids = self._update_directives(batch.directives)
            self.enqueue_pages([*changed_ids, *reclustered_ids, *updated_ids], urgent=True)
            self.db.execute(
                "UPDATE progress SET cursor = ?, pages = pages + ?, unranked = unranked + ?",
                batch.cursor,
                len(added) - len(batch.removed_ids),
                len(changed_ids),
            )

    def _update_directives(self, directives: dict[int, UrlDirectives]) -> list[int]:
        """Store the URL directives of each page, and return the ids of those that changed."""
        updated_ids = []
        for doc_id, url_directives in directives.items():
            if data := self.db.query_value("SELECT content FROM contents WHERE id = ?", doc_id):
                content = Content.from_bytes(data)
                if content.url_directives != url_directives:
                    data = content._replace(url_directives=url_directives).to_bytes()
                    self.db.execute("UPDATE contents SET content = ? WHERE id = ?", data, doc_id)
                    updated_ids.append(doc_id)
        return updated_ids

    def _insert_page(self, page: ParsedRecord) -> None:
        cluster_id = self._assign_cluster(page.id, page.sketch, page.band_keys)
        self.db.execute(
            "INSERT INTO pages (id, urls, family) VALUES (?, ?, ?)", page.id, page.urls, cluster_id
        )
        self.db.execute("INSERT INTO contents VALUES (?, ?)", page.id, page.content)
        self.db.execute(
            "INSERT INTO links VALUES (?, ?, ?, ?)",
            page.id,
            page.link_hashes,
            page.anchor_hashes,
            page.anchor_texts,
        )

    def _assign_cluster(self, doc_id: int, sketch: Sketch | None, band_keys: list[int]) -> int:
        """Store `sketch` and return the page's cluster id, which is `doc_id` for a new cluster."""
        if sketch is None:
            return doc_id
        self.db.execute(
            "REPLACE INTO sketches VALUES (?, ?, ?)",
            doc_id,
            sketch.minhash,
            orjson.dumps(sketch[1:]),
        )
        keys = orjson.dumps(band_keys).decode()
        for cluster_id, *columns in self.db.execute(_CANDIDATES_SQL, keys).fetchall():
            if is_near_duplicate(sketch, _decode_sketch(*columns)):
                return int(cluster_id)
        self.db.execute(
            "INSERT OR IGNORE INTO bands SELECT value, ? FROM json_each(?)", doc_id, keys
        )
        return doc_id

    def _delete_pages(self, ids: list[int]) -> list[int]:
        """Delete the pages with `ids`, and return the ids of the pages that were reclustered.

        When a cluster's first page is deleted, each of the others is assigned a cluster again.
        """
        for table in ("pages", "contents", "links", "early"):
            self.db.execute(f"DELETE FROM {table} WHERE id {IN_JSON_ARRAY}", ids)
        for doc_id, *columns in self.db.execute(
            f"DELETE FROM sketches WHERE id {IN_JSON_ARRAY} RETURNING id, minima, details", ids
        ).fetchall():
            self.db.execute(
                f"DELETE FROM bands WHERE id = ? AND key {IN_JSON_ARRAY}",
                doc_id,
                _decode_sketch(*columns).compute_band_keys(),
            )
        members = self.db.execute(
            "SELECT id, minima, details FROM pages JOIN sketches USING (id)"
            f" WHERE family != id AND family {IN_JSON_ARRAY} ORDER BY id",
            ids,
        ).fetchall()
        for doc_id, *columns in members:
            sketch = _decode_sketch(*columns)
            cluster_id = self._assign_cluster(doc_id, sketch, sketch.compute_band_keys())
            self.db.execute("UPDATE pages SET family = ? WHERE id = ?", cluster_id, doc_id)
        return [doc_id for doc_id, *_ in members]

    def _record_sample_sizes(self, pages: Sequence[ParsedRecord]) -> None:
        """Record the template sample size of `pages`, and mark the pages that are now outdated."""
        rows = [(page.id, get_origin(page.urls[0]), page.template_sample_size) for page in pages]
        self.db.connection.executemany(
            f"REPLACE INTO early SELECT ?1, ?2, ?3 WHERE ?3 < {TEMPLATE_SAMPLE_SIZE}", rows
        )
        sample_sizes = {origin: size for _, origin, size in rows if size >= MIN_TEMPLATE_PAGES}
        self.db.connection.executemany(
            f"UPDATE early SET sample = {_OUTDATED} WHERE origin = ? AND sample <= ?",
            [
                (
                    origin,
                    max(size // 2, MIN_TEMPLATE_PAGES - 1) if size < TEMPLATE_SAMPLE_SIZE else size,
                )
                for origin, size in sample_sizes.items()
            ],
        )

    def get_outdated_ids(self, limit: int) -> list[int]:
        rows = self.db.execute("SELECT id FROM early WHERE sample = ? LIMIT ?", _OUTDATED, limit)
        return [doc_id for (doc_id,) in rows]

    def replace_contents(self, outdated_ids: list[int], pages: Sequence[ParsedRecord]) -> None:
        """Store the content of the reparsed `pages`, and unmark all of `outdated_ids`."""
        with self.db.transaction():
            self.db.execute(f"DELETE FROM early WHERE id {IN_JSON_ARRAY}", outdated_ids)
            self._record_sample_sizes(pages)
            sql = "UPDATE contents SET content = ?1 WHERE id = ?2 AND content != ?1"
            changed_ids = [
                page.id for page in pages if self.db.execute(sql, page.content, page.id).rowcount
            ]
            self.enqueue_pages(changed_ids, urgent=True)

    def enqueue_pages(self, ids: list[int], *, urgent: bool) -> None:
        """Queue the pages with `ids` to be written to the inverted index.

        A queued page gets a new sequence number, so a write in progress does not dequeue it.
        """
        self.db.execute(
            "INSERT OR REPLACE INTO queue (id, urgent) SELECT value,"
            " ? OR coalesce((SELECT urgent FROM queue WHERE id = value), 0) FROM json_each(?)",
            urgent,
            ids,
        )

    def enqueue_all(self) -> None:
        self.db.execute("INSERT OR REPLACE INTO queue (id, urgent) SELECT id, 1 FROM pages")

    def get_queued_pages(self, *, urgent: bool, limit: int) -> dict[int, int]:
        """Return the ids of the `limit` oldest queued pages, keyed by sequence number."""
        sql = "SELECT seq, id FROM queue WHERE urgent = ? ORDER BY seq LIMIT ?"
        return dict(self.db.execute(sql, urgent, limit))

    def count_queued_pages(self) -> int:
        return int(self.db.query_value("SELECT count(*) FROM queue"))

    def dequeue_entries(self, sequence_numbers: list[int]) -> None:
        self.db.execute(f"DELETE FROM queue WHERE seq {IN_JSON_ARRAY}", sequence_numbers)

    def close(self) -> None:
        self.db.close()


def _decode_sketch(minhash: bytes, details: bytes) -> Sketch:
    return Sketch(minhash, *orjson.loads(details))
