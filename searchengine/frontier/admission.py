"""Admission of URLs by the rules that depend on the job's state: seen URLs, scope and budgets."""

import time
from collections import Counter
from collections.abc import Container
from dataclasses import dataclass, field
from typing import Literal

import orjson

from searchengine import defaults
from searchengine.frontier.contract import (
    SEED_BATCH_COUNTER,
    ChangeBatch,
    Entry,
    FrontierView,
    Transition,
)
from searchengine.urls.normalization import get_domain, get_origin, get_port, is_ip_literal
from searchengine.urls.rules import Rule

Scope = Literal["web", "domain", "host"]
# The rules that stop rejecting a host's links once the host has a seed.
SEED_DEPENDENT_RULES = frozenset({"scope", "subdomains"})
MAX_EXHAUSTED_BUDGETS = 20
_RENEWAL_SECONDS = 86_400

# The names of keyed counters, which are stored. Followed by a host or a domain in the scope:
SCOPE_PREFIX = "scope "
# Followed by a seed that does not come from searchengine.toml:
SEED_PREFIX = "seed "
# Followed by a seed, a space, and the target of its redirect:
REDIRECT_PREFIX = "redirect "
# Followed by such a target, while its source is a seed:
REDIRECT_TARGET_PREFIX = "target "
# Followed by a current seed that `allow` or `deny` would reject as a link:
EXEMPT_PREFIX = "exempt "
# Incremented when a new seed may bring excluded URLs back into the scope.
SEED_CHANGE_COUNTER = "seed-changes"


@dataclass(slots=True)
class Candidates:
    """URLs that await admission, grouped by the rules that apply to them."""

    # Subject to the scope and the budgets.
    links: list[Entry] = field(default_factory=list)
    # Sitemaps that a site keeps on another host. Subject only to the budgets.
    offsite: list[Entry] = field(default_factory=list)
    # Subject to neither the scope nor the budgets.
    exempt: list[Entry] = field(default_factory=list)
    # Subject to neither, and their hosts join the scope. Those without a parent are user input.
    seeds: list[Entry] = field(default_factory=list)
    # Seeds that count for the scope and the address guard, but are not to be fetched.
    user_urls: list[Entry] = field(default_factory=list)

    def __len__(self) -> int:
        groups = (self.links, self.offsite, self.exempt, self.seeds, self.user_urls)
        return sum(map(len, groups))


def get_user_address_counter(host: str, port: int) -> str | None:
    """Return the name of the counter that records that a user gave `host` and `port` as a seed.

    Return None unless `host` is an IP address or localhost.
    """
    return f"typed {host} {port}" if host == "localhost" or is_ip_literal(host) else None


