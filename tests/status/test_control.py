"""The control commands, checked by the requests that the crawled servers receive."""

import threading
import time
from contextlib import closing, nullcontext

import pytest

from searchengine.errors import InvalidInputError
from searchengine.frontier.contract import ChangeBatch, Entry, LeaseRequest, Queue, Transition
from searchengine.frontier.sqlite.backend import SqliteBackend
from searchengine.reasons import Reason
from searchengine.status import job_controller
from searchengine.urls.user_input import parse_user_host
from tests.project import override_constants, wait_until
from tests.status.conftest import serve_endless_chain, wait_for_requests
from tests.web import (
    Response,
    hang_until_disconnect,
    make_html,
    make_redirect,
    serve_in_sequence,
    serve_leaf_page,
)


def receives_no_requests(site, reference_site):
    """Return whether `site` receives no request while `reference_site` receives several."""
    wait_for_requests(reference_site, 3)
    request_count = len(site.requests)
    wait_for_requests(reference_site, 6)
    return len(site.requests) == request_count


def test_every_command_takes_effect_on_a_running_crawl(job, web):
    site, reference_site, late_site = (
        web.start_site(default=serve_endless_chain) for _ in range(3)
    )
    run = job.start_crawl(site, reference_site, scope="host", DOWNLOAD_DELAY=0.1)
    wait_for_requests(site, 3)

    assert job.run_command("block", site.url("/any/page")).startswith(f"Blocked {site.address}.")
    assert receives_no_requests(site, reference_site)
    assert job.wait_for_report(lambda report: report.errors).errors == {"blocked": 1}
    assert "1 URL requeued" in job.run_command("unblock", site.address)
    wait_for_requests(site, 3)

    job.run_command("delay", site.address, "0.3")
    wait_for_requests(site, 4)
    assert min(site.get_request_intervals()[-2:]) >= 0.3

    assert job.run_command("seed", late_site.url(), site.url()).startswith(
        "Added 1 seed; the job already"
    )
    wait_for_requests(late_site, 4)

    job.run_command("pause")
    report = job.wait_for_report(
        lambda report: report.limit == "paused" and not report.workers[0].active_request_count
    )
    assert report.overrides == [["pause"], ["delay", site.address, "0.3"]]
    request_count = len(reference_site.requests)
    time.sleep(0.5)
    assert len(reference_site.requests) == request_count
    assert job.run_command("resume") == "Resumed.\n"
    wait_for_requests(reference_site, 3)

    assert job.run_command("retry") == "0 URLs requeued.\n"
    assert run.process.poll() is None
    assert len(set(site.paths)) == len(site.paths)


@pytest.mark.parametrize(
    ("seed_source", "rule"),
    [
        ("redirect", {"scope": "host"}),
        ("command", {"scope": "host"}),
        ("command", {"SUBDOMAIN_BUDGET": 1}),
    ],
)
def test_rejected_link_is_followed_once_its_host_has_a_seed(job, web, seed_source, rule):
    late_site = web.start_site({"/": make_html("/x")}, serve_leaf_page)
    sibling_site = web.start_site(default=serve_leaf_page)
    seed_url, linked_url = (late_site.url(path, host="late.example.test") for path in ("/", "/x"))
    early_site = web.start_site(
        {"/": make_html(sibling_site.url(host="example.test"), linked_url, "/next")},
        serve_leaf_page,
    )

    def serve_last_seed(_):
        wait_until(lambda: "/next" in early_site.paths)
        if seed_source == "redirect":
            return make_redirect(seed_url)
        with job.open_controller() as controller:
            controller.add_seeds([seed_url])
        return make_html()

    dns = web.start_dns(
        {"late.example.test": late_site.address, "example.test": sibling_site.address}
    )
    network_settings = {"DNS_SERVERS": dns.address, "ALLOWED_NETWORKS": "127.0.0.0/8"}
    job.start_crawl(
        early_site, web.start_site({"/": serve_last_seed}), **rule, **network_settings
    ).wait()
    assert late_site.paths == ["/", "/x"]


