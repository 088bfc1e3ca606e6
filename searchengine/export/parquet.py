"""Export rows as Parquet, with the same columns and values as JSON Lines."""

from collections.abc import Iterator
from itertools import accumulate, chain
from typing import Any, BinaryIO

from arro3.core import Array, DataType, RecordBatch, RecordBatchReader, list_array
from arro3.io import write_parquet

from searchengine.export.rows import Row, get_column_names, iter_encoded_batches
from searchengine.export.source import ExportSource

# A row group is held in memory, compressed, until it is written.
_ROW_GROUP_SIZE = 5000
_COLUMN_TYPES = {"id": DataType.int64(), "noarchive": DataType.bool(), "truncated": DataType.bool()}


def write_rows(source: ExportSource, file: BinaryIO) -> None:
    names = get_column_names(source)
    errors = []

    def iter_batches() -> Iterator[RecordBatch]:
        # arro3 would wrap an exception in its own type, so it is saved and raised afterwards.
        try:
            yield from (_build_batch(names, rows) for rows in iter_encoded_batches(source, list))
        except BaseException as error:
            errors.append(error)

    reader = RecordBatchReader.from_batches(_build_batch(names, []).schema, iter_batches())
    write_parquet(reader, file, compression="zstd(3)", max_row_group_size=_ROW_GROUP_SIZE)
    if errors:
        raise errors[0]


def _build_batch(column_names: list[str], rows: list[Row]) -> RecordBatch:
    return RecordBatch.from_pydict(
        {name: _build_column(name, [row[name] for row in rows]) for name in column_names}
    )


def _build_column(name: str, values: list[Any]) -> Array:
    if name != "aliases":
        return Array(values, _COLUMN_TYPES.get(name, DataType.string()))
    offsets = Array([0, *accumulate(map(len, values))], DataType.int32())
    return list_array(offsets, Array([*chain(*values)], DataType.string()))
