"""Schedules speculative URLs, which only a page's scripts name.

They wait in their host's pool, and get a frontier row only when they are about to be requested. A
*batch* is a frontier entry that sends no request. When its host has nothing else to do, it adds its
contents to the pool and starts a *round*, which queues the best URLs that the host can afford.
"""

import asyncio
from collections import Counter
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from itertools import batched
from typing import Any

from searchengine.crawl.fetch import (
    Aborted,
    Completion,
    Duplicate,
    Failed,
    Fetch,
    Outcome,
    Redirected,
    Responded,
)
from searchengine.crawl.policies.chain import Policy
from searchengine.crawl.script_reader import ScriptReader
from searchengine.extract.page import ParsedPage
from searchengine.frontier.contract import Entry, Queue, compute_url_key
from searchengine.frontier.entry_extra import Batch, PageExtra, SpeculativeUrls
from searchengine.frontier.speculation_state import (
    ALL_PAGES,
    MAX_UNREAD_PAGES,
    MIN_LIST_SIZE,
    compute_url_shape,
)
from searchengine.frontier.worker.dispatcher import Interception
from searchengine.frontier.worker.frontier import FrontierWorker
from searchengine.frontier.worker.leases import Lease
from searchengine.reasons import Reason
from searchengine.store.async_store import AsyncStore
from searchengine.urls.normalization import get_host

# These exceed any depth, and are less than a step of priority.
_SPECULATIVE_RANK = 1e5
_BATCH_RANK = 2e5
_ROUND_RANK = 3e5
_ROUND_SIZE = 16
# The shape of the URLs that are on other hosts.
_OTHER_HOSTS = "//"


