"""Credentials that a redirect puts in a URL are used for the fetch, and recorded nowhere."""

import gzip
import itertools
import json
from urllib.parse import parse_qs, quote, urlsplit

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from searchengine.crawl import redaction
from searchengine.fetch.token_vault import TOKEN_LIFETIME_SECONDS, TokenVault
from searchengine.urls.credentials import create_placeholder, decode_issuer_url, find_credentials
from tests.crawl.test_warc import read_verified_records
from tests.project import wait_until
from tests.redis_server import RedisServer
from tests.web import (
    Response,
    generate_text,
    hang_until_disconnect,
    make_html,
    make_redirect,
    serve_in_sequence,
    serve_leaf_page,
)

SECRET = "s3cr3tT0ken"
RANDOM = "9f8a7b6c5d4e3f2a1b0c9d8e"


class TokenSite:
    """``/go/NAME`` redirects to ``/view``, with a new token that selects the page NAME."""

    def __init__(self, web):
        self.site = web.start_site(default=self.handle_request)
        self.names_by_token = {}
        self.serial_numbers = itertools.count()

    def create_token(self, name):
        token = f"{SECRET}{next(self.serial_numbers)}"
        self.names_by_token[token] = name
        return token

    def handle_request(self, request):
        url = urlsplit(request.path)
        if url.path.startswith("/go/"):
            return make_redirect(f"/view?access_token={self.create_token(url.path[4:])}")
        [token] = parse_qs(url.query).get("access_token", [""])
        if token not in self.names_by_token:
            return Response(status=401)
        text = generate_text((url.path, self.names_by_token[token]))
        return make_html(f"/more?access_token={token}", text=text)


def assert_not_recorded(project):
    for path in project.directory.rglob("*"):
        if path.is_file() and path.suffix not in (".py", ".pyc"):
            data = path.read_bytes()
            data = gzip.decompress(data) if path.suffix == ".gz" else data
            assert SECRET.encode() not in data, path


def assert_stored(project, *text_seeds):
    stored = "".join(document.html for document in project.read_pages().values())
    assert [seed for seed in text_seeds if generate_text(seed) not in stored] == []


@pytest.mark.parametrize(
    ("url", "expected_names"),
    [
        ("/a?page=2&access_token=x", ["access_token"]),
        ("/a?API-Key=x&user%5Bpassword%5D=y", ["API-Key", "user%5Bpassword%5D"]),
        ("/a#id_token=x&expires_in=5", ["id_token"]),
        (f"/a#/callback?token={SECRET}", ["token"]),
        (f"/a;jsessionid={RANDOM}", ["jsessionid"]),
        (f"/a?code={RANDOM}&state=x", ["code", "state"]),
        (f"/a?v=2&X-Amz-Date=1&X-Amz-Signature={RANDOM}", ["X-Amz-Date", "X-Amz-Signature"]),
        ("/a?t=eyJhbGciOiJub25lIn0.e30.", ["t"]),
        ("/login?next=%2Fa%3Faccess_token%3Dx", ["next"]),
        ("/glossary?token=identifier&expires=5", []),
        ("/product?code=ABC12345678&key=how-to-install-version-2", []),
        (f"/list?page_token={RANDOM}&id={RANDOM}&author=Smith-Jones", []),
        ("/bills?session=2023-2024&design=Blue2Modern", []),
        ("/a?access_token=redacted.L2dv.0", []),
    ],
)
def test_credential_parameters_are_recognized(url, expected_names):
    assert [parameter.name for parameter in find_credentials(url)] == expected_names


def test_token_is_restored_only_for_its_host_over_https_and_as_a_whole_value():
    vault = TokenVault()
    [secret] = vault.register_tokens(f"/view?token={SECRET}", "https://a.test/go")
    query = f"?token={secret.placeholder}"
    assert decode_issuer_url(secret.placeholder, "https://a.test/view") == "https://a.test/go"
    assert vault.restore_url(f"https://a.test/b{query}") == f"https://a.test/b?token={SECRET}"
    for start in ("https://b.test/", "http://a.test/", "https://a.test/out?to=//b.test/"):
        assert SECRET not in vault.restore_url(start + query)


