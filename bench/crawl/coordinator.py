"""Measure the work that several workers cannot do in parallel, and project the limit that it sets.

A crawl has four workers, so that its coordinator does no crawling. After a warm-up, the CPU time of
each process is divided by the pages that nginx has served. Workers also append to the corpus one
at a time. That is timed apart, with the crawl's pages, in groups of 32 and with every fsync.

The projection divides the cores by a page's total CPU time. It is limited to one core of
coordinator time, and to one append at a time. It leaves out the network and memory bandwidth.
"""

import argparse
import os
import subprocess
import time
from contextlib import closing
from dataclasses import replace
from itertools import batched, islice
from pathlib import Path
from statistics import median_low
from tempfile import TemporaryDirectory
from typing import NamedTuple

from bench.crawl.speed import CrawlFailedError, select_page_requests
from bench.harness import nginx
from bench.harness.crawlers import build_searchengine_command, format_settings
from bench.harness.process import PROJECT_DIRECTORY, read_cpu_seconds
from bench.harness.table import Table
from bench.harness.webs import WEBS
from searchengine.frontier.coordinator import MIN_DEDICATED_WORKERS
from searchengine.store import Corpus
from searchengine.store.writer import CorpusWriter, PageWrite
from tests.processes import list_descendants
from tests.project import build_environment

_WEBS = {"real": replace(WEBS["real"], host_count=600), "open": WEBS["open"]}
_WARM_UP_SECONDS = 6
_WINDOW_SECONDS = 4
_APPENDED_PAGE_COUNT = 960
_GROUP_SIZE = 32
_PROJECTED_CORE_COUNTS = (8, 16)


class PageCost(NamedTuple):
    """The costs of one page. All but the share are in milliseconds."""

    total_cpu: float
    coordinator_cpu: float
    coordinator_share: float
    append_time: float

    def project_rate(self, core_count: int) -> float:
        return 1000 / max(self.total_cpu / core_count, self.coordinator_cpu, self.append_time)


def _read_totals(site: nginx.Site, pid: int) -> tuple[int, float, float]:
    """Return the pages served, and the CPU seconds of the coordinator ``pid`` and its workers."""
    worker_pids = list_descendants(pid)
    if len(worker_pids) < MIN_DEDICATED_WORKERS:
        raise CrawlFailedError(f"the crawl has only {len(worker_pids)} worker processes")
    cpu_seconds = read_cpu_seconds(pid), sum(map(read_cpu_seconds, worker_pids))
    end_time = time.time()
    pages = select_page_requests(site.read_access_log())
    return sum(page.end <= end_time for page in pages), *cpu_seconds


def measure_page_cost(site: nginx.Site) -> PageCost:
    with TemporaryDirectory(prefix="bench-crawl-") as directory_name:
        directory = Path(directory_name)
        command = build_searchengine_command(site, directory)
        command += format_settings(CRAWL_WORKERS=MIN_DEDICATED_WORKERS, LOG_FILE=directory / "log")
        os.sync()
        site.clear_log()
        env = build_environment() | site.env
        with subprocess.Popen(command, cwd=PROJECT_DIRECTORY, env=env) as process:
            try:
                time.sleep(_WARM_UP_SECONDS)
                start_totals = _read_totals(site, process.pid)
                time.sleep(_WINDOW_SECONDS)
                end_totals = _read_totals(site, process.pid)
            finally:
                process.terminate()
        append_seconds = measure_append_time(directory / "data", directory / "copy")
    page_count, coordinator_seconds, worker_seconds = (
        end - start for start, end in zip(start_totals, end_totals, strict=True)
    )
    total_seconds = coordinator_seconds + worker_seconds
    return PageCost(
        total_cpu=1000 * total_seconds / page_count,
        coordinator_cpu=1000 * coordinator_seconds / page_count,
        coordinator_share=coordinator_seconds / total_seconds,
        append_time=1000 * append_seconds,
    )


def measure_append_time(source_directory: Path, target_directory: Path) -> float:
    """Return the seconds for each page that it takes to commit some pages of a corpus again."""
    with Corpus(source_directory) as corpus:
        writes = [
            PageWrite.from_html(doc.url, doc.html, corpus.links(doc.id))
            for doc in islice(corpus, _APPENDED_PAGE_COUNT)
        ]
    with closing(CorpusWriter(target_directory, job="bench")) as writer:
        start_time = time.perf_counter()
        for group in batched(writes, _GROUP_SIZE, strict=False):
            writer.write_pages(group)
        return (time.perf_counter() - start_time) / len(writes)


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench coordinator", description=__doc__)
    parser.add_argument("--webs", nargs="+", choices=_WEBS, default=list(_WEBS))
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args(argv)
    table = Table(
        *("Web", "CPU ms per page", "Coordinator ms", "Its share", "Append ms"),
        *(f"Projected pages/s, {count} cores" for count in _PROJECTED_CORE_COUNTS),
    )
    for web_name in options.webs:
        try:
            with nginx.serve_web(_WEBS[web_name]) as site:
                costs = [measure_page_cost(site) for _ in range(options.runs)]
        except nginx.UnavailableError as error:
            table.print_row(web_name, f"skipped: {error}")
            continue
        cost = PageCost(*map(median_low, zip(*costs, strict=True)))
        table.print_row(
            web_name,
            f"{cost.total_cpu:.2f}",
            f"{cost.coordinator_cpu:.3f}",
            f"{cost.coordinator_share:.1%}",
            f"{cost.append_time:.3f}",
            *(f"{round(cost.project_rate(count), -2):,.0f}" for count in _PROJECTED_CORE_COUNTS),
        )
    return 0
