"""The revisit policy of a continuous crawl: the interval until each URL's next visit.

A *hub* is a page, feed or sitemap that is monitored for new links. For a fixed number of requests,
the mean delay in discovering them is lowest when each hub's interval is proportional to the square
root of the time between its new links. Any other page is visited about as often as it changes.
"""

import math
from dataclasses import dataclass

import orjson

from searchengine.system.key_map import KeyMap

# The order is: due hubs, links that have just appeared on them, other revisits, and the backlog.
# All of these ranks lie within one unit of `Request.priority`.
HUB_RANK = -3e5
FRESH_BOOST = 2e5
PAGE_RANK = -1e5
DAY_SECONDS = 86400
MAX_INTERVAL_SECONDS = 30 * DAY_SECONDS
# The maximum interval of a seed, or of a hub that has ever had a new link.
MAX_ACTIVE_HUB_INTERVAL_SECONDS = 6 * 3600
# These are multiples of `RevisitPolicy.min_interval`. The first interval of a page:
FIRST_INTERVAL_FACTOR = 10
# The first interval of a URL that has never returned a page:
_UNLIKELY_PAGE_INTERVAL_FACTOR = 1440
# The first interval of a new link that failed transiently:
_URGENT_INTERVAL_FACTOR = 2
# The time constant of the recent change rate, which tracks bursts:
_SHORT_DECAY_FACTOR = 30
# The time constant of the long-term change rate.
_LONG_DECAY_SECONDS = 14 * DAY_SECONDS
# A hub's interval, relative to the geometric mean of `min_interval` and its time between new links.
_HUB_INTERVAL_SCALE = 0.7
# A hub backs off after this many times its mean gap without a new link. Its interval is then at
# least `_BACKOFF_FRACTION` of the time by which it has exceeded that threshold.
_IDLE_THRESHOLD_FACTOR = 3
_BACKOFF_FRACTION = 0.5


@dataclass(slots=True)
class VisitHistory:
    """The statistics of a URL's visits, which are stored with its next visit."""

    visit_count: int = 0
    is_hub: bool = False
    is_seed: bool = False
    last_success_time: float = 0
    # The number of visits that have failed since the last success.
    failure_count: int = 0
    # The latest interval, before it was stretched to fit the host's request rate.
    interval: float = 0
    # The time observed, and the changes (for a hub, new links) in it. Both decay exponentially:
    # slowly in the first pair, and quickly in the second.
    observed_seconds: float = 0
    change_count: float = 0
    recent_observed_seconds: float = 0
    recent_change_count: float = 0
    # The time since the last change.
    idle_seconds: float = 0
    # The validators of a sitemap or feed, which the corpus does not store.
    etag: str = ""
    last_modified: str = ""
    # The requests that the last visit needed besides its own, such as those of its scripts.
    subrequest_count: int = 0

    @property
    def mean_change_gap(self) -> float:
        return self.observed_seconds / (self.change_count + 0.5)

    @classmethod
    def from_json(cls, text: str) -> VisitHistory:
        return _STORED_KEYS.decode(orjson.loads(text)) if text else cls()

    def to_json(self) -> str:
        # Every URL has a history, so empty fields and excess digits are left out.
        fields = {
            key: round(value, 3) if isinstance(value, float) else value
            for key, value in _STORED_KEYS.encode(self).items()
            if value
        }
        return orjson.dumps(fields).decode()


_STORED_KEYS = KeyMap(
    VisitHistory,
    visit_count="visits",
    is_hub="is_hub",
    is_seed="is_seed",
    last_success_time="last",
    failure_count="failures",
    interval="interval",
    observed_seconds="watched",
    change_count="news",
    recent_observed_seconds="watched_lately",
    recent_change_count="news_lately",
    idle_seconds="quiet",
    etag="etag",
    last_modified="modified",
    subrequest_count="subrequest_count",
)


