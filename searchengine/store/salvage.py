"""Repair a corpus whose files were copied at different instants.

Each file of such a copy is a valid state of that file, possibly with a torn end, but the files
disagree. A record is retained if a raw file has all of it, some file has its URL, and the catalog
does not show that a compaction dropped it. Any other fault is corruption, and nothing is changed.

The steps are ordered so that running the repair again after a kill gives the same result.
"""

import os
import shutil
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from functools import reduce
from itertools import batched, chain
from pathlib import Path
from typing import Literal

from searchengine.errors import Damaged
from searchengine.store import recovery
from searchengine.store.catalog import (
    CATALOG_NAME,
    EMPTY_EXTENT,
    SCAN_BATCH_SIZE,
    Catalog,
    DocRow,
    Extent,
    PageRow,
)
from searchengine.store.position import renew_identity
from searchengine.store.records import (
    END_MARK,
    INDEX_NAME,
    MAX_HEADER_BYTES,
    FrameReader,
    RawFile,
    compute_digest,
    encode_index_line,
    encode_record,
    get_file_size,
    get_raw_path,
    get_record_length,
    get_stored_path,
    list_raw_file_numbers,
    open_index,
    read_body,
    read_index,
)
from searchengine.store.shards import ShardSet
from searchengine.system import disk
from searchengine.system.database import copy_database, quarantine_database

# The job of a URL's row when the record of its latest fetch was lost.
LOST_VISIT = "lost"

_READ_SIZE = 1 << 20
_HEADER_CHARACTERS = b"0123456789\t"
# `listed` has each id whose URL is known, with its digest and position if the catalog has it.
# `scanned` has each complete record. `retained` is the repaired shard, with its new offsets.
_SCRATCH_SCHEMA = """
CREATE TABLE listed (id INTEGER PRIMARY KEY, url TEXT, digest TEXT, file INTEGER, offset INTEGER);
CREATE TABLE scanned (
    id INTEGER PRIMARY KEY, file INTEGER, path TEXT, offset INTEGER, length INTEGER, digest TEXT
);
CREATE INDEX scanned_by_file ON scanned (file);
CREATE TABLE retained (
    id INTEGER PRIMARY KEY, url TEXT, file INTEGER, path TEXT, old_offset INTEGER, length INTEGER,
    offset INTEGER
);
CREATE INDEX retained_by_file ON retained (file)
"""


@dataclass(frozen=True)
class Repair:
    """One action of `verify --rebuild` on the corpus, shard or job in `directory`."""

    kind: Literal[
        "shard_salvaged",
        "shard_skipped",
        "catalog_rebuilt",
        "pages_reset",
        "index_cleared",
        "job_rebuilt",
    ]
    directory: Path
    retained_count: int = 0
    # The listed records that are missing or incomplete. For "pages_reset", the URLs that lost one.
    lost_count: int = 0
    # The complete records that were set aside because no file has their URLs.
    unlisted_count: int = 0
    # For "shard_skipped", the corruption that prevented the repair.
    error_message: str = ""


def salvage_shard(shard_directory: Path) -> Repair | None:
    """Make the files in `shard_directory` agree, and return the repair, or None if they did.

    An unusable catalog is set aside for `recovery.rebuild_catalog`. Raises Damaged, with nothing
    changed, if a record or a line of doc_id.bin is corrupt. The caller holds the shard's locks.
    """
    with ExitStack() as stack:
        scratch = stack.enter_context(closing(sqlite3.connect("")))
        scratch.executescript(_SCRATCH_SCHEMA)
        catalog = _load_catalog(shard_directory, scratch)
        if catalog:
            stack.callback(catalog.close)
        elif not (shard_directory / INDEX_NAME).exists():
            raise Damaged(f"{shard_directory} has neither {INDEX_NAME} nor a usable catalog")
        return _ShardSalvage(shard_directory, catalog, scratch).repair_files()


def _load_catalog(shard_directory: Path, scratch: sqlite3.Connection) -> Catalog | None:
    """Copy the catalog's rows to `listed`, and return the catalog, or None if it is unusable."""
    catalog = None
    try:
        catalog = Catalog(shard_directory / CATALOG_NAME)
        catalog.check_integrity()
        extent = EMPTY_EXTENT
        for row in catalog.iter_docs():
            extent = extent.add_record(row)
            scratch.execute("INSERT INTO listed VALUES (?, ?, ?, ?, ?)", row[:5])
        if extent.index_size == catalog.get_extent().index_size:
            return catalog
    except sqlite3.OperationalError:
        raise
    except Damaged, sqlite3.DatabaseError, ValueError, TypeError, IndexError:
        pass
    if catalog:
        catalog.close()
    scratch.execute("DELETE FROM listed")
    return None


