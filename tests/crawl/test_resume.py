"""A crawl resumes after a stop, a kill or a full disk."""

import itertools
import os
import pty
import random
import signal
import subprocess
import sys
import time

import pytest

from searchengine.frontier.bloom.filter import SeenFilter
from searchengine.frontier.sqlite.backend import SqliteBackend
from searchengine.store import writer
from searchengine.store.catalog import Catalog
from tests.project import kill_at_call, wait_until
from tests.web import Response, hang_until_disconnect, make_html, serve_in_sequence, serve_leaf_page

PAGE_COUNT = 50
LARGE_PAGE_COUNT = 150


def start_changing_sites(web, count, page_count=PAGE_COUNT):
    """Start ``count`` sites that are binary trees of pages, which differ on every request."""
    serial_numbers = itertools.count()

    def handle_request(request):
        number = int(request.path[1:] or 0)
        children = [f"/{n}" for n in (2 * number + 1, 2 * number + 2) if n < page_count]
        return make_html(*children, text=f"{next(serial_numbers)} {'filler ' * 500}")

    return [web.start_site(default=handle_request) for _ in range(count)]


def assert_complete(project, sites, page_count=PAGE_COUNT):
    records = project.read_records()
    assert [int(doc_id) for doc_id, _ in records] == list(range(1, len(sites) * page_count + 1))
    assert {url for _, url in records} == {
        site.url(f"/{n or ''}") for site in sites for n in range(page_count)
    }
    project.start("verify").wait()


@pytest.mark.long
def test_kills_at_random_times_lose_and_refetch_no_stored_page(web, project):
    sites = start_changing_sites(web, 3, LARGE_PAGE_COUNT)
    rng = random.Random(7)
    refetched_urls = []

    def list_requested_urls():
        return [site.url(path) for site in sites for path in site.paths]

    for _ in range(10):
        stored_urls = {url for _, url in project.read_records()}
        run = project.start_crawl(*sites, DOC_RAW_MAX_BYTES=100_000, DOWNLOAD_DELAY=0.003)
        request_count = rng.randrange(1, 40)
        wait_until(
            lambda n=request_count, run=run: (
                len(list_requested_urls()) >= n or run.process.poll() is not None
            )
        )
        time.sleep(rng.random() / 50)
        run.process.kill()
        run.wait(None)
        refetched_urls += stored_urls.intersection(list_requested_urls())
        for site in sites:
            site.requests.clear()
    project.crawl(*sites)
    assert not refetched_urls
    assert_complete(project, sites, LARGE_PAGE_COUNT)


@pytest.mark.parametrize(
    ("owner", "function_name", "call_number", "before"),
    [
        (writer, "write_journal", 1, False),
        (writer.ShardWriter, "_append_raw", 1, False),
        (Catalog, "commit", 1, True),
        (Catalog, "commit", 1, False),
        (SqliteBackend, "_apply_changes", 2, False),
        (SeenFilter, "_add_keys", 1, True),
        (SeenFilter, "_add_keys", 1, False),
    ],
)
def test_kill_at_each_step_of_a_commit_loses_nothing(
    web, project, owner, function_name, call_number, before
):
    (site,) = start_changing_sites(web, 1)
    route = site.default
    site.routes["/20"] = lambda request: (project.directory / "armed").touch() or route(request)
    preamble = kill_at_call(owner, function_name, call_number, before=before)
    project.start_crawl(site, preamble=preamble).wait(-signal.SIGKILL)
    stored_urls = {url for _, url in project.read_records()}
    site.requests.clear()
    project.crawl()
    assert stored_urls.isdisjoint(map(site.url, site.paths))
    assert_complete(project, [site])


def test_recovered_page_keeps_the_charset_from_its_headers(web, project):
    gbk = Response('<a href="/q?中">x</a>'.encode("gbk"), content_type="text/html; charset=gbk")
    site = web.start_site({"/": gbk}, serve_leaf_page)
    (project.directory / "armed").touch()
    preamble = kill_at_call(Catalog, "commit", 1, before=True)
    project.start_crawl(site, preamble=preamble).wait(-signal.SIGKILL)
    project.crawl()
    assert site.paths == ["/", "/q?%D6%D0"]


