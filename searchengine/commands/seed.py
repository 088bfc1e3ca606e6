"""The `seed` command, which adds seeds to an existing job."""

import argparse

from scrapy.commands import ScrapyCommand

from searchengine.commands import ControlCommand
from searchengine.errors import InvalidInputError
from searchengine.status.formatting import format_count


class SeedCommand(ControlCommand, ScrapyCommand):
    usage = "URL|HOST|FILE ... [options]"
    summary = "Add seeds to a job"

    def run_command(self, args: list[str], opts: argparse.Namespace) -> None:
        if not args:
            raise InvalidInputError("name URLs, host names or a file of them")
        with self.open_controller() as controller:
            result = controller.add_seeds(args)
        message = f"Added {format_count(result.added_count, 'seed')}"
        if result.duplicate_count:
            message += f"; the job already had {result.duplicate_count:,} (see: status URL)"
        self.print_result(f"{message}.", result.acknowledgement)
