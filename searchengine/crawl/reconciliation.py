"""Requeues the URLs that a job has finished but whose pages its corpus no longer holds.

That happens when DATA_DIR is restored from an earlier copy than the job. Every sync that finishes
URLs also saves the position of the worker's shard in the job, so an ordinary start only compares
positions. The finished URLs are scanned only when a position is not found.
"""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from itertools import batched, chain
from pathlib import Path

import orjson

from searchengine.errors import InvalidInputError, LockHeldError
from searchengine.frontier.contract import (
    ChangeBatch,
    FrontierBackend,
    FrontierView,
    Queue,
    StoredEntry,
)
from searchengine.frontier.schedule import VisitHistory
from searchengine.store import recovery
from searchengine.store.catalog import SHARD_LOCK, Catalog, PageRow
from searchengine.store.position import (
    ShardPosition,
    assign_shard_id,
    contains_position,
    read_position,
    read_shard_id,
    renew_identity,
)
from searchengine.store.salvage import LOST_VISIT
from searchengine.store.shards import ShardSet, list_shard_directories
from searchengine.store.writer import CORPUS_LOCK, CorpusWriter, ReserveIds, recover_idle_shards
from searchengine.system import disk

logger = logging.getLogger(__name__)

# Keys of the job's metadata. The prefix is followed by a shard's id.
_POSITION_PREFIX = "corpus/"
_SCAN_REQUEST_KEY = "scan corpus"
_BATCH_SIZE = 1000
_CAUSES_WITH_PAGE = ("stored", "alias", "unchanged")


def open_writer(
    backend: FrontierBackend,
    data_dir: Path,
    *,
    job: str,
    max_raw_bytes: int,
    reserve_ids: ReserveIds | None,
) -> CorpusWriter:
    """Reconcile the job in ``backend`` with the corpus in ``data_dir``, and return its writer.

    Raises InvalidInputError if the job has stored pages and ``data_dir`` holds another corpus.
    """
    is_shared = reserve_ids is not None
    if list_shard_directories(data_dir):
        with disk.acquire_lock(data_dir / CORPUS_LOCK, shared=is_shared):
            recover_idle_shards(data_dir)
            with ShardSet(data_dir) as corpus:
                _reconcile_job(backend, corpus, data_dir, job, is_shared=is_shared)
    elif not is_shared and backend.get_counters().get("pages/stored"):
        raise _build_wrong_corpus_error(data_dir)
    with ExitStack() as stack:
        writer = CorpusWriter(
            data_dir, job=job, max_raw_bytes=max_raw_bytes, reserve_ids=reserve_ids
        )
        stack.enter_context(closing(writer))
        shard = writer.shard
        position_key = _POSITION_PREFIX + assign_shard_id(shard.directory)
        backend.set_metadata({position_key: _encode_position(shard.read_position())})
        backend.attach_metadata(lambda: {position_key: _encode_position(shard.read_position())})
        stack.pop_all()
    return writer


def request_scan(job: FrontierView) -> None:
    """Make the next start of ``job`` check its finished URLs, whatever positions it has saved."""
    job.set_metadata({_SCAN_REQUEST_KEY: "1"})


def _encode_position(position: ShardPosition) -> str:
    return orjson.dumps(list(position)).decode()


def _build_wrong_corpus_error(data_dir: Path) -> InvalidInputError:
    return InvalidInputError(
        f"this job's pages are not in {data_dir}; check DATA_DIR."
        " If that corpus is lost, restore a backup of it, or start a new job with another JOBDIR"
    )


