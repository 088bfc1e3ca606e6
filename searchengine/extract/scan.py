"""A streaming scan of a page's HTML that collects its title, links, meta tags and scripts.

The scan also finds action links, which have a `data-method` attribute or a label such as "Log out"
or "删除". Extracting every link's text would slow the scan by half. Instead, a byte search for a
few word stems, at a tenth of the scan's cost, selects the links whose text is parsed.

Run as a module, it serves `scan_page` in a child process for `isolated_scan.py`.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cache, lru_cache
from typing import NamedTuple

import stringzilla
from ahocorasick_rs import BytesAhoCorasick, MatchKind
from frostwork import Item, Page

_FEED_TYPES = ("application/rss+xml", "application/atom+xml")
_PAGINATION_RELS = ("next", "prev", "previous")
# Each matched element costs a Python dictionary, so these exclude most irrelevant ones in the scan.
_NOFOLLOW_SELECTOR = ":is(a, area)[rel*=nofollow i]"
_LINK_TAG_SELECTOR = (
    'link[rel]:is([rel*=canonical i], [rel*=next i], [rel*=prev i], [type$="+xml" i])'
)

# The matcher is fastest with at most 32 patterns. The stem at index 0 finds method attributes.
_STEMS = (
    "-method=", "og out", "og Out", " OUT", "ogout", "ogOut", "OGOUT", "og off", "og Off", "ogoff",
    "ign out", "ign Out", "ignout", "elete", "ELETE", "emove", "EMOVE", "nsubscribe", "to cart",
    "to Cart", "to basket", "to Trash",
    "退出", "注销", "註銷", "登出", "删除", "刪除", "移除", "退订", "取消订", "购物车",
)  # fmt: skip
_ACTION_LABEL = re.compile(
    r"\W*(?:(?:log|sign)[- ]?(?:out|off)(?: now| ?[(\[].*)?|unsubscribe|move to trash"
    r"|add to (?:cart|basket)|(?:delete|remove)(?: this| my| all)?(?: account| post| comment"
    r"| item| thread| topic| message| page| file| user| from cart)?"
    r"|(?:安全|立即)?(?:退出|注销|註銷|登出)(?:登录|登陆|登入|系统|账号|帐号|账户)?"
    r"|(?:彻底|永久)?(?:删除|刪除|移除)(?:此|本|该)?(?:帖|帖子|主题|评论|文章|留言|账号|全部)?"
    r"|退订|取消订阅|(?:加入|清空)购物车)[^\w(]*",
    re.IGNORECASE,
)
_ADD_TO_CART_LABEL = re.compile("add to|加入", re.IGNORECASE)
_ADD_TO_CART_HREF = re.compile(r"cart|basket|add|buy|\?", re.IGNORECASE)
# A stem is in a link's label only if it ends a word, and the link's end tag follows closely.
_LINK_END = re.compile(rb"(?![A-Za-z])[^<>\"]{0,200}+(?:<[^a<>][^<>]{0,200}+>\s*+){0,4}?</[aA]\s*>")
_LINK_START = re.compile(rb".*(<[aA]\s)", re.DOTALL)
_MAX_LINK_BYTES = 3000
_MAX_STEM_MATCHES = 5000
_LINK_QUERY = Page().field("href", "a::attr(href)").field_all("text", "a ::text")
# Each selector slows every scan, so these run only on a page with no title in its head.
_FALLBACK_TITLE_QUERY = (
    Page()
    .field_all("titles", "title::text")
    .field_all("svg_titles", "svg title::text")
    .field("og_title", 'meta[property="og:title"]::attr(content)')
)


class ParserPanicError(ValueError):
    """A Rust parser panicked."""


class _PanicGuard:
    """A context manager that converts a Rust panic into ParserPanicError.

    A panic does not derive from Exception, so Scrapy would not catch it and its request would
    never finish. frostwork's charset detection panics on a body that ends in `<meta`.
    """

    def __enter__(self) -> None:
        pass

    def __exit__(
        self, error_type: type[BaseException] | None, error: object, traceback: object
    ) -> None:
        if error_type and error_type.__name__ == "PanicException":
            raise ParserPanicError(str(error)) from None


panic_guard = _PanicGuard()


def run_query(query: Page, body: bytes, encoding: str) -> Item:
    """Apply a frostwork `query` to `body`. Raise ParserPanicError if the parser panics."""
    with panic_guard:
        return query.extract(body, encoding)


@cache
def _build_page_query(
    include_anchor_text: bool, include_scripts: bool, include_methods: bool
) -> Page:
    query = (
        Page()
        .field_all("hrefs", ":is(a, area)::attr(href), :is(frame, iframe)::attr(src)")
        .many("rel_anchors", _NOFOLLOW_SELECTOR, {"href": "./@href", "rel": "./@rel"})
        .many("meta_tags", "meta[name]", {"name": "./@name", "content": "./@content"})
        .many("links", _LINK_TAG_SELECTOR, {"href": "./@href", "rel": "./@rel", "type": "./@type"})
        .field("title", "head > title::text")
    )
    if include_anchor_text:
        anchor_fields = {
            "href": "./@href",
            "rel": "./@rel",
            "text": ("::text", "join", " "),
            "hidden_text": (":is(script, style, svg) ::text", "join", " "),
            "alt": "img::attr(alt)",
        }
        query = query.many("anchors", "a", anchor_fields)
    if include_scripts:
        query = query.field_all("scripts", "script::text").field_all(
            "click_handlers", "[onclick]::attr(onclick)"
        )
    if include_methods:
        query = query.many(
            "method_anchors",
            "a[href]:is([data-method], [data-turbo-method])",
            {"href": "./@href", "method": "./@data-method", "turbo_method": "./@data-turbo-method"},
        )
    return query


class ScanResult(NamedTuple):
    """The values that a scan collects from one page. Hrefs are not resolved yet."""

    base_url: str
    title: str
    hrefs: list[str]
    refresh_url: str | None
    nofollow_hrefs: list[str]
    feed_hrefs: list[str]
    canonical_href: str | None
    # The name and content of each meta tag.
    meta_tags: list[tuple[str, str]]
    # The href and text of each link that may be followed.
    anchors: list[tuple[str, str]]
    # Links that a script would send with another method than GET.
    unsafe_method_hrefs: Sequence[str] = ()
    # Links whose text names an action.
    action_label_hrefs: Sequence[str] = ()
    # The source code of inline scripts and of onclick attributes.
    scripts: Sequence[str] = ()
    click_handlers: Sequence[str] = ()


def scan_page(
    body: bytes,
    url: str,
    encoding: str,
    include_anchor_text: bool = False,
    include_scripts: bool = False,
) -> ScanResult:
    """Scan the HTML `body` of `url` in one pass. Raise ParserPanicError if the parser panics."""
    stem_matches = _build_stem_matcher(encoding).find_matches_as_indexes(body)
    has_methods = any(stem_index == 0 for stem_index, _, _ in stem_matches)
    query = _build_page_query(include_anchor_text, include_scripts, has_methods)
    with panic_guard:
        fields, navigation = query.extract_with_navigation(body, url, encoding, scripting=False)
        title = (fields.value("title") or "").strip() or _find_fallback_title(body, encoding)
        action_label_hrefs = _find_labelled_hrefs(body, stem_matches, encoding)
    links = [link for link in fields.value("links") if link["href"]]
    return ScanResult(
        base_url=navigation.base_url or url,
        title=" ".join(title.split()),
        hrefs=fields.value("hrefs")
        + [link["href"] for link in links if link["rel"].strip().lower() in _PAGINATION_RELS],
        refresh_url=navigation.meta_refresh.url if navigation.meta_refresh else None,
        nofollow_hrefs=[
            anchor["href"] for anchor in fields.value("rel_anchors") if _has_rel(anchor, "nofollow")
        ],
        feed_hrefs=[link["href"] for link in links if (link["type"] or "").lower() in _FEED_TYPES],
        canonical_href=next((link["href"] for link in links if _has_rel(link, "canonical")), None),
        meta_tags=[(meta["name"], meta["content"] or "") for meta in fields.value("meta_tags")],
        anchors=[
            (anchor["href"], _get_anchor_text(anchor))
            for anchor in fields.get_all("anchors")
            if _is_followable(anchor)
        ],
        unsafe_method_hrefs=[
            anchor["href"]
            for anchor in fields.get_all("method_anchors")
            if (anchor["method"] or anchor["turbo_method"] or "get").lower() != "get"
        ],
        action_label_hrefs=action_label_hrefs,
        scripts=fields.value("scripts") if include_scripts else (),
        click_handlers=fields.value("click_handlers") if include_scripts else (),
    )


def count_tags(body: bytes) -> int:
    """Return an upper bound on the number of tags in `body`."""
    # StringZilla counts seven times as fast as bytes.count.
    return int(stringzilla.count(body, b"<"))


def _find_fallback_title(body: bytes, encoding: str) -> str:
    """Return the first non-blank `<title>` outside an SVG, or else the Open Graph title."""
    fields = _FALLBACK_TITLE_QUERY.extract(body, encoding)
    svg_titles = set(fields.value("svg_titles"))
    titles = (
        title for title in fields.value("titles") if title.strip() and title not in svg_titles
    )
    return next(titles, None) or fields.value("og_title") or ""


def _has_rel(element: dict[str, str], relation: str) -> bool:
    return bool(element["href"]) and relation in element["rel"].lower().replace(",", " ").split()


def _is_followable(anchor: dict[str, str]) -> bool:
    is_other_page = bool(anchor["href"]) and anchor["href"][0] != "#"
    return is_other_page and not (anchor["rel"] and _has_rel(anchor, "nofollow"))


def _get_anchor_text(anchor: dict[str, str]) -> str:
    return anchor["text"].replace(anchor["hidden_text"], "").strip() or anchor["alt"] or ""


@lru_cache(maxsize=64)
def _build_stem_matcher(encoding: str) -> BytesAhoCorasick:
    stems = []
    for stem in _STEMS:
        with suppress(UnicodeError, LookupError):
            stems.append(stem.encode() if stem.isascii() else stem.encode(encoding))
    return BytesAhoCorasick(stems, matchkind=MatchKind.LeftmostFirst)


def _find_labelled_hrefs(
    body: bytes, stem_matches: list[tuple[int, int, int]], encoding: str
) -> list[str]:
    """Return the hrefs of the links with an action label. `stem_matches` locate the candidates."""
    hrefs = []
    for stem_index, start, end in stem_matches[:_MAX_STEM_MATCHES]:
        end_tag = stem_index and _LINK_END.match(body, end)
        start_tag = end_tag and _LINK_START.match(body, max(0, start - _MAX_LINK_BYTES), start)
        if end_tag and start_tag:
            hrefs.append(_get_labelled_href(body[start_tag.start(1) : end_tag.end()], encoding))
    return list(filter(None, hrefs))


def _get_labelled_href(link_html: bytes, encoding: str) -> str | None:
    """Return the href of the `<a>` element `link_html`, if its text is an action label."""
    link = _LINK_QUERY.extract(link_html, encoding)
    label = " ".join("".join(link.value("text")).split())
    href = link.value("href") or "#"
    if href[0] == "#" or not _ACTION_LABEL.fullmatch(label):
        return None
    # In a product list, an "Add to cart" button often only links to the product's page.
    return None if _ADD_TO_CART_LABEL.search(label) and not _ADD_TO_CART_HREF.search(href) else href


if __name__ == "__main__":
    from searchengine.system.child_process import serve_isolated_calls

    serve_isolated_calls(scan_page)
