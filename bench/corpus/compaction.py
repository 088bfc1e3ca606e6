"""Compare uncompressed and compressed raw files of real pages: size, get by id, and iteration.

Each page is stored once, so duplicates do not improve the compression ratio. Iteration is measured
on the two corpora alternately.
"""

import argparse
import shutil
import time
from pathlib import Path
from random import Random
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np

from bench.harness.real_pages import load_real_pages
from bench.harness.table import Table, format_ratio_cells
from bench.search.corpus import store_pages
from searchengine.store import Corpus
from searchengine.store.compaction import CompactOptions, compact_corpus
from searchengine.store.writer import PageWrite

_ROUND_COUNT = 7


def _measure_iteration_rate(data_directory: Path) -> float:
    """Return the documents per second of one pass over the corpus in ``data_directory``."""
    with Corpus(data_directory) as corpus:
        start_time = time.perf_counter()
        return sum(1 for _ in corpus) / (time.perf_counter() - start_time)


def _measure_get_times(data_directory: Path) -> list[float]:
    """Return the milliseconds that ``Corpus.get`` takes for each of 2,000 random ids."""
    times_ms = []
    with Corpus(data_directory) as corpus:
        for doc_id in Random(0).choices(range(1, corpus.get_last_id() + 1), k=2000):
            start_time = time.perf_counter()
            corpus.get(doc_id)
            times_ms.append(1000 * (time.perf_counter() - start_time))
    return times_ms


def _get_raw_file_bytes(data_directory: Path) -> int:
    return sum(path.stat().st_size for path in data_directory.glob("doc_raw_*"))


def main(argv: list[str]) -> None:
    argparse.ArgumentParser(prog="python -m bench compaction", description=__doc__).parse_args(argv)
    pages = load_real_pages()
    with TemporaryDirectory() as directory:
        uncompressed = Path(directory, "uncompressed")
        compressed = Path(directory, "compressed")
        page_writes = (
            PageWrite.from_html(f"http://site.test/{index}", page.decode())
            for index, page in enumerate(pages)
        )
        store_pages(uncompressed, page_writes)
        shutil.copytree(uncompressed, compressed)
        start_time = time.perf_counter()
        compact_corpus(compressed, CompactOptions(compress=True))
        compaction_seconds = time.perf_counter() - start_time
        rates = {uncompressed: [], compressed: []}
        for corpus_directory in rates:
            _measure_iteration_rate(corpus_directory)  # Warm up the page cache.
        for corpus_directory in list(rates) * _ROUND_COUNT:
            rates[corpus_directory].append(_measure_iteration_rate(corpus_directory))
        table = Table("Raw files", "MB", "Get ms, median", "95th percentile", "Iterated pages/s")
        for corpus_directory, corpus_rates in rates.items():
            percentiles_ms = np.percentile(_measure_get_times(corpus_directory), [50, 95])
            table.print_row(
                corpus_directory.name,
                f"{_get_raw_file_bytes(corpus_directory) / 1e6:.1f}",
                *(f"{time_ms:.2f}" for time_ms in percentiles_ms),
                f"{median(corpus_rates):,.0f}",
            )
        uncompressed_bytes = _get_raw_file_bytes(uncompressed)
        size_ratio = _get_raw_file_bytes(compressed) / uncompressed_bytes
    speed_ratio, _ = format_ratio_cells(rates[compressed], rates[uncompressed])
    mb_per_second = uncompressed_bytes / compaction_seconds / 1e6
    print(
        f"\n{len(pages):,} pages were compressed at {mb_per_second:.0f} MB/s to {size_ratio:.3f}"
        f" of their size, and iterated at {speed_ratio} of the uncompressed speed."
    )
