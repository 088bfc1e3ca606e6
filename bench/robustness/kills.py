"""SIGKILL a crawl's processes at random instants, and check what it stored.

Each page differs on every request, and is the only page that links to the next in its chain. The
sites grow until the last kill. Each kill hits a random one of the crawl's processes, and a killed
coordinator is started again. A quarter of those starts are killed before their first request.
"""

import argparse
import itertools
import os
import random
import signal
import time
from collections import Counter
from contextlib import closing
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.processes import is_running, list_descendants
from tests.project import CommandRun, Project, wait_until
from tests.web import Site, Web, make_html

_HOSTS_PER_WORKER = 4
_MIN_HOST_COUNT = 8
_CHAINS_PER_HOST = 8
# The longest time from a crawl's first request to a kill, if it has one process.
_MAX_RUN_SECONDS = 0.12
# With several processes, the longest time between kills. It lets most replacements start to crawl.
_MAX_INTERVAL_SECONDS = 1.5


class ChainedWeb:
    """Sites whose pages each link to a new one while ``is_growing``."""

    def __init__(self, web: Web, host_count: int) -> None:
        self.is_growing = True
        self._request_numbers = itertools.count()
        # A page keeps the links with which it was first served.
        self._links_by_url: dict[str, list[str]] = {}
        self.sites = [web.start_site() for _ in range(host_count)]
        for site in self.sites:
            site.default = partial(self._serve_page, site)

    def _serve_page(self, site: Site, request) -> str:
        index = int(request.path[1:] or 0)
        next_indexes = [index + _CHAINS_PER_HOST] if index else range(1, _CHAINS_PER_HOST + 1)
        links = [site.url(f"/{number}") for number in next_indexes if self.is_growing]
        links = self._links_by_url.setdefault(site.url(request.path), links)
        return make_html(*links, text=f"{next(self._request_numbers)} {'filler ' * 2000}")

    def list_linked_urls(self) -> set[str]:
        return {site.url() for site in self.sites}.union(*self._links_by_url.values())

    def take_requested_urls(self) -> list[str]:
        """Return the URLs of the page requests since the last call."""
        urls = []
        for site in self.sites:
            requests = site.requests[:]
            del site.requests[: len(requests)]
            urls += [site.url(item.path) for item in requests if item.path != "/robots.txt"]
        return urls


class KillTrial:
    """Crawls ``web`` with ``worker_count`` workers, and counts the kills and the requests."""

    def __init__(self, project: Project, web: ChainedWeb, worker_count: int, seed: int) -> None:
        self._project = project
        self._web = web
        self._worker_count = worker_count
        self._rng = random.Random(seed)
        self._stored_urls: set[str] = set()
        self._startup_seconds = 0.0
        self.counts = Counter[str]()

    def run(self, kill_count: int) -> None:
        """Kill ``kill_count`` processes, and then let the crawl finish."""
        while self.counts["coordinator kills"] + self.counts["worker kills"] < kill_count:
            run = self._start_crawl()
            if self.counts["coordinator kills"] % 4 == 3:
                time.sleep(self._startup_seconds * self._rng.uniform(0.8, 1))
            else:
                self._wait_for_request(run)
                self._kill_workers(run, kill_count - 1 - self.counts["coordinator kills"])
            worker_pids = list_descendants(run.process.pid)
            run.process.kill()
            assert run.process.wait() == -signal.SIGKILL, run.output
            self.counts["coordinator kills"] += 1
            wait_until(lambda pids=worker_pids: not any(map(is_running, pids)), timeout_seconds=10)
            self._count_requests()
        self._web.is_growing = False
        self._start_crawl().wait(timeout=900)
        self._count_requests()

    def _start_crawl(self) -> CommandRun:
        return self._project.start_crawl(
            *self._web.sites, DOC_RAW_MAX_BYTES=1 << 20, CRAWL_WORKERS=self._worker_count
        )

    def _wait_for_request(self, run: CommandRun) -> None:
        start_time = time.monotonic()
        sites = self._web.sites
        wait_until(lambda: run.process.poll() is not None or any(site.requests for site in sites))
        self._startup_seconds = time.monotonic() - start_time

    def _kill_workers(self, run: CommandRun, max_total: int) -> None:
        """Kill random processes of ``run``, and return when the coordinator is the next."""
        if self._worker_count == 1:
            time.sleep(self._rng.uniform(0, _MAX_RUN_SECONDS))
            return
        # The workers start together, and share the cores meanwhile.
        wait_until(lambda: sum(worker.is_alive for worker in self._project.list_workers()) > 1)
        while self.counts["worker kills"] < max_total:
            time.sleep(self._rng.uniform(0, _MAX_INTERVAL_SECONDS))
            pids = [run.process.pid, *filter(is_running, list_descendants(run.process.pid))]
            pid = self._rng.choice(pids)
            if pid == run.process.pid:
                return
            busy_pids = [worker.pid for worker in self._project.list_workers() if worker.host_count]
            os.kill(pid, signal.SIGKILL)
            self.counts["worker kills"] += 1
            self.counts["of those, workers with hosts"] += pid in busy_pids
            self._count_requests()

    def _count_requests(self) -> None:
        """Count the requests since the last call, and those for pages that were stored by then."""
        stored_urls = {record[-1] for record in self._project.read_records()}
        requested_urls = self._web.take_requested_urls()
        self.counts["requests"] += len(requested_urls)
        self.counts["refetches"] += len(self._stored_urls.intersection(requested_urls))
        self._stored_urls = stored_urls


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench kills", description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--workers", type=int, default=8, help="the value of CRAWL_WORKERS")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(argv)
    with (
        TemporaryDirectory() as directory,
        closing(Web()) as servers,
        closing(Project(Path(directory))) as project,
    ):
        web = ChainedWeb(servers, max(_MIN_HOST_COUNT, _HOSTS_PER_WORKER * options.workers))
        trial = KillTrial(project, web, options.workers, options.seed)
        trial.run(options.kills)
        records = project.read_records()
        stored_urls = {url for _, url in records}
        faults = {
            "lost": len(web.list_linked_urls() - stored_urls),
            "stored twice": len(records) - len(stored_urls),
            "ids out of sequence": sum(
                int(doc_id) != expected_id for expected_id, (doc_id, _) in enumerate(records, 1)
            ),
            "stored pages fetched again": trial.counts.pop("refetches"),
            "tracebacks": sum(run.output.count("Traceback") for run in project.runs),
            "exit status of verify": project.start("verify").wait(None).process.returncode,
        }
    for counts in ({"pages": len(stored_urls), **trial.counts}, faults):
        print(", ".join(f"{name}: {count}" for name, count in counts.items()))
    return int(any(faults.values()))
