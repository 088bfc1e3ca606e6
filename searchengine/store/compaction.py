"""Reclaim the space of removed and superseded records, and compress raw files.

Each raw file is replaced by a copy. The copy and a matching `doc_id.bin` are written to a staging
directory while crawls continue. Then, under the exclusive commit lock, the copy catches up with
what was appended meanwhile, and one catalog transaction commits it. If the process is killed before
the staged files are moved into the shard, the next process to open the shard moves them. Until
then, readers find the records in the staging directory.
"""

import math
import mmap
import os
import shutil
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, closing, nullcontext
from dataclasses import dataclass, field, replace
from itertools import batched, groupby, takewhile
from pathlib import Path
from typing import BinaryIO, NamedTuple

from searchengine.errors import Damaged, InvalidInputError, LockHeldError, UserError
from searchengine.store import recovery
from searchengine.store.catalog import SHARD_LOCK, Catalog, DocRow
from searchengine.store.changelog import Cursor
from searchengine.store.commit_lock import REWRITE_LOCK, CommitLock, get_corpus_root
from searchengine.store.delta import CorpusDelta, get_latest_cursor
from searchengine.store.reader import Corpus
from searchengine.store.records import (
    INDEX_NAME,
    FrameWriter,
    build_corruption_error,
    encode_index_line,
    encode_record,
    get_file_size,
    get_raw_path,
    get_raw_size,
    get_record_length,
    get_rewrite_directory,
    get_stored_path,
    is_compressed,
    open_raw_file,
    read_verified_body,
)
from searchengine.store.shards import BATCH_SIZE
from searchengine.system import disk

# For this long, a running crawl may roll back a replacement if the site turns out to be failing.
_ROLLBACK_WINDOW_SECONDS = 60
_MAX_UNLOCKED_ATTEMPTS = 2
_COPY_CHUNK_BYTES = 16 << 20
_ASSUMED_COMPRESSION_RATIO = 3


class InsufficientSpaceError(UserError):
    """The disk cannot hold the copy of a raw file."""


@dataclass(frozen=True, kw_only=True)
class CompactOptions:
    # Versions that were superseded within this many seconds are retained.
    keep_seconds: float = 0
    compress: bool = False
    # A file without removed records is rewritten only if more than this share of it is superseded.
    min_garbage_ratio: float = 0


@dataclass(frozen=True)
class CompactionResult:
    """What a compaction did. `problems` has an error message for each damaged file it skipped."""

    file_count: int = 0
    removed_count: int = 0
    superseded_count: int = 0
    freed_bytes: int = 0
    problems: list[str] = field(default_factory=list)


class _FilePlan(NamedTuple):
    """The records to drop from one raw file, whose ids are above `after_id` and up to `last_id`."""

    file_number: int
    after_id: int
    last_id: int
    dropped_ids: set[int]
    # Those of `dropped_ids` that a removal matches. The others are superseded.
    removed_ids: set[int]
    garbage_ratio: float


def compact_corpus(data_dir: Path, options: CompactOptions) -> CompactionResult:
    """Compact every shard of `data_dir`. Crawls and readers may run meanwhile.

    Raises InsufficientSpaceError at the end if the copy of some file did not fit on the disk.
    """
    root = get_corpus_root(data_dir)
    if root != data_dir:
        raise InvalidInputError(
            f"{data_dir} is one shard, whose records other shards may refer to; compact {root}"
        )
    with (
        Corpus(data_dir, include_hidden=True) as corpus,
        closing(_Compactor(corpus, data_dir, options)) as compactor,
    ):
        for shard in corpus.shards:
            compactor.compact_shard(shard)
        space_error = compactor.retry_deferred_files()
        if corpus.get_blocklist():
            # Files that a repair has set aside, and the write-ahead log, may hold removed pages.
            for shard in corpus.shards:
                for path in shard.directory.glob(f"{disk.DAMAGED_PREFIX}*"):
                    path.unlink()
                shard.db.truncate_wal()
        if space_error:
            raise space_error
        return compactor.result


