"""Starts a private redis-server or Kvrocks process for a test."""

import shutil
import socket
import subprocess
from contextlib import suppress

import pytest
import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from tests.project import wait_until


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


class RedisServer:
    """A server with the command-line `options`. `client` lets a test inspect or alter its data."""

    def __init__(self, directory, *options, password=None):
        self.directory = directory
        self.port = find_free_port()
        self.password = password
        self.options = [*options, *(["--requirepass", password] if password else [])]
        self.url = f"redis://{f':{password}@' if password else ''}127.0.0.1:{self.port}"
        self.client = self.connect()
        directory.mkdir(parents=True, exist_ok=True)
        self.start()

    def connect(self, port=None):
        return redis.Redis(
            "127.0.0.1", port or self.port, password=self.password, retry=Retry(NoBackoff(), 0)
        )

    def start(self):
        options = ["--bind", "127.0.0.1", "--port", str(self.port), "--dir", self.directory]
        self.process = subprocess.Popen([*self.build_command(), *options])
        wait_until(self._is_ready)

    def build_command(self):
        program = shutil.which("redis-server") or pytest.fail("needs redis-server: run make test")
        return [program, "--save", "", "--logfile", "redis.log", *map(str, self.options)]

    def _is_ready(self):
        assert self.process.poll() is None, [
            log.read_text() for log in self.directory.glob("*.log")
        ]
        with suppress(redis.ConnectionError):
            return self.client.ping()

    def kill(self):
        """Send SIGKILL. A restart loads the append-only file, or else the last saved snapshot."""
        self.process.kill()
        self.process.wait()
        self.client.connection_pool.disconnect()

    def restart(self):
        self.kill()
        self.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()


class KvrocksServer(RedisServer):
    """A Kvrocks server. It always persists its writes, so it ignores Redis's options."""

    def build_command(self):
        program = shutil.which("kvrocks") or pytest.fail("needs kvrocks: run make test-servers")
        return [program, "--log-dir", self.directory, "--workers", "2"]


# Parameters that run a test on both servers.
SERVERS = [RedisServer, pytest.param(KvrocksServer, marks=pytest.mark.servers)]
