"""Embedded crawls with several real worker processes."""

import json
import os
import re
import signal
import threading
import time
from collections import Counter
from functools import partial

import pytest
from warcio import ArchiveIterator

from searchengine.fetch.browser.options import get_install_instructions
from searchengine.system import capacity
from searchengine.workers import pool, scaling
from tests.cluster.conftest import count_requests, get_min_request_interval, wait_for_more_requests
from tests.processes import is_running, list_descendants
from tests.project import override_constants, wait_until
from tests.web import Response, make_html
from tests.workers.conftest import (
    GrowingWeb,
    assert_stored_once,
    wait_for_secondary_workers,
)

DELAY = 0.1
# Any load counts as CPU-bound, on a machine with two cores.
ALWAYS_BUSY = override_constants(scaling, _MAX_LOAD=0.0001, _MIN_WORK_FACTOR=0) + (
    f"import {capacity.__name__} as module; module.count_available_cores = lambda: 2\n"
)


def read_stat(run, name):
    return int(re.search(rf"'{name}': (\d+)", run.output)[1])


def test_workers_write_one_corpus_and_survive_each_kind_of_kill(web, project):
    growing_web = GrowingWeb(web)
    sites = growing_web.sites
    options = {"DOWNLOAD_DELAY": DELAY, "WARC_DIR": "warc", "DOC_RAW_MAX_BYTES": 2000}
    run = project.start_crawl(*sites, CRAWL_WORKERS=2, **options)
    (killed_pid,) = wait_for_secondary_workers(project, run)
    os.kill(killed_pid, signal.SIGKILL)
    wait_until(lambda: f"Worker {killed_pid} was killed by signal 9" in run.output)
    (orphan_pid,) = wait_for_secondary_workers(project, run)
    assert {worker.pid for worker in project.list_workers()} == {run.process.pid, orphan_pid}
    run.process.kill()
    wait_until(lambda: not is_running(orphan_pid), timeout_seconds=5)

    run = project.start_crawl(*sites, CRAWL_WORKERS=3, **options)
    pids = wait_for_secondary_workers(project, run, 2)
    os.kill(pids[0], signal.SIGKILL)
    growing_web.stop_growing()
    assert "Traceback" not in run.wait().output
    assert not any(map(is_running, pids))
    assert_stored_once(project, growing_web.urls)
    assert get_min_request_interval(sites) >= DELAY
    project.start("verify").wait()
    archived_urls = set()
    for path in (project.directory / "warc").glob("*.warc.gz*"):
        assert path.suffix == ".gz"
        with path.open("rb") as file:
            records = ArchiveIterator(file, check_digests="raise")
            archived_urls |= {record.rec_headers["WARC-Target-URI"] for record in records}
    assert archived_urls >= growing_web.urls


def test_auto_adds_a_worker_and_merges_its_statistics(web, project):
    growing_web = GrowingWeb(web)
    project_file = project.directory / "searchengine.toml"
    project_file.write_text('[settings]\nUSER_AGENT = "first"\n')
    run = project.start_crawl(
        *growing_web.sites,
        preamble=ALWAYS_BUSY,
        CRAWL_WORKERS="auto",
        DOWNLOAD_DELAY=DELAY,
        LOG_LEVEL="DEBUG",
        LOG_FILE="crawl.log",
    )
    # A worker has the settings with which the crawl started.
    wait_until(lambda: count_requests(growing_web.sites))
    project_file.write_text('[settings]\nUSER_AGENT = "second"\nWARC_DIR = "warc"\n')
    wait_for_secondary_workers(project, run)
    growing_web.stop_growing()
    assert run.wait().output == ""
    assert_stored_once(project, growing_web.urls)
    requests = [request for site in growing_web.sites for request in site.requests]
    assert {request.headers["User-Agent"] for request in requests} == {"first"}
    assert not (project.directory / "warc").exists()
    log = (project.directory / "crawl.log").read_text()
    assert f"'item_scraped_count': {len(growing_web.urls)}," in log
    assert log.count("DEBUG: Scraped from") == len(growing_web.urls)
    assert log.count("Closing spider") == log.count("Enabled extensions") == 1
    assert [worker.close_reason for worker in project.list_workers()] == ["finished"]


def test_steering_and_ctrl_c_reach_every_worker(web, project):
    growing_web = GrowingWeb(web, site_count=8)
    sites = growing_web.sites
    run = project.start_crawl(*sites, CRAWL_WORKERS=4, DOWNLOAD_DELAY=DELAY)
    pids = wait_for_secondary_workers(project, run, 4)
    project.start("pause", JOBDIR="state").wait()
    wait_until(lambda: not any(worker.active_request_count for worker in project.list_workers()))
    paused_count = count_requests(sites)
    status = json.loads(project.start("status", "--json", JOBDIR="state").wait().output)
    assert status["state"] == "paused"
    # With this many workers, the coordinator leaves the crawling to them.
    assert {worker["pid"] for worker in status["workers"] if worker["hosts"]} == set(pids)
    project.start("block", *(site.address for site in sites[1:]), JOBDIR="state").wait()
    assert count_requests(sites) == paused_count
    blocked_count = count_requests(sites[1:])
    project.start("resume", JOBDIR="state").wait()
    wait_for_more_requests(sites[:1], 5)
    run.process.send_signal(signal.SIGINT)
    assert "WARNING: Worker" not in run.wait().output
    assert count_requests(sites[1:]) == blocked_count
    assert not any(map(is_running, pids))
    assert project.read_counters()["running"] == 0
    assert len(project.read_records()) == count_requests(sites)


