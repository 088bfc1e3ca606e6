"""One sync of a worker: the admission of its new URLs, and then its commit to the back end."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from searchengine.frontier.admission import AdmissionPolicy, Candidates, annotate_rejected_redirects
from searchengine.frontier.contract import (
    ChangeBatch,
    Entry,
    FrontierBackend,
    LeaseRequest,
    LeaseResponse,
)
from searchengine.urls.rules import Rule

_SAMPLE_SIZE = 100


class AdmissionResult(NamedTuple):
    # The rule that rejected each URL, by key.
    rejections: dict[int, Rule]
    # The last few of the admitted entries.
    sampled_entries: list[Entry]


@dataclass(slots=True)
class SyncBatch:
    candidates: Candidates
    changes: ChangeBatch
    request: LeaseRequest
    # The number of requests that the worker has in flight.
    active_count: int = 0
    # Set once the candidates are in `changes`, so that a repeated commit does not admit them again.
    admission: AdmissionResult | None = None


class SyncResult(NamedTuple):
    response: LeaseResponse
    admission: AdmissionResult
    # The worker's new limit on its requests in flight, if the workers share a total.
    concurrency: int | None = None


type CommitBatch = Callable[[FrontierBackend, AdmissionPolicy, SyncBatch], SyncResult]


def commit_batch(backend: FrontierBackend, policy: AdmissionPolicy, batch: SyncBatch) -> SyncResult:
    """Admit the candidates of `batch` by `policy`, and commit them with its other changes."""
    batch.admission = batch.admission or _admit_candidates(backend, policy, batch)
    return SyncResult(backend.sync_changes(batch.changes, batch.request), batch.admission)


def _admit_candidates(
    backend: FrontierBackend, policy: AdmissionPolicy, batch: SyncBatch
) -> AdmissionResult:
    if not batch.candidates:
        return AdmissionResult({}, [])
    # A separate batch leaves `changes` intact if the back end fails during admission.
    admitted = ChangeBatch()
    rejections = policy.admit_candidates(backend, batch.candidates, admitted)
    changes = batch.changes
    changes.additions += admitted.additions
    changes.keyed_counters.update(admitted.keyed_counters)
    changes.counters.update(admitted.counters)
    if rejections:
        annotate_rejected_redirects(changes.transitions, batch.candidates.links, rejections)
    return AdmissionResult(rejections, admitted.additions[-_SAMPLE_SIZE:])
