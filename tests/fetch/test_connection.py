"""The serialization of requests, the parsing of responses, and the choice of a connection."""

import asyncio
import socket
import ssl
from contextlib import asynccontextmanager, closing
from itertools import pairwise
from unittest.mock import AsyncMock

import pytest
import trustme
import uvloop
from hypothesis import given, settings
from hypothesis import strategies as st

from searchengine.fetch.client import HttpClient
from searchengine.fetch.connection import ResponseParser
from searchengine.fetch.connector import ConnectionPool, Connector
from searchengine.fetch.serialization import serialize_request, serialize_tunnel_request
from searchengine.fetch.tls import create_tls_context
from searchengine.fetch.transfer import MalformedResponseError, Transfer
from searchengine.reasons import FetchError
from tests.web import make_proxy_route, serve_leaf_page

OK = b"HTTP/1.1 200 OK\r\n"
CHUNKED = OK + b"Transfer-Encoding: chunked\r\n\r\n"
COMPLETE_RESPONSE = OK + b"Content-Length: 4\r\n\r\nbody"


def make_transfer(url="http://h.test/a?b", **fields):
    return Transfer(url=url, timeout=5, **fields)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, "GET /a?b HTTP/1.1|Host: h.test|Accept: */*||"),
        (
            {"url": "http://h.test.:81/", "keep_alive": False},
            "GET / HTTP/1.1|Host: h.test:81|Accept: */*|Connection: close||",
        ),
        (
            {"headers": [("accept", "a"), ("X", "1"), ("X", "2"), ("host", "other")]},
            "GET /a?b HTTP/1.1|host: other|accept: a|X: 1|X: 2||",
        ),
        (
            {"method": "POST", "request_body": b"xy", "headers": [("Content-Length", "9")]},
            "POST /a?b HTTP/1.1|Host: h.test|Accept: */*|Content-Length: 2"
            "|Content-Type: application/octet-stream||xy",
        ),
        ({"method": "DELETE"}, "DELETE /a?b HTTP/1.1|Host: h.test|Accept: */*|Content-Length: 0||"),
        (
            {"proxy": "http://a:%62@p.test"},
            "GET http://h.test/a?b HTTP/1.1|Host: h.test|Accept: */*"
            "|Proxy-Authorization: Basic YTpi||",
        ),
        (
            {"url": "https://h.test/", "proxy": "http://a:b@p.test"},
            "GET / HTTP/1.1|Host: h.test|Accept: */*||",
        ),
    ],
)
def test_request_serialization(fields, expected):
    assert serialize_request(make_transfer(**fields)) == expected.replace("|", "\r\n").encode()


def test_tunnel_request_has_only_the_headers_for_the_proxy():
    transfer = make_transfer("https://[::1]/a", headers=[("Cookie", "a=b")])
    assert serialize_tunnel_request(transfer, "http://a:b@p.test") == (
        b"CONNECT [::1]:443 HTTP/1.1\r\nHost: [::1]:443\r\nProxy-Authorization: Basic YTpi\r\n\r\n"
    )


@pytest.mark.parametrize(
    "fields",
    [
        {"headers": [("X", "a\r\nY: b")]},
        {"headers": [("X\nY", "a")]},
        {"method": "GET /other"},
        {"url": "http://h.test/a\nb"},
    ],
)
def test_request_with_a_control_character_or_an_invalid_method_is_rejected(fields):
    with pytest.raises(ValueError, match="control character"):
        serialize_request(make_transfer(**fields))


def parse_pieces(pieces, **fields):
    transfer = make_transfer(**fields)
    with closing(ResponseParser(transfer)) as parser:
        for piece in pieces:
            parser.feed_data(piece)
        allows_reuse = parser.allows_reuse
        parser.feed_eof()
        return transfer, parser.take_body(), allows_reuse


