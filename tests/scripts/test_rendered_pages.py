"""What a crawl with RENDER=auto stores, and which of a page's requests it sends.

Starting a browser is expensive, so the tests share one crawl. Each has its own hosts, which the
`start_*` function above it starts.
"""

import json
from types import SimpleNamespace

import pytest

from tests.crawl.test_url_credentials import SECRET, assert_not_recorded, assert_stored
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

ORDER_POSTS = """for (const path of ['/api/orders', '/api/subscriptions/confirm'])
  fetch(path, {method: 'POST', body: '{}'}).catch(() => {});"""


@pytest.fixture(scope="module")
def crawl(browser, module_web, create_module_project):
    """The finished crawl, with each site as an attribute."""
    web = module_web
    sites = SimpleNamespace(
        mixed=start_mixed_site(web),
        hash_routes=start_hash_route_site(web),
        self_erasing=start_self_erasing_site(web),
        disallowed_script=start_site_with_disallowed_script(web),
        unreachable_script=start_site_with_unreachable_script(web),
        posting=start_posting_site(web),
        signed_in=start_site_with_action_requests(web),
        caching=start_caching_site(web),
        computed_token=start_computed_token_site(web),
        cors=start_cors_site(web),
    )
    sites.restricted = start_site_with_restricted_requests(web, sites.cors)
    private_site = web.start_site(default="private")
    cdn = web.start_site(default=make_script_response("app.append('loaded')"))
    sites.keyed = start_site_with_third_party_requests(web, private_site, cdn)
    headers = {site.address: {"X-Key": site.address} for site in (sites.keyed, private_site)}
    headers[sites.signed_in.address] = {"Authorization": "Bearer 1"}
    project = create_module_project()
    run = project.crawl(
        *vars(sites).values(),
        start_token_redirect_site(web).url("/go"),
        scope="host",
        RENDER="auto",
        RENDER_TABS=2,
        ALLOWED_NETWORKS="127.0.0.0/8",
        DOWNLOAD_MAXSIZE=100_000,
        HOST_HEADERS=json.dumps(headers),
        WARC_DIR="warc",
    )
    return SimpleNamespace(
        **vars(sites),
        private_site=private_site,
        cdn=cdn,
        project=project,
        output=run.output,
        pages={url: document.html for url, document in project.read_pages().items()},
        bodies=read_rendered_bodies(project),
    )


def start_mixed_site(web):
    def serve_page(request):
        section, number = request.path.split("/")[1:]
        if section in ("text", "beacon"):
            return f"<p>{generate_text(('late', number))}"
        if section == "static":
            script = f"<script>fetch('/beacon/{number}')</script>"
            return make_html(text=generate_text(number, 200)) + script
        loader = make_fetching_shell(f"/text/{number}")
        return make_html(text=generate_text(request.path, 200)) + loader

    paths = [f"/{section}/{n}" for section in ("static", "mixed") for n in range(12)]
    return web.start_site({"/": make_html(*paths, text=generate_text(0))}, serve_page)


def test_auto_renders_dynamic_pages_and_learns_to_skip_static_ones(crawl):
    for n in range(12):
        assert generate_text(("late", str(n))) in crawl.pages[crawl.mixed.url(f"/mixed/{n}")]
    assert sum(path.startswith("/beacon") for path in crawl.mixed.paths) == 1


def start_hash_route_site(web):
    code = "if (location.hash) app.append(await (await fetch(location.hash.slice(1))).text())"
    home = make_html("#/guide", "#top", text=generate_text("routes", 200)) + make_shell(code)
    return web.start_site({"/": home}, "loaded")


def test_hash_routes_of_a_static_home_page_are_followed(crawl):
    site = crawl.hash_routes
    urls = sorted(url for url in crawl.pages if url.startswith(site.url()))
    assert urls == [site.url(), site.url("/#/guide")]
    assert "loaded" in crawl.pages[site.url("/#/guide")]


def start_self_erasing_site(web):
    script = "<script>document.body.innerHTML = 'Something has gone wrong'</script>"
    home = make_html("/forum", text=generate_text("home", 300)) + script
    forum = f"<noscript>{generate_text('forum', 300)}</noscript>" + make_shell("app.append('')")
    return web.start_site({"/": home, "/forum": forum})


def assert_self_erasing_site_is_stored_unrendered(project, site):
    pages = project.read_pages()
    assert generate_text("home") in pages[site.url()].html
    assert generate_text("forum") in pages[site.url("/forum")].html


