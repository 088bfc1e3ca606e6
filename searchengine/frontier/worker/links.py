"""Filters discovered URLs by the link rules, and buffers them until the next sync."""

from collections import Counter, deque
from collections.abc import Callable, Iterable, Sequence
from typing import Literal

from searchengine.extract.page import ParsedPage
from searchengine.fetch.redirects import RedirectChain
from searchengine.frontier.admission import Candidates
from searchengine.frontier.contract import ChangeBatch, Entry, compute_url_key
from searchengine.frontier.entry_extra import EntryExtra, PageExtra, SitemapExtra, encode_extra
from searchengine.frontier.order import CrawlOrder
from searchengine.frontier.skipped_urls import REPORTED_RULES, SkippedUrlCounter
from searchengine.system.cache import GenerationalCache
from searchengine.urls.normalization import get_domain, get_host, get_origin
from searchengine.urls.rules import LinkRules, Rule

MAX_SITEMAP_LEVEL = 5
_CACHE_BYTES = 24 << 20
_ENTRY_BYTES = 110
_MAX_BUFFERED_LINKS = 20_000
_PASSED: Literal["passed"] = "passed"

RuleResult = Rule | Literal["passed"]
# The name of a list in ``Candidates``.
Role = Literal["links", "offsite", "exempt", "seeds", "user_urls"]


