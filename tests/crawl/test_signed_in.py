"""Crawls with credentials."""

import json
import secrets
import ssl
from urllib.parse import parse_qs

import pytest
import trustme
from scrapy.settings import BaseSettings

from searchengine.config.loader import load_cookies
from searchengine.errors import InvalidInputError
from searchengine.urls.actions import is_sign_in
from tests.web import Response, generate_text, make_html, make_redirect, serve_leaf_page

FORM = """<form method=post action=/login><input type=hidden name=token value=t1>
<input name=user><input type=password name=word></form>"""
SIGNED_OUT_RESPONSES = {
    "redirect": make_redirect("/login?next=/"),
    "unnamed": make_redirect("/gate"),
    "form": FORM,
    "401": Response("", 401),
    "403": Response(FORM, 403),
    "script": "<script>alert('请先登录'); location.href = 'login.php'</script>",
    "notice": "<p>Members only",
}
SPIDER = """
from searchengine.spiders.portal import PortalSpider

class Members(PortalSpider):
    name = "members"

    async def sign_in(self):
        await self.submit_login(self.login, {"user": "me", "word": open("word").read()})
"""


class MemberSite:
    """A site of 12 pages whose sessions get a new cookie with each response."""

    def __init__(self, web, response_kind="redirect", pages_per_session=1000):
        self.signed_out_response = SIGNED_OUT_RESPONSES[response_kind]
        self.pages_per_session = pages_per_session
        self.sessions = {}
        self.issued_cookies = []
        self.site = web.start_site(
            {"/login": self.handle_login, "/gate": FORM, "/logout": ""}, self.serve_page
        )

    def start_session(self, remaining_pages=None):
        value = secrets.token_hex()
        self.issued_cookies.append(value)
        self.sessions[value] = (
            self.pages_per_session if remaining_pages is None else remaining_pages
        )
        return {"Set-Cookie": f"session={value}; Path=/"}

    def save_cookies(self, project):
        self.start_session()
        value = self.issued_cookies[-1]
        line = f"#HttpOnly_{self.site.address}\tFALSE\t/\tFALSE\t0\tsession\t{value}\n"
        (project.directory / "cookies.txt").write_text(line)

    def handle_login(self, request):
        if parse_qs(request.body.decode()) == {
            "token": ["t1"],
            "user": ["me"],
            "word": ["hunter2"],
        }:
            return make_redirect("/", **self.start_session())
        return FORM

    def serve_page(self, request):
        session = (request.headers["Cookie"] or "").removeprefix("session=")
        remaining_pages = self.sessions.pop(session, 0)
        if not remaining_pages:
            return self.signed_out_response
        if request.path == "/moved":
            return make_redirect("/11", **self.start_session(remaining_pages))
        action_links = ["/logout", "/login", "/1?do=edit", "/1?sectok=ab12"]
        links = [*(f"/{n}" for n in range(1, 11)), "/moved", *action_links]
        body = (
            make_html(*links, text=generate_text(request.path))
            + '<script>a = {"b": "/guessed"}</script>'
        )
        return Response(body, headers=self.start_session(remaining_pages - 1))

    def assert_crawled(self, project, *other_secrets):
        assert len(project.read_pages()) == len(project.read_records()) == 12
        assert not any(
            fragment in path for path in self.site.paths for fragment in ("out", "?", "guess")
        )
        assert_not_recorded(project, *self.issued_cookies, *other_secrets)


def assert_not_recorded(project, *secret_values):
    files = [
        *project.job_directory.rglob("*"),
        *project.data_directory.rglob("*"),
        *project.directory.glob("*.log"),
    ]
    for file in filter(lambda path: path.is_file(), files):
        content = file.read_bytes()
        assert not any(secret.encode() in content for secret in secret_values), file


@pytest.mark.parametrize("response_kind", SIGNED_OUT_RESPONSES)
def test_expired_session_stops_its_host_and_the_crawl_resumes(web, project, response_kind):
    member_site = MemberSite(web, response_kind, pages_per_session=5)
    other_site = web.start_site({"/": make_html("/a")}, serve_leaf_page)
    member_site.save_cookies(project)
    run = project.crawl(
        member_site.site,
        other_site,
        COOKIES_FILE="cookies.txt",
        LOG_LEVEL="DEBUG",
        expected_status=1,
    )
    assert f"signed out of {member_site.site.address}; to resume" in run.output
    assert len(project.read_records()) == 5 + 2 and len(member_site.site.paths) == 5 + 2
    assert not any(request.headers["Cookie"] for request in other_site.requests)
    assert "signed out of" in project.crawl(expected_status=1).output
    assert len(project.read_records()) == 7
    member_site.pages_per_session = 1000
    member_site.save_cookies(project)
    project.crawl(COOKIES_FILE="cookies.txt")
    assert len(project.read_pages()) == len(project.read_records()) == 12 + 2
    assert_not_recorded(project, *member_site.issued_cookies)


