"""Read the report of a job that `status`, the dashboard and the metrics all present.

Besides counts, a report names the crawl's bottleneck and the problems that need an operator.
"""

import math
import re
import shlex
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from typing import Literal

from searchengine.frontier.budgets import read_exhausted_budgets
from searchengine.frontier.contract import Bottleneck, FrontierView
from searchengine.frontier.overrides import Overrides
from searchengine.search.index.health import IndexHealth
from searchengine.status.corpus import CorpusSize, describe_index, measure_corpus, measure_index
from searchengine.status.formatting import format_count, format_duration, format_size
from searchengine.status.history import (
    Freshness,
    Sample,
    compute_recent_rate,
    read_freshness,
    read_history,
)
from searchengine.status.hosts import HostStatus, read_host_statuses
from searchengine.status.workers import EXAMPLE_PREFIX, WorkerStatus, read_overrides, read_workers

QUEUE_NAMES = ("waiting", "running", "done", "error")
_REQUEST_PHASES = ("dns", "connect", "wait", "read")
_LISTED_HOST_COUNT = 20
_ERROR_SAMPLE_SIZE = 200
# A working indexer lags by less, so only a longer lag is put in the summary.
_SUMMARY_LAG_SECONDS = 5
_MAX_FINDINGS_PER_KIND = 3
_MIN_TRAP_BACKLOG = 200
_TRAP_BACKLOG_FACTOR = 10
_LOW_DISK_FACTOR = 4

_BOTTLENECK_DESCRIPTIONS: dict[Bottleneck, str] = {
    "politeness": "Politeness limits the crawl: every host with waiting URLs is in its delay"
    " or has a request in flight.",
    "concurrency": "Concurrency limits the crawl: every download slot is in use."
    " Raise CONCURRENT_REQUESTS.",
    "cpu": "CPU limits the crawl: a worker can use one core, and that core is saturated."
    " Use more cores through CRAWL_WORKERS, or more machines through Redis.",
    "disk": "The disk limits the crawl: pages arrive faster than the store or a pipeline writes.",
    "frontier": "The frontier's disk or Redis server limits the crawl: hosts wait for their URLs.",
    "dns": "DNS limits the crawl: most hosts wait for their address. Check DNS_SERVERS.",
    "browser": "The browser limits the crawl: most hosts wait for a page to be rendered."
    " Raise RENDER_TABS if a core is idle.",
    "paused": "The crawl is paused. To continue it, run the resume command.",
    "network": "The network is down. The crawl waits for it, and uses no retries meanwhile.",
    "idle": "No URL is waiting: the crawl is reading its seeds or finishing its last requests.",
}


JobState = Literal["none", "running", "paused", "stalled", "stopped", "killed", "finished"]


@dataclass(frozen=True)
class Finding:
    kind: str
    # The host, domain or worker that has the problem.
    subject: str
    detail: str
    # Commands that address the problem, without the leading "searchengine".
    command: str = ""
    alternative_command: str = ""

    @property
    def commands(self) -> list[str]:
        return [command for command in (self.command, self.alternative_command) if command]


