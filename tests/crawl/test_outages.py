"""An outage of a site, or a fault on the crawler's machine, must not lose a stored page."""

import os
import signal
import sqlite3
import subprocess
import sys
import time
from contextlib import closing

import pytest

from searchengine.errors import UserError
from searchengine.frontier.sqlite.backend import SqliteBackend
from searchengine.system import disk
from tests.project import wait_until
from tests.status.conftest import job  # noqa: F401
from tests.web import Response, generate_text, make_html, make_redirect, serve_leaf_page

CLOCK_SPEED = 4
PATHS = [f"/{n}" for n in range(30)]
PAGES = {"/": make_html(*PATHS)} | {
    path: make_html("/", text=generate_text(path)) for path in PATHS
}
MAINTENANCE = make_html(text="We will be back soon")
OUTAGES = {
    "404": dict.fromkeys(PAGES, Response("", 404)),
    "empty": dict.fromkeys(PAGES, Response("")),
    "maintenance": dict.fromkeys(PAGES, MAINTENANCE),
    "robots": {"/robots.txt": "User-agent: *\nDisallow: /"},
    "parked": dict.fromkeys(PAGES, Response("", 404)) | {"/": MAINTENANCE},
    "moved": dict.fromkeys(PAGES, make_redirect("http://parked.test/", 301))
    | {"/": Response("", 404)},
}


def read_bodies(project):
    return {url: doc.html for url, doc in project.read_pages().items()}


@pytest.mark.parametrize("outage", OUTAGES)
def test_stored_pages_stay_until_a_later_visit_confirms_their_removal(web, project, outage):
    project.accelerate_clock(CLOCK_SPEED)
    site = web.start_site(PAGES)
    options = {"JOBDIR": None, "scope": "host"}
    project.crawl(site, **options)
    original_bodies = read_bodies(project)
    site.routes |= OUTAGES[outage]
    for arguments in ({}, {"refresh": 1, "REFRESH_MIN_SECONDS": 0}):
        run = project.start_crawl(site, **options, **arguments).wait(None)
        assert read_bodies(project) == original_bodies
        assert "their stored copies are kept" in run.output and "Traceback" not in run.output
    project.start_crawl(site, LOSS_CONFIRM_SECONDS=0.1, **options).wait(None)
    assert len(set(read_bodies(project).values())) <= 1


def test_recovery_of_a_site_resets_its_unconfirmed_removals(web, project):
    project.accelerate_clock(CLOCK_SPEED)
    site = web.start_site(PAGES)
    for routes in (PAGES, OUTAGES["404"], PAGES, OUTAGES["404"]):
        site.routes = routes
        project.start_crawl(site, JOBDIR=None, LOSS_CONFIRM_SECONDS=0.1).wait(None)
    assert len(project.read_pages()) == 31


@pytest.mark.parametrize("outage", ["404", "maintenance"])
def test_outage_that_begins_during_a_crawl_loses_at_most_three_pages(web, project, outage):
    site = web.start_site(PAGES)
    project.crawl(site, JOBDIR=None)
    original_bodies = read_bodies(project)
    site.routes = {"/robots.txt": ""}
    site.default = lambda request: (PAGES if len(site.requests) < 40 else OUTAGES[outage])[
        request.path
    ]
    project.crawl(site, JOBDIR=None, DOWNLOAD_DELAY=0.05)
    assert len(original_bodies.items() - read_bodies(project).items()) <= 3


def test_pages_missing_from_a_healthy_site_are_removed_at_once_and_revisited(web, project):
    site = web.start_site(PAGES)
    project.crawl(site, JOBDIR=None)
    site.routes |= dict.fromkeys(PATHS[5:], Response("", 404))
    assert "kept" not in project.crawl(site, JOBDIR=None).output
    assert len(project.read_pages()) == 6
    site.routes |= PAGES
    # Only now, since the time until a revisit grows with the time between the first two crawls.
    project.accelerate_clock(CLOCK_SPEED)
    time.sleep(10 / CLOCK_SPEED)
    project.crawl(site, refresh=1, REFRESH_MIN_SECONDS=0, JOBDIR=None)
    assert set(map(site.url, PATHS)) <= set(project.read_pages())