@pytest.mark.parametrize("response_kind", ["redirect", "unnamed", "form", "script"])
def test_session_that_expired_before_the_crawl_is_reported(web, project, response_kind):
    member_site = MemberSite(web, response_kind)
    member_site.save_cookies(project)
    member_site.sessions.clear()
    for _ in range(2):
        run = project.crawl(member_site.site, COOKIES_FILE="cookies.txt", expected_status=1)
        assert "signed out of" in run.output and "already finished" not in run.output
    member_site.save_cookies(project)
    project.crawl(COOKIES_FILE="cookies.txt")
    member_site.assert_crawled(project)


def test_restriction_of_single_pages_does_not_stop_the_host(web, project):
    member_site = MemberSite(web)
    member_site.site.routes |= {
        f"/{n}": signed_out_response
        for n, signed_out_response in enumerate(SIGNED_OUT_RESPONSES.values(), 1)
    }
    member_site.save_cookies(project)
    assert "igned out" not in project.crawl(member_site.site, COOKIES_FILE="cookies.txt").output
    assert len(project.read_pages()) == 12 - 6
    assert project.read_url_state(member_site.site.url("/3")) == "done: refused: sign_in"


@pytest.mark.parametrize("cookies_enabled", [0, 1])
def test_form_login_precedes_the_seeds_and_is_repeated_on_resume(web, project, cookies_enabled):
    member_site = MemberSite(web, pages_per_session=4)
    (project.directory / "members.py").write_text(SPIDER)
    options = {"command": ("runspider", "members.py"), "login": member_site.site.url("/login")}
    options |= {"COOKIES_ENABLED": cookies_enabled, "LOG_LEVEL": "DEBUG"}
    (project.directory / "word").write_text("wrong")
    output = project.crawl(member_site.site, expected_status=1, **options).output
    assert "could not sign in" in output and "user, word" in output and "Traceback" not in output
    assert set(member_site.site.paths) == {"/login"}
    (project.directory / "word").write_text("hunter2")
    project.crawl(member_site.site, expected_status=1, **options)
    member_site.pages_per_session = 1000
    project.crawl(**options)
    member_site.assert_crawled(project, "hunter2")


def test_headers_and_passwords_are_sent_only_to_their_own_host(web, project):
    other_site = web.start_site(default=serve_leaf_page)
    site = web.start_site(
        {
            "/": make_html("/moved", other_site.url("/link")),
            "/moved": make_redirect(other_site.url("/a")),
        }
    )
    project.crawl(
        site,
        ALLOWED_NETWORKS="127.0.0.0/8",
        HOST_HEADERS=json.dumps(
            {site.address: {"x-api-key": "secret1"}, f"{other_site.address}:1": {"X-Api-Key": "a"}}
        ),
        DEFAULT_REQUEST_HEADERS='{"Cookie": "a=secret2"}',
        LOG_LEVEL="DEBUG",
        HTTPAUTH_USER="me",
        HTTPAUTH_PASS="secret3",
        HTTPAUTH_DOMAIN=site.url("")[7:],
    )
    names = ("X-Api-Key", "Cookie", "Authorization")
    assert all(request.headers[name] for request in site.requests for name in names)
    assert len(other_site.paths) == 2
    assert not any(request.headers[name] for request in other_site.requests for name in names)
    assert_not_recorded(project, "secret1", "secret2", "secret3")


def test_credentials_do_not_follow_a_link_from_https_to_http(web, project):
    http_site = web.start_site(default=serve_leaf_page)
    authority = trustme.CA()
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert(http_site.address).configure_cert(tls)
    site = web.start_site({"/": make_html(http_site.url("/a"))}, address=http_site.address, tls=tls)
    options = {"ALLOWED_NETWORKS": "127.0.0.0/8", "DOWNLOAD_VERIFY_CERTIFICATES": 0}
    project.crawl(site, HOST_HEADERS=json.dumps({site.address: {"X-Key": "1"}}), **options)
    assert site.requests[-1].headers["X-Key"] and http_site.paths == ["/a"]
    assert not any(request.headers["X-Key"] for request in http_site.requests)


