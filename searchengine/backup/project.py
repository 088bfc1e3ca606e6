"""Write a consistent copy of a project's configuration, jobs, index and corpus.

Each part is copied before the one that it depends on: the jobs, the index, then the corpus. A job
or an index can then only be behind its corpus, as it is after a kill, so the next run catches up.
"""

import copy
import json
import re
import shutil
import sqlite3
import tomllib
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from itertools import chain, count
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from scrapy.settings import SETTINGS_PRIORITIES, BaseSettings

from searchengine import defaults
from searchengine.backup.snapshots import (
    copy_corpus,
    copy_directory_mode,
    copy_file,
    copy_index,
    copy_redis_job,
    copy_sqlite_job,
    detach_job,
)
from searchengine.config.job_record import JOB_RECORD_NAME, PROJECT_FILE_NAME, JobRecord
from searchengine.config.location import JOBS_DIRECTORY_NAME
from searchengine.config.redis import connect_redis
from searchengine.config.values import get_dict, get_int, get_path
from searchengine.errors import Damaged, InvalidInputError, UserError
from searchengine.frontier.redis.view import RedisView
from searchengine.frontier.sqlite.view import FRONTIER_NAME, SqliteView
from searchengine.search.index import manifest
from searchengine.status.formatting import format_size
from searchengine.store.records import get_file_size
from searchengine.store.shards import list_shard_directories, require_shards
from searchengine.system import disk
from searchengine.urls import seeds

# The JOBDIR of `run` if none is set.
DEFAULT_JOB_DIRECTORY = Path("state")
# The backup is staged in this subdirectory of its target until all of it is durable.
STAGING_NAME = "incomplete-backup"
_LOCK_NAME = "backup.lock"
# The name under which the user's file is saved, if the backup's has to differ from it.
ORIGINAL_NAME = f"{PROJECT_FILE_NAME}.original"
_BARE_KEY = re.compile(r"[A-Za-z0-9_-]+")
_INPUT_FILE_SETTINGS = ("COOKIES_FILE", "INDEX_USER_DICT")
_LOCATION_SETTINGS = ("JOBDIR", "REDIS_URL", "OPENSEARCH_URL")
_OUTPUT_PATH_SETTINGS = ("WARC_DIR", "LOG_FILE", "HTTPCACHE_DIR")


@dataclass(frozen=True)
class BackupResult:
    record_count: int
    job_count: int
    has_index: bool
    # Messages on what the backup lacks, or on how it differs from the original.
    notices: list[str]


def list_job_directories(settings: BaseSettings) -> list[Path]:
    """Return the directories of the project's embedded jobs. The one in JOBDIR is first."""
    unfinished = sorted((get_path(settings, "DATA_DIR") / JOBS_DIRECTORY_NAME).glob("*"))
    directories = {path.resolve(): path for path in [_get_job_directory(settings), *unfinished]}
    return [path for path in directories.values() if (path / FRONTIER_NAME).exists()]


def _get_job_directory(settings: BaseSettings) -> Path:
    """Return JOBDIR, or the directory that `run` uses without it."""
    return get_path(settings, "JOBDIR") if settings["JOBDIR"] else DEFAULT_JOB_DIRECTORY


def create_backup(settings: BaseSettings, target_directory: Path) -> BackupResult:
    """Back up the project of `settings` to `target_directory`, which is new or empty."""
    data_dir = get_path(settings, "DATA_DIR")
    job_directories = [] if settings["REDIS_URL"] else list_job_directories(settings)
    _check_source(settings, job_directories)
    _check_target(target_directory, [data_dir, _get_job_directory(settings)])
    with _open_staging_directory(target_directory) as staging_directory:
        _check_free_space(settings, job_directories, staging_directory)
        configuration = _BackupConfiguration(settings, staging_directory)
        relative_data_dir = configuration.map_path(data_dir, defaults.DATA_DIR)
        configuration.overrides["DATA_DIR"] = str(relative_data_dir)
        job_count = _copy_jobs(settings, job_directories, configuration, staging_directory)
        record_count, has_index = _copy_data(
            data_dir, staging_directory / relative_data_dir, configuration.notices
        )
        configuration.write_project_file()
        _publish_backup(staging_directory, last_name=relative_data_dir.parts[0])
    return BackupResult(record_count, job_count, has_index, configuration.notices)


