"""Decides whether a stored page that has gone missing was removed, or its site has an outage."""

import asyncio
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Literal
from urllib.parse import unquote

from xxhash import xxh3_64_hexdigest

from searchengine.crawl.fetch import (
    Completion,
    Fetch,
    HtmlContent,
    Outcome,
    Redirected,
    Rejected,
    Responded,
)
from searchengine.crawl.policies.chain import Policy
from searchengine.errors import Damaged
from searchengine.extract.page import ParsedPage
from searchengine.extract.scan import ParserPanicError
from searchengine.extract.session_signals import extract_session_signals
from searchengine.frontier.contract import Queue
from searchengine.frontier.worker.dispatcher import HealthCheck, Interception
from searchengine.frontier.worker.frontier import FrontierWorker
from searchengine.frontier.worker.leases import Host, Lease
from searchengine.reasons import FetchError, Reason
from searchengine.store.async_store import AsyncStore
from searchengine.store.catalog import PageRow
from searchengine.store.writer import PageWrite
from searchengine.urls.actions import is_sign_in
from searchengine.urls.normalization import get_origin

_GONE_STATUSES = (404, 410)
_RESTRICTED_STATUSES = (401, 403)
# Consecutive removals between two health checks. The limit doubles with each check that passes.
_MAX_MISSING_STREAK = 3
_MAX_DOUBLINGS = 3

# The removal is real; the URL waits for a health check; or the stored page stays current.
type _Decision = Literal["accept", "wait", "retain"]


def has_lasted(since: float | None, seconds: float) -> bool:
    """Return whether the time ``since`` is set, and at least ``seconds`` ago."""
    return bool(since and time.time() - since >= seconds)