COOKIE_LINE = ".Example.com\tTRUE\t/\tTRUE\t0\tid\thunter2"


@pytest.mark.parametrize(
    "text",
    [
        f"# Netscape HTTP Cookie File\n\n{COOKIE_LINE}\n",
        f"\ufeff{COOKIE_LINE}\r\n",
        f"#HttpOnly_{COOKIE_LINE}",
        COOKIE_LINE.replace("\t", "  ").replace("TRUE", "true"),
        COOKIE_LINE.replace("\t0", "\t") + "\nold.org\tFALSE\t/\tFALSE\t1.5\ta\t",
    ],
)
def test_cookie_file_variants_are_parsed(tmp_path, text):
    (tmp_path / "c").write_bytes(text.encode())
    cookies = load_cookies(BaseSettings({"COOKIES_FILE": tmp_path / "c"}))
    assert cookies == [(".example.com", "id", "hunter2", "/", True, 0)]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"id=hunter2; a=b", "line 1 is no cookie"),
        (b'[{"name": "id", "value": "hunter2"}]', "JSON"),
        (COOKIE_LINE.encode("utf-16"), "UTF-8"),
        (COOKIE_LINE.replace("\t0", "\t5").encode(), "expired"),
        (b"", "no cookie"),
        (None, "No such file"),
    ],
)
def test_cookie_file_error_names_the_cause_and_no_value(tmp_path, content, cause):
    if content is not None:
        (tmp_path / "c").write_bytes(content)
    with pytest.raises(InvalidInputError, match=cause) as error_info:
        load_cookies(BaseSettings({"COOKIES_FILE": tmp_path / "c"}))
    assert "hunter2" not in str(error_info.value)


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("http://a.test/wp-login.php?to=1", True),
        ("http://a.test/doku.php?id=a&do=login", True),
        ("http://a.test/users/sign_in", True),
        ("https://passport.a.test/v2/?u=1", True),
        ("http://a.test/login-tips.html", False),
        ("http://a.test/blogin", False),
    ],
)
def test_sign_in_urls_are_recognized(url, expected):
    assert is_sign_in(url, "http://a.test/") == expected


def test_cookies_for_another_site_get_a_warning(web, project):
    (project.directory / "c").write_text(COOKIE_LINE)
    site = web.start_site(default=serve_leaf_page)
    assert "COOKIES_FILE has nothing for" in project.crawl(site, COOKIES_FILE="c").output
    assert not any(request.headers["Cookie"] for request in site.requests)


FORM_REQUEST_SPIDER = """
from scrapy import FormRequest
from searchengine.spiders.portal import PortalSpider

class Members(PortalSpider):
    name = "members"

    async def start(self):
        yield FormRequest(self.login, formdata={"user": "me", "password": "hunter" + "2"})
"""


def test_credentials_posted_by_a_form_request_are_not_recorded(web, project):
    member_site = MemberSite(web)
    member_site.site.routes["/login"] = lambda request: make_redirect(
        "/", **member_site.start_session()
    )
    (project.directory / "members.py").write_text(FORM_REQUEST_SPIDER)
    project.crawl(command=("runspider", "members.py"), login=member_site.site.url("/login"))
    member_site.assert_crawled(project, "hunter2")


def test_ambiguous_links_are_skipped_and_reported_and_articles_are_stored(web, project):
    controls = """
        <a href="/articles/delete/5">Delete</a> <a href="/category/delete/7">删除</a>
        <a href="/delete_product.php?id=5"><img src="/x.png"></a>
        <a href="/orders/5/cancel">Order 5</a> <a href="/admin/users/5/ban">Alice</a>
        <a href="/tools/reindex" onclick="return confirm('Sure?')">Reindex</a>
        <a href="/tools/compact" data-confirm="Sure?">Compact</a>
        <a href="/p.php?id=5"><i class="fa fa-bolt"></i></a>"""
    articles = ["/articles/5", "/articles/how-to-delete-a-file", "/orders/5", "/news/5/ban-lifted"]
    site = web.start_site({"/": controls + make_html(*articles)}, serve_leaf_page)
    run = project.crawl(site, HOST_HEADERS=json.dumps({site.address: {"X-Key": "1"}}))
    assert sorted(site.paths) == sorted(["/", *articles])
    assert len(project.read_pages()) == 5
    assert "8 URLs, for action" in run.output
    status = project.start("status", site.url("/tools/compact"), JOBDIR="state").wait()
    assert "refused by" in status.output and "action" in status.output
