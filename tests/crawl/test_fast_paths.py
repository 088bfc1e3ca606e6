"""A page bypasses parts of Scrapy only while no custom component could observe that."""

import pytest

from tests.web import Response, make_html, serve_leaf_page

CUSTOM_COMPONENTS = """
import asyncio

import scrapy
from pydispatch import dispatcher
from scrapy import signals
from scrapy.http import HtmlResponse
from scrapy.logformatter import LogFormatter

from searchengine.spiders.portal import PortalSpider


def log_response(response):
    print("saw", response.url)


class Extension:
    @classmethod
    def from_crawler(cls, crawler):
        self = cls()
        self.crawler = crawler
        self.connect_signals()
        return self


class Stats(Extension):
    def connect_signals(self):
        self.crawler.signals.connect(self.print_stats, signals.spider_closed)

    def print_stats(self):
        get = self.crawler.stats.get_value
        print("counted", get("response_received_count"), get("item_scraped_count"))


class Received(Extension):
    def connect_signals(self):
        self.crawler.signals.connect(log_response, signals.response_received)


class Scraped(Extension):
    def connect_signals(self):
        self.crawler.signals.connect(log_response, signals.item_scraped)


class OfAnySender(Extension):
    def connect_signals(self):
        dispatcher.connect(log_response, signals.item_scraped)


class Pause(Extension):
    def connect_signals(self):
        self.crawler.signals.connect(self.pause, signals.response_received)

    def pause(self):
        self.crawler.engine.pause()
        asyncio.get_running_loop().call_later(1, self.crawler.engine.unpause)


class Middleware:
    def process_spider_input(self, response):
        log_response(response)


class Pipeline:
    def process_item(self, item):
        log_response(item)
        return item


class Formatter(LogFormatter):
    def scraped(self, item, response, spider):
        log_response(response)


class Handler:
    lazy = True

    async def download_request(self, request):
        return HtmlResponse(request.url, body=b"<p>handled")

    async def close(self):
        pass


class Credentials:
    def process_request(self, request):
        request.meta.update(http_user="a", http_pass="b")


class Fragile(PortalSpider):
    name = "fragile"

    def read_page(self, response):
        if response.url.endswith("/a"):
            raise type("PanicException", (BaseException,), {}) if self.panic else ValueError
        return super().read_page(response)
"""


@pytest.fixture
def site(web, project):
    (project.directory / "custom.py").write_text(CUSTOM_COMPONENTS)
    return web.start_site(
        {"/": make_html("/a", "/missing"), "/missing": Response("", 404)}, serve_leaf_page
    )


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"EXTENSIONS": '{"custom.Stats": 1, "custom.Received": 1}'},
        {"EXTENSIONS": '{"custom.Stats": 1, "custom.Scraped": 1}'},
        {"EXTENSIONS": '{"custom.Stats": 1, "custom.OfAnySender": 1}'},
        {"SPIDER_MIDDLEWARES": '{"custom.Middleware": 500}'},
        {"ITEM_PIPELINES": '{"custom.Pipeline": 900}'},
        {"LOG_FORMATTER": "custom.Formatter"},
    ],
    ids=str,
)
def test_each_observer_sees_a_page_once_and_the_stats_stay_the_same(project, site, settings):
    output = project.crawl(site, **{"EXTENSIONS": '{"custom.Stats": 1}', **settings}).output
    assert output.splitlines().count(f"saw {site.url('/a')}") == bool(settings)
    assert "counted 3 2" in output
    assert sorted(project.read_pages()) == [site.url(), site.url("/a")]


def test_debug_log_names_each_page(project, site):
    output = project.crawl(site, LOG_LEVEL="DEBUG").output
    assert f"Crawled (200) <GET {site.url('/a')}>" in output
    assert f"Scraped from <200 {site.url('/a')}>" in output


@pytest.mark.parametrize("panic", ["", "yes"])
def test_exception_in_read_page_fails_the_url_and_the_run(project, site, panic):
    run = project.crawl(site, command=("runspider", "custom.py"), panic=panic, expected_status=1)
    assert "Spider error processing" in run.output
    assert project.read_url_state(site.url("/a")).startswith("error: exception")
    assert project.read_url_state(site.url("/missing")) == "error: HTTP 404"


def test_paused_engine_sends_no_request(project, site):
    site.routes["/"] = make_html("/a")
    project.crawl(site, EXTENSIONS='{"custom.Pause": 1}')
    assert site.get_request_times("/a")[0] - site.get_request_times("/")[0] >= 1


def test_custom_download_handler_is_used(project, site):
    project.crawl(site, DOWNLOAD_HANDLERS='{"http": "custom.Handler"}')
    assert project.read_pages()[site.url()].html == "<p>handled"
    assert not site.requests


@pytest.mark.parametrize(
    "settings",
    [
        {"HTTPAUTH_USER": "a", "HTTPAUTH_PASS": "b", "HTTPAUTH_DOMAIN": ""},
        {"DOWNLOADER_MIDDLEWARES": '{"custom.Credentials": 200}'},
    ],
)
def test_http_authentication_applies_to_every_request(project, site, settings):
    project.crawl(site, **settings)
    assert {request.headers["Authorization"] for request in site.requests} == {"Basic YTpi"}
