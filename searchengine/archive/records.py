"""Convert a request and its response to WARC records, with credentials redacted."""

import re
import time
from base64 import b32encode
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from hashlib import sha1
from io import BytesIO
from typing import Any, NamedTuple

from isal import igzip
from warcio.recordloader import ArcWarcRecord
from warcio.statusandheaders import StatusAndHeaders
from warcio.warcwriter import WARCWriter

from searchengine import __version__
from searchengine.fetch.transfer import Transfer
from searchengine.system.clock import format_iso_time
from searchengine.urls.normalization import strip_credentials

WARCINFO_FIELDS = {"software": f"searchengine/{__version__}", "format": "WARC File Format 1.0"}
_SECRET_HEADER_PATTERN = re.compile(
    rb"cookie|authorization|authentication|(?:^|[-_])auth(?:$|[-_])|token|secret|passw|session"
    rb"|credential|csrf|xsrf|jwt|key$",
    re.IGNORECASE,
)
_ORIGINAL_HEADER_PREFIX = b"X-Crawler-"
WARC_FIELDS_MEDIA_TYPE = "application/warc-fields"
_NOT_MODIFIED_PROFILE = "http://netpreserve.org/warc/1.0/revisit/server-not-modified"


class GzipRecordEncoder:
    """Encodes each WARC record as a gzip member. It uses ISA-L, as warcio always uses level 9."""

    def __init__(self) -> None:
        self._buffer = BytesIO()
        self.writer = WARCWriter(self._buffer, gzip=False)

    def encode_record(self, record: ArcWarcRecord) -> bytes:
        self._buffer.seek(0)
        self._buffer.truncate()
        self.writer.write_record(record)
        return igzip.compress(self._buffer.getvalue(), 2, mtime=0)


@dataclass(slots=True)
class Capture:
    """One HTTP request and its response, to be archived."""

    transfer: Transfer
    # The names of the headers that were sent as credentials.
    secret_headers: Collection[str] = ()
    # Whether the request body must be omitted, as that of a login must.
    has_private_body: bool = False
    captured_at: float = field(default_factory=time.time)


class OriginalRecord(NamedTuple):
    """The latest record with the full body of a URL, to which its revisit records refer."""

    digest: str
    date: str
    record_id: str
    # The ETag of the latest response, or else its Last-Modified.
    validator: str


class _RedactedHeaders(StatusAndHeaders):  # type: ignore[misc]
    """An HTTP header block with its credentials redacted, and all other bytes unchanged.

    The base class would percent-encode the bytes of a header that are not ASCII.
    """

    def __init__(
        self,
        start_line: bytes,
        headers: Iterable[tuple[bytes, bytes]],
        secret_headers: Collection[str],
    ) -> None:
        super().__init__("", [("", "")])
        secret_names = {name.lower().encode() for name in secret_headers}
        lines = [start_line]
        for name, value in headers:
            if name.lower() == b"location":
                value = strip_credentials(value.decode("latin-1")).encode("latin-1")
            is_secret = name.lower() in secret_names or _SECRET_HEADER_PATTERN.search(name)
            lines.append(b"%s: %s" % (name, b"redacted" if is_secret else value))
        self._bytes = b"\r\n".join([*lines, b"\r\n"])

    def to_ascii_bytes(self, filter_func: object = None) -> bytes:
        return self._bytes


