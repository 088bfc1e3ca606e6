"""Adds to the frontier what a fetch leads to: links, a redirect's target, a sitemap's entries."""

import asyncio
from dataclasses import dataclass

from searchengine.config.crawl import Config
from searchengine.crawl.change_detector import ChangeDetector
from searchengine.crawl.fetch import (
    Aborted,
    Completion,
    Fetch,
    Redirected,
    Rejected,
    RobotsParsed,
    SitemapParsed,
)
from searchengine.crawl.policies.chain import PolicyChain
from searchengine.extract.page import ParsedPage
from searchengine.extract.sitemaps import Sitemap
from searchengine.frontier.contract import Entry
from searchengine.frontier.entry_extra import SitemapExtra
from searchengine.frontier.schedule import FRESH_BOOST
from searchengine.frontier.worker.frontier import FrontierWorker
from searchengine.frontier.worker.leases import FetchKind, Lease
from searchengine.urls.normalization import WEB_SCHEMES, get_domain, get_host, is_front_page
from searchengine.urls.rules import Rule

_SITEMAP_BATCH_SIZE = 2000
# It puts a redirect's target before the other URLs of its depth.
_REDIRECT_RANK_BOOST = 0.5
# At most so many new links of one revisit are moved to the front of the queue.
_MAX_FRESH_LINKS = 200


