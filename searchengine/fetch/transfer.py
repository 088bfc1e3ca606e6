"""The data of one HTTP request and its response, and the classification of its errors."""

import os
import ssl
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import IO, Literal

from searchengine.reasons import ErrorKind, FetchError
from searchengine.system import clock

_UNLIMITED_BYTES = 1 << 40
# OpenSSL's X509_V_ERR_UNABLE_TO_GET_ISSUER_CERT_LOCALLY and UNABLE_TO_VERIFY_LEAF_SIGNATURE.
_MISSING_ISSUER_CODES = (20, 21)


class MalformedResponseError(ValueError):
    """The server's bytes are not a valid HTTP response."""


@dataclass(slots=True, kw_only=True)
class Transfer:
    """A request, followed by the response and the timestamps that the client fills in."""

    url: str
    # The URL to send, if it differs: `url` with its placeholders replaced by tokens.
    wire_url: str = ""
    headers: Sequence[tuple[str, str]] = ()
    method: str = "GET"
    request_body: bytes = b""
    proxy: str | None = None
    proxy_headers: Mapping[str, str] | None = None
    timeout: float
    # A larger body is an error or, with `truncate`, is truncated. 0 means no limit.
    max_bytes: int = 0
    truncate: bool = False
    # Called just before the request is written. It may raise to cancel the request.
    on_send: Callable[[], None] = lambda: None
    # Called once the response's headers are set. It may raise to drop the body.
    on_head: Callable[[Transfer], None] = lambda transfer: None

    sent_headers: Sequence[tuple[str, str]] = ()
    status: int = 0
    reason_phrase: str = ""
    # `set_response_headers` sets both: the headers as received, and by name in title case.
    response_headers: Sequence[tuple[bytes, bytes]] = ()
    header_values: dict[bytes, list[bytes]] = field(default_factory=dict)
    # The undecoded body, in a file if it is large.
    raw_body: bytes | IO[bytes] = b""
    # Why `raw_body` is incomplete, as a value of the WARC-Truncated header.
    truncation_reason: Literal["", "length", "disconnect"] = ""
    content_codings: str = ""
    # The transfer codings of `raw_body`, separated by commas, except chunked.
    transfer_codings: str = ""
    content_type: str = ""
    response_body: bytes = b""
    protocol: str = ""
    # The remote IP address, which is the proxy's if there is one.
    peer_address: str = ""
    started_at: float = 0
    sent_at: float = 0
    first_byte_at: float = 0
    last_progress_at: float = 0
    ended_at: float = 0
    keep_alive: bool = True
    is_connection_reused: bool = False
    # Whether verification failed because the issuer's certificate is missing.
    is_issuer_missing: bool = False

    @property
    def size_limit(self) -> int:
        return self.max_bytes or _UNLIMITED_BYTES

    def set_response_headers(self, headers: Sequence[tuple[bytes, bytes]]) -> None:
        header_values: dict[bytes, list[bytes]] = {}
        for name, value in headers:
            header_values.setdefault(name.title(), []).append(value)
        self.response_headers = headers
        self.header_values = header_values

    def get_response_header(self, name: bytes) -> list[str]:
        """Return the decoded values of the response header `name`, which is in title case."""
        values = self.header_values.get(name)
        return [value.decode(errors="surrogateescape") for value in values] if values else []

    def update_counters(self, counters: Counter[str]) -> None:
        connected_at = self.sent_at or self.ended_at
        counters["micros/connect"] += int((connected_at - self.started_at) * 1e6)
        if self.sent_at:
            counters["requests"] += 1
            wait_seconds = (self.first_byte_at or self.ended_at) - self.sent_at
            counters["micros/wait"] += int(wait_seconds * 1e6)
        if self.first_byte_at:
            counters["micros/read"] += int((self.ended_at - self.first_byte_at) * 1e6)
            counters[f"status/{self.status}"] += 1
            counters["bytes"] += len(self.response_body)


def classify_transfer_error(error: Exception, transfer: Transfer) -> FetchError:
    is_timeout = isinstance(error, TimeoutError)
    if transfer.first_byte_at:
        if not is_timeout:
            return FetchError(
                ErrorKind.TRANSIENT, "broken body", "the body is truncated or malformed"
            )
        # A body that was still arriving would time out again, but a stalled one might not.
        is_progressing = clock.now() - transfer.last_progress_at < transfer.timeout / 2
        kind = ErrorKind.PERMANENT if is_progressing else ErrorKind.NO_RESPONSE
        return FetchError(kind, "timeout", f"incomplete body after {transfer.timeout:g} s")
    if transfer.sent_at:
        if is_timeout:
            return FetchError(
                ErrorKind.NO_RESPONSE, "timeout", f"no response in {transfer.timeout:g} s"
            )
        if isinstance(error, MalformedResponseError):
            return FetchError(ErrorKind.TRANSIENT, "not HTTP", str(error))
        return FetchError(
            ErrorKind.NO_RESPONSE, "connection lost", "the server disconnected without a response"
        )
    transfer.is_issuer_missing = getattr(error, "verify_code", 0) in _MISSING_ISSUER_CODES
    return _classify_connection_error(error, is_proxied=bool(transfer.proxy))


def _classify_connection_error(error: Exception, *, is_proxied: bool) -> FetchError:
    if isinstance(error, ssl.SSLCertVerificationError):
        return FetchError(ErrorKind.REJECTED, "certificate", error.verify_message)
    if isinstance(error, ssl.SSLError):
        return FetchError(ErrorKind.UNREACHABLE, "tls", str(error))
    if isinstance(error, MalformedResponseError):
        return FetchError(ErrorKind.UNREACHABLE, "proxy", "its response to CONNECT is not HTTP")
    if isinstance(error, ValueError):
        return FetchError(ErrorKind.PERMANENT, "bad request", type(error).__name__)
    errno = getattr(error, "errno", None)
    detail = "timed out" if isinstance(error, TimeoutError) else type(error).__name__
    return FetchError(
        ErrorKind.UNREACHABLE,
        "proxy" if is_proxied and errno else "connect",
        os.strerror(errno) if errno else detail,
    )
