"""Resolves host names to the addresses that the address guard allows."""

from collections.abc import Awaitable, Callable

from searchengine.fetch.dns import DnsClient
from searchengine.fetch.guard import AddressGuard, create_private_address_error
from searchengine.urls.normalization import get_host, get_port, is_ip_literal

# Returns whether the user passed a host and port as a seed, which exempts it from the guard.
SeedPredicate = Callable[[str, int], Awaitable[bool]]


class GuardedResolver:
    """Enforces the address guard: the client connects only to the addresses that it returns."""

    def __init__(
        self, dns: DnsClient, guard: AddressGuard | None, is_user_seed: SeedPredicate
    ) -> None:
        self._dns = dns
        self._guard = guard
        self._is_user_seed = is_user_seed

    async def resolve_allowed_addresses(self, host: str, port: int) -> list[str]:
        addresses = await self._dns.resolve_addresses(host)
        allowed = list(filter(self._guard.is_allowed, addresses)) if self._guard else addresses
        if not allowed and not await self._is_user_seed(host, port):
            raise create_private_address_error(host, addresses[0])
        return allowed or addresses

    async def resolve_proxy_addresses(self, host: str) -> list[str]:
        """Return all addresses of `host`. The user chose the proxy, so it may have any address."""
        return await self._dns.resolve_addresses(host)

    async def check_proxied_host(self, url: str) -> None:
        """Apply the guard if the host of `url` is an IP address or localhost.

        The proxy resolves every other name.
        """
        host = get_host(url)
        if is_ip_literal(host) or host.rpartition(".")[2] == "localhost":
            await self.resolve_allowed_addresses(host, get_port(url))

    async def check_all_addresses(self, url: str) -> None:
        """Raise FetchError if the guard rejects any address of the host of `url`.

        This is for a client that resolves the name again, and may connect to any of them.
        """
        host = get_host(url)
        for address in (await self._dns.resolve_host(host)).addresses:
            is_private = self._guard and not self._guard.is_allowed(address)
            if is_private and not await self._is_user_seed(host, get_port(url)):
                raise create_private_address_error(host, address)
