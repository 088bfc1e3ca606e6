"""`python -m tests.released.make CHECKOUT NAME` writes NAME.tar.xz beside this file.

The archive holds what the code in CHECKOUT stores, with a project in each top-level directory.
`ARCHIVES` lists the projects of each NAME. Run this with that checkout's requirements installed,
and with the oldest supported Redis.
"""

import json
import os
import shutil
import subprocess
import sys
import tarfile
import time
from contextlib import ExitStack, closing
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.project import wait_until
from tests.redis_server import RedisServer
from tests.released import site
from tests.released.site import NEWS, ORIGIN, STALLED
from tests.web import Response, Web, hang_until_disconnect, make_html, serve_in_sequence

# Longer than the intervals at which a worker commits and writes its heartbeat.
COMMIT_SECONDS = 2.5

# Keeps this machine's name out of the heartbeats.
SITE_CUSTOMIZE = "import socket; socket.gethostname = lambda: 'released'"

SPIDER = f'''
from pathlib import Path

from scrapy import Request

from searchengine.spiders.portal import PortalSpider


class RequestingSpider(PortalSpider):
    def parse(self, response):
        yield from super().parse(response)
        if response.url == "http://links.old.test/":
            yield Request(
                "{STALLED}/requested",
                self.parse_requested,
                headers={{"X-Tag": "header"}},
                meta={{"tag": "meta"}},
                cb_kwargs={{"tag": "keyword"}},
                priority=1,
            )

    def parse_requested(self, response, tag):
        header = response.request.headers["X-Tag"].decode()
        Path("callback.txt").write_text(f"{{header}} {{response.meta['tag']}} {{tag}}")
        yield from super().parse(response)
'''

# Prints the mapping and the documents that `index` would send to OpenSearch.
PRINT_OPENSEARCH_INDEX = """
import json
from pathlib import Path

from searchengine.search.index.state import State
from searchengine.search.opensearch.cluster import FORMAT_VERSION
from searchengine.search.opensearch.documents import cluster_documents, mappings

state = State(*Path("data").glob("index/gen-*"))
pages = state.entries([row[0] for row in state.db.run("SELECT id FROM pages LIMIT 3")])
documents = cluster_documents(pages, "", "source", "generation")
print(json.dumps({
    "mappings": mappings({"version": FORMAT_VERSION, "dictionary": ""}),
    "documents": [json.loads(document) for *_, document in documents],
}))
"""

# With these, each field of the job's configuration has a value other than its default, except
# those that the continuous and the refresh job set.
JOB_OPTIONS = {
    "scope": "domain",
    "allow": r"old\.test",
    "deny": "/denied/",
    "allowed_domains": "old.test",
    "topics": "otter",
    "CRAWL_ORDER": "best",
    "DEPTH_LIMIT": 90,
    "URLLENGTH_LIMIT": 900,
    "MAX_LINK_CHAIN": 800,
    "ACTION_LINKS_ENABLED": 1,
    "DOCUMENTS_ENABLED": 1,
    "HOST_BUDGET": 500,
    "DOMAIN_BUDGET": 5000,
    "SUBDOMAIN_BUDGET": 50,
    "QUERY_BUDGET": 700,
    "USER_AGENT": "oldbot/1.0",
    "DOWNLOAD_SLOTS": '{"busy.old.test": {"delay": 0.01}}',
}
STORAGE_OPTIONS = {"WARC_DIR": "warc", "DOC_RAW_MAX_BYTES": 2000, "DOC_RAW_COMPRESS": 1}


