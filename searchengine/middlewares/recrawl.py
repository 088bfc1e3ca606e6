"""Sends conditional requests, and uses the stored copy of a page that has not changed."""

import asyncio
import re
from collections.abc import Awaitable
from functools import cached_property

from scrapy import Request
from scrapy.http import HtmlResponse, Response

from searchengine.adapters import EndFetch, SessionComponent
from searchengine.crawl.fetch import STORED_COPY, Fetch, Rejected, SitemapParsed
from searchengine.extract.directives import select_display_directives
from searchengine.extract.html_directives import has_header_only_directives
from searchengine.extract.sitemaps import Sitemap
from searchengine.frontier.entry_extra import SitemapExtra
from searchengine.frontier.schedule import VisitHistory
from searchengine.frontier.worker.leases import FetchKind
from searchengine.store.catalog import PageRow

_CODING_SUFFIX = re.compile(r'(?<=[^"])-(?:gzip|br)"$')


class RecrawlMiddleware(SessionComponent):
    """Avoids downloading a stored page again.

    A page from an earlier visit is requested conditionally. A page that the current visit stored
    before a crash is not requested at all. In both cases the spider gets the stored copy as a
    response, and extracts its links as usual.
    """

    @cached_property
    def _is_conditional(self) -> bool:
        # Scrapy's HTTP cache would store a 304, and replay it to a crawl that has no stored copy.
        return not self.crawler.settings.getbool("HTTPCACHE_ENABLED")

    def process_request(self, request: Request) -> Awaitable[Response | None] | None:
        fetch = Fetch.for_request(request)
        is_revisit = fetch.lease.stored_page or fetch.lease.entry.history
        return self._prepare_revisit(fetch) if is_revisit else None

    async def _prepare_revisit(self, fetch: Fetch) -> Response | None:
        """Return the page if this visit has stored it, or else make the request conditional."""
        request = fetch.request
        lease = fetch.lease
        if stored_page := _get_stored_page(fetch):
            if stored_page.job == lease.get_visit_name(self.session.job_config.job_id):
                return await self._load_stored_copy(request, stored_page)
            # A 304 response cannot show that an X-Robots-Tag header was removed.
            has_directives = bool(select_display_directives(stored_page.directives.split()))
            if has_directives and await asyncio.to_thread(
                self._has_header_only_directives, stored_page
            ):
                return None
        # After an edit of the scope, a sitemap is read again for the entries that were rejected.
        is_repeat = isinstance(lease.extra, SitemapExtra) and lease.extra.is_repeat
        if self._is_conditional and not is_repeat and (stored_page or lease.entry.history):
            self._add_validators(
                request, stored_page or VisitHistory.from_json(lease.entry.history)
            )
        return None

    def _add_validators(self, request: Request, version: PageRow | VisitHistory) -> None:
        """Make ``request`` conditional on ``version``, unless the WARC archive lacks that one."""
        archiver = self.session.archiver
        if archiver and not archiver.has_version(request.url, version.etag, version.last_modified):
            return
        for name, value in (
            ("If-None-Match", _build_if_none_match(version.etag or "")),
            ("If-Modified-Since", version.last_modified),
        ):
            if value and value.isascii() and value.isprintable():
                request.headers[name] = value

    def _has_header_only_directives(self, stored_page: PageRow) -> bool:
        return has_header_only_directives(
            self.session.store.read_body(stored_page) or b"", stored_page.directives
        )

    def process_response(
        self, request: Request, response: Response
    ) -> Response | Awaitable[Response]:
        return self._handle_not_modified(request, response) if response.status == 304 else response

    async def _handle_not_modified(self, request: Request, response: Response) -> Response:
        fetch = Fetch.for_request(request)
        if stored_page := _get_stored_page(fetch):
            stored_copy = await self._load_stored_copy(request, stored_page)
            for name in ("ETag", "Last-Modified", "X-Robots-Tag", "Link"):
                if name in response.headers:
                    stored_copy.headers[name] = response.headers.getlist(name)
            return stored_copy
        # Only a sitemap or feed has validators and no stored page. It has no new entries.
        history = VisitHistory.from_json(fetch.lease.entry.history)
        if history.etag or history.last_modified:
            raise EndFetch(SitemapParsed(Sitemap([], [], 0, False)))
        return response

    async def _load_stored_copy(self, request: Request, stored_page: PageRow) -> Response:
        headers = {
            "Content-Type": "text/html; charset=utf-8",
            "ETag": stored_page.etag,
            "Last-Modified": stored_page.last_modified,
            "X-Robots-Tag": stored_page.directives.replace(" ", ", "),
        }
        body = await asyncio.to_thread(self.session.store.read_body, stored_page)
        if body is None:
            raise EndFetch(Rejected("removed"))
        return HtmlResponse(
            request.url,
            body=body,
            headers={
                name: value.encode("latin-1", "replace") for name, value in headers.items() if value
            },
            flags=[STORED_COPY],
        )


def _build_if_none_match(etag: str) -> str:
    """Return the entity tags that identify the stored version of a page.

    Apache's mod_deflate and mod_brotli append the coding to a tag, but compare requests with the
    tag without it. Both tags are sent. Omitting the header would leave only If-Modified-Since,
    which misses an edit within the same second, or a rollback to an older file.
    """
    uncompressed_etag = _CODING_SUFFIX.sub('"', etag)
    return etag if uncompressed_etag == etag else f"{etag}, {uncompressed_etag}"


def _get_stored_page(fetch: Fetch) -> PageRow | None:
    return fetch.lease.stored_page if fetch.expects_page and fetch.kind is FetchKind.PAGE else None
