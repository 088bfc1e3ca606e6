"""Runs a command and measures its wall time, CPU time and peak memory."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from tests.processes import list_descendants

SEARCHENGINE = (sys.executable, "-m", "searchengine")
PROJECT_DIRECTORY = Path(__file__).parents[2]
_STOP_TIMEOUT_SECONDS = 30
_MEMORY_SAMPLE_SECONDS = 0.05


class ProcessUsage(NamedTuple):
    """The resources that a command used."""

    exit_code: int
    wall_seconds: float
    cpu_seconds: float
    peak_bytes: int
    # The peak RSS of its largest descendant, with the memory that they share.
    peak_child_bytes: int
    # The Unix time at which the stop signal was sent, or None if the command exited by itself.
    stopped_at: float | None


def read_memory_bytes(pid: int, field: str) -> int:
    """Return ``field`` of ``/proc/PID/status`` in bytes, or 0 if the process has exited."""
    with suppress(OSError, IndexError):
        text = Path(f"/proc/{pid}/status").read_text().partition(f"{field}:")[2]
        return 1024 * int(text.split()[0])
    return 0


def read_peak_memory_bytes(pid: int) -> int:
    """Return the peak RSS of ``pid`` plus the current anonymous memory of its descendants.

    The descendants' file-backed memory is excluded, because the processes share it.
    """
    descendant_bytes = (read_memory_bytes(child, "RssAnon") for child in list_descendants(pid))
    return read_memory_bytes(pid, "VmHWM") + sum(descendant_bytes)


def read_cpu_seconds(pid: int) -> float:
    with suppress(OSError):
        ticks = Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].split()[11:13]
        return sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")
    return 0


def measure_command(
    command: Sequence[str | Path],
    output_path: Path,
    *,
    should_stop: Callable[[], bool] = lambda: False,
    stop_signal: signal.Signals = signal.SIGKILL,
    env: Mapping[str, str] | None = None,
) -> ProcessUsage:
    """Run ``command`` until it exits, with its output in ``output_path``, and return its usage.

    ``stop_signal`` is sent as soon as ``should_stop()`` is true, and SIGKILL follows if the command
    does not exit in time. ``env`` is added to the environment, and proxy variables are removed.
    """
    base_env = {name: value for name, value in os.environ.items() if "_proxy" not in name.lower()}
    start_time = time.monotonic()
    stopped_at = None
    peak_bytes = 0
    peak_child_bytes = 0
    next_sample_time = 0.0
    # The rusage of a killed process omits the descendants that it could not wait for.
    orphan_cpu_seconds = 0.0
    with output_path.open("wb") as file:
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=file,
            cwd=PROJECT_DIRECTORY,
            env={**base_env, **(env or {})},
        )
    try:
        while True:
            exited_pid, wait_status, rusage = os.wait4(process.pid, os.WNOHANG)
            if exited_pid:
                break
            # Memory is sampled from /proc, because a child's ru_maxrss starts at its parent's.
            sample_time = time.monotonic()
            if sample_time > next_sample_time:
                peak_bytes = max(peak_bytes, read_peak_memory_bytes(process.pid))
                for child_pid in list_descendants(process.pid):
                    peak_child_bytes = max(peak_child_bytes, read_memory_bytes(child_pid, "VmHWM"))
                # Limit sampling to 2% of the time: it is slow when wget2 has thousands of threads.
                sample_seconds = time.monotonic() - sample_time
                next_sample_time = time.monotonic() + 50 * sample_seconds + _MEMORY_SAMPLE_SECONDS
            if stopped_at is None and should_stop():
                stopped_at = time.time()
                if stop_signal == signal.SIGKILL:
                    orphan_cpu_seconds = sum(map(read_cpu_seconds, list_descendants(process.pid)))
                os.kill(process.pid, stop_signal)
            elif stopped_at and time.time() > stopped_at + _STOP_TIMEOUT_SECONDS:
                os.kill(process.pid, signal.SIGKILL)
            time.sleep(0.01)
        process.returncode = os.waitstatus_to_exitcode(wait_status)
    finally:
        process.kill()
        process.wait()
    return ProcessUsage(
        exit_code=process.returncode,
        wall_seconds=time.monotonic() - start_time,
        cpu_seconds=rusage.ru_utime + rusage.ru_stime + orphan_cpu_seconds,
        peak_bytes=peak_bytes,
        peak_child_bytes=peak_child_bytes,
        stopped_at=stopped_at,
    )