@dataclass(frozen=True)
class RevisitPolicy:
    """Records each visit in a URL's history, and computes the seconds until its next visit."""

    min_interval: float

    def record_success(
        self, history: VisitHistory, now: float, *, changed: bool, new_link_count: int
    ) -> float:
        """Record a successful visit in `history`, and return the next interval.

        `new_link_count` is the number of links that the crawl first discovered on this visit.
        """
        elapsed = max(now - history.last_success_time, 0) if history.last_success_time else 0
        history.last_success_time = now
        history.failure_count = 0
        if not elapsed:
            factor = 1 if history.is_hub else FIRST_INTERVAL_FACTOR
            return self._set_next_interval(history, self.min_interval * factor)
        self._update_change_rates(history, elapsed, new_link_count if history.is_hub else changed)
        if history.is_hub:
            interval = self._compute_hub_interval(history)
        elif changed:
            # The page may have changed many times, so its interval is at least halved.
            interval = min(history.mean_change_gap, elapsed / 2)
        else:
            interval = max(history.mean_change_gap, history.interval)
        return self._set_next_interval(history, interval)

    def _update_change_rates(
        self, history: VisitHistory, elapsed: float, change_count: int
    ) -> None:
        long_decay = math.exp(-elapsed / _LONG_DECAY_SECONDS)
        short_decay = math.exp(-elapsed / (_SHORT_DECAY_FACTOR * self.min_interval))
        history.observed_seconds = history.observed_seconds * long_decay + elapsed
        history.change_count = history.change_count * long_decay + change_count
        history.recent_observed_seconds = history.recent_observed_seconds * short_decay + elapsed
        history.recent_change_count = history.recent_change_count * short_decay + change_count
        history.idle_seconds = 0 if change_count else history.idle_seconds + elapsed

    def _compute_hub_interval(self, history: VisitHistory) -> float:
        # The long-term mean is a prior for the recent gap, with the weight of one change.
        gap = (history.recent_observed_seconds + history.mean_change_gap) / (
            history.recent_change_count + 1
        )
        interval = _HUB_INTERVAL_SCALE * math.sqrt(self.min_interval * gap)
        if not history.change_count:
            return max(interval, _BACKOFF_FRACTION * history.idle_seconds)
        active_seconds = history.observed_seconds - history.idle_seconds
        idle_threshold = _IDLE_THRESHOLD_FACTOR * active_seconds / history.change_count
        if active_seconds > DAY_SECONDS / 2:
            # The hub may be idle only for a night or a weekend.
            idle_threshold = max(idle_threshold, 3 * DAY_SECONDS)
        return max(interval, _BACKOFF_FRACTION * (history.idle_seconds - idle_threshold))

    def record_failure(
        self, history: VisitHistory, *, is_expected: bool, is_urgent: bool = False
    ) -> float:
        """Record a failed visit in `history`, and return the next interval.

        `is_expected` means that the URL probably has a page. `is_urgent` shortens the first
        interval, for a transient failure that the visit did not retry.
        """
        history.failure_count += 1
        if history.failure_count > 1:
            interval = history.interval * (2 if history.is_hub else 3)
        elif history.is_hub:
            interval = self.min_interval
        elif is_urgent:
            interval = self.min_interval * _URGENT_INTERVAL_FACTOR
        else:
            factor = FIRST_INTERVAL_FACTOR if is_expected else _UNLIKELY_PAGE_INTERVAL_FACTOR
            interval = self.min_interval * factor
        return self._set_next_interval(history, interval)

    def _set_next_interval(self, history: VisitHistory, interval: float) -> float:
        is_active = history.is_seed or (
            history.is_hub and history.change_count and not history.failure_count
        )
        max_interval = MAX_ACTIVE_HUB_INTERVAL_SECONDS if is_active else MAX_INTERVAL_SECONDS
        history.visit_count += 1
        history.interval = round(max(self.min_interval, min(interval, max_interval)), 3)
        return history.interval
