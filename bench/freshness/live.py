"""Measures how soon `searchengine run`, with its defaults, makes new articles searchable.

Sites on loopback publish articles while each process of `run` is killed periodically, and then
they stop publishing. Run it with `python -m bench.freshness.live`.
"""

import argparse
import asyncio
import os
import re
import signal
import sys
import time
from collections import Counter
from contextlib import suppress
from itertools import batched, cycle, pairwise
from pathlib import Path
from random import Random
from statistics import median, quantiles
from tempfile import TemporaryDirectory

import aiohttp
from aiohttp import web

from bench.harness import nginx, webs
from bench.harness.process import SEARCHENGINE
from bench.harness.table import Table
from searchengine.store import Corpus
from tests.extract.pages import make_article_page, make_paragraph
from tests.processes import list_descendants

_LISTED_ARTICLE_COUNT = 20
_INITIAL_ARTICLE_COUNT = 5
_KILL_INTERVAL_SECONDS = 75
_WORDS_PER_QUERY = 12


class NewsSites:
    """Sites whose front pages list their latest articles. Each article's title is a unique word."""

    def __init__(self, site_count):
        hosts = map(webs.get_address, range(site_count))
        self.article_counts = dict.fromkeys(hosts, _INITIAL_ARTICLE_COUNT)
        # By title, for the articles that were published during the benchmark.
        self.publication_times = {}
        # The host and the time of each request.
        self.requests = []

    async def handle_request(self, request):
        host = request.url.host
        self.requests.append((host, time.monotonic()))
        numbers = range(self.article_counts[host])
        name = request.path[1:].removesuffix(".html")
        if request.path == "/":
            items = "".join(
                f"<li><a href=/{number}.html>{make_paragraph(number, 1)}</a>"
                for number in numbers[-_LISTED_ARTICLE_COUNT:]
            )
            body = f"<title>Front of {host}</title><ul>{items}</ul>"
            etag = f'"{len(numbers)}"'
        elif name.isdecimal() and int(name) in numbers:
            body = re.sub(r'href="/\d"', "href=/", make_article_page(_make_title(host, name)))
            etag = '"0"'
        else:
            raise web.HTTPNotFound
        if request.headers.get("If-None-Match") == etag:
            return web.Response(status=304)
        return web.Response(text=body, content_type="text/html", headers={"ETag": etag})

    async def publish_articles(self, host, mean_interval, end_time, rng):
        """Publish articles on `host` as a Poisson process, until the monotonic `end_time`."""
        while (due_time := time.monotonic() + rng.expovariate(1 / mean_interval)) < end_time:
            await asyncio.sleep(due_time - time.monotonic())
            self.publication_times[_make_title(host, self.article_counts[host])] = time.monotonic()
            self.article_counts[host] += 1


def _make_title(host, number):
    return f"story{host.replace('.', 'x')}x{number}"


def _read_proc_file(pid, name):
    with suppress(OSError):
        return Path(f"/proc/{pid}/{name}").read_text()
    return ""


def read_memory_mb(root_pid):
    """Return the resident memory of `root_pid` and its descendants, in MiB."""
    statuses = (_read_proc_file(pid, "status") for pid in (root_pid, *list_descendants(root_pid)))
    matches = (re.search(r"VmRSS:\s+(\d+)", status) for status in statuses)
    return sum(int(match[1]) for match in matches if match) / 1024


def read_disk_mb(directory):
    total_bytes = 0
    for path in directory.rglob("*"):
        with suppress(OSError):  # The file may have been deleted meanwhile.
            total_bytes += path.stat().st_size
    return total_bytes / 1e6


async def kill_subprocesses(run_pid, end_time, kill_counts):
    """Periodically kill the subprocesses of `run_pid`, round-robin, until `end_time`."""
    for command in cycle(("crawl", "index", "serve")):
        await asyncio.sleep(_KILL_INTERVAL_SECONDS)
        if time.monotonic() > end_time:
            return
        for pid in list_descendants(run_pid):
            if _read_proc_file(pid, "cmdline").split("\0")[2:4] == ["searchengine", command]:
                os.kill(pid, signal.SIGKILL)
                kill_counts[command] += 1


