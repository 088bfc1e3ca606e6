"""The syntax of robots directives."""

import pytest

from searchengine.extract.directives import get_expiry_time, get_snippet_limit, parse_directives
from searchengine.extract.html_directives import read_html_directives

EXPIRY = "unavailable_after:2031-11-05T15:00:00Z"
END_OF_DAY = "unavailable_after:2031-11-05T23:59:59Z"


def parse_header(*values):
    return parse_directives([], values, "searchengine")


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("NoSnippet", {"nosnippet"}),
        ("max-snippet: 50, max-snippet:20", {"max-snippet:20"}),
        ("max-snippet:-1, max-image-preview: none, max-video-preview:0", set()),
        ("max-snippet:many", set()),
        ("unavailable_after: 2031-11-05T23:00:00+08:00", {EXPIRY}),
        ("unavailable_after: 2031-11-05 15:00", {EXPIRY}),
        ("unavailable_after: 2031/11/5 07:00:00 PST", {EXPIRY}),
        ("unavailable_after: 5 Nov 2031 07:00:00 PST", {EXPIRY}),
        ("unavailable_after: 05-Nov-2031 10:00:00 EST", {EXPIRY}),
        ("unavailable_after: Wednesday, 05-Nov-31 15:00:00 GMT", {EXPIRY}),
        ("unavailable_after: Wed Nov  5 15:00:00 2031", {EXPIRY}),
        (
            "noarchive, unavailable_after: Wed, 05 Nov 2031 15:00:00 GMT, nosnippet",
            {"noarchive", EXPIRY, "nosnippet"},
        ),
        ("unavailable_after: 5 Nov 2031 15:00 +0000 nofollow", {EXPIRY, "nofollow"}),
        ("unavailable_after: 2040-01-01, unavailable_after: 2031-11-05", {END_OF_DAY}),
        ("unavailable_after: Wednesday, November 5, 2031", {END_OF_DAY}),
        ("unavailable_after: soon, noarchive", {"noarchive"}),
        ("unavailable_after: 2031-02-30", set()),
        (
            "unavailable_after: 9999-12-31T23:59:59-08:00",
            {"unavailable_after:9999-12-31T23:59:59Z"},
        ),
        ("unavailable_after:", set()),
    ],
)
def test_meta_tag_header_and_stored_form_give_the_same_directives(value, expected):
    assert parse_directives([("ROBOTS", value)], [], "searchengine") == expected
    assert parse_header(value) == expected
    assert parse_header(f"SearchEngine: {value}") == expected
    assert parse_header(f"otherbot: {value}") == set()
    stored = " ".join(sorted(expected))
    assert parse_header(stored) == expected
    assert parse_header(stored.replace(" ", ", ")) == expected


def test_agent_prefix_after_a_date_starts_a_new_group():
    header = "otherbot: unavailable_after: Fri, 25 Jun 2010 15:00 GMT, searchengine: nosnippet"
    assert parse_header(header) == {"nosnippet"}


def test_strictest_directive_applies():
    assert get_snippet_limit(["noarchive"]) is None
    assert get_snippet_limit(["max-snippet:80", "max-snippet:9"]) == 9
    assert get_snippet_limit(["max-snippet:80", "nosnippet"]) == 0
    assert get_expiry_time(["nosnippet"]) is None
    assert get_expiry_time([EXPIRY, "unavailable_after:1970-01-01T00:01:00Z"]) == 60
    assert get_expiry_time(["unavailable_after:1960-01-01T00:00:00Z"]) == 0


@pytest.mark.parametrize(
    ("html", "expected"),
    [
        ("<META NAME=SearchEngine CONTENT='NOSNIPPET'>", {"nosnippet"}),
        ("<meta name=otherbot content=nosnippet>", set()),
        (
            "<p>Write <code>data-nosnippet</code><!-- <meta name=robots content=nosnippet> -->",
            set(),
        ),
        ("<span DATA-NOSNIPPET=false>text</span>", {"data-nosnippet"}),
    ],
)
def test_only_tags_and_attributes_count_as_directives(html, expected):
    assert read_html_directives(html.encode()) == expected
