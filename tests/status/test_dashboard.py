"""The dashboard, mostly as Chromium renders it."""

import re
import shlex
import subprocess
import sys
from contextlib import closing
from urllib.parse import urlencode

import pytest

from bench.console import demo
from searchengine.frontier.contract import (
    ChangeBatch,
    Entry,
    LeaseRequest,
    Queue,
    Transition,
    compute_url_key,
)
from searchengine.frontier.sqlite.backend import SqliteBackend
from searchengine.reasons import Reason
from tests.browser import ENTER, launch_chromium
from tests.fork_client import ROOT
from tests.project import wait_until
from tests.status.conftest import Job
from tests.web import make_html, serve_leaf_page

TAB = "\ue004"
HOSTILE_MARKUP = "<img src=x onerror=document.title=1>\x1b[2J"
READ_THREE_FINDINGS_SCRIPT = """
    const items = [...document.querySelectorAll('.findings li')];
    const readFields = item => ['b', '.tag', 'code'].map(tag => item.querySelector(tag).innerText);
    return items.length == 3 && items.map(readFields)
"""


@pytest.fixture(scope="module")
def browser():
    with launch_chromium() as chromium:
        yield chromium


@pytest.fixture
def demo_seed():
    command = [sys.executable, "-m", "bench", "console_demo", "--port", "0", "--minutes", "2"]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as process:
        try:
            matches = (re.search(r"seeds=(\S+)", line) for line in process.stdout)
            yield next(filter(None, matches))[1]
        finally:
            process.kill()


@pytest.mark.long
def test_demo_faults_are_reported_and_fixed_by_the_suggested_commands(job, browser, demo_seed):
    client = job.start_server()
    browser.resize_viewport(1280, 900)
    browser.open_url(client.url + "/crawl")
    browser.read_console_errors()
    assert "there is no crawl" in browser.get_texts("#live")[0]
    run = job.start_crawl(demo_seed, ALLOWED_NETWORKS=demo.NETWORK, DOWNLOAD_DELAY=0.2)
    findings = browser.wait_until(READ_THREE_FINDINGS_SCRIPT, 60)
    assert findings[0][0] == demo.TRAP_HOST
    findings_by_host = {host: (tag, shlex.split(code)[1:]) for host, tag, code in findings}
    tags, commands = zip(
        *(
            findings_by_host[host]
            for host in (demo.TRAP_HOST, demo.RATE_LIMITED_HOST, demo.DEAD_HOST)
        ),
        strict=True,
    )
    assert tags[:2] == ("possible trap", "rate-limiting")
    assert commands[0][2].endswith("/shop/")
    commands[2][0] = "block"
    for command_run in [job.project.start(*arguments) for arguments in commands]:
        command_run.wait()
    browser.wait_until("return !document.querySelector('.findings')", 60)
    assert run.process.poll() is None
    assert len(browser.get_texts(".plot polyline")) == 5
    assert len(browser.get_texts("#overrides code")) == 3
    assert "document" in browser.get_texts("#refused")[0]
    for size in [(360, 740), (1280, 900)]:
        browser.resize_viewport(*size)
        assert not browser.has_horizontal_overflow()

    trap_url = demo_seed.replace(demo.PORTAL_HOST, demo.TRAP_HOST) + "shop/all/filter-1"
    browser.type_text("input[name=url]", trap_url + ENTER)
    browser.wait_until("return document.querySelector('#chain')")
    assert browser.get_texts("#chain li")[::3] == [demo_seed, trap_url]
    assert browser.read_console_errors() == []
    assert "Traceback" not in client.run.output


def test_crawled_text_is_escaped(project, browser):
    url = f"http://a.test/?{'x' * 300}&amp;"
    entry = Entry(compute_url_key(url), url, "a.test")
    with closing(SqliteBackend(project.job_directory)) as backend:
        backend.sync_changes(
            ChangeBatch(additions=[entry]), LeaseRequest(max_hosts=1, horizon_seconds=1)
        )
        transition = Transition(
            entry.key, entry.host, Queue.ERROR, Reason(HOSTILE_MARKUP, HOSTILE_MARKUP)
        )
        backend.sync_changes(ChangeBatch(transitions=[transition]), LeaseRequest())
        backend.set_metadata({"control/pattern/<img>": "1"})
    job = Job(project)
    client = job.start_server()
    browser.resize_viewport(360, 740)
    for path in (
        "/crawl",
        *(f"/crawl/url?{urlencode({'url': value})}" for value in (url, HOSTILE_MARKUP)),
    ):
        browser.open_url(client.url + path)
        assert "<img src=x" in browser.get_texts("main")[0]
        assert browser.get_texts("img") == [] and not browser.has_horizontal_overflow()
    assert "\x1b" not in job.run_command("status") + job.run_command("status", url)

    browser.open_url(client.url + "/crawl")
    client.run.process.kill()
    assert "does not respond" in browser.wait_until(
        "return document.querySelector('#stale').innerText"
    )


@pytest.mark.parametrize("job", ["redis"], indirect=True)
def test_dashboard_refresh_preserves_scroll_position_focus_and_input(web, job, browser):
    site = web.start_site(
        {"/": make_html(*(f"/{index}" for index in range(900)), "/gone")}, serve_leaf_page
    )
    slow_site = web.start_site({"/robots.txt": "User-agent: *\nCrawl-delay: 9999"})
    run = job.start_crawl(site, slow_site, DOWNLOAD_DELAY=0.2)
    wait_until(lambda: len(site.requests) > 5)
    browser.resize_viewport(800, 500)
    client = job.start_server()
    browser.open_url(client.url + "/crawl")
    browser.wait_until("return document.querySelector('.findings code')")
    browser.type_text("input[name=name]", "typed")
    # Type just after a refresh, so that the next one cannot replace the link in the meantime.
    browser.run_script("document.querySelector('.findings a').id = 'before-refresh'")
    browser.wait_until("return !document.querySelector('#before-refresh')")
    browser.type_text(".findings a", TAB)
    assert browser.wait_until("return getSelection().toString()").startswith("searchengine ")
    browser.wait_until("scrollTo(0, 300); return true")
    job.redis.client.shutdown(save=True)
    job.redis.kill()
    browser.wait_until("return /are out of date/.test(document.querySelector('#stale').innerText)")
    job.redis.start()
    run.process.kill()
    run.process.wait()
    browser.wait_until("return document.querySelector('.job-summary .killed')")
    read_ui_state = "return [scrollY, document.activeElement.tagName, document.forms[1].name.value]"
    assert browser.wait_until(read_ui_state) == [300, "CODE", "typed"]
    for path in (f"/crawl/host?name={slow_site.address}", "/crawl/urls?queue=waiting"):
        browser.resize_viewport(360, 740)
        browser.open_url(client.url + path)
        assert browser.get_texts(".rows") and not browser.has_horizontal_overflow()


def test_dashboard_works_without_a_job_and_creates_no_files(project):
    job = Job(project)
    job.settings = {}
    client = job.start_server()
    assert "No job is running" in client.get("/crawl?span=nonsense").text
    assert 'searchengine_state{state="none"} 1' in client.get("/metrics").text
    assert "not in the corpus" in client.get("/crawl/url?url=a.test").text
    statuses = {"/crawl/url": 303, "/crawl/url?url=%00": 400, "/crawl/static/routes.py": 404}
    assert {path: client.get(path).status for path in statuses} == statuses
    assert client.get("/metrics", Host="other.test").status == 421
    assert not project.data_directory.exists()
