"""The URLs that a crawl without a browser extracts from scripts."""

import json
import signal
from contextlib import closing, nullcontext

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from searchengine.crawl.policies.speculation import SpeculationPolicy
from searchengine.crawl.script_reader import ScriptReader
from searchengine.extract.script_urls import find_speculative_urls
from searchengine.frontier.contract import ChangeBatch, Entry, compute_url_key
from searchengine.frontier.sqlite.view import SqliteView
from searchengine.urls.normalization import append_hash_route, normalize_url
from tests.project import kill_at_call, wait_until
from tests.redis_server import RedisServer
from tests.web import Response, generate_text, make_html, make_redirect, serve_leaf_page

BASE_URL = "http://www.example.com/news/"


def make_state_script(*paths):
    return f"<script>window.state = {json.dumps([{'url': path} for path in paths])}</script>"


def make_missing_paths(seed, count):
    """Return `count` paths that are no pages, each of another shape."""
    return [f"/{generate_text((seed, n), 2).replace(' ', '')[:20]}/x" for n in range(count)]


def make_large_page(seed, script, *hrefs):
    """Return a page with `script`, and with so much other code that only samples are read."""
    return (
        script
        + f"<script>{'x = 1;' * 20_000}</script>"
        + make_html(*hrefs, text=generate_text(seed))
    )


def list_missing_pages(project, site, paths):
    stored_urls = project.read_pages().keys()
    return [path for path in paths if site.url(path) not in stored_urls]


@pytest.fixture(params=["sqlite", "redis"])
def backend_settings(request, tmp_path):
    with RedisServer(tmp_path / "redis") if request.param == "redis" else nullcontext() as redis:
        yield {"REDIS_URL": redis.url, "JOBDIR": None} if redis else {}


@pytest.mark.parametrize(
    ("script", "expected_path"),
    [
        ('{"url":"/a"}', "/a"),
        (r'{"@id":"http:\/\/www.example.com\/a.html"}', "/a.html"),
        (r'x={link:"\u002Fa\u002F1"}', "/a/1"),
        (r'push("{\"href\":\"/a?b=1\u0026c=2\"}")', "/a?b=1&c=2"),
        (r'push("{\"href\":\"\\/a\\/1\"}")', "/a/1"),
        (r'{"a":"http:\u002F\u002Fwww.example.com\u002Fa", "b":"//other.org/b"}', "/a"),
        ("var pages = ['/新闻/1']", "/%E6%96%B0%E9%97%BB/1"),
        ('{"url":"https://other.org/a", "u":"/?wc-ajax=update_cart"}', None),
        ('{"url":"/a.png", "b":"/api/a", "c":"/a/:id", "d":"/a/{id}", "src":"/a"}', None),
        ('x = {url: "/a/" + id}; fetch("/b"); $.ajax({url: "/vote/1"})', None),
    ],
)
def test_urls_are_extracted_from_script_data(script, expected_path):
    expected = [f"http://www.example.com{expected_path}"] if expected_path else []
    assert find_speculative_urls([script], [], BASE_URL, "utf-8", "example.com") == expected


@pytest.mark.parametrize(
    ("handler", "is_extracted"),
    [
        ("location.href='a.html'", True),
        ('window.open("a.html", "_blank")', True),
        ("go('a.html'); return false", True),
        ("if (confirm('Sure?')) location = 'a.html'", False),
        ("location = 'a.html?' + id", False),
    ],
)
def test_urls_are_extracted_from_event_handlers(handler, is_extracted):
    assert (
        find_speculative_urls([], [handler], BASE_URL, "utf-8", "example.com")
        == [BASE_URL + "a.html"] * is_extracted
    )


SCRIPT_FRAGMENTS = [
    '"',
    "'",
    "/",
    "\\",
    "\\u",
    "d83d",
    ":",
    "#",
    "!",
    "[",
    "http:",
    "example.com",
    "é",
    "?",
]


