"""The `pause` command, which stops a job from sending requests."""

import argparse

from scrapy.commands import ScrapyCommand

from searchengine.commands import ControlCommand
from searchengine.errors import InvalidInputError


class PauseCommand(ControlCommand, ScrapyCommand):
    usage = "[options]"
    summary = "Make a job send no requests until it is resumed"

    def run_command(self, args: list[str], opts: argparse.Namespace) -> None:
        if args:
            raise InvalidInputError("pause takes no arguments; to stop one host, use block")
        with self.open_controller() as controller:
            result = controller.set_paused(True)
        self.print_result(
            "Paused: no new request is sent until you run resume.", result.acknowledgement
        )