def test_page_whose_scripts_remove_its_text_is_stored_unrendered(crawl):
    assert_self_erasing_site_is_stored_unrendered(crawl.project, crawl.self_erasing)


def start_site_with_disallowed_script(web):
    routes = {
        "/": make_html("/app"),
        "/app": "<div id=app>Loading</div><script src=/js/a.js></script>",
        "/robots.txt": "User-agent: *\nDisallow: /js/",
    }
    return web.start_site(routes)


def test_page_whose_script_is_disallowed_is_reported(crawl):
    site = crawl.disallowed_script
    assert f"{site.address}: 1 URL, for not rendered" in crawl.output
    assert crawl.project.read_url_state(site.url("/app")).endswith("/js/a.js: refused: robots")


def start_site_with_unreachable_script(web):
    stopped_site = web.start_site()
    stopped_site.stop()
    script = f"<script src={stopped_site.url('/a.js')}></script>"
    return web.start_site({"/": make_shell(f"app.append('{generate_text('inline')}')") + script})


def test_page_is_stored_without_the_script_of_an_unreachable_host(crawl):
    assert generate_text("inline") in crawl.bodies[crawl.unreachable_script.url()]


def start_site_with_third_party_requests(web, private_site, cdn):
    code = f"await fetch('{private_site.url('/a')}', {{mode: 'no-cors', credentials: 'include'}});"
    code += "await fetch('/own'); await fetch('/own', {method: 'POST'}).catch(() => {})"
    home = make_shell(code) + f"<script src={cdn.url('/a.js')}></script>"
    return web.start_site({"/": home}, serve_leaf_page)


def test_credentials_are_sent_only_with_same_host_requests(crawl):
    site = crawl.keyed
    assert "loaded" in crawl.bodies[site.url()]
    assert site.paths == ["/", "/own"]
    assert {request.headers["X-Key"] for request in site.requests} == {site.address}
    assert not crawl.cdn.requests[-1].headers["X-Key"]
    assert not crawl.private_site.requests[-1].headers["X-Key"]


def start_cors_site(web):
    public = Response("public", headers={"Access-Control-Allow-Origin": "*"})
    return web.start_site({"/": make_html(), "/public": public}, "secret")


def start_site_with_restricted_requests(web, cors_site):
    urls = ["/disallowed", "/large", "/logout", "/a.png", "/redirect"]
    urls += [cors_site.url("/private"), cors_site.url("/public")]
    code = f"""new WebSocket(`ws://${{location.host}}/socket`);
      fetch('/post', {{method: 'DELETE'}});
      fetch('{cors_site.url("/post")}', {{method: 'POST'}});
      for (const url of {urls})
        app.append(await fetch(url).then(r => r.text(), () => 'failed'), ' ')"""
    media = "<img src=/picture><video src=/film autoplay></video>"
    media += "<link rel=preload as=font href=/font crossorigin>"
    routes = {
        "/": make_shell(code) + media,
        "/large": "x" * 200_000,
        "/redirect": make_redirect(cors_site.url("/a")),
        "/robots.txt": "User-agent: *\nDisallow: /disallowed",
    }
    return web.start_site(routes, serve_leaf_page)


def test_robots_txt_size_limit_and_cors_apply_to_script_requests(crawl):
    assert "failed " * 6 + "public" in crawl.bodies[crawl.restricted.url()]
    assert {*crawl.restricted.paths} == {"/", "/large", "/redirect"}
    assert "/post" not in crawl.cors.paths


def start_posting_site(web):
    load_article = "app.append(await (await fetch('/api/detail', {method: 'POST'})).text())"
    routes = {
        "/": make_html("/app", text=generate_text("shop", 200)) + make_shell(ORDER_POSTS),
        "/app": make_shell(ORDER_POSTS + load_article),
    }
    return web.start_site(routes, generate_text("detail"))


def test_only_the_posts_that_a_page_needs_are_sent(crawl):
    site = crawl.posting
    posted_paths = [request.path for request in site.requests if request.method == "POST"]
    assert posted_paths == ["/api/detail"]
    assert generate_text("detail") in crawl.pages[site.url("/app")]


def start_site_with_action_requests(web):
    actions = ["/doku.php?do=lock&sectok=ab12", "/notifications/mark-read", "/orders/5/cancel"]
    code = f"for (const path of {actions}) fetch(path).catch(() => {{}});"
    code += "app.append(await (await fetch('/api/articles/5')).text())"
    return web.start_site({"/": make_shell(code)}, generate_text("article"))


