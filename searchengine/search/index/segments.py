"""Read which files make up a commit of the inverted index, without tantivy.

tantivy takes a lock to open an index, so a stopped indexer could block a process that used it.
"""

import os
import struct
import zlib
from pathlib import Path
from typing import BinaryIO, NamedTuple

import orjson

META_NAME = "meta.json"
_SEGMENT_SUFFIXES = ("idx", "pos", "term", "store", "fast", "fieldnorm")
# Each file ends with a JSON footer, its length and this magic number.
_TRAILER = struct.Struct("<II")
_MAGIC_NUMBER = 1337


class TermsCommit(NamedTuple):
    """One commit of a tantivy index: the content of meta.json, and the immutable files it lists."""

    meta: bytes
    file_names: list[str]
    document_count: int


def read_commit(terms_directory: Path) -> TermsCommit:
    """Return the latest commit. Raises ValueError if meta.json is malformed."""
    path = terms_directory / META_NAME
    meta = path.read_bytes()
    file_names = []
    document_count = 0
    try:
        for segment in orjson.loads(meta)["segments"]:
            stem = segment["segment_id"].replace("-", "")
            file_names += [f"{stem}.{suffix}" for suffix in _SEGMENT_SUFFIXES]
            document_count += segment["max_doc"]
            if (deletes := segment["deletes"]) and deletes["num_deleted_docs"]:
                file_names.append(f"{stem}.{deletes['opstamp']}.del")
                document_count -= deletes["num_deleted_docs"]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{path} is malformed") from error
    return TermsCommit(meta, file_names, document_count)


def check_segment_file(file: BinaryIO, *, compare_checksum: bool) -> None:
    """Raise ValueError if `file` has no valid footer, or its content has another checksum."""
    size = file.seek(0, os.SEEK_END)
    file.seek(max(0, size - _TRAILER.size))
    footer_length, magic_number = _TRAILER.unpack(file.read().ljust(_TRAILER.size))
    content_length = size - _TRAILER.size - footer_length
    if magic_number != _MAGIC_NUMBER or content_length < 0:
        raise ValueError(f"{file.name} has no valid footer")
    if not compare_checksum:
        return
    file.seek(0)
    checksum = 0
    while chunk := file.read(min(1 << 20, content_length - file.tell())):
        checksum = zlib.crc32(chunk, checksum)
    if b'"crc":%d}' % checksum not in file.read(footer_length):
        raise ValueError(f"{file.name} does not match its checksum")
