"""The `merge` command, which joins corpora or shards into a new corpus."""

import argparse
import sys
from pathlib import Path

from scrapy.commands import ScrapyCommand

from searchengine.commands import DataCommand
from searchengine.config.values import get_int
from searchengine.errors import InvalidInputError
from searchengine.system.terminal import sanitize_line


class MergeCommand(DataCommand, ScrapyCommand):
    usage = "DIR... [options]"
    summary = "Join the shards of a shared crawl into a new DATA_DIR"

    def run_command(self, args: list[str], opts: argparse.Namespace) -> None:
        from searchengine.store.merge import merge_corpora

        if not args:
            raise InvalidInputError(
                "name the directories to join, as in: merge a b -s DATA_DIR=merged"
            )
        sources = [Path(name).expanduser() for name in args]
        max_raw_bytes = get_int(self.settings, "DOC_RAW_MAX_BYTES", 1)
        result = merge_corpora(sources, self.data_dir, max_raw_bytes=max_raw_bytes)
        print(
            sanitize_line(
                f"Merged into {self.data_dir}. Shards: {result.shard_count:,}."
                f" Records: {result.record_count:,}."
                f" Duplicates dropped: {result.duplicate_count:,}."
            )
        )
        if result.orphan_count:
            print(
                f"warning: URLs omitted because their record is in a shard that was not named:"
                f" {result.orphan_count:,}",
                file=sys.stderr,
            )
