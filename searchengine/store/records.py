"""Encode and read the record files: the id index `doc_id.bin` and the raw `doc_raw_NNNN.bin`.

A compressed raw file is in Zstandard's seekable format: independent frames, then a table of their
sizes, which `zstd -d` skips. Each frame holds whole records, so a read decompresses only one frame.
"""

import codecs
import hashlib
import os
import re
import struct
from array import array
from bisect import bisect_right
from collections.abc import Iterator
from compression import zstd
from contextlib import closing, suppress
from functools import lru_cache
from io import BytesIO, FileIO
from itertools import accumulate
from pathlib import Path
from typing import BinaryIO, NamedTuple

from searchengine.errors import Damaged

INDEX_NAME = "doc_id.bin"
END_MARK = b"\n\x0c\r\t"
MAX_HEADER_BYTES = 32

_INDEX_LINE_PATTERN = re.compile(rb"([1-9][0-9]{0,17})\t([!-~]+)\n")
_HEADER_PATTERN = re.compile(rb"([1-9][0-9]{0,17})\t(0|[1-9][0-9]{0,11})\t")
_RAW_NAME_PATTERN = re.compile(r"doc_raw_([0-9]+)\.bin(?:\.zst)?")
_UTF8_CHUNK_BYTES = 8192
_MAX_LINE_BYTES = 1 << 20

# The uncompressed size at which a frame of a compressed raw file ends.
FRAME_BYTES = 128 << 10
_SKIPPABLE_MAGIC = 0x184D2A5E
_SEEKABLE_MAGIC = 0x8F92EAB1
# The magic number of a skippable frame, and its size.
_TABLE_HEADER = struct.Struct("<II")
# The compressed and uncompressed sizes of one frame.
_TABLE_ENTRY = struct.Struct("<II")
# The frame count, flags, and the magic number of the format.
_TABLE_FOOTER = struct.Struct("<IBI")

type RawFile = BinaryIO | FrameReader


class Position(NamedTuple):
    file_number: int
    offset: int


class Record(NamedTuple):
    """A record, its span in the raw files, and the end offset of its line in `doc_id.bin`."""

    id: int
    url: str
    body: bytes
    start: Position
    end: Position
    index_end: int


def get_raw_path(directory: Path, file_number: int, *, compressed: bool = False) -> Path:
    return directory / f"doc_raw_{file_number:04d}.bin{'.zst' * compressed}"


def is_compressed(directory: Path, file_number: int) -> bool:
    # If `zstd -d` has left both forms, the uncompressed one is used.
    return (
        not get_raw_path(directory, file_number).exists()
        and get_raw_path(directory, file_number, compressed=True).exists()
    )


def get_stored_path(directory: Path, file_number: int) -> Path:
    """Return the path of raw file `file_number` in the form in which it exists."""
    return get_raw_path(directory, file_number, compressed=is_compressed(directory, file_number))


def list_raw_file_numbers(directory: Path) -> list[int]:
    matches = (_RAW_NAME_PATTERN.fullmatch(path.name) for path in directory.glob("doc_raw_*"))
    return sorted({int(match[1]) for match in matches if match})


def get_raw_size(directory: Path, file_number: int) -> int:
    """Return the uncompressed size of raw file `file_number`, or 0 if it is missing."""
    if not is_compressed(directory, file_number):
        return get_file_size(get_raw_path(directory, file_number))
    with closing(open_raw_file(directory, file_number)) as file:
        return file.seek(0, os.SEEK_END)


def escape_end_marks(page: bytes) -> bytes:
    """Replace the CR of each end mark in `page` with LF, so that it cannot end its record early."""
    return page.replace(END_MARK, b"\n\x0c\n\t") if b"\x0c" in page else page


def is_utf8(body: bytes) -> bool:
    # Small chunks stay in the CPU cache, and most of them take the decoder's fast path for ASCII.
    view = memoryview(body)
    offset = 0
    try:
        while offset < len(body):
            end = offset + _UTF8_CHUNK_BYTES
            offset += codecs.utf_8_decode(view[offset:end], "strict", end >= len(body))[1]
    except UnicodeError:
        return False
    return True


def compute_digest(body: bytes) -> str:
    return hashlib.sha256(body).hexdigest()[:32]


def encode_index_line(doc_id: int, url: str) -> bytes:
    line = b"%d\t%s\n" % (doc_id, url.encode())
    if not _INDEX_LINE_PATTERN.fullmatch(line) or len(line) > _MAX_LINE_BYTES:
        raise ValueError(f"url is not normalized: {url!r}")
    return line


