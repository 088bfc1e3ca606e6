"""Measure the latency of ``status`` and the dashboard on a large frontier, and their overhead.

The frontier is filled with URLs on hosts that are not due for a year, so none of them is requested.
The same job then crawls the endless web "open", and response times are measured while it runs.

To measure the overhead, two such jobs crawl concurrently, so that both see the same noise. One has
no monitor. The other has one, and its dashboard is polled every 2 s and /metrics every 10 s. They
swap roles in each round. The CPU time of the monitor and of the server is also measured.
"""

import argparse
import os
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from urllib.parse import urlencode

from scrapy.settings import Settings

from bench.cluster.redis import start_redis_server
from bench.console.job import BenchmarkJob, Timing, build_entry, fill_frontier
from bench.harness import nginx
from bench.harness.process import SEARCHENGINE, measure_command
from bench.harness.table import Table
from bench.harness.webs import WEBS
from searchengine.config.redis import connect_redis
from searchengine.frontier.redis.backend import RedisBackend, RedisOptions
from searchengine.frontier.sqlite.backend import SqliteBackend


def _time_requests(job: BenchmarkJob, url: str, repeat_count: int) -> dict[str, list[Timing]]:
    """Time each status command and dashboard page ``repeat_count`` times, and return them by label.

    ``url`` is the URL whose status is requested.
    """
    commands = {
        "version (startup only)": ["version"],
        "status": ["status"],
        "status URL": ["status", url],
    }
    paths = {
        "/crawl, not cached": "/crawl",
        "/crawl, cached": "/crawl",
        "/metrics, cached": "/metrics",
        "/crawl/url": "/crawl/url?" + urlencode({"url": url}),
    }
    timings: dict[str, list[Timing]] = {label: [] for label in (*commands, *paths)}
    for _ in range(repeat_count):
        for label, arguments in commands.items():
            usage = measure_command([*SEARCHENGINE, *arguments, *job.arguments], Path(os.devnull))
            if usage.exit_code:
                raise RuntimeError(f"{label} exited with status {usage.exit_code}")
            timings[label].append(Timing(usage.wall_seconds, usage.cpu_seconds))
        with job.serve_dashboard() as server:
            for label, path in paths.items():
                timings[label].append(server.time_call(partial(server.request_page, path)))
    return timings


def report_latency(job: BenchmarkJob, url: str, repeat_count: int) -> None:
    """Print the response times of ``status`` and the dashboard while ``job`` is crawling."""
    stop_event = threading.Event()
    is_warm = job.create_timer(0)
    with ThreadPoolExecutor(1) as pool:
        crawl = pool.submit(job.run_crawl, stop_event.is_set)
        try:
            while not (is_warm() or crawl.done()):
                time.sleep(0.1)
            timings_by_label = _time_requests(job, url, repeat_count)
        finally:
            stop_event.set()
        crawl.result()
    table = Table("Request", "Median s", "Slowest s", "Median CPU s", label_width=24)
    for label, timings in timings_by_label.items():
        wall_times, cpu_times = zip(*timings, strict=True)
        statistics = (median(wall_times), max(wall_times), median(cpu_times))
        table.print_row(label, *(f"{seconds:.3f}" for seconds in statistics))


def report_overhead(jobs: list[BenchmarkJob], round_count: int, seconds: float) -> None:
    """Run both ``jobs`` concurrently, one of them monitored, and print the ratio of rates."""
    table = Table("Round", "Unmonitored pages/s", "Monitored pages/s", "Ratio", "Ratio per CPU s")
    wall_ratios = []
    cpu_ratios = []
    server_timings = []
    for round_index in range(round_count):
        unmonitored, monitored = reversed(jobs) if round_index % 2 else jobs
        with monitored.serve_dashboard() as server, ThreadPoolExecutor(1) as pool:
            server.request_page("/crawl")
            baseline_future = pool.submit(
                unmonitored.run_crawl, unmonitored.create_timer(seconds), has_monitor=False
            )
            with server.poll_in_background(server_timings):
                rate = monitored.run_crawl(monitored.create_timer(seconds))
        baseline = baseline_future.result()
        wall_ratios.append(rate.pages_per_second / baseline.pages_per_second)
        cpu_ratios.append(rate.pages_per_cpu_second / baseline.pages_per_cpu_second)
        table.print_row(
            round_index + 1,
            f"{baseline.pages_per_second:,.0f}",
            f"{rate.pages_per_second:,.0f}",
            f"{wall_ratios[-1]:.3f}",
            f"{cpu_ratios[-1]:.3f}",
        )
    table.print_row("Median", "", "", f"{median(wall_ratios):.3f}", f"{median(cpu_ratios):.3f}")
    monitor_share = median(share for job in jobs for share in job.monitor_cpu_shares)
    wall_seconds, cpu_seconds = map(sum, zip(*server_timings, strict=True))
    print(f"\nThe monitor used {monitor_share:.2%} of the crawl's CPU time.")
    print(f"While it was polled, serve used {cpu_seconds / wall_seconds:.2%} of a core.")


def _create_job(
    stack: ExitStack, template_directory: Path, host_count: int, urls_per_host: int, use_redis: bool
) -> BenchmarkJob:
    """Return a new job with a filled frontier. Closing ``stack`` stops its servers and deletes it.

    An SQLite frontier is filled once in ``template_directory``, and copied for each job.
    """
    directory = Path(stack.enter_context(TemporaryDirectory(prefix="bench-console-")))
    if use_redis:
        redis_url = stack.enter_context(start_redis_server())[0]
        backend = RedisBackend(connect_redis(Settings({"REDIS_URL": redis_url})), RedisOptions())
    else:
        redis_url = None
        backend = SqliteBackend(template_directory)
    with closing(backend):
        fill_frontier(backend, host_count, urls_per_host)
        counters = backend.get_counters()
    if not use_redis:
        shutil.copytree(template_directory, directory / "state")
    print(f"{counters['waiting']:,} URLs are waiting on {counters['hosts']:,} hosts.\n", flush=True)
    return BenchmarkJob(stack.enter_context(nginx.serve_web(WEBS["open"])), directory, redis_url)


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench console", description=__doc__)
    parser.add_argument("--urls", type=int, default=3_000_000)
    parser.add_argument("--hosts", type=int, default=100_000)
    storage = parser.add_mutually_exclusive_group()
    storage.add_argument("--redis", action="store_true", help="use Redis instead of SQLite")
    storage.add_argument("--keep", type=Path, help="directory that caches the filled frontier")
    parser.add_argument("--answers", type=int, default=5, help="repeats of each request; default 5")
    parser.add_argument("--runs", type=int, default=6, help="pairs of crawls; default 6")
    parser.add_argument("--seconds", type=float, default=10, help="length of a crawl; default 10")
    options = parser.parse_args(argv)
    urls_per_host = max(1, options.urls // options.hosts)
    with ExitStack() as stack:
        template_directory = options.keep or Path(
            stack.enter_context(TemporaryDirectory(prefix="bench-fill-"))
        )
        create_job = partial(
            _create_job, stack, template_directory, options.hosts, urls_per_host, options.redis
        )
        job = create_job()
        if options.answers:
            report_latency(job, build_entry(0, urls_per_host - 1).url, options.answers)
            print()
        if options.runs:
            report_overhead([job, create_job()], options.runs, options.seconds)
    return 0