@settings(derandomize=True, max_examples=500, deadline=None)
@given(st.lists(st.sampled_from(SCRIPT_FRAGMENTS), max_size=14).map("".join))
def test_urls_from_any_script_are_normalized(text):
    for url in find_speculative_urls(
        [f'{{"u":"/{text}"}}', text], [f"location='{text}'"], BASE_URL, "utf-8", "example.com"
    ):
        assert url == normalize_url(url)
        assert "example.com" in url
    route = append_hash_route(BASE_URL, "#" + text)
    assert normalize_url(route) == BASE_URL
    assert append_hash_route(BASE_URL, route) == route


def test_script_redirect_is_followed_and_speculative_urls_come_after_links(web, project):
    home = (
        make_state_script("/data")
        + "<b onclick=\"location='/click'\">x</b>"
        + make_html("/real", text=generate_text(1))
    )
    routes = {"/": "<script>location.replace('/home')</script>", "/home": home}
    site = web.start_site(routes | {"/real": make_html("/deeper")}, serve_leaf_page)
    run = project.crawl(site, DOWNLOAD_DELAY=0.3)
    assert site.paths[:4] == ["/", "/home", "/real", "/deeper"]
    assert sorted(site.paths[4:]) == ["/click", "/data"]
    assert len(project.read_pages()) == 6
    assert "Left out" not in run.output


def test_misses_stop_speculation_without_errors_or_lost_links(web, project):
    speculative_paths = ["/broken", *make_missing_paths(0, 400), "/pages/late"]
    routes = {
        "/": make_state_script(*speculative_paths) + make_html("/1"),
        "/broken": Response("", 500),
        "/pages/late": serve_leaf_page,
    }
    routes |= {f"/{n}": make_html(f"/{n + 1}", text=n) for n in range(1, 9)}
    site = web.start_site(routes | {"/9": make_html("/pages/late")})
    run = project.crawl(site)
    assert len(project.read_pages()) == 11
    assert site.paths[10] == "/pages/late"
    assert len(site.paths) == 11 + 3
    assert not project.read_counters()["error"]
    assert project.read_counters()["refused/guess"] in range(402 - 4, 402)
    assert project.read_url_state(site.url("/broken")) == "done: wrong guess: HTTP 500"
    assert "Errors" not in run.output
    assert "Left out" not in run.output


def test_link_to_a_pooled_url_is_followed_as_an_ordinary_link(web, project):
    chain = {f"/{n}": make_html(f"/{n + 1}", text=generate_text(n)) for n in range(2, 6)}
    routes = {
        "/": make_state_script("/item/1", "/item/2") + make_html("/1"),
        "/1": make_html("/item/1", "/2"),
        "/item/2": serve_leaf_page,
        "/6": serve_leaf_page,
    }
    site = web.start_site(routes | chain)
    project.crawl(site)
    assert site.paths.index("/item/1") < site.paths.index("/4")
    assert project.read_url_state(site.url("/item/1")) == "error: HTTP 404"
    assert site.paths[-1] == "/item/2"


def test_hits_continue_within_the_scope_and_the_budget(web, project):
    site = web.start_site(default=serve_leaf_page)
    dns = web.start_dns({"*.site.test": site.address})
    out_of_scope_url = site.url("/x", "other.site.test")
    site.routes["/"] = make_state_script(
        out_of_scope_url, *(f"/item/{n}" for n in range(300))
    ) + make_html(text=generate_text(1))
    options = {"DNS_SERVERS": dns.address, "ALLOWED_NETWORKS": "127.0.0.0/8", "HOST_BUDGET": 250}
    project.crawl(site.url("/", "www.site.test"), scope="host", **options)
    assert len(project.read_pages()) == 250
    assert "other.site.test" not in dns.queried_names


def test_one_hit_allows_few_misses(web, project):
    def serve_first_item(request):
        if [path for path in site.paths if "item" in path][:1] == [request.path]:
            return serve_leaf_page(request)
        return Response("", 404)

    script = make_state_script(*(f"/item/{n}" for n in range(2000)))
    site = web.start_site({"/": script + make_html(text=generate_text(1))}, serve_first_item)
    project.crawl(site)
    assert len(project.read_pages()) == 2
    assert len(site.paths) < 40
    assert project.read_counters()["refused/guess"] > 1900


