"""Spider traps are detected by the rate at which a URL pattern yields new content."""

import itertools
import secrets
import signal

import pytest

from searchengine.crawl.policies import traps
from tests.project import override_constants, wait_until
from tests.status.conftest import job  # noqa: F401
from tests.web import Response, generate_text, make_html, serve_leaf_page

# A quarter of the default, so that small sites can reach it.
TRAP_PAGES = 10
# By default, a pattern without a query has its first pages compared only after 128 pages.
SAMPLE_OFTEN = override_constants(traps, _PATH_PERIOD=32)


def make_forum_route(name, create_token, *, sets_cookie=False, topic_count=6):
    visitors = itertools.count()

    def handle_request(request):
        topic = request.path.partition("t=")[2].partition("&")[0]
        session = f"&{name}={create_token()}"
        session = "" if request.headers["Cookie"] else session
        links = make_html(
            *(f"/view.php?t={n}{session}" for n in range(topic_count)), text=generate_text(topic)
        )
        online = f"<p>{next(visitors)} online" * (name == "s")
        return Response(links + online, headers={"Set-Cookie": "s=1"} if sets_cookie else {})

    return handle_request


def test_parameter_that_never_changes_a_page_is_learned(web, project):
    numbers = itertools.count()
    sites = [
        web.start_site(default=make_forum_route("sid", secrets.token_hex)),
        web.start_site(default=make_forum_route("sid", secrets.token_hex, sets_cookie=True)),
        web.start_site(default=make_forum_route("s", secrets.token_urlsafe)),
        web.start_site(default=make_forum_route("visit", lambda: next(numbers))),
    ]
    project.crawl(*sites, DOWNLOAD_DELAY=0.05)
    pages = project.read_pages()
    for site in sites:
        site_documents = [doc for url, doc in pages.items() if url.startswith(site.url())]
        assert all(any(generate_text(n) in doc.html for doc in site_documents) for n in range(6))
        assert len(site_documents) <= (9 if site in sites[::2] else 16) and len(site.paths) <= 20


def test_ignored_parameter_survives_a_kill_and_is_shown_in_status(web, job):  # noqa: F811
    site = web.start_site(default=make_forum_route("sid", secrets.token_hex, topic_count=30))
    options = {"DOWNLOAD_DELAY": 0.1, "REDIS_LEASE_SECONDS": 2}
    site.routes["/"] = make_html("/view.php?t=0", "/gone")
    site.routes["/gone"] = Response("", 404)
    run = job.start_crawl(site, **options)
    wait_until(lambda: len(site.requests) > 5)
    job.wait_for_report(lambda report: report.hosts and report.hosts[0].ignored_parameters)
    run.process.send_signal(signal.SIGKILL)
    run.wait(None)
    job.start_crawl(**options).wait()
    assert len(site.paths) < 70
    assert f"Learned rules for {site.address}: sid= changes no page" in job.run_command("status")


@pytest.mark.parametrize(
    "build_page",
    [
        lambda path: make_html("news/", "shop/", "help/", text="Welcome"),
        lambda path: (
            "<title>Page not found</title>" + make_html("news/", "shop/", "help/", text=path)
        ),
        lambda path: (
            "<title>页面不存在</title>" + make_html(f"{path}1", f"{path}2", f"{path}3", text=path)
        ),
    ],
)
def test_soft_404_pages_are_not_followed_endlessly(web, project, build_page):
    site = web.start_site(
        {"/": make_html("/old/", "/real"), "/real": serve_leaf_page},
        lambda request: build_page(request.path),
    )
    project.crawl(site)
    assert len(site.paths) < 50 and len(project.read_records()) == 3
    assert project.read_counters()["refused/soft_404"]


def make_shop_route(get_text):
    def handle_request(request):
        return make_html(
            *(f"/shop/{secrets.randbits(40)}" for _ in range(5)), text=get_text(request)
        )

    return handle_request


def make_article_routes():
    return {
        f"/{n or ''}": make_html(f"/{n + 1}", "/shop/0", text=generate_text(n)) for n in range(40)
    }


