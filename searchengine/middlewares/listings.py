"""Extracts the URLs from sitemaps and feeds."""

import asyncio
import re
from collections.abc import Awaitable
from typing import Never

from scrapy import Request
from scrapy.http import HtmlResponse, Response

from searchengine.adapters import EndFetch, SessionComponent
from searchengine.crawl.fetch import Aborted, Fetch, SitemapParsed, get_header
from searchengine.extract import sitemaps, sniff
from searchengine.fetch.decompression import GZIP_MAGIC, decompress_body
from searchengine.frontier.worker.leases import FetchKind
from searchengine.reasons import FetchError, check_size

_SITEMAP_PATH = re.compile(r"/.*(?:sitemap|feed|rss|atom|\.(?:xml|txt|gz)$)", re.IGNORECASE)
_MAX_VALIDATOR_LENGTH = 200


class ListingsMiddleware(SessionComponent):
    """Ends the fetch of a sitemap or feed with its parsed entries. The spider does not get it."""

    def process_request(self, request: Request) -> None:
        fetch = Fetch.for_request(request)
        if fetch.kind is FetchKind.SITEMAP or is_seeded_sitemap(fetch):
            request.meta["download_maxsize"] = sitemaps.MAX_BYTES

    def process_response(
        self, request: Request, response: Response
    ) -> Response | Awaitable[Response]:
        if response.status != 200 or not self._is_sitemap(Fetch.for_request(request), response):
            return response
        return _end_with_sitemap(response)

    def _is_sitemap(self, fetch: Fetch, response: Response) -> bool:
        if fetch.kind is FetchKind.SITEMAP:
            return True
        if not (
            fetch.expects_page
            and (self.session.config.sitemaps_enabled or is_seeded_sitemap(fetch))
        ):
            return False
        has_sitemap_markup = sitemaps.looks_like_sitemap(response.body)
        if has_sitemap_markup or type(response) is HtmlResponse:
            return has_sitemap_markup
        if is_seeded_sitemap(fetch):
            return not sniff.looks_like_html(response.body)
        media_type = sniff.parse_media_type(get_header(response, "Content-Type"))
        return sniff.is_xml_type(media_type) and b"<html" not in response.body[:512].lower()


def is_seeded_sitemap(fetch: Fetch) -> bool:
    """Return whether ``fetch`` is a seed whose URL suggests a sitemap or feed, of any type."""
    entry = fetch.lease.entry
    # The offset skips the slashes after the scheme.
    return not entry.depth and fetch.expects_page and bool(_SITEMAP_PATH.search(entry.url, 8))


async def _end_with_sitemap(response: Response) -> Never:
    try:
        sitemap = await asyncio.to_thread(_parse_sitemap_response, response)
    except FetchError as error:
        raise EndFetch(Aborted(error.reason)) from None
    raise EndFetch(SitemapParsed(sitemap))


def _parse_sitemap_response(response: Response) -> sitemaps.Sitemap:
    body = response.body
    if body.startswith(GZIP_MAGIC):
        body = decompress_body(body, "gzip", sitemaps.MAX_BYTES)
        check_size(len(body), sitemaps.MAX_BYTES)
    sitemap = sitemaps.parse_sitemap(body, response.url, get_header(response, "Content-Type"))
    etag = get_header(response, "ETag")[:_MAX_VALIDATOR_LENGTH]
    last_modified = get_header(response, "Last-Modified")[:_MAX_VALIDATOR_LENGTH]
    return sitemap._replace(validators=(etag, last_modified))
