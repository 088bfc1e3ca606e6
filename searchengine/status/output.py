"""The output of `status`: a report or an explanation, as lines of text or as JSON."""

import json
import shlex
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from searchengine.search.index.health import IndexHealth
from searchengine.status.corpus import CorpusSize, describe_index
from searchengine.status.explain import Explanation
from searchengine.status.formatting import format_duration, format_probability, format_size
from searchengine.status.history import Freshness
from searchengine.status.hosts import HostStatus
from searchengine.status.report import Finding, Report
from searchengine.status.workers import HEARTBEAT_KEYS, WorkerStatus
from searchengine.system.key_map import KeyMap
from searchengine.system.terminal import sanitize_line

_MAX_HOST_ROWS = 10
_CHAIN_END_LENGTH = 10

# The keys of the JSON output are documented, and must not change.
_KEY_MAPS: tuple[KeyMap[Any], ...] = (
    KeyMap(
        Report,
        waiting="waiting",
        running="running",
        done="done",
        error="error",
        state="state",
        limit="limit",
        summary="summary",
        time="time",
        pages_per_second="pages_per_second",
        fetched="fetched",
        request_count="requests",
        byte_count="bytes",
        host_count="host_count",
        pages="pages",
        depths="depths",
        statuses="statuses",
        rejections="refused",
        rejection_examples="refused_examples",
        errors="errors",
        error_examples="error_examples",
        phase_seconds="seconds",
        findings="findings",
        hosts="hosts",
        workers="workers",
        overrides="orders",
        bloom="bloom",
        corpus="corpus",
        index="index",
        freshness="freshness",
        history="history",
    ),
    KeyMap(
        Explanation,
        url="url",
        summary="summary",
        id="id",
        alias_of="alias_of",
        is_removed="removed",
        queue="queue",
        reason="reason",
        rule="rule",
        depth="depth",
        failure_count="tries",
        next_visit="next_visit",
        link_chain="chain",
        is_chain_complete="chain_is_whole",
        host="host",
        redirect="redirect",
    ),
    KeyMap(
        Finding,
        kind="kind",
        subject="subject",
        detail="detail",
        command="remedy",
        alternative_command="alternative",
    ),
    KeyMap(
        HostStatus,
        name="name",
        url_count="urls",
        waiting_count="waiting",
        error_count="errors",
        delay="delay",
        wait_seconds="rest",
        condition="condition",
        wait_reason="why",
        patterns="patterns",
        ignored_parameters="ignored_parameters",
    ),
    KeyMap(WorkerStatus, **HEARTBEAT_KEYS.keys, state="state"),
    KeyMap(
        CorpusSize,
        directory="folder",
        record_count="records",
        is_exact="exact",
        byte_count="bytes",
        free_disk_bytes="disk_free",
    ),
    KeyMap(
        IndexHealth,
        state="state",
        pages="pages",
        pending="pending",
        lag_seconds="lag_seconds",
        error="error",
    ),
    KeyMap(
        Freshness,
        scheduled="scheduled",
        due="due",
        overdue="overdue",
        new_per_hour="new_per_hour",
        changed_per_hour="changed_per_hour",
    ),
)


def format_json(record: Report | Explanation) -> str:
    """Return `record` as a JSON object, without the history of a report."""
    fields = _encode_record(record)
    fields.pop("history", None)
    return json.dumps(fields, default=_encode_record)


def _encode_record(record: object) -> dict[str, Any]:
    key_map = next(key_map for key_map in _KEY_MAPS if key_map.record_type is type(record))
    return key_map.encode(record)


