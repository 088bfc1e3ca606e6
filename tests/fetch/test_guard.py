"""The address guard as a pure function. These tests open no socket."""

import pytest

from searchengine.fetch.guard import AddressGuard

PRIVATE_ADDRESSES = """
0.0.0.0 10.1.2.3 100.64.0.1 127.0.0.1 169.254.169.254 172.16.0.1 192.0.0.8 192.168.1.1
198.18.0.1 203.0.113.9 224.0.0.1 240.0.0.1 255.255.255.255 :: ::1 ::7f00:1 ::ffff:10.0.0.1 fe80::1
fec0::1 fd00::1 ff0e::1 64:ff9b::a00:1 64:ff9b:1::1 2002:7f00:1:: 2001::1 2001:db8::1"""


@pytest.mark.parametrize("address", PRIVATE_ADDRESSES.split())
def test_non_global_addresses_are_rejected(address):
    assert not AddressGuard().is_allowed(address)


@pytest.mark.parametrize(
    "address", ["1.2.3.4", "2400:cb00::1", "::ffff:1.2.3.4", "64:ff9b::102:304"]
)
def test_global_addresses_are_allowed(address):
    assert AddressGuard().is_allowed(address)


def test_allowed_networks_are_exempt():
    guard = AddressGuard(["10.0.0.0/8", " fd00::/8", "192.168.1.7"])
    assert all(map(guard.is_allowed, ["10.9.9.9", "::ffff:10.0.0.1", "fd00::1", "192.168.1.7"]))
    assert not guard.is_allowed("192.168.1.8")
