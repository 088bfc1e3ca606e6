"""A query parameter is ignored only while samples keep showing that it changes no page."""

import secrets
from urllib.parse import parse_qsl, urlsplit

from tests.status.conftest import job  # noqa: F401
from tests.web import Response, generate_text, make_html


def parse_request(request):
    url = urlsplit(request.path)
    return url.path, dict(parse_qsl(url.query))


def get_texts(project, site):
    """Return all the current pages of ``site`` as one string."""
    return " ".join(
        doc.html for url, doc in project.read_pages().items() if url.startswith(site.url())
    )


def make_manual(name, editions, page_count, differing):
    """Return a route on which every link names an edition. Pages in ``differing`` vary by it."""

    def handle_request(request):
        path, query = parse_request(request)
        if path == "/":
            return make_html(*(f"/p/0?{name}={edition}" for edition in editions))
        number = int(path.removeprefix("/p/"))
        edition = query[name]
        neighbors = {0, min(number + 1, page_count - 1)}
        text = generate_text(number) + (
            " " + generate_text((number, edition)) if number in differing else ""
        )
        return make_html(*(f"/p/{other}?{name}={edition}" for other in neighbors), text=text)

    return handle_request


def test_every_edition_that_differs_is_stored(web, project):
    cases = [
        ("view", ["v1", "v2"], 40, range(21, 40, 2)),
        ("lang", ["en", "de", "zh"], 120, [117]),
        ("release", ["2024010a", "2025010b"], 40, [25, 33]),
    ]
    sites = [web.start_site(default=make_manual(*case)) for case in cases]
    output = project.crawl(*sites).output
    for site, (name, editions, _, differing) in zip(sites, cases, strict=True):
        texts = get_texts(project, site)
        expected = [(number, edition) for number in differing for edition in editions]
        assert [
            text_seed for text_seed in expected if generate_text(text_seed) not in texts
        ] == [], name
    assert "Left out" not in output


def make_catalog(get_text):
    """Return a route on which each page links to the next under two tokens of its own."""

    def handle_request(request):
        path, query = parse_request(request)
        number = 0 if path == "/" else int(path.removeprefix("/p/"))
        links = [f"/p/{number + 1}?ref={number:08d}{side}" for side in "ab"] * (number < 60)
        return make_html(*links, text=get_text(number, query.get("ref", "")[-1:]))

    return handle_request


def test_one_counterexample_requeues_the_variants_that_were_skipped(web, job):  # noqa: F811
    differing = [15, 22, *range(40, 50)]
    get_texts_by_site = [
        lambda number, side: generate_text((number, side if number in differing else "")),
        lambda number, side: (
            f"{generate_text(number)} costs {ord(side) if number in differing else 5}"
        ),
    ]
    sites = [web.start_site(default=make_catalog(get_text)) for get_text in get_texts_by_site]
    constant_site = web.start_site(default=make_catalog(lambda number, side: generate_text(number)))
    job.start_crawl(*sites, constant_site).wait()
    for site, get_text in zip(sites, get_texts_by_site, strict=True):
        texts = get_texts(job.project, site)
        expected = [(number, side) for number in range(1, 61) for side in "ab"]
        assert [text_seed for text_seed in expected if get_text(*text_seed) not in texts] == []
    assert 61 + 10 < len(constant_site.paths) < 61 + 30


def test_volatile_page_is_not_a_counterexample(web, project):
    def handle_request(request):
        topic = parse_request(request)[1].get("t")
        session = secrets.token_hex()
        links = (f"/view.php?t={number}&sid={session}" for number in range(30))
        tip = generate_text(secrets.token_hex(), 5) if topic and int(topic) % 4 == 3 else ""
        return make_html(*links, text=f"{generate_text(topic)} {tip}")

    site = web.start_site(default=handle_request)
    project.crawl(site, DOWNLOAD_DELAY=0.01)
    assert all(generate_text(str(topic)) in get_texts(project, site) for topic in range(30))
    assert len(site.paths) < 120


def test_page_among_files_requeues_the_urls_skipped_for_their_suffix(web, project):
    paths = [f"/wiki/{generate_text(number, 1)}.js" for number in range(20)]
    site = web.start_site(
        {"/": make_html(*paths)}, lambda request: make_html(text=generate_text(request.path))
    )
    site.routes |= dict.fromkeys(paths[:3], Response("let a;", content_type="text/javascript"))
    project.crawl(site, DOWNLOAD_DELAY=0.05)
    assert set(map(site.url, paths[3:])) <= project.read_pages().keys()


def test_feed_with_a_new_url_requeues_the_skipped_feeds(web, project):
    def handle_request(request):
        post, _, is_feed = request.path.partition("/fe")
        if not is_feed:
            feed = f'<link rel=alternate type="application/rss+xml" href="{post}/feed">'
            return feed * post.startswith("/posts") + make_html(text=generate_text(post))
        number = int(post.removeprefix("/posts/"))
        link = post if number < 45 else f"/reply/{number}"
        return Response(f"<rss><item><link>{link}</link></item></rss>", content_type="text/xml")

    site = web.start_site(
        {"/": make_html(*(f"/posts/{number}" for number in range(70)))}, handle_request
    )
    project.crawl(site, DOWNLOAD_DELAY=0.01)
    assert {site.url(f"/reply/{number}") for number in range(45, 70)} <= project.read_pages().keys()
