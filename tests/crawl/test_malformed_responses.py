"""Malformed responses and misconfigured servers are handled as a browser handles them."""

import gzip
import ssl
from datetime import UTC, datetime, timedelta
from functools import partial
from ipaddress import ip_address

import brotli
import pytest
import trustme
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from hypothesis import given, settings
from hypothesis import strategies as st

from searchengine.fetch.decompression import zstd
from searchengine.fetch.framing import ResponseFramer
from tests.crawl.test_bodies import crawl_routes
from tests.crawl.test_network import authority, create_tls_context  # noqa: F401
from tests.web import Response, make_html, make_redirect, serve_in_sequence, serve_leaf_page

HEAD_START = b"HTTP/1.1 200 OK\r\nContent-Type: text/html\r\n"
LENGTH_HEADER = b"Content-Length: {n}\r\n"
CHUNKED_HEADER = b"Transfer-Encoding: chunked\r\n"
CHUNKED_BODY = b"\r\n{x}\r\n{body}\r\n0\r\n\r\n"
FORGED_RESPONSE = HEAD_START + b"Content-Length: 9\r\n\r\n<p>forged"
MALFORMED = {
    "/no-colon": HEAD_START + b"just words\r\n" + LENGTH_HEADER + b"\r\n{body}",
    "/space": HEAD_START + b"X-A : b\r\nContent-Length : {n}\r\n\r\n{body}",
    "/folded": b"\r\n" + HEAD_START + b"X-A: b\r\n c\nContent-Length: {n}\n\n{body}",
    "/twice": HEAD_START + LENGTH_HEADER * 2 + b"\r\n{body}",
    "/listed": HEAD_START + b"Content-Length: {n}, {n}\r\n\r\n{body}",
    "/both": HEAD_START + b"Content-Length: 5\r\n" + CHUNKED_HEADER + CHUNKED_BODY,
    "/junk": HEAD_START + LENGTH_HEADER + b"\r\n{body}\0junk\r\n",
    "/second": HEAD_START + LENGTH_HEADER + b"\r\n{body}" + FORGED_RESPONSE,
    "/chunks-junk": HEAD_START + CHUNKED_HEADER + CHUNKED_BODY + b"junk",
    "/chunks-second": HEAD_START + CHUNKED_HEADER + CHUNKED_BODY + FORGED_RESPONSE,
}
WELL_FORMED = {
    "/many": HEAD_START + b"Set-Cookie: a=b\r\n" * 130 + LENGTH_HEADER + b"\r\n{body}",
    "/hints": b"HTTP/1.1 103 Early Hints\r\nLink: </a>\r\n\r\n"
    + HEAD_START
    + CHUNKED_HEADER
    + CHUNKED_BODY,
}


def fill_template(template, body):
    with_sizes = template.replace(b"{n}", b"%d" % len(body)).replace(b"{x}", b"%x" % len(body))
    return with_sizes.replace(b"{body}", body)


class RawRoute:
    """A route that sends the raw bytes of each path's template, and keeps the connection open."""

    def __init__(self, templates):
        self.templates = templates
        self.connections = {}

    def __call__(self, request):
        self.connections.setdefault(request.client_address, []).append(request.path)
        request.wfile.write(
            fill_template(self.templates[request.path], make_html(text=request.path).encode())
        )
        request.send_full_response = lambda response: None
        return ""


def test_malformed_responses_are_stored_and_their_connections_are_not_reused(web, project):
    project.accelerate_clock(4)
    raw_route = RawRoute(MALFORMED | WELL_FORMED)
    site, pages, _ = crawl_routes(project, web, dict.fromkeys(raw_route.templates, raw_route))
    assert {path: pages[path].html for path in raw_route.templates} == {
        path: make_html(text=path) for path in raw_route.templates
    }
    assert len(site.paths) == len(pages)
    paths_before_reuse = {path for paths in raw_route.connections.values() for path in paths[:-1]}
    assert paths_before_reuse.isdisjoint(MALFORMED)
    assert list(WELL_FORMED) in raw_route.connections.values()


