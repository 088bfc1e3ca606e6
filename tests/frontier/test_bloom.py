"""The Bloom filter's sizes, its file, and its lag behind the frontier's rows."""

import random
import zlib
from contextlib import closing
from types import SimpleNamespace

import pytest
from pybloom_live import ScalableBloomFilter

from searchengine.frontier.bloom import filter as filter_module
from searchengine.frontier.bloom.filter import SeenFilter
from searchengine.frontier.bloom.sizing import (
    ERROR_RATE,
    PYBLOOM_SCHEDULE,
    REDIS_SCHEDULE,
    compute_filter_stats,
)
from searchengine.frontier.sqlite.backend import SqliteBackend
from searchengine.frontier.sqlite.view import SqliteView
from tests.frontier.conftest import SqliteStorage
from tests.frontier.test_backend import add_entries, get_keys, make_entries


@pytest.fixture
def path(tmp_path):
    return tmp_path / "seen.bloom"


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(seconds=0, monotonic=lambda: clock.seconds)
    monkeypatch.setattr(filter_module, "time", clock)
    return clock


def open_filter(path, keys, capacity=10):
    """Open the filter of a frontier whose rows have `keys`."""
    return SeenFilter(path, capacity, lambda row_ids: keys[row_ids.start - 1 : row_ids.stop - 1])


def save_filter(path, keys, capacity=10):
    bloom = open_filter(path, keys, capacity)
    bloom.add_rows(len(keys))
    bloom.save_file()


@pytest.mark.parametrize("schedule", [PYBLOOM_SCHEDULE, REDIS_SCHEDULE])
def test_error_rate_is_under_one_in_a_million_at_any_size(schedule):
    assert compute_filter_stats(10**12, 1_000_000, schedule)["error_rate"] < 1e-6


@pytest.mark.parametrize(
    ("count", "stage_count"), [(0, 1), (10, 1), (11, 2), (30, 2), (31, 3), (70, 3), (71, 4)]
)
def test_stage_is_added_when_the_previous_ones_are_full(count, stage_count):
    assert compute_filter_stats(count, 10, PYBLOOM_SCHEDULE)["stages"] == stage_count


def test_stats_match_the_saved_filter(path):
    save_filter(path, range(3500), capacity=500)
    saved = ScalableBloomFilter.from_bytes(path.read_bytes())
    assert compute_filter_stats(3500, 500, PYBLOOM_SCHEDULE) == {
        "count": len(saved),
        "capacity": saved.capacity,
        "bits": pytest.approx(sum(stage.num_bits for stage in saved.filters), rel=0.025),
        "stages": len(saved.filters),
        "error_rate": pytest.approx(saved.estimated_error_rate, rel=0.3),
    }


def test_filter_can_be_presized_above_a_billion_bits(path):
    bloom = open_filter(path, [1, 2], capacity=40_000_000)
    bloom.add_rows(2)
    assert compute_filter_stats(2, bloom.capacity, PYBLOOM_SCHEDULE)["bits"] > 10**9
    assert bloom.drop_seen([1, 2, 3]) == [3]


def test_saved_filter_loads_and_grows(path):
    save_filter(path, range(100))
    bloom = open_filter(path, range(200), capacity=99)
    assert (bloom.row_count, bloom.capacity) == (100, 10)
    bloom.add_rows(200)
    assert bloom.drop_seen(range(202)) == [200, 201]


def test_row_count_includes_false_positives(path, monkeypatch):
    monkeypatch.setattr(filter_module, "ERROR_RATE", 0.5)
    save_filter(path, range(1000))
    bloom = open_filter(path, range(1000))
    assert len(bloom.drop_seen(range(-1000, 0))) < 900
    assert (bloom.row_count, bloom.drop_seen(range(1000))) == (1000, [])


def test_file_with_any_corrupt_byte_is_discarded(path, caplog, monkeypatch):
    monkeypatch.setattr(filter_module.disk, "fsync_path", lambda path: None)
    save_filter(path, range(20))
    content = path.read_bytes()
    with_flipped_bit = [
        content[:offset] + bytes([content[offset] ^ 1]) + content[offset + 1 :]
        for offset in range(len(content))
    ]
    for corrupt_content in (b"", content[:-1], content[:50], *with_flipped_bit):
        path.write_bytes(corrupt_content)
        caplog.clear()
        assert open_filter(path, range(20)).row_count == 0
        assert "Rebuilding" in caplog.text


