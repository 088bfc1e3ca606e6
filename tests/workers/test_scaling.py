"""The number of workers that CRAWL_WORKERS=auto chooses, and the limits of the machine."""

import math
import os

import pytest

from searchengine.system import capacity
from searchengine.workers.scaling import AutoScaler, LoadSample


class SimulatedCrawl:
    """A crawl whose URLs take 2 ms each, and whose workers take 1 s to start."""

    def __init__(self, max_worker_count=16, memory_bytes=math.inf):
        self.memory_bytes = memory_bytes
        self.scaler = AutoScaler(max_worker_count, 1, lambda: self.memory_bytes)
        self.now = 0
        self.cpu_seconds = 0

    def run(
        self, seconds, demanded_cores, host_count=1000, unfinished_count=10_000, has_parser=False
    ):
        for _ in range(round(seconds * 20)):
            self.now += 0.05
            self.cpu_seconds += 0.05 * min(demanded_cores, self.scaler.worker_count)
            finished_count = round(self.cpu_seconds * 500)
            self.scaler.record_load(
                LoadSample(
                    self.now,
                    self.cpu_seconds,
                    finished_count,
                    unfinished_count,
                    host_count,
                    has_parser,
                )
            )
        return self.scaler.worker_count


@pytest.mark.parametrize(
    ("demanded_cores", "expected_count"), [(0.05, 1), (0.55, 1), (0.9, 2), (2.5, 5), (100, 16)]
)
def test_worker_count_follows_the_load_within_ten_seconds(demanded_cores, expected_count):
    crawl = SimulatedCrawl()
    assert crawl.run(10, demanded_cores) == expected_count
    assert crawl.run(600, demanded_cores) == expected_count


def test_idle_workers_are_removed():
    crawl = SimulatedCrawl()
    crawl.run(10, 100)
    assert crawl.run(30, 0.1) == 16
    assert crawl.run(1200, 0.1) == 1


@pytest.mark.parametrize(("host_count", "expected_count"), [(3, 1), (7, 3)])
def test_each_worker_needs_two_hosts(host_count, expected_count):
    assert SimulatedCrawl().run(10, 100, host_count=host_count) == expected_count


@pytest.mark.parametrize(
    ("core_count", "options", "expected_count"),
    [
        (4, {"unfinished_count": 20}, 1),
        (2, {"unfinished_count": 2000}, 2),
        (2, {"unfinished_count": 2000, "has_parser": True}, 1),
        (2, {"unfinished_count": 9000, "has_parser": True}, 2),
        (4, {"unfinished_count": 2000, "has_parser": True}, 2),
    ],
)
def test_worker_is_added_when_it_would_repay_its_start(core_count, options, expected_count):
    crawl = SimulatedCrawl(core_count)
    assert crawl.run(0.9 if core_count > 2 else 2, 100, **options) == expected_count
    # However few URLs are known, a lasting overload gets every core.
    assert crawl.run(12, 100, **options) == core_count


def test_no_worker_is_added_without_free_memory():
    assert SimulatedCrawl(memory_bytes=300 << 20).run(10, 100) == 1


@pytest.mark.parametrize(("memory_bytes", "expected_count"), [(1 << 30, 16), (150 << 20, 15)])
def test_dead_worker_is_replaced_only_if_memory_is_free(memory_bytes, expected_count):
    crawl = SimulatedCrawl()
    crawl.run(10, 100)
    crawl.memory_bytes = memory_bytes
    crawl.scaler.record_death()
    assert crawl.run(10, 100) == expected_count


def test_limits_of_a_parent_control_group_apply(tmp_path, monkeypatch):
    files = {
        "proc/self/cgroup": "0::/service/crawl\n",
        "proc/meminfo": "MemTotal: 9000000 kB\nMemAvailable: 8000000 kB\n",
        "cgroup/service/crawl/cpu.max": "max 100000\n",
        "cgroup/service/crawl/memory.max": "max\n",
        "cgroup/service/cpu.max": "250000 100000\n",
        "cgroup/service/memory.max": "500000000\n",
        "cgroup/service/memory.stat": "anon 200000000\nfile 290000000\n",
    }
    monkeypatch.setattr(os, "process_cpu_count", lambda: 16)
    monkeypatch.setattr(capacity, "_PROC", tmp_path / "proc")
    monkeypatch.setattr(capacity, "_CGROUP_ROOT", tmp_path / "cgroup")
    assert (capacity.count_available_cores(), capacity.read_available_memory_bytes()) == (
        16,
        math.inf,
    )
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert capacity.count_available_cores() == 3
    assert capacity.read_available_memory_bytes() == 300_000_000
