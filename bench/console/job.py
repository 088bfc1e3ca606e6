"""Creates and runs the large crawl job, and the dashboard server, for the ``console`` benchmark."""

import math
import re
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from http.client import HTTPConnection
from ipaddress import ip_address
from itertools import batched
from pathlib import Path
from typing import NamedTuple

import orjson

from bench.console import meter
from bench.harness.crawlers import build_searchengine_command, format_settings
from bench.harness.nginx import Site
from bench.harness.process import SEARCHENGINE, measure_command
from searchengine import defaults
from searchengine.frontier.contract import (
    ChangeBatch,
    Entry,
    FrontierBackend,
    HostUpdate,
    LeaseRequest,
    compute_url_key,
)
from searchengine.frontier.host_state import HostState, TimingState
from searchengine.frontier.host_state_format import encode_host_state

_MONITOR_PATH = "searchengine.extensions.monitor.Monitor"
_METERED_MONITOR_PATH = "bench.console.meter.MeteredMonitor"
_WARM_UP_SECONDS = 2
_BATCH_SIZE = 20_000
_FIRST_HOST_ADDRESS = ip_address("127.128.0.1")
_YEAR_SECONDS = 365 * 86400


class Timing(NamedTuple):
    wall_seconds: float
    cpu_seconds: float


class CrawlRate(NamedTuple):
    """The throughput of a crawl, from nginx's access log."""

    # This excludes the warm-up.
    pages_per_second: float
    pages_per_cpu_second: float


def build_entry(host_index: int, page_index: int) -> Entry:
    """Return the frontier entry of one generated page. A host's pages form a binary tree."""
    host = str(_FIRST_HOST_ADDRESS + host_index)
    url = f"http://{host}/news/2024/story-{page_index}.html"
    parent_url = f"http://{host}/news/2024/story-{page_index // 2}.html"
    return Entry(
        key=compute_url_key(url),
        url=url,
        host=host,
        depth=page_index.bit_length(),
        rank=page_index,
        parent_key=compute_url_key(parent_url) if page_index else 0,
    )


