"""Apply an operator's control commands to a job, whether or not it is running."""

import math
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import batched
from pathlib import Path
from typing import NamedTuple

from searchengine.errors import InvalidInputError
from searchengine.frontier import overrides
from searchengine.frontier.admission import Candidates
from searchengine.frontier.contract import ChangeBatch, FrontierView, HostSummary
from searchengine.frontier.job_config import JobConfig
from searchengine.frontier.order import create_crawl_order
from searchengine.frontier.politeness import Politeness
from searchengine.frontier.worker.links import LinkBuffer
from searchengine.reasons import Reason
from searchengine.status.hosts import load_host_state
from searchengine.status.workers import hash_overrides, read_overrides, read_workers
from searchengine.urls import seeds
from searchengine.urls.patterns import validate_pattern
from searchengine.urls.user_input import parse_user_host

_MAX_DELAY_SECONDS = 86_400
_ACK_TIMEOUT_SECONDS = 10
_MAX_RESCHEDULED_HOSTS = 5000
_SEED_BATCH_SIZE = 2000


class Acknowledgement(NamedTuple):
    # Whether the job has a live worker. If not, the change takes effect when it is next run.
    is_running: bool
    # The live workers that had not applied the change when the wait timed out.
    pending_workers: list[str]


class PauseResult(NamedTuple):
    acknowledgement: Acknowledgement
    was_paused: bool


class BlockResult(NamedTuple):
    acknowledgement: Acknowledgement
    # Each normalized host name, and whether the job has any URL of that host.
    hosts: dict[str, bool]
    requeued_count: int = 0


class DelayResult(NamedTuple):
    acknowledgement: Acknowledgement
    host: str
    is_known_host: bool
    # None if the override was removed.
    delay_seconds: float | None
    # The Crawl-delay of the host's robots.txt, which an override cannot shorten.
    crawl_delay: float


class RetryResult(NamedTuple):
    acknowledgement: Acknowledgement
    requeued_count: int
    rescheduled_host_count: int


class SeedResult(NamedTuple):
    acknowledgement: Acknowledgement
    added_count: int
    duplicate_count: int


