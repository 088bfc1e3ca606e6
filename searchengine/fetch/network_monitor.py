"""Distinguishes an outage of the local network from failures of the crawled hosts."""

import asyncio
import logging
import random
from itertools import batched

from searchengine.fetch.dns import DnsClient
from searchengine.system import clock
from searchengine.urls.normalization import get_host, get_port, is_ip_literal

logger = logging.getLogger(__name__)

_MAX_TARGETS = 32
# Once there are _MAX_TARGETS, at most one is replaced in this interval.
_TARGET_INTERVAL_SECONDS = 0.05
_CONCURRENT_PROBES = 4
_PROBE_TIMEOUT_SECONDS = 4


class NetworkMonitor:
    """After a host fails, checks whether the hosts that responded earlier are still reachable.

    A probe is an uncached DNS lookup and a TCP connection. It sends no request.
    """

    def __init__(self, dns: DnsClient) -> None:
        self._dns = dns
        # The address at which each host and port responded. A probe connects to no other.
        self._targets: dict[tuple[str, int], str] = {}
        # The failures since the last check.
        self._failed_hosts: set[str] = set()
        self._has_dns_failure = False
        self._last_failure_at = 0.0
        self._last_response_at = 0.0
        self._next_target_at = 0.0
        self.has_connected = False
        # Failures before `confirmed_at` were caused by the hosts. Those before `recovered_at` may
        # have been caused by a local outage. `down_since` is 0 while the network is up.
        self.confirmed_at = 0.0
        self.recovered_at = 0.0
        self.down_since = 0.0

    def record_response(self, url: str, address: str) -> None:
        self._last_response_at = now = clock.now()
        if len(self._targets) < _MAX_TARGETS or now > self._next_target_at:
            self._next_target_at = now + _TARGET_INTERVAL_SECONDS
            self.add_target(get_host(url), get_port(url), address)

    def add_target(self, host: str, port: int, address: str) -> None:
        self._targets[host, port] = address
        if len(self._targets) > _MAX_TARGETS:
            del self._targets[next(iter(self._targets))]

    def record_failure(self, host: str, *, is_dns_failure: bool = False) -> None:
        self._last_failure_at = clock.now()
        self._has_dns_failure |= is_dns_failure
        if len(self._failed_hosts) < _MAX_TARGETS:
            self._failed_hosts.add(host)

    async def run(self) -> None:
        while True:
            outage_seconds = clock.now() - self.down_since if self.down_since else 0
            await asyncio.sleep(min(1 + outage_seconds / 10, 10))
            if self._failed_hosts or self.down_since:
                await self._check_connectivity()

    async def _check_connectivity(self) -> None:
        checked_at = clock.now()
        failed_hosts, self._failed_hosts = self._failed_hosts, set()
        has_dns_failure, self._has_dns_failure = self._has_dns_failure, False
        hosts = {host for host, _ in self._targets}
        if not self.down_since and (not hosts or len(hosts | failed_hosts) == 1):
            # There is no other host to probe.
            self.confirmed_at = checked_at
        elif not (self.down_since or has_dns_failure) and self._last_response_at > checked_at - 1:
            # A recent response shows that the network was up, but not for a later failure.
            self.confirmed_at = self._last_response_at
            if self._last_failure_at > self.confirmed_at:
                self._failed_hosts = failed_hosts
        elif await self._probe_targets():
            self.confirmed_at = checked_at
            if self.down_since:
                logger.warning("The network is reachable again; resuming the crawl")
                self.down_since = 0
                self.recovered_at = clock.now()
        elif not self.down_since:
            logger.warning("No host that responded earlier is reachable; pausing until one is")
            self.down_since = checked_at

    async def _probe_targets(self) -> bool:
        targets = random.sample(list(self._targets.items()), len(self._targets))
        for batch in batched(targets, _CONCURRENT_PROBES, strict=False):
            probes = (self._is_reachable(host, port, address) for (host, port), address in batch)
            if any(await asyncio.gather(*probes)):
                return True
        return False

    async def _is_reachable(self, host: str, port: int, address: str) -> bool:
        try:
            async with asyncio.timeout(_PROBE_TIMEOUT_SECONDS):
                if not is_ip_literal(host):
                    result = await asyncio.shield(self._dns.start_lookup(host))
                    if not result.addresses:
                        return False
                _, writer = await asyncio.open_connection(address, port)
        except OSError:
            return False
        writer.close()
        return True
