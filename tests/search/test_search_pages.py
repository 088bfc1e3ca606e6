"""The JSON API, the Host check, security headers, and the escaping of hostile pages."""

import select
import socket
from urllib.parse import quote

import pytest

from searchengine.store import Corpus
from tests.browser import ENTER, launch_chromium
from tests.search.conftest import Engine, make_page_write, make_prose

TITLE = """<img src=x onerror="document.title='hacked'">"></a><script>alert(1)</script>"""
HOSTILE = """<title>{title}</title><base href="{origin}/"><meta name=author content='<u>"me"</u>'>
<meta http-equiv=refresh content="0;url={origin}/refresh">
<link rel=preconnect href="{origin}"><link rel=stylesheet href="{origin}/css">
<link rel=prefetch href="{origin}/prefetch"><script src="{origin}/js"></script>
<style>@import "{origin}/import"; p {{ background: \\75rl({origin}/bg) }}
h1 {{ color: rgb(1, 2, 3) }}</style>
<body onload="document.title='hacked'" background="{origin}/body"><h1>hostile 页面 &lt;i&gt;</h1>
<script>document.title = 'hacked'; fetch('{origin}/fetch')</script>
<img src="{origin}/img" srcset="{origin}/srcset 2x" onerror="document.title='hacked'" alt="a cat">
<iframe src="{origin}/frame"></iframe><object data="{origin}/object"></object>
<video src="{origin}/video" poster="{origin}/poster" autoplay></video>
<svg><style><img src="{origin}/svg"></style><image href="{origin}/image"/></svg>
<noscript><p title="</noscript><img src={origin}/noscript>"></noscript>
<math><style><img src="{origin}/math"></style></math>
<p style="background: url({origin}/inline)">{long_word}</p>
<form action="{origin}/form"><input autofocus></form>
<a id=script href="javascript:document.title='hacked'" ping="{origin}/ping">script link</a>
<a id=next href="next">next</a>"""


