"""Passes each fetched page to the RemovalTracker, before it reaches the archive or the corpus."""

import asyncio
from collections.abc import Callable
from pathlib import Path

from searchengine.fetch.transfer import Transfer
from searchengine.store.records import escape_end_marks
from searchengine.store.removals import Blocklist, RemovalDatabase
from searchengine.store.takedown import RemovalTracker
from searchengine.urls.normalization import get_domain, get_host, normalize_url


class RemovedPageFilter:
    """The event loop's interface to a RemovalTracker.

    ``get_blocklist`` returns a recent snapshot of the removal rules.
    """

    def __init__(
        self,
        data_dir: Path,
        job_id: str,
        get_blocklist: Callable[[], Blocklist],
        decode_body: Callable[[Transfer], str],
    ) -> None:
        self._tracker = RemovalTracker(data_dir, job_id)
        self._get_blocklist = get_blocklist
        self._decode_body = decode_body
        self._database = RemovalDatabase(data_dir, mask_hidden=True)
        self._has_hidden_pages = self._database.has_hidden_pages()

    def is_relevant(self, url: str) -> bool:
        """Return whether ``url`` is hidden, or shares its domain with a removed URL."""
        return self._shares_removed_domain(url) or self._is_hidden(url)

    def _shares_removed_domain(self, url: str) -> bool:
        domains = self._get_blocklist().removed_domains
        return bool(domains) and get_domain(get_host(url)) in domains

    def _is_hidden(self, url: str) -> bool:
        return self._has_hidden_pages and self._database.get_blocklist().is_hidden(url)

    async def must_discard(self, url: str, html: str) -> bool:
        """Record that ``url`` serves ``html``, and return whether the caller must discard it.

        That is so for a removed document that the corpus writer would not recognize.
        """
        if self._is_hidden(url):
            await asyncio.to_thread(self._tracker.reveal_page, url)
        if not self._shares_removed_domain(url):
            return False
        match = await asyncio.to_thread(self._tracker.match_page, url, _encode_page(html))
        return match == "text"

    async def is_removed_transfer(self, transfer: Transfer) -> bool:
        """Return whether the response in ``transfer`` is a removed document."""
        if not (self._get_blocklist().removed_domains and 200 <= transfer.status < 300):
            return False
        url = normalize_url(transfer.url)
        if not self._shares_removed_domain(url):
            return False
        match = await asyncio.to_thread(
            lambda: self._tracker.match_page(url, _encode_page(self._decode_body(transfer)))
        )
        return match is not None

    def close(self) -> None:
        self._tracker.close()
        self._database.close()


def _encode_page(html: str) -> bytes:
    """Return ``html`` as the corpus stores it."""
    return escape_end_marks(html.encode(errors="replace"))
