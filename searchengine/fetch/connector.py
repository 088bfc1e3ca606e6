"""Opens TCP and TLS connections, directly or through a proxy, and keeps the idle ones."""

import asyncio
import socket
from collections.abc import Hashable
from functools import partial
from ssl import SSLContext
from typing import Any, cast

import aiohappyeyeballs
from aiohappyeyeballs import AddrInfoType

from searchengine.fetch.connection import HttpConnection
from searchengine.fetch.resolver import GuardedResolver
from searchengine.fetch.serialization import serialize_tunnel_request
from searchengine.fetch.transfer import Transfer
from searchengine.reasons import ErrorKind, FetchError
from searchengine.urls.normalization import (
    WEB_SCHEMES,
    get_host,
    get_port,
    resolve_url,
    strip_credentials,
)

_CONNECT_TIMEOUT_SECONDS = 10
# How long an attempt runs alone before the next address is tried as well (RFC 8305).
_ATTEMPT_DELAY_SECONDS = 0.25


class Connector:
    """Connects only to the addresses that `resolver` returns, from `bind_address` if it is set."""

    def __init__(self, resolver: GuardedResolver, bind_address: tuple[str, int] | None) -> None:
        self._resolver = resolver
        self._local_addresses = aiohappyeyeballs.addr_to_addr_infos(bind_address)

    async def open_connection(self, transfer: Transfer, tls_context: SSLContext) -> HttpConnection:
        """Return a connection that is ready for the request of `transfer`."""
        url = transfer.url
        if not transfer.proxy:
            addresses = await self._resolver.resolve_allowed_addresses(get_host(url), get_port(url))
            return await self._connect_to_server(url, addresses, tls_context)
        await self._resolver.check_proxied_host(url)
        proxy_url = strip_credentials(resolve_url(transfer.proxy))
        if not proxy_url.startswith(WEB_SCHEMES):
            raise ValueError("a proxy's scheme must be http or https")
        addresses = await self._resolver.resolve_proxy_addresses(get_host(proxy_url))
        connection = await self._connect_to_server(proxy_url, addresses, tls_context)
        if url.startswith("https:"):
            try:
                await _open_tunnel(connection, transfer, tls_context)
            except BaseException:
                connection.transport.close()
                raise
        return connection

    async def _connect_to_server(
        self, url: str, addresses: list[str], tls_context: SSLContext
    ) -> HttpConnection:
        """Connect to the server of `url`. After a failure, retry without the first addresses."""
        port = get_port(url)
        candidates = [_make_address_info(address, port) for address in addresses]
        create_connection = partial(asyncio.get_running_loop().create_connection, HttpConnection)
        if url.startswith("https:"):
            create_connection = partial(
                create_connection, ssl=tls_context, server_hostname=_get_server_name(url)
            )
        while True:
            try:
                async with asyncio.timeout(_CONNECT_TIMEOUT_SECONDS):
                    _, connection = await create_connection(**await self._get_endpoint(candidates))
                    return cast(HttpConnection, connection)
            except OSError:
                aiohappyeyeballs.pop_addr_infos_interleave(candidates)
                if not candidates:
                    raise

    async def _get_endpoint(self, candidates: list[AddrInfoType]) -> dict[str, Any]:
        """Return the arguments of `create_connection` for the first of `candidates` to accept."""
        if len(candidates) == 1 and not self._local_addresses:
            # The event loop connects by itself at less cost than through a Python socket.
            address, port = candidates[0][4][:2]
            return {"host": address, "port": port}
        tcp_socket = await aiohappyeyeballs.start_connection(
            candidates,
            local_addr_infos=self._local_addresses,
            happy_eyeballs_delay=_ATTEMPT_DELAY_SECONDS,
        )
        return {"sock": tcp_socket}


def _make_address_info(address: str, port: int) -> AddrInfoType:
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    return family, socket.SOCK_STREAM, socket.IPPROTO_TCP, "", (address, port)


def _get_server_name(url: str) -> str:
    return get_host(url).strip("[]")


async def _open_tunnel(
    connection: HttpConnection, transfer: Transfer, tls_context: SSLContext
) -> None:
    """Turn `connection`, which is to the proxy of `transfer`, into TLS with its server."""
    assert transfer.proxy
    tunnel = Transfer(url=transfer.url, method="CONNECT", timeout=transfer.timeout)
    try:
        connection.send_request(tunnel, serialize_tunnel_request(transfer, transfer.proxy))
        await connection.read_body()
    finally:
        connection.end_request()
    if tunnel.status != 200:
        raise FetchError(ErrorKind.UNREACHABLE, "proxy", f"it returned HTTP {tunnel.status}")
    transport = await asyncio.get_running_loop().start_tls(
        connection.transport, connection, tls_context, server_hostname=_get_server_name(tunnel.url)
    )
    if transport is None:
        raise ConnectionResetError
    connection.connection_made(transport)


class ConnectionPool:
    """Holds up to `max_count` idle connections, each for at most `idle_seconds`."""

    def __init__(self, max_count: int, idle_seconds: float) -> None:
        self._free_count = max_count if idle_seconds else 0
        self._idle_seconds = idle_seconds
        # By key, the connections, each with the timer that closes it.
        self._timers: dict[Hashable, dict[HttpConnection, asyncio.TimerHandle]] = {}

    @property
    def is_full(self) -> bool:
        return self._free_count <= 0

    def has_connection(self, key: Hashable) -> bool:
        return any(not each.transport.is_closing() for each in self._timers.get(key, ()))

    def add_connection(self, key: Hashable, connection: HttpConnection) -> None:
        """Keep `connection` for the next request with `key`, or close it if the pool is full."""
        if self.is_full:
            connection.transport.close()
            return
        self._free_count -= 1
        self._timers.setdefault(key, {})[connection] = asyncio.get_running_loop().call_later(
            self._idle_seconds, self._close_connection, key, connection
        )

    def take_connection(self, key: Hashable) -> HttpConnection | None:
        """Remove and return the last connection for `key` that is still open, if there is one."""
        while timers := self._timers.get(key):
            connection = next(reversed(timers))
            self._remove_connection(key, connection)
            if not connection.transport.is_closing():
                return connection
        return None

    def _remove_connection(self, key: Hashable, connection: HttpConnection) -> None:
        self._free_count += 1
        timers = self._timers[key]
        timers.pop(connection).cancel()
        if not timers:
            del self._timers[key]

    def _close_connection(self, key: Hashable, connection: HttpConnection) -> None:
        self._remove_connection(key, connection)
        connection.transport.close()

    def close(self) -> None:
        """Close the idle connections, and accept no others."""
        for key in list(self._timers):
            while connection := self.take_connection(key):
                connection.transport.abort()
        self._free_count = 0