@settings(derandomize=True, max_examples=300)
@given(
    st.sampled_from(
        [
            (COMPLETE_RESPONSE, True),
            (b"HTTP/1.1 100 Continue\r\n\r\n" * 2 + COMPLETE_RESPONSE, True),
            (CHUNKED + b"1;a=b\r\nb\r\n3 \r\nody\r\n0\r\nTrailer: x\r\n\r\n", True),
            (CHUNKED + b"4\r\nbody\n0\r\n\n", True),
            (CHUNKED + b"4\r\nbody\r\n0\r\n\r\n" + COMPLETE_RESPONSE, False),
            (COMPLETE_RESPONSE * 2, False),
            (COMPLETE_RESPONSE.replace(b"1.1", b"1.0"), False),
            (OK + b"Connection: close\r\nContent-Length: 4\r\n\r\nbody", False),
            (OK + b"Connection: Upgrade\r\nUpgrade: h2\r\nContent-Length: 4\r\n\r\nbody", True),
            (OK + b"X: \x01\xff \r\n\r\nbody", False),
        ]
    ),
    st.sets(st.integers(1, 120)),
)
def test_parsing_is_independent_of_read_boundaries(case, offsets):
    data, expected_reuse = case
    bounds = [0, *sorted(offsets), None]
    pieces = filter(None, (data[start:end] for start, end in pairwise(bounds)))
    transfer, body, allows_reuse = parse_pieces(pieces)
    assert (transfer.status, transfer.reason_phrase) == (200, "OK")
    assert (body, allows_reuse) == (b"body", expected_reuse)
    assert b"Trailer" not in transfer.header_values


@pytest.mark.parametrize(("method", "status"), [("HEAD", b"200"), ("GET", b"304")])
def test_bodiless_response_ends_at_its_head_whatever_its_content_length(method, status):
    head = b"HTTP/1.1 %s X\r\nContent-Length: 99\r\n\r\n" % status
    assert parse_pieces([head], method=method, max_bytes=9)[1:] == (b"", True)


def test_connection_is_not_reused_after_an_unrequested_upgrade():
    data = b"HTTP/2.0 101\r\nContent-Length: 5\r\nConnection: Upgrade\r\nUpgrade: h2\r\n\r\nframe"
    transfer, body, allows_reuse = parse_pieces([data])
    assert (transfer.status, body, allows_reuse) == (101, b"", False)


@pytest.mark.parametrize(
    "pieces",
    [
        [b"SSH-2.0-server\r\n"],
        [OK + b"X: y\r\n" * 1001 + b"\r\n"],
        [OK + b"X: " + b"y" * 40_000 + b"\r\n\r\n"],
        [OK + b"X: ", *[b"y" * 100_000] * 3],
        [b"HTTP/1.1 100 Continue\r\n\r\n" * 4000] * 3,
        [CHUNKED + b"0\r\nX: ", *[b"y" * 100_000] * 3],
        [CHUNKED + b"no size\r\n"],
    ],
    ids=lambda pieces: repr(pieces[0][:30]),
)
def test_invalid_or_unbounded_framing_is_rejected(pieces):
    transfer = make_transfer()
    with closing(ResponseParser(transfer)) as parser, pytest.raises(MalformedResponseError):
        for piece in pieces:
            parser.feed_data(piece)


def create_client(addresses=("127.0.0.1",), max_idle_count=8, idle_seconds=5, authority=None):
    resolver = AsyncMock()
    resolver.resolve_allowed_addresses.return_value = list(addresses)
    resolver.resolve_proxy_addresses.return_value = list(addresses)
    context = create_tls_context(verify=bool(authority))
    if authority:
        authority.configure_trust(context)
    pool = ConnectionPool(max_idle_count, idle_seconds)
    return closing(HttpClient(Connector(resolver, None), pool, context))


@asynccontextmanager
async def serve_bytes(response, *, awaits_request=True):
    """Yield the URL of a server that sends ``response``, and a queue of its closed connections."""
    closed_connections = asyncio.Queue()

    async def handle_connection(reader, writer):
        with closing(writer):
            if not awaits_request:
                writer.write(response)
            while await reader.read(4096):
                writer.write(response * awaits_request)
        closed_connections.put_nowait(writer)

    async with await asyncio.start_server(handle_connection, "127.0.0.1", 0) as server:
        yield f"http://h.test:{server.sockets[0].getsockname()[1]}/", closed_connections


async def fetch_url(client, url, **fields):
    transfer = make_transfer(url, **fields)
    await client.fetch_response(transfer)
    return transfer


