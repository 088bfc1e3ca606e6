"""The search page's filters, suggestions, error pages and snapshots, mostly in Chromium."""

import json
from xml.etree import ElementTree

import pytest

from searchengine.search.index import manifest
from tests.browser import ENTER, launch_chromium
from tests.project import wait_until
from tests.search.conftest import Client, Engine, make_prose, read_server_port
from tests.search.test_filters import NEWS, PAGES, TODAY

# WebDriver key codes.
DOWN = "\ue015"
ESCAPE = "\ue00c"
PAGE_DOWN = "\ue00f"
LINES = "".join(f"<p>Line {n}" for n in range(200))
HIDDEN_TEXT_PAGES = {
    "dark": f"<body bgcolor=black><style>p {{ color: #fff }}</style><p id=probe>quokka{LINES}",
    "inline": f"<font color=white><p id=probe style='color:#fff!important'>wombat{LINES}",
    "revealed": "<style>html { overflow: hidden } body { opacity: 0 } .c { visibility: hidden }"
    f"</style><div hidden class=c style=display:none><details><p id=probe>numbat</details>{LINES}",
}
ARTICLE = f"<title>Otter &lt;b&gt;tales</title><p>mink {make_prose(1)}"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    engine = Engine(tmp_path_factory.mktemp("data"))
    vole_pages = {f"many/{n}": f"vole {n}" for n in range(1010)}
    duplicates = dict.fromkeys(("one", "two", "three"), ARTICLE) | {"copy": f"{ARTICLE} more"}
    engine.update_index(PAGES | HIDDEN_TEXT_PAGES | duplicates | vole_pages)
    with engine.start_server() as client:
        yield client


@pytest.fixture(scope="module")
def browser():
    with launch_chromium() as browser:
        yield browser


def follow_link(browser, text):
    link = f"[...document.links].find(a => a.innerText.startsWith({json.dumps(text)}))"
    browser.open_url(browser.run_script(f"return {link}.href"))


@pytest.mark.parametrize("size", [(1280, 800), (360, 700)])
def test_sort_facet_and_date_links_refine_the_search(server, browser, size):
    browser.resize_viewport(*size)
    browser.open_url(f"{server.url}/?q=otter")
    assert not browser.has_horizontal_overflow()
    follow_link(browser, "Newest first")
    assert browser.get_texts(".results time")[:3] == [TODAY, "2024-03-01", "2024-02-29"]
    follow_link(browser, "中文")
    assert len(browser.get_texts(".results li")) == 2
    follow_link(browser, "news.test")
    assert browser.get_texts(".result-url") == [NEWS]
    follow_link(browser, "Past week")
    follow_link(browser, "Search without the filters")
    browser.click_element(".filters summary")
    browser.run_script("document.querySelector('[name=before]').value = '2020-01-01'")
    browser.click_element(".filters button")
    browser.wait_until("return location.search.includes('before')")
    assert browser.get_texts(".results time") == ["2019-05-04"]
    assert browser.read_console_errors() == []


def test_suggestions_work_with_keyboard_and_mouse(server, browser):
    has_three_options = "return document.querySelectorAll('[role=option]').length == 3"
    browser.open_url(server.url)
    browser.type_text("[name=q]", "ott")
    browser.wait_until(has_three_options)
    assert sorted(browser.get_texts("[role=option]")) == ["Otter <b>tales", "Otter diet", "otter"]
    browser.type_text("[name=q]", DOWN + ESCAPE)
    assert browser.run_script("return document.querySelector('[name=q]').value") == "ott"
    assert browser.get_texts("[role=option]") == []
    browser.type_text("[name=q]", "e")
    browser.wait_until(has_three_options)
    browser.type_text("[name=q]", DOWN + ENTER)
    browser.wait_until("return location.search == '?q=otter'")
    browser.type_text("[name=q]", " die")
    browser.wait_until("return document.querySelector('[role=option]')?.innerText == 'otter diet'")
    browser.click_element("[role=option]")
    browser.wait_until("return location.search == '?q=otter+diet'")


