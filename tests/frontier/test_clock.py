"""A step of the system clock neither lengthens nor shortens the wait until a host is due."""

import time

import pytest

from tests.frontier.conftest import SqliteStorage
from tests.frontier.test_backend import add_entries, make_entry, release_host, request_leases

# The script adds `skew` to the server's clock, so changing it simulates a step of that clock.
STEP_CLOCK_SCRIPT = """
local crawl = cmsgpack.unpack(redis.call('GET', KEYS[1]))
crawl.skew = crawl.skew + ARGV[1]
return redis.call('SET', KEYS[1], cmsgpack.pack(crawl))
"""


def step_system_clock(monkeypatch, step_seconds):
    real_time = time.time
    monkeypatch.setattr(time, "time", lambda: real_time() + step_seconds)


@pytest.mark.parametrize("step_seconds", [-3600, 3600])
def test_host_wait_is_unchanged_by_a_clock_step(storage, backend, monkeypatch, step_seconds):
    add_entries(backend, make_entry("a/"), max_hosts=1, horizon_seconds=1)
    release_host(backend, "a", 60)
    if isinstance(storage, SqliteStorage):
        step_system_clock(monkeypatch, step_seconds)
    else:
        storage.redis.connect().eval(STEP_CLOCK_SCRIPT, 1, "portal:crawl", step_seconds)
    assert not request_leases(backend, max_hosts=1, horizon_seconds=50).hosts
    [lease] = request_leases(backend, max_hosts=1, horizon_seconds=60).hosts
    assert 50 < lease.wait_seconds <= 60


def test_step_back_between_two_runs_does_not_delay_a_host(tmp_path, monkeypatch):
    storage = SqliteStorage(tmp_path)
    backend = storage.open_backend()
    add_entries(backend, make_entry("a/"))
    backend.close()
    step_system_clock(monkeypatch, -3600)
    backend = storage.open_backend()
    assert request_leases(backend, max_hosts=1, horizon_seconds=6).hosts
    backend.close()