class _ShardSalvage:
    """Repairs the shard in `directory`. `catalog` is None if the shard has no usable catalog."""

    def __init__(
        self, directory: Path, catalog: Catalog | None, scratch: sqlite3.Connection
    ) -> None:
        self._directory = directory
        self._catalog = catalog
        self._scratch = scratch
        self._last_cataloged_id = catalog.get_last_id() if catalog else 0
        # A compaction's staged files may hold the only copy of a record or of a line.
        self._rewrite_directories = sorted(directory.glob("rewrite-*"))

    def repair_files(self) -> Repair | None:
        """Scan every file, then repair the shard if they disagree."""
        self._read_urls()
        self._read_raw_files()
        last_id = max(
            recovery.read_retired_id(self._directory),
            self._last_cataloged_id,
            self._query_value("SELECT max(id) FROM listed"),
            self._query_value("SELECT max(id) FROM scanned"),
        )
        repair = Repair(
            "shard_salvaged",
            self._directory,
            retained_count=self._query_value("SELECT count(*) FROM retained"),
            lost_count=self._query_value(
                "SELECT count(*) FROM listed WHERE id NOT IN (SELECT id FROM scanned)"
            ),
            unlisted_count=self._query_value(
                "SELECT count(*) FROM scanned WHERE id > ? AND id NOT IN (SELECT id FROM listed)",
                self._last_cataloged_id,
            ),
        )
        file_count = max(self._list_raw_numbers(), default=-1) + 1
        stale_numbers = [n for n in range(file_count) if not self._is_raw_file_exact(n)]
        is_index_stale = not self._is_index_exact()
        is_catalog_stale = self._catalog is not None and self._is_catalog_stale(self._catalog)
        is_changed = bool(stale_numbers or is_index_stale or is_catalog_stale or repair.lost_count)
        if is_changed:
            recovery.write_retired_id(self._directory, last_id)
        if is_index_stale:
            self._write_index()
        for file_number in stale_numbers:
            self._write_raw_file(file_number)
        recovery.discard_rewrites(self._directory)
        if self._catalog:
            if is_catalog_stale:
                self._update_catalog(self._catalog)
            recovery.recover_shard(self._catalog)
            if last_id > self._catalog.get_last_id():
                self._catalog.retire_ids(last_id)
        else:
            quarantine_database(self._directory / CATALOG_NAME)
        if is_changed:
            recovery.delete_journal(self._directory)
        return repair if is_changed else None

    def _query_value(self, sql: str, *parameters: object) -> int:
        """Return the one integer that `sql` selects from the scratch database, or 0 for NULL."""
        return int(self._scratch.execute(sql, parameters).fetchone()[0] or 0)

    def _read_urls(self) -> None:
        """Add the uncataloged ids and URLs of every index and the journal to the table `listed`."""
        directories = self._directory, *self._rewrite_directories
        entries = chain(
            (line[:2] for directory in directories for line in read_index(directory, 0)),
            (row[:2] for row in recovery.read_journal(self._directory).docs.values()),
        )
        self._scratch.executemany(
            "INSERT OR IGNORE INTO listed (id, url) VALUES (?, ?)",
            ((doc_id, url) for doc_id, url in entries if doc_id > self._last_cataloged_id),
        )

    def _list_raw_numbers(self) -> set[int]:
        return {
            file_number
            for directory in (self._directory, *self._rewrite_directories)
            for file_number in list_raw_file_numbers(directory)
        }

    def _read_raw_files(self) -> None:
        """Scan the raw files into the tables `scanned` and `retained`.

        Raises Damaged if a record is corrupt.
        """
        for file_number in self._list_raw_numbers():
            self._read_raw_file(self._directory, file_number)
            for directory in self._rewrite_directories:
                with suppress(Damaged):  # The staged file was still being written.
                    self._read_raw_file(directory, file_number)
        mismatch = self._scratch.execute(
            """SELECT id, path FROM scanned JOIN listed USING (id)
            WHERE scanned.digest != listed.digest"""
        ).fetchone()
        if mismatch:
            raise Damaged(f"{mismatch[1]}: record {mismatch[0]} does not match its digest")
        self._scratch.execute(
            """INSERT INTO retained SELECT id, url, scanned.file, path, scanned.offset, length,
            sum(length) OVER (PARTITION BY scanned.file ORDER BY id) - length
            FROM scanned JOIN listed USING (id)"""
        )

    def _read_raw_file(self, directory: Path, file_number: int) -> None:
        """Add the complete records of both forms of raw file `file_number` to `scanned`."""
        for is_compressed in (False, True):
            path = get_raw_path(directory, file_number, compressed=is_compressed)
            with suppress(FileNotFoundError), closing(_open_raw_file(path)) as file:
                for doc_id, offset, body in _iter_complete_records(file):
                    length = get_record_length(doc_id, len(body))
                    self._scratch.execute(
                        "INSERT OR IGNORE INTO scanned VALUES (?, ?, ?, ?, ?, ?)",
                        (doc_id, file_number, str(path), offset, length, compute_digest(body)),
                    )

    def _is_raw_file_exact(self, file_number: int) -> bool:
        """Return whether raw file `file_number` consists of exactly its retained records."""
        path = get_stored_path(self._directory, file_number)
        if not (path.exists() and self._has_retained_prefix(path, file_number)):
            return False
        with closing(_open_raw_file(path)) as file:
            return file.seek(0, os.SEEK_END) == self._get_retained_size(file_number)

    def _has_retained_prefix(self, path: Path, file_number: int) -> bool:
        """Return whether `path` starts with the retained records of raw file `file_number`."""
        sql = "SELECT count(*) FROM retained WHERE file = ? AND (path != ? OR offset != old_offset)"
        return not self._query_value(sql, file_number, str(path))

    def _get_retained_size(self, file_number: int) -> int:
        return self._query_value("SELECT sum(length) FROM retained WHERE file = ?", file_number)

    def _iter_index_lines(self) -> Iterator[bytes]:
        for doc_id, url in self._scratch.execute("SELECT id, url FROM retained ORDER BY id"):
            yield encode_index_line(doc_id, url)

    def _is_index_exact(self) -> bool:
        with open_index(self._directory) as file:
            has_all_lines = all(file.read(len(line)) == line for line in self._iter_index_lines())
            return has_all_lines and not file.read(1)

    def _is_catalog_stale(self, catalog: Catalog) -> bool:
        """Return whether `catalog` has a record that was lost or is at another position."""
        end = catalog.get_extent().end
        return end.offset > self._get_retained_size(end.file_number) or bool(
            self._query_value(
                """SELECT count(*) FROM listed LEFT JOIN retained USING (id) WHERE digest NOTNULL
                AND (retained.file IS NOT listed.file OR retained.offset IS NOT listed.offset)"""
            )
        )

    def _write_index(self) -> None:
        """Rewrite doc_id.bin, and save the old one, which has the URLs of the lost records."""
        path = self._directory / INDEX_NAME
        if get_file_size(path):
            shutil.copy(path, disk.get_damaged_path(path))
        _replace_file(path, self._iter_index_lines())

    def _write_raw_file(self, file_number: int) -> None:
        """Reduce raw file `file_number` to its retained records.

        Complete records without a URL are saved in a `damaged-*` file.
        """
        path = get_raw_path(self._directory, file_number)
        unlisted = self._scratch.execute(
            """SELECT id, path, offset FROM scanned
            WHERE file = ? AND id > ? AND id NOT IN (SELECT id FROM listed) ORDER BY id""",
            (file_number, self._last_cataloged_id),
        ).fetchall()
        if unlisted:
            with disk.get_damaged_path(path).open("ab") as file:
                file.writelines(_iter_record_parts(unlisted))
            disk.fsync_path(disk.get_damaged_path(path))
        if path.exists() and self._has_retained_prefix(path, file_number):
            os.truncate(path, self._get_retained_size(file_number))
            disk.fsync_path(path)
        else:
            sql = "SELECT id, path, old_offset FROM retained WHERE file = ? ORDER BY id"
            _replace_file(path, _iter_record_parts(self._scratch.execute(sql, (file_number,))))
        get_raw_path(self._directory, file_number, compressed=True).unlink(missing_ok=True)

    def _update_catalog(self, catalog: Catalog) -> None:
        """Delete the rows of the lost records, and set the positions of the others."""
        db = catalog.db
        copy_database(db.connection, disk.get_damaged_path(db.path))
        lost_ids = self._scratch.execute(
            "SELECT id FROM listed WHERE digest NOTNULL AND id NOT IN (SELECT id FROM retained)"
        )
        moves = self._scratch.execute(
            """SELECT retained.file, retained.offset, id FROM retained JOIN listed USING (id)
            WHERE digest NOTNULL
            AND (retained.file, retained.offset) != (listed.file, listed.offset)"""
        )
        with db.transaction():
            catalog.retire_ids(self._last_cataloged_id)
            for batch in batched(lost_ids, SCAN_BATCH_SIZE, strict=False):
                catalog.delete_records([doc_id for (doc_id,) in batch])
            db.connection.executemany("UPDATE docs SET file = ?, offset = ? WHERE id = ?", moves)
            catalog.set_extent(reduce(Extent.add_record, catalog.iter_docs(), EMPTY_EXTENT))
            renew_identity(catalog)


