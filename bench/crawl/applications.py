"""Crawl real web applications with the default rules, and compare with wget2 and stock Scrapy.

Each application runs on loopback with generated articles, and requests are counted in nginx's
access log. The other crawlers are stopped (*) at three times searchengine's request count, so a
marked count is a lower bound. A redundant page is a stored document that is not an article, such as
a list, a diff or another view of an article.

The unchanged site is then recrawled until a recrawl adds no record for an already stored URL. The
numbers in parentheses count the records for new URLs, which appear because each job samples the
site's traps again.
"""

import argparse
import math
import re
import sys
import time
from collections import Counter
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path
from shutil import copytree, rmtree
from tempfile import TemporaryDirectory
from urllib.parse import parse_qsl, urlsplit

from bench.crawl.speed import OUR_CRAWLER
from bench.harness import nginx, webs
from bench.harness.crawlers import CRAWLERS
from bench.harness.installs import INSTALLERS, Article, Installation, generate_articles
from bench.harness.process import measure_command
from bench.harness.table import Table
from searchengine.store import Corpus

_PATTERN_SEGMENT_COUNT = 4
_PRINTED_PATTERN_COUNT = 15


@dataclass
class Recrawl:
    """The number of records that a recrawl added, in total and for URLs not stored before."""

    record_count: int
    new_url_count: int

    @property
    def has_changed_pages(self) -> bool:
        return self.record_count > self.new_url_count

    def __str__(self) -> str:
        suffix = f" ({self.new_url_count:,})" if self.new_url_count else ""
        return f"{self.record_count:,}{suffix}"


@dataclass
class CrawlResult:
    """One crawler's result on one site. Only searchengine has the last two fields."""

    requested_paths: list[str]
    missing_paths: set[str]
    was_stopped: bool
    changed_site: bool = False
    redundant_paths: list[str] = field(default_factory=list)
    recrawls: list[Recrawl] = field(default_factory=list)

    @property
    def is_success(self) -> bool:
        is_growing = bool(self.recrawls and self.recrawls[-1].has_changed_pages)
        return not (self.missing_paths or self.was_stopped or self.changed_site or is_growing)


def run_crawler(
    name: str, site: nginx.Site, output_directory: Path, timeout: float, max_requests: float
) -> bool:
    """Crawl ``site`` in a new job of the crawler ``name``, and return whether it was stopped early.

    It is stopped after ``timeout`` seconds or ``max_requests`` requests.
    """
    rmtree(output_directory / "state", ignore_errors=True)
    (output_directory / "pages").mkdir(exist_ok=True)
    site.clear_log()
    deadline = time.monotonic() + timeout
    with site.log_path.open("rb") as log:
        # Each next() reads the new lines of the log, and returns the total number of requests.
        request_counts = accumulate(iter(lambda: log.read().count(b"\n"), None))
        usage = measure_command(
            CRAWLERS[name].build_command(site, output_directory),
            output_directory / "output",
            should_stop=lambda: next(request_counts) > max_requests or time.monotonic() > deadline,
        )
    if name == OUR_CRAWLER and usage.exit_code and not usage.stopped_at:
        output = (output_directory / "output").read_text()
        raise RuntimeError(f"the crawl exited with status {usage.exit_code}: {output[-2000:]}")
    return bool(usage.stopped_at)


def read_document_paths(site: nginx.Site, output_directory: Path) -> list[list[str]]:
    """Return, for each current document, the paths of the URLs that hold it."""
    origin = site.seeds[0].removesuffix("/")
    with Corpus(output_directory / "data") as corpus:
        return [
            [url.removeprefix(origin) for url in urls] for _, urls in corpus.iter_current_rows()
        ]


def recrawl_site(site: nginx.Site, output_directory: Path, timeout: float) -> tuple[Recrawl, bool]:
    """Recrawl ``site``. Return the records added, and whether ``timeout`` stopped the crawl."""
    with Corpus(output_directory / "data") as corpus:
        last_id = corpus.get_last_id()
        stored_urls = {page.url for page in corpus.iter_pages() if page.digest}
    was_stopped = run_crawler(OUR_CRAWLER, site, output_directory, timeout, math.inf)
    with Corpus(output_directory / "data") as corpus:
        urls = [row.url for row in corpus.iter_records() if row.id > last_id]
    return Recrawl(len(urls), sum(url not in stored_urls for url in urls)), was_stopped


def measure_crawler(
    name: str,
    site: nginx.Site,
    installation: Installation,
    options: argparse.Namespace,
    max_requests: float,
) -> CrawlResult:
    """Crawl ``site`` with the crawler ``name``, and recrawl it if that is searchengine."""
    initial_content = installation.read_content()
    expected_paths = set(installation.article_paths)
    with TemporaryDirectory(prefix="bench-crawl-") as directory_name:
        directory = Path(directory_name)
        was_stopped = run_crawler(name, site, directory, options.seconds, max_requests)
        requests = site.read_access_log()
        served_paths = {request.path for request in requests if request.status == 200}
        result = CrawlResult(
            [request.path for request in requests], expected_paths - served_paths, was_stopped
        )
        if name == OUR_CRAWLER:
            documents = read_document_paths(site, directory)
            result.missing_paths = expected_paths.difference(*documents)
            result.redundant_paths = [
                paths[0] for paths in documents if expected_paths.isdisjoint(paths)
            ]
            while len(result.recrawls) < options.recrawls and not result.was_stopped:
                recrawl, result.was_stopped = recrawl_site(site, directory, options.seconds)
                result.recrawls.append(recrawl)
                if not recrawl.has_changed_pages:
                    break
            if options.keep:
                copytree(directory, options.keep / site.web.description)
    result.changed_site = installation.read_content() != initial_content
    return result


