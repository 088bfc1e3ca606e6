"""Compare a crawl that has ten million waiting URLs on 100,000 hosts with a small crawl.

Every host is a name under .test, which a local DNS server resolves to one of nginx's addresses. So
each host needs its own lookup, robots.txt and connection. The URLs are loaded from a seed file.
"""

import argparse
import signal
import time
from contextlib import closing
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.parse import urlsplit

from bench.harness import nginx
from bench.harness.process import read_peak_memory_bytes
from bench.harness.table import Table
from bench.harness.webs import WebSpec, get_address, get_page_path
from searchengine.frontier.sqlite.view import SqliteView
from tests.project import CommandRun, Project, wait_until
from tests.web import DnsServer

# With one new link per page, nginx makes every response body distinct.
WEB = WebSpec("", new_links_per_page=1)
# The duration of one measurement of the crawl rate.
RATE_SECONDS = 10
_WARM_UP_SECONDS = 3
_ROUND_COUNT = 5


class WildcardRecords(dict):
    """Records for a ``DnsServer`` that resolve any name ``hNUMBER.*`` to an address of ``WEB``."""

    def get(self, name: str, default: str | None = None) -> str | None:
        number = name.partition(".")[0][1:]
        return get_address(int(number) % WEB.host_count) if number.isdigit() else default


def write_seeds(path: Path, port: int, host_count: int, urls_per_host: int, mixed: bool) -> None:
    """Write a seed file to ``path``. If ``mixed``, consecutive lines have different hosts."""
    # nginx maps /section/N-SUFFIX.html to /section/N.html.
    url_paths = [
        get_page_path(index % (WEB.pages_per_host - 1) + 1).replace(".html", f"-{index:x}.html")
        for index in range(urls_per_host)
    ]
    origins = [f"http://h{index}.site{index}.test:{port}" for index in range(host_count)]
    if mixed:
        lines = (f"{origin}{url_path}\n" for url_path, origin in product(url_paths, origins))
    else:
        lines = (f"{origin}{url_path}\n" for origin, url_path in product(origins, url_paths))
    with path.open("w") as file:
        file.writelines(lines)


def _read_peak_mb(run: CommandRun) -> int:
    return read_peak_memory_bytes(run.process.pid) >> 20


def time_crawl_start(
    project: Project, site: nginx.Site, **options: object
) -> tuple[CommandRun, float]:
    """Start a crawl, and return it with the seconds until ``site`` logged its first request."""
    site.clear_log()
    start_time = time.monotonic()
    run = project.start_crawl(**options)
    wait_until(lambda: site.log_path.stat().st_size, 600)
    return run, time.monotonic() - start_time


def _measure_rate(project: Project) -> float:
    """Return the pages per second of the running crawl of ``project``, after a warm-up."""
    time.sleep(_WARM_UP_SECONDS)
    initial_count = project.read_counters()["fetched"]
    time.sleep(RATE_SECONDS)
    return (project.read_counters()["fetched"] - initial_count) / RATE_SECONDS


def _is_seeded(project: Project) -> bool:
    with closing(SqliteView(project.job_directory)) as view:
        return bool(view.get_metadata("seeded"))


def interrupt_crawl(run: CommandRun) -> float:
    """Send SIGINT to ``run``, and return the seconds that it takes to exit."""
    start_time = time.monotonic()
    run.process.send_signal(signal.SIGINT)
    run.wait()
    return time.monotonic() - start_time


def _load_seeds(project: Project, site: nginx.Site, seed_count: int, settings: dict) -> None:
    """Crawl until the seed file is loaded, print the rate and memory, and then kill the crawl."""
    start_time = time.monotonic()
    run, _ = time_crawl_start(project, site, seeds="seeds.txt", DOWNLOAD_DELAY=None, **settings)
    while not _is_seeded(project) and run.process.poll() is None:
        time.sleep(1)
    seed_rate = seed_count / (time.monotonic() - start_time)
    fetched_count = project.read_counters().get("fetched", 0)
    print(f"Seeds: {seed_rate:,.0f} lines/s, while {fetched_count:,} pages were fetched")
    time.sleep(2)
    print(f"Peak memory while seeding: {_read_peak_mb(run)} MB\n", flush=True)
    run.process.kill()
    run.wait(None)


def _compare_crawls(large: Project, small: Project, site: nginx.Site, settings: dict) -> None:
    """Resume the ``large`` and ``small`` crawls alternately, and print a row for each round.

    Alternating cancels out drift in the machine's speed.
    """
    headings = ("First fetch s", "Pages/s", "Small crawl", "Ratio", "Peak MB", "Ctrl-C s")
    table = Table("Resumed after", *headings)
    for round_index in range(_ROUND_COUNT):
        run, startup_seconds = time_crawl_start(large, site, **settings)
        large_rate = _measure_rate(large)
        peak_mb = _read_peak_mb(run)
        stop_seconds = interrupt_crawl(run)
        run, _ = time_crawl_start(small, site, seeds="seeds.txt", **settings)
        small_rate = _measure_rate(small)
        interrupt_crawl(run)
        table.print_row(
            "Ctrl-C" if round_index else "SIGKILL",
            f"{startup_seconds:.1f}",
            f"{large_rate:,.0f}",
            f"{small_rate:,.0f}",
            f"{large_rate / small_rate:.0%}",
            peak_mb,
            f"{stop_seconds:.1f}",
        )


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench scale", description=__doc__)
    parser.add_argument("--hosts", type=int, default=100_000)
    parser.add_argument("--each", type=int, default=100, help="URLs per host")
    parser.add_argument("--mixed", action="store_true", help="interleave the seed file's hosts")
    options = parser.parse_args(argv)
    with (
        nginx.serve_web(WEB) as site,
        TemporaryDirectory() as directory,
        closing(DnsServer(WildcardRecords())) as dns,
        closing(Project(Path(directory, "small"))) as small,
        closing(Project(Path(directory, "large"))) as large,
    ):
        port = urlsplit(site.seeds[0]).port
        small.directory.mkdir()
        write_seeds(small.directory / "seeds.txt", port, 50, 2000, options.mixed)
        large.directory.mkdir()
        write_seeds(large.directory / "seeds.txt", port, options.hosts, options.each, options.mixed)
        settings = {
            "DNS_SERVERS": dns.address,
            "ALLOWED_NETWORKS": "127.20.0.0/16",
            "scope": "host",
        }
        _load_seeds(large, site, options.hosts * options.each, settings)
        _compare_crawls(large, small, site, settings)
        counters = large.read_counters()
        url_count = counters["waiting"] + counters["done"] + counters["error"]
        job_bytes = sum(path.stat().st_size for path in large.job_directory.iterdir())
        bytes_per_url = job_bytes / url_count
        print(f"\n{counters['waiting']:,} URLs are waiting; {bytes_per_url:.0f} disk bytes per URL")
    return 0
