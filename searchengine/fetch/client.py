"""An HTTP/1.1 client with the address guard and limits on size, time and connections."""

import asyncio
from collections.abc import Hashable
from contextlib import suppress
from ssl import SSLContext, SSLObject
from tempfile import TemporaryFile
from typing import IO

from searchengine.fetch.connection import HttpConnection
from searchengine.fetch.connector import ConnectionPool, Connector
from searchengine.fetch.decompression import GZIP_MAGIC, decompress_body
from searchengine.fetch.serialization import serialize_request
from searchengine.fetch.tls import create_tls_context, save_tls_session
from searchengine.fetch.transfer import Transfer, classify_transfer_error
from searchengine.reasons import FetchError, check_size
from searchengine.system import clock
from searchengine.system.cache import GenerationalCache
from searchengine.urls.normalization import get_origin

# For each size, the number of bodies that may exceed it at once. A body that exceeds the first size
# is spooled to a file.
LARGE_BODY_LIMITS = {1 << 20: 48, 4 << 20: 6}
_TRANSFER_ERRORS = (OSError, ValueError)
_MAX_TOLERATED_DROPS = 1
_PRECONNECT_TIMEOUT_SECONDS = 3


class HttpClient:
    """Sends each request once: an immediate retry would violate the host's delay."""

    def __init__(self, connector: Connector, pool: ConnectionPool, tls_context: SSLContext) -> None:
        self._connector = connector
        self._pool = pool
        self._tls_context = tls_context
        # How often each origin has dropped a request on a reused connection.
        self._drop_counts: GenerationalCache[Hashable, int] = GenerationalCache(4096)
        # By origin, the tasks that open a connection ahead of its request.
        self._preconnections: dict[Hashable, asyncio.Task[None]] = {}
        self._size_tiers = [
            (size, asyncio.Semaphore(count)) for size, count in LARGE_BODY_LIMITS.items()
        ]

    async def fetch_response(self, transfer: Transfer) -> None:
        """Send the request of `transfer` and fill in its response, or raise FetchError.

        The body is left in `raw_body`, for `decode_response_body`.
        """
        transfer.started_at = clock.now()
        key = _get_connection_key(transfer)
        try:
            async with asyncio.timeout(transfer.timeout):
                await self._send_and_receive(transfer, key)
        except _TRANSFER_ERRORS as error:
            if transfer.is_connection_reused and not transfer.first_byte_at:
                self._drop_counts.put(key, (self._drop_counts.get(key, 1) or 0) + 1, 1)
            if _needs_body(transfer):
                raise classify_transfer_error(error, transfer) from None
            transfer.truncation_reason = "disconnect"
        finally:
            transfer.ended_at = clock.now()

    async def fetch_certificate(self, transfer: Transfer) -> bytes:
        """Return the unverified certificate of the server of `transfer`, or no bytes on failure."""
        with suppress(FetchError, *_TRANSFER_ERRORS):
            async with asyncio.timeout(transfer.timeout):
                context = create_tls_context(verify=False)
                connection = await self._connector.open_connection(transfer, context)
            connection.transport.close()
            if isinstance(connection.ssl_object, SSLObject):
                return connection.ssl_object.getpeercert(binary_form=True) or b""
        return b""

    def start_preconnection(self, origin: str) -> None:
        """Open a direct connection to `origin` for its next request, unless one is idle."""
        is_needed = not (origin in self._preconnections or self._pool.has_connection(origin))
        if is_needed and self._may_keep_alive(origin):
            self._preconnections[origin] = asyncio.create_task(self._open_idle_connection(origin))

    async def _open_idle_connection(self, origin: str) -> None:
        transfer = Transfer(url=origin + "/", timeout=_PRECONNECT_TIMEOUT_SECONDS)
        try:
            # After a failure, the request makes its own attempt and reports the error.
            with suppress(FetchError, *_TRANSFER_ERRORS):
                async with asyncio.timeout(transfer.timeout):
                    connection = await self._connector.open_connection(transfer, self._tls_context)
                self._pool.add_connection(origin, connection)
        finally:
            del self._preconnections[origin]

    def _may_keep_alive(self, key: Hashable) -> bool:
        drops = self._drop_counts
        if drops.current_generation and (drops.get(key, 1) or 0) > _MAX_TOLERATED_DROPS:
            return False
        return not self._pool.is_full

    async def _send_and_receive(self, transfer: Transfer, key: Hashable) -> None:
        if preconnection := self._preconnections.get(key):
            await asyncio.shield(preconnection)
        connection = self._pool.take_connection(key)
        try:
            transfer.keep_alive = self._may_keep_alive(key)
            request = serialize_request(transfer)
            transfer.is_connection_reused = connection is not None
            if not connection:
                connection = await self._connector.open_connection(transfer, self._tls_context)
            transfer.peer_address = connection.peer_address
            transfer.on_send()
            transfer.sent_at = clock.now()
            connection.send_request(transfer, request)
            body, is_last = await connection.read_body()
            if is_last:
                _apply_size_limit(transfer, len(body))
                transfer.raw_body = body
            else:
                transfer.raw_body = await self._receive_large_body(connection, transfer, body)
        finally:
            if connection:
                self._release_connection(connection, transfer, key)

    def _release_connection(
        self, connection: HttpConnection, transfer: Transfer, key: Hashable
    ) -> None:
        if transfer.status and connection.request_count == 1:
            save_tls_session(connection.ssl_object)
        if connection.end_request() and transfer.keep_alive:
            self._pool.add_connection(key, connection)
        else:
            connection.transport.close()

    async def _receive_large_body(
        self, connection: HttpConnection, transfer: Transfer, first_chunk: bytes
    ) -> bytes | IO[bytes]:
        chunks = [first_chunk]
        size = len(first_chunk)
        file: IO[bytes] | None = None
        tier_index = 0
        is_last = False
        try:
            while not is_last:
                chunk, is_last = await connection.read_body()
                chunks.append(chunk)
                size += len(chunk)
                if tier_index < len(self._size_tiers) and size > self._size_tiers[tier_index][0]:
                    # A timeout during this wait counts as a stall, and is therefore retried.
                    transfer.last_progress_at = 0
                    await self._size_tiers[tier_index][1].acquire()
                    transfer.last_progress_at = clock.now()
                    tier_index += 1
                    file = file or TemporaryFile()  # noqa: SIM115
                if file:
                    file.writelines(chunks)
                    chunks.clear()
            _apply_size_limit(transfer, size)
            return file or b"".join(chunks)
        except BaseException:
            if file:
                file.close()
            raise
        finally:
            chunks.clear()
            for _, semaphore in self._size_tiers[:tier_index]:
                semaphore.release()

    def close(self) -> None:
        self._pool.close()
        for task in self._preconnections.values():
            task.cancel()


