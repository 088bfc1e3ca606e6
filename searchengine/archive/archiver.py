"""Write captures to rolling WARC files, in group commits that survive a kill.

A file is named `*.warc.gz.open` while a crawl holds its lock. `captures.sqlite` records how much of
it is committed, and the latest full record of each page. The next writer to open the directory
truncates an abandoned file to its committed size, and gives it its final name.
"""

import asyncio
import os
import secrets
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import UTC, datetime
from io import FileIO
from pathlib import Path

from searchengine.archive.records import (
    WARCINFO_FIELDS,
    Capture,
    GzipRecordEncoder,
    OriginalRecord,
    build_warc_records,
)
from searchengine.errors import EXPECTED_ERRORS, LockHeldError, UserError
from searchengine.fetch.transfer import Transfer
from searchengine.system import disk
from searchengine.system.database import Database, DatabaseFormat

_OPEN_SUFFIX = ".open"
# Held while creating, sealing or taking over a file.
_LOCK_NAME = "captures.lock"
_FORMAT = DatabaseFormat("""
CREATE TABLE IF NOT EXISTS files (name TEXT PRIMARY KEY, size INTEGER);
CREATE TABLE IF NOT EXISTS originals (
    url TEXT PRIMARY KEY, digest TEXT, date TEXT, record_id TEXT, validator TEXT
) WITHOUT ROWID
""")
_DESCRIPTION = (
    "Requests and answers as they went over the wire. The values of cookies and credentials are"
    " redacted. Transfer codings are decoded, and X-Crawler-Transfer-Encoding names them."
)


class Archiver:
    """Writes captures to `directory` on a background thread, unless `is_removed` matches them."""

    def __init__(
        self, directory: Path, max_bytes: int, is_removed: Callable[[Transfer], Awaitable[bool]]
    ) -> None:
        self._is_removed = is_removed
        self._writer = RollingWarcWriter(directory, max_bytes)
        # The event loop's own connection. The writer has another, for its thread.
        self._db = _open_database(directory)
        self._executor = ThreadPoolExecutor(1, "warc")
        # The captures that wait for the commit in progress, and the task that will commit them.
        self._pending_captures: list[Capture] = []
        self._next_commit: asyncio.Task[None] | None = None
        self._commit_lock = asyncio.Lock()
        self._failure: UserError | None = None

    def has_version(self, url: str, etag: str | None, last_modified: str | None) -> bool:
        """Return whether `url` is archived with these validators, so that a 304 can refer to it."""
        original = _find_original(self._db, url.partition("#")[0])
        return original is not None and original.validator == (etag or last_modified)

    async def write_capture(self, capture: Capture) -> None:
        """Write `capture` and wait until it is durable, so it precedes its page in the corpus."""
        if await self._is_removed(capture.transfer):
            return
        self._pending_captures.append(capture)
        self._next_commit = self._next_commit or asyncio.create_task(self._commit_pending())
        await asyncio.shield(self._next_commit)
        if self._failure:
            raise self._failure

    async def _commit_pending(self) -> None:
        async with self._commit_lock:
            captures = self._pending_captures
            self._pending_captures = []
            self._next_commit = None
            try:
                if captures and not self._failure:
                    await asyncio.get_running_loop().run_in_executor(
                        self._executor, self._writer.write_captures, captures
                    )
            except EXPECTED_ERRORS as error:
                self._failure = UserError(f"cannot write to {self._writer.directory}: {error}")

    async def close(self) -> None:
        await self._commit_pending()
        self._executor.shutdown()
        self._db.close()
        self._writer.close()


def _open_database(directory: Path) -> Database:
    lock_path = directory / _LOCK_NAME
    return Database(directory / "captures.sqlite", _FORMAT, lock_path=lock_path, create=True)


def _find_original(db: Database, url: str) -> OriginalRecord | None:
    rows = db.query_rows("digest, date, record_id, validator", "originals WHERE url = ?", url)
    return OriginalRecord(*rows[0]) if rows else None


