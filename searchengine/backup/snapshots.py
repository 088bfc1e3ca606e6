"""Copy a consistent snapshot of a corpus, an index or a job while other processes write to it."""

import os
import shutil
import sqlite3
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from dataclasses import replace
from itertools import batched, chain, islice
from pathlib import Path
from typing import BinaryIO, NamedTuple

import orjson

from searchengine.errors import Damaged, UserError
from searchengine.frontier.admission import get_user_address_counter
from searchengine.frontier.contract import ChangeBatch, Entry, Queue
from searchengine.frontier.job_config import JobConfig
from searchengine.frontier.redis.view import RedisView
from searchengine.frontier.sqlite.snapshot import SEEDED_METADATA_KEY, FrontierImporter
from searchengine.frontier.sqlite.view import BLOOM_NAME, FRONTIER_NAME
from searchengine.reasons import Reason
from searchengine.search.index import manifest
from searchengine.search.index.health import STATE_NAME, read_progress
from searchengine.search.index.manifest import Manifest
from searchengine.search.index.segments import META_NAME, read_commit
from searchengine.status import workers
from searchengine.store import recovery
from searchengine.store.catalog import CATALOG_NAME, Catalog
from searchengine.store.commit_lock import CommitLock
from searchengine.store.position import SHARD_ID_NAME
from searchengine.store.records import (
    INDEX_NAME,
    get_rewrite_directory,
    get_stored_path,
    is_compressed,
    list_raw_file_numbers,
)
from searchengine.store.removals import RemovalDatabase
from searchengine.store.shards import list_shard_directories
from searchengine.store.verify import block_compaction, finish_rewrite
from searchengine.system import disk
from searchengine.system.database import begin_snapshot, connect_database, copy_database

# tantivy's list of the files that it may delete once no commit uses them.
_MANAGED_NAME = ".managed.json"
_MAX_INDEX_ATTEMPTS = 50
_RETRY_DELAY_SECONDS = 0.02
_BATCH_SIZE = 2000
# The frontier maintains these counters itself, as entries are added.
_DERIVED_COUNTERS = (*(queue.name.lower() for queue in Queue), "hosts", "scheduled", "error")


def copy_file(source: Path, target: Path, *, size: int | None = None) -> None:
    """Copy `source` with its mode and times. With `size`, only that many bytes are kept.

    The copy never has wider permissions than `source`, even while it is being written.
    """
    target.parent.mkdir(parents=True, exist_ok=True)
    target.touch(mode=0o600)
    shutil.copyfile(source, target)
    if size is not None:
        os.truncate(target, size)
    status = source.stat()
    os.utime(target, ns=(status.st_atime_ns, status.st_mtime_ns))
    disk.copy_mode(source, target)


def copy_directory_mode(source: Path, target: Path) -> None:
    target.mkdir(parents=True, exist_ok=True)
    disk.copy_mode(source, target)


def copy_corpus(data_dir: Path, target_directory: Path) -> int:
    """Copy every shard and the removals to `target_directory`, and return the record count.

    The record files are append-only unless a compaction replaces them. So with compaction blocked,
    a snapshot of each catalog defines a prefix of each file, which can be copied at any later time.
    """
    with _open_catalog_snapshots(data_dir) as catalogs:
        shard_targets = [
            target_directory / catalog.directory.relative_to(data_dir) for catalog in catalogs
        ]
        # The catalogs go first, as a crawl's write-ahead log grows while a snapshot is open.
        for catalog, shard_target in zip(catalogs, shard_targets, strict=True):
            copy_directory_mode(catalog.directory, shard_target)
            copy_database(catalog.db.connection, shard_target / CATALOG_NAME)
            catalog.db.connection.rollback()
        record_count = sum(
            _copy_records(catalog.directory, shard_target)
            for catalog, shard_target in zip(catalogs, shard_targets, strict=True)
        )
        _copy_removals(data_dir, target_directory)
    return record_count


@contextmanager
def _open_catalog_snapshots(data_dir: Path) -> Iterator[list[Catalog]]:
    """Block compaction, and yield each shard's catalog in a read transaction of one instant."""
    while True:
        directories = list_shard_directories(data_dir)
        with block_compaction(directories), ExitStack() as stack:
            catalogs = [
                stack.enter_context(closing(Catalog(directory / CATALOG_NAME)))
                for directory in directories
            ]
            for catalog in catalogs:
                finish_rewrite(
                    get_rewrite_directory(catalog.directory, catalog.get_rewrite_count())
                )
            # A URL in one shard may refer to a record of another, so no commit may come in between.
            needs_lock = directories != [data_dir] and not disk.is_read_only(data_dir)
            with CommitLock(data_dir).acquire_exclusive() if needs_lock else nullcontext():
                for catalog in catalogs:
                    begin_snapshot(catalog.db.connection)
                has_new_shard = list_shard_directories(data_dir) != directories
            if not has_new_shard:
                yield catalogs
                return


