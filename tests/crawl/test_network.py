"""The address guard, DNS, TLS, proxies and outages. Every address here is on loopback."""

import operator
import socket
import ssl
import time
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler
from socketserver import StreamRequestHandler

import pytest
import trustme

from searchengine.fetch import tls
from tests.project import wait_until
from tests.web import Response, make_html, make_proxy_route, serve_leaf_page

CLOCK_SPEED = 4


def test_links_cannot_lead_to_private_addresses(web, project):
    seed = web.start_site(default=serve_leaf_page)
    private_site = web.start_site(default=serve_leaf_page, address="127.0.0.1")
    other_port = web.start_site(default=serve_leaf_page, address=seed.address)
    hosts = ["127.0.0.1", "2130706433", "0x7f.1", "[::ffff:127.0.0.1]", "localhost", "inner.test"]
    url_by_name = seed.url("/named", host="seed.test")
    seed.routes["/"] = make_html(
        *(private_site.url(host=host) for host in hosts), other_port.url(), url_by_name
    )
    dns = web.start_dns({"inner.test": "127.0.0.1", "seed.test": seed.address})
    project.crawl(seed, DNS_SERVERS=dns.address)
    assert (private_site.requests, other_port.requests, seed.paths) == ([], [], ["/"])
    assert project.read_counters()["error/private address"] == 6


def test_name_that_later_resolves_to_a_private_address_is_rejected(web, project):
    allowed_site = web.start_site(default=serve_leaf_page, address="127.2.0.1")
    with socket.create_server(("127.3.0.1", allowed_site.port)) as private_listener:
        dns = web.start_dns({"moves.test": allowed_site.address})
        options = {"DNS_SERVERS": dns.address, "ALLOWED_NETWORKS": "127.2.0.0/16"}
        project.crawl(allowed_site.url(host="moves.test"), **options)
        dns.names["moves.test"] = "127.3.0.1"
        later_url = allowed_site.url("/later", host="moves.test")
        project.crawl(later_url, **options)
        assert "private address" in project.read_url_state(later_url)
        private_listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            private_listener.accept()


def test_error_for_a_privately_resolving_seed_names_allowed_networks(web, project):
    site = web.start_site(default=serve_leaf_page)
    dns = web.start_dns({"intranet.test": site.address})
    run = project.crawl(site.url(host="intranet.test"), DNS_SERVERS=dns.address, expected_status=1)
    assert "ALLOWED_NETWORKS" in run.output
    assert not site.requests


def test_localhost_and_ipv6_seeds_are_crawled(web, project):
    try:
        ipv6_site = web.start_site(default=serve_leaf_page, address="::1")
    except OSError:
        pytest.skip("this machine has no IPv6 loopback")
    ipv4_site = web.start_site(default=serve_leaf_page, address="127.0.0.1")
    project.crawl(ipv6_site, f"localhost:{ipv4_site.port}")
    dns = web.start_dns({"six.test": "::1"})
    project.crawl(ipv6_site.url(host="six.test"), DNS_SERVERS=dns.address, ALLOWED_NETWORKS="::1")
    assert len(project.read_records()) == 3


def create_tls_context(authority, name, **validity):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert(name, **validity).configure_cert(context)
    return context


@pytest.fixture
def authority(project):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(project.directory / "ca.pem")
    project.env["SSL_CERT_FILE"] = str(project.directory / "ca.pem")
    return authority


def test_certificates_are_verified(web, project, authority):
    contexts = {
        "127.4.0.1": create_tls_context(authority, "127.4.0.1"),
        "127.4.0.2": create_tls_context(
            authority, "127.4.0.2", not_after=datetime(2020, 1, 1, tzinfo=UTC)
        ),
        "127.4.0.3": create_tls_context(trustme.CA(), "127.4.0.3"),
        "127.4.0.4": create_tls_context(authority, "other.test"),
    }
    valid_site, *invalid_sites = [
        web.start_site(None, serve_leaf_page, address, context)
        for address, context in contexts.items()
    ]
    project.crawl(valid_site, *invalid_sites)
    assert list(project.read_pages()) == [valid_site.url()]
    assert all(
        project.read_url_state(site.url()).startswith("error: certificate")
        for site in invalid_sites
    )
    assert "expired" in project.read_url_state(invalid_sites[0].url())


