"""An operator's overrides: pause, blocks and delays. Workers poll them from the job metadata."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

from searchengine.reasons import Reason
from searchengine.urls.patterns import UrlPattern

OVERRIDE_PREFIX = "control/"
PAUSED_KEY = OVERRIDE_PREFIX + "paused"
# Its value is the time before which host failures no longer count.
FAILURES_RESET_KEY = OVERRIDE_PREFIX + "amnesty"
BLOCKED_HOST_PREFIX = OVERRIDE_PREFIX + "host/"
BLOCKED_PATTERN_PREFIX = OVERRIDE_PREFIX + "pattern/"
DELAY_PREFIX = OVERRIDE_PREFIX + "delay/"


@dataclass(frozen=True)
class Overrides:
    """The overrides that are in effect for a job."""

    paused: bool = False
    failures_reset_at: float = 0
    blocked_hosts: frozenset[str] = frozenset()
    blocked_patterns: tuple[str, ...] = ()
    # Delays in seconds, by host.
    delays: Mapping[str, float] = field(default_factory=dict)

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, str]) -> Self:
        def select_by_prefix(prefix: str) -> dict[str, str]:
            return {
                key.removeprefix(prefix): value
                for key, value in metadata.items()
                if key.startswith(prefix)
            }

        return cls(
            paused=PAUSED_KEY in metadata,
            failures_reset_at=float(metadata.get(FAILURES_RESET_KEY, 0)),
            blocked_hosts=frozenset(select_by_prefix(BLOCKED_HOST_PREFIX)),
            blocked_patterns=tuple(select_by_prefix(BLOCKED_PATTERN_PREFIX)),
            delays={host: float(delay) for host, delay in select_by_prefix(DELAY_PREFIX).items()},
        )

    @cached_property
    def _patterns(self) -> list[UrlPattern]:
        return [UrlPattern("--pattern", text) for text in self.blocked_patterns]

    def find_block_reason(self, url: str, host: str) -> Reason | None:
        if host in self.blocked_hosts:
            return Reason("blocked", f"host {host}")
        for pattern in self._patterns:
            if pattern.matches_url(url):
                return Reason("blocked", f"pattern {pattern.text}")
        return None