def _copy_records(shard_directory: Path, target_directory: Path) -> int:
    """Copy the records that the catalog in `target_directory` lists, and return their number."""
    with closing(Catalog(target_directory / CATALOG_NAME)) as catalog:
        extent = catalog.get_extent()
        record_count = catalog.count_records(-1)
        recovery.write_retired_id(target_directory, catalog.get_last_id())
    recovery.check_file_sizes(shard_directory, extent)
    for file_number in range(extent.end.file_number):
        if not get_stored_path(shard_directory, file_number).exists():
            raise Damaged(f"{get_stored_path(shard_directory, file_number)} is missing; run verify")
    for file_number in list_raw_file_numbers(shard_directory):
        if file_number <= extent.end.file_number:
            path = get_stored_path(shard_directory, file_number)
            is_open = file_number == extent.end.file_number and not is_compressed(
                shard_directory, file_number
            )
            size = extent.end.offset if is_open else None
            copy_file(path, target_directory / path.name, size=size)
    for name, size in ((INDEX_NAME, extent.index_size), (SHARD_ID_NAME, None)):
        if (shard_directory / name).exists():
            copy_file(shard_directory / name, target_directory / name, size=size)
    return record_count


def _copy_removals(data_dir: Path, target_directory: Path) -> None:
    """Copy the removal database. It is copied last, so it has every removal that the rest does."""
    source_path = RemovalDatabase(data_dir).path
    if not source_path.exists():
        return
    with closing(connect_database(source_path)) as source:
        copy_database(source, target_directory / source_path.name)
    # The index was copied earlier, so it may hold bytes that were erased from the original since.
    with closing(RemovalDatabase(target_directory)) as removals:
        removals.mark_purged(0)


def copy_index(data_dir: Path, target_directory: Path) -> bool:
    """Copy the embedded index of `data_dir`, and return whether a snapshot could be read.

    The copied segments may include pages that the copied state database still has queued, which the
    next indexer writes again. They must not include a page that is past that database's cursor.
    """
    for _ in range(_MAX_INDEX_ATTEMPTS):
        with ExitStack() as stack:
            snapshot = None
            # The indexer may be deleting a segment, or replacing the generation.
            with suppress(UserError, FileNotFoundError, ValueError, TypeError, sqlite3.Error):
                snapshot = _open_index_snapshot(data_dir, stack)
            if snapshot:
                _write_index_snapshot(snapshot, data_dir, target_directory)
                return True
        time.sleep(_RETRY_DELAY_SECONDS)
    return False


class _IndexSnapshot(NamedTuple):
    """An open read transaction and open files, which stay readable if the indexer deletes them."""

    manifest: Manifest
    state: sqlite3.Connection
    meta: bytes
    segment_files: list[BinaryIO]


def _open_index_snapshot(data_dir: Path, stack: ExitStack) -> _IndexSnapshot | None:
    """Return a snapshot that `stack` closes, or None if the indexer read pages meanwhile."""
    index_manifest = manifest.load_manifest(data_dir)
    terms_directory = index_manifest.directory / "terms"
    state_path = index_manifest.directory / STATE_NAME
    state = stack.enter_context(closing(connect_database(state_path)))
    begin_snapshot(state)
    commit = read_commit(terms_directory)
    files: list[BinaryIO] = [
        stack.enter_context((terms_directory / name).open("rb")) for name in commit.file_names
    ]
    with closing(connect_database(state_path)) as latest_state:
        if read_progress(latest_state).cursor != read_progress(state).cursor:
            return None
    return _IndexSnapshot(index_manifest, state, commit.meta, files)