class ReleasedProject:
    """Runs the commands of `checkout` in `directory`, with its own proxy, DNS server and Redis."""

    def __init__(self, stack, directory, checkout, backend):
        self.directory = directory
        self._stack = stack
        directory.mkdir()
        (directory.parent / "sitecustomize.py").write_text(SITE_CUSTOMIZE)
        self.env = {"PYTHONPATH": os.pathsep.join([checkout, str(directory.parent)])}
        web = stack.enter_context(closing(Web()))
        self.proxy = site.serve_site(web, self)
        self._settings = {"DNS_SERVERS": web.start_dns({}).address, "JOBDIR": "state"}
        self.redis = None
        if backend == "redis":
            self.redis = stack.enter_context(RedisServer(directory / "redis"))
            self._settings |= {"JOBDIR": None, "REDIS_URL": self.redis.url}

    def start_python(self, *arguments):
        command = [sys.executable, *arguments]
        process = subprocess.Popen(
            command, cwd=self.directory, env=self.env, stdout=subprocess.PIPE, text=True
        )
        self._stack.callback(process.kill)
        return process

    def start_command(self, *arguments, **options):
        """Start a command. Upper-case `options` are settings, and the others spider arguments."""
        for name, value in (self._settings | options).items():
            if value is not None:
                arguments += ("-s" if name.isupper() else "-a", f"{name}={value}")
        return self.start_python("-m", "searchengine", *arguments)

    def run_command(self, *arguments, **options):
        return read_output(self.start_command(*arguments, **options))

    def start_crawl(self, command=("crawl", "portal"), **options):
        defaults = {"DOWNLOAD_DELAY": 0, "BLOOM_CAPACITY": 100_000, "REDIS_LEASE_SECONDS": 2}
        return self.start_command(*command, **defaults, **options)

    def wait_for_requests(self, url, count=1):
        wait_until(lambda: sum(request.path == url for request in self.proxy.requests) >= count)


def read_output(process):
    """Wait for `process` to succeed, and return its standard output."""
    output = process.communicate()[0]
    assert process.returncode == 0, process.args
    return output


def kill_process(process):
    process.kill()
    process.wait()


def write_simple_job(project):
    """Crawl half of the page chain, kill the crawl, and index its pages."""
    project.proxy.routes[ORIGIN + "/p30"] = hang_until_disconnect
    options = {"seeds": ORIGIN, "scope": "host", "HOST_BUDGET": 500}
    read_output(project.start_crawl(CLOSESPIDER_ITEMCOUNT=12, **options))
    crawl = project.start_crawl()
    project.wait_for_requests(ORIGIN + "/p30")
    kill_process(crawl)
    project.run_command("index")


def write_full_job(project):
    """Kill a job half way that has used each stored format and each kind of waiting URL."""
    routes = project.proxy.routes
    site.add_subdomain_routes(project.proxy)
    hanging_urls = [ORIGIN + "/p30", STALLED + "/robots.txt", "http://cookie.old.test/members"]
    routes |= dict.fromkeys([*hanging_urls, *site.SPECULATIVE_URLS], hang_until_disconnect)
    routes["http://ports.old.test:8080/robots.txt"] = Response("", 503)
    routes["http://busy.old.test/broken"] = Response("", 500)
    limited_url = "http://busy.old.test/limited"
    routes[limited_url] = serve_in_sequence(
        Response("", 429, {"Retry-After": 1}), routes[limited_url]
    )
    (project.directory / "spider.py").write_text(SPIDER)
    options = {"command": ("runspider", "spider.py"), **STORAGE_OPTIONS}

    # A clean stop saves the Bloom filter, closes a WARC file and leaves a final heartbeat.
    read_output(
        project.start_crawl(seeds=ORIGIN, CLOSESPIDER_ITEMCOUNT=12, **JOB_OPTIONS, **options)
    )
    for name in ("first.jsonl", "first.parquet", "first.warc.gz"):
        project.run_command("export", "-o", name)
    project.run_command("export", "-o", "empty.jsonl", "--since", "first.jsonl")
    project.run_command("retry")
    project.run_command("block", "blocked.old.test")
    project.run_command("block", "--pattern", "/blocked/")
    project.run_command("delay", "trap.old.test", "0.01")

    crawl = project.start_crawl(seeds=",".join([ORIGIN, *site.SUBDOMAIN_SEEDS]), **options)
    for url in hanging_urls:
        project.wait_for_requests(url)
    project.wait_for_requests("http://ports.old.test:8080/robots.txt", 3)
    project.wait_for_requests(limited_url, 2)
    project.run_command("pause")
    time.sleep(COMMIT_SECONDS)
    kill_process(crawl)
    project.run_command("remove", ORIGIN + "/p5", "removed.old.test", "--pattern", "/retracted/")
    project.run_command("index")
    return {
        "search": json.loads(project.run_command("search", "otter", "--json", "--limit", "100")),
        "opensearch": json.loads(read_output(project.start_python("-c", PRINT_OPENSEARCH_INDEX))),
    }


