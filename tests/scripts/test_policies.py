"""The response cache, the POST filter and the render policy, without a browser."""

import asyncio

import pytest

from searchengine.extract.app_shell import compute_page_profile, lacks_content
from searchengine.fetch.browser import resources
from searchengine.fetch.browser.cache import ResponseCache
from searchengine.fetch.browser.messages import BrowserRequest, BrowserResponse
from searchengine.fetch.browser.render_policy import RenderPolicy
from searchengine.fetch.browser.resources import PageResources, PostFilter
from tests.web import generate_text, make_html

DATE = "Sun, 10 Jan 2027 02:00:00 GMT"


def make_request(path="/data", resource_type="Fetch", method="GET", headers=None):
    return BrowserRequest(f"http://a.test{path}", method, headers or {}, b"", resource_type)


def load_pages(requests, *responses):
    """Issue each of `requests` from a new page. Return those that were sent, and the responses."""
    sent_requests = []

    async def download(request, is_same_site):
        sent_requests.append(request)
        return responses[min(len(sent_requests), len(responses)) - 1]

    async def load_page(request):
        page = PageResources(
            "http://a.test/", download, cache, max_network_seconds=10, signed_in=False
        )
        return await page.start_request(request)

    cache = ResponseCache(1 << 20)
    return sent_requests, [asyncio.run(load_page(request)) for request in requests]


def test_cache_is_bounded_and_retains_recently_used_entries():
    cache = ResponseCache(1 << 20)
    keys = [(f"http://a.test/{n}.js",) for n in range(200)]
    request = make_request("/a.js", "Script")
    for key in keys:
        cache.put(key, request, BrowserResponse(200, (("Set-Cookie", "a=b"),), bytes(50_000)))
        assert cache.get(keys[0], request).response.headers == ()
    assert sum(bool(cache.get(key, request)) for key in keys) <= 22


@pytest.mark.parametrize(
    ("path", "resource_type", "headers", "is_reused"),
    [
        ("/data", "Fetch", {}, False),
        ("/data", "Fetch", {"Cache-Control": "max-age=60"}, True),
        ("/data", "Fetch", {"Cache-Control": 'private, Max-Age="60"'}, True),
        ("/data", "Fetch", {"Cache-Control": "max-age=0"}, False),
        ("/data", "Fetch", {"Cache-Control": "max-age=soon"}, False),
        ("/data", "Fetch", {"Cache-Control": "s-maxage=60"}, False),
        ("/data", "Fetch", {"Cache-Control": "no-cache, max-age=60"}, False),
        ("/data", "Fetch", {"Cache-Control": "max-age=60", "cache-control": "no-store"}, False),
        ("/data", "Fetch", {"Cache-Control": "max-age=60", "Age": "60"}, False),
        ("/data", "Fetch", {"Cache-Control": "max-age=60", "Vary": "*"}, False),
        ("/data", "Fetch", {"Cache-Control": "max-age=60", "Vary": "Cookie"}, False),
        ("/data", "Fetch", {"Date": DATE, "Expires": DATE.replace("02:", "03:")}, True),
        ("/data", "Fetch", {"Date": DATE, "Expires": DATE}, False),
        ("/a.js", "Script", {}, True),
        ("/a.js", "Script", {"Expires": "0"}, False),
        ("/a.js", "Script", {"Cache-Control": "no-store"}, False),
        ("/a.js", "Script", {"Cache-Control": "no-cache", "ETag": '"1"'}, False),
        ("/a.js", "Script", {"Cache-Control": "max-age=0", "ETag": '"1"'}, True),
        ("/a.js", "Script", {"Cache-Control": "max-age=0, must-revalidate", "ETag": '"1"'}, False),
        ("/jsonp?callback=f", "Script", {}, False),
    ],
)
def test_response_is_reused_only_while_fresh(path, resource_type, headers, is_reused):
    sent_requests, _ = load_pages(
        [make_request(path, resource_type)] * 2, BrowserResponse(200, tuple(headers.items()))
    )
    assert len(sent_requests) == (1 if is_reused else 2)


@pytest.mark.parametrize("name", ["Accept-Language", "Authorization"])
def test_each_variant_is_cached_separately(name):
    headers = (("Cache-Control", "max-age=60"), ("Vary", "Accept-Encoding, accept-language"))
    requests = [make_request(headers={name: value}) for value in ("en", "de", "en", "de")]
    sent_requests, results = load_pages(
        requests, *(BrowserResponse(200, headers, body) for body in (b"1", b"2"))
    )
    assert [result.body for result in results] == [b"1", b"2", b"1", b"2"]
    assert len(sent_requests) == 2


def test_stale_response_is_validated_and_refreshed_by_a_304():
    stored = BrowserResponse(200, (("ETag", '"1"'), ("Cache-Control", "no-cache")), b"body")
    not_modified = BrowserResponse(304, (("Cache-Control", "max-age=60"),))
    sent_requests, results = load_pages([make_request()] * 3, stored, not_modified)
    assert [request.get_header("if-none-match") for request in sent_requests] == ["", '"1"']
    assert [(result.status, result.body) for result in results] == [(200, b"body")] * 3


