"""Builds a page's title, links and robots directives from a scan.

The crawl, recovery and the indexer all use this module, so they agree on a page's links.
"""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Literal

from searchengine import defaults
from searchengine.extract.app_shell import RENDERED_META_NAME
from searchengine.extract.directives import parse_directives
from searchengine.extract.scan import ScanResult
from searchengine.urls.actions import is_article
from searchengine.urls.normalization import WEB_SCHEMES, append_hash_route, get_host, resolve_hrefs
from searchengine.urls.rules import Rule

_MAX_FEEDS = 16
_MAX_ANCHOR_TEXT_LENGTH = 300
_REFRESH_HEADER = re.compile(
    r"""\s*[\d.]+\s*[;,\s]\s*(?:url\s*=\s*)?(?:'([^']*)|"([^"]*)|(.+))""", re.I
)


def parse_refresh_header(header: str) -> str | None:
    match = _REFRESH_HEADER.match(header)
    return match[match.lastindex or 0].strip() if match else None


def get_product_token(user_agent: str) -> str:
    """Return the lower-case crawler name in `user_agent`, which may imitate a browser's."""
    match = re.search(r"compatible; *([\w-]+)", user_agent) or re.search(r"([\w-]+)", user_agent)
    return match[1].lower() if match else "*"


@dataclass(frozen=True, kw_only=True)
class ParseOptions:
    product_token: str = get_product_token(defaults.USER_AGENT)
    max_links: int = defaults.MAX_LINKS_PER_PAGE
    follow_meta_refresh: bool = True
    include_anchor_text: bool = False
    follow_action_links: bool = False
    # The hosts on which noindex and nofollow are ignored.
    owned_hosts: frozenset[str] = frozenset()


@dataclass(slots=True)
class ParsedPage:
    """The data that a crawl takes from a page. All URLs are absolute and normalized."""

    title: str = ""
    # The distinct links to follow, in document order.
    links: list[str] = field(default_factory=list)
    feeds: list[str] = field(default_factory=list)
    # Links with side effects, and links under nofollow. Both are excluded from `links`.
    action_links: list[str] = field(default_factory=list)
    nofollow_links: list[str] = field(default_factory=list)
    # URLs that occur only in scripts.
    speculative_urls: list[str] = field(default_factory=list)
    # The number of characters in the collected scripts, and whether any were left unsearched.
    script_size: int = 0
    has_unread_scripts: bool = False
    # Whether the page has no content until its scripts have run.
    is_app_shell: bool = False
    canonical: str | None = None
    directives: set[str] = field(default_factory=set)
    # The anchor text for each target URL.
    anchor_texts: dict[str, str] = field(default_factory=dict)
    # The number of links that each rule rejected.
    rejection_counts: dict[Rule, int] = field(default_factory=dict)


def build_parsed_page(
    scan_result: ScanResult,
    charset: str,
    options: ParseOptions,
    robots_headers: Iterable[str] = (),
    *,
    host: str = "",
) -> ParsedPage:
    """Resolve the links in `scan_result`, and apply the page's robots directives to them.

    `charset` is the page's original encoding, in which a browser would encode query strings.
    `robots_headers` are X-Robots-Tag values, and `host` is looked up in `options.owned_hosts`.
    """
    directives = parse_directives(scan_result.meta_tags, robots_headers, options.product_token)
    page = ParsedPage(scan_result.title, directives=directives)
    base_url = scan_result.base_url
    if host in options.owned_hosts:
        page.directives -= {"noindex", "nofollow"}
        scan_result = scan_result._replace(nofollow_hrefs=[])
    if scan_result.canonical_href:
        page.canonical = resolve_hrefs([scan_result.canonical_href], base_url, charset)[0] or None
    _add_links(page, scan_result, charset, options)
    if "nofollow" in page.directives:
        nofollow_links = page.nofollow_links + page.links
        return replace(
            page,
            links=[],
            action_links=[],
            nofollow_links=nofollow_links,
            rejection_counts={"nofollow": len(nofollow_links)},
        )
    if scan_result.feed_hrefs:
        feed_urls = resolve_hrefs(scan_result.feed_hrefs[:_MAX_FEEDS], base_url, charset)
        page.feeds = [*filter(None, feed_urls)]
    if scan_result.anchors:
        _add_anchor_texts(page, scan_result, charset, options.max_links)
    return page


def _add_links(
    page: ParsedPage, scan_result: ScanResult, charset: str, options: ParseOptions
) -> None:
    resolve = partial(resolve_hrefs, base_url=scan_result.base_url, charset=charset)
    hrefs = scan_result.hrefs
    if scan_result.refresh_url and options.follow_meta_refresh:
        hrefs = [*hrefs, scan_result.refresh_url]
    if scan_result.nofollow_hrefs:
        hrefs = _remove_nofollow_hrefs(hrefs, scan_result.nofollow_hrefs)
        page.rejection_counts["nofollow"] = len(scan_result.nofollow_hrefs)
        page.nofollow_links = resolve(scan_result.nofollow_hrefs[: options.max_links])
    hrefs = list(dict.fromkeys(hrefs))
    if len(hrefs) > options.max_links:
        page.rejection_counts["links_per_page"] = len(hrefs) - options.max_links
        del hrefs[options.max_links :]
    resolved_urls = resolve(hrefs)
    if (RENDERED_META_NAME, "") in scan_result.meta_tags:
        resolved_urls = [*map(append_hash_route, resolved_urls, hrefs)]
    page.links = list(dict.fromkeys(resolved_urls))
    if "" in page.links:
        page.links.remove("")
        page.rejection_counts["invalid"] = resolved_urls.count("")
    has_action_links = scan_result.unsafe_method_hrefs or scan_result.action_label_hrefs
    if has_action_links and not options.follow_action_links:
        action_urls = set(resolve([*scan_result.unsafe_method_hrefs])).union(
            url
            for url in resolve([*scan_result.action_label_hrefs])
            if url.startswith(WEB_SCHEMES) and not is_article(url)
        )
        # A link to the page itself is a button that a script handles.
        mark_action_links(page, action_urls.difference(resolve(["#"])))


def _remove_nofollow_hrefs(hrefs: list[str], nofollow_hrefs: list[str]) -> list[str]:
    """Return the distinct `hrefs` that occur at least once without `rel=nofollow`."""
    # Subtracting the counters would loop over all of `hrefs` in Python.
    href_counts = Counter(hrefs)
    for href, nofollow_count in Counter(nofollow_hrefs).items():
        if href_counts[href] <= nofollow_count:
            href_counts.pop(href, None)
    return list(href_counts)


def mark_action_links(page: ParsedPage, action_urls: set[str]) -> None:
    page.action_links += [url for url in page.links if url in action_urls]
    page.links = [url for url in page.links if url not in action_urls]


def _add_anchor_texts(
    page: ParsedPage, scan_result: ScanResult, charset: str, max_links: int
) -> None:
    anchors = [*dict.fromkeys((href, text) for href, text in scan_result.anchors if text)]
    urls = resolve_hrefs([href for href, _ in anchors[:max_links]], scan_result.base_url, charset)
    for url, (_, text) in zip(urls, anchors, strict=False):
        page.anchor_texts[url] = f"{page.anchor_texts.get(url, '')} {text}"[
            :_MAX_ANCHOR_TEXT_LENGTH
        ]


def classify_link(url: str, page_url: str) -> Literal["internal", "external", "other"]:
    if not url.startswith(WEB_SCHEMES):
        return "other"
    return "internal" if get_host(url) == get_host(page_url) else "external"
