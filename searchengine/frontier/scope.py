"""The scope of a job that searchengine.toml configures: its keyed counters, and a filter on them.

Seeds have three sources. The file's seeds are in the job's configuration. Seeds from the command
line, the `seed` command or a feed are permanent, and admission records a counter for each. The
target of a seed's redirect is a seed while its source is, and admission records a counter for the
pair.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import batched, chain

from searchengine.frontier.admission import (
    EXEMPT_PREFIX,
    REDIRECT_PREFIX,
    REDIRECT_TARGET_PREFIX,
    SCOPE_PREFIX,
    SEED_PREFIX,
)
from searchengine.frontier.contract import (
    ChangeBatch,
    Entry,
    FrontierView,
    Queue,
    StoredEntry,
    compute_url_key,
)
from searchengine.frontier.job_config import JobConfig
from searchengine.urls.normalization import get_domain, get_host
from searchengine.urls.rules import Rule

# The rules that an edit of the scope applies to URLs that the job already has.
SCOPE_RULES: tuple[Rule, ...] = ("scope", "allow", "deny")
BATCH_SIZE = 1000
# Sitemap indexes nest five deep, and each level may redirect.
_MAX_SITEMAP_ANCESTORS = 16
_OFFSITE_MARKER = '"offsite":true'
# In a serialized Request, the fields that exempt it from the scope.
_EXEMPT_REQUEST_MARKERS = ("'dont_filter': True", "'allow_offsite': True")


def iter_all_entries(view: FrontierView) -> Iterator[StoredEntry]:
    """Yield the entries of every queue. One that moves meanwhile may repeat or be missed."""
    return chain.from_iterable(map(view.iter_entries, Queue))


def is_request(entry: Entry) -> bool:
    """Return whether `entry` holds a Request that a spider yielded."""
    return '"request":' in entry.extra


def record_existing_seeds(
    view: FrontierView, stored_config: JobConfig, file_seeds: Iterable[str]
) -> None:
    """Add the seed counters to a job that had no file, or that an earlier release configured.

    Every seed of the job that is not among `file_seeds` becomes permanent.
    """
    admission = stored_config.build_admission_policy()
    unmatched_names = {name for name, _ in view.iter_keyed_counters(SCOPE_PREFIX)}
    file_keys = set()
    for url in file_seeds:
        file_keys.add(compute_url_key(url))
        unmatched_names.discard(admission.get_scope_counter(get_host(url)) or "")
    # All entries of a refresh job have depth 0, although they are not seeds.
    entries = () if stored_config.refresh else (stored.entry for stored in iter_all_entries(view))
    for batch in batched((entry for entry in entries if not entry.depth), BATCH_SIZE, strict=False):
        counters = Counter[str]()
        for entry in batch:
            unmatched_names.discard(admission.get_scope_counter(entry.host) or "")
            if source := entry.parent_key and view.find_entry(entry.parent_key):
                counters[f"{REDIRECT_PREFIX}{source.entry.url} {entry.url}"] = 1
            elif entry.key not in file_keys:
                counters[SEED_PREFIX + entry.url] = 1
        view.add_changes(ChangeBatch(keyed_counters=counters))
    # The seeds of the remaining names have no row of depth 0, because a link added the URL first.
    urls = (f"http://{name.removeprefix(SCOPE_PREFIX)}/" for name in unmatched_names)
    view.add_changes(ChangeBatch(keyed_counters=Counter(SEED_PREFIX + url for url in urls)))


def rebuild_scope_counters(
    view: FrontierView,
    job_config: JobConfig,
    config_seeds: Iterable[str],
    linked_domains: Collection[str],
) -> None:
    """Recompute the scope counters from `config_seeds`, the permanent seeds and their redirects.

    `linked_domains` stay in a scope of "web" although their seeds were deleted. The function is
    idempotent, so several workers may run it at once.
    """
    prefixes = (SCOPE_PREFIX, EXEMPT_PREFIX, REDIRECT_TARGET_PREFIX)
    old_names = {name for prefix in prefixes for name, _ in view.iter_keyed_counters(prefix)}
    redirects = defaultdict[str, list[str]](list)
    for name, _ in view.iter_keyed_counters(REDIRECT_PREFIX):
        source, _, target = name.removeprefix(REDIRECT_PREFIX).partition(" ")
        redirects[source].append(target)
    permanent_seeds = (
        name.removeprefix(SEED_PREFIX) for name, _ in view.iter_keyed_counters(SEED_PREFIX)
    )
    admission = job_config.build_admission_policy()
    rules = job_config.build_link_rules()

    names = {SCOPE_PREFIX + domain for domain in linked_domains}
    for url in chain(config_seeds, permanent_seeds):
        names.add(admission.get_seed_scope_counter(get_host(url)))
        if rules.check_patterns(url):
            names.add(EXEMPT_PREFIX + url)
        targets = redirects.pop(url, [])
        while targets:
            target = targets.pop()
            names.add(admission.get_seed_scope_counter(get_host(target)))
            names.add(REDIRECT_TARGET_PREFIX + target)
            targets += redirects.pop(target, [])

    view.add_changes(ChangeBatch(keyed_counters=Counter(names - old_names)))
    view.delete_keyed_counters(list(old_names - names))


class ScopeFilter:
    """Finds the URLs that are outside the scope of `job_config`, using the counters in `view`."""

    def __init__(self, view: FrontierView, job_config: JobConfig) -> None:
        self._view = view
        self._job_config = job_config
        self._rules = job_config.build_link_rules()
        self._admission = job_config.build_admission_policy()
        self._deleted_domains = set(job_config.deleted_seed_domains)

    def find_rejections(self, entries: Sequence[Entry]) -> dict[int, Rule]:
        """Return the rule that excludes each of `entries` that is out of scope, by key."""
        excluded_hosts = self._find_excluded_hosts({entry.host for entry in entries})
        candidates: list[tuple[Entry, Rule]] = []
        for entry in entries:
            if is_request(entry) and any(text in entry.extra for text in _EXEMPT_REQUEST_MARKERS):
                continue
            is_sitemap = '"listing":' in entry.extra
            rule = self._rules.check_patterns(
                entry.url, ignore_allow=is_sitemap, allow_offsite=_OFFSITE_MARKER in entry.extra
            )
            if entry.host in excluded_hosts and not self._has_ancestor_in_scope(entry):
                rule = "scope"
            if rule:
                candidates.append((entry, rule))
        prefixes = (SEED_PREFIX, EXEMPT_PREFIX, REDIRECT_TARGET_PREFIX)
        counters = self._view.get_keyed_counters(
            [prefix + entry.url for entry, _ in candidates for prefix in prefixes]
        )
        return {
            entry.key: rule
            for entry, rule in candidates
            if not counters.get(SEED_PREFIX + entry.url)
            and not counters.get(EXEMPT_PREFIX + entry.url)
            and not (rule == "allow" and counters.get(REDIRECT_TARGET_PREFIX + entry.url))
        }

    def _find_excluded_hosts(self, hosts: Collection[str]) -> set[str]:
        # A refresh job follows no redirect of a seed, so its counters do not cover the site.
        if self._job_config.refresh:
            return set()
        if self._job_config.scope == "web":
            hosts = [host for host in hosts if get_domain(host) in self._deleted_domains]
        names = {host: self._admission.get_seed_scope_counter(host) for host in hosts}
        counters = self._view.get_keyed_counters(list(set(names.values())))
        return {host for host, name in names.items() if not counters.get(name)}

    def _has_ancestor_in_scope(self, entry: Entry) -> bool:
        """Return whether `entry` is a sitemap that a site in the scope keeps on another host."""
        for _ in range(_MAX_SITEMAP_ANCESTORS):
            if _OFFSITE_MARKER not in entry.extra:
                return False
            parent = self._view.find_entry(entry.parent_key)
            # The parent may be missing, since REDIS_FORGET_DONE deletes the rows of finished URLs.
            if not (parent and self._find_excluded_hosts([parent.entry.host])):
                return True
            entry = parent.entry
        return False