def test_partial_body_is_never_stored(web, project):
    raw_route = RawRoute(
        {
            "/differ": HEAD_START + b"Content-Length: 20\r\n" + LENGTH_HEADER + b"\r\n{body}",
            "/short": HEAD_START + b"Content-Length: 20\r\n\r\n{body}",
        }
    )
    routes = dict.fromkeys(raw_route.templates, raw_route)
    for name, compress in (("br", partial(brotli.compress, quality=2)), ("zstd", zstd.compress)):
        body = compress(make_html(*range(2000)).encode())
        routes[f"/{name}"] = Response(body[:-9], headers={"Content-Encoding": name})
        routes[f"/{name}-bomb"] = Response(
            compress(bytes(40 << 20)), headers={"Content-Encoding": name}
        )
    _, pages, read_state = crawl_routes(project, web, routes, RETRY_TIMES=0)
    assert list(pages) == ["/"]
    causes = [read_state(path).split(": ")[1] for path in routes]
    assert causes == ["not HTTP", "broken body", *["broken body", "too large"] * 2]


@settings(derandomize=True, max_examples=300)
@given(st.sampled_from([*MALFORMED.values(), *WELL_FORMED.values()]), st.lists(st.integers(1, 150)))
def test_framing_is_independent_of_read_boundaries(template, offsets):
    def parse_pieces(pieces):
        framer = ResponseFramer(has_body=True)
        data = b"".join(map(framer.feed_data, pieces))
        return data, framer.is_ambiguous

    data = fill_template(template, b"<p>a</html>")
    offsets = sorted(set(offsets))
    pieces = [data[start:end] for start, end in zip([0, *offsets], [*offsets, None], strict=True)]
    assert parse_pieces(filter(None, pieces)) == parse_pieces([data])


def test_content_encodings_and_types_are_parsed_as_in_a_browser(web, project):
    def make_encoded_response(name, *compressors):
        body = f"<p>{name} {len(compressors)}".encode()
        for compress in compressors:
            body = compress(body)
        return Response(body, headers={"Content-Encoding": name})

    def make_typed_route(*content_types):
        def handle_request(request):
            body = f"<p>中文 {content_types}".encode("gbk")
            request.send_response(200)
            for content_type in content_types:
                request.send_header("Content-Type", content_type)
            request.send_header("Content-Length", len(body))
            request.end_headers()
            request.wfile.write(body)

        return handle_request

    routes = {
        "/br": make_encoded_response("br", brotli.compress),
        "/zstd": make_encoded_response("zstd", zstd.compress),
        "/twice": make_encoded_response("gzip, gzip", gzip.compress, gzip.compress),
        "/undeclared": make_encoded_response("gzip", gzip.compress, gzip.compress),
        "/repeated": make_encoded_response("gzip,gzip", gzip.compress),
        "/mixed": make_encoded_response("gzip, br", gzip.compress, brotli.compress),
        "/last": make_typed_route("text/plain", "text/html; charset=gbk"),
        "/charset": make_typed_route("text/html; charset=gbk", "text/html", "*/*"),
        "/plain": make_typed_route("text/html", "text/plain"),
    }
    site, pages, _ = crawl_routes(project, web, routes)
    assert set(pages) == {"/", *routes} - {"/plain"}
    assert all(pages[path].html.startswith("<p>") for path in pages if path != "/")
    assert "中文" in pages["/last"].html and "中文" in pages["/charset"].html
    assert site.requests[0].headers["Accept-Encoding"] == "gzip, deflate, br, zstd"


def test_broken_body_of_a_redirect_or_robots_txt_404_is_ignored(web, project):
    def send_truncated_redirect(request):
        request.send_head(302, {"Location": "/b", "Content-Length": 99})

    wrong_encoding = {"Content-Encoding": "gzip"}
    routes = {
        "/": make_html("/301", "/302"),
        "/robots.txt": Response("none", 404, wrong_encoding),
        "/302": send_truncated_redirect,
    }
    site = web.start_site(
        routes | {"/301": Response("moved", 301, wrong_encoding | {"Location": "/a"})},
        serve_leaf_page,
    )
    project.crawl(site)
    assert sorted(site.paths) == ["/", "/301", "/302", "/a", "/b"]


