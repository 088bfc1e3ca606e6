"""Bodies with several members, trailing bytes and transfer codings."""

import base64
import gzip
import hashlib
import itertools
import random
import struct
import zlib
from compression import zstd

import brotli
import pytest

from searchengine.fetch.decompression import decompress_body
from searchengine.reasons import FetchError
from tests.crawl.test_bodies import crawl_routes
from tests.crawl.test_warc import read_verified_records
from tests.web import generate_text

LIMIT = 1 << 20
COMPRESSORS = {
    "gzip": ("gzip", gzip.compress),
    "zlib": ("deflate", zlib.compress),
    "raw-deflate": ("deflate", lambda data: zlib.compress(data, wbits=-15)),
    "br": ("br", lambda data: brotli.compress(data, quality=4)),
    "zstd": ("zstd", zstd.compress),
}
TRAILERS = [b"", b"\n", b"\r\n\r\n", bytes(7), b"<!-- served in 3 ms -->" * 40]


def split_randomly(rng, data, max_parts):
    offsets = sorted(rng.choices(range(len(data) + 1), k=rng.randrange(max_parts)))
    return [data[start:end] for start, end in itertools.pairwise([0, *offsets, len(data)])]


def create_skippable_frame(rng):
    content = rng.randbytes(rng.choice([0, 5, 3000]))
    return struct.pack("<II", 0x184D2A50 + rng.randrange(16), len(content)) + content


def compress_in_members(rng, format_name, data):
    members = [COMPRESSORS[format_name][1](part) for part in split_randomly(rng, data, 6)]
    if format_name == "zstd":
        for _ in range(rng.randrange(4)):
            members.insert(rng.randrange(len(members) + 1), create_skippable_frame(rng))
    return b"".join(members)


def encode_chunks(chunks):
    return b"".join(b"%x\r\n%s\r\n" % (len(c), c) for c in chunks if c) + b"0\r\n\r\n"


def create_raw_route(headers, segments):
    def send_segments(request):
        head = b"HTTP/1.1 200 OK\r\nContent-Type: text/html\r\nConnection: close\r\n"
        request.wfile.write(head + headers.encode() + b"\r\n\r\n")
        for segment in segments:
            request.wfile.write(segment)

    return send_segments


@pytest.mark.parametrize("format_name", COMPRESSORS)
def test_all_members_are_decoded_up_to_the_limit(format_name):
    encoding = COMPRESSORS[format_name][0]
    for seed in range(150):
        rng = random.Random(seed)
        expected = rng.randbytes(rng.choice([1, 300, 5000, 80_000])) + b"a" * rng.choice(
            [0, 90_000]
        )
        body = compress_in_members(rng, format_name, expected) + rng.choice(TRAILERS)
        assert decompress_body(body, encoding, LIMIT) == expected, seed
        limit = rng.randrange(len(expected))
        assert decompress_body(body, encoding, limit) == expected[: limit + 1], seed


@pytest.mark.parametrize("format_name", COMPRESSORS)
def test_truncated_member_is_an_error(format_name):
    encoding, compress = COMPRESSORS[format_name]
    member = compress(generate_text(1).encode())
    has_signature = format_name not in ("br", "raw-deflate")
    for prefix in [b"", member] if has_signature else [b""]:
        for size in range(4, len(member)):
            with pytest.raises(FetchError, match="broken body"):
                decompress_body(prefix + member[:size], encoding, LIMIT)


@pytest.mark.parametrize("format_name", ["gzip", "zlib", "zstd"])
def test_thousands_of_members_are_decoded(format_name):
    encoding, compress = COMPRESSORS[format_name]
    assert decompress_body(compress(b"row\n") * 5000, encoding, LIMIT) == b"row\n" * 5000
    with pytest.raises(FetchError, match="members"):
        decompress_body(compress(b"") * 60_000, encoding, LIMIT)


@pytest.mark.parametrize("declared_size", [0, 10, 5000, 2**32 - 1])
def test_gzip_output_does_not_depend_on_the_last_four_bytes(declared_size):
    page = generate_text(1, 400).encode()
    body = gzip.compress(page) * 2 + b"junk" + struct.pack("<I", declared_size)
    assert decompress_body(body, "gzip", LIMIT) == page * 2


def test_gzip_member_with_a_wrong_checksum_is_an_error():
    body = bytearray(gzip.compress(b"<p>page"))
    body[-6] ^= 1
    with pytest.raises(FetchError, match="broken body"):
        decompress_body(bytes(body), "gzip", LIMIT)


def test_crawl_stores_and_archives_bodies_split_at_any_boundary(web, project):
    framings = [
        "Content-Encoding: {}\r\nTransfer-Encoding: chunked",
        "Transfer-Encoding: {}, chunked",
        "Transfer-Encoding: {}\r\nTransfer-Encoding: Chunked",
        "Transfer-Encoding: {}",
        "Content-Encoding: gzip\r\nTransfer-Encoding: {},chunked",
    ]
    routes = {}
    expected_pages = {}
    expected_entities = {}
    cases = itertools.product(COMPRESSORS, framings, range(2))
    for seed, (format_name, framing, _) in enumerate(cases):
        rng = random.Random(seed)
        path = f"/{seed}"
        expected_pages[path] = f"<p>{generate_text(seed, 400)}"
        entity = expected_pages[path].encode()
        if framing.startswith("Content-Encoding: gzip"):
            entity = gzip.compress(entity)
        body = compress_in_members(rng, format_name, entity) + rng.choice(TRAILERS)
        expected_entities[path] = body if framing == framings[0] else entity
        if framing.lower().endswith("chunked"):
            body = encode_chunks(split_randomly(rng, body, 20))
        headers = framing.format(COMPRESSORS[format_name][0])
        routes[path] = create_raw_route(headers, split_randomly(rng, body, 8))
    bomb = encode_chunks([gzip.compress(bytes(40 << 20))])
    routes["/bomb"] = create_raw_route("Transfer-Encoding: gzip, chunked", [bomb])

    site, pages, get_status = crawl_routes(project, web, routes, WARC_DIR="warc")

    assert {path: page.html for path, page in pages.items() if path != "/"} == expected_pages
    assert get_status("/bomb").startswith("error: too large")
    records = read_verified_records(project.directory / "warc")
    for path, entity in expected_entities.items():
        [(warc_headers, block)] = records["response", site.url(path)]
        digest = base64.b32encode(hashlib.sha1(entity).digest()).decode()
        assert warc_headers["WARC-Payload-Digest"] == f"sha1:{digest}"
        http_headers, _, payload = block.partition(b"\r\n\r\n")
        assert payload == entity
        assert b"\nTransfer-Encoding" not in http_headers
