"""Ordinary sites are crawled completely, despite transient faults and cookie checks."""

import gzip
import random
import re
import time

import pytest

from searchengine.crawl.policies import traps
from tests.project import override_constants, wait_until
from tests.web import (
    Response,
    generate_text,
    make_html,
    make_redirect,
    reset_connection,
    serve_leaf_page,
)

CLOCK_SPEED = 4
# A third of the default, so that small sites can reach it.
TRAP_PAGES = 13
DISCUZ = "/forum.php?mod=viewthread&tid={}&extra=page%3D1"
JOOMLA = "/index.php?option=com_content&view=article&id={}"


@pytest.mark.parametrize("url_template", [DISCUZ, JOOMLA])
def test_query_budget_does_not_limit_pages_that_differ_in_one_id(web, project, url_template):
    def serve_thread(request):
        number = int(re.search(r"id=(\d+)", request.path)[1])
        following = (n for n in (2 * number, 2 * number + 1) if n <= 200)
        return make_html(*map(url_template.format, following), text=f"thread {number}")

    site = web.start_site({"/": make_html(url_template.format(1))}, serve_thread)
    run = project.crawl(site, QUERY_BUDGET=50)
    assert len(project.read_records()) == 201 and "Left out" not in run.output


def test_ids_and_archives_that_resemble_calendars_are_crawled(web, project):
    threads = [f"/thread/{n}/1" for n in range(2910, 3010)]
    months = [f"/archive/{year}/{month:02}" for year in range(1983, 1991) for month in range(1, 13)]
    routes = {"/": make_html(threads[-1], months[-1])}
    for paths in (threads, months):
        for index, path in enumerate(paths):
            text = path if paths is threads else generate_text(path)
            routes[path] = make_html(*paths[max(0, index - 1) : index + 2], text=text)
    project.crawl(web.start_site(routes), TRAP_PAGES=TRAP_PAGES)
    assert len(project.read_records()) == len(routes)


def test_pages_with_a_file_suffix_are_stored_and_few_files_are_requested(web, project):
    pages = ["/wiki/Node.js", "/wiki/Character.ai", *(f"/wiki/V{n}.js" for n in range(20))]
    files = [
        f"/{directory}/{n}.{kind}"
        for n in range(50)
        for directory in "ab"
        for kind in ("js", "png")
    ]
    site = web.start_site(
        {"/": make_html(*files, *pages)}, Response("f()", content_type="text/javascript")
    )
    site.routes |= dict.fromkeys(pages, serve_leaf_page)
    project.crawl(site, DOWNLOAD_DELAY=0.02)
    assert len(project.read_records()) == 23
    # In each directory, at most four scripts are tried, and three of the others are samples.
    assert len(set(site.paths) & set(files)) <= 2 * (4 + 3)


@pytest.mark.parametrize(("status", "includes_robots"), [(503, True), (502, False)])
def test_outage_of_the_whole_site_loses_no_page(web, project, status, includes_robots):
    def handle_request(request):
        if request.path == "/6" and not outage_starts:
            outage_starts.append(time.monotonic())
        if outage_starts and time.monotonic() < outage_starts[0] + 12 / CLOCK_SPEED:
            return Response("", status)
        number = int(request.path[1:]) if request.path[1:].isdigit() else 0
        return make_html(*[f"/{number + 1}"] * (number < 29), text=number)

    project.accelerate_clock(CLOCK_SPEED)
    outage_starts = []
    project.crawl(
        web.start_site({"/robots.txt": handle_request} if includes_robots else {}, handle_request)
    )
    assert len(project.read_records()) == 30


def test_failed_page_gets_a_final_retry_after_retry_last_seconds(web, project):
    project.accelerate_clock(CLOCK_SPEED)
    request_times = []

    def serve_flaky(request):
        request_times.append(time.monotonic())
        if request_times[-1] > request_times[0] + 8 / CLOCK_SPEED:
            return serve_leaf_page(request)
        return Response("", 500)

    site = web.start_site(
        {"/": make_html("/flaky", "/broken"), "/flaky": serve_flaky}, Response("", 500)
    )
    project.crawl(site, RETRY_LAST_SECONDS=9)
    assert project.read_url_state(site.url("/flaky")) == "done: stored"
    assert project.read_url_state(site.url("/broken")) == "error: HTTP 500"
    assert site.paths.count("/broken") == 4


def test_dead_port_does_not_block_other_ports_of_its_host(web, project):
    failing_site = web.start_site({"/": make_html(*(f"/{n}" for n in range(200)))}, serve_leaf_page)
    chain = {f"/{n or ''}": make_html(f"/{n + 1}", text=n) for n in range(30)}
    healthy_site = web.start_site(chain, serve_leaf_page, failing_site.address)
    run = project.start_crawl(failing_site, healthy_site, DOWNLOAD_DELAY=0.02)
    wait_until(lambda: len(failing_site.requests) > 5)
    failing_site.stop()
    wait_until(lambda: "/30" in healthy_site.paths, 30)
    failing_site.start()
    run.wait()
    assert len(project.read_records()) == 232


