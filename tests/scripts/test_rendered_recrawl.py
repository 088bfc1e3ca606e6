"""Rendered pages in a second job. The tests share two crawls, and each has its own hosts."""

from types import SimpleNamespace

import pytest

from tests.scripts.pages import make_fetching_shell, make_script_response, read_rendered_bodies
from tests.web import Response, generate_text, make_html, serve_in_sequence, serve_leaf_page

STORY_COUNT = 18
FIRST_DYNAMIC_STORY = 12


def start_shell_site(web, *data_responses):
    """Start a site whose one page has a constant ETag, and shows `data_responses` in turn."""

    def serve_shell(request):
        if request.headers["If-None-Match"]:
            return Response(status=304)
        return Response(make_fetching_shell("/text"), headers={"ETag": '"1"'})

    return web.start_site({"/": serve_shell, "/text": serve_in_sequence(*data_responses)})


def start_site_with_failing_api(web):
    """Start a site whose page adds text from another domain, which responds only once."""
    text = Response(generate_text("api"), headers={"Access-Control-Allow-Origin": "*"})
    api = web.start_site({"/text": serve_in_sequence(text, Response("", 503))}, serve_leaf_page)
    home = make_html(text=generate_text("home", 200)) + make_fetching_shell(api.url("/text"))
    return web.start_site({"/": home})


def start_story_site(web):
    """Start a site of similar pages, whose script adds text from FIRST_DYNAMIC_STORY on."""

    def serve_page(request):
        _, section, number = request.path.split("/")
        if section == "extra":
            is_dynamic = int(number) >= FIRST_DYNAMIC_STORY
            return generate_text(("extra", int(number))) if is_dynamic else ""
        loader = "<div id=more></div><script src=/app.js></script>"
        body = make_html(text=generate_text(number, 200)) + loader
        return Response(body, headers={"ETag": '"1"'})

    code = """fetch(location.pathname.replace('story', 'extra'))
      .then(response => response.text()).then(text => more.append(text))"""
    home = make_html(*(f"/story/{n}" for n in range(STORY_COUNT)))
    return web.start_site({"/": home, "/app.js": make_script_response(code)}, serve_page)


@pytest.fixture(scope="module")
def crawls(browser, module_web, create_module_project):
    """The sites, and the state of the corpus after the `first` and the `second` crawl."""
    sites = SimpleNamespace(
        changing=start_shell_site(module_web, "first", "second"),
        failing=start_shell_site(module_web, "original", Response("", 500)),
        failing_api=start_site_with_failing_api(module_web),
        stories=start_story_site(module_web),
    )
    project = create_module_project()

    def run_crawl(**options):
        run = project.crawl(
            *vars(sites).values(),
            RENDER="auto",
            RENDER_TABS=2,
            RETRY_TIMES=1,
            ALLOWED_NETWORKS="127.0.0.0/8",
            **options,
        )
        pages = {url: document.html for url, document in project.read_pages().items()}
        return SimpleNamespace(output=run.output, pages=pages, bodies=read_rendered_bodies(project))

    first = run_crawl()
    first.counters = project.read_counters()
    # The new job's first story has no gain, so it would skip the two that are stored rendered.
    sites.stories.routes["/"] = make_html(*(f"/story/{n}" for n in (0, 12, 13)))
    sites.stories.requests.clear()
    second = run_crawl(JOBDIR="second", deny=r"story/([1-9]|1[014-7])$")
    return SimpleNamespace(**vars(sites), first=first, second=second)


def test_page_is_rendered_again_although_its_shell_is_unchanged(crawls):
    assert "first" in crawls.first.bodies[crawls.changing.url()]
    assert "second" in crawls.second.bodies[crawls.changing.url()]


def test_stored_page_is_retained_if_its_data_fails(crawls):
    assert "original" in crawls.second.bodies[crawls.failing.url()]
    assert f"{crawls.failing.address}: 1 URL, for not rendered" in crawls.second.output


def test_stored_page_is_retained_if_another_domain_fails(crawls):
    assert generate_text("api") in crawls.second.pages[crawls.failing_api.url()]
    assert f"{crawls.failing_api.address}: 1 URL, for not rendered" in crawls.second.output


def assert_dynamic_stories_are_rendered(pages, site):
    rendered_numbers = [
        n
        for n in range(STORY_COUNT)
        if generate_text(("extra", n)) in pages[site.url(f"/story/{n}")]
    ]
    assert rendered_numbers == [*range(FIRST_DYNAMIC_STORY, STORY_COUNT)]


def test_sample_with_a_gain_requeues_the_skipped_pages(crawls):
    assert_dynamic_stories_are_rendered(crawls.first.pages, crawls.stories)
    assert crawls.first.counters["render/requeued"] == 16


def test_new_job_renders_the_pages_that_are_stored_rendered(crawls):
    assert "/extra/13" in crawls.stories.paths
    assert_dynamic_stories_are_rendered(crawls.second.pages, crawls.stories)
