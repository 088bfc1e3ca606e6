"""Which links a crawl follows, and how it normalizes them."""

import re
from datetime import date

import pytest

from tests.web import Response, make_html, make_redirect, serve_leaf_page


def test_links_are_extracted_and_resolved_as_in_a_browser(web, project):
    site = web.start_site(default=serve_leaf_page)
    host = f"{site.address}:{site.port}"
    site.routes |= {
        "/": f"""<a href="http://[x">x</a><a href="/ok">x</a><a href="\n/a\n">x</a>
            <A HREF=/upper>x</A><a href="//{host}/relative">x</a><a href="/a b">x</a>
            <!-- <a href="/comment"> --><script>document.write('<a href="/script">')</script>
            <style><a href="/style"></style><textarea><a href="/textarea"></textarea>
            <map><area href="/area"></map><iframe src="/iframe"></iframe>
            <meta http-equiv="Refresh" content="5; URL='/refresh'">
            <a href="javascript:f()">x</a><a href="mailto:a@b.test">x</a><a href="tel:1">x</a>
            <a href="file:///etc/passwd">x</a><a href="data:text/html,x">x</a>
            <a href="ftp://{host}/">x</a><a href="#top">x</a>
            <a href="/a.PNG?v=2">x</a><a href="/a.zip">x</a><a href="/get?file=a.zip">x</a>
            <a href="/A">x</a><a href="/a%25">x</a><a href="/?b=1&a=2">x</a>
            <a href="/?a=2&b=1">x</a>
            <a href="HTTP://{host}/x/../a#f">x</a><a href="/a?utm_source=x">x</a>
            <a href="/a;jsessionid=1">x</a><a href="http://user:secret@{host}/private">x</a>
            <a href="/q?x=[1]|{{2}}&amp;y=%7e">x</a><a href="/empty?">x</a>
            <a href="/frames">x</a><a href="/based">x</a><a href="/unbased">x</a>
            <a href="/gbk">x</a>
            <a rel="external NOFOLLOW" href="/nofollow">x</a>""",
        "/frames": '<frameset><frame src="/frame"></frameset>',
        "/based": f'<!--{"x" * 5000}--><base href="/deep/"><a href="one">x</a>',
        "/unbased": '<!-- <base href="/deep/"> --><a href="two">x</a>',
        "/gbk": Response(
            '<a href="/中?q=中">x</a>'.encode("gbk"), content_type="text/html; charset=gbk"
        ),
    }
    run = project.crawl(site, LOG_LEVEL="DEBUG")
    expected = """/ /ok /a /upper /relative /a%20b /area /iframe /refresh /get?file=a.zip /A /a%25
        /?b=1&a=2 /?a=2&b=1 /private /q?x=[1]|{2}&y=%7e /empty /frames /based /unbased /gbk /frame
        /deep/one /two /%E4%B8%AD?q=%D6%D0"""
    assert sorted(site.paths) == sorted(expected.split())
    assert not any("Authorization" in request.headers for request in site.requests)
    assert "secret" not in run.output + (project.data_directory / "doc_id.bin").read_text()
    assert b"secret" not in (project.job_directory / "frontier.sqlite").read_bytes()
    counters = project.read_counters()
    rejection_counts = {
        rule: counters[f"refused/{rule}"] for rule in ("scheme", "suffix", "invalid")
    }
    assert rejection_counts == {"scheme": 6, "suffix": 2, "invalid": 1}


def test_international_name_is_sent_as_punycode(web, project):
    site = web.start_site(default=serve_leaf_page)
    site.routes["/"] = make_html(site.url("/x", host="例子.测试"))
    dns = web.start_dns({"xn--fsqu00a.xn--0zwm56d": site.address})
    project.crawl(site, DNS_SERVERS=dns.address, ALLOWED_NETWORKS="127.0.0.0/8")
    assert site.url("/x", host="xn--fsqu00a.xn--0zwm56d") in project.read_pages()


def serve_tree(request):
    path = request.path.rstrip("/")
    return make_html(*(f"{path}/{n}" for n in (1, 2) if path.count("/") < 3), text=path)


def test_each_host_is_crawled_breadth_first_and_hosts_alternate(web, project):
    sites = [web.start_site(default=serve_tree) for _ in range(3)]
    project.crawl(*sites, CONCURRENT_REQUESTS=1)
    for site in sites:
        depths = [path.rstrip("/").count("/") for path in site.paths]
        assert depths == sorted(depths)
        assert len(depths) == 15
    assert max(site.get_request_times()[2] for site in sites) < min(
        site.get_request_times()[-1] for site in sites
    )


def test_dfs_order_crawls_depth_first(web, project):
    site = web.start_site(default=serve_tree)
    project.crawl(site, CRAWL_ORDER="dfs")
    assert site.paths == sorted(site.paths)
    assert len(site.paths) == 15


def test_depth_limit_allow_and_deny(web, project):
    site = web.start_site(default=serve_tree)
    project.crawl(site, DEPTH_LIMIT=2, allow=r"/1(/\d)?$", deny="/1/1")
    assert site.paths == ["/", "/1", "/1/2"]
    assert project.read_counters()["refused/depth"] == 2


