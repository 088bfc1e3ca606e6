"""`index`: bring the search index up to date with the corpus."""

import argparse
import math
import time
from contextlib import closing
from typing import TYPE_CHECKING

from scrapy.commands import ScrapyCommand

from searchengine.commands import DataCommand
from searchengine.config.search import open_indexer
from searchengine.console.process_events import IndexUpdated, is_supervised, report_event
from searchengine.errors import Damaged, InvalidInputError

if TYPE_CHECKING:
    from searchengine.search.index.indexer import Indexer, IndexResult

_STATUS_INTERVAL_SECONDS = 10
_CLUSTER_TIMEOUT_SECONDS = 30


class IndexCommand(DataCommand, ScrapyCommand):
    usage = "[--follow] [--rebuild]"
    summary = "Index the pages that were stored, changed or removed since the last run"

    def add_options(self, parser: argparse.ArgumentParser) -> None:
        super().add_options(parser)
        parser.add_argument("--follow", action="store_true", help="keep indexing as pages arrive")
        parser.add_argument("--rebuild", action="store_true", help="rebuild the whole index")

    def run_command(self, args: list[str], opts: argparse.Namespace) -> None:
        from searchengine.search.index.progress import IndexDisplay

        if args:
            raise InvalidInputError(
                "index takes no arguments; select the corpus with -s DATA_DIR=DIRECTORY"
            )
        display = IndexDisplay(show_progress=not is_supervised())
        indexer = open_indexer(self.settings, display, rebuild=opts.rebuild, wait=opts.follow)
        with closing(indexer):
            with display:
                timeout_seconds = math.inf if opts.follow else _CLUSTER_TIMEOUT_SECONDS
                result = indexer.retry_until_reachable(indexer.update, timeout_seconds)
            report_event(IndexUpdated(result.page_count), _format_status(result))
            if opts.follow:
                _follow_corpus(indexer, _format_status(result))
        if result.record_errors:
            raise Damaged(
                f"corrupt records were skipped ({len(result.record_errors):,});"
                " run searchengine verify, and index --rebuild once they are restored"
            )


def _format_status(result: IndexResult) -> str:
    return (
        f"Pages in the index: {result.page_count:,}"
        f" ({result.added_count:,} added, {result.removed_count:,} removed)"
    )


def _follow_corpus(indexer: Indexer, last_status: str) -> None:
    if not is_supervised():
        print("Following the corpus (Ctrl-C stops it)", flush=True)
    next_report_time = 0.0
    for result in indexer.follow_corpus():
        status = _format_status(result)
        if time.monotonic() >= next_report_time and status != last_status:
            report_event(IndexUpdated(result.page_count), status)
            last_status = status
            next_report_time = time.monotonic() + _STATUS_INTERVAL_SECONDS
