"""One HTTP/1.1 connection, whose responses are parsed by llhttp."""

import asyncio
from typing import cast

from httptools import (
    HttpParserCallbackError,
    HttpParserError,
    HttpParserUpgrade,
    HttpResponseParser,
)

from searchengine.fetch.framing import MAX_HEAD_BYTES, ResponseFramer
from searchengine.fetch.transfer import MalformedResponseError, Transfer
from searchengine.reasons import check_size
from searchengine.system import clock

_MAX_HEADER_COUNT = 1000
_MAX_HEADER_BYTES = 32 << 10
# The socket is not read while so much of a body waits for `read_body`.
_MAX_BUFFERED_BYTES = 256 << 10


class ResponseParser:
    """Parses one response into the fields of `transfer`. Its `on_*` methods are called by llhttp.

    A response `is_complete` at its end, and as soon as its body exceeds the transfer's size limit.
    """

    def __init__(self, transfer: Transfer) -> None:
        self._transfer = transfer
        self._framer = ResponseFramer(has_body=transfer.method not in ("HEAD", "CONNECT"))
        self._parser = HttpResponseParser(self)
        self._parser.set_dangerous_leniencies(
            lenient_headers=True,
            lenient_optional_cr_before_lf=True,
            lenient_spaces_after_chunk_size=True,
        )
        self._headers: list[tuple[bytes, bytes]] = []
        self._chunks: list[bytes] = []
        # The number of bytes received since the last part of the body, or since the start.
        self._framing_bytes = 0
        self._is_keep_alive = False
        self.body_size = 0
        self.is_complete = False

    @property
    def allows_reuse(self) -> bool:
        """Whether the response has ended unambiguously, and the server accepts another request."""
        return self.is_complete and self._is_keep_alive and not self._framer.is_ambiguous

    def feed_data(self, data: bytes) -> None:
        """Parse `data`. Raises MalformedResponseError, or the error of the transfer's `on_head`."""
        self._framing_bytes += len(data)
        try:
            self._parser.feed_data(self._framer.feed_data(data))
        except (HttpParserError, HttpParserUpgrade) as error:
            self._is_keep_alive = False
            if self.is_complete:
                return
            is_callback_error = isinstance(error, HttpParserCallbackError)
            cause = error.__context__ if is_callback_error else None
            raise cause or MalformedResponseError(str(error)) from None
        if self._framer.is_truncated:
            raise MalformedResponseError("the page is longer than its Content-Length")
        if self._framing_bytes > MAX_HEAD_BYTES and not self.is_complete:
            raise MalformedResponseError(f"the headers exceed {MAX_HEAD_BYTES} bytes")

    def feed_eof(self) -> None:
        """End a body that has no declared length. Raises ConnectionError if it is incomplete."""
        transfer = self._transfer
        has_length = self._framer.is_chunked or b"Content-Length" in transfer.header_values
        if not self.is_complete and (has_length or not transfer.status):
            raise ConnectionResetError
        self.is_complete = True

    def take_body(self) -> bytes:
        """Return the part of the body that has arrived since the last call."""
        body = b"".join(self._chunks)
        self._chunks.clear()
        return body

    def close(self) -> None:
        """Break the reference cycle with llhttp, which would retain the transfer and its body."""
        del self._parser

    def on_message_begin(self) -> None:
        if self.is_complete:
            raise MalformedResponseError("a second response follows the first")

    def on_status(self, reason_phrase: bytes) -> None:
        self._transfer.reason_phrase += reason_phrase.decode(errors="surrogateescape")

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self._transfer.status:  # Otherwise it is a trailer.
            if len(self._headers) == _MAX_HEADER_COUNT or len(value) > _MAX_HEADER_BYTES:
                raise MalformedResponseError("it has too many headers, or one is too long")
            self._headers.append((name, value.rstrip(b" \t")))

    def on_headers_complete(self) -> None:
        transfer = self._transfer
        transfer.first_byte_at = transfer.last_progress_at = clock.now()
        transfer.status = self._parser.get_status_code()
        transfer.protocol = "HTTP/" + self._parser.get_http_version()
        transfer.transfer_codings = self._framer.transfer_codings
        transfer.set_response_headers(self._headers)
        transfer.content_codings = ",".join(transfer.get_response_header(b"Content-Encoding"))
        self._is_keep_alive = self._parser.should_keep_alive()
        transfer.on_head(transfer)  # This may change `max_bytes` and `truncate`.
        if not self._framer.has_body:
            self.is_complete = True
        elif not transfer.truncate and (lengths := transfer.header_values.get(b"Content-Length")):
            check_size(int(lengths[0]), transfer.size_limit)

    def on_body(self, chunk: bytes) -> None:
        self._chunks.append(chunk)
        self._framing_bytes = 0
        self._transfer.last_progress_at = clock.now()
        self.body_size += len(chunk)
        if self.body_size > self._transfer.size_limit:
            self._is_keep_alive = False
            self.is_complete = True

    def on_message_complete(self) -> None:
        self.is_complete = True


