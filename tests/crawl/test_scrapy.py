"""Scrapy's conventions, and users' own spiders."""

import csv
import json
import signal
import subprocess
import sys

import pytest

from tests.project import ROOT, wait_until
from tests.web import (
    Response,
    hang_until_disconnect,
    make_html,
    make_redirect,
    reset_connection,
    serve_in_sequence,
    serve_leaf_page,
)

SPIDER = """
import scrapy
from scrapy.exceptions import DropItem
from searchengine.items import PageItem
from searchengine.spiders.portal import PortalSpider


class DropPipeline:
    def process_item(self, item):
        if isinstance(item, PageItem) and item.url.endswith("/dropped"):
            raise DropItem("unwanted")
        return item


class News(PortalSpider):
    name = "news"
    custom_settings = {"ITEM_PIPELINES": {DropPipeline: 100}}

    def parse(self, response):
        yield from super().parse(response)
        if response.meta["depth"] == 0:
            yield from self.iter_requests(response)

    def iter_requests(self, response):
        follow, state = response.follow, {"pair": (1, b"two"), 3: None}
        yield follow("/story", self.parse_story, meta={"state": state}, cb_kwargs={"tag": "s"})
        yield follow("/story", self.parse_story, cb_kwargs={"tag": "repeat"})
        yield follow("/first", self.parse_story, cb_kwargs={"tag": "f"}, priority=5)
        yield follow("/moved", self.parse_story, cb_kwargs={"tag": "m"})
        yield follow("/api", self.parse_api, method="POST", body=b"\\xff")
        yield follow("/missing", self.parse_story, errback=self.on_error)
        yield scrapy.Request("file:///etc/passwd", self.parse_story)

    def parse_story(self, response, tag):
        yield {"tag": tag, "state": repr(response.meta.get("state")), "url": response.url}

    async def parse_api(self, response):
        awaited = await scrapy.Request(response.urljoin("/awaited"))
        yield {"tag": "api", **response.json(), "awaited": awaited.status}

    def on_error(self, failure):
        yield {"tag": "failed", "status": failure.value.response.status}
"""


def read_items(project):
    lines = (project.directory / "items.jsonl").read_text().splitlines()
    return {item["tag"]: item for item in map(json.loads, lines) if "tag" in item}


def start_news_site(web):
    routes = {
        "/": make_html("/story", "/dropped", "/plain"),
        "/dropped": make_html("/behind"),
        "/moved": make_redirect("/target"),
        "/missing": Response("", 404),
        "/api": lambda request: Response(
            f'{{"got": "{request.body.hex()}"}}', content_type="application/json"
        ),
    }
    return web.start_site(routes, serve_leaf_page)


def test_subclass_with_its_own_callbacks_and_pipeline_works(web, project):
    site = start_news_site(web)
    (project.directory / "news.py").write_text(SPIDER)
    project.crawl(site, command=("runspider", "news.py", "-o", "items.jsonl"), DOWNLOAD_DELAY=0.1)
    items = read_items(project)
    assert sorted(items) == ["api", "f", "failed", "m", "s"]
    assert items["m"]["url"] == site.url("/target")
    assert items["api"] == {"tag": "api", "got": "ff", "awaited": 200}
    assert items["failed"]["status"] == 404
    assert (site.paths[:2], site.paths.count("/story")) == (["/", "/first"], 1)
    assert sorted(project.read_pages()) == [site.url(path) for path in ("/", "/behind", "/plain")]
    assert min(site.get_request_intervals()) >= 0.1


def test_requests_survive_a_kill_with_their_callback_and_meta(web, project):
    site = start_news_site(web)
    site.routes["/first"] = serve_in_sequence(hang_until_disconnect, "<p>first")
    (project.directory / "news.py").write_text(SPIDER)
    command = ("runspider", "news.py", "-o", "items.jsonl")
    run = project.start_crawl(site, command=command)
    wait_until(lambda: "/first" in site.paths)
    run.process.send_signal(signal.SIGKILL)
    run.wait(None)
    project.crawl(site, command=command)
    assert read_items(project)["s"]["state"] == "{'pair': (1, b'two'), 3: None}"


def test_subclass_works_in_a_project_without_our_settings(web, project):
    site = start_news_site(web)
    (project.directory / "news.py").write_text(SPIDER)
    command = [sys.executable, "-m", "scrapy", "runspider", "news.py", "-a", f"seeds={site.url()}"]
    subprocess.run(
        [*command, "-s", "DOWNLOAD_DELAY=0"], cwd=project.directory, env=project.env, check=True
    )
    assert len(project.read_pages()) == 3


def test_plain_spider_runs_on_the_frontier(web, project):
    site = web.start_site({"/": make_html("/a")}, serve_leaf_page)
    (project.directory / "plain.py").write_text(f"""
import scrapy

class Plain(scrapy.Spider):
    name, start_urls = "plain", ["{site.url()}"]

    def parse(self, response):
        yield from response.follow_all(css="a", callback=lambda page: {{"tag": page.url}})
""")
    project.crawl(command=("runspider", "plain.py", "-o", "items.jsonl"))
    assert list(read_items(project)) == [site.url("/a")]


@pytest.mark.parametrize(
    "replaced_code", ["yield from self.iter_requests(response)", 'raise DropItem("unwanted")']
)
def test_exception_in_user_code_fails_the_url_and_the_run(web, project, replaced_code):
    site = start_news_site(web)
    (project.directory / "news.py").write_text(SPIDER.replace(replaced_code, "1 / 0"))
    project.crawl(site, command=("runspider", "news.py"), expected_status=1)
    assert project.read_counters()["error/exception"] == 1
    assert site.url("/plain") in project.read_pages()


