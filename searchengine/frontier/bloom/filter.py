"""The Bloom filter of an embedded job, which is a pybloom-live filter saved in its own format."""

import logging
import math
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from pybloom_live import ScalableBloomFilter

from searchengine.frontier.bloom.sizing import ERROR_RATE
from searchengine.system import disk

logger = logging.getLogger(__name__)

# Adding a key costs as much as inserting its row, so the rate is limited, to about 1% of a core.
_KEYS_PER_SECOND = 1000
_MAX_KEYS_PER_UPDATE = 4000
_SAVE_INTERVAL_ROWS = 200_000
_MAX_RECENT_KEYS = 50_000
_GROWTH_FACTOR = ScalableBloomFilter.SMALL_SET_GROWTH
_FORMAT_1_MAGIC = b"bloom v1"

# Returns the keys of the frontier's rows whose ids are in the given range, in the order of the ids.
KeyReader = Callable[[range], Sequence[int]]


class SeenFilter:
    """Holds the keys of the first `row_count` rows of a frontier, whose ids are dense from 1.

    It only gets the keys of committed rows, and may lag behind them. One thread owns it, and any
    other may call `has_seen`.
    """

    def __init__(self, path: Path, capacity: int, read_keys: KeyReader) -> None:
        """Load `path`. If it is unusable, start empty, with a first stage of `capacity` keys."""
        self._path = path
        self._read_keys = read_keys
        self._filter = ScalableBloomFilter(capacity, ERROR_RATE, _GROWTH_FACTOR)
        self._load_file()
        self._saved_row_count = self.row_count
        # pybloom-live requires that no thread reads a filter while another writes to it.
        self._write_lock = threading.Lock()
        # Keys that were recently added or found. A hit tests 24 bits or more, and a miss about two.
        self._recent_keys: set[int] = set()
        self._key_allowance: float = _MAX_KEYS_PER_UPDATE
        self._updated_at = time.monotonic()

    @property
    def row_count(self) -> int:
        return len(self._filter)

    @property
    def capacity(self) -> int:
        """The capacity of the first stage."""
        return self._filter.initial_capacity

    def has_seen(self, key: int) -> bool:
        """Return whether the filter has `key`. During a write, return False instead of waiting."""
        if not self._write_lock.acquire(blocking=False):
            return False
        try:
            return key in self._recent_keys or key in self._filter
        finally:
            self._write_lock.release()

    def drop_seen(self, keys: Sequence[int], max_miss_run: float = math.inf) -> list[int]:
        """Return `keys`, in their order, without those that the filter has.

        After `max_miss_run` consecutive misses, the remaining keys are returned untested.
        """
        self._limit_recent_keys()
        remaining: list[int] = []
        miss_run = 0
        for index, key in enumerate(keys):
            if miss_run >= max_miss_run:
                return [*remaining, *keys[index:]]
            if key in self._recent_keys or key in self._filter:
                self._recent_keys.add(key)
                miss_run = 0
            else:
                remaining.append(key)
                miss_run += 1
        return remaining

    def add_rows(self, last_row_id: int) -> None:
        """Add the next rows up to `last_row_id` that the rate allows, and save periodically."""
        now = time.monotonic()
        earned_count = (now - self._updated_at) * _KEYS_PER_SECOND
        self._updated_at = now
        self._key_allowance = min(self._key_allowance + earned_count, _MAX_KEYS_PER_UPDATE)
        key_count = min(last_row_id - self.row_count, int(self._key_allowance))
        if key_count > 0:
            self._key_allowance -= key_count
            first_row_id = self.row_count + 1
            self._add_keys(self._read_keys(range(first_row_id, first_row_id + key_count)))
            self.save_file(max(_SAVE_INTERVAL_ROWS, self.row_count // 20))

    def _add_keys(self, keys: Sequence[int]) -> None:
        with self._write_lock:
            for key in keys:
                # The library does not count a false positive. A value outside the range of keys is
                # added instead, so that the filter's length stays the id of its last row.
                while self._filter.add(key):
                    key += 1 << 64
        self._limit_recent_keys()
        self._recent_keys.update(keys)

    def _limit_recent_keys(self) -> None:
        if len(self._recent_keys) > _MAX_RECENT_KEYS:
            self._recent_keys.clear()

    def save_file(self, max_unsaved_rows: int = 0) -> None:
        """Replace the file atomically, if it lacks more than `max_unsaved_rows` rows."""
        if self.row_count - self._saved_row_count > max_unsaved_rows:
            with disk.open_atomic_writer(self._path) as file:
                self._filter.tofile(file)
            self._saved_row_count = self.row_count

    def _load_file(self) -> None:
        """Load the saved filter. Delete one that is unusable, so that no later run accepts it."""
        try:
            with self._path.open("rb") as file:
                if file.read(len(_FORMAT_1_MAGIC)) != _FORMAT_1_MAGIC:
                    file.seek(0)
                    self._filter = self._validate_filter(ScalableBloomFilter.fromfile(file))
                    return
            logger.info("Migrating %s from format 1: it is rebuilt from the frontier", self._path)
        except FileNotFoundError:
            return
        except ValueError as error:
            logger.warning("Rebuilding %s: %s", self._path, error)
        self._path.unlink()
        disk.fsync_path(self._path.parent)

    def _validate_filter(self, saved: ScalableBloomFilter) -> ScalableBloomFilter:
        """Return `saved`, or raise ValueError if it does not belong to the frontier."""
        if (saved.error_rate, saved.scale) != (ERROR_RATE, _GROWTH_FACTOR):
            raise ValueError(
                f"it has the error rate {saved.error_rate} and the growth factor {saved.scale},"
                f" instead of {ERROR_RATE} and {_GROWTH_FACTOR}"
            )
        row_count = len(saved)
        last_keys = self._read_keys(range(row_count, row_count + 1))
        if not last_keys:
            raise ValueError(f"it is ahead of the frontier, which has no row {row_count}")
        if last_keys[0] not in saved:
            raise ValueError(f"it belongs to another job, as it lacks the key of row {row_count}")
        return saved
