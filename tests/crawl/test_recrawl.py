"""A new job on an existing corpus, and crawl orders other than breadth-first."""

import time
import zlib

import pytest

from searchengine.store import Corpus
from tests.web import Response, make_html, make_redirect, serve_leaf_page


def make_conditional_route(pages, downloaded_paths):
    """Return a route that serves ``pages`` with ETags, and logs each path sent with a body."""

    def handle_request(request):
        body = pages.get(request.path, Response("", 404))
        if isinstance(body, Response):
            return body
        etag = f'"{zlib.crc32(body.encode())}"'
        if request.headers["If-None-Match"] == etag:
            return Response(status=304, content_type=None)
        downloaded_paths.append(request.path)
        return Response(body, headers={"ETag": etag})

    return handle_request


def test_recrawl_downloads_and_stores_only_changed_pages(web, project):
    pages = {f"/{n or ''}": make_html(f"/{2 * n + 1}", f"/{2 * n + 2}", text=n) for n in range(20)}
    pages |= {f"/{n}": make_html(text=f"leaf {n}") for n in range(20, 41)}
    downloaded_paths = []
    site = web.start_site(default=make_conditional_route(pages, downloaded_paths))
    project.crawl(site, JOBDIR=None)
    old_pages = project.read_pages()
    pages["/30"] = make_html(text="zebra crossing")
    pages["/40"] = make_html(text="other news")
    downloaded_paths.clear()
    project.crawl(site, JOBDIR=None)
    assert sorted(downloaded_paths) == ["/30", "/40"]
    assert len(project.read_records()) == 43
    new_pages = project.read_pages()
    assert [url for url in old_pages if old_pages[url].id != new_pages[url].id] == list(
        map(site.url, downloaded_paths)
    )
    project.start("index").wait()
    assert site.url("/30") in project.start("search", "zebra").wait().output


def test_recrawl_removes_missing_pages_from_the_corpus(web, project):
    paths = ["/404", "/noindex", "/moved", "/unlinked", "/down", "/same"]
    pages = {"/": make_html(*paths)} | {path: make_html(text=path) for path in paths}
    site = web.start_site(default=make_conditional_route(pages, []))
    site.routes["/same"] = pages["/same"]
    project.crawl(site, JOBDIR=None)
    del pages["/404"], pages["/unlinked"]
    pages["/"] = make_html(*(path for path in paths if path != "/unlinked"))
    pages["/noindex"] = '<meta name="robots" content="noindex">'
    pages["/moved"] = make_redirect("/same", 301)
    pages["/down"] = Response("", 500)
    project.crawl(site, JOBDIR=None, RETRY_TIMES=0)
    assert sorted(project.read_pages()) == list(map(site.url, ["/", "/down", "/same"]))
    assert len(project.read_records()) == 8


@pytest.mark.long
def test_refresh_visits_the_pages_that_change_and_follows_no_links(web, project):
    site = web.start_site(
        {"/": make_html("/news"), "/news": lambda _: make_html(text=time.time())}, serve_leaf_page
    )
    project.crawl(site, JOBDIR=None)
    time.sleep(8)
    project.crawl(site, JOBDIR=None)
    site.requests.clear()
    project.crawl(site, JOBDIR=None, refresh=1)
    assert not site.requests
    with Corpus(project.data_directory) as corpus:
        news_row = corpus.get_pages([site.url("/news")])[site.url("/news")]
    time.sleep(
        max(
            0,
            news_row.checked_at
            + (news_row.checked_at - news_row.first_seen_at) / 1.5
            - time.time(),
        )
    )
    site.routes["/news"] = make_html("/new-link")
    project.crawl(site, JOBDIR=None, refresh=1, REFRESH_MIN_SECONDS=0)
    assert site.paths == ["/news"]


def test_best_first_order_prefers_popular_and_topical_links(web, project):
    hubs = [f"/hub/{n}" for n in range(4)]
    site = web.start_site(default=serve_leaf_page)
    site.routes["/"] = make_html(*hubs, *(f"/z/{n}" for n in range(20)))
    site.routes |= {hub: make_html("/deep/er/popular", text=hub) for hub in hubs}
    project.crawl(site, CRAWL_ORDER="best")
    assert site.paths.index("/deep/er/popular") < 6
    site.requests.clear()
    site.routes["/"] += '<a href="/a/b/c?d=e">今日足球新闻</a><a href="/f/g/h">Tennis</a>'
    project.crawl(site, CRAWL_ORDER="best", topics="足球, tennis", JOBDIR="topics")
    assert sorted(site.paths[1:3]) == ["/a/b/c?d=e", "/f/g/h"]


def test_capped_frontier_evicts_the_lowest_priority_url_and_can_readmit_it(web, project):
    site = web.start_site(default=serve_leaf_page)
    site.routes |= {"/": make_html("/a", "/b", "/x/y/z", "/x/y/lost"), "/b": make_html("/x/y/z")}
    project.crawl(site, CRAWL_ORDER="best", FRONTIER_MAX_WAITING=2)
    assert sorted(site.paths) == ["/", "/a", "/b", "/x/y/z"]
    assert project.read_url_state(site.url("/x/y/lost")) == "done: evicted"
