"""Scrapy's usual settings, commands and signals either work or are rejected by name."""

import json
import re
import shutil
import ssl

import pytest
import trustme

from searchengine import __version__
from tests.project import ROOT, wait_until
from tests.web import (
    Response,
    hang_until_disconnect,
    make_html,
    make_redirect,
    serve_in_sequence,
    serve_leaf_page,
)

SECRET = "s3cr3t"


def start_chain_site(web):
    return web.start_site(
        {"/": make_html("/1", "/x"), "/1": make_html("/2"), "/2": make_html("/3")}, serve_leaf_page
    )


def run_scrapy(project, *arguments, expected_status=0):
    """Run Scrapy's own command, which loads only the project in the working directory."""
    output = project.start(*arguments, module="scrapy").wait(expected_status).output
    assert "Traceback" not in output, output
    return output


def write_spider(project, body, imports=""):
    """Write a subclass of PortalSpider with ``body``, and return the command that runs it."""
    (project.directory / "custom.py").write_text(f"""
import scrapy
from scrapy import signals
from searchengine.spiders.portal import PortalSpider
{imports}

class CustomSpider(PortalSpider):
    name = "custom"
{body}
""")
    return ("runspider", "custom.py", "-o", "items.jsonl")


def read_items(project):
    lines = (project.directory / "items.jsonl").read_text().splitlines()
    return [item for item in map(json.loads, lines) if "html" not in item]


def test_edit_of_settings_py_takes_effect(web, project):
    shutil.copytree(ROOT / "searchengine", project.directory / "searchengine")
    with (project.directory / "searchengine/settings.py").open("a") as file:
        file.write("DEPTH_LIMIT = 1")
    project.env["PYTHONPATH"] = str(project.directory)
    site = start_chain_site(web)
    project.crawl(site)
    assert site.paths == ["/", "/1", "/x"]
    assert len(project.read_records()) == 3


@pytest.mark.parametrize(
    ("line", "paths"),
    [
        ("HOST_BUDGET = 2", ["/", "/1"]),
        ('CRAWL_ORDER = "dfs"', ["/", "/1", "/2", "/3", "/x"]),
        ("ITEM_PIPELINES = {}", ["/", "/1", "/x", "/2", "/3"]),
    ],
)
def test_value_in_the_settings_module_takes_effect(web, project, line, paths):
    site = start_chain_site(web)
    project.crawl(site, preamble=f"from searchengine import settings; settings.{line}")
    assert site.paths == paths
    assert len(project.read_records()) == len(paths)


def test_user_project_keeps_its_settings_and_can_add_our_commands(web, project):
    (project.directory / "scrapy.cfg").write_text("[settings]\ndefault = own\n")
    settings = project.directory / "own.py"
    settings.write_text('DATA_DIR = "mine"\nDEPTH_LIMIT = 1\nUSER_AGENTS = ["unused"]\n')
    site = start_chain_site(web)
    project.crawl(site)
    assert site.paths == ["/", "/1", "/x"]
    assert "index: 3 " in project.start("index").wait().output
    (line,) = re.findall(r"`(COMMANDS_MODULE = .*?)`", (ROOT / "docs/extending.md").read_text())
    settings.write_text(settings.read_text() + line)
    assert "index: 3 " in run_scrapy(project, "index")
    assert (project.directory / "mine/index").exists() and not project.data_directory.exists()


SLOW_EXTENSION = """
import asyncio
from scrapy import Request, signals

class Slow:
    @classmethod
    def from_crawler(cls, crawler):
        self = cls()
        self.crawler = crawler
        crawler.signals.connect(self.started, signals.engine_started)
        return self

    async def started(self):
        await asyncio.sleep(0.3)
"""


def test_slow_engine_started_handler_does_not_break_the_crawl(web, project):
    (project.directory / "slow.py").write_text(SLOW_EXTENSION)
    site = start_chain_site(web)
    project.crawl(site, EXTENSIONS='{"slow.Slow": 1}', DOWNLOAD_DELAY=0.7)
    assert len(project.read_records()) == 5


