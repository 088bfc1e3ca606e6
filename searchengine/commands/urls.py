"""The `urls` command, which lists a job's URLs."""

import argparse
from contextlib import closing

from scrapy.commands import ScrapyCommand

from searchengine.commands import DataCommand
from searchengine.errors import InvalidInputError
from searchengine.system.terminal import sanitize_line


class UrlsCommand(DataCommand, ScrapyCommand):
    usage = "[--queue QUEUE] [--cause CAUSE] [--host HOST] [options]"
    summary = "List a job's URLs, one per line"

    def add_options(self, parser: argparse.ArgumentParser) -> None:
        super().add_options(parser)
        parser.add_argument("--queue", default="", help="waiting, running, done or error")
        parser.add_argument("--cause", default="", help="as status names it, such as 403 or robots")
        parser.add_argument("--host", default="", help="a name, an address or any URL of the host")
        parser.add_argument("--reasons", action="store_true", help="add the queue and the reason")

    def run_command(self, args: list[str], opts: argparse.Namespace) -> None:
        from searchengine.config.location import require_view
        from searchengine.status.url_list import list_urls

        if args:
            raise InvalidInputError("urls takes only options; for one host, give --host")
        with closing(require_view(self.settings)) as view:
            for entry, queue, reason, _ in list_urls(view, opts.queue, opts.cause, opts.host):
                columns = (
                    [entry.url, queue.name.lower(), str(reason)] if opts.reasons else [entry.url]
                )
                print(*map(sanitize_line, columns), sep="\t")
