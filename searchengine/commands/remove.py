"""The `remove` command, which adds, lifts and lists the removals of a corpus."""

import argparse
import shlex
from typing import TYPE_CHECKING

from scrapy.commands import ScrapyCommand

from searchengine.commands import DataCommand, add_pattern_option
from searchengine.config.search import build_cluster_target
from searchengine.errors import InvalidInputError, UserError
from searchengine.status.formatting import format_count
from searchengine.system.clock import format_iso_time
from searchengine.system.terminal import sanitize_line

if TYPE_CHECKING:
    from searchengine.store.takedown import RemovalResult


class RemoveCommand(DataCommand, ScrapyCommand):
    usage = "[URL|HOST ...] [--pattern REGEX] [--dry-run] [--lift] | --list"
    summary = "Remove documents from the corpus, and keep later crawls from storing them"

    def add_options(self, parser: argparse.ArgumentParser) -> None:
        super().add_options(parser)
        add_pattern_option(parser)
        parser.add_argument("--dry-run", action="store_true", help="only report what would change")
        parser.add_argument("--lift", action="store_true", help="cancel these removals")
        parser.add_argument("--list", action="store_true", help="list the removals in force")

    def run_command(self, args: list[str], opts: argparse.Namespace) -> None:
        from searchengine.store.takedown import (
            apply_removals,
            lift_removals,
            list_removals,
            parse_removals,
        )

        if opts.list == bool(args or opts.pattern):
            raise InvalidInputError(
                "name a URL or a host, or give --pattern REGEX; or else give --list alone"
            )
        if opts.list:
            for removal in list_removals(self.data_dir):
                arguments = ["--pattern"] * (removal.kind == "pattern") + [removal.value]
                timestamp = format_iso_time(removal.created_at)
                print(sanitize_line(f"{timestamp}  {shlex.join(arguments)}"))
            return
        removals = parse_removals(args, opts.pattern)
        if opts.lift:
            lift_result = lift_removals(self.data_dir, removals, dry_run=opts.dry_run)
            print(
                f"{'Would lift' if opts.dry_run else 'Lifted'} that."
                f" Back in the corpus: {format_count(lift_result.restored_url_count, 'URL')}."
            )
        else:
            result = apply_removals(self.data_dir, removals, dry_run=opts.dry_run)
            _print_result(result, opts.dry_run)
        if not opts.dry_run:
            self._update_opensearch()

    def _update_opensearch(self) -> None:
        """Apply the removals to the OpenSearch index, if the corpus has one.

        The embedded index needs no update, because each search checks the removals itself.
        """
        from searchengine.search.index.progress import IndexDisplay
        from searchengine.search.index.purge import has_index, update_index

        if not has_index(self.data_dir, is_opensearch=True):
            return
        message = "OpenSearch learns of this only at the next index with OPENSEARCH_URL"
        if not (cluster := build_cluster_target(self.settings)):
            raise UserError(message)
        try:
            with IndexDisplay() as display:
                update_index(self.data_dir, cluster, display)
        except UserError as error:
            raise UserError(f"{message}: {error}") from None


def _print_result(result: RemovalResult, is_dry_run: bool) -> None:
    for url in result.example_urls:
        print(sanitize_line(url))
    if omitted_count := result.url_count - len(result.example_urls):
        print(f"and {omitted_count:,} more")
    documents = format_count(result.document_count, "document")
    summary = f"{documents} at {format_count(result.url_count, 'URL')}"
    print(
        f"Would remove {summary}."
        if is_dry_run
        else f"Removed {summary}. Later crawls store none there."
    )
    if result.remaining_urls:
        print("The same text stays in the corpus under URLs that were not named, such as:")
        print("\n".join(f"  {sanitize_line(url)}" for url in result.remaining_urls))
    if not is_dry_run:
        print("To erase them and their old versions from the disk, run: searchengine compact")
