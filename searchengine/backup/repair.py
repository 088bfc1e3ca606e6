"""Repair a project whose files were copied one by one while it was in use."""

from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path

from scrapy.settings import BaseSettings

from searchengine.backup.project import list_job_directories
from searchengine.config.values import get_path
from searchengine.crawl.reconciliation import request_scan
from searchengine.errors import Damaged, LockHeldError
from searchengine.frontier.sqlite.snapshot import rebuild_frontier
from searchengine.frontier.sqlite.view import SqliteView
from searchengine.search.index import manifest
from searchengine.search.index.health import is_index_consistent
from searchengine.search.index.indexer import Indexer
from searchengine.store.salvage import Repair
from searchengine.store.shards import ShardSet
from searchengine.store.verify import repair_corpus
from searchengine.system import disk


def repair_project(settings: BaseSettings) -> Iterator[Repair]:
    """Repair the corpus, the index and the embedded jobs, and yield each repair."""
    data_dir = get_path(settings, "DATA_DIR")
    yield from repair_corpus(data_dir)
    if _clear_inconsistent_index(data_dir):
        yield Repair("index_cleared", data_dir)
    for job_directory in list_job_directories(settings):
        # A job that is running belongs to another corpus, and is not a copy.
        with suppress(LockHeldError):
            if rebuild_frontier(job_directory):
                yield Repair("job_rebuilt", job_directory)
            # A database and its WAL from different instants can pass every check, and yet have a
            # position that is older than the finished URLs.
            with closing(SqliteView(job_directory)) as job:
                request_scan(job)


def _clear_inconsistent_index(data_dir: Path) -> bool:
    """Replace the index with an empty one if it is inconsistent, and return whether it was."""
    if not manifest.get_manifest_path(data_dir).exists():
        return False
    # A running indexer starts again by itself, and `verify` reports a damaged corpus.
    with suppress(LockHeldError, Damaged):
        with (
            disk.acquire_lock(manifest.get_index_directory(data_dir) / manifest.LOCK_NAME),
            ShardSet(data_dir) as corpus,
        ):
            if is_index_consistent(corpus, data_dir):
                return False
        Indexer(data_dir, rebuild=True).close()
        return True
    return False
