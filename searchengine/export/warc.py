"""Export pages as WARC `resource` records, since the corpus does not keep the raw responses."""

from collections.abc import Iterator
from io import BytesIO
from typing import BinaryIO

from warcio.recordloader import ArcWarcRecord
from warcio.warcwriter import WARCWriter

from searchengine.archive.records import WARC_FIELDS_MEDIA_TYPE, WARCINFO_FIELDS, GzipRecordEncoder
from searchengine.export.source import ExportSource
from searchengine.extract.dom import SMALL_BODY_BYTES
from searchengine.store import Document
from searchengine.system.clock import format_iso_time

_WARCINFO_FIELDS = WARCINFO_FIELDS | {
    "description": "Pages were converted to UTF-8 when they were stored, whatever their own"
    " markup declares. They are not the bytes that the server sent, and HTTP headers were not"
    " kept. Searchengine-Source-Charset names the charset that each page came in.",
}
_REMOVED_PAYLOAD = b"change: removed\r\n"


def write_warc(source: ExportSource, file: BinaryIO) -> None:
    encoder = GzipRecordEncoder()
    file.writelines(map(encoder.encode_record, _iter_records(source, encoder.writer)))


def _iter_records(source: ExportSource, writer: WARCWriter) -> Iterator[ArcWarcRecord]:
    yield writer.create_warcinfo_record(None, _WARCINFO_FIELDS | {"cursor": source.cursor})
    for doc, urls in source.iter_documents():
        # Extraction costs far more than writing the record, and a small body is never truncated.
        is_truncated = len(doc.body) > SMALL_BODY_BYTES and doc.truncated
        if is_truncated:
            source.on_truncated(urls[0])
        record = _build_resource_record(writer, doc, urls[0], is_truncated=is_truncated)
        yield record
        for alias in source.corpus.get_pages(urls[1:]).values() if urls[1:] else ():
            yield _build_revisit_record(writer, alias.url, alias.checked_at, record)
    for page in source.iter_removed_pages():
        yield writer.create_warc_record(
            page.url,
            "metadata",
            payload=BytesIO(_REMOVED_PAYLOAD),
            length=len(_REMOVED_PAYLOAD),
            warc_content_type=WARC_FIELDS_MEDIA_TYPE,
            warc_headers_dict={"WARC-Date": format_iso_time(page.checked_at)},
        )


def _build_resource_record(
    writer: WARCWriter, doc: Document, url: str, *, is_truncated: bool
) -> ArcWarcRecord:
    headers = {
        "WARC-Date": format_iso_time(doc.fetched),
        "Searchengine-Id": str(doc.id),
        "Searchengine-Source-Charset": doc.charset,
    }
    if doc.robots:
        headers["Searchengine-Robots"] = ", ".join(doc.robots)
    if is_truncated:
        # Not WARC-Truncated, which would say that the payload itself is incomplete.
        headers["Searchengine-Truncated"] = "true"
    return writer.create_warc_record(
        url,
        "resource",
        payload=BytesIO(doc.body),
        length=len(doc.body),
        warc_content_type="text/html; charset=utf-8",
        warc_headers_dict=headers,
    )


def _build_revisit_record(
    writer: WARCWriter, url: str, checked_at: float, original: ArcWarcRecord
) -> ArcWarcRecord:
    get_header = original.rec_headers.get_header
    return writer.create_revisit_record(
        url,
        get_header("WARC-Payload-Digest"),
        get_header("WARC-Target-URI"),
        get_header("WARC-Date"),
        warc_headers_dict={
            "WARC-Date": format_iso_time(checked_at),
            "WARC-Refers-To": get_header("WARC-Record-ID"),
        },
    )
