"""The item pipeline that writes the corpus."""

from functools import partial
from typing import Any

from scrapy.exceptions import DropItem
from scrapy.http import TextResponse

from searchengine.adapters import SessionComponent
from searchengine.extract.app_shell import RENDERED_META_NAME
from searchengine.items import PageItem
from searchengine.store.records import is_utf8
from searchengine.store.writer import PageWrite
from searchengine.urls.normalization import append_hash_route, normalize_url, resolve_absolute_url

_RENDERED_TAG = f'<meta name="{RENDERED_META_NAME}"'


class StorePipeline(SessionComponent):
    """Stores each PageItem, and passes it on to the next pipeline once its record is durable."""

    async def process_item(self, item: Any) -> Any:
        return await self.store_item(item) if isinstance(item, PageItem) else item

    async def store_item(
        self, item: PageItem, raw_response: TextResponse | None = None
    ) -> PageItem:
        """Store ``item``, and set its ``doc_id`` and ``result``. Raises DropItem if not stored.

        With ``raw_response``, its body is stored in place of ``item.html``, which is then empty.
        """
        # For an invalid URL, the fast path returns nothing and normalize_url raises the error.
        url = resolve_absolute_url(item.url) or normalize_url(item.url)
        if "#" in item.url and _RENDERED_TAG in item.html:
            url = append_hash_route(url, item.url)
        # The link filter middleware checked only the response from which the page was rendered.
        removed_pages = self.session.removed_pages
        is_unchecked = removed_pages.is_relevant(url) and _RENDERED_TAG in item.html
        if is_unchecked and await removed_pages.must_discard(url, item.html):
            raise DropItem("it has the text of a removed document", log_level="DEBUG")
        write_result = await self.session.recorder.store_page(
            url, partial(_build_page_write, url, item, raw_response)
        )
        if write_result is None:
            raise DropItem("the store has failed", log_level="DEBUG")
        item.doc_id = write_result.doc_id
        item.result = write_result.outcome
        if write_result.outcome == "removed":
            raise DropItem("it was removed from the corpus", log_level="DEBUG")
        return item


def _build_page_write(url: str, item: PageItem, raw_response: TextResponse | None) -> PageWrite:
    html: str | bytes = item.html
    if raw_response:
        html = raw_response.body if is_utf8(raw_response.body) else raw_response.text
    write = PageWrite.from_html(url, html, item.links)
    write.fetched_at = item.fetched
    write.charset = item.charset
    write.canonical = item.canonical
    write.etag = item.etag
    write.last_modified = item.modified
    write.directives = item.directives
    return write
