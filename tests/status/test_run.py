"""The `run` command and its subprocesses."""

import json
import os
import re
import signal
import socket
import tomllib
from contextlib import closing, suppress
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import pytest

from searchengine.fetch.browser.options import get_install_instructions
from searchengine.frontier.sqlite.backend import SqliteBackend
from tests.processes import is_running
from tests.project import wait_until
from tests.web import make_html

FAST_SETTINGS = {"DOWNLOAD_DELAY": 0, "REVISIT_MIN_SECONDS": 0.5, "DNS_SERVERS": "127.0.0.1:9"}
DEAD_DNS = {"DNS_SERVERS": "127.0.0.1:9"}


def fetch_text(base_url, path):
    with suppress(OSError), build_opener(ProxyHandler({})).open(base_url + path) as response:
        return response.read().decode()
    return ""


def get_subprocess_pids(run):
    """Return the pid of each subprocess of `run`, by the name of its command."""
    pid = run.process.pid
    pids = {}
    for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split():
        with suppress(OSError, IndexError):
            pids[Path(f"/proc/{child}/cmdline").read_text().split("\0")[3]] = int(child)
    return pids


def start_run(project, site, **settings):
    project.start("init", site.url()).wait()
    file_settings = tomllib.loads((project.directory / "searchengine.toml").read_text())["settings"]
    assert file_settings.get("RENDER") == (None if get_install_instructions() else "auto")
    run = project.start("run", "--port", 0, KEEP_VERSIONS_SECONDS="", **FAST_SETTINGS, **settings)
    return run, wait_until(lambda: re.search(r"Serving on (\S+)", run.output))[1]


@pytest.mark.long
def test_run_restarts_each_killed_subprocess_and_keeps_results_fresh(web, project):
    def is_searchable(word):
        return json.loads(fetch_text(base_url, f"api/search?q={word}") or "{}").get("total") == 1

    site = web.start_site(
        {"/": make_html("/1"), "/1": make_html(text="otter"), "/2": make_html(text="heron")}
    )
    run, base_url = start_run(project, site)
    wait_until(lambda: is_searchable("otter"))
    first_pids = get_subprocess_pids(run)
    assert first_pids.keys() == {"crawl", "index", "serve"}
    for pid in first_pids.values():
        os.kill(pid, signal.SIGKILL)
    site.routes["/"] = make_html("/1", "/2")
    wait_until(lambda: is_searchable("heron"))
    assert "searchengine_revisits_scheduled" in fetch_text(base_url, "metrics")
    assert 'id="freshness"' in fetch_text(base_url, "crawl")

    second_pids = get_subprocess_pids(run)
    run.process.send_signal(signal.SIGTERM)
    assert run.wait().output.count("Starting it again") == 3 and "Traceback" not in run.output
    assert len(second_pids) == 3 and not any(map(is_running, second_pids.values()))
    assert "Revisits:  3 URLs scheduled" in project.start("status").wait().output


def test_run_shows_events_excludes_a_second_run_and_leaves_no_subprocess_when_killed(web, project):
    # These checks share one `run`, because each of its subprocesses is a new interpreter.
    site = web.start_site({"/": make_html(text="otter")})
    run, base_url = start_run(project, site, LOGSTATS_INTERVAL=0.5)
    # The indexer's first event may precede the first page, and it sends one every 10 s at most.
    wait_until(lambda: re.search(r"^1 indexed, .* pages/s", run.output, re.MULTILINE))
    assert "index: " not in run.output and "serve: " not in run.output

    second_run = project.start("run", "--port", 0, **FAST_SETTINGS).wait(1)
    assert second_run.output == (
        "error: data is in use by another process: searchengine run is already running\n"
    )
    assert run.process.poll() is None and fetch_text(base_url, "metrics")

    pids = get_subprocess_pids(run)
    assert pids.keys() == {"crawl", "index", "serve"} and all(map(is_running, pids.values()))
    run.process.kill()
    wait_until(lambda: not any(map(is_running, pids.values())), 10)


def test_run_exits_if_a_subprocess_cannot_start(web, project):
    project.start("init", web.start_site({"/": make_html()}).url()).wait()
    with socket.create_server(("127.0.0.1", 0)) as occupied_socket:
        run = project.start(
            "run", "--port", occupied_socket.getsockname()[1], **FAST_SETTINGS
        ).wait(1)
    assert "cannot listen" in run.output and "serve could not start" in run.output


def test_init_does_not_overwrite_its_file(project):
    project.start("init", "a.test", "https://user:secret@例子.test/新闻", **DEAD_DNS).wait()
    text = (project.directory / "searchengine.toml").read_text()
    seeds = ["http://a.test/", "https://xn--fsqu00a.test/%E6%96%B0%E9%97%BB"]
    crawl_table = tomllib.loads(text)["crawl"]
    assert (crawl_table["seeds"], crawl_table["scope"]) == (seeds, "domain")
    assert "exists" in project.start("init", "b.test", **DEAD_DNS).wait(2).output
    assert (project.directory / "searchengine.toml").read_text() == text


@pytest.mark.parametrize("arguments", [["init"], ["init", "not a url"], ["run"], ["run", "a.test"]])
def test_init_and_run_fail_without_valid_sites(project, arguments):
    assert project.start(*arguments).wait(2).output.startswith("error: ")
    assert [path.suffix for path in project.directory.iterdir()] == [".log"]


def test_run_beside_a_crawl_of_the_same_job_exits_without_starting_a_subprocess(project):
    with closing(SqliteBackend(project.job_directory)):
        run = project.start("run", "--port", 0, seeds="http://127.0.0.1:9/", **FAST_SETTINGS).wait(
            1
        )
    assert run.output == "error: state is in use by another process\n"
