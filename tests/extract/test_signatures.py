"""Matching of near-duplicate short pages, and detection of challenge markers."""

import random

import pytest

from searchengine.extract.challenge_markers import may_have_marker
from searchengine.extract.signatures import compute_signature, make_redirect_signature
from tests.web import generate_text

MESSAGE_PAGE = "<title>Harbour Daily</title><p>Odota hetki ja yritä sitten uudelleen. {}</p>"
MARKER_PAGE = f"<p>访问过于频繁</p><footer>{generate_text('footer')}</footer>{{}}"
LARGE_TEMPLATE = f"<p>访问过于频繁 {{}}</p><footer>{generate_text('footer', 900)}</footer>"


def compute_page_signature(html, path, encoding="utf-8"):
    return compute_signature(html.encode(encoding), encoding, "http://site.test" + path)


@pytest.mark.parametrize(
    ("template", "first", "second"),
    [
        (MESSAGE_PAGE, "ID 7f3a9c21", "ID 0b44e1d8"),
        (MESSAGE_PAGE, "Viite kqzmxp", "Viite wrtbna"),
        (MESSAGE_PAGE, "12:00:01, 17", "12:00:02, 18"),
        (MESSAGE_PAGE, "http://site.test/story/3", "http://site.test/story/4"),
        (MESSAGE_PAGE, "3 min", "3 min"),
        (MESSAGE_PAGE, '<a href="/v?to=%2Fstory%2F3">x</a>', '<a href="/v?to=%2Fstory%2F4">x</a>'),
        (MESSAGE_PAGE, '<img src="/captcha/ab.png">', '<img src="/captcha/cd.png">'),
        (MARKER_PAGE, '<a href="/hot/1">One</a>', '<a href="/hot/2">Two</a>'),
        (LARGE_TEMPLATE, "7f3a9c21", "0b44e1d8"),
    ],
    ids=range(9),
)
def test_responses_of_one_challenge_match(template, first, second):
    signature = compute_page_signature(template.format(first), "/story/3")
    assert signature.matches(compute_page_signature(template.format(second), "/story/4"))


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("Story 3", "Story 4"),
        ('<a href="/a">x</a>', '<a href="/b">x</a>'),
        ('<img src="/photo/8f3a9c.jpg">', '<img src="/photo/0b44e1.jpg">'),
    ],
)
def test_short_pages_with_distinct_content_do_not_match(first, second):
    signature = compute_page_signature(MESSAGE_PAGE.format(first), "/story/3")
    assert not signature.matches(compute_page_signature(MESSAGE_PAGE.format(second), "/story/4"))


@pytest.mark.parametrize("seed", range(20))
def test_short_article_never_matches_a_challenge_in_the_same_template(seed):
    rng = random.Random(seed)
    template = f"<p>{{}}</p><footer>{generate_text(seed, rng.randint(0, 300))}</footer>"
    story = compute_page_signature(
        template.format(generate_text((seed, "story"), rng.randint(10, 40))), "/a"
    )
    assert not story.matches(compute_page_signature(template.format("Odota hetki"), "/b"))


@pytest.mark.parametrize(
    "html",
    [generate_text("long", 900), "<p>Sign in<input type=PASSWORD>", "<p>http://site.test/a"],
    ids=len,
)
def test_pages_that_cannot_be_a_challenge_have_no_signature(html):
    assert compute_page_signature(html, "/a") is None


@pytest.mark.parametrize(
    ("html", "expected"),
    [
        ("<p>访问过于频繁", (True, True)),
        (f"<title>Just a moment...</title><p>{generate_text(1)}", (True, True)),
        (MARKER_PAGE, (True, False)),
        (LARGE_TEMPLATE, (False, False)),
        (f"<p>{generate_text(1)} Protected by reCAPTCHA. 请输入验证码", (False, False)),
    ],
    ids=range(5),
)
@pytest.mark.parametrize("encoding", ["utf-8", "gbk"])
def test_marker_is_classified_by_prominence(html, expected, encoding):
    signature = compute_page_signature(html, "/a", encoding)
    assert may_have_marker(html.encode(encoding), b"")
    assert (signature.has_marker, signature.has_prominent_marker) == expected


def test_redirect_has_no_marker_if_source_url_has_the_same_word():
    source = "http://site.test/docs/captcha"
    assert not make_redirect_signature(source, 302, source + "/").has_marker
    assert make_redirect_signature("http://site.test/a", 302, source).has_prominent_marker
