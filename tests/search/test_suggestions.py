"""Spelling correction ("did you mean") and query completion."""

import pytest

from tests.search.conftest import create_indexed_engine, make_prose

PAGES = {
    "loop": "<title>Event loop</title><p>The event loop runs asynchronous tasks, as necessary.",
    "logs": "<title>Logging</title><h2>3.1. Reading from files</h2><p>Logging is a form of care.",
    "lost": "<p>Logging the lost look of a lobster. Logging again.",
    "panda": "<title>大熊猫的生活</title><p>大熊猫住在四川。搜索引擎能找到熊猫。绿色的竹子。",
    "library": "<title>圖書館簡介</title><p>圖書館的開放時間。",
    "http://other.test/": "<p>A lonely event elsewhere.",
}


@pytest.fixture(scope="module")
def shared_engine(tmp_path_factory):
    return create_indexed_engine(tmp_path_factory, PAGES)


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("evnet loop", "event loop"),
        ("Asyncronous Tasks lang:en -lobstr", "Asynchronous Tasks lang:en -lobstr"),
        ('"evnt loop"', '"event loop"'),
        ("neccesary", "necessary"),
        ("eventloop", "event loop"),
        ("event lopo", "event loop"),
        ("reading form files", "reading from files"),
        ("xiongmao", "熊猫"),
        ("sousuoyinqing", "搜索引擎"),
        ("xiong mao 四川", "熊猫 四川"),
        ("lvse zhuzi", "绿色竹子"),
        ("tushuguan", "圖書館"),
        ("event loop", None),
        ("event loops", None),
        ("lobster", None),
        ("qzxv", None),
        ("熊猫", None),
        ("lobstr site:other.test", None),
    ],
)
def test_did_you_mean_corrects_typos_and_pinyin(shared_engine, query, expected):
    assert shared_engine.searcher.search(query).did_you_mean == expected


def test_typo_that_a_page_also_has_is_corrected(engine):
    engine.update_index(
        {f"{n}": f"receive {make_prose(n, 9)}" for n in range(40)} | {"typo": "recieve"}
    )
    response = engine.searcher.search("recieve")
    assert (response.total, response.did_you_mean) == (1, "receive")


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("lo", ["logging"]),
        ("eve", ["event", "Event loop"]),
        ("event lo", ["event lonely", "event loop"]),
        ("event ", ["Event loop"]),
        ("reading f", ["reading files", "reading form", "reading from", "Reading from files"]),
        ("大熊", ["大熊猫", "大熊猫的生活"]),
        ("图书", ["圖書館", "圖書館簡介"]),
        ("daxiongmao", ["大熊猫", "大熊猫的生活"]),
        ("site:other.test lo", ["site:other.test lonely"]),
    ],
)
def test_suggestions_come_from_titles_and_words(shared_engine, query, expected):
    suggestions = shared_engine.searcher.suggest_queries(query)
    assert [text.lower() for text in suggestions[: len(expected)]] == [
        text.lower() for text in expected
    ]
    assert all(shared_engine.searcher.search(text).complete_count for text in suggestions)


@pytest.mark.parametrize("query", ["", "zzz", "site:oth", "event -lo", "lo" * 100])
def test_query_without_completions_has_no_suggestions(shared_engine, query):
    assert shared_engine.searcher.suggest_queries(query) == []


def test_removed_page_contributes_no_suggestions(engine):
    engine.update_index({"a": "<title>Quokka facts</title>quokka 袋鼠", "b": "other"})
    engine.update_index({"a": None})
    assert [engine.searcher.suggest_queries(query) for query in ("quo", "袋", "daishu")] == [[]] * 3
    for query in ("quoka", "daishu"):
        assert engine.searcher.search(query).did_you_mean is None
