"""Merge corpora and shards into one new shard.

The result is built in a staging directory and then moved into the target. While that directory
exists, readers and crawls reject the corpus and another merge starts over, so the output of a
killed merge is never mistaken for a complete corpus.
"""

import shutil
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from itertools import batched
from pathlib import Path

from searchengine import defaults
from searchengine.errors import InvalidInputError
from searchengine.store.catalog import CATALOG_NAME, DOC_COLUMNS, SHARD_LOCK, Catalog, DocRow
from searchengine.store.commit_lock import REWRITE_LOCK
from searchengine.store.reader import Corpus
from searchengine.store.records import INDEX_NAME, get_raw_path, list_raw_file_numbers
from searchengine.store.recovery import open_recovered_catalog
from searchengine.store.removals import RemovalDatabase
from searchengine.store.shards import BATCH_SIZE, MERGE_STAGING_NAME, list_shard_directories
from searchengine.store.writer import CORPUS_LOCK, ShardWriter
from searchengine.system import disk

_GROUP_BYTES = 16 << 20
_GROUP_ROWS = 5000
# The records to retain are chosen in a scratch database, so memory does not limit their number.
_SCRATCH_SCHEMA = f"""
PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF;
CREATE TABLE records (shard, {DOC_COLUMNS});
CREATE TABLE current_digests (digest PRIMARY KEY) WITHOUT ROWID;
"""
_ID_CONFLICT_QUERY = """
SELECT id, min(shard), max(shard) FROM records GROUP BY id
HAVING min(url) != max(url) OR min(digest) != max(digest) LIMIT 1
"""
# Of one job's records of one URL, retain those that are current, or else the latest. After a
# catalog rebuild the job is unknown, so all are retained. Then retain each body's first record.
_RETAINED_RECORDS_QUERY = f"""
WITH candidates AS (
    SELECT rowid AS row_id, *, digest IN current_digests AS is_current FROM records
),
versions AS (
    SELECT row_id, id, digest, is_current, job, row_number() OVER (
        PARTITION BY url, job ORDER BY is_current DESC, fetched DESC, id DESC
    ) AS rank
    FROM candidates
),
bodies AS (
    SELECT row_id, row_number() OVER (PARTITION BY digest ORDER BY id, row_id) AS rank
    FROM versions WHERE is_current OR rank = 1 OR job = ''
)
SELECT shard, {DOC_COLUMNS} FROM records
WHERE rowid IN (SELECT row_id FROM bodies WHERE rank = 1) ORDER BY id
"""


@dataclass(frozen=True)
class MergeResult:
    shard_count: int
    record_count: int
    duplicate_count: int
    # The aliases that were omitted because no source has their record.
    orphan_count: int


def merge_corpora(
    sources: Sequence[Path], target: Path, *, max_raw_bytes: int = defaults.DOC_RAW_MAX_BYTES
) -> MergeResult:
    """Merge the corpora or shards in `sources` into `target`, which must have no corpus.

    The sources are locked and recovered as a crawl would recover them, and are otherwise unchanged.
    """
    for source in sources:
        if not list_shard_directories(source):
            raise InvalidInputError(f"there is no corpus in {source}")
    _check_target(target)
    with ExitStack() as stack:
        corpus = stack.enter_context(
            Corpus(*(source.resolve() for source in sources), include_hidden=True)
        )
        for shard in corpus.shards:
            stack.enter_context(disk.acquire_lock(shard.directory / SHARD_LOCK))
            stack.enter_context(disk.wait_for_lock(shard.directory / REWRITE_LOCK, shared=True))
            open_recovered_catalog(shard.directory).close()
        stack.enter_context(disk.acquire_lock(target / CORPUS_LOCK))
        _check_target(target)
        staging_directory = target / MERGE_STAGING_NAME
        _discard_unfinished_merge(staging_directory)
        try:
            staging_directory.mkdir()
            disk.fsync_path(target)
            _copy_removals(corpus, target)
            result = _build_shard(corpus, staging_directory, max_raw_bytes)
            for path in _list_shard_files(staging_directory):
                path.replace(target / path.name)
        except BaseException:
            _discard_unfinished_merge(staging_directory)
            raise
        _remove_staging_directory(staging_directory)
    return result


def _check_target(target: Path) -> None:
    if not (target / MERGE_STAGING_NAME).exists() and list_shard_directories(target):
        raise InvalidInputError(
            f"{target} already holds a corpus; name a new directory with -s DATA_DIR"
        )


def _copy_removals(corpus: Corpus, target: Path) -> None:
    """Copy the removals and hidden pages of `corpus` to `target`.

    A removal in any source, or already in `target`, applies to every source.
    """
    target_database = RemovalDatabase(target)
    corpus.removal_databases.append(target_database)
    if blocklist := corpus.get_blocklist():
        target_database.update_removals(blocklist.removals, [], [])
    for source_database in corpus.removal_databases[:-1]:
        for pages in source_database.iter_hidden_batches():
            target_database.update_hidden(hide=pages)


