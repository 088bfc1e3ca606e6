"""robots.txt, sitemaps and feeds, from real servers."""

import gzip
import json
import signal
import sqlite3
import threading
from contextlib import closing

import pytest

from tests.project import wait_until
from tests.web import (
    Response,
    hang_until_disconnect,
    make_html,
    make_redirect,
    reset_connection,
    serve_in_sequence,
    serve_leaf_page,
)

CLOCK_SPEED = 4
DISALLOW_NO = "User-agent: *\nDisallow: /no\n"


def start_site_with_robots(web, robots, *links, **routes):
    return web.start_site(
        {"/robots.txt": robots, "/": make_html(*links or ("/no", "/yes")), **routes},
        serve_leaf_page,
    )


def test_rules_block_only_the_paths_that_they_match(web, project):
    long_rules = DISALLOW_NO + "Disallow: /filler\n" * 120_000 + "Disallow: /yes\n"
    gbk_rules = "# 禁止抓取\nUser-agent: *\nDisallow: /新闻\n".encode("gbk")
    ordinary_sites = [
        start_site_with_robots(web, "\ufeff" + DISALLOW_NO),
        start_site_with_robots(web, long_rules),
        start_site_with_robots(
            web, Response(gzip.compress(long_rules.encode()), headers={"Content-Encoding": "gzip"})
        ),
        start_site_with_robots(
            web, "User-agent: *\nDisallow: /\n\nUser-agent: SearchEngine/2\nDisallow: /no"
        ),
    ]
    sites_without_rules = [
        start_site_with_robots(web, Response(DISALLOW_NO, status)) for status in (401, 403, 404)
    ]
    gbk_site = start_site_with_robots(
        web, gbk_rules, "/%D0%C2%CE%C5", "/新闻", "/%CC%E5%D3%FD", "/体育"
    )
    wildcard_site = start_site_with_robots(web, "User-agent: *\nAllow: /*/page=*/$\nDisallow: /")
    project.crawl(
        *ordinary_sites,
        *sites_without_rules,
        gbk_site,
        wildcard_site.url("/1/page=5/"),
        wildcard_site.url("/1/page=5/x"),
    )
    assert [site.paths for site in ordinary_sites] == [["/", "/yes"]] * 4
    assert [site.paths for site in sites_without_rules] == [["/", "/no", "/yes"]] * 3
    assert gbk_site.paths == ["/", "/%CC%E5%D3%FD", "/%E4%BD%93%E8%82%B2"]
    assert wildcard_site.paths == ["/1/page=5/"]
    assert project.read_url_state(ordinary_sites[0].url("/no")) == "done: refused: robots"
    assert all(len(site.get_request_times("/robots.txt")) == 1 for site in ordinary_sites)


def test_redirected_robots_txt_applies_to_the_original_host(web, project):
    target_site = start_site_with_robots(
        web, "User-agent: *\nDisallow: /yes", **{"/x": DISALLOW_NO}
    )
    redirecting_site = start_site_with_robots(web, make_redirect(target_site.url("/x")))
    looping_site = start_site_with_robots(web, make_redirect("/robots.txt"))
    project.crawl(redirecting_site, target_site, looping_site, DOWNLOAD_DELAY=0.2)
    assert redirecting_site.paths == ["/", "/yes"]
    assert sorted(target_site.paths) == ["/", "/no", "/x"]
    assert looping_site.paths == ["/", "/no", "/yes"]
    assert min(target_site.get_request_intervals()) >= 0.2


@pytest.mark.long
def test_nothing_is_fetched_until_robots_txt_can_be_read(web, project):
    project.accelerate_clock(CLOCK_SPEED)
    failures = [Response("", 500), Response("", 429), reset_connection, hang_until_disconnect]
    recovering_sites = [
        start_site_with_robots(web, serve_in_sequence(failure, failure, DISALLOW_NO))
        for failure in failures
    ]
    failing_sites = [start_site_with_robots(web, failure) for failure in failures]
    project.crawl(*recovering_sites, *failing_sites, DOWNLOAD_TIMEOUT=CLOCK_SPEED)
    assert [site.paths for site in recovering_sites] == [["/", "/yes"]] * 4
    for site in failing_sites:
        assert not site.paths
        assert len(site.requests) == 6
        assert project.read_url_state(site.url()).startswith("error: robots.txt")


def test_crawl_delay_is_obeyed_unless_it_exceeds_the_maximum(web, project):
    project.accelerate_clock(CLOCK_SPEED)
    slow_site = start_site_with_robots(web, "User-agent: *\nCrawl-delay: 1.5", "/a")
    excessive_site = start_site_with_robots(web, "User-agent: *\nCrawl-delay: 1000000000")
    project.crawl(slow_site, excessive_site)
    assert len(slow_site.get_request_intervals()) == 2
    assert min(slow_site.get_request_intervals()) * CLOCK_SPEED >= 1.5
    assert project.read_url_state(excessive_site.url()).startswith("error: crawl-delay")
    assert not excessive_site.paths


