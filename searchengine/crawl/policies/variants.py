"""Skips URLs that differ only in an ignored query parameter, and keeps testing that decision."""

from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import NamedTuple

from xxhash import xxh32_intdigest

from searchengine.extract.page import ParsedPage
from searchengine.extract.sample import PageSample, compute_fingerprint
from searchengine.frontier.contract import Entry, Queue, compute_url_key
from searchengine.frontier.entry_extra import PLAIN_PAGE, ControlExpectation, PageExtra
from searchengine.frontier.host_state import HostState
from searchengine.frontier.trap_state import ParameterStats
from searchengine.frontier.worker.hosts import LeasedHosts
from searchengine.frontier.worker.leases import Host, Lease
from searchengine.frontier.worker.links import LinkBuffer
from searchengine.reasons import Reason
from searchengine.system.cache import GenerationalCache
from searchengine.urls.normalization import WEB_SCHEMES, get_host, get_origin
from searchengine.urls.traps import is_token, parse_query, remove_parameters

_CACHE_BYTES = 4 << 20
_ENTRY_BYTES = 150
_VARIANT_BYTES = 450
# Of the pages that have a skipped variant, one in each period is fetched under that variant too.
_EARLY_SAMPLE_PERIOD = 4
_EARLY_SKIP_COUNT = 128
_LATE_SAMPLE_PERIOD = 16
# The limit on a parameter's samples is this count, plus one for every few pages fetched with it.
_FREE_SAMPLE_COUNT = 32
_PAGES_PER_SAMPLE = 8
# This many editions of one page may be duplicates without counting against their URL pattern.
_MAX_EDITION_COUNT = 8
_SAMPLE = PageExtra(is_sample=True)
_MAX_PARAMETERS = 16
_MAX_INSPECTED_LINKS = 200
# A parameter is *ubiquitous* if this share of a page's same-site links have it.
_UBIQUITOUS_SHARE = 0.8

Names = frozenset[str]


class Fingerprint(NamedTuple):
    """Hashes of a page's texts, of its words without numbers, and of its links."""

    texts: int
    words: int
    links: int


class Control(NamedTuple):
    """A URL to request again, since its page differed under other values of ``names``.

    If it still has this ``fingerprint``, the values caused the difference, and not time or noise.
    """

    url: str
    fingerprint: Fingerprint
    names: list[str]


class _FetchedVariant(NamedTuple):
    url: str
    fingerprint: Fingerprint


