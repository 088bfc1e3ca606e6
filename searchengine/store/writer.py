"""Write the pages that a job fetches, as new records, aliases of existing ones, or removals.

`CorpusWriter` decides what to store, and `ShardWriter` appends it in a crash-safe order.
"""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path
from typing import NamedTuple

from searchengine import defaults
from searchengine.errors import Damaged, LockHeldError
from searchengine.reasons import StoreResult
from searchengine.store.catalog import (
    CATALOG_NAME,
    SHARD_LOCK,
    Catalog,
    DocRow,
    Extent,
    PageRow,
    pack_links,
)
from searchengine.store.commit_lock import CommitLock
from searchengine.store.position import ShardPosition, read_position
from searchengine.store.reader import Corpus
from searchengine.store.records import (
    INDEX_NAME,
    Position,
    compute_digest,
    encode_index_line,
    encode_record,
    escape_end_marks,
    get_raw_path,
    is_compressed,
)
from searchengine.store.recovery import (
    APPEND_LOCK,
    open_recovered_catalog,
    recover_shard,
    write_journal,
)
from searchengine.store.shards import list_shard_directories
from searchengine.store.volatility import Comparison, VolatilityTracker
from searchengine.system import disk

CORPUS_LOCK = "corpus.lock"
# A URL's new row is at least this many seconds later than its last, even if the clock goes back.
_MIN_CHECKED_STEP = 0.001

# Takes a count and the highest id in the local corpus. Reserves that many consecutive unused ids
# above it, and returns the first.
ReserveIds = Callable[[int, int], int]


@dataclass(slots=True)
class PageWrite:
    """The result of fetching `url`. A `digest` of None means that the page is gone."""

    url: str
    body: bytes = b""
    digest: str | None = None
    packed_links: bytes = b""
    charset: str = "utf-8"
    etag: str | None = None
    last_modified: str | None = None
    directives: str = ""
    canonical: str | None = None
    fetched_at: float = field(default_factory=time.time)
    # Overrides the writer's job name, so that one job can store a URL more than once.
    job: str = ""

    @classmethod
    def from_html(cls, url: str, html: str | bytes, links: Sequence[str] = ()) -> PageWrite:
        """Build the write that stores `html` at `url`. If `html` is bytes, it must be UTF-8."""
        body = escape_end_marks(html if isinstance(html, bytes) else html.encode(errors="replace"))
        return cls(url, body, compute_digest(body), pack_links(links))


class WriteResult(NamedTuple):
    """The outcome of one `PageWrite`. `replaced_id` is the URL's previous record, if it changed."""

    doc_id: int | None
    outcome: StoreResult
    replaced_id: int | None = None


def recover_idle_shards(data_dir: Path) -> None:
    """Recover each shard of `data_dir` that no running worker has locked."""
    for directory in list_shard_directories(data_dir):
        with (
            suppress(LockHeldError),
            CommitLock(data_dir).acquire_shared(),
            disk.acquire_lock(directory / SHARD_LOCK),
        ):
            open_recovered_catalog(directory).close()


