"""Locate and open the state of the job that the settings select."""

import shlex
import time
import uuid
from pathlib import Path

from scrapy import Spider
from scrapy.settings import SETTINGS_PRIORITIES, BaseSettings

from searchengine.config.values import get_path
from searchengine.errors import InvalidInputError
from searchengine.frontier.contract import FrontierView, compute_url_key
from searchengine.frontier.sqlite.view import FRONTIER_NAME, SqliteView

JOBS_DIRECTORY_NAME = "unfinished-jobs"


def get_jobs_directory(settings: BaseSettings) -> Path:
    return get_path(settings, "DATA_DIR") / JOBS_DIRECTORY_NAME


def resolve_job_directory(spider: Spider) -> tuple[Path, bool]:
    """Return the job directory for `spider`, and whether it is deleted when the job finishes."""
    scrapyd_job_id = getattr(spider, "_job", None)
    jobdir = get_path(spider.settings, "JOBDIR") if spider.settings["JOBDIR"] else None
    if scrapyd_job_id and (not jobdir or jobdir.parts[-2:] == (spider.name, scrapyd_job_id)):
        return _resolve_scrapyd_job_directory(spider, jobdir), True
    if jobdir:
        return jobdir, False
    name = f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:4]}"
    return get_jobs_directory(spider.settings) / name, True


def _resolve_scrapyd_job_directory(spider: Spider, scrapyd_jobdir: Path | None) -> Path:
    """Return a job directory named after the arguments of `spider`, which scrapyd started.

    scrapyd gives each run a new id and, with `jobs_dir`, a new JOBDIR. So that scheduling a job
    again resumes it, `scrapyd_jobdir` is made a symbolic link to the stable directory.
    """
    if scrapyd_jobdir and scrapyd_jobdir.exists():
        return scrapyd_jobdir.resolve()
    arguments = sorted(
        (name, value)
        for name, value in vars(spider).items()
        if isinstance(value, str) and not name.startswith("_")
    )
    key = compute_url_key(repr((arguments, str(spider.settings["DATA_DIR"]))))
    name = f"{spider.name}-{key % (1 << 64):016x}"
    if not scrapyd_jobdir:
        return get_jobs_directory(spider.settings) / name
    scrapyd_jobdir.parent.mkdir(parents=True, exist_ok=True)
    scrapyd_jobdir.unlink(missing_ok=True)
    scrapyd_jobdir.symlink_to(name)
    return scrapyd_jobdir.with_name(name)


def open_view(settings: BaseSettings) -> FrontierView | None:
    """Open the job that `settings` name, or else the latest unfinished one under DATA_DIR."""
    if settings["REDIS_URL"]:
        from searchengine.config.redis import connect_redis
        from searchengine.frontier.redis.view import RedisView

        return RedisView.open_existing(connect_redis(settings))
    if settings["JOBDIR"]:
        return SqliteView(get_path(settings, "JOBDIR"))
    frontier_paths = get_jobs_directory(settings).glob(f"*/{FRONTIER_NAME}")
    latest = max(frontier_paths, key=lambda path: path.stat().st_mtime, default=None)
    return SqliteView(latest.parent) if latest else None


def require_view(settings: BaseSettings) -> FrontierView:
    view = open_view(settings)
    if not view:
        raise InvalidInputError(
            f"there is no unfinished job under {get_path(settings, 'DATA_DIR')};"
            " name one with -s JOBDIR or -s REDIS_URL"
        )
    return view


def format_job_options(settings: BaseSettings) -> str:
    """Return the command-line options in `settings` that select the job, quoted for a shell."""
    if settings["REDIS_URL"]:
        names = ["REDIS_URL", "REDIS_DB", "REDIS_CRAWL"]
    else:
        names = ["JOBDIR" if settings["JOBDIR"] else "DATA_DIR"]
    values = {
        name: shlex.quote(str(settings[name]))
        for name in names
        if settings.getpriority(name) == SETTINGS_PRIORITIES["cmdline"]
    }
    # The user information or the query of the URL may hold a password.
    if set(values.get("REDIS_URL", "")) & set("@?"):
        values["REDIS_URL"] = '"$REDIS_URL"'
    return " ".join(f"-s {name}={value}" for name, value in values.items())
