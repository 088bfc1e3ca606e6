"""Measure pages per second, and compare with other crawlers on the same webs in the same run.

The rate is computed from nginx's access log. It is the number of distinct HTML pages that were
served and stored, divided by the time from the first page request to the last request of any kind.
A crawler that is stopped at the time limit (*) is timed up to the stop. Wall and CPU time cover
the whole process.

With --runs, the crawlers alternate for that many rounds, and each row shows the median run.
"Ours / this" is the ratio of searchengine's rate to the row's rate in the same round, as a median
and a range. "Requests" is the number for each page, without those for robots.txt. "subclass" is
searchengine with a spider that overrides parse. The web "real" needs the environment variable
BENCH_PAGES to name a file of pages.
"""

import argparse
import os
import signal
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from bench.harness import nginx
from bench.harness.crawlers import CRAWLERS, Crawler, build_searchengine_command, format_settings
from bench.harness.nginx import AccessLogEntry, Site, UnavailableError
from bench.harness.process import ProcessUsage, measure_command
from bench.harness.table import Table, format_ratio_cells
from bench.harness.webs import WEBS
from tests.redis_server import RedisServer

OUR_CRAWLER = "searchengine"
# The crawlers that get the --set options, must store every page, and are compared with wget2.
_CRAWLERS_UNDER_TEST = (OUR_CRAWLER, "one process", "two workers")
_STARTUP_TIMEOUT_SECONDS = 60
_MAX_PEER_CRASHES = 8
# About 20,000 requests. This stops a fast crawl of the endless web before it fills the disk.
_MAX_LOG_BYTES = 2_000_000


class CrawlFailedError(Exception):
    """A crawl exited with an error or fetched too few pages, so it cannot be measured."""


class CrawlerCrashedError(CrawlFailedError):
    """A crawler was killed by SIGSEGV."""


def repeat_after_crash[T](crawler_name: str, measure: Callable[[], T]) -> T:
    """Return ``measure()``. It is repeated if wget2 crashes, which 1.99 does at random."""
    for _ in range(_MAX_PEER_CRASHES if crawler_name == "wget2" else 0):
        try:
            return measure()
        except CrawlerCrashedError:
            print(f"{crawler_name} crashed, so its run is repeated", file=sys.stderr)
    return measure()


class SpeedResult(NamedTuple):
    """The measurements of one crawl. Rates are in pages per second."""

    served_count: int
    stored_count: int
    rate: float
    requests_per_page: float
    usage: ProcessUsage


def measure_crawler(
    crawler: Crawler, site: Site, max_seconds: float, extra_arguments: Sequence[str] = ()
) -> SpeedResult:
    """Crawl ``site`` for at most ``max_seconds`` after the first page, and return the rates."""
    with TemporaryDirectory(prefix="bench-crawl-") as directory_name, ExitStack() as stack:
        directory = Path(directory_name)
        (directory / "pages").mkdir()
        command = [*crawler.build_command(site, directory), *extra_arguments]
        if crawler.worker_count > 1:
            redis = stack.enter_context(RedisServer(directory / "redis", "--appendonly", "yes"))
            command += format_settings(REDIS_URL=redis.url)
        commands = [command] * crawler.worker_count
        usage = run_workers(commands, directory, site, max_seconds, crawler.stop_signal)
        requests = site.read_access_log()
        end_time = usage.stopped_at or max((request.end for request in requests), default=0)
        pages = [request for request in select_page_requests(requests) if request.end <= end_time]
        served_count = len({(page.host, page.path.partition("?")[0]) for page in pages})
        has_failed = usage.exit_code not in crawler.accepted_exit_codes and not usage.stopped_at
        if has_failed or not served_count:
            raise CrawlFailedError(
                f"exit status {usage.exit_code} after {served_count} pages\n"
                + read_output_tail(directory)
            )
        stored_count = crawler.count_stored_pages(directory)
    page_count = min(served_count, stored_count)
    start_time = min(page.start for page in pages)
    request_count = sum(request.path != "/robots.txt" for request in requests)
    return SpeedResult(
        served_count=served_count,
        stored_count=stored_count,
        rate=page_count / max(end_time - start_time, 0.001),
        requests_per_page=request_count / served_count,
        usage=usage,
    )


