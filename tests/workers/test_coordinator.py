"""The coordinator on a real SQLite frontier, with simulated workers."""

import random
from collections import Counter
from contextlib import closing

import pytest

from searchengine.frontier.admission import AdmissionPolicy, Candidates
from searchengine.frontier.contract import (
    ChangeBatch,
    Entry,
    HostUpdate,
    LeaseRequest,
    Queue,
    Transition,
    compute_url_key,
)
from searchengine.frontier.coordinator import MIN_DEDICATED_WORKERS, PRIMARY_ID, Coordinator
from searchengine.frontier.sqlite.backend import SqliteBackend
from searchengine.frontier.sync_batch import SyncBatch


def make_entry(host_index, page_index):
    host = f"h{host_index}.test"
    url = f"http://{host}/{page_index}"
    return Entry(compute_url_key(url), url, host)


class SimulatedWorker:
    """Holds leases as a worker does, and releases the hosts that it is asked to."""

    def __init__(self, job, worker_id):
        self.job = job
        self.worker_id = worker_id
        self.entries_by_host = {}
        self.hosts_to_release = []
        self.taken_over_hosts = set()
        self.concurrency = 0

    def sync_changes(self, *, links=(), finished=(), host_names=(), max_hosts=100, releases=()):
        changes = ChangeBatch(counters=Counter(requests=len(finished)))
        for entry in finished:
            self.entries_by_host[entry.host].remove(entry)
            changes.transitions.append(Transition(entry.key, entry.host, Queue.DONE))
        for name in {*self.hosts_to_release, *releases}:
            del self.entries_by_host[name]
            changes.host_updates.append(HostUpdate(name, f"by {self.worker_id}", None, 0, True))
        request = LeaseRequest(
            refills={name: 2 for name, entries in self.entries_by_host.items() if not entries},
            host_names=[name for name in host_names if name not in self.entries_by_host],
            max_hosts=max_hosts,
            horizon_seconds=1,
        )
        batch = SyncBatch(Candidates(links=list(links)), changes, request, self.concurrency)
        job = self.job
        result = job.coordinator.commit_batch(self.worker_id, job.backend, job.policy, batch)
        for host in result.response.hosts:
            assert host.name not in self.entries_by_host
            self.entries_by_host[host.name] = []
            if host.is_taken_over:
                self.taken_over_hosts.add(host.name)
        for entry in result.response.entries:
            self.entries_by_host[entry.host].append(entry)
        self.hosts_to_release = result.response.hosts_to_release
        self.concurrency = result.concurrency
        return result.response

    def list_entries(self):
        return [entry for entries in self.entries_by_host.values() for entry in entries]


class SimulatedJob:
    def __init__(self, directory):
        self.backend = SqliteBackend(directory)
        self.policy = AdmissionPolicy(scope="web", host_budget=7)
        self.coordinator = Coordinator(total_concurrency=32)
        self.primary = SimulatedWorker(self, PRIMARY_ID)

    def start_hosts(self, host_count):
        """Lease ``host_count`` hosts to the primary worker, and record a first response."""
        pages = [make_entry(host, page) for host in range(host_count) for page in range(3)]
        self.primary.sync_changes(links=pages)
        self.primary.sync_changes(finished=self.primary.list_entries()[:1])

    def close(self):
        self.backend.close()


@pytest.fixture
def job(tmp_path):
    with closing(SimulatedJob(tmp_path)) as job:
        yield job


def sync_in_rounds(workers, round_count=12):
    for worker in workers * round_count:
        worker.sync_changes()


def test_other_workers_get_no_host_until_a_server_has_responded(job):
    job.primary.sync_changes(links=[make_entry(host, 0) for host in range(8)], max_hosts=4)
    secondary = SimulatedWorker(job, 1)
    sync_in_rounds([secondary, job.primary], 3)
    assert not secondary.entries_by_host
    job.primary.sync_changes(finished=job.primary.list_entries()[:1])
    sync_in_rounds([secondary, job.primary], 3)
    assert len(secondary.entries_by_host) == 4


