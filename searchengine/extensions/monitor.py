"""Publishes this worker's heartbeat and the job's history, for ``status`` and the dashboard."""

import asyncio
import os
import re
import shutil
import time
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from scrapy.crawler import Crawler

from searchengine.adapters import SessionComponent, session_closing, session_opened
from searchengine.frontier.contract import Bottleneck
from searchengine.status.workers import (
    HEARTBEAT_SECONDS,
    Heartbeat,
    delete_old_heartbeats,
    get_pid_namespace,
    get_worker_name,
    hash_overrides,
    publish_heartbeat,
)
from searchengine.system import clock
from searchengine.urls.normalization import get_host

_URL_SECTION = re.compile(r"(https?://[^/]+)(/[^/?]{0,100}[/?]|)")
_MAX_SECTIONS = 2000
_MAX_REPORTED_SECTIONS = 20
_MIN_SAMPLES = 50
_SCHEDSTAT_PATH = Path("/proc/thread-self/schedstat")
_MIN_INTERVAL_SECONDS = 0.5


_SAMPLE_SECONDS = 0.25
_SATURATED_CPU_SHARE = 0.85
# These bottlenecks are reported even if the CPU or the disk is saturated.
_OVERRIDING_BOTTLENECKS = ("paused", "network")


class LinkSampler:
    """Counts a sample of new links by origin and first path segment, in bounded memory."""

    def __init__(self) -> None:
        self._section_counts: Counter[tuple[str, ...]] = Counter()

    def add_urls(self, urls: Iterable[str]) -> None:
        self._section_counts.update(
            match.groups() for match in map(_URL_SECTION.match, urls) if match
        )
        if len(self._section_counts) > _MAX_SECTIONS:
            self._section_counts = Counter(
                dict(self._section_counts.most_common(_MAX_SECTIONS // 2))
            )

    def get_dominant_prefixes(self) -> dict[str, str]:
        """Return the URL prefix that most new links share, for each fast-growing host with one."""
        totals = Counter[str]()
        for (origin, _), count in self._section_counts.items():
            totals[origin] += count
        return {
            get_host(origin + "/"): origin + section
            for (origin, section), count in self._section_counts.most_common(_MAX_REPORTED_SECTIONS)
            if section and count >= _MIN_SAMPLES and 2 * count > totals[origin]
        }


def _read_run_queue_seconds() -> float:
    """Return the total time this thread has waited for a core, or 0 if the OS does not say."""
    try:
        return int(_SCHEDSTAT_PATH.read_text().split()[1]) / 1e9
    except OSError:
        return 0


class CpuMeter:
    def __init__(self) -> None:
        self._last_times = time.monotonic(), time.process_time(), _read_run_queue_seconds()
        self._usage = 0.0, 0.0

    def read_usage(self) -> tuple[float, float]:
        """Return the cores used since the last reading, without and with time in the run queue."""
        times = time.monotonic(), time.process_time(), _read_run_queue_seconds()
        elapsed, used, queued = (
            new - old for new, old in zip(times, self._last_times, strict=True)
        )
        if elapsed >= _MIN_INTERVAL_SECONDS:
            self._last_times = times
            self._usage = used / elapsed, (used + queued) / elapsed
        return self._usage


class Monitor(SessionComponent):
    """Samples the worker's bottleneck four times a second, and publishes the most frequent one."""

    def __init__(self, crawler: Crawler) -> None:
        super().__init__(crawler)
        crawler.signals.connect(self._start_publishing, session_opened)
        crawler.signals.connect(self.publish_final_heartbeat, session_closing)
        self._cpu = CpuMeter()
        self._bottleneck_samples: Counter[Bottleneck] = Counter()
        self._link_sampler = LinkSampler()

    def _start_publishing(self) -> None:
        self._cpu = CpuMeter()  # The first heartbeat must not include the start-up.
        self.session.start_task(self._publish_periodically())

    @cached_property
    def _heartbeat_template(self) -> Heartbeat:
        config = self.session.config
        slot_delays = (slot.get("delay", 0) for slot in config.politeness.slots.values())
        return Heartbeat(
            name=get_worker_name(os.getpid()),
            pid=os.getpid(),
            pid_namespace=get_pid_namespace(),
            start_time=time.time(),
            time=time.time(),
            max_delay=max([config.politeness.delay, *slot_delays]),
            min_free_disk_bytes=config.min_free_bytes,
        )

    async def _publish_periodically(self) -> None:
        supervisor = self.session.supervisor
        await self.session.worker.backend.call(delete_old_heartbeats)
        applied_controls = supervisor.overrides
        due_time = 0.0
        while True:
            if applied_controls != supervisor.overrides:
                # A command that waits for this heartbeat assumes that all work done under the
                # previous overrides has been committed.
                applied_controls = supervisor.overrides
                due_time = 0
                await self.session.worker.synchronizer.wait_for_commit()
                self._bottleneck_samples.clear()
            self._bottleneck_samples[self._sample_bottleneck()] += 1
            if clock.now() >= due_time:
                due_time = clock.now() + HEARTBEAT_SECONDS - _SAMPLE_SECONDS / 2
                await self._publish_heartbeat(
                    replace(
                        self._measure_heartbeat(), overrides_hash=hash_overrides(applied_controls)
                    )
                )
            await asyncio.sleep(_SAMPLE_SECONDS)

    async def publish_final_heartbeat(self, reason: str, error_message: str) -> None:
        await self._publish_heartbeat(
            replace(self._measure_heartbeat(), close_reason=reason, error_message=error_message)
        )

    def _sample_bottleneck(self) -> Bottleneck:
        session = self.session
        bottleneck = session.worker.frontier.measure_load().bottleneck
        if session.backlog.is_full and bottleneck not in _OVERRIDING_BOTTLENECKS:
            return "disk"
        return bottleneck or ("politeness" if session.supervisor.counters["waiting"] else "idle")

    def _measure_heartbeat(self) -> Heartbeat:
        """Return a heartbeat for the period since the last call, and reset the samples."""
        used_cores, demanded_cores = self._cpu.read_usage()
        load = self.session.worker.frontier.measure_load()
        samples = self._bottleneck_samples
        bottleneck = samples.most_common(1)[0][0] if samples else "idle"
        samples.clear()
        is_cpu_bound = (
            demanded_cores >= _SATURATED_CPU_SHARE and bottleneck not in _OVERRIDING_BOTTLENECKS
        )
        new_entries = self.session.worker.links.recently_admitted
        self._link_sampler.add_urls([new_entries.popleft().url for _ in range(len(new_entries))])
        return replace(
            self._heartbeat_template,
            time=time.time(),
            limit="cpu" if is_cpu_bound else bottleneck,
            cpu_cores=round(used_cores, 2),
            dominant_prefixes=self._link_sampler.get_dominant_prefixes(),
            active_request_count=load.request_count,
            concurrency=load.concurrency,
            host_count=load.host_count,
            throttled_hosts=load.throttled_hosts,
            free_disk_bytes=min(
                shutil.disk_usage(path).free for path in self.session.supervisor.directories
            ),
        )

    async def _publish_heartbeat(self, heartbeat: Heartbeat) -> None:
        worker = self.session.worker
        examples, worker.links.examples = worker.links.examples, {}
        await worker.backend.call(publish_heartbeat, heartbeat, examples)