def get_url_pattern(path: str) -> str:
    """Return the first segments of ``path`` and its parameter names, with numbers masked."""
    url = urlsplit(path)
    segments = url.path.split("/")[1:]
    masked = [
        "*" if re.search(r"\d", segment) else segment
        for segment in segments[:_PATTERN_SEGMENT_COUNT]
    ]
    names = sorted({name for name, _ in parse_qsl(url.query, keep_blank_values=True)})
    suffix = "/..." if len(segments) > _PATTERN_SEGMENT_COUNT else ""
    return "/" + "/".join(masked) + suffix + ("?" + "&".join(names) if names else "")


def print_url_patterns(heading: str, paths: Iterable[str]) -> None:
    """Print the most frequent patterns of ``paths`` to stderr, each with a count and an example."""
    examples = {}
    counts = Counter[str]()
    for path in paths:
        pattern = get_url_pattern(path)
        counts[pattern] += 1
        examples[pattern] = path
    print(f"{heading}: {counts.total():,}", file=sys.stderr)
    for pattern, count in counts.most_common(_PRINTED_PATTERN_COUNT):
        print(f"{count:>8,}  {pattern}  {examples[pattern][:120]}", file=sys.stderr)


def measure_application(
    title: str, articles: list[Article], options: argparse.Namespace
) -> Iterable[tuple[str, CrawlResult]]:
    """Set up the application ``title``, and yield each crawler's name and result."""
    with TemporaryDirectory(prefix="bench-site-") as directory_name, ExitStack() as stack:
        directory = Path(directory_name)
        origin = f"http://{webs.get_address(0)}:{nginx.find_free_port()}"
        installation = INSTALLERS[title](stack, directory, origin, articles)
        site = stack.enter_context(
            nginx.serve_files(
                directory,
                [origin + "/"],
                directory,
                webs.WebSpec(title),
                locations=installation.locations,
            )
        )
        max_requests = math.inf
        for name in options.crawlers:
            if CRAWLERS[name].is_installed:
                result = measure_crawler(name, site, installation, options, max_requests)
                if name == OUR_CRAWLER:
                    max_requests = len(result.requested_paths) * options.times
                yield name, result


def parse_options(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench applications", description=__doc__)
    parser.add_argument("--sites", nargs="+", choices=INSTALLERS, default=list(INSTALLERS))
    parser.add_argument(
        "--crawlers", nargs="+", choices=CRAWLERS, default=[OUR_CRAWLER, "wget2", "scrapy"]
    )
    parser.add_argument("--articles", type=int, default=500)
    parser.add_argument("--seconds", type=float, default=600, help="time limit of a crawl")
    parser.add_argument(
        "--times",
        type=float,
        default=3,
        help="request limit of another crawler, as a multiple of ours",
    )
    parser.add_argument("--recrawls", type=int, default=10, help="maximum number of recrawls")
    parser.add_argument("--patterns", action="store_true", help="print our crawl's URL patterns")
    parser.add_argument("--keep", type=Path, help="directory to copy our corpora and logs into")
    parser.add_argument("--seed", type=int, default=0)
    return parser.parse_args(argv)


def main(argv: list[str]) -> int:
    options = parse_options(argv)
    print(__doc__)
    headings = ("Requests", "Articles", "Redundant pages", "Changed the site", "Recrawl records")
    table = Table("Site", "Crawler", *headings, label_count=2)
    articles = generate_articles(options.articles, options.seed)
    total_requests = Counter[str]()
    is_success = True
    for title in options.sites:
        try:
            for name, result in measure_application(title, articles, options):
                total_requests[name] += len(result.requested_paths)
                is_success &= name != OUR_CRAWLER or result.is_success
                table.print_row(
                    title,
                    name,
                    f"{len(result.requested_paths):,}{'*' if result.was_stopped else ''}",
                    len(articles) - len(result.missing_paths),
                    f"{len(result.redundant_paths):,}" if name == OUR_CRAWLER else "",
                    "yes" if result.changed_site else "no",
                    "; ".join(map(str, result.recrawls)),
                )
                if name == OUR_CRAWLER and options.patterns:
                    print_url_patterns("Missing articles", result.missing_paths)
                    print_url_patterns("Requests", result.requested_paths)
                    print_url_patterns("Redundant pages", result.redundant_paths)
        except nginx.UnavailableError as error:
            table.print_row(title, f"skipped: {error}")
    for name, request_count in total_requests.items():
        table.print_row("All", name, f"{request_count:,}")
    return int(not is_success)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