@pytest.fixture(scope="module")
def external_listener():
    """Yield a listening socket to which a snapshot must never connect."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener


@pytest.fixture(scope="module")
def server(tmp_path_factory, external_listener):
    engine = Engine(tmp_path_factory.mktemp("data"))
    origin = f"http://127.0.0.1:{external_listener.getsockname()[1]}"
    hostile = HOSTILE.format(title=TITLE, origin=origin, long_word="W" * 500)
    engine.update_index(
        [
            make_page_write("hostile?a='b'&c=" + "x" * 300, hostile),
            make_page_write("private", "secret one", directives="noarchive"),
            make_page_write("changed", "first version"),
            make_page_write("later", "secret two"),
            *(
                make_page_write(f"{n}", f"<title>熊猫 {n}</title>大熊猫 {make_prose(n)}")
                for n in range(25)
            ),
        ]
    )
    engine.update_index(
        [
            make_page_write("changed", "second"),
            make_page_write("later", "secret two", directives="noarchive"),
        ]
    )
    with engine.start_server("-s", "SERVE_ALLOWED_HOSTS=search.test") as client:
        yield client


@pytest.fixture(scope="module")
def browser():
    with launch_chromium() as browser:
        yield browser


def test_api_returns_results_and_rejects_invalid_parameters(server):
    body = server.search("熊猫", page=3)
    assert (body["total"], body["pages"], len(body["results"])) == (25, 3, 5)
    first = body["results"][0]
    assert first["url"].startswith("http://site.test/")
    assert first["snippet"][slice(*first["highlights"][0])] == "熊猫"
    assert server.get(first["snapshot"]).status == 200
    for query in ("", "q=", "q=%ff%00%22", "q=%ED%A0%80", "q=" + "x" * 20_000):
        assert server.get(f"/api/search?{query}").status == server.get(f"/?{query}").status == 200
    for query in ("sortt=date", "page=1&page=2", "q=b"):
        assert server.get(f"/api/search?q=a&{query}").status == 400
        assert server.get(f"/?q=a&{query}").status == 200
    invalid = "page=0 page=x limit=1000 sort=x fold=maybe after=soon within=1 lang=x filetype=exe"
    for query in (*invalid.split(), "similar=999", "similar=-1", "page=" + "9" * 5000):
        assert server.get(f"/api/search?q=a&{query}").status == 400
        assert server.get(f"/?q=a&{query}").status == 400


@pytest.mark.parametrize("path", ["/", "/api/search?q=a", "/snapshot/1/page", "/static/style.css"])
def test_only_allowed_host_headers_are_accepted(server, path):
    for host in ("localhost", "LOCALHOST:1", "[::1]:8000", "search.test"):
        assert server.get(path, Host=host).status == 200
    for host in ("other.test", "localhost.other.test", "a@localhost", "", "[", "localhost:x"):
        response = server.get(path, Host=host)
        assert response.status in (400, 421)


def test_every_response_has_the_security_headers(server):
    for path in ("/", "/api/search", "/snapshot/1/page", "/missing", "/static/..%2fapp.py"):
        headers = server.get(path).headers
        assert "default-src 'none'" in headers["Content-Security-Policy"]
        assert headers["X-Content-Type-Options"] == "nosniff"


def test_noarchive_or_superseded_page_has_no_snapshot(server):
    assert server.search("secret one")["results"][0]["snapshot"] is None
    assert "/snapshot/" not in server.get("/?q=secret+one").text
    for doc_id in (0, 2, 3, 4, 999, 10**30):
        assert server.get(f"/snapshot/{doc_id}").status == 404
        assert server.get(f"/snapshot/{doc_id}/page").status == 404


def test_server_uses_a_corpus_and_index_created_after_startup(engine):
    with engine.start_server() as client:
        assert "searchengine crawl" in client.get("/").text
        assert client.get("/api/search?q=otter").status == 503
        assert client.get("/snapshot/1").status == 404
        engine.store_pages({"a": "otter"})
        assert "searchengine index -s" in client.get("/?q=otter").text
        for total, options in enumerate([{}, {}, {"rebuild": True}], 2):
            engine.update_index({f"{total}": f"otter {total}"}, **options)
            assert client.search("otter")["total"] == total
        second_server = engine.run_command("serve", "--port", str(client.port))
        assert second_server.returncode == 1 and second_server.stderr.startswith(
            "error: cannot listen"
        )


def test_search_paging_and_snapshot_work_in_a_browser(server, browser):
    browser.read_console_errors()
    browser.open_url(server.url)
    browser.type_text("input[name=q]", f"熊猫{ENTER}")
    browser.wait_until("return document.querySelector('.results')")
    first_titles = browser.get_texts(".results h2")
    assert len(first_titles) == 10 and set(browser.get_texts("mark")) == {"熊猫"}
    browser.click_element("a[rel=next]")
    assert browser.get_texts(".pager [aria-current]") == ["2"]
    assert not set(first_titles) & set(browser.get_texts(".results h2"))
    browser.click_element(".details a")
    browser.enter_frame()
    assert "大熊猫" in browser.wait_until("return document.body?.innerText")
    assert browser.read_console_errors() == []


@pytest.mark.parametrize("size", [(1280, 800), (360, 700)])
def test_hostile_markup_is_escaped(server, browser, size):
    browser.resize_viewport(*size)
    browser.open_url(f"{server.url}/?q=hostile")
    assert browser.get_texts(".results h2") == [TITLE]
    assert '<u>"me"</u>' in browser.get_texts(".details")[0]
    assert browser.get_texts("img, script:not([src]), u, i") == []
    assert not browser.has_horizontal_overflow()
    browser.open_url(f"{server.url}/?q={quote(TITLE)}")
    assert browser.run_script("return document.querySelector('input').value") == TITLE
    assert browser.get_texts("img, script:not([src])") == []
    assert not browser.has_horizontal_overflow()


@pytest.mark.parametrize("is_framed", [True, False])
def test_snapshot_runs_nothing_and_loads_nothing(server, browser, external_listener, is_framed):
    browser.read_console_errors()
    browser.open_url(f"{server.url}/snapshot/1{'' if is_framed else '/page'}")
    if is_framed:
        browser.enter_frame()
    browser.click_element("#script")
    assert browser.get_texts("h1") == ["hostile 页面 <i>"]
    assert browser.run_script("return [document.title, origin]") == ["", "null"]
    port = external_listener.getsockname()[1]
    assert browser.run_script("return document.links[0].href") == f"http://127.0.0.1:{port}/next"
    assert [error for error in browser.read_console_errors() if str(port) in error] == []
    assert select.select([external_listener], [], [], 0.5)[0] == []


def test_results_and_documents_agree_on_noarchive(engine):
    for directives, is_noarchive in (("", False), ("noarchive", True), ("", False)):
        engine.update_index([make_page_write("a", "otter", directives=directives)])
        (result,) = engine.searcher.search("otter").to_json()["results"]
        with Corpus(engine.data_dir) as corpus:
            documents = [*corpus, corpus.get(1), corpus.get(result["url"])]
        assert [doc.noarchive for doc in documents] == [is_noarchive] * 3
        assert (result["snapshot"] is None) == is_noarchive
