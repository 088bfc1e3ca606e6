"""Recognizes spider traps and soft 404s by how much new content each URL pattern produces."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from searchengine.crawl.fetch import (
    Completion,
    Duplicate,
    Fetch,
    HtmlContent,
    Outcome,
    Redirected,
    Rejected,
    Responded,
)
from searchengine.crawl.novelty import Novelty, NoveltyClassifier
from searchengine.crawl.policies.chain import Policy
from searchengine.crawl.policies.variants import VariantFilter
from searchengine.crawl.requeues import Requeuer
from searchengine.extract.isolated_scan import needs_isolated_scan
from searchengine.extract.page import ParsedPage
from searchengine.extract.sample import extract_sample, has_not_found_title
from searchengine.extract.scan import ParserPanicError
from searchengine.frontier.contract import PRIORITY_PENALTY, Queue, compute_url_key
from searchengine.frontier.entry_extra import SitemapExtra
from searchengine.frontier.trap_state import PatternStats, is_sampled
from searchengine.frontier.worker.dispatcher import Interception
from searchengine.frontier.worker.frontier import FrontierWorker
from searchengine.frontier.worker.leases import FetchKind, Host, Lease
from searchengine.reasons import Reason
from searchengine.store.records import compute_digest
from searchengine.system import clock
from searchengine.system.cache import GenerationalCache
from searchengine.urls.normalization import WEB_SCHEMES, get_host
from searchengine.urls.rules import Rule, get_file_suffix
from searchengine.urls.traps import (
    FAR_DATES_SUFFIX,
    compute_url_pattern,
    has_unambiguous_date,
    is_revision_url,
    parse_query,
)

_MAX_FILES_TRIED = 3
_COMPARISONS_AFTER_DUPLICATE = 16
_VARIANT_SCORE_DECREMENT = 2
# A healthy pattern has two of every so many pages compared, with and without a query.
_QUERY_PERIOD = 64
_PATH_PERIOD = 256
_FEED_PATTERN_SUFFIX = " (feeds)"
_ENTRY_BYTES = 400
_MAX_SAMPLED_BYTES = 1 << 20
_NO_PAGE_RULES = ("content_type", "document", "binary", "no_content", "soft_404")
# How many pages of each kind add one point to a pattern's duplicate score.
_NEAR_DUPLICATES_PER_POINT = 2500
_BLANK_PAGES_PER_POINT = 25
_RECOMBINATIONS_PER_POINT = 2
_LINKED_DUPLICATES_PER_POINT = 10


@dataclass(frozen=True, kw_only=True)
class TrapLimits:
    # A pattern is blocked when its duplicate score reaches this plus a quarter of its useful pages.
    # 0 turns trap detection off.
    pages: int
    # The near duplicates that the parameter combinations of one pattern may produce.
    combinations: int


class _FetchedPage(NamedTuple):
    url: str
    host: str
    pattern: str
    parent_key: int
    # The id of the record of which it is an alias.
    alias_of: int | None


class TrapPolicy(Policy):
    """Deprioritizes, and then blocks, a URL pattern that produces no new content.

    Ever fewer URLs of a blocked pattern are still fetched. One useful page requeues all the others.
    """

    def __init__(self, worker: FrontierWorker, requeuer: Requeuer, limits: TrapLimits) -> None:
        self._hosts = worker.hosts
        self._links = worker.links
        self._requeuer = requeuer
        self._limits = limits
        self._is_enabled = bool(limits.pages)
        self._classifier = NoveltyClassifier()
        self._variants = VariantFilter(worker.hosts, worker.links)
        self._fetched_pages: GenerationalCache[int, _FetchedPage] = GenerationalCache(8 << 20)

    def before_request(self, lease: Lease) -> Interception:
        # A lease with a pattern has passed before. A revisit says nothing about its pattern.
        if lease.pattern or lease.entry.history or lease.kind is FetchKind.REQUEST:
            return None
        if isinstance(lease.extra, SitemapExtra):
            return "skipped" if lease.extra.is_feed and self._skip_feed(lease) else None
        return "skipped" if self._skip_page(lease) else None

    def _skip_page(self, lease: Lease) -> bool:
        """Set ``lease.pattern``, and return whether the URL was finished or deferred unsent."""
        entry = lease.entry
        state = lease.host.state.traps
        suffix = get_file_suffix(entry.url.partition("?")[0]) if entry.depth else ""
        lease.pattern = compute_url_pattern(entry.url, suffix)
        if not (entry.depth and self._is_enabled):
            return False
        if lease.page_extra.control:
            lease.stored_page = None  # A control must be downloaded. It is compared, not stored.
            return False
        if state.parameters and self._variants.skip_before_send(lease):
            return True
        stats = state.patterns.get(lease.pattern)
        if not (stats and stats.has_duplicates) or lease.stored_page or lease.page_extra.is_sample:
            return False
        if (
            suffix
            and not stats.useful_count
            and stats.duplicate_score >= _MAX_FILES_TRIED
            and (rule := self._links.rules.check_file_suffix(suffix))
        ):
            return self._skip_unless_sampled(lease, stats, rule)
        if stats.is_deprioritized and not lease.penalty_steps:
            self._hosts.deprioritize_url(lease, Reason())
            return True
        is_trap = stats.duplicate_score >= self._limits.pages + stats.useful_count / 4
        return is_trap and self._block_unless_sampled(lease, stats)

    def _skip_feed(self, lease: Lease) -> bool:
        """Skip a feed whose pattern lists no new pages, and return whether it was skipped.

        A blog has such a feed for the comments of each post.
        """
        lease.pattern = compute_url_pattern(lease.entry.url) + _FEED_PATTERN_SUFFIX
        stats = lease.host.state.traps.patterns.get(lease.pattern)
        if (
            self._is_enabled
            and stats
            and stats.page_count >= self._limits.pages + stats.useful_count
        ):
            return self._skip_unless_sampled(lease, stats, "no_yield")
        return False

    def _skip_unless_sampled(self, lease: Lease, stats: PatternStats, rule: Rule) -> bool:
        """Reject a URL by ``rule``, unless it is a sample. Return whether it was rejected."""
        stats.skipped_count += 1
        if is_sampled(stats.skipped_count):
            return False
        self._links.count_rejection(rule, url=lease.entry.url)
        reason = Reason("refused", rule=rule, target=lease.pattern)
        self._hosts.record_transition(lease, Queue.DONE, reason)
        return True

    def _block_unless_sampled(self, lease: Lease, stats: PatternStats) -> bool:
        """Fail a URL as a trap, unless it is a sample. Return whether it was blocked."""
        if stats.blocked_count and stats.blocked_at < self._hosts.overrides.failures_reset_at:
            # An operator has asked for a retry since the pattern was blocked.
            stats.useful_count += 4 * stats.blocked_count
            stats.duplicate_score = stats.blocked_count = 0
            return False
        stats.blocked_count += 1
        if stats.blocked_count == 1:
            stats.blocked_at = clock.now()
        if is_sampled(stats.blocked_count):
            return False
        rule: Rule = "query_combinations" if stats.has_parameter_combinations else "no_yield"
        is_calendar = lease.pattern.endswith(FAR_DATES_SUFFIX)
        self._links.count_rejection("calendar" if is_calendar else rule, url=lease.entry.url)
        self._hosts.record_transition(lease, Queue.ERROR, Reason.from_detail("trap", lease.pattern))
        self._hosts.mark_dirty(lease.host, save=True)
        return True

    def before_callback(self, fetch: Fetch, outcome: Outcome) -> Outcome:
        """Compare sampled pages with their host's others, and reject duplicates and soft 404s."""
        lease = fetch.lease
        if not (isinstance(outcome, Responded) and fetch.expects_page and lease.pattern):
            return outcome
        response = outcome.response
        if not (self._is_enabled and response.status == 200 and isinstance(response, HtmlContent)):
            return outcome
        body = response.body
        may_be_soft_404 = has_not_found_title(body)
        # A stored page that has not changed is no soft 404, whichever page came before it.
        if may_be_soft_404 and lease.stored_page:
            digest = compute_digest(response.text.encode(errors="replace"))
            may_be_soft_404 = lease.stored_page.digest != digest
        stats = lease.host.state.traps.get_pattern_stats(lease.pattern)
        stats.page_count += 1
        if not (self._needs_sample(lease, stats) or may_be_soft_404):
            return outcome
        try:
            if len(body) > _MAX_SAMPLED_BYTES or needs_isolated_scan(body):
                return outcome
            sample = extract_sample(body, lease.entry.url, response.encoding)
        except ParserPanicError:
            return outcome
        is_variant = self._variants.compare_sample(lease, sample)
        fetch.novelty = self._classifier.classify_page(
            lease.host.name, sample, has_query="?" in lease.pattern
        )
        if fetch.novelty is Novelty.NEW:
            stats.remaining_comparisons = max(0, stats.remaining_comparisons - 1)
        else:
            stats.remaining_comparisons = _COMPARISONS_AFTER_DUPLICATE
            if may_be_soft_404 and lease.entry.depth:
                return Rejected("soft_404")
        return Duplicate() if is_variant and not lease.stored_page else outcome

    def _needs_sample(self, lease: Lease, stats: PatternStats) -> bool:
        """Return whether to compare a page. That doubles its cost, so few healthy ones are."""
        has_query = "?" in lease.pattern
        if (has_query or lease.entry.extra) and self._variants.needs_sample(lease):
            return True
        if stats.remaining_comparisons or stats.duplicate_score:
            return True
        if lease.pattern.endswith(FAR_DATES_SUFFIX) or self._is_view_of_fetched_page(lease):
            return True
        # Two consecutive pages, so that the second has one to be compared with.
        period = _QUERY_PERIOD if has_query else _PATH_PERIOD
        return (stats.page_count + period // 2) % period < 2

    def _is_view_of_fetched_page(self, lease: Lease) -> bool:
        """Return whether the URL is that of a fetched page plus a query that is not numeric."""
        if "?" not in lease.pattern or not _has_nonnumeric_query(lease.entry.url):
            return False
        path = lease.entry.url.partition("?")[0]
        # A top-level path is usually a script, such as /index.php, that serves the whole site.
        is_script = path.count("/") == 3
        return not is_script and bool(self._fetched_pages.get(compute_url_key(path), _ENTRY_BYTES))

    def before_links(self, fetch: Fetch, completion: Completion) -> None:
        lease = fetch.lease
        output = fetch.spider_output
        outcome = completion.outcome
        if not (lease.pattern and fetch.expects_page):
            return
        if output and output.item.result == "alias":
            parent = self._record_page(lease, Novelty.DUPLICATE, output.item.doc_id)
            # One body at ever deeper URLs, which its own relative links generate.
            is_recursive = parent and parent.alias_of and parent.alias_of == output.item.doc_id
            if self._is_enabled and is_recursive and output.page.links:
                self._links.count_rejection("soft_404", url=lease.entry.url)
                completion.page = None
        elif output:
            is_dead_end = {"noindex", "nofollow"} <= output.page.directives
            self._record_page(lease, Novelty.DUPLICATE if is_dead_end else fetch.novelty)
        elif isinstance(outcome, Redirected):
            # The target's content will count for this URL's pattern too.
            self._remember_page(lease, None)
        elif isinstance(outcome, Duplicate) or (
            isinstance(outcome, Rejected) and outcome.rule in _NO_PAGE_RULES
        ):
            self._record_page(lease, Novelty.DUPLICATE)

    def _remember_page(self, lease: Lease, alias_of: int | None) -> None:
        entry = lease.entry
        page = _FetchedPage(entry.url, entry.host, lease.pattern, entry.parent_key, alias_of)
        self._fetched_pages.put(entry.key, page, _ENTRY_BYTES)

    def _record_page(
        self, lease: Lease, novelty: Novelty | None, alias_of: int | None = None
    ) -> _FetchedPage | None:
        """Update the statistics of the page's pattern. A ``novelty`` of None counts as new.

        Returns the page's referrer, if that is known and the page counted as a duplicate.
        """
        state = lease.host.state.traps
        parent = self._fetched_pages.get(lease.entry.parent_key, _ENTRY_BYTES)
        self._remember_page(lease, alias_of)
        stats = state.get_pattern_stats(lease.pattern)
        is_edition = bool(state.parameters) and self._variants.is_edition(lease)
        extra = lease.page_extra
        if (novelty is None and stats.remaining_comparisons) or extra.is_sample or extra.control:
            return None
        if (
            novelty is Novelty.NEW
            and stats.duplicate_score > _VARIANT_SCORE_DECREMENT
            and self._is_view_of_fetched_page(lease)
        ):
            # It may seem new only because the page of which it is a view was never compared.
            stats.duplicate_score -= _VARIANT_SCORE_DECREMENT
        elif novelty is None or novelty is Novelty.NEW:
            self._record_useful_page(lease, stats, parent)
        elif not is_edition:
            referrer_url = parent.url if parent and parent.pattern == lease.pattern else ""
            stats.duplicate_score += self._score_duplicate(lease, stats, novelty, referrer_url)
            stats.near_duplicate_count += bool(referrer_url)
            if stats.is_deprioritized:
                self._hosts.mark_dirty(lease.host, save=stats.page_count % 16 == 0)
            return parent
        return None

    def _record_useful_page(
        self, lease: Lease, stats: PatternStats, parent: _FetchedPage | None
    ) -> None:
        """Clear the duplicates of the page's pattern, and of those of its two last referrers."""
        stats.useful_count += 1
        self._reset_pattern(lease.host, stats)
        _reinstate_pattern(lease, stats)
        for _ in range(2):
            if parent and parent.host == lease.entry.host:
                self._reset_pattern(lease.host, lease.host.state.traps.patterns.get(parent.pattern))
                parent = self._fetched_pages.current_generation.get(parent.parent_key)

    def _reset_pattern(self, host: Host, stats: PatternStats | None) -> None:
        """Clear a pattern's duplicates. If it was blocked, requeue the host's blocked URLs."""
        if stats and stats.has_duplicates:
            if stats.blocked_count:
                stats.useful_count += 4 * int(stats.duplicate_score)
                self._hosts.requeue_errors(host, "trap")
            stats.duplicate_score = stats.near_duplicate_count = stats.blocked_count = 0

    def _score_duplicate(
        self, lease: Lease, stats: PatternStats, novelty: Novelty, referrer_url: str
    ) -> float:
        """Return what a page without new content adds to its pattern's duplicate score.

        ``referrer_url`` is the page of the same pattern that linked to it. Without one, the pattern
        does not generate its own URLs, and so cannot be endless.
        """
        url = lease.entry.url
        has_query = "?" in lease.pattern
        if lease.pattern.endswith(FAR_DATES_SUFFIX) and referrer_url and has_unambiguous_date(url):
            return 1
        if novelty is Novelty.DUPLICATE:
            is_generated = referrer_url or has_query or get_file_suffix(lease.pattern)
            return 1 if is_generated else 1 / _LINKED_DUPLICATES_PER_POINT
        if novelty is Novelty.RECOMBINATION and (
            _has_nonnumeric_query(url) or is_revision_url(url)
        ):
            return 1 / _RECOMBINATIONS_PER_POINT
        if not referrer_url:
            return 0
        if has_query:
            _record_varying_parameters(stats, url, referrer_url)
            if stats.has_parameter_combinations and self._limits.combinations:
                score = self._limits.pages / self._limits.combinations
                return max(score, 1 / _NEAR_DUPLICATES_PER_POINT)
        is_blank = novelty is Novelty.BLANK
        return 1 / (_BLANK_PAGES_PER_POINT if is_blank else _NEAR_DUPLICATES_PER_POINT)

    def filter_links(self, lease: Lease, page: ParsedPage) -> ParsedPage:
        """Schedule the variants and the links of deprioritized patterns, and return the others."""
        if not self._is_enabled:
            return page
        page = self._variants.add_variant_links(lease, page)
        deprioritized_patterns = {
            pattern
            for pattern, stats in lease.host.state.traps.patterns.items()
            if (stats.duplicate_score or stats.near_duplicate_count) and stats.is_deprioritized
        }
        if not deprioritized_patterns:
            return page
        ordinary_links: list[str] = []
        deprioritized_links: list[str] = []
        for url in page.links:
            is_same_host = url.startswith(WEB_SCHEMES) and get_host(url) == lease.host.name
            is_deprioritized = is_same_host and _get_file_pattern(url) in deprioritized_patterns
            (deprioritized_links if is_deprioritized else ordinary_links).append(url)
        self._links.add_page(lease.entry, ParsedPage(links=deprioritized_links), PRIORITY_PENALTY)
        return replace(page, links=ordinary_links)

    def normalize_url(self, host: Host, url: str) -> str:
        return self._variants.strip_ignored_parameters(host, url) if self._is_enabled else url

    async def before_commit(self, fetch: Fetch, completion: Completion) -> None:
        lease = fetch.lease
        state = lease.host.state.traps
        if completion.new_entry_count is not None and lease.pattern:
            _record_feed(lease, completion.new_entry_count)
        if state.reinstated_parameters or state.reinstated_patterns:
            await self._requeuer.requeue_reinstated(lease.host)


def _record_feed(lease: Lease, new_entry_count: int) -> None:
    """Count a feed for its pattern, whose ``page_count`` is the feeds since the last useful one."""
    stats = lease.host.state.traps.get_pattern_stats(lease.pattern)
    if new_entry_count:
        stats.page_count = 0
        stats.useful_count += 1
        _reinstate_pattern(lease, stats)
    else:
        stats.page_count += 1


def _reinstate_pattern(lease: Lease, stats: PatternStats) -> None:
    """Mark the skipped URLs in the pattern of ``lease`` for requeueing."""
    if stats.skipped_count:
        stats.useful_count += stats.skipped_count
        stats.skipped_count = 0
        lease.host.state.traps.reinstated_patterns.append(lease.pattern)


def _record_varying_parameters(stats: PatternStats, url: str, referrer_url: str) -> None:
    """Add to ``stats`` the parameters in which the two URLs differ, up to three in all."""
    values = parse_query(url.partition("?")[2])
    referrer_values = parse_query(referrer_url.partition("?")[2])
    for name in sorted(values.keys() | referrer_values.keys()):
        if values.get(name) != referrer_values.get(name) and len(stats.varying_parameters) < 3:
            label = name[:20] + ("#" if values.get(name, "0").isdigit() else "")
            if label not in stats.varying_parameters:
                stats.varying_parameters.append(label)


def _has_nonnumeric_query(url: str) -> bool:
    return not all(map(str.isdigit, parse_query(url.partition("?")[2]).values()))


def _get_file_pattern(url: str) -> str:
    return compute_url_pattern(url, get_file_suffix(url.partition("?")[0]))