def test_missing_seed_is_removed_if_the_front_page_is_available(web, project):
    site = web.start_site(PAGES)
    project.crawl(site, JOBDIR=None)
    site.routes["/3"] = Response("", 410)
    project.crawl(site.url("/3"), JOBDIR=None)
    assert len(project.read_pages()) == 30


def test_bloom_filter_of_a_deleted_frontier_is_not_reused(web, project):
    routes = {f"/{n or ''}": make_html(f"/{n + 1}", text=generate_text(n)) for n in range(60)}
    site = web.start_site(routes | {"/60": serve_leaf_page})
    project.crawl(site, CLOSESPIDER_ITEMCOUNT=20)
    (project.job_directory / "frontier.sqlite").write_bytes(b"junk" * 999)
    assert "delete state and run the crawl again" in project.crawl(site, expected_status=1).output
    (project.job_directory / "frontier.sqlite").unlink()
    site.routes["/"] = make_html("/1", *(f"/x/{n}" for n in range(30)))
    site.default = serve_leaf_page
    run = project.start_crawl(site, DOWNLOAD_DELAY=0.1, DATA_DIR="second")
    wait_until(lambda: "/x/5" in site.paths)
    run.process.send_signal(signal.SIGKILL)
    run.wait(None)
    project.data_directory = project.directory / "second"
    project.crawl(DATA_DIR="second", DOWNLOAD_DELAY=0)
    assert len(project.read_pages()) == 91


def test_resumed_job_keeps_its_delay_and_user_agent(web, job):  # noqa: F811
    site = web.start_site(PAGES)
    job.start_crawl(site, DOWNLOAD_DELAY=1.5, USER_AGENT="ours/1", CLOSESPIDER_ITEMCOUNT=1).wait()
    job.start_crawl(DOWNLOAD_DELAY=None, CLOSESPIDER_ITEMCOUNT=2).wait()
    assert min(site.get_request_intervals()) >= 1.5
    job.start_crawl(DOWNLOAD_DELAY=0).wait()
    assert {request.headers["User-Agent"] for request in site.requests} == {"ours/1"}


MOUNT_READ_ONLY = """
import os, pathlib, subprocess
user_id, group_id = os.geteuid(), os.getegid()
os.unshare(os.CLONE_NEWUSER | os.CLONE_NEWNS)
pathlib.Path("/proc/self/setgroups").write_text("deny")
pathlib.Path("/proc/self/uid_map").write_text(f"0 {user_id} 1")
pathlib.Path("/proc/self/gid_map").write_text(f"0 {group_id} 1")
subprocess.run(["mount", "--bind", "-o", "ro", "data", "data"], check=True)
assert not os.access("data", os.W_OK)
"""


def make_corpus_read_only(project):
    """Mount the corpus read-only in each later command, or else remove write permission."""
    probe = subprocess.run(
        [sys.executable, "-c", MOUNT_READ_ONLY], cwd=project.directory, capture_output=True
    )
    if probe.returncode == 0:
        project.preamble += MOUNT_READ_ONLY
    elif os.geteuid() == 0:
        pytest.skip("root ignores file permissions, and mounting is not permitted here")
    else:
        subprocess.run(["chmod", "-R", "a-w", project.data_directory], check=True)


def test_commands_read_a_corpus_on_a_read_only_mount(web, project):
    project.crawl(web.start_site(PAGES))
    project.start("index").wait()
    make_corpus_read_only(project)
    word = generate_text("/3").split()[0]
    commands = {"Results: 1;": ("search", word), "<html>": ("show", 1), "OK": ("verify",)}
    for expected, arguments in (commands | {"Wrote": ("export", "-o", "all.jsonl")}).items():
        assert expected in project.start(*arguments).wait().output


def test_old_sqlite_and_network_file_system_are_rejected(tmp_path, monkeypatch):
    (tmp_path / "mounts").write_text(f"a / ext4 rw 0 0\nnas:/x {tmp_path}/my\\040nas nfs4 rw 0 0\n")
    monkeypatch.setattr(disk, "_MOUNTS", tmp_path / "mounts")
    with pytest.raises(UserError, match=r"network file system \(nfs4\)"):
        SqliteBackend(tmp_path / "my nas/job")
    with closing(SqliteBackend(tmp_path / "local")):
        monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 34, 1))
    with pytest.raises(UserError, match=r"needs 3\.35 or later"):
        SqliteBackend(tmp_path / "local")