@dataclass(kw_only=True)
class AdmissionPolicy:
    """Admits unseen URLs that are within the scope and the budgets.

    A budget of 0 means no limit. Workers read each other's usage with a delay, so together they
    may exceed a budget slightly.
    """

    scope: Scope
    # A job stores its budgets under these three names, in `JobConfig.budgets`.
    host_budget: int = defaults.HOST_BUDGET
    domain_budget: int = defaults.DOMAIN_BUDGET
    subdomain_budget: int = defaults.SUBDOMAIN_BUDGET
    # Unless this is 0, `subdomain_budget` is granted again for each day since this time.
    renewal_start_time: float = 0
    # Whether seeds are recorded by URL, so that the scope can be recomputed after an edit.
    records_seeds: bool = False
    # Whether an edit may have excluded URLs that the job already had.
    is_edited: bool = False

    # Set when SEED_CHANGE_COUNTER is incremented. The code that applies the change clears it.
    has_seed_changes: bool = field(default=False, init=False)
    # The host of the first link that each budget rejected, by rule and counter name.
    exhausted_budgets: dict[tuple[Rule, str], str] = field(default_factory=dict, init=False)

    def get_scope_counter(self, host: str) -> str | None:
        return None if self.scope == "web" else self.get_seed_scope_counter(host)

    def get_seed_scope_counter(self, host: str) -> str:
        """Return the name of the counter that a seed on `host` sets: its host's or its domain's."""
        return SCOPE_PREFIX + (host if self.scope == "host" else get_domain(host))

    def admit_candidates(
        self, backend: FrontierView, candidates: Candidates, changes: ChangeBatch
    ) -> dict[int, Rule]:
        """Add the admitted `candidates` to `changes`, and return each rejection's rule by key."""
        if seeds := candidates.seeds + candidates.user_urls:
            self._add_seeds_to_scope(seeds, changes.keyed_counters)
        budgeted = candidates.offsite + candidates.links
        keys = [entry.key for entry in (*candidates.seeds, *candidates.exempt, *budgeted)]
        unseen = set(backend.filter_unseen(keys)) if keys else set()
        if self.records_seeds and candidates.seeds:
            self._record_seeds(backend, candidates.seeds, unseen, changes.keyed_counters)
        unconditional = _take_unseen(unseen, candidates.seeds + candidates.exempt)
        changes.additions += unconditional
        changes.keyed_counters.update(["host " + entry.host for entry in unconditional])
        if seeds:
            # This follows the seeds' other counters, since a back end may apply them in chunks.
            changes.keyed_counters[SEED_BATCH_COUNTER] += 1
        links = _take_unseen(unseen, budgeted)
        offsite_keys = {entry.key for entry in candidates.offsite}
        rejections = self._admit_links(backend, links, changes, offsite_keys) if links else {}
        changes.counters.update(f"refused/{rule}" for rule in rejections.values())
        return rejections

    def _add_seeds_to_scope(self, seeds: list[Entry], counters: Counter[str]) -> None:
        hosts = {seed.host for seed in seeds}
        addresses = {host for host in hosts if get_user_address_counter(host, 0)}
        user_seeds = (seed for seed in seeds if seed.host in addresses and not seed.parent_key)
        by_origin = {get_origin(seed.url): seed for seed in user_seeds}
        names = set(map(self.get_scope_counter, hosts)) | {
            get_user_address_counter(seed.host, get_port(seed.url)) for seed in by_origin.values()
        }
        for name in filter(None, names):
            counters[name] = 1

    def _record_seeds(
        self,
        backend: FrontierView,
        seeds: list[Entry],
        unseen: Container[int],
        counters: Counter[str],
    ) -> None:
        """Add to `counters` the records of `seeds` from which `scope.py` recomputes the scope."""
        seeds_by_name = {}
        for seed in seeds:
            visited = orjson.loads(seed.extra or "{}").get("chain", {}).get("visited")
            if visited:
                counters[f"{REDIRECT_PREFIX}{visited[0]} {seed.url}"] = 1
            seeds_by_name[(REDIRECT_TARGET_PREFIX if visited else SEED_PREFIX) + seed.url] = seed
            counters[self.get_seed_scope_counter(seed.host)] = 1
        counters.update(seeds_by_name.keys())
        if not self.is_edited:
            return
        names = {name for seed in seeds for name in self._list_history_counters(seed.host)}
        stored = Counter(backend.get_keyed_counters([*seeds_by_name, *names]))
        for name, seed in seeds_by_name.items():
            is_in_scope, *url_counts = map(stored.get, self._list_history_counters(seed.host))
            was_host_excluded = not is_in_scope and any(url_counts)
            if not stored[name] and (seed.key not in unseen or was_host_excluded):
                counters[SEED_CHANGE_COUNTER] = 1
                self.has_seed_changes = True

    def _list_history_counters(self, host: str) -> list[str]:
        """Return the names of the scope counter of `host`, and of its own and its domain's URLs."""
        return [self.get_seed_scope_counter(host), *self._get_counter_names(host)[1:3]]

    def find_rejection_rule(self, backend: FrontierView, entry: Entry) -> Rule | None:
        """Return the rule that would now reject `entry` if it were an unseen link."""
        return self._admit_links(backend, [entry], ChangeBatch()).get(entry.key)

    def _admit_links(
        self,
        backend: FrontierView,
        links: list[Entry],
        changes: ChangeBatch,
        offsite_keys: Container[int] = (),
    ) -> dict[int, Rule]:
        names = {host: self._get_counter_names(host) for host in {entry.host for entry in links}}
        all_names = {name for host_names in names.values() for name in host_names if name}
        # A dict is indexed several times as fast as a Counter, and this loop runs for every link.
        usage = dict.fromkeys(all_names, 0) | backend.get_keyed_counters(list(all_names))
        for name in all_names.intersection(changes.keyed_counters):
            usage[name] += changes.keyed_counters[name]
        initial_usage = usage.copy()
        rejections: dict[int, Rule] = {}
        subdomain_budget = self._get_renewed_subdomain_budget()
        for entry in links:
            scope_counter, host_counter, domain_counter, subdomain_counter = names[entry.host]
            host_url_count = usage[host_counter]
            domain_url_count = usage[domain_counter]
            if scope_counter and not usage[scope_counter] and entry.key not in offsite_keys:
                rejections[entry.key] = "scope"
            elif host_url_count >= self.host_budget > 0:
                rejections[entry.key] = self._record_exhaustion("host_budget", host_counter, entry)
            elif domain_url_count >= self.domain_budget > 0:
                rejections[entry.key] = self._record_exhaustion(
                    "domain_budget", domain_counter, entry
                )
            elif not host_url_count and usage[subdomain_counter] >= subdomain_budget > 0:
                rejections[entry.key] = self._record_exhaustion("subdomains", domain_counter, entry)
            else:
                changes.additions.append(entry)
                if not host_url_count:
                    usage[subdomain_counter] += 1
                usage[host_counter] = host_url_count + 1
                usage[domain_counter] = domain_url_count + 1
        changes.keyed_counters.update(
            {
                name: count - initial_usage[name]
                for name, count in usage.items()
                if count > initial_usage[name]
            }
        )
        return rejections

    def _record_exhaustion(self, rule: Rule, counter_name: str, entry: Entry) -> Rule:
        """Record in `exhausted_budgets` that the budget `rule` rejected `entry`; return `rule`."""
        if len(self.exhausted_budgets) < MAX_EXHAUSTED_BUDGETS:
            self.exhausted_budgets.setdefault((rule, counter_name), entry.host)
        return rule

    def _get_renewed_subdomain_budget(self) -> int:
        elapsed_seconds = time.time() - self.renewal_start_time if self.renewal_start_time else 0
        return self.subdomain_budget * (1 + int(max(0, elapsed_seconds) // _RENEWAL_SECONDS))

    def _get_counter_names(self, host: str) -> tuple[str | None, str, str, str]:
        """Return the names of the scope counter and the three budget counters of `host`."""
        domain = get_domain(host)
        return self.get_scope_counter(host), "host " + host, "domain " + domain, "hosts " + domain


def annotate_rejected_redirects(
    transitions: list[Transition], links: list[Entry], rejections: dict[int, Rule]
) -> None:
    """Add the rejecting rule to each redirect in `transitions` whose target is in `rejections`."""
    rules = {
        link.parent_key: rejections[link.key]
        for link in links
        if link.extra and link.key in rejections
    }
    for index, transition in enumerate(transitions):
        if transition.key in rules and transition.reason.cause == "redirect":
            reason = transition.reason._replace(rule=rules[transition.key])
            transitions[index] = transition._replace(reason=reason)


def _take_unseen(unseen: set[int], entries: list[Entry]) -> list[Entry]:
    """Return the first of `entries` for each key in `unseen`, and remove those keys from it."""
    unseen_entries = []
    for entry in entries:
        if entry.key in unseen:
            unseen.remove(entry.key)
            unseen_entries.append(entry)
    return unseen_entries