class RollingWarcWriter:
    """Appends to a WARC file in `directory`, and starts another when it reaches `max_bytes`.

    Any number of workers may share the directory, because each writes its own files.
    """

    def __init__(self, directory: Path, max_bytes: int) -> None:
        self.directory = directory
        self._max_bytes = max_bytes
        self._encoder = GzipRecordEncoder()
        # The open file's path, its lock, and the file itself.
        self._current_file: tuple[Path, FileIO, disk.AppendFile] | None = None
        directory.mkdir(parents=True, exist_ok=True)
        with disk.wait_for_lock(directory / _LOCK_NAME):
            self._db = _open_database(directory)
        self._seal_abandoned_files()

    def _seal_abandoned_files(self) -> None:
        with disk.wait_for_lock(self.directory / _LOCK_NAME):
            for path in self.directory.glob(f"*.warc.gz{_OPEN_SUFFIX}"):
                with suppress(LockHeldError), disk.acquire_lock(path):
                    self._seal_file(path)

    def write_captures(self, captures: Sequence[Capture]) -> None:
        """Append the records of `captures`, and return when they are durable."""
        chunks: list[bytes] = []
        new_originals: dict[str, OriginalRecord] = {}
        pending_bytes = 0
        for capture_number, capture in enumerate(captures, 1):
            url = capture.transfer.url
            original = new_originals.get(url) or _find_original(self._db, url)
            records, new_original = build_warc_records(capture, original, self._encoder.writer)
            if new_original:
                new_originals[url] = new_original
            chunks.append(b"".join(map(self._encoder.encode_record, records)))
            path, _, file = self._current_file or self._start_file()
            pending_bytes += len(chunks[-1])
            is_full = file.size + pending_bytes >= self._max_bytes
            if is_full or capture_number == len(captures):
                file.append(chunks)
                with self._db.transaction():
                    self._db.replace_rows("files", [(path.name, file.size)])
                    self._db.replace_rows(
                        "originals", [(key, *record) for key, record in new_originals.items()]
                    )
                chunks.clear()
                new_originals.clear()
                pending_bytes = 0
            if is_full:
                self._finish_file()

    def _start_file(self) -> tuple[Path, FileIO, disk.AppendFile]:
        timestamp = datetime.now(UTC).strftime("%Y%m%d%H%M%S%f")
        name = f"searchengine-{timestamp}-{secrets.token_hex(4)}.warc.gz"
        path = self.directory / (name + _OPEN_SUFFIX)
        with disk.wait_for_lock(self.directory / _LOCK_NAME):
            self._db.replace_rows("files", [(path.name, 0)])
            self._current_file = path, disk.acquire_lock(path), disk.AppendFile(path)
        warcinfo = self._encoder.writer.create_warcinfo_record(
            name, WARCINFO_FIELDS | {"description": _DESCRIPTION}
        )
        self._current_file[2].append([self._encoder.encode_record(warcinfo)])
        return self._current_file

    def _finish_file(self) -> None:
        if self._current_file:
            path, file_lock, file = self._current_file
            self._current_file = None
            file.close()
            with disk.wait_for_lock(self.directory / _LOCK_NAME), file_lock:
                self._seal_file(path)

    def _seal_file(self, path: Path) -> None:
        """Truncate `path` to its committed size and rename it, or delete it if that size is 0."""
        size = self._db.query_value("SELECT size FROM files WHERE name = ?", path.name)
        # If captures.sqlite was lost, the committed size is unknown, and the file is left as it is.
        if size is None:
            return
        os.truncate(path, min(size, path.stat().st_size))
        disk.fsync_path(path)
        if size:
            path.replace(path.with_suffix(""))
        else:
            path.unlink()
        disk.fsync_path(self.directory)
        self._db.execute("DELETE FROM files WHERE name = ?", path.name)

    def close(self) -> None:
        self._finish_file()
        self._seal_abandoned_files()  # Another worker may have died since this one started.
        self._db.close()
