"""Measures how long a stored page takes to become searchable under `index --follow`."""

import subprocess
import time
from contextlib import closing
from pathlib import Path

from bench.harness.process import SEARCHENGINE
from bench.search.corpus import Web
from searchengine.search.query.searcher import Searcher
from searchengine.store.writer import CorpusWriter

PAGES_PER_SECOND = 100
_BATCH_INTERVAL_SECONDS = 0.1
_TIMEOUT_SECONDS = 60


def measure_index_delays(data_dir: Path, web: Web, duration_seconds: int) -> list[float]:
    """Store new pages at a fixed rate, and return the seconds until each batch is searchable."""
    command = (*SEARCHENGINE, "index", "--follow", "-s", f"DATA_DIR={data_dir}")
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as indexer:
        try:
            next(line for line in indexer.stdout if line.startswith("Following"))
            with (
                closing(CorpusWriter(data_dir, job="follow")) as writer,
                closing(Searcher(data_dir)) as searcher,
            ):
                return _store_and_poll(writer, searcher, web, duration_seconds)
        finally:
            indexer.terminate()


def _store_and_poll(
    writer: CorpusWriter, searcher: Searcher, web: Web, duration_seconds: int
) -> list[float]:
    batch_size = int(PAGES_PER_SECOND * _BATCH_INTERVAL_SECONDS)
    numbers = range(web.size, web.size + PAGES_PER_SECOND * duration_seconds)
    start_time = time.monotonic()
    # The write time of the last page of each batch that is not searchable yet, by URL.
    write_times = {}
    delays = []
    stored_count = 0
    while stored_count < len(numbers) or write_times:
        is_due = time.monotonic() >= start_time + stored_count / PAGES_PER_SECOND
        if stored_count < len(numbers) and is_due:
            batch = list(web.iter_page_writes(numbers[stored_count : stored_count + batch_size]))
            writer.write_pages(batch)
            write_times[batch[-1].url] = time.monotonic()
            stored_count += batch_size
            continue
        for url, write_time in list(write_times.items()):
            is_searchable = searcher.search(f"site:{url}").total > 0
            if not is_searchable and time.monotonic() < write_time + _TIMEOUT_SECONDS:
                break
            delays.append(time.monotonic() - write_times.pop(url))
        time.sleep(_BATCH_INTERVAL_SECONDS / 2)
    return delays
