"""The scan's selectors and prefilters discard only what a complete check would discard."""

from collections import Counter
from random import Random

import pytest

from searchengine.extract.challenge_markers import may_have_marker
from searchengine.extract.page import ParseOptions, build_parsed_page
from searchengine.extract.sample import has_not_found_title
from searchengine.extract.scan import count_tags, scan_page

BASE_URL = "http://example.com/"


def scan_html(html):
    return scan_page(html.encode(), BASE_URL, "utf-8")


@pytest.mark.parametrize(
    ("rel", "is_nofollow"),
    [
        ("nofollow", True),
        ("noopener NoFollow", True),
        ("ugc,nofollow", True),
        ("no&#102;ollow", True),
        ("nofollower", False),
        ("noopener", False),
    ],
)
@pytest.mark.parametrize("tag", ["a", "area"])
def test_nofollow_is_a_token_of_rel_in_any_case(tag, rel, is_nofollow):
    result = scan_html(f'<{tag} href="/page" rel="{rel}">')
    assert result.nofollow_hrefs == (["/page"] if is_nofollow else [])


def test_link_tags_are_selected_by_rel_and_type_in_any_case():
    result = scan_html(
        '<link rel="stylesheet" href="/style"><link rel="preview" href="/preview">'
        '<link rel="icon" type="image/svg+xml" href="/icon">'
        '<link rel="Alternate Canonical" href="/canonical">'
        '<link rel=" NEXT " href="/next"><link rel="Previous" href="/previous">'
        '<link rel="alternate" type="Application/RSS+XML" href="/rss">'
        '<link rel="feed" type="application/atom+xml" href="/atom">'
    )
    assert result.canonical_href == "/canonical"
    assert result.hrefs == ["/next", "/previous"]
    assert result.feed_hrefs == ["/rss", "/atom"]


def test_href_is_followed_if_any_of_its_links_lacks_nofollow():
    random = Random(0)
    for _ in range(50):
        links = [(f"p{random.randrange(5)}", random.choice(["", "nofollow"])) for _ in range(8)]
        html = "".join(f'<a href="{href}" rel="{rel}"></a>' for href, rel in links)
        followed_counts = Counter(href for href, rel in links if not rel)
        expected_urls = [BASE_URL + href for href in dict(links) if followed_counts[href]]
        assert build_parsed_page(scan_html(html), "utf-8", ParseOptions()).links == expected_urls


@pytest.mark.parametrize(
    ("label", "is_action"),
    [("Remove", True), ("Log out(alice)", True), ("<b>Delete</b>", True), ("Deleted", False)],
)
def test_action_label_ends_at_a_word_boundary(label, is_action):
    result = scan_html(f'<script>e.removeClass("x")</script><a href="/7">{label}</a>')
    assert result.action_label_hrefs == (["/7"] if is_action else [])


def test_tag_count_is_the_number_of_opening_brackets():
    random = Random(0)
    for size in range(300):
        body = bytes(random.choices(b"<a>\xbc", k=size))
        assert count_tags(body) == body.count(b"<")


@pytest.mark.parametrize(
    ("text", "charset"),
    [("Are You Human", "utf-8"), ("не робот", "utf-8"), ("验证码", "gbk"), ("驗證碼", "big5")],
)
def test_marker_is_detected_in_an_undecoded_body(text, charset):
    assert may_have_marker(f"<p>{text}</p>".encode(charset), b"")
    assert not may_have_marker(f"<p>{text[:-1]}</p>".encode(charset), b"")


@pytest.mark.parametrize("charset", ["utf-8", "gbk"])
def test_not_found_title_is_recognized_in_any_case_and_charset(charset):
    for title in ("Page Not Found", "ERROR 404", "页面不存在"):
        assert has_not_found_title(f"<title>{title}</title>".encode(charset))
    assert not has_not_found_title("<title>Found 页面</title>".encode(charset))