def compress_shard(
    shard: Catalog,
    after_id: int,
    file_count: int,
    check_cancelled: Callable[[], None] = lambda: None,
) -> int:
    """Compress the first `file_count` raw files of `shard`, and return the last id in them.

    Files whose records are all at or below `after_id` are skipped.
    """
    commit_lock = CommitLock(shard.directory)
    with disk.acquire_lock(shard.directory / REWRITE_LOCK):
        _recover_after_kill(shard, commit_lock)
        for file_number, rows in groupby(shard.iter_docs(after_id), lambda row: row.file_number):
            if file_number >= file_count:
                break
            if not is_compressed(shard.directory, file_number):
                rewrite = RawFileRewrite(
                    shard, file_number, after_id, (), compress=True, check_cancelled=check_cancelled
                )
                with closing(rewrite):
                    rewrite.copy_records()
                    with commit_lock.acquire_exclusive():
                        recovery.recover_shard(shard)
                        rewrite.commit()
            after_id = max(row.id for row in rows)
    return after_id


def _recover_after_kill(shard: Catalog, commit_lock: CommitLock) -> None:
    """Finish or discard whatever a killed crawl or compaction has left in `shard`."""
    with commit_lock.acquire_exclusive():
        recovery.recover_shard(shard)
    recovery.discard_rewrites(shard.directory)