@pytest.mark.parametrize("secondary_count", [1, 2, MIN_DEDICATED_WORKERS, 8])
def test_hosts_are_spread_evenly_and_then_stay(job, secondary_count):
    job.start_hosts(96)
    workers = [job.primary, *(SimulatedWorker(job, 1 + index) for index in range(secondary_count))]
    sync_in_rounds(workers)
    host_names = [set(worker.entries_by_host) for worker in workers]
    sync_in_rounds(workers, 2)
    assert [set(worker.entries_by_host) for worker in workers] == host_names
    host_counts = list(map(len, host_names))
    assert sum(host_counts) == 96
    if secondary_count >= MIN_DEDICATED_WORKERS:
        assert host_counts.pop(0) == 0
    assert max(host_counts) <= 1.1 * min(host_counts) + 1
    assert 32 - len(workers) < sum(worker.concurrency for worker in workers) <= 32


def test_host_requested_by_name_is_handed_over_with_its_state_and_urls(job):
    job.start_hosts(2)
    secondary = SimulatedWorker(job, 1)
    assert not secondary.sync_changes(host_names=["h1.test"], max_hosts=0).hosts
    assert job.primary.sync_changes(max_hosts=0).hosts_to_release == ["h1.test"]
    # The primary worker asks for free hosts in the sync that releases it.
    assert not job.primary.sync_changes().hosts
    response = secondary.sync_changes(max_hosts=0)
    assert [(host.name, host.state) for host in response.hosts] == [("h1.test", "by 0")]
    assert [entry.host for entry in response.entries] == ["h1.test"]


def test_job_is_unfinished_until_the_other_workers_have_left(job):
    secondary = SimulatedWorker(job, 1)
    secondary.sync_changes()
    assert job.primary.sync_changes().unfinished_count
    assert job.coordinator.unfinished_count == 0
    job.coordinator.remove_worker(job.backend, 1)
    assert job.primary.sync_changes().unfinished_count == 0


@pytest.mark.parametrize("seed", range(4))
def test_random_syncs_and_deaths_keep_leases_exclusive_and_budgets_exact(job, seed):
    rng = random.Random(seed)
    job.start_hosts(12)
    workers = [job.primary]
    finished_urls = Counter()
    orphaned_hosts = set()
    for step in range(1, 700):
        is_draining = step > 400
        if rng.random() < 0.05 and not is_draining:
            workers.append(SimulatedWorker(job, step))
        if rng.random() < 0.03 and len(workers) > 1:
            dead_worker = workers.pop(rng.randrange(1, len(workers)))
            orphaned_hosts |= set(dead_worker.entries_by_host)
            job.coordinator.remove_worker(job.backend, dead_worker.worker_id)
        worker = rng.choice(workers)
        finished = [entry for entry in worker.list_entries() if rng.random() < 0.1 or is_draining]
        finished_urls.update(entry.url for entry in finished)
        link_count = 0 if is_draining else 3
        response = worker.sync_changes(
            links=[make_entry(rng.randrange(30), rng.randrange(99)) for _ in range(link_count)],
            finished=finished,
            host_names=[f"h{rng.randrange(30)}.test"] if rng.random() < 0.2 else [],
            max_hosts=rng.choice([0, 3, 100]),
            releases=[name for name in worker.entries_by_host if rng.random() < 0.05],
        )
        # A dead worker may just have sent a request, so its host's next holder must be told.
        for host in response.hosts:
            assert host.is_taken_over or host.name not in orphaned_hosts
            orphaned_hosts.discard(host.name)
        held_hosts = [name for other in workers for name in other.entries_by_host]
        assert len(held_hosts) == len(set(held_hosts))
        assert sum(other.concurrency for other in workers) <= 32
    counters = job.backend.get_counters()
    assert (counters["waiting"], counters["running"], counters["done"]) == (0, 0, 30 * 7)
    assert len(finished_urls) == finished_urls.total() == 30 * 7 - 1
