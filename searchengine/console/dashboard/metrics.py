"""Export a report as Prometheus metrics. No label holds a host or a URL, to bound cardinality."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import get_args, override

from prometheus_client.metrics_core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from searchengine.frontier.contract import Bottleneck
from searchengine.search.index.health import IndexState
from searchengine.status.report import JobState, Report
from searchengine.status.workers import WorkerState

# Each metric's value by name. That of a labeled metric is a number for each value of its label.
type _Values = dict[str, float | Mapping[str, float]]

# Each metric's label, if it has one, and its help text. A name that ends in _total is a counter,
# and any other a gauge.
_METRICS = {
    "readable": ("", "Whether the job could be read"),
    "state": ("state", "1 for the job's state"),
    "disk_free_bytes": ("", "Free space on the fullest disk"),
    "corpus_records": ("", "Records under DATA_DIR"),
    "corpus_bytes": ("", "Size of the raw files"),
    "index_state": ("state", "1 for the index's state"),
    "index_pages": ("", "Pages in the index"),
    "index_pending_changes": ("", "Changes not yet searchable"),
    "index_lag_seconds": ("", "Age of the oldest pending change"),
    "requests_total": ("", "Requests sent"),
    "fetched_total": ("", "URLs that responded with a 2xx status"),
    "received_bytes_total": ("", "Bytes of response bodies, decompressed"),
    "pages_total": ("result", "Pages by the result of storing them"),
    "responses_total": ("status", "Responses by HTTP status"),
    "fetched_by_depth_total": ("depth", "Fetches by depth, up to 30"),
    "refused_total": ("rule", "Links and pages refused"),
    "request_seconds_total": ("phase", "Time in each phase of requests"),
    "urls": ("queue", "URLs in each queue"),
    "errors": ("cause", "URLs in the error queue"),
    "hosts": ("", "Hosts that the job has discovered"),
    "workers": ("state", "Workers by state"),
    "limited_workers": ("limit", "Running workers by bottleneck"),
    "cpu_cores": ("", "Cores that the workers use"),
    "bloom_fill_ratio": ("", "Fraction of the Bloom filter's capacity in use"),
    "bloom_error_ratio": ("", "Probability of skipping a new URL"),
    "revisits_scheduled": ("", "URLs that have a next visit"),
    "revisits_due": ("", "URLs whose next visit is due"),
    "revisits_overdue": ("", "URLs whose next visit has been due for 5 minutes"),
    "fresh_pages_per_hour": ("kind", "Pages stored in the last hour"),
}


@dataclass(eq=False)
class ReportCollector(Collector):
    # None if the job could not be read.
    report: Report | None

    @override
    def collect(self) -> Iterator[Metric]:
        values: _Values = _get_report_values(self.report) if self.report else {"readable": 0}
        for name, value in values.items():
            label, help_text = _METRICS[name]
            family_type = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            if isinstance(value, Mapping):
                family = family_type(f"searchengine_{name}", help_text, labels=[label])
                for label_value, number in value.items():
                    family.add_metric([label_value], number)
                yield family
            else:
                yield family_type(f"searchengine_{name}", help_text, value=value)


def _get_report_values(report: Report) -> _Values:
    values: _Values = {"readable": 1, "state": _count_by_member(JobState, [report.state])}
    if report.free_disk_bytes is not None:
        values["disk_free_bytes"] = report.free_disk_bytes
    if report.corpus:
        values["corpus_records"] = report.corpus.record_count
        values["corpus_bytes"] = report.corpus.byte_count
    if report.index:
        values["index_state"] = _count_by_member(IndexState, [report.index.state])
        if report.index.state != "damaged":
            values |= {
                "index_pages": report.index.pages,
                "index_pending_changes": report.index.pending,
                "index_lag_seconds": report.index.lag_seconds,
            }
    if report.state != "none":
        values |= _get_job_values(report)
    if freshness := report.freshness:
        values |= {
            "revisits_scheduled": freshness.scheduled,
            "revisits_due": freshness.due,
            "revisits_overdue": freshness.overdue,
            "fresh_pages_per_hour": {
                "new": freshness.new_per_hour,
                "changed": freshness.changed_per_hour,
            },
        }
    return values


def _get_job_values(report: Report) -> _Values:
    running = [worker for worker in report.workers if worker.state == "running"]
    return {
        "requests_total": report.request_count,
        "fetched_total": report.fetched,
        "received_bytes_total": report.byte_count,
        "pages_total": report.pages,
        "responses_total": report.statuses,
        "fetched_by_depth_total": report.depths,
        "refused_total": report.rejections,
        "request_seconds_total": report.phase_seconds,
        "urls": report.queues,
        "errors": report.errors,
        "hosts": report.host_count,
        "workers": _count_by_member(WorkerState, (worker.state for worker in report.workers)),
        "limited_workers": _count_by_member(Bottleneck, (worker.limit for worker in running)),
        "cpu_cores": sum(worker.cpu_cores for worker in running),
        "bloom_fill_ratio": report.bloom["count"] / report.bloom["capacity"],
        "bloom_error_ratio": report.bloom["error_rate"],
    }


def _count_by_member(literal_type: object, values: Iterable[str]) -> dict[str, int]:
    """Return how often each member of `literal_type` occurs in `values`, including zero counts."""
    counts = Counter(values)
    return {member: counts[member] for member in get_args(literal_type)}