def test_links_of_a_hit_come_before_the_other_speculative_urls(web, project):
    def serve_item(request):
        if "comments" in request.path:
            return serve_leaf_page(request)
        return make_html("/comments" + request.path, text=generate_text(request.path))

    script = make_state_script(*(f"/item/{n}" for n in range(4)))
    site = web.start_site({"/": script + make_html(text=generate_text(1))}, serve_item)
    project.crawl(site, DOWNLOAD_DELAY=0.2)
    assert len(site.paths) == 9
    assert site.paths[2::2] == ["/comments" + path for path in site.paths[1::2]]


def test_lists_that_exceed_the_pool_are_fetched_in_full(web, project, backend_settings):
    paths = [f"/{n}" for n in range(3)]
    site = web.start_site({"/": make_html(*paths)}, serve_leaf_page)
    for path in paths:
        script = make_state_script(*(f"/item{path}/{n}" for n in range(200)))
        site.routes[path] = script + make_html(text=generate_text(path))
    project.crawl(site, **backend_settings)
    assert len(site.paths) == len(project.read_pages()) == 4 + 600


def test_summary_suggests_render_only_for_empty_shells(web, project):
    app = "<script src=/app.js></script>"
    shell_site = web.start_site(
        {"/": f"<title>App</title><noscript>{generate_text(1)}</noscript><div id=root></div>{app}"}
    )
    tracker = "<script src=//hm.baidu.com/hm.js></script>"
    static_site = web.start_site(
        {"/": app + make_html("/a", text=generate_text(2)), "/a": tracker + "Hello"}
    )
    lines = [
        line
        for line in project.crawl(shell_site, static_site).output.splitlines()
        if "RENDER" in line
    ]
    assert len(lines) == 1
    assert f"of {shell_site.address}:" in lines[0]
    assert "empty shell" in lines[0]


def test_render_reports_an_invalid_value_and_missing_dependencies(web, project):
    site = web.start_site()
    assert "never, auto, always" in project.crawl(site, RENDER="yes", expected_status=1).output
    project.env["PATH"] = ""
    preamble = "import sys; sys.modules['playwright'] = None"
    run = project.crawl(site, RENDER="auto", preamble=preamble, expected_status=1)
    (line,) = run.output.splitlines()
    assert "pip install '.[render]'" in line
    assert "apt install chromium" in line
    assert not site.requests


def test_speculative_urls_do_not_evict_links(web, project):
    linked_paths = [f"/real/{n}" for n in range(80)]
    site = web.start_site(
        {"/": make_state_script(*(f"/guess/{n}" for n in range(500))) + make_html(*linked_paths)},
        serve_leaf_page,
    )
    project.crawl(site, FRONTIER_MAX_WAITING=100)
    assert {*linked_paths} < {*site.paths}


def test_misses_are_bounded_on_a_large_site(web, project):
    def serve_page(request):
        if not (number := request.path[1:]).isdigit():
            return Response("", 404)
        missing_paths = (f"/{generate_text((number, n), 1)}/x" for n in range(30))
        return make_state_script(*missing_paths) + make_html(
            *[f"/{int(number) + 1}"] * (number != "200"), text=generate_text(number)
        )

    site = web.start_site(default=serve_page)
    project.crawl(site.url("/0"))
    assert len(project.read_pages()) == 201
    assert len(site.paths) == 201 + 3 + 201 // 32


def test_speculative_urls_come_after_all_links_on_either_back_end(web, project, backend_settings):
    linked_paths = [f"/{n}" for n in range(24)]
    routes = {
        path: make_state_script(*make_missing_paths(path, 30))
        + make_html(*linked_paths[index : index + 2], text=generate_text(path))
        for index, path in enumerate(["/", *linked_paths])
    }
    site = web.start_site(routes)
    project.crawl(site, **backend_settings)
    assert {*site.paths[:25]} == routes.keys()
    assert len(site.paths) == 25 + 3