@pytest.mark.parametrize(
    ("options", "max_request_count"),
    [
        pytest.param({"TRAP_PAGES": TRAP_PAGES, "preamble": SAMPLE_OFTEN}, 200, id="small"),
        pytest.param({}, 400, id="defaults", marks=pytest.mark.long),
    ],
)
def test_pattern_of_duplicates_is_blocked_and_can_be_retried(
    web,
    job,  # noqa: F811
    options,
    max_request_count,
):
    site = web.start_site(
        make_article_routes() | {"/40": serve_leaf_page},
        make_shop_route(lambda request: generate_text("shop")),
    )
    run = job.start_crawl(site, **options).wait()
    assert "/40" in site.paths and len(site.paths) < max_request_count
    assert "for trap (their pattern brought nothing new)" in run.output
    assert f"searchengine retry {site.address} --cause trap -s " in run.output
    assert "/shop/* is cut" in job.run_command("status")
    skipped_urls = job.run_command("urls", "--cause", "trap").split()
    assert "brought nothing new" in job.explain_url(skipped_urls[0]).summary
    site.default = serve_leaf_page
    job.run_command("retry", "--cause", "trap")
    job.start_crawl(TRAP_PAGES=0).wait()
    assert set(skipped_urls) <= set(job.project.read_pages())


def test_endless_pattern_is_reported_and_deprioritized_behind_other_pages(web, job):  # noqa: F811
    site = web.start_site(
        make_article_routes() | {"/40": serve_leaf_page},
        make_shop_route(lambda request: request.path),
    )
    job.start_crawl(site, DOWNLOAD_DELAY=0.01)
    wait_until(lambda: "/40" in site.paths)
    assert site.paths.index("/40") < 800
    [finding] = job.wait_for_report(lambda report: report.findings).findings
    assert finding.kind == "possible trap" and "/shop/* is set back" in finding.detail


def test_one_new_page_unblocks_a_blocked_pattern(web, project):
    paths = [f"/p?id={n}" for n in range(100)]
    site = web.start_site(
        {"/": make_html(*paths)}, lambda request: make_html(text=generate_text(request.path))
    )
    site.routes |= dict.fromkeys(paths[:38], make_html(text=generate_text("the same")))
    project.crawl(site, DOWNLOAD_DELAY=0.002, TRAP_PAGES=TRAP_PAGES)
    assert len(project.read_pages()) == 101
    assert project.read_counters()["refused/no_yield"]


def test_identical_list_pages_that_link_to_new_pages_are_not_blocked(web, project):
    lists = {
        f"/list?page={n}": make_html(
            f"/list?page={n + 1}", f"/article/{n}", text=generate_text("list")
        )
        for n in range(60)
    }
    site = web.start_site(lists, lambda request: make_html(text=generate_text(request.path)))
    project.crawl(site.url("/list?page=0"), TRAP_PAGES=TRAP_PAGES)
    assert len(project.read_records()) == 121


def test_feeds_without_new_urls_are_skipped(web, project):
    def handle_request(request):
        if request.path.endswith("/feed"):
            return Response(
                f"<rss><item><link>{request.path[:-5]}</link></item></rss>", content_type="text/xml"
            )
        feed = f'<link rel=alternate type="application/rss+xml" href="{request.path}/feed">'
        return feed + make_html(text=generate_text(request.path))

    site = web.start_site({"/": make_html(*(f"/posts/{n}" for n in range(50)))}, handle_request)
    assert "Left out" not in project.crawl(site, TRAP_PAGES=TRAP_PAGES).output
    assert len(project.read_records()) == 51 and len(site.paths) < 68


def test_duplicate_views_of_stored_pages_are_blocked_whatever_their_suffix(web, project):
    def handle_request(request):
        path = request.path.partition("?")[0]
        return make_html(
            *(f"{path}?id={secrets.token_hex(20)}&v={n}" for n in range(3)),
            text=generate_text(path),
        )

    paths = [f"/repo/tree/{generate_text(n, 1)}.{('js', 'py')[n % 2]}" for n in range(25)]
    site = web.start_site({"/": make_html(*paths)}, handle_request)
    project.crawl(site, TRAP_PAGES=TRAP_PAGES)
    assert set(map(site.url, paths)) <= set(project.read_pages()) and len(site.paths) < 250
