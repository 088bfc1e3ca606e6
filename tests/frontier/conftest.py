"""Fixtures that run a test on each frontier back end."""

import pytest

from searchengine.frontier.redis.backend import RedisBackend, RedisOptions
from searchengine.frontier.redis.connection import RedisConnection
from searchengine.frontier.sqlite.backend import SqliteBackend
from tests.redis_server import KvrocksServer, RedisServer


class SqliteStorage:
    def __init__(self, directory):
        self.directory = directory

    def open_backend(self):
        return SqliteBackend(self.directory, bloom_capacity=50)

    def simulate_crash(self, backend):
        """Close `backend` without releasing its hosts or saving its Bloom filter."""
        backend._resources.close()


class RedisStorage:
    def __init__(self, redis):
        self.redis = redis

    def open_backend(self):
        options = RedisOptions(bloom_capacity=50, chunk_bits=1024, session_seconds=600)
        return RedisBackend(RedisConnection(self.redis.connect(), "portal"), options)

    def simulate_crash(self, backend):
        """End the session of `backend` without releasing its hosts, as an expiry does."""
        backend.close()


@pytest.fixture(params=["sqlite", "redis", pytest.param("kvrocks", marks=pytest.mark.servers)])
def storage(request, tmp_path):
    if request.param == "sqlite":
        yield SqliteStorage(tmp_path)
    else:
        with (RedisServer if request.param == "redis" else KvrocksServer)(tmp_path) as redis:
            yield RedisStorage(redis)


@pytest.fixture
def backend(storage):
    backend = storage.open_backend()
    yield backend
    backend.close()
