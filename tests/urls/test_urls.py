"""URL normalization, bulk resolution, link classification and URL patterns."""

from contextlib import suppress
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from searchengine.extract.page import ParseOptions, build_parsed_page
from searchengine.extract.scan import ScanResult
from searchengine.items import PageItem
from searchengine.urls.normalization import (
    WEB_SCHEMES,
    get_host,
    normalize_url,
    resolve_absolute_url,
    resolve_hrefs,
)
from searchengine.urls.rules import LinkRules
from searchengine.urls.traps import compute_url_pattern

HREF_FRAGMENTS = """/ // \\ . .. ? # ; @ : ../ ./ //g/ http://g:99999/ a B b.c %E4
中 %2e %zz & = http: https: http://h HTTP://G:80
utm_x=1 ;jsessionid=1"""
HREF_STRATEGY = st.lists(
    st.sampled_from([*HREF_FRAGMENTS.split(), " ", "\n", "\t"]), max_size=6
).map("".join)
BASE_URLS = [
    "http://h/a/b?q",
    "http://h/a/c",
    "https://h/a/b",
    "http://g:81/",
    "http://u:p@h/x/",
    "ftp://h/",
]


@pytest.mark.parametrize(
    ("href", "url"),
    [
        ("HTTP://Host:80/x/../a#f", "http://host/a"),
        ("/a?x=1&utm_source=b&y=2", "http://h/a?x=1&y=2"),
        ("/a?not_utm_source=b", "http://h/a?not_utm_source=b"),
        ("/go/http://me@x/", "http://h/go/http://me@x/"),
        ("/a #中", "http://h/a%20"),
        ("/中?q=中😀#中", "http://h/%E4%B8%AD?q=%D6%D0%26%23128512%3B"),
    ],
)
def test_href_is_resolved_and_normalized(href, url):
    assert normalize_url(href, "http://h/", "gb18030") == url


def test_links_are_classified_by_host_and_scheme():
    links = ["https://a.cn:8443/x", "http://b.cn/", "mailto:a@a.cn"]
    links_by_class = PageItem("http://a.cn/", "", links=links).links_by_class()
    assert links_by_class == {"internal": links[:1], "external": links[1:2], "other": links[2:]}


@settings(derandomize=True, max_examples=500)
@given(HREF_STRATEGY, st.sampled_from(BASE_URLS))
def test_normalization_is_idempotent(href, base_url):
    try:
        url = normalize_url(href, base_url)
    except ValueError:
        return
    if url.startswith(WEB_SCHEMES):
        assert normalize_url(url) == url
        assert url.partition("//")[2].startswith(get_host(url))


@settings(derandomize=True, max_examples=500)
@given(st.lists(HREF_STRATEGY, max_size=5))
def test_bulk_resolution_matches_individual_resolution(hrefs):
    for base_url in BASE_URLS:
        for charset in ("utf-8", "gb18030"):
            expected = {}
            for href in hrefs:
                with suppress(ValueError):
                    expected[normalize_url(href, base_url, charset)] = None
            scan_result = ScanResult(base_url, "", list(hrefs), None, [], [], None, [], [])
            assert build_parsed_page(scan_result, charset, ParseOptions()).links == list(expected)


def test_fast_paths_match_the_parser_on_borderline_hrefs():
    rng = Random(0)
    stems = ["", "/", "./", "../", "//g/", "http://g", "https://g:443/", "http://0x7f.1/"]
    parts = [*"ab1/./.%#?=&+,~-_: ", "%2e", "%2E", "%41", "..", "spm=", "中", "\\"]
    hrefs = [
        rng.choice(stems) + "".join(rng.choices(parts, k=rng.randint(0, 6))) for _ in range(20_000)
    ]

    def normalize_or_empty(href, base_url=None, charset="utf-8"):
        with suppress(ValueError):
            return normalize_url(href, base_url, charset)
        return ""

    for base_url, charset in (("http://h/a/b?q", "utf-8"), ("https://h/", "gb18030")):
        assert resolve_hrefs(hrefs, base_url, charset) == [
            normalize_or_empty(href, base_url, charset) for href in hrefs
        ]
    assert list(map(resolve_absolute_url, hrefs)) == list(map(normalize_or_empty, hrefs))


@pytest.mark.parametrize(
    "path",
    [
        "/2024/01/01/01/01/photo.html",
        "/docs/en/docs/api/docs/index",
        "/forum.php?mod=viewthread&tid=1&extra=page%3D1&page=2&ordertype=1",
        "/node.js/intro",
    ],
)
def test_legitimate_urls_are_not_rejected_as_traps(path):
    assert LinkRules().check_url("http://h" + path) is None


@pytest.mark.parametrize(
    ("path", "pattern"),
    [
        ("/c?year=2150&month=12", "/*?month=*&year=* (far dates)"),
        ("/c/2900/12", "/c/* (far dates)"),
        ("/news/2020/12", "/news/*"),
        ("/thread-2150-1-1.html", "/*"),
        ("/a-slug/?replytocom=5", "/*?replytocom=*"),
        ("/doku.php?id=start&do=edit", "/doku.php?do=edit&id=*"),
        ("/repo/tree/a.c?id=1f", "/repo/tree/*?id=*"),
        ("/wiki/Special:Log/x", "/wiki/Special:*"),
        (f"/team/repo/blame/commit/{'1f' * 20}/src/a", "/*/blame/commit/*"),
        (f"/team/repo/commit/{'1f' * 20}", "/team/repo/*"),
        ("/v2/s?a1=x&b=y&c=z", "/v0/*?*"),
    ],
)
def test_url_pattern_generalizes_path_and_query(path, pattern):
    assert compute_url_pattern("http://h" + path) == pattern
