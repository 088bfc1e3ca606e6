"""Retries failed URLs, and checks the health of a host whose URLs keep failing."""

from dataclasses import dataclass

from searchengine.config.crawl import Config
from searchengine.crawl.fetch import (
    Completion,
    Failed,
    Fetch,
    Outcome,
    Postponed,
    Rejected,
    make_http_error,
)
from searchengine.crawl.policies.chain import Policy
from searchengine.frontier.worker.dispatcher import HealthCheck, Interception
from searchengine.frontier.worker.failures import FailureTracker
from searchengine.frontier.worker.leases import FetchKind, Lease
from searchengine.reasons import FetchError


@dataclass(eq=False)
class FailurePolicy(Policy):
    """Reports each download to the ``FailureTracker``, which keeps ``HostState.health``."""

    _tracker: FailureTracker
    _config: Config

    def before_request(self, lease: Lease) -> Interception:
        return HealthCheck(url) if (url := self._tracker.get_health_check_url(lease)) else None

    def after_response(self, fetch: Fetch, outcome: Outcome) -> Outcome:
        """Return Postponed if the URL is to be retried, and otherwise ``outcome``.

        The host's health follows the status that it sent, whatever the middlewares made of that.
        """
        response = fetch.response
        transfer = fetch.transfer
        is_retried = False
        if isinstance(outcome, Failed):
            is_retried = self._tracker.record_failure(
                fetch.lease, outcome.error, retry=outcome.retry
            )
        elif (
            response
            and response.status in self._config.retry_statuses
            and not fetch.is_speculative_miss
        ):
            is_retried = self._tracker.record_failure(fetch.lease, make_http_error(response))
        elif transfer and (response or isinstance(outcome, Rejected)):
            address = "" if transfer.proxy else transfer.peer_address
            self._tracker.record_success(fetch.lease, address)
        return Postponed() if is_retried else outcome

    def after_health_check(self, fetch: Fetch, error: FetchError | None) -> FetchError | None:
        self._tracker.record_health_check(fetch.lease, error)
        return error

    def after_post_processing(self, fetch: Fetch, outcome: Outcome) -> Outcome:
        return self.after_response(fetch, outcome) if isinstance(outcome, Failed) else outcome

    def before_links(self, fetch: Fetch, completion: Completion) -> None:
        lease = fetch.lease
        if (
            fetch.is_stored
            and lease.sent_at
            and lease.kind is FetchKind.PAGE
            and not lease.exact_url
        ):
            self._tracker.record_page(lease)
