"""Parses stored records into the data that the index needs. This runs in worker processes."""

from collections.abc import Iterable
from contextlib import closing
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from searchengine.errors import Damaged, RecordCompactedError
from searchengine.extract.dom import normalize_text
from searchengine.extract.html_directives import (
    DATA_NOSNIPPET,
    read_html_directives,
    remove_nosnippet_content,
)
from searchengine.extract.isolated_scan import parse_stored_page
from searchengine.extract.page import ParseOptions
from searchengine.search.analysis.sketch import Sketch, compute_sketch
from searchengine.search.index.content import build_content, get_display_overrides
from searchengine.store.catalog import CATALOG_NAME, Catalog, DocRow
from searchengine.store.extractor import Extractor
from searchengine.store.shards import UrlDirectives

_MAX_ANCHOR_LENGTH = 150
_WITH_ANCHORS = ParseOptions(include_anchor_text=True)


class StoredRecord(NamedTuple):
    shard_directory: Path
    row: DocRow
    urls: list[str]
    url_directives: UrlDirectives


class ParsedRecord(NamedTuple):
    """The content, links and fingerprint of a record, as the state database stores them."""

    id: int
    urls: list[str]
    content: bytes
    # The URL hashes of all stored links.
    link_hashes: bytes
    # The URL hashes of the links that have anchor text, and one line of text for each.
    anchor_hashes: bytes
    anchor_texts: str
    sketch: Sketch | None
    band_keys: list[int]
    # The number of pages from which the site's template was detected.
    template_sample_size: int
    is_truncated: bool


def hash_urls(urls: Iterable[str]) -> bytes:
    return np.fromiter(map(xxh3_64_intdigest, map(str.encode, urls)), "<u8").tobytes()


def parse_records(
    records: list[StoredRecord], *, extractor: Extractor, summary_only: bool
) -> list[ParsedRecord | Damaged]:
    """Return the parsed form or the error of each of `records`, except any that was compacted."""
    results: list[ParsedRecord | Damaged] = []
    for directory, group in groupby(records, lambda record: record.shard_directory):
        with closing(Catalog(directory / CATALOG_NAME)) as catalog:
            for record in group:
                try:
                    results.append(_parse_record(catalog, record, extractor, summary_only))
                except RecordCompactedError:
                    continue
                except Damaged as error:
                    results.append(error)
    return results


def _parse_record(
    catalog: Catalog, record: StoredRecord, extractor: Extractor, summary_only: bool
) -> ParsedRecord:
    row = record.row
    body = catalog.read_body(row)
    page = parse_stored_page(body, record.urls[0], row.charset, row.directives, _WITH_ANCHORS)
    text = extractor.extract_page(body, record.urls[0])
    sketch = compute_sketch(text, row.canonical)
    html_directives = read_html_directives(body)
    content = build_content(text, row, summary_only=summary_only)._replace(
        html_directives=sorted(html_directives), url_directives=record.url_directives
    )
    if DATA_NOSNIPPET in html_directives:
        # A second extraction keeps that content out of every field, derived ones included.
        redacted_text = extractor.extract_page(remove_nosnippet_content(body), record.urls[0])
        redacted = build_content(redacted_text, row, summary_only=summary_only)
        content = content._replace(display_overrides=get_display_overrides(content, redacted))
    return ParsedRecord(
        id=row.id,
        urls=record.urls,
        content=content.to_bytes(),
        link_hashes=hash_urls(catalog.read_links(row.id)),
        anchor_hashes=hash_urls(page.anchor_texts),
        anchor_texts=_join_anchor_texts(page.anchor_texts.values()),
        sketch=sketch,
        band_keys=sketch.compute_band_keys() if sketch else [],
        template_sample_size=extractor.get_sample_size(record.urls[0]),
        is_truncated=text.is_truncated,
    )


def _join_anchor_texts(texts: Iterable[str]) -> str:
    joined = "\0".join([text.strip()[:_MAX_ANCHOR_LENGTH].replace("\0", " ") for text in texts])
    return normalize_text(joined.replace("¶", "")).replace("\0", "\n")