@pytest.mark.parametrize("version", [ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3])
def test_new_connection_resumes_only_the_tls_session_of_its_own_host(
    web, project, authority, version
):
    def handle_request(request):
        session_reuse_flags.append(request.connection.session_reused)
        text = make_html(*(f"/{n}" for n in range(5)), text=request.path)
        return Response(text, headers={"Connection": "close"})

    session_reuse_flags = []
    context = create_tls_context(authority, "127.4.0.1")
    context.maximum_version = version
    site = web.start_site({"/robots.txt": handle_request}, handle_request, "127.4.0.1", context)
    mismatched_site = web.start_site(None, serve_leaf_page, "127.4.0.2", context)
    site.routes["/4"] = make_html(mismatched_site.url())
    project.crawl(site, ALLOWED_NETWORKS="127.4.0.0/24", DOWNLOAD_DELAY=0.05)
    assert session_reuse_flags == [False] + [True] * 5
    assert project.read_url_state(mismatched_site.url()).startswith("error: certificate")
    assert not mismatched_site.requests


def test_next_connection_is_opened_during_the_delay_and_its_request_waits(
    web, project, monkeypatch
):
    def set_up_connection(handler):
        connection_times.append(time.monotonic())
        StreamRequestHandler.setup(handler)

    def handle_request(request):
        text = make_html("/1", "/2", "/3", text=request.path)
        return Response(text, headers={"Connection": "close"})

    connection_times = []
    monkeypatch.setattr(BaseHTTPRequestHandler, "setup", set_up_connection)
    site = web.start_site({"/robots.txt": handle_request}, handle_request)
    project.crawl(site, DOWNLOAD_DELAY=0.4)
    request_times = [request.time for request in site.requests]
    assert len(connection_times) == len(request_times) == 5
    assert min(site.get_request_intervals()) >= 0.4
    assert min(map(operator.sub, connection_times[1:], request_times)) < 0.4


def test_tls_renegotiation_is_disabled():
    assert tls.create_tls_context(verify=True).options & ssl.OP_NO_RENEGOTIATION


def test_built_in_portals_are_fetched_through_proxies(web, project, authority):
    from searchengine.spiders.portal import PORTALS

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert(*(url.split("/")[2] for url in PORTALS)).configure_cert(context)

    def serve_front_page(request):
        return make_html("http://127.0.0.1:9/", "http://localhost:9/", text=request.headers["Host"])

    for scheme, site in (
        ("http", web.start_site(None, serve_front_page)),
        ("https", web.start_site(None, serve_front_page, tls=context)),
    ):
        proxy = web.start_site(default=make_proxy_route(site))
        project.env[f"{scheme}_proxy"] = proxy.url("").replace("//", "//user:hush@")
    run = project.crawl(LOG_LEVEL="DEBUG")
    assert sorted(project.read_pages()) == sorted(PORTALS)
    assert all(request.headers["Proxy-Authorization"] for request in proxy.requests)
    assert not any(request.headers["Proxy-Authorization"] for request in site.requests)
    assert project.read_counters()["error/private address"] == 2
    assert "hush" not in run.output


def test_crawl_without_a_reachable_seed_reports_it_and_can_be_resumed(web, project):
    project.accelerate_clock(CLOCK_SPEED)
    site = web.start_site(default=serve_leaf_page)
    site.stop()
    dns = web.start_dns({})
    run = project.crawl(site, "nowhere.test", DNS_SERVERS=dns.address, expected_status=1)
    assert "no seed can be reached" in run.output
    site.start()
    project.crawl(DNS_SERVERS=dns.address, CLOSESPIDER_ITEMCOUNT=1)
    assert list(project.read_pages()) == [site.url()]


