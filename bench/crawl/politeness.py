"""Measure what share of the rate that the delay allows a crawl reaches, from nginx's access log.

With a delay of 1 s, each host allows one page per second. The first 4 s are excluded as warm-up.
In the second run, a third of the hosts accept connections and never respond.
"""

import argparse
import socket
import time
from collections import defaultdict
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.parse import urlsplit

from bench.harness import nginx
from bench.harness.crawlers import format_settings
from bench.harness.process import SEARCHENGINE, measure_command
from bench.harness.table import Table
from bench.harness.webs import WebSpec

WARM_UP_SECONDS = 4
_STARTUP_SECONDS = 5


def measure_crawl(site: nginx.Site, seeds: list[str], seconds: float) -> tuple[float, float]:
    """Crawl ``seeds`` with the default delay for about ``seconds`` after the warm-up.

    Return the pages per second, and the shortest interval between two requests to one host.
    """
    site.clear_log()
    with TemporaryDirectory() as directory:
        seed_file = Path(directory, "seeds")
        seed_file.write_text("\n".join(seeds))
        command = [*SEARCHENGINE, "crawl", "portal", "-a", f"seeds={seed_file}", "-a", "scope=host"]
        command += format_settings(DATA_DIR=Path(directory, "data"))
        deadline = time.monotonic() + _STARTUP_SECONDS + WARM_UP_SECONDS + seconds
        measure_command(
            command, Path(directory, "log"), should_stop=lambda: time.monotonic() > deadline
        )
    requests = site.read_access_log()
    window_start = min(request.start for request in requests) + WARM_UP_SECONDS
    window_requests = [request for request in requests if request.start >= window_start]
    rate = sum(
        (len(times) - 1) / (times[-1] - times[0])
        for times in _group_start_times(window_requests)
        if len(times) > 1
    )
    return rate, compute_min_interval(requests)


def _group_start_times(requests: list[nginx.AccessLogEntry]) -> list[list[float]]:
    """Return the sorted start times of ``requests``, in one list per host."""
    times_by_host = defaultdict(list)
    for request in requests:
        if request.host:
            times_by_host[request.host].append(request.start)
    return [sorted(times) for times in times_by_host.values()]


def compute_min_interval(requests: list[nginx.AccessLogEntry]) -> float:
    """Return the shortest time between the starts of two ``requests`` to the same host."""
    return min(
        later - earlier
        for times in _group_start_times(requests)
        for earlier, later in pairwise(times)
    )


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench politeness", description=__doc__)
    parser.add_argument("--hosts", type=int, default=300)
    parser.add_argument("--seconds", type=int, default=20)
    options = parser.parse_args(argv)
    web = WebSpec(
        "",
        host_count=options.hosts,
        pages_per_host=options.seconds + 20,
        page_bytes=20_000,
        links_per_page=60,
    )
    headings = ("Hosts", "Hanging", "Pages/s", "Share of allowed rate", "Shortest interval s")
    table = Table(*headings, label_count=0)
    with nginx.serve_web(web) as site, ExitStack() as listeners:
        port = urlsplit(site.seeds[0]).port
        for hanging_count in (0, options.hosts // 3):
            seeds = site.seeds.copy()
            for index in range(0, 3 * hanging_count, 3):
                address = f"127.21.{index // 250}.{index % 250 + 1}"
                listeners.enter_context(socket.create_server((address, port)))
                seeds[index] = f"http://{address}:{port}/"
            rate, min_interval = measure_crawl(site, seeds, options.seconds)
            share = rate / (options.hosts - hanging_count)
            table.print_row(
                options.hosts, hanging_count, f"{rate:.1f}", f"{share:.1%}", f"{min_interval:.3f}"
            )
    return 0
