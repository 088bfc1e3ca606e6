"""The crawl's interface to the corpus. Writes are committed in groups on a background thread."""

import asyncio
import math
import shutil
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from searchengine.errors import EXPECTED_ERRORS, RecordCompactedError, UserError
from searchengine.store.catalog import PageRow
from searchengine.store.reader import Corpus
from searchengine.store.removals import Blocklist, RemovalDatabase
from searchengine.store.writer import CorpusWriter, PageWrite, WriteResult
from searchengine.system import clock

_GROUP_COMMIT_SECONDS = 0.12
_BLOCKLIST_REFRESH_SECONDS = 0.1

PageWriteFactory = Callable[[], PageWrite]


def check_free_space(directory: Path, min_free_bytes: int) -> None:
    free_bytes = shutil.disk_usage(directory).free
    if free_bytes < min_free_bytes:
        raise UserError(
            f"only {free_bytes >> 20} MiB of disk space is free for {directory},"
            f" and DISK_MIN_FREE_BYTES requires {min_free_bytes >> 20} MiB"
        )


class AsyncStore:
    """Commits a crawl's pages in groups, and looks up the pages that are already stored.

    While `is_busy` returns True, more pages are expected, so a commit is delayed to include them.
    `on_failure` receives the error of the first commit that fails.
    """

    def __init__(
        self,
        data_dir: Path,
        writer: CorpusWriter,
        *,
        is_busy: Callable[[], bool],
        on_failure: Callable[[Exception], None],
    ) -> None:
        self._data_dir = data_dir
        self._on_failure = on_failure
        self._writer = writer
        self._is_busy = is_busy
        self._corpus = Corpus(data_dir)
        self._removal_database = RemovalDatabase(data_dir)
        self._blocklist = Blocklist()
        self._blocklist_expires_at = -math.inf
        self._read_lock = threading.Lock()
        self._executor = ThreadPoolExecutor(1, "store")
        self._pending_writes: list[
            tuple[PageWrite | PageWriteFactory, asyncio.Future[WriteResult | None]]
        ] = []
        self._commit_task: asyncio.Task[None] | None = None
        self._committed_at = 0.0
        self.is_shared = writer.is_shared
        self.shard = writer.shard
        # After a failed write, the shard accepts no more writes until it is reopened.
        self.failure: Exception | None = None

    def write_page(self, build_write: PageWriteFactory) -> asyncio.Future[WriteResult | None]:
        """Queue the page that `build_write` returns, and return a future for its durable result.

        The result is None if the store has failed. An error in `build_write` fails only this page.
        """
        future: asyncio.Future[WriteResult | None] = asyncio.get_running_loop().create_future()
        # An embedded crawl may have a second core for hashing and compression. A Redis crawl has a
        # worker on each core, so handing that work to another thread would only add overhead.
        self._pending_writes.append((build_write() if self.is_shared else build_write, future))
        self._commit_task = self._commit_task or asyncio.create_task(self._commit_pending())
        return future

    async def _commit_pending(self) -> None:
        loop = asyncio.get_running_loop()
        while self._pending_writes:
            while self._is_busy() and clock.now() - self._committed_at < _GROUP_COMMIT_SECONDS:
                await asyncio.sleep(0.002)
            writes, futures = zip(*self._pending_writes, strict=True)
            self._pending_writes = []
            self._committed_at = clock.now()
            results: Sequence[WriteResult | Exception | None] = [None] * len(writes)
            try:
                if not self.failure:
                    results = await loop.run_in_executor(self._executor, self._write_group, writes)
            except Exception as error:
                self.failure = error
                user_error = UserError(f"cannot write to {self._data_dir}: {error}")
                self._on_failure(user_error if isinstance(error, EXPECTED_ERRORS) else error)
            for future, result in zip(futures, results, strict=True):
                if isinstance(result, Exception):
                    future.set_exception(result)
                else:
                    future.set_result(result)
        self._commit_task = None

    def _write_group(
        self, writes: Sequence[PageWrite | PageWriteFactory]
    ) -> list[WriteResult | Exception]:
        """Commit `writes`, and return for each its result or the error that its factory raised."""
        built = [_try_build_write(write) for write in writes]
        valid_writes = [write for write in built if isinstance(write, PageWrite)]
        results = iter(self._writer.write_pages(valid_writes))
        return [next(results) if isinstance(write, PageWrite) else write for write in built]

    def get_stored_pages(self, urls: Sequence[str]) -> dict[str, PageRow]:
        """Return the rows of those `urls` that currently have a stored page. This call blocks."""
        with self._read_lock:
            self._corpus.refresh()
            return {url: page for url, page in self._corpus.get_pages(urls).items() if page.digest}

    def read_body(self, page: PageRow) -> bytes | None:
        """Return the stored body of `page`, or None if it has been erased. This call blocks."""
        assert page.digest
        with self._read_lock, suppress(RecordCompactedError):
            if row := self._corpus.find_record(page.digest):
                return self._corpus.read_body(row)
        return None

    def get_blocklist(self) -> Blocklist:
        """Return a briefly cached blocklist. Call this only from the event loop."""
        if clock.now() >= self._blocklist_expires_at:
            self._blocklist = self._removal_database.get_blocklist()
            self._blocklist_expires_at = clock.now() + _BLOCKLIST_REFRESH_SECONDS
        return self._blocklist

    def read_links(self, doc_id: int) -> list[str]:
        """Return the outgoing links of the record `doc_id`. This call blocks."""
        with self._read_lock:
            return self._corpus.links(doc_id)

    def read_stored_links(self, doc_id: int) -> list[str]:
        """Return the links of the record `doc_id` that lead to stored pages. This call blocks."""
        return list(self.get_stored_pages(self.read_links(doc_id)))

    async def restore_pages(self, pages: Sequence[PageRow]) -> None:
        """Roll the URLs of `pages` back to these rows, which precede this job's fetches."""
        await self._run_on_writer_thread(self._writer.restore_pages, pages)

    async def recover_commit(self) -> None:
        """Finish or undo the commit of another worker process, which has died."""
        await self._run_on_writer_thread(self._writer.recover_commit)

    async def record_unconfirmed_removal(self, url: str) -> None:
        """Record that `url` is missing from its site as of now. Its stored page stays current."""
        catalog = self.shard.catalog
        await self._run_on_writer_thread(catalog.record_unconfirmed_removal, url, time.time())

    async def record_first_unconfirmed_removal(self, page: PageRow) -> float | None:
        """Return when `page` was first missing, or record that time now and return None."""
        missing_since = await asyncio.to_thread(self.get_missing_since, page)
        if not missing_since:
            await self.record_unconfirmed_removal(page.url)
        return missing_since

    async def _run_on_writer_thread[*Ts](self, write: Callable[[*Ts], None], *args: *Ts) -> None:
        if not self.failure:
            await asyncio.get_running_loop().run_in_executor(self._executor, write, *args)

    def get_missing_since(self, page: PageRow) -> float | None:
        """Return when `page` was first missing after its last good fetch. This call blocks."""
        with self._read_lock:
            timestamps = [shard.get_missing_since(page.url) for shard in self._corpus.shards]
        return min((since for since in timestamps if since > page.checked_at), default=None)

    async def close(self) -> None:
        if self._commit_task:
            await self._commit_task
        self._executor.shutdown()
        with self._read_lock:
            self._corpus.close()
        self._removal_database.close()
        self._writer.close()


def _try_build_write(write: PageWrite | PageWriteFactory) -> PageWrite | Exception:
    try:
        return write if isinstance(write, PageWrite) else write()
    except Exception as error:
        return error
