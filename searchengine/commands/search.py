"""`search`: query the index from a terminal."""

import argparse
import json
import re
import sys
from contextlib import closing
from io import TextIOWrapper
from typing import TYPE_CHECKING, Any

from scrapy.commands import ScrapyCommand

from searchengine.commands import DataCommand
from searchengine.config.search import open_searcher
from searchengine.errors import InvalidInputError
from searchengine.system.terminal import sanitize_line, sanitize_text

if TYPE_CHECKING:
    from searchengine.search.query.searcher import Result, Results
    from searchengine.search.query.snippets import HighlightedText

# "-spam" is an excluded word, which argparse would parse as the option "-s pam".
_EXCLUDED_WORD = re.compile(r"-(?!-|[sLh]$|s[A-Z_]+=|L(?:DEBUG|INFO|WARNING|ERROR|CRITICAL)$)")


class SearchCommand(DataCommand, ScrapyCommand):
    usage = "QUERY [--json] [--sort date] [--page N] [--limit N] [--no-fold] | --similar ID"
    summary = 'Search the index: words, "a phrase", -word, site:, after:, lang:, intitle:'

    def add_options(self, parser: argparse.ArgumentParser) -> None:
        super().add_options(parser)
        parser.add_argument("--json", action="store_true", help="print the API's JSON response")
        parser.add_argument("--page", type=int, default=1, metavar="N", help="default 1")
        parser.add_argument("--limit", type=int, default=10, metavar="N", help="results per page")
        parser.add_argument("--no-fold", action="store_true", help="list near duplicates too")
        parser.add_argument("--sort", default="relevance", help="relevance, or date: newest first")
        parser.add_argument(
            "--similar", type=int, default=0, metavar="ID", help="list this result's duplicates"
        )
        parser.allow_abbrev = False
        parse_known_args = parser.parse_known_args

        def parse_query(args: list[str], namespace: Any = None) -> Any:
            # A leading space makes argparse treat the argument as positional.
            return parse_known_args(
                [f" {arg}" if _EXCLUDED_WORD.match(arg) else arg for arg in args], namespace
            )

        parser.parse_known_args = parse_query  # type: ignore[method-assign,assignment]

    def run_command(self, args: list[str], opts: argparse.Namespace) -> None:
        if not (args or opts.similar):
            raise InvalidInputError("QUERY is required: searchengine search QUERY")
        query = " ".join(arg for arg in args if arg != "--")
        with closing(open_searcher(self.settings)) as searcher:
            response = searcher.search(
                query,
                page=opts.page,
                limit=opts.limit,
                sort=opts.sort,
                similar=opts.similar,
                fold=not opts.no_fold,
            )
        if opts.json:
            ascii_only = sys.stdout.encoding.lower() != "utf-8"
            print(
                _escape_controls(json.dumps(response.to_json(), ensure_ascii=ascii_only, indent=2))
            )
        else:
            if isinstance(sys.stdout, TextIOWrapper):
                sys.stdout.reconfigure(errors="replace")
            _print_results(response)


def _escape_controls(text: str) -> str:
    """Escape the characters in the JSON `text` that a terminal could treat as controls."""
    return "".join(
        char if char.isprintable() or char == "\n" else json.dumps(char)[1:-1] for char in text
    )


def _format_highlights(highlighted: HighlightedText) -> str:
    match_format = "\x1b[1m{}\x1b[22m" if sys.stdout.isatty() else "{}"
    return "".join(
        match_format.format(sanitize_text(text)) if is_match else sanitize_text(text)
        for text, is_match in highlighted.iter_segments()
    )


def _print_results(response: Results) -> None:
    for note in response.notes:
        print(sanitize_line(note))
    if response.did_you_mean:
        print(f"Did you mean: {sanitize_line(response.did_you_mean)}\n")
    if not response.total:
        print(f"No page matches: {sanitize_line(response.query)}")
        return
    if response.is_partial:
        print("No page has every word. These have some of them.\n")
    for number, result in enumerate(
        response.results, (response.page - 1) * response.options.limit + 1
    ):
        print(f"{number}. {_format_highlights(result.title) or '(no title)'}")
        print(
            f"   {sanitize_line(result.url)}  [id {result.id}]  {_format_details(result, response)}"
        )
        for alias in result.aliases if response.options.similar else ():
            print(f"   {sanitize_line(alias)}")
        print(f"   {_format_highlights(result.snippet)}\n")
    next_hint = f"; next: --page {response.page + 1}" if response.page < response.page_count else ""
    qualifier = "" if response.is_exact else "about "
    print(
        f"Results: {qualifier}{response.total:,};"
        f" page {response.page} of {response.page_count}{next_hint}"
    )
    if response.is_truncated:
        print("No more than these are listed. Add a word or a filter to see others.")


def _format_details(result: Result, response: Results) -> str:
    details = [result.content.published or f"fetched {result.fetched_at:%Y-%m-%d}"]
    if result.similar_count and not response.options.similar:
        details.append(f"(+{result.similar_count} similar: --similar {result.key})")
    if result.is_partial:
        details.append(f"(partial match; missing: {sanitize_line(' '.join(result.missing_words))})")
    return "  ".join(details)