def test_file_of_a_later_version_is_discarded(path, caplog):
    save_filter(path, range(20))
    content = path.read_bytes()
    # The header has 30 bytes, of which the fifth is the version, and is followed by its CRC.
    header = content[:4] + b"\x06" + content[5:30]
    path.write_bytes(header + zlib.crc32(header).to_bytes(4, "little") + content[34:])
    assert open_filter(path, range(20)).row_count == 0
    assert "version" in caplog.text


@pytest.mark.parametrize(
    ("keys", "message"), [(range(19), "ahead of the frontier"), (range(50, 99), "another job")]
)
def test_file_of_another_frontier_is_deleted(path, caplog, keys, message):
    save_filter(path, range(20))
    assert open_filter(path, keys).row_count == 0
    assert message in caplog.text
    assert not path.exists()


def test_file_with_a_higher_error_rate_is_discarded(path, caplog):
    foreign = ScalableBloomFilter(10, ERROR_RATE * 2, 2)
    foreign.add(0)
    path.write_bytes(foreign.to_bytes())
    assert open_filter(path, range(20)).row_count == 0
    assert "error rate" in caplog.text


def test_rows_are_added_at_a_limited_rate_and_saved_periodically(path, clock, monkeypatch):
    monkeypatch.setattr(filter_module, "_SAVE_INTERVAL_ROWS", 4499)
    bloom = open_filter(path, range(6000), capacity=6000)
    bloom.add_rows(6000)
    bloom.add_rows(6000)
    assert (bloom.row_count, path.exists()) == (4000, False)
    clock.seconds += 0.5
    bloom.add_rows(6000)
    assert open_filter(path, range(6000)).row_count == 4500


def test_lookup_stops_after_a_run_of_misses(path):
    bloom = open_filter(path, [1, 2, 3])
    bloom.add_rows(3)
    assert bloom.drop_seen([7, 1, 8, 2, 9, 10, 3], max_miss_run=2) == [7, 8, 9, 10, 3]


def test_has_seen_does_not_wait_for_a_write(path, monkeypatch):
    bloom = open_filter(path, [1, 2])
    bloom.add_rows(1)
    results = []
    monkeypatch.setattr(ScalableBloomFilter, "add", lambda *_: results.append(bloom.has_seen(1)))
    bloom.add_rows(2)
    assert (results, bloom.has_seen(1)) == ([False], True)


def test_current_filter_needs_no_database_lookup(tmp_path, monkeypatch):
    entries = make_entries(100)
    with closing(SqliteBackend(tmp_path, bloom_capacity=50)) as backend:
        add_entries(backend, *entries)
    with closing(SqliteView(tmp_path)) as view:
        assert view.get_bloom_stats() == compute_filter_stats(100, 50, PYBLOOM_SCHEDULE)
    monkeypatch.delattr(SqliteView, "filter_unseen")
    with closing(SqliteBackend(tmp_path)) as backend:
        assert backend.filter_unseen([5, *get_keys(entries), 4]) == [5, 4]


@pytest.mark.parametrize("seed", range(3))
def test_lookups_are_exact_after_crashes_and_with_any_lag(tmp_path, path, clock, monkeypatch, seed):
    monkeypatch.setattr(filter_module, "_MAX_KEYS_PER_UPDATE", 8)
    monkeypatch.setattr(filter_module, "_SAVE_INTERVAL_ROWS", 10)
    monkeypatch.setattr(filter_module, "_MAX_RECENT_KEYS", 20)
    rng = random.Random(seed)
    entries = make_entries(300)
    seen_keys = set()
    storage = SqliteStorage(tmp_path)
    for _ in range(6):
        backend = storage.open_backend()
        for _ in range(10):
            added = rng.sample(entries, rng.randrange(12))
            add_entries(backend, *added)
            seen_keys.update(get_keys(added))
            clock.seconds += rng.choice([0, 1])
            expected = [key for key in get_keys(entries) if key not in seen_keys]
            assert backend.filter_unseen(get_keys(entries)) == expected
            assert not any(map(backend.has_seen, expected))
        rng.choice([storage.simulate_crash, SqliteBackend.close])(backend)
        if rng.random() < 0.3:
            path.unlink(missing_ok=True)
