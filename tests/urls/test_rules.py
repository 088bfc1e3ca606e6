"""Link rules for action links, file suffixes and user-supplied patterns."""

import pytest

from searchengine.extract.page import ParseOptions, build_parsed_page, parse_refresh_header
from searchengine.extract.scan import scan_page
from searchengine.frontier.job_config import JobConfig
from searchengine.frontier.overrides import Overrides
from searchengine.urls.rules import LinkRules

ACTION_PATHS = """
    /logout /user/logout.html /users/sign_out /Account/LogOff /logout.php?next=/
    /posts/5/delete /blog/5/delete /delete/5 /delete.php?id=5
    /member.php?mod=logging&action=logout&formhash=1
    /index.php?title=Special:UserLogout /wiki/Special:UserLogout /?add-to-cart=5 /cart/add?id=1
    /doku.php?id=a&do=logout /index.php?option=com_users&task=user.logout /a?act=del&id=1
    /index.php?r=site%2Flogout /wp-login.php?action=x&_wpnonce=1 /unsubscribe?u=1 /?logout"""
HARMLESS_PATHS = """
    /wiki/Logout /blog/how-to-log-out /help/logout.html /docs/api/delete /sql-delete.html
    /2024/05/logout-explained/ /about /checkout /watch?v=1 /search?q=delete /?title=Logout
    /index.php?title=Logout&action=history /model
    /terraform/language/state/remove /tag/delete/ /delhi /office /layout"""


@pytest.mark.parametrize("path", [*ACTION_PATHS.split(), *HARMLESS_PATHS.split()])
def test_action_url_is_rejected_and_article_about_the_action_is_not(path):
    url = "http://h" + path
    assert LinkRules().check_url(url) == ("action" if path in ACTION_PATHS.split() else None)
    assert LinkRules(follow_action_links=True).check_url(url) is None


@pytest.mark.parametrize(
    ("link", "charset", "is_action"),
    [
        ('<a href="/x?1">Log out</a>', "utf-8", True),
        ('<A HREF="/x?1"><i class="icon"></i> <span>\n Sign Out\n</span> </A>', "utf-8", True),
        ('<a href="/x?1">[Delete this post]</a><a href="/x?1"><img></a>', "utf-8", True),
        ('<a href="/x?1">安全退出</a>', "gb18030", True),
        ('<a href="/x?1">刪除</a>', "big5", True),
        ('<a href="/x">删除</a>', "utf-8", True),
        ('<a data-method="delete" href="/x">×</a>', "utf-8", True),
        ('<a href="/x" data-turbo-method=POST>Like</a>', "utf-8", True),
        ('<a data-method="get" href="/x">More</a>', "utf-8", False),
        ('<a href="/x?1">How to log out</a>', "utf-8", False),
        ('<a href="/x?1">英国退出欧盟</a>', "utf-8", False),
        ('<a href="/products/desk">Add to cart</a>', "utf-8", False),
        ('<a href="/buy/5">Add to cart</a>', "utf-8", True),
        ('<a href="#">Delete</a>', "utf-8", False),
        ('<a href="http://other/">Log out</a>', "utf-8", False),
        ('<a href="/x">remove()</a>', "utf-8", False),
        ('<a href="/sql-delete.html">DELETE</a>', "utf-8", False),
        ('<a href="/wiki/Logout">Logout</a>', "utf-8", False),
        ('<a href="/x">Home</a> Delete <a name=b></a>', "utf-8", False),
    ],
)
def test_action_link_is_detected_by_text_or_method(link, charset, is_action):
    scan_result = scan_page(f"<p>{link}".encode(charset), "http://h/", charset)
    page = build_parsed_page(scan_result, charset, ParseOptions())
    assert (len(page.action_links), len(page.links)) == (is_action, not is_action)
    assert (
        len(build_parsed_page(scan_result, charset, ParseOptions(follow_action_links=True)).links)
        == 1
    )


@pytest.mark.parametrize(
    ("path", "is_rejected"),
    [
        *((path, False) for path in ("/wiki/Node.js", "/Character.ai", "/w/File:A.jpg")),
        *((path, True) for path in ("/js/app.js", "/a.min.js", "/a.jpg", "/wiki/images/a.png")),
    ],
)
def test_suffix_rule_rejects_only_unambiguous_files(path, is_rejected):
    assert (LinkRules().check_url("http://h" + path) == "suffix") == is_rejected


@pytest.mark.parametrize("header", ["0; url=/a", "5;URL='/a'", "1, /a", '0.5 ; url = "/a"'])
def test_refresh_header_url_is_parsed(header):
    assert parse_refresh_header(header) == "/a"
    assert parse_refresh_header("30") is None


@pytest.mark.timeout(20)
@pytest.mark.parametrize(
    "pattern", [r"/(\w+-?)+\.php$", r"/(\w|\w\w|-)+\.php\Z", r"(?<!x)/(\w+-?)+\.php$"]
)
def test_backtracking_pattern_does_not_hang(pattern):
    url = "http://h/" + "abcdefghi-" * 6
    rules, controls = (
        JobConfig(deny=pattern).build_link_rules(),
        Overrides(blocked_patterns=(pattern,)),
    )
    assert rules.check_url(url + ".php") == "deny" and controls.find_block_reason(url + ".php", "h")
    assert rules.check_url(url + ".html") is None and not controls.find_block_reason(
        url + ".html", "h"
    )


@pytest.mark.parametrize("pattern", [r"/(\w)\1", "(?i)/AA", "/a{,2}$", "(?<=/)a", "[:/]aa", r"a\Z"])
def test_python_regex_syntax_is_supported(pattern):
    rules = JobConfig(deny=pattern).build_link_rules()
    assert (rules.check_url("http://h/aa"), rules.check_url("http://h/bc")) == ("deny", None)
