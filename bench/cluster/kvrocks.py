"""Compares Kvrocks with Redis at ten million waiting URLs: memory, disk and pages per second.

The hosts and the seed file are those of the scale benchmark, with URLs of about 55 characters.
After seeding, one worker with no delay crawls from each server alternately.
"""

import argparse
import os
import shutil
import time
from contextlib import ExitStack, closing
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from urllib.parse import urlsplit

import redis

from bench.crawl.scale import (
    RATE_SECONDS,
    WEB,
    WildcardRecords,
    interrupt_crawl,
    time_crawl_start,
    write_seeds,
)
from bench.harness import nginx
from bench.harness.process import read_memory_bytes
from bench.harness.table import Table
from searchengine.frontier.redis.connection import RedisConnection
from searchengine.frontier.redis.view import RedisView
from searchengine.frontier.sqlite.snapshot import SEEDED_METADATA_KEY
from tests.project import Project
from tests.redis_server import KvrocksServer, RedisServer
from tests.web import DnsServer

_ROCKSDB_OPTIONS = {
    "block_cache_size": 512,
    "block_size": 4096,
    "compression": "zstd",
    "wal_ttl_seconds": 0,
    "wal_size_limit_mb": 0,
}
_WARM_UP_SECONDS = 3
_HEADINGS = ("Waiting URLs", "Memory MB", "Disk MB", "Pages/s", "CPU ms/page", "CPU ms/new URL")


class TunedKvrocksServer(KvrocksServer):
    """A Kvrocks server with the options that docs/cluster.md recommends."""

    def build_command(self):
        command = super().build_command()
        for name, value in _ROCKSDB_OPTIONS.items():
            command += [f"--rocksdb.{name}", str(value)]
        return command


class ServerBenchmark:
    """Measures one crawl on `server`. CPU times are those of the server's process."""

    def __init__(self, server, directory: Path, settings) -> None:
        directory.mkdir()
        self.project = Project(directory)
        self._server = server
        self._settings = {**settings, "REDIS_URL": server.url, "JOBDIR": None}
        client = redis.Redis("127.0.0.1", server.port, socket_timeout=60)
        self._view = RedisView(RedisConnection(client, "portal"))
        self._rates = []
        self._cpu_ms_per_page = []
        self._cpu_ms_per_seed = 0.0

    def load_seeds(self, site, seed_path: Path, seed_count: int) -> None:
        run, _ = time_crawl_start(
            self.project, site, seeds=seed_path, DOWNLOAD_DELAY=30, **self._settings
        )
        while not self._view.get_metadata(SEEDED_METADATA_KEY) and run.process.poll() is None:
            time.sleep(2)
        self._cpu_ms_per_seed = 1000 * self._read_cpu_seconds() / seed_count
        interrupt_crawl(run)

    def measure_crawl(self, site) -> None:
        run, _ = time_crawl_start(self.project, site, **self._settings)
        time.sleep(_WARM_UP_SECONDS)
        initial_count = self._view.get_counters()["fetched"]
        initial_cpu_seconds = self._read_cpu_seconds()
        time.sleep(RATE_SECONDS)
        page_count = self._view.get_counters()["fetched"] - initial_count
        cpu_seconds = self._read_cpu_seconds() - initial_cpu_seconds
        interrupt_crawl(run)
        self._rates.append(page_count / RATE_SECONDS)
        self._cpu_ms_per_page.append(1000 * cpu_seconds / max(page_count, 1))

    def _read_cpu_seconds(self) -> float:
        stat = Path(f"/proc/{self._server.process.pid}/stat").read_text()
        user_ticks, system_ticks = stat.rpartition(")")[2].split()[11:13]
        return (int(user_ticks) + int(system_ticks)) / os.sysconf("SC_CLK_TCK")

    def format_cells(self) -> list[str]:
        """Return the results, in the order of `_HEADINGS`."""
        memory_bytes = read_memory_bytes(self._server.process.pid, "VmRSS")
        paths = self._server.directory.rglob("*")
        disk_bytes = sum(path.stat().st_size for path in paths if path.is_file())
        return [
            f"{self._view.get_counters()['waiting']:,}",
            f"{memory_bytes / 1e6:,.0f}",
            f"{disk_bytes / 1e6:,.0f}",
            f"{median(self._rates):,.0f}",
            f"{median(self._cpu_ms_per_page):.2f}",
            f"{self._cpu_ms_per_seed:.3f}",
        ]


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench kvrocks", description=__doc__)
    parser.add_argument("--hosts", type=int, default=100_000)
    parser.add_argument("--each", type=int, default=100, help="URLs per host")
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args(argv)
    if not (shutil.which("kvrocks") and shutil.which("redis-server")):
        print("skipped: kvrocks and redis-server must both be on PATH")
        return 0
    with nginx.serve_web(WEB) as site, ExitStack() as stack:
        directory = Path(stack.enter_context(TemporaryDirectory()))
        dns = stack.enter_context(closing(DnsServer(WildcardRecords())))
        settings = {
            "DNS_SERVERS": dns.address,
            "ALLOWED_NETWORKS": "127.20.0.0/16",
            "scope": "host",
        }
        seed_path = directory / "seeds.txt"
        port = urlsplit(site.seeds[0]).port
        write_seeds(seed_path, port, options.hosts, options.each, mixed=False)
        benchmarks = {}
        for name, server_class in (("Redis", RedisServer), ("Kvrocks", TunedKvrocksServer)):
            server = stack.enter_context(server_class(directory / name, "--appendonly", "yes"))
            benchmark = ServerBenchmark(server, directory / f"{name}-crawl", settings)
            benchmarks[name] = benchmark
            stack.callback(benchmark.project.close)
            benchmark.load_seeds(site, seed_path, options.hosts * options.each)
            print(f"{name} is seeded.", flush=True)
        for _ in range(options.runs):
            for benchmark in benchmarks.values():
                benchmark.measure_crawl(site)
        table = Table("Server", *_HEADINGS)
        for name, benchmark in benchmarks.items():
            table.print_row(name, *benchmark.format_cells())
    return 0
