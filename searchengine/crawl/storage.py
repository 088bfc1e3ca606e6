"""Opens a job: its frontier in a directory or in Redis, its corpus, and its WARC archive."""

import asyncio
import logging
import shlex
import shutil
from contextlib import AsyncExitStack, suppress
from functools import partial
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from searchengine.config.crawl import Config
from searchengine.config.job_config_update import (
    FileValues,
    JobConfigUpdate,
    hash_scope,
    update_job_config,
)
from searchengine.config.job_record import PROJECT_FILE_NAME, JobRecord
from searchengine.crawl.reconciliation import open_writer
from searchengine.crawl.seeding import MakeSeeder, Seeder, get_seeds
from searchengine.errors import InvalidInputError
from searchengine.frontier.admission import SEED_PREFIX
from searchengine.frontier.contract import FrontierBackend
from searchengine.frontier.job_config import JobConfig
from searchengine.frontier.scope import record_existing_seeds
from searchengine.frontier.sqlite.backend import SqliteBackend
from searchengine.store.writer import CorpusWriter, ReserveIds
from searchengine.system.terminal import sanitize_line

if TYPE_CHECKING:
    from searchengine.archive.archiver import Archiver
    from searchengine.crawl.removed_pages import RemovedPageFilter

logger = logging.getLogger(__name__)


class Storage(Protocol):
    """The location of a job's frontier: a directory, or Redis."""

    # The frontier's directory, if it is on this machine.
    directory: Path | None
    # Allocates record ids, if other workers write the same corpus.
    reserve_ids: ReserveIds | None
    # Whether the state is deleted when the job finishes.
    is_temporary: bool

    @property
    def resume_instructions(self) -> str:
        """The text that completes the message "To resume, run the same command ..."."""

    @property
    def restart_instructions(self) -> str:
        """The text that completes the message "To start a new crawl, ..."."""

    def open_backend(self) -> FrontierBackend: ...

    @property
    def make_seeder(self) -> MakeSeeder: ...

    def discard_state(self) -> None:
        """Clean up after a finished job, and delete its state if ``is_temporary``."""


class DirectoryStorage:
    """A frontier in SQLite at ``path``, which is deleted after the job if ``is_temporary``."""

    reserve_ids: ReserveIds | None = None
    make_seeder = Seeder
    restart_instructions = "use another JOBDIR, or delete this one"

    def __init__(self, path: Path, is_temporary: bool, bloom_capacity: int) -> None:
        self._path = path
        self._bloom_capacity = bloom_capacity
        self.is_temporary = is_temporary
        self.directory: Path | None = self._path

    @property
    def resume_instructions(self) -> str:
        return f"with -s JOBDIR={shlex.quote(str(self._path))}"

    def open_backend(self) -> FrontierBackend:
        return SqliteBackend(self._path, bloom_capacity=self._bloom_capacity)

    def discard_state(self) -> None:
        if self.is_temporary:
            shutil.rmtree(self._path, ignore_errors=True)
            with suppress(OSError):
                self._path.parent.rmdir()


class OpenJob(NamedTuple):
    """A job whose frontier and corpus are open."""

    config: JobConfig
    storage: Storage
    backend: FrontierBackend
    writer: CorpusWriter
    # The jobs that the same searchengine.toml seeded before this one.
    earlier_job_ids: list[str]


def open_job(
    storage: Storage,
    config: Config,
    user_fields: dict[str, Any],
    file_values: FileValues,
    record: JobRecord,
) -> OpenJob:
    """Open the frontier and the corpus, and save the updated job config. It blocks.

    ``user_fields`` are the job config's fields that the user set, and ``file_values`` says which of
    them come from searchengine.toml.
    """
    JobConfig(**user_fields)  # An invalid value is rejected before any directory is created.
    build_update = partial(
        update_job_config,
        overrides=user_fields,
        file=file_values,
        record=record,
        is_shared=bool(storage.reserve_ids),
    )
    backend = storage.open_backend()
    try:
        stored_config = JobConfig.load(backend)
        update = build_update(stored_config)
        if stored_config is None:
            # If two workers start at once, the first to save its job config sets the job id.
            update.job_config.save(backend, overwrite=False)
            stored_config = JobConfig.load(backend) or update.job_config
            if stored_config.job_id != update.job_config.job_id:
                update = build_update(stored_config)
        job_config = update.job_config
        writer = open_writer(
            backend,
            config.data_dir,
            job=job_config.job_id,
            max_raw_bytes=config.max_raw_bytes,
            reserve_ids=storage.reserve_ids,
        )
    except BaseException:
        is_unused = not backend.get_counters()["hosts"]
        backend.close()
        if is_unused:
            storage.discard_state()
        raise
    try:
        _save_job_config(backend, stored_config, update)
    except BaseException:
        writer.close()
        backend.close()
        raise
    if update.is_file_authoritative:
        _update_job_record(job_config, storage.directory)
    for line in update.changes:
        logger.info("%s changed %s", PROJECT_FILE_NAME, sanitize_line(line))
    for line in update.warnings:
        logger.warning("%s", sanitize_line(line))
    earlier_job_ids = record.seeded_job_ids if job_config.has_file_seeds else []
    return OpenJob(job_config, storage, backend, writer, earlier_job_ids)


def _save_job_config(backend: FrontierBackend, stored: JobConfig, update: JobConfigUpdate) -> None:
    """Replace the job config ``stored`` with that of ``update``.

    The seeds' counters are updated first, so that a restart after a kill repeats that step.
    """
    job_config = update.job_config
    if stored.file_keys is None and job_config.file_keys is not None:
        file_seeds = get_seeds(job_config, ())[0] if job_config.has_file_seeds else ()
        record_existing_seeds(backend, stored, chain(file_seeds, update.deleted_seeds))
    if update.deleted_seeds:
        backend.delete_keyed_counters([SEED_PREFIX + url for url in update.deleted_seeds])
    # A worker that changes nothing must not overwrite the edit of one that starts with it.
    if job_config != stored:
        job_config.save(backend)


def _update_job_record(job_config: JobConfig, job_directory: Path | None) -> None:
    """Record beside searchengine.toml that the file has configured the job of ``job_config``."""
    with JobRecord.edit_locked() as record:
        record.job_id = job_config.job_id
        record.job_directory = str(job_directory) if job_directory else None
        record.has_seeds = bool(job_config.file_seeds)
        if job_config.has_file_seeds and job_config.job_id not in record.seeded_job_ids:
            record.seeded_job_ids.append(job_config.job_id)
        # A refresh job applies only a part of the scope.
        if job_config.has_file_seeds and not job_config.refresh:
            record.scope_hash = hash_scope(job_config)


async def open_archive(
    config: Config, resources: AsyncExitStack, removed_pages: RemovedPageFilter
) -> Archiver | None:
    if not config.warc_dir:
        return None
    from searchengine.archive.archiver import Archiver

    try:
        archiver = await asyncio.to_thread(
            Archiver, config.warc_dir, config.max_warc_bytes, removed_pages.is_removed_transfer
        )
    except OSError as error:
        raise InvalidInputError(
            f"WARC_DIR: cannot use {config.warc_dir}: {error.strerror}"
        ) from None
    resources.push_async_callback(archiver.close)
    return archiver
