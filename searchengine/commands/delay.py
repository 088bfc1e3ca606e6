"""The `delay` command, which overrides the delay between requests to one host."""

import argparse

from scrapy.commands import ScrapyCommand

from searchengine.commands import ControlCommand, describe_targets
from searchengine.errors import InvalidInputError
from searchengine.status.formatting import format_duration


class DelayCommand(ControlCommand, ScrapyCommand):
    usage = "HOST SECONDS|default [options]"
    summary = "Change the time between two requests to a host"

    def run_command(self, args: list[str], opts: argparse.Namespace) -> None:
        if len(args) != 2:
            raise InvalidInputError("name a host and its delay, as in: delay example.com 5")
        with self.open_controller() as controller:
            result = controller.set_delay(*args)
        delay = "its default" if result.delay_seconds is None else f"{result.delay_seconds:g} s"
        message = (
            f"The delay of {describe_targets({result.host: result.is_known_host})} is {delay}."
        )
        if result.crawl_delay > (result.delay_seconds or 0):
            message += (
                f" Its robots.txt asks for {format_duration(result.crawl_delay)},"
                " which still applies."
            )
        self.print_result(message, result.acknowledgement)