@pytest.mark.parametrize(
    ("second_request", "expected_count"),
    [(make_request(method="POST"), 3), (make_request(headers={"Cache-Control": "no-cache"}), 2)],
)
def test_post_invalidates_and_no_cache_bypasses_a_fresh_response(second_request, expected_count):
    requests = [make_request(), second_request, make_request()]
    sent_requests, _ = load_pages(
        requests, BrowserResponse(200, (("Cache-Control", "max-age=60"),))
    )
    assert len(sent_requests) == expected_count


@pytest.mark.parametrize(
    ("html", "expected"),
    [
        ("<div id=app></div>", True),
        (
            f"<nav>{generate_text(1, 200)}</nav><main></main>"
            f"<footer>{generate_text(2, 200)}</footer>",
            True,
        ),
        (f"<p>{generate_text(1)}<div>Loading…</div>", True),
        (f"<p>{generate_text(1)}<div>加载失败</div>", True),
        (f"<h1>{generate_text(1, 15)}</h1><ul id=list></ul>", True),
        (f"<p>{generate_text(1, 15)}", False),
        (f"<p>{generate_text(1)}<div id=comments></div>", False),
        (f"<p>{generate_text(1, 200)}<div id=app>Loading…</div>", False),
        (make_html("/1", "/2", "/3", "/4"), False),
    ],
)
def test_lacks_content(html, expected):
    assert lacks_content(html.encode(), html.encode()) == expected


def test_posts_are_released_in_order_of_risk():
    post_filter = PostFilter()
    paths = ["/api/orders", "/api/x1", "/api/article/detail"]
    admitted = []
    while not admitted or post_filter.release_endpoints():
        admitted.append(
            [path for path in paths if post_filter.admit_request(make_request(path, method="POST"))]
        )
    assert admitted == [[], paths[2:], paths[1:], paths]


def count_renders(page_count, make_served_html, make_added_text):
    """Return how many pages the policy renders. Both functions take a page's number."""
    host_stats = {}
    render_count = 0
    for number in range(page_count):
        html = make_served_html(number) + "<script src=/app.js></script>"
        profile = compute_page_profile(html.encode(), "utf-8")
        policy = RenderPolicy(host_stats, f"/{number % 5}/*", profile)
        if policy.should_render():
            render_count += 1
            rendered_html = f"{html}<p>{make_added_text(number)}"
            policy.record_render(compute_page_profile(rendered_html.encode(), "utf-8"))
    return render_count


def make_article(number):
    return f"<p>{generate_text(number, 200)}"


def test_static_site_is_only_sampled():
    assert count_renders(16, make_article, lambda number: "") == 1
    assert count_renders(100, make_article, lambda number: "") == 6
    assert count_renders(5000, make_article, lambda number: f"{number} 12:30") < 50


def test_pages_with_unique_scripts_are_sampled_and_a_gain_requeues_them():
    host_stats = {}
    requeue_count = 0
    for number in range(100):
        html = f"{make_article(number)}<script src=/x{generate_text(number, 1)}.js></script>"
        policy = RenderPolicy(host_stats, "/*", compute_page_profile(html.encode(), "utf-8"))
        is_rendered = policy.should_render()
        if is_rendered:
            added_text = generate_text((1, number)) if number >= 60 else ""
            policy.record_render(compute_page_profile(f"{html}<p>{added_text}".encode(), "utf-8"))
            if policy.must_requeue:
                requeue_count += 1
                policy.mark_requeued()
    assert is_rendered
    assert requeue_count == 1


def test_notice_added_to_every_page_is_not_a_gain():
    assert count_renders(500, make_article, lambda number: "This site uses cookies") < 35


def test_pages_with_gains_are_all_rendered():
    assert count_renders(200, make_article, lambda number: generate_text((1, number))) == 200
    assert count_renders(200, lambda number: "<div id=app></div>", lambda number: "Same") == 200


def test_page_over_its_byte_limit_does_not_poison_the_cache(monkeypatch):
    async def download(request, is_same_site):
        return BrowserResponse(200, body=bytes(60))

    async def fetch_statuses(page_url, *names):
        page_resources = PageResources(
            page_url, download, cache, max_network_seconds=10, signed_in=False
        )
        scripts = (
            BrowserRequest(f"http://cdn.test/{name}.js", "GET", {}, b"", "Script") for name in names
        )
        return [(await page_resources.start_request(script)).status for script in scripts]

    cache = ResponseCache(1 << 20)
    monkeypatch.setattr(resources, "MAX_BYTES", 100)
    assert asyncio.run(fetch_statuses("http://a.test/", "first", "shared")) == [200, 0]
    assert asyncio.run(fetch_statuses("http://b.test/", "shared")) == [200]