def encode_record(doc_id: int, body: bytes) -> tuple[bytes, bytes, bytes]:
    return b"%d\t%d\t" % (doc_id, len(body)), body, END_MARK


def get_record_length(doc_id: int, size: int) -> int:
    return len(f"{doc_id}\t{size}\t") + size + len(END_MARK)


def get_file_size(path: Path) -> int:
    """Return the size of the file at `path`, or 0 if it does not exist."""
    with suppress(FileNotFoundError):
        return path.stat().st_size
    return 0


def build_corruption_error(path: Path | str, offset: int, problem: str) -> Damaged:
    return Damaged(f"{path}, offset {offset}: {problem}")


def build_unlisted_data_error(path: Path, offset: int) -> Damaged:
    return build_corruption_error(path, offset, f"{INDEX_NAME} does not list what follows")


def read_body(file: RawFile, offset: int, doc_id: int) -> bytes:
    """Return the body of the record `doc_id` at `offset`, and leave `file` at the record's end."""
    file_size = file.seek(0, os.SEEK_END)
    file.seek(offset)
    header = _HEADER_PATTERN.match(file.read(MAX_HEADER_BYTES))
    if not header or int(header[1]) != doc_id:
        raise build_corruption_error(file.name, offset, f"record {doc_id} is not at this offset")
    if file.seek(offset + header.end()) + int(header[2]) + len(END_MARK) > file_size:
        raise build_corruption_error(file.name, offset, f"record {doc_id} is truncated")
    body = file.read(int(header[2]))
    if file.read(len(END_MARK)) != END_MARK:
        raise build_corruption_error(file.name, offset, f"record {doc_id} has no end mark")
    return body


def read_verified_body(file: RawFile, offset: int, doc_id: int, digest: str) -> bytes:
    body = read_body(file, offset, doc_id)
    if compute_digest(body) != digest:
        raise build_corruption_error(
            file.name, offset, f"record {doc_id} does not match its digest"
        )
    return body


def open_raw_file(directory: Path, file_number: int) -> RawFile:
    with suppress(FileNotFoundError):
        return get_raw_path(directory, file_number).open("rb")
    with suppress(FileNotFoundError):
        return FrameReader(get_raw_path(directory, file_number, compressed=True))
    raise build_corruption_error(get_raw_path(directory, file_number), 0, "the file is missing")


def get_rewrite_directory(shard_directory: Path, rewrite_number: int) -> Path:
    """Return the directory in which rewrite `rewrite_number` stages its files."""
    return shard_directory / f"rewrite-{rewrite_number}"


def open_index(directory: Path) -> BinaryIO:
    """Open the `doc_id.bin` in `directory` for reading. A missing file reads as empty."""
    path = directory / INDEX_NAME
    return path.open("rb") if path.exists() else BytesIO()


def read_index(directory: Path, offset: int) -> Iterator[tuple[int, str, int]]:
    """Yield the id, URL and end offset of each complete line of `doc_id.bin` from `offset` on."""
    with open_index(directory) as file:
        file.seek(offset)
        while (line := file.readline(_MAX_LINE_BYTES)).endswith(b"\n") or (
            len(line) == _MAX_LINE_BYTES
        ):
            match = _INDEX_LINE_PATTERN.fullmatch(line)
            if not match:
                raise build_corruption_error(
                    directory / INDEX_NAME, offset, "the line is not an id, a tab and a URL"
                )
            offset += len(line)
            yield int(match[1]), match[2].decode(), offset


def read_records(
    directory: Path, index_offset: int, position: Position, *, after_id: int = 0
) -> Iterator[Record]:
    """Yield the records that `doc_id.bin` lists from `index_offset` on, without using a catalog.

    The first record is at `position`. Raises Damaged unless the ids increase from `after_id`.
    """
    file = None
    try:
        for doc_id, url, index_end in read_index(directory, index_offset):
            if doc_id <= after_id:
                raise build_corruption_error(
                    directory / INDEX_NAME, index_offset, f"id {doc_id} follows id {after_id}"
                )
            after_id = doc_id
            index_offset = index_end
            file = file or open_raw_file(directory, position.file_number)
            # A compaction can leave a file empty, so an empty file is skipped if another follows.
            while position.offset >= file.seek(0, os.SEEK_END) and (
                position.offset or get_stored_path(directory, position.file_number + 1).exists()
            ):
                file.close()
                position = Position(position.file_number + 1, 0)
                file = open_raw_file(directory, position.file_number)
            body = read_body(file, position.offset, doc_id)
            end = Position(position.file_number, file.tell())
            yield Record(doc_id, url, body, position, end, index_end)
            position = end
    finally:
        if file:
            file.close()