@pytest.mark.parametrize(
    "limit", ["CONCURRENT_REQUESTS_PER_ADDRESS", "CONCURRENT_REQUESTS"], ids=["address", "total"]
)
def test_concurrency_limits_and_budgets_hold_across_workers(web, project, limit):
    lock = threading.Lock()
    counts = Counter()
    is_shared = threading.Event()

    def serve_page(request):
        with lock:
            counts["active"] += 1
            counts["peak"] = max(counts["peak"], counts["active"])
            counts["pages"] += 1
            first_number = 3 * counts["pages"]
        time.sleep(0.02 if is_shared.is_set() else 0.3)
        with lock:
            counts["active"] -= 1
        numbers = range(first_number, first_number + 3)
        links = [site.url(f"/{number}", f"h{number % 13}.example.com") for number in numbers]
        return make_html(*links, text=first_number)

    site = web.start_site(default=serve_page)
    dns = web.start_dns({"*.example.com": site.address})
    dns.ttl = 300
    run = project.start_crawl(
        site.url(host="h0.example.com"),
        CRAWL_WORKERS=2,
        DNS_SERVERS=dns.address,
        ALLOWED_NETWORKS=site.address,
        DOMAIN_BUDGET=400,
        **{limit: 4},
    )
    wait_for_secondary_workers(project, run)
    is_shared.set()
    assert "DOMAIN_BUDGET" in run.wait().output
    assert counts["peak"] == 4
    assert counts["pages"] == len(project.read_records()) in (400, 401)


SPIDER = """
import os
from scrapy.exceptions import CloseSpider
from searchengine.spiders.portal import PortalSpider

class MySpider(PortalSpider):
    name = "mine"

    def __init__(self, action, **arguments):
        super().__init__(**arguments)
        self.action = action

    def parse(self, response):
        if os.path.exists("armed") and os.getpid() != int(open("armed").read()):
            self.logger.warning("Acting in a worker")
            if self.action == "close":
                raise CloseSpider("enough")
            if self.action == "raise":
                raise ValueError("a bug")
        yield from super().parse(response)
"""


def start_own_spider(project, sites, action, **options):
    (project.directory / "spiders").mkdir()
    (project.directory / "spiders/mine.py").write_text(SPIDER)
    run = project.start_crawl(
        *sites,
        command=("runspider", "spiders/mine.py"),
        action=action,
        CRAWL_WORKERS=2,
        DOWNLOAD_DELAY=DELAY,
        **options,
    )
    (project.directory / "pid").write_text(str(run.process.pid))
    (project.directory / "pid").rename(project.directory / "armed")
    return run


def test_close_spider_in_a_workers_callback_stops_the_crawl(web, project):
    run = start_own_spider(project, GrowingWeb(web).sites, "close").wait()
    assert "[mine] WARNING: Acting in a worker" in run.output
    assert "Stopped (enough)" in run.output


def test_exceptions_in_a_worker_count_for_the_error_limit_and_the_exit_status(web, project):
    run = start_own_spider(project, GrowingWeb(web).sites, "raise", CLOSESPIDER_ERRORCOUNT=3)
    output = run.wait(1).output
    assert "Stopped (closespider_errorcount)" in output
    assert f"raised {output.count('ValueError: a bug')} exceptions" in output


@pytest.mark.parametrize("setting", ["CLOSESPIDER_PAGECOUNT", "CLOSESPIDER_ITEMCOUNT"])
def test_page_and_item_limits_count_every_worker(web, project, setting):
    growing_web = GrowingWeb(web)
    is_shared = threading.Event()

    def serve_slowly_until_shared(request, serve):
        is_shared.wait(0.5)
        return serve(request)

    for site in growing_web.sites:
        site.default = partial(serve_slowly_until_shared, serve=site.default)
    run = project.start_crawl(
        *growing_web.sites, CRAWL_WORKERS=2, DOWNLOAD_DELAY=0, LOG_LEVEL="INFO", **{setting: 300}
    )
    wait_for_secondary_workers(project, run)
    is_shared.set()
    assert f"Stopped ({setting.lower()})" in run.wait().output
    stored_count = len(project.read_records())
    assert read_stat(run, "item_scraped_count") == stored_count
    assert 290 <= stored_count <= 360


def test_suspended_worker_is_replaced(web, project):
    growing_web = GrowingWeb(web)
    run = project.start_crawl(
        *growing_web.sites,
        preamble=override_constants(pool, _TIMEOUT_SECONDS=8),
        CRAWL_WORKERS=2,
        DOWNLOAD_DELAY=DELAY,
    )
    (pid,) = wait_for_secondary_workers(project, run)
    os.kill(pid, signal.SIGSTOP)
    growing_web.stop_growing()
    assert f"Worker {pid} has not responded" in run.wait().output
    assert_stored_once(project, growing_web.urls)


