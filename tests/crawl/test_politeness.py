"""Delays, retries and redirects, as servers see them."""

import signal
import threading
import time
from email.utils import formatdate

from tests.project import wait_until
from tests.web import (
    Response,
    hang_until_disconnect,
    make_html,
    make_redirect,
    reset_connection,
    serve_in_sequence,
    serve_leaf_page,
)

CLOCK_SPEED = 4


def test_default_delay_is_one_second_and_the_user_agent_names_the_crawler(web, project):
    project.accelerate_clock(CLOCK_SPEED)
    site = web.start_site(
        {
            "/": make_redirect("/a"),
            "/a": serve_in_sequence(reset_connection, Response("", 500), make_html()),
        }
    )
    project.crawl(site, DOWNLOAD_DELAY=None)
    assert site.paths == ["/", "/a", "/a", "/a"]
    assert min(site.get_request_intervals()) * CLOCK_SPEED >= 1
    assert {request.headers["User-Agent"].split("/")[0] for request in site.requests} == {
        "searchengine"
    }


def test_delay_holds_with_several_requests_in_flight(web, project):
    site = web.start_site({"/": make_html(*(f"/{n}" for n in range(12)))}, serve_leaf_page)
    project.crawl(site, DOWNLOAD_DELAY=0.1, CONCURRENT_REQUESTS_PER_DOMAIN=4)
    assert len(site.paths) == 13
    assert min(site.get_request_intervals()) >= 0.1


def test_crawl_delay_holds_across_a_stop_and_a_kill(web, project):
    site = web.start_site(
        {"/robots.txt": "User-agent: *\nCrawl-delay: 3", "/": make_html("/a")}, serve_leaf_page
    )
    for request_count, signal_number in ((1, signal.SIGINT), (2, signal.SIGKILL)):
        run = project.start_crawl(site)
        wait_until(lambda request_count=request_count: len(site.requests) >= request_count)
        time.sleep(0.3)
        run.process.send_signal(signal_number)
        run.wait(None)
    project.crawl(site)
    assert site.paths[-1] == "/a"
    assert min(site.get_request_intervals()) >= 3


def test_retry_after_backs_off_the_whole_host(web, project):
    def send_retry_after_date(_):
        return Response("", 503, {"Retry-After": formatdate(time.time() + 4, usegmt=True)})

    sites = [
        web.start_site(
            {"/": make_html("/a", "/b"), "/a": serve_in_sequence(first_response, "<p>a")},
            serve_leaf_page,
        )
        for first_response in (Response("", 429, {"Retry-After": "3"}), send_retry_after_date)
    ]
    throttling_site = web.start_site({"/": Response("", 429, {"Retry-After": "999999999"})})
    project.crawl(*sites, throttling_site, throttling_site.url("/a"))
    for site in sites:
        assert site.get_request_intervals()[2] >= 3
        assert site.url("/a") in project.read_pages()
    assert project.read_url_state(throttling_site.url()) == "error: HTTP 429"
    assert project.read_url_state(throttling_site.url("/a")).startswith("error: retry-after")


def test_slow_host_gets_a_longer_delay(web, project):
    def serve_slowly(request):
        time.sleep(0.3)
        return serve_leaf_page(request)

    site = web.start_site({"/": make_html(*(f"/{n}" for n in range(5)))}, serve_slowly)
    project.crawl(site, DOWNLOAD_DELAY=0.01)
    assert site.get_request_intervals()[-1] >= 0.3 + 0.4


def test_requests_in_flight_to_one_address_are_capped(web, project):
    lock = threading.Lock()
    in_flight = set()
    in_flight_counts = []

    def serve_slowly(request):
        with lock:
            in_flight.add(request)
            in_flight_counts.append(len(in_flight))
        time.sleep(0.1)
        in_flight.remove(request)
        return serve_leaf_page(request)

    site = web.start_site({"/robots.txt": serve_slowly}, serve_slowly)
    dns = web.start_dns({"*.shared.test": site.address})
    seeds = [site.url(host=f"h{n}.shared.test") for n in range(90)]
    project.crawl(*seeds, DNS_SERVERS=dns.address, ALLOWED_NETWORKS="127.0.0.0/8")
    assert len(project.read_records()) == 90
    assert 1 < max(in_flight_counts) <= 8


def test_retry_backoff_doubles_and_a_failing_page_does_not_block_its_host(web, project):
    project.accelerate_clock(CLOCK_SPEED)
    site = web.start_site(
        {"/": make_html("/bad", "/hangs", "/good"), "/bad": Response("", 500)}, serve_leaf_page
    )
    site.routes["/hangs"] = hang_until_disconnect
    project.crawl(site, DOWNLOAD_TIMEOUT=CLOCK_SPEED)
    times = site.get_request_times("/bad")
    assert [(times[n + 1] - times[n]) * CLOCK_SPEED >= 2**n for n in range(3)] == [True] * 3
    assert site.get_request_times("/good")[0] < times[-1]
    assert project.read_url_state(site.url("/bad")) == "error: HTTP 500"
    assert project.read_url_state(site.url("/hangs")).startswith("error: timeout")


def test_redirects_are_followed_or_rejected_with_a_reason(web, project):
    def require_cookie(request):
        if request.headers["Cookie"] == "ok=1":
            return "<p>through"
        return make_redirect(request.path, Set_Cookie="ok=1; Path=/")

    def redirect_to_session_url(request):
        return make_redirect("/session;jsessionid=7")

    private_site = web.start_site(default=serve_leaf_page)
    routes = {
        "/cookie": require_cookie,
        "/session": redirect_to_session_url,
        "/raw": make_redirect("/\xd6\xd0"),
        "/blocked": make_redirect("/no"),
        "/private": make_redirect(private_site.url()),
        "/loop": make_redirect("/loop2"),
        "/file": make_redirect("file:///etc/passwd"),
        "/broken": make_redirect("http://[x"),
        "/far/0": None,
    }
    site = web.start_site(
        {"/": make_html(*routes, "/plain"), **routes, "/loop2": make_redirect("/loop")},
        serve_leaf_page,
    )
    site.routes |= {f"/far/{n}": make_redirect(f"/far/{n + 1}") for n in range(30)}
    site.routes["/robots.txt"] = "User-agent: *\nDisallow: /no"
    project.crawl(site)
    stored_paths = ["/", "/%D6%D0", "/cookie", "/plain", "/session"]
    assert sorted(url for _, url in project.read_records()) == list(map(site.url, stored_paths))
    assert [request.path for request in site.requests if not request.headers["Cookie"]][
        -1
    ] == "/cookie"
    assert not private_site.requests
    assert "ALLOWED_NETWORKS" in project.read_url_state(private_site.url())
    assert project.read_url_state(site.url("/no")) == "done: refused: robots"
    assert project.read_url_state(site.url("/loop2")).startswith("error: redirect loop")
    assert project.read_url_state(site.url("/far/10")).startswith("error: too many redirects")
    assert project.read_url_state(site.url("/file")).startswith("error: bad redirect")
