"""Detects CAPTCHA and block pages among a crawl's responses, and has their URLs retried."""

from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

from xxhash import xxh32_intdigest

from searchengine.config.crawl import Config
from searchengine.crawl.fetch import (
    STORED_COPY,
    Completion,
    Failed,
    Fetch,
    HtmlContent,
    Outcome,
    Postponed,
    Redirected,
    Responded,
    SitemapParsed,
    TextContent,
    make_http_error,
)
from searchengine.crawl.policies.chain import Policy
from searchengine.crawl.policies.challenge_clusters import ChallengeClassifier
from searchengine.crawl.policies.removals import has_lasted
from searchengine.errors import Damaged
from searchengine.extract import challenge_markers
from searchengine.extract.isolated_scan import needs_isolated_scan
from searchengine.extract.sample import find_raw_title, has_not_found_title
from searchengine.extract.scan import ParserPanicError, panic_guard
from searchengine.extract.signatures import Signature, compute_signature, make_redirect_signature
from searchengine.fetch.redirects import resolve_location
from searchengine.frontier.challenge_state import Observation
from searchengine.frontier.contract import Queue
from searchengine.frontier.politeness import get_next_retry
from searchengine.frontier.worker.dispatcher import HealthCheck, Interception
from searchengine.frontier.worker.leases import FetchKind, Lease
from searchengine.reasons import ErrorKind, FetchError
from searchengine.store.async_store import AsyncStore
from searchengine.store.catalog import PageRow
from searchengine.store.records import compute_digest
from searchengine.urls.actions import is_sign_in

if TYPE_CHECKING:
    from scrapy.http import Response

_MAX_BODY_BYTES = 512 << 10
_TEMPORARY_REDIRECTS = (302, 303, 307)
_CHECKED_OUTCOMES = (Responded, Redirected, SitemapParsed, Failed)
_DIGITS = b"0123456789"