def test_request_can_be_awaited_before_the_engine_runs(web, project):
    site = web.start_site({"/robots.txt": "User-agent: *\nDisallow: /no"}, serve_leaf_page)
    download_statement = (
        f"await self.crawler.engine.download_async(Request({site.url('/early')!r}))"
    )
    (project.directory / "slow.py").write_text(
        SLOW_EXTENSION.replace("await asyncio.sleep(0.3)", download_statement)
    )
    project.crawl(site, EXTENSIONS='{"slow.Slow": 1}', ALLOWED_NETWORKS=site.address)
    assert [request.path for request in site.requests] == ["/robots.txt", "/early", "/"]


PLAYWRIGHT = "scrapy_playwright.handler.ScrapyPlaywrightDownloadHandler"


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_scrapy_playwright_obeys_the_delay_and_the_address_guard(web, project):
    def send_truncated_body(request):
        request.send_head(headers={"Content-Length": 99})

    private_site = web.start_site(default=serve_leaf_page)
    scripted_page = "<body><script>document.write('<a href=/found>' + 'built'.repeat(2))</script>"
    routes = {
        "/": make_html("/flaky", private_site.url()),
        "/app": scripted_page,
        "/flaky": serve_in_sequence(send_truncated_body, serve_leaf_page),
    }
    site = web.start_site(routes, serve_leaf_page)
    command = write_spider(
        project,
        """
    def parse(self, response):
        yield from super().parse(response)
        if not response.meta["depth"]:
            yield response.follow("/app", meta={"playwright": True})
""",
    )
    launch_options = {"executable_path": shutil.which("chromium")}
    project.crawl(
        site,
        command=command,
        DOWNLOAD_DELAY=0.5,
        DOWNLOAD_HANDLERS=json.dumps({"http": PLAYWRIGHT, "https": PLAYWRIGHT}),
        PLAYWRIGHT_LAUNCH_OPTIONS=json.dumps(launch_options),
    )
    pages = project.read_pages()
    assert sorted(pages) == [site.url(path) for path in ("/", "/app", "/flaky", "/found")]
    assert "builtbuilt" in pages[site.url("/app")].html
    site.requests[:] = [request for request in site.requests if request.path != "/favicon.ico"]
    assert min(site.get_request_intervals()) >= 0.5
    assert {request.headers["User-Agent"].split("/")[0] for request in site.requests} == {
        "searchengine"
    }
    assert not private_site.requests
    assert project.read_url_state(private_site.url()).startswith("error: private address")


def test_shell_parse_and_fetch_create_no_job_and_follow_no_link(web, project):
    site = web.start_site(
        {
            "/": make_html("/a", text="front"),
            "/old": make_redirect("/"),
            "/held": hang_until_disconnect,
        },
        serve_leaf_page,
    )
    site.routes["/robots.txt"] = f"Sitemap: {site.url('/map.xml')}"
    (project.directory / "saved.html").write_text("<title>saved</title>")
    (project.directory / "tmp").mkdir()
    project.env["TMPDIR"] = str(project.directory / "tmp")
    commands = {
        "200": ("shell", site.url("/old"), "-c", "response.status"),
        "saved": ("shell", "./saved.html", "-c", "response.css('title::text').get()"),
        "'links': ['http": ("parse", site.url(), "--spider", "portal", "-c", "parse", "--nocolour"),
        "<p>front": ("fetch", site.url()),
    }
    for expected, command in commands.items():
        output = project.start(*command, DOWNLOAD_DELAY=0).wait().output
        assert expected in output
        assert not re.search("Traceback|ERROR|restart|JOBDIR", output), output
    assert site.paths == ["/old", "/", "/", "/"]
    assert {path.name for path in project.directory.rglob("*") if path.suffix != ".log"} == {
        "saved.html",
        "tmp",
    }

    project.start_crawl(site.url("/held"))
    wait_until(lambda: "/held" in site.paths)
    assert "<p>front" in project.start("fetch", site.url(), JOBDIR="state").wait().output


