"""Warns promptly about seeds that the crawl cannot use, and names the setting that fixes each."""

import asyncio
import json
import logging
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import islice

from searchengine import defaults
from searchengine.fetch.dns import DnsClient
from searchengine.fetch.guard import AddressGuard
from searchengine.frontier import overrides
from searchengine.frontier.admission import get_user_address_counter
from searchengine.frontier.contract import FrontierView, Queue, StoredEntry, compute_url_key
from searchengine.frontier.worker.synchronizer import BackendThread
from searchengine.status.skipped_urls import SkippedUrls
from searchengine.system.terminal import sanitize_line
from searchengine.urls.normalization import get_host

logger = logging.getLogger(__name__)

_MAX_CHECKED_SEEDS = 50
_MIN_POLL_SECONDS = 1.0
_MAX_POLL_SECONDS = 30
_POLL_GROWTH = 1.2
_NETWORKS_KEY = "allowed networks"


@dataclass
class SeedAddresses:
    """The host names among some seeds that the crawl cannot connect to."""

    # For each host that the address guard rejects, its addresses.
    private: dict[str, list[str]] = field(default_factory=dict)
    # For each host without an address, the resolver's error.
    unresolved: dict[str, str] = field(default_factory=dict)

    def format_setting(self, allowed_networks: Iterable[str] = ()) -> str:
        """Return the TOML line that adds the private addresses to ``allowed_networks``."""
        addresses = (address for group in self.private.values() for address in group)
        networks = dict.fromkeys(filter(None, (*allowed_networks, *addresses)))
        return f"ALLOWED_NETWORKS = {json.dumps(list(networks))}"

    def describe_private_hosts(self) -> list[str]:
        return [
            f"{host} is at {addresses[0]}, a private address, and will not be crawled."
            for host, addresses in self.private.items()
        ]

    def describe_unresolved_hosts(self) -> list[str]:
        return [
            f"{host} does not resolve ({error}). For an intranet host, give its full name,"
            " since DNS search domains are not used, or set DNS_SERVERS."
            for host, error in self.unresolved.items()
        ]


async def resolve_seeds(seeds: Iterable[str], dns: DnsClient, guard: AddressGuard) -> SeedAddresses:
    """Resolve the hosts of the first ``seeds``. IP addresses and localhost are always allowed."""
    hosts = dict.fromkeys(map(get_host, islice(seeds, _MAX_CHECKED_SEEDS)))
    names = [host for host in hosts if not get_user_address_counter(host, 0)]
    seed_addresses = SeedAddresses()
    for name, lookup in zip(
        names, await asyncio.gather(*map(dns.resolve_host, names)), strict=True
    ):
        if not lookup.addresses:
            seed_addresses.unresolved[name] = lookup.error
        elif not any(map(guard.is_allowed, lookup.addresses)):
            seed_addresses.private[name] = lookup.addresses
    return seed_addresses


async def warn_about_seeds(
    seeds: Iterable[str], dns: DnsClient, guard: AddressGuard, allowed_networks: Iterable[str]
) -> None:
    """Log the first ``seeds`` whose host names are private or do not resolve."""
    addresses = await resolve_seeds(seeds, dns, guard)
    for line in addresses.describe_private_hosts():
        setting = addresses.format_setting(allowed_networks)
        logger.warning("%s To crawl it, set %s and start again.", sanitize_line(line), setting)
    for line in addresses.describe_unresolved_hosts():
        logger.warning("%s", sanitize_line(line))


async def warn_about_failed_seeds(backend: BackendThread, seeds: Iterable[str]) -> None:
    """Poll the first ``seeds`` until they finish, and log each one that returns no page."""
    pending_urls = list(islice(seeds, _MAX_CHECKED_SEEDS))
    poll_seconds = _MIN_POLL_SECONDS
    while pending_urls:
        await asyncio.sleep(poll_seconds)
        poll_seconds = min(poll_seconds * _POLL_GROWTH, _MAX_POLL_SECONDS)
        for url in pending_urls.copy():
            stored = await backend.call(_find_final_entry, url)
            if stored and stored.queue >= Queue.DONE:
                pending_urls.remove(url)
                if problem := _describe_failure(stored):
                    logger.warning("%s", sanitize_line(f"The seed {url} gave no page: {problem}"))


def _find_final_entry(view: FrontierView, url: str) -> StoredEntry | None:
    """Return the entry of ``url``, or of the last admitted target of its redirects."""
    stored = view.find_entry(compute_url_key(url))
    for _ in range(defaults.REDIRECT_MAX_TIMES):
        if not (stored and stored.reason.cause == "redirect" and not stored.reason.rule):
            break
        stored = view.find_entry(compute_url_key(stored.reason.target)) or stored
    return stored


def _describe_failure(stored: StoredEntry) -> str | None:
    """Return why the finished entry ``stored`` has no page, with any fix, or None if it has one."""
    if stored.reason.cause == "private address":
        # Its detail names the setting, and the next start retries it without a command.
        return str(stored.reason)
    if stored.queue == Queue.ERROR:
        skipped_urls = SkippedUrls(stored.entry.host, stored.reason.cause, 1, is_error=True)
        return f"{stored.reason}. To fetch it: {skipped_urls.describe_fix('')}"
    return str(stored.reason) if stored.reason.rule else None


def retry_private_addresses(view: FrontierView, allowed_networks: Iterable[str]) -> None:
    """Requeue the URLs that the address guard rejected, if ALLOWED_NETWORKS has gained an entry."""
    networks = set(filter(None, allowed_networks))
    if networks <= set(view.get_metadata(_NETWORKS_KEY).get(_NETWORKS_KEY, "").split()):
        return
    if view.get_counters().get("error/private address"):
        # Otherwise their origins would stay closed, and the URLs would fail without a request.
        view.set_metadata({overrides.FAILURES_RESET_KEY: repr(time.time())})
        view.requeue_errors(cause="private address")
    view.set_metadata({_NETWORKS_KEY: " ".join(sorted(networks))})
