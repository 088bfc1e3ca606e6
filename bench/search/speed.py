"""Measures indexing time and query latency on generated pages, against SQLite FTS5 with jieba.

python -m bench search [--pages 100000] [--queries 500] [--no-baseline]
"""

import argparse
import http.client
import os
import re
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from urllib.parse import urlencode

import numpy as np

from bench.harness.process import PROJECT_DIRECTORY, SEARCHENGINE
from bench.harness.table import Table
from bench.search.corpus import Web, store_pages
from bench.search.follow import PAGES_PER_SECOND, measure_index_delays

_BASELINE_COMMAND = (sys.executable, "-m", "bench.peers.fts5")
_WARM_UP_REQUESTS = 20


def _measure_memory(pid: int) -> int:
    """Return the anonymous memory of `pid` and its descendants. Mapped files are reclaimable."""
    total = 0
    with suppress(OSError, TypeError):
        rollup = Path(f"/proc/{pid}/smaps_rollup").read_text()
        total = 1024 * int(re.search(r"Pss_Anon: +(\d+)", rollup)[1])
        for children in Path(f"/proc/{pid}/task").glob("*/children"):
            total += sum(_measure_memory(int(child)) for child in children.read_text().split())
    return total


def measure_command(command: Sequence[str | Path]) -> tuple[float, float, int]:
    """Run `command`, and return its wall time, CPU time and peak memory, including its workers."""
    start_time = time.monotonic()
    times_before = os.times()
    peak_bytes = 0
    with TemporaryFile() as output:
        with subprocess.Popen(
            command, cwd=PROJECT_DIRECTORY, stdout=output, stderr=output
        ) as process:
            while process.poll() is None:
                peak_bytes = max(peak_bytes, _measure_memory(process.pid))
                with suppress(subprocess.TimeoutExpired):
                    process.wait(0.25)
        if process.returncode:
            output.seek(0)
            raise SystemExit(output.read().decode())
    times_after = os.times()
    return time.monotonic() - start_time, sum(times_after[2:4]) - sum(times_before[2:4]), peak_bytes


def measure_latencies(command: Sequence[str | Path], *path_lists: list[str]) -> list[np.ndarray]:
    """Start the server `command`, and return the median and 95th percentile of each path list.

    Requests are sequential, and times are in milliseconds. The first few only warm the server up.
    """
    with subprocess.Popen(
        command, cwd=PROJECT_DIRECTORY, stdout=subprocess.PIPE, text=True
    ) as server:
        try:
            port = int(re.search(r":(\d+)/", server.stdout.readline())[1])
            with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as client:
                times = (
                    [_time_request(client, path) for path in path_list][_WARM_UP_REQUESTS:]
                    for path_list in path_lists
                )
                return [np.percentile(samples, [50, 95]) for samples in times]
        finally:
            server.terminate()


def make_request_paths(web: Web, count: int) -> dict[str, list[str]]:
    count += _WARM_UP_REQUESTS
    requests_by_kind = {
        "words": ("search", [{"q": " ".join(words)} for words in web.make_queries(count)]),
        "filters and dates": ("search", web.make_filtered_queries(count)),
        "suggestions": ("suggest", [{"q": text} for text in web.make_query_prefixes(count)]),
    }
    return {
        kind: [f"/api/{route}?{urlencode(query)}" for query in queries]
        for kind, (route, queries) in requests_by_kind.items()
    }


def _time_request(client: http.client.HTTPConnection, path: str) -> float:
    start_time = time.perf_counter()
    client.request("GET", path)
    response = client.getresponse()
    body = response.read()
    if response.status != 200:
        raise SystemExit(f"{path} returned status {response.status}: {body.decode()}")
    return 1000 * (time.perf_counter() - start_time)


def _measure_disk_usage(path: Path) -> int:
    return sum(file.stat().st_size for file in (path, *path.rglob("*")) if file.is_file())


def compare_engines(data_dir: Path, web: Web, count: int, include_baseline: bool) -> None:
    settings = "-s", f"DATA_DIR={data_dir}"
    fts_path = data_dir / "fts5.sqlite"
    requests_by_kind = make_request_paths(web, count)
    engines = {
        "searchengine": (
            (*SEARCHENGINE, "index", *settings),
            (*SEARCHENGINE, "serve", "--port", "0", *settings),
            data_dir / "index",
        ),
        "FTS5 + jieba": (
            (*_BASELINE_COMMAND, "index", data_dir, fts_path),
            (*_BASELINE_COMMAND, "serve", fts_path),
            fts_path,
        ),
    }
    headings = "index s", "CPU s", "cores", "peak MB", "disk MB", "median ms", "p95 ms"
    table = Table(f"{web.size:,} pages", *headings, label_width=14)
    measurements = []
    for name, (index, serve, path) in list(engines.items())[: 1 + include_baseline]:
        wall_seconds, cpu_seconds, peak_bytes = measure_command(index)
        [(median, p95)] = measure_latencies(serve, requests_by_kind["words"])
        sizes = f"{peak_bytes / 1e6:.0f}", f"{_measure_disk_usage(path) / 1e6:.0f}"
        times = [
            f"{value:.1f}"
            for value in (wall_seconds, cpu_seconds, cpu_seconds / wall_seconds, median, p95)
        ]
        table.print_row(name, *times[:3], *sizes, *times[3:])
        measurements.append(np.array([wall_seconds, cpu_seconds, median, p95]))
    if include_baseline:
        ratios = [f"{ratio:.1f}x" for ratio in measurements[1] / measurements[0]]
        table.print_row("speed-up", *ratios[:2], "", "", "", *ratios[2:])
    print()
    table = Table("searchengine", "median ms", "p95 ms", label_width=18)
    percentiles = measure_latencies(engines["searchengine"][1], *requests_by_kind.values())
    for kind, times in zip(requests_by_kind, percentiles, strict=True):
        table.print_row(kind, *(f"{value:.1f}" for value in times))


def measure_incremental_updates(data_dir: Path, web: Web) -> None:
    settings = "-s", f"DATA_DIR={data_dir}"
    table = Table("command", "seconds", "peak MB", label_width=28)

    def measure_row(name: str, *arguments: str) -> None:
        wall_seconds, _, peak_bytes = measure_command((*SEARCHENGINE, *arguments, *settings))
        table.print_row(name, f"{wall_seconds:.1f}", f"{peak_bytes / 1e6:.0f}")

    measure_row("search", "search", *web.make_queries(2)[1])
    measure_row("index, nothing changed", "index")
    for job, changed_count in enumerate((10, web.size // 100)):
        numbers = web.rng.choice(web.size, changed_count, replace=False).tolist()
        store_pages(data_dir, web.iter_page_writes(numbers), job=f"recrawl {job}")
        measure_row(f"index, {changed_count:,} pages changed", "index")


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench search", description=__doc__)
    parser.add_argument("--pages", type=int, default=100_000)
    parser.add_argument("--queries", type=int, default=500)
    parser.add_argument("--no-baseline", action="store_true")
    options = parser.parse_args(argv)
    web = Web(options.pages)
    with TemporaryDirectory() as directory:
        store_pages(Path(directory), web.iter_page_writes(range(web.size)))
        compare_engines(Path(directory), web, options.queries, not options.no_baseline)
        print()
        measure_incremental_updates(Path(directory), web)
        delays = measure_index_delays(Path(directory), web, 30)
        print(
            f"\nindex --follow at {PAGES_PER_SECOND} pages/s for 30 s: searchable after"
            f" {np.median(delays):.1f} s at the median, {max(delays):.1f} s at most"
        )


if __name__ == "__main__":
    main(sys.argv[1:])