def test_idle_connections_are_limited_in_number_and_time():
    async def run_test():
        async with serve_bytes(COMPLETE_RESPONSE) as (url, closed_connections):
            with create_client(max_idle_count=1, idle_seconds=0.3) as client:
                urls = [url, url, url.replace("h.test", "other.test")]
                transfers = [await fetch_url(client, url) for url in urls]
                assert [each.is_connection_reused for each in transfers] == [False, True, False]
                assert [each.keep_alive for each in transfers] == [True, True, False]
                for _ in range(2):
                    await asyncio.wait_for(closed_connections.get(), 5)
                assert not (await fetch_url(client, url)).is_connection_reused

    asyncio.run(run_test())


def test_next_address_is_tried_when_a_connection_is_refused():
    async def run_test():
        async with serve_bytes(COMPLETE_RESPONSE) as (url, _):
            with socket.socket() as unused, create_client(["127.0.0.2", "127.0.0.1"]) as client:
                unused.bind(("127.0.0.2", int(url.rstrip("/").rpartition(":")[2])))
                transfer = await fetch_url(client, url)
        assert (transfer.peer_address, transfer.raw_body) == ("127.0.0.1", b"body")

    asyncio.run(run_test())


def test_greeting_of_another_protocol_is_reported_as_not_http():
    async def run_test():
        async with serve_bytes(b"220 mail\r\n", awaits_request=False) as (url, _):
            with create_client() as client, pytest.raises(FetchError, match="not HTTP"):
                await fetch_url(client, url)

    asyncio.run(run_test())


def test_large_body_arrives_whole_and_its_connection_is_reused():
    body = bytes(range(256)) * 8192

    async def run_test():
        async with serve_bytes(OK + b"Content-Length: %d\r\n\r\n%s" % (len(body), body)) as (
            url,
            _,
        ):
            with create_client() as client:
                for is_reused in (False, True):
                    transfer = await fetch_url(client, url)
                    with transfer.raw_body as file:
                        file.seek(0)
                        assert (file.read(), transfer.is_connection_reused) == (body, is_reused)

    asyncio.run(run_test())


def test_rejected_tunnel_is_reported_as_a_proxy_error():
    async def run_test():
        async with serve_bytes(b"HTTP/1.1 403 No\r\nContent-Length: 2\r\n\r\nno") as (url, _):
            with create_client() as client, pytest.raises(FetchError, match=r"proxy.*HTTP 403"):
                await fetch_url(client, "https://site.test/", proxy=url)

    asyncio.run(run_test())


@pytest.mark.parametrize("loop_factory", [None, uvloop.new_event_loop])
def test_https_is_tunnelled_through_an_https_proxy(web, loop_factory):
    authority = trustme.CA()
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("site.test", "proxy.test").configure_cert(context)
    site = web.start_site(None, serve_leaf_page, tls=context)
    proxy = web.start_site(None, make_proxy_route(site), tls=context)
    proxy_url = proxy.url("", host="proxy.test")

    async def run_test():
        with create_client([proxy.address], authority=authority) as client:
            for is_reused in (False, True):
                transfer = await fetch_url(client, "https://site.test/a", proxy=proxy_url)
                assert (transfer.status, transfer.is_connection_reused) == (200, is_reused)
            with pytest.raises(FetchError, match="certificate"):
                await fetch_url(client, "https://mismatch.test/", proxy=proxy_url)

    asyncio.run(run_test(), loop_factory=loop_factory)
    assert site.paths == ["/a", "/a"]


@pytest.mark.parametrize("wait_seconds", [0, 0.05], ids=["pending", "idle"])
def test_request_uses_the_one_connection_that_was_opened_for_it(wait_seconds):
    response = OK + b"Connection: close\r\nContent-Length: 4\r\n\r\nbody"

    async def run_test():
        async with serve_bytes(response) as (url, closed_connections):
            with create_client() as client:
                for _ in range(2):
                    client.start_preconnection(url.rstrip("/"))
                    await asyncio.sleep(wait_seconds)
                transfer = await fetch_url(client, url)
        assert (transfer.raw_body, transfer.is_connection_reused) == (b"body", True)
        assert closed_connections.qsize() == 1

    asyncio.run(run_test())


def test_failed_preconnection_leaves_the_error_to_the_request():
    async def run_test():
        with socket.socket() as unused, create_client() as client:
            unused.bind(("127.0.0.1", 0))
            origin = f"http://h.test:{unused.getsockname()[1]}"
            client.start_preconnection(origin)
            with pytest.raises(FetchError, match="Connection refused"):
                await fetch_url(client, origin + "/")

    asyncio.run(run_test())