def _check_source(settings: BaseSettings, job_directories: list[Path]) -> None:
    """Raise InvalidInputError if DATA_DIR or JOBDIR is missing, unless no crawl has run yet."""
    if (
        _is_on_command_line(settings, "JOBDIR")
        and settings["JOBDIR"]
        and not settings["REDIS_URL"]
        and not (_get_job_directory(settings) / FRONTIER_NAME).exists()
    ):
        raise InvalidInputError(f"there is no crawl in {settings['JOBDIR']}; check JOBDIR")
    data_dir = get_path(settings, "DATA_DIR")
    if list_shard_directories(data_dir):
        return
    if _is_on_command_line(settings, "DATA_DIR") or not Path(PROJECT_FILE_NAME).exists():
        require_shards(data_dir)
    for directory in job_directories:
        # A frontier that is being created is still empty.
        with suppress(Damaged), closing(SqliteView(directory)) as view:
            if view.get_counters().get("pages/stored"):
                require_shards(data_dir)


def _check_target(target_directory: Path, source_directories: list[Path]) -> None:
    """Raise InvalidInputError if `target_directory` is not empty, or is inside a source."""
    for source in source_directories:
        if target_directory.resolve().is_relative_to(source.resolve()):
            raise InvalidInputError(
                f"{target_directory} is inside {source}, which is being backed up"
            )
    if not target_directory.exists():
        return
    if not target_directory.is_dir():
        raise InvalidInputError(f"{target_directory} is not a directory")
    # The root of an empty file system has lost+found.
    if {path.name for path in target_directory.iterdir()} - {STAGING_NAME, "lost+found"}:
        raise InvalidInputError(f"{target_directory} is not empty; name a new or empty directory")


@contextmanager
def _open_staging_directory(target_directory: Path) -> Iterator[Path]:
    """Yield an empty directory inside `target_directory`, and delete it afterwards."""
    is_new = not target_directory.exists()
    target_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    work_directory = target_directory / STAGING_NAME
    work_directory.mkdir(mode=0o700, exist_ok=True)
    with disk.try_lock(work_directory / _LOCK_NAME):
        staging_directory = work_directory / "files"
        try:
            _check_target(target_directory, [])  # Another backup may have just finished.
            shutil.rmtree(staging_directory, ignore_errors=True)
            staging_directory.mkdir()
            yield staging_directory
        except (OSError, sqlite3.OperationalError) as error:
            raise UserError(f"the backup to {target_directory} failed: {error}") from error
        finally:
            shutil.rmtree(work_directory, ignore_errors=True)
            if is_new and not any(target_directory.iterdir()):
                target_directory.rmdir()
    disk.fsync_path(target_directory)
    disk.fsync_path(target_directory.resolve().parent)


def _check_free_space(
    settings: BaseSettings, job_directories: list[Path], staging_directory: Path
) -> None:
    """Raise UserError if the backup does not fit, or would leave a crawl too little space."""
    data_dir = get_path(settings, "DATA_DIR")
    shard_directories = list_shard_directories(data_dir)
    paths = [
        *(path for directory in shard_directories for path in directory.glob("doc_*")),
        *(path for directory in shard_directories for path in directory.glob("catalog.*")),
        *(path for directory in job_directories for path in directory.glob("*")),
        *manifest.get_index_directory(data_dir).rglob("*.*"),
    ]
    required_bytes = sum(map(get_file_size, paths))
    device = staging_directory.stat().st_dev
    is_same_disk = any(
        path.stat().st_dev == device for path in (*shard_directories, *job_directories)
    )
    reserved_bytes = get_int(settings, "DISK_MIN_FREE_BYTES") if is_same_disk else 0
    free_bytes = shutil.disk_usage(staging_directory).free
    if free_bytes < required_bytes + reserved_bytes:
        reserve = (
            f" beyond DISK_MIN_FREE_BYTES ({format_size(reserved_bytes)})" if reserved_bytes else ""
        )
        raise UserError(
            f"the backup needs {format_size(required_bytes)} of disk space{reserve},"
            f" but only {format_size(free_bytes)} is free"
        )


def _copy_jobs(
    settings: BaseSettings,
    job_directories: list[Path],
    configuration: _BackupConfiguration,
    staging_directory: Path,
) -> int:
    """Copy the job in Redis, or else those in `job_directories`, and return the number copied."""
    job_directory = _get_job_directory(settings)
    relative_job_directory = configuration.map_path(job_directory, DEFAULT_JOB_DIRECTORY.name)
    data_dir = get_path(settings, "DATA_DIR")
    unfinished_directory = configuration.map_path(data_dir, defaults.DATA_DIR) / JOBS_DIRECTORY_NAME
    targets = []
    if settings["REDIS_URL"]:
        targets.append(staging_directory / relative_job_directory)
        with closing(RedisView.open_existing(connect_redis(settings))) as view:
            copy_redis_job(view, targets[-1])
        configuration.overrides["REDIS_URL"] = ""
        configuration.notices.append(
            f"The job in Redis was copied to {relative_job_directory} as an embedded job, and"
            " REDIS_URL is unset in the backup, so that it does not join the original crawl."
        )
    for directory in job_directories:
        is_main_job = directory.resolve() == job_directory.resolve()
        relative = relative_job_directory if is_main_job else unfinished_directory / directory.name
        if copy_sqlite_job(directory, staging_directory / relative):
            targets.append(staging_directory / relative)
    for target in targets:
        detach_job(target, configuration.copy_input_file)
    if settings["JOBDIR"] or settings["REDIS_URL"]:
        configuration.overrides["JOBDIR"] = str(relative_job_directory)
    configuration.write_job_record(relative_job_directory)
    return len(targets)