def test_hanging_dns_lookups_do_not_block_other_hosts(web, project):
    site = web.start_site({"/": make_html(*(f"/{n}" for n in range(20)))}, serve_leaf_page)
    dns = web.start_dns({"*.hangs.test": None})
    hanging_names = [f"h{n}.hangs.test" for n in range(300)]
    project.crawl(
        *hanging_names, site, DNS_SERVERS=dns.address, DNS_TIMEOUT=600, CLOSESPIDER_ITEMCOUNT=21
    )
    assert len(project.read_records()) == 21


@pytest.mark.long
def test_urls_of_dead_hosts_and_ports_fail_without_an_attempt_for_each(web, project):
    project.accelerate_clock(CLOCK_SPEED)
    site = web.start_site(default=serve_leaf_page)
    dead_host = web.start_site()
    dead_port = web.start_site(address=site.address)
    urls = [other.url(f"/{n}") for other in (dead_host, dead_port) for n in range(1500)]
    site.routes["/"] = make_html(dead_port.url(), "/alive", *urls)
    dead_host.stop()
    dead_port.stop()
    project.crawl(site, ALLOWED_NETWORKS="127.0.0.0/8")
    counters = project.read_counters()
    assert (counters["error/connect"], counters["done"]) == (3001, 2)


@pytest.mark.long
def test_host_that_has_served_pages_is_retried_throughout_a_short_outage(web, project):
    project.accelerate_clock(CLOCK_SPEED)
    site = web.start_site({"/": make_html(*(f"/{n}" for n in range(300)))}, serve_leaf_page)
    run = project.start_crawl(site, DOWNLOAD_DELAY=0.01 * CLOCK_SPEED)
    wait_until(lambda: len(site.requests) > 5)
    site.stop()
    time.sleep(36 / CLOCK_SPEED)
    assert run.process.poll() is None
    assert project.read_counters()["error"] == 0


@pytest.mark.parametrize("failing_part", ["servers", "dns"])
def test_local_network_outage_pauses_the_crawl_and_fails_no_url(web, project, failing_part):
    project.accelerate_clock(CLOCK_SPEED)
    sites = [web.start_site(default=serve_leaf_page) for _ in range(4)]
    dns = web.start_dns({f"h{n}.test": site.address for n, site in enumerate(sites)})
    dns.ttl = 300
    urls = [site.url(host=f"h{n}.test") for n, site in enumerate(sites)]

    def start_dns_outage(request):
        dns.is_down = True
        return make_html(*urls[2:], *(f"/{n}" for n in range(10)))

    sites[1].routes["/"] = start_dns_outage
    sites[0].routes["/"] = make_html(urls[1], *(f"/{n}" for n in range(10)))
    options = {
        "DNS_SERVERS": dns.address,
        "DNS_TIMEOUT": 0.5 * CLOCK_SPEED,
        "ALLOWED_NETWORKS": "127.0.0.0/8",
    }
    run = project.start_crawl(urls[0], DOWNLOAD_DELAY=0.2 * CLOCK_SPEED, **options)
    wait_until(lambda: dns.is_down)
    if failing_part == "servers":
        wait_until(lambda: len(sites[1].paths) > 1)
        for site in sites:
            site.stop()
        dns.is_down = False
    wait_until(lambda: "pausing" in run.output)
    time.sleep(8 / CLOCK_SPEED)
    dns.is_down = False
    for site in sites if failing_part == "servers" else ():
        site.start()
    run.wait()
    assert (project.read_counters()["error"], len(project.read_records())) == (0, 24)


def test_dns_search_domains_are_not_used(web, project):
    project.accelerate_clock(CLOCK_SPEED)
    site = web.start_site(default=serve_leaf_page)
    dns = web.start_dns({})
    project.env["LOCALDOMAIN"] = "corp.test"
    site.routes["/"] = make_html(site.url(host="inner"))
    run = project.start_crawl(site, DNS_SERVERS=dns.address)
    wait_until(lambda: len(dns.queried_names) > 3 or run.process.poll() is not None)
    assert set(dns.queried_names) == {"inner"}
