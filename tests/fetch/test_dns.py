"""Validation of the DNS servers that a user gives."""

import pytest


@pytest.mark.parametrize("server", ["dns.test", "127.0.0.1:abc"])
def test_malformed_dns_server_is_reported_without_a_traceback(web, project, server):
    site = web.start_site()
    (line,) = project.crawl(site, DNS_SERVERS=server, expected_status=1).output.splitlines()
    assert "DNS_SERVERS must be IP addresses" in line and server in line
    assert not site.requests
