"""Compare with wget2 on a broad crawl of real pages, which BENCH_PAGES names.

The hosts have DNS names, a delay of 1 s and 100 ms of latency, and each request needs a new TLS
connection. Both crawlers count the delay from the response, so a host allows one page per 1.1 s.
The rate is measured from the end of a 4 s warm-up until the first host runs out of pages.

wget2 has one thread per host, up to 1,000, and a private /etc/hosts in a mount namespace. CPU time
and peak memory include child processes. The memory of an added worker is its peak RSS. That and
the shortest interval are the worst of all rounds, and the other results are medians.
"""

import argparse
import signal
from collections import Counter
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median_low
from tempfile import TemporaryDirectory
from typing import NamedTuple
from urllib.parse import urlsplit

from bench.crawl.politeness import WARM_UP_SECONDS, compute_min_interval
from bench.crawl.speed import (
    OUR_CRAWLER,
    CrawlFailedError,
    read_output_tail,
    repeat_after_crash,
    run_workers,
    select_page_requests,
)
from bench.harness import nginx
from bench.harness.crawlers import CRAWLERS, format_settings
from bench.harness.table import Table, format_ratio_cells
from bench.harness.webs import WEBS, resolve_host
from tests.web import DnsServer

_TOTAL_PAGE_COUNT = 15_000
_MAX_CRAWL_SECONDS = 20
_DELAY_SECONDS = 1
_LATENCY_SECONDS = 0.1
# Its arguments are a hosts file and a command. Only that command sees the file as /etc/hosts.
_HOSTS_FILE_WRAPPER = ("unshare", "-rm", "sh", "-c", 'mount --bind "$0" /etc/hosts && exec "$@"')


class BroadResult(NamedTuple):
    pages_per_second: float
    cpu_ms_per_page: float
    peak_mb: int
    peak_worker_mb: int
    min_interval_seconds: float


def _build_command(
    crawler_name: str, site: nginx.Site, output_directory: Path, dns: DnsServer
) -> list[str]:
    """Return the command of ``crawler_name``, with the delay and with the records of ``dns``."""
    command = CRAWLERS[crawler_name].build_command(site, output_directory)
    if crawler_name != "wget2":
        return command + format_settings(
            DOWNLOAD_DELAY=_DELAY_SECONDS, DNS_SERVERS=dns.address, ALLOWED_NETWORKS="127.20.0.0/16"
        )
    hosts_file = output_directory / "hosts"
    hosts_file.write_text("".join(f"{address} {host}\n" for host, address in dns.names.items()))
    command += [f"--wait={_DELAY_SECONDS}", f"--max-threads={min(len(site.seeds), 1000)}"]
    return [*_HOSTS_FILE_WRAPPER, str(hosts_file), *command]


def measure_crawler(crawler_name: str, site: nginx.Site, dns: DnsServer) -> BroadResult:
    """Crawl ``site`` once with ``crawler_name``, and return its steady-state rate and costs."""
    with TemporaryDirectory(prefix="bench-crawl-") as directory_name:
        directory = Path(directory_name)
        command = _build_command(crawler_name, site, directory, dns)
        usage = run_workers([command], directory, site, _MAX_CRAWL_SECONDS, signal.SIGKILL)
        output = read_output_tail(directory)
    requests = site.read_access_log()
    pages = sorted(select_page_requests(requests))
    if not pages or pages[-1].end <= pages[0].start + WARM_UP_SECONDS:
        raise CrawlFailedError(
            f"{crawler_name}: exit status {usage.exit_code} after {len(pages)} pages\n{output}"
        )
    window_start = pages[0].start + WARM_UP_SECONDS
    window_end = usage.stopped_at or pages[-1].end
    served_counts = Counter[str]()
    for page in pages:
        served_counts[page.host] += 1
        is_last_page = served_counts[page.host] == site.web.pages_per_host
        if is_last_page and page.start > window_start + WARM_UP_SECONDS:
            window_end = min(window_end, page.start)
    window_page_count = sum(window_start <= page.start < window_end for page in pages)
    return BroadResult(
        pages_per_second=window_page_count / (window_end - window_start),
        cpu_ms_per_page=1000 * usage.cpu_seconds / len(pages),
        peak_mb=usage.peak_bytes // 10**6,
        peak_worker_mb=usage.peak_child_bytes // 10**6,
        min_interval_seconds=compute_min_interval(requests),
    )


def compare_crawlers(host_count: int, round_count: int) -> dict[str, list[BroadResult]]:
    """Serve ``host_count`` hosts, and return each installed crawler's result in each round."""
    web = replace(
        WEBS["real"],
        host_count=host_count,
        pages_per_host=max(6, min(25, _TOTAL_PAGE_COUNT // host_count)),
        latency_seconds=_LATENCY_SECONDS,
        has_host_names=True,
    )
    results = {name: [] for name in (OUR_CRAWLER, "wget2") if CRAWLERS[name].is_installed}
    with nginx.serve_web(web) as site:
        hosts = [urlsplit(seed).hostname for seed in site.seeds]
        with closing(DnsServer({host: resolve_host(host) for host in hosts})) as dns:
            dns.ttl = 300
            for name in list(results) * round_count:
                measure = partial(measure_crawler, name, site, dns)
                results[name].append(repeat_after_crash(name, measure))
    return results


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench broad", description=__doc__)
    parser.add_argument("--hosts", type=int, nargs="+", default=[300, 1000, 3000])
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args(argv)
    table = Table(
        *("Crawler", "Hosts", "Pages/s", "Share of allowed rate"),
        *("This / wget2", "Ratio range"),
        *("CPU ms per page", "Peak MB", "Added worker MB", "Shortest interval s"),
    )
    for host_count in options.hosts:
        try:
            results_by_crawler = compare_crawlers(host_count, options.runs)
        except nginx.UnavailableError as error:
            print(f"skipped: {error}")
            return 0
        allowed_rate = host_count / (_DELAY_SECONDS + _LATENCY_SECONDS)
        for name, results in results_by_crawler.items():
            medians = BroadResult(*map(median_low, zip(*results, strict=True)))
            peer_results = results_by_crawler.get("wget2", []) if name == OUR_CRAWLER else []
            table.print_row(
                name,
                host_count,
                f"{medians.pages_per_second:.0f}",
                f"{medians.pages_per_second / allowed_rate:.1%}",
                *format_ratio_cells(
                    [result.pages_per_second for result in results],
                    [result.pages_per_second for result in peer_results],
                ),
                f"{medians.cpu_ms_per_page:.2f}",
                medians.peak_mb,
                max(result.peak_worker_mb for result in results) or "",
                f"{min(result.min_interval_seconds for result in results):.3f}",
            )
    return 0