def _list_shard_files(directory: Path) -> list[Path]:
    raw_paths = [get_raw_path(directory, number) for number in list_raw_file_numbers(directory)]
    return [*raw_paths, directory / INDEX_NAME, directory / CATALOG_NAME]


def _discard_unfinished_merge(staging_directory: Path) -> None:
    """Delete `staging_directory` if it exists, with any files already moved from it."""
    if staging_directory.exists():
        for path in _list_shard_files(staging_directory.parent):
            path.unlink(missing_ok=True)
        _remove_staging_directory(staging_directory)


def _remove_staging_directory(staging_directory: Path) -> None:
    disk.fsync_path(staging_directory.parent)
    shutil.rmtree(staging_directory)
    disk.fsync_path(staging_directory.parent)


def _build_shard(corpus: Corpus, staging_directory: Path, max_raw_bytes: int) -> MergeResult:
    with closing(sqlite3.connect(staging_directory / "plan.sqlite")) as scratch:
        total_count = _load_records(corpus, scratch)
        with closing(ShardWriter(staging_directory, max_raw_bytes=max_raw_bytes)) as writer:
            catalog = writer.catalog
            record_count = 0
            for group in _iter_record_groups(corpus.shards, scratch):
                writer.append_group(group, [])
                record_count += len(group)
                # For `compact --keep`, old versions count as superseded at the time of the merge.
                with catalog.db.transaction():
                    catalog.change_log.append_changes([(row.url, row.digest) for row, *_ in group])
            orphan_count = _copy_pages(corpus, writer)
            catalog.retire_ids(corpus.get_last_id())
            # Only the main database file is moved, so the write-ahead log must be empty.
            catalog.db.truncate_wal()
    return MergeResult(len(corpus.shards), record_count, total_count - record_count, orphan_count)


def _load_records(corpus: Corpus, scratch: sqlite3.Connection) -> int:
    """Copy the rows of the unremoved records of `corpus` to `scratch`, and return their number.

    Raises InvalidInputError if two different records have the same id.
    """
    shards = corpus.shards
    scratch.executescript(_SCRATCH_SCHEMA)
    with scratch:
        scratch.executemany(
            "INSERT OR IGNORE INTO current_digests VALUES (?)",
            ((page.digest,) for page in corpus.iter_pages() if page.digest),
        )
        row_count = scratch.executemany(
            f"INSERT INTO records VALUES (?{', ?' * len(DocRow._fields)})",
            (
                (shard_index, *row)
                for shard_index, shard in enumerate(shards)
                for row in _iter_unremoved_records(corpus, shard)
            ),
        ).rowcount
    for doc_id, first_index, second_index in scratch.execute(_ID_CONFLICT_QUERY).fetchall():
        raise InvalidInputError(
            f"id {doc_id} names different records in {shards[first_index].directory} and"
            f" {shards[second_index].directory}; only shards that shared their ids can be merged"
        )
    return row_count


def _iter_unremoved_records(corpus: Corpus, shard: Catalog) -> Iterator[DocRow]:
    for rows in batched(shard.iter_docs(), BATCH_SIZE, strict=False):
        removed_ids = corpus.find_removed_ids(rows)
        yield from (row for row in rows if row.id not in removed_ids)


def _iter_record_groups(
    shards: list[Catalog], scratch: sqlite3.Connection
) -> Iterator[list[tuple[DocRow, bytes, bytes]]]:
    """Yield the row, body and packed links of each retained record, in groups and in id order."""
    group = []
    group_bytes = 0
    for shard_index, *values in scratch.execute(_RETAINED_RECORDS_QUERY):
        shard = shards[shard_index]
        row = DocRow(*values)
        group.append((row, shard.read_body(row), shard.read_packed_links(row.id)))
        group_bytes += row.size
        if group_bytes >= _GROUP_BYTES or len(group) >= _GROUP_ROWS:
            yield group
            group = []
            group_bytes = 0
    yield group


def _copy_pages(corpus: Corpus, writer: ShardWriter) -> int:
    """Copy each URL's latest row, with the id of the retained record. Return the orphan count."""
    orphan_count = 0
    for batch in batched(corpus.iter_pages(), _GROUP_ROWS, strict=False):
        rows = writer.catalog.find_docs("digest", [page.digest for page in batch if page.digest])
        ids = {None: 0} | {row.digest: row.id for row in rows}
        pages = [page._replace(doc_id=ids[page.digest]) for page in batch if page.digest in ids]
        writer.append_group([], pages)
        orphan_count += len(batch) - len(pages)
    return orphan_count
