"""Select the documents of an export: all, or those changed since a time or an earlier export."""

import gzip
import re
import time
import zlib
from collections.abc import Callable, Iterator
from compression import zstd
from contextlib import suppress
from datetime import datetime
from os import SEEK_END
from pathlib import Path
from typing import Any

from searchengine.errors import InvalidInputError
from searchengine.store import Corpus, Document
from searchengine.store.catalog import DocRow, PageRow
from searchengine.store.changelog import Cursor
from searchengine.store.delta import CorpusDelta, get_latest_cursor
from searchengine.system import disk
from searchengine.system.clock import parse_duration

_EPOCH_PATTERN = re.compile(r"@?(\d{9,10}(?:\.\d+)?)")
_CURSOR_REGEX = r"[0-9a-f]{16}:\d{1,18}(?:,[0-9a-f]{16}:\d{1,18})*"
# Matches a cursor in the first row of JSON Lines, in a WARC's first record, or alone in a file.
_EMBEDDED_CURSOR_PATTERN = re.compile(
    rf'(?:(?<!\\)"cursor": ?"|^cursor: |\A)({_CURSOR_REGEX})'.encode(), re.MULTILINE
)
_HEAD_BYTES = 1 << 20
_PARQUET_MAGIC = b"PAR1"


class ExportSource:
    """The content of one export: all of `corpus`, or its `delta` if `since` is set.

    `cursor` is read before any document. A page that a running crawl stores meanwhile can therefore
    be in both this export and the next, but is never missing from both.
    """

    def __init__(
        self, corpus: Corpus, since: str | None, on_truncated: Callable[[str], None]
    ) -> None:
        start = None if since is None else _parse_since(since)
        corpus.refresh()
        self.corpus = corpus
        self.on_truncated = on_truncated
        self.cursor = ",".join(
            f"{identity}:{number}" for identity, number in get_latest_cursor(corpus).items()
        )
        self.delta = None if start is None else CorpusDelta(corpus, start)

    def iter_current_rows(self) -> Iterator[tuple[DocRow, list[str]]]:
        return (self.delta or self.corpus).iter_current_rows()

    def iter_documents(self) -> Iterator[tuple[Document, list[str]]]:
        return self.corpus.load_documents(self.iter_current_rows())

    def iter_removed_pages(self) -> Iterator[PageRow]:
        return self.delta.iter_removed_pages() if self.delta else iter(())

    def close(self) -> None:
        if self.delta:
            self.delta.close()


def _parse_since(argument: str) -> Cursor | float:
    """Return the cursor of the export that `argument` names, or the timestamp that it denotes."""
    with suppress(OSError, RuntimeError):
        path = Path(argument).expanduser()
        if path.is_file():
            return _read_cursor(path) or _read_sidecar_cursor(path)
    argument = argument.strip()
    if (age_seconds := parse_duration(argument)) is not None:
        return time.time() - age_seconds
    if match := _EPOCH_PATTERN.fullmatch(argument):
        return float(match[1])
    try:
        return datetime.fromisoformat(argument).timestamp()
    except ValueError, OverflowError:
        raise InvalidInputError(
            f"--since: {argument[:100]!r} is neither an earlier export nor a time such as"
            " 2027-01-31, 2027-01-31T08:00Z or 12h"
        ) from None


def update_sidecar_cursor(path: Path, cursor: str) -> None:
    """Write `cursor` to `PATH.cursor` if the export at `path` has no row that could hold it.

    Otherwise, delete that file, which would be stale.
    """
    if path.suffix.lower() == ".tsv" or _read_cursor(path):
        _get_sidecar_path(path).unlink(missing_ok=True)
    else:
        disk.write_atomically(_get_sidecar_path(path), [f"{cursor}\n".encode()])


def _get_sidecar_path(path: Path) -> Path:
    return path.with_name(path.name + ".cursor")


def _read_sidecar_cursor(path: Path) -> Cursor:
    if _get_sidecar_path(path).is_file() and (cursor := _read_cursor(_get_sidecar_path(path))):
        return cursor
    raise InvalidInputError(
        f"--since: {path} does not say when it was exported; name an export in JSON Lines, Parquet"
        " or WARC that has its first row, or a time"
    )


def _read_cursor(path: Path) -> Cursor:
    """Return the cursor in the export at `path`, or an empty cursor if it has none.

    The format is detected from the content, because redirected output can have any file name.
    """
    try:
        with path.open("rb") as file:
            head = file.read(_HEAD_BYTES)
        open_compressed: Any = {b"\x1f\x8b": gzip.open, b"\x28\xb5": zstd.open}.get(head[:2])
        if open_compressed:
            with open_compressed(path) as file:
                head = file.read(_HEAD_BYTES)
        elif head.startswith(_PARQUET_MAGIC):
            head = _read_parquet_cursor(path).encode()
    except (OSError, EOFError, zlib.error, zstd.ZstdError) as error:
        raise InvalidInputError(f"--since: cannot read {path}: {error}") from None
    match = _EMBEDDED_CURSOR_PATTERN.search(
        head.partition(b"\r\n\r\nWARC/")[0] if head.startswith(b"WARC/") else head
    )
    pairs = (pair.split(":") for pair in match[1].decode().split(",")) if match else ()
    return {identity: int(number) for identity, number in pairs}


def _read_parquet_cursor(path: Path) -> str:
    """Return the cursor in the first row at `path`, or "". Raises OSError if it is unreadable."""
    from arro3.io import read_parquet

    from searchengine.extract.scan import panic_guard

    # arro3 panics on a truncated file, and has no exception class for its other errors.
    with path.open("rb") as file:
        file.seek(-len(_PARQUET_MAGIC), SEEK_END)
        if file.read() != _PARQUET_MAGIC:
            raise OSError("the file is truncated")
    try:
        with panic_guard:
            batch = next(iter(read_parquet(path, batch_size=1)), None)
        if batch and "cursor" in batch.column_names:
            return batch["cursor"][0].as_py() or ""
    except Exception as error:
        raise OSError(str(error)) from None
    return ""
