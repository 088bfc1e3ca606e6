"""The `block` command, which stops a job from fetching some hosts or URL patterns."""

import argparse

from scrapy.commands import ScrapyCommand

from searchengine.commands import ControlCommand, add_pattern_option, describe_targets


class BlockCommand(ControlCommand, ScrapyCommand):
    usage = "[HOST ...] [--pattern REGEX] [options]"
    summary = "Stop fetching from a host, or the URLs that match a pattern"

    def add_options(self, parser: argparse.ArgumentParser) -> None:
        super().add_options(parser)
        add_pattern_option(parser)

    def run_command(self, args: list[str], opts: argparse.Namespace) -> None:
        with self.open_controller() as controller:
            result = controller.block_urls(args, opts.pattern)
        self.print_result(
            f"Blocked {describe_targets(result.hosts, opts.pattern)}."
            " Blocked URLs go to the error queue without a request, until you run unblock.",
            result.acknowledgement,
        )
