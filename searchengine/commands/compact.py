"""The `compact` command, which erases removed pages and old versions, and compresses files."""

import argparse
import time
from contextlib import closing
from dataclasses import replace
from typing import TYPE_CHECKING

from scrapy.commands import ScrapyCommand

from searchengine.commands import DataCommand
from searchengine.config.search import build_cluster_target
from searchengine.config.values import get_bool, get_float
from searchengine.errors import EXPECTED_ERRORS, Damaged, InvalidInputError, UserError
from searchengine.status.formatting import format_size
from searchengine.system.clock import parse_duration
from searchengine.system.terminal import sanitize_line

if TYPE_CHECKING:
    from searchengine.store.compaction import CompactOptions

# With --follow, a file is not rewritten to drop only a few old versions.
_FOLLOW_MIN_GARBAGE_RATIO = 0.1
_MIN_INTERVAL_SECONDS = 5
_MAX_INTERVAL_SECONDS = 6 * 3600


class CompactCommand(DataCommand, ScrapyCommand):
    usage = "[--compress] [--keep TIME] [--follow]"
    summary = "Free the space of removed pages and old versions, and compress the rest"

    def add_options(self, parser: argparse.ArgumentParser) -> None:
        super().add_options(parser)
        parser.add_argument("--compress", action="store_true", help="compress the raw files too")
        parser.add_argument(
            "--keep", metavar="TIME", help="keep the versions replaced within this time, such as 7d"
        )
        parser.add_argument(
            "--follow", action="store_true", help="keep running, and repeat periodically"
        )

    def run_command(self, args: list[str], opts: argparse.Namespace) -> None:
        from searchengine.store.compaction import CompactOptions

        if args:
            raise InvalidInputError(
                "compact takes no arguments; name the corpus with -s DATA_DIR=DIRECTORY"
            )
        options = CompactOptions(
            keep_seconds=self._parse_keep_seconds(opts.keep),
            compress=opts.compress or get_bool(self.settings, "DOC_RAW_COMPRESS"),
        )
        if opts.follow:
            self._compact_periodically(
                replace(options, min_garbage_ratio=_FOLLOW_MIN_GARBAGE_RATIO)
            )
        self._compact_once(options, is_quiet=False)

    def _parse_keep_seconds(self, argument: str | None) -> float:
        if argument is None:
            is_set = self.settings["KEEP_VERSIONS_SECONDS"] not in (None, "")
            return get_float(self.settings, "KEEP_VERSIONS_SECONDS") if is_set else 0
        seconds = 0 if argument == "0" else parse_duration(argument)
        if seconds is None:
            raise InvalidInputError(f"--keep: {argument[:50]!r} is not a time such as 12h, 7d or 0")
        return seconds

    def _compact_periodically(self, options: CompactOptions) -> None:
        """Compact the corpus at intervals, and at once after each removal. This never returns."""
        from searchengine.search.index.indexer import wait_for_corpus
        from searchengine.search.index.progress import IndexProgress
        from searchengine.store.removals import RemovalDatabase

        interval = min(max(options.keep_seconds / 4, _MIN_INTERVAL_SECONDS), _MAX_INTERVAL_SECONDS)
        with closing(RemovalDatabase(self.data_dir)) as removals:
            while True:
                wait_for_corpus(self.data_dir, IndexProgress())
                start_time = time.monotonic()
                blocklist = removals.get_blocklist()
                try:
                    self._compact_once(options, is_quiet=True)
                except EXPECTED_ERRORS as error:
                    print(f"error: {sanitize_line(str(error))}", flush=True)
                # A pass scans the whole catalog, so the pause is at least ten times as long.
                deadline = time.monotonic() + max(interval, 10 * (time.monotonic() - start_time))
                while time.monotonic() < deadline and removals.get_blocklist() is blocklist:
                    time.sleep(1)

    def _compact_once(self, options: CompactOptions, *, is_quiet: bool) -> None:
        from searchengine.store.compaction import compact_corpus

        try:
            self._purge_indexes()
        finally:
            result = compact_corpus(self.data_dir, options)
            if result.file_count or not is_quiet:
                print(
                    f"Files rewritten: {result.file_count:,}."
                    f" Removed records erased: {result.removed_count:,}."
                    f" Old versions dropped: {result.superseded_count:,}."
                    f" Freed: {format_size(result.freed_bytes)}.",
                    flush=True,
                )
        if result.problems:
            raise Damaged(f"a damaged file was skipped: {result.problems[0]}; run verify")

    def _purge_indexes(self) -> None:
        """Erase the removed pages from the files of the embedded index and from OpenSearch."""
        from searchengine.console.process_events import is_supervised
        from searchengine.search.index.progress import IndexDisplay
        from searchengine.search.index.purge import has_index, purge_index
        from searchengine.store.removals import RemovalDatabase

        with (
            closing(RemovalDatabase(self.data_dir)) as removals,
            IndexDisplay(show_progress=not is_supervised()) as display,
        ):
            sequence_number = removals.get_unpurged_sequence_number()
            if not sequence_number:
                return
            if has_index(self.data_dir, is_opensearch=False):
                purge_index(self.data_dir, None, display)
            if has_index(self.data_dir, is_opensearch=True):
                if not (cluster := build_cluster_target(self.settings)):
                    raise UserError(
                        "to erase the removed pages from OpenSearch, set OPENSEARCH_URL"
                    )
                purge_index(self.data_dir, cluster, display)
            removals.mark_purged(sequence_number)