def test_token_needs_renewal_after_its_use_or_lifetime():
    now = 1
    vault = TokenVault(lambda: now)
    [secret] = vault.register_tokens(f"/view?token={SECRET}", "http://h/go")
    url, other_url = (f"http://h/{path}?token={secret.placeholder}" for path in ("view", "other"))
    assert not vault.needs_renewal(secret.placeholder, url)
    vault.restore_url(url)
    assert vault.needs_renewal(secret.placeholder, url)
    assert not vault.needs_renewal(secret.placeholder, other_url)
    now += TOKEN_LIFETIME_SECONDS + 1
    assert vault.needs_renewal(secret.placeholder, other_url)
    vault.mark_renewed(secret.placeholder, url)
    now += 300  # A crawl delay that is longer than the lifetime.
    assert not vault.needs_renewal(secret.placeholder, url)


def test_common_values_are_not_redacted_in_other_text():
    target = "/a?password=12&token=chapter-one&sig=x7k2m9q4&state=New-York"
    text = b"12 apples, password=123, chapter-one, x7k2m9q4z, New-York"
    credentials = b" password=12&token=chapter-one x7k2m9q4"
    redacted = text + credentials
    for secret in TokenVault().register_tokens(target, "http://h/go"):
        redacted = secret.redact_occurrences(redacted)
    assert redacted == text + b" password=redacted.L2dv.0&token=redacted.L2dv.1 redacted.L2dv.2"


def test_tokens_of_every_kind_of_redirect_are_used_and_not_recorded(web, project):
    tokens = TokenSite(web)
    site = tokens.site

    def create_target(name):
        return site.url(f"/view?access_token={tokens.create_token(name)}")

    def create_redirect_with_body(target):
        headers = {"Location": target, "Content-Encoding": "gzip"}
        return Response(gzip.compress(make_html(target).encode()), 301, headers)

    def require_cookie(request):
        is_valid = request.headers["Cookie"] == f"login={SECRET}cookie"
        return make_html(text=generate_text("cookie")) if is_valid else Response(status=403)

    encoded = quote(f"{SECRET}/+=", safe="")
    routes = {
        "/body": create_redirect_with_body(create_target("body")),
        "/header": Response("<p>wait", headers={"Refresh": f"0; url={create_target('header')}"}),
        "/meta": f'<meta http-equiv=Refresh content="0;URL={create_target("meta")}&amp;a=1">',
        "/script": f"<script>location.href = {json.dumps(create_target('script'))}</script>",
        "/fragment": make_redirect(f"/app#access_token={SECRET}fragment"),
        "/userinfo": make_redirect(site.url("/app").replace("//", f"//user:{SECRET}@")),
        "/app": make_html(text=generate_text("app")),
        "/encoded": make_redirect(f"/signed?expires=5&sig={encoded}"),
        f"/signed?expires=5&sig={encoded}": make_html(
            text=f"{generate_text('signed')} {SECRET}/+="
        ),
        "/hops": make_redirect(f"/hop?token={SECRET}hop"),
        f"/hop?token={SECRET}hop": make_redirect(f"/hop/?token={SECRET}hop"),
        f"/hop/?token={SECRET}hop": make_html(text=generate_text("hop")),
        "/loop": make_redirect(f"/again?token={SECRET}loop"),
        f"/again?token={SECRET}loop": make_redirect(f"/again?token={SECRET}loop"),
        "/word": make_redirect("/glossary?token=comma"),
        "/glossary?token=comma": make_html(text=generate_text("comma")),
    }
    site.routes |= routes
    site.routes["/"] = make_html("/go/a", "/go/b", *(path for path in routes if "?" not in path))
    other_site = web.start_site(
        {
            "/": make_redirect(create_target("other host")),
            "/login": make_redirect(f"/callback?token={SECRET}cookie"),
            f"/callback?token={SECRET}cookie": make_redirect(
                "/home", Set_Cookie=f"login={SECRET}cookie"
            ),
            "/home": require_cookie,
        }
    )

    project.crawl(site, other_site, other_site.url("/login"), WARC_DIR="warc", LOG_LEVEL="DEBUG")

    names = ["a", "b", "body", "header", "meta", "script", "other host"]
    assert_stored(project, *itertools.product(("/view", "/more"), names))
    assert_stored(project, "app", "signed", "hop", "cookie")
    assert site.url("/glossary?token=comma") in project.read_pages()
    assert project.read_counters()["error/redirect loop"] == project.read_counters()["error"] == 1
    assert not any("redacted" in path for path in site.paths)
    project.start("export", "-o", "pages.jsonl").wait()
    assert_not_recorded(project)
    records = read_verified_records(project.directory / "warc")
    assert {("response", url) for url in project.read_pages()} <= records.keys()
    assert b"Content-Encoding" not in records["response", site.url("/body")][0][1]