@pytest.mark.parametrize("variant", ["stored", "noindex", "gbk", "pipeline"])
def test_scripts_of_large_pages_are_read_however_the_pages_are_stored(web, project, variant):
    def serve_page(request):
        if not request.path[1:].isdigit():
            return serve_leaf_page(request)
        n = request.path[1:]
        text = make_state_script(
            *(f"/item/{n}-{m}" for m in range(3)), f"/find/{n}?q=新闻", f"/nofollow/{n}"
        )
        text += f"<a rel=nofollow href=/nofollow/{n}>no</a>" + make_html(
            *linked_paths, text=generate_text(n, 8000)
        )
        text += "<meta name=robots content=noindex>" * (variant == "noindex")
        charset = "gbk" if variant == "gbk" else "utf-8"
        return Response(text.encode(charset), content_type=f"text/html; charset={charset}")

    linked_paths = [f"/{n}" for n in range(20)]
    site = web.start_site({"/": make_html(*linked_paths)}, serve_page)
    (project.directory / "strip_scripts.py").write_text(
        "class Strip:\n    def process_item(self, item):\n"
        "        item.html = item.html.replace('script', 'p')\n        return item\n"
    )
    pipelines = {"strip_scripts.Strip": 1, "searchengine.pipelines.StorePipeline": 2}
    project.crawl(site, ITEM_PIPELINES=json.dumps(pipelines) if variant == "pipeline" else None)
    query = "%D0%C2%CE%C5" if variant == "gbk" else "%E6%96%B0%E9%97%BB"
    speculative_paths = {f"/item{n}-{m}" for n in linked_paths for m in range(3)} | {
        f"/find{n}?q={query}" for n in linked_paths
    }
    assert sorted(site.paths) == sorted({"/", *linked_paths, *speculative_paths})


def test_script_redirect_in_a_large_page_is_followed_when_signed_in(web, project):
    redirect_page = f"<script>location.replace('/there')</script><!-- {generate_text(1, 8000)} -->"
    site = web.start_site(
        {"/": make_html("/here", text=generate_text(2)), "/here": redirect_page}, serve_leaf_page
    )
    project.crawl(site, HOST_HEADERS=json.dumps({site.address: {"Authorization": "Bearer 1"}}))
    assert site.url("/there") in project.read_pages()


@pytest.mark.parametrize("word_count", [10, 8000])
def test_recrawl_revisits_stored_script_urls_after_speculation_has_stopped(
    web, project, word_count
):
    items = [f"/item/{n}" for n in range(5)]
    list_page = make_html(text=generate_text(1, word_count))
    site = web.start_site({"/": make_html("/list"), "/list": make_state_script(*items) + list_page})
    site.routes |= dict.fromkeys(items, serve_leaf_page)
    project.crawl(site)
    assert sorted(site.paths) == ["/", *items, "/list"]

    missing_paths = [f"/{generate_text(n, 1)}{n}/x" for n in range(60)]
    site.routes["/list"] = make_state_script(*missing_paths, *items) + list_page
    project.crawl(site, JOBDIR="again")
    assert [site.paths.count(item) for item in items] == [2] * 5
    assert sum(path in missing_paths for path in site.paths) <= 12


def test_recrawl_finds_a_new_page_of_a_shape_that_an_earlier_crawl_stored(web, project):
    items = [f"/item/{n}" for n in range(3)]
    site = web.start_site({"/": make_state_script(*items) + make_html(text=generate_text(1))})
    site.routes |= dict.fromkeys([*items, "/item/9"], serve_leaf_page)
    project.crawl(site)
    decoys = [f"{path}/{n}" for path in make_missing_paths(0, 20) for n in range(10)]
    site.routes["/"] = make_state_script(*decoys, *items, "/item/9") + make_html(text="new")
    project.crawl(site, JOBDIR="again")
    assert not list_missing_pages(project, site, ["/item/9"])


