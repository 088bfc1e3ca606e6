"""Computes the delay between a host's requests, the backoff after failures, and when to give up."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from searchengine import defaults
from searchengine.frontier.host_state import HealthState, HostState
from searchengine.reasons import RetryMode

# Added to each delay, because servers log times in whole milliseconds.
DELAY_MARGIN_SECONDS = 0.001
# A host's delay is at least this multiple of its latency, up to the limit.
LATENCY_FACTOR = 2
MAX_LATENCY_DELAY_SECONDS = 30
MAX_BACKOFF_SECONDS = 3600
MAX_STREAK_BACKOFF_SECONDS = 300
# An origin that has never responded is closed after this many failures to reach it, at 0, 1, 3, 7,
# 15 and 31 seconds, or after this many consecutive failed URLs.
NEW_HOST_TRIES = 6
NEW_HOST_STREAK = 12
# How long the URLs of a closed origin fail without a request.
CLOSED_SECONDS = 3600
# If a page takes more CPU time than this, its host backs off for a multiple of that time.
SLOW_PARSE_SECONDS = 0.05
SLOW_PARSE_BACKOFF_FACTOR = 30


@dataclass(frozen=True, kw_only=True)
class Politeness:
    """The settings that limit the load on each host."""

    delay: float = defaults.DOWNLOAD_DELAY
    requests_per_host: int = defaults.CONCURRENT_REQUESTS_PER_DOMAIN
    requests_per_address: int = defaults.CONCURRENT_REQUESTS_PER_ADDRESS
    # Scrapy's DOWNLOAD_SLOTS: a "delay" or "concurrency" for some hosts.
    slots: Mapping[str, Mapping[str, float]] = field(default_factory=dict)
    obey_robots: bool = defaults.ROBOTSTXT_OBEY
    max_crawl_delay: float = defaults.ROBOTSTXT_MAX_CRAWL_DELAY
    give_up_seconds: float = defaults.HOST_GIVE_UP_SECONDS
    last_try_seconds: float = defaults.RETRY_LAST_SECONDS

    def get_concurrency(self, host: str) -> float:
        return (
            self.slots[host].get("concurrency", self.requests_per_host)
            if host in self.slots
            else self.requests_per_host
        )

    def compute_delay(self, host: str, state: HostState, override: float | None = None) -> float:
        """Return the seconds between requests to ``host``.

        An operator's ``override`` replaces the configured delay, but not the site's Crawl-delay.
        """
        min_delay = self.slots[host].get("delay", self.delay) if host in self.slots else self.delay
        min_delay = min_delay if override is None else override
        latency_delay = (
            min(LATENCY_FACTOR * state.timing.latency, MAX_LATENCY_DELAY_SECONDS)
            if min_delay
            else 0
        )
        return max(min_delay, state.timing.crawl_delay, latency_delay)

    def should_give_up(self, health: HealthState) -> bool:
        return health.failure_count >= NEW_HOST_TRIES and (
            health.failing_origin not in health.served_origins
            or health.failed_at - health.failing_since >= self.give_up_seconds
        )

    def compute_host_backoff(self, health: HealthState) -> float:
        if self.should_give_up(health):
            return 0
        return min(2.0 ** min(health.failure_count - 1, 20), MAX_BACKOFF_SECONDS)


def get_next_retry(tries: int, retry_times: int) -> RetryMode:
    """Return the kind of retry left to a URL that has failed ``tries`` times before this try."""
    if tries >= retry_times:
        return None
    return "last" if tries and tries + 1 == retry_times else "soon"


def compute_retry_backoff(tries: int) -> float:
    return min(2.0 ** min(tries - 1, 20), 60)


def compute_streak_backoff(streak: int) -> float:
    """Return a host's backoff in seconds after ``streak`` consecutive failed pages: 0 for a few."""
    return 0 if streak < 3 else min(2 ** (min(streak, 99) / 4) / 2, MAX_STREAK_BACKOFF_SECONDS)
