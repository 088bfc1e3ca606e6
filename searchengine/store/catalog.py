"""The SQLite catalog of one shard: the metadata of its records, and each URL's latest fetch."""

from collections.abc import Iterator, Mapping, Sequence
from compression import zstd
from contextlib import closing, suppress
from pathlib import Path
from typing import Literal, NamedTuple

from searchengine.errors import Damaged, RecordCompactedError
from searchengine.store import changelog
from searchengine.store.records import (
    Position,
    encode_index_line,
    get_record_length,
    get_rewrite_directory,
    open_raw_file,
    read_verified_body,
)
from searchengine.system.database import IN_JSON_ARRAY, Database, DatabaseFormat, build_json_columns

MAX_REFRESH_SECONDS = 30 * 86400

# The catalog's columns, in the order of the fields of `DocRow` and `PageRow`. The commit journal
# and a host's state store rows as lists, so this order is a storage format.
DOC_COLUMNS = "id, url, digest, file, offset, size, fetched, charset, directives, canonical, job"
PAGE_COLUMNS = (
    "url, digest, doc, job, checked, first_seen, changes, etag, modified, charset, directives"
)


CATALOG_NAME = "catalog.sqlite"
SHARD_LOCK = "shard.lock"
REBUILD_ADVICE = "run: searchengine verify --rebuild"

_SCHEMA = f"""
CREATE TABLE IF NOT EXISTS extent (
    identity TEXT, index_size INTEGER, file INTEGER, offset INTEGER, retired INTEGER
);
INSERT INTO extent SELECT lower(hex(randomblob(8))), 0, 0, 0, 0
    WHERE NOT EXISTS (SELECT * FROM extent);
CREATE TABLE IF NOT EXISTS docs (
    id INTEGER PRIMARY KEY, url TEXT, digest TEXT, file INTEGER, offset INTEGER, size INTEGER,
    fetched REAL, charset TEXT, directives TEXT, canonical TEXT, job TEXT
);
CREATE INDEX IF NOT EXISTS docs_by_digest ON docs (digest);
CREATE TABLE IF NOT EXISTS links (id INTEGER PRIMARY KEY, urls BLOB);
CREATE TABLE IF NOT EXISTS pages (
    url TEXT PRIMARY KEY, digest TEXT, doc INTEGER, job TEXT, checked REAL, first_seen REAL,
    changes INTEGER, etag TEXT, modified TEXT, charset TEXT, directives TEXT
) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS pages_by_digest ON pages (digest);
{changelog.SCHEMA}
"""
FORMAT = DatabaseFormat(_SCHEMA, secure_delete=True)
# These tables are created on first use. `rewrites` has a row for each replacement of a raw file.
_REWRITES_TABLE = "rewrites (serial INTEGER PRIMARY KEY)"
_UNCONFIRMED_REMOVALS_TABLE = "doubts (url TEXT PRIMARY KEY, since REAL) WITHOUT ROWID"
_NEAR_DUPLICATES_TABLE = "near_duplicates (id INTEGER PRIMARY KEY, original INTEGER NOT NULL)"
_VOLATILITY_COLUMNS = "(key TEXT PRIMARY KEY, updated REAL, state TEXT)"
_VOLATILITY_SCHEMA = (
    f"CREATE TABLE url_volatility {_VOLATILITY_COLUMNS}",
    f"CREATE TABLE host_volatility {_VOLATILITY_COLUMNS}",
    # The state of a URL is deleted with its page, whether a crawl or a compaction does that.
    """CREATE TRIGGER delete_url_volatility AFTER INSERT ON pages WHEN new.digest IS NULL
    BEGIN DELETE FROM url_volatility WHERE key = new.url; END""",
)
# The number of rows that one query of a scan reads.
SCAN_BATCH_SIZE = 1000
_MAX_CHARACTER = "\U0010ffff"
# One compressor is shared: it is thread-safe, and creating one costs more than using it.
_COMPRESSOR = zstd.ZstdCompressor(1)


class DocRow(NamedTuple):
    """The metadata of one record. Only its position can change, when its file is rewritten."""

    id: int
    url: str
    digest: str
    file_number: int
    offset: int
    size: int
    fetched_at: float
    charset: str
    directives: str
    canonical: str | None
    job: str

    @property
    def start(self) -> Position:
        return Position(self.file_number, self.offset)