class LinkBuffer:
    """Collects the URLs that pass the link rules, and counters, for the next sync.

    An exact cache of recent URLs drops repeated navigation links before they reach the Bloom
    filter.
    """

    def __init__(
        self,
        rules: LinkRules,
        order: CrawlOrder,
        *,
        capacity: int = 0,
        has_seen: Callable[[int], bool] = lambda key: False,
    ) -> None:
        self.rules = rules
        self._order = order
        self._candidates = Candidates()
        self._changes = ChangeBatch(max_waiting=capacity)
        self._rule_results = GenerationalCache[str, RuleResult](_CACHE_BYTES)
        self.counters: Counter[str] = Counter()
        self.skipped_urls = SkippedUrlCounter(has_seen)
        # Samples for ``status``: the latest URL that each rule rejected, and the latest admitted.
        self.examples: dict[str, str] = {}
        self._rules_with_example: set[Rule] = set()
        self.recently_admitted: deque[Entry] = deque(maxlen=400)

    @property
    def has_urls(self) -> bool:
        return bool(self._candidates or self._changes.requeues)

    @property
    def is_full(self) -> bool:
        return len(self._candidates.links) > _MAX_BUFFERED_LINKS

    def take_changes(self) -> tuple[Candidates, ChangeBatch]:
        candidates, self._candidates = self._candidates, Candidates()
        changes, self._changes = self._changes, ChangeBatch(max_waiting=self._changes.max_waiting)
        changes.counters.update(self.counters)
        self.counters.clear()
        changes.keyed_counters.update(self.skipped_urls.drain_counters())
        return candidates, changes

    def clear_cache(self) -> None:
        self._rule_results.clear()

    def set_fetched_count(self, fetched_count: int) -> None:
        # The crawl order weights a page's links by the number of pages that the job has fetched.
        self._order.fetched_count = max(self._order.fetched_count, fetched_count)

    def count_rejection(self, rule: Rule, count: int = 1, *, url: str = "") -> None:
        """Count rejections by ``rule``. ``url`` is the rejected URL, or the page that listed it."""
        if count:
            self.counters["refused/" + rule] += count
            if url:
                self.examples[rule] = url
                self.skipped_urls.add_count(get_host(url), rule, count)
                if rule == "document":
                    self.counters["documents"] += 1

    def _record_skipped_links(self, source: Entry, rule: Rule, urls: Sequence[str]) -> None:
        """Count the ``urls`` that are pages on the site of ``source`` as skipped by ``rule``."""
        prefix = get_origin(source.url) + "/"
        cached_results = self._rule_results.current_generation
        local_urls = (url for url in urls if url.startswith(prefix) and not cached_results.get(url))
        page_urls = (url for url in local_urls if rule == "action" or not self.rules.check_url(url))
        if example := self.skipped_urls.count_urls(source.host, rule, page_urls):
            self.examples[rule] = example
        elif rule not in self._rules_with_example and urls:
            self.examples[rule] = urls[-1]
        self._rules_with_example.add(rule)

    def add_entries(self, entries: Sequence[Entry], role: Role) -> None:
        """Buffer ``entries`` in the candidate list ``role``, without applying the link rules."""
        getattr(self._candidates, role).extend(entries)

    def add_internal_entry(self, entry: Entry) -> None:
        """Queue ``entry``, even if it has finished before, without admission or use of a budget."""
        self._changes.additions.append(entry)
        self._changes.requeues.append(entry)

    def make_entry(
        self, url: str, depth: int = 0, parent_key: int = 0, extra: EntryExtra | None = None
    ) -> Entry:
        encoded_extra = encode_extra(extra) if extra else ""
        rank = self._order.compute_rank(url, depth)
        return Entry(
            compute_url_key(url), url, get_host(url), depth, rank, parent_key, encoded_extra
        )

    def add_page(self, source: Entry, page: ParsedPage, penalty: float = 0) -> None:
        """Buffer the links of ``page`` that pass the rules, adding ``penalty`` to their ranks."""
        for rule, count in page.rejection_counts.items():
            self.count_rejection(rule, count, url=source.url if rule != "nofollow" else "")
        if page.nofollow_links:
            self._record_skipped_links(source, "nofollow", page.nofollow_links)
        if page.action_links:
            self.count_rejection("action", len(page.action_links))
            self._record_skipped_links(source, "action", page.action_links)
            # The result is cached, since the next page may have the link as an icon without text.
            for url in page.action_links:
                if not self._rule_results.get(url, size := _ENTRY_BYTES + len(url)):
                    self._rule_results.put(url, "action", size)
        depth = source.depth + 1
        urls = page.links
        if depth_rule := self.rules.check_depth(depth):
            self.count_rejection(depth_rule, len(urls))
            self._record_skipped_links(source, depth_rule, urls)
            return
        boosts = None if penalty else self._order.compute_link_boosts(page)
        if boosts or (self._changes.max_waiting and not penalty):
            self._rescore_links(source, urls, boosts or [0] * len(urls))
            return
        results = list(map(self._rule_results.current_generation.get, urls))
        if results.count(_PASSED) == len(results):
            return
        for url, result in zip(urls, results, strict=True):
            if result is not _PASSED and self._apply_rules(url, source) is None:
                self._add_link(url, source, self._order.compute_rank(url, depth) + penalty)

    def _rescore_links(self, source: Entry, urls: Sequence[str], boosts: Sequence[float]) -> None:
        """Buffer the new ``urls``, and boost every one that passes, even if known or evicted."""
        boost_by_key = self._changes.rank_boosts
        for url, boost in zip(urls, boosts, strict=True):
            result = self._apply_rules(url, source)
            if result is None:
                self._add_link(url, source, self._order.compute_rank(url, source.depth + 1))
            if result in (None, _PASSED):
                key = compute_url_key(url)
                boost_by_key[key] = boost_by_key.get(key, 0) + boost

    def _apply_rules(self, url: str, source: Entry) -> RuleResult | None:
        """Return None if ``url`` is to be added, _PASSED if it just was, or the rejecting rule."""
        size = _ENTRY_BYTES + len(url)
        result = self._rule_results.get(url, size)
        if result is None:
            result = self.rules.check_url(url)
            self._rule_results.put(url, result or _PASSED, size)
            if result in REPORTED_RULES:
                self.skipped_urls.add_count(get_host(url), result)
            elif result == "document" and get_domain(get_host(url)) == get_domain(source.host):
                self.counters["documents"] += bool(self.skipped_urls.count_urls("", result, [url]))
        if result and result != "passed":
            self.count_rejection(result)
            self.examples[result] = url
        return result

    def _add_link(self, url: str, source: Entry, rank: float) -> None:
        entry = Entry(compute_url_key(url), url, get_host(url), source.depth + 1, rank, source.key)
        self._candidates.links.append(entry)
        self.skipped_urls.uncount_url(entry.host, url)

    def add_variant(self, source: Entry, url: str, exact_url: str, depth: int) -> None:
        """Buffer a link under its stripped ``url``, to be requested as ``exact_url``.

        ``exact_url`` has the ignored parameters, which may include a session id.
        """
        if rule := self.rules.check_depth(depth):
            self.count_rejection(rule)
        elif self._apply_rules(url, source) is None:
            extra = PageExtra(chain=RedirectChain(exact_url=exact_url))
            self._candidates.links.append(self.make_entry(url, depth, source.key, extra))

    def requeue_entry(self, entry: Entry) -> None:
        self._changes.requeues.append(entry)

    def filter_new_urls(self, urls: Iterable[str]) -> list[str]:
        """Return the ``urls`` that pass the link rules and were not added recently."""
        uncached = (url for url in urls if not self._rule_results.get(url, _ENTRY_BYTES + len(url)))
        return [url for url in uncached if not self.rules.check_url(url)]

    def boost_urls(self, urls: Iterable[str], amount: float) -> None:
        self._changes.rank_boosts.update(dict.fromkeys(map(compute_url_key, urls), amount))

    def reschedule_now(self, urls: Iterable[str]) -> None:
        """Make the next visits of ``urls`` due now."""
        self._changes.expedited_keys += map(compute_url_key, urls)

    def add_sitemap_entries(self, sitemap: Entry, urls: Sequence[str], start: int) -> int:
        """Buffer the ``urls`` that ``sitemap`` lists, and return the number that are new.

        ``start`` is the index of the first of them in the sitemap.
        """
        depth = sitemap.depth + 1
        previous_count = len(self._candidates.links)
        if rule := self.rules.check_depth(depth):
            self.count_rejection(rule, len(urls))
            self._record_skipped_links(sitemap, rule, urls)
            return 0
        for index, url in enumerate(urls, start):
            if self._apply_rules(url, sitemap) is None:
                self._add_link(url, sitemap, self._order.compute_sitemap_rank(url, depth, index))
        return len(self._candidates.links) - previous_count

    def add_sitemaps(
        self, urls: Sequence[str], parent_key: int, depth: int, extra: SitemapExtra
    ) -> None:
        """Buffer the sitemaps or feeds at ``urls``, ranked behind the pages of their ``depth``.

        With ``extra.is_offsite``, the scope applies only to their entries and not to them.
        """
        if extra.level > MAX_SITEMAP_LEVEL:
            self.count_rejection("listing_depth", len(urls), url=urls[0] if urls else "")
            return
        is_offsite = extra.is_offsite
        for index, url in enumerate(urls):
            rule = self.rules.check_url(
                url, is_page=False, is_sitemap=True, allow_offsite=is_offsite
            )
            if rule := self.rules.check_depth(depth) or rule:
                self.count_rejection(rule)
            else:
                rank = self._order.compute_sitemap_rank(url, depth + 1, index * 10)
                entry = self.make_entry(url, depth, parent_key, extra)._replace(rank=rank)
                self.add_entries([entry], "offsite" if is_offsite else "links")
