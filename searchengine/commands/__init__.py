"""The commands that this project adds to Scrapy's, and their base classes.

Scrapy registers every ScrapyCommand subclass in this package as a command, so the base classes are
mixins. It also imports every command's module at start-up, so slow imports are inside functions.
"""

import argparse
import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from searchengine.config.project import check_file_is_present, check_settings, configure_settings
from searchengine.config.values import get_path
from searchengine.errors import EXPECTED_ERRORS, InvalidInputError
from searchengine.system.disk import raise_open_file_limit
from searchengine.system.terminal import sanitize_line

if TYPE_CHECKING:
    from searchengine.status.job_controller import Acknowledgement, JobController

# A corpus reader keeps three files open for each shard.
_MAX_OPEN_FILES = 1 << 16


def add_pattern_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--pattern", action="append", default=[], metavar="REGEX", help="searched for in each URL"
    )


class DataCommand(ABC):
    """A command that works on stored data. It prints an expected error as one line."""

    # For the help: the command's arguments, and a one-line description.
    usage = ""
    summary = ""
    requires_crawler_process = False
    # Whether the command fails when searchengine.toml has been emptied or deleted.
    requires_project_file = True
    # Scrapy's Settings. ScrapyCommand declares this attribute as optional, but it is always set.
    settings: Any

    @property
    def data_dir(self) -> Path:
        return get_path(self.settings, "DATA_DIR")

    def syntax(self) -> str:
        return self.usage

    def short_desc(self) -> str:
        return self.summary

    @abstractmethod
    def run_command(self, args: list[str], opts: argparse.Namespace) -> None: ...

    def run(self, args: list[str], opts: argparse.Namespace) -> None:
        try:
            configure_settings(self.settings)
            check_settings(self.settings)
            if self.requires_project_file:
                check_file_is_present()
            raise_open_file_limit(_MAX_OPEN_FILES)
            self.run_command(args, opts)
            sys.stdout.flush()
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        except KeyboardInterrupt:
            self.exitcode = 130
        except EXPECTED_ERRORS as error:
            print(f"error: {sanitize_line(str(error))}", file=sys.stderr)
            self.exitcode = 2 if isinstance(error, InvalidInputError) else 1


class ControlCommand(DataCommand):
    @contextmanager
    def open_controller(self) -> Iterator[JobController]:
        from searchengine.config.location import require_view
        from searchengine.status.job_controller import JobController

        with closing(require_view(self.settings)) as view:
            yield JobController(view)

    def print_result(self, message: str, acknowledgement: Acknowledgement) -> None:
        if acknowledgement.pending_workers:
            names = ", ".join(acknowledgement.pending_workers)
            message += f" The change is saved, but {names} has not yet confirmed it."
        elif not acknowledgement.is_running:
            message += " No crawl is running; this takes effect when you run the job again."
        print(sanitize_line(message))


def describe_targets(hosts: Mapping[str, bool], patterns: Sequence[str] = ()) -> str:
    """Return a phrase for `patterns` and `hosts`, which maps names to whether the job has them."""
    names = [
        name if is_known else f"{name} (a host not seen so far)" for name, is_known in hosts.items()
    ]
    return ", ".join([*names, *(f"URLs that match {pattern}" for pattern in patterns)])