def _get_connection_key(transfer: Transfer) -> Hashable:
    """Return a value that is equal for the transfers that may share a connection."""
    origin = get_origin(transfer.url)
    if not transfer.proxy:
        return origin
    return origin, transfer.proxy, *(transfer.proxy_headers or {}).values()


def _needs_body(transfer: Transfer) -> bool:
    """Return whether a broken body fails `transfer`. A redirect or error needs only its headers."""
    return transfer.status < 300


def _apply_size_limit(transfer: Transfer, size: int) -> None:
    if not transfer.truncate:
        check_size(size, transfer.size_limit)
    elif size > transfer.size_limit:
        transfer.truncation_reason = "length"


def decode_response_body(transfer: Transfer, *, keep_entity: bool = False) -> None:
    """Decode the `raw_body` of `transfer` into its `response_body`, or raise FetchError.

    With `keep_entity`, `raw_body` becomes the entity body, which has its content codings but no
    transfer codings. Otherwise it is released.
    """
    limit = transfer.size_limit
    body, transfer.raw_body = transfer.raw_body, b""
    try:
        if not isinstance(body, bytes):
            with body as file:
                file.seek(0)
                body = file.read()
        if body and transfer.transfer_codings:
            body = decompress_body(
                body, transfer.transfer_codings, limit, partial=len(body) > limit
            )
            transfer.transfer_codings = ""
            _apply_size_limit(transfer, len(body))
        if keep_entity:
            transfer.raw_body = body
        if body and transfer.content_codings:
            body = decompress_body(body, transfer.content_codings, limit, partial=len(body) > limit)
            # Some servers compress twice, but declare the coding once.
            if body.startswith(GZIP_MAGIC) and "html" in transfer.content_type:
                body = decompress_body(body, "gzip", limit)
        if not transfer.truncate:
            check_size(len(body), limit)
        transfer.response_body = body[:limit]
    except FetchError:
        if _needs_body(transfer):
            raise
    finally:
        del body  # Otherwise an exception's traceback would retain it until the next collection.