def test_single_page_sites_yield_their_lists_despite_misses(web, project, backend_settings):
    items = [f"/item/{n}" for n in range(40)]
    decoy_lists = [f"{path}/{n}" for path in make_missing_paths(0, 5) for n in range(100)]
    missing_paths_by_site = [
        make_missing_paths(0, 300),
        [f"/item/-{n}" for n in range(12)],
        # These have the shape of the items, and the first attempts go to them.
        [f"/item/{n}" for n in range(100, 160)],
        # These fill the host's groups, so that most of the items are dropped until the first hit.
        decoy_lists,
    ]
    sites = [
        web.start_site(
            {"/": make_state_script(*paths, *items) + make_html(text=generate_text(1))}
            | dict.fromkeys(items, serve_leaf_page)
        )
        for paths in missing_paths_by_site
    ]
    project.crawl(*sites, **backend_settings)
    for site in sites:
        assert not list_missing_pages(project, site, items)
        assert len(site.paths) == len(set(site.paths)) < 41 + 65


def test_urls_that_resemble_linked_pages_are_tried_before_longer_lists(web, project):
    linked_paths = [f"/news/{n}.html" for n in range(12)]
    decoys = [f"{path}/{n}" for path in make_missing_paths(0, 10) for n in range(7)]
    articles = [f"/news/{n}.html" for n in range(100, 103)]
    site = web.start_site(dict.fromkeys(linked_paths + articles, serve_leaf_page))
    site.routes["/"] = make_state_script(*decoys, *articles) + make_html(*linked_paths)
    project.crawl(site)
    assert not list_missing_pages(project, site, articles)


def test_list_on_the_last_page_is_fetched_among_the_strings_of_all_pages(web, project):
    items = [f"/item/{n}" for n in range(30)]
    site = web.start_site(dict.fromkeys(items, serve_leaf_page))
    for n in range(25):
        script = make_state_script(*make_missing_paths(n, 20), *items * (n == 24))
        hrefs = [f"/{n + 1}"] * (n < 24) + ["/0"] * 4
        site.routes[f"/{n}"] = script + make_html(*hrefs, text=generate_text(n, 8000))
    project.crawl(site.url("/0"))
    assert not list_missing_pages(project, site, items)


@pytest.mark.parametrize("is_stored", [True, False])
def test_hit_has_the_unread_scripts_read(web, project, backend_settings, is_stored):
    """A page that is not in this machine's corpus, here for its noindex, is requested again."""
    paths = [f"/{n}" for n in range(20)]
    items = [f"/item/{n}" for n in range(22)]
    site = web.start_site(dict.fromkeys(items, serve_leaf_page))
    front_script = make_state_script(*make_missing_paths(0, 6), *items[20:])
    site.routes["/"] = make_state_script(*make_missing_paths(1, 3)) + make_html("/list")
    site.routes["/list"] = make_large_page("list", front_script, *paths)
    for path, item in zip(paths, items, strict=False):
        script = make_state_script(item) + "<meta name=robots content=noindex>" * (not is_stored)
        site.routes[path] = make_large_page(path, script, *paths)
    project.crawl(site, **backend_settings)
    assert not list_missing_pages(project, site, items)
    repeated_count = len(site.paths) - len(set(site.paths))
    assert repeated_count == 0 if is_stored else repeated_count in range(10, 21)
    assert len(project.read_versions()) == 2 + len(items) + len(paths) * is_stored


def test_sample_of_large_scripts_leads_to_all_of_their_pages(web, project):
    items = [f"/item/{n}" for n in range(100)]
    icons = [f"/icons/{n}.png" for n in range(2000)]
    site = web.start_site(dict.fromkeys(items, serve_leaf_page))
    site.routes["/"] = make_html("/list")
    site.routes["/list"] = make_large_page(1, make_state_script(*icons, *items))
    project.crawl(site)
    assert sorted(site.paths) == sorted(["/", "/list", *items])


def test_late_page_of_a_new_shape_is_read_although_all_pages_have_large_scripts(web, project):
    items = [f"/item/{n}" for n in range(10)]
    shared_script = make_state_script(*make_missing_paths(0, 40))
    site = web.start_site(dict.fromkeys(items, serve_leaf_page))
    for n in range(12):
        next_path = f"/{n + 1}" if n < 11 else "/archive/all"
        site.routes[f"/{n}"] = make_large_page(n, shared_script, next_path, *["/0"] * 4)
    site.routes["/archive/all"] = make_large_page(12, make_state_script(*items), *["/0"] * 4)
    project.crawl(site.url("/0"))
    assert not list_missing_pages(project, site, items)