def _reconcile_job(
    backend: FrontierView, corpus: ShardSet, data_dir: Path, job_id: str, *, is_shared: bool
) -> None:
    """Requeue the finished URLs that ``corpus`` lacks, if its saved positions require a scan.

    The new positions are saved last, so the scan is repeated after a kill.
    """
    positions = {
        name: ShardPosition(*orjson.loads(value))
        for name, value in backend.get_metadata(_POSITION_PREFIX).items()
    }
    shards = {_POSITION_PREFIX + read_shard_id(shard.directory): shard for shard in corpus.shards}
    rolled_back = [
        name
        for name in positions.keys() & shards.keys()
        if not contains_position(shards[name], positions[name])
    ]
    # The other shards of a shared crawl may be on other machines.
    absent = set[str]() if is_shared else positions.keys() - shards.keys()
    # An embedded job without positions is new, or was written by an earlier release.
    is_untracked = not (positions or is_shared)
    if not (rolled_back or absent or is_untracked or backend.get_metadata(_SCAN_REQUEST_KEY)):
        return
    if positions.keys().isdisjoint(shards) and _is_unrelated(backend, corpus, job_id):
        raise _build_wrong_corpus_error(data_dir)
    requeued_count = _requeue_missing(backend, corpus, job_id, compare_visits=bool(positions))
    if requeued_count:
        logger.warning(
            "The corpus in %s is older than this job. URLs requeued to fetch what it lacks: %d",
            data_dir,
            requeued_count,
        )
    for name in rolled_back:
        # A worker that holds the shard's lock has done this when it started.
        with suppress(LockHeldError), disk.acquire_lock(shards[name].directory / SHARD_LOCK):
            _record_rollback(shards[name], positions[name])
            backend.set_metadata({name: _encode_position(read_position(shards[name]))})
    backend.set_metadata(dict.fromkeys([*absent, _SCAN_REQUEST_KEY]))


def _record_rollback(shard: Catalog, position: ShardPosition) -> None:
    """Keep the ids and cursors that were issued up to ``position`` from being reused."""
    if position.last_id > shard.get_last_id():
        recovery.write_retired_id(shard.directory, position.last_id)
        shard.retire_ids(position.last_id)
    if shard.change_log.identity == position.catalog_identity:
        renew_identity(shard)


def _iter_finished(
    backend: FrontierView, corpus: ShardSet
) -> Iterator[list[tuple[StoredEntry, PageRow | None]]]:
    """Yield the job's finished entries in batches, each with its URL's row in ``corpus``."""
    finished = chain(backend.iter_entries(Queue.DONE), backend.iter_entries(Queue.ERROR))
    for batch in batched(finished, _BATCH_SIZE, strict=False):
        pages = corpus.get_pages([stored.entry.url for stored in batch])
        yield [(stored, pages.get(stored.entry.url)) for stored in batch]


def _is_unrelated(backend: FrontierView, corpus: ShardSet, job_id: str) -> bool:
    """Return whether the job has stored pages, and ``corpus`` holds none of those records."""
    has_stored_pages = False
    for batch in _iter_finished(backend, corpus):
        has_stored_pages |= any(stored.reason.cause == "stored" for stored, _ in batch)
        pages = [page for _, page in batch if page]
        records = corpus.get_records([page.doc_id for page in pages]).values()
        job_names = [page.job for page in pages] + [record.job for record in records]
        # A rebuilt catalog has no job names.
        if any(name.partition("/")[0] in (job_id, "") for name in job_names):
            return False
    return has_stored_pages


def _requeue_missing(
    backend: FrontierView, corpus: ShardSet, job_id: str, *, compare_visits: bool
) -> int:
    """Requeue the finished URLs whose result is not in ``corpus``, and return their number.

    With ``compare_visits``, that includes a URL for which ``corpus`` has only an earlier visit.
    """
    requeued_count = 0
    for batch in _iter_finished(backend, corpus):
        changes = ChangeBatch()
        for stored, page in batch:
            is_missing = stored.reason.cause in _CAUSES_WITH_PAGE
            if page and page.job != LOST_VISIT:
                is_outdated = compare_visits and not _is_last_visit(page, stored, job_id)
                is_missing = is_outdated and (is_missing or bool(page.digest))
            if is_missing:
                changes.requeues.append(stored.entry)
        if changes.requeues:
            backend.add_changes(changes)
            requeued_count += len(changes.requeues)
    return requeued_count


def _is_last_visit(page: PageRow, stored: StoredEntry, job_id: str) -> bool:
    """Return whether ``page`` is the result of the job's last visit to the entry ``stored``."""
    earlier_visit_count = VisitHistory.from_json(stored.entry.history).visit_count - 1
    if earlier_visit_count > 0:
        return page.job == f"{job_id}/{earlier_visit_count}"
    # A row that was rebuilt from its record has no job name.
    return page.job == job_id or (not page.job and bool(page.digest))