async def poll_search_api(sites, base_url, delays):
    """Search for new titles every second, and add to `delays` how long each took to appear."""
    async with aiohttp.ClientSession() as session:
        while True:
            await asyncio.sleep(1)
            pending_titles = [title for title in sites.publication_times if title not in delays]
            # A query with several words also returns the pages that have only one of them.
            for titles in batched(pending_titles, _WORDS_PER_QUERY, strict=False):
                query = {"q": " ".join(titles), "limit": 100, "fold": 0}
                with suppress(aiohttp.ClientError, KeyError):
                    async with session.get(base_url + "api/search", params=query) as response:
                        for result in (await response.json())["results"]:
                            if published_at := sites.publication_times.get(result["title"]):
                                delays.setdefault(result["title"], time.monotonic() - published_at)


async def start_searchengine(seeds, search_port, directory):
    """Run `init` with `seeds` in `directory`, and return the process of a new `run` there."""
    init = await asyncio.create_subprocess_exec(*SEARCHENGINE, "init", *seeds, cwd=directory)
    await init.wait()
    with (directory / "log").open("wb") as log:
        return await asyncio.create_subprocess_exec(
            *SEARCHENGINE, "run", f"--port={search_port}", cwd=directory, stdout=log, stderr=log
        )


async def run_benchmark(options, directory):
    """Run the benchmark in `directory`, print its results, and return whether it passed."""
    sites = NewsSites(options.sites)
    site_port = nginx.find_free_port()
    runner = web.ServerRunner(web.Server(sites.handle_request, access_log=None))
    await runner.setup()
    for host in sites.article_counts:
        await web.TCPSite(runner, host, site_port).start()
    search_port = nginx.find_free_port()
    seeds = [f"http://{host}:{site_port}/" for host in sites.article_counts]
    process = await start_searchengine(seeds, search_port, directory)

    start_time = time.monotonic()
    end_time = start_time + 60 * options.minutes
    rng = Random(options.seed)
    kill_counts = Counter()
    delays = {}
    coroutines = [
        *(
            sites.publish_articles(host, 30 * 20 ** rng.random(), end_time, rng)
            for host in sites.article_counts
        ),
        kill_subprocesses(process.pid, end_time, kill_counts),
        poll_search_api(sites, f"http://127.0.0.1:{search_port}/", delays),
    ]
    tasks = list(map(asyncio.create_task, coroutines))
    table = Table("Minute", "Published", "Found", "Requests a minute", "Memory, MB", "Disk, MB")
    try:
        for minute in range(options.step, options.minutes + options.quiet + 1, options.step):
            await asyncio.sleep(start_time + 60 * minute - time.monotonic())
            window_start = time.monotonic() - 60 * options.step
            request_count = sum(request_time > window_start for _, request_time in sites.requests)
            table.print_row(
                minute,
                len(sites.publication_times),
                len(delays),
                round(request_count / options.step),
                round(read_memory_mb(process.pid)),
                f"{read_disk_mb(directory):.1f}",
            )
    finally:
        for task in tasks:
            task.cancel()
        process.terminate()
        await process.wait()
        await runner.cleanup()
    return print_summary(sites, delays, kill_counts, directory) and not process.returncode


def print_summary(sites, delays, kill_counts, directory):
    """Print the totals, and return whether each article was indexed and stored once, cleanly."""
    with Corpus(directory / "data") as corpus:
        urls = (row.url for row in corpus.iter_records())
        record_counts = Counter(url for url in urls if url.endswith(".html"))
    duplicate_count = sum(count > 1 for count in record_counts.values())
    min_interval = min(
        next_time - request_time
        for (host, request_time), (next_host, next_time) in pairwise(sorted(sites.requests))
        if host == next_host
    )
    traceback_count = (directory / "log").read_text().count("Traceback")
    print(
        f"\n{len(delays):,} of {len(sites.publication_times):,} articles became searchable, after"
        f" {median(delays.values()):.0f} s at the median,"
        f" {quantiles(delays.values(), n=20)[-1]:.0f} s at the 95th percentile"
        f" and {max(delays.values()):.0f} s at most."
        f" Stored twice: {duplicate_count}. Kills: {dict(kill_counts)}."
        f" Shortest request interval: {min_interval:.3f} s. Tracebacks: {traceback_count}."
    )
    return len(delays) == len(sites.publication_times) and not (duplicate_count or traceback_count)


def main(argv):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sites", type=int, default=200)
    parser.add_argument("--minutes", type=int, default=15, help="minutes of publishing")
    parser.add_argument("--quiet", type=int, default=20, help="further minutes without publishing")
    parser.add_argument("--step", type=int, default=5, help="minutes between two rows")
    parser.add_argument("--seed", type=int, default=0)
    with TemporaryDirectory(prefix="bench-fresh-") as name:
        return int(not asyncio.run(run_benchmark(parser.parse_args(argv), Path(name))))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