def test_hosts_that_move_between_workers_keep_their_urls(web, project):
    items = [f"/item/{n}" for n in range(12)]
    paths = [f"/{n}" for n in range(12)]
    sites = [web.start_site() for _ in range(6)]
    for site in sites:
        script = make_state_script(*make_missing_paths(0, 30), *items[:2])
        site.routes["/"] = script + make_html(*paths, text=site.address)
        site.routes |= {item: make_html(text=generate_text(site.url(item))) for item in items}
        for path, item in zip(paths, items, strict=True):
            site.routes[path] = make_large_page(site.url(path), make_state_script(item), *paths)
    project.crawl(*sites, CRAWL_WORKERS=3, DOWNLOAD_DELAY=0.1)
    for site in sites:
        assert {*items} <= {*site.paths}
        assert len(site.paths) == len(set(site.paths))


def test_items_of_late_pages_are_fetched_after_pages_without_any(web, project):
    def serve_page(request):
        if not (number := request.path[1:]).isdigit():
            return serve_leaf_page(request)
        script = make_state_script(f"/item/{number}") if int(number) >= 12 else ""
        return make_large_page(number, script, *paths)

    paths = [f"/{n}" for n in range(24)]
    site = web.start_site({"/": make_html(*paths)}, serve_page)
    project.crawl(site)
    assert {path for path in site.paths if "item" in path} == {f"/item/{n}" for n in range(12, 24)}


def test_redirects_count_by_their_targets(web, project):
    items = [f"/item/{n}" for n in range(20)]
    moved_paths = [f"/moved/{n}" for n in range(50)]
    homeward_paths = [f"/home/{n}" for n in range(60)]
    site = web.start_site({f"{item}/": serve_leaf_page for item in items})
    site.routes |= {path: make_redirect(f"{path}/", 301) for path in items + moved_paths}
    site.routes |= dict.fromkeys(homeward_paths, make_redirect("/"))
    script = make_state_script(*homeward_paths, *moved_paths, *items)
    site.routes["/"] = script + make_html(text=generate_text(1))
    project.crawl(site)
    assert not list_missing_pages(project, site, [f"{item}/" for item in items])
    assert sum(path in moved_paths + homeward_paths for path in site.paths) < 40


def test_urls_on_other_hosts_are_fetched_and_their_misses_are_bounded(
    web, project, backend_settings
):
    site = web.start_site(default=lambda request: Response("", 404))
    dns = web.start_dns({"*.site.test": site.address})
    items = [f"/item/{n}" for n in range(120)]
    site.routes |= dict.fromkeys(items, serve_leaf_page)
    for n in range(60):
        urls = [site.url(item, "news.site.test") for item in items[2 * n : 2 * n + 2]]
        urls += [site.url(f"/share/{n}", "share.site.test"), site.url("/x", "members.site.test")]
        hrefs = [f"/{n + 1}"] * (n < 59)
        site.routes[f"/{n}"] = make_state_script(*urls) + make_html(*hrefs, text=generate_text(n))
    project.crawl(
        site.url("/0", "www.site.test"),
        DNS_SERVERS=dns.address,
        ALLOWED_NETWORKS="127.0.0.0/8",
        HOST_HEADERS=json.dumps({"members.site.test": {"Authorization": "Bearer 1"}}),
        **backend_settings,
    )
    assert {site.url(item, "news.site.test") for item in items} < project.read_pages().keys()
    assert sum("share" in path for path in site.paths) < 40
    assert "/x" not in site.paths