def test_ambiguous_requests_are_skipped_when_signed_in(crawl):
    site = crawl.signed_in
    assert site.paths == ["/", "/api/articles/5"]
    assert generate_text("article") in crawl.pages[site.url()]
    assert f"{site.address}: 3 URLs, for action" in crawl.output


def start_caching_site(web):
    def serve_protected(request):
        return "granted" if request.headers["X-Token"] else Response("denied", 401)

    def serve_greeting(request):
        headers = {"Cache-Control": "max-age=600", "Vary": "Accept-Language"}
        return Response("greeting-" + request.headers["Accept-Language"], headers=headers)

    def serve_library(request):
        headers = {"Cache-Control": "no-cache", "ETag": '"1"'}
        status = 304 if request.headers["If-None-Match"] == '"1"' else 200
        body = "" if status == 304 else "app.append('library')"
        return Response(body, status, headers, "text/javascript")

    def make_greeting_page(language):
        options = f"{{headers: {{'Accept-Language': '{language}'}}}}"
        code = f"app.append(await (await fetch('/greeting', {options})).text())"
        return make_shell(code) + "<script src=/library.js></script>"

    def serve_uncached(*bodies):
        headers = {"Cache-Control": "no-store"}
        return serve_in_sequence(*(Response(body, headers=headers) for body in bodies))

    retry = """let response = await fetch('/protected');
      if (response.status == 401) response = await fetch('/protected', {headers: {'X-Token': '1'}});
      app.append(await response.text())"""
    interval = """const id = setInterval(async () => {
      app.textContent = await (await fetch('/job')).text();
      if (app.textContent != 'pending') clearInterval(id) }, 500)"""
    loop = """let text;
      do text = await (await fetch('/queue')).text(); while (!text);
      app.append(text)"""
    bypass = """await fetch('/version');
      const options = {cache: 'no-store', headers: {'X-A': 'b'}};
      app.append(await (await fetch('/version', options)).text())"""
    pages = {
        "/retry": make_shell(retry),
        "/interval": make_shell(interval),
        "/loop": make_shell(loop),
        "/en/": make_greeting_page("en"),
        "/de/": make_greeting_page("de"),
        "/en/2": make_greeting_page("en"),
        "/bypass": make_shell(bypass),
    }
    old_version = Response("old", headers={"Cache-Control": "max-age=600"})
    routes = {
        "/": make_html(*pages),
        "/version": serve_in_sequence(old_version, "new"),
        "/protected": serve_protected,
        "/greeting": serve_greeting,
        "/library.js": serve_library,
        "/job": serve_uncached("pending", "pending", "pending", "finished"),
        "/queue": serve_uncached("", "", "finished"),
    }
    return web.start_site(routes | pages)


@pytest.mark.parametrize(
    ("path", "expected_text"),
    [
        ("/retry", "granted"),
        ("/interval", "finished"),
        ("/loop", "finished"),
        ("/bypass", "new"),
        ("/en/", "librarygreeting-en"),
        ("/de/", "librarygreeting-de"),
    ],
)
def test_repeated_request_gets_the_response_that_a_browser_would(crawl, path, expected_text):
    assert expected_text in crawl.bodies[crawl.caching.url(path)]


def test_cached_responses_are_reused_bypassed_and_revalidated(crawl):
    def get_header_values(path, name):
        return [request.headers[name] for request in crawl.caching.requests if request.path == path]

    assert crawl.caching.paths.count("/greeting") == 2
    assert get_header_values("/version", "X-A") == [None, "b"]
    assert get_header_values("/library.js", "If-None-Match") == [None, '"1"', '"1"']


def start_token_redirect_site(web):
    def serve_api(request):
        if request.headers["Authorization"] != f"Bearer {SECRET}":
            return Response(status=401)
        return Response(generate_text("api"), content_type="text/plain")

    application = make_shell("""
        const token = new URLSearchParams(location.search).get("access_token");
        const response = await fetch("/api", {headers: {Authorization: `Bearer ${token}`}});
        app.textContent = await response.text();
    """)
    path = f"/app?access_token={SECRET}"
    return web.start_site({"/go": make_redirect(path), path: application, "/api": serve_api})


def start_computed_token_site(web):
    token_expression = f"[...'{SECRET[::-1]}'].reverse().join('')"
    routes = {
        "/": make_shell(f"const url = '/view?token=' + {token_expression}; location.assign(url)"),
        f"/view?token={SECRET}": make_html(text=generate_text("computed")),
    }
    return web.start_site(routes)


def test_scripts_can_use_and_compute_tokens_that_are_not_recorded(crawl):
    assert_stored(crawl.project, "api", "computed")
    assert_not_recorded(crawl.project)