def build_warc_records(
    capture: Capture, original: OriginalRecord | None, writer: WARCWriter
) -> tuple[list[ArcWarcRecord], OriginalRecord | None]:
    """Return the WARC records of `capture`, and the URL's new original record, if it has one.

    A 304, or a page with the same body as `original`, becomes a revisit record that refers to it.
    """
    transfer = capture.transfer
    url = transfer.url
    common_fields = {"WARC-Date": format_iso_time(capture.captured_at)}
    response_fields: dict[str, Any] = dict(common_fields)
    if transfer.peer_address and not transfer.proxy:
        response_fields["WARC-IP-Address"] = transfer.peer_address
    if transfer.truncation_reason:
        response_fields["WARC-Truncated"] = transfer.truncation_reason
    status_line = f"{transfer.protocol} {transfer.status} {transfer.reason_phrase}"
    headers = _RedactedHeaders(
        status_line.encode(errors="surrogateescape"),
        _get_response_headers(transfer),
        capture.secret_headers,
    )
    body = transfer.raw_body
    assert isinstance(body, bytes)
    digest = "sha1:" + b32encode(sha1(body, usedforsecurity=False).digest()).decode()
    is_page = transfer.method == "GET" and transfer.status == 200 and not transfer.truncation_reason
    new_original = None
    metadata_payloads = []
    if original and (transfer.status == 304 or (is_page and digest == original.digest)):
        response_fields["WARC-Refers-To"] = original.record_id
        response = writer.create_revisit_record(
            url, original.digest, url, original.date, headers if is_page else None, response_fields
        )
        if not is_page:
            # A replay tool would pass a revisit's 304 to the browser, so its headers go into a
            # separate metadata record.
            response.rec_headers.replace_header("WARC-Profile", _NOT_MODIFIED_PROFILE)
            metadata_payloads = [b"status-line: " + headers.to_ascii_bytes().removesuffix(b"\r\n")]
        new_original = original._replace(validator=_get_validator(transfer) or original.validator)
    else:
        response_fields["WARC-Payload-Digest"] = digest
        response = _build_http_record(writer, url, "response", headers, body, response_fields)
        if is_page:
            new_original = OriginalRecord(
                digest=digest,
                date=common_fields["WARC-Date"],
                record_id=response.rec_headers.get_header("WARC-Record-ID"),
                validator=_get_validator(transfer),
            )
    common_fields["WARC-Concurrent-To"] = response.rec_headers.get_header("WARC-Record-ID")
    metadata_records = [
        writer.create_warc_record(
            url,
            "metadata",
            BytesIO(payload),
            len(payload),
            WARC_FIELDS_MEDIA_TYPE,
            {**common_fields},
        )
        for payload in metadata_payloads
    ]
    request = _build_request_record(capture, writer, {**common_fields})
    return [response, *metadata_records, request], new_original


def _get_validator(transfer: Transfer) -> str:
    headers = {name.lower(): value for name, value in transfer.response_headers}
    return (headers.get(b"etag") or headers.get(b"last-modified", b"")).decode("latin-1")


def _get_response_headers(transfer: Transfer) -> list[tuple[bytes, bytes]]:
    """Return the headers to write before the entity body, with Transfer-Encoding renamed.

    The payload digest must be that of the entity body (WARC 1.1, 5.9), but warcio verifies it over
    all bytes after the headers. Only a record without transfer codings satisfies both.
    """
    return [
        (_ORIGINAL_HEADER_PREFIX + name if name.lower() == b"transfer-encoding" else name, value)
        for name, value in transfer.response_headers
    ]


def _build_request_record(
    capture: Capture, writer: WARCWriter, fields: dict[str, str]
) -> ArcWarcRecord:
    transfer = capture.transfer
    target = transfer.url[transfer.url.index("/", len("https://")) :]
    request_line = f"{transfer.method} {target} HTTP/1.1".encode()
    headers = (
        (name.encode(), value.encode(errors="surrogateescape"))
        for name, value in transfer.sent_headers
    )
    body = b"" if capture.has_private_body else transfer.request_body
    if body != transfer.request_body:
        fields["WARC-Truncated"] = "unspecified"
    return _build_http_record(
        writer,
        transfer.url,
        "request",
        _RedactedHeaders(request_line, headers, capture.secret_headers),
        body,
        fields,
    )


def _build_http_record(
    writer: WARCWriter,
    url: str,
    record_type: str,
    http_headers: _RedactedHeaders,
    body: bytes,
    warc_headers: dict[str, str],
) -> ArcWarcRecord:
    return writer.create_warc_record(
        url,
        record_type,
        BytesIO(body),
        len(body),
        warc_headers_dict=warc_headers,
        http_headers=http_headers,
    )
