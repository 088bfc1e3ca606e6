"""Parsing and matching of robots.txt rules."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from searchengine.extract.page import get_product_token
from searchengine.fetch.robots import parse_robots_txt


def is_allowed(text, path, agent="searchengine"):
    return parse_robots_txt(text.encode(), agent)[0].is_allowed("http://h" + path)


@pytest.mark.parametrize(
    ("text", "path", "expected"),
    [
        ("Disallow: /", "/a", True),
        ("User-agent: *\nDisallow:", "/a", True),
        ("User-agent: search\nUser-agent: Mozilla\nDisallow: /", "/a", True),
        ("User-agent: *\nDisallow: /\nUser-agent: searchengine", "/a", True),
        ("User-agent: searchengine\n\nUser-agent: x\nDisallow: /a", "/a", False),
        (
            "User-agent: *\nDisallow: /b\nUser-agent: x\nAllow: /\nUser-agent: *\nDisallow: /a",
            "/a",
            False,
        ),
        ("user-agent : * # all\rSitemap: /s\rDISALLOW : /a # no", "/a", False),
        ("User-agent: *\nDisallow: /a\nAllow: /a", "/a", True),
        ("User-agent: *\nAllow: /a\nDisallow: /a/b", "/a/b", False),
        ("User-agent: searchengine\nCrawl-delay: 1\nUser-agent: x\nDisallow: /p", "/p", False),
        ("User-agent *\ndisallow /x", "/x", False),
        ("User agent: *\ndissalow: /x", "/x", False),
        ("User-agent: *\nDisallow /x and more words", "/x", True),
        ("User-agent: *\nDisallow: /a?b=https://c", "/a?b=https%3A%2f%2Fc", False),
        ("User-agent: *\nDisallow: /a?b=https%3A%2F%2Fc", "/a?b=https://c", False),
        ("User-agent: *\nDisallow: /*%2F", "/a?b=%2F", False),
        ("User-agent: *\nDisallow: /A", "/a", True),
        ("User-agent: *\nDisallow: /%7ea", "/~a", False),
        ("User-agent: *\nDisallow: /a%2fb", "/a/b", True),
        ("User-agent: *\nDisallow: /新闻", "/%e6%96%b0%e9%97%bb", False),
        ("User-agent: *\nDisallow: /a%2A", "/a*", False),
        ("User-agent: *\nDisallow: /*?id=", "/a?id=1", False),
        ("User-agent: *\nDisallow: /" + "*a" * 200 + "b", "/" + "a" * 2000, True),
    ],
)
def test_rules_follow_rfc_9309(text, path, expected):
    assert is_allowed(text, path) == expected


@settings(derandomize=True, max_examples=500)
@given(st.text("ab/*", max_size=6), st.booleans(), st.text("ab/", max_size=8))
def test_wildcards_agree_with_regular_expressions(pattern, is_anchored, path):
    expression = "/" + pattern.replace("*", ".*") + "$" * is_anchored
    rule = f"User-agent: *\nDisallow: /{pattern}{'$' * is_anchored}"
    assert is_allowed(rule, "/" + path) == (not re.match(expression, "/" + path))


def test_product_token_is_extracted_from_a_browser_like_user_agent():
    assert get_product_token("Mozilla/5.0 (compatible; MyBot/2.1; +http://x.test)") == "mybot"
