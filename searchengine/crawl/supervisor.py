"""Polls the job once a second, and stops a crawl that cannot continue."""

import asyncio
import logging
from collections import Counter
from pathlib import Path

from searchengine.config.crawl import Config
from searchengine.crawl.policies.chain import PolicyChain
from searchengine.crawl.seeding import Seeder
from searchengine.errors import UserError
from searchengine.fetch.dns import DnsClient
from searchengine.frontier import overrides
from searchengine.frontier.budgets import ExhaustedBudget, save_exhausted_budgets
from searchengine.frontier.contract import FrontierView, StoredEntry, compute_url_key
from searchengine.frontier.overrides import Overrides
from searchengine.frontier.skipped_urls import save_top_hosts
from searchengine.frontier.worker.frontier import FrontierWorker
from searchengine.store.async_store import check_free_space
from searchengine.system.terminal import sanitize_line

logger = logging.getLogger(__name__)


class Supervisor:
    """Applies the operator's overrides, reads the job's counters, and checks disk and network."""

    def __init__(
        self,
        worker: FrontierWorker,
        seeder: Seeder,
        policies: PolicyChain,
        dns: DnsClient,
        config: Config,
        job_directory: Path | None,
        *,
        is_continuous: bool,
    ) -> None:
        self._worker = worker
        self._seeder = seeder
        self._policies = policies
        self._dns = dns
        self._config = config
        self._dns_micros = 0
        self._is_continuous = is_continuous
        self._last_warning = ""
        self._top_skipped_hosts: list[str] = []
        self._reported_budgets: set[ExhaustedBudget] = set()
        self.directories = [config.data_dir, *filter(None, [job_directory, config.warc_dir])]
        # As of the last poll: the overrides, and the job's counters over all runs and workers.
        self.overrides = Overrides()
        self.counters: Counter[str] = Counter()

    async def run(self) -> None:
        if not self.counters["requests"]:
            # No earlier run reached a server, so the local network may have caused its failures.
            self._worker.failures.reset_failures()
        while True:
            await asyncio.sleep(1)
            self.count_dns_time()
            await self.poll_job()
            await self.save_skipped_hosts()
            await self.report_budgets()
            self._check_network()

    async def poll_job(self) -> None:
        for directory in self.directories:
            check_free_space(directory, self._config.min_free_bytes)
        metadata = await self._worker.backend.call(
            lambda view: view.get_metadata(overrides.OVERRIDE_PREFIX)
        )
        self.overrides = Overrides.from_metadata(metadata)
        self._worker.frontier.apply_overrides(self.overrides)
        await self.read_counters()

    async def read_counters(self) -> None:
        self.counters = Counter(await self._worker.backend.call(lambda view: view.get_counters()))
        self._worker.links.set_fetched_count(self.counters["fetched"])
        self._policies.after_poll(self.counters)

    async def save_skipped_hosts(self) -> None:
        if (hosts := self._worker.links.skipped_urls.list_top_hosts()) != self._top_skipped_hosts:
            await self._worker.backend.call(save_top_hosts, hosts)
            self._top_skipped_hosts = hosts

    async def report_budgets(self) -> None:
        """Log each budget when it first rejects a link in this run, and save it for ``status``."""
        # The back end's thread adds to the dictionary, so it is copied first.
        exhausted = self._worker.backend.admission.exhausted_budgets.copy()
        budgets = {ExhaustedBudget(rule, host) for (rule, _), host in exhausted.items()}
        if new_budgets := sorted(budgets - self._reported_budgets):
            self._reported_budgets |= budgets
            for budget in new_budgets:
                logger.warning("%s: %s", sanitize_line(budget.subject), budget.format_warning())
            await self._worker.backend.call(save_exhausted_budgets, new_budgets)

    def count_dns_time(self) -> None:
        """Add the time of new DNS lookups to the job's counters.

        Lookups are shared and precede dispatch, so their time belongs to no single fetch.
        """
        if micros := int(self._dns.lookup_seconds * 1e6) - self._dns_micros:
            self._dns_micros += micros
            self._worker.links.counters["micros/dns"] += micros

    def _check_network(self) -> None:
        """Raise UserError if no host can be reached. A continuous crawl only logs a warning."""
        message = self._describe_network_error()
        if message and not self._is_continuous:
            raise UserError(message)
        if message and message != self._last_warning:
            self._last_warning = message
            logger.warning("%s; it will be tried again", sanitize_line(message))

    def _describe_network_error(self) -> str:
        failures = self._worker.failures
        if failures.outage_seconds > self._config.max_outage_seconds:
            return "no host could be reached for OUTAGE_GIVE_UP_SECONDS"
        may_be_unreachable = not (self.counters["requests"] or self._seeder.expects_more())
        if may_be_unreachable and (
            state := failures.find_unreachable_seed(all_seeded=self._seeder.is_done)
        ):
            origin = state.health.failing_origin
            return f"no seed can be reached; {origin}: {state.timing.backoff_reason}"
        return ""

    async def explain_empty_crawl(self, seeds: list[str]) -> str | None:
        """Return an error message if the finished job fetched no page, with an example URL."""
        counters = self.counters
        has_pages = counters["fetched"] or counters["pages/unchanged"]
        if has_pages or not (counters["done"] or counters["error"]):
            return None
        example = await self._worker.backend.call(_find_example_entry, seeds)
        return "no page could be fetched" + (
            f"; {example.entry.url}: {example.reason}" if example else ""
        )


def _find_example_entry(view: FrontierView, seeds: list[str]) -> StoredEntry | None:
    return next(iter(view.list_recent_errors(1)), None) or (
        view.find_entry(compute_url_key(seeds[0])) if seeds else None
    )
