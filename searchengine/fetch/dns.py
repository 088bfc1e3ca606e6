"""Asynchronous DNS for broad crawls, with a bounded cache and no thread pool to exhaust."""

import asyncio
import os
import socket
from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

import aiodns
import pycares

from searchengine.errors import InvalidInputError
from searchengine.reasons import ErrorKind, FetchError
from searchengine.system import clock
from searchengine.system.cache import put_bounded
from searchengine.urls.normalization import is_ip_literal

MIN_TTL_SECONDS = 60
MAX_TTL_SECONDS = 3600
FAILURE_TTL_SECONDS = 2
_MAX_NAMES_PER_RESOLVER = 5000
_ARES_FLAGS = pycares.ARES_FLAG_NOSEARCH | pycares.ARES_FLAG_EDNS


class DnsResult(NamedTuple):
    addresses: list[str]
    # The message to report if `addresses` is empty.
    error: str
    expires_at: float


class DnsClient:
    """Resolves host names with c-ares, and caches up to `cache_size` results and failures."""

    def __init__(self, *, cache_size: int, timeout: float, servers: Sequence[str] = ()) -> None:
        self._cache_size = cache_size
        self._timeout = timeout
        self._servers = servers or None
        self._closing_tasks: set[asyncio.Task[None]] = set()
        # Unlike a dict, an OrderedDict finds its oldest key in constant time after deletions.
        self._cache: OrderedDict[str, DnsResult] = OrderedDict()
        self._pending_lookups: dict[str, asyncio.Task[DnsResult]] = {}
        self.lookup_seconds = 0.0
        try:
            self._create_resolver()
        except ValueError, pycares.AresError:
            message = f"DNS_SERVERS must be IP addresses with optional ports, not {list(servers)}"
            raise InvalidInputError(message) from None

    def _create_resolver(self) -> None:
        self._resolver = aiodns.DNSResolver(
            self._servers, timeout=self._timeout / 3, tries=2, flags=_ARES_FLAGS
        )
        self._resolver_created_at = clock.now()
        self._queried_hosts: set[str] = set()

    def get_cached_result(self, host: str) -> DnsResult | None:
        if is_ip_literal(host):
            return DnsResult([host.strip("[]")], "", 0)
        result = self._cache.get(host)
        return result if result and result.expires_at > clock.now() else None

    def start_lookup(self, host: str) -> asyncio.Task[DnsResult]:
        """Return a task that looks up `host`, bypassing the cache. Concurrent callers share it."""
        if host not in self._pending_lookups:
            self._pending_lookups[host] = asyncio.create_task(self._query_and_cache(host))
        return self._pending_lookups[host]

    async def resolve_host(self, host: str) -> DnsResult:
        return self.get_cached_result(host) or await asyncio.shield(self.start_lookup(host))

    async def resolve_addresses(self, host: str) -> list[str]:
        result = await self.resolve_host(host)
        if not result.addresses:
            raise FetchError(ErrorKind.UNREACHABLE, "dns", f"{host}: {result.error}")
        return result.addresses

    async def _query_and_cache(self, host: str) -> DnsResult:
        started_at = clock.now()
        try:
            result = await self._query_host(host)
        finally:
            del self._pending_lookups[host]
        self.lookup_seconds += clock.now() - started_at
        put_bounded(self._cache, host, result, self._cache_size)
        return result

    def _get_resolver(self, host: str) -> aiodns.DNSResolver:
        """Return a resolver whose internal cache has no stale entry for `host`.

        pycares can neither bound nor disable the c-ares cache. So the resolver is replaced once it
        has seen many names, and before it would serve an old result from that cache.
        """
        is_old = clock.now() - self._resolver_created_at >= FAILURE_TTL_SECONDS
        is_full = len(self._queried_hosts) >= _MAX_NAMES_PER_RESOLVER
        if is_full or (is_old and host in self._queried_hosts):
            task = asyncio.create_task(self._close_resolver_later(self._resolver))
            self._closing_tasks.add(task)
            task.add_done_callback(self._closing_tasks.discard)
            self._create_resolver()
        self._queried_hosts.add(host)
        return self._resolver

    async def _close_resolver_later(self, resolver: aiodns.DNSResolver) -> None:
        try:
            await asyncio.sleep(self._timeout)
        finally:
            await resolver.close()

    async def _query_host(self, host: str) -> DnsResult:
        try:
            async with asyncio.timeout(self._timeout):
                result = await self._get_resolver(host).getaddrinfo(host, type=socket.SOCK_STREAM)
        except (aiodns.error.DNSError, TimeoutError, ValueError) as error:
            message = str(error.args[-1]) if error.args else f"timed out after {self._timeout:g} s"
            return DnsResult([], message, clock.now() + FAILURE_TTL_SECONDS)
        addresses = dict.fromkeys(os.fsdecode(node.addr[0]) for node in result.nodes)
        ttl = min((node.ttl for node in result.nodes), default=0)
        expires_at = clock.now() + min(max(ttl, MIN_TTL_SECONDS), MAX_TTL_SECONDS)
        return DnsResult(list(addresses)[:8], "no address", expires_at)

    async def close(self) -> None:
        for task in [*self._pending_lookups.values(), *self._closing_tasks]:
            task.cancel()
        await self._resolver.close()