def _open_raw_file(path: Path) -> RawFile:
    return FrameReader(path) if path.suffix == ".zst" else path.open("rb")


def _iter_complete_records(file: RawFile) -> Iterator[tuple[int, int, bytes]]:
    """Yield the id, offset and body of each record in `file`.

    A torn last record is skipped. Any other invalid data raises Damaged.
    """
    size = file.seek(0, os.SEEK_END)
    offset = 0
    while offset < size:
        file.seek(offset)
        id_text = file.read(MAX_HEADER_BYTES).partition(b"\t")[0]
        doc_id = int(id_text) if id_text.isdigit() else 0
        try:
            body = read_body(file, offset, doc_id)
        except Damaged:
            if doc_id and _is_torn_record(file, offset):
                return
            raise
        yield doc_id, offset, body
        offset += get_record_length(doc_id, len(body))


def _is_torn_record(file: RawFile, offset: int) -> bool:
    """Return whether the bytes from `offset` on are a proper prefix of one record."""
    size = file.seek(0, os.SEEK_END)
    file.seek(offset)
    head = file.read(MAX_HEADER_BYTES)
    fields = head.split(b"\t", 2)
    if len(fields) < 3:
        return offset + len(head) == size and not head.strip(_HEADER_CHARACTERS)
    if (
        not fields[1].isdigit()
        or offset + get_record_length(int(fields[0]), int(fields[1])) <= size
    ):
        return False
    # No page contains the end mark, so one here means that the size field is corrupt.
    window = head
    while END_MARK not in window:
        chunk = file.read(_READ_SIZE)
        if not chunk:
            return True
        window = window[-len(END_MARK) :] + chunk
    return False


