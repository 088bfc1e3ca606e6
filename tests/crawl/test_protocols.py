"""Basic authentication, cookies, TLS cipher suites, entity tags and the Link header."""

import base64
import os
import ssl
import time

import pytest
import trustme

from searchengine.config.secrets import BasicAuth
from searchengine.crawl.page_parser import find_canonical_url
from searchengine.errors import InvalidInputError
from searchengine.fetch.cookies import apply_set_cookie_headers, select_cookies
from tests.apache_server import run_apache
from tests.crawl.test_bodies import crawl_routes
from tests.crawl.test_network import authority, create_tls_context  # noqa: F401
from tests.web import Response, generate_text, make_html, make_redirect, serve_leaf_page


@pytest.mark.parametrize(
    ("domain", "url", "expected"),
    [
        ("example.test", "https://example.test:8443/", True),
        (".Example.test", "http://www.example.test/", True),
        ("example.test", "https://notexample.test/", False),
        ("example.test", "https://example.test.other.test/", False),
        ("example.test:8443", "https://example.test:8443/", True),
        ("example.test:8443", "https://example.test/", False),
        ("example.test:443", "https://example.test/", True),
        ("https://example.test/", "http://example.test/", False),
        ("bücher.test", "http://xn--bcher-kva.test:81/", True),
        ("[::1]", "http://[::1]:81/", True),
        ("intranet", "http://intranet:81/", True),
    ],
)
def test_basic_auth_domain_matching(domain, url, expected):
    assert BasicAuth.from_credentials("user", "password", domain).applies_to(url) is expected


def test_invalid_basic_auth_domain_is_rejected():
    with pytest.raises(InvalidInputError, match="HTTPAUTH_DOMAIN"):
        BasicAuth.from_credentials("user", "password", "two words")


def test_basic_auth_on_a_port_with_a_non_ascii_password(web, project):
    expected = "Basic " + base64.b64encode("用户:密码abc".encode()).decode()
    other_site = web.start_site(default=serve_leaf_page)

    def require_login(request):
        if request.headers["Authorization"] != expected:
            return Response(status=401)
        return make_html("/a", text=request.path)

    site = web.start_site(default=require_login)
    project.crawl(
        site,
        other_site,
        HTTPAUTH_USER="用户",
        HTTPAUTH_PASS="密码abc",
        HTTPAUTH_DOMAIN=site.address,
    )
    assert set(project.read_pages()) == {site.url(), site.url("/a"), other_site.url()}
    assert not any("Authorization" in request.headers for request in other_site.requests)


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("/wiki/a", "id=slash id=wiki first=new id=root"),
        ("/wiki", "id=wiki first=new id=root"),
        ("/wikipedia", "first=new id=root"),
    ],
)
def test_cookies_are_ordered_by_path_length_then_creation(path, expected):
    headers = [b"first=old", b"id=root", b"id=wiki; Path=/wiki", b"id=slash; Path=/wiki/"]
    jar = apply_set_cookie_headers(
        [], "http://h.test/", [*headers, b"first=new", b"control=a\x01b"], 1
    )
    cookies = select_cookies(jar, f"http://h.test{path}", 2)
    assert " ".join(map("=".join, cookies)) == expected


def test_cookies_are_sent_back_byte_for_byte(web, project):
    # In UTF-8, à ends in 0xA0 and 关 contains 0x85. Both are whitespace in Latin-1.
    pairs = [b"id=wiki", b"id=root", "utf8=关à".encode(), "gbk=北京".encode("gbk")]

    def set_cookies(request):
        lines = [pairs[1], pairs[0] + b"; Path=/wiki", *pairs[2:]]
        headers = b"".join(b"Set-Cookie: %s\r\n" % line for line in lines)
        request.wfile.write(b"HTTP/1.1 302 Found\r\nLocation: /wiki/a\r\n%s\r\n" % headers)

    routes = {"/": set_cookies, "/wiki/a": make_html("/wiki/b"), "/wiki/b": make_redirect("/other")}
    anonymous_site = web.start_site(routes, serve_leaf_page)
    signed_in_site = web.start_site(routes, serve_leaf_page)
    cookie_line = f"{signed_in_site.address}\tFALSE\t/\tFALSE\t0\tfile\t上海\n"
    (project.directory / "cookies.txt").write_text(cookie_line)
    project.crawl(anonymous_site, signed_in_site, COOKIES_FILE="cookies.txt")
    for site, from_file in ((anonymous_site, []), (signed_in_site, ["file=上海".encode()])):
        cookies_by_path = {
            request.path: request.headers.get("Cookie", "").encode("latin-1")
            for request in site.requests
        }
        assert (
            cookies_by_path["/wiki/a"]
            == cookies_by_path["/wiki/b"]
            == b"; ".join([pairs[0], *from_file, *pairs[1:]])
        )
        assert cookies_by_path["/other"] == b"; ".join([*from_file, *pairs[1:]])


