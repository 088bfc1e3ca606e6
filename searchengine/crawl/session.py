"""One run of a job in one worker: its components, its background tasks, its start and its stop."""

import asyncio
from collections.abc import Callable, Coroutine, Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from searchengine import defaults
from searchengine.config.crawl import Config
from searchengine.crawl.change_detector import ChangeDetector
from searchengine.crawl.fetch import ResponseBacklog
from searchengine.crawl.link_scheduler import LinkScheduler
from searchengine.crawl.login_monitor import LoginMonitor, build_credentials
from searchengine.crawl.page_parser import PageParser
from searchengine.crawl.policies.chain import Policy, PolicyChain
from searchengine.crawl.policies.challenge_clusters import ChallengeClassifier
from searchengine.crawl.policies.challenges import ChallengePolicy
from searchengine.crawl.policies.checkpoints import CheckpointPolicy
from searchengine.crawl.policies.failures import FailurePolicy
from searchengine.crawl.policies.removals import RemovalConfirmationPolicy
from searchengine.crawl.policies.rollbacks import RollbackPolicy
from searchengine.crawl.policies.speculation import SpeculationPolicy
from searchengine.crawl.policies.traps import TrapLimits, TrapPolicy
from searchengine.crawl.recorder import Recorder
from searchengine.crawl.removed_pages import RemovedPageFilter
from searchengine.crawl.requeues import Requeuer
from searchengine.crawl.scope import ScopeUpdater
from searchengine.crawl.script_reader import ScriptReader
from searchengine.crawl.seed_checks import (
    retry_private_addresses,
    warn_about_failed_seeds,
    warn_about_seeds,
)
from searchengine.crawl.seeding import get_seeds
from searchengine.crawl.storage import OpenJob, open_archive
from searchengine.crawl.supervisor import Supervisor
from searchengine.errors import EXPECTED_ERRORS
from searchengine.fetch.dns import DnsClient
from searchengine.fetch.network_monitor import NetworkMonitor
from searchengine.fetch.resolver import GuardedResolver
from searchengine.fetch.token_vault import TokenVault
from searchengine.fetch.transfer import Transfer
from searchengine.frontier.contract import BackendUnavailableError
from searchengine.frontier.sync_batch import CommitBatch, commit_batch
from searchengine.frontier.worker.frontier import FrontierWorker, create_worker
from searchengine.store.async_store import AsyncStore
from searchengine.system.clock import now
from searchengine.system.shared_slots import SharedSlots

if TYPE_CHECKING:
    from searchengine.archive.archiver import Archiver

# The errors that stop a crawl with a message. Any other is a bug, and gets a traceback.
SESSION_ERRORS = (*EXPECTED_ERRORS, BackendUnavailableError)


class ProcessRole(NamedTuple):
    """How a session works with the other processes of an embedded crawl. By default it has none."""

    commit_batch: CommitBatch = commit_batch
    # Set if the crawl may have several processes.
    address_slots: SharedSlots | None = None
    # Takes the number of leased hosts, and returns whether other workers share that load.
    shares_hosts: Callable[[int], bool] = lambda host_count: False
    # A secondary worker only crawls. Its coordinator seeds the job, applies edits and reports.
    is_secondary: bool = False


_ONLY_PROCESS = ProcessRole()


