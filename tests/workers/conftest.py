"""Crawls whose sites keep growing until every worker process has taken part."""

import threading

from tests.cluster.conftest import create_growing_site
from tests.project import wait_until


class GrowingWeb:
    """Sites that link to new pages until ``stop_growing``. ``urls`` has every linked URL."""

    def __init__(self, web, site_count=6):
        self.urls = set()
        self._stop_event = threading.Event()
        self.sites = [
            create_growing_site(web, self.urls, self._stop_event) for _ in range(site_count)
        ]

    def stop_growing(self):
        self._stop_event.set()


def wait_for_secondary_workers(project, run, count=1):
    """Wait until ``count`` other processes of ``run`` have leased hosts, and return their pids."""

    def list_busy_pids():
        assert run.process.poll() is None, run.output
        pids = [
            worker.pid
            for worker in project.list_workers()
            if worker.state == "running" and worker.host_count and worker.pid != run.process.pid
        ]
        return pids if len(pids) >= count else None

    return wait_until(list_busy_pids)


def assert_stored_once(project, urls):
    """Assert that one ``doc_id.bin`` lists each of ``urls`` once, with ids that have no gaps."""
    records = project.read_records()
    assert sorted(url for _, url in records) == sorted(urls)
    assert [int(doc_id) for doc_id, _ in records] == list(range(1, len(urls) + 1))
    assert len(list(project.data_directory.rglob("doc_id.bin"))) == 1
