"""The classification of requests that may change state, by URL and by markup."""

import pytest

from searchengine.extract.action_controls import exclude_action_links
from searchengine.extract.page import ParseOptions, build_parsed_page
from searchengine.extract.scan import scan_page
from searchengine.urls.actions import may_change_state

AMBIGUOUS_PATHS = """
    /articles/delete/5 /category/delete/7 /delete_product.php?id=5 /orders/5/cancel
    /admin/users/5/ban /doku.php?do=lock&sectok=ab12 /notifications/mark-read
    /notifications/markAllAsRead /invoices/INV-9/void /blog/unpublish/7 /posts/5/archive
    /news/5/delete.html /widgets/5/disable-widget /admin/deluser.php?uid=3 /productRemove.do?id=1
    /index.php?act=suspend_member&u=4 /list.php?ban=5 /beitrag/loeschen/5 /tasks/5/mark-done
    /keys/3f2504e0-4f89-11d3-9a0c-0305e82c3301/revoke /x.php?id=5&token=abc /user/del-5.html
    /page/edit /doku.php?id=a&do=edit /login /cache/clear /wiki/5/%E5%88%A0%E9%99%A4
    /index.php?r=user%2Fapprove&id=2 /articles/delete/some-slug
"""
ARTICLE_PATHS = """
    /articles/5 /articles/how-to-delete-a-file /wiki/Delete /wiki/Ban /docs/api/cancel
    /help/cancel-order /news/5/ban-lifted /blog/2024/05/reset /news/cancel-culture/17
    /archive/2024 /post/5 /orders/5 /orders/5/items /users/5/profile /sql-delete.html
    /article.php?id=5 /search?q=delete /doku.php?id=wiki:lock /list?page=2&start=20
    /index.php?title=Ban&action=history /forum.php?mod=viewthread&tid=5 /watch?v=1
    /api/v1/articles?pageToken=abc /wiki/Delete_key /questions/12/remove-duplicates-from-a-list
    /tag/lock /updates /doku.php?id=start&do=index /docs/3/lock.html /banner/5 /docs/v2/reset
    /archive.php?id=5 /index.php /
"""


@pytest.mark.parametrize("path", AMBIGUOUS_PATHS.split())
def test_ambiguous_url_is_an_action_with_credentials(path):
    assert may_change_state("http://h" + path, is_signed_in=True)


@pytest.mark.parametrize("path", ARTICLE_PATHS.split())
def test_article_url_is_not_an_action_with_credentials(path):
    assert not may_change_state("http://h" + path, is_signed_in=True)


def test_ambiguous_url_is_not_an_action_without_credentials():
    assert not may_change_state("http://h/blog/unpublish/7", is_signed_in=False)


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("/api/subscriptions/confirm", True),
        ("/api/createOrder", True),
        ("/api/cart/checkout", True),
        ("/api?action=save", True),
        ("/api/article/detail?csrf=1", False),
        ("/graphql", False),
        ("/api/getNewsList", False),
    ],
)
def test_post_url_is_classified_strictly(path, expected):
    assert may_change_state("http://h" + path, is_signed_in=False, method="POST") == expected


def parse_page(html):
    page = build_parsed_page(
        scan_page(html.encode(), "http://h/", "utf-8"), "utf-8", ParseOptions()
    )
    exclude_action_links(page, html, "http://h/", "utf-8")
    return page


@pytest.mark.parametrize(
    "html",
    [
        """<a href="/x/y" onclick="return confirm('Sure?')">Go</a>""",
        '<a href="/x/y" onclick="return delItem(this)">Go</a>',
        '<a href="/x/y" data-confirm="Sure?">Go</a>',
        '<a href="/x/y" data-turbo-confirm>Go</a><a href="/x/y">Again</a>',
        '<a href="/x/y" hx-post="/x/y">Go</a>',
        '<a href="/x/y" class="btn btn-danger">Go</a>',
        '<a href="/p.php?id=5"><i class="fa fa-bomb"></i></a>',
        '<a href="/p.php?id=5"><img src="/img/x.gif"></a>',
        '<a href="/p.php?id=5"><img src=x.png></a><a href="/p.php?id=6"><img src=x.png></a>',
        '<a href="/items/5/x">&times;</a>',
        '<a href="/p.php?id=5" class="btn-link text-info"><i class="fa fa-bolt"></i></a>',
        '<a href="/articles/x/5"><svg><title>Delete</title></svg></a>',
        '<a href="/x/5"><span class="material-icons">delete</span></a>',
        '<a href="/x/5"><i class="bi bi-trash"></i></a>',
        '<a href="/category/x/7">删除</a>',
        '<a href="/u.php?n=7">Suspend user</a>',
        '<a href="/u/x/7">Удалить</a>',
        '<a href="/jobs/1/requeue">Requeue</a><a href="/jobs/2/requeue">Requeue</a>',
    ],
)
def test_control_markup_excludes_the_link(html):
    page = parse_page(html)
    assert page.action_links
    assert not page.links


@pytest.mark.parametrize(
    "html",
    [
        '<a href="/articles/5">Cancel culture</a>',
        '<a href="/kb/12">Reset password</a>',
        '<a href="/kb/12">取消订单</a>',
        '<a href="/wiki/Delete">Delete</a>',
        '<a href="/p.php?id=5">How to delete a file</a>',
        '<a href="/p.php?id=5"><img src="/thumbs/5.jpg"></a>',
        '<a href="/p.php?id=5"><i class="fa fa-bolt"></i></a><a href="/p.php?id=5">Title</a>',
        '<a href="/p.php?id=5"><i class="fa fa-eye"></i></a>',
        '<a href="/articles/5"><i class="fa fa-bolt"></i></a>',
        '<a href="/list?page=2">»</a>',
        '<a href="/awards/2025/a-glass-table">Drop</a>',
        '<a href="/forum/topic/rules" onclick="void(share())">Rules</a>',
        '<a href="/posts/5">Title</a><a href="/posts/5" data-confirm="Sure?">×</a>',
        '<a href="/posts/1/comments">Comments</a><a href="/posts/2/comments">Comments</a>',
        '<a href="/story/1/prologue">Prologue</a><a href="/story/2/epilogue">Epilogue</a>',
        """<a href="/a/b" onclick="track('click')">Title</a><a href="#" data-confirm>x</a>""",
    ],
)
def test_ordinary_markup_keeps_the_link(html):
    page = parse_page(html)
    assert page.links
    assert not page.action_links