def test_shell_does_not_follow_a_redirect_to_a_private_address(web, project):
    private_site = web.start_site(default=serve_leaf_page)
    site = web.start_site({"/": make_redirect(private_site.url())})
    # A real launch, because the shell's thread could crash the teardown that a fork skips.
    run = project.start("shell", site.url(), "-c", "response", DOWNLOAD_DELAY=0, fork=False)
    output = run.wait().output
    assert output.endswith("None\n") and "ALLOWED_NETWORKS" in output
    assert not private_site.requests


@pytest.mark.parametrize(
    "response", [Response("{}", content_type="application/json"), Response(b"\0" * 99)]
)
def test_closespider_pagecount_includes_responses_that_are_not_pages(web, project, response):
    site = web.start_site({"/": make_html(*(f"/{n}" for n in range(60)))}, response)
    project.crawl(site, CLOSESPIDER_PAGECOUNT=5)
    assert 5 <= len(site.paths) <= 7


def test_http_cache_filled_by_a_recrawl_supplies_pages_to_a_new_corpus(web, project):
    def handle_request(request):
        full_response = Response(make_html("/a", text=request.path), headers={"ETag": '"1"'})
        return Response(status=304) if request.headers["If-None-Match"] else full_response

    site = web.start_site(default=handle_request)
    cache = {"HTTPCACHE_DIR": project.directory / "cache"}
    project.crawl(site, JOBDIR=None, DATA_DIR="first")
    project.crawl(site, JOBDIR=None, DATA_DIR="first", HTTPCACHE_ENABLED=1, **cache)
    site.requests.clear()
    project.crawl(site, HTTPCACHE_ENABLED=1, **cache)
    assert sorted(project.read_pages()) == [site.url(), site.url("/a")]
    assert not site.requests


@pytest.mark.parametrize(
    ("settings", "negotiated"),
    [
        ({"DOWNLOAD_TLS_MAX_VERSION": "TLSv1.2"}, "TLSv1.2"),
        ({"DOWNLOAD_TLS_MIN_VERSION": "TLSv1.3"}, None),
        ({"DOWNLOADER_CLIENT_TLS_CIPHERS": "ECDHE-ECDSA-AES128-SHA256"}, "AES128-SHA256"),
    ],
)
def test_tls_version_and_cipher_settings_take_effect(web, project, settings, negotiated):
    authority = trustme.CA()
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.3.0.1").configure_cert(context)
    if "DOWNLOAD_TLS_MAX_VERSION" not in settings:
        context.maximum_version = ssl.TLSVersion.TLSv1_2
    authority.cert_pem.write_to_path(project.directory / "ca.pem")
    project.env["SSL_CERT_FILE"] = "ca.pem"
    site = web.start_site(address="127.3.0.1", tls=context)
    site.routes["/"] = lambda request: (
        f"<p>{request.connection.version()} {request.connection.cipher()[0]}"
    )
    run = project.crawl(site, expected_status=int(not negotiated), **settings)
    if negotiated:
        assert negotiated in project.read_pages()[site.url()].html
    else:
        assert "tls" in run.output and not site.requests


def test_redirect_keepalive_and_warnsize_settings_take_effect(web, project):
    front_page = '<meta http-equiv=refresh content="0; url=/refreshed">' + make_html(
        "/301", "/302", "/big"
    )
    routes = {
        "/": front_page,
        "/301": make_redirect("/a", 301),
        "/302": make_redirect("/b"),
        "/big": "<p>" * 999,
    }
    site = web.start_site(routes, serve_leaf_page)
    run = project.crawl(
        site,
        METAREFRESH_ENABLED=0,
        REDIRECT_HTTP_CODES="301",
        CONNECTION_KEEPALIVE_TIMEOUT=0,
        DOWNLOAD_WARNSIZE=2000,
        RANDOMIZE_DOWNLOAD_DELAY="False",
    )
    assert sorted(site.paths) == ["/", "/301", "/302", "/a", "/big"]
    assert {request.headers["Connection"] for request in site.requests} == {"close"}
    assert re.findall(r"(/\w+) is over DOWNLOAD_WARNSIZE", run.output) == ["/big"]