@dataclass(eq=False, kw_only=True)
class RemovalConfirmationPolicy(Policy):
    """Accepts the removal of stored pages only while their site is known to be healthy.

    A page is missing if its URL is gone, if it has lost its links, or if it now has the same body
    as another changed page. A site is healthy once one of its stored pages still exists. After a
    few consecutive removals a health check must confirm that, or they are rolled back.
    """

    worker: FrontierWorker
    store: AsyncStore
    job_id: str
    # A page that has been missing for this long is removed, whatever the health of its site.
    confirm_seconds: float
    follows_links: bool

    def before_request(self, lease: Lease) -> Interception:
        state = lease.host.state
        # FailurePolicy schedules the health checks of a suspect origin.
        if (
            state.removals.needs_health_check
            and state.health.suspect_origin != lease.origin
            and state.health.has_check_url(lease.origin)
        ):
            return HealthCheck(state.health.check_url)
        return None

    def after_health_check(self, fetch: Fetch, error: FetchError | None) -> FetchError | None:
        host = fetch.lease.host
        removals = host.state.removals
        response = fetch.response
        if host.state.health.suspect_origin or not removals.needs_health_check:
            return error
        is_page = isinstance(response, HtmlContent) and response.status < 300 and response.body
        removals.needs_health_check = False
        removals.is_site_unhealthy = not is_page or _hash_body(fetch) == removals.missing_body_hash
        if removals.is_site_unhealthy:
            host.state.rollbacks.pending_rows |= removals.removed_rows
        else:
            removals.passed_check_count += 1
            removals.missing_streak = 0
            removals.passed_health_check = True
        removals.removed_rows = {}
        self.worker.frontier.save_host(host)
        return error

    async def after_revisit(self, fetch: Fetch, completion: Completion) -> None:
        lease = fetch.lease
        stored_page = lease.stored_page
        assert stored_page
        # The old version's links are still visited, to learn whether those pages are gone too.
        links: list[str] = []
        if decision := await self._decide_absence(fetch, completion.outcome, stored_page):
            if decision == "accept":
                removal = partial(PageWrite, stored_page.url, job=lease.get_visit_name(self.job_id))
                completion.removal_result = await self.store.write_page(removal)
            if decision != "wait":
                links = await self._read_stored_links(stored_page)
        elif write_result := completion.write_result:
            if write_result.replaced_id and write_result.doc_id and completion.page:
                decision, links = await self._review_change(
                    fetch, stored_page, write_result.doc_id, completion.page.links
                )
            else:
                self._record_live_page(lease.host)
        await self._apply_decision(lease, completion, decision, links if self.follows_links else [])

    async def _apply_decision(
        self, lease: Lease, completion: Completion, decision: _Decision | None, links: list[str]
    ) -> None:
        """Schedule ``links``, and override ``completion`` if the removal was not accepted."""
        if decision == "retain":
            # If no other page is due, the front page shows whether the site is healthy.
            front_page_url = lease.origin + "/"
            links += await asyncio.to_thread(self.store.get_stored_pages, [front_page_url])
        if links and decision != "wait":
            self.worker.links.add_page(lease.entry, ParsedPage(links=links))
        # The count is 0 again if another page has shown meanwhile that the site is healthy.
        if decision == "retain" and lease.host.state.removals.retained_count:
            detail = "another page in its place" if completion.write_result else completion.reason
            completion.override_result(Queue.ERROR, Reason.from_detail("kept", detail))
        elif decision in ("wait", "retain"):
            completion.override_result(Queue.WAITING, Reason())

    async def _review_change(
        self, fetch: Fetch, stored_page: PageRow, record_id: int, new_links: list[str]
    ) -> tuple[_Decision | None, list[str]]:
        """Decide whether ``record_id``, which replaced ``stored_page``, is an error page.

        That shows only after the write, so the catalog is restored unless the decision is "accept".
        Returns the decision, which is None for an ordinary change, and the old version's links.
        """
        removals = fetch.lease.host.state.removals
        other_row = removals.changed_row
        is_shared_body = record_id == removals.changed_record_id
        is_shared_body &= not other_row or other_row[0] != stored_page.url
        removals.changed_record_id = record_id
        removals.changed_row = []
        replaced_pages = [stored_page]
        if is_shared_body and other_row:
            removals.live_count -= 1
            replaced_pages.append(PageRow(*other_row))
        links = await self._read_stored_links(stored_page)
        has_lost_links = (
            len(links) >= 2 and 3 * len(new_links) < len(links) and set(links).isdisjoint(new_links)
        )
        if not (is_shared_body or has_lost_links):
            self._record_live_page(fetch.lease.host)
            is_latest_change = removals.changed_record_id == record_id
            removals.changed_row = list(stored_page) if is_latest_change else []
            return None, links
        decision = await self._decide_removal(fetch, stored_page, needs_check=is_shared_body)
        if decision != "accept":
            await self.store.restore_pages(replaced_pages)
        return decision, links

    async def _decide_absence(
        self, fetch: Fetch, outcome: Outcome, stored_page: PageRow
    ) -> _Decision | None:
        """Return the decision for a URL that no longer returns a page, or None if it still may."""
        if fetch.request.method != "GET":
            return None
        if _is_gone(fetch, outcome):
            if _has_moved(stored_page.url, outcome):
                return "accept"
            return await self._decide_removal(fetch, stored_page)
        if isinstance(outcome, Responded) and outcome.response.status in _RESTRICTED_STATUSES:
            return await self._decide_removal(fetch, stored_page, needs_check=True)
        if not isinstance(outcome, Redirected) or outcome.returns_to_chain:
            return None
        if await asyncio.to_thread(self._leads_to_sign_in, stored_page.url, outcome.target):
            return await self._decide_removal(fetch, stored_page, needs_check=True)
        # Any other temporary redirect is a removal once it has lasted.
        missing_since = await self.store.record_first_unconfirmed_removal(stored_page)
        return "accept" if has_lasted(missing_since, self.confirm_seconds) else None

    def _leads_to_sign_in(self, url: str, target: str) -> bool:
        """Return whether a redirect from ``url`` asks the user to sign in. It blocks.

        The ``target`` is named like a sign-in page, is told to return to ``url``, or is stored
        and has a password field.
        """
        target_page, _, query = target.partition("?")
        path = url.removeprefix(get_origin(url))
        if is_sign_in(target, url) or (path != "/" and unquote(path) in unquote(unquote(query))):
            return True
        for row in self.store.get_stored_pages([target, target_page]).values():
            with suppress(Damaged, ParserPanicError):
                signals = extract_session_signals(self.store.read_body(row) or b"", "utf-8")
                return bool(signals and signals.is_sign_in_page and signals.is_short)
        return False

    async def _decide_removal(
        self, fetch: Fetch, stored_page: PageRow, *, needs_check: bool = False
    ) -> _Decision:
        """Decide on a missing ``stored_page`` by the health of its site.

        With ``needs_check``, a health check must have passed since the site's last live page.
        """
        missing_since = await asyncio.to_thread(self.store.get_missing_since, stored_page)
        if has_lasted(missing_since, self.confirm_seconds):
            return "accept"
        lease = fetch.lease
        removals = lease.host.state.removals
        health = lease.host.state.health
        max_streak = _MAX_MISSING_STREAK << min(removals.passed_check_count, _MAX_DOUBLINGS)
        if removals.live_count > 0 and not removals.is_site_unhealthy:
            is_checked = removals.passed_health_check or not needs_check
            if removals.missing_streak < max_streak and is_checked:
                removals.missing_streak += 1
                removals.removed_rows[lease.entry.url] = list(stored_page)
                return "accept"
            if health.has_check_url(lease.origin) and health.check_url != lease.entry.url:
                removals.needs_health_check = True
                removals.missing_body_hash = _hash_body(fetch)
                return "wait"
        removals.retained_count += 1
        self.worker.frontier.save_host(lease.host)
        if not missing_since:
            await self.store.record_unconfirmed_removal(stored_page.url)
        return "retain"

    def _record_live_page(self, host: Host) -> None:
        """Mark the site as healthy, and requeue the missing pages whose records were retained."""
        removals = host.state.removals
        # Otherwise a continuous crawl would come to accept the longest streak of removals.
        if self.worker.hosts.planner:
            removals.passed_check_count = 0
        removals.live_count += 1
        removals.missing_streak = 0
        removals.is_site_unhealthy = False
        removals.needs_health_check = False
        removals.passed_health_check = False
        removals.removed_rows.clear()
        if removals.retained_count:
            removals.retained_count = 0
            self.worker.hosts.requeue_errors(host, "kept")

    async def _read_stored_links(self, stored_page: PageRow) -> list[str]:
        return await asyncio.to_thread(self.store.read_stored_links, stored_page.doc_id)


def _hash_body(fetch: Fetch) -> str:
    return xxh3_64_hexdigest(fetch.response.body) if fetch.response else ""


def _is_gone(fetch: Fetch, outcome: Outcome) -> bool:
    """Return whether ``outcome`` says that the URL has no page any more."""
    match outcome:
        case Responded(response):
            return response.status in _GONE_STATUSES
        case Redirected():
            return outcome.is_permanent and not outcome.returns_to_chain
        case Rejected(rule):
            was_sent = bool(fetch.lease.sent_at)
            return rule in ("robots", "noindex") or (was_sent and rule != "document")
    return False


def _has_moved(url: str, outcome: Outcome) -> bool:
    """Return whether ``url`` redirects to a URL that contains its path, as after a move to HTTPS.

    A front page never counts as moved, because its target might be a parked domain.
    """
    path = url.removeprefix(get_origin(url)).strip("/")
    if not (isinstance(outcome, Redirected) and path):
        return False
    target_path, _, query = outcome.target.removeprefix(get_origin(outcome.target)).partition("?")
    return f"/{path}" in (f"{target_path}?{query}" if "?" in path else target_path)
