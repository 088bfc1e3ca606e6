"""A removed document stays removed when the site serves it at other URLs, and then edits it."""

import gzip
import itertools

from searchengine.store.takedown import (
    RemovalTracker,
    apply_removals,
    lift_removals,
    parse_removals,
)
from searchengine.store.writer import PageWrite
from tests.store.corpora import read_all_bytes, read_current_urls, remove_targets, write_pages
from tests.web import Response, generate_text, make_html


def read_warc_bytes(directory):
    return b"".join(gzip.decompress(path.read_bytes()) for path in directory.glob("*.warc.gz"))


def test_aliases_are_excluded_from_the_corpus_and_warc_after_an_edit(web, project):
    tokens = itertools.count()

    def serve_secret(version, paths):
        html = make_html(text=f"zyzzyva 机密 {generate_text(version)}")
        body = gzip.compress(html.encode("gbk"))
        response = Response(
            body, headers={"Content-Encoding": "gzip"}, content_type="text/html; charset=gbk"
        )
        site.routes |= dict.fromkeys(paths, response)
        site.routes["/secret?token"] = lambda _: f"{html}<script>t={next(tokens)}</script>"

    site = web.start_site({"/": make_html("/secret"), "/secret?page=2": make_html(text="public")})
    serve_secret(1, ["/secret"])
    project.crawl(site, JOBDIR=None)
    remove_targets(project.data_directory, site.url("/secret"))

    aliases = ["/secret?ref=home", "/secret/", "/permalink/7"]
    site.routes["/"] = make_html(*aliases, "/secret?token", "/secret?page=2", "/secret")
    serve_secret(1, aliases)
    project.crawl(site, JOBDIR=None, WARC_DIR="warc")
    site.routes["/"] = make_html(*aliases, "/secret?token", "/secret", "/secret?ref=new")
    serve_secret(2, [*aliases, "/secret", "/secret?ref=new"])
    project.crawl(site, JOBDIR=None, WARC_DIR="warc")

    assert project.read_pages().keys() == {site.url(), site.url("/secret?page=2")}
    assert generate_text(2).encode() not in read_all_bytes(project.data_directory)
    archive = read_warc_bytes(project.directory / "warc")
    assert b"public" in archive and b"zyzzyva" not in archive and b"gbk" not in archive


def test_variant_with_a_later_version_is_removed_and_restored_with_the_url(tmp_path):
    secret_url = "http://a.test/secret"
    variant_url = "http://a.test/secret?ref=home"
    write_pages(tmp_path, PageWrite.from_html(secret_url, "<p>first</p>"))
    removals = parse_removals([secret_url], [])
    apply_removals(tmp_path, removals)
    write_pages(tmp_path, PageWrite.from_html(variant_url, "<p id=1>second</p>"), job="two")
    tracker = RemovalTracker(tmp_path, "two")
    assert tracker.match_page(secret_url, b"<p id=2>second</p>") == "removal"
    tracker.close()
    assert read_current_urls(tmp_path) == set()
    lift_removals(tmp_path, removals)
    assert read_current_urls(tmp_path) == {secret_url, variant_url}


def test_page_with_its_own_content_does_not_become_an_alias(tmp_path):
    pages = {"/index.php": "home", "/index.php?id=5": "article", "/other": "other", "/a.pdf": "pdf"}
    write_pages(
        tmp_path,
        *(PageWrite.from_html(f"http://a.test{path}", text) for path, text in pages.items()),
    )
    remove_targets(tmp_path, "a.test/index.php", "a.test/a.pdf")
    tracker = RemovalTracker(tmp_path, "two")
    tracker.match_page("http://a.test/index.php", b"down for maintenance")
    assert tracker.match_page("http://a.test/index.php?id=5", b"down for maintenance") == "text"
    assert tracker.match_page("http://a.test/index.php?id=5", b"article") is None
    assert tracker.match_page("http://a.test/other", b"home") == "removal"
    assert tracker.match_page("http://a.test/other", b"other") is None
    assert tracker.match_page("http://a.test/a.pdf?download=1", b"") == "removal"
    tracker.close()
    assert read_current_urls(tmp_path) == {"http://a.test/index.php?id=5", "http://a.test/other"}