class ParameterLearner:
    """Learns which query parameters of a host never change a page, such as its session ids.

    A parameter is ignored once the host keeps issuing new values of it, and two different pages
    have each had the same text and links under another value. Only a token is tested, or a
    parameter that nearly every link carries: two short forum threads prove nothing about
    ``page=2``.
    """

    def __init__(self) -> None:
        # By URL without some parameters, and then by their names: the variant that was fetched.
        self._variants = GenerationalCache[str, dict[Names, _FetchedVariant]](_CACHE_BYTES)
        # By origin and parameter: the control for the latest difference, until it is taken.
        self._controls = GenerationalCache[tuple[str, str], list[Control]](_CACHE_BYTES // 4)

    def track_ubiquitous_parameters(self, state: HostState, url: str, links: list[str]) -> None:
        """Start testing the parameters of ``url`` that nearly all of its ``links`` have too."""
        for name in (
            _find_ubiquitous_parameters(url, links) & parse_query(url.partition("?")[2]).keys()
        ):
            _get_parameter_stats(state, name)

    def needs_sample(self, state: HostState, url: str) -> bool:
        """Return whether ``url`` has a parameter under test, and count a sample for each one."""
        tested_parameters = [
            _get_parameter_stats(state, name) for name in _find_tested_parameters(state, url)
        ]
        for parameter in tested_parameters:
            parameter.sample_count += 1
        return bool(tested_parameters)

    def was_fetched(self, state: HostState, url: str, exact_url: str) -> bool:
        """Return whether ``url`` was fetched with other ignored values than ``exact_url`` has."""
        names = frozenset(state.traps.ignored_parameters)
        variants = self._variants.get(url, _VARIANT_BYTES + len(url)) or {}
        return any(
            group <= names and variant.url != exact_url for group, variant in variants.items()
        )

    def learn_from_page(self, state: HostState, url: str, sample: PageSample) -> bool:
        """Compare a page with its variants, and return whether only a session id differs."""
        if not (names := _find_tested_parameters(state, url)):
            return False
        hrefs = _get_hrefs(sample)
        url_values = parse_query(url.partition("?")[2])
        _count_issued_values(state, names, url_values, hrefs)
        variant = _FetchedVariant(url, _compute_page_fingerprint(state, url, sample, names))
        # A token that every link carries does not identify the page, so its variants may differ in
        # numbers, such as a visitor count.
        has_words = any(map(sample.get_significant_words, sample.texts))
        loose_names = {
            name
            for name in _find_ubiquitous_parameters(url, hrefs)
            if is_token(url_values.get(name, "")) and has_words
        }
        groups = {frozenset([name]) for name in names} | {frozenset(names), frozenset[str]()}
        is_duplicate = False
        for group in groups:
            base_url = remove_parameters(url, group)
            earlier_variants = (
                self._variants.get(base_url, size := _VARIANT_BYTES + 2 * len(url)) or {}
            )
            other = earlier_variants.get(group) or earlier_variants.get(frozenset())
            if group and other and other.url != url:
                is_same = self._compare_variants(
                    state, group, variant, other, is_loose=group <= loose_names
                )
                is_duplicate |= is_same and all(
                    _is_session_id(state, name, url_values) for name in group
                )
            self._variants.put(base_url, {group: variant} | earlier_variants, size)
        return is_duplicate

    def _compare_variants(
        self,
        state: HostState,
        names: Names,
        variant: _FetchedVariant,
        other: _FetchedVariant,
        *,
        is_loose: bool,
    ) -> bool:
        """Return whether two variants of a page are the same, and record that for ``names``.

        With ``is_loose``, they may differ in numbers.
        """
        fingerprint = variant.fingerprint
        is_identical = fingerprint == other.fingerprint
        is_same = is_identical or (is_loose and fingerprint[1:] == other.fingerprint[1:])
        _record_comparison(
            state, names, fingerprint.words if is_loose else fingerprint.texts, is_same
        )
        if not is_identical:
            control = Control(other.url, other.fingerprint, sorted(names))
            for name in names:
                self._controls.put((get_origin(variant.url), name), [control], _VARIANT_BYTES)
        return is_same

    def take_controls(self, state: HostState, origin: str) -> list[Control]:
        """Remove and return the controls that could show that an ignored parameter matters."""
        ignored = state.traps.ignored_parameters
        controls = []
        for name in ignored:
            pending = self._controls.get((origin, name), _VARIANT_BYTES)
            if pending and set(pending[0].names) <= set(ignored):
                controls.append(pending.pop())
        return controls


class VariantFilter:
    """Identifies a URL without its ignored parameters, and so skips its other variants.

    Some are still fetched, as *samples*. If one differs, the first variant is fetched again as a
    *control*. If that has not changed, the parameter matters, and all variants are requeued.
    """

    def __init__(self, hosts: LeasedHosts, links: LinkBuffer) -> None:
        self._hosts = hosts
        self._links = links
        self._learner = ParameterLearner()
        # By stripped URL: its first variant, or the URL itself once a second one has been counted.
        self._first_variants = GenerationalCache[str, str](_CACHE_BYTES)
        self._edition_counts = GenerationalCache[int, int](_CACHE_BYTES)

    def strip_ignored_parameters(self, host: Host, url: str) -> str:
        """Return ``url`` without the parameters that never change a page of ``host``."""
        names = host.state.traps.ignored_parameters if "?" in url else ()
        return remove_parameters(url, names) if names and get_host(url) == host.name else url

    def skip_before_send(self, lease: Lease) -> bool:
        """Finish ``lease`` unsent if it is a variant of a known page, and return whether it is."""
        entry = lease.entry
        state = lease.host.state
        stripped_url = self.strip_ignored_parameters(lease.host, entry.url)
        has_session = bool(lease.chain and not lease.chain.visited_urls)
        if stripped_url != entry.url and lease.extra is PLAIN_PAGE:
            if self._is_sample(state, stripped_url, entry.url):
                lease.extra = _SAMPLE
                return False
            self._links.add_variant(
                entry._replace(key=entry.parent_key), stripped_url, entry.url, entry.depth
            )
        elif not (
            has_session and self._learner.was_fetched(state, stripped_url, _get_exact_url(lease))
        ):
            return False
        self._hosts.record_transition(
            lease, Queue.DONE, Reason("copy", "&".join(state.traps.ignored_parameters))
        )
        return True

    def needs_sample(self, lease: Lease) -> bool:
        """Return whether the page of ``lease`` could show what one of its parameters does."""
        url = _get_exact_url(lease)
        return bool(lease.page_extra.control) or (
            "?" in url and self._learner.needs_sample(lease.host.state, url)
        )

    def compare_sample(self, lease: Lease, sample: PageSample) -> bool:
        """Learn from the ``sample`` of a page, and return whether to discard it as a variant."""
        host = lease.host
        if expectation := lease.page_extra.control:
            self._evaluate_control(lease, expectation, sample)
            return True
        url = _get_exact_url(lease)
        previously_ignored = host.state.traps.ignored_parameters
        is_duplicate = self._learner.learn_from_page(host.state, url, sample)
        for control in self._learner.take_controls(host.state, lease.origin):
            self._add_control(lease.entry, control)
        if host.state.traps.ignored_parameters != previously_ignored:
            self._hosts.mark_dirty(host, save=True)
        return is_duplicate and url == lease.entry.url

    def _add_control(self, source: Entry, control: Control) -> None:
        extra = PageExtra(control=ControlExpectation([*control.fingerprint], control.names))
        entry = self._links.make_entry(control.url, max(source.depth, 1), source.key, extra)
        key = compute_url_key(f"{control.url} {entry.extra}")
        self._links.add_entries([entry._replace(key=key, rank=source.rank)], "exempt")

    def _evaluate_control(
        self, lease: Lease, expectation: ControlExpectation, sample: PageSample
    ) -> None:
        state = lease.host.state
        names = expectation.parameter_names
        expected = Fingerprint(*expectation.fingerprint)
        if _compute_page_fingerprint(state, lease.entry.url, sample, names) != expected:
            return
        for name in set(names) & set(state.traps.ignored_parameters):
            state.traps.parameters[name].is_significant = True
            state.traps.reinstated_parameters.append(name)
        self._hosts.mark_dirty(lease.host, save=True)

    def is_edition(self, lease: Lease) -> bool:
        """Return whether a fetched page is one of a few editions of an earlier one.

        Editions differ in a parameter that nearly every link carries, and that has a few recurring
        values, such as a language or a version. Any other parameter of theirs is a number: more
        would be a combination of filters.
        """
        names = []
        is_combination = False
        for name, value in parse_query(lease.entry.url.partition("?")[2]).items():
            parameter = lease.host.state.traps.parameters.get(name)
            if parameter and not parameter.is_issued and not is_token(value):
                parameter.add_values([_hash_value(value)])
                if parameter.has_few_values:
                    names.append(name)
                    continue
            is_combination |= not value.isdigit()
        if is_combination or len(names) != 1:
            return False
        key = compute_url_key(remove_parameters(lease.entry.url, names))
        count = self._edition_counts.get(key, _ENTRY_BYTES) or 0
        self._edition_counts.put(key, count + 1, _ENTRY_BYTES)
        return 0 < count < _MAX_EDITION_COUNT

    def add_variant_links(self, lease: Lease, page: ParsedPage) -> ParsedPage:
        """Add the links of ``page`` that have an ignored parameter. Return it without those."""
        host = lease.host
        source = lease.entry
        if (
            "?" in lease.pattern
            and (stats := host.state.traps.get_pattern_stats(lease.pattern)).inspected_count < 2
        ):
            stats.inspected_count += 1
            self._learner.track_ubiquitous_parameters(host.state, source.url, page.links)
        if not (host.state.traps.parameters and host.state.traps.ignored_parameters):
            return page
        depth = source.depth + 1
        may_sample = not lease.page_extra.is_sample and not self._links.rules.check_depth(depth)
        other_links = []
        for url in page.links:
            stripped_url = (
                self.strip_ignored_parameters(host, url) if url.startswith(WEB_SCHEMES) else url
            )
            if stripped_url == url:
                other_links.append(url)
                continue
            self._links.add_variant(source, stripped_url, url, depth)
            if (
                may_sample
                and self._is_sample(host.state, stripped_url, url)
                and self._links.filter_new_urls([url])
            ):
                self._links.add_entries(
                    [self._links.make_entry(url, depth, source.key, _SAMPLE)], "links"
                )
        return replace(page, links=other_links)

    def _is_sample(self, state: HostState, stripped_url: str, url: str) -> bool:
        """Return whether to fetch ``url`` as a sample. Only a page's second variant can be one."""
        size = _ENTRY_BYTES + 2 * len(url)
        first_variant = self._first_variants.get(stripped_url, size)
        if first_variant is None:
            self._first_variants.put(stripped_url, url, size)
        if first_variant in (None, url, stripped_url):
            return False
        names = parse_query(url.partition("?")[2]).keys() & set(state.traps.ignored_parameters)
        parameter = state.traps.parameters[min(names)]
        if parameter.test_count >= _FREE_SAMPLE_COUNT + parameter.sample_count / _PAGES_PER_SAMPLE:
            return False
        self._first_variants.put(stripped_url, stripped_url, size)
        parameter.skipped_count += 1
        is_early = parameter.skipped_count <= _EARLY_SKIP_COUNT
        if parameter.skipped_count % (_EARLY_SAMPLE_PERIOD if is_early else _LATE_SAMPLE_PERIOD):
            return False
        parameter.test_count += 1
        return True


def _get_exact_url(lease: Lease) -> str:
    """Return the URL that is requested, which for a variant has its ignored parameters."""
    return lease.exact_url or lease.entry.url


def _compute_page_fingerprint(
    state: HostState, url: str, sample: PageSample, names: Collection[str]
) -> Fingerprint:
    """Return the fingerprint of a page, without the parameters ``names`` and without tokens."""
    hrefs = _get_hrefs(sample)
    queries = (parse_query(href.partition("?")[2]) for href in hrefs)
    token_names = {name for query in queries for name, value in query.items() if is_token(value)}
    excluded_names = {
        *names,
        *_find_ubiquitous_parameters(url, hrefs),
        *token_names,
        *state.traps.ignored_parameters,
    }
    links = frozenset(remove_parameters(href, excluded_names) for href in hrefs)
    words = frozenset(map(sample.get_significant_words, sample.texts)) - {""}
    texts = sample.texts
    for name, value in parse_query(url.partition("?")[2]).items():
        if name in state.traps.parameters and is_token(value):
            texts = frozenset(run.replace(value, "") for run in texts)
    return Fingerprint(
        compute_fingerprint(texts), compute_fingerprint(words), compute_fingerprint(links)
    )


def _hash_value(value: str) -> int:
    return xxh32_intdigest(value.encode(errors="replace"))


def _get_hrefs(sample: PageSample) -> list[str]:
    return [href.partition("#")[0] for href in sample.hrefs[:_MAX_INSPECTED_LINKS]]


def _is_session_id(state: HostState, name: str, values: dict[str, str]) -> bool:
    parameter = _get_parameter_stats(state, name)
    return parameter.is_ignored or (parameter.is_issued and is_token(values[name]))


def _count_issued_values(
    state: HostState, names: Iterable[str], url_values: dict[str, str], hrefs: list[str]
) -> None:
    """Count an issuing page for each of ``names`` with a new value in ``hrefs`` or the URL."""
    queries = [parse_query(href.partition("?")[2]) for href in hrefs]
    for name in names:
        values = {query[name] for query in queries if name in query}
        if is_token(url_values[name]):
            values.add(url_values[name])
        parameter = _get_parameter_stats(state, name)
        if not parameter.is_issued and parameter.add_values(map(_hash_value, values)):
            parameter.issuing_page_count += 1


def _find_ubiquitous_parameters(url: str, hrefs: list[str]) -> set[str]:
    """Return the parameters that nearly all of the same-site ``hrefs`` of ``url`` have."""
    prefix = get_origin(url) + "/"
    local_hrefs = [
        href
        for href in hrefs[:_MAX_INSPECTED_LINKS]
        if href and (href.startswith(prefix) or "//" not in href)
    ]
    queries = [query for href in local_hrefs if (query := href.partition("?")[2])]
    min_count = max(2, _UBIQUITOUS_SHARE * len(local_hrefs))
    counts = Counter(
        name for query in queries if len(queries) >= min_count for name in parse_query(query)
    )
    return {name for name, count in counts.items() if count >= min_count}


def _find_tested_parameters(state: HostState, url: str) -> list[str]:
    parameters = state.traps.parameters
    return [
        name
        for name, value in parse_query(url.partition("?")[2]).items()
        if name
        and (
            parameters[name].is_under_test
            if name in parameters
            else is_token(value) and len(name) < 40
        )
    ][: _MAX_PARAMETERS // 2]


def _get_parameter_stats(state: HostState, name: str) -> ParameterStats:
    parameters = state.traps.parameters
    if name not in parameters and len(parameters) >= _MAX_PARAMETERS:
        # Evict the oldest undecided parameter, or else the oldest.
        del parameters[min(parameters, key=lambda other: parameters[other].is_decided)]
    return parameters.setdefault(name, ParameterStats())


def _record_comparison(state: HostState, names: Names, page_hash: int, is_same: bool) -> None:
    for name in names if is_same or len(names) == 1 else ():
        parameter = _get_parameter_stats(state, name)
        if parameter.is_ignored:
            continue  # Only a control reverses that, as it also requeues what was skipped.
        if not is_same:
            parameter.changed_count += 1
        elif (
            page_hash not in parameter.unchanged_fingerprints
            and len(parameter.unchanged_fingerprints) < parameter.required_unchanged_count
        ):
            parameter.unchanged_fingerprints.append(page_hash)