def _write_index_snapshot(snapshot: _IndexSnapshot, data_dir: Path, target_directory: Path) -> None:
    index_directory = manifest.get_index_directory(target_directory)
    copy_directory_mode(manifest.get_index_directory(data_dir), index_directory)
    generation = index_directory / snapshot.manifest.directory.name
    terms_directory = generation / "terms"
    terms_directory.mkdir(parents=True)
    copy_database(snapshot.state, generation / STATE_NAME)
    snapshot.state.rollback()
    file_names = [Path(file.name).name for file in snapshot.segment_files]
    for name, source in zip(file_names, snapshot.segment_files, strict=True):
        with (terms_directory / name).open("wb") as target:
            os.fchmod(target.fileno(), os.fstat(source.fileno()).st_mode)
            shutil.copyfileobj(source, target)
    (terms_directory / META_NAME).write_bytes(snapshot.meta)
    (terms_directory / _MANAGED_NAME).write_bytes(orjson.dumps([*file_names, META_NAME]))
    manifest.publish_manifest(target_directory, replace(snapshot.manifest, directory=generation))


def copy_sqlite_job(job_directory: Path, target_directory: Path) -> bool:
    """Copy the job in `job_directory`, and return False if it has not been created yet."""
    with closing(connect_database(job_directory / FRONTIER_NAME)) as source:
        if not source.execute("PRAGMA user_version").fetchone()[0]:
            return False
        copy_directory_mode(job_directory, target_directory)
        # The Bloom filter goes first, as one that is ahead of its frontier has to be rebuilt.
        if (job_directory / BLOOM_NAME).exists():
            copy_file(job_directory / BLOOM_NAME, target_directory / BLOOM_NAME)
        copy_database(source, target_directory / FRONTIER_NAME)
    return True


def copy_redis_job(source: RedisView, target_directory: Path) -> None:
    """Convert the job in `source` to an embedded job in `target_directory`.

    Redis has no snapshot, so the finished entries are read first. Their links were added before
    they finished, so the scan of all entries that follows has each of them. Whatever finished in
    between waits again in the copy, and is then read from the corpus.
    """
    target_directory.mkdir(mode=0o700, parents=True)
    with closing(FrontierImporter(target_directory)) as importer:
        importer.import_entries(
            chain(source.iter_entries(Queue.DONE), source.iter_entries(Queue.ERROR))
        )
        importer.import_entries(
            stored._replace(queue=Queue.WAITING, reason=Reason())
            for stored in source.iter_entries(None)
        )
        importer.import_hosts(source)
        for batch in batched(source.iter_keyed_counters(""), _BATCH_SIZE, strict=False):
            imported = importer.get_keyed_counters([name for name, _ in batch])
            missing_counters = {name: count for name, count in batch if name not in imported}
            importer.add_changes(ChangeBatch(keyed_counters=Counter(missing_counters)))
        counters = {
            name: count
            for name, count in source.get_counters().items()
            if name.partition("/")[0] not in _DERIVED_COUNTERS
        }
        importer.add_changes(ChangeBatch(counters=Counter(counters)))
        # Under REDIS_FORGET_DONE, finished URLs have no entries, and are found from the seeds.
        importer.set_metadata({**source.get_metadata(""), SEEDED_METADATA_KEY: None})
        job_config = JobConfig.load(importer)
        if job_config and not (job_config.seeds or Path(job_config.seed_file).is_file()):
            # An embedded job without seeds would crawl the built-in portals.
            replace(job_config, seeds=_choose_seeds(importer), seed_file="").save(importer)


def _choose_seeds(job: FrontierImporter) -> list[str]:
    """Return at most one URL of `job` that can become a seed without widening the job's scope."""

    def iter_entries() -> Iterator[Entry]:
        return (stored.entry for queue in Queue for stored in job.iter_entries(queue))

    seeds = (
        entry for entry in iter_entries() if not (entry.depth or entry.parent_key or entry.extra)
    )
    dns_name_entries = (
        entry for entry in iter_entries() if not get_user_address_counter(entry.host, 0)
    )
    return [entry.url for entry in islice(chain(seeds, dns_name_entries), 1)]


def detach_job(job_directory: Path, copy_seed_file: Callable[[Path], Path]) -> None:
    """Remove from a copied job its references to the original's workers and seed file.

    `copy_seed_file` copies a file into the backup, and returns its path there.
    """

    def relocate_seed_file(path: str) -> str:
        return str(copy_seed_file(Path(path))) if Path(path).is_file() else path

    with closing(FrontierImporter(job_directory)) as job:
        job.release_entries()
        job.set_metadata(dict.fromkeys(job.get_metadata(workers.HEARTBEAT_PREFIX)))
        if not (job_config := JobConfig.load(job)):
            return
        file_seeds = dict(job_config.file_seeds)
        if "seed_file" in file_seeds:
            file_seeds["seed_file"] = relocate_seed_file(file_seeds["seed_file"])
        replace(
            job_config, seed_file=relocate_seed_file(job_config.seed_file), file_seeds=file_seeds
        ).save(job)
