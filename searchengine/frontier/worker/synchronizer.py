"""Calls the back end on a thread of its own, and keeps a worker's state in sync with it."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import fields
from itertools import islice
from typing import Any

from searchengine.fetch.network_monitor import NetworkMonitor
from searchengine.frontier.admission import (
    SEED_DEPENDENT_RULES,
    AdmissionPolicy,
    Candidates,
    get_user_address_counter,
)
from searchengine.frontier.contract import (
    BackendUnavailableError,
    ChangeBatch,
    Entry,
    FrontierBackend,
    LeaseRequest,
    LeaseResponse,
    LeasesLostError,
    Queue,
    StoredEntry,
)
from searchengine.frontier.sync_batch import AdmissionResult, CommitBatch, SyncBatch, SyncResult
from searchengine.frontier.worker.dispatcher import Dispatcher
from searchengine.frontier.worker.hosts import LeasedHosts
from searchengine.frontier.worker.links import LinkBuffer
from searchengine.store.catalog import PageRow
from searchengine.system import clock
from searchengine.system.cache import GenerationalCache
from searchengine.urls.normalization import get_port

logger = logging.getLogger(__name__)


_BATCH_SIZE = 1000
_CACHE_ENTRY_BYTES = 150
_WARNING_INTERVAL_SECONDS = 30


StoredPages = Mapping[str, PageRow]

# The longest wait between two syncs.
_IDLE_SECONDS = 0.2
# A worker that has just joined or run out of hosts polls faster for this handover period, since
# the other workers are about to release some.
_STARVED_SECONDS = 0.025
_HANDOVER_SECONDS = 1
# A busy worker groups the changes of this period into one commit.
_GROUP_SECONDS = 0.1
# While more hosts are due than one sync leases, the sync rate limits the crawl rate.
_CONTENDED_GROUP_SECONDS = 0.05
# No more hosts are leased while this many are ready to send.
_MAX_READY_HOSTS = 100
_BUSY_THRESHOLD = 12
# So many hosts also keep a worker busy, if their delay is longer than any wait for a group commit.
_BUSY_HOST_COUNT = 32
_LONG_DELAY_SECONDS = 0.5


class BackendThread:
    """Runs every call of one back end on a single thread, in the order of submission."""

    def __init__(self, backend: FrontierBackend, admission: AdmissionPolicy) -> None:
        self._backend = backend
        self.admission = admission
        # Returns True if a URL key is known to have been seen. It never blocks.
        self.has_seen = backend.has_seen
        self._executor = ThreadPoolExecutor(1, "frontier")
        self._nonzero_counters = GenerationalCache[str, bool](20_000 * _CACHE_ENTRY_BYTES)
        self._waits_for_backend = True
        self.is_unavailable = False
        self._warned_at = 0.0
        # Incremented each time that this worker loses its leases.
        self.epoch = 0

    async def call[T](self, function: Callable[..., T], *arguments: Any) -> T:
        """Return ``function(backend, *arguments)``, retrying while the back end is unavailable."""
        loop = asyncio.get_running_loop()
        while True:
            try:
                result = await loop.run_in_executor(
                    self._executor, function, self._backend, *arguments
                )
                self.is_unavailable = False
                return result
            except BackendUnavailableError as error:
                self.is_unavailable = True
                if not self._waits_for_backend:
                    raise
                if clock.now() - self._warned_at > _WARNING_INTERVAL_SECONDS:
                    self._warned_at = clock.now()
                    logger.warning("Waiting for the frontier: %s", error)
                await asyncio.sleep(0.5)

    def call_from_thread[T](self, function: Callable[..., T], *arguments: Any) -> T:
        """Return ``function(backend, *arguments)`` to a caller that is not the event loop."""
        return self._executor.submit(function, self._backend, *arguments).result()

    async def call_unless_lost(self, epoch: int, function: Callable[[Any], None]) -> None:
        """Call ``function`` with the back end, unless the leases have been lost since ``epoch``.

        Use it for a call that relies on every commit of that epoch.
        """
        await self.call(lambda backend: function(backend) if self.epoch == epoch else None)

    async def iter_entry_batches(
        self, queue: Queue, **filters: str
    ) -> AsyncIterator[list[StoredEntry]]:
        """Yield in batches the entries of ``queue`` that match ``filters``."""
        entries = await self.call(lambda backend: backend.iter_entries(queue, **filters))
        while batch := await self.call(lambda _: list(islice(entries, _BATCH_SIZE))):
            yield batch

    def replace_admission(self, admission: AdmissionPolicy) -> None:
        """Copy ``admission`` into the instance that the worker's components share."""
        for field in fields(admission):
            if field.init:
                setattr(self.admission, field.name, getattr(admission, field.name))
        self._nonzero_counters.clear()

    async def is_in_scope(self, host: str) -> bool:
        name = self.admission.get_scope_counter(host)
        return not name or await self._is_counter_nonzero(name)

    async def filter_admissible(self, links: list[Entry]) -> list[Entry]:
        """Return the ``links`` that are new to the job, and within its scope and budgets."""
        changes = ChangeBatch()
        if links:
            await self.call(self.admission.admit_candidates, Candidates(links=links), changes)
        return changes.additions

    async def is_user_address(self, host: str, port: int) -> bool:
        name = get_user_address_counter(host, port)
        return bool(name and await self._is_counter_nonzero(name))

    async def _is_counter_nonzero(self, name: str) -> bool:
        # A positive result is cached until the job config changes.
        if not self._nonzero_counters.get(name, _CACHE_ENTRY_BYTES):
            if not await self.call(lambda backend: backend.get_keyed_counters([name])):
                return False
            self._nonzero_counters.put(name, True, _CACHE_ENTRY_BYTES)
        return True

    def stop_waiting(self) -> None:
        """Make ``call`` raise BackendUnavailableError from now on, instead of retrying."""
        self._waits_for_backend = False

    async def close(self) -> None:
        await self.call(lambda backend: backend.close())
        self._executor.shutdown()


