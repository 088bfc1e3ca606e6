"""A continuous crawl revisits pages, and finds new and changed ones."""

import json
import signal
import time
from collections import Counter
from contextlib import suppress

import pytest

from searchengine.errors import UserError
from tests.project import wait_until
from tests.redis_server import RedisServer
from tests.web import Response, make_html, serve_leaf_page

CLOCK_SPEED = 4
CONTINUOUS_OPTIONS = {"continuous": 1, "REVISIT_MIN_SECONDS": 0.2}


@pytest.fixture(params=["sqlite", "redis"])
def backend(request, tmp_path):
    if request.param == "sqlite":
        yield {"JOBDIR": "state"}
    else:
        with RedisServer(tmp_path) as redis:
            yield {"JOBDIR": None, "REDIS_URL": redis.url, "REDIS_LEASE_SECONDS": 2}


def read_pages_by_path(project, site):
    with suppress(UserError):
        return {url.removeprefix(site.url("")): doc for url, doc in project.read_pages().items()}
    return {}


def make_conditional_route(get_body, content_type="text/html"):
    """Return a route that serves ``get_body()`` with an ETag, or 304 if the client has it."""

    def handle_request(request):
        etag = f'"{hash(get_body())}"'
        if request.headers["If-None-Match"] == etag:
            return Response(status=304)
        return Response(get_body(), headers={"ETag": etag}, content_type=content_type)

    return handle_request


@pytest.mark.long
def test_site_stays_fresh_across_a_kill(web, project, backend):
    linked_paths = ["/a1"]
    site = web.start_site(
        {
            "/": make_conditional_route(lambda: make_html(*linked_paths)),
            "/a1": make_html(text="first"),
        },
        serve_leaf_page,
    )
    run = project.start_crawl(site, **CONTINUOUS_OPTIONS, **backend)
    wait_until(lambda: "/a1" in read_pages_by_path(project, site))
    linked_paths.append("/a2")
    site.routes["/a1"] = make_html(text="corrected")
    wait_until(
        lambda: (
            {"/a1", "/a2"} <= (pages := read_pages_by_path(project, site)).keys()
            and "corrected" in pages["/a1"].html
        )
    )
    run.process.kill()
    run.wait(None)

    linked_paths.append("/a3")
    site.routes["/a2"] = Response("", 404)
    run = project.start_crawl(**backend)
    wait_until(lambda: read_pages_by_path(project, site).keys() == {"/", "/a1", "/a3"})
    del site.routes["/a2"]
    wait_until(lambda: "/a2" in read_pages_by_path(project, site))
    report = json.loads(project.start("status", "--json", **backend).wait().output)
    explanation = json.loads(
        project.start("status", site.url("/a1"), "--json", **backend).wait().output
    )
    run.process.send_signal(signal.SIGTERM)
    assert "Traceback" not in run.wait().output

    assert report["freshness"]["scheduled"] == 4 and report["freshness"]["changed_per_hour"] > 0
    assert explanation["next_visit"] and "Its next visit" in explanation["summary"]
    assert any(request.headers["If-None-Match"] for request in site.requests if request.path == "/")
    record_counts = Counter(doc.url for doc in project.read_versions())
    assert record_counts == {
        site.url(path): n for path, n in {"/": 3, "/a1": 2, "/a2": 1, "/a3": 1}.items()
    }


def test_new_link_is_fetched_before_the_backlog_which_then_continues(web, project, backend):
    linked_paths = [f"/old{n}" for n in range(300)]
    site = web.start_site(
        {"/": lambda _: make_html(*linked_paths), "/old1": make_html("/known")}, serve_leaf_page
    )
    project.start_crawl(site, DOWNLOAD_DELAY=0.1, **CONTINUOUS_OPTIONS, **backend)
    wait_until(lambda: "/old2" in site.paths)
    linked_paths += ["/new", "/known"]
    wait_until(lambda: {"/new", "/known"} <= set(site.paths))
    assert "/old200" not in site.paths
    wait_until(lambda: "/old30" in site.paths)
    assert min(site.get_request_intervals()) >= 0.1


def test_feed_entries_and_sitemap_lastmod_trigger_fetches(web, project):
    def build_feed():
        items = "".join(f"<item><link>{site.url(path)}</link></item>" for path in feed_paths)
        return f"<rss><channel>{items}</channel></rss>"

    def build_sitemap():
        entries = (
            f"<url><loc>{path}</loc><lastmod>{lastmod}</lastmod></url>"
            for path, lastmod in lastmod_by_path.items()
        )
        return f'<urlset xmlns:news="sitemap-news">{"".join(entries)}</urlset>'

    feed_paths = ["/n1"]
    lastmod_by_path = {"/edited": "2020-01-01", "/same": "2020-01-01"}
    site = web.start_site(
        {"/": "<link rel=alternate type=application/rss+xml href=/feed>"}, serve_leaf_page
    )
    site.routes["/robots.txt"] = f"Sitemap: {site.url('/map')}"
    site.routes |= {
        "/feed": make_conditional_route(build_feed, "text/xml"),
        "/map": make_conditional_route(build_sitemap, "text/xml"),
    }
    project.start_crawl(site, continuous=1, REVISIT_MIN_SECONDS=2)
    wait_until(
        lambda: sum(
            request.path == "/feed" and "If-None-Match" in request.headers
            for request in site.requests
        )
    )
    feed_paths.append("/n2")
    site.routes["/edited"] = make_html(text="edited")
    lastmod_by_path["/edited"] = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
    wait_until(
        lambda: (
            "/n2" in (pages := read_pages_by_path(project, site))
            and "<p>edited" in pages["/edited"].html
        )
    )
    assert site.paths.count("/same") == 1
    assert not project.read_counters()["error"]


def test_revisit_interval_of_an_unchanged_page_grows_while_the_crawl_runs(web, project):
    project.accelerate_clock(CLOCK_SPEED)
    site = web.start_site({"/": make_html("/a1")}, serve_leaf_page)
    run = project.start_crawl(site, **CONTINUOUS_OPTIONS)
    wait_until(lambda: site.paths.count("/") >= 9)
    times = [request.time for request in site.requests if request.path == "/"]
    assert (times[8] - times[0]) * CLOCK_SPEED > 8 * 0.4 and run.process.poll() is None
    assert len(project.read_records()) == 2


def test_unreachable_seed_is_retried_until_it_responds(web, project):
    project.accelerate_clock(CLOCK_SPEED)
    site = web.start_site({"/": make_html(text="back")})
    site.stop()
    run = project.start_crawl(site, **CONTINUOUS_OPTIONS)
    wait_until(lambda: "no seed can be reached" in run.output)
    site.start()
    wait_until(lambda: "/" in read_pages_by_path(project, site))


def test_finished_job_can_become_continuous(web, project, backend):
    site = web.start_site({"/": make_html("/a1"), "/a1": make_html(text="first")}, serve_leaf_page)
    project.crawl(site, **backend)
    site.routes |= {"/": make_html("/a1", "/a2"), "/a1": make_html(text="corrected")}
    project.start_crawl(**CONTINUOUS_OPTIONS, **backend)
    wait_until(
        lambda: (
            {"/a1", "/a2"} <= (pages := read_pages_by_path(project, site)).keys()
            and "corrected" in pages["/a1"].html
        )
    )


def test_refresh_and_continuous_are_rejected_together(web, project):
    assert (
        "do not go together"
        in project.crawl(
            web.start_site(), refresh=1, expected_status=1, **CONTINUOUS_OPTIONS
        ).output
    )
