"""Identify how far a shard has been written, so that a job can detect a rollback of its corpus."""

import secrets
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from searchengine.store.catalog import Catalog
from searchengine.system import disk

# Unlike a catalog's identity, a shard's id never changes, so it also survives a rebuild.
SHARD_ID_NAME = "shard_id.txt"


class ShardPosition(NamedTuple):
    """A point in a shard's change log.

    `commit_time` distinguishes two histories that diverged after a restore and then reached the
    same `sequence_number`.
    """

    catalog_identity: str
    sequence_number: int
    commit_time: float | None
    last_id: int


def read_position(catalog: Catalog) -> ShardPosition:
    log = catalog.change_log
    sequence_number = log.get_last_sequence_number()
    commit_time = log.get_commit_time(sequence_number)
    return ShardPosition(log.identity, sequence_number, commit_time, catalog.get_last_id())


def contains_position(catalog: Catalog, position: ShardPosition) -> bool:
    """Return whether `catalog` holds every commit up to `position`."""
    log = catalog.change_log
    return (
        log.identity == position.catalog_identity
        and log.get_last_sequence_number() >= position.sequence_number
        and log.get_commit_time(position.sequence_number) == position.commit_time
    )


def renew_identity(catalog: Catalog) -> None:
    """Invalidate the cursors that indexes and exports hold into the change log of `catalog`.

    After a rollback, the log reuses sequence numbers that those readers have already passed.
    """
    catalog.change_log.identity = secrets.token_hex(8)
    catalog.db.execute("UPDATE extent SET identity = ?", catalog.change_log.identity)


def read_shard_id(shard_directory: Path) -> str:
    """Return the shard's id, or an empty string if none has been assigned."""
    with suppress(FileNotFoundError):
        return (shard_directory / SHARD_ID_NAME).read_text(errors="replace").strip()
    return ""


def assign_shard_id(shard_directory: Path) -> str:
    """Return the shard's id, and create it if necessary. The caller holds the shard's lock."""
    if not read_shard_id(shard_directory):
        disk.write_atomically(
            shard_directory / SHARD_ID_NAME, [f"{secrets.token_hex(8)}\n".encode()]
        )
    return read_shard_id(shard_directory)