def fill_frontier(backend: FrontierBackend, host_count: int, urls_per_host: int) -> None:
    """Add waiting URLs to ``backend``, on hosts that are not due for a year and so get no request.

    A partly filled frontier is continued from its last batch.
    """
    state = encode_host_state(HostState(timing=TimingState(delay=1)))
    hosts_per_batch = max(1, _BATCH_SIZE // urls_per_host)
    first_index = max(0, backend.get_counters()["hosts"] - hosts_per_batch)
    for host_indexes in batched(range(first_index, host_count), hosts_per_batch, strict=False):
        entries = [
            build_entry(host_index, page_index)
            for host_index in host_indexes
            for page_index in range(urls_per_host)
        ]
        names = [entry.host for entry in entries[::urls_per_host]]
        backend.sync_changes(
            ChangeBatch(additions=entries), LeaseRequest(host_names=names, entries_per_host=0)
        )
        updates = [
            HostUpdate(name, state, robots=None, wait_seconds=_YEAR_SECONDS, release=True)
            for name in names
        ]
        backend.sync_changes(ChangeBatch(host_updates=updates), LeaseRequest())


class DashboardServer(NamedTuple):
    """A running ``searchengine serve`` process."""

    port: int
    pid: int

    def request_page(self, path: str) -> None:
        """GET ``path``. Raise ``RuntimeError`` if that fails or the job is reported unreadable."""
        with closing(HTTPConnection("127.0.0.1", self.port, timeout=60)) as client:
            client.request("GET", path)
            response = client.getresponse()
            body = response.read()
        if response.status != 200 or b"cannot be read" in body or b"readable 0" in body:
            raise RuntimeError(f"GET {path} returned status {response.status}: {body[-500:]!r}")

    def time_call(self, function: Callable[[], object]) -> Timing:
        """Call ``function``, and return the wall time and the server's CPU time during the call."""
        start_time = time.monotonic()
        initial_cpu_seconds = self._read_cpu_seconds()
        function()
        return Timing(time.monotonic() - start_time, self._read_cpu_seconds() - initial_cpu_seconds)

    @contextmanager
    def poll_in_background(self, timings: list[Timing]) -> Iterator[None]:
        """Poll the server while the context is open, then append its usage to ``timings``."""
        stop_event = threading.Event()
        with ThreadPoolExecutor(1) as pool:
            future = pool.submit(self.time_call, partial(self._poll_until, stop_event))
            try:
                yield
            finally:
                stop_event.set()
            timings.append(future.result())

    def _poll_until(self, stop_event: threading.Event) -> None:
        """Request the dashboard every 2 s and the metrics every 10 s, until ``stop_event``."""
        poll_count = 0
        while not stop_event.wait(2):
            poll_count += 1
            self.request_page("/crawl/live")
            if poll_count % 5 == 0:
                self.request_page("/metrics")

    def _read_cpu_seconds(self) -> float:
        paths = Path(f"/proc/{self.pid}/task").glob("*/schedstat")
        return sum(int(path.read_text().split()[0]) for path in paths) / 1e9


class BenchmarkJob:
    """A crawl job of ``site``, stored in ``directory`` or on the Redis server at ``redis_url``."""

    def __init__(self, site: Site, directory: Path, redis_url: str | None) -> None:
        self._site = site
        self._directory = directory
        self._redis_arguments = format_settings(REDIS_URL=redis_url) if redis_url else []
        # The command-line arguments that select this job.
        self.arguments = format_settings(DATA_DIR=directory / "data", JOBDIR=directory / "state")
        self.arguments += self._redis_arguments
        # For each monitored run, the monitor's share of the crawl's CPU time.
        self.monitor_cpu_shares: list[float] = []

    def run_crawl(self, should_stop: Callable[[], bool], *, has_monitor: bool = True) -> CrawlRate:
        """Resume the job until ``should_stop()`` is true, and return its throughput."""
        extensions = defaults.EXTENSIONS | {
            _MONITOR_PATH: None,
            _METERED_MONITOR_PATH: 500 if has_monitor else None,
        }
        command = build_searchengine_command(self._site, self._directory) + self._redis_arguments
        command += format_settings(
            CLOSESPIDER_TIMEOUT=300, EXTENSIONS=orjson.dumps(extensions).decode()
        )
        log_path = self._directory / "crawl.log"
        usage = measure_command(
            command, log_path, should_stop=should_stop, stop_signal=signal.SIGINT
        )
        log = log_path.read_text()
        if usage.exit_code or not usage.stopped_at:
            raise RuntimeError(
                f"the crawl failed or ended early, with status {usage.exit_code}:\n{log[-2000:]}"
            )
        self.monitor_cpu_shares += map(float, meter.CPU_SHARE_PATTERN.findall(log))
        end_times = [request.end for request in self._site.read_access_log()]
        window_start = min(end_times) + _WARM_UP_SECONDS
        page_count = sum(window_start <= end_time <= usage.stopped_at for end_time in end_times)
        return CrawlRate(
            pages_per_second=page_count / (usage.stopped_at - window_start),
            pages_per_cpu_second=len(end_times) / usage.cpu_seconds,
        )

    def create_timer(self, seconds: float) -> Callable[[], bool]:
        """Return a predicate that is true once the next crawl has run ``seconds`` past its warm-up.

        This clears the site's access log, in which the predicate detects the first request.
        """
        self._site.clear_log()
        deadline = math.inf

        def has_expired() -> bool:
            nonlocal deadline
            if deadline == math.inf and self._site.log_path.stat().st_size:
                deadline = time.monotonic() + _WARM_UP_SECONDS + seconds
            return time.monotonic() > deadline

        return has_expired

    @contextmanager
    def serve_dashboard(self) -> Iterator[DashboardServer]:
        """Run ``searchengine serve`` for this job on a free port, until the context exits."""
        command = [*SEARCHENGINE, "serve", "--port", "0", *self.arguments]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            try:
                port = int(re.search(r":(\d+)/", process.stdout.readline())[1])
                yield DashboardServer(port, process.pid)
            finally:
                process.terminate()
