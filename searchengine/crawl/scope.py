"""Applies an edit of a job's scope or link rules to its frontier and to this machine's corpus.

Each step is idempotent, and the job's metadata records the last revision that it completed. So an
interrupted step runs again, and every machine of a shared job updates its own corpus.
"""

import asyncio
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import batched, chain
from pathlib import Path

from searchengine.crawl.seeding import get_seeds
from searchengine.extract.page import ParsedPage
from searchengine.frontier.admission import SEED_CHANGE_COUNTER
from searchengine.frontier.contract import (
    ChangeBatch,
    Entry,
    FrontierView,
    Queue,
    StoredEntry,
    compute_url_key,
)
from searchengine.frontier.job_config import JobConfig
from searchengine.frontier.order import create_crawl_order
from searchengine.frontier.scope import (
    BATCH_SIZE,
    SCOPE_RULES,
    ScopeFilter,
    is_request,
    iter_all_entries,
    rebuild_scope_counters,
)
from searchengine.frontier.worker.frontier import FrontierWorker
from searchengine.frontier.worker.links import LinkBuffer
from searchengine.reasons import Reason
from searchengine.status.formatting import format_count
from searchengine.store.catalog import PageRow
from searchengine.store.position import read_shard_id
from searchengine.store.reader import Corpus
from searchengine.store.removals import HiddenPage, RemovalDatabase
from searchengine.system import clock
from searchengine.urls.normalization import WEB_SCHEMES, get_domain, get_host
from searchengine.urls.rules import Rule

logger = logging.getLogger(__name__)

_METADATA_PREFIX = "revision/"
# The scope revision for which the scope's keyed counters were last rebuilt.
_SCOPE_COUNTERS_KEY = _METADATA_PREFIX + "tallies"
_POLL_SECONDS = 1
# An update reads the whole job, so it waits this many times its last duration before the next.
_IDLE_FACTOR = 5
# Small enough that no batch delays the next sync for long.
_REPLAY_BATCH_SIZE = 100


