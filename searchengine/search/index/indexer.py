"""Updates an index incrementally from the change logs of a corpus.

An update has three stages. `_ChangeReader` parses the changed records into the state database.
Link analysis computes PageRank and anchor text. The pages that these two stages queued are then
written to the inverted index.
"""

import math
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import batched, chain
from pathlib import Path
from typing import Any

from searchengine.errors import Damaged, InvalidInputError, ServerUnreachableError, UserError
from searchengine.extract import EXTRACTOR_VERSION
from searchengine.extract.selectors import ContentSelectors
from searchengine.search.analysis.terms import Dictionary
from searchengine.search.index import link_analysis, manifest
from searchengine.search.index.postings import EmbeddedWriter, PostingsWriter, open_inverted_index
from searchengine.search.index.progress import IndexProgress
from searchengine.search.index.records import ParsedRecord, StoredRecord, parse_records
from searchengine.search.index.state import ChangeBatch, IndexedPage, StateDatabase
from searchengine.store import Corpus
from searchengine.store.catalog import DocRow
from searchengine.store.changelog import Cursor
from searchengine.store.delta import get_latest_cursor, read_changes_after
from searchengine.store.shards import UrlDirectives, get_url_directives, select_urls
from searchengine.system import disk
from searchengine.system.process_pool import ProcessPool, get_default_process_count, iter_batches

POLL_SECONDS = 0.5
_CHANGES_PER_BATCH = 1000
# Fewer changes are parsed in this process, without starting workers.
_MIN_PARALLEL_CHANGES = 150
_PAGES_PER_COMMIT = 25_000
# With --follow, pages whose only change is in rank or anchor text must not delay new pages.
_RERANKED_PAGES_PER_POLL = 200

# Opens a writer to an OpenSearch cluster for one index generation.
type ClusterTarget = Callable[[manifest.Manifest, ProcessPool], PostingsWriter]


@dataclass(frozen=True, slots=True)
class IndexResult:
    """The size of the index, and what the indexer has changed since it was opened."""

    page_count: int
    added_count: int
    removed_count: int
    # An error message for each corrupt record that was skipped.
    record_errors: tuple[str, ...]


