"""Rendering scenarios that need a crawl of their own."""

import json
import sys
import time
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest

from searchengine.frontier.contract import compute_url_key
from searchengine.frontier.schedule import VisitHistory
from searchengine.frontier.sqlite.view import SqliteView
from searchengine.store import Corpus
from tests.project import wait_until
from tests.redis_server import RedisServer
from tests.scripts import apps
from tests.scripts.pages import (
    make_fetching_shell,
    make_script_response,
    make_shell,
    read_rendered_bodies,
)
from tests.web import (
    Response,
    generate_text,
    make_html,
    make_redirect,
    serve_in_sequence,
    serve_leaf_page,
)

pytestmark = pytest.mark.usefixtures("browser")
NODE_MODULES = Path(sys.prefix, "tools/node_modules")


@pytest.mark.skipif(not NODE_MODULES.exists(), reason="make test installs the frameworks, with npm")
def test_docsify_react_and_vue_sites_are_crawled_politely_and_searchable(web, project):
    sites = {}
    for name, build_site in zip(("docsify", "react", "vue"), apps.APPS, strict=True):
        files = build_site(NODE_MODULES, name, 5)
        sites[name] = web.start_site(
            {
                path: Response(body, content_type=media_type)
                for path, (body, media_type) in files.items()
            }
        )
    run = project.crawl(*sites.values(), RENDER="auto", RENDER_TABS=3, DOWNLOAD_DELAY=0.2)
    assert len(project.read_records()) == project.read_counters()["fetched"] == 15
    assert "Left out" not in run.output
    project.start("index").wait()
    for name, path in (("docsify", "/#/story4"), ("react", "/story/4"), ("vue", "/#/story?id=4")):
        site = sites[name]
        assert min(site.get_request_intervals()) >= 0.2
        assert sum(requested.endswith(".js") for requested in site.paths) == 1
        assert (
            site.url(path) in project.start("search", apps.get_unique_word(name, 4)).wait().output
        )
        with Corpus(project.data_directory) as corpus:
            assert apps.get_unique_word(name, 4) in corpus.get(site.url(path)).text
    assert "Story 4" in project.start("show", site.url(path)).wait().output
    assert "#/story?id=4" in project.start("status", site.url(path), JOBDIR="state").wait().output
    project.start("verify").wait()


INFINITE_SCROLL = """
let n = 0;
const more = async () => {
  const text = await (await fetch('/part/' + n++)).text();
  app.insertAdjacentHTML('beforeend', `<p style=height:1500px>${text}`);
};
await more();
addEventListener('scroll', () => scrollY + innerHeight > document.body.scrollHeight - 50 && more());
"""
LOADING_METHODS = {
    "timer": "setTimeout(() => setTimeout(() => app.append('loaded'), 1500), 2500)",
    "import": "app.append((await import('/moved.js')).word)",
    "worker": "new Worker('/worker.js').onmessage = event => app.append(event.data)",
    "shadow": "app.attachShadow({mode: 'open'}).innerHTML = '<p>loaded'",
    "post": "app.append(await (await fetch('/word', {method: 'POST', body: '{}'})).text())",
    "observer": "app.innerHTML = '<p style=height:3000px>a<p id=b>b<p style=height:3000px>c';"
    "new IntersectionObserver(([e]) => e.isIntersecting && b.append('loaded')).observe(b)",
    "poll": "app.append('loaded'); setInterval(() => fetch('/tick?' + Date.now()), 1000)",
    "dialog": "alert(1); confirm(2); app.append('loaded')",
    "reload": "document.cookie ? app.append('loaded') : location.reload(document.cookie = 'a=b')",
    "flaky": "app.append(await (await fetch('/flaky-word')).text())",
}


@pytest.mark.long
def test_render_waits_for_content_from_each_loading_method(web, project):
    routes = {f"/{name}": make_shell(code) for name, code in LOADING_METHODS.items()}
    routes |= {
        "/": make_html(*routes, "/lazy", "/leave", "/gbk"),
        "/lazy": make_shell(INFINITE_SCROLL),
    }
    routes |= {
        "/leave": make_shell("location = ['/tar', 'get'].join('')"),
        "/gbk": Response(
            "<meta charset=gbk><body><script src=/gbk.js></script>".encode("gbk"),
            content_type="text/html",
        ),
        "/gbk.js": make_script_response("document.write('中文')".encode("gbk")),
        "/moved.js": make_redirect("/lib/a.js"),
        "/lib/a.js": make_script_response("export { word } from './b.js'"),
        "/lib/b.js": make_script_response("export const word = 'loaded'"),
        "/worker.js": make_script_response("fetch('/word').then(r => r.text()).then(postMessage)"),
        "/word": "loaded",
        "/flaky-word": serve_in_sequence(Response("", 503), "loaded"),
    }
    site = web.start_site(routes, serve_leaf_page)
    project.crawl(site, RENDER="always", RENDER_MAX_SCROLLS=4)
    bodies = read_rendered_bodies(project)
    assert [
        name for name in LOADING_METHODS if "loaded" not in bodies.get(site.url(f"/{name}"), "")
    ] == []
    assert bodies[site.url("/lazy")].count("/part/") == 5
    assert "中文" in project.read_pages()[site.url("/gbk")].text
    assert site.url("/target") in bodies
    assert sum(path.startswith("/tick") for path in site.paths) == 2


