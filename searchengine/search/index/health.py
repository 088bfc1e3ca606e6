"""Measure how far an index lags behind its corpus, and detect damage to it."""

import math
import sqlite3
import time
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

import orjson

from searchengine.errors import Damaged, UserError
from searchengine.search.index import manifest
from searchengine.search.index.segments import TermsCommit, check_segment_file, read_commit
from searchengine.store.changelog import ChangeLog, Cursor
from searchengine.store.delta import get_change_logs
from searchengine.store.shards import ShardSet
from searchengine.system.database import connect_database

IndexState = Literal["current", "behind", "damaged"]

STATE_NAME = "state.sqlite"
# By default, files are checksummed only up to this total, so the cost does not grow with the index.
_DEFAULT_CHECKED_BYTES = 16 << 20
_MAX_READ_ATTEMPTS = 3
_READ_ERRORS = (UserError, OSError, ValueError, TypeError, sqlite3.DatabaseError)


@dataclass(frozen=True, kw_only=True)
class IndexHealth:
    """The state of an index, as `status` reports it."""

    state: IndexState
    pages: int = 0
    # The number of changes that are not searchable yet, and the age of the oldest.
    pending: int = 0
    lag_seconds: float = 0
    error: str = ""


class IndexerProgress(NamedTuple):
    """The progress that an indexer has recorded in its state database."""

    cursor: Cursor
    page_count: int
    # The number of new or changed pages that are parsed but not searchable yet.
    queued_count: int
    last_sequence_number: int


def read_progress(state: sqlite3.Connection) -> IndexerProgress:
    cursor, *counts = state.execute(
        """SELECT cursor, pages, (SELECT count(*) FROM queue WHERE urgent = 1),
        ifnull((SELECT seq FROM sqlite_sequence WHERE name = 'queue'), 0) FROM progress"""
    ).fetchone()
    return IndexerProgress(orjson.loads(cursor), *counts)


def read_index_health(corpus: ShardSet, data_dir: Path) -> IndexHealth | None:
    """Return the health of the index in `data_dir`, or None if it has none.

    If it has both an embedded and an OpenSearch index, the one last written is used.
    """
    candidates = (manifest.get_index_root(data_dir, is_opensearch=flag) for flag in (False, True))
    roots = [root for root in candidates if manifest.get_index_directory(root).exists()]
    if not roots:
        return None
    root = max(roots, key=_get_modification_time)
    if not manifest.get_manifest_path(root).exists():
        # Nothing is searchable until an indexer publishes a generation.
        return _measure_lag(get_change_logs(corpus), IndexerProgress({}, 0, 0, 0))
    try:
        progress = _check_index(root, has_terms=root == data_dir)
    except Damaged as error:
        return IndexHealth(state="damaged", error=str(error))
    return _measure_lag(get_change_logs(corpus), progress)


def is_index_consistent(corpus: ShardSet, data_dir: Path) -> bool:
    """Return whether the embedded index's files are intact, agree, and are not ahead of `corpus`.

    No indexer may be running.
    """
    try:
        progress = _check_index(data_dir, has_terms=True, checked_bytes=math.inf)
    except Damaged:
        return False
    commit = read_commit(manifest.load_manifest(data_dir).directory / "terms")
    return commit.document_count == progress.page_count and not _is_ahead(
        get_change_logs(corpus), progress
    )


def _get_modification_time(root: Path) -> float:
    """Return when the indexer last wrote to the index under `root`."""
    paths = manifest.get_index_directory(root).glob(f"*/{STATE_NAME}")
    try:
        return max((path.stat().st_mtime for path in paths), default=0)
    except FileNotFoundError:  # The indexer is replacing a generation.
        return time.time()


def _check_index(
    root: Path, *, has_terms: bool, checked_bytes: float = _DEFAULT_CHECKED_BYTES
) -> IndexerProgress:
    """Verify the index under `root` and return the indexer's progress, or raise Damaged.

    A running indexer deletes files as it commits, so only an error that repeats is reported.
    """
    message = ""
    for _ in range(_MAX_READ_ATTEMPTS):
        try:
            generation = manifest.load_manifest(root).directory
            return _check_generation(generation, has_terms=has_terms, checked_bytes=checked_bytes)
        except _READ_ERRORS as error:
            message = str(error).removesuffix(f"; {manifest.REBUILD_HINT}")
    raise Damaged(f"{message}; {manifest.REBUILD_HINT}")


def _check_generation(
    generation: Path, *, has_terms: bool, checked_bytes: float
) -> IndexerProgress:
    """Verify `generation` and return its progress, or raise one of `_READ_ERRORS`."""
    path = generation / STATE_NAME
    try:
        with closing(connect_database(path)) as state:
            is_small = path.stat().st_size <= checked_bytes
            if is_small and state.execute("PRAGMA quick_check(1)").fetchone() != ("ok",):
                raise ValueError(f"{path} fails SQLite's integrity check")
            progress = read_progress(state)
            if not has_terms:
                return progress
            commit = read_commit(generation / "terms")
            is_idle = not progress.queued_count and read_progress(state) == progress
    except sqlite3.DatabaseError as error:
        raise ValueError(f"cannot read {path}: {error}") from error
    _check_terms(generation / "terms", commit, checked_bytes)
    if is_idle and commit.document_count != progress.page_count:
        raise ValueError(
            f"{generation} should have {progress.page_count:,} searchable pages,"
            f" but has {commit.document_count:,}"
        )
    return progress


def _check_terms(terms_directory: Path, commit: TermsCommit, checked_bytes: float) -> None:
    """Check the footer of each file of `commit`, and checksums up to `checked_bytes`."""
    paths = [terms_directory / name for name in commit.file_names]
    for size, path in sorted((path.stat().st_size, path) for path in paths):
        checked_bytes -= size
        with path.open("rb") as file:
            check_segment_file(file, compare_checksum=checked_bytes >= 0)


def _is_ahead(logs: list[ChangeLog], progress: IndexerProgress) -> bool:
    latest = {log.identity: log.get_last_sequence_number() for log in logs}
    return any(number > latest.get(identity, 0) for identity, number in progress.cursor.items())


def _measure_lag(logs: list[ChangeLog], progress: IndexerProgress) -> IndexHealth:
    # An index that is ahead was built from a different history of the corpus, and will be rebuilt.
    cursor = {} if _is_ahead(logs, progress) else progress.cursor
    pending_count = progress.queued_count
    unread_times = []
    read_times = []
    for log in logs:
        sequence_number = cursor.get(log.identity, 0)
        if unread_count := log.get_last_sequence_number() - sequence_number:
            pending_count += unread_count
            unread_times.append(log.get_commit_time(sequence_number + 1))
        read_times.append(log.get_commit_time(sequence_number))
    if progress.queued_count:
        # The queue has no times. Its pages are at least as old as the last change that was read.
        unread_times.append(max(filter(None, read_times), default=None))
    now = time.time()
    oldest_time = min(filter(None, unread_times), default=now)
    return IndexHealth(
        state="behind" if pending_count else "current",
        pages=progress.page_count,
        pending=pending_count,
        lag_seconds=round(max(0, now - oldest_time), 1),
    )
