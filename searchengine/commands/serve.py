"""`serve`: the search page, its API and the crawl dashboard."""

import argparse
import asyncio

from scrapy.commands import ScrapyCommand

from searchengine.commands import DataCommand
from searchengine.config.search import open_searcher
from searchengine.config.values import get_string_list
from searchengine.console.process_events import ServerListening, report_event
from searchengine.errors import InvalidInputError


class ServeCommand(DataCommand, ScrapyCommand):
    usage = "[--port N] [--host ADDRESS]"
    summary = "Serve the search page, its JSON API and the crawl dashboard"

    def add_options(self, parser: argparse.ArgumentParser) -> None:
        super().add_options(parser)
        add_address_options(parser)

    def run_command(self, args: list[str], opts: argparse.Namespace) -> None:
        from searchengine.config.location import format_job_options, open_view
        from searchengine.console.app import create_app, serve_app

        if args:
            raise InvalidInputError("serve takes no arguments; set the port with --port N")
        check_address(opts)
        allowed_hosts = [opts.host, *get_string_list(self.settings, "SERVE_ALLOWED_HOSTS")]
        app = create_app(
            self.data_dir,
            searcher=open_searcher(self.settings),
            allowed_hosts=allowed_hosts,
            open_frontier=lambda: open_view(self.settings),
            job_options=format_job_options(self.settings),
        )
        asyncio.run(serve_app(app, opts.host, opts.port, _print_server_url))


def add_address_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--port", type=int, default=8000, help="default 8000; 0 picks one")
    parser.add_argument("--host", default="127.0.0.1", help="default 127.0.0.1")


def check_address(opts: argparse.Namespace) -> None:
    if not 0 <= opts.port <= 65535:
        raise InvalidInputError(f"--port must be from 0 to 65535, not {opts.port}")
    if not opts.host:
        raise InvalidInputError("--host is empty; to listen on every address, use 0.0.0.0")


def _print_server_url(url: str) -> None:
    report_event(ServerListening(url), f"Serving on {url} (Ctrl-C stops it)")
