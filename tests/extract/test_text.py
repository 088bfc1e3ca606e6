"""Extraction of main text, metadata, Markdown and searchable text from a single page."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from turbohtml import parse

from searchengine.extract import blocks, dom
from searchengine.extract.text import PageText
from tests.extract.pages import make_chinese_paragraph, make_link_list, make_paragraph

FIRST, SECOND, THIRD = map(make_paragraph, range(3))


def parse_page(html, url="http://site.test/a/b"):
    return PageText(html.encode(), url)


def extract_article(html, url="http://site.test/a/b"):
    return parse_page(html, url).build_article()


def make_chinese_news_page(byline):
    trending = make_link_list(*(make_chinese_paragraph(f"hot{index}", 1) for index in range(20)))
    paragraphs = "".join(f"<p>　　{make_chinese_paragraph(seed)}" for seed in (1, 2, 3))
    return f"""<title>江河迎来冬季候鸟_国内新闻_湿地网</title><meta name=author content="湿地网">
        <div class=a>{make_link_list("首页", "国内", "国际", "体育", "财经")}</div>
        <div class=b><h1>江河迎来冬季候鸟</h1><div class=c>{byline}</div>
        <div class=d>{paragraphs}</div></div>
        <div class=e><h3>热点排行</h3>{trending}</div>
        <div class=f>版权所有 湿地网 沪ICP备000号</div>"""


def test_main_text_excludes_header_sidebar_and_footer():
    teasers = make_link_list(*(make_paragraph(seed, 1) for seed in range(5, 10)))
    article = extract_article(
        f"""<html lang=en-GB><title>Winter on the river | Courier</title>
        <meta name=description content="A walk">
        <header><a href=/>Courier</a><nav>{make_link_list("News", "Sport")}</nav></header>
        <article><h1>Winter on the river</h1><p>{FIRST}<p>{SECOND}<h2>Later</h2><p>{THIRD}</article>
        <aside><h3>Most read</h3>{teasers}</aside>
        <footer>© 2024 Courier. All rights reserved.</footer>"""
    )
    assert article.text == f"Winter on the river\n\n{FIRST}\n\n{SECOND}\n\nLater\n\n{THIRD}"
    assert (article.title, article.description) == ("Winter on the river", "A walk")
    assert (article.language, article.media_type) == ("en-GB", "text/html")
    assert (article.published, article.author) == (None, None)


def test_short_article_excludes_trending_list():
    items = (
        f"<li>{rank}<a href=/{rank}>{make_chinese_paragraph(rank, 2)}</a>热度 {rank}万"
        for rank in range(10)
    )
    page_start = f"<title>春运</title><div><h1>春运</h1><p>{make_chinese_paragraph('a', 3)}</div>"
    article = extract_article(f"{page_start}<div><h3>热榜</h3><ol>{''.join(items)}</ol></div>")
    assert article.text == f"春运\n\n{make_chinese_paragraph('a', 3)}"


def test_chinese_article_text_and_metadata_are_extracted():
    article = extract_article(
        make_chinese_news_page("2024年05月10日 08:30 来源：湿地日报 作者：鲁迅")
    )
    assert article.text.endswith("\n\n".join(map(make_chinese_paragraph, (1, 2, 3))))
    assert "首页" not in article.text
    assert (article.title, article.language) == ("江河迎来冬季候鸟", "zh")
    assert (article.published, article.author) == ("2024-05-10", "鲁迅")


@pytest.mark.parametrize(
    ("byline", "author"),
    [
        ("<span>作者：鲁迅</span><span>责任编辑：某某</span>", "鲁迅"),
        ("<span>作者:<a href=/u>鲁迅</a></span><span>发布时间：2024-5-10</span>", "鲁迅"),
        ("作者：鲁迅 茅盾 来源：湿地日报", "鲁迅 茅盾"),
        ("文/鲁迅", "鲁迅"),
        ("本报记者 鲁迅", "鲁迅"),
        ("作者： 来源：湿地日报", "湿地网"),
    ],
)
def test_author_is_extracted_from_chinese_byline(byline, author):
    assert extract_article(make_chinese_news_page(byline)).author == author


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("发布时间：2024-05-1008:30", "2024-05-10"),
        ("2024 年 5 月 1 日", "2024-05-01"),
        ("By Jane Austen | Sept. 3rd, 2024", "2024-09-03"),
        ("3. März 2024", "2024-03-03"),
        ("Posted 05/06/2024", "2024-05-06"),
        ("<time datetime='2024-05-01T23:00-08:00'>yesterday</time>", "2024-05-01"),
        ("Updated May 9, 2024<br>Published May 1, 2023", "2023-05-01"),
        ("Opens on 2099-01-01", None),
        ("2024-02-31", None),
        ("© 2024", None),
        ("2023年5月4日，大会在北京召开。", None),
    ],
)
def test_publication_date_is_extracted_near_headline(line, expected):
    assert (
        extract_article(f"<title>Walk</title><h1>Walk</h1><p>{line}<p>{FIRST}<p>{SECOND}").published
        == expected
    )


def test_date_and_author_are_extracted_from_json_ld_url_and_byline():
    graph = """<script type="application/ld+json">{"@graph": [
        {"@type": "Person", "@id": "#a", "name": "Jane Austen"},
        {"@type": ["NewsArticle"], "datePublished": "2021-03-04T05:06:07Z", "headline": "two
        lines", "author": [{"@id": "#a"}, {"name": "Mark Twain"}]}]}</script>"""
    article = extract_article(f"{graph}<p>{FIRST}")
    assert (article.published, article.author) == ("2021-03-04", "Jane Austen, Mark Twain")
    assert extract_article(f"<p>{FIRST}", "http://h/2020/01/02/walk").published == "2020-01-02"
    assert (
        extract_article(f"<h1>Walk</h1><p>By Jane Austen on May 1, 2020<p>{FIRST}").author
        == "Jane Austen"
    )


@pytest.mark.parametrize(
    ("title", "heading", "expected"),
    [
        ("Tea - a history | Courier", "Tea - a history", "Tea - a history"),
        ("Tea - a history", "Tea - a history", "Tea - a history"),
        ("Courier | A short history of tea", "A short history of tea", "A short history of tea"),
        ("A history of tea — Courier", "Other", "A history of tea"),
        ("Tea: a history", "Other", "Tea: a history"),
        ("pg_dump and re-use", "Other", "pg_dump and re-use"),
        ("茶的历史-湿地网", "其他", "茶的历史"),
        ("Site", "Tea", "Tea"),
        ("", "Tea", "Tea"),
    ],
)
def test_title_excludes_site_name(title, heading, expected):
    assert extract_article(f"<title>{title}</title><h1>{heading}</h1><p>{FIRST}").title == expected


@pytest.mark.parametrize(
    ("declared", "text", "language"),
    [
        ("en", make_chinese_paragraph(1), "zh"),
        ("zh_cn", make_chinese_paragraph(1), "zh-CN"),
        ("de", FIRST + SECOND, "en"),
        ("fr", "Bonjour", "fr"),
        ("not a tag", "これは日本語で書かれた文章です。", "ja"),
        ("", "123", None),
    ],
)
def test_declared_language_applies_unless_text_contradicts_it(declared, text, language):
    assert extract_article(f"<html lang='{declared}'><p>{text}").language == language


def test_markdown_preserves_structure():
    article = extract_article(
        f"""<nav>{make_link_list("Home", "Docs")}</nav><main><h1>Tea</h1>
        <p>{FIRST} <b>Bold</b> 中<b>“文”</b>字
        <a href="../c#d">link</a> <a href="javascript:x">no link</a><img src=x></p>
        <h2>1.&nbsp;Steps</h2><ol><li>Boil the water first.<li>Pour it on the leaves.</ol>
        <pre><code class=language-py>if a:<br>    <span>b</span><span> </span>c</code></pre>
        <table onclick=x><tr><th rowspan=2>Kind<th colspan=2>Minutes<tr><td>3<td>4|5</table>
        <table><tr><td>{SECOND}<br><br>{THIRD}</table></main>"""
    )
    assert [part.strip() for part in article.markdown.split("\n\n")] == [
        "# Tea",
        f"{FIRST} **Bold** 中“文”字 [link](http://site.test/c#d) no link",
        "## 1. Steps",
        "1. Boil the water first.\n2. Pour it on the leaves.",
        "```py\nif a:\n    b c\n```",
        "| Kind | Minutes |  |\n| --- | --- | --- |\n|  | 3 | 4\\|5 |",
        SECOND,
        THIRD,
    ]
    assert "if a:\n    b c\n\nKind\tMinutes\n3\t4|5\n\n" in article.text


_TAGS = "p div a b em h1 ul li table tr td pre code blockquote nav br span".split()  # noqa: SIM905
_FRAGMENTS = [
    *(f"<{tag}>" for tag in _TAGS),
    *(f"</{tag}>" for tag in _TAGS),
    "<a href=javascript:x>",
    "word ",
]
_FRAGMENTS += [
    "<td rowspan=2 onclick=x>",
    "&lt;script&gt;",
    "&lt;img src=x&gt;",
    "![a](b)",
    "`",
    "\n",
]


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(st.lists(st.sampled_from(_FRAGMENTS), max_size=40))
def test_markdown_never_renders_to_active_html(fragments):
    rendered = parse(MarkdownIt("commonmark").render(extract_article("".join(fragments)).markdown))
    assert not rendered.select("script, img, [onclick], [href^=javascript]")


@pytest.mark.parametrize(
    ("html", "text"),
    [
        ("<p>a</p><p>b</p>c<br>d<table><td>e<td>f</table>", "a b c d e f"),
        ("un<b>bro</b>ken 中<em>文</em>", "unbroken 中文"),
        ("<a href=a>one</a><a href=b>two</a>", "one two"),
        ("搜索\n  引擎<p>下\n</p><p>段", "搜索引擎 下 段"),
        ("a <script>x</script><style>x</style><!--x--><template>x</template>b", "a b"),
        ("<svg><title>x</title></svg>a<embed>b<wbr>c</body></html> d", "a bc d"),
        ("<nav>x</nav>a<footer>x</footer>", "a"),
        ("<p>a<div role=navigation>x</div>", "a"),
        ("<article><header>a</header><aside>b</aside></article>", "a b"),
        ("<div class=sidebar-layout><nav>x</nav><h1>a</h1>b</div>", "a b"),
        ("<div class=navy>a</div><div class=address>b</div>", "a b"),
        ("<nav>all there is</nav>", "all there is"),
        ("cafe\u0301 hy\xadphen", "café hyphen"),
        ("<h2>Top<a href=#top>¶</a></h2>", "Top"),
        ('<?xml version="1.0"?><script src="x"/><p>a</p>', "a"),
        ("", ""),
    ],
)
def test_searchable_text_is_the_visible_text(html, text):
    assert sorted(parse_page(html).searchable_text.split()) == sorted(text.split())


@pytest.mark.parametrize(
    "start_tag", ["div class=sidebar", "section id=menu", "aside", "footer", "nav", "div hidden"]
)
def test_prose_is_searchable_in_any_container(start_tag):
    sentence = "Our duck is roasted over pear wood."
    teasers = make_link_list("Zebras escape", "Yaks on strike").replace("</a>", "</a> 2024-05-01")
    text = parse_page(
        f"<article><p>{FIRST}<p>{SECOND}</article><{start_tag}><p>{sentence}</p>{teasers}"
    ).searchable_text
    assert text == f"{FIRST}\n{SECOND}\n{sentence}"


def test_article_inside_unclosed_nav_is_main_text():
    assert FIRST in parse_page(f"intro<nav><a href=/>Home</a><p>{FIRST}<p>{SECOND}").text


@pytest.mark.parametrize("tag", ["<div>", "<b>", "<nav>", "<div class=menu>x", "<a href=x><i>"])
def test_deeply_nested_page_is_parsed_to_the_end(tag):
    assert "deep" in parse_page(tag * 40_000 + "<h1>deep</h1>").searchable_text


@pytest.mark.parametrize(
    "part",
    ["<blockquote><p>a b", "<ul><li>a b", "<table><td>a", "<br>", "a<td colspan=999 rowspan=999>"],
)
def test_markdown_size_is_linear_in_pathological_input(part):
    html = f"<table><tr><td>{FIRST}" + part * 5000
    assert len(extract_article(html).markdown) < 20 * len(html)


def test_too_complex_page_is_converted_to_plain_paragraphs():
    article = extract_article("<ul><li>" * 200 + "<p>a *b*" * 10_000)
    assert article.markdown == article.text.replace("*", "\\*") and article.text


def test_parse_timeout_truncates_page(monkeypatch):
    monkeypatch.setattr(dom, "PARSE_TIMEOUT_SECONDS", 0.01)
    page = parse_page("early" + "<div>" * 300_000 + "</b>" * 300_000 + "late")
    assert (page.text, page.is_truncated) == ("early", True)


def test_long_run_of_combining_marks_is_parsed():
    assert parse_page("a" + "\u0301\u0316" * 300_000 + " end").text.endswith(" end")


def test_text_is_truncated_at_the_length_limit(monkeypatch):
    # The page is still large enough to be parsed in chunks.
    monkeypatch.setattr(blocks, "MAX_TEXT_LENGTH", dom.SMALL_BODY_BYTES + 1000)
    page = parse_page("x" * (blocks.MAX_TEXT_LENGTH + 1))
    assert (len(page.text), page.is_truncated) == (blocks.MAX_TEXT_LENGTH, True)
