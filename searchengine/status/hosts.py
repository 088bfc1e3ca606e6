"""The status of a host for an operator: its backlog, its delay and why it is waiting."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from searchengine.frontier.contract import FrontierView, HostSummary
from searchengine.frontier.host_state import HostState
from searchengine.frontier.host_state_format import decode_host_state
from searchengine.frontier.overrides import Overrides
from searchengine.frontier.politeness import CLOSED_SECONDS
from searchengine.reasons import Reason
from searchengine.status.formatting import format_count, format_duration
from searchengine.status.workers import read_overrides, read_workers

# How long a host is reported as rate-limiting after its last throttling backoff has ended.
_THROTTLED_SECONDS = 60

Condition = Literal["ok", "blocked", "given up", "failing", "rate-limiting"]


@dataclass(frozen=True, kw_only=True)
class HostStatus:
    name: str
    # All URLs of the host that the job has admitted.
    url_count: int
    waiting_count: int
    error_count: int
    delay: float
    # The time until the next request to the host may be sent.
    wait_seconds: float
    condition: Condition
    wait_reason: str
    # What trap detection has learned. A pattern is "set back" (deprioritized) or "cut" (blocked).
    patterns: dict[str, str]
    ignored_parameters: list[str]

    @property
    def learned_rules(self) -> str:
        rules = [f"{pattern} is {decision}" for pattern, decision in self.patterns.items()]
        rules += [f"{name}= changes no page" for name in self.ignored_parameters]
        return "; ".join(rules)

    @property
    def has_long_wait(self) -> bool:
        return bool(self.waiting_count) and self.wait_seconds > 2


def load_host_state(host: HostSummary) -> HostState:
    return decode_host_state(host.state)


def read_host_statuses(view: FrontierView, hosts: Sequence[HostSummary]) -> list[HostStatus]:
    """Return the status of each of `hosts`, given the overrides and workers of the job `view`."""
    url_counts = view.get_keyed_counters([f"host {host.name}" for host in hosts]) if hosts else {}
    overrides = read_overrides(view)
    is_running = any(worker.is_alive for worker in read_workers(view))
    return [
        _build_host_status(host, url_counts.get(f"host {host.name}", 0), overrides, is_running)
        for host in hosts
    ]


def _build_host_status(
    host: HostSummary, url_count: int, overrides: Overrides, is_running: bool
) -> HostStatus:
    state = load_host_state(host)
    delay_override = overrides.delays.get(host.name)
    condition, wait_reason = _diagnose_problem(host, state, overrides) or (
        "ok",
        _describe_normal_wait(host, state, overrides, is_running),
    )
    return HostStatus(
        name=host.name,
        url_count=url_count,
        waiting_count=host.waiting_count,
        error_count=host.error_count,
        delay=(
            state.timing.delay
            if delay_override is None
            else max(delay_override, state.timing.crawl_delay)
        ),
        wait_seconds=round(host.wait_seconds, 1),
        condition=condition,
        wait_reason=wait_reason,
        patterns={
            pattern: "cut" if stats.blocked_count else "set back"
            for pattern, stats in state.traps.patterns.items()
            if stats.is_deprioritized
        },
        ignored_parameters=state.traps.ignored_parameters,
    )


def _diagnose_problem(
    host: HostSummary, state: HostState, overrides: Overrides
) -> tuple[Condition, str] | None:
    """Return the condition of `host` and its cause, or None if the host has no problem."""
    if host.name in overrides.blocked_hosts:
        return "blocked", "an operator blocked it"
    health = state.health
    now = time.time()
    for origin, (reason, closed_at) in reversed(health.closed_origins.items()):
        is_closed = closed_at > max(now - CLOSED_SECONDS, overrides.failures_reset_at)
        if is_closed or (
            host.error_count and not host.waiting_count and origin not in health.served_origins
        ):
            return "given up", str(Reason.decode(reason))
    has_work = host.waiting_count or host.is_leased
    if (has_work or host.error_count) and now < health.throttled_until + _THROTTLED_SECONDS:
        # An operator has already set a longer delay than the one that was throttled.
        if overrides.delays.get(host.name, 0) > health.throttled_delay:
            return None
        times = format_count(health.throttle_count, "time")
        return "rate-limiting", f"it has throttled the crawl {times}"
    if not has_work:
        return None
    is_failing = health.failure_count or health.failed_try_streak
    if is_failing and Reason.decode(health.last_failure).cause == "challenge":
        return "rate-limiting", "it serves a CAPTCHA or block page (cause: challenge)"
    if health.failure_count:
        failures = format_count(health.failure_count, "failure")
        return "failing", f"{state.timing.backoff_reason} ({failures} in a row)"
    if health.failed_url_streak and state.timing.backoff_reason:
        return "failing", state.timing.backoff_reason
    return None


def _describe_normal_wait(
    host: HostSummary, state: HostState, overrides: Overrides, is_running: bool
) -> str:
    """Return why the URLs of `host`, which has no problem, are not being requested right now."""
    if not (host.waiting_count or host.is_leased):
        return "no URL is waiting"
    if not is_running or overrides.paused:
        return "the crawl is paused" if is_running else "no crawl is running"
    timing = state.timing
    if timing.backoff_reason and host.wait_seconds:
        return timing.backoff_reason
    if not host.is_leased and not host.wait_seconds:
        return "it is due, and waits for a worker"
    delay_override = overrides.delays.get(host.name)
    if timing.crawl_delay and timing.crawl_delay >= max(timing.delay, delay_override or 0):
        return "the Crawl-delay of its robots.txt"
    if delay_override is not None:
        return "the delay that an operator set"
    if timing.delay and timing.latency > timing.delay / 3:
        return f"it takes {format_duration(timing.latency)} to respond"
    return "its delay" if timing.delay else "the response to the last request"
