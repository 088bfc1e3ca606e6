"""Parsing of sitemaps and feeds, including malformed ones."""

import pytest

from searchengine.extract import sitemaps
from searchengine.extract.sitemaps import parse_sitemap


def parse_paths(xml):
    body = xml if isinstance(xml, bytes) else xml.encode()
    return [url.removeprefix("http://h") for url in parse_sitemap(body, "http://h/").pages]


@pytest.mark.parametrize(
    "loc", ["/a?b=1&amp;c=2", "/a?b=1&c=2", "/a?b=1&#38;c=2", "<![CDATA[/a?b=1&c=2]]>"]
)
def test_ampersand_is_decoded_in_every_notation(loc):
    assert parse_paths(f"<urlset><url><loc>{loc}</loc></url></urlset>") == ["/a?b=1&c=2"]


def test_ampersand_in_atom_link_is_decoded():
    assert parse_paths('<feed><entry><link href="/a?b&amp;c"/></entry></feed>') == ["/a?b&c"]


def test_markup_inside_an_entity_is_never_parsed():
    dtd = '<!DOCTYPE x [<!ENTITY e "x><url><loc>/in&e;</loa">]>'
    entries = "<url><loc>/a&e;</loc></url><url><loc>/b</loc></url>"
    assert parse_paths(f"{dtd}<urlset>{entries}</urlset>") == ["/a", "/b"]


def test_gbk_feed_is_decoded_and_sitemap_images_are_ignored():
    feed = '<?xml version="1.0" encoding="gb2312"?><rss><item><link>/新</link></item></rss>'
    assert parse_paths(feed.encode("gbk")) == ["/%E6%96%B0"]
    image = "<i:image><i:loc>/photo</i:loc></i:image>"
    assert parse_paths(f'<urlset xmlns:i="i"><url>{image}<loc>/a</loc></url></urlset>') == ["/a"]


def test_entries_past_the_limit_are_truncated(monkeypatch):
    monkeypatch.setattr(sitemaps, "MAX_URLS", 100)
    body = b"<urlset>" + b"<url><loc>/a</loc></url>" * (sitemaps.MAX_URLS + 1)
    sitemap = parse_sitemap(body, "http://h/")
    assert (len(sitemap.pages), sitemap.is_truncated) == (sitemaps.MAX_URLS, True)


@pytest.mark.parametrize(
    "malformed_xml", ["&nbsp;", "<br>", "<p>a<p>b", "a < b & c", "\x08", "</b>", "<!-- <item> -->"]
)
def test_malformed_item_content_loses_no_url(malformed_xml):
    item = f"<item><description>{malformed_xml}</description><link>/?cat=1&amp;id=2</link></item>"
    assert parse_paths(f"<rss><channel>{item * 300}</channel></rss>") == ["/?cat=1&id=2"] * 300


@pytest.mark.parametrize(
    "xml",
    [
        "<rss><item><m:image><m:url>/photo</m:url></m:image><link>/d/a</link></item></rss>",
        "<rss><image><url>/logo</url></image><item><guid>http://h/d/a</guid></item></rss>",
        "<rss><item><guid>http://h/?p=1</guid><link> /d/a </link></item></rss>",
        '<rss><item><guid isPermaLink="false">http://h/1</guid></item><item><link>/d/a</link></item>',
        "<rss><item><title><![CDATA[<link>/x</link>]]></title><link>/d/a</link></item></rss>",
        '<feed xml:base="/d/"><entry><link rel="self" href="/x"/><link href="a"/></entry></feed>',
        "<feed><entry xml:base='/d/'><source><link href='/x'/></source><link href='a'/></entry>",
        "<s:urlset><s:url><s:loc>/d/a</s:loc></s:url></s:urlset>",
        "<rdf:RDF><channel><link>/</link></channel><item><link>/d/a</link></item></rdf:RDF>",
    ],
)
def test_entry_url_is_parsed_in_each_feed_dialect(xml):
    assert parse_paths(xml) == ["/d/a"]


def test_index_entry_without_loc_element_is_parsed():
    body = b"<sitemapindex><sitemap> http://h/a.xml </sitemap></sitemapindex>"
    assert parse_sitemap(body, "http://h/").sitemaps == ["http://h/a.xml"]


@pytest.mark.timeout(20)
@pytest.mark.parametrize(
    "fragment", ["<![CDATA[", "<!--", "<item ", "<link a='", "&", "<item><link>]"]
)
def test_repeated_unclosed_markup_is_parsed_in_linear_time(fragment):
    assert set(parse_paths("<rss>" + fragment * 200_000)) <= {"/]"}
