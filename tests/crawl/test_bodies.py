"""Which response bodies are stored, and in what form."""

import gzip
import random
import time
import zlib

from tests.web import Response, make_html, serve_in_sequence, serve_leaf_page

CLOCK_SPEED = 4


def crawl_routes(project, web, routes, **options):
    """Crawl a site whose front page links to all of ``routes``.

    Return the site, its stored documents by path, and a function that reads a path's URL state.
    """
    site = web.start_site({"/": make_html(*routes), **routes}, serve_leaf_page)
    project.crawl(site, **options)
    pages = {url.removeprefix(site.url("")): doc for url, doc in project.read_pages().items()}
    return site, pages, lambda path: project.read_url_state(site.url(path))


def test_pages_are_stored_as_utf8_whatever_their_encoding(web, project):
    big5 = "<p>這是一個沒有宣告編碼的繁體中文網頁，內容包含臺灣的新聞與天氣預報。</p>"
    routes = {
        "/gb": Response(
            "<p>朱镕基".encode("gbk") + b"\x80", content_type="text/html; charset=gb2312"
        ),
        "/big5": Response(big5.encode("big5"), content_type="text/html"),
        "/bom": Response("\ufeff<p>中文".encode(), content_type="text/html; charset=gbk"),
        "/utf16": Response("<p>十六".encode("utf-16"), content_type="text/html"),
        "/gzip": Response(gzip.compress(b"<p>gzip") + b"\n", headers={"Content-Encoding": "gzip"}),
        "/deflate": Response(
            zlib.compress(b"<p>raw")[2:-4], headers={"Content-Encoding": "deflate"}
        ),
        "/mark": "<p>a\n\x0c\r\t9\t1\tforged",
    }
    _, pages, _ = crawl_routes(project, web, routes)
    assert [pages[path].html for path in routes] == [
        *("<p>朱镕基€", big5, "<p>中文", "<p>十六", "<p>gzip", "<p>raw"),
        "<p>a\n\x0c\n\t9\t1\tforged",
    ]


def test_only_html_responses_are_stored(web, project):
    sent_sizes = []

    def send_video(request):
        request.send_head(headers={"Content-Length": 2 << 30}, content_type="video/mp4")
        for _ in range(2048):
            sent_sizes.append(request.wfile.write(bytes(1 << 20)))

    routes = {
        "/binary": random.Random(1).randbytes(5000),
        "/pdf": b"%PDF-1.4 <html>",
        "/untyped": Response("<!DOCTYPE html><p>x", content_type=None),
        "/untyped-text": Response("words", content_type=None),
        "/json": Response("{}", content_type="application/json"),
        "/xhtml": Response("<html><p>y</p></html>", content_type="application/xhtml+xml"),
        "/stray": "<p>a stray \x00 byte",
        "/empty": Response(""),
        "/missing": Response("<p>no", 404),
        "/watch": send_video,
    }
    _, pages, read_state = crawl_routes(project, web, routes)
    assert sorted(pages) == ["/", "/stray", "/untyped", "/xhtml"]
    assert read_state("/watch") == "done: refused: content_type video/mp4"
    assert read_state("/binary") == "done: refused: binary"
    assert read_state("/missing") == "error: HTTP 404"
    assert len(sent_sizes) < 64


def test_endless_and_oversized_bodies_are_aborted(web, project):
    def send_endless_body(request):
        request.send_head()
        while True:
            request.wfile.write(b"<p>more" * 10_000)

    def send_slowly(request):
        request.send_head()
        while True:
            request.wfile.write(b"x")
            time.sleep(0.2)

    bomb = Response(gzip.compress(bytes(200 << 20), 1), headers={"Content-Encoding": "gzip"})
    routes = {"/endless": send_endless_body, "/drip": send_slowly, "/bomb": bomb}
    site, pages, read_state = crawl_routes(project, web, routes, DOWNLOAD_TIMEOUT=3)
    assert list(pages) == ["/"]
    assert [read_state(path).split(":")[:2] for path in routes] == [
        ["error", cause] for cause in (" too large", " timeout", " too large")
    ]
    assert len(site.paths) == 4


def test_incomplete_body_is_retried(web, project):
    def send_truncated_body(request):
        request.send_head(headers={"Content-Length": 100})
        request.wfile.write(b"<p>part")

    def send_truncated_chunks(request):
        request.send_head(headers={"Transfer-Encoding": "chunked"})
        request.wfile.write(b"7\r\n<p>part\r\n")

    project.accelerate_clock(CLOCK_SPEED)
    compressed = gzip.compress(b"<p>part" * 99)
    gzip_headers = {"Content-Encoding": "gzip"}
    routes = {
        "/short": serve_in_sequence(send_truncated_body, "<p>whole 1"),
        "/chunks": serve_in_sequence(send_truncated_chunks, "<p>whole 2"),
        "/cut": serve_in_sequence(Response(compressed[:-6], headers=gzip_headers), "<p>whole 3"),
        "/corrupt": serve_in_sequence(
            Response(compressed[:12] + b"xx" + compressed[14:], headers=gzip_headers), "<p>whole 4"
        ),
        "/never": send_truncated_body,
    }
    site, pages, read_state = crawl_routes(project, web, routes, RETRY_TIMES=1)
    assert sorted(doc.html for path, doc in pages.items() if path != "/") == [
        f"<p>whole {n}" for n in (1, 2, 3, 4)
    ]
    assert read_state("/never").startswith("error: broken body")
    assert site.paths.count("/never") == 2