def format_report(report: Report, job_options: str) -> Iterator[str]:
    """Yield the lines of `report`. `job_options` are appended to each suggested command."""
    yield sanitize_line(report.summary)
    yield ""
    fields = _get_job_fields(report) if report.state != "none" else {}
    fields["Corpus"] = str(report.corpus or "")
    fields["Index"] = describe_index(report.index) if report.index else ""
    if report.free_disk_bytes is not None:
        fields["Disk"] = f"{format_size(report.free_disk_bytes)} free"
    yield from (
        f"{name + ':':<11}{sanitize_line(value)}" for name, value in fields.items() if value
    )
    if report.findings:
        yield ""
    for finding in report.findings:
        yield sanitize_line(f"{finding.kind.capitalize()}: {finding.subject}: {finding.detail}")
        for command in finding.commands:
            yield "    " + sanitize_line(f"searchengine {command} {job_options}")
    if report.hosts:
        yield ""
        header = ("Host", "Waiting", "Errors", "Delay", "Why it waits")
        rows = map(_format_host_row, report.hosts[:_MAX_HOST_ROWS])
        yield from _format_table([header, *rows], "<>>><")
    if hosts := [host for host in report.hosts if host.learned_rules]:
        yield ""
        yield from (
            sanitize_line(f"Learned rules for {host.name}: {host.learned_rules}") for host in hosts
        )


def _get_job_fields(report: Report) -> dict[str, str]:
    rate = f", {report.pages_per_second:,.1f} a second" if report.limit else ""
    bloom = report.bloom
    return {
        "Queues": _format_counts(report.queues),
        "Pages": f"{report.fetched:,} fetched{rate};"
        f" {_format_counts(report.pages) or 'none stored'}",
        "Revisits": str(report.freshness or ""),
        "Hosts": f"{report.host_count:,}",
        "Responses": ", ".join(
            f"{count:,} HTTP {status}" for status, count in report.statuses.items()
        ),
        "Refused": _format_counts(report.rejections),
        "Errors": _format_counts(report.errors),
        "Request": ", ".join(
            f"{phase} {format_duration(seconds)}"
            for phase, seconds in report.seconds_per_request.items()
        ),
        "Bloom": f"{bloom['count'] / bloom['capacity']:.1%} full, {format_size(bloom['bits'] / 8)},"
        f" error rate {format_probability(bloom['error_rate'])}",
        "Workers": ", ".join(
            f"{worker.name} ({worker.limit}, {worker.cpu_cores:.0%} CPU)"
            for worker in report.workers
            if worker.is_alive
        ),
        "Overrides": "; ".join(map(shlex.join, report.overrides)),
    }


def _format_counts(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in counts.items())


def _format_host_row(host: HostStatus) -> tuple[str, ...]:
    reason = host.wait_reason if host.condition == "ok" else f"{host.condition}: {host.wait_reason}"
    if host.has_long_wait:
        reason += f"; next request in {format_duration(host.wait_seconds)}"
    counts = (f"{host.waiting_count:,}", f"{host.error_count:,}")
    return host.name, *counts, format_duration(host.delay), reason


def _format_table(rows: Sequence[Sequence[str]], alignments: str) -> Iterator[str]:
    """Return `rows` as aligned lines. `alignments` has a "<" or a ">" for each column."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    formats = [f"{alignment}{width}" for alignment, width in zip(alignments, widths, strict=True)]
    return ("  ".join(map(format, map(sanitize_line, row), formats)).rstrip() for row in rows)


def format_explanation(explanation: Explanation) -> Iterator[str]:
    for hop in explanation.redirect_chain:
        yield sanitize_line(hop.url)
        yield "  " + sanitize_line(hop.summary)
        if hop.queue:
            reason = f" ({sanitize_line(hop.reason)})" if hop.reason else ""
            yield f"  Queue: {hop.queue}{reason}, at depth {hop.depth}"
    chain = list(map(sanitize_line, explanation.link_chain))
    if len(chain) > 3 * _CHAIN_END_LENGTH:
        chain[_CHAIN_END_LENGTH:-_CHAIN_END_LENGTH] = [
            f"... {len(chain) - 2 * _CHAIN_END_LENGTH:,} more"
        ]
    if len(chain) > 1:
        yield (
            "Links from a seed:"
            if explanation.is_chain_complete
            else "The last links that led to it:"
        )
        yield from ("  " + url for url in chain)