class CorpusWriter:
    """Writes the pages of `job` to the corpus in `data_dir`.

    Without `reserve_ids` it locks the corpus, and assigns consecutive ids. With `reserve_ids` it is
    one worker of a Redis crawl, and writes to the first shard that no other worker has locked.

    A writer that `is_secondary` belongs to a worker process whose coordinator has locked the
    corpus. The two append to the same files in turn.
    """

    def __init__(
        self,
        data_dir: Path,
        *,
        job: str,
        max_raw_bytes: int = defaults.DOC_RAW_MAX_BYTES,
        reserve_ids: ReserveIds | None = None,
        is_secondary: bool = False,
    ) -> None:
        self._job = job
        self.is_shared = bool(reserve_ids)
        self._reserve_ids = reserve_ids or (lambda _, highest_id: highest_id + 1)
        with ExitStack() as stack:
            if not is_secondary:
                corpus_lock = disk.acquire_lock(data_dir / CORPUS_LOCK, shared=self.is_shared)
                stack.enter_context(corpus_lock)
                recover_idle_shards(data_dir)
            self._commit_lock = CommitLock(data_dir)
            with self._commit_lock.acquire_shared():
                self.shard = (
                    _open_free_shard(data_dir, max_raw_bytes)
                    if self.is_shared
                    else ShardWriter(
                        data_dir, max_raw_bytes=max_raw_bytes, is_secondary=is_secondary
                    )
                )
            stack.enter_context(closing(self.shard))
            self._corpus = stack.enter_context(Corpus(data_dir))
            self._resources = stack.pop_all()

    def write_pages(self, writes: Sequence[PageWrite]) -> list[WriteResult]:
        """Commit `writes` as one group, and return their results once they are durable.

        A write that the blocklist matches is skipped, with the outcome "removed".
        """
        with self._commit_lock.acquire_shared():
            if self.is_shared:
                self._corpus.refresh()
            blocklist = self._corpus.get_blocklist()
            if not blocklist:
                return self._commit_group(writes)
            pairs = [(write, blocklist.is_blocked(write.url, write.digest)) for write in writes]
            results = iter(self._commit_group([write for write, blocked in pairs if not blocked]))
        return [WriteResult(None, "removed") if blocked else next(results) for _, blocked in pairs]

    def recover_commit(self) -> None:
        """Finish or undo the commit of a worker that has died, if it left one."""
        with self._commit_lock.acquire_shared(), self.shard.lock_for_append():
            pass

    def restore_pages(self, pages: Sequence[PageRow]) -> None:
        """Make each row of `pages` the current row of its URL, in every shard's view.

        A URL has no page afterwards if its row has no digest, or if a compaction has dropped that
        record. The job whose fetch is rolled back can store the URL again.
        """
        with self._commit_lock.acquire_shared(), self.shard.lock_for_append():
            self._corpus.refresh()
            digests = [page.digest for page in pages if page.digest]
            records = self._corpus.find_records_by_digest(digests)
            rows = [page if page.digest in records else page.detach_record() for page in pages]
            self.shard.append_group([], self._supersede_current_rows(rows))

    def _supersede_current_rows(self, pages: Sequence[PageRow]) -> list[PageRow]:
        """Return `pages`, adjusted to take precedence over the current rows of their URLs."""
        rows = {page.url: page for page in pages}
        # A row that names the job of the last fetch would make the writer skip its next fetch.
        for url, current in self._corpus.get_pages([*rows]).items():
            if rows[url].job == current.job:
                rows[url] = rows[url]._replace(job="")
        # This shard's row is overwritten. Between shards, the highest `checked_at` is current.
        for catalog in self._corpus.shards:
            if catalog.directory != self.shard.directory:
                for other in catalog.find_pages("url", [*rows]):
                    row = rows[other.url]
                    checked_at = max(row.checked_at, other.checked_at + _MIN_CHECKED_STEP)
                    rows[other.url] = row._replace(checked_at=checked_at)
        return [*rows.values()]

    def _commit_group(self, writes: Sequence[PageWrite]) -> list[WriteResult]:
        """Commit `writes`. Changes are detected first, so that no other worker waits for that."""
        urls = [write.url for write in writes]
        tracker = None
        if stored_pages := self._corpus.get_pages(urls):
            tracker = VolatilityTracker(self._corpus.shards, stored_pages)
            # Only the first write of a URL in this group is compared with its stored page.
            uncompared = dict(stored_pages)
            writes = [
                self._detect_change(write, uncompared.pop(write.url, None), tracker)
                for write in writes
            ]
        with self.shard.lock_for_append():
            results, pages = self._append_writes(writes, self._corpus.get_pages(urls))
            if tracker:
                tracker.save_state(self.shard.catalog, pages)
        return results

    def _append_writes(
        self, writes: Sequence[PageWrite], stored_pages: dict[str, PageRow]
    ) -> tuple[list[WriteResult], dict[str, PageRow]]:
        """Append a record for each new body in `writes`, and update the row of each URL.

        Returns the result of each write, and the new rows by URL.
        """
        digests = [write.digest for write in writes if write.digest]
        records = self._corpus.find_records_by_digest(digests)
        ids_by_digest = {digest: row.id for digest, row in records.items()}
        new_count = len(set(digests) - ids_by_digest.keys())
        highest_id = self._corpus.get_last_id()
        new_ids = count(self._reserve_ids(new_count, highest_id) if new_count else 0)
        docs = []
        pages = {}
        results = []
        for write in writes:
            previous = stored_pages.get(write.url)
            if previous and previous.digest and previous.job == (write.job or self._job):
                # This job has stored the URL already, as happens after a crash and a resume.
                results.append(WriteResult(previous.doc_id, "unchanged"))
                continue
            outcome: StoreResult = "alias" if write.digest else "removed"
            if write.digest and write.digest not in ids_by_digest:
                doc = self._build_doc_row(write, next(new_ids))
                ids_by_digest[write.digest] = doc.id
                docs.append((doc, write.body, write.packed_links))
                outcome = "stored"
            doc_id = ids_by_digest[write.digest] if write.digest else None
            if previous and previous.digest == write.digest:
                results.append(WriteResult(doc_id, "unchanged"))
            else:
                replaced_id = previous.doc_id if previous and previous.digest else None
                results.append(WriteResult(doc_id, outcome, replaced_id))
            if previous or doc_id:
                page = self._build_page_row(write, doc_id or 0, previous)
                pages[write.url] = stored_pages[write.url] = page
        if pages:
            self.shard.append_group(docs, list(pages.values()))
        return results, pages

    def _detect_change(
        self, write: PageWrite, stored_page: PageRow | None, tracker: VolatilityTracker
    ) -> PageWrite:
        """Return `write`, with the digest of `stored_page` if it needs no record of its own."""
        if not (stored_page and write.digest) or stored_page.job == (write.job or self._job):
            return write
        if write.digest == stored_page.digest:
            if tracker.is_tracking(write.url):
                tracker.observe_fetch(stored_page, write.body, write.body)
            return write
        record = self._corpus.find_record(stored_page.digest)
        if not record:
            return write
        try:
            stored_body = self._corpus.read_body(record)
        except Damaged:
            return write
        comparison = tracker.observe_fetch(stored_page, stored_body, write.body)
        if comparison is Comparison.CHANGED or write.directives != stored_page.directives:
            return write
        if comparison is Comparison.EQUAL:
            return replace(write, digest=stored_page.digest)
        # With the validators of this version, a 304 would hide that its values have settled.
        return replace(write, digest=stored_page.digest, etag=None, last_modified=None)

    def _build_doc_row(self, write: PageWrite, doc_id: int) -> DocRow:
        return DocRow(
            id=doc_id,
            url=write.url,
            digest=write.digest or "",
            file_number=0,
            offset=0,
            size=len(write.body),
            fetched_at=write.fetched_at,
            charset=write.charset,
            directives=write.directives,
            canonical=write.canonical,
            job=write.job or self._job,
        )

    def _build_page_row(self, write: PageWrite, doc_id: int, previous: PageRow | None) -> PageRow:
        is_changed = previous is not None and (
            previous.digest != write.digest or previous.directives != write.directives
        )
        earliest_time = previous.checked_at + _MIN_CHECKED_STEP if previous else write.fetched_at
        return PageRow(
            url=write.url,
            digest=write.digest,
            doc_id=doc_id,
            job=write.job or self._job,
            checked_at=max(write.fetched_at, earliest_time),
            first_seen_at=previous.first_seen_at if previous else write.fetched_at,
            change_count=previous.change_count + is_changed if previous else 0,
            etag=write.etag,
            last_modified=write.last_modified,
            charset=write.charset,
            directives=write.directives,
        )

    def close(self) -> None:
        self._resources.close()