class FrameWriter:
    """Compresses records into `file`, in frames of about `FRAME_BYTES` uncompressed bytes."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._compressor = zstd.ZstdCompressor(level=3)
        self._buffer = bytearray()
        self._entries: list[bytes] = []

    def write(self, record: bytes) -> None:
        self._buffer += record
        if len(self._buffer) >= FRAME_BYTES:
            self._end_frame()

    def _end_frame(self) -> None:
        frame = self._compressor.compress(self._buffer, zstd.ZstdCompressor.FLUSH_FRAME)
        self._file.write(frame)
        self._entries.append(_TABLE_ENTRY.pack(len(frame), len(self._buffer)))
        self._buffer.clear()

    def write_seek_table(self) -> None:
        if self._buffer or not self._entries:
            self._end_frame()
        table = b"".join(self._entries) + _TABLE_FOOTER.pack(len(self._entries), 0, _SEEKABLE_MAGIC)
        self._file.write(_TABLE_HEADER.pack(_SKIPPABLE_MAGIC, len(table)) + table)


class _SeekTable:
    """The start offsets of a file's frames, and the start and content of the last frame read."""

    def __init__(self) -> None:
        self.compressed_offsets = array("Q")
        self.uncompressed_offsets = array("Q")
        self.cached_frame = 0, b""


@lru_cache(16)
def _get_seek_table(*file_identity: int) -> _SeekTable:
    """Return the table that all readers of one version of a file share. A new table is empty."""
    return _SeekTable()


class FrameReader:
    """Reads the compressed file at `path`, with the offsets of its uncompressed content."""

    def __init__(self, path: Path) -> None:
        self._file = FileIO(path)
        self.name = str(path)
        self._offset = 0
        stat = os.fstat(self._file.fileno())
        self._table = _get_seek_table(stat.st_dev, stat.st_ino, stat.st_size, stat.st_ctime_ns)
        try:
            if not self._table.uncompressed_offsets:
                self._read_table(stat.st_size)
        except BaseException:
            self.close()
            raise

    def _read_table(self, file_size: int) -> None:
        footer = self._read_at(max(0, file_size - _TABLE_FOOTER.size), _TABLE_FOOTER.size)
        frame_count, flags, magic = _TABLE_FOOTER.unpack(footer.ljust(_TABLE_FOOTER.size))
        table_start = file_size - _TABLE_FOOTER.size - frame_count * _TABLE_ENTRY.size
        if magic == _SEEKABLE_MAGIC and not flags and table_start >= _TABLE_HEADER.size:
            entries = self._read_at(table_start, frame_count * _TABLE_ENTRY.size)
            sizes = struct.unpack(f"<{2 * frame_count}I", entries)
            if sum(sizes[::2]) == table_start - _TABLE_HEADER.size:
                self._table.compressed_offsets = array("Q", accumulate(sizes[::2], initial=0))
                self._table.uncompressed_offsets = array("Q", accumulate(sizes[1::2], initial=0))
                return
        raise Damaged(
            f"{self.name}, offset {file_size}: the seek table is missing. If zstd made this file,"
            " undo that with zstd -d, and run: searchengine compact --compress"
        )

    def _read_at(self, offset: int, size: int) -> bytes:
        return os.pread(self._file.fileno(), size, offset)

    def read(self, size: int, /) -> bytes:
        """Read up to `size` uncompressed bytes, stopping at the end of the current frame."""
        start, frame = self._table.cached_frame
        if not start <= self._offset < start + len(frame):
            if self._offset >= self._table.uncompressed_offsets[-1]:
                return b""
            start, frame = self._table.cached_frame = self._decompress_frame()
        data = frame[self._offset - start : self._offset - start + size]
        self._offset += len(data)
        return data

    def _decompress_frame(self) -> tuple[int, bytes]:
        """Return the uncompressed start offset and content of the frame at the current offset."""
        index = bisect_right(self._table.uncompressed_offsets, self._offset) - 1
        file_start, file_end = self._table.compressed_offsets[index : index + 2]
        start, end = self._table.uncompressed_offsets[index : index + 2]
        try:
            frame = zstd.ZstdDecompressor().decompress(
                self._read_at(file_start, file_end - file_start), end - start
            )
        except zstd.ZstdError:
            frame = b""
        if len(frame) != end - start:
            raise Damaged(f"{self.name}, offset {file_start}: the frame cannot be decompressed")
        return start, frame

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        self._offset = offset + (0, self._offset, self._table.uncompressed_offsets[-1])[whence]
        return self._offset

    def tell(self) -> int:
        return self._offset

    def close(self) -> None:
        self._file.close()