def write_continuous_job(project):
    """Kill a continuous job after its revisits have found a new, a changed and a missing page."""
    site.add_news_routes(project.proxy, story_count=5)
    (project.directory / "seeds.txt").write_text(NEWS)
    crawl = project.start_crawl(
        seeds="seeds.txt", scope="host", continuous=1, REVISIT_MIN_SECONDS=0.1
    )
    project.wait_for_requests(f"{NEWS}/story-4", 2)
    site.add_news_routes(project.proxy, story_count=6)
    project.proxy.routes[f"{NEWS}/story-3"] = make_html(text="a corrected story")
    project.proxy.routes[f"{NEWS}/story-4"] = Response("", 404)
    project.wait_for_requests(f"{NEWS}/story-4", 4)
    project.wait_for_requests(f"{NEWS}/story-5")
    time.sleep(COMMIT_SECONDS)
    kill_process(crawl)


def write_refresh_job(project):
    """Crawl the page chain, and kill a refresh job that has found a changed and a missing page."""
    read_output(project.start_crawl(seeds=ORIGIN, scope="host", JOBDIR=None))
    # A refresh goes through the URLs in alphabetical order.
    project.proxy.routes[ORIGIN + "/p12"] = make_html("/p13", text="otter number 12, corrected")
    project.proxy.routes[ORIGIN + "/p3"] = Response("", 404)
    project.proxy.routes[ORIGIN + "/p30"] = hang_until_disconnect
    time.sleep(1)
    crawl = project.start_crawl(refresh=1, REFRESH_MIN_SECONDS=1)
    project.wait_for_requests(ORIGIN + "/p30", 2)
    time.sleep(COMMIT_SECONDS)
    kill_process(crawl)


# For each archive, the function and the back end that write each of its projects.
ARCHIVES = {
    "format-1": {"sqlite": (write_simple_job, "sqlite"), "redis": (write_simple_job, "redis")},
    "release-409e8a6": {
        "sqlite": (write_full_job, "sqlite"),
        "redis": (write_full_job, "redis"),
        "continuous-sqlite": (write_continuous_job, "sqlite"),
        "continuous-redis": (write_continuous_job, "redis"),
        "refresh-sqlite": (write_refresh_job, "sqlite"),
    },
}


def write_project(write_job, backend, checkout, output_directory):
    """Write a project to `output_directory`, with what its release reads in expected.json."""
    with TemporaryDirectory() as temporary_directory, ExitStack() as stack:
        project = ReleasedProject(stack, Path(temporary_directory, "project"), checkout, backend)
        expected = write_job(project) or {}
        if project.redis:
            project.redis.client.save()
        # Copied first, since a command that opens the job checkpoints its write-ahead log.
        ignore = shutil.ignore_patterns("*.log", "__pycache__")
        shutil.copytree(project.directory, output_directory, ignore=ignore)
        if write_job is write_simple_job:
            return
        expected["status"] = json.loads(project.run_command("status", "--json"))
        expected["urls"] = sorted(project.run_command("urls", "--reasons").splitlines())
        expected["removals"] = project.run_command("remove", "--list").splitlines()
        rows = project.run_command("export", "-o", "-").splitlines()
        expected["export"] = list(map(json.loads, rows))
        (output_directory / "expected.json").write_text(json.dumps(expected))


def main(checkout, name):
    with TemporaryDirectory() as temporary_directory:
        root = Path(temporary_directory)
        for project_name, (write_job, backend) in ARCHIVES[name].items():
            write_project(write_job, backend, checkout, root / project_name)
        with tarfile.open(Path(__file__).with_name(f"{name}.tar.xz"), "w:xz") as archive:
            for path in sorted(root.rglob("*")):
                if path.is_file():
                    archive.add(path, path.relative_to(root))


if __name__ == "__main__":
    main(str(Path(sys.argv[1]).resolve()), sys.argv[2])