def _iter_record_parts(locations: Iterable[tuple[int, str, int]]) -> Iterator[bytes]:
    """Yield the bytes of the records at `locations`, each an id, a path and an offset."""
    with ExitStack() as stack:
        files: dict[str, RawFile] = {}
        for doc_id, path, offset in locations:
            if path not in files:
                files[path] = stack.enter_context(closing(_open_raw_file(Path(path))))
            yield from encode_record(doc_id, read_body(files[path], offset, doc_id))


def _replace_file(path: Path, parts: Iterable[bytes]) -> None:
    """Replace `path` atomically, and keep its mode."""
    with disk.open_atomic_writer(path) as file:
        if path.exists():
            os.fchmod(file.fileno(), path.stat().st_mode)
        file.writelines(parts)


def reset_lost_pages(corpus: ShardSet) -> int:
    """Mark each URL whose record no shard has as due for a fetch, and return their number.

    Until then, the URL has its latest earlier version, if the corpus has one.
    """
    lost_count = 0
    for shard in corpus.shards:
        lost_pages = {page.url: page for page in iter_lost_pages(corpus, shard)}
        if not lost_pages:
            continue
        earlier_records = {
            row.url: row
            for row in corpus.iter_records()
            if row.url in lost_pages and row.id < lost_pages[row.url].doc_id
        }
        # This comes first, so that a job scans for these URLs even if this process is killed.
        renew_identity(shard)
        rows = (_build_lost_row(page, earlier_records.get(url)) for url, page in lost_pages.items())
        for batch in batched(rows, SCAN_BATCH_SIZE, strict=False):
            shard.commit([], batch, shard.get_extent())
        lost_count += len(lost_pages)
    return lost_count


def iter_lost_pages(corpus: ShardSet, shard: Catalog) -> Iterator[PageRow]:
    """Yield the rows of `shard` that name a body which no shard of `corpus` has."""
    for batch in batched(shard.iter_pages(), SCAN_BATCH_SIZE, strict=False):
        corpus.refresh()  # A new worker may have created the shard that has the record.
        records = corpus.find_records_by_digest([page.digest for page in batch if page.digest])
        yield from (page for page in batch if page.digest and page.digest not in records)


def _build_lost_row(page: PageRow, earlier_record: DocRow | None) -> PageRow:
    """Return the row that replaces `page`. It has no validators, so the fetch is not a 304."""
    return page.detach_record()._replace(
        digest=earlier_record.digest if earlier_record else None,
        doc_id=earlier_record.id if earlier_record else 0,
        job=LOST_VISIT,
        checked_at=0,
    )