def _open_free_shard(data_dir: Path, max_raw_bytes: int) -> ShardWriter:
    shard_number = 0
    while True:
        with suppress(LockHeldError):
            return ShardWriter(data_dir / f"shard-{shard_number:03d}", max_raw_bytes=max_raw_bytes)
        shard_number += 1


def read_append_position(catalog: Catalog) -> Position:
    """Return where the next record goes. Its file number is the number of full raw files."""
    end = catalog.get_extent().end
    while is_compressed(catalog.directory, end.file_number):
        end = Position(end.file_number + 1, 0)
    return end


class ShardWriter:
    """Locks and recovers the shard in `directory`, and then appends to it.

    One that `is_secondary` relies on the lock of another process's writer. Several writers may then
    append, each inside `lock_for_append`.

    After a failed append, close the writer. The next one to append to the shard recovers it.
    """

    def __init__(
        self,
        directory: Path,
        *,
        max_raw_bytes: int = defaults.DOC_RAW_MAX_BYTES,
        is_secondary: bool = False,
    ) -> None:
        self.directory = directory
        self._max_raw_bytes = max_raw_bytes
        with ExitStack() as stack:
            if not is_secondary:
                stack.enter_context(disk.acquire_lock(directory / SHARD_LOCK))
                # A compaction reads the lock file's modification time as the start of this crawl.
                (directory / SHARD_LOCK).touch()
            self.catalog = stack.enter_context(closing(open_recovered_catalog(directory)))
            self.catalog.prepare_for_commits()
            self._position_catalog = stack.enter_context(closing(Catalog(directory / CATALOG_NAME)))
            self._open_files()
            self._resources = stack.pop_all()

    def _open_files(self) -> None:
        self._rewrite_count = self.catalog.get_rewrite_count()
        self._end = read_append_position(self.catalog)
        self._index_file = disk.AppendFile(self.directory / INDEX_NAME)
        self._raw_file = disk.AppendFile(get_raw_path(self.directory, self._end.file_number))

    def read_position(self) -> ShardPosition:
        """Return the position of the last commit by any writer. A commit may be in progress."""
        return read_position(self._position_catalog)

    @contextmanager
    def lock_for_append(self) -> Iterator[None]:
        """Exclude the shard's other writers, and continue where the last of them stopped.

        The caller holds the commit lock.
        """
        with disk.wait_for_lock(self.directory / APPEND_LOCK) as lock_file:
            is_rewritten = self.catalog.get_rewrite_count() != self._rewrite_count
            # The byte in the lock file outlives a writer that dies or fails during its commit.
            if is_rewritten or os.fstat(lock_file.fileno()).st_size:
                recover_shard(self.catalog)
            lock_file.truncate(1)
            end = read_append_position(self.catalog)
            if is_rewritten or end.file_number != self._end.file_number:
                stale_files = self._raw_file, self._index_file
                self._open_files()
                for file in stale_files:
                    file.close()
            self._end = end
            yield
            lock_file.truncate(0)

    def append_group(
        self, docs: Sequence[tuple[DocRow, bytes, bytes]], pages: Sequence[PageRow]
    ) -> None:
        """Commit `pages` and `docs`, where each doc is a row, its body and its packed links.

        The file number and offset of each row are assigned here. The raw file, `doc_id.bin` and the
        catalog are written in that order, and each is durable before the next is written.
        """
        end = self._end
        positioned_docs: list[tuple[DocRow, bytes]] = []
        chunks_by_file: dict[int, list[bytes]] = {}
        for doc, body, links in docs:
            chunks = encode_record(doc.id, body)
            length = sum(map(len, chunks))
            if end.offset and end.offset + length > self._max_raw_bytes:
                end = Position(end.file_number + 1, 0)
            positioned_docs.append(
                (doc._replace(file_number=end.file_number, offset=end.offset), links)
            )
            chunks_by_file.setdefault(end.file_number, []).extend(chunks)
            end = Position(end.file_number, end.offset + length)
        if positioned_docs:
            lines = b"".join(encode_index_line(doc.id, doc.url) for doc, _ in positioned_docs)
            write_journal(self.directory, [doc for doc, _ in positioned_docs], list(pages))
            for file_number, file_chunks in chunks_by_file.items():
                self._append_raw(file_number, file_chunks)
            self._index_file.append([lines])
        self._end = end
        self.catalog.commit(positioned_docs, pages, Extent(self._index_file.size, end))

    def _append_raw(self, file_number: int, chunks: list[bytes]) -> None:
        if file_number != self._end.file_number:
            full_file = self._raw_file
            self._raw_file = disk.AppendFile(get_raw_path(self.directory, file_number))
            full_file.close()
        self._raw_file.append(chunks)

    def close(self) -> None:
        self._raw_file.close()
        self._index_file.close()
        self._resources.close()
