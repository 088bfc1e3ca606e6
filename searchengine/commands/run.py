"""The `run` command, which crawls continuously, indexes and serves."""

import argparse
import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from scrapy.commands import ScrapyCommand

from searchengine.commands import DataCommand, serve
from searchengine.config.project import read_project_file
from searchengine.config.values import get_path
from searchengine.errors import InvalidInputError, LockHeldError
from searchengine.system import disk

_DEFAULT_JOBDIR = "state"
_RUN_LOCK_NAME = "run.lock"


class RunCommand(DataCommand, ScrapyCommand):
    usage = "[SPIDER] [--port N] [-a NAME=VALUE] [options]"
    summary = "Crawl continuously, index and serve, until it is stopped"

    def add_options(self, parser: argparse.ArgumentParser) -> None:
        super().add_options(parser)
        serve.add_address_options(parser)
        parser.add_argument(
            "-a",
            dest="arguments",
            action="append",
            default=[],
            metavar="NAME=VALUE",
            help="a spider argument",
        )

    def run_command(self, args: list[str], opts: argparse.Namespace) -> None:
        from searchengine.console.process_supervisor import ProcessSupervisor

        if len(args) > 1 or (args and not args[0].replace("-", "_").isidentifier()):
            raise InvalidInputError(
                "run takes only a spider's name; name sites with: searchengine init URL"
            )
        serve.check_address(opts)
        argument_names = [
            *read_project_file().crawl,
            *(text.partition("=")[0] for text in opts.arguments),
        ]
        if not (args or "seeds" in argument_names or self.settings["REDIS_URL"]):
            raise InvalidInputError(
                "name the sites first, with: searchengine init URL;"
                " or crawl the built-in portals with: searchengine run portal"
            )
        shared_options = [part for setting in opts.set for part in ("-s", setting)]
        if not (self.settings["JOBDIR"] or self.settings["REDIS_URL"]):
            self.settings.set("JOBDIR", _DEFAULT_JOBDIR, "cmdline")
            shared_options += ["-s", f"JOBDIR={_DEFAULT_JOBDIR}"]
        crawl_arguments = [
            "crawl",
            *(args or ["portal"]),
            *(part for argument in (*opts.arguments, "continuous=1") for part in ("-a", argument)),
            *(["-L", opts.loglevel] if opts.loglevel else []),
            *(["--logfile", opts.logfile] if opts.logfile else []),
        ]
        with self._lock_project():
            supervisor = ProcessSupervisor(
                self.settings, crawl_arguments, shared_options, opts.host, opts.port
            )
            asyncio.run(supervisor.run())

    @contextmanager
    def _lock_project(self) -> Iterator[None]:
        """Hold the lock that allows one `run` for each DATA_DIR.

        Raises `LockHeldError` if another process holds it, or a lock that a subprocess needs.
        """
        from searchengine.frontier.sqlite.view import JOB_LOCK_NAME
        from searchengine.search.index import manifest
        from searchengine.store.writer import CORPUS_LOCK

        try:
            run_lock = disk.acquire_lock(self.data_dir / _RUN_LOCK_NAME)
        except LockHeldError as error:
            raise LockHeldError(f"{error}: searchengine run is already running") from None
        index_root = manifest.get_index_root(
            self.data_dir, is_opensearch=bool(self.settings["OPENSEARCH_URL"])
        )
        lock_paths = [manifest.get_index_directory(index_root) / manifest.LOCK_NAME]
        if not self.settings["REDIS_URL"]:
            lock_paths += [
                get_path(self.settings, "JOBDIR") / JOB_LOCK_NAME,
                self.data_dir / CORPUS_LOCK,
            ]
        with run_lock:
            for path in filter(Path.exists, lock_paths):
                disk.acquire_lock(path).close()
            yield
