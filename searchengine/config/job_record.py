"""The record, beside searchengine.toml, of the jobs that the file has configured.

The file names its own job and corpus. When it is empty or missing, only this record can tell a
failed save from a directory that never had a configuration.
"""

import fcntl
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import orjson

from searchengine.errors import InvalidInputError
from searchengine.system import disk
from searchengine.system.key_map import KeyMap

logger = logging.getLogger(__name__)

PROJECT_FILE_NAME = "searchengine.toml"
JOB_RECORD_NAME = ".searchengine-jobs.json"


@dataclass(kw_only=True)
class JobRecord:
    # The latest job's id, and its directory. The directory is None for a job in Redis.
    job_id: str = ""
    job_directory: str | None = None
    # Whether the file had seeds when that job last started.
    has_seeds: bool = False
    # Every job that took its seeds from the file. The file's scope applies to their pages.
    seeded_job_ids: list[str] = field(default_factory=list)
    # A hash of the seeds, scope, allow and deny that were last applied to those pages.
    scope_hash: str = ""
    # For each DATA_DIR, the settings that its index last took from the file.
    index_settings: dict[str, list[str]] = field(default_factory=dict)

    @classmethod
    def load(cls) -> JobRecord:
        """Return the record of the working directory, or an empty one if it has none."""
        try:
            return _JOB_RECORD_KEYS.decode(orjson.loads(Path(JOB_RECORD_NAME).read_bytes()))
        except FileNotFoundError:
            return cls()
        except (OSError, ValueError, TypeError, KeyError, AttributeError) as error:
            raise InvalidInputError(f"cannot read {JOB_RECORD_NAME}: {error}; delete it") from None

    @classmethod
    @contextmanager
    def edit_locked(cls) -> Iterator[JobRecord]:
        """Yield the record under a lock, and save it afterwards if it has changed.

        searchengine.toml must exist. In a read-only directory, the record is not saved.
        """
        with Path(PROJECT_FILE_NAME).open("rb") as file:
            # Some network file systems refuse the lock on a file that is not open for writing.
            with suppress(OSError):
                fcntl.flock(file, fcntl.LOCK_EX)
            record = cls.load()
            old_json = record.encode()
            yield record
            try:
                if record.encode() != old_json:
                    disk.write_atomically(Path(JOB_RECORD_NAME), [record.encode()])
            except OSError as error:
                logger.debug("Cannot write %s: %s", JOB_RECORD_NAME, error)

    def encode(self) -> bytes:
        return orjson.dumps(_JOB_RECORD_KEYS.encode(self))

    def has_job(self) -> bool:
        """Return whether the latest job may still exist."""
        if self.job_directory is None:
            return bool(self.job_id)
        return Path(self.job_directory).exists()


_JOB_RECORD_KEYS = KeyMap(
    JobRecord,
    job_id="job_id",
    job_directory="job_directory",
    has_seeds="has_seeds",
    seeded_job_ids="seeded_job_ids",
    scope_hash="scope_hash",
    index_settings="index_settings",
)


def build_lost_file_error(problem: str) -> InvalidInputError:
    """Return the error for a searchengine.toml that has a job but `problem`, as in "is empty"."""
    paths = " and ".join(
        name for name in (PROJECT_FILE_NAME, JOB_RECORD_NAME) if Path(name).exists()
    )
    return InvalidInputError(
        f"{PROJECT_FILE_NAME} {problem}, but it configured the job in this directory."
        f" Nothing was changed. Restore the file or, to continue without it, delete {paths}"
    )
