"""The sizes of a Bloom filter's stages, each of which has twice the previous one's capacity."""

import math
from typing import NamedTuple

ERROR_RATE = 1e-6
# In a much smaller Redis filter, keys collide in all three hashes more often than ERROR_RATE.
MIN_CAPACITY = 100_000


class ErrorSchedule(NamedTuple):
    """The error rates of the stages: a geometric series whose sum is at most ERROR_RATE."""

    first_rate: float
    ratio: float


# The schedule of the filter in Redis, and of a file in format 1.
REDIS_SCHEDULE = ErrorSchedule(ERROR_RATE * 0.4, 0.5)
# The schedule that pybloom-live documents. It may make a stage up to 2% larger than computed here.
PYBLOOM_SCHEDULE = ErrorSchedule(ERROR_RATE * 0.1, 0.9)


class StageSize(NamedTuple):
    capacity: int
    slice_count: int
    bits_per_slice: int

    def estimate_error_rate(self, count: int) -> float:
        return (-math.expm1(-count / self.bits_per_slice)) ** self.slice_count


def compute_stage_size(stage: int, capacity: int, schedule: ErrorSchedule) -> StageSize:
    """Return the size of the zero-based `stage` of a filter whose first stage holds `capacity`."""
    capacity <<= stage
    error_rate = schedule.first_rate * schedule.ratio**stage
    slice_count = math.ceil(-math.log2(error_rate))
    bits_per_slice = math.ceil(capacity * -math.log(error_rate) / (slice_count * math.log(2) ** 2))
    return StageSize(capacity, slice_count, bits_per_slice)


def compute_filter_stats(count: int, capacity: int, schedule: ErrorSchedule) -> dict[str, float]:
    """Return the size and the current error rate of a filter that holds `count` keys."""
    # The first n stages hold capacity * (2**n - 1) keys, so those before a stage hold `capacity`
    # fewer than it does.
    stage_count = max(1, math.ceil(count / capacity).bit_length())
    stages = [compute_stage_size(index, capacity, schedule) for index in range(stage_count)]
    return {
        "count": count,
        "capacity": sum(stage.capacity for stage in stages),
        "bits": sum(stage.slice_count * stage.bits_per_slice for stage in stages),
        "stages": stage_count,
        "error_rate": sum(
            stage.estimate_error_rate(min(count - (stage.capacity - capacity), stage.capacity))
            for stage in stages
        ),
    }