def test_handled_statuses_reach_the_callback_and_allowed_domains_is_enforced(web, project):
    other_site = web.start_site(default=serve_leaf_page)
    routes = {"/moved": make_redirect("/target", 301), "/missing": Response("<p>none", 404)}
    site = web.start_site({"/": make_html(*routes, other_site.url()), **routes}, serve_leaf_page)
    command = write_spider(
        project,
        f"""
    handle_httpstatus_list, allowed_domains = [301, 404], ["{site.address}"]

    def parse(self, response):
        yield {{"status": response.status}}
        if response.status != 404:
            yield from super().parse(response)
""",
    )
    project.crawl(site, command=command, ALLOWED_NETWORKS="127.0.0.0/8")
    assert [item["status"] for item in read_items(project)] == [200, 301, 404]
    assert site.paths == ["/", "/moved", "/missing"]
    assert list(project.read_pages()) == [site.url()]
    assert not other_site.requests and project.read_counters()["refused/scope"] == 1


SIGNAL_HANDLER = """
    @classmethod
    def from_crawler(cls, crawler, **arguments):
        spider = super().from_crawler(crawler, **arguments)
        crawler.signals.connect(spider.on_signal, getattr(signals, spider.signal))
        return spider

    def on_signal(self, request=None):
        print("received", request.url)
        if request.url.endswith("/x"):
            raise scrapy.exceptions.IgnoreRequest
"""


@pytest.mark.parametrize(
    ("signal", "expected_path"), [("robots_parsed", "/robots.txt"), ("request_scheduled", "/3")]
)
def test_robots_parsed_and_request_scheduled_signals_are_sent(web, project, signal, expected_path):
    site = start_chain_site(web)
    run = project.crawl(site, command=write_spider(project, SIGNAL_HANDLER), signal=signal)
    assert f"received {site.url(expected_path)}\n" in run.output
    assert ("/x" in site.paths) == (signal == "robots_parsed")


@pytest.mark.parametrize("signal", ["headers_received", "bytes_received", "spider_state_saving"])
def test_handler_of_an_unsupported_signal_is_rejected(web, project, signal):
    site = web.start_site()
    run = project.crawl(
        site, command=write_spider(project, SIGNAL_HANDLER), signal=signal, expected_status=1
    )
    assert f"the signal {signal} is not supported, and CustomSpider.on_signal listens" in run.output
    assert not site.requests


def test_scrapy_sitemap_spider_works(web, project):
    site = web.start_site(default=serve_leaf_page)
    site.routes["/robots.txt"] = f"Sitemap: {site.url('/map.xml')}"
    entry = f"<urlset><url><loc>{site.url('/listed')}</loc></url></urlset>"
    site.routes["/map.xml"] = Response(entry, content_type="text/xml")
    (project.directory / "maps.py").write_text(f"""
from scrapy.spiders import SitemapSpider

class Maps(SitemapSpider):
    name, sitemap_urls = "maps", ["{site.url("/robots.txt")}"]

    def parse(self, response):
        yield {{"url": response.url}}
""")
    run = project.crawl(command=("runspider", "maps.py", "-o", "items.jsonl"))
    assert read_items(project) == [{"url": site.url("/listed")}]
    assert "Warning" not in run.output


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"topics": "football"}, "topics: they have an effect only"),
        ({"AUTOTHROTTLE_ENABLED": 1}, "AUTOTHROTTLE_ENABLED is not supported"),
        ({"DOWNLOAD_DELAY_JITTER": 0.5}, "DOWNLOAD_DELAY_JITTER is not supported"),
        ({"DOWNLOAD_SLOTS": '{"h": {"jitter": 1}}'}, "DOWNLOAD_SLOTS for h"),
        ({"DOWNLOAD_TLS_MIN_VERSION": "1.2"}, "DOWNLOAD_TLS_MIN_VERSION: '1.2' is not one of"),
        ({"DOWNLOADER_CLIENT_TLS_CIPHERS": "none"}, "names no cipher"),
        ({"SCHEDULER": "scrapy.core.scheduler.Scheduler"}, "SCHEDULER must be"),
        ({"DOWNLOADER": "scrapy.core.downloader.Downloader"}, "DOWNLOADER must be"),
        ({"USER_AGENT": "bot\n"}, "the header 'User-Agent' holds a line break"),
        ({"RETRY_HTTP_CODES": "500,x"}, "RETRY_HTTP_CODES: 'x'"),
        ({"REDIRECT_MAX_TIMES": "x"}, "REDIRECT_MAX_TIMES: 'x'"),
        ({"HTTPAUTH_USER": "me", "HTTPAUTH_PASS": SECRET}, "HTTPAUTH_DOMAIN must"),
        ({"http_user": "me", "http_pass": SECRET}, "did you mean the setting HTTPAUTH_USER?"),
    ],
    ids=str,
)
def test_invalid_or_ineffective_option_is_rejected_by_name(web, project, options, message):
    site = web.start_site(default=serve_leaf_page)
    (line,) = project.crawl(site, expected_status=1, **options).output.splitlines()
    assert message in line and SECRET not in line
    assert not site.requests and not project.data_directory.exists()
    if "topics" in options:
        project.crawl(site, CRAWL_ORDER="best", **options)


