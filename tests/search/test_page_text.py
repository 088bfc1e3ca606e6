"""The parts of a page that are indexed, text normalization and user dictionaries."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from searchengine.errors import InvalidInputError
from searchengine.extract.isolated_scan import parse_stored_page
from searchengine.extract.page import ParseOptions
from searchengine.extract.text import PageText
from searchengine.search.analysis.terms import normalize_text, read_dictionary, separate_cjk


def test_each_indexed_part_of_a_page_is_extracted():
    body = """\ufeff<meta charset=gbk><title> A &amp; 标题 </title>
        <meta name=Author content="Lu Xun">
        <meta property="article:published_time" content="2026-01-02"><base href="/b/">
        <h1>Top<a href="#top">¶</a></h1><p>one <b>two</b> <img alt="a cat"> <a href=x>three</a>
        <a href=y rel="NoFollow">four</a><a href=z><img alt=five></a>""".encode()
    parsed = parse_stored_page(
        body, "http://h/", "utf-8", "", ParseOptions(include_anchor_text=True)
    )
    page = PageText(body, "http://h/a")
    assert (page.title, page.headings) == ("A & 标题", ["Top"])
    assert (page.author, page.published) == ("Lu Xun", "2026-01-02")
    assert page.extract_highlighted_texts() == ["two", "a cat", "five"]
    assert parsed.anchor_texts == {"http://h/b/x": " three", "http://h/b/z": " five"}


def test_normalization_and_cjk_separation():
    assert normalize_text("ＰｙＴＨＯＮ３ Café İ ｶ 中") == "python3 cafe i カ 中"
    assert separate_cjk("ab中文cd e𠀀") == "ab 中 文 cd e 𠀀"


@settings(derandomize=True, database=None, deadline=None)
@given(st.text(min_size=1, max_size=30))
def test_normalization_preserves_offsets_at_any_length(text):
    assert len(normalize_text(text)) == len(text)
    assert normalize_text(text * 50) == normalize_text(text) * 50


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_dictionary_accepts_common_encodings_and_separators(tmp_path, encoding):
    path = tmp_path / "words.txt"
    path.write_bytes('# 注释\r\n云计算 5 n\r\n\r\n "蓝翔",20\r\nT恤衫\t\r\n'.encode(encoding))
    assert read_dictionary(path) == "云计算 5\n恤衫 0\n蓝翔 20\n"
    path.write_bytes("蓝色火焰茶，云计算、大数据 9 # 注释".encode(encoding))
    assert read_dictionary(path) == "云计算 0\n大数据 9\n蓝色火焰茶 0\n"


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "cannot read"), ("云计算".encode("gbk"), "not UTF-8"), (b"", "no Chinese word")],
)
def test_invalid_dictionary_error_names_the_cause(tmp_path, content, message):
    path = tmp_path / "words.txt"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(InvalidInputError, match=message):
        read_dictionary(path)


@pytest.mark.parametrize(
    ("html", "title"),
    [
        ("<svg><title>icon</title></svg><title> A\n page </title>", "A page"),
        ("<title></title><meta property=og:title content=Shared>", "Shared"),
        ("<h1>Heading</h1>", ""),
        ("<head><title>Own</title></head><svg><g><title>icon</title></g></svg>", "Own"),
        ("<head><title> </title></head><body><svg><title>icon</title></svg>", ""),
    ],
)
def test_title_ignores_svg_titles_and_headings(html, title):
    assert parse_stored_page(html.encode(), "http://h/", "utf-8", "", ParseOptions()).title == title