class HttpConnection(asyncio.Protocol):
    """Sends one request at a time: `send_request`, then `read_body`, then `end_request`.

    The reader is woken once for each `_MAX_BUFFERED_BYTES`, so most responses take one wake-up.
    """

    transport: asyncio.Transport

    def __init__(self) -> None:
        self.peer_address = ""
        self.ssl_object: object = None
        self.request_count = 0
        self._parser: ResponseParser | None = None
        # The first bytes that the server sent without a request, such as a mail server's greeting.
        self._early_data = b""
        self._error: Exception | None = None
        self._waiter: asyncio.Future[None] | None = None
        self._read_size = 0
        self._is_paused = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.peer_address = (transport.get_extra_info("peername") or [""])[0]
        self.ssl_object = transport.get_extra_info("ssl_object")

    def send_request(self, transfer: Transfer, request: bytes) -> None:
        """Write the serialized `request`, and start to parse its response into `transfer`."""
        self._parser = ResponseParser(transfer)
        self._read_size = 0
        self.request_count += 1
        if self._early_data:
            self.data_received(self._early_data)
            self._early_data = b""
        if self.transport.is_closing():
            self.connection_lost(None)
        else:
            self.transport.write(request)

    async def read_body(self) -> tuple[bytes, bool]:
        """Return the next part of the body, and whether it is the last."""
        parser = self._parser
        assert parser
        if not (parser.is_complete or self._error):
            self._waiter = asyncio.get_running_loop().create_future()
            self._resume_reading()
            await self._waiter
        if self._error:
            raise self._error
        self._read_size = parser.body_size
        return parser.take_body(), parser.is_complete

    def end_request(self) -> bool:
        """Discard the state of the response, and return whether another request may be sent."""
        parser, self._parser = self._parser, None
        error, self._error = self._error, None
        if not parser:
            return False
        parser.close()
        if error or not parser.allows_reuse or self.transport.is_closing():
            return False
        self._resume_reading()
        # A server may respond before it has read the whole request.
        return not self.transport.get_write_buffer_size()

    def data_received(self, data: bytes) -> None:
        parser = self._parser
        if not parser:
            # These bytes would be taken for the next response, so no request may follow them.
            self._early_data = self._early_data or data
            self.transport.close()
        elif not self._error:
            try:
                parser.feed_data(data)
            except Exception as error:
                self._error = error
            if parser.is_complete or self._error:
                self._wake_reader()
            elif parser.body_size - self._read_size >= _MAX_BUFFERED_BYTES and not self._is_paused:
                self._is_paused = True
                self.transport.pause_reading()
                self._wake_reader()

    def connection_lost(self, error: Exception | None) -> None:
        if self._parser and not self._error:
            try:
                self._parser.feed_eof()
            except ConnectionError as eof_error:
                self._error = eof_error
            self._wake_reader()

    def _resume_reading(self) -> None:
        if self._is_paused:
            self._is_paused = False
            self.transport.resume_reading()

    def _wake_reader(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)
