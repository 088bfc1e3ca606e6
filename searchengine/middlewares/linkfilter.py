"""Rejects requests that break the link rules, and responses that are not pages."""

from collections.abc import Awaitable
from dataclasses import replace

from scrapy import Request
from scrapy.http import HtmlResponse, Response

from searchengine.adapters import EndFetch, SessionComponent
from searchengine.crawl.fetch import Fetch, Rejected, get_header
from searchengine.engine.handler import PAGES_ONLY
from searchengine.extract import sniff
from searchengine.extract.documents.formats import detect_document_kind
from searchengine.frontier.contract import Entry
from searchengine.frontier.entry_extra import SitemapExtra
from searchengine.frontier.schedule import VisitHistory
from searchengine.frontier.scope import SCOPE_RULES
from searchengine.frontier.worker.leases import FetchKind
from searchengine.middlewares.listings import is_seeded_sitemap
from searchengine.urls.normalization import get_domain
from searchengine.urls.rules import Rule


class LinkFilterMiddleware(SessionComponent):
    """Applies the link rules to requests that may not have passed them on admission.

    Those are custom requests, and URLs that were queued before a restart with new rules. A request
    with its own callback may fetch any type of file.
    """

    def process_request(self, request: Request) -> Awaitable[None] | None:
        fetch = Fetch.for_request(request)
        lease = fetch.lease
        if fetch.expects_page and not is_seeded_sitemap(fetch):
            request.meta[PAGES_ONLY] = True
        else:
            request.meta.pop(PAGES_ONLY, None)
        if fetch.kind in (FetchKind.ROBOTS, FetchKind.HEALTH_CHECK):
            return None
        if isinstance(lease.extra, SitemapExtra):
            history = VisitHistory.from_json(lease.entry.history)
            if history.last_success_time < self.session.scope.link_rules_time:
                # This omits its validators: a 304 would not list the URLs that were rejected.
                lease.extra = replace(lease.extra, is_repeat=True)
        blocklist = self.session.store.get_blocklist()
        if blocklist and blocklist.matches_host_or_pattern(lease.entry.url):
            raise EndFetch(Rejected("removed"))
        return self._check_rules(fetch) if not self.session.is_new_job or fetch.is_custom else None

    async def _check_rules(self, fetch: Fetch) -> None:
        worker = self.session.worker
        entry = fetch.lease.entry
        extra = fetch.lease.extra
        is_awaited = fetch.kind is FetchKind.AWAITED
        is_explicit = fetch.request.dont_filter or not (entry.depth or is_awaited)
        allow_offsite = (isinstance(extra, SitemapExtra) and extra.is_offsite) or bool(
            fetch.request.meta.get("allow_offsite")
        )
        rule = worker.links.rules.check_url(
            entry.url,
            is_page=fetch.expects_page,
            is_sitemap=fetch.kind is FetchKind.SITEMAP,
            is_explicit=is_explicit,
            allow_offsite=allow_offsite,
        )
        if is_awaited and not (
            rule or is_explicit or allow_offsite or await worker.backend.is_in_scope(entry.host)
        ):
            rule = "scope"
        is_edited = self.session.scope.job_config.scope_revision and not fetch.is_custom
        # An edit of the scope may have turned a link into a seed, or a seed into a link.
        if is_edited and (rule in SCOPE_RULES or (not rule and await self._may_be_stale(entry))):
            rule = await self.session.scope.find_rejecting_rule(entry)
        if rule:
            raise EndFetch(Rejected(rule))

    async def _may_be_stale(self, entry: Entry) -> bool:
        """Return whether an edit may have excluded ``entry``, although no link rule rejects it."""
        if not entry.depth:
            return True
        # After another worker's edit, this one may hold URLs that the frontier has excluded.
        latest_job_config = self.session.scope.job_config
        return latest_job_config is not self.session.job_config and (
            get_domain(entry.host) in latest_job_config.deleted_seed_domains
            or not await self.session.worker.backend.is_in_scope(entry.host)
        )

    def process_response(
        self, request: Request, response: Response
    ) -> Response | Awaitable[Response]:
        fetch = Fetch.for_request(request)
        if not (200 <= response.status < 300 and fetch.expects_page):
            return response
        media_type = sniff.parse_media_type(get_header(response, "Content-Type"))
        if response.status in (204, 206) or not response.body:
            raise EndFetch(Rejected("no_content"))
        if not sniff.is_parseable_type(media_type):
            raise self._make_rejection("content_type", response, media_type)
        if sniff.is_binary(response.body):
            raise self._make_rejection("binary", response, media_type)
        if media_type not in sniff.PAGE_TYPES and not sniff.looks_like_html(response.body):
            raise self._make_rejection("content_type", response, media_type)
        page = (
            response if isinstance(response, HtmlResponse) else response.replace(cls=HtmlResponse)
        )
        url = fetch.lease.entry.url
        return (
            self._check_removed(url, page) if self.session.removed_pages.is_relevant(url) else page
        )

    async def _check_removed(self, url: str, page: HtmlResponse) -> Response:
        """Return ``page``, unless it has the text of a removed document."""
        if await self.session.removed_pages.must_discard(url, page.text):
            raise EndFetch(Rejected("removed"))
        return page

    def _make_rejection(self, rule: Rule, response: Response, media_type: str) -> EndFetch:
        """Return a rejection by ``rule``, or by "document" if DOCUMENTS_ENABLED would read it."""
        follows_documents = self.session.worker.links.rules.follow_documents
        if not follows_documents and detect_document_kind(response.body, media_type, response.url):
            return EndFetch(Rejected("document"))
        return EndFetch(Rejected(rule, media_type if rule == "content_type" else ""))