def test_429_is_attributed_to_the_delay_in_effect_when_it_was_requested(job, web):
    site = web.start_site(default=serve_endless_chain)
    delay_was_set = threading.Event()
    condition_was_read = threading.Event()

    def throttle_after(event):
        return lambda _: event.wait(60) and Response(status=429, headers={"Retry-After": "1"})

    def read_condition_after(count):
        wait_until(lambda: len(site.get_request_times("/1")) > count)
        return job.wait_for_report(lambda report: report.hosts).hosts[0].condition

    site.routes["/1"] = serve_in_sequence(
        throttle_after(delay_was_set), throttle_after(condition_was_read), hang_until_disconnect
    )
    job.start_crawl(site, DOWNLOAD_DELAY=0.05)
    wait_until(lambda: "/1" in site.paths)
    job.run_command("delay", site.address, "0.2")
    delay_was_set.set()
    assert read_condition_after(1) == "ok"
    condition_was_read.set()
    assert read_condition_after(2) == "rate-limiting"


def test_overrides_of_a_stopped_job_apply_when_it_runs_again(job, web):
    routes = {
        "/": make_html("/flaky", "/gone"),
        "/flaky": serve_in_sequence(Response("", 503), make_html("/x/1", "/y")),
    }
    site = web.start_site(routes | {"/gone": Response("", 404)}, serve_leaf_page)
    late_site = web.start_site(default=serve_leaf_page)
    job.start_crawl(site, RETRY_TIMES=0).wait()
    assert job.run_command("retry", "--cause", "503").startswith(
        "1 URL requeued. No crawl is running"
    )
    job.run_command("block", "--pattern", "/x/")
    seed_file = job.project.directory / "more.txt"
    seed_file.write_text(f"{late_site.url('/1')}\nnot a seed\n")
    assert "line 2" in job.run_command("seed", late_site.url("/0"), seed_file, expected_status=2)
    seed_file.write_text(f"{late_site.url('/2')}\n")
    job.run_command("seed", seed_file)
    job.start_crawl(site).wait()
    assert (site.paths[3:], late_site.paths) == (["/flaky", "/y"], ["/2"])
    assert job.explain_url(site.url("/x/1")).reason == "blocked: pattern /x/"
    assert "1 URL requeued" in job.run_command("unblock", "--pattern", "/x/")

    with job.open_controller() as controller:
        for method, *arguments in [
            (controller.block_urls, [], []),
            (controller.block_urls, [site.address, "two words"], []),
            (controller.block_urls, [], ["("]),
            (controller.block_urls, [], ["x|"]),
            (controller.block_urls, [], ["新闻"]),
            (controller.unblock_urls, [site.address], []),
            (controller.retry_errors, ["unknown.test"], None),
            (controller.retry_errors, [], "HTTP 500"),
            *(
                (controller.set_delay, site.address, delay)
                for delay in ("-1", "nan", "inf", "1e9", "soon", "")
            ),
        ]:
            with pytest.raises(InvalidInputError):
                method(*arguments)
    assert job.read_report().overrides == []


def test_controller_returns_typed_results(job, web):
    site = web.start_site({"/": make_html("/gone"), "/gone": Response("", 404)})
    job.start_crawl(site).wait()
    stopped = job_controller.Acknowledgement(is_running=False, pending_workers=[])
    with job.open_controller() as controller:
        assert controller.set_paused(True) == (stopped, False)
        assert controller.set_paused(False).was_paused
        blocked = controller.block_urls([site.url(), "Other.test"], [])
        assert blocked.hosts == {site.address: True, "other.test": False}
        assert controller.unblock_urls([site.address], []).requeued_count == 0
        assert controller.set_delay(site.url(), "2s") == (stopped, site.address, True, 2, 0)
        assert controller.set_delay(site.url(), "default").delay_seconds is None
        assert controller.retry_errors([], "404") == (stopped, 1, 0)
        assert controller.add_seeds([site.url(), site.url("/new")]) == (stopped, 1, 1)