@pytest.mark.long
@pytest.mark.parametrize("backend", ["sqlite", "redis"])
def test_token_is_renewed_after_a_kill_and_its_page_keeps_one_record(web, project, backend):
    tokens = TokenSite(web)
    site = tokens.site
    site.routes[f"/view?access_token={SECRET}0"] = hang_until_disconnect
    site.routes["/go/a"] = serve_in_sequence(
        tokens.handle_request, Response(status=503), tokens.handle_request
    )
    with RedisServer(project.directory / "redis", "--appendonly", "yes") as server:
        settings = {"REDIS_URL": server.url, "REDIS_LEASE_SECONDS": 2} if backend == "redis" else {}
        run = project.start_crawl(site.url("/go/a"), **settings)
        wait_until(lambda: len(site.paths) == 2)
        run.process.kill()
        run.wait(None)
        project.crawl(site.url("/go/a"), **settings)
    assert_stored(project, ("/view", "a"), ("/more", "a"))
    assert site.paths.count("/go/a") == 3
    if backend == "sqlite":
        project.crawl(site.url("/go/a"), JOBDIR="second-job")
        assert site.paths[-1] == f"/more?access_token={SECRET}2"
    assert len(project.read_pages()) == len(project.read_versions()) == 2
    assert_not_recorded(project)


def test_forged_placeholder_does_not_bypass_the_link_rules(web, project):
    site = web.start_site(default=serve_leaf_page)
    other_site = web.start_site(default=serve_leaf_page)
    issuers = [site.url("/logout"), site.url("/denied"), other_site.url(), site.url("/plain")]
    placeholders = [create_placeholder(issuer, site.url(), 0) for issuer in issuers]
    placeholders.append("redacted.x.0")
    site.routes["/"] = make_html(
        *(f"/{n}?token={placeholder}" for n, placeholder in enumerate(placeholders))
    )
    project.crawl(site, scope="host", deny="denied")
    assert sorted(site.paths) == ["/", "/0", "/1", "/2", "/3", "/4", "/plain"]
    assert not other_site.requests


def test_token_is_not_recorded_with_another_download_handler(web, project):
    site = TokenSite(web).site
    handlers = {"http": "scrapy.core.downloader.handlers.http11.HTTP11DownloadHandler"}
    project.crawl(site.url("/go/a"), DOWNLOAD_HANDLERS=json.dumps(handlers), LOG_LEVEL="DEBUG")
    assert_stored(project, ("/view", "a"), ("/more", "a"))
    assert_not_recorded(project)


@pytest.mark.long
def test_two_workers_store_pages_whose_tokens_another_host_issues(web, project):
    token_sites = [TokenSite(web), TokenSite(web)]
    names = [str(number) for number in range(12)]
    for issuer, target in itertools.permutations(token_sites):

        def redirect_to_other_host(request, target=target):
            token = target.create_token(target.site.address + request.path)
            return make_redirect(target.site.url(f"/view?access_token={token}"))

        issuer.site.routes = {f"/{name}": redirect_to_other_host for name in names}
        issuer.site.routes["/"] = make_html(*names, text=issuer.site.address)
    sites = [token_site.site for token_site in token_sites]
    with RedisServer(project.directory / "redis", "--appendonly", "yes") as server:
        settings = {"REDIS_URL": server.url, "DOWNLOAD_DELAY": 0.1}
        for run in [project.start_crawl(*sites, **settings) for _ in range(2)]:
            run.wait()
    expected = [("/view", f"{site.address}/{name}") for site in sites for name in names]
    assert_stored(project, *expected)
    assert_not_recorded(project)


@settings(derandomize=True, max_examples=300)
@given(
    st.lists(
        st.sampled_from(
            [
                *(b"<meta ", b"<META\n", b"<p ", b">", b"<", b"refresh ", b"\xd6\xd0"),
                *(b"http-equiv=refresh ", b"HTTP-EQUIV = 'ReFrEsH' ", b"content='0;/a' "),
            ]
        ),
        max_size=25,
    )
)
def test_meta_refresh_search_finds_what_its_pattern_finds_in_the_whole_body(pieces):
    body = b"".join(pieces)
    expected = b"".join(redaction._META_REFRESH.findall(body))
    assert redaction._find_redirect_markup(body) == expected