class ScopeUpdater:
    """Keeps a worker, its frontier and its corpus consistent with the stored job config.

    ``earlier_job_ids`` are the jobs that searchengine.toml seeded before. Their pages count as
    this job's, and the pages of any other job in ``data_dir`` are left as they are.
    """

    def __init__(
        self,
        worker: FrontierWorker,
        job_config: JobConfig,
        data_dir: Path,
        shard_directory: Path,
        earlier_job_ids: Sequence[str],
    ) -> None:
        self._worker = worker
        self._backend = worker.backend
        self._data_dir = data_dir
        self._job_ids = {job_config.job_id, *earlier_job_ids}
        shard_id = read_shard_id(shard_directory)
        self._scope_key = f"{_METADATA_PREFIX}scope/{shard_id}"
        self._links_key = f"{_METADATA_PREFIX}links/{shard_id}"
        self._is_updating = bool(job_config.link_revision)
        # The latest job config, which another worker may have saved since this one started.
        self.job_config = job_config
        # A sitemap that was last read before this time may list URLs that are no longer rejected.
        self.link_rules_time = job_config.link_revision_time

    @property
    def is_busy(self) -> bool:
        """Whether URLs may still be requeued, so that an empty frontier does not end the job."""
        return self._is_updating or self._backend.admission.has_seed_changes

    async def find_rejecting_rule(self, entry: Entry) -> Rule | None:
        rejections = await self._backend.call(
            lambda view: ScopeFilter(view, self.job_config).find_rejections([entry])
        )
        return rejections.get(entry.key)

    async def apply_scope(self) -> None:
        """Hide and exclude what is out of scope, and restore what is in it again."""
        if not self.job_config.scope_revision:
            return
        if self.job_config.has_readable_seeds:
            await self._run_step(self._rebuild_scope_counters)
        await self._run_step(self._update_scope)

    async def run(self) -> None:
        """Replay rejected links, then apply new seeds and other workers' edits until cancelled."""
        while True:
            start_time = clock.now()
            if self.job_config.link_revision:
                await self._run_step(self._replay_links)
            if self._is_updating:
                # This sync updates the worker's count of unfinished URLs.
                await self._worker.synchronizer.wait_for_commit()
                self._is_updating = False
                self._worker.synchronizer.request_sync()
            await asyncio.sleep(max(_POLL_SECONDS, _IDLE_FACTOR * (clock.now() - start_time)))
            await self._poll_job_config()

    async def _poll_job_config(self) -> None:
        """Load the job config if another worker has revised it, and apply any scope change."""
        is_revised = await self._backend.call(self.job_config.is_outdated)
        if is_revised and (job_config := await self._backend.call(JobConfig.load)):
            self._is_updating = True
            await self._switch_job_config(job_config)
        if self.job_config.scope_revision:
            self._is_updating |= self._backend.admission.has_seed_changes
            self._backend.admission.has_seed_changes = False
            await self.apply_scope()

    async def _switch_job_config(self, job_config: JobConfig) -> None:
        """Admit links by ``job_config`` from now on."""
        logger.info("Another worker has changed the job's scope or link rules; applying them")
        if job_config.link_revision != self.job_config.link_revision:
            self.link_rules_time = clock.now()
        self.job_config = job_config
        self._backend.replace_admission(job_config.build_admission_policy())
        self._worker.links.rules = job_config.build_link_rules()
        self._worker.links.clear_cache()
        # Pages and links that passed the old rules are committed before they are filtered.
        await asyncio.sleep(_POLL_SECONDS)
        await self._worker.synchronizer.wait_for_commit()

    async def _run_step(self, step: Callable[[FrontierView], Iterator[None]]) -> None:
        """Run the generator ``step`` on the back end's thread, allowing a sync at each yield."""

        def iter_batches(view: FrontierView) -> Iterator[bool]:
            for _ in step(view):
                self._is_updating = True
                yield False
            yield True

        is_complete: bool | None = None
        while not is_complete:
            # An outage of the back end ends the generator early, and the step starts again.
            if is_complete is None:
                batches = await self._backend.call(iter_batches)
            is_complete = await self._backend.call(lambda _, iterator=batches: next(iterator, None))

    def _open_corpus(self) -> Corpus:
        return Corpus(self._data_dir, include_hidden=True)

    def _rebuild_scope_counters(self, view: FrontierView) -> Iterator[None]:
        job_config = self.job_config
        if _get_metadata_value(view, _SCOPE_COUNTERS_KEY) == str(job_config.scope_revision):
            return
        linked_domains: set[str] = set()
        if job_config.scope == "web" and job_config.deleted_seed_domains:
            yield from self._collect_linked_domains(view, linked_domains)
        seeds = get_seeds(job_config, ())[0]
        if not job_config.has_file_seeds and job_config.file_seeds:
            seeds = chain(seeds, get_seeds(replace(job_config, **job_config.file_seeds), ())[0])
        rebuild_scope_counters(view, job_config, seeds, linked_domains)
        view.set_metadata({_SCOPE_COUNTERS_KEY: str(job_config.scope_revision)})

    def _collect_linked_domains(
        self, view: FrontierView, linked_domains: set[str]
    ) -> Iterator[None]:
        """Add to ``linked_domains`` the deleted seeds' domains that other sites link to."""
        deleted_domains = set(self.job_config.deleted_seed_domains)
        rules = self.job_config.build_link_rules()

        def is_on_deleted_domain(url: str) -> bool:
            return url.startswith(WEB_SCHEMES) and get_domain(get_host(url)) in deleted_domains

        with self._open_corpus() as corpus:
            for pages in self._iter_own_pages(view, corpus, _REPLAY_BATCH_SIZE):
                linked_domains.update(
                    get_domain(get_host(url))
                    for page in pages
                    if get_domain(get_host(page.url)) not in deleted_domains
                    for url in corpus.links(page.doc_id)
                    if is_on_deleted_domain(url) and not rules.check_url(url)
                )
                yield

    def _iter_own_pages(
        self, view: FrontierView, corpus: Corpus, batch_size: int
    ) -> Iterator[list[PageRow]]:
        """Yield in batches the pages last fetched by this job or one of ``earlier_job_ids``."""
        for batch in batched(corpus.iter_pages(), batch_size, strict=False):
            pages = [page for page in batch if page.digest]
            # A rebuilt catalog has no job names. Those pages are the job's if it has their URLs.
            unnamed_keys = [compute_url_key(page.url) for page in pages if not page.job]
            seen_keys = set(unnamed_keys).difference(
                unnamed_keys and view.filter_unseen(unnamed_keys)
            )
            yield [
                page
                for page in pages
                if _get_job_id(page) in self._job_ids or compute_url_key(page.url) in seen_keys
            ]

    def _update_scope(self, view: FrontierView) -> Iterator[None]:
        """Apply the current scope to the corpus, and then to the frontier.

        The corpus goes first, since a page must be visible before its URL is requested again.
        """
        job_config = self.job_config
        # Only a worker that has the seed file can rebuild the scope's counters.
        if _get_metadata_value(view, _SCOPE_COUNTERS_KEY) != str(job_config.scope_revision):
            return
        seed_change_count = view.get_keyed_counters([SEED_CHANGE_COUNTER]).get(
            SEED_CHANGE_COUNTER, 0
        )
        revision = f"{job_config.scope_revision} {seed_change_count}"
        scope_filter = ScopeFilter(view, job_config)
        # The corpus holds its own revision, so one restored from a backup is updated again.
        with closing(RemovalDatabase(self._data_dir)) as database:
            if database.get_scope_revision(job_config.job_id) != revision:
                yield from self._update_hidden_pages(view, scope_filter)
                database.set_scope_revision(job_config.job_id, revision)
        if _get_metadata_value(view, self._scope_key) != revision:
            yield from self._update_frontier(view, scope_filter)
            view.set_metadata({self._scope_key: revision})

    def _update_hidden_pages(self, view: FrontierView, scope_filter: ScopeFilter) -> Iterator[None]:
        """Hide the job's pages that are out of scope, and reveal its other pages."""
        hidden_count = 0
        revealed_count = 0
        with self._open_corpus() as corpus:
            database = corpus.removal_databases[0]
            for pages in self._iter_own_pages(view, corpus, BATCH_SIZE):
                excluded_urls = _find_excluded_urls(view, scope_filter, pages)
                hidden_pages = database.get_hidden_pages([page.url for page in pages])
                pages_to_hide = [
                    HiddenPage(page.url, page.digest, _get_job_id(page) or self.job_config.job_id)
                    for page in pages
                    if page.url in excluded_urls and page.url not in hidden_pages
                ]
                # A refresh job does not test hosts, so it cannot tell that a page is in scope.
                pages_to_reveal = [
                    page
                    for page in hidden_pages.values()
                    if page.url not in excluded_urls and not self.job_config.refresh
                ]
                database.update_hidden(hide=pages_to_hide, reveal=pages_to_reveal)
                hidden_count += len(pages_to_hide)
                revealed_count += len(pages_to_reveal)
                yield
        if hidden_count:
            logger.info(
                "Hid %s now out of scope from search and exports. Undoing the edit restores them.",
                format_count(hidden_count, "page"),
            )
        if revealed_count:
            logger.info("Restored %s back in scope.", format_count(revealed_count, "hidden page"))

    def _update_frontier(self, view: FrontierView, scope_filter: ScopeFilter) -> Iterator[None]:
        """Finish the URLs that are out of scope, and requeue the excluded ones that are not."""
        for batch in batched(iter_all_entries(view), BATCH_SIZE, strict=False):
            rejections = scope_filter.find_rejections([stored.entry for stored in batch])
            reasons = {}
            requeues = []
            for stored in batch:
                rule = rejections.get(stored.entry.key)
                if rule and _must_exclude(stored, rule):
                    reasons[stored.entry.key] = Reason("refused", rule=rule)
                elif not rule and _is_excluded(stored):
                    requeues.append(stored.entry)
            if reasons:
                view.exclude_entries(reasons)
            if requeues:
                view.add_changes(ChangeBatch(requeues=requeues))
            yield

    def _replay_links(self, view: FrontierView) -> Iterator[None]:
        """Submit the links of finished URLs again, since rejected links are not stored."""
        revision = str(self.job_config.link_revision)
        if not self.job_config.refresh and _get_metadata_value(view, self._links_key) != revision:
            yield from self._replay_stored_links(view)
            yield from self._requeue_unstored_sources(view)
            view.set_metadata({self._links_key: revision})

    def _replay_stored_links(self, view: FrontierView) -> Iterator[None]:
        """Admit the links that the corpus holds for the job's visible pages."""
        job_config = self.job_config
        links = LinkBuffer(
            job_config.build_link_rules(), create_crawl_order(job_config.order, job_config.topics)
        )
        added_count = 0
        with Corpus(self._data_dir) as corpus:
            for pages in self._iter_own_pages(view, corpus, _REPLAY_BATCH_SIZE):
                for page in pages:
                    if stored := view.find_entry(compute_url_key(page.url)):
                        links.add_page(stored.entry, ParsedPage(links=corpus.links(page.doc_id)))
                    elif _get_job_id(page) == job_config.job_id:
                        # REDIS_FORGET_DONE has dropped the row, and with it the page's depth.
                        source = links.make_entry(page.url, min(1, job_config.depth_limit))
                        links.add_page(source, ParsedPage(links=corpus.links(page.doc_id)))
                changes = ChangeBatch()
                self._backend.admission.admit_candidates(view, links.take_changes()[0], changes)
                # The links that are still rejected were counted when they were first found.
                changes.counters.clear()
                view.add_changes(changes)
                added_count += len(changes.additions)
                yield
        if added_count:
            logger.info(
                "Queued %s that the old rules had rejected.", format_count(added_count, "link")
            )

    def _requeue_unstored_sources(self, view: FrontierView) -> Iterator[None]:
        """Requeue the finished URLs whose links only another request can recover."""
        for batch in batched(view.iter_entries(Queue.DONE), BATCH_SIZE, strict=False):
            requeues = [stored.entry for stored in batch if self._has_unstored_links(stored)]
            if requeues:
                view.add_changes(ChangeBatch(requeues=requeues))
            yield

    def _has_unstored_links(self, stored: StoredEntry) -> bool:
        """Return whether a finished URL may lead to rejected URLs that the corpus does not list."""
        cause, _, rule, _ = stored.reason
        if is_request(stored.entry):
            return False
        if cause == "refused":
            return rule == "noindex" or (rule == "document" and self.job_config.documents)
        return cause in ("listing", "dropped", "removed") or (cause == "redirect" and bool(rule))