def test_item_that_cannot_be_stored_fails_only_its_own_url(web, project):
    site = start_news_site(web)
    (project.directory / "news.py").write_text(
        SPIDER.replace('raise DropItem("unwanted")', "item.html = None")
    )
    project.crawl(site, command=("runspider", "news.py"), expected_status=1)
    assert project.read_url_state(site.url("/dropped")).startswith(
        "error: exception: AttributeError"
    )
    assert project.read_counters()["waiting"] == 0
    assert site.url("/plain") in project.read_pages()


def test_custom_downloader_middleware_and_signal_handler_are_called(web, project):
    site = web.start_site({"/": make_html("/ignored", "/made", "/cut"), "/cut": reset_connection})
    (project.directory / "custom.py").write_text("""
from scrapy import signals
from scrapy.exceptions import IgnoreRequest
from scrapy.http import HtmlResponse

class CustomMiddleware:
    @classmethod
    def from_crawler(cls, crawler):
        crawler.signals.connect(cls.on_download, signals.response_downloaded)
        return cls()

    @staticmethod
    def on_download(response):
        print("downloaded", response.status)

    async def process_request(self, request, spider):
        request.headers["X-Spider"] = spider.name
        if request.url.endswith("/ignored"):
            raise IgnoreRequest
        if request.url.endswith("/made"):
            return HtmlResponse(request.url, body=b"<p>made")

    def process_response(self, request, response):
        return response.replace(body=response.body + b"!")

    def process_exception(self, request, exception):
        if request.url.endswith("/cut"):
            return HtmlResponse(request.url, body=b"<p>rescued")
""")
    run = project.crawl(site, DOWNLOADER_MIDDLEWARES='{"custom.CustomMiddleware": 700}')
    pages = project.read_pages()
    assert [pages[site.url(path)].html for path in ("/made", "/cut")] == ["<p>made!", "<p>rescued!"]
    assert project.read_url_state(site.url("/ignored")) == "done: ignored"
    assert {request.headers["X-Spider"] for request in site.requests} == {"portal"}
    assert "downloaded 200" in run.output


def test_scrapy_fetch_command_works(web, project):
    site = web.start_site({"/": "<p>fetched"})
    assert "<p>fetched" in project.start("fetch", site.url()).wait().output


def test_feed_exports_have_doc_ids_and_escape_spreadsheet_formulas(web, project):
    site = web.start_site({"/": "<title>=cmd|' /c calc'!A1</title>"})
    project.crawl(site, command=("crawl", "portal", "-o", "items.csv", "-o", "items.jsonl"))
    item = json.loads((project.directory / "items.jsonl").read_text())
    assert (item["url"], item["doc_id"], item["result"]) == (site.url(), 1, "stored")
    with (project.directory / "items.csv").open() as file:
        assert next(csv.DictReader(file))["title"].startswith("'=")


def test_crawl_opens_no_listening_socket_and_obeys_scrapy_settings(web, project):
    site = web.start_site(
        {
            "/robots.txt": "User-agent: *\nDisallow: /",
            "/": make_html("/a"),
            "/a": hang_until_disconnect,
        }
    )
    run = project.start_crawl(site, ROBOTSTXT_OBEY=0, USER_AGENT="mine/1", CLOSESPIDER_TIMEOUT=3)
    wait_until(lambda: "/a" in site.paths)
    with open("/proc/net/tcp") as table:
        listening = {f"socket:[{row[9]}]" for row in map(str.split, table) if row[3] == "0A"}
    files = subprocess.getoutput(f"readlink /proc/{run.process.pid}/fd/*").split()
    assert files
    assert listening.isdisjoint(files)
    run.wait()
    assert [(request.path, request.headers["User-Agent"]) for request in site.requests] == [
        ("/", "mine/1"),
        ("/a", "mine/1"),
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scope": "site"}, "scope: 'site' is not one of"),
        ({"deny": "("}, "deny: '(' is not a regular expression"),
        ({"seeds": "seeds.txt"}, "there is no file 'seeds.txt'"),
        ({"seed": "x"}, "no argument 'seed'"),
        ({"DOWNLOAD_DELAY": "soon"}, "DOWNLOAD_DELAY: 'soon' is not a number"),
        ({"ALLOWED_NETWORKS": "lan"}, "ALLOWED_NETWORKS: 'lan'"),
        ({"CRAWL_ORDER": "random"}, "CRAWL_ORDER: 'random'"),
    ],
)
def test_invalid_option_is_reported_in_one_line(web, project, options, message):
    site = web.start_site()
    (line,) = project.crawl(site, expected_status=1, **options).output.splitlines()
    assert message in line
    assert not site.requests
    assert not project.data_directory.exists()


def test_example_in_the_docs_runs(web, project):
    example = (ROOT / "docs/extending.md").read_text().split("```python")[1].split("```")[0]
    (project.directory / "news.py").write_text(example)
    story = "<h1>Headline</h1>" + "text " * 30
    site = web.start_site({"/": '<a class="story" href="/story">x</a>', "/story": story})
    project.crawl(site, command=("runspider", "news.py", "-o", "items.jsonl"))
    assert '"headline": "Headline"' in (project.directory / "items.jsonl").read_text()
    assert list(project.read_pages()) == [site.url("/story")]