def _copy_data(data_dir: Path, target_directory: Path, notices: list[str]) -> tuple[int, bool]:
    """Copy the index and the corpus. Return the record count, and whether there is an index."""
    if not list_shard_directories(data_dir):
        notices.append(f"There is no corpus in {data_dir} yet.")
        return 0, False
    copy_directory_mode(data_dir, target_directory)
    has_index = manifest.get_manifest_path(data_dir).exists()
    if has_index and not copy_index(data_dir, target_directory):
        has_index = False
        notices.append("The index cannot be read. In the backup, run: searchengine index")
    return copy_corpus(data_dir, target_directory), has_index


def _publish_backup(staging_directory: Path, *, last_name: str) -> None:
    """Make the staged files durable, and move them to the target directory.

    `last_name` holds the corpus. It is moved last, as no command accepts a backup without it.
    """
    for path in staging_directory.rglob("*"):
        disk.fsync_path(path)
    target_directory = staging_directory.parent.parent
    for path in sorted(staging_directory.iterdir(), key=lambda path: path.name == last_name):
        disk.fsync_path(target_directory)
        path.rename(target_directory / path.name)


def _is_on_command_line(settings: BaseSettings, name: str) -> bool:
    """Return whether the setting `name` was set with `-s`."""
    return settings.getpriority(name) == SETTINGS_PRIORITIES["cmdline"]


