"""The `export` command, which writes the corpus or its changes to a file or standard output."""

import argparse
import sys
from pathlib import Path

from scrapy.commands import ScrapyCommand

from searchengine.commands import DataCommand
from searchengine.config.values import get_dict
from searchengine.errors import InvalidInputError
from searchengine.system.terminal import sanitize_line


class ExportCommand(DataCommand, ScrapyCommand):
    usage = "-o FILE [--since TIME|FILE] [options]"
    summary = "Write the corpus as text (.jsonl, .parquet), WARC (.warc.gz) or a link graph (.tsv)"

    def add_options(self, parser: argparse.ArgumentParser) -> None:
        super().add_options(parser)
        parser.add_argument(
            "-o",
            "--output",
            metavar="FILE",
            help="its suffix chooses the format; - prints JSON Lines",
        )
        parser.add_argument(
            "--since",
            metavar="TIME|FILE",
            help="only what changed after a time or an earlier export",
        )

    def run_command(self, args: list[str], opts: argparse.Namespace) -> None:
        from searchengine.export import export_to_file, export_to_stream
        from searchengine.store import Corpus

        if args or not opts.output:
            raise InvalidInputError("name one file to write, as in: export -o pages.warc.gz")
        selectors = get_dict(self.settings, "CONTENT_SELECTORS")
        with Corpus(self.data_dir, selectors=selectors) as corpus:
            if opts.output == "-":
                export_to_stream(corpus, sys.stdout.buffer, opts.since, on_truncated=warn_truncated)
                return
            path = Path(opts.output).expanduser()
            result = export_to_file(corpus, path, opts.since, on_truncated=warn_truncated)
        print(sanitize_line(f"Wrote {path} ({result.byte_count:,} bytes)."))


def warn_truncated(url: str) -> None:
    from searchengine.extract.text import describe_truncation

    print(sanitize_line(describe_truncation(url)), file=sys.stderr, flush=True)