@dataclass(kw_only=True)
class Report:
    """The state of a job, its corpus and its index at `time`. See "JSON" in docs/operating.md."""

    waiting: int = 0
    running: int = 0
    done: int = 0
    error: int = 0
    state: JobState = "none"
    limit: Bottleneck | None = None
    summary: str = "No job is running or unfinished here."
    time: float
    pages_per_second: float = 0
    fetched: int = 0
    request_count: int = 0
    byte_count: int = 0
    host_count: int = 0
    pages: dict[str, int] = field(default_factory=dict)
    depths: dict[str, int] = field(default_factory=dict)
    statuses: dict[str, int] = field(default_factory=dict)
    rejections: dict[str, int] = field(default_factory=dict)
    rejection_examples: dict[str, str] = field(default_factory=dict)
    errors: dict[str, int] = field(default_factory=dict)
    error_examples: dict[str, str] = field(default_factory=dict)
    phase_seconds: dict[str, float] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    hosts: list[HostStatus] = field(default_factory=list)
    workers: list[WorkerStatus] = field(default_factory=list)
    # The operator's overrides, each as the arguments of the command that set it.
    overrides: list[list[str]] = field(default_factory=list)
    bloom: dict[str, float] = field(default_factory=dict)
    corpus: CorpusSize | None = None
    index: IndexHealth | None = None
    # None unless the crawl is continuous.
    freshness: Freshness | None = None
    history: list[Sample] = field(default_factory=list)

    @property
    def queues(self) -> dict[str, int]:
        return dict(
            zip(QUEUE_NAMES, (self.waiting, self.running, self.done, self.error), strict=True)
        )

    @property
    def seconds_per_request(self) -> dict[str, float]:
        return {
            phase: seconds / self.request_count
            for phase, seconds in self.phase_seconds.items()
            if self.request_count
        }

    @property
    def depth_bands(self) -> dict[str, int]:
        bands = Counter[str]()
        for depth, page_count in self.depths.items():
            bands[(depth, "10–19", "20–29", "30+")[min(int(depth) // 10, 3)]] += page_count
        return dict(bands)

    @property
    def free_disk_bytes(self) -> int | None:
        """Return the free space on the fullest disk of a live worker, or else of the corpus."""
        return min(
            (worker.free_disk_bytes for worker in self.workers if worker.is_alive),
            default=self.corpus.free_disk_bytes if self.corpus else None,
        )


def read_report(view: FrontierView | None, data_dir: Path) -> Report:
    """Return the state of the job in `view`, if any, and of the corpus and index in `data_dir`."""
    report = _read_job(view) if view else Report(time=time.time())
    report.corpus = measure_corpus(data_dir)
    report.index = index = measure_index(data_dir)
    if index and (index.state == "damaged" or index.lag_seconds >= _SUMMARY_LAG_SECONDS):
        report.summary += f" The index is {describe_index(index)}."
    return report


def _read_job(view: FrontierView) -> Report:
    overrides = read_overrides(view)
    report = _create_report(Counter(view.get_counters()))
    report.rejection_examples = _select_by_prefix(EXAMPLE_PREFIX, view.get_metadata(EXAMPLE_PREFIX))
    for stored in view.list_recent_errors(_ERROR_SAMPLE_SIZE):
        report.error_examples.setdefault(stored.reason.cause, stored.entry.url)
    report.workers = read_workers(view)
    report.hosts = _read_listed_hosts(view, report.workers)
    budget_findings = [
        Finding("budget reached", budget.subject, budget.format_warning())
        for budget in read_exhausted_budgets(view)[-_MAX_FINDINGS_PER_KIND:]
    ]
    report.findings = [*budget_findings, *_collect_findings(report.hosts, report.workers)]
    subjects = {finding.subject for finding in report.findings}
    report.hosts.sort(key=lambda host: host.name not in subjects)
    report.overrides = _list_override_commands(overrides)
    report.bloom = view.get_bloom_stats()
    report.history = read_history(view)
    report.freshness = read_freshness(view, report.history, report.time)
    if running_workers := [worker for worker in report.workers if worker.state == "running"]:
        report.state = "paused" if overrides.paused else "running"
        report.limit, report.summary = _find_bottleneck(running_workers)
        if report.limit == "idle" and report.freshness:
            report.summary = (
                "The crawl revisits its pages, but skips new URLs because a budget is exhausted."
                if budget_findings
                else "The crawl is up to date, and waits for its next visit."
            )
        report.pages_per_second = round(compute_recent_rate(report.history), 2)
    else:
        report.state, report.summary = _describe_inactive_job(report)
    return report


def _create_report(counters: Counter[str]) -> Report:
    def sort_by_count(prefix: str) -> dict[str, int]:
        return dict(Counter(_select_by_prefix(prefix, +counters)).most_common())

    def sort_by_key(prefix: str) -> dict[str, int]:
        return dict(
            sorted(_select_by_prefix(prefix, +counters).items(), key=lambda pair: int(pair[0]))
        )

    return Report(
        time=time.time(),
        waiting=counters["waiting"],
        running=counters["running"],
        done=counters["done"],
        error=counters["error"],
        fetched=counters["fetched"],
        request_count=counters["requests"],
        byte_count=counters["bytes"],
        host_count=counters["hosts"],
        pages=sort_by_count("pages/"),
        rejections=sort_by_count("refused/"),
        errors=sort_by_count("error/"),
        depths=sort_by_key("depth/"),
        statuses=sort_by_key("status/"),
        phase_seconds={phase: counters["micros/" + phase] / 1e6 for phase in _REQUEST_PHASES},
    )


def _select_by_prefix[T](prefix: str, values: Mapping[str, T]) -> dict[str, T]:
    return {
        key.removeprefix(prefix): value for key, value in values.items() if key.startswith(prefix)
    }


def _read_listed_hosts(view: FrontierView, workers: list[WorkerStatus]) -> list[HostStatus]:
    """Return the hosts with the most waiting URLs or errors, and those that throttled `workers`."""
    top_hosts = {host.name: host for host in view.list_top_hosts(_LISTED_HOST_COUNT)}
    other_names = {name for worker in workers for name in worker.throttled_hosts} - top_hosts.keys()
    summaries = [*top_hosts.values(), *filter(None, map(view.find_host, sorted(other_names)))]
    return sorted(
        read_host_statuses(view, summaries),
        key=lambda host: (-host.waiting_count, -host.error_count, host.name),
    )


def _list_override_commands(overrides: Overrides) -> list[list[str]]:
    return [
        *([["pause"]] if overrides.paused else []),
        *(["block", host] for host in sorted(overrides.blocked_hosts)),
        *(["block", "--pattern", pattern] for pattern in overrides.blocked_patterns),
        *(["delay", host, f"{delay:g}"] for host, delay in sorted(overrides.delays.items())),
    ]


def _describe_inactive_job(report: Report) -> tuple[JobState, str]:
    """Return the state and the summary for a `report` in which no worker is running."""
    worker = report.workers[0] if report.workers else None
    ago = f" {format_duration(max(1, round(report.time - worker.time)))} ago" if worker else ""
    pending_count = report.waiting + report.running
    if worker and worker.state == "stalled":
        return "stalled", f"The crawl's process exists, but it last reported{ago}."
    if worker and worker.error_message:
        return "stopped", f"The crawl stopped{ago}: {worker.error_message}"
    if not (pending_count or report.freshness) and report.done + report.error:
        return "finished", f"The crawl finished{ago}."
    advice = f" The {report.running:,} left running will be requeued." if report.running else ""
    if pending_count or not report.freshness:
        advice += f" To resume with {format_count(pending_count, 'URL')}, run the crawl again."
    else:
        advice += " To resume, run the crawl again."
    if not worker:
        if report.running:
            return "killed", f"The crawl was killed, or runs without the Monitor extension.{advice}"
        return "stopped", f"The crawl stopped.{advice}"
    if worker.state == "lost":
        return "killed", f"The crawl was killed{ago}.{advice}"
    if worker.close_reason == "finished":
        return "stopped", f"The crawl finished{ago}.{advice}"
    return "stopped", f"The crawl stopped{ago} ({worker.close_reason}).{advice}"


def _find_bottleneck(workers: Sequence[WorkerStatus]) -> tuple[Bottleneck, str]:
    """Return the most common bottleneck of the running `workers`, and a sentence describing it."""
    counts = Counter(worker.limit for worker in workers)
    bottleneck = max(counts, key=lambda name: (name != "idle", counts[name]))
    suffix = f" ({counts[bottleneck]} of {len(workers)} workers)" if len(counts) > 1 else ""
    return bottleneck, _BOTTLENECK_DESCRIPTIONS[bottleneck] + suffix


def _collect_findings(
    hosts: Sequence[HostStatus], workers: Sequence[WorkerStatus]
) -> list[Finding]:
    findings: list[Finding] = []
    for finding in (
        *_find_worker_problems(workers),
        *_find_possible_traps(hosts, workers),
        *_find_host_problems(hosts),
    ):
        if sum(other.kind == finding.kind for other in findings) < _MAX_FINDINGS_PER_KIND:
            findings.append(finding)
    return findings


def _find_worker_problems(workers: Sequence[WorkerStatus]) -> Iterator[Finding]:
    last_start_time = max(
        (worker.start_time for worker in workers if worker.is_alive), default=math.inf
    )
    for worker in workers:
        if worker.state == "lost" and worker.time > last_start_time:
            yield Finding("lost", worker.name, "it exited abnormally, and none has started since")
        elif worker.state == "stalled":
            yield Finding("stalled", worker.name, "its process exists, but has stopped reporting")
        elif (
            worker.is_alive
            and worker.free_disk_bytes < _LOW_DISK_FACTOR * worker.min_free_disk_bytes
        ):
            yield Finding(
                "low disk",
                worker.name,
                f"{format_size(worker.free_disk_bytes)} is free;"
                f" it stops at {format_size(worker.min_free_disk_bytes)}",
            )


def _find_possible_traps(
    hosts: Sequence[HostStatus], workers: Sequence[WorkerStatus]
) -> Iterator[Finding]:
    """Yield a finding for each of `hosts` whose backlog is far above its count of finished URLs.

    The backlog must also stand out from the other hosts, or lie in one pattern or section. A large
    site can match too, so this is only reported.
    """
    for host in hosts:
        finished_count = max(0, host.url_count - host.waiting_count)
        min_backlog = max(_MIN_TRAP_BACKLOG, 3 * finished_count)
        if host.condition == "blocked" or host.waiting_count < min_backlog:
            continue
        other_sizes = [other.url_count for other in hosts if other is not host]
        prefix = next(
            filter(None, (worker.dominant_prefixes.get(host.name) for worker in workers)), None
        )
        if other_sizes:
            is_outlier = host.waiting_count >= _TRAP_BACKLOG_FACTOR * median(other_sizes)
        else:
            is_outlier = bool(prefix) and finished_count >= _MIN_TRAP_BACKLOG
        if is_outlier or host.patterns:
            detail = (
                f"{format_count(host.waiting_count, 'URL')} wait after {finished_count:,} visits"
            )
            detail += f"; most new ones are under {prefix}" if prefix else ""
            detail += f"; {host.learned_rules}" if host.patterns else ""
            target = ["--pattern", "^" + re.escape(prefix)] if prefix else [host.name]
            yield Finding("possible trap", host.name, detail, shlex.join(["block", *target]))


def _find_host_problems(hosts: Sequence[HostStatus]) -> Iterator[Finding]:
    for host in hosts:
        name = shlex.quote(host.name)
        if host.condition == "rate-limiting":
            command = f"delay {name} {max(2, round(2 * host.delay))}"
            yield Finding(host.condition, host.name, host.wait_reason, command)
        elif host.condition == "failing":
            yield Finding(host.condition, host.name, host.wait_reason, f"block {name}")
        elif host.condition == "given up":
            detail = (
                f"{host.wait_reason}. Its URLs fail without a request; retry it once it has"
                " recovered, or block it:"
            )
            yield Finding(host.condition, host.name, detail, f"retry {name}", f"block {name}")
