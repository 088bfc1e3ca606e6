"""Decides how many worker processes a crawl with CRAWL_WORKERS=auto should have."""

import math
from collections.abc import Callable
from typing import NamedTuple

# Workers are added while each would otherwise use more of a core than this. The margin keeps an
# event loop responsive, so that requests are sent when they are due.
_MAX_LOAD = 0.6
# A single worker is measured briefly. Several need a window that spans many of their reports.
_FIRST_GROWTH_WINDOW_SECONDS = 0.35
_GROWTH_WINDOW_SECONDS = 1.5
# A worker is removed if the others would have used less than this of a core for a whole window.
_MIN_LOAD = 0.25
_SHRINK_WINDOW_SECONDS = 60
_MIN_HOSTS_PER_WORKER = 2
MIN_SHARED_HOST_COUNT = 2 * _MIN_HOSTS_PER_WORKER
# A worker is added only if the remaining work exceeds its start-up time by this factor.
_MIN_WORK_FACTOR = 1
# On two cores, a second worker is only about a tenth faster than the parser subprocess.
_MIN_WORK_FACTOR_WITH_PARSER = 9
_WARM_UP_FACTOR = 1.5
# Each new worker needs this much free memory, which is about twice what it uses.
_WORKER_MEMORY_BYTES = 400 << 20


class LoadSample(NamedTuple):
    time: float
    # Running totals over all workers.
    cpu_seconds: float
    finished_count: int
    # The URLs that are waiting or running, and the hosts that are leased.
    unfinished_count: int
    host_count: int
    has_parser_subprocess: bool


class AutoScaler:
    """Follows the CPU load, with from one to `max_worker_count` workers.

    `startup_seconds` is the CPU time that a worker takes to start.
    """

    def __init__(
        self,
        max_worker_count: int,
        startup_seconds: float,
        read_available_memory: Callable[[], float],
    ) -> None:
        self._max_worker_count = max_worker_count
        self._startup_seconds = startup_seconds
        self._read_available_memory = read_available_memory
        self.worker_count = 1
        # The first sample of each window, and of the current series of overloaded windows.
        self._growth_start: LoadSample | None = None
        self._shrink_start: LoadSample | None = None
        self._overload_start: LoadSample | None = None

    def reset_windows(self) -> None:
        """Discard the measurements so far, as after a worker has started or exited."""
        self._growth_start = None
        self._shrink_start = None
        self._overload_start = None

    def record_death(self) -> None:
        """Do without a dead worker while memory is low, since the kernel may have killed it."""
        if self._read_available_memory() < _WORKER_MEMORY_BYTES:
            self.worker_count = max(1, self.worker_count - 1)

    def record_load(self, sample: LoadSample) -> None:
        """Update `worker_count` from the load between the earlier samples and `sample`."""
        start = self._growth_start = self._growth_start or sample
        is_alone = self.worker_count == 1
        window_seconds = _FIRST_GROWTH_WINDOW_SECONDS if is_alone else _GROWTH_WINDOW_SECONDS
        if sample.time - start.time >= window_seconds:
            self._growth_start = sample
            self._add_workers(start, sample)
        start = self._shrink_start = self._shrink_start or sample
        if sample.time - start.time >= _SHRINK_WINDOW_SECONDS:
            self._shrink_start = sample
            if _compute_used_cores(start, sample) < _MIN_LOAD * (self.worker_count - 1):
                self.worker_count -= 1

    def _add_workers(self, start: LoadSample, end: LoadSample) -> None:
        required_count = min(
            math.ceil(_compute_used_cores(start, end) / _MAX_LOAD),
            end.host_count // _MIN_HOSTS_PER_WORKER,
            self._max_worker_count,
        )
        if required_count <= self.worker_count:
            self._overload_start = None
        elif self._has_enough_work(start, end):
            affordable_count = self._read_available_memory() / _WORKER_MEMORY_BYTES
            self.worker_count += int(min(required_count - self.worker_count, affordable_count))

    def _has_enough_work(self, start: LoadSample, end: LoadSample) -> bool:
        """Return whether an overloaded crawl will last long enough to repay a worker's start-up."""
        self._overload_start = self._overload_start or start
        overload_seconds = end.cpu_seconds - self._overload_start.cpu_seconds
        if end.finished_count == self._overload_start.finished_count:
            return False
        # URLs are finished in groups, so one window alone may have few of them.
        seconds_per_url = min(
            _compute_url_cost(start, end), _compute_url_cost(self._overload_start, end)
        )
        # Most URLs may be undiscovered, so an overload is expected to last as long as it has.
        work_seconds = max(end.unfinished_count * seconds_per_url, overload_seconds)
        if not (end.has_parser_subprocess and self._max_worker_count == 2):
            return work_seconds >= _MIN_WORK_FACTOR * self._startup_seconds
        # The first pages cost more, since all of their links are new.
        is_warm = overload_seconds >= _WARM_UP_FACTOR * self._startup_seconds
        return is_warm and work_seconds >= _MIN_WORK_FACTOR_WITH_PARSER * self._startup_seconds


def _compute_url_cost(start: LoadSample, end: LoadSample) -> float:
    return (end.cpu_seconds - start.cpu_seconds) / max(1, end.finished_count - start.finished_count)


def _compute_used_cores(start: LoadSample, end: LoadSample) -> float:
    return (end.cpu_seconds - start.cpu_seconds) / (end.time - start.time)
