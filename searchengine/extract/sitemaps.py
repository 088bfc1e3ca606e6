"""Parses the URLs out of sitemaps and RSS and Atom feeds, including malformed ones."""

import html
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from html.entities import html5
from itertools import islice
from typing import NamedTuple

from w3lib.encoding import html_to_unicode

from searchengine.urls.normalization import WEB_SCHEMES, resolve_href, resolve_url

MAX_BYTES = 50 << 20
MAX_URLS = 100_000

_ROOT = re.compile(r"<(\w{1,30}:|)(urlset|sitemapindex|rss|feed|RDF)[\s>]")
_PROLOG = re.compile(rb"(?:\xef\xbb\xbf)?(?:\s|<\?[^>]*+>|<!--[^>]*+>)*+" + _ROOT.pattern.encode())
_CDATA = r"<!\[CDATA\[(?:[^\]]++|\](?!\]>))*+(?:\]\]>|\Z)"
# A relevant tag and the text after it. Comments and other CDATA sections match so as to be skipped.
_TAG = re.compile(
    r"<(?P<end>/?)(?P<prefix>[\w.-]{1,30}:|)"
    r"(?P<name>url|sitemap|item|entry|loc|link|guid|source|urlset|sitemapindex|rss|feed|channel"
    r"|lastmod|updated)"
    rf"(?P<attributes>[\s/][^<>]*+|)>(?P<text>(?:[^<]++|{_CDATA})*+)|{_CDATA}|<!--.*?(?:-->|\Z)",
    re.DOTALL,
)
_ATTRIBUTE = re.compile(r"""\s([\w:]++)\s*=\s*(?:"([^"]*)"|'([^']*)')""")
_CDATA_OR_ENTITY = re.compile(rf"({_CDATA})|&#?\w{{1,30}};")
_SITEMAP_ENTRY_TAGS = {"urlset": ("url", "sitemap"), "sitemapindex": ("sitemap", "url")}
_NEWS_NAMESPACE = "sitemap-news"

# An ordered set of the href and base URL of a sitemap's `<xhtml:link rel="alternate">` elements.
_Alternates = dict[tuple[str, str], None]


class Sitemap(NamedTuple):
    pages: list[str]
    sitemaps: list[str]
    # The number of entries that are not valid URLs.
    invalid_count: int
    # Whether it has more than MAX_URLS entries or alternate links.
    is_truncated: bool
    # Whether it is a feed or a news sitemap.
    is_feed: bool = False
    # The unparsed `lastmod` or `updated` value for each URL that has one.
    lastmods: Mapping[str, str] = {}
    # The response's ETag and Last-Modified. Empty if it is unchanged since the last visit.
    validators: tuple[str, str] | tuple[()] = ()


@dataclass(slots=True, eq=False)
class _Entry:
    """An entry of a sitemap or feed, which is filled in as its tags are read."""

    base_url: str
    is_sitemap: bool = False
    # The href of its first link element. Until there is one, its permalink or its bare text.
    href: str = ""
    has_link: bool = False
    lastmod: str = ""
    # Whether the parser is inside a `<source>` element, which describes another feed.
    is_in_source: bool = False

    def read_tag(self, name: str, attribute_text: str, content: str, *, is_end_tag: bool) -> None:
        if name == "source":
            self.is_in_source = not (is_end_tag or attribute_text.endswith("/"))
        if is_end_tag or self.is_in_source:
            return
        if name in ("lastmod", "updated"):
            self.lastmod = _decode_text(content)[:40]
        elif not self.has_link:
            attributes = _parse_attributes(attribute_text)
            if name in ("loc", "link") and attributes.get("rel", "alternate") == "alternate":
                if href := attributes.get("href") or _decode_text(content):
                    self.href = href
                    self.base_url = _apply_xml_base(self.base_url, attribute_text)
                    self.has_link = True
            elif name == "guid" and attributes.get("isPermaLink", "true").lower() == "true":
                self.href = _parse_bare_url(content) or self.href


def looks_like_sitemap(body: bytes) -> bool:
    return bool(_PROLOG.match(body, 0, 2048))