def test_no_password_reaches_the_log_or_the_job_directory(web, project):
    site = web.start_site({"/moved": make_redirect("/target")}, serve_leaf_page)
    project.env["SECRET"] = SECRET
    command = write_spider(
        project,
        """
    def parse(self, response):
        yield from super().parse(response)
        if not response.meta["depth"]:
            yield response.follow("/moved")
            login = {"http_user": "b", "http_pass": os.environ["SECRET"]}
            yield response.follow("/own", meta=login)
""",
        imports="import os",
    )
    seed = site.url().replace("//", f"//me:{SECRET}/{SECRET},{SECRET}#@")
    long_password = f"{SECRET} " * 30
    auth = {"HTTPAUTH_USER": "a", "HTTPAUTH_PASS": long_password, "HTTPAUTH_DOMAIN": ""}
    project.crawl(seed, command=command, LOG_FILE="crawl.log", LOG_LEVEL="DEBUG", **auth)
    authorization_by_path = {
        request.path: request.headers["Authorization"] for request in site.requests
    }
    assert (
        authorization_by_path["/target"]
        == authorization_by_path["/"]
        != authorization_by_path["/own"]
    )
    assert "'HTTPAUTH_USER': 'a'" in (project.directory / "crawl.log").read_text()
    for path in project.directory.rglob("*"):
        if path.is_file() and path.suffix not in (".py", ".pyc"):
            text = path.read_bytes().decode("latin-1")
            assert not any(
                secret in text for secret in (SECRET, *authorization_by_path.values())
            ), path


def test_cookie_handling_does_not_download_the_public_suffix_list(web, project):
    def handle_request(request):
        if request.path == "http://www.site.test/":
            return Response(make_html("/a"), headers={"Set-Cookie": "id=1; Domain=site.test"})
        return make_html(text=request.headers["Cookie"])

    proxy = web.start_site(default=handle_request)
    project.env |= {"http_proxy": proxy.url(""), "https_proxy": proxy.url("")}
    project.env["TLDEXTRACT_CACHE"] = str(project.directory / "suffixes")
    project.crawl("www.site.test", COOKIES_ENABLED=1)
    assert "id=1" in project.read_pages()["http://www.site.test/a"].html
    assert all(request.path.startswith("http://www.site.test/") for request in proxy.requests)


def test_version_command_shows_ours_and_a_feed_export_logs_no_warning(web, project):
    assert project.start("version").wait().output == f"searchengine {__version__}\n"
    assert "Scrapy" in project.start("version", "-v").wait().output
    site = web.start_site(default=serve_leaf_page)
    for _ in range(2):
        run = project.crawl(site, command=("crawl", "portal", "-o", "items.jsonl"), JOBDIR=None)
        assert "warning" not in run.output.lower()
    assert len((project.directory / "items.jsonl").read_text().splitlines()) == 2