@dataclass(eq=False)
class ChallengePolicy(Policy):
    """Turns a challenge page into a failed try, which the failure policy treats like a 503."""

    _classifier: ChallengeClassifier
    _store: AsyncStore
    _config: Config
    _is_continuous: bool

    def before_request(self, lease: Lease) -> Interception:
        state = lease.host.state.challenges
        return HealthCheck(url) if state.clusters and (url := state.health_check_url) else None

    def after_response(self, fetch: Fetch, outcome: Outcome) -> Outcome:
        checked_outcome = self._check_response(fetch, outcome)
        fetch.is_response_rejected = checked_outcome is not outcome
        return checked_outcome

    def _check_response(self, fetch: Fetch, outcome: Outcome) -> Outcome:
        """Return ``outcome``, Failed for a challenge page, or Postponed for a test."""
        lease = fetch.lease
        response = fetch.response
        is_page = fetch.kind is FetchKind.PAGE and fetch.expects_page
        if not (response and (is_page or fetch.kind is FetchKind.SITEMAP)):
            return outcome
        if not isinstance(outcome, _CHECKED_OUTCOMES):
            return outcome
        if response.status in self._config.retry_statuses:
            return self._fail_as_challenge(fetch) if _is_marked_error(lease, response) else outcome
        observation = self._observe_response(
            fetch, outcome.response if isinstance(outcome, Responded) else response
        )
        if not observation:
            return outcome
        if fetch.is_speculative or not is_page:
            is_marked = observation.signature and observation.signature.has_prominent_marker
            is_challenge = (is_marked and not is_page) or self._classifier.is_challenge(
                lease.host, observation
            )
            return self._fail_as_challenge(fetch) if is_challenge else outcome
        retry = get_next_retry(lease.entry.retry_count, self._config.retry_times)
        is_last_try = not retry or (retry == "last" and self._is_continuous)
        decision = self._classifier.classify_response(lease, observation, is_last_try=is_last_try)
        if decision == "repeat":
            return Postponed()
        if decision == "challenge" and not self._is_confirmed_change(lease, observation):
            return self._fail_as_challenge(fetch)
        return outcome

    def after_health_check(self, fetch: Fetch, error: FetchError | None) -> FetchError | None:
        """Return a challenge error if the health check got a challenge page, or else ``error``."""
        lease = fetch.lease
        response = fetch.response
        observation = None
        if response and response.status not in self._config.retry_statuses:
            observation = self._observe_response(fetch, response)
        is_challenge = self._classifier.classify_health_check(lease.host, observation)
        return _make_error(response) if response and is_challenge else error

    def _fail_as_challenge(self, fetch: Fetch) -> Failed:
        assert fetch.response
        retry = get_next_retry(fetch.lease.entry.retry_count, self._config.retry_times)
        return Failed(_make_error(fetch.response), retry)

    def _observe_response(self, fetch: Fetch, response: Response) -> Observation | None:
        """Return the features of ``response``, or None if it cannot be a challenge page."""
        lease = fetch.lease
        status = response.status
        if status == 200 and isinstance(response, HtmlContent):
            observation = self._observe_page(fetch, response)
        elif lease.host.state.login.is_signed_in or fetch.is_speculative:
            return None  # An expired session or a speculative miss explains the status.
        elif status == 403:
            signature = _read_signature(response, lease.entry.url)
            observation = Observation(
                lease.entry.url, status, signature=signature or Signature(status)
            )
        elif status in _TEMPORARY_REDIRECTS and (
            signature := _compute_redirect_signature(lease, response)
        ):
            observation = Observation(lease.entry.url, status, signature=signature)
        else:
            return None
        if lease.stored_page and not observation.is_unchanged:
            observation.old_row = list(lease.stored_page)
            if observation.signature:
                self._compare_with_stored(observation, lease.stored_page)
        return observation

    def _observe_page(self, fetch: Fetch, response: Response) -> Observation:
        """Return the features of an HTML ``response`` that has status 200.

        A signature costs as much as the scan, so it is computed only if it is likely to matter.
        """
        lease = fetch.lease
        body = response.body
        title = find_raw_title(body)
        title_hash = xxh32_intdigest(title.translate(None, _DIGITS))
        observation = Observation(lease.entry.url, 200, title_hash, len(body))
        if STORED_COPY in response.flags or (
            lease.stored_page and lease.stored_page.digest == compute_digest(body)
        ):
            observation.is_unchanged = True
        elif (
            lease.stored_page
            or fetch.kind is not FetchKind.PAGE
            or self._classifier.needs_signature(lease.host, observation)
            or challenge_markers.may_have_marker(body, title)
        ) and not has_not_found_title(body):
            observation.signature = _read_signature(response, lease.entry.url)
            observation.is_distinct = not observation.signature
        return observation

    def _compare_with_stored(self, observation: Observation, stored_page: PageRow) -> None:
        """Set the ``old_signature`` and ``is_replacement`` of ``observation`` from ``stored_page``.

        It blocks, but few responses need it.
        """
        assert observation.signature
        with suppress(Damaged, ParserPanicError):
            body = self._store.read_body(stored_page)
            if body and _is_readable(body):
                observation.old_signature = compute_signature(body, "utf-8", stored_page.url)
        old_signature = observation.old_signature
        observation.is_replacement = not (
            old_signature and old_signature.matches(observation.signature)
        )

    def _is_confirmed_change(self, lease: Lease, observation: Observation) -> bool:
        """Return whether a stored page has been replaced for LOSS_CONFIRM_SECONDS."""
        if not lease.stored_page or (observation.signature and observation.signature.has_marker):
            return False
        return has_lasted(
            self._store.get_missing_since(lease.stored_page), self._config.removal_confirm_seconds
        )

    def after_post_processing(self, fetch: Fetch, outcome: Outcome) -> Outcome:
        if isinstance(outcome, Responded):
            self._classifier.record_rendered(fetch.lease.host, fetch.lease.entry.url)
        return outcome

    async def before_commit(self, fetch: Fetch, completion: Completion) -> None:
        """Record a URL that has used up its tries on challenge pages."""
        if completion.queue == Queue.ERROR and completion.reason.cause == "challenge":
            self._classifier.record_error(fetch.lease.host)
            if fetch.lease.stored_page:
                await self._store.record_first_unconfirmed_removal(fetch.lease.stored_page)


def _is_readable(body: bytes) -> bool:
    return len(body) <= _MAX_BODY_BYTES and not needs_isolated_scan(body)


def _read_signature(response: Response, url: str) -> Signature | None:
    if isinstance(response, TextContent) and _is_readable(response.body):
        with suppress(ParserPanicError), panic_guard:
            return compute_signature(response.body, response.encoding, url, response.status)
    return None


def _compute_redirect_signature(lease: Lease, response: Response) -> Signature | None:
    """Return the signature of a redirect, or None if it leads to a sign-in page or checkpoint."""
    url = lease.entry.url
    try:
        target = resolve_location(response.headers.get("Location") or b"", url)
    except FetchError:
        return None
    checkpoint = lease.host.state.checkpoint.url.partition("?")[0]
    if target == url or is_sign_in(target, url) or target.partition("?")[0] == checkpoint:
        return None
    return make_redirect_signature(url, response.status, target)


def _is_marked_error(lease: Lease, response: Response) -> bool:
    """Return whether ``response``, whose status is retried anyway, has a challenge marker."""
    if b"too many requests" in response.body.lower():
        return False  # That phrase is only the name of status 429.
    signature = _read_signature(response, lease.entry.url)
    return bool(signature and signature.has_marker)


def _make_error(response: Response) -> FetchError:
    return FetchError(
        ErrorKind.TRANSIENT,
        "challenge",
        f"HTTP {response.status}",
        retry_after_seconds=make_http_error(response).retry_after_seconds,
    )