def test_search_page_works_without_scripts(server, browser):
    def set_scripts_enabled(is_enabled):
        command = {
            "cmd": "Emulation.setScriptExecutionDisabled",
            "params": {"value": not is_enabled},
        }
        browser.send_command("/goog/cdp/execute", **command)

    set_scripts_enabled(False)
    try:
        browser.open_url(server.url)
        browser.type_text("[name=q]", f"otetr diet{ENTER}")
        browser.wait_until("return document.querySelector('.did-you-mean')")
        assert browser.get_texts("[role=listbox]") == []
        follow_link(browser, "otter diet")
        assert browser.get_texts(".divider")
        assert browser.get_texts(".partial .missing")[0] == "Missing: diet"
    finally:
        set_scripts_enabled(True)


def test_similar_link_lists_duplicates(server, browser):
    browser.open_url(f"{server.url}/?q=mink")
    follow_link(browser, "3 similar")
    names = sorted(text.rpartition("/")[2] for text in browser.get_texts(".result-url"))
    assert names == ["copy", "one", "three", "two"]


@pytest.mark.parametrize("word", ["quokka", "wombat", "numbat"])
def test_snapshot_is_readable_and_scrolls_by_keyboard(server, browser, word):
    def try_scrolling():
        """Press Page Down and return whether the frame scrolled. A first key may only focus it."""
        keys = [{"type": kind, "value": PAGE_DOWN} for kind in ("keyDown", "keyUp")]
        browser.send_command("/actions", actions=[{"type": "key", "id": "keys", "actions": keys}])
        return browser.run_script("return scrollY > 0")

    browser.open_url(server.url + server.search(word)["results"][0]["snapshot"])
    browser.enter_frame()
    wait_until(try_scrolling, 10)
    assert browser.run_script(
        "const probe = document.getElementById('probe');"
        "return [probe.checkVisibility({opacityProperty: true, visibilityProperty: true}),"
        " getComputedStyle(probe).color]"
    ) == [True, "rgb(0, 0, 0)"]


def test_result_limit_and_missing_paths_are_explained(server):
    assert "About 1,010 results" in server.get("/?q=vole").text
    assert "Only the first 1,000 results" in server.get("/?q=vole&page=100").text
    assert "only the first 1,000 results" in server.get("/?q=vole&page=101").text
    for path in ("/missing", "/static/missing", "/snapshot/x"):
        response = server.get(path)
        assert response.status == 404 and 'role="search"' in response.text
    assert "error" in json.loads(server.get("/api/missing").text)


def test_opensearch_description_has_working_url_templates(server):
    assert 'href="/opensearch.xml"' in server.get("/").text
    response = server.get("/opensearch.xml")
    assert response.headers["Content-Type"].startswith("application/opensearchdescription+xml")
    page, suggestions, _ = (
        url.get("template").removeprefix(server.url).replace("{searchTerms}", "quokk")
        for url in ElementTree.fromstring(response.text).findall("{*}Url")
    )
    assert "Did you mean" in server.get(page).text
    assert json.loads(server.get(suggestions).text) == ["quokk", ["quokka"]]


@pytest.mark.parametrize("pattern", ["meta.json", "*.term", "*.fast", "*.idx", "../state.sqlite"])
@pytest.mark.parametrize("keeps_footer", [False, True])
def test_corrupt_index_returns_503_with_the_rebuild_command(engine, pattern, keeps_footer):
    engine.update_index({f"{n}": f"otter {make_prose(n)}" for n in range(5)})
    for path in manifest.get_index_directory(engine.data_dir).glob(f"gen-*/terms/{pattern}"):
        data = path.read_bytes()
        path.write_bytes(b"\xff" * (len(data) - 120) + data[-120:] if keeps_footer else b"rubbish")
    with engine.start_command("serve", "--port", "0") as process:
        client = Client(read_server_port(process))
        assert client.get("/").status in (200, 503)
        response = client.get("/?q=otter")
        assert response.status == 503 and "index --rebuild" in response.text
