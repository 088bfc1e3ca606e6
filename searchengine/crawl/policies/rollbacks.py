"""Undoes the writes that another policy accepted and later found to be wrong."""

import time
from dataclasses import dataclass, field

from searchengine.crawl.fetch import Completion, Fetch, Outcome
from searchengine.crawl.policies.chain import Policy
from searchengine.frontier.worker.frontier import FrontierWorker
from searchengine.frontier.worker.leases import Host
from searchengine.store.async_store import AsyncStore
from searchengine.store.catalog import PageRow


@dataclass(eq=False)
class RollbackPolicy(Policy):
    """Restores the catalog rows in ``HostState.rollbacks``, and requeues their URLs.

    It must be last in the chain: the lease has to finish with no await after the requeue.
    """

    _worker: FrontierWorker
    _store: AsyncStore
    # URLs whose write, or whose rollback, may not have reached the store yet.
    _busy_urls: set[str] = field(default_factory=set)

    def after_response(self, fetch: Fetch, outcome: Outcome) -> Outcome:
        if fetch.lease.is_scheduled:
            self._busy_urls.add(fetch.lease.entry.url)
        return outcome

    async def before_commit(self, fetch: Fetch, completion: Completion) -> None:
        lease = fetch.lease
        if lease.is_scheduled:
            self._busy_urls.discard(lease.entry.url)
        if lease.host.state.rollbacks.pending_rows:
            await self._roll_back(lease.host)

    async def _roll_back(self, host: Host) -> None:
        state = host.state
        pending_rows = state.rollbacks.pending_rows
        rows = {url: row for url, row in pending_rows.items() if url not in self._busy_urls}
        if not (rows and host.is_leased):
            return
        self._busy_urls |= rows.keys()
        # The list is made durable first, or a crash after the rollback would leave the URLs done.
        await self._worker.synchronizer.commit_if_available()
        await self._store.restore_pages(
            [PageRow(*row) if row else _make_empty_row(url) for url, row in rows.items()]
        )
        self._busy_urls -= rows.keys()
        if self._store.failure:
            return
        for url in rows:
            del pending_rows[url]
            self._worker.links.requeue_entry(self._worker.links.make_entry(url))
        if state.health.check_url in rows:
            state.health.check_url = state.challenges.reference_url
        self._worker.frontier.save_host(host)


def _make_empty_row(url: str) -> PageRow:
    """Return the catalog row of a ``url`` that has no page."""
    now = time.time()
    return PageRow(url, None, 0, "", now, now, 0, None, None, "utf-8", "")
