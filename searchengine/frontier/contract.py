"""The contract between a worker and its back end, which only stores data and has no policy.

A worker leases whole hosts, each with a few of its waiting URLs, which become *running*. All of a
worker's changes go through `FrontierBackend.sync_changes`, in one atomic and durable step. Times
are passed as seconds from now, so the workers' clocks need not agree.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Literal, NamedTuple, Protocol

from xxhash import xxh3_64_intdigest

from searchengine.reasons import Reason

# Added to a URL's rank, this puts it behind every URL without the penalty, whatever its priority.
PRIORITY_PENALTY = 1e12
EVICTED = Reason("evicted")
# The keyed counter that is incremented for each batch of seeds that is admitted.
SEED_BATCH_COUNTER = "seedings"

# The resource or condition that limits a worker's rate.
Bottleneck = Literal[
    "politeness", "concurrency", "cpu", "disk", "frontier", "dns", "browser",
    "paused", "network", "idle",
]  # fmt: skip


class Queue(IntEnum):
    """The queue that holds a URL. The values are stored, and the lower-case names are displayed."""

    WAITING = 0
    RUNNING = 1
    DONE = 2
    ERROR = 3


def compute_url_key(identity: str) -> int:
    """Return the signed 64-bit hash of `identity`: a URL, or a string that identifies a request."""
    return xxh3_64_intdigest(identity.encode()) - (1 << 63)


class Entry(NamedTuple):
    """A URL in the frontier. A host's entries are leased by ascending `rank`, then by arrival."""

    key: int
    url: str
    host: str
    depth: int = 0
    rank: float = 0
    # The key of the page that linked or redirected to this URL, or 0.
    parent_key: int = 0
    # JSON with whatever else the fetch needs, such as a redirect chain, or an empty string.
    extra: str = ""
    retry_count: int = 0
    # The `history` of the entry's latest NextVisit, as JSON, or an empty string.
    history: str = ""


class NextVisit(NamedTuple):
    """Schedules a finished entry to be requeued in `delay_seconds`, with `rank` and `extra`."""

    delay_seconds: float
    rank: float
    extra: str
    history: str


class Transition(NamedTuple):
    """Moves a running entry to `queue`, and adds `rank_penalty` to its rank."""

    key: int
    host: str
    queue: Queue
    reason: Reason = Reason()
    retry_count: int = 0
    rank_penalty: float = 0
    next_visit: NextVisit | None = None


class HostUpdate(NamedTuple):
    """The new state of a leased host, which is next due in `wait_seconds`."""

    name: str
    state: str
    # None if the robots.txt rules are unchanged.
    robots: str | None
    wait_seconds: float
    # Whether the lease ends, which returns the host's running URLs to the waiting queue.
    release: bool


@dataclass(slots=True)
class ChangeBatch:
    """The changes of one commit, which a back end applies in the order of these fields."""

    transitions: list[Transition] = field(default_factory=list)
    # New entries. One whose key has been seen is ignored.
    additions: list[Entry] = field(default_factory=list)
    # Finished entries to requeue, with their new `extra` and a retry count of 0.
    requeues: list[Entry] = field(default_factory=list)
    # The keys of entries whose next visit becomes due now.
    expedited_keys: list[int] = field(default_factory=list)
    # Amounts to subtract from the ranks of waiting and evicted entries. Evicted ones are requeued.
    rank_boosts: dict[int, float] = field(default_factory=dict)
    host_updates: list[HostUpdate] = field(default_factory=list)
    # Above this many waiting entries, those with the highest ranks are finished as EVICTED, except
    # those that have depth 0 or an `extra`. 0 means no limit.
    max_waiting: int = 0
    # Increments of the counters that exist for each host, domain or seed, and are read by name.
    keyed_counters: Counter[str] = field(default_factory=Counter)
    # Increments of the job's statistics, which are few and are read together.
    counters: Counter[str] = field(default_factory=Counter)


@dataclass(slots=True)
class LeaseRequest:
    """The hosts and entries that a worker asks for in one sync."""

    # The number of further entries to lease from each host that the worker already holds.
    refills: dict[str, int] = field(default_factory=dict)
    # Hosts to lease by name, even if they are unknown, empty or not due.
    host_names: list[str] = field(default_factory=list)
    # Up to `max_hosts` free hosts that have waiting URLs and are due within `horizon_seconds`:
    # those that are due earliest or, with `by_rank`, those whose first entry has the lowest rank.
    max_hosts: int = 0
    horizon_seconds: float = 0
    by_rank: bool = False
    entries_per_host: int = 1
    # Whether to requeue a batch of the entries whose next visit is due, earliest first.
    requeue_due_revisits: bool = False


class HostLease(NamedTuple):
    name: str
    state: str
    robots: str
    wait_seconds: float
    # Whether the previous holder did not release the host, and so may just have sent it a request.
    is_taken_over: bool


