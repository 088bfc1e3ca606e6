"""A continuous crawl soon retries a new link whose first request failed."""

from tests.project import wait_until
from tests.web import Response, generate_text, make_html, serve_in_sequence, serve_leaf_page


def test_link_that_is_forbidden_once_is_stored_soon(web, project):
    routes = {
        path: serve_in_sequence(Response("Forbidden", 403), generate_text(path))
        for path in ("/first", "/later")
    }
    site = web.start_site({"/": make_html("/a", "/first")} | routes, serve_leaf_page)
    # With this REVISIT_MIN_SECONDS, the one-day revisit interval becomes 720 s.
    project.start_crawl(site, continuous=1, REVISIT_MIN_SECONDS=0.5)
    wait_until(lambda: len(project.read_records()) == 3)
    site.routes["/"] = make_html("/a", "/first", "/later")
    wait_until(lambda: site.url("/later") in project.read_pages())
    assert site.url("/first") in project.read_pages()