class Indexer:
    """The only writer of a corpus's index, whose lock it holds until it is closed.

    An index option that is None keeps its stored value. With a `cluster`, the inverted index is in
    OpenSearch, and the local state is in a directory separate from the embedded index.
    """

    def __init__(
        self,
        data_dir: Path,
        *,
        summary_only: bool | None = None,
        dictionary: Dictionary | None = None,
        selectors: ContentSelectors | None = None,
        rebuild: bool = False,
        cluster: ClusterTarget | None = None,
        worker_count: int = 0,
        progress: IndexProgress | None = None,
    ) -> None:
        self._data_dir = data_dir
        self._cluster = cluster
        self._root = manifest.get_index_root(data_dir, is_opensearch=bool(cluster))
        self._progress = progress or IndexProgress()
        self._totals = _ChangeTotals()
        self._workers = ProcessPool(worker_count or get_default_process_count())
        options = {"summary_only": summary_only, "dictionary": dictionary, "selectors": selectors}
        with Corpus(data_dir) as corpus, ExitStack() as stack:
            stack.enter_context(
                disk.acquire_lock(manifest.get_index_directory(self._root) / manifest.LOCK_NAME)
            )
            self._generation_resources = stack.enter_context(ExitStack())
            stack.callback(self._workers.close)
            self._open_generation(self._select_generation(corpus, options, rebuild))
            self._resources = stack.pop_all()

    def update(self) -> IndexResult:
        """Index every pending change of the corpus, and complete a purge if one is requested."""
        purge_path = manifest.get_purge_path(self._root)
        purge_token = purge_path.read_bytes() if purge_path.exists() else None
        is_purge = purge_token is not None
        if is_purge:
            self._link_analyzer.close()
        with self._open_corpus() as corpus:
            for done_count, total in self._apply_changes(corpus):
                self._progress.report_progress("Reading", done_count, total)
            if link_analysis.is_analysis_due(self._state) or is_purge:
                page_count = self._state.page_count
                self._progress.report_progress("Ranking", 0, page_count)
                link_analysis.analyze_links(self._manifest.directory)
                self._progress.report_progress("Ranking", page_count, page_count)
            self._drain_queue(corpus)
            if is_purge:
                for ids in self._writer.iter_ids_to_rewrite():
                    self._state.enqueue_pages(ids, urgent=False)
                self._drain_queue(corpus)
        self._writer.finish_writing(purge=is_purge)
        if is_purge:
            self._state.db.truncate_wal()
            # A different token is a newer request, which the next update completes.
            if purge_path.read_bytes() == purge_token:
                purge_path.unlink()
        return self._get_result()

    def follow_corpus(self) -> Iterator[IndexResult]:
        """Index changes indefinitely, and yield the result after each poll of the corpus."""
        while True:
            next_poll_time = time.monotonic() + POLL_SECONDS
            wait_for_corpus(self._data_dir, self._progress)
            is_purge = manifest.get_purge_path(self._root).exists()
            yield self.retry_until_reachable(self.update if is_purge else self._poll_corpus)
            time.sleep(max(0, next_poll_time - time.monotonic()))

    def retry_until_reachable[T](
        self, operation: Callable[[], T], timeout_seconds: float = math.inf
    ) -> T:
        """Return the result of `operation`, retrying it while the cluster is unreachable.

        `timeout_seconds` after the first failure, ServerUnreachableError propagates.
        """
        return _retry_operation(
            operation, ServerUnreachableError, self._progress, 2 * POLL_SECONDS, timeout_seconds
        )

    def close(self) -> None:
        self._resources.close()

    def _select_generation(
        self, corpus: Corpus, requested_options: dict[str, Any], rebuild: bool
    ) -> manifest.Manifest:
        """Return the current generation if its options and extractor match, or else a new one."""
        current = None
        with suppress(UserError if rebuild else manifest.IndexNotFoundError):
            current = manifest.load_manifest(self._root)
        overrides = {name: value for name, value in requested_options.items() if value is not None}
        options = replace(current.options if current else manifest.IndexOptions(), **overrides)
        if current and not rebuild:
            if current.extractor_version != EXTRACTOR_VERSION:
                self._progress.log_message("The text extractor has changed: rebuilding the index.")
            elif current.options != options:
                self._progress.log_message("The index settings have changed: rebuilding the index.")
            else:
                # This writes a migrated manifest back.
                manifest.publish_manifest(self._root, current)
                return current
        return self._create_generation(corpus, options)

    def _create_generation(
        self, corpus: Corpus, options: manifest.IndexOptions
    ) -> manifest.Manifest:
        generation = manifest.create_generation(self._root, options)
        StateDatabase(generation.directory, create=True).close()
        if not self._cluster:
            open_inverted_index(generation.directory, create=True)
        for shard in corpus.shards:
            shard.clear_near_duplicates()
        manifest.publish_manifest(self._root, generation)
        return generation

    def _open_generation(self, generation: manifest.Manifest) -> None:
        self._manifest = generation
        manifest.remove_other_generations(generation)
        resources = self._generation_resources
        self._scratch_path = generation.directory / "scratch.sqlite"
        self._scratch_path.unlink(missing_ok=True)
        resources.callback(self._scratch_path.unlink, missing_ok=True)
        self._state = resources.enter_context(closing(StateDatabase(generation.directory)))
        open_writer: ClusterTarget = self._cluster or EmbeddedWriter
        self._writer = resources.enter_context(closing(open_writer(generation, self._workers)))
        self._link_analyzer = resources.enter_context(
            closing(link_analysis.LinkAnalyzer(generation.directory, self._state))
        )

    @contextmanager
    def _open_corpus(self) -> Iterator[Corpus]:
        """Open the corpus, and start a new generation if the index is ahead of its change logs.

        The corpus is reopened for each update, because a catalog may have been replaced.
        """
        with Corpus(self._data_dir, selectors=self._manifest.options.selectors) as corpus:
            if _count_changes(get_latest_cursor(corpus), self._state.cursor):
                self._progress.log_message(
                    "A catalog was rebuilt, merged or removed: rebuilding the index."
                )
                self._generation_resources.close()
                self._open_generation(self._create_generation(corpus, self._manifest.options))
            yield corpus

    def _poll_corpus(self) -> IndexResult:
        """Apply the pending changes and commit one batch. Link analysis runs in the background."""
        with self._open_corpus() as corpus:
            list(self._apply_changes(corpus))
            if batch := self._read_queue_batch(_RERANKED_PAGES_PER_POLL):
                list(self._write_batch(batch, corpus))
        self._link_analyzer.start_if_due()
        return self._get_result()

    def _get_result(self) -> IndexResult:
        return IndexResult(
            page_count=self._state.page_count,
            added_count=self._totals.added_count,
            removed_count=self._totals.removed_count,
            record_errors=tuple(self._totals.record_errors),
        )

    def _apply_changes(self, corpus: Corpus) -> Iterator[tuple[int, int]]:
        self._writer.ensure_index(self._state.enqueue_all)
        parse = partial(
            parse_records,
            extractor=corpus.create_extractor(str(self._scratch_path)),
            summary_only=self._manifest.options.summary_only,
        )
        reader = _ChangeReader(
            corpus, self._state, self._workers, parse, self._progress, self._totals
        )
        return reader.apply_changes(get_latest_cursor(corpus))

    def _drain_queue(self, corpus: Corpus) -> None:
        total = self._state.count_queued_pages()
        done_count = 0
        while batch := self._read_queue_batch(_PAGES_PER_COMMIT):
            for page_count in self._write_batch(batch, corpus):
                done_count += page_count
                self._progress.report_progress("Indexing", done_count, total)

    def _read_queue_batch(self, max_reranked_pages: int) -> dict[int, int]:
        """Return the queue entries for one commit: urgent ones, then `max_reranked_pages` more."""
        batch = self._state.get_queued_pages(urgent=True, limit=_PAGES_PER_COMMIT)
        limit = min(max_reranked_pages, _PAGES_PER_COMMIT - len(batch))
        return batch | self._state.get_queued_pages(urgent=False, limit=limit)

    def _write_batch(self, batch: dict[int, int], corpus: Corpus) -> Iterator[int]:
        """Commit the queue entries in `batch`, and yield page counts that sum to its length.

        This also updates the `near_duplicates` table of each catalog.
        """
        ids = sorted(batch.values())
        original_ids: dict[int, int | None] = dict.fromkeys(ids)

        def iter_pages() -> Iterator[IndexedPage]:
            for page in chain.from_iterable(
                map(self._state.get_pages, batched(ids, 50, strict=False))
            ):
                original_ids[page.id] = None if page.cluster_id == page.id else page.cluster_id
                yield page

        remaining_count = len(ids)
        for page_count in self._writer.write_pages(ids, iter_pages()):
            remaining_count -= page_count
            yield page_count
        for shard in corpus.shards:
            shard.set_near_duplicates(original_ids)
        self._state.dequeue_entries(list(batch))
        if remaining_count:
            yield remaining_count


