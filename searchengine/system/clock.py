"""A Unix-time clock that is monotonic within a process, and time formats."""

import re
import time
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any, NamedTuple, Protocol

_MONOTONIC_OFFSET = time.time() - time.monotonic()

_SECONDS_PER_UNIT = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}


def now() -> float:
    """Return the Unix time, ignoring changes to the system clock since this process started."""
    return time.monotonic() + _MONOTONIC_OFFSET


def format_iso_time(timestamp: float) -> str:
    return datetime.fromtimestamp(timestamp, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


class Timer(Protocol):
    def cancel(self) -> None: ...


class CallLater(Protocol):
    def __call__(
        self, seconds: float, callback: Callable[..., Any], /, *arguments: Any
    ) -> Timer: ...


class Clock(NamedTuple):
    """The time source and scheduler of a component, which a test can replace with a simulation."""

    now: Callable[[], float]
    call_later: CallLater


def parse_duration(text: str) -> float | None:
    """Return the seconds in a duration such as `90s`, `12h` or `2w`, or None if it is invalid."""
    match = re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?([smhdw])", text.strip())
    return float(match[1]) * _SECONDS_PER_UNIT[match[2]] if match else None
