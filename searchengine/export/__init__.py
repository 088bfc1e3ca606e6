"""Export a corpus's current documents, or its changes, in formats that other tools read."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from pkgutil import resolve_name
from typing import BinaryIO

from searchengine.errors import InvalidInputError
from searchengine.export.source import ExportSource, update_sidecar_cursor
from searchengine.store import Corpus
from searchengine.system import disk

# The module and function that write each format. The module is imported only when it is needed,
# and the function takes an ExportSource and a binary file.
_WRITERS = {
    ".jsonl": "rows:write_jsonl",
    ".jsonl.gz": "rows:write_jsonl_gzip",
    ".jsonl.zst": "rows:write_jsonl_zstd",
    ".parquet": "parquet:write_rows",
    ".warc.gz": "warc:write_warc",
    ".tsv": "graph:write_link_graph",
}


@dataclass(frozen=True)
class ExportResult:
    byte_count: int


def export_to_file(
    corpus: Corpus, path: Path, since: str | None = None, *, on_truncated: Callable[[str], None]
) -> ExportResult:
    """Export `corpus` to `path`, in the format that its suffix names. The write is atomic.

    With `since`, which is a time or the path of an earlier export, only later changes are written.
    `on_truncated` is called with the URL of each page whose text stops at a size limit.
    """
    suffix = next((suffix for suffix in _WRITERS if path.name.lower().endswith(suffix)), None)
    if not suffix:
        raise InvalidInputError(
            f"cannot tell the format of {path}; end it with {', '.join(_WRITERS)}"
        )
    if path.exists() and not path.is_file():
        raise InvalidInputError(f"{path} exists and is not a regular file")
    if not path.parent.is_dir():
        raise InvalidInputError(f"there is no directory {path.parent}")
    with closing(ExportSource(corpus, since, on_truncated)) as source:
        with disk.open_atomic_writer(path.resolve()) as file:
            _write_format(suffix, source, file)
        update_sidecar_cursor(path, source.cursor)
    return ExportResult(path.stat().st_size)


def export_to_stream(
    corpus: Corpus, file: BinaryIO, since: str | None = None, *, on_truncated: Callable[[str], None]
) -> None:
    """Write `corpus` to `file` as JSON Lines. The other parameters are as in `export_to_file`."""
    with closing(ExportSource(corpus, since, on_truncated)) as source:
        _write_format(".jsonl", source, file)


def _write_format(suffix: str, source: ExportSource, file: BinaryIO) -> None:
    resolve_name(f"{__name__}.{_WRITERS[suffix]}")(source, file)
