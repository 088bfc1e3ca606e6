"""Setting one of our middlewares to None disables its function, and no other."""

import json

import pytest

from searchengine.defaults import DOWNLOADER_MIDDLEWARES
from searchengine.extract import isolated_scan
from tests.project import override_constants
from tests.web import Response, make_html, make_redirect, serve_in_sequence, serve_leaf_page

OUR_MIDDLEWARES = [path for path in DOWNLOADER_MIDDLEWARES if path.startswith("searchengine.")]


def serve_with_etag(request):
    if request.headers["If-None-Match"]:
        return Response(status=304)
    return Response("<p>tagged", headers={"ETag": '"1"'})


@pytest.mark.parametrize("removed", [None, *OUR_MIDDLEWARES])
@pytest.mark.long
def test_removing_a_middleware_disables_only_its_own_function(web, project, removed):
    # The scan of /heavy uses all the CPU time that it is allowed.
    project.preamble += override_constants(isolated_scan, SCAN_TIMEOUT_SECONDS=0.3)
    routes = {
        "/text": Response("plain", content_type="text/css"),
        "/letter": Response("{\\rtf1 notes}", content_type="application/rtf"),
        "/no": serve_leaf_page,
        "/flaky": serve_in_sequence(Response("", 503, {"Retry-After": "1"}), serve_leaf_page),
        "/moved": make_redirect("/target"),
        "/tagged": serve_with_etag,
        "/gone": serve_in_sequence(serve_leaf_page, Response("", 404)),
        "/heavy": "<div>" * 100_000 + "</b>" * 100_000,
    }
    site = web.start_site({**routes, "/robots.txt": make_redirect("/rules")}, serve_leaf_page)
    site.routes["/rules"] = f"User-agent: *\nDisallow: /no\nSitemap: {site.url('/map')}"
    site.routes["/map"] = Response(site.url("/listed"), content_type="text/plain")
    project.crawl(site.url("/tagged"), site.url("/gone"), JOBDIR=None, ROBOTSTXT_OBEY=0)
    site.requests.clear()
    feed = '<link rel=alternate type="application/rss+xml" href=/map>'
    site.routes["/"] = Response(feed + make_html(*routes), headers={"Set-Cookie": "a=b"})
    other_site = web.start_site(
        {"/": Response(make_html("/next"), headers={"Set-Cookie": "a=b"})}, serve_leaf_page
    )
    credentials = {"HTTPAUTH_USER": "a", "HTTPAUTH_PASS": "b", "HTTPAUTH_DOMAIN": site.url("")[7:]}
    middlewares = removed and json.dumps({removed: None})
    credentials["HOST_HEADERS"] = json.dumps({site.address: {"X-Key": "1"}})
    project.crawl(
        site, other_site, DOWNLOADER_MIDDLEWARES=middlewares, DOCUMENTS_ENABLED=1, **credentials
    )

    pages = project.read_pages()
    counters = project.read_counters()
    last_requests = {request.path: request for request in site.requests}
    is_effective = {
        "linkfilter": site.url("/text") not in pages,
        "documents": getattr(pages.get(site.url("/letter")), "media_type", "") == "application/rtf",
        "listings": site.url("/listed") in pages,
        "robots": "/no" not in last_requests,
        "httpauth": "Authorization" in last_requests["/"].headers,
        "retry": site.url("/flaky") in pages,
        "redirect": site.url("/target") in pages,
        "recrawl": "If-None-Match" in last_requests["/tagged"].headers,
        "cookies": "Cookie" in other_site.requests[-1].headers,
        "credentials": "X-Key" in last_requests["/"].headers,
    }
    assert is_effective == {path.split(".")[2]: path != removed for path in OUR_MIDDLEWARES}
    flaky_index = [request.path for request in site.requests].index("/flaky")
    assert site.get_request_intervals()[flaky_index] >= 1
    assert project.read_url_state(site.url("/gone")) == "error: HTTP 404"
    assert site.url("/gone") not in pages
    assert project.read_url_state(site.url("/heavy")).startswith("error: too complex")
    assert counters["requests"] == len(site.requests) + len(other_site.requests)
    unstored_count = is_effective["listings"] + (not is_effective["documents"]) + 1
    assert counters["fetched"] == len(pages) + unstored_count