@pytest.mark.parametrize("pages_per_cookie", [99, 4])
def test_redirect_that_sets_a_required_cookie_is_followed(web, project, pages_per_cookie):
    return_paths = ["/"]
    remaining_pages = {}

    def handle_request(request):
        token = request.headers["Cookie"]
        if request.path == "/check":
            token = f"pass={len(remaining_pages)}"
            remaining_pages[token] = pages_per_cookie
            return make_redirect(return_paths[-1], Set_Cookie=token)
        if not remaining_pages.get(token):
            return_paths.append(request.path)
            return make_redirect("/check")
        remaining_pages[token] -= 1
        return make_html(*(f"/{n}" for n in range(10)), text=request.path)

    site = web.start_site(default=handle_request)
    project.crawl(site, site.url("/1"), site.url("/2"))
    assert len(project.read_pages()) == 11


def test_cookies_are_sent_only_to_their_own_host(web, project):
    def serve_inner_page(request):
        has_cookie = "seen=1" in (request.headers["Cookie"] or "")
        return serve_leaf_page(request) if has_cookie else make_redirect("/")

    def serve_front_page(request):
        request.send_response(200)
        cookies = [
            *(f"c{n}={'x' * 900}" for n in range(30)),
            "seen=1",
            "tls=1; Secure",
            "a=; Max-Age=0",
        ]
        for cookie in [*cookies, "deep=1; Path=/deep"]:
            request.send_header("Set-Cookie", cookie)
        request.end_headers()
        request.wfile.write(make_html("/?lang=de", "/a", "/b", other_site.url()).encode())

    other_site = web.start_site(default=serve_leaf_page)
    german = Response("<p>de", headers={"Set-Cookie": "lang=de"})
    site = web.start_site({"/": serve_front_page, "/?lang=de": german}, serve_inner_page)
    project.crawl(site, ALLOWED_NETWORKS="127.0.0.0/8")
    assert len(project.read_pages()) == 5
    cookie_header = site.requests[-1].headers["Cookie"]
    assert len(cookie_header) < 8300 and not re.search("tls|deep|lang|a=", cookie_header)
    assert not any(request.headers["Cookie"] for request in other_site.requests)


def test_refresh_header_and_rel_next_are_followed(web, project):
    front_page = Response('<link rel="next" href="/2">', headers={"Refresh": "0; url=/a"})
    site = web.start_site({"/": front_page}, serve_leaf_page)
    project.crawl(site)
    assert sorted(site.paths) == ["/", "/2", "/a"]


def build_sitemap(*urls, entry="url", root="urlset"):
    return f"<{root}>{''.join(f'<{entry}><loc>{url}</loc></{entry}>' for url in urls)}</{root}>"


def test_sitemap_on_another_host_is_read_and_its_entries_obey_the_scope(web, project):
    site = web.start_site(default=serve_leaf_page)
    other_site = web.start_site(default=serve_leaf_page)
    site.routes["/robots.txt"] = f"Sitemap: {other_site.url('/index')}"
    other_site.routes["/robots.txt"] = f"Sitemap: {other_site.url('/own')}"
    other_site.routes["/index"] = build_sitemap(
        other_site.url("/map"), entry="sitemap", root="sitemapindex"
    )
    other_site.routes["/map"] = build_sitemap(site.url("/listed"), other_site.url("/outside"))
    project.crawl(site, scope="host", ALLOWED_NETWORKS="127.0.0.0/8")
    assert (site.paths, other_site.paths) == (["/", "/listed"], ["/index", "/map"])


def test_sitemap_or_feed_can_be_a_seed(web, project):
    site = web.start_site(default=serve_leaf_page)
    compressed = gzip.compress(build_sitemap(site.url("/a")).encode())
    seeds = {
        "/map.xml.gz": Response(compressed, content_type="application/gzip"),
        "/urls.txt": Response(site.url("/b"), content_type="text/plain"),
        "/news": '<?xml version="1.0"?><rss><item><link>/c</link></item></rss>',
        "/atom": Response(
            '<feed><entry><link href="/d"/></entry></feed>', content_type="application/atom+xml"
        ),
    }
    site.routes |= seeds
    project.crawl(*map(site.url, seeds), scope="host")
    assert sorted(project.read_pages()) == [site.url(f"/{name}") for name in "abcd"]


