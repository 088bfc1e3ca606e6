"""The `unblock` command, which removes a block and requeues its URLs."""

import argparse

from scrapy.commands import ScrapyCommand

from searchengine.commands import ControlCommand, describe_targets
from searchengine.status.formatting import format_count


class UnblockCommand(ControlCommand, ScrapyCommand):
    usage = "[HOST ...] [--pattern REGEX] [options]"
    summary = "Remove a block, and requeue its URLs"

    def add_options(self, parser: argparse.ArgumentParser) -> None:
        super().add_options(parser)
        parser.add_argument(
            "--pattern", action="append", default=[], metavar="REGEX", help="as given to block"
        )

    def run_command(self, args: list[str], opts: argparse.Namespace) -> None:
        with self.open_controller() as controller:
            result = controller.unblock_urls(args, opts.pattern)
        self.print_result(
            f"Unblocked {describe_targets(result.hosts, opts.pattern)};"
            f" {format_count(result.requeued_count, 'URL')} requeued.",
            result.acknowledgement,
        )