@dataclass(slots=True)
class LeaseResponse:
    """The leases that a back end grants for a LeaseRequest, and the job's progress."""

    hosts: list[HostLease] = field(default_factory=list)
    entries: list[Entry] = field(default_factory=list)
    # The number of waiting and running URLs, over all workers.
    unfinished_count: int = 0
    # The value of SEED_BATCH_COUNTER.
    seed_batch_count: int = 0
    # Whether more hosts were due than the request's `max_hosts`.
    is_contended: bool = False
    # Hosts to release soon: another worker has requested them, or this one exceeds its fair share.
    hosts_to_release: list[str] = field(default_factory=list)


class StoredEntry(NamedTuple):
    entry: Entry
    queue: Queue
    reason: Reason
    # The seconds until its next visit, if it has one. A negative value means that it is late.
    due_in_seconds: float | None = None


class RevisitCounts(NamedTuple):
    scheduled: int = 0
    due: int = 0
    overdue: int = 0


class HostSummary(NamedTuple):
    name: str
    waiting_count: int
    error_count: int
    wait_seconds: float
    is_leased: bool
    state: str


class LeasesLostError(Exception):
    """The worker's leases have expired. Nothing was applied, and its next sync starts a session."""


class BackendUnavailableError(Exception):
    """The back end is unreachable. The call may be repeated, and takes effect only once."""


class FrontierView(Protocol):
    """Any process's access to a frontier. Calls block, and only one thread may call at a time."""

    def filter_unseen(self, keys: Sequence[int]) -> list[int]:
        """Return those of `keys` that the job has not seen, in their order."""

    def get_keyed_counters(self, names: Sequence[str]) -> dict[str, int]:
        """Return the values of the nonzero keyed counters among `names`."""

    def iter_keyed_counters(self, prefix: str) -> Iterator[tuple[str, int]]:
        """Yield each nonzero keyed counter whose name starts with `prefix`. A name may repeat."""

    def delete_keyed_counters(self, names: Sequence[str]) -> None: ...

    def exclude_entries(self, reasons: Mapping[int, Reason]) -> None:
        """Move each entry in `reasons`, by key, to the done queue, and cancel its next visit."""

    def add_changes(self, changes: ChangeBatch) -> None:
        """Apply the additions, requeues and counters of `changes`, without being a worker."""

    def get_counters(self) -> dict[str, int]:
        """Return the workers' counters and the back end's own, at a cost independent of job size.

        The back end's are `waiting`, `running`, `done`, `error`, `hosts`, and `error/CAUSE` for
        the entries that are now in the error queue.
        """

    def count_revisits(self, overdue_seconds: float) -> RevisitCounts:
        """Count the visits that are scheduled, due, and due for more than `overdue_seconds`.

        A visit counts as due until it is finished.
        """

    def get_metadata(self, prefix: str) -> dict[str, str]:
        """Return the items of the job's key-value metadata whose keys start with `prefix`."""

    def set_metadata(self, metadata: Mapping[str, str | None], *, overwrite: bool = True) -> None:
        """Write the items of `metadata` atomically. A value of None deletes its key."""

    def find_entry(self, key: int) -> StoredEntry | None: ...

    def find_host(self, name: str) -> HostSummary | None: ...

    def list_top_hosts(self, limit: int) -> list[HostSummary]:
        """Return the `limit` hosts with most waiting URLs, then the `limit` with most errors."""

    def list_recent_errors(self, limit: int) -> list[StoredEntry]:
        """Return the `limit` entries of the error queue that entered the frontier last."""

    def iter_entries(
        self, queue: Queue, *, host: str | None = None, cause: str | None = None
    ) -> Iterator[StoredEntry]:
        """Yield the entries of `queue` that match `host` and `cause`, in any order.

        They are read in short batches, so an entry that changes queue meanwhile may be missed.
        """

    def get_robots_rules(self, host: str) -> str:
        """Return the stored robots.txt rules of `host`, in the format of `HostLease.robots`."""

    def requeue_errors(self, *, host: str | None = None, cause: str | None = None) -> int:
        """Requeue the matching errors with a retry count of 0, and return their number."""

    def shorten_host_wait(self, host: str, wait_seconds: float) -> None:
        """Make `host` due in `wait_seconds`, unless it is due sooner."""

    def get_bloom_stats(self) -> dict[str, float]:
        """Return the Bloom filter's `count`, `capacity`, `bits`, `stages` and `error_rate`."""

    def close(self) -> None: ...


class FrontierBackend(FrontierView, Protocol):
    """A worker's access to a frontier, which adds leases to the view."""

    # How long leases are guaranteed to hold, from the start of the latest sync.
    lease_seconds: float

    def sync_changes(self, changes: ChangeBatch, request: LeaseRequest) -> LeaseResponse:
        """Commit `changes` and grant the leases of `request`, in one atomic step."""

    def attach_metadata(self, get_metadata: Callable[[], Mapping[str, str]]) -> None:
        """Write the result of `get_metadata` atomically with each sync that has transitions."""

    def has_seen(self, key: int) -> bool:
        """Return True if `key` is known to be seen. Any thread may call this; it never blocks."""