class _Compactor:
    """Decides which records of `corpus` to drop, and rewrites the raw files that contain them."""

    def __init__(self, corpus: Corpus, data_dir: Path, options: CompactOptions) -> None:
        self.result = CompactionResult()
        self._corpus = corpus
        self._options = options
        self._commit_lock = CommitLock(data_dir)
        self._cursor: Cursor = {}
        # For each file whose copy did not fit: its shard, the id before its first, and the error.
        self._deferred_files: list[tuple[Catalog, int, InsufficientSpaceError]] = []
        with self._commit_lock.acquire_exclusive():
            lock_paths = [shard.directory / SHARD_LOCK for shard in corpus.shards]
            self._crawl_start_times = {
                path.parent: path.stat().st_mtime for path in filter(_is_locked, lock_paths)
            }
        now = time.time()
        first_start_time = min(self._crawl_start_times.values(), default=now)
        rollback_since = max(first_start_time, now - _ROLLBACK_WINDOW_SECONDS)
        self._recent_changes = CorpusDelta(corpus, min(rollback_since, now - options.keep_seconds))

    def compact_shard(self, shard: Catalog) -> None:
        """Compact each raw file of `shard`. A file whose copy does not fit is deferred."""
        after_id = 0
        last_id = shard.get_last_id()
        while (file_last_id := self._compact_next_file(shard, after_id, last_id)) is not None:
            after_id = file_last_id

    def retry_deferred_files(self) -> InsufficientSpaceError | None:
        """Retry the deferred files while that frees space, and return an error if any is left."""
        previous_count = math.inf
        while 0 < len(self._deferred_files) < previous_count:
            deferred_files = self._deferred_files
            previous_count = len(deferred_files)
            self._deferred_files = []
            for shard, after_id, _ in deferred_files:
                self._compact_next_file(shard, after_id, shard.get_last_id())
        return next((error for _, _, error in self._deferred_files), None)

    def _compact_next_file(self, shard: Catalog, after_id: int, last_id: int) -> int | None:
        """Compact the file of the first record after `after_id`, and return the file's last id.

        Returns None if there is no such record, or if `after_id` has reached `last_id`.
        """
        with disk.wait_for_lock(shard.directory / REWRITE_LOCK):
            _recover_after_kill(shard, self._commit_lock)
            plan = self._plan_next_file(shard, after_id) if after_id < last_id else None
            if not plan:
                return None
            try:
                self._compact_file(shard, plan)
            except InsufficientSpaceError as error:
                self._deferred_files.append((shard, after_id, error))
            except Damaged as error:
                self.result = replace(self.result, problems=[*self.result.problems, str(error)])
            return plan.last_id

    def _plan_next_file(self, shard: Catalog, after_id: int) -> _FilePlan | None:
        """Choose the records to drop from the file of the first record after `after_id`."""
        self._corpus.refresh()
        self._cursor = self._recent_changes.load_changes()
        for file_number, rows in groupby(shard.iter_docs(after_id), lambda row: row.file_number):
            dropped_ids = set()
            removed_ids = set()
            total_bytes = 1
            garbage_bytes = 0
            for batch in batched(rows, BATCH_SIZE, strict=False):
                removed_ids |= self._corpus.find_removed_ids(batch)
                current_urls = self._corpus.get_current_urls(batch)
                for row in batch:
                    total_bytes += row.size
                    if row.id in removed_ids or not (
                        row.id in current_urls or self._recent_changes.contains_record(row.id)
                    ):
                        dropped_ids.add(row.id)
                        garbage_bytes += row.size
            return _FilePlan(
                file_number, after_id, row.id, dropped_ids, removed_ids, garbage_bytes / total_bytes
            )
        return None

    def _compact_file(self, shard: Catalog, plan: _FilePlan) -> None:
        """Rewrite the file of `plan`, if that drops enough records or compresses it.

        If a crawl makes a dropped record current again during the copy, the copy is repeated. The
        last attempt holds the commit lock throughout, so it cannot be invalidated.
        """
        file_number = plan.file_number
        was_compressed = is_compressed(shard.directory, file_number)
        is_open = (
            shard.directory in self._crawl_start_times
            and file_number >= shard.get_extent().end.file_number
        )
        compress = was_compressed or (self._options.compress and not is_open)
        has_garbage = plan.removed_ids or plan.garbage_ratio > self._options.min_garbage_ratio
        if not has_garbage and compress == was_compressed:
            return
        old_size = get_file_size(get_stored_path(shard.directory, file_number))
        for attempt in range(_MAX_UNLOCKED_ATTEMPTS + 1):
            is_last_attempt = attempt == _MAX_UNLOCKED_ATTEMPTS
            with ExitStack() as stack:
                if is_last_attempt:
                    stack.enter_context(self._commit_lock.acquire_exclusive())
                    self._retain_changed_records(plan)
                rewrite = RawFileRewrite(
                    shard, file_number, plan.after_id, plan.dropped_ids, compress=compress
                )
                stack.enter_context(closing(rewrite)).copy_records()
                with nullcontext() if is_last_attempt else self._commit_lock.acquire_exclusive():
                    recovery.recover_shard(shard)
                    if not self._retain_changed_records(plan):
                        self._release_references(shard, plan.dropped_ids)
                        rewrite.commit()
                        break
        new_size = get_file_size(get_stored_path(shard.directory, file_number))
        self.result = CompactionResult(
            self.result.file_count + 1,
            self.result.removed_count + len(plan.dropped_ids & plan.removed_ids),
            self.result.superseded_count + len(plan.dropped_ids - plan.removed_ids),
            self.result.freed_bytes + max(0, old_size - new_size),
            self.result.problems,
        )

    def _retain_changed_records(self, plan: _FilePlan) -> bool:
        """Remove from `plan.dropped_ids` the records that have gained or lost a URL meanwhile.

        Returns whether there were any. Records that a removal matches are still dropped.
        """
        self._corpus.refresh()
        with closing(CorpusDelta(self._corpus, self._cursor)) as delta:
            self._cursor = get_latest_cursor(self._corpus)
            rows = self._corpus.get_records([*filter(delta.contains_record, plan.dropped_ids)])
        retained_ids = rows.keys() - self._corpus.find_removed_ids([*rows.values()])
        plan.dropped_ids.difference_update(retained_ids)
        return bool(retained_ids)

    def _release_references(self, shard: Catalog, dropped_ids: set[int]) -> None:
        """Point each page row that refers to `dropped_ids` at another record of its body, or none.

        Such a row belongs to a removed URL, or is outdated by a row in another shard.
        """
        for ids in batched(dropped_ids, BATCH_SIZE, strict=False):
            digests = [row.digest for row in shard.find_docs("id", ids)]
            # The order is descending, so each digest is left with its lowest id.
            rows = sorted(self._corpus.find_doc_rows("digest", digests), reverse=True)
            other_ids = {row.digest: row.id for row in rows if row.id not in dropped_ids}
            for catalog in self._corpus.shards:
                pages = [
                    page._replace(doc_id=other_ids[page.digest])
                    if page.digest in other_ids
                    else page.detach_record()
                    for page in catalog.find_pages("digest", digests)
                ]
                catalog.db.replace_rows("pages", [*map(tuple, pages)])

    def close(self) -> None:
        self._recent_changes.close()


