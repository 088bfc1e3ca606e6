"""The spider works with the settings that ``scrapy startproject`` generates."""

import pytest

from tests.web import make_html, serve_leaf_page

SPIDER_SOURCE = """
from scrapy.http import HtmlResponse

from searchengine.spiders.portal import PortalSpider


class RaisingMiddleware:
    def process_response(self, request, response):
        if request.url.endswith("/broken"):
            raise ValueError("invalid response")
        return response


class RecoveringMiddleware:
    def process_exception(self, request, exception):
        return HtmlResponse(request.url, body=f"<p>recovered from {exception}".encode())


class NewsSpider(PortalSpider):
    name = "news"
    custom_settings = {
        "DOWNLOADER_MIDDLEWARES": {RecoveringMiddleware: 540, RaisingMiddleware: 560}
    }
"""


@pytest.mark.parametrize("is_enabled", [True, False])
def test_response_exceptions_reach_process_exception_by_default(web, project, is_enabled):
    project.start("startproject", "mine", ".", module="scrapy").wait()
    (project.directory / "mine/spiders/news.py").write_text(SPIDER_SOURCE)
    site = web.start_site({"/": make_html("/broken", "/intact")}, serve_leaf_page)
    project.crawl(
        site,
        command=("crawl", "news"),
        module="scrapy",
        DOWNLOADER_MIDDLEWARE_RESPONSE_EXCEPTIONS=None if is_enabled else False,
        expected_status=0 if is_enabled else 1,
    )
    pages = project.read_pages()
    assert site.url("/intact") in pages
    if is_enabled:
        assert "recovered from invalid response" in pages[site.url("/broken")].html
    else:
        assert project.read_url_state(site.url("/broken")).startswith("error: exception")