@dataclass(eq=False)
class SpeculationPolicy(Policy):
    """Fills each host's pool from its pages, and runs its rounds.

    ``max_waiting`` is the frontier's capacity, or 0 if it has none. ``has_credentials`` returns
    whether a URL would be sent with credentials. ``start_task`` runs a coroutine in the background.
    """

    _worker: FrontierWorker
    _store: AsyncStore
    _reader: ScriptReader
    initial_attempts: int
    max_waiting: int
    has_credentials: Callable[[str], bool]
    start_task: Callable[[Coroutine[Any, Any, None]], object]
    _round_size: int = field(default=_ROUND_SIZE, init=False)

    def after_poll(self, counters: Counter[str]) -> None:
        # Speculative entries are never evicted, so they must not fill a bounded frontier.
        self._round_size = 1 if 0 < self.max_waiting < 2 * counters["waiting"] else _ROUND_SIZE

    def before_request(self, lease: Lease) -> Interception:
        """Process a batch, unless it or a speculative URL must wait for better entries."""
        host = lease.host
        extra = lease.page_extra
        if extra.is_rescan:
            lease.stored_page = None  # The page must be downloaded, and is not stored again.
        if not (extra.is_speculative or extra.is_batch):
            return None
        awaits_pages = extra.is_batch and host.open_count > 0
        is_ranked_last = lease.entry.rank > _SPECULATIVE_RANK / 2 and lease in host.buffer
        if is_ranked_last and (host.has_new_entries or awaits_pages):
            host.has_new_entries &= len(host.buffer) > 1
            host.is_exhausted = awaits_pages
            self._worker.hosts.record_transition(lease, Queue.WAITING, Reason())
        elif extra.is_batch:
            host.open_count += 1
            self.start_task(self._process_batch(lease))
        elif host.state.login.is_signed_in and not lease.stored_page:
            self._worker.links.count_rejection("guess")
            self._worker.hosts.record_transition(lease, Queue.DONE, Reason("refused", rule="guess"))
        else:
            return None
        return "skipped"

    def after_response(self, fetch: Fetch, outcome: Outcome) -> Outcome:
        """Keep the response to a rescan from being stored or followed a second time."""
        if fetch.lease.page_extra.is_rescan and isinstance(outcome, Responded | Redirected):
            fetch.lease.pattern = ""  # It says nothing about traps.
            return Duplicate()
        return outcome

    def filter_links(self, lease: Lease, page: ParsedPage) -> ParsedPage:
        if lease.page_extra.is_speculative and self._worker.links.filter_new_urls(page.links):
            lease.host.has_new_entries = True
        return page

    async def before_commit(self, fetch: Fetch, completion: Completion) -> None:
        lease = fetch.lease
        host = lease.host
        state = host.state.speculation
        if not (completion.is_accepted and host.is_leased):
            return
        if completion.followed_redirect or not lease.page_extra.is_speculative:
            host.has_new_entries = True
        if lease.page_extra.is_speculative:
            self._record_result(fetch, completion)
        elif fetch.is_stored:
            state.record_linked_page(lease.entry.url, is_revisit=bool(lease.entry.history))
        if completion.followed_page:
            await self._add_page(lease, completion.followed_page)
        elif lease.page_extra.is_rescan:
            page = lease.entry._replace(key=lease.entry.parent_key)
            await self._add_page_urls(lease, page, self._reader.read_response(fetch))
        if not host.has_queued_round and state.find_best_shape():
            self._queue_round(lease)

    def _record_result(self, fetch: Fetch, completion: Completion) -> None:
        """Reward a hit, excuse a miss, and have the unread pages read if that is now worthwhile."""
        lease = fetch.lease
        state = lease.host.state.speculation
        reason = completion.reason
        has_spare_attempts = state.count_attempts(self.initial_attempts) > 0
        should_read = has_spare_attempts and not state.find_best_shape()
        is_page = reason.cause in ("stored", "dropped", "listing") or reason.rule == "noindex"
        if is_page or lease.stored_page:
            # The target of a redirect counts for the URL that the script named.
            visited_urls = lease.chain.visited_urls if lease.chain else []
            shape = compute_url_shape(visited_urls[0] if visited_urls else lease.entry.url)
            should_read |= shape not in state.productive_shapes
            state.record_hit(shape)
        elif (
            fetch.transfer
            and completion.queue == Queue.ERROR
            and isinstance(completion.outcome, Responded | Aborted | Failed)
            and reason.cause not in ("challenge", "not rendered", "signed out")
        ):
            completion.queue = Queue.DONE
            completion.reason = Reason.from_detail("wrong guess", reason)
        if should_read:
            self._queue_unread_pages(lease)
        self._worker.frontier.save_host(lease.host)

    async def _add_page(self, lease: Lease, page: ParsedPage) -> None:
        """Take the speculative URLs of ``page``, and account for the reading of its scripts."""
        host = lease.host
        state = host.state.speculation
        links = self._worker.links
        # With credentials, a speculative request might change something.
        if host.state.login.is_signed_in or links.rules.check_depth(lease.entry.depth + 1):
            return
        if page.has_unread_scripts:
            # Saving the host for each page costs too much. ALL_PAGES covers keys lost in a crash.
            if ALL_PAGES not in state.unread_page_keys:
                self._worker.frontier.save_host(host)
            state.mark_unread([ALL_PAGES, lease.entry.key])
            if state.productive_shapes:  # The hit came after the page was parsed.
                self._queue_unread_pages(lease)
        # Reading is unlimited until the host has a group for each of its first attempts.
        is_limited = len(state.groups) >= self.initial_attempts
        state.record_script_size(page.script_size if is_limited else 0)
        if lease.is_recrawl and (new_urls := links.filter_new_urls(page.speculative_urls)):
            # A URL at which an earlier job stored a page is as good as a link.
            stored_pages = await asyncio.to_thread(self._store.get_stored_pages, new_urls)
            if stored_pages and host.is_leased:
                links.add_page(lease.entry, ParsedPage(links=[*stored_pages]))
                for url in stored_pages:
                    state.mark_productive(compute_url_shape(url))
        await self._add_page_urls(lease, lease.entry, page.speculative_urls)
        # A list that appears after the host's last attempt gets one more.
        if page.speculative_urls and any(group.is_untried_list for group in state.groups.values()):
            state.credit += max(0, 1 - state.count_attempts(self.initial_attempts))

    async def _add_page_urls(self, lease: Lease, page: Entry, urls: list[str]) -> None:
        if urls and not self._worker.links.rules.check_depth(page.depth + 1):
            await self._add_urls(lease, dict.fromkeys(urls, (page.depth + 1, page.key)))

    async def _add_urls(self, lease: Lease, urls: SpeculativeUrls) -> None:
        """Add the unseen ``urls`` to the pool, and send those of other hosts there in batches."""
        state = lease.host.state.speculation
        urls_by_host: dict[str, SpeculativeUrls] = {}
        for url in await self._filter_unseen(list(urls)):
            urls_by_host.setdefault(get_host(url), {})[url] = urls[url]
        if not (urls_by_host and lease.host.is_leased):
            return
        for shape, overflow in state.add_urls(urls_by_host.pop(lease.host.name, {})).items():
            if shape in state.productive_shapes:
                for items in batched(overflow.items(), _ROUND_SIZE, strict=False):
                    self._queue_batch(lease, lease.entry.url, Batch(dict(items)))
            else:
                state.mark_unread({page_key for _, page_key in overflow.values()})
                self._worker.links.count_rejection("guess", len(overflow))
        self._worker.frontier.save_host(lease.host)
        for other_urls in urls_by_host.values():
            await self._forward_urls(lease, other_urls)

    async def _forward_urls(self, lease: Lease, urls: SpeculativeUrls) -> None:
        """Send ``urls``, which are all on one other host, to that host's pool."""
        state = lease.host.state.speculation
        sample = self._worker.links.make_entry(next(iter(urls)))
        is_admissible = await self._worker.backend.filter_admissible([sample])
        if is_admissible and not self.has_credentials(sample.url):
            self._queue_batch(lease, sample.url, Batch(urls))
            # Hits on the other host are not reported here, so a list counts as one.
            state.script_debt = 0
            if len(urls) >= MIN_LIST_SIZE and _OTHER_HOSTS not in state.productive_shapes:
                state.mark_productive(_OTHER_HOSTS)
                self._queue_unread_pages(lease)

    async def _filter_unseen(self, urls: list[str]) -> list[str]:
        """Return the ``urls`` that pass the link rules, and that have no entry yet."""
        if not urls:
            return []
        url_by_key = {compute_url_key(url): url for url in urls}
        keys = await self._worker.backend.call(lambda view: view.filter_unseen(list(url_by_key)))
        # This comes last, since a link to one of them may have been buffered meanwhile.
        return self._worker.links.filter_new_urls(url_by_key[key] for key in keys)

    async def _process_batch(self, lease: Lease) -> None:
        """Add the contents of a batch to the pool, and start a round. A crash only repeats this."""
        host = lease.host
        batch = Batch.from_entry(lease.entry)
        if host.state.login.is_signed_in:
            self._worker.links.count_rejection("guess", len(batch.urls))
        else:
            await self._add_urls(lease, batch.urls)
            await self._read_pages(lease, batch.page_keys)
            await self._start_round(lease)
        self._worker.frontier.finish_lease(lease, Queue.DONE, Reason("hint"))

    async def _read_pages(self, lease: Lease, keys: list[int]) -> None:
        """Add to the pool the URLs in the scripts of the fetched pages that have these ``keys``."""
        host = lease.host
        missing_count = len({*keys} - {ALL_PAGES})
        if len(keys) >= MAX_UNREAD_PAGES and ALL_PAGES in keys:
            missing_count = host.state.speculation.page_count
        async for page, urls in self._reader.iter_pages(host, keys):
            missing_count -= 1
            if urls is None:
                self._queue_rescan(page)
            else:
                await self._add_page_urls(lease, page, urls)
        if missing_count > 0:  # On Redis, they are on other machines or their rows are dropped.
            self._worker.links.skipped_urls.add_count(host.name, "guess", missing_count)

    async def _start_round(self, lease: Lease) -> None:
        """Queue the best URLs of the pool and the next round, or else count the URLs as skipped."""
        host = lease.host
        state = host.state.speculation
        links = self._worker.links
        pooled_urls = [url for group in state.groups.values() for url in group.urls]
        seen_urls = set(pooled_urls).difference(await self._filter_unseen(pooled_urls))
        if not host.is_leased:
            return
        for group in state.groups.values():
            group.urls = {url: group.urls[url] for url in group.urls if url not in seen_urls}
        host.has_queued_round = False
        if urls := state.take_urls(self.initial_attempts, self._round_size):
            for url, source in urls.items():
                self._queue_entry(links.make_entry(url, *source, PageExtra(is_speculative=True)))
            host.has_new_entries = True
            self._queue_round(lease)
        else:
            for group in state.groups.values():
                links.count_rejection("guess", max(0, len(group.urls) - group.rejected_count))
                group.rejected_count = len(group.urls)
                if group.is_untried_list:
                    links.skipped_urls.count_urls(host.name, "guess", group.urls)
            if shape := state.find_best_shape():
                links.examples["guess"] = next(iter(state.groups[shape].urls))
        self._worker.frontier.save_host(host)

    def _queue_entry(self, entry: Entry) -> None:
        links = self._worker.links
        links.add_entries([entry._replace(rank=entry.rank + _SPECULATIVE_RANK)], "links")
        links.skipped_urls.uncount_url(entry.host, entry.url)

    def _queue_round(self, lease: Lease) -> None:
        """Queue an empty batch behind the host's other entries. Each host reuses one row for it."""
        lease.host.has_queued_round = True
        self._worker.links.add_internal_entry(Batch().make_entry(lease.entry.url, _ROUND_RANK))

    def _queue_unread_pages(self, lease: Lease) -> None:
        state = lease.host.state.speculation
        if state.unread_page_keys:
            self._queue_batch(lease, lease.entry.url, Batch(page_keys=state.unread_page_keys))
            state.unread_page_keys = []
            self._worker.frontier.save_host(lease.host)

    def _queue_batch(self, source: Lease, url: str, batch: Batch) -> None:
        """Queue ``batch`` on the host of ``url``."""
        self._worker.links.add_internal_entry(batch.make_entry(url, _BATCH_RANK, source.entry.key))

    def _queue_rescan(self, page: Entry) -> None:
        """Queue a second request for ``page``, under a key of its own, to read its scripts."""
        links = self._worker.links
        entry = links.make_entry(page.url, page.depth, page.key, PageExtra(is_rescan=True))
        key = compute_url_key(f"{page.url} {entry.extra}")
        links.add_internal_entry(entry._replace(key=key, rank=_SPECULATIVE_RANK))