def test_pathological_markup_is_parsed_or_rejected(web, project):
    routes = {
        "/nested": "<div>" * 100_000 + make_html("/found"),
        "/links": make_html(*(f"/{n}.zip" for n in range(100_000))),
        "/unmatched": "<div>" * 500_000 + "</b>" * 500_000,
    }
    _, pages, read_state = crawl_routes(project, web, routes)
    assert sorted(pages) == ["/", "/found", "/links", "/nested"]
    assert read_state("/unmatched").startswith("error: too complex")
    assert project.read_counters()["refused/links_per_page"] == 80_000


def test_host_backs_off_when_its_pages_are_slow_to_parse(web, project):
    project.accelerate_clock(CLOCK_SPEED)
    slow_markup = "<b>" * 11_000 + "</i>" * 9000
    site = web.start_site({"/": make_html("/next") + slow_markup}, serve_leaf_page)
    project.crawl(site, CONCURRENT_REQUESTS=1)
    assert site.get_request_intervals()[-1] * CLOCK_SPEED > 1.5


def test_parser_panic_fails_only_its_own_request(web, project):
    truncated_page = Response(b"<p>\xd6\xd0<meta", content_type="text/html")
    feed = '<link rel="alternate" type="application/rss+xml" href="/feed">'
    site = web.start_site(
        {
            "/": feed + make_html("/cut", "/ok"),
            "/robots.txt": truncated_page,
            "/feed": truncated_page,
        },
        serve_leaf_page,
    )
    site.routes["/cut"] = truncated_page
    project.crawl(site)
    assert site.url("/ok") in project.read_pages()
    assert project.read_url_state(site.url("/cut")).startswith(
        ("error: unreadable", "done: stored")
    )
    assert project.read_url_state(site.url("/feed")) == "done: listing of 0 URLs"


def test_identical_bodies_share_a_record_and_links_are_followed_from_each_url(web, project):
    site, pages, read_state = crawl_routes(
        project, web, {"/a/": make_html("x"), "/b/": make_html("x")}
    )
    assert pages["/a/"].id == pages["/b/"].id
    assert read_state("/b/") == "done: alias"
    assert {"/a/x", "/b/x"} <= set(site.paths)
    assert len(project.read_records()) == 4


def test_robots_meta_tags_and_headers_are_obeyed(web, project):
    def make_meta_page(content, name="robots"):
        return f'<meta name="{name}" content="{content}"><a href="link">{name} {content}</a>'

    def make_header_page(value):
        return Response(make_html("link", text=value), headers={"X-Robots-Tag": value})

    routes = {
        "/noindex/": make_meta_page("NOINDEX"),
        "/nofollow/": make_meta_page("index, nofollow", "Robots"),
        "/none/": make_meta_page("none", "searchengine"),
        "/other/": make_meta_page("none", "otherbot"),
        "/noarchive/": make_meta_page("noarchive, max-image-preview: none"),
        "/h-none/": make_header_page("none"),
        "/h-ours/": make_header_page("otherbot: noindex, searchengine: nofollow"),
    }
    site, pages, _ = crawl_routes(project, web, routes)
    assert [path for path in routes if path in pages] == [
        "/nofollow/",
        "/other/",
        "/noarchive/",
        "/h-ours/",
    ]
    assert [path for path in routes if path + "link" in site.paths] == [
        "/noindex/",
        "/other/",
        "/noarchive/",
    ]
    assert [path for path, doc in pages.items() if doc.noarchive] == ["/noarchive/"]


def test_stored_body_is_the_same_with_and_without_a_feed_export(web, project):
    long_text = "é中😀".encode() * 3000
    bodies = [
        long_text,
        b"\xef\xbb\xbfmarked",
        long_text + b"\xe4\xb8",
        b"\xed\xa0\x80" + long_text,
        b"a\n\x0c\r\t",
    ]
    routes = {f"/{n}": b"<p>" * (n != 1) + body for n, body in enumerate(bodies)}
    site = web.start_site(routes | {"/": make_html(*routes)})
    bodies_by_crawl = []
    for name, feed_arguments in (("bare", ()), ("read", ("-o", "items.jsonl"))):
        project.data_directory = project.directory / name
        project.crawl(
            site, JOBDIR=None, DATA_DIR=name, command=("crawl", "portal", *feed_arguments)
        )
        bodies_by_crawl.append({url: doc.body for url, doc in project.read_pages().items()})
    assert bodies_by_crawl[0] == bodies_by_crawl[1] and len(bodies_by_crawl[0]) == 6
    assert all(body.decode() for body in bodies_by_crawl[0].values())
