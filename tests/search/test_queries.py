"""Query syntax, ranking, snippets, paging and the `search` command."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from searchengine.errors import InvalidInputError
from tests.search.conftest import (
    create_indexed_engine,
    list_highlights,
    make_page_write,
    make_prose,
)

PAGES = {
    "fox": "<title>Foxes</title><p>The quick brown fox jumps over the lazy dog.",
    "dog": "<title>Pets</title><p>A brown dog is running. Quick cats watch it in the café.",
    "hamlet": "<p>To be or not to be",
    "bridge": "<title>南京市长江大桥</title><p>大桥位于南京，使用Python3写的搜索引擎能找到它。",
    "panda": "<title>大熊猫</title><p>熊猫住在四川，吃竹子。引擎和搜索无关。",
    "cpp": "<p>Templates in C++",
    "c": "<p>Pointers in C, and pg_dump",
    "meta": "<meta name=keywords content=zebra><meta name=description content='All on yaks'>"
    "<nav>navigationword</nav><p>plain<img alt=giraffe>",
    "http://news.example.test/Docs/a": "<p>harbour one",
    "http://example.test:8080/b": "<p>harbour two",
    "http://badexample.test/c": "<p>harbour three",
}
NEWS, WITH_PORT, OTHER_DOMAIN = (name for name in PAGES if "example" in name)


@pytest.fixture(scope="module")
def shared_engine(tmp_path_factory):
    return create_indexed_engine(tmp_path_factory, PAGES)


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("runs", {"dog"}),
        ("ＱＵＩＣＫ", {"fox", "dog"}),
        ("cafe", {"dog"}),
        ("the fox", {"fox"}),
        ("brown lazy", {"fox"}),
        ("to be or not to be", {"hamlet"}),
        ('"quick brown"', {"fox"}),
        ("“brown dog”", {"dog"}),
        ('"brown quick"', set()),
        ('"over the lazy', {"fox"}),
        ("brown -fox", {"dog"}),
        ('brown -"lazy dog"', {"dog"}),
        ("brown －fox", {"dog"}),
        ("quick-brown", {"fox", "dog"}),
        ("长江", {"bridge"}),
        ("市长", {"bridge"}),
        ("猫", {"panda"}),
        ("熊猫吃什么？", {"panda"}),
        ("大熊如何出生？", {"panda"}),
        ("猫住何处？", {"panda"}),
        ('"搜索引擎"', {"bridge"}),
        ("「用python3写」", {"bridge"}),
        ("引擎 -熊猫", {"bridge"}),
        ("大学", set()),
        ("c++", {"cpp"}),
        ("c", {"c"}),
        ("pg_dump", {"c"}),
        ("zebra", {"meta"}),
        ("yak", {"meta"}),
        ("giraffe", {"meta"}),
        ("navigationword", set()),
        ("harbour site:example.test", {NEWS, WITH_PORT}),
        ("harbour SITE：NEWS.example.test", {NEWS}),
        ("site:example.test:8080", {WITH_PORT}),
        ("site:https://example.test/Docs", {NEWS}),
        ("site:example.test/docs", set()),
        ("harbour -site:example.test", {OTHER_DOMAIN}),
        ("harbour site:badexample.test site:news.example.test", {NEWS, OTHER_DOMAIN}),
        ("site:[", set()),
        ("", set()),
        ('-- "" ( AND', {"c"}),
    ],
)
def test_query_matches_expected_pages(shared_engine, query, expected):
    assert set(shared_engine.find_urls(query)) == expected


QUERY_FRAGMENTS = st.sampled_from(
    [
        *'"“-:*?\\/()[]{}^~+ \0\ud800',
        "site:",
        "after:",
        "intitle:",
        "lang:",
        "2026",
        "中",
        "，",
        "的",
        "dog",
        "OR",
        "a" * 200,
    ]
)


@settings(derandomize=True, database=None, deadline=None, max_examples=400)
@given(st.lists(QUERY_FRAGMENTS | st.text(max_size=4), max_size=12).map("".join))
def test_any_string_is_a_valid_query(shared_engine, query):
    response = shared_engine.searcher.search(query)
    assert json.dumps(response.to_json(), ensure_ascii=False).encode()
    assert len(response.results) == min(response.total, 10)
    assert json.dumps(shared_engine.searcher.suggest_queries(query), ensure_ascii=False).encode()


def test_long_query_is_truncated(shared_engine):
    assert shared_engine.find_urls("熊猫 " + make_prose(1, 100_000)) == ["panda"]


def test_title_heading_and_emphasis_outrank_the_body(engine):
    prefixes = {
        "title": "<title>otter x</title><p>",
        "heading": "<title>y z</title><h2>otter x</h2><p>",
        "bold": "<p><b>otter x</b> ",
        "body": "<p>otter x ",
    }
    other_pages = {
        f"{n}": f"<title>a b</title><h2>c d</h2><b>e f</b>{make_prose(n)}" for n in range(10)
    }
    engine.update_index(
        other_pages | {name: prefix + make_prose(name) for name, prefix in prefixes.items()}
    )
    assert engine.find_urls("otter") == list(prefixes)


def test_pagerank_breaks_ties_but_does_not_outweigh_relevance(engine):
    pages = {name: f"<p>otter {make_prose(name)}" for name in ("lonely", "popular", "quiet")}
    pages |= {f"fan{n}": f"<a href=popular>see</a> {n}" for n in range(20)}
    engine.update_index(pages | {"about": f"<title>Otter</title>{make_prose(0)}"})
    assert engine.find_urls("otter")[:2] == ["about", "popular"]
    assert engine.find_urls("site:site.test")[0] == "popular"


def test_snippets_highlight_the_match(engine):
    engine.update_index(
        {
            "en": f"<title>Ponies</title>pony {make_prose(1)}"
            f" Happy ＰＯＮＩＥＳ unhappy {make_prose(2)}",
            "zh": "无关的文字。" * 99 + "😀这里讲搜索引擎的原理。" + "无关的文字。" * 99,
        }
    )
    [english] = engine.searcher.search("pony happiness").results
    assert list_highlights(english.snippet) == ["Happy", "ＰＯＮＩＥＳ"]
    assert list_highlights(english.title) == ["Ponies"]
    assert english.snippet.text[0] == english.snippet.text[-1] == "…"
    [chinese] = engine.searcher.search("搜索引擎 原理").results
    assert list_highlights(chinese.snippet) == ["搜索引擎", "原理"]
    assert len(chinese.snippet.text) < 120


def test_snippet_shows_where_query_words_occur_together(engine):
    engine.update_index({"a": "otter lives here. " * 200 + "A mink met an otter. " + make_prose(1)})
    assert "mink met an otter" in engine.searcher.search("otter mink").results[0].snippet.text


def test_paging_returns_each_result_once(engine):
    engine.update_index({f"{n}": f"otter {n}" for n in range(450)})
    urls = [url for page in range(1, 7) for url in engine.find_urls("otter", page=page, limit=90)]
    assert sorted(urls, key=int) == [f"{n}" for n in range(450)]
    response = engine.searcher.search("otter")
    assert (response.total, response.page_count) == (450, 45)
    for invalid_options in ({"page": 0}, {"page": 101}, {"limit": 0}, {"limit": 101}):
        with pytest.raises(InvalidInputError):
            engine.find_urls("otter", **invalid_options)


def test_result_json_has_the_page_metadata(engine):
    html = "<meta name=author content=鲁迅><time datetime=1921-12-04></time>otter"
    engine.update_index([make_page_write("a", html, charset="gb18030", fetched_at=86400.0)])
    assert {
        "url": "http://site.test/a",
        "author": "鲁迅",
        "published": "1921-12-04",
        "fetched": "1970-01-02T00:00:00+00:00",
        "charset": "gb18030",
        "length": len(html.encode()),
        "pagerank": 1.0,
    }.items() <= engine.searcher.search("otter").results[0].to_json().items()


def test_search_command_excludes_words_and_escapes_control_characters(engine):
    assert "there is no index" in engine.run_command("search", "otter").stderr
    engine.update_index(
        {"a": "<title>\x1b[2J\x9b\u202eRed</title>otter \x1b]0;x\x07", "b": "otter spam"}
    )
    text_run = engine.run_command("search", "otter", "-spam", "-Linux")
    assert "http://site.test/a" in text_run.stdout and "site.test/b" not in text_run.stdout
    json_run = engine.run_command("search", "--json", "-spam otter")
    assert [result["title"] for result in json.loads(json_run.stdout)["results"]] == [
        "\x1b[2J\x9b\u202eRed"
    ]
    assert (text_run.stdout + json_run.stdout).replace("\n", "").isprintable()


def test_search_command_handles_characters_that_stdout_cannot_encode(engine, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "latin-1")
    engine.update_index({"a": "<title>水獭</title>otter"})
    assert "1. ??" in engine.run_command("search", "otter").stdout
    response = json.loads(engine.run_command("search", "otter", "--json").stdout)
    assert response["results"][0]["title"] == "水獭"