def _is_locked(lock_path: Path) -> bool:
    try:
        disk.acquire_lock(lock_path).close()
    except LockHeldError:
        return True
    return False


class RawFileRewrite:
    """Replaces raw file `file_number` with a copy that lacks `dropped_ids`, or is compressed.

    `after_id` is the last id before the file's first. `check_cancelled` is called for each record,
    and may raise to abort the copy. The caller holds the shard's REWRITE_LOCK.
    """

    def __init__(
        self,
        catalog: Catalog,
        file_number: int,
        after_id: int,
        dropped_ids: Collection[int],
        *,
        compress: bool,
        check_cancelled: Callable[[], None] = lambda: None,
    ) -> None:
        self._catalog = catalog
        self._file_number = file_number
        self._after_id = after_id
        self._dropped_ids = dropped_ids
        self._check_cancelled = check_cancelled
        self._rewrite_directory = get_rewrite_directory(
            catalog.directory, catalog.get_rewrite_count() + 1
        )
        self._old_path = get_stored_path(catalog.directory, file_number)
        self._new_path = get_raw_path(self._rewrite_directory, file_number, compressed=compress)
        # The uncompressed size of the copy, and how much of the old `doc_id.bin` has been read.
        self._raw_size = self._index_offset = 0
        # The new offset and the id of each record that has moved.
        self._new_offsets: list[tuple[int, int]] = []
        self._dropped_rows: list[DocRow] = []
        self._check_free_space(compress=compress)
        self._files = ExitStack()
        self._rewrite_directory.mkdir()
        self._raw_file: BinaryIO = self._files.enter_context(self._new_path.open("wb"))
        self._frame_writer = FrameWriter(self._raw_file) if compress else None
        self._index_file: BinaryIO | None = None

    def _iter_remaining_rows(self) -> Iterator[DocRow]:
        rows = self._catalog.iter_docs(self._after_id)
        return takewhile(lambda row: row.file_number == self._file_number, rows)

    def _check_free_space(self, *, compress: bool) -> None:
        """Raise InsufficientSpaceError unless the retained records and their index fit on disk."""
        directory = self._catalog.directory
        raw_bytes = 0
        index_bytes = get_file_size(directory / INDEX_NAME) if self._dropped_ids else 0
        for row in self._iter_remaining_rows():
            if row.id in self._dropped_ids:
                index_bytes -= len(encode_index_line(row.id, row.url))
            else:
                raw_bytes += get_record_length(row.id, row.size)
        if is_compressed(directory, self._file_number):
            uncompressed_bytes = max(1, get_raw_size(directory, self._file_number))
            raw_bytes = raw_bytes * get_file_size(self._old_path) // uncompressed_bytes
        elif compress:
            raw_bytes //= _ASSUMED_COMPRESSION_RATIO
        required_bytes = raw_bytes + index_bytes
        free_bytes = shutil.disk_usage(directory).free
        if free_bytes < required_bytes:
            raise InsufficientSpaceError(
                f"rewriting {self._old_path} needs {required_bytes / (1 << 20):,.1f} MiB of free"
                f" disk space for the retained records, but {free_bytes / (1 << 20):,.1f} MiB is"
                " free"
            )

    def copy_records(self) -> None:
        """Copy and fsync the records that the catalog has listed since the previous call."""
        output = self._frame_writer or self._raw_file
        previous_drop_count = len(self._dropped_rows)
        with closing(open_raw_file(self._catalog.directory, self._file_number)) as source:
            for row in self._iter_remaining_rows():
                self._check_cancelled()
                self._after_id = row.id
                if row.id in self._dropped_ids:
                    self._dropped_rows.append(row)
                    continue
                body = read_verified_body(source, row.offset, row.id, row.digest)
                output.write(b"".join(encode_record(row.id, body)))
                if self._raw_size != row.offset:
                    self._new_offsets.append((self._raw_size, row.id))
                self._raw_size += get_record_length(row.id, len(body))
        _sync_file(self._raw_file)
        if self._dropped_rows:
            self._copy_index(self._dropped_rows[previous_drop_count:])

    def _copy_index(self, dropped_rows: list[DocRow]) -> None:
        """Copy the rest of the committed `doc_id.bin`, without the lines of `dropped_rows`."""
        path = self._catalog.directory / INDEX_NAME
        end = self._catalog.get_extent().index_size
        output = self._index_file = self._index_file or self._files.enter_context(
            (self._rewrite_directory / INDEX_NAME).open("wb")
        )
        with path.open("rb") as file, mmap.mmap(file.fileno(), end, prot=mmap.PROT_READ) as lines:

            def copy_until(stop: int) -> None:
                for start in range(self._index_offset, stop, _COPY_CHUNK_BYTES):
                    output.write(lines[start : min(start + _COPY_CHUNK_BYTES, stop)])

            for row in dropped_rows:
                line = encode_index_line(row.id, row.url)
                start = self._index_offset
                if lines[start : start + len(line)] != line:
                    start = lines.find(b"\n" + line, start) + 1
                    if not start:
                        raise build_corruption_error(
                            path, self._index_offset, f"the line of record {row.id} is missing"
                        )
                copy_until(start)
                self._index_offset = start + len(line)
            copy_until(end)
            self._index_offset = end
        _sync_file(output)

    def commit(self) -> None:
        """Finish the copy, commit it to the catalog, and move it into the shard.

        The caller holds the commit lock exclusively, and has recovered the shard.
        """
        directory = self._catalog.directory
        self.copy_records()
        if self._frame_writer:
            self._frame_writer.write_seek_table()
        _sync_file(self._raw_file)
        stat = self._old_path.stat()
        os.utime(self._new_path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
        self._new_path.chmod(stat.st_mode)
        disk.fsync_path(self._rewrite_directory)
        disk.fsync_path(directory)
        if self._dropped_rows:
            recovery.write_retired_id(directory, self._catalog.get_last_id())
            recovery.delete_journal(directory)
        with self._catalog.db.transaction():
            self._update_catalog(self._catalog)
        recovery.install_rewrite(self._rewrite_directory)

    def _update_catalog(self, catalog: Catalog) -> None:
        catalog.increment_rewrite_count()
        if not self._index_file:
            return
        ids = [row.id for row in self._dropped_rows]
        catalog.retire_ids(catalog.get_last_id())
        catalog.delete_records(ids)
        catalog.change_log.append_dropped_ids(ids)
        db = catalog.db
        db.connection.executemany("UPDATE docs SET offset = ? WHERE id = ?", self._new_offsets)
        db.execute("UPDATE extent SET index_size = ?", self._index_file.tell())
        db.execute("UPDATE extent SET offset = ? WHERE file = ?", self._raw_size, self._file_number)

    def close(self) -> None:
        """Close the staged files, and delete them unless they have been committed."""
        directory = self._catalog.directory
        try:
            self._files.close()
        finally:
            last_committed = get_rewrite_directory(directory, self._catalog.get_rewrite_count())
            if self._rewrite_directory != last_committed:
                recovery.discard_rewrites(directory)


def _sync_file(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())
