"""The interface of a policy, and the chain that calls the policies in order."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from searchengine.crawl.fetch import Completion, Fetch, Outcome
from searchengine.extract.page import ParsedPage
from searchengine.frontier.worker.dispatcher import Interception
from searchengine.frontier.worker.leases import Host, Lease
from searchengine.reasons import FetchError


class Policy:
    """A rule for handling URLs, based on what it has learned about their host.

    A subclass overrides the hooks that it needs. They are listed in the order of a fetch.
    """

    def before_request(self, lease: Lease) -> Interception:
        """Return None to let a scheduled URL be sent. Otherwise later policies are not asked."""
        return None

    def after_response(self, fetch: Fetch, outcome: Outcome) -> Outcome:
        """Return ``outcome`` or a replacement, before the host may send its next request.

        It is called for failed downloads too, but not for robots.txt or health checks.
        """
        return outcome

    def after_health_check(self, fetch: Fetch, error: FetchError | None) -> FetchError | None:
        """Return the ``error`` of a health check, or a replacement. None means that it passed."""
        return error

    def after_post_processing(self, fetch: Fetch, outcome: Outcome) -> Outcome:
        """Return ``outcome`` or a replacement, if rendering gave a new response or a failure."""
        return outcome

    def before_callback(self, fetch: Fetch, outcome: Outcome) -> Outcome:
        """Return ``outcome``, or a replacement that keeps the response from the spider."""
        return outcome

    async def after_revisit(self, fetch: Fetch, completion: Completion) -> None:
        """Review the result for a URL that had a stored page. It may override ``completion``."""

    def before_links(self, fetch: Fetch, completion: Completion) -> None:
        """Learn from an accepted result. Clearing ``completion.page`` discards its links."""

    def filter_links(self, lease: Lease, page: ParsedPage) -> ParsedPage:
        """Return ``page`` without the links that this policy has scheduled or dropped itself."""
        return page

    def normalize_url(self, host: Host, url: str) -> str:
        """Return the URL under which the frontier is to know ``url``, if it is on ``host``."""
        return url

    async def before_commit(self, fetch: Fetch, completion: Completion) -> None:
        """Do any last work while the lease is open. It is called for every fetch."""

    def after_poll(self, counters: Counter[str]) -> None:
        """Receive the job's ``counters``, about once a second."""


class PolicyChain(Policy):
    """Calls each hook on the policies that override it, in the order in which they were added."""

    def __init__(self) -> None:
        self._policies_by_hook: dict[str, list[Policy]] = defaultdict(list)

    def add_policies(self, policies: Iterable[Policy]) -> None:
        for policy in policies:
            for name, default in vars(Policy).items():
                if callable(default) and getattr(type(policy), name) is not default:
                    self._policies_by_hook[name].append(policy)

    def before_request(self, lease: Lease) -> Interception:
        for policy in self._policies_by_hook["before_request"]:
            if interception := policy.before_request(lease):
                return interception
        return None

    def after_response(self, fetch: Fetch, outcome: Outcome) -> Outcome:
        for policy in self._policies_by_hook["after_response"]:
            outcome = policy.after_response(fetch, outcome)
        return outcome

    def after_health_check(self, fetch: Fetch, error: FetchError | None) -> FetchError | None:
        for policy in self._policies_by_hook["after_health_check"]:
            error = policy.after_health_check(fetch, error)
        return error

    def after_post_processing(self, fetch: Fetch, outcome: Outcome) -> Outcome:
        for policy in self._policies_by_hook["after_post_processing"]:
            outcome = policy.after_post_processing(fetch, outcome)
        return outcome

    def before_callback(self, fetch: Fetch, outcome: Outcome) -> Outcome:
        for policy in self._policies_by_hook["before_callback"]:
            outcome = policy.before_callback(fetch, outcome)
        return outcome

    async def after_revisit(self, fetch: Fetch, completion: Completion) -> None:
        for policy in self._policies_by_hook["after_revisit"]:
            await policy.after_revisit(fetch, completion)

    def before_links(self, fetch: Fetch, completion: Completion) -> None:
        for policy in self._policies_by_hook["before_links"]:
            policy.before_links(fetch, completion)

    def filter_links(self, lease: Lease, page: ParsedPage) -> ParsedPage:
        for policy in self._policies_by_hook["filter_links"]:
            page = policy.filter_links(lease, page)
        return page

    def normalize_url(self, host: Host, url: str) -> str:
        for policy in self._policies_by_hook["normalize_url"]:
            url = policy.normalize_url(host, url)
        return url

    async def before_commit(self, fetch: Fetch, completion: Completion) -> None:
        for policy in self._policies_by_hook["before_commit"]:
            await policy.before_commit(fetch, completion)

    def after_poll(self, counters: Counter[str]) -> None:
        for policy in self._policies_by_hook["after_poll"]:
            policy.after_poll(counters)
