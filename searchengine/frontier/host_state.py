"""A host's persistent state: one record for each policy.

The state is stored with the host and travels with its lease, so it outlives a worker. Times in it
are Unix times. ``host_state_format`` defines the stored form.
"""

from dataclasses import dataclass, field
from typing import Any

from searchengine.frontier.challenge_state import ChallengeState
from searchengine.frontier.speculation_state import SpeculationState
from searchengine.frontier.trap_state import TrapState


@dataclass(slots=True)
class TimingState:
    """The inputs of the host's delay, and the result."""

    latency: float = 0
    crawl_delay: float = 0
    delay: float = 0
    # Why the host waits longer than its delay, if it does.
    backoff_reason: str = ""


@dataclass(slots=True)
class HealthState:
    """The host's recent failures, for ``FailureTracker``."""

    # Origins that have responded, each with the address that the response came from.
    served_origins: dict[str, str] = field(default_factory=dict)
    # Origins whose URLs fail without a request, each with its encoded reason and closing time.
    closed_origins: dict[str, tuple[str, float]] = field(default_factory=dict)
    # Consecutive failures to reach ``failing_origin``, and the times of the first and the last.
    failure_count: int = 0
    failing_origin: str = ""
    failing_since: float = 0
    failed_at: float = 0
    # The encoded reason of the last failure.
    last_failure: str = "connect"
    # Consecutive URLs that failed on their first try.
    failed_url_streak: int = 0
    # How often the host has throttled the crawl. For the last time: the delay then in force, and
    # the end of its Retry-After.
    throttle_count: int = 0
    throttled_delay: float = 0
    throttled_until: float = 0
    # The last URL that returned a page. If it fails too, its origin is failing as a whole.
    check_url: str = ""
    # Consecutive failed tries, and the origin that needs a health check because of them.
    failed_try_streak: int = 0
    suspect_origin: str = ""
    # Whether a health check has passed since the last failed try. It is stored because a host with
    # a long delay is released between a health check and the try that required it.
    passed_check: bool = False
    # No URL has its last try before this time.
    last_try_at: float = 0
    # Origins that fail while another may work, each with its failure count, the time of its first
    # failure and the time of its next try.
    outages: dict[str, tuple[int, float, float]] = field(default_factory=dict)

    def has_check_url(self, origin: str) -> bool:
        return self.check_url.startswith(origin + "/")


@dataclass(slots=True)
class CookieState:
    jar: list[list[Any]] = field(default_factory=list)


@dataclass(slots=True)
class CheckpointState:
    """A *checkpoint* is a URL to which a site redirects every page until it has set a cookie."""

    url: str = ""
    # The target of the latest temporary redirects, and the depth of each URL that led to it.
    redirect_target: str = ""
    redirected_urls: dict[str, int] = field(default_factory=dict)
    # Whether a page has arrived since the checkpoint last set a cookie.
    has_passed: bool = False


@dataclass(slots=True)
class RemovalState:
    """What revisits have shown about the host's stored pages."""

    # Pages that still exist; consecutive missing pages; missing pages whose records were retained.
    live_count: int = 0
    missing_streak: int = 0
    retained_count: int = 0
    # The number of health checks that passed, and whether the last one failed.
    passed_check_count: int = 0
    is_site_unhealthy: bool = False
    needs_health_check: bool = False
    # Whether a health check has passed since the last page that still existed.
    passed_health_check: bool = False
    # The catalog rows of the pages that were removed since the site was last seen to be healthy.
    removed_rows: dict[str, list[Any]] = field(default_factory=dict)
    # A hash of the response body of the latest missing page.
    missing_body_hash: str = ""
    # The latest page that changed: its new record, and its old catalog row.
    changed_record_id: int = 0
    changed_row: list[Any] = field(default_factory=list)


@dataclass(slots=True)
class RollbackState:
    # URLs whose latest write is to be undone, each with its earlier catalog row if it had one.
    pending_rows: dict[str, list[Any]] = field(default_factory=dict)


@dataclass(slots=True)
class RevisitState:
    """The requests per second that a continuous crawl needs for hubs and for other pages."""

    hub_rate: float = 0
    page_rate: float = 0


@dataclass(slots=True)
class RenderingState:
    # For each kind of page, the statistics from which the need for a browser is decided.
    page_kinds: dict[str, list[int]] = field(default_factory=dict)


@dataclass(slots=True)
class LoginState:
    # Whether the host is crawled with credentials, and whether its last page had a sign-out link.
    is_signed_in: bool = False
    offers_sign_out: bool = False
    # The host's sign-in page, if its URL does not look like one.
    sign_in_url: str = ""


@dataclass(slots=True)
class HostState:
    timing: TimingState = field(default_factory=TimingState)
    health: HealthState = field(default_factory=HealthState)
    cookies: CookieState = field(default_factory=CookieState)
    checkpoint: CheckpointState = field(default_factory=CheckpointState)
    traps: TrapState = field(default_factory=TrapState)
    removals: RemovalState = field(default_factory=RemovalState)
    challenges: ChallengeState = field(default_factory=ChallengeState)
    rollbacks: RollbackState = field(default_factory=RollbackState)
    revisits: RevisitState = field(default_factory=RevisitState)
    speculation: SpeculationState = field(default_factory=SpeculationState)
    rendering: RenderingState = field(default_factory=RenderingState)
    login: LoginState = field(default_factory=LoginState)