@pytest.mark.skipif(bool(get_install_instructions()), reason="rendering is not available")
def test_workers_render_pages_that_need_each_others_hosts(web, project):
    script = "document.body.innerHTML += '<p>Rendered ' + location.href + '</p>'"
    shared_site = web.start_site(
        default=lambda request: Response(script, content_type="text/javascript")
    )
    growing_web = GrowingWeb(web, site_count=4)

    def add_script(request, serve):
        source = shared_site.url(f"/app.js?{request.headers['Host']}{request.path}")
        return serve(request).replace("</body>", f'<script src="{source}"></script></body>')

    for site in growing_web.sites:
        site.default = partial(add_script, serve=site.default)
    run = project.start_crawl(
        *growing_web.sites,
        CRAWL_WORKERS=2,
        DOWNLOAD_DELAY=DELAY,
        RENDER="always",
        ALLOWED_NETWORKS=shared_site.address,
    )
    (pid,) = wait_for_secondary_workers(project, run)
    wait_until(lambda: len(list_descendants(pid)) > 2)
    descendant_pids = list_descendants(run.process.pid)
    growing_web.stop_growing()
    run.wait()
    pages = project.read_pages()
    assert set(pages) == growing_web.urls
    assert all(f"Rendered {url}" in page.html for url, page in pages.items())
    assert get_min_request_interval([shared_site, *growing_web.sites]) >= DELAY
    wait_until(lambda: not any(map(is_running, descendant_pids)), timeout_seconds=10)


COMPONENTS = """
from scrapy import signals

class FileWriter:
    def open_spider(self):
        self.file = open("items.txt", "w")
    def process_item(self, item):
        return item

class Deduplicator:
    def __init__(self):
        self.seen = set()
    def process_item(self, item):
        return item

class Stateless:
    def process_item(self, item):
        return item

class Summary:
    @classmethod
    def from_crawler(cls, crawler):
        extension = cls()
        crawler.signals.connect(extension.write_summary, signals.spider_closed)
        return extension
    def write_summary(self):
        pass
"""
SINGLE_PROCESS_OPTIONS = {
    "feed": ({"FEEDS": '{"items.jsonl": {"format": "jsonlines"}}'}, "the same feed"),
    "file": ({"ITEM_PIPELINES": '{"mine.FileWriter": 900}'}, "FileWriter.open_spider would run"),
    "state": ({"ITEM_PIPELINES": '{"mine.Deduplicator": 900}'}, "its own Deduplicator.seen"),
    "listener": ({"EXTENSIONS": '{"mine.Summary": 900}'}, "Summary.write_summary"),
    "cookies": ({"COOKIES_ENABLED": 1}, "COOKIES_ENABLED works within one process"),
    "login": ({"HOST_HEADERS": '{"a.test": {"X-Key": "1"}}'}, "a signed-in crawl"),
    "concurrency": ({"CONCURRENT_REQUESTS": 3}, "needs 2 of CONCURRENT_REQUESTS"),
    "redis": ({"REDIS_URL": "redis://127.0.0.1:1"}, "REDIS_URL has one worker for each command"),
}


@pytest.mark.parametrize(
    ("options", "reason"), SINGLE_PROCESS_OPTIONS.values(), ids=SINGLE_PROCESS_OPTIONS
)
def test_explicit_worker_count_is_refused_with_the_reason(web, project, options, reason):
    (project.directory / "mine.py").write_text(COMPONENTS)
    site = web.start_site()
    output = project.crawl(site, CRAWL_WORKERS=2, expected_status=1, **options).output
    assert re.search(f"CRAWL_WORKERS cannot be 2: .*{reason}", output), output
    assert not site.requests and not project.data_directory.exists()


@pytest.mark.parametrize(
    "options",
    [
        {"ITEM_PIPELINES": '{"mine.Stateless": 900}'},
        SINGLE_PROCESS_OPTIONS["feed"][0],
        {"MEMUSAGE_LIMIT_MB": 4000},
    ],
    ids=["pipeline", "feed", "memory limit"],
)
def test_auto_stays_in_one_process_where_the_user_would_notice(web, project, options):
    (project.directory / "mine.py").write_text(COMPONENTS)
    growing_web = GrowingWeb(web)
    run = project.start_crawl(
        *growing_web.sites,
        preamble=ALWAYS_BUSY,
        CRAWL_WORKERS="auto",
        DOWNLOAD_DELAY=DELAY,
        **options,
    )
    wait_for_more_requests(growing_web.sites, 50)
    assert not list_descendants(run.process.pid)
    growing_web.stop_growing()
    run.wait()


@pytest.mark.parametrize("value", ["0", "-1", "1.5", "many", "257", ""])
def test_invalid_worker_count_is_rejected(web, project, value):
    output = project.crawl(web.start_site(), CRAWL_WORKERS=value, expected_status=1).output
    assert f"CRAWL_WORKERS: {value!r} is neither auto nor a whole number" in output