class PageRow(NamedTuple):
    """The result of the latest fetch of one URL. A `digest` of None means the page is gone."""

    url: str
    digest: str | None
    doc_id: int
    job: str
    checked_at: float
    first_seen_at: float
    change_count: int
    etag: str | None
    last_modified: str | None
    charset: str
    directives: str

    def is_due(self, now: float, min_interval: float) -> bool:
        """Return whether the mean time between this page's changes has passed since its last fetch.

        Half a change is added to the count, so a page that has never changed waits twice as long as
        it has been observed. The wait is at least `min_interval` seconds.
        """
        interval = (self.checked_at - self.first_seen_at) / (self.change_count + 0.5)
        return now - self.checked_at >= max(min_interval, min(interval, MAX_REFRESH_SECONDS))

    def detach_record(self) -> PageRow:
        """Return a copy without a record, and without validators that could produce a 304."""
        return self._replace(digest=None, doc_id=0, etag=None, last_modified=None)


class Extent(NamedTuple):
    """The size of `doc_id.bin` and the end position in the raw files that a catalog covers."""

    index_size: int
    end: Position

    def add_record(self, row: DocRow) -> Extent:
        """Return this extent, extended to the end of the record `row`."""
        end = Position(row.file_number, row.offset + get_record_length(row.id, row.size))
        return Extent(self.index_size + len(encode_index_line(row.id, row.url)), end)


EMPTY_EXTENT = Extent(0, Position(0, 0))


class VolatilityRow(NamedTuple):
    """The JSON `state` that `store.volatility` keeps for `key`, which is a URL or an origin."""

    key: str
    updated_at: float
    state: str


def pack_links(urls: Sequence[str]) -> bytes:
    return _COMPRESSOR.compress("\n".join(urls).encode(), _COMPRESSOR.FLUSH_FRAME)


def delete_database(path: Path) -> None:
    """Delete the SQLite database at `path` and its log files, if they exist."""
    for file_path in path.parent.glob(f"{path.name}*"):
        file_path.unlink()


def _read_body_from(directory: Path, row: DocRow) -> bytes:
    with closing(open_raw_file(directory, row.file_number)) as file:
        return read_verified_body(file, row.offset, row.id, row.digest)


