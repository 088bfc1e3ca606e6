"""The sites that the archived crawls fetched.

One proxy serves them all, so the stored URLs do not depend on a port.
"""

import json
import secrets

from tests.web import Response, generate_text, make_html, make_redirect

ORIGIN = "http://old.test"
CHAIN_LENGTH = 60
SPECIAL_ROUTES = {
    "/moved": make_redirect("/p1", 301),
    "/away": make_redirect("http://elsewhere.test/"),
    "/film": Response("x", content_type="video/mp4"),
    "/missing": Response("", 404),
    "/twin": make_html("/p3", text="otter number 2"),
    "/private": Response(make_html(text="otter in private"), headers={"X-Robots-Tag": "noarchive"}),
    "/no": make_html(text="barred"),
}
STORED_URLS = {ORIGIN + path for path in ("/", "/twin", "/private", "/listed")}
STORED_URLS |= {f"{ORIGIN}/p{number}" for number in range(1, CHAIN_LENGTH + 1)}

# The host whose robots.txt hangs while the archive is written, so that its URLs stay unfinished.
STALLED = "http://stalled.old.test"
NEWS = "http://news.old.test"
SPECULATIVE_URLS = [f"http://scripts.old.test/story/{number}.html" for number in range(24)]
SUBDOMAIN_SEEDS = [
    f"http://{name}.old.test/"
    for name in ("links", "scripts", "cookie", "session", "trap", "ports", "busy", "closed")
]
# The pages of the subdomains that the archived job has yet to store.
UNFINISHED_SUBDOMAIN_URLS = {
    *SPECULATIVE_URLS,
    *(STALLED + path for path in ("/target", "/requested", "/hinted.html", "/listed", "/posted")),
    "http://cookie.old.test/members",
    "http://ports.old.test:8080/",
}


def serve_site(web, project):
    """Start a proxy for `project` that serves a chain of pages and each of `SPECIAL_ROUTES`."""
    routes = {
        "/robots.txt": f"User-agent: *\nDisallow: /no\nSitemap: {ORIGIN}/map.txt",
        "/map.txt": Response(f"{ORIGIN}/listed", content_type="text/plain"),
        "/listed": make_html(text="otter listed"),
        "/": make_html(*SPECIAL_ROUTES, "/p1"),
        **SPECIAL_ROUTES,
    }
    for number in range(1, CHAIN_LENGTH + 1):
        next_path = f"/p{min(number + 1, CHAIN_LENGTH)}"
        routes[f"/p{number}"] = make_html(next_path, text=f"otter number {number}")
    proxy = web.start_site({ORIGIN + path: reply for path, reply in routes.items()})
    project.env["http_proxy"] = proxy.url("")
    return proxy


def add_subdomain_routes(proxy):
    """Add the hosts of `SUBDOMAIN_SEEDS`, each of which fills another part of a job's state."""
    routes = proxy.routes
    routes |= {url: make_html(text=generate_text(url)) for url in UNFINISHED_SUBDOMAIN_URLS}
    routes |= {
        "http://links.old.test/robots.txt": f"Sitemap: {STALLED}/map.txt",
        "http://links.old.test/": (
            f'<link rel="alternate" type="application/rss+xml" href="{STALLED}/feed.xml">'
            + _build_script([f"{STALLED}/hinted.html"])
            + make_html(
                "/moved", "/blocked/a", "/denied/a", "http://blocked.old.test/", "/retracted/a"
            )
        ),
        "http://links.old.test/moved": make_redirect(f"{STALLED}/target", Set_Cookie="hop=1"),
        "http://links.old.test/retracted/a": make_html(
            "http://removed.old.test/", text="retracted"
        ),
        "http://removed.old.test/": make_html(text="a removed host"),
        f"{STALLED}/map.txt": Response(f"{STALLED}/listed", content_type="text/plain"),
        f"{STALLED}/feed.xml": _build_feed(f"{STALLED}/posted"),
        "http://scripts.old.test/": _build_script(SPECULATIVE_URLS) + make_html(text="scripts"),
        "http://cookie.old.test/": _require_cookie(make_html("/members", text="behind a cookie")),
        "http://cookie.old.test/members": _require_cookie(make_html(text="for members")),
        "http://cookie.old.test/gate": make_redirect("/", Set_Cookie="pass=1; Path=/"),
        "http://trap.old.test/": make_html(*(f"/list?sort={n}" for n in range(12)), text="a trap"),
        "http://ports.old.test/": make_html("http://ports.old.test:8080/", text="two ports"),
        "http://busy.old.test/": make_html("/limited", "/broken", text="a busy host"),
        "http://busy.old.test/limited": make_html(text="rate-limited"),
        "http://closed.old.test/robots.txt": "User-agent: *\nCrawl-delay: 9999",
    }
    routes |= {f"http://trap.old.test/list?sort={n}": make_html(text="one list") for n in range(12)}
    proxy.default = _serve_session_page


def add_news_routes(proxy, story_count):
    """Add a hub with a feed and `story_count` stories, for a continuous crawl."""
    stories = [f"{NEWS}/story-{number}" for number in range(story_count)]
    feed_link = '<link rel="alternate" type="application/rss+xml" href="/feed.xml">'
    proxy.routes |= {url: make_html(text=generate_text(url)) for url in stories}
    proxy.routes[f"{NEWS}/"] = feed_link + make_html(*stories, text="the latest stories")
    proxy.routes[f"{NEWS}/feed.xml"] = _build_feed(stories[0])


def _build_script(urls):
    return f'<script type="application/json">{json.dumps({"urls": urls})}</script>'


def _build_feed(url):
    return Response(
        f'<rss version="2.0"><channel><item><link>{url}</link></item></channel></rss>',
        headers={"ETag": '"1"', "Last-Modified": "Wed, 01 Jan 2025 00:00:00 GMT"},
        content_type="application/rss+xml",
    )


def _require_cookie(body):
    """Return a route that gives `body` only to a request with the cookie that /gate sets."""
    return lambda request: (
        body if "pass=1" in request.headers.get("Cookie", "") else make_redirect("/gate")
    )


def _serve_session_page(request):
    """Serve session.old.test, whose links carry a new session id each time. Other URLs get 404."""
    url = request.path.partition("?")[0]
    if not url.startswith("http://session.old.test/") or url.endswith("/robots.txt"):
        return Response("", 404)
    session_id = secrets.token_hex(16)
    return make_html(*(f"/{name}?sid={session_id}" for name in "abc"), text=generate_text(url))