class _BackupConfiguration:
    """Writes the backup's searchengine.toml, in which no setting refers to the original project.

    It maps the project's paths into `backup_directory`, and collects the settings to override.
    """

    def __init__(self, settings: BaseSettings, backup_directory: Path) -> None:
        self._settings = settings
        self._backup_directory = backup_directory
        self._mapped_paths: dict[Path, Path] = {}
        # The settings that have another value in the backup.
        self.overrides: dict[str, Any] = {}
        # Messages on what the backup lacks, or on how it differs from the original.
        self.notices: list[str] = []

    def map_path(self, path: Path, fallback_name: str) -> Path:
        """Return the relative path that stands for `path` in the backup.

        A path below the working directory stays as it is, and any other becomes `fallback_name`.
        """
        resolved = path.resolve()
        if resolved not in self._mapped_paths:
            relative = path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
            if relative.is_absolute() or ".." in relative.parts or not relative.parts:
                relative = Path(fallback_name)
            used = {*self._mapped_paths.values(), Path(PROJECT_FILE_NAME), Path(ORIGINAL_NAME)}
            numbered = (relative.with_name(f"{number}-{relative.name}") for number in count(2))
            self._mapped_paths[resolved] = next(
                candidate for candidate in chain([relative], numbered) if candidate not in used
            )
        return self._mapped_paths[resolved]

    def copy_input_file(self, path: Path) -> Path:
        """Copy the file at `path` into the backup, once, and return its relative path there."""
        relative = self.map_path(path, path.name)
        if not (self._backup_directory / relative).exists():
            copy_file(path, self._backup_directory / relative)
        return relative

    def write_project_file(self) -> None:
        """Write searchengine.toml into the backup, and copy the input files that it names."""
        self._relocate_settings()
        source = Path(PROJECT_FILE_NAME)
        original = tomllib.loads(source.read_text("utf-8-sig")) if source.exists() else {}
        tables = copy.deepcopy(original)
        self._relocate_seed_file(tables.get("crawl", {}))
        for name, value in self.overrides.items():
            is_default = value == self._settings[name] == getattr(defaults, name, None)
            if not is_default or _is_on_command_line(self._settings, name):
                tables.setdefault("settings", {})[name] = value
        target = self._backup_directory / PROJECT_FILE_NAME
        if source.exists():
            copy_file(source, target)
        if tables != original:
            if source.exists():
                copy_file(source, self._backup_directory / ORIGINAL_NAME)
            target.write_text(_format_toml(tables), encoding="utf-8")

    def write_job_record(self, job_directory: Path) -> None:
        """Copy the record of the jobs of searchengine.toml, with `job_directory` as the latest."""
        if Path(JOB_RECORD_NAME).exists():
            record = JobRecord.load()
            record.job_directory = str(job_directory)
            record.index_settings = {
                str(self._mapped_paths[Path(data_dir).resolve()]): names
                for data_dir, names in record.index_settings.items()
                if Path(data_dir).resolve() in self._mapped_paths
            }
            (self._backup_directory / JOB_RECORD_NAME).write_bytes(record.encode())

    def _relocate_seed_file(self, crawl_table: dict[str, Any]) -> None:
        """Copy any seed file that `crawl_table` names, and put its new path in the table."""
        value = crawl_table.get("seeds")
        text = "\n".join(map(str, value)) if isinstance(value, list) else value
        try:
            parsed = seeds.parse_seed_argument(str(text)) if text else []
        except InvalidInputError as error:
            self.notices.append(f"No seed file was copied: {error}.")
            return
        if isinstance(parsed, Path):
            relative = self.copy_input_file(parsed)
            if relative != Path(str(text).strip()):
                crawl_table["seeds"] = str(relative)

    def _relocate_settings(self) -> None:
        """Override each setting that names a file or an index of the original project."""
        settings = self._settings
        # The command line hides the file's value, which may be a path of the original too.
        for name in (*_INPUT_FILE_SETTINGS, *_OUTPUT_PATH_SETTINGS, *_LOCATION_SETTINGS):
            if _is_on_command_line(settings, name):
                self.overrides.setdefault(name, settings[name] or "")
        for name in filter(settings.get, _INPUT_FILE_SETTINGS):
            path = get_path(settings, name)
            relative = self.map_path(path, path.name)
            self.overrides[name] = str(relative)
            if not path.is_file():
                self.notices.append(f"{name} was not copied, as there is no file {path}.")
                continue
            self.copy_input_file(path)
            if name == "COOKIES_FILE":
                # The original may have been protected by the mode of its directory.
                (self._backup_directory / relative).chmod(0o600)
        for name in filter(settings.get, _OUTPUT_PATH_SETTINGS):
            path = get_path(settings, name)
            # A device, such as /dev/stdout, is no file of the project. /dev/shm holds real files.
            if path.is_relative_to("/dev") and not path.is_relative_to("/dev/shm"):
                continue
            relative = self.map_path(path, path.resolve().name)
            (self._backup_directory / relative).parent.mkdir(parents=True, exist_ok=True)
            if relative != path:
                self.overrides[name] = str(relative)
        if settings["WARC_DIR"]:
            self.notices.append(
                f"The WARC files in {settings['WARC_DIR']} are not part of a backup."
            )
        feeds = get_dict(settings, "FEEDS")
        relocated_feeds = {self._relocate_feed(str(uri)): value for uri, value in feeds.items()}
        if relocated_feeds != feeds:
            self.overrides["FEEDS"] = relocated_feeds
        if settings["OPENSEARCH_URL"]:
            self.overrides["OPENSEARCH_URL"] = ""
            self.notices.append(
                "OPENSEARCH_URL is unset in the backup, so that it does not write to the"
                " original's index."
            )

    def _relocate_feed(self, uri: str) -> str:
        """Return the URI of a feed in the backup. Only local files are relocated."""
        if urlsplit(uri).scheme not in ("", "file"):
            return uri
        path = Path(uri.removeprefix("file://"))
        return str(self.map_path(path, path.name))


def _format_toml(tables: Mapping[str, Mapping[str, Any]]) -> str:
    lines = ["# Written by searchengine backup, with paths that are relative to this directory."]
    for table_name, entries in tables.items():
        lines += ["", f"[{table_name}]", *_format_toml_entries(entries)]
    return "\n".join([*lines, ""])


def _format_toml_entries(entries: Mapping[str, Any]) -> list[str]:
    """Return the TOML key/value pairs of `entries`. TOML has no null, so None is left out."""
    return [
        f"{key if _BARE_KEY.fullmatch(key) else _format_toml_value(key)}"
        f" = {_format_toml_value(value)}"
        for key, value in entries.items()
        if value is not None
    ]


def _format_toml_value(value: object) -> str:
    match value:
        case Mapping():
            return "{" + ", ".join(_format_toml_entries(value)) + "}"
        case list() | tuple():
            return "[" + ", ".join(map(_format_toml_value, value)) + "]"
        case bool() | int() | float():
            return str(value).lower()
    # A JSON string is a TOML string, except that TOML also requires DEL to be escaped.
    return json.dumps(str(value), ensure_ascii=False).replace("\x7f", "\\u007f")
