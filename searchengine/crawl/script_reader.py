"""Reads the speculative URLs of pages that the crawl has already fetched."""

import asyncio
from collections.abc import AsyncIterator, Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, cast

from searchengine.crawl.fetch import Fetch, HtmlContent
from searchengine.crawl.page_parser import build_response_info
from searchengine.crawl.requeues import iter_stored_pages
from searchengine.errors import EXPECTED_ERRORS
from searchengine.extract.isolated_scan import needs_isolated_scan
from searchengine.extract.page import ParseOptions
from searchengine.extract.response_parser import ResponseInfo, parse_response
from searchengine.extract.scan import ParserPanicError
from searchengine.frontier.contract import Entry
from searchengine.frontier.speculation_state import ALL_PAGES
from searchengine.frontier.worker.leases import Host
from searchengine.frontier.worker.synchronizer import BackendThread
from searchengine.store.async_store import AsyncStore
from searchengine.urls.normalization import get_domain, get_host

if TYPE_CHECKING:
    from scrapy.http import TextResponse


@dataclass(eq=False)
class ScriptReader:
    _store: AsyncStore
    _backend: BackendThread
    _data_directory: Path
    _options: ParseOptions

    async def iter_pages(
        self, host: Host, page_keys: Collection[int]
    ) -> AsyncIterator[tuple[Entry, list[str] | None]]:
        """Yield the entry of each page in ``page_keys``, with the result of ``read_stored_page``.

        ``ALL_PAGES`` adds the pages of ``host`` that are stored on this machine.
        """
        remaining_keys = set(page_keys) - {ALL_PAGES}
        if ALL_PAGES in page_keys:
            async for entry, _ in iter_stored_pages(host, self._data_directory, self._backend):
                remaining_keys.discard(entry.key)
                yield entry, await self.read_stored_page(entry.url)
        for key in sorted(remaining_keys):
            if stored := await self._backend.call(lambda view, key: view.find_entry(key), key):
                yield stored.entry, await self.read_stored_page(stored.entry.url)

    async def read_stored_page(self, url: str) -> list[str] | None:
        """Return the speculative URLs of the page at ``url``, or None if it is not stored here."""
        return await asyncio.to_thread(self._parse_stored_page, url)

    def _parse_stored_page(self, url: str) -> list[str] | None:
        with suppress(*EXPECTED_ERRORS):
            row = self._store.get_stored_pages([url]).get(url)
            if row and (body := self._store.read_body(row)) and not needs_isolated_scan(body):
                domain = get_domain(get_host(url))
                info = ResponseInfo(url, domain, "utf-8", row.charset, [row.directives])
                with suppress(ParserPanicError):
                    return parse_response(body, info, self._options)[0].speculative_urls
        return None

    def read_response(self, fetch: Fetch) -> list[str]:
        """Return the speculative URLs in the response of ``fetch``, if that is an HTML page."""
        if isinstance(fetch.response, HtmlContent) and fetch.response.status == 200:
            response = cast("TextResponse", fetch.response)
            info = build_response_info(fetch, response)._replace(script_mode="all")
            with suppress(ParserPanicError):
                page, _ = parse_response(response.body, info, self._options, fetch.markup)
                return page.speculative_urls
        return []