@dataclass(eq=False)
class LinkScheduler:
    """Runs after the spider's callback, so that the callback's own request for a URL wins."""

    _worker: FrontierWorker
    _policies: PolicyChain
    # None unless the crawl is continuous.
    _change_detector: ChangeDetector | None
    _config: Config
    _follows_links: bool

    @property
    def _follows_sitemaps(self) -> bool:
        return self._follows_links and self._config.sitemaps_enabled

    async def schedule_links(self, fetch: Fetch, completion: Completion) -> None:
        """Buffer the URLs that ``fetch`` leads to, so that they are committed with its result."""
        lease = fetch.lease
        links = self._worker.links
        if page := completion.page:
            await self._add_page_links(lease, completion, page)
            if page.is_app_shell and not (self._config.browser or lease.entry.history):
                links.skipped_urls.add_count(lease.host.name, "shell")
        match completion.outcome:
            case Rejected(rule) if fetch.kind is not FetchKind.HEALTH_CHECK:
                links.count_rejection(rule, url=lease.entry.url)
            case Aborted(_, rejecting_rule) if rejecting_rule:
                links.count_rejection(rejecting_rule)
            case Redirected() as redirect if fetch.kind is not FetchKind.ROBOTS:
                target_rule = self.add_redirect_target(fetch, completion, redirect)
                completion.reason = completion.reason._replace(rule=target_rule)
            case SitemapParsed(sitemap):
                completion.new_entry_count = await self._add_sitemap_entries(lease, sitemap)
            case RobotsParsed(_, sitemap_urls):
                await self._add_robots_sitemaps(lease, sitemap_urls)

    async def _add_page_links(self, lease: Lease, completion: Completion, page: ParsedPage) -> None:
        links = self._worker.links
        entry = lease.entry
        if links.is_full:
            await self._worker.synchronizer.wait_for_capacity()
        detector = self._change_detector
        fresh_urls = (
            await detector.detect_page_changes(lease, page, completion.write_result)
            if detector
            else []
        )
        if not (self._follows_links and lease.host.is_leased):
            return
        if page.feeds and self._follows_sitemaps:
            links.add_sitemaps(page.feeds, entry.key, entry.depth + 1, SitemapExtra(is_feed=True))
        links.add_page(entry, self._policies.filter_links(lease, page))
        self._boost_fresh_links(lease, fresh_urls)
        completion.followed_page = page

    def add_redirect_target(
        self, fetch: Fetch, completion: Completion, redirect: Redirected
    ) -> Rule | None:
        """Queue the target of ``redirect`` at its source's rank, or return the rejecting rule."""
        links = self._worker.links
        lease = fetch.lease
        source = lease.entry
        url = self._policies.normalize_url(lease.host, redirect.target)
        if url != redirect.target:
            redirect = redirect.replace_target(url, exact_url=redirect.target)
        completion.followed_redirect = redirect
        is_local = redirect.is_temporary_within(source.host)
        target = links.make_entry(url, source.depth, source.key, redirect.extra)
        target = target._replace(rank=source.rank - _REDIRECT_RANK_BOOST * is_local)
        if redirect.returns_to_chain:
            links.requeue_entry(target)
            return None
        # A seed that has been visited before moves to another host only by a permanent redirect.
        may_move = redirect.is_permanent or is_local or not (lease.stored_page or source.history)
        is_seed = self._follows_links and not source.depth and may_move
        is_seed = is_seed and _has_site_moved(source, target)
        sitemap = redirect.extra if isinstance(redirect.extra, SitemapExtra) else None
        is_offsite = bool(sitemap and sitemap.is_offsite)
        rule = links.rules.check_url(
            url, is_page=not sitemap, is_sitemap=is_seed or bool(sitemap), allow_offsite=is_offsite
        )
        if rule:
            links.count_rejection(rule, url=url if rule == "document" else "")
        elif is_seed:
            links.add_entries([target], "seeds")
        else:
            links.add_entries([target], "offsite" if is_offsite else "links")
        return rule

    async def _add_robots_sitemaps(self, lease: Lease, urls: list[str]) -> None:
        """Queue the sitemaps in a robots.txt. Those of a site in the scope may be on any host."""
        if not (urls and self._follows_sitemaps and lease.robots_target):
            return
        links = self._worker.links
        host_name = lease.robots_target[0].name
        entry = lease.entry
        urls = [url for url in urls if url.startswith(WEB_SCHEMES)]
        own_urls = [url for url in urls if get_host(url) == host_name]
        links.add_sitemaps(own_urls, entry.parent_key, entry.depth + 1, SitemapExtra())
        if other_urls := [url for url in urls if get_host(url) != host_name]:
            extra = SitemapExtra(is_offsite=await self._worker.backend.is_in_scope(host_name))
            links.add_sitemaps(other_urls, entry.parent_key, entry.depth + 1, extra)

    async def _add_sitemap_entries(self, lease: Lease, sitemap: Sitemap) -> int:
        """Queue the sitemaps and pages in ``sitemap``, and return the number of new pages."""
        links = self._worker.links
        entry = lease.entry
        links.count_rejection("invalid", sitemap.invalid_count, url=entry.url)
        links.count_rejection("urls_per_listing", sitemap.is_truncated, url=entry.url)
        detector = self._change_detector
        fresh_urls = await detector.detect_sitemap_changes(lease, sitemap) if detector else []
        level = lease.extra.level if isinstance(lease.extra, SitemapExtra) else 1
        extra = SitemapExtra(level=level + 1, is_offsite=True)
        links.add_sitemaps(sitemap.sitemaps, entry.key, entry.depth, extra)
        new_entry_count = 0
        for start in range(0, len(sitemap.pages), _SITEMAP_BATCH_SIZE):
            urls = sitemap.pages[start : start + _SITEMAP_BATCH_SIZE]
            new_entry_count += links.add_sitemap_entries(entry, urls, start)
            await asyncio.sleep(0)
            await self._worker.synchronizer.wait_for_capacity()
        self._boost_fresh_links(lease, fresh_urls)
        return new_entry_count

    def _boost_fresh_links(self, lease: Lease, fresh_urls: list[str]) -> None:
        if fresh_urls and lease.entry.history:
            unique_urls = list(dict.fromkeys(fresh_urls))
            self._worker.links.boost_urls(unique_urls[:_MAX_FRESH_LINKS], FRESH_BOOST)


def _has_site_moved(seed: Entry, target: Entry) -> bool:
    """Return whether a seed's redirect shows where its site is, so the target is a seed too."""
    return is_front_page(seed.url) or get_domain(seed.host) == get_domain(target.host)