class CrawlSession:
    """Builds the components of a crawl from an open ``job``. It must be built on the event loop.

    The session downloads nothing itself. Its caller takes leases from ``worker.frontier``, whenever
    ``wake`` has been called, and passes each fetch to ``recorder``.

    ``resources`` closes the stores, and must be closed after ``stop``. ``on_error`` must stop the
    crawl. ``decode_body`` returns the text of a response. A session that ``is_one_off`` follows no
    links.
    """

    def __init__(
        self,
        config: Config,
        job: OpenJob,
        *,
        dns: DnsClient,
        resources: AsyncExitStack,
        wake: Callable[[], None],
        on_error: Callable[[Exception], None],
        decode_body: Callable[[Transfer], str],
        allowed_networks: Sequence[str] = (),
        is_one_off: bool = False,
        role: ProcessRole = _ONLY_PROCESS,
    ) -> None:
        self.config = config
        self.job_config = job_config = job.config
        self.storage = job.storage
        self.is_one_off = is_one_off
        self.stop_with_error = on_error
        # Exceptions in the user's code. The crawl continues to its end, and then reports them.
        self.user_exception_count = 0
        # These two are set by ``start``. In a new job, every URL has passed this run's link rules.
        self.is_new_job = False
        self.archiver: Archiver | None = None
        self._role = role
        self._dns = dns
        self._resources = resources
        self._decode_body = decode_body
        self._allowed_networks = allowed_networks
        self._follows_links = not (job_config.refresh or is_one_off)
        self._network = NetworkMonitor(dns)
        self._tasks: set[asyncio.Task[None]] = set()
        self._sync_task: asyncio.Task[None] | None = None

        self.backlog = ResponseBacklog(config.max_active_bytes)
        self.store = AsyncStore(
            config.data_dir, job.writer, is_busy=self._may_delay_commit, on_failure=on_error
        )
        self.policies = PolicyChain()
        self.worker: FrontierWorker = create_worker(
            job.backend,
            job_config,
            config.politeness,
            self._network,
            concurrency=config.concurrency,
            capacity=config.max_waiting,
            revisit_seconds=config.min_revisit_seconds,
            dns=None if config.http.is_proxied else dns,
            commit_batch=role.commit_batch,
            address_slots=role.address_slots,
            get_stored_pages=self.store.get_stored_pages,
            before_request=self.policies.before_request,
            wake=wake,
        )
        worker = self.worker
        resources.push_async_callback(worker.backend.close)
        resources.push_async_callback(self.store.close)

        self.parse_options = replace(
            config.page_options,
            include_anchor_text=job_config.reads_anchors,
            follow_action_links=job_config.actions,
        )
        self.parser = PageParser(self.parse_options, self._has_spare_core, self.start_task)
        self.policies.add_policies(self.create_policies())
        change_detector = (
            ChangeDetector(worker, self.store, self.policies) if job_config.continuous else None
        )
        link_scheduler = LinkScheduler(
            worker, self.policies, change_detector, config, self._follows_links
        )
        self.recorder = Recorder(
            worker, self.store, self.policies, link_scheduler, config, job_config.job_id
        )
        self.resolver = GuardedResolver(dns, config.guard, worker.backend.is_user_address)
        self.token_vault = TokenVault()
        self.login_monitor = LoginMonitor(build_credentials(config, job_config), worker)
        self.scope = ScopeUpdater(
            worker, job_config, config.data_dir, job.writer.shard.directory, job.earlier_job_ids
        )
        self.seeder = job.storage.make_seeder(
            worker.links, worker.synchronizer, worker.backend, job_config, config
        )
        self.seeder.is_scope_busy = lambda: self.scope.is_busy
        self.supervisor = Supervisor(
            worker,
            self.seeder,
            self.policies,
            dns,
            config,
            job.storage.directory,
            is_continuous=job_config.continuous,
        )

    def create_policies(self) -> list[Policy]:
        """Return the policies in the order in which each hook calls them."""
        config = self.config
        worker = self.worker
        query_budget = self.job_config.budgets.get("query_budget", defaults.QUERY_BUDGET)
        return [
            CheckpointPolicy(worker.links),
            SpeculationPolicy(
                worker,
                self.store,
                ScriptReader(self.store, worker.backend, config.data_dir, self.parse_options),
                initial_attempts=config.speculative_attempts,
                max_waiting=config.max_waiting,
                has_credentials=lambda url: self.login_monitor.credentials.has_credentials_for(url),
                start_task=self.start_task,
            ),
            TrapPolicy(
                worker,
                Requeuer(worker, self.store, config.data_dir),
                TrapLimits(pages=config.trap_pages, combinations=query_budget),
            ),
            # It turns a challenge page into a failure, so it comes before the failure policy.
            ChallengePolicy(
                ChallengeClassifier(worker.hosts, now),
                self.store,
                config,
                self.job_config.continuous,
            ),
            FailurePolicy(worker.failures, config),
            RemovalConfirmationPolicy(
                worker=worker,
                store=self.store,
                job_id=self.job_config.job_id,
                confirm_seconds=config.removal_confirm_seconds,
                follows_links=self._follows_links,
            ),
            RollbackPolicy(worker, self.store),
        ]

    @cached_property
    def removed_pages(self) -> RemovedPageFilter:
        """It is opened in ``start``, since it must see the pages that a scope edit has hidden."""
        removed_pages = RemovedPageFilter(
            self.config.data_dir,
            self.job_config.job_id,
            self.store.get_blocklist,
            self._decode_body,
        )
        self._resources.callback(removed_pages.close)
        return removed_pages

    @property
    def has_pending_work(self) -> bool:
        """Whether any worker has URLs left, or more may arrive."""
        if self.job_config.continuous:
            return True
        return not self.worker.synchronizer.is_drained or self.seeder.expects_more()

    def _has_spare_core(self) -> bool:
        """Return whether no other worker, of this crawl or on Redis, is to use the other cores."""
        return not (self.store.is_shared or self._role.shares_hosts(len(self.worker.hosts.by_name)))

    def _may_delay_commit(self) -> bool:
        return self.worker.synchronizer.is_busy() and self.backlog.has_capacity_during_commit

    async def start(self) -> None:
        """Apply the changes since the job's last run, and start the background tasks."""
        is_primary = not self._role.is_secondary
        if is_primary:
            await self.scope.apply_scope()
        self.archiver = await open_archive(self.config, self._resources, self.removed_pages)
        await self.supervisor.poll_job()
        if is_primary:
            await self._requeue_recoverable_errors()
        self.is_new_job = bool(self.storage.directory) and not self.supervisor.counters["hosts"]
        self._sync_task = asyncio.create_task(self.run_guarded(self.worker.synchronizer.run()))
        self.start_task(self._network.run())
        self.start_task(self.supervisor.run())
        if is_primary:
            self._start_seed_tasks()

    async def _requeue_recoverable_errors(self) -> None:
        """Requeue the errors that this run's settings, or the end of a block, may have fixed."""
        backend = self.worker.backend
        await backend.call(retry_private_addresses, self._allowed_networks)
        for cause in ("signed out", "challenge"):
            if self.supervisor.counters[f"error/{cause}"]:
                await backend.call(lambda view, cause=cause: view.requeue_errors(cause=cause))
        await self.supervisor.read_counters()

    def _start_seed_tasks(self) -> None:
        """Start the tasks that add URLs to the job, and those that check its seeds."""
        backend = self.worker.backend
        self.start_task(self.seeder.run())
        self.start_task(self.seeder.schedule_finished())
        self.start_task(self.scope.run())
        # A crawl that ends reports these problems in its last lines.
        if self.job_config.continuous and self.job_config.has_readable_seeds:
            self.start_task(warn_about_failed_seeds(backend, get_seeds(self.job_config, ())[0]))
            # A proxy resolves host names itself.
            if not self.config.http.is_proxied:
                seeds = get_seeds(self.job_config, ())[0]
                self.start_task(
                    warn_about_seeds(seeds, self._dns, self.config.guard, self._allowed_networks)
                )

    def start_task(self, coroutine: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Run ``coroutine`` until it ends or the session stops. If it fails, so does the crawl."""
        task = asyncio.create_task(self.run_guarded(coroutine))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def run_guarded(self, coroutine: Coroutine[Any, Any, None]) -> None:
        """Await ``coroutine``, and stop the crawl if it raises an exception."""
        try:
            await coroutine
        except Exception as error:
            self.stop_with_error(error)

    async def stop(self, *, is_finished: bool) -> str:
        """Commit the last changes, release every host and cancel the background tasks.

        Returns why the run did not do its job, or an empty string. A sign-out and an empty crawl
        are reported only if the job ``is_finished``.
        """
        assert self._sync_task
        supervisor = self.supervisor
        supervisor.count_dns_time()
        self.worker.synchronizer.request_stop()
        await self._sync_task
        for task in self._tasks:
            task.cancel()
        with suppress(*SESSION_ERRORS):
            await supervisor.read_counters()
            await supervisor.save_skipped_hosts()
            await supervisor.report_budgets()
            if is_finished and (
                message := self.login_monitor.error_message
                or await supervisor.explain_empty_crawl(self.job_config.seeds)
            ):
                return message
        if (count := self.user_exception_count) and not self._role.is_secondary:
            return f"callbacks, pipelines or middlewares raised {count} exceptions; see the log"
        return ""
