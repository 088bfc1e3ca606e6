"""The `show` command, which prints one stored document and its metadata."""

import argparse
import sys
from typing import TYPE_CHECKING

from scrapy.commands import ScrapyCommand

from searchengine.commands import DataCommand
from searchengine.errors import InvalidInputError
from searchengine.system.clock import format_iso_time
from searchengine.system.terminal import sanitize_line, sanitize_text

if TYPE_CHECKING:
    from searchengine.store.describe import DocumentDescription

_MAX_ALIASES = 20


class ShowCommand(DataCommand, ScrapyCommand):
    usage = "ID|URL [--raw] [options]"
    summary = "Print a stored page and its metadata"

    def add_options(self, parser: argparse.ArgumentParser) -> None:
        super().add_options(parser)
        parser.add_argument(
            "--raw", action="store_true", help="print the page's stored bytes and nothing else"
        )

    def run_command(self, args: list[str], opts: argparse.Namespace) -> None:
        from searchengine.store import Corpus
        from searchengine.store.describe import describe_document, find_document

        if len(args) != 1:
            raise InvalidInputError("name one document by its id or its URL, as in: show 1")
        with Corpus(self.data_dir) as corpus:
            document = find_document(corpus, args[0])
            header = "" if opts.raw else _format_header(describe_document(corpus, document))
        if sys.stdout.isatty() and not opts.raw:
            text = f"{header}{sanitize_text(document.html).rstrip()}\n"
            sys.stdout.buffer.write(text.encode(sys.stdout.encoding, errors="replace"))
        else:
            sys.stdout.buffer.writelines([header.encode(), document.body])


def _format_header(description: DocumentDescription) -> str:
    """Return a line for each field of `description` that has a value, and then a blank line."""
    document = description.document
    aliases = [url for url in description.urls if url != document.url]
    if len(aliases) > _MAX_ALIASES:
        aliases[_MAX_ALIASES:] = [f"and {len(aliases) - _MAX_ALIASES:,} more"]
    fields = [
        ("Id", str(document.id)),
        ("URL", document.url),
        *(("Alias", url) for url in aliases),
        ("State", _format_state(description)),
        ("Fetched", format_iso_time(document.fetched)),
        ("Size", f"{len(document.body):,} bytes"),
        ("Charset", document.charset),
        ("Robots", " ".join(description.directives)),
        ("Canonical", document.canonical),
        ("Links", str(description.link_count)),
        ("Record", f"{description.raw_path}, offset {description.offset}"),
    ]
    lines = (f"{name + ':':<11}{sanitize_line(value)}\n" for name, value in fields if value)
    return "".join(lines) + "\n"


def _format_state(description: DocumentDescription) -> str:
    successor = description.successor
    if not successor:
        return "current" if description.urls else "removed"
    is_duplicate = successor.body == description.document.body
    return f"a duplicate of {successor.id}" if is_duplicate else f"superseded by {successor.id}"
