"""Applies removals to an index, whether or not an indexer is running."""

import secrets
import time
from contextlib import closing, suppress
from pathlib import Path

from searchengine.errors import LockHeldError
from searchengine.search.index import manifest
from searchengine.search.index.indexer import POLL_SECONDS, ClusterTarget, Indexer
from searchengine.search.index.progress import IndexProgress
from searchengine.system import disk


def has_index(data_dir: Path, *, is_opensearch: bool) -> bool:
    return manifest.get_manifest_path(
        manifest.get_index_root(data_dir, is_opensearch=is_opensearch)
    ).exists()


def update_index(data_dir: Path, cluster: ClusterTarget | None, progress: IndexProgress) -> None:
    """Update the index, unless a running indexer holds its lock and will therefore do so."""
    with (
        suppress(LockHeldError),
        closing(Indexer(data_dir, cluster=cluster, progress=progress)) as indexer,
    ):
        indexer.update()


def purge_index(data_dir: Path, cluster: ClusterTarget | None, progress: IndexProgress) -> None:
    """Request a purge, and block until the index's files contain no data of removed pages."""
    request_path = manifest.get_purge_path(
        manifest.get_index_root(data_dir, is_opensearch=bool(cluster))
    )
    disk.write_atomically(request_path, [secrets.token_hex().encode()])
    update_index(data_dir, cluster, progress)
    if request_path.exists():
        progress.log_message("Waiting for the running indexer to erase the removed pages")
    while request_path.exists():
        time.sleep(POLL_SECONDS)
        update_index(data_dir, cluster, progress)