def _is_excluded(stored: StoredEntry) -> bool:
    """Return whether an entry was finished because it was out of scope."""
    return stored.reason.cause == "refused" and stored.reason.rule in SCOPE_RULES


def _must_exclude(stored: StoredEntry, rule: Rule) -> bool:
    """Return whether the entry ``stored``, which ``rule`` rejects, must be marked as excluded."""
    # A finished Request may have had side effects, so undoing the edit must not requeue it.
    if is_request(stored.entry) and stored.queue >= Queue.DONE:
        return False
    if stored.due_in_seconds is not None:
        # On a host that stays in scope, the link filter rejects each revisit without a request.
        # The interval then grows, which returns the URL's share of revisits to the other pages.
        return rule == "scope"
    return not _is_excluded(stored) or stored.reason.rule != rule


def _get_metadata_value(view: FrontierView, name: str) -> str | None:
    return view.get_metadata(name).get(name)


def _get_job_id(page: PageRow) -> str:
    """Return the id of the job that fetched ``page`` last, without the number of its visit."""
    return page.job.partition("/")[0]


def _find_excluded_urls(
    view: FrontierView, scope_filter: ScopeFilter, pages: list[PageRow]
) -> set[str]:
    entries = [Entry(compute_url_key(page.url), page.url, get_host(page.url)) for page in pages]
    rejections = scope_filter.find_rejections(entries)
    # The frontier's row says whether a spider exempted its Request from the scope.
    entries = [
        stored.entry if (stored := view.find_entry(entry.key)) else entry
        for entry in entries
        if entry.key in rejections
    ]
    rejections = scope_filter.find_rejections(entries)
    return {entry.url for entry in entries if entry.key in rejections}
