"""Build the rows of a text export, and write them as JSON Lines.

There is one row for each document, and one for each removed URL.
"""

import re
from collections.abc import Callable, Iterator
from compression import zstd
from contextlib import closing
from itertools import chain, islice, repeat
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, BinaryIO

import orjson
from isal import igzip

from searchengine.export.source import ExportSource
from searchengine.extract.text import Article
from searchengine.store.extractor import Extractor
from searchengine.system.clock import format_iso_time
from searchengine.system.key_map import KeyMap
from searchengine.system.process_pool import ProcessPool, get_default_process_count, iter_batches

Row = dict[str, Any]

_CATALOG_COLUMNS = ("id", "url", "aliases", "fetched", "noarchive")
_ARTICLE_COLUMNS = KeyMap(
    Article,
    title="title",
    text="text",
    markdown="markdown",
    language="language",
    published="published",
    author="author",
    description="description",
    media_type="media_type",
    truncated="truncated",
)
# Fewer batches than this are extracted in about the time that worker processes take to start.
_MIN_BATCHES_FOR_WORKERS = 8
# JSON allows C1 control characters unescaped, but a terminal would interpret them.
_C1_CONTROL_PATTERN = re.compile(rb"\xc2[\x80-\x9f]")


def get_column_names(source: ExportSource) -> list[str]:
    change = ["change"] if source.delta else []
    return [*change, *_CATALOG_COLUMNS, "cursor", *_ARTICLE_COLUMNS.keys.values(), "robots"]


def iter_encoded_batches[T](source: ExportSource, encode: Callable[[list[Row]], T]) -> Iterator[T]:
    """Yield the result of `encode` for each batch of the rows of `source`, in order.

    In a large export, worker processes extract the text and call `encode`.
    """
    jobs = iter_batches(_iter_unextracted_rows(source), lambda job: len(job[1] or b""))
    first_jobs = list(islice(jobs, _MIN_BATCHES_FOR_WORKERS))
    with (
        TemporaryDirectory(prefix="searchengine-") as directory,
        closing(ProcessPool(get_default_process_count())) as workers,
    ):
        extractor = source.corpus.create_extractor(str(Path(directory, "scratch.sqlite")))
        is_small = len(first_jobs) < _MIN_BATCHES_FOR_WORKERS
        results = workers.map_jobs(
            _extract_batch, chain(first_jobs, jobs), extractor, encode, in_process=is_small
        )
        for batch, truncated_urls in results:
            for url in truncated_urls:
                source.on_truncated(url)
            yield batch


def _iter_unextracted_rows(source: ExportSource) -> Iterator[tuple[Row, bytes | None]]:
    """Yield each row without its extracted fields, with the body to extract them from, if any."""
    empty_row = dict.fromkeys(get_column_names(source))
    # Only the first row carries the cursor.
    cursors = chain([source.cursor], repeat(None))
    for document, (url, *aliases) in source.iter_documents():
        row: Row = empty_row | {
            "id": document.id,
            "url": url,
            "aliases": aliases,
            "fetched": format_iso_time(document.fetched),
            "noarchive": document.noarchive,
            "cursor": next(cursors),
            "robots": ", ".join(document.robots) or None,
        }
        if source.delta:
            row["change"] = "added" if source.delta.is_new_url(url) else "changed"
        yield row, document.body
    for page in source.iter_removed_pages():
        row = empty_row | {
            "change": "removed",
            "url": page.url,
            "aliases": [],
            "fetched": format_iso_time(page.checked_at),
            "cursor": next(cursors),
        }
        yield row, None


def _extract_batch[T](
    batch: list[tuple[Row, bytes | None]], extractor: Extractor, encode: Callable[[list[Row]], T]
) -> tuple[T, list[str]]:
    """Add each page's fields to its row. Return the encoded rows and the truncated pages' URLs."""
    for row, body in batch:
        if body is not None:
            row |= _ARTICLE_COLUMNS.encode(extractor.extract_page(body, row["url"]).build_article())
    rows = [row for row, _ in batch]
    return encode(rows), [row["url"] for row in rows if row["truncated"]]


def write_jsonl(source: ExportSource, file: BinaryIO) -> None:
    file.writelines(iter_encoded_batches(source, _encode_lines))


def write_jsonl_gzip(source: ExportSource, file: BinaryIO) -> None:
    with igzip.IGzipFile("", "wb", fileobj=file, mtime=0) as output:  # type: ignore[no-untyped-call]
        output.writelines(iter_encoded_batches(source, _encode_lines))


def write_jsonl_zstd(source: ExportSource, file: BinaryIO) -> None:
    with zstd.ZstdFile(file, "wb") as output:
        output.write(b"")  # Otherwise a file with no rows would have no frame.
        output.writelines(iter_encoded_batches(source, _encode_lines))


def _encode_lines(rows: list[Row]) -> bytes:
    lines = b"".join(orjson.dumps(row, option=orjson.OPT_APPEND_NEWLINE) for row in rows)
    return _C1_CONTROL_PATTERN.sub(lambda match: b"\\u%04x" % match[0][1], lines)
