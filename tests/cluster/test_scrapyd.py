"""Deploys to a real scrapyd that has only the requirements installed, and runs jobs there."""

import http.client
import json
import subprocess
import sys
import threading
from contextlib import closing, contextmanager, suppress
from urllib.parse import urlencode

import pytest

from searchengine.extract.isolated_scan import needs_isolated_scan
from tests.cluster.clean_install import copy_checkout, create_python_with_requirements
from tests.cluster.conftest import (
    count_requests,
    create_growing_site,
    create_tree_site,
    get_min_request_interval,
    read_counters,
    read_document_ids,
    wait_for_more_requests,
)
from tests.processes import is_running
from tests.project import reserve_closed_port, wait_until
from tests.redis_server import find_free_port
from tests.web import make_html
from tests.workers.conftest import GrowingWeb


class ScrapydClient:
    """Calls the API of the scrapyd whose working directory is `directory`."""

    def __init__(self, directory):
        self.directory = directory
        self.port = find_free_port()

    def call_api(self, endpoint, **form):
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)) as client:
            body = urlencode({"project": "searchengine", **form}, doseq=True) if form else None
            headers = {"Content-Type": "application/x-www-form-urlencoded"}
            client.request("POST" if form else "GET", f"/{endpoint}.json", body, headers)
            response = json.load(client.getresponse())
        assert response["status"] == "ok", response
        return response

    def is_ready(self):
        with suppress(ConnectionError):
            return self.call_api("daemonstatus")

    def schedule_job(self, *settings, **arguments):
        settings = [f"DNS_SERVERS={reserve_closed_port()}", *settings]
        return self.call_api("schedule", spider="portal", setting=settings, **arguments)["jobid"]

    def wait_for_log(self, job_id):
        """Wait until `job_id` has finished without an error, and return its log."""
        wait_until(lambda: job_id in [job["id"] for job in self.call_api("listjobs")["finished"]])
        log = (self.directory / f"logs/searchengine/portal/{job_id}.log").read_text()
        assert "Traceback" not in log and "ERROR" not in log, log
        return log


@contextmanager
def deploy_to_scrapyd(project, options=""):
    directory = project.directory
    scrapyd = ScrapydClient(directory)
    env = {name: value for name, value in project.env.items() if name != "PYTHONPATH"}
    (directory / "scrapyd.conf").write_text(
        f"[scrapyd]\nhttp_port = {scrapyd.port}\npoll_interval = 0.1\nmax_proc = 4\n{options}"
    )
    config_path = copy_checkout(directory / "checkout") / "scrapy.cfg"
    config_path.write_text(config_path.read_text().replace(":6800/", f":{scrapyd.port}/"))
    python = create_python_with_requirements(directory / "venv")
    with subprocess.Popen([python, "-m", "scrapyd"], cwd=directory, env=env) as process:
        try:
            wait_until(scrapyd.is_ready)
            command = [sys.executable, "-c", "from scrapyd_client.deploy import main; main()"]
            subprocess.run(command, cwd=config_path.parent, env=env, check=True)
            yield scrapyd
        finally:
            process.terminate()


def check_cancel_and_resume(scrapyd, web, project):
    site, urls = create_tree_site(web, 40)
    site.routes["/39"] = make_html("/linked", text="<b>x</b>" * 10_000)
    site.routes["/linked"] = make_html(text="linked from a page that a child process scans")
    assert needs_isolated_scan(site.routes["/39"].encode())
    job_id = scrapyd.schedule_job("DOWNLOAD_DELAY=0.2", seeds=site.url(), scope="host")
    wait_for_more_requests([site], 3)
    scrapyd.call_api("cancel", job=job_id)
    assert "Stopped (shutdown)" in scrapyd.wait_for_log(job_id)
    assert len(site.paths) < len(urls)
    job_id = scrapyd.schedule_job("DOWNLOAD_DELAY=0", seeds=site.url(), scope="host")
    assert "Finished after" in scrapyd.wait_for_log(job_id)
    assert set(project.read_pages()) == urls | {site.url("/linked")}
    assert len(site.paths) == len(set(site.paths))


def check_several_workers(scrapyd, web, project):
    """Check that worker processes import the deployed egg, and stop when the job is cancelled."""
    growing_web = GrowingWeb(web)
    seeds = ",".join(site.url() for site in growing_web.sites)
    settings = "CRAWL_WORKERS=2", "DOWNLOAD_DELAY=0.2", f"JOBDIR={project.job_directory}"
    job_id = scrapyd.schedule_job(*settings, seeds=seeds)
    wait_until(lambda: sum(bool(worker.host_count) for worker in project.list_workers()) == 2)
    pids = [worker.pid for worker in project.list_workers()]
    scrapyd.call_api("cancel", job=job_id)
    assert "Stopped (shutdown)" in scrapyd.wait_for_log(job_id)
    assert not any(map(is_running, pids))
    growing_web.stop_growing()
    assert "Finished after" in scrapyd.wait_for_log(scrapyd.schedule_job(*settings, seeds=seeds))
    assert growing_web.urls <= set(project.read_pages())
    assert count_requests(growing_web.sites) == len(growing_web.urls)


@pytest.mark.long
def test_deploy_schedule_cancel_and_resume(web, project):
    with deploy_to_scrapyd(project) as scrapyd:
        check_cancel_and_resume(scrapyd, web, project)
        check_several_workers(scrapyd, web, project)
    assert not (project.data_directory / "unfinished-jobs").exists()


@pytest.mark.long
def test_jobs_run_with_scrapyd_jobs_dir_and_on_redis(web, project, redis):
    def count_nonempty_shards():
        shards = project.data_directory.glob("shard-*")
        return sum(bool(read_document_ids(shard)) for shard in shards)

    with deploy_to_scrapyd(project, "jobs_dir = jobs") as scrapyd:
        check_cancel_and_resume(scrapyd, web, project)
        urls = set()
        stop_event = threading.Event()
        sites = [create_growing_site(web, urls, stop_event) for _ in range(4)]
        settings = f"REDIS_URL={redis.url}", "DOWNLOAD_DELAY=0.2"
        seeds = ",".join(site.url() for site in sites)
        job_ids = [scrapyd.schedule_job(*settings, seeds=seeds) for _ in range(2)]
        wait_until(lambda: count_nonempty_shards() == 2)
        stop_event.set()
        assert all("Finished after" in scrapyd.wait_for_log(job_id) for job_id in job_ids)
    assert urls <= set(project.read_pages())
    assert count_requests(sites) == read_counters(redis)["done"] == len(urls)
    assert get_min_request_interval(sites) >= 0.2