class Synchronizer:
    """Syncs a worker with its back end. Each sync is one atomic commit.

    ``get_stored_pages`` returns the catalog rows of some URLs. It and ``commit_batch`` run on the
    back end's thread.
    """

    def __init__(
        self,
        backend: BackendThread,
        links: LinkBuffer,
        hosts: LeasedHosts,
        dispatcher: Dispatcher,
        network: NetworkMonitor,
        *,
        commit_batch: CommitBatch,
        get_stored_pages: Callable[[Sequence[str]], StoredPages],
        is_paused: Callable[[], bool],
        wake: Callable[[], None],
    ) -> None:
        self._backend = backend
        self._links = links
        self._hosts = hosts
        self._dispatcher = dispatcher
        self._network = network
        self._commit_batch = commit_batch
        self._get_stored_pages = get_stored_pages
        self._is_paused = is_paused
        self._wake = wake
        self._unfinished_count = 1
        self._is_syncing = False
        self._seed_batch_count = 0
        self._has_seed_dependent_rejections = False
        self._waiters: list[asyncio.Future[None]] = []
        self._is_closing = self._is_running = False
        self._last_leased_at = clock.now()

    @property
    def is_drained(self) -> bool:
        """Whether no URL is waiting or running, in this worker or any other."""
        return not (self._unfinished_count or self._is_syncing or self._links.has_urls)

    def is_busy(self) -> bool:
        """Return whether the worker has enough leased work to delay a commit and enlarge it."""
        hosts = self._hosts
        if hosts.order.lookahead == 1 or hosts.has_pending_release:
            return False
        if len(hosts.by_name) > _BUSY_HOST_COUNT and hosts.politeness.delay >= _LONG_DELAY_SECONDS:
            return True
        work_count = len(hosts.active_leases) + len(self._dispatcher.ready_hosts)
        return work_count > _BUSY_THRESHOLD or any(
            len(lease.host.buffer) > _BUSY_THRESHOLD for lease in hosts.active_leases
        )

    def request_sync(self) -> None:
        self._hosts.sync_requested.set()

    def wait_for_commit(self) -> asyncio.Future[None]:
        """Return a future that is resolved when every change so far is durable."""
        self._waiters.append(waiter := asyncio.get_running_loop().create_future())
        self.request_sync()
        return waiter

    async def commit_if_available(self) -> None:
        """Wait until every change so far is durable, unless the back end is unavailable."""
        if not self._backend.is_unavailable:
            await self.wait_for_commit()

    async def wait_for_capacity(self) -> None:
        """Wait while the link buffer is full, unless no sync is running to empty it."""
        while self._links.is_full and self._is_running and not self._backend.is_unavailable:
            self.request_sync()
            await asyncio.sleep(0.005)

    async def run(self) -> None:
        self._is_running = True
        try:
            await self._sync_until_stopped()
        finally:
            self._is_running = False

    async def _sync_until_stopped(self) -> None:
        """Sync until ``request_stop`` is called: promptly when idle, and in groups when busy."""
        sync_requested = self._hosts.sync_requested
        last_periodic_run = clock.now()
        while not self._is_closing:
            sync_requested.clear()
            start_time = clock.now()
            if start_time - last_periodic_run >= 1:
                last_periodic_run = start_time
                self._hosts.run_periodic_tasks()
            await self._sync_once()
            # This lets the engine take the new leases.
            await asyncio.sleep(0)
            timer = asyncio.get_running_loop().call_later(self._get_max_wait(), sync_requested.set)
            await sync_requested.wait()
            timer.cancel()
            deadline = start_time + (
                _CONTENDED_GROUP_SECONDS if self._hosts.refills.is_contended else _GROUP_SECONDS
            )
            while self.is_busy() and clock.now() < deadline:
                await asyncio.sleep(0.002)
        with suppress(BackendUnavailableError):
            await self._sync_once(closing=True)

    def request_stop(self) -> None:
        """Make ``run`` commit the remaining changes, release every host and return."""
        self._is_closing = True
        self._backend.stop_waiting()
        self.request_sync()

    def _get_max_wait(self) -> float:
        if self._hosts.by_name:
            self._last_leased_at = clock.now()
        elif clock.now() - self._last_leased_at < _HANDOVER_SECONDS:
            return _STARVED_SECONDS
        return _IDLE_SECONDS

    async def _sync_once(self, *, closing: bool = False) -> None:
        hosts = self._hosts
        waiters, self._waiters = self._waiters, []
        candidates, changes = self._links.take_changes()
        capacity = 0 if self._is_paused() else _MAX_READY_HOSTS - len(self._dispatcher.ready_hosts)
        request = hosts.build_request(changes, host_capacity=capacity, closing=closing)
        self._is_syncing = bool(candidates or changes.requeues or changes.rank_boosts)
        error_requeues, hosts.error_requeues = hosts.error_requeues, set()
        batch = SyncBatch(candidates, changes, request, self._dispatcher.active_count)
        while True:
            try:
                valid_until, result, stored_pages = await self._backend.call(
                    self._commit_changes, batch
                )
                break
            except LeasesLostError as error:
                logger.warning("This worker has lost its host leases: %s", error)
                self._discard_leases()
                changes.transitions = []
                changes.host_updates = []
                batch.request = LeaseRequest()
        response = result.response
        for host_name, cause in error_requeues:
            response.unfinished_count += await self._backend.call(
                lambda view, host, cause: view.requeue_errors(host=host, cause=cause),
                host_name,
                cause,
            )
        hosts.valid_until = valid_until
        self._unfinished_count = response.unfinished_count
        self._is_syncing = False
        if result.concurrency is not None:
            hosts.concurrency = result.concurrency
        self._record_admission(candidates, result.admission)
        self._handle_new_seeds(response.seed_batch_count)
        self._apply_response(batch.request, response, stored_pages)
        for waiter in waiters:
            if not waiter.done():
                waiter.set_result(None)
        if self._dispatcher.ready_hosts or self.is_drained:
            self._wake()

    def _discard_leases(self) -> None:
        self._backend.epoch += 1
        self._links.clear_cache()
        for lease in self._hosts.drop_all_hosts():
            self._dispatcher.abandon_lease(lease, "the worker lost its host's lease")

    def _commit_changes(
        self, backend: FrontierBackend, batch: SyncBatch
    ) -> tuple[float, SyncResult, StoredPages]:
        """Commit ``batch``, and return the leases' expiry, the result and its stored pages.

        It runs on the back end's thread, and may be retried.
        """
        valid_until = clock.now() + backend.lease_seconds
        result = self._commit_batch(backend, self._backend.admission, batch)
        urls = [entry.url for entry in result.response.entries]
        return valid_until, result, self._get_stored_pages(urls) if urls else {}

    def _record_admission(self, candidates: Candidates, admission: AdmissionResult) -> None:
        """Keep the samples and counts by which ``status`` describes new and rejected links."""
        self._links.recently_admitted.extend(admission.sampled_entries)
        rules = admission.rejections
        if not rules:
            return
        self._has_seed_dependent_rejections |= not SEED_DEPENDENT_RULES.isdisjoint(rules.values())
        for entry in candidates.links:
            if rule := rules.get(entry.key):
                self._links.examples[rule] = entry.url
                self._links.skipped_urls.add_count(entry.host, rule)

    def _handle_new_seeds(self, seed_batch_count: int) -> None:
        """Clear the link cache if new seeds may have brought rejected links into the scope.

        This must happen before any page of a newly seeded host is parsed.
        """
        if seed_batch_count != self._seed_batch_count and self._has_seed_dependent_rejections:
            self._links.clear_cache()
            self._has_seed_dependent_rejections = False
        self._seed_batch_count = seed_batch_count

    def _apply_response(
        self, request: LeaseRequest, response: LeaseResponse, stored_pages: StoredPages
    ) -> None:
        for host in self._hosts.apply_response(request, response, stored_pages):
            if not self._network.has_connected:
                # Servers from earlier runs can show whether the local network works.
                for origin, address in host.state.health.served_origins.items():
                    if address:
                        self._network.add_target(host.name, get_port(origin + "/"), address)

            self._dispatcher.reschedule_host(host)
