"""Chinese scripts, phrases, single characters, dashed options, proximity and partial matches."""

from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.search.conftest import create_indexed_engine, list_highlights, make_prose

PAGES = {
    "hamlet": f"<p>{make_prose(1)} to be sure. {make_prose(2)}"
    " To be, or not to be: that is the question.",
    "default": f"<p>The default is off. {make_prose(3)} By default, the “quiet” mode is dying out.",
    "packages": "<p>软件很多。" + "无关的文字。" * 50 + "先看软件包的依赖关系，再安装 apt 工具。",
    "cat": "<p>猫的寿命大约是十五年。",
    "turtle": "<p>乌龟的寿命很长，它的别名是王八。",
    "yarrow": "<p>蓍，别名锯草。",
    "weather": "<p>这是一座城市。长期以来天气很好，我们常出门。",
    "blocks": "<p>天气晴朗的城市<p>长江从这里流过",
    "mayor": "<p>市长说天气不好。",
    "simplified": "<title>图书馆</title><p>图书馆里面坐着读者。",
    "traditional": "<title>圖書館</title><p>圖書館裡面坐著讀者，他們在看書。",
    "venv": "<p>Run python -m venv to make one, and tar -xzf to unpack it.",
    "snake": "<p>The python snake lives by the tar pit.",
    "alt": f"<p>{make_prose(4)}<img alt='a heron in the reeds'>",
}


@pytest.fixture(scope="module")
def shared_engine(tmp_path_factory):
    return create_indexed_engine(tmp_path_factory, PAGES)


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("猫的寿命", {"cat"}),
        ("天气 -市长", {"weather", "blocks"}),
        ("市长", {"mayor"}),
        ('"市长"', {"mayor"}),
        ('"城市。长期"', {"weather"}),
        ('"天气很好我们"', {"weather"}),
        ('"天气 很好 我们"', {"weather"}),
        ('"天气，很好"', {"weather"}),
        ('天气 -"很好我们"', {"blocks", "mayor"}),
        ("图书馆", {"simplified", "traditional"}),
        ("圖書館", {"simplified", "traditional"}),
        ('"里面坐着读者"', {"simplified", "traditional"}),
        ("读者 -看书", {"simplified"}),
        ("python -m venv", {"venv"}),
        ("tar -xzf", {"venv"}),
        ('tar -"xzf"', {"snake"}),
        ("python -snake", {"venv"}),
        ("pit -xzf", {"snake"}),
    ],
)
def test_query_matches_expected_pages(shared_engine, query, expected):
    assert set(shared_engine.find_urls(query)) == expected


@pytest.mark.parametrize("query", ["蓍的别名是什么？", "蓍的别名是什么", "蓍的別名"])
def test_single_character_affects_ranking(shared_engine, query):
    assert shared_engine.find_urls(query)[0] == "yarrow"


def test_result_is_shown_in_the_script_of_its_page(shared_engine):
    for query in ("图书馆", "圖書館"):
        results = shared_engine.searcher.search(query).results
        assert sorted(
            list_highlights(result.title) + list_highlights(result.snippet) for result in results
        ) == [
            ["图书馆"] * 2,
            ["圖書館"] * 2,
        ]


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ('"to be or not to be"', "To be, or not to be"),
        ("“软件包的依赖”", "软件包的依赖"),
        ("「軟件包的依賴關係，再安裝apt」", "软件包的依赖关系，再安装 apt"),
        ('"by default the"', "By default, the"),
        ('"the “quiet” modes"', "the “quiet” mode"),
        ('"“quiet” mode is dying out."', "“quiet” mode is dying out."),
        ('"heron in the reeds"', "heron in the reeds"),
    ],
)
def test_phrase_is_highlighted_as_one_span(shared_engine, query, expected):
    [result] = shared_engine.searcher.search(query).results
    assert list_highlights(result.snippet) == [expected]


def test_query_words_in_order_are_highlighted_as_one_span(shared_engine):
    assert "To be, or not to be" in list_highlights(
        shared_engine.searcher.search("to be or not to be").results[0].snippet
    )


WORDS = [
    "软件",
    "依赖",
    "圖書館",
    "的",
    "，",
    "。",
    " ",
    " apt ",
    " running ",
    " C++ ",
    "、",
    "（",
    " 3.11 ",
]


@pytest.fixture(scope="module")
def mixed_script_page(tmp_path_factory):
    words = Random(0).choices(WORDS, k=400)
    return create_indexed_engine(tmp_path_factory, {"page": "<p>" + "".join(words)}), words


@settings(derandomize=True, database=None, deadline=None)
@given(st.integers(0, 390), st.integers(1, 30))
def test_any_copied_phrase_finds_its_page(mixed_script_page, start, length):
    engine, words = mixed_script_page
    phrase = " ".join("".join(words[start : start + length]).split())
    if letters := [*filter(str.isalnum, phrase)]:
        [result] = engine.searcher.search(f'"{phrase}"').results
        assert any(
            "".join(letters) in "".join(filter(str.isalnum, highlight))
            for highlight in list_highlights(result.snippet)
        )


@pytest.mark.parametrize("words", [("otter", "mink"), ("水獭", "竹林")])
@pytest.mark.parametrize("step", [1, -1])
def test_nearby_words_rank_higher(engine, words, step):
    first, second = words
    filler = make_prose(1, 60)
    pages = {f"far{n}": f"{first} x {filler} {second} {make_prose(n, 100)}" for n in range(3)}
    engine.update_index(pages | {"near": f"{filler} {first} x {second} {make_prose(9, 100)}"})
    assert engine.find_urls(" ".join(words[::step]))[0] == "near"


def test_heading_matches_its_words_in_any_order(engine):
    repetitive_page = (
        "<title>Planner statistics</title>" + "Statistics for updating. The planner. " * 5
    )
    engine.update_index(
        {
            "often": repetitive_page,
            "named": f"<h2>2.1. Updating Planner Statistics</h2>{make_prose(1)}",
        }
    )
    assert engine.find_urls("statistics planner updating")[0] == "named"


def test_partial_matches_follow_few_complete_matches(engine):
    pages = {
        f"some{n}": f"<title>otter mink</title>otter mink stoat {make_prose(n)}" for n in range(12)
    }
    engine.update_index(pages | {"all": f"otter {make_prose(20)} mink stoat 水獺", "none": "vole"})
    response = engine.searcher.search("otter mink Stoat 水獺")
    assert (response.total, response.complete_count, response.is_partial) == (13, 1, False)
    assert [(result.is_partial, result.missing_words) for result in response.results[:2]] == [
        (False, []),
        (True, ["水獺"]),
    ]
    assert all(
        result.is_partial
        for result in engine.searcher.search("otter mink stoat 水獭", page=2).results
    )
    assert engine.searcher.search("otter mink").total == 13
    partial_response = engine.searcher.search("vole unicorn")
    assert (
        partial_response.is_partial,
        partial_response.total,
        partial_response.results[0].missing_words,
    ) == (
        True,
        1,
        ["unicorn"],
    )
    assert engine.find_urls('"stoat 水獭" vole') == ["all"]
    assert "missing: 水獭" in engine.run_command("search", "otter", "水獭").stdout
