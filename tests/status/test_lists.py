"""URL lists, host pages, and the reasons that are given for missing pages."""

import re
from html import unescape
from urllib.parse import unquote

from tests.project import wait_until
from tests.web import Response, make_html, serve_leaf_page


def test_urls_lists_by_queue_cause_and_host(web, job):
    routes = {"/": make_html("/a", "/b", "/no"), "/robots.txt": "User-agent: *\nDisallow: /no"}
    sites = [
        web.start_site(routes, Response("", 403 if index % 20 == 7 else 404)) for index in range(60)
    ]
    run = job.start_crawl(*sites).wait()
    forbidden_urls = sorted(site.url(path) for site in sites[7::20] for path in ("/a", "/b"))
    assert sorted(job.run_command("urls", "--cause", "403").split()) == forbidden_urls
    assert len(job.run_command("urls").split()) == 240
    assert len(job.run_command("urls", "--queue", "error").split()) == 120
    arguments = ("urls", "--host", sites[1].url(), "--cause", "robots", "--reasons")
    assert job.run_command(*arguments) == f"{sites[1].url('/no')}\tdone\trefused: robots\n"
    for arguments in (("--queue", "eror"), ("--cause", "gone"), ("--host", "a.test"), ("x",)):
        assert job.run_command("urls", *arguments, expected_status=2).startswith("error: ")
    assert f"Left out of {sites[7].address}: 2 URLs, for HTTP 403" in run.output
    assert "for HTTP 404" not in run.output

    client = job.start_server()
    list_html = client.get("/crawl/urls?queue=error&cause=HTTP+403").text
    assert sorted(map(unquote, re.findall(r'/crawl/url\?url=([^"]*)', list_html))) == forbidden_urls
    host_html = unescape(client.get(f"/crawl/host?name={sites[47].address}").text)
    assert f"retry {sites[47].address} --cause 'HTTP 403'" in host_html
    assert "ROBOTSTXT_OBEY" in host_html
    assert client.get("/crawl/host?name=a.test").status == 400
    assert client.get("/crawl/urls?queue=<b>").status == 400


def test_explanation_names_the_depth_limit_or_the_abandoned_host(web, job):
    site = web.start_site(
        {f"/d{index}": make_html(f"/d{index + 1}", text=index) for index in range(9)}
    )
    slow_site = web.start_site({"/robots.txt": "User-agent: *\nCrawl-delay: 9999"})
    run = job.start_crawl(site.url("/d0"), slow_site, DEPTH_LIMIT=3).wait()
    explanation = job.explain_url(site.url("/d4"))
    assert explanation.rule == "depth" and site.url("/d3") in explanation.summary
    assert "given up its host (crawl-delay" in job.explain_url(slow_site.url("/unseen")).summary
    assert "1 URL, for depth" in run.output and "a higher DEPTH_LIMIT" in run.output
    assert "a higher ROBOTSTXT_MAX_CRAWL_DELAY" in run.output
    output = job.run_command("status")
    assert f"retry {slow_site.address}" in output and f"block {slow_site.address}" in output


def test_example_url_of_each_rule_is_explained_by_that_rule(web, job):
    links = [
        "mailto:a@b.test",
        "http://[x",
        "/" + "x" * 3000,
        "/a.zip",
        "/logout",
        "/quiet",
        "/deep",
    ]
    routes = {
        "/": make_html(*links, "/many", "/data", "/empty")
        + '<a rel=nofollow href="http://b.test/">',
        "/quiet": '<meta name="robots" content="noindex">',
        "/many": make_html(*(f"/{index}.zip" for index in range(50))),
        "/data": Response("{}", content_type="application/json"),
        "/empty": Response(""),
    }
    job.start_crawl(
        web.start_site(routes, make_html("/deeper")), DEPTH_LIMIT=1, MAX_LINKS_PER_PAGE=20
    ).wait()
    report = job.read_report()
    assert report.rejections.keys() == report.rejection_examples.keys()
    assert len(report.rejections) == 11
    panel = job.start_server().get("/crawl").text.split('id="refused"')[1].split("</section>")[0]
    linked_urls = [unquote(url) for url in re.findall(r'/crawl/url\?url=([^"]*)', panel)]
    rules = {url: rule for rule, url in report.rejection_examples.items()}
    assert len(linked_urls) == 7
    assert [job.explain_url(url).rule for url in linked_urls] == [rules[url] for url in linked_urls]
    assert job.explain_url("mailto:a@b.test").rule == "scheme"


def test_small_host_that_only_returns_429_is_reported_among_larger_hosts(web, job):
    busy_sites = [
        web.start_site({"/": make_html(*(f"/{index}" for index in range(200)))}, serve_leaf_page)
        for _ in range(25)
    ]
    limited_site = web.start_site(default=Response("", 429))
    job.start_crawl(*busy_sites, limited_site, DOWNLOAD_DELAY=0.5)
    wait_until(lambda: limited_site.paths)
    [finding] = job.wait_for_report(lambda report: report.findings).findings
    assert (finding.kind, finding.subject) == ("rate-limiting", limited_site.address)


def test_fetched_count_equals_the_requests_served(web, job):
    site = web.start_site({"/": make_html(*(f"/{index}" for index in range(200)))}, serve_leaf_page)
    site.routes["/robots.txt"] = f"Sitemap: {site.url('/map')}"
    site.routes["/map"] = Response(site.url("/1"), content_type="text/plain")
    run = job.start_crawl(site, DOWNLOAD_DELAY=0.008, REDIS_LEASE_SECONDS=2)
    if job.redis:
        wait_until(lambda: len(site.requests) > 50)
        job.redis.client.shutdown(save=True)
        job.redis.kill()
        job.redis.start()
    run.wait()
    assert job.read_report().fetched == len(site.paths)
