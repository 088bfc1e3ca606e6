"""A job's counters over time, and the rates that are computed from them.

The history is one metadata value of bounded size, in which older samples are further apart.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import orjson

from searchengine.frontier.contract import FrontierView
from searchengine.frontier.job_config import JobConfig
from searchengine.status.formatting import format_count

# The key includes the version of the format.
_METADATA_KEY = "history/1"
# The job's counter for each field of a Sample after `time`.
_COUNTER_NAMES = ("fetched", "waiting", "running", "done", "error", "pages/stored", "changed")
MAX_SAMPLES = 400
_RATE_WINDOW_SECONDS = 10
# With 0 the samples would be evenly spaced, and with 1 spaced in proportion to their age.
_AGE_EXPONENT = 0.8
_OVERDUE_SECONDS = 300
_HOUR_SECONDS = 3600


# Stored as a JSON array, so the order of the fields is part of the format.
class Sample(NamedTuple):
    time: float
    fetched: int
    waiting: int
    running: int
    done: int
    error: int
    # The number of stored records, and how many of them replaced an older version of a page.
    stored: int | None = None
    changed: int = 0


@dataclass(frozen=True)
class Freshness:
    """The revisit backlog of a continuous crawl, and the pages it stored in the last hour.

    For a job less than an hour old, the hourly rates are extrapolated.
    """

    scheduled: int
    due: int
    overdue: int
    new_per_hour: float
    changed_per_hour: float

    def __str__(self) -> str:
        return (
            f"{format_count(self.scheduled, 'URL')} scheduled, {self.due:,} due,"
            f" {self.overdue:,} overdue; {self.new_per_hour:,.0f} new and"
            f" {self.changed_per_hour:,.0f} changed pages an hour"
        )


def read_history(view: FrontierView) -> list[Sample]:
    rows = orjson.loads(view.get_metadata(_METADATA_KEY).get(_METADATA_KEY, "[]"))
    return [Sample(*row) for row in rows]


def encode_history(samples: Sequence[Sample]) -> dict[str, str]:
    return {_METADATA_KEY: orjson.dumps(samples, default=list).decode()}


def create_sample(counters: Mapping[str, int], now: float) -> Sample:
    return Sample(round(now, 2), *(counters.get(name, 0) for name in _COUNTER_NAMES))


def append_sample(samples: Sequence[Sample], new_sample: Sample) -> list[Sample]:
    """Return the `samples` that are older than `new_sample`, followed by it.

    Beyond `MAX_SAMPLES`, the sample whose removal leaves the smallest gap for its age is dropped.
    """
    history = [sample for sample in samples if sample.time < new_sample.time] + [new_sample]

    def compute_removal_cost(index: int) -> float:
        gap = history[index + 1].time - history[index - 1].time
        return float(gap / (new_sample.time - history[index].time) ** _AGE_EXPONENT)

    if len(history) > MAX_SAMPLES:
        del history[min(range(1, len(history) - 1), key=compute_removal_cost)]
    return history


def compute_rate(before: Sample, after: Sample) -> float:
    """Return the pages fetched per second between the samples `before` and `after`."""
    seconds = after.time - before.time
    return max(0, after.fetched - before.fetched) / seconds if seconds > 0 else 0


def compute_recent_rate(samples: Sequence[Sample]) -> float:
    recent = [
        sample for sample in samples if sample.time >= samples[-1].time - _RATE_WINDOW_SECONDS
    ]
    return compute_rate(recent[0], recent[-1]) if recent else 0


def read_freshness(view: FrontierView, history: Sequence[Sample], now: float) -> Freshness | None:
    """Return the freshness of the job in `view` at `now`, or None if it is not continuous."""
    job_config = JobConfig.load(view)
    if not (job_config and job_config.continuous):
        return None
    samples = [sample for sample in history if sample.stored is not None]
    new_rate = changed_rate = 0.0
    if samples:
        window_start = now - _HOUR_SECONDS
        first = next((old for old in reversed(samples) if old.time <= window_start), samples[0])
        last = samples[-1]
        hours = max(now - max(first.time, window_start), 60) / _HOUR_SECONDS
        changed_rate = max(0, last.changed - first.changed) / hours
        new_rate = max(0, ((last.stored or 0) - (first.stored or 0)) / hours - changed_rate)
    return Freshness(
        *view.count_revisits(_OVERDUE_SECONDS), round(new_rate, 1), round(changed_rate, 1)
    )