def test_scope_argument_selects_the_hosts(web, project, tmp_path):
    site = web.start_site(default=serve_leaf_page)
    names = ["www.a.com.cn", "news.a.com.cn", "b.com.cn"]
    site.routes["/"] = make_html(*(site.url("/x", host=name) for name in names))
    dns = web.start_dns(dict.fromkeys(names, site.address))
    for scope, count in (("host", 1), ("domain", 2), ("web", 3)):
        site.requests.clear()
        project.crawl(
            site.url(host=names[0]),
            scope=scope,
            JOBDIR=scope,
            DNS_SERVERS=dns.address,
            ALLOWED_NETWORKS="127.0.0.0/8",
        )
        assert {request.headers["Host"].split(":")[0] for request in site.requests} == set(
            names[:count]
        )


def test_spider_traps_end_and_their_rules_are_counted(web, project):
    def serve_calendar(request):
        year, month = map(int, re.findall(r"\d+", request.path))
        steps = [divmod(year * 12 + month - 1 + step, 12) for step in (-1, 1)]
        # The years in between have no pages, so that the crawl soon reaches both ends.
        steps = [(y, m) for y, m in steps if not 1990 < y < this_year]
        return make_html(*(f"/cal/{y}/{m + 1:02}" for y, m in steps), text=request.path)

    def serve_facets(request):
        number = len(facet_site.requests)
        return make_html(*(f"/s?size=x{number}&color=c{n}" for n in range(3)), text=request.path)

    def serve_subdomain_link(request):
        return make_html(
            subdomain_site.url(host=f"s{len(subdomain_site.requests)}.trap.test"), text="x"
        )

    nested_path_site = web.start_site(default=lambda request: make_html("x/", text=request.path))
    this_year = date.today().year
    calendar_site = web.start_site(
        {"/": make_html("/cal/1990/12", f"/cal/{this_year}/01")}, serve_calendar
    )
    facet_site = web.start_site(default=serve_facets)
    growing_url_site = web.start_site(
        default=lambda request: make_html(request.path + "a" * 200, text=request.path)
    )
    repeated_parameter_site = web.start_site(
        default=lambda request: make_html(request.path + "&p=1", text=request.path)
    )
    subdomain_site = web.start_site(default=serve_subdomain_link)
    dns = web.start_dns({"*.trap.test": subdomain_site.address})
    project.crawl(
        *(
            nested_path_site,
            calendar_site,
            facet_site,
            growing_url_site,
            repeated_parameter_site.url("/?p=1"),
            subdomain_site,
        ),
        QUERY_BUDGET=30,
        SUBDOMAIN_BUDGET=5,
        DNS_SERVERS=dns.address,
        ALLOWED_NETWORKS="127.0.0.0/8",
    )
    rules = "repeated_segments calendar query_combinations length parameters subdomains"
    assert {f"refused/{rule}" for rule in rules.split()} <= project.read_counters().keys()
    assert len(nested_path_site.paths) == 4
    assert 30 < len(facet_site.paths) < 80
    assert "/cal/1990/01" in calendar_site.paths and len(calendar_site.paths) < 260


def test_host_budget_ends_an_endless_chain_of_pages(web, project):
    site = web.start_site(
        default=lambda request: make_html(f"/{len(site.requests)}", text=request.path)
    )
    project.crawl(site, HOST_BUDGET=100)
    assert "refused/host_budget" in project.read_counters()
    assert len(site.paths) == 100


@pytest.mark.long
@pytest.mark.timeout(330)
def test_long_pagination_is_crawled_completely(web, project):
    def serve_listing(request):
        number = int(request.path.rpartition("=")[2])
        pages = range(number + 1, min(number + 6, 5001))
        return make_html(*(f"/list?cat=news&sort=date&page={n}" for n in pages), text=number)

    site = web.start_site(default=serve_listing)
    run = project.start_crawl(site.url("/list?cat=news&sort=date&page=1")).wait(timeout=300)
    assert "Traceback" not in run.output
    assert len(project.read_records()) == 5000


def test_seeds_bypass_budgets(web, project):
    site = web.start_site(default=lambda request: make_html(request.path + "x", text=request.path))
    project.crawl(*(site.url(f"/{n}") for n in range(5)), HOST_BUDGET=2)
    assert sorted(site.paths) == [f"/{n}" for n in range(5)]


def test_target_of_a_redirected_seed_is_in_scope(web, project):
    site = web.start_site({"/x": make_html("/y", "/out"), "/y": "y"})
    site.routes["/"] = make_redirect(site.url("/x", host="www.example.test"), 301)
    site.routes["/out"] = make_redirect(site.url("/z", host="other.test"))
    dns = web.start_dns({"*.example.test": site.address, "other.test": site.address})
    seed = f"example.test:{site.port}"
    project.crawl(seed, scope="host", DNS_SERVERS=dns.address, ALLOWED_NETWORKS="127.0.0.0/8")
    assert sorted(site.paths) == ["/", "/out", "/x", "/y"]
    assert project.read_url_state(site.url("/out", host="www.example.test")).endswith(
        "refused: scope"
    )


def test_tiny_bloom_capacity_loses_no_url(web, project):
    paths = [f"/{number}" for number in range(200)]
    site = web.start_site({"/": make_html("/next"), "/next": make_html(*paths)}, serve_leaf_page)
    project.crawl(site, BLOOM_CAPACITY=1)
    assert len(project.read_pages()) == 202
