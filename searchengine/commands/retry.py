"""The `retry` command, which requeues failed URLs."""

import argparse

from scrapy.commands import ScrapyCommand

from searchengine.commands import ControlCommand
from searchengine.status.formatting import format_count


class RetryCommand(ControlCommand, ScrapyCommand):
    usage = "[HOST ...] [--cause CAUSE] [options]"
    summary = "Requeue failed URLs, and try failing hosts again"

    def add_options(self, parser: argparse.ArgumentParser) -> None:
        super().add_options(parser)
        parser.add_argument("--cause", help="only errors with this cause, as status names it")

    def run_command(self, args: list[str], opts: argparse.Namespace) -> None:
        with self.open_controller() as controller:
            result = controller.retry_errors(args, opts.cause)
        message = f"{format_count(result.requeued_count, 'URL')} requeued"
        if result.rescheduled_host_count:
            message += f", and {format_count(result.rescheduled_host_count, 'host')} rescheduled"
        self.print_result(f"{message}.", result.acknowledgement)