@pytest.fixture(scope="module")
def short_timeout_crawl(browser, module_web, create_module_project):
    """A crawl of a site whose delays exceed RENDER_MAX_SECONDS, and of one whose login expired."""
    code = """for (const n of [1, 2, 3])
      app.append(await (await fetch('/part/' + n, {signal: AbortSignal.timeout(500)})).text())"""
    slow_routes = {"/": make_shell(code), "/robots.txt": "User-agent: *\nCrawl-delay: 2"}
    slow_site = module_web.start_site(slow_routes, serve_leaf_page)
    expired_routes = {"/": make_fetching_shell("/text"), "/text": Response("Unauthorized", 401)}
    expired_site = module_web.start_site(expired_routes)
    project = create_module_project()
    run = project.crawl(
        slow_site,
        expired_site,
        RENDER="auto",
        RENDER_MAX_SECONDS=3,
        HOST_HEADERS=json.dumps({expired_site.address: {"X-Key": "old"}}),
        expected_status=1,
    )
    return SimpleNamespace(
        project=project, output=run.output, slow_site=slow_site, expired_site=expired_site
    )


def test_host_delay_does_not_count_toward_render_or_script_timeouts(short_timeout_crawl):
    site = short_timeout_crawl.slow_site
    assert read_rendered_bodies(short_timeout_crawl.project)[site.url()].count("/part/") == 3
    assert min(site.get_request_intervals()) >= 2


def test_401_for_the_data_of_an_empty_page_means_signed_out(short_timeout_crawl):
    crawl = short_timeout_crawl
    assert f"signed out of {crawl.expired_site.address}" in crawl.output
    assert len(crawl.project.read_records()) == 1
    assert list(crawl.project.read_pages()) == [crawl.slow_site.url()]


def test_killed_crawl_resumes_with_its_hash_routes_and_render_setting(web, project):
    def serve_fragment(request):
        if request.path == "/3" and site.paths.count("/3") == 1:
            run.process.kill()
        number = int(request.path[1:])
        link = f"<a href='#!/{number + 1}'>next</a>" if number < 5 else ""
        return f"<p>{generate_text(number)}</p>{link}"

    code = "app.innerHTML = await (await fetch(location.hash.slice(2) || '/0')).text()"
    site = web.start_site({"/": make_shell(code)}, serve_fragment)
    run = project.start_crawl(site, RENDER="auto")
    run.wait(-9)
    project.crawl()
    expected_urls = [site.url(), *(site.url(f"/#!/{n}") for n in range(1, 6))]
    assert sorted(project.read_pages()) == expected_urls
    assert len(project.read_records()) == 6
    assert not any("#" in path for path in site.paths)


@pytest.mark.long
def test_two_workers_render_hosts_that_load_scripts_from_each_other(web, project, tmp_path):
    first, second = web.start_site(), web.start_site()
    for site, other_site in ((first, second), (second, first)):
        site.routes["/lib.js"] = make_script_response(
            f"document.write('{generate_text(site.address)}')"
        )
        links = "".join(f"<a href=/{n}>{n}</a>" for n in range(3))
        site.default = lambda request, other_site=other_site, links=links: (
            f"<body><script src={other_site.url('/lib.js')}></script>{request.path}{links}"
        )
    with RedisServer(tmp_path / "redis") as redis:
        options = {"REDIS_URL": redis.url, "JOBDIR": None, "RENDER": "always", "DOWNLOAD_DELAY": 1}
        for run in [project.start_crawl(first, second, **options) for _ in range(2)]:
            assert "Traceback" not in run.wait().output
    pages = project.read_pages()
    for site, other_site in ((first, second), (second, first)):
        assert all(
            generate_text(other_site.address) in pages[site.url(f"/{n}")].html for n in range(3)
        )
        assert min(site.get_request_intervals()) >= 1


@pytest.mark.long
def test_page_waiting_for_a_long_delay_is_preempted(web, project):
    slow_site = web.start_site(
        {"/": make_fetching_shell("/text"), "/robots.txt": "User-agent: *\nCrawl-delay: 25"},
        "loaded",
    )

    def serve_after_slow_site(request):
        wait_until(lambda: slow_site.paths)
        time.sleep(2)
        return make_fetching_shell("/text")

    fast_site = web.start_site({"/": serve_after_slow_site}, "also loaded")
    project.crawl(slow_site, fast_site, RENDER="auto", RENDER_TABS=1)
    assert "loaded" in read_rendered_bodies(project)[slow_site.url()]
    assert slow_site.paths == ["/", "/text"]
    assert fast_site.get_request_times("/text") < slow_site.get_request_times("/text")


def test_continuous_crawl_discovers_a_new_hash_route(web, project):
    code = "app.innerHTML = await (await fetch(location.hash.slice(1) || '/list')).text()"
    site = web.start_site(
        {"/": make_shell(code), "/list": make_html("#/old", text="News")}, serve_leaf_page
    )
    project.start_crawl(site, RENDER="auto", continuous=1, REVISIT_MIN_SECONDS=0.5)
    wait_until(lambda: len(project.read_records()) == 2)
    site.routes["/list"] = make_html("#/new", "#/old", text="News")
    wait_until(lambda: site.url("/#/new") in project.read_pages())
    assert len(project.read_records()) == 4
    with closing(SqliteView(project.job_directory)) as view:
        history = view.find_entry(compute_url_key(site.url())).entry.history
    assert VisitHistory.from_json(history).subrequest_count == 1