def test_untried_list_is_reported_with_the_setting_that_finds_it(web, project):
    linked_paths = [f"/{n}" for n in range(10)]
    items = [f"/item/{n}" for n in range(10)]
    decoys = [f"{path}/{n}" for path in make_missing_paths(0, 3) for n in range(20)]
    site = web.start_site(dict.fromkeys(linked_paths + items, serve_leaf_page))
    site.routes["/"] = make_state_script(*decoys, *items) + make_html(*linked_paths)
    (line,) = [line for line in project.crawl(site).output.splitlines() if "Left out" in line]
    assert f"{site.address}: 10 URLs, for guess" in line
    assert "a higher SPECULATIVE_ATTEMPTS" in line
    assert "Left out" not in project.crawl(site, JOBDIR="again", SPECULATIVE_ATTEMPTS=4).output
    assert not list_missing_pages(project, site, items)


def test_continuous_crawl_finds_a_list_that_appears_after_the_last_attempt(web, project):
    missing_paths = make_missing_paths(0, 40)
    items = [f"/item/{n}" for n in range(12)]
    site = web.start_site(dict.fromkeys(items, serve_leaf_page))
    site.routes["/"] = make_state_script(*missing_paths) + make_html(text=generate_text(1))
    run = project.start_crawl(site, continuous=1, REVISIT_MIN_SECONDS=0.2)
    wait_until(lambda: sum(path in missing_paths for path in site.paths) == 12)
    for item_count in (10, 12):
        script = make_state_script(*missing_paths, *items[:item_count])
        site.routes["/"] = script + make_html(text=generate_text(item_count))
        wait_until(lambda count=item_count: {*items[:count]} <= {*site.paths})
    run.process.terminate()
    assert "Traceback" not in run.wait().output


@pytest.mark.parametrize(
    ("owner", "function_name", "call_numbers"),
    [
        (SpeculationPolicy, "_queue_entry", [1, 2, 3, 9]),
        (ScriptReader, "_parse_stored_page", [1, 1]),
    ],
)
def test_kills_lose_no_speculative_page(web, project, owner, function_name, call_numbers):
    items = [f"/item/{n}" for n in range(60)]
    decoys = [f"{path}/{n}" for path in make_missing_paths(0, 3) for n in range(100)]
    site = web.start_site(dict.fromkeys(items, serve_leaf_page))
    site.routes["/"] = make_state_script(*decoys, *items) + make_html(text=generate_text(1))
    (project.directory / "armed").touch()
    for call_number in call_numbers:
        preamble = kill_at_call(owner, function_name, call_number)
        project.crawl(site, preamble=preamble, expected_status=-signal.SIGKILL)
    project.crawl(site)
    assert len(project.read_records()) == len(project.read_pages()) == 1 + len(items)


def test_waiting_batches_of_an_earlier_version_yield_their_pages(web, project):
    items = [f"/item/{n}" for n in range(200)]
    front_page = make_state_script(*items) + make_html("/stored", "/noindex")
    site = web.start_site({"/": front_page}, serve_leaf_page)
    site.routes["/stored"] = make_state_script("/from/stored") + make_html(text=generate_text(1))
    site.routes["/noindex"] = "<meta name=robots content=noindex>"
    skip_policy = "from searchengine.crawl.policies.speculation import SpeculationPolicy as p\n"
    project.crawl(site, preamble=skip_policy + "del p.before_commit\n")
    site.routes["/noindex"] += make_state_script("/from/noindex")
    batches = {
        "/item/0": {"hint": [site.url(item) for item in items]},
        "/single": {"hint": True},
        "/stored": {"hint": "unread"},
        "/noindex": {"hint": "unread", "requeue": 1},
    }
    template = Entry(0, "", site.address, depth=2, rank=2e5, parent_key=compute_url_key(site.url()))
    entries = [
        template._replace(
            key=compute_url_key(f"{path} batch"), url=site.url(path), extra=json.dumps(extra)
        )
        for path, extra in batches.items()
    ]
    with closing(SqliteView(project.job_directory)) as view:
        view.add_changes(ChangeBatch(additions=entries))
    project.crawl(site)
    assert not list_missing_pages(
        project, site, [*items, "/single", "/from/stored", "/from/noindex"]
    )
    assert project.read_url_state("/single batch") == "done: hint"