def run_workers(
    commands: Sequence[Sequence[str]],
    output_directory: Path,
    site: Site,
    max_seconds: float,
    stop_signal: signal.Signals,
) -> ProcessUsage:
    """Run ``commands`` concurrently, for at most ``max_seconds`` after ``site`` serves a page.

    Return their total CPU time, their earliest stop time, and the maximum of the other fields.
    """
    os.sync()  # Otherwise this crawl would wait for the disk to flush earlier writes.
    site.clear_log()

    def run_worker(index: int) -> ProcessUsage:
        return measure_command(
            commands[index],
            output_directory / f"output-{index}",
            should_stop=_create_stop_condition(site, max_seconds),
            stop_signal=stop_signal,
            env=site.env,
        )

    with ThreadPoolExecutor(len(commands)) as pool:
        usages = list(pool.map(run_worker, range(len(commands))))
    if any(usage.exit_code == -signal.SIGSEGV for usage in usages):
        raise CrawlerCrashedError(f"killed by SIGSEGV\n{read_output_tail(output_directory)}")
    return ProcessUsage(
        exit_code=max((usage.exit_code for usage in usages), key=abs),
        wall_seconds=max(usage.wall_seconds for usage in usages),
        cpu_seconds=sum(usage.cpu_seconds for usage in usages),
        peak_bytes=max(usage.peak_bytes for usage in usages),
        peak_child_bytes=max(usage.peak_child_bytes for usage in usages),
        stopped_at=min((usage.stopped_at for usage in usages if usage.stopped_at), default=None),
    )


def read_output_tail(output_directory: Path) -> str:
    """Return the end of the output of the first command that ``run_workers`` ran."""
    return (output_directory / "output-0").read_text(errors="replace")[-2000:]


def select_page_requests(requests: list[AccessLogEntry]) -> list[AccessLogEntry]:
    """Return the ``requests`` that got an HTML response with status 200."""
    return [
        request
        for request in requests
        if request.status == 200 and "text/html" in request.content_type
    ]


def _create_stop_condition(site: Site, max_seconds: float) -> Callable[[], bool]:
    """Return a predicate that becomes true ``max_seconds`` after ``site`` serves its first page.

    It also becomes true if the crawler does not start in time, or the access log gets too large.
    """
    deadline = time.monotonic() + _STARTUP_TIMEOUT_SECONDS
    has_started = False

    def should_stop() -> bool:
        nonlocal deadline, has_started
        log_bytes = site.log_path.stat().st_size
        if not has_started and log_bytes and select_page_requests(site.read_access_log()):
            deadline = time.monotonic() + max_seconds
            has_started = True
        return log_bytes > _MAX_LOG_BYTES or time.monotonic() > deadline

    return should_stop


def _build_checkout_command(checkout: Path, site: Site, output_directory: Path) -> list[str]:
    """Return the crawl command for the code in ``checkout``, using only documented options."""
    # `python -m searchengine` imports the package from its working directory.
    return ["env", "-C", str(checkout), *build_searchengine_command(site, output_directory)]


def compare_crawlers(
    web_name: str, site: Site, options: argparse.Namespace, table: Table
) -> list[str]:
    """Measure each selected crawler on ``site``, print its row, and return any error messages."""
    crawlers = {name: crawler for name, crawler in CRAWLERS.items() if name in options.crawlers}
    if options.against:
        crawlers[options.against.name] = replace(
            CRAWLERS[OUR_CRAWLER], build_command=partial(_build_checkout_command, options.against)
        )
    results: dict[str, list[SpeedResult]] = {name: [] for name in crawlers}
    settings = [argument for setting in options.set for argument in ("-s", setting)]
    installed_names = [name for name, crawler in crawlers.items() if crawler.is_installed]
    errors = []
    for name in installed_names * options.runs:
        is_under_test = name in _CRAWLERS_UNDER_TEST
        arguments = settings if is_under_test else ()
        try:
            result = repeat_after_crash(
                name, partial(measure_crawler, crawlers[name], site, options.seconds, arguments)
            )
        except CrawlFailedError as error:
            errors.append(f"{name} on {web_name}: {error}")
            continue
        results[name].append(result)
        if is_under_test and result.stored_count < result.served_count:
            errors.append(
                f"{name} on {web_name}: stored {result.stored_count} of {result.served_count} pages"
            )
    for name, crawler_results in results.items():
        if crawler_results:
            our_results = results.get(OUR_CRAWLER, []) if name != OUR_CRAWLER else []
            wget2_results = results.get("wget2", []) if name in _CRAWLERS_UNDER_TEST else []
            cells = _format_cells(crawler_results, our_results, wget2_results)
        else:
            cells = ["failed" if name in installed_names else "not installed"]
        table.print_row(web_name, name, *cells)
    return errors