@dataclass(slots=True)
class _ChangeTotals:
    added_count: int = 0
    removed_count: int = 0
    record_errors: list[str] = field(default_factory=list)


@dataclass(eq=False)
class _ChangeReader:
    """Applies a corpus's changes to the state database, while `workers` parse later records."""

    corpus: Corpus
    state: StateDatabase
    workers: ProcessPool
    parse: Callable[[list[StoredRecord]], list[ParsedRecord | Damaged]]
    progress: IndexProgress
    totals: _ChangeTotals
    # For each job in flight, the batch that it completes, or None if more jobs follow.
    pending_batches: deque[ChangeBatch | None] = field(default_factory=deque)

    def apply_changes(self, target: Cursor) -> Iterator[tuple[int, int]]:
        """Apply the changes up to `target`. Yield the applied and total counts after each batch."""
        total = _count_changes(self.state.cursor, target)
        pages: list[ParsedRecord] = []
        for results in self._parse_jobs(self._iter_jobs(target), total):
            pages += (result for result in results if isinstance(result, ParsedRecord))
            for error in (result for result in results if isinstance(result, Damaged)):
                self.totals.record_errors.append(str(error))
                self.progress.log_message(f"Skipped a corrupt record: {error}")
            if batch := self.pending_batches.popleft():
                self._commit_changes(pages, batch)
                pages = []
                yield total - _count_changes(batch.cursor, target), total
            elif sum(len(page.content) for page in pages) > 16 << 20:
                # To bound memory, commit the pages now, and leave the cursor where it is.
                self._commit_changes(pages, ChangeBatch(self.state.cursor))
                pages = []
        self._reparse_outdated_pages()

    def _parse_jobs(
        self, jobs: Iterable[list[StoredRecord]], change_count: int
    ) -> Iterator[list[ParsedRecord | Damaged]]:
        return self.workers.map_jobs(
            self.parse, jobs, in_process=change_count < _MIN_PARALLEL_CHANGES
        )

    def _iter_jobs(self, target: Cursor) -> Iterator[list[StoredRecord]]:
        cursor = self.state.cursor
        while _count_changes(cursor, target):
            rows, dropped_ids, cursor = read_changes_after(self.corpus, cursor, _CHANGES_PER_BATCH)
            current_urls = self.corpus.get_current_urls(rows)
            indexed_urls = self.state.get_urls([row.id for row in rows])
            directives = get_url_directives(self.corpus, current_urls.values())
            # A page that a pending batch changes is parsed again, as that batch may remove it.
            unchanged_ids = indexed_urls.keys() - {
                doc_id
                for pending in filter(None, self.pending_batches)
                for doc_id in (*pending.removed_ids, *pending.updated_urls)
            }
            new_rows = (
                row for row in rows if row.id in current_urls and row.id not in unchanged_ids
            )
            # Every batch needs at least one job, whose result triggers its commit.
            jobs = list(self._group_records(new_rows, current_urls, directives)) or [[]]
            batch = ChangeBatch(
                cursor,
                updated_urls={
                    doc_id: urls
                    for doc_id, urls in current_urls.items()
                    if indexed_urls.get(doc_id, urls) != urls
                },
                removed_ids=[
                    *{*dropped_ids, *(row.id for row in rows if row.id not in current_urls)}
                ],
                directives={
                    doc_id: select_urls(directives, urls) for doc_id, urls in current_urls.items()
                },
            )
            self.pending_batches += [*[None] * (len(jobs) - 1), batch]
            yield from jobs

    def _group_records(
        self, rows: Iterable[DocRow], urls: dict[int, list[str]], directives: UrlDirectives
    ) -> Iterator[list[StoredRecord]]:
        records = (
            StoredRecord(
                shard_directory=self.corpus.find_shard(row).directory,
                row=row,
                urls=urls[row.id],
                url_directives=select_urls(directives, urls[row.id]),
            )
            for row in rows
        )
        return iter_batches(records, lambda record: record.row.size)

    def _commit_changes(self, pages: list[ParsedRecord], batch: ChangeBatch) -> None:
        # Batches are planned ahead, so an earlier one may have added or removed the same page.
        parsed_urls = {page.id: page.urls for page in pages}
        indexed_ids = self.state.get_urls([*parsed_urls, *batch.updated_urls, *batch.removed_ids])
        added = [page for page in pages if page.id not in indexed_ids]
        batch = batch._replace(
            updated_urls={
                doc_id: urls
                for doc_id, urls in (batch.updated_urls | parsed_urls).items()
                if doc_id in indexed_ids
            },
            removed_ids=[doc_id for doc_id in batch.removed_ids if doc_id in indexed_ids],
            # An added page already has its directives.
            directives={
                doc_id: directives
                for doc_id, directives in batch.directives.items()
                if doc_id in indexed_ids or doc_id not in parsed_urls
            },
        )
        self.state.apply_changes(added, batch)
        self.totals.added_count += len(added)
        self.totals.removed_count += len(batch.removed_ids)
        for url in (page.urls[0] for page in added if page.is_truncated):
            from searchengine.extract.text import describe_truncation  # Slow to import.

            self.progress.log_message(describe_truncation(url))

    def _reparse_outdated_pages(self) -> None:
        """Reparse the pages that were parsed before their site's template was detectable."""
        while ids := self.state.get_outdated_ids(_CHANGES_PER_BATCH):
            urls = self.state.get_urls(ids)
            directives = get_url_directives(self.corpus, urls.values())
            jobs = self._group_records(self.corpus.get_records(ids).values(), urls, directives)
            results = chain.from_iterable(self._parse_jobs(jobs, len(ids)))
            self.state.replace_contents(
                ids, [result for result in results if isinstance(result, ParsedRecord)]
            )


def _count_changes(start: Cursor, end: Cursor) -> int:
    """Return the number of changes that are after `start` and up to `end`, over all shards."""
    return sum(max(0, number - start.get(shard, 0)) for shard, number in end.items())


def wait_for_corpus(data_dir: Path, progress: IndexProgress) -> None:
    """Block until the corpus opens: a crawl has started, and no merge or rebuild is running."""
    _retry_operation(partial(Corpus, data_dir), UserError, progress, POLL_SECONDS).close()


def _retry_operation[T](
    operation: Callable[[], T],
    error_type: type[UserError],
    progress: IndexProgress,
    interval_seconds: float,
    timeout_seconds: float = math.inf,
) -> T:
    """Call `operation` until it does not raise `error_type`, and log each change of the error."""
    last_message = deadline = None
    while True:
        try:
            return operation()
        except error_type as error:
            deadline = deadline or time.monotonic() + timeout_seconds
            if time.monotonic() > deadline:
                raise
            # InvalidInputError means that there is no corpus yet, which is routine progress.
            is_logged = progress.show_progress or not isinstance(error, InvalidInputError)
            if is_logged and str(error) != last_message:
                last_message = str(error)
                progress.log_message(f"Waiting: {last_message}")
            time.sleep(interval_seconds)