@pytest.mark.parametrize(
    ("signals", "fork"),
    [([signal.SIGINT], True), ([signal.SIGINT] * 2, False), ([signal.SIGTERM], True)],
)
def test_signal_stops_a_crawl_that_then_resumes(web, project, signals, fork):
    (site,) = start_changing_sites(web, 1)
    site.routes["/30"] = serve_in_sequence(hang_until_disconnect, site.default)
    run = project.start_crawl(site, JOBDIR=None, DOWNLOAD_TIMEOUT=600, fork=fork)
    wait_until(lambda: "/30" in site.paths)
    for signal_number in signals:
        run.process.send_signal(signal_number)
        time.sleep(0.3)
    assert "Traceback" not in run.wait().output
    (frontier_path,) = project.data_directory.glob("*/*/frontier.sqlite")
    job_directory = frontier_path.parent.relative_to(project.directory)
    assert run.output.count(f"-s JOBDIR={job_directory}") == 2
    project.crawl(JOBDIR=job_directory)
    assert len(site.paths) == PAGE_COUNT + 1
    assert not frontier_path.parent.exists()
    assert_complete(project, [site])


def test_second_process_on_one_job_or_corpus_is_rejected(web, project):
    site = web.start_site({"/": hang_until_disconnect})
    project.start_crawl(site)
    wait_until(lambda: site.paths)
    assert "state is in use" in project.crawl(site, DATA_DIR="other", expected_status=1).output
    assert "data is in use" in project.crawl(site, JOBDIR=None, expected_status=1).output
    assert site.paths == ["/"]
    assert not list(project.data_directory.glob("*/*/frontier.sqlite"))


def test_finished_job_reports_that_and_rejects_another_corpus(web, project):
    site = web.start_site(default=serve_leaf_page)
    project.crawl(site)
    assert "already finished" in project.crawl(site).output
    assert "DATA_DIR" in project.crawl(site, DATA_DIR="elsewhere", expected_status=1).output
    assert site.paths == ["/"]


def test_too_little_free_space_stops_the_crawl(web, project):
    site = web.start_site(default=serve_leaf_page)
    assert (
        "disk space" in project.crawl(site, DISK_MIN_FREE_BYTES=1 << 60, expected_status=1).output
    )
    assert not site.requests


@pytest.mark.parametrize("full_directory", ["data", "state"])
def test_full_disk_stops_a_crawl_that_then_resumes(web, project, full_directory):
    mount_point = project.directory / full_directory
    mount_point.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=600k", "tmpfs", mount_point]).returncode:
        pytest.skip("mounting a small disk needs root")
    try:
        sites = start_changing_sites(web, 2, LARGE_PAGE_COUNT)
        run = project.crawl(*sites, DISK_MIN_FREE_BYTES=0, DOWNLOAD_DELAY=0.01, expected_status=1)
        assert "Traceback" not in run.output
        assert "full" in run.output or "No space" in run.output
        subprocess.run(["mount", "-o", "remount,size=512m", mount_point], check=True)
        project.crawl(*sites)
        assert_complete(project, sites, LARGE_PAGE_COUNT)
    finally:
        project.close()
        subprocess.run(["umount", mount_point], check=True)


def test_corrupt_bloom_filter_is_rebuilt(web, project):
    (site,) = start_changing_sites(web, 1)
    project.crawl(site, CLOSESPIDER_ITEMCOUNT=20)
    bloom_path = project.job_directory / "seen.bloom"
    bits = bloom_path.read_bytes()
    bloom_path.write_bytes(bits[:100] + b"\xff" * (len(bits) - 116) + bits[-16:])
    assert "Rebuilding" in project.crawl(site).output
    assert_complete(project, [site])


def test_terminal_gets_a_live_display(web, project):
    site = web.start_site({"/": make_html("/a", "/b", "/\x1b]0;x\x07")}, serve_leaf_page)
    controller, terminal_descriptor = pty.openpty()
    command = [sys.executable, "-m", "searchengine", "crawl", "portal", "-a", f"seeds={site.url()}"]
    env = {**project.env, "TERM": "xterm", "COLUMNS": "120"}
    subprocess.run(
        command, cwd=project.directory, env=env, stderr=terminal_descriptor, check=True, timeout=100
    )
    os.close(terminal_descriptor)
    screen = b""
    with (
        open(controller, "rb", buffering=0) as terminal,
        pytest.raises(OSError, match="Input/output"),
    ):
        while True:
            screen += terminal.read(4096)
    assert screen.count(b"pages/s") >= 3
    assert b"4 stored" in screen
    assert str(project.data_directory).encode() in screen