@dataclass(eq=False)
class JobController:
    """Changes the job in `view`, and waits for its workers to acknowledge each change.

    Hosts, delays, causes and seeds are unparsed user input. If one is invalid, the method raises
    `InvalidInputError` and changes nothing.
    """

    view: FrontierView

    def set_paused(self, is_paused: bool) -> PauseResult:
        was_paused = read_overrides(self.view).paused
        acknowledgement = self._set_overrides({overrides.PAUSED_KEY: "1" if is_paused else None})
        return PauseResult(acknowledgement, was_paused)

    def block_urls(self, hosts: Sequence[str], patterns: Sequence[str]) -> BlockResult:
        """Make the URLs of `hosts`, and those that match `patterns`, fail without a request."""
        names = list(map(parse_user_host, hosts))
        for pattern in patterns:
            validate_pattern(pattern)
        acknowledgement = self._set_overrides(dict.fromkeys(_get_block_keys(names, patterns), "1"))
        self._reschedule_hosts(filter(None, map(self.view.find_host, names)))
        return BlockResult(acknowledgement, self._check_known_hosts(names))

    def unblock_urls(self, hosts: Sequence[str], patterns: Sequence[str]) -> BlockResult:
        """Remove the blocks on `hosts` and `patterns`, and requeue the URLs that were blocked."""
        names = list(map(parse_user_host, hosts))
        keys = _get_block_keys(names, patterns)
        metadata = self.view.get_metadata(overrides.OVERRIDE_PREFIX)
        for target, key in zip((*names, *patterns), keys, strict=True):
            if key not in metadata:
                raise InvalidInputError(f"{target} is not blocked; status lists the blocks")
        acknowledgement = self._set_overrides(dict.fromkeys(keys))
        # URLs that another override still blocks return to the error queue without a request.
        requeued_count = self._requeue_errors([] if patterns else names, "blocked")
        return BlockResult(acknowledgement, self._check_known_hosts(names), requeued_count)

    def set_delay(self, host: str, delay: str) -> DelayResult:
        """Override the delay of `host` with `delay` seconds, or remove it if that is "default"."""
        name = parse_user_host(host)
        seconds = _parse_delay(delay)
        acknowledgement = self._set_overrides(
            {overrides.DELAY_PREFIX + name: None if seconds is None else repr(seconds)}
        )
        summary = self.view.find_host(name)
        if not summary:
            return DelayResult(acknowledgement, name, False, seconds, crawl_delay=0)
        timing = load_host_state(summary).timing
        if not timing.backoff_reason:
            self._reschedule_hosts([summary])
        return DelayResult(acknowledgement, name, True, seconds, timing.crawl_delay)

    def retry_errors(self, hosts: Sequence[str], cause: str | None) -> RetryResult:
        """Requeue the failed URLs of `hosts` that have `cause`, and end those hosts' backoff.

        Empty `hosts` select every host, and a `cause` of None selects every cause.
        """
        names = list(map(parse_user_host, hosts))
        for name in names:
            if not self.view.find_host(name):
                raise InvalidInputError(f"this job has no URL of {name}")
        cause = None if cause is None else self._match_error_cause(cause)
        acknowledgement = self._set_overrides({overrides.FAILURES_RESET_KEY: repr(time.time())})
        summaries = (
            list(filter(None, map(self.view.find_host, names)))
            if names
            else self.view.list_top_hosts(_MAX_RESCHEDULED_HOSTS)
        )
        requeued_count = self._requeue_errors(names, cause)
        failing_hosts = [host for host in summaries if _is_in_backoff(host, cause)]
        self._reschedule_hosts(failing_hosts)
        return RetryResult(acknowledgement, requeued_count, len(failing_hosts))

    def add_seeds(self, arguments: Sequence[str]) -> SeedResult:
        """Add the seeds in `arguments`, each of which is a list of URLs or a file's path."""
        sources = list(map(seeds.parse_seed_argument, arguments))
        # This pass also finds an invalid line before any seed is added.
        seed_count = sum(1 for _ in _iter_seeds(sources))
        job_config = JobConfig.load(self.view) or JobConfig()
        links = LinkBuffer(job_config.build_link_rules(), create_crawl_order(job_config.order))
        admission = job_config.build_admission_policy()
        added_count = 0
        entries = map(links.make_entry, _iter_seeds(sources))
        for batch in batched(entries, _SEED_BATCH_SIZE, strict=False):
            changes = ChangeBatch()
            admission.admit_candidates(self.view, Candidates(seeds=list(batch)), changes)
            self.view.add_changes(changes)
            added_count += len(changes.additions)
        return SeedResult(self._wait_for_workers(), added_count, seed_count - added_count)

    def _set_overrides(self, metadata: Mapping[str, str | None]) -> Acknowledgement:
        self.view.set_metadata(metadata)
        # Without this wait, workers would apply the old overrides to URLs that are requeued next.
        return self._wait_for_workers()

    def _wait_for_workers(self) -> Acknowledgement:
        deadline = time.monotonic() + _ACK_TIMEOUT_SECONDS
        while True:
            expected_hash = hash_overrides(read_overrides(self.view))
            workers = [worker for worker in read_workers(self.view) if worker.is_alive]
            pending = [worker.name for worker in workers if worker.overrides_hash != expected_hash]
            if not pending or time.monotonic() > deadline:
                return Acknowledgement(bool(workers), pending)
            time.sleep(0.1)

    def _check_known_hosts(self, names: Sequence[str]) -> dict[str, bool]:
        return {name: bool(self.view.find_host(name)) for name in names}

    def _requeue_errors(self, names: Sequence[str], cause: str | None) -> int:
        hosts: Sequence[str | None] = names or [None]
        return sum(self.view.requeue_errors(host=host, cause=cause) for host in hosts)

    def _reschedule_hosts(self, hosts: Iterable[HostSummary]) -> None:
        """Shorten the wait of each of `hosts` to one delay. Workers still honor a Retry-After."""
        worker_delays = (worker.max_delay for worker in read_workers(self.view))
        politeness = Politeness(delay=max(worker_delays, default=Politeness.delay))
        delays = read_overrides(self.view).delays
        for host in hosts:
            self.view.shorten_host_wait(
                host.name,
                politeness.compute_delay(host.name, load_host_state(host), delays.get(host.name)),
            )

    def _match_error_cause(self, user_input: str) -> str:
        causes = [
            name.removeprefix("error/")
            for name, count in self.view.get_counters().items()
            if name.startswith("error/") and count
        ]
        for cause in causes:
            if cause.lower() in (user_input.strip().lower(), f"http {user_input.strip()}"):
                return cause
        raise InvalidInputError(
            f"no error has the cause {user_input!r}; the causes are: {', '.join(causes) or 'none'}"
        )


def _is_in_backoff(host: HostSummary, cause: str | None) -> bool:
    """Return whether `host` is waiting after a failure with `cause`, or with any cause if None."""
    state = load_host_state(host)
    return bool(host.wait_seconds and state.timing.backoff_reason) and (
        cause is None or cause == Reason.decode(state.health.last_failure).cause
    )


def _iter_seeds(sources: Sequence[list[str] | Path]) -> Iterable[str]:
    for source in sources:
        yield from source if isinstance(source, list) else seeds.read_seed_file(source)


def _get_block_keys(names: Sequence[str], patterns: Sequence[str]) -> list[str]:
    if not names and not patterns:
        raise InvalidInputError("name a host, or give --pattern REGEX")
    return [
        *(overrides.BLOCKED_HOST_PREFIX + name for name in names),
        *(overrides.BLOCKED_PATTERN_PREFIX + pattern for pattern in patterns),
    ]


def _parse_delay(user_input: str) -> float | None:
    if user_input == "default":
        return None
    try:
        seconds = float(user_input.removesuffix("s"))
    except ValueError:
        seconds = math.nan
    if not 0 <= seconds <= _MAX_DELAY_SECONDS:
        raise InvalidInputError(
            f"the delay must be 0 to {_MAX_DELAY_SECONDS} seconds or 'default', not {user_input!r}"
        )
    return seconds