def test_closed_keep_alive_connection_does_not_count_as_a_retry(web, project):
    def handle_request(request):
        is_used = hasattr(request, "is_used")
        request.is_used = True
        return None if is_used else make_html(*(f"/{n}" for n in range(20)), text=request.path)

    site = web.start_site(default=handle_request)
    project.crawl(site, RETRY_TIMES=0, DOWNLOAD_DELAY=0.05)
    assert len(project.read_pages()) == 21 and len(site.paths) <= 23
    assert min(site.get_request_intervals()) >= 0.05


def test_proxy_407_is_not_treated_as_the_response_of_the_site(web, project):
    proxy = web.start_site(default=serve_leaf_page)
    rules = Response("User-agent: *\nDisallow: /no", content_type="text/plain")
    proxy.routes["http://a.test/robots.txt"] = serve_in_sequence(Response("", 407), rules)
    proxy.routes["http://a.test/"] = make_html("/no", "/yes")
    project.env["http_proxy"] = proxy.url("")
    project.crawl("a.test")
    assert sorted(project.read_pages()) == ["http://a.test/", "http://a.test/yes"]


@pytest.mark.parametrize("cipher", ["AES128-GCM-SHA256", "ECDHE-RSA-AES128-SHA"])
def test_legacy_cipher_suites_are_accepted(web, project, authority, cipher):  # noqa: F811
    context = create_tls_context(authority, "127.3.0.1", key_type=trustme.KeyType.RSA)
    context.maximum_version = ssl.TLSVersion.TLSv1_2
    context.set_ciphers(cipher)
    project.crawl(web.start_site(None, serve_leaf_page, "127.3.0.1", context))
    assert len(project.read_records()) == 1


def create_leaf_only_context(directory, issuer, address, issuer_url):
    """Return a server TLS context that omits the intermediate certificate of ``issuer``."""
    key = ec.generate_private_key(ec.SECP256R1())
    now = datetime.now(UTC)
    name = x509.load_pem_x509_certificate(issuer.cert_pem.bytes()).subject
    issuer_location = x509.UniformResourceIdentifier(issuer_url)
    access = x509.AccessDescription(x509.AuthorityInformationAccessOID.CA_ISSUERS, issuer_location)
    certificate = (
        x509.CertificateBuilder(name, x509.Name.from_rfc4514_string("CN=a"), key.public_key(), 1)
        .not_valid_before(now - timedelta(1))
        .not_valid_after(now + timedelta(1))
        .add_extension(x509.SubjectAlternativeName([x509.IPAddress(ip_address(address))]), False)
        .add_extension(x509.AuthorityInformationAccess([access]), False)
        .sign(
            serialization.load_pem_private_key(issuer.private_key_pem.bytes(), None),
            hashes.SHA256(),
        )
    )
    pem = serialization.Encoding.PEM
    no_encryption = serialization.NoEncryption()
    private_key_pem = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, no_encryption)
    (directory / address).write_bytes(certificate.public_bytes(pem) + private_key_pem)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(directory / address)
    return context


def test_missing_intermediate_is_fetched_and_trusted_only_under_a_known_root(
    web,
    project,
    authority,  # noqa: F811
):
    genuine = authority.create_child_ca()
    forged = trustme.CA()
    certificate_site = web.start_site(address="127.3.0.9")
    private_site = web.start_site(address="127.9.0.9")
    certificate_site.routes["/moved"] = make_redirect("/real")
    for name, issuer in (("/real", genuine), ("/forged", forged)):
        der = ssl.PEM_cert_to_DER_cert(issuer.cert_pem.bytes().decode())
        certificate_site.routes[name] = Response(der, content_type="application/pkix-cert")
    chains = [
        (genuine, certificate_site.url("/moved")),
        (forged, certificate_site.url("/forged")),
        (authority.create_child_ca(), private_site.url("/hidden")),
    ]
    valid_site, *invalid_sites = [
        web.start_site(
            None,
            serve_leaf_page,
            f"127.3.0.{n}",
            create_leaf_only_context(project.directory, issuer, f"127.3.0.{n}", url),
        )
        for n, (issuer, url) in enumerate(chains, 1)
    ]
    project.crawl(valid_site, *invalid_sites, ALLOWED_NETWORKS="127.3.0.0/24")
    assert list(project.read_pages()) == [valid_site.url()]
    assert all(
        project.read_url_state(site.url()).startswith("error: certificate")
        for site in invalid_sites
    )
    assert not (private_site.requests or invalid_sites[0].requests or invalid_sites[1].requests)
