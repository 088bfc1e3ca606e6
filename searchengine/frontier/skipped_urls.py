"""Counts the URLs of each host that were skipped, by the rule that rejected them."""

from collections import Counter
from collections.abc import Callable, Iterable

import orjson

from searchengine.frontier.contract import FrontierView, compute_url_key
from searchengine.system.cache import GenerationalCache
from searchengine.urls.rules import Rule

# The rules that may skip real pages of a site.
REPORTED_RULES: tuple[Rule, ...] = (
    "depth", "endless_chain", "host_budget", "domain_budget", "subdomains", "robots", "noindex",
    "nofollow", "action", "links_per_page", "urls_per_listing", "listing_depth", "length",
    "path_depth", "repeated_segments", "parameters", "soft_404", "shell", "guess",
)  # fmt: skip
_METADATA_KEY = "most omitted"
_TOP_HOST_COUNT = 20
_MAX_HOSTS = 2000
# The memory that a cache entry takes besides its URL.
_ENTRY_BYTES = 130


class SkippedUrlCounter:
    """Accumulates one worker's counts of skipped URLs between two syncs.

    A URL is counted again after it has left a bounded cache, so the counts may be slightly high.
    """

    def __init__(self, has_seen: Callable[[int], bool]) -> None:
        self._has_seen = has_seen
        self._counted_urls: GenerationalCache[str, Rule] = GenerationalCache(8 << 20)
        self._count_by_host: Counter[str] = Counter()
        self._pending_counters: Counter[str] = Counter()

    def add_count(self, host: str, rule: Rule, count: int = 1) -> None:
        if rule in REPORTED_RULES:
            self._pending_counters[_get_counter_name(rule, host)] += count
            self._count_by_host[host] += count
            if len(self._count_by_host) > _MAX_HOSTS:
                top_counts = self._count_by_host.most_common(_MAX_HOSTS // 2)
                self._count_by_host = Counter(dict(top_counts))

    def count_urls(self, host: str, rule: Rule, urls: Iterable[str]) -> str | None:
        """Count those of `urls` that are neither seen nor counted yet, and return the last."""
        example_url = None
        for url in urls:
            size = _ENTRY_BYTES + len(url)
            if not (self._counted_urls.get(url, size) or self._has_seen(compute_url_key(url))):
                self._counted_urls.put(url, rule, size)
                self.add_count(host, rule)
                example_url = url
        return example_url

    def uncount_url(self, host: str, url: str) -> None:
        """Undo the count of `url`, because another link to it is followed."""
        if rule := self._counted_urls.current_generation.pop(url, None):
            self.add_count(host, rule, -1)

    def drain_counters(self) -> dict[str, int]:
        counters, self._pending_counters = self._pending_counters, Counter()
        return counters

    def list_top_hosts(self) -> list[str]:
        return [host for host, _ in self._count_by_host.most_common(_TOP_HOST_COUNT)]


def _get_counter_name(rule: str, host: str) -> str:
    return f"omitted {rule} {host}"


def read_skipped_counts(view: FrontierView, hosts: Iterable[str]) -> dict[str, Counter[str]]:
    """Return the number of skipped URLs by rule, for each of `hosts` that has any."""
    names = {
        _get_counter_name(rule, host): (host, rule) for host in hosts for rule in REPORTED_RULES
    }
    counts: dict[str, Counter[str]] = {}
    for name, count in view.get_keyed_counters(list(names)).items():
        if count > 0:
            host, rule = names[name]
            counts.setdefault(host, Counter())[rule] = count
    return counts


def read_top_hosts(view: FrontierView) -> list[str]:
    return list(orjson.loads(view.get_metadata(_METADATA_KEY).get(_METADATA_KEY, "[]")))


def save_top_hosts(view: FrontierView, local_hosts: list[str]) -> None:
    """Save the hosts with most skipped URLs, among `local_hosts` and those already saved."""
    counts = read_skipped_counts(view, {*local_hosts, *read_top_hosts(view)})
    hosts = dict.fromkeys([*local_hosts, *counts])
    ranked = sorted(hosts, key=lambda host: -counts.get(host, Counter()).total())
    view.set_metadata({_METADATA_KEY: orjson.dumps(ranked[:_TOP_HOST_COUNT]).decode()})
