"""Finds a host's stored pages, and requeues the URLs that a reversed heuristic had skipped."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from searchengine.extract.page import ParsedPage
from searchengine.frontier.contract import Entry, FrontierView, Queue, StoredEntry, compute_url_key
from searchengine.frontier.worker.frontier import FrontierWorker
from searchengine.frontier.worker.leases import Host
from searchengine.frontier.worker.synchronizer import BackendThread
from searchengine.reasons import Cause
from searchengine.store.async_store import AsyncStore
from searchengine.store.catalog import PageRow
from searchengine.store.reader import Corpus
from searchengine.urls.traps import parse_query

_BATCH_SIZE = 500


async def iter_stored_pages(
    host: Host, data_directory: Path, backend: BackendThread
) -> AsyncIterator[tuple[Entry, PageRow]]:
    """Yield the frontier entry and catalog row of each stored page of `host` that is in the job.

    The catalog has an index by URL, whereas the frontier would have to scan every host's rows.
    """
    corpus = await asyncio.to_thread(Corpus, data_directory)
    with corpus:
        for origin in list(host.state.health.served_origins):
            pages = (page for page in corpus.iter_pages(origin + "/") if page.digest)
            while batch := await asyncio.to_thread(list, islice(pages, _BATCH_SIZE)):
                for pair in await backend.call(_find_entries, batch):
                    yield pair


def _find_entries(view: FrontierView, pages: Iterable[PageRow]) -> list[tuple[Entry, PageRow]]:
    pairs = ((view.find_entry(compute_url_key(page.url)), page) for page in pages)
    return [(stored.entry, page) for stored, page in pairs if stored]


@dataclass(eq=False)
class Requeuer:
    """Requeues the URLs of reinstated parameters and patterns.

    Each stays listed in its host's state until its URLs are queued, so a crash repeats the work.
    """

    _worker: FrontierWorker
    _store: AsyncStore
    _data_directory: Path
    _busy_hosts: set[Host] = field(default_factory=set)

    async def requeue_reinstated(self, host: Host) -> None:
        """Requeue the skipped URLs of every parameter and pattern that ``host`` has reinstated.

        Call it while a lease of ``host`` is open, so that the crawl does not finish meanwhile.
        """
        if host in self._busy_hosts:
            return
        self._busy_hosts.add(host)
        traps = host.state.traps
        while host.is_leased and traps.reinstated_parameters:
            await self._requeue_variants(host, traps.reinstated_parameters[0])
            del traps.reinstated_parameters[0]
        while host.is_leased and traps.reinstated_patterns:
            await self._requeue_matching(
                host, "refused", lambda stored: stored.reason.target == traps.reinstated_patterns[0]
            )
            del traps.reinstated_patterns[0]
        self._busy_hosts.remove(host)
        self._worker.frontier.save_host(host)

    async def _requeue_variants(self, host: Host, name: str) -> None:
        """Queue the URLs with the parameter ``name``. Most have no row, and are only in links."""

        def has_parameter(url: str) -> bool:
            return name in parse_query(url.partition("?")[2])

        await self._requeue_matching(host, "copy", lambda stored: has_parameter(stored.entry.url))
        pages = iter_stored_pages(host, self._data_directory, self._worker.backend)
        async for entry, row in pages:
            links = await asyncio.to_thread(self._store.read_links, row.doc_id)
            self._worker.links.add_page(entry, ParsedPage(links=[*filter(has_parameter, links)]))
            await self._worker.synchronizer.wait_for_capacity()

    async def _requeue_matching(
        self, host: Host, cause: Cause, accept: Callable[[StoredEntry], bool]
    ) -> None:
        """Requeue the finished URLs of ``host`` that have this ``cause`` and pass ``accept``."""
        await self._worker.synchronizer.commit_if_available()
        async for batch in self._worker.backend.iter_entry_batches(
            Queue.DONE, host=host.name, cause=cause
        ):
            for stored in filter(accept, batch):
                # This excludes control requests, whose keys are not those of their URLs.
                if stored.entry.key == compute_url_key(stored.entry.url):
                    self._worker.links.requeue_entry(stored.entry)
