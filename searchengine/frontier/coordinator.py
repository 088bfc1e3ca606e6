"""Shares the hosts of one SQLite frontier between the worker processes of an embedded crawl."""

from collections import Counter
from dataclasses import dataclass, field
from itertools import islice

from searchengine.frontier.admission import AdmissionPolicy
from searchengine.frontier.contract import FrontierBackend, LeaseRequest, LeaseResponse
from searchengine.frontier.sqlite.backend import SqliteBackend
from searchengine.frontier.sync_batch import SyncBatch, SyncResult, commit_batch

# The id of the worker in the coordinator's own process.
PRIMARY_ID = 0
# With this many other workers, the coordinator's process stops crawling. Its event loop would
# compete for the GIL with the syncs that they wait for.
MIN_DEDICATED_WORKERS = 4
# Hosts move to a worker only from one that has this many times as many.
_IMBALANCE_FACTOR = 1.1


@dataclass(eq=False)
class _Worker:
    # The hosts that it has leased, in the order in which it got them.
    hosts: dict[str, None] = field(default_factory=dict)
    # For each of those that it is asked to release, the worker that gets it next.
    recipients: dict[str, _Worker] = field(default_factory=dict)
    # The leases that were handed over to it since its last sync.
    handover: LeaseResponse = field(default_factory=LeaseResponse)
    # Its latest limit on requests in flight, and the most that it may have until its next sync.
    concurrency: int = 0
    reserved_count: int = 0


class Coordinator:
    """Commits each worker's syncs, and records which worker has leased which host.

    A worker that asks for more hosts than are free takes some from the worker that has most. A
    host is handed over when its holder releases it, in the same transaction. With a
    `total_concurrency`, the workers' limits on requests in flight add up to at most that.

    Call its methods on the back end's thread. Any thread may read its attributes.
    """

    def __init__(self, total_concurrency: int | None = None) -> None:
        self._total_concurrency = total_concurrency
        self._workers = {PRIMARY_ID: _Worker()}
        self._holders: dict[str, _Worker] = {}
        self._has_reached_server = False
        # The number of waiting and running URLs at the latest sync.
        self.unfinished_count = 0
        self.leased_host_count = 0
        # The number of transitions of URLs that the workers have committed.
        self.finished_count = 0

    def commit_batch(
        self, worker_id: int, backend: FrontierBackend, policy: AdmissionPolicy, batch: SyncBatch
    ) -> SyncResult:
        """Commit the `batch` of the worker `worker_id`, which joins the crawl at its first call."""
        worker = self._workers.get(worker_id) or self._workers.setdefault(worker_id, _Worker())
        request = batch.request
        is_crawling = self._is_crawling(worker_id, backend)
        if not is_crawling:
            request.max_hosts = 0
        self._claim_named_hosts(worker, request)
        recipients = self._release_hosts(worker, batch)
        request.host_names += recipients
        result = commit_batch(backend, policy, batch)
        response = result.response
        self._distribute_leases(worker, recipients, response)
        if not response.is_contended:
            self._claim_fair_share(worker, request.max_hosts - len(response.hosts))
        response.hosts_to_release = list(worker.recipients if is_crawling else worker.hosts)
        self.finished_count += len(batch.changes.transitions)
        self.leased_host_count = len(self._holders)
        self.unfinished_count = response.unfinished_count
        # No worker may finish the job while another could still add URLs to it.
        response.unfinished_count += len(self._workers) - 1
        return result._replace(concurrency=self._grant_concurrency(worker, batch.active_count))

    def _is_crawling(self, worker_id: int, backend: FrontierBackend) -> bool:
        if worker_id == PRIMARY_ID:
            return len(self._workers) <= MIN_DEDICATED_WORKERS
        # Until then one worker holds all hosts, so it can tell that none of them is reachable.
        if not self._has_reached_server:
            self._has_reached_server = bool(backend.get_counters().get("requests"))
        return self._has_reached_server

    def _claim_named_hosts(self, worker: _Worker, request: LeaseRequest) -> None:
        """Ask for the release of the named hosts that are leased, and request only the others."""
        free_names = []
        for name in request.host_names:
            holder = self._holders.get(name)
            if not holder:
                free_names.append(name)
            elif holder is not worker:
                holder.recipients.setdefault(name, worker)
        request.host_names = free_names

    def _release_hosts(self, worker: _Worker, batch: SyncBatch) -> dict[str, _Worker]:
        """Forget the leases that `batch` ends, and return the recipient of each claimed host."""
        recipients = {}
        for update in batch.changes.host_updates:
            if update.release:
                del worker.hosts[update.name], self._holders[update.name]
                if recipient := worker.recipients.pop(update.name, None):
                    recipients[update.name] = recipient
        return recipients

    def _distribute_leases(
        self, worker: _Worker, recipients: dict[str, _Worker], response: LeaseResponse
    ) -> None:
        """Record the leases in `response`, and leave in it exactly those that are for `worker`."""
        for host in response.hosts:
            holder = self._holders[host.name] = recipients.get(host.name, worker)
            holder.hosts[host.name] = None
            holder.handover.hosts.append(host)
        for entry in response.entries:
            self._holders[entry.host].handover.entries.append(entry)
        response.hosts = worker.handover.hosts
        response.entries = worker.handover.entries
        worker.handover = LeaseResponse()

    def _claim_fair_share(self, worker: _Worker, max_hosts: int) -> None:
        """Claim up to `max_hosts` hosts for `worker`, from the worker that has most."""
        if max_hosts <= 0 or len(self._workers) == 1:
            return
        # The number of hosts that each worker will have after the pending handovers.
        host_counts = Counter[_Worker]()
        for other in self._workers.values():
            host_counts[other] += len(other.hosts) - len(other.recipients)
            host_counts.update(other.recipients.values())
        ((donor, donor_count),) = host_counts.most_common(1)
        if donor_count > _IMBALANCE_FACTOR * host_counts[worker]:
            claim_count = min(max_hosts, (donor_count - host_counts[worker]) // 2)
            # The newest leases are the least likely to have an open connection.
            names = (name for name in reversed(donor.hosts) if name not in donor.recipients)
            donor.recipients.update(dict.fromkeys(list(islice(names, claim_count)), worker))

    def _grant_concurrency(self, worker: _Worker, active_count: int) -> int | None:
        """Return the share of the total concurrency that `worker` may use from now on.

        Each worker gets one request, and the others are divided in proportion to the hosts.
        """
        if self._total_concurrency is None:
            return None
        others = (other for other in self._workers.values() if other is not worker)
        free_count = self._total_concurrency - sum(other.reserved_count for other in others)
        host_share = len(worker.hosts) / len(self._holders) if self._holders else 1
        share = 1 + int((self._total_concurrency - len(self._workers)) * host_share)
        previous_limit = worker.concurrency
        worker.concurrency = max(0, min(share, free_count))
        # It has kept sending under its previous limit since it counted its requests.
        worker.reserved_count = max(worker.concurrency, previous_limit, active_count)
        return worker.concurrency

    def remove_worker(self, backend: SqliteBackend, worker_id: int) -> None:
        """Free the hosts of the worker `worker_id`, whose process has exited."""
        worker = self._workers.pop(worker_id, None)
        if not worker:
            return
        backend.revoke_leases(list(worker.hosts))
        for name in worker.hosts:
            del self._holders[name]
        for other in self._workers.values():
            other.recipients = {
                name: recipient
                for name, recipient in other.recipients.items()
                if recipient is not worker
            }
