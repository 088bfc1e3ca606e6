"""The address guard, which keeps links from leading the crawler into a private network (SSRF)."""

from collections.abc import Iterable
from functools import lru_cache
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

from searchengine.errors import InvalidInputError
from searchengine.reasons import ErrorKind, FetchError

Address = IPv4Address | IPv6Address

_IPV4_EMBEDDING_NETWORKS = (ip_network("64:ff9b::/96"), ip_network("::ffff:0:0/96"))
_GLOBAL_IPV6 = ip_network("2000::/3")
# Reserved ranges that some releases of Python classify as global.
_RESERVED_NETWORKS = (
    ip_network("192.0.0.0/24"),
    ip_network("192.88.99.0/24"),
    ip_network("3fff::/20"),
)


def _unwrap_ipv4(address: Address) -> Address:
    if isinstance(address, IPv4Address):
        return address
    if any(address in network for network in _IPV4_EMBEDDING_NETWORKS):
        return IPv4Address(int(address) & 0xFFFFFFFF)
    return address.sixtofour or address


def _is_public(address: Address) -> bool:
    return (
        address.is_global
        and not address.is_multicast
        and (address.version == 4 or address in _GLOBAL_IPV6)
        and not any(address in network for network in _RESERVED_NETWORKS)
    )


class AddressGuard:
    """Allows public addresses, and those in `allowed_networks`."""

    def __init__(self, allowed_networks: Iterable[str] = ()) -> None:
        try:
            names = filter(None, map(str.strip, allowed_networks))
            self._allowed_networks = [ip_network(name, strict=False) for name in names]
        except ValueError as error:
            raise InvalidInputError(f"ALLOWED_NETWORKS: {error}") from None
        self.is_allowed = lru_cache(maxsize=8192)(self._is_allowed)

    def _is_allowed(self, text: str) -> bool:
        address = _unwrap_ipv4(ip_address(text))
        return _is_public(address) or any(address in network for network in self._allowed_networks)


def create_private_address_error(host: str, address: str) -> FetchError:
    subject = address if host.strip("[]") == address else f"{host} is at {address}, which"
    detail = f"{subject} is not a public address; to crawl it, add it to ALLOWED_NETWORKS"
    return FetchError(ErrorKind.REJECTED, "private address", detail)
