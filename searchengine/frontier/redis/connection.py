"""The connection to Redis, which runs the Lua script and translates the client's errors."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from importlib.resources import files
from typing import Any

import orjson
from redis import ConnectionPool, Redis, exceptions

from searchengine.errors import (
    InvalidInputError,
    MigrationBlockedError,
    NewerFormatError,
    UserError,
)
from searchengine.frontier.contract import BackendUnavailableError
from searchengine.frontier.migrations import migrate_reason_to_version_2

# The script is the concatenation of these files. Each uses the local names of earlier ones.
_SCRIPT_FILES = (
    "crawl", "batch", "bloom", "hosts", "urls", "schedule", "listing", "leases", "sync",
    "metadata", "migrate", "main",
)  # fmt: skip
_SCRIPT_SOURCE = "\n".join(
    (files(__package__) / f"{name}.lua").read_text() for name in _SCRIPT_FILES
)
# The first migrates version 1 to 2, and so on. Each converts a row's reason, and is idempotent.
_MIGRATIONS: list[Callable[[str], str]] = [migrate_reason_to_version_2]
FORMAT_VERSION = len(_MIGRATIONS) + 1
# The writes that a worker repeats constantly, from which the script detects a step of its clock.
_PERIODIC_OPERATIONS = ("sync_changes", "read_feed", "set_metadata")
# Parts of the errors of a server that is busy, or that is not the primary during a failover.
_TRANSIENT_ERROR_MARKERS = (
    "BUSY ", "read only replica", "MASTERDOWN", "Link with MASTER", "NOREPLICAS",
)  # fmt: skip


class RedisUnavailableError(BackendUnavailableError, UserError):
    """Redis is temporarily unavailable. A worker retries, whereas a command reports the error."""


class RedisLoadingError(RedisUnavailableError):
    """Redis is loading its data after a restart."""


class CrawlMissingError(UserError):
    """The crawl does not exist in Redis."""


class RedisConnection:
    """Runs operations on the crawl `name` in one Redis server. It is thread-safe."""

    def __init__(self, client: Redis, name: str) -> None:
        self.name = name
        # Once this is set, a different crawl with the same name raises CrawlMissingError.
        self.crawl_id: str | None = None
        self._client = client
        # The start time of the latest successful run of each operation.
        self._last_success_times: dict[str, float] = {}
        self._script = client.register_script(_SCRIPT_SOURCE)
        options = client.connection_pool.connection_kwargs
        self.address = options.get("path") or f"{options.get('host')}:{options.get('port', 6379)}"

    def run_operation(self, operation: str, **arguments: object) -> Any:
        """Run the script's function `operation` and return its result, migrating the crawl first.

        The `arguments` that are not None become fields of the script's `request`.
        """
        request = {"operation": operation, "version": FORMAT_VERSION, "id": self.crawl_id}
        start_time = time.monotonic()
        if operation in _PERIODIC_OPERATIONS and operation in self._last_success_times:
            request["elapsed_seconds"] = start_time - self._last_success_times[operation]
        fields = {key: value for key, value in (request | arguments).items() if value is not None}
        with self._translate_errors():
            reply = orjson.loads(self._evaluate_script(orjson.dumps(fields, default=tuple)))
        self._last_success_times[operation] = start_time
        if "stored_version" in reply:
            self._migrate_crawl(reply["stored_version"])
            return self.run_operation(operation, **arguments)
        if "is_missing" in reply:
            raise CrawlMissingError(
                f"Redis at {self.address} has lost the crawl {self.name!r}: it was deleted, or"
                " Redis restarted without its data (see appendonly). The stored pages are safe"
            )
        return reply.get("result")

    @cached_property
    def _is_kvrocks(self) -> bool:
        return "kvrocks_version" in self._client.info("server")

    def _evaluate_script(self, request: bytes) -> Any:
        key = f"{self.name}:crawl"
        if not self._is_kvrocks:
            return self._script([key], [request])
        # Kvrocks logs each write of a script separately, so a crash could keep only some of them.
        # It logs the writes of a transaction atomically.
        with self._client.pipeline(transaction=True) as transaction:
            [reply] = transaction.evalsha(self._script.sha, 1, key, request).execute(False)
        if isinstance(reply, exceptions.NoScriptError):
            self._client.script_load(_SCRIPT_SOURCE)
            return self._evaluate_script(request)
        if isinstance(reply, Exception):
            raise reply
        return reply

    def _migrate_crawl(self, stored_version: int) -> None:
        """Migrate the crawl from `stored_version` to `FORMAT_VERSION`, in batches.

        Redis stores the cursor, so after a kill any process can continue.
        """
        description = f"the crawl in Redis at {self.address}"
        if stored_version > FORMAT_VERSION:
            raise NewerFormatError(description, stored_version, FORMAT_VERSION)
        # A killed worker's session expires during this wait, whereas a live worker renews its own.
        session_ttl = self.run_operation("get_longest_session_ttl")
        if session_ttl > 0:
            time.sleep(session_ttl + 0.1)
        batch = self.run_operation("migrate_batch")
        while batch:
            if batch.get("is_in_use"):
                raise MigrationBlockedError(description)
            convert = _MIGRATIONS[batch["target_version"] - 2]
            reasons = {key: new for key, old in batch["reasons"] if (new := convert(old)) != old}
            batch = self.run_operation(
                "migrate_batch",
                cursor=batch["cursor"],
                next_cursor=batch["next_cursor"],
                reasons=reasons,
            )

    def check_eviction_policy(self) -> None:
        """Raise UserError if the server's maxmemory-policy could evict keys of the crawl."""
        policy = self.get_info("memory").get("maxmemory_policy", "")
        if policy.startswith("allkeys"):
            raise UserError(
                f"Redis at {self.address} may evict the crawl's keys: its maxmemory-policy is"
                f" {policy}; set it to noeviction"
            )

    def get_info(self, section: str) -> dict[str, Any]:
        with self._translate_errors():
            return dict(self._client.info(section))

    def get_key_type(self, key: str) -> str:
        with self._translate_errors():
            key_type = self._client.type(key)
        return key_type.decode() if isinstance(key_type, bytes) else key_type

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        server = f"Redis at {self.address}"
        try:
            yield
        except exceptions.AuthenticationError:
            raise InvalidInputError(f"{server} needs another user name or password") from None
        except exceptions.BusyLoadingError:
            raise RedisLoadingError(f"{server} is loading its data") from None
        except (exceptions.ConnectionError, exceptions.TimeoutError) as error:
            raise RedisUnavailableError(f"cannot reach {server}: {error}") from None
        except exceptions.InvalidResponse:
            raise RedisUnavailableError(f"the server at {self.address} is not Redis") from None
        except exceptions.RedisError as error:
            message = str(error).partition(" script: ")[0]
            if "'maxmemory'" in message:
                raise UserError(
                    f"{server} is out of memory; raise its maxmemory, then run this again"
                ) from None
            if any(marker in message for marker in _TRANSIENT_ERROR_MARKERS):
                # Reconnect on the next attempt, since the name may then resolve to a new primary.
                self._client.connection_pool.disconnect(inuse_connections=False)
                raise RedisUnavailableError(f"{server} accepts no writes: {message}") from None
            self._reject_unsupported_mode()
            raise UserError(f"{server} rejected a command: {message}") from None

    def _reject_unsupported_mode(self) -> None:
        """Raise InvalidInputError if the server is a Sentinel or a Cluster node."""
        pool = self._client.connection_pool
        # Both reject SELECT, so the query needs a connection to database 0.
        options: dict[str, Any] = pool.connection_kwargs | {"db": 0}
        try:
            with Redis.from_pool(ConnectionPool(pool.connection_class, **options)) as client:
                info = client.info()
        except exceptions.RedisError:
            return
        if "sentinel_masters" in info:
            address = (
                info.get("master0", {}).get("address") if info["sentinel_masters"] == 1 else ""
            )
            raise InvalidInputError(
                f"REDIS_URL names a Redis Sentinel at {self.address}, which stores no data;"
                f" set it to the primary server{f', now at {address}' if address else ''}"
            ) from None
        if info.get("cluster_enabled"):
            raise InvalidInputError(
                f"REDIS_URL names a Redis Cluster node at {self.address}, but a crawl needs all"
                " its keys on one server; set it to a standalone server (cluster-enabled no)"
            ) from None

    def close(self) -> None:
        self._client.close()
        self._client.connection_pool.disconnect()
