"""The `status` command, which reports on a job or explains one URL."""

import argparse
import sys
from contextlib import closing, nullcontext

from scrapy.commands import ScrapyCommand

from searchengine.commands import DataCommand
from searchengine.errors import InvalidInputError


class StatusCommand(DataCommand, ScrapyCommand):
    usage = "[URL] [--json] [options]"
    summary = "Report the state of the crawl, or of one URL"

    def add_options(self, parser: argparse.ArgumentParser) -> None:
        super().add_options(parser)
        parser.add_argument("--json", action="store_true", help="print one JSON object")

    def run_command(self, args: list[str], opts: argparse.Namespace) -> None:
        from searchengine.config.location import format_job_options, open_view
        from searchengine.status.explain import explain_url
        from searchengine.status.output import format_explanation, format_json, format_report
        from searchengine.status.report import read_report
        from searchengine.store.shards import require_shards

        if len(args) > 1:
            raise InvalidInputError("status takes one URL at most")
        view = open_view(self.settings)
        if not view:
            require_shards(self.data_dir)
        with closing(view) if view else nullcontext():
            if args:
                explanation = explain_url(view, self.data_dir, args[0])
                lines = [format_json(explanation)] if opts.json else format_explanation(explanation)
            else:
                report = read_report(view, self.data_dir)
                job_options = format_job_options(self.settings)
                lines = [format_json(report)] if opts.json else format_report(report, job_options)
        output = "\n".join(lines) + "\n"
        sys.stdout.buffer.write(output.encode(sys.stdout.encoding, errors="replace"))
