"""Compares crawl rates on Redis with the embedded crawl and scrapy-redis, and measures Redis.

Rates come from the web server's log, as in the speed benchmark. A * marks a crawl that was stopped
at the time limit. Redis runs with its append-only file enabled, and shares the cores with nginx and
the workers. Each round runs every row once, and a row shows its run with the median rate.
"/ one worker" is the ratio of rates within a round: its median, and then its range. scrapy-redis
runs only in the first round.
"""

import argparse
import shutil
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median_low
from tempfile import TemporaryDirectory
from typing import NamedTuple

import redis

from bench.cluster import memory
from bench.crawl.speed import CrawlFailedError, run_workers
from bench.harness import nginx
from bench.harness.crawlers import build_searchengine_command, count_corpus_urls
from bench.harness.nginx import Site
from bench.harness.table import Table, format_ratio_cells
from bench.harness.webs import WEBS
from tests.redis_server import RedisServer

# Builds a worker's command from the site, the output directory, the Redis URL and its index.
CommandBuilder = Callable[[Site, Path, str, int], list[str]]


class CrawlResult(NamedTuple):
    pages_per_second: float
    page_count: int
    is_time_limited: bool
    worker_cpu_seconds: float
    redis_cpu_seconds: float


@contextmanager
def start_redis_server() -> Iterator[tuple[str, redis.Redis]]:
    """Run a temporary Redis server, and yield its URL and a client."""
    with (
        TemporaryDirectory(prefix="bench-redis-") as directory,
        RedisServer(Path(directory), "--appendonly", "yes") as server,
    ):
        yield server.url, server.client


def _build_embedded_command(site: Site, directory: Path, url: str, index: int) -> list[str]:
    return build_searchengine_command(site, directory)


def _build_worker_command(site: Site, directory: Path, url: str, index: int) -> list[str]:
    return [*build_searchengine_command(site, directory), "-s", f"REDIS_URL={url}"]


def _build_peer_command(site: Site, directory: Path, url: str, index: int) -> list[str]:
    module = "bench.peers.scrapy_redis_spider"
    return [sys.executable, "-m", module, url, f"{directory}/pages-{index}", *site.seeds]


# The label, the command and the number of workers of each row.
ROWS: list[tuple[str, CommandBuilder, int]] = [
    ("embedded", _build_embedded_command, 1),
    ("searchengine", _build_worker_command, 1),
    ("searchengine", _build_worker_command, 2),
    ("scrapy-redis", _build_peer_command, 1),
    ("scrapy-redis", _build_peer_command, 2),
]


def _read_cpu_seconds(client: redis.Redis) -> float:
    info = client.info("cpu")
    return info["used_cpu_sys"] + info["used_cpu_user"]


def measure_crawl(
    build_command: CommandBuilder, worker_count: int, site: Site, max_seconds: float
) -> CrawlResult:
    """Crawl `site` with `worker_count` processes and a new Redis, for at most `max_seconds`."""
    is_peer = build_command is _build_peer_command
    with TemporaryDirectory(prefix="bench-crawl-") as name, start_redis_server() as (url, client):
        directory = Path(name)
        initial_cpu_seconds = _read_cpu_seconds(client)
        commands = [build_command(site, directory, url, index) for index in range(worker_count)]
        stop_signal = signal.SIGKILL if is_peer else signal.SIGINT
        usage = run_workers(commands, directory, site, max_seconds, stop_signal)
        stopped_at = usage.stopped_at
        log = [entry for entry in site.read_access_log() if entry.end <= (stopped_at or entry.end)]
        page_count = len(
            {
                (entry.host, entry.path)
                for entry in log
                if entry.content_type.startswith("text/html")
            }
        )
        if not page_count or (usage.exit_code and not stopped_at):
            outputs = (path.read_text()[-2000:] for path in directory.glob("output-*"))
            raise CrawlFailedError("".join(outputs))
        if not is_peer and (stored_count := count_corpus_urls(directory)) < page_count:
            raise CrawlFailedError(f"stored {stored_count} of {page_count} pages")
        end_time = stopped_at or max(entry.end for entry in log)
        elapsed_seconds = end_time - min(entry.start for entry in log)
        return CrawlResult(
            page_count / elapsed_seconds,
            page_count,
            bool(stopped_at),
            usage.cpu_seconds,
            _read_cpu_seconds(client) - initial_cpu_seconds,
        )


def compare_crawlers(web: str, site: Site, options: argparse.Namespace, table: Table) -> None:
    """Measure each of `ROWS` on `site`, and print the results to `table`."""
    rows = ROWS[:3] if options.no_peer else ROWS
    results_by_row: list[list[CrawlResult]] = [[] for _ in rows]
    for round_index in range(options.runs):
        for (_, build_command, worker_count), results in zip(rows, results_by_row, strict=True):
            if build_command is not _build_peer_command or not round_index:
                results.append(measure_crawl(build_command, worker_count, site, options.seconds))
    one_worker_rates = [result.pages_per_second for result in results_by_row[1]]
    for (label, build_command, worker_count), results in zip(rows, results_by_row, strict=True):
        rate, page_count, is_time_limited, worker_seconds, redis_seconds = median_low(results)
        rates = [result.pages_per_second for result in results]
        uses_redis = build_command is not _build_embedded_command
        table.print_row(
            web,
            label,
            worker_count,
            f"{rate:,.0f}",
            *format_ratio_cells(rates, one_worker_rates),
            f"{page_count}{'*' if is_time_limited else ''}",
            f"{worker_seconds / page_count * 1000:.2f}",
            f"{redis_seconds / page_count * 1000:.3f}" if uses_redis else "",
        )


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench redis", description=__doc__)
    parser.add_argument("--webs", nargs="*", choices=WEBS, default=["portal", "open"])
    parser.add_argument("--seconds", type=float, default=15, help="time limit of one crawl")
    parser.add_argument("--runs", type=int, default=5, help="number of rounds")
    parser.add_argument("--urls", type=int, default=200_000, help="URLs in the memory table")
    parser.add_argument("--no-peer", action="store_true", help="omit scrapy-redis")
    options = parser.parse_args(argv)
    if not shutil.which("redis-server"):
        print("skipped: redis-server is not installed")
        return 0
    # SIGTERM raises SystemExit, so that the servers are stopped too.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    print(__doc__, *(f"- {web}: {WEBS[web].description}" for web in options.webs), "", sep="\n")
    headings = (
        "Pages/s",
        "/ one worker",
        "Ratio range",
        "Pages",
        "Worker ms/page",
        "Redis ms/page",
    )
    table = Table("Web", "Crawler", "Workers", *headings, label_count=2)
    try:
        for web in options.webs:
            with nginx.serve_web(WEBS[web]) as site:
                compare_crawlers(web, site, options, table)
    except nginx.UnavailableError as error:
        print(f"skipped: {error}")
    except CrawlFailedError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    if options.urls:
        with start_redis_server() as (_, client):
            memory.print_report(client, options.urls)
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
