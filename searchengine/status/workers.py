"""Heartbeats, which each worker writes to the job's metadata, and the worker states they imply."""

import os
import socket
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from typing import Literal

import orjson

from searchengine.frontier.contract import Bottleneck, FrontierView, compute_url_key
from searchengine.frontier.overrides import OVERRIDE_PREFIX, Overrides
from searchengine.status import history
from searchengine.system.key_map import KeyMap

HEARTBEAT_PREFIX = "worker/"
# The metadata under this prefix holds the latest URL that each rule rejected.
EXAMPLE_PREFIX = "example/"
MAX_EXAMPLE_LENGTH = 300
HEARTBEAT_SECONDS = 2
HEARTBEAT_TIMEOUT_SECONDS = 15
# After this long without a heartbeat, a live pid more likely belongs to another process.
_MAX_STALL_SECONDS = 600
_FORMAT_VERSION = 1
_MAX_EXITED_WORKERS = 10

# A "stalled" worker's process exists but sends no heartbeats. A "lost" one exited without a final
# heartbeat, and an "ended" one with it.
WorkerState = Literal["running", "stalled", "lost", "ended"]


@dataclass(frozen=True, kw_only=True)
class Heartbeat:
    name: str
    pid: int
    pid_namespace: str
    start_time: float
    time: float
    limit: Bottleneck = "idle"
    cpu_cores: float = 0
    active_request_count: int = 0
    concurrency: int = 0
    host_count: int = 0
    # The longest delay that the worker's settings give any host.
    max_delay: float = 0
    free_disk_bytes: int = 0
    min_free_disk_bytes: int = 0
    # For some hosts, the URL prefix that most of their new URLs share.
    dominant_prefixes: dict[str, str] = field(default_factory=dict)
    # The hosts that most recently throttled the worker.
    throttled_hosts: list[str] = field(default_factory=list)
    # The hash of the operator's overrides that the worker has applied.
    overrides_hash: int = 0
    # Set in the final heartbeat: Scrapy's close reason, and the error that ended the crawl, if any.
    close_reason: str = ""
    error_message: str = ""


HEARTBEAT_KEYS = KeyMap(
    Heartbeat,
    name="name",
    pid="pid",
    pid_namespace="pid_space",
    start_time="started",
    time="time",
    limit="limit",
    cpu_cores="cpu",
    active_request_count="requests",
    concurrency="concurrency",
    host_count="hosts",
    max_delay="delay",
    free_disk_bytes="disk_free",
    min_free_disk_bytes="disk_reserve",
    dominant_prefixes="hot_spots",
    throttled_hosts="throttled",
    overrides_hash="orders",
    close_reason="ended",
    error_message="trouble",
)


@dataclass(frozen=True, kw_only=True)
class WorkerStatus(Heartbeat):
    state: WorkerState = "running"

    @property
    def is_alive(self) -> bool:
        return self.state in ("running", "stalled")


def get_worker_name(pid: int) -> str:
    return f"{socket.gethostname()}:{pid}"


def get_pid_namespace() -> str:
    """Return a name for the machine and the PID namespace in which this process's pid is valid."""
    with suppress(OSError):
        return f"{socket.gethostname()} {os.stat('/proc/self/ns/pid').st_ino}"
    return socket.gethostname()


def read_workers(view: FrontierView) -> list[WorkerStatus]:
    """Return the workers of the job `view`: live ones by name, then the others, latest first."""
    workers = []
    for stored in map(orjson.loads, view.get_metadata(HEARTBEAT_PREFIX).values()):
        if stored.get("version") == _FORMAT_VERSION:
            heartbeat = HEARTBEAT_KEYS.decode(
                {key: stored[key] for key in HEARTBEAT_KEYS.keys.values() if key in stored}
            )
            workers.append(WorkerStatus(**asdict(heartbeat), state=_classify_worker(heartbeat)))
    return sorted(
        workers,
        key=lambda worker: (
            (0, 0, worker.name) if worker.is_alive else (1, -worker.time, worker.name)
        ),
    )


def _classify_worker(heartbeat: Heartbeat) -> WorkerState:
    if heartbeat.close_reason:
        return "ended"
    is_local = heartbeat.pid_namespace == get_pid_namespace()
    if is_local and not _is_process_alive(heartbeat.pid):
        return "lost"
    age_seconds = time.time() - heartbeat.time
    if age_seconds < HEARTBEAT_TIMEOUT_SECONDS:
        return "running"
    return "stalled" if is_local and age_seconds < _MAX_STALL_SECONDS else "lost"


def _is_process_alive(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError as error:
        return isinstance(error, PermissionError)
    return True


def read_overrides(view: FrontierView) -> Overrides:
    return Overrides.from_metadata(view.get_metadata(OVERRIDE_PREFIX))


def hash_overrides(overrides: Overrides) -> int:
    """Return a hash of `overrides`, which a worker publishes once it has applied them."""
    values = (
        overrides.paused,
        overrides.failures_reset_at,
        sorted(overrides.blocked_hosts),
        sorted(overrides.blocked_patterns),
        sorted(overrides.delays.items()),
    )
    return compute_url_key(repr(values))


def publish_heartbeat(
    view: FrontierView, heartbeat: Heartbeat, examples: Mapping[str, str]
) -> None:
    """Store `heartbeat`, a rejected URL for each rule in `examples`, and a history sample if due.

    Any worker may extend the history. If two do so at the same time, one sample is lost.
    """
    metadata = {EXAMPLE_PREFIX + rule: url[:MAX_EXAMPLE_LENGTH] for rule, url in examples.items()}
    fields = HEARTBEAT_KEYS.encode(heartbeat) | {"version": _FORMAT_VERSION}
    metadata[HEARTBEAT_PREFIX + heartbeat.name] = orjson.dumps(fields).decode()
    samples = history.read_history(view)
    now = time.time()
    # A sample up to a minute in the future is from a machine whose clock is ahead. Beyond that,
    # this machine's clock was set back.
    has_recent_sample = samples and -60 < now - samples[-1].time < 0.75 * HEARTBEAT_SECONDS
    if heartbeat.close_reason or not has_recent_sample:
        sample = history.create_sample(view.get_counters(), now)
        metadata |= history.encode_history(history.append_sample(samples, sample))
    view.set_metadata(metadata)


def delete_heartbeat(view: FrontierView, pid: int) -> None:
    view.set_metadata({HEARTBEAT_PREFIX + get_worker_name(pid): None})


def delete_old_heartbeats(view: FrontierView) -> None:
    exited_workers = [worker for worker in read_workers(view) if not worker.is_alive]
    if old_workers := exited_workers[_MAX_EXITED_WORKERS:]:
        view.set_metadata({HEARTBEAT_PREFIX + worker.name: None for worker in old_workers})