def test_link_to_a_host_that_is_seeded_late_is_in_scope(web, project):
    first_site = web.start_site(default=serve_leaf_page)
    last_site = web.start_site(default=serve_leaf_page)
    first_site.routes["/"] = make_html(last_site.url("/linked"))
    (project.directory / "seeds.txt").write_text(
        f"{first_site.url()}\n" * 300_000 + last_site.url()
    )
    project.crawl("seeds.txt", scope="host")
    assert sorted(last_site.paths) == ["/", "/linked"]


def test_action_links_are_not_followed(web, project):
    action_links = '<a href="/out">退出</a><a href="/p/1" data-method="delete">x</a>'
    action_links += make_html("/logout")
    routes = {
        "/": action_links + '<a href="/help/logout">Log out</a>',
        "/help/logout": make_html("/out"),
    }
    site = web.start_site(routes, serve_leaf_page)
    assert "3 URLs, for action" in project.crawl(site).output
    assert site.paths == ["/", "/help/logout"]
    project.crawl(site, ACTION_LINKS_ENABLED=1, JOBDIR=None)
    assert {"/out", "/p/1", "/logout"} < set(site.paths)


def test_own_hosts_ignores_noindex_and_nofollow(web, project):
    restricted_html = '<meta name="robots" content="noindex,nofollow"><a rel=nofollow href="/a">'
    own_site, other_site = (
        web.start_site({"/": restricted_html + name}, serve_leaf_page) for name in ("own", "other")
    )
    run = project.crawl(own_site, other_site, OWN_HOSTS=own_site.url())
    assert sorted(project.read_pages()) == [own_site.url(), own_site.url("/a")]
    lines = [line for line in run.output.splitlines() if "Left out" in line]
    assert len(lines) == 2 and all(f"-s OWN_HOSTS={other_site.address}," in line for line in lines)


URL_TEMPLATES = [
    "/{n}", "/p/{n}.html", "/{word}/", "/wiki/{word}.js", "/a/b/c/{word}/{n}", "/?p={n}", DISCUZ,
    JOOMLA, "/view?id={token}", "/{year}/{month:02}/{word}", "/thread/{year}/{n}",
    "/e?date={year}-01-{n}", "/s?c={word}&s={token}&o={n}", "/t?sid={token}&t={n}",
    "/list?cat=news&page={n}",
]  # fmt: skip


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("uses_defaults", [False, pytest.param(True, marks=pytest.mark.long)])
def test_every_reachable_page_of_a_finite_site_is_stored(web, project, seed, uses_defaults):
    """Crawl 8 sites with random URL templates, links and transient faults.

    Some pages have only links, and some links are dead or lead to duplicates.
    """
    project.accelerate_clock(CLOCK_SPEED)
    rng = random.Random(seed)
    expected_urls = set()
    for _ in range(8):
        url_templates = rng.sample(URL_TEMPLATES, rng.randint(1, 4))
        paths = ["/"]
        for n in range(1, rng.randint(20, 300) if uses_defaults else rng.randint(10, 100)):
            parts = {"word": generate_text((seed, n), 1), "token": f"{rng.getrandbits(96):x}"}
            parts |= {"year": rng.randint(1000, 2999), "month": rng.randint(1, 12)}
            paths.append(rng.choice(url_templates).format(n, n=n, **parts))
        links = {path: rng.sample(paths, 2) for path in paths}
        max_link_distance = rng.choice([1, 5, 300])
        for index, path in enumerate(paths[1:], 1):
            links[paths[rng.randrange(max(0, index - max_link_distance), index)]].append(path)
        routes = {}
        for path, page_links in links.items():
            extra = [f"/print?of={path}", f"/dead/{len(routes)}"][: rng.choice([0, 0, 1, 2])]
            text = "" if rng.random() < 0.1 and len(page_links) > 2 else generate_text(path)
            routes[path] = make_faulty_route(rng, make_html(*page_links, *extra, text=text))
            routes[f"/print?of={path}"] = make_html(text=generate_text("print"))
        site = web.start_site(routes)
        expected_urls |= set(map(site.url, paths))
    seed_urls = [url for url in expected_urls if url.count("/") == 3 and url.endswith("/")]
    sample_often = override_constants(traps, _PATH_PERIOD=64, _QUERY_PERIOD=16)
    options = {} if uses_defaults else {"TRAP_PAGES": TRAP_PAGES, "preamble": sample_often}
    project.crawl(*seed_urls, **options)
    assert not expected_urls - set(project.read_pages())


def make_faulty_route(rng, body):
    def send_truncated_body(request):
        request.send_head(headers={"Content-Length": 9999})

    kinds = [
        Response("", 503),
        Response("", 500),
        Response("", 429),
        reset_connection,
        send_truncated_body,
    ]
    faults = rng.choices(kinds, k=rng.choices([0, 1, 2, 3], [970, 20, 6, 4])[0])

    def handle_request(request):
        response = faults.pop() if faults else body
        return response(request) if callable(response) else response

    return handle_request
