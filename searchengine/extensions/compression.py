"""With DOC_RAW_COMPRESS, compresses each raw file of the crawl's shard when it is full."""

import asyncio
import logging
import threading
from contextlib import closing

from scrapy.crawler import Crawler

from searchengine.adapters import SessionComponent, session_closing, session_opened
from searchengine.errors import EXPECTED_ERRORS, LockHeldError
from searchengine.store.catalog import CATALOG_NAME, Catalog
from searchengine.store.compaction import compress_shard
from searchengine.store.writer import read_append_position

logger = logging.getLogger(__name__)

_POLL_SECONDS = 1
_RETRY_SECONDS = 600


class Compression(SessionComponent):
    """Compresses raw files on a thread, with the same locking as a concurrent compaction.

    When the crawl finishes, its last file is compressed too. When it is stopped, the remaining
    files are left to its next run.
    """

    def __init__(self, crawler: Crawler) -> None:
        super().__init__(crawler)
        crawler.signals.connect(self._start_compressing, session_opened)
        self._stop_event = threading.Event()
        self._lock = threading.Lock()
        self._compressed_file_count = 0
        self._last_doc_id = 0

    def _start_compressing(self) -> None:
        if self.session.config.compress_records and not self.session.is_one_off:
            self.crawler.signals.connect(self._compress_last_file, session_closing)
            self.session.start_task(self._compress_periodically())

    async def _compress_periodically(self) -> None:
        while True:
            file_count = await asyncio.to_thread(self._count_full_files)
            is_due = file_count > self._compressed_file_count
            has_failed = is_due and not await asyncio.to_thread(self._compress_files, file_count)
            await asyncio.sleep(_RETRY_SECONDS if has_failed else _POLL_SECONDS)

    async def _compress_last_file(self, reason: str, error_message: str) -> None:
        if reason != "finished" or error_message:
            self._stop_event.set()
        await asyncio.to_thread(lambda: self._compress_files(self._count_full_files() + 1))

    def _open_catalog(self) -> closing[Catalog]:
        return closing(Catalog(self.session.store.shard.directory / CATALOG_NAME))

    def _count_full_files(self) -> int:
        with self._open_catalog() as catalog:
            return read_append_position(catalog).file_number

    def _compress_files(self, file_count: int) -> bool:
        """Compress the shard's first ``file_count`` raw files. Return False after an error.

        An error loses no pages, so it is only logged and the crawl continues.
        """
        try:
            with self._lock, self._open_catalog() as catalog:
                self._raise_if_stopped()
                self._last_doc_id = compress_shard(
                    catalog, self._last_doc_id, file_count, self._raise_if_stopped
                )
                self._compressed_file_count = file_count
        except LockHeldError, InterruptedError:
            pass
        except EXPECTED_ERRORS as error:
            logger.warning("A raw file was not compressed: %s", error)
            return False
        return True

    def _raise_if_stopped(self) -> None:
        if self._stop_event.is_set():
            raise InterruptedError