def test_robots_txt_is_cached_for_each_origin_and_refetched_when_stale(web, project):
    first_origin = start_site_with_robots(web, DISALLOW_NO)
    second_origin = web.start_site(
        {"/robots.txt": "User-agent: *\nDisallow: /yes"},
        serve_leaf_page,
        address=first_origin.address,
    )
    project.crawl(first_origin, second_origin.url("/no"), second_origin.url("/yes"))
    assert (first_origin.paths, second_origin.paths) == (["/", "/yes"], ["/no"])
    project.crawl(first_origin.url("/fresh"))
    assert len(first_origin.get_request_times("/robots.txt")) == 1
    with closing(sqlite3.connect(project.job_directory / "frontier.sqlite")) as db, db:
        files = json.loads(db.execute("SELECT rules FROM robots").fetchone()[0])
        files[first_origin.url("")]["fetched"] -= 24 * 3600
        db.execute("UPDATE robots SET rules = ?", [json.dumps(files)])
    project.crawl(first_origin.url("/later"))
    assert len(first_origin.get_request_times("/robots.txt")) == 2


def build_sitemap(root, entry, *urls, head=""):
    entries = "".join(f"<{entry}><loc> {url} </loc></{entry}>" for url in urls)
    namespace = "http://www.sitemaps.org/schemas/sitemap/0.9"
    return f'<?xml version="1.0"?>{head}<{root} xmlns="{namespace}">{entries}</{root}>'.encode()


def test_urls_in_sitemaps_and_feeds_are_crawled(web, project, tmp_path):
    (tmp_path / "secret").write_text("leaked")
    entities = f'<!DOCTYPE x [<!ENTITY f SYSTEM "file://{tmp_path}/secret"><!ENTITY e0 "boom">'
    entities += "".join(f'<!ENTITY e{n + 1} "{f"&e{n};" * 10}">' for n in range(9)) + "]>"
    site = web.start_site(default=serve_leaf_page)
    url = site.url
    gzip_options = {"content_type": "application/x-gzip"}
    children = {
        "/once.xml.gz": Response(
            gzip.compress(build_sitemap("urlset", "url", url("/p1"))),
            headers={"Content-Encoding": "gzip"},
        ),
        "/junk.xml.gz": Response(
            gzip.compress(build_sitemap("urlset", "url", url("/p2"))) + b"\n\n", **gzip_options
        ),
        "/urls.txt.gz": Response(
            gzip.compress(f"\ufeff{url('/p3')}\r\n\r\n".encode()), **gzip_options
        ),
        "/evil.xml": build_sitemap(
            "urlset", "url", url("/p4"), url("/&f;"), url("/&e9;"), head=entities
        ),
        "/index.xml": None,
    }
    site.routes |= children | {
        "/robots.txt": f"Sitemap: {url('/index.xml')}",
        "/index.xml": build_sitemap("sitemapindex", "sitemap", *map(url, children)),
        "/": '<link rel=alternate type="application/rss+xml" href=/rss><a href=/atom>feed</a>',
        "/rss": "<rss><channel><link>/site</link><item><link>/p5</link></item></channel></rss>",
        "/atom": Response(
            '<feed xmlns="http://www.w3.org/2005/Atom"><entry><link rel="edit" href="/edit"/>'
            '<link href="/p6"/></entry></feed>',
            content_type="application/atom+xml",
        ),
    }
    project.crawl(site)
    pages = ["/", *(f"/p{n}" for n in range(1, 7))]
    assert sorted(project.read_pages()) == list(map(url, pages))
    assert sorted(site.paths) == sorted([*pages, *children, "/rss", "/atom"])


def test_huge_sitemap_does_not_starve_links(web, project):
    site = web.start_site(
        {"/": make_html("/a"), "/a": make_html("/b"), "/b": make_html("/c")}, serve_leaf_page
    )
    sitemap = build_sitemap("urlset", "url", *(site.url(f"/listed/{n}") for n in range(20_000)))
    site.routes |= {"/robots.txt": "Sitemap: /s.xml", "/s.xml": sitemap}
    project.crawl(site, CLOSESPIDER_ITEMCOUNT=400)
    assert "/c" in site.paths
    assert project.read_counters()["waiting"] > 19_000


def test_resumed_crawl_reads_every_sitemap_of_an_index(web, project):
    site = web.start_site(default=serve_leaf_page)
    killed = threading.Event()
    for n in range(6):
        site.routes[f"/{n}.xml"] = build_sitemap("urlset", "url", site.url(f"/p{n}"))
    site.routes["/3.xml"] = serve_in_sequence(
        lambda _: killed.wait(60) and None, site.routes["/3.xml"]
    )
    index = build_sitemap("sitemapindex", "sitemap", *(site.url(f"/{n}.xml") for n in range(6)))
    site.routes |= {"/robots.txt": "Sitemap: /index.xml", "/index.xml": index}
    run = project.start_crawl(site)
    wait_until(lambda: "/3.xml" in site.paths)
    run.process.send_signal(signal.SIGKILL)
    run.wait(-9)
    killed.set()
    project.crawl(site)
    assert len(project.read_pages()) == 7
