"""Decodes content codings and transfer codings, with a limit on the output size."""

import functools
import re
from collections.abc import Callable
from compression import zstd
from typing import Any, NamedTuple

import brotli
from isal import igzip_lib, isal_zlib

from searchengine.reasons import ErrorKind, FetchError

ACCEPTED_ENCODINGS = "gzip, deflate, br, zstd"
GZIP_MAGIC = b"\x1f\x8b"
# RFC 9659 allows 8 MiB. Compressors at their highest levels need more.
_ZSTD_OPTIONS = {int(zstd.DecompressionParameter.window_log_max): 27}
_MAX_LAYERS = 4
_DECODE_ERRORS: Any = (isal_zlib.error, zstd.ZstdError, brotli.error, EOFError)
_PADDING = re.compile(rb"[\0\s]*")
_FIRST_BLOCK_BYTES = 1024
_BROTLI_BLOCK_BYTES = 256


class _Member(NamedTuple):
    """One decoded gzip member, zstd frame, or deflate or Brotli stream."""

    output: bytes
    # The number of input bytes that it occupies, or None if its end was not reached.
    input_size: int | None


class _Coding(NamedTuple):
    """A compression format.

    `decode_member` takes the input and the maximum output size. `magic` matches the start of a
    member, and is None for a format that has no signature.
    """

    decode_member: Callable[[memoryview, int], _Member]
    magic: re.Pattern[bytes] | None
    # Bounds the CPU time for a body that consists of empty members.
    max_members: int = 50_000


def decompress_body(data: bytes, encodings: str, limit: int, *, partial: bool = False) -> bytes:
    """Decode `data` by the comma-separated `encodings`, into at most `limit + 1` bytes.

    Raises FetchError if `data` is corrupt, or is truncated and `partial` is false. Trailing
    bytes are ignored. So is an unknown name: some servers put a charset or "none" there.
    """
    names = [name.strip() for name in encodings.lower().split(",")]
    if len(names) > _MAX_LAYERS or "compress" in names:
        raise FetchError(ErrorKind.PERMANENT, "encoding", f"{encodings:.60} is not supported")
    for layer, name in enumerate(reversed(names)):
        if layer and "gzip" in name and not data.startswith(GZIP_MAGIC):
            continue  # A proxy repeated the coding in the header.
        coding = _RAW_DEFLATE if name == "deflate" and not _is_zlib(data) else _CODINGS.get(name)
        if coding is None:
            continue
        try:
            data = _decode_members(data, coding, limit + 1, partial)
        except _DECODE_ERRORS as error:
            raise FetchError(ErrorKind.TRANSIENT, "broken body", f"{name}: {error}") from None
        if len(data) > limit:
            break
    return data


def _is_zlib(data: bytes) -> bool:
    # RFC 1950, 2.2.
    return bool(data) and int.from_bytes(data[:2]) % 31 == 0 and data[0] & 15 == 8


def _decode_members(data: bytes, coding: _Coding, max_size: int, partial: bool) -> bytes:
    outputs: list[bytes] = []
    remaining_input = memoryview(data)
    member: _Member | None = coding.decode_member(remaining_input, max_size)
    while member:
        if len(outputs) == coding.max_members:
            raise EOFError(f"the body has over {coding.max_members} members")
        outputs.append(member.output)
        max_size -= len(member.output)
        if not max_size or (partial and member.input_size is None):
            break
        if member.input_size is None:
            raise EOFError("the stream is truncated")
        remaining_input = remaining_input[member.input_size :]
        if coding.magic and (padding := _PADDING.match(remaining_input)):
            remaining_input = remaining_input[padding.end() :]
        member = _decode_next_member(remaining_input, coding, max_size)
    return b"".join(outputs)


def _decode_next_member(data: memoryview, coding: _Coding, max_size: int) -> _Member | None:
    """Decode the member at the start of `data`. Return None if `data` is trailing garbage."""
    if not data or (coding.magic and not coding.magic.match(data)):
        return None
    if coding.magic:
        return coding.decode_member(data, max_size)
    # Without a signature, only a successful decode distinguishes a member from garbage.
    try:
        member = coding.decode_member(data, max_size)
    except _DECODE_ERRORS:
        return None
    return member if member.input_size or len(member.output) == max_size else None


def _decode_stream(
    create_decompressor: Callable[[], Any], data: memoryview, max_size: int
) -> _Member:
    decompressor = create_decompressor()
    outputs: list[bytes] = []
    offset = 0
    while offset < len(data) and max_size and not decompressor.eof:
        # `unused_data` is a copy. Passing all input to each member would take quadratic time.
        block = data[offset : offset + max(_FIRST_BLOCK_BYTES, 64 * offset)]
        outputs.append(decompressor.decompress(block, max_size))
        max_size -= len(outputs[-1])
        offset += len(block)
    input_size = offset - len(decompressor.unused_data) if decompressor.eof else None
    return _Member(b"".join(outputs), input_size)


def _decode_gzip(data: memoryview, max_size: int) -> _Member:
    """Decode one gzip member.

    The first is usually the only one, and then the input ends with its size (RFC 1952, 2.3.1). A
    buffer of that size is filled in one call, whereas a growing one is copied repeatedly.
    """
    is_first_member = len(data) == len(memoryview(data.obj))
    if is_first_member:
        expected_size = int.from_bytes(data[-4:], "little")
        decompressor = igzip_lib.IgzipDecompressor(igzip_lib.DECOMP_GZIP)
        output = decompressor.decompress(data, min(expected_size + 1, max_size))
        if decompressor.eof:
            return _Member(output, len(data) - len(decompressor.unused_data))
    return _decode_stream(functools.partial(isal_zlib.decompressobj, 31), data, max_size)


def _decode_brotli(data: memoryview, max_size: int) -> _Member:
    """Decode one Brotli stream.

    The library raises an error for input past the end of a stream, and does not report where that
    is. So after an error the input is decoded again in blocks, and the failing block by bytes.
    """
    valid_size = 0
    for block_size in (len(data) or 1, _BROTLI_BLOCK_BYTES, 1):
        decompressor = brotli.Decompressor()
        output = bytearray(decompressor.process(data[:valid_size], output_buffer_limit=max_size))
        try:
            while valid_size < len(data) and len(output) < max_size:
                block = data[valid_size : valid_size + block_size]
                output += decompressor.process(block, output_buffer_limit=max_size - len(output))
                valid_size += len(block)
                if decompressor.is_finished():
                    return _Member(bytes(output[:max_size]), valid_size)
            break
        except brotli.error:
            if block_size == 1:
                raise
    return _Member(bytes(output[:max_size]), None)


_GZIP = _Coding(_decode_gzip, re.compile(GZIP_MAGIC))
_RAW_DEFLATE = _Coding(
    functools.partial(_decode_stream, functools.partial(isal_zlib.decompressobj, -15)), None
)
_CODINGS = {
    "gzip": _GZIP,
    "x-gzip": _GZIP,
    "deflate": _Coding(
        functools.partial(_decode_stream, isal_zlib.decompressobj),
        re.compile(rb"\x78[\x01\x5e\x9c\xda]"),
    ),
    # A data frame or a skippable frame (RFC 8878, 3.1).
    "zstd": _Coding(
        functools.partial(
            _decode_stream, functools.partial(zstd.ZstdDecompressor, options=_ZSTD_OPTIONS)
        ),
        re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18"),
    ),
    "br": _Coding(_decode_brotli, None, max_members=1000),
}
