"""Measure a corpus and the health of its index, at a cost independent of their size."""

import os
import shutil
from dataclasses import dataclass
from pathlib import Path

from searchengine.search.index.health import IndexHealth, read_index_health
from searchengine.status.formatting import format_count, format_duration, format_size
from searchengine.store.catalog import Catalog
from searchengine.store.reader import Corpus
from searchengine.store.records import (
    INDEX_NAME,
    get_file_size,
    get_stored_path,
    list_raw_file_numbers,
)
from searchengine.store.shards import list_shard_directories

_MAX_EXACT_COUNT = 100_000
_SAMPLE_BYTES = 1 << 14
_SAMPLE_COUNT = 16


@dataclass(frozen=True, kw_only=True)
class CorpusSize:
    directory: str
    record_count: int
    # If False, `record_count` is estimated from the size of each shard's doc_id.bin.
    is_exact: bool
    byte_count: int
    free_disk_bytes: int

    def __str__(self) -> str:
        records = ("" if self.is_exact else "about ") + format_count(self.record_count, "record")
        return f"{records}, {format_size(self.byte_count)}, in {self.directory}"


def open_corpus(data_dir: Path) -> Corpus | None:
    return Corpus(data_dir) if list_shard_directories(data_dir) else None


def _count_records(shard: Catalog) -> int:
    """Return the number of records in `shard`, estimated by sampling above `_MAX_EXACT_COUNT`."""
    record_count = shard.count_records(_MAX_EXACT_COUNT + 1)
    if record_count <= _MAX_EXACT_COUNT:
        return record_count
    index_size = shard.get_extent().index_size
    with (shard.directory / INDEX_NAME).open("rb") as file:
        offsets = range(0, index_size, index_size // _SAMPLE_COUNT)
        sample = b"".join(os.pread(file.fileno(), _SAMPLE_BYTES, offset) for offset in offsets)
    return max(record_count, index_size * sample.count(b"\n") // max(1, len(sample)))


def measure_corpus(data_dir: Path) -> CorpusSize | None:
    corpus = open_corpus(data_dir)
    if not corpus:
        return None
    with corpus:
        counts = list(map(_count_records, corpus.shards))
        raw_paths = [
            get_stored_path(shard.directory, file_number)
            for shard in corpus.shards
            for file_number in list_raw_file_numbers(shard.directory)
        ]
    return CorpusSize(
        directory=str(data_dir),
        record_count=sum(counts),
        is_exact=max(counts) <= _MAX_EXACT_COUNT,
        byte_count=sum(map(get_file_size, raw_paths)),
        free_disk_bytes=shutil.disk_usage(data_dir).free,
    )


def measure_index(data_dir: Path) -> IndexHealth | None:
    corpus = open_corpus(data_dir)
    if not corpus:
        return None
    with corpus:
        return read_index_health(corpus, data_dir)


def describe_index(index: IndexHealth) -> str:
    """Return the state of `index` as a phrase that completes "The index is ..."."""
    if index.state == "damaged":
        return f"damaged: {index.error}"
    if index.state == "current":
        return f"current, with {format_count(index.pages, 'page')}"
    return (
        f"behind the corpus by {format_count(index.pending, 'change')}, the oldest made"
        f" {format_duration(index.lag_seconds)} ago"
    )
