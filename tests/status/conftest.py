"""The `job` fixture, which runs a test on each frontier back end, and helpers for it."""

import json
import re
import time
from contextlib import ExitStack, closing, contextmanager

import pytest
from scrapy.settings import Settings

from searchengine.config.location import open_view
from searchengine.status.explain import explain_url
from searchengine.status.job_controller import JobController
from searchengine.status.report import read_report
from tests.project import Project, wait_until
from tests.redis_server import RedisServer
from tests.search.conftest import Client
from tests.web import make_html


class Job:
    """One job on either back end. It is inspected by commands or, for speed, by direct calls."""

    def __init__(self, project, redis=None):
        self.project = project
        self.redis = redis
        self.settings = {"JOBDIR": None, "REDIS_URL": redis.url} if redis else {"JOBDIR": "state"}

    def start_crawl(self, *seeds, **options):
        return self.project.start_crawl(*seeds, **self.settings, **options)

    def run_command(self, *arguments, expected_status=0):
        return self.project.start(*arguments, **self.settings).wait(expected_status).output

    def run_json_command(self, *arguments):
        return json.loads(self.run_command(*arguments, "--json"))

    def start_server(self):
        run = self.project.start("serve", "--port", "0", **self.settings)
        client = Client(int(wait_until(lambda: re.search(r"127\.0\.0\.1:(\d+)", run.output))[1]))
        client.run = run
        return client

    def open_view(self):
        settings = self.settings if self.redis else {"JOBDIR": self.project.job_directory}
        return closing(open_view(Settings(settings)))

    def read_report(self):
        with self.open_view() as view:
            return read_report(view, self.project.data_directory)

    def wait_for_report(self, condition):
        """Return the first report that satisfies `condition`."""

        def check_report():
            report = self.read_report()
            if condition(report):
                return report
            # Reading a report is too slow to repeat at the rate of `wait_until`.
            time.sleep(0.1)
            return None

        return wait_until(check_report)

    def explain_url(self, url):
        with self.open_view() as view:
            return explain_url(view, self.project.data_directory, url)

    @contextmanager
    def open_controller(self):
        with self.open_view() as view:
            yield JobController(view)


def create_job(stack, directory, backend_name):
    project = stack.enter_context(closing(Project(directory)))
    redis = (
        stack.enter_context(RedisServer(directory / "redis")) if backend_name == "redis" else None
    )
    return Job(project, redis)


@pytest.fixture(params=["sqlite", "redis"])
def job(request, tmp_path):
    with ExitStack() as stack:
        yield create_job(stack, tmp_path, request.param)


def serve_endless_chain(request):
    """Return a page that links to the next page of an endless chain."""
    number = int(request.path.strip("/") or 0)
    return make_html(f"/{number + 1}", text=request.headers["Host"] + request.path)


def wait_for_requests(site, count):
    """Wait until `site` has received `count` more requests."""
    expected_count = len(site.requests) + count
    wait_until(lambda: len(site.requests) >= expected_count)