def _format_cells(
    results: list[SpeedResult], our_results: list[SpeedResult], wget2_results: list[SpeedResult]
) -> list[str]:
    """Return the numeric cells of one crawler's row. Each argument has one result per round."""
    median_run = sorted(results, key=lambda run: run.rate)[(len(results) - 1) // 2]
    rates = [run.rate for run in results]
    return [
        f"{median_run.rate:,.0f}" if median_run.rate >= 100 else f"{median_run.rate:.1f}",
        *format_ratio_cells([run.rate for run in our_results], rates),
        *format_ratio_cells(rates, [run.rate for run in wget2_results]),
        f"{median_run.served_count}{'*' if median_run.usage.stopped_at else ''}",
        str(median_run.stored_count),
        f"{median_run.requests_per_page:.2f}",
        f"{median_run.usage.wall_seconds:.1f}",
        f"{median_run.usage.cpu_seconds:.1f}",
    ]


def serve_for_profiling(web_name: str, seed: int, seconds: float) -> None:
    """Serve a web for ``seconds``, and print what is needed to crawl it manually."""
    with nginx.serve_web(WEBS[web_name], seed=seed) as site:
        print(f"seeds={site.seed_file}\nlog={site.log_path}")
        for name, value in site.env.items():
            print(f"{name}={value}")
        print(f"Serving {WEBS[web_name].description} for {seconds:.0f} s.", flush=True)
        time.sleep(seconds)


def _parse_options(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench speed", description=__doc__)
    parser.add_argument("--webs", nargs="+", choices=WEBS, default=list(WEBS))
    parser.add_argument("--crawlers", nargs="+", choices=CRAWLERS, default=list(CRAWLERS))
    parser.add_argument(
        "--seconds", type=float, help="time limit of a crawl (default 20), or of --serve (600)"
    )
    parser.add_argument("--runs", type=int, default=1, help="runs of each crawler on each web")
    parser.add_argument("--seed", type=int, default=0, help="random seed of the generated webs")
    parser.add_argument("--against", type=Path, help="another checkout to measure as a crawler")
    parser.add_argument("--serve", choices=WEBS, help="only serve this web, for profiling")
    parser.add_argument(
        "-s",
        "--set",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help=f"a setting for {OUR_CRAWLER}",
    )
    options = parser.parse_args(argv)
    options.seconds = options.seconds or (600 if options.serve else 20)
    return options


def main(argv: list[str]) -> int:
    options = _parse_options(argv)
    # Exit through an exception, so that nginx is stopped too.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    if options.serve:
        serve_for_profiling(options.serve, options.seed, options.seconds)
        return 0
    print(__doc__, *(f"- {name}: {WEBS[name].description}" for name in options.webs), "", sep="\n")
    ratio_headings = (
        *("Ours / this", "Ratio range"),
        *("This / wget2", "Ratio range"),
    )
    total_headings = ("Served", "Stored", "Requests", "Wall s", "CPU s")
    table = Table("Web", "Crawler", "Pages/s", *ratio_headings, *total_headings, label_count=2)
    errors = []
    for web_name in options.webs:
        try:
            with nginx.serve_web(WEBS[web_name], seed=options.seed) as site:
                errors += compare_crawlers(web_name, site, options, table)
        except UnavailableError as error:
            table.print_row(web_name, f"skipped: {error}")
    for message in errors:
        print(f"\nerror: {message}", file=sys.stderr)
    return int(bool(errors))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