# From `openssl dhparam 1024`, which takes seconds.
DH_PARAMETERS = """\
-----BEGIN DH PARAMETERS-----
MIGHAoGBAMyEfdPDxW8fTI24Nkkw0gDY3kjh1J1wxNJqfLL8zLyR2y94ew6lkxGT
ntPWrIC0jwUPQn4MJziT4nUX4KVrgw0eyFPM4XRu9zsSPiyI7CjmVSHELSm1YC3Z
PPNCFOW5+QHEfUarptai6rRwG4y9tCteabOHTkSqM2JlR0XD3vlfAgEC
-----END DH PARAMETERS-----
"""


def test_server_that_prefers_a_1024_bit_dh_group_is_fetched(web, project, authority):  # noqa: F811
    (project.directory / "dh.pem").write_text(DH_PARAMETERS)
    context = create_tls_context(authority, "127.3.0.1", key_type=trustme.KeyType.RSA)
    context.maximum_version = ssl.TLSVersion.TLSv1_2
    context.set_ciphers("@SECLEVEL=0:DHE-RSA-AES128-GCM-SHA256:AES128-GCM-SHA256")
    context.load_dh_params(project.directory / "dh.pem")
    site = web.start_site(None, serve_leaf_page, "127.3.0.1", context)
    project.crawl(site)
    assert list(project.read_pages()) == [site.url()]


def test_apache_with_mod_deflate_returns_304_only_for_unchanged_pages(project):
    modified_at = int(time.time()) - 1000
    new_mtimes = {"same-second": modified_at + 0.5, "rolled-back": modified_at - 500}
    with run_apache() as (origin, directory):

        def write_page(name, version, mtime):
            path = directory / "htdocs" / name
            path.write_text(make_html(*new_mtimes, text=generate_text((name, version), 200)))
            os.utime(path, (mtime, mtime))

        def crawl_and_read_statuses():
            (directory / "access.log").write_text("")
            project.crawl(f"{origin}/unchanged", JOBDIR=None)
            statuses = dict(map(str.split, (directory / "access.log").read_text().splitlines()))
            return [statuses[f"/{name}"] for name in ("unchanged", *new_mtimes)]

        for name in ("unchanged", *new_mtimes):
            write_page(name, 1, modified_at)
        assert crawl_and_read_statuses() == ["200", "200", "200"]
        for name, mtime in new_mtimes.items():
            write_page(name, 2, mtime)
        assert crawl_and_read_statuses() == ["304", "200", "200"]
        assert crawl_and_read_statuses() == ["304", "304", "304"]
    for name in new_mtimes:
        assert generate_text((name, 2), 200) in project.read_pages()[f"{origin}/{name}"].html


@pytest.mark.parametrize(
    ("headers", "expected"),
    [
        (["<http://h/a>; rel=canonical"], "http://h/a"),
        (['</s.css>; rel=preload, <../a,b;c> ; REL = "alternate Canonical"'], "http://h/a,b;c"),
        (
            ["</next>; rel=next", '</a>; title="x, </b>; rel=canonical"; rel=canonical'],
            "http://h/a",
        ),
        (['</a>; title="; rel=canonical"'], ""),
        (["</a>; rel=next; rel=canonical"], ""),
        (['</a>; rel=canonical; anchor="/other"'], ""),
        (["<http://[>; rel=canonical"], ""),
        (["</\xe4\xb8\xad>; rel=canonical"], "http://h/%E4%B8%AD"),
    ],
)
def test_link_header_parsing(headers, expected):
    assert find_canonical_url(headers, "http://h/d/page") == expected


def test_canonical_link_header_is_stored_unless_the_page_has_its_own(web, project):
    headers = {"Link": '<original>; rel="canonical"'}
    routes = {
        "/header": Response("<base href=/elsewhere/><p>header", headers=headers),
        "/element": Response("<link rel=canonical href=/own><p>element", headers=headers),
    }
    site, pages, _ = crawl_routes(project, web, routes)
    assert pages["/header"].canonical == site.url("/original")
    assert pages["/element"].canonical == site.url("/own")
