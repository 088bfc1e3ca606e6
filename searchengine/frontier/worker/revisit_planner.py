"""Schedules the next visit of each URL that a continuous crawl finishes."""

import re
from dataclasses import dataclass, replace

from searchengine.frontier.contract import NextVisit, Queue
from searchengine.frontier.entry_extra import SitemapExtra, encode_extra
from searchengine.frontier.schedule import (
    FIRST_INTERVAL_FACTOR,
    HUB_RANK,
    MAX_INTERVAL_SECONDS,
    PAGE_RANK,
    RevisitPolicy,
    VisitHistory,
)
from searchengine.frontier.worker.leases import ChangeSummary, FetchKind, Lease
from searchengine.reasons import Reason, get_http_cause

# The shares of a host's request rate for revisits of hubs and of other pages. New URLs get the
# remainder. A *hub* is a page or feed on which new links appear.
_HUB_SHARE = 0.5
_PAGE_SHARE = 0.25
_MAX_HUB_DEPTH = 2
# A page is a hub if it is named like a section and has this many links, or has this many new links.
_MIN_SECTION_LINKS = 5
_MIN_NEW_LINKS = 10
# Any page becomes a hub when a revisit finds this many new links.
_PROMOTION_NEW_LINKS = 3
_ARTICLE_NAME = re.compile(r"\d|(?:[-_][^\W_]++){3}|(?:%[0-9A-F]{2}){18}")
# A URL that finished with one of these causes would do so again.
_FINAL_CAUSES = ("copy", "trap", "evicted", "ignored")
# The client errors that are a property of the URL. Any other, such as 403, may be temporary.
_PERMANENT_ERRORS = frozenset(map(get_http_cause, (400, 404, 405, 410, 414, 451)))
# A new link's first retries belong to its discovery, so the share of revisits does not delay them.
_UNTHROTTLED_RETRIES = 2
_TEMPORARY_RULES = ("robots", "noindex", "soft_404", "no_content", "removed")


@dataclass(frozen=True)
class RevisitPlanner:
    policy: RevisitPolicy

    @property
    def reopen_seconds(self) -> float:
        """The time after which a revisit tries a closed origin again."""
        return FIRST_INTERVAL_FACTOR * self.policy.min_interval

    def plan_next_visit(
        self, lease: Lease, queue: Queue, reason: Reason, now: float
    ) -> NextVisit | None:
        """Return the next visit of ``lease``, which ended in ``queue``, or None if it has none."""
        changes = lease.change_summary if queue == Queue.DONE else None
        extra = lease.page_extra
        is_one_off = lease.kind is FetchKind.REQUEST or extra.is_rescan or extra.is_batch
        if is_one_off or not (changes or _should_retry(lease, reason)):
            return None
        history = VisitHistory.from_json(lease.entry.history)
        self._update_revisit_rate(lease, history, -1)
        # A failed visit does not show how many subrequests the page needs.
        previous_count = 0 if changes else history.subrequest_count
        history.subrequest_count = max(lease.subrequest_count, previous_count)
        is_new_link = not (history.last_success_time or lease.stored_page)
        is_transient = _is_transient(queue, reason)
        if not history.last_success_time:
            history.is_seed = not lease.entry.depth
            history.is_hub = history.is_seed or bool(changes and _is_hub(lease, changes))
        elif (
            changes
            and not history.is_hub
            and changes.new_link_count >= (1 if changes.is_listing else _PROMOTION_NEW_LINKS)
        ):
            history.is_hub = True
            history.observed_seconds = history.change_count = 0
        if changes:
            if changes.validators:
                history.etag, history.last_modified = changes.validators
            seconds = self.policy.record_success(
                history, now, changed=changes.is_changed, new_link_count=changes.new_link_count
            )
        else:
            seconds = self.policy.record_failure(
                history,
                is_expected=not is_new_link or lease.is_fresh or is_transient,
                is_urgent=is_new_link and is_transient and not _is_retried_in_visit(reason),
            )
        slowdown = self._update_revisit_rate(lease, history, 1)
        if not (is_new_link and is_transient and history.failure_count <= _UNTHROTTLED_RETRIES):
            seconds = min(seconds * slowdown, max(seconds, 12 * MAX_INTERVAL_SECONDS))
        rank = HUB_RANK if history.is_hub else PAGE_RANK
        return NextVisit(seconds, rank, _encode_revisit_extra(lease, reason), history.to_json())

    def _update_revisit_rate(self, lease: Lease, history: VisitHistory, sign: int) -> float:
        """Add the URL's request rate to its host's, or subtract it if ``sign`` is -1.

        Returns the factor by which revisit intervals must grow to fit their share of the host.
        """
        state = lease.host.state
        rate = sign * (1 + history.subrequest_count) / history.interval if history.interval else 0
        if history.is_hub:
            state.revisits.hub_rate = max(0, state.revisits.hub_rate + rate)
            required_rate = state.revisits.hub_rate / _HUB_SHARE
        else:
            state.revisits.page_rate = max(0, state.revisits.page_rate + rate)
            required_rate = state.revisits.page_rate / _PAGE_SHARE
        return max(1, required_rate * (state.timing.delay + state.timing.latency))


def _should_retry(lease: Lease, reason: Reason) -> bool:
    if lease.entry.history or lease.stored_page or not lease.entry.depth:
        return True
    return (
        reason.rule in _TEMPORARY_RULES
        if reason.cause == "refused"
        else reason.cause not in _FINAL_CAUSES
    )


def _is_transient(queue: Queue, reason: Reason) -> bool:
    """Return whether a visit that found no page may find one a moment later."""
    if queue == Queue.ERROR:
        return reason.cause not in _PERMANENT_ERRORS
    return reason.rule == "no_content"


def _is_retried_in_visit(reason: Reason) -> bool:
    """Return whether the failure is a server or network error, which has had its retries."""
    return not reason.cause.startswith(("HTTP 4", "challenge", "refused"))


def _is_hub(lease: Lease, changes: ChangeSummary) -> bool:
    if changes.is_listing:
        return changes.is_feed
    if lease.entry.depth > _MAX_HUB_DEPTH:
        return False
    name = lease.entry.url.removeprefix(lease.origin).rstrip("/").rpartition("/")[2]
    is_section = not (lease.is_fresh or _ARTICLE_NAME.search(name))
    return changes.new_link_count >= _MIN_NEW_LINKS or (
        is_section and changes.link_count >= _MIN_SECTION_LINKS
    )


def _encode_revisit_extra(lease: Lease, reason: Reason) -> str:
    """Return the extra for the next visit, without what applied only to this one."""
    if isinstance(lease.extra, SitemapExtra):
        return encode_extra(replace(lease.extra, chain=None, is_repeat=False))
    extra = replace(
        lease.page_extra,
        chain=None,
        is_repeat=False,
        is_speculative=reason.cause == "wrong guess",
        # False, unlike None, keeps the page from being requeued for rendering a second time.
        must_render=None if lease.page_extra.must_render is None else False,
    )
    return encode_extra(extra)
