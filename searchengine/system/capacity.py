"""The cores and memory that this process may use, with the limits of its control group."""

import math
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_PROC = Path("/proc")
_CGROUP_ROOT = Path("/sys/fs/cgroup")


def count_available_cores() -> int:
    core_count = os.process_cpu_count() or 1
    for directory in _iter_control_groups():
        with suppress(OSError, ValueError):  # The quota is "max" if there is none.
            quota, period = map(int, (directory / "cpu.max").read_text().split())
            core_count = min(core_count, math.ceil(quota / period))
    return core_count


def read_available_memory_bytes() -> float:
    """Return the memory that new processes could use, or infinity if the system does not say."""
    available_bytes = math.inf
    with suppress(OSError, ValueError):
        available_bytes = 1024 * _read_field(_PROC / "meminfo", "MemAvailable:")
    for directory in _iter_control_groups():
        with suppress(OSError, ValueError):
            limit_bytes = int((directory / "memory.max").read_text())
            used_bytes = _read_field(directory / "memory.stat", "anon")
            available_bytes = min(available_bytes, limit_bytes - used_bytes)
    return available_bytes


def _read_field(path: Path, name: str) -> int:
    words = path.read_text().split()
    return int(words[words.index(name) + 1])


def _iter_control_groups() -> Iterator[Path]:
    """Yield the directory of this process's version 2 control group, and those of its parents."""
    with suppress(OSError):
        if match := re.search(r"^0::/(.*)", (_PROC / "self/cgroup").read_text(), re.MULTILINE):
            group = Path(match[1])
            yield from (_CGROUP_ROOT / path for path in (group, *group.parents))