def parse_sitemap(body: bytes, base_url: str, content_type: str = "") -> Sitemap:
    """Parse the XML sitemap, text sitemap or feed `body`, resolving links against `base_url`."""
    # The padding prevents a panic in charset detection; see `scan.panic_guard`.
    text = html_to_unicode(content_type, body + b"  ")[1].lstrip()
    root = _ROOT.search(text)
    alternates: _Alternates = {}
    is_xml = text.startswith("<")
    entries = (
        _iter_xml_entries(root, base_url, alternates)
        if is_xml
        else _iter_text_entries(text, base_url)
    )
    resolved_entries = [
        (resolve_href(entry.href, entry.base_url), entry) for entry in islice(entries, MAX_URLS)
    ]
    is_truncated = next(entries, None) is not None or len(alternates) > MAX_URLS
    alternate_urls = [resolve_href(href, base) for href, base in islice(alternates, MAX_URLS)]
    pages = [url for url, entry in resolved_entries if url and not entry.is_sitemap]
    if alternate_urls:
        excluded_urls = {"", *pages}
        pages += (url for url in dict.fromkeys(alternate_urls) if url not in excluded_urls)
    is_feed = root is not None and (
        root[2] not in _SITEMAP_ENTRY_TAGS
        or _NEWS_NAMESPACE in text[root.end() : root.end() + 2000]
    )
    return Sitemap(
        pages=pages,
        sitemaps=[url for url, entry in resolved_entries if url and entry.is_sitemap],
        invalid_count=sum(not url for url, _ in resolved_entries) + alternate_urls.count(""),
        is_truncated=is_truncated,
        is_feed=is_feed,
        lastmods={url: entry.lastmod for url, entry in resolved_entries if url and entry.lastmod},
    )


def _iter_text_entries(text: str, base_url: str) -> Iterator[_Entry]:
    lines = (match[0].strip() for match in re.finditer(r"[^\r\n]+", text))
    return (_Entry(base_url, href=line) for line in lines if line.lower().startswith(WEB_SCHEMES))


def _iter_xml_entries(
    root: re.Match[str] | None, base_url: str, alternates: _Alternates
) -> Iterator[_Entry]:
    """Yield the entries that follow the `root` tag. Add a sitemap's alternates to `alternates`.

    Nesting is not tracked, so a syntax error in one entry cannot affect another. No DTD is read.
    """
    if not root:
        return
    root_prefix, root_name = root.groups()
    entry_tags = _SITEMAP_ENTRY_TAGS.get(root_name, ("item", "entry"))
    entry: _Entry | None = None
    for tag in _TAG.finditer(root.string, root.start()):
        slash, prefix, name, attribute_text, content = tag.groups()
        is_href_link = name == "link" and "href" in attribute_text
        if name in entry_tags and prefix in ("", root_prefix):
            if entry and entry.href:
                yield entry
            entry_base_url = _apply_xml_base(base_url, attribute_text)
            href = _parse_bare_url(content)
            entry = None if slash else _Entry(entry_base_url, name == "sitemap", href)
        elif is_href_link and root_name in _SITEMAP_ENTRY_TAGS:
            link = _parse_attributes(attribute_text)
            is_alternate = "alternate" in link.get("rel", "alternate").lower().split()
            if is_alternate and link.get("href") and len(alternates) <= MAX_URLS:
                alternates[link["href"], _apply_xml_base(base_url, attribute_text)] = None
        elif entry and (prefix in ("", root_prefix) or is_href_link):
            entry.read_tag(name, attribute_text, content, is_end_tag=bool(slash))
        elif name in (root_name, "channel") and not slash:
            base_url = _apply_xml_base(base_url, attribute_text)


def _parse_attributes(text: str) -> dict[str, str]:
    return {
        name: _decode_text(double_quoted or single_quoted)
        for name, double_quoted, single_quoted in (_ATTRIBUTE.findall(text) if text else ())
    }


def _parse_bare_url(content: str) -> str:
    """Return the decoded `content` if it is an absolute HTTP(S) URL, or else an empty string."""
    text = _decode_text(content)
    return text if text.lower().startswith(WEB_SCHEMES) else ""


def _apply_xml_base(base_url: str, attribute_text: str) -> str:
    if "xml:base" in attribute_text:
        with suppress(ValueError):
            return resolve_url(_parse_attributes(attribute_text).get("xml:base", ""), base_url)
    return base_url


def _decode_text(text: str) -> str:
    """Decode the CDATA sections and entities in `text`, and strip it.

    A bare `&` is preserved. An entity that HTML does not define is removed.
    """

    def decode_match(match: re.Match[str]) -> str:
        if match[1]:
            return match[1].removeprefix("<![CDATA[").removesuffix("]]>")
        return html.unescape(match[0]) if match[0][1] == "#" else html5.get(match[0][1:], "")

    return (
        _CDATA_OR_ENTITY.sub(decode_match, text) if "&" in text or "<" in text else text
    ).strip()