class Catalog:
    """A connection to the catalog at `path`, for use by one thread at a time."""

    def __init__(self, path: Path, *, create: bool = False) -> None:
        self.directory = path.parent
        if not create and not path.exists():
            raise Damaged(f"{self.directory} has no catalog; {REBUILD_ADVICE}")
        try:
            self.db = Database(path, FORMAT, lock_path=self.directory / SHARD_LOCK, create=create)
        except Damaged as error:
            raise Damaged(f"{error}; {REBUILD_ADVICE}") from error
        self.change_log = changelog.ChangeLog(
            self.db, self.db.query_value("SELECT identity FROM extent")
        )

    def get_extent(self) -> Extent:
        index_size, *end = self.db.query_rows("index_size, file, offset", "extent")[0]
        return Extent(index_size, Position(*end))

    def set_extent(self, extent: Extent) -> None:
        self.db.execute(
            "UPDATE extent SET index_size = ?, file = ?, offset = ?", extent.index_size, *extent.end
        )

    def get_last_id(self) -> int:
        """Return the highest id that this shard has used, even if its record has been dropped."""
        sql = "SELECT max(retired, ifnull((SELECT max(id) FROM docs), 0)) FROM extent"
        return int(self.db.query_value(sql))

    def retire_ids(self, last_id: int) -> None:
        """Mark every id up to `last_id` as used, whether or not it has a record."""
        self.db.execute("UPDATE extent SET retired = max(retired, ?)", last_id)

    def find_docs(self, column: str, values: Sequence[int | str]) -> list[DocRow]:
        rows = self.db.query_rows(DOC_COLUMNS, f"docs WHERE {column} {IN_JSON_ARRAY}", list(values))
        return [DocRow(*row) for row in rows]

    def find_pages(self, column: str, values: Sequence[str]) -> list[PageRow]:
        rows = self.db.query_rows(
            PAGE_COLUMNS, f"pages WHERE {column} {IN_JSON_ARRAY}", list(values)
        )
        return [PageRow(*row) for row in rows]

    def iter_docs(self, after_id: int = 0) -> Iterator[DocRow]:
        """Yield the rows of the records after `after_id`, in id order."""
        # Each batch is a separate query, as a long read would block a crawl's WAL checkpoints.
        source = f"(SELECT * FROM docs WHERE id > ? ORDER BY id LIMIT {SCAN_BATCH_SIZE})"
        while rows := self.db.query_rows(DOC_COLUMNS, source, after_id):
            yield from map(DocRow._make, rows)
            after_id = rows[-1][0]

    def iter_pages(self, prefix: str = "") -> Iterator[PageRow]:
        source = (
            f"(SELECT * FROM pages WHERE url BETWEEN ? AND ? ORDER BY url LIMIT {SCAN_BATCH_SIZE})"
        )
        min_url = prefix
        while rows := self.db.query_rows(PAGE_COLUMNS, source, min_url, prefix + _MAX_CHARACTER):
            yield from map(PageRow._make, rows)
            min_url = rows[-1][0] + "\x01"

    def find_digests_by_prefix(self, prefix: str, limit: int) -> list[tuple[str, str]]:
        source = "(SELECT * FROM pages WHERE url BETWEEN ? AND ? AND digest NOTNULL LIMIT ?)"
        return self.db.query_rows("url, digest", source, prefix, prefix + _MAX_CHARACTER, limit)

    def read_packed_links(self, doc_id: int) -> bytes:
        return self.db.query_value("SELECT urls FROM links WHERE id = ?", doc_id) or b""

    def read_links(self, doc_id: int) -> list[str]:
        packed = self.read_packed_links(doc_id)
        try:
            text = zstd.decompress(packed).decode() if packed else ""
        except (zstd.ZstdError, UnicodeError) as error:
            problem = f"{self.db.path} is damaged: the links of record {doc_id} cannot be read"
            raise Damaged(f"{problem}; {REBUILD_ADVICE}") from error
        return text.split("\n") if text else []

    def read_body(self, row: DocRow) -> bytes:
        """Return the body of the record `row`, verified against its digest.

        If a compaction has moved the record, it is looked up again, in the staged files too. Raises
        RecordCompactedError if it has been dropped.
        """
        with suppress(Damaged):
            return _read_body_from(self.directory, row)
        while True:
            rewrite_count = self.get_rewrite_count()
            rows = self.find_docs("id", [row.id])
            if not rows:
                raise RecordCompactedError(f"record {row.id} is no longer in {self.directory}")
            with suppress(Damaged):
                return _read_body_from(
                    get_rewrite_directory(self.directory, rewrite_count), rows[0]
                )
            try:
                return _read_body_from(self.directory, rows[0])
            except Damaged:
                if self.get_rewrite_count() == rewrite_count:
                    raise

    def get_rewrite_count(self) -> int:
        return (
            self.db.query_value("SELECT max(serial) FROM rewrites")
            if self.db.has_table("rewrites")
            else 0
        )

    def increment_rewrite_count(self) -> None:
        self.db.execute(f"CREATE TABLE IF NOT EXISTS {_REWRITES_TABLE}")
        self.db.execute("INSERT INTO rewrites DEFAULT VALUES")

    def count_records(self, limit: int) -> int:
        """Return the number of records, up to `limit`. A negative `limit` counts them all."""
        return int(self.db.query_value("SELECT count(*) FROM (SELECT 1 FROM docs LIMIT ?)", limit))

    def check_integrity(self) -> None:
        result = self.db.query_value("PRAGMA integrity_check(1)")
        if result != "ok":
            raise ValueError(result)

    def delete_records(self, ids: list[int]) -> None:
        for table in filter(self.db.has_table, ("docs", "links", "near_duplicates")):
            self.db.execute(f"DELETE FROM {table} WHERE id {IN_JSON_ARRAY}", ids)

    def set_near_duplicates(self, originals: Mapping[int, int | None]) -> None:
        """Store `originals`, which maps a record's id to the first record of its duplicate cluster.

        None removes a record from its cluster. Ids that are not in this shard are ignored.
        """
        if not (any(originals.values()) or self.db.has_table("near_duplicates")):
            return
        rows = self.db.query_rows("id", f"docs WHERE id {IN_JSON_ARRAY}", [*originals])
        if ids := [doc_id for (doc_id,) in rows]:
            with self.db.transaction():
                self.db.execute(f"CREATE TABLE IF NOT EXISTS {_NEAR_DUPLICATES_TABLE}")
                self.db.execute(f"DELETE FROM near_duplicates WHERE id {IN_JSON_ARRAY}", ids)
                self.db.replace_rows(
                    "near_duplicates",
                    [(doc_id, originals[doc_id]) for doc_id in ids if originals[doc_id]],
                )

    def clear_near_duplicates(self) -> None:
        self.db.execute("DROP TABLE IF EXISTS near_duplicates")

    def record_unconfirmed_removal(self, url: str, missing_since: float) -> None:
        self.db.execute(f"CREATE TABLE IF NOT EXISTS {_UNCONFIRMED_REMOVALS_TABLE}")
        self.db.replace_rows("doubts", [(url, missing_since)])

    def get_missing_since(self, url: str) -> float:
        if not self.db.has_table("doubts"):
            return 0
        return self.db.query_value("SELECT since FROM doubts WHERE url = ?", url) or 0

    def read_volatility(
        self, scope: Literal["url", "host"], keys: Sequence[str]
    ) -> list[VolatilityRow]:
        """Return the rows that exist for `keys`, which are URLs or origins as `scope` says."""
        if not self.db.has_table(f"{scope}_volatility"):
            return []
        source = f"{scope}_volatility WHERE key {IN_JSON_ARRAY}"
        return [
            VolatilityRow(*row)
            for row in self.db.query_rows("key, updated, state", source, [*keys])
        ]

    def write_volatility(
        self, url_rows: Sequence[VolatilityRow], host_rows: Sequence[VolatilityRow]
    ) -> None:
        """Store `url_rows` and `host_rows` atomically. A URL with an empty state is deleted."""
        with self.db.transaction():
            if not self.db.has_table("url_volatility"):
                for statement in _VOLATILITY_SCHEMA:
                    self.db.execute(statement)
            self.db.replace_rows("url_volatility", [tuple(row) for row in url_rows])
            self.db.replace_rows("host_volatility", [tuple(row) for row in host_rows])
            empty_keys = [row.key for row in url_rows if row.state == "[]"]
            self.db.execute(f"DELETE FROM url_volatility WHERE key {IN_JSON_ARRAY}", empty_keys)

    def prepare_for_commits(self) -> None:
        """Keep each statement's undo log off the disk, and let more commits share a checkpoint."""
        self.db.execute("PRAGMA temp_store = MEMORY")
        self.db.execute("PRAGMA wal_autocheckpoint = 4000")

    def commit(
        self, docs: Sequence[tuple[DocRow, bytes]], pages: Sequence[PageRow], extent: Extent
    ) -> None:
        """Insert `docs` with their packed links, and store `pages` and `extent`, atomically.

        Each page whose body or directives differ from its previous row is added to the change log.
        """
        # The links are bound as one blob, which SQLite splits by id, 1-based start and length.
        spans = []
        start = 1
        for doc, links in docs:
            spans.append((doc.id, start, len(links)))
            start += len(links)
        with self.db.transaction():
            self.change_log.record_commit_time()
            self.db.replace_rows("docs", [tuple(doc) for doc, _ in docs])
            self.db.execute(
                "INSERT INTO links SELECT json_extract(value, '$[0]'), substr(?,"
                " json_extract(value, '$[1]'), json_extract(value, '$[2]')) FROM json_each(?)",
                b"".join(links for _, links in docs),
                spans,
            )
            self.db.execute(
                f"""WITH new (url, digest, directives) AS (
                    SELECT {build_json_columns(3)} FROM json_each(?)
                ),
                changed AS (
                    SELECT url, new.digest AS gained, old.digest AS lost
                    FROM new LEFT JOIN pages AS old USING (url)
                    WHERE old.url IS NULL OR old.digest IS NOT new.digest
                        OR old.directives IS NOT new.directives
                )
                INSERT INTO changes (url, digest) SELECT url, gained FROM changed
                UNION ALL SELECT url, lost FROM changed
                    WHERE lost IS NOT NULL AND lost IS NOT gained""",
                [(page.url, page.digest, page.directives) for page in pages],
            )
            self.db.replace_rows("pages", [tuple(page) for page in pages])
            self.set_extent(extent)

    def close(self) -> None:
        self.db.close()
