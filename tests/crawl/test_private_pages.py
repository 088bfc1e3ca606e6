"""A stored page that is made private leaves the corpus, unless its whole site is down."""

from urllib.parse import quote

from tests.project import wait_until
from tests.web import Response, generate_text, make_html, make_redirect, serve_leaf_page

PATHS = [f"/story/{number}" for number in range(12)]
SIGN_IN_FORM = '<form><input name="u"><input type="password"></form>'
PAGES = {"/": make_html(*PATHS, "/kirjaudu"), "/kirjaudu": SIGN_IN_FORM}
PAGES |= {path: make_html(text=generate_text(path)) for path in PATHS}
RESTRICTIONS = [
    Response("", 401),
    Response("<h1>403 Forbidden</h1>", 403),
    make_redirect("/login"),
    make_redirect("/kirjaudu"),
    lambda request: make_redirect("/anmelden?weiter=" + quote(request.path, safe="")),
]


def get_stored_paths(project, site):
    origin = site.url("")
    return {url.removeprefix(origin) for url in project.read_pages() if url.startswith(site.url())}


def test_private_pages_of_a_healthy_site_are_removed(web, project):
    sites = [web.start_site(PAGES) for _ in RESTRICTIONS]
    project.crawl(*sites, JOBDIR=None)
    private_paths = {PATHS[0], *PATHS[3:8], PATHS[-1]}
    for site, restriction in zip(sites, RESTRICTIONS, strict=True):
        site.routes |= dict.fromkeys(private_paths, restriction)
    project.crawl(*sites, JOBDIR=None)
    for index, site in enumerate(sites):
        assert get_stored_paths(project, site) == PAGES.keys() - private_paths, index
    project.start("index").wait()
    assert (
        "No page matches" in project.start("search", generate_text(PATHS[0], 1)).wait(None).output
    )


def test_site_that_requires_sign_in_everywhere_keeps_its_pages(web, project):
    def restrict_site(site, restriction, after):
        def handle_request(request):
            response = PAGES.get(request.path) if len(site.paths) <= after else restriction
            return response(request) if callable(response) else response or Response("", 404)

        site.requests.clear()
        site.routes = {}
        site.default = handle_request

    cases = [
        (restriction, after) for restriction in RESTRICTIONS[:3] for after in (0, 5, len(PAGES) - 2)
    ]
    sites = [web.start_site(PAGES) for _ in cases]
    project.crawl(*sites, JOBDIR=None)
    for site, case in zip(sites, cases, strict=True):
        restrict_site(site, *case)
    project.crawl(*sites, JOBDIR=None, CLOSESPIDER_TIMEOUT=4)
    for index, site in enumerate(sites):
        assert get_stored_paths(project, site) == PAGES.keys(), index


def test_other_temporary_redirect_removes_a_page_once_confirmed(web, project):
    site = web.start_site(PAGES)
    project.crawl(site, JOBDIR=None)
    site.routes[PATHS[0]] = make_redirect("/")
    project.crawl(site, JOBDIR=None, LOSS_CONFIRM_SECONDS=0.1)
    assert get_stored_paths(project, site) == PAGES.keys()
    project.crawl(site, JOBDIR=None, LOSS_CONFIRM_SECONDS=0.1)
    assert get_stored_paths(project, site) == PAGES.keys() - {PATHS[0]}


def test_temporary_redirect_of_the_front_page_does_not_widen_the_scope(web, project):
    status_site = web.start_site({"/": make_html("/incident")}, serve_leaf_page)
    site = web.start_site({"/": make_html("/story")}, serve_leaf_page)
    options = {"scope": "domain", "ALLOWED_NETWORKS": "127.0.0.0/8", "REVISIT_MIN_SECONDS": 0.2}
    project.start_crawl(site, continuous=1, **options)
    wait_until(lambda: "/story" in site.paths)
    site.routes["/"] = make_redirect(status_site.url())
    request_count = site.paths.count("/")
    wait_until(lambda: site.paths.count("/") >= request_count + 3)
    site.routes["/"] = make_html("/new", status_site.url("/incident"))
    wait_until(lambda: project.read_url_state(site.url("/new")) == "done: stored")
    assert not status_site.requests