def test_no_command_shortens_a_retry_after_but_block_fails_the_waiting_urls(job, web):
    reference_site = web.start_site(default=serve_endless_chain)
    limited_site = web.start_site(
        {"/": make_html("/1", "/2")}, Response("", 429, {"Retry-After": 3000})
    )
    job.start_crawl(limited_site, reference_site, DOWNLOAD_DELAY=0.1)
    wait_for_requests(limited_site, 3)
    report = job.wait_for_report(
        lambda report: any(host.wait_seconds > 2900 for host in report.hosts)
    )
    assert [(finding.kind, finding.subject) for finding in report.findings] == [
        ("rate-limiting", limited_site.address)
    ]
    assert "next request is in 50 min" in job.explain_url(limited_site.url("/2")).summary
    assert "1 host rescheduled" in job.run_command("retry", limited_site.address)
    assert receives_no_requests(limited_site, reference_site)
    job.wait_for_report(lambda report: any(host.wait_seconds > 2900 for host in report.hosts))
    job.run_command("block", limited_site.address)
    job.wait_for_report(lambda report: report.errors == {"blocked": 2})
    job.run_command("unblock", limited_site.address)
    assert receives_no_requests(limited_site, reference_site)
    assert limited_site.paths == ["/", "/1"]


def test_retry_requeues_the_urls_of_an_abandoned_host(job, web):
    reference_site = web.start_site(default=serve_endless_chain)
    robots_route = serve_in_sequence(
        Response("User-agent: *\nCrawl-delay: 9999"), Response("", 404)
    )
    site = web.start_site({"/robots.txt": robots_route}, serve_leaf_page)
    job.start_crawl(site, reference_site, DOWNLOAD_DELAY=0.1)
    wait_for_requests(site, 1)
    [finding] = job.wait_for_report(lambda report: report.findings and report.error).findings
    assert (finding.kind, finding.command) == ("given up", f"retry {site.address}")
    job.run_command("retry", site.address)
    wait_until(lambda: site.paths)
    job.wait_for_report(lambda report: not report.findings and not report.error)


def test_shorter_delay_reschedules_a_waiting_host(job, web):
    site = web.start_site(default=serve_endless_chain)
    job.start_crawl(site, DOWNLOAD_DELAY=900)
    wait_for_requests(site, 1)
    job.wait_for_report(
        lambda report: report.limit == "politeness" and report.hosts[0].wait_seconds > 800
    )
    job.run_command("delay", site.address, "0.2")
    wait_for_requests(site, 2)
    assert min(site.get_request_intervals()) >= 0.2


def test_worker_that_does_not_acknowledge_is_named(job, web, monkeypatch):
    site = web.start_site(default=serve_endless_chain)
    run = job.start_crawl(site, DOWNLOAD_DELAY=900)
    wait_for_requests(site, 1)
    job.wait_for_report(lambda report: report.workers)
    # An embedded worker that is suspended within a transaction would keep the write lock.
    with job.open_view() as view, nullcontext() if job.redis else view._db.transaction():
        run.suspend()
    job.project.preamble += override_constants(job_controller, _ACK_TIMEOUT_SECONDS=0.2)
    assert f":{run.process.pid} has not yet confirmed" in job.run_command("pause")
    monkeypatch.setattr("searchengine.status.workers.HEARTBEAT_TIMEOUT_SECONDS", 0.1)
    assert job.read_report().state == "stalled"


@pytest.mark.parametrize(
    ("user_input", "host"),
    [
        (" Example.COM. ", "example.com"),
        ("https://user:secret@example.com:8443/a?b#c", "example.com"),
        ("例子.中国", "xn--fsqu00a.xn--fiqs8s"),
        ("http://bücher.example/", "xn--bcher-kva.example"),
        ("[::1]:80", "[::1]"),
        ("intranet", "intranet"),
    ],
)
def test_host_argument_is_normalized(user_input, host):
    assert parse_user_host(user_input) == host


def test_large_retry_is_requeued_in_batches(tmp_path, monkeypatch):
    monkeypatch.setattr("searchengine.frontier.sqlite.view._REQUEUE_BATCH_SIZE", 2)
    entries = [Entry(index, f"http://a.test/{index}", "a.test") for index in range(10)]
    reasons = Reason("dns", "x"), Reason("tls")
    transitions = [
        Transition(index, "a.test", Queue.ERROR, reasons[index % 2]) for index in range(10)
    ]
    with closing(SqliteBackend(tmp_path)) as backend:
        backend.sync_changes(
            ChangeBatch(additions=entries),
            LeaseRequest(max_hosts=1, horizon_seconds=1, entries_per_host=10),
        )
        backend.sync_changes(ChangeBatch(transitions=transitions), LeaseRequest())
        assert backend.requeue_errors(cause="dns") == backend.get_counters()["error/tls"] == 5
