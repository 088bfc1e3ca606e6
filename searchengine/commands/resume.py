"""The `resume` command, which continues a paused job."""

import argparse

from scrapy.commands import ScrapyCommand

from searchengine.commands import ControlCommand
from searchengine.errors import InvalidInputError


class ResumeCommand(ControlCommand, ScrapyCommand):
    usage = "[options]"
    summary = "Continue a paused job"

    def run_command(self, args: list[str], opts: argparse.Namespace) -> None:
        if args:
            raise InvalidInputError("resume takes no arguments; name a job with -s JOBDIR")
        with self.open_controller() as controller:
            result = controller.set_paused(False)
        self.print_result(
            "Resumed." if result.was_paused else "The job was not paused.", result.acknowledgement
        )
