"""Applies the outcome of a fetch to the policies, the counters, the store and the frontier."""

from dataclasses import dataclass, field, replace

from searchengine.config.crawl import Config
from searchengine.crawl.fetch import (
    STORED_COPY,
    SUBREQUEST,
    Cancelled,
    Completion,
    Failed,
    Fetch,
    Outcome,
    Redirected,
    Responded,
    RobotsParsed,
    get_queue,
    get_reason,
    make_http_error,
)
from searchengine.crawl.link_scheduler import LinkScheduler
from searchengine.crawl.policies.chain import PolicyChain
from searchengine.frontier.contract import Queue
from searchengine.frontier.entry_extra import encode_extra
from searchengine.frontier.worker.frontier import FrontierWorker
from searchengine.frontier.worker.leases import FetchKind, Lease
from searchengine.reasons import ErrorKind, FetchError, Reason
from searchengine.store.async_store import AsyncStore, PageWriteFactory
from searchengine.store.writer import WriteResult

_MAX_COUNTED_DEPTH = 30


@dataclass(eq=False)
class Recorder:
    """Takes each fetch through its stages, and calls the policy chain at each.

    The stages are ``record_download``, ``check_before_callback`` and ``record_completion``. The
    pipeline calls ``store_page`` before the last, so a page is durable before its URL is done.
    """

    _worker: FrontierWorker
    _store: AsyncStore
    _policies: PolicyChain
    _link_scheduler: LinkScheduler
    _config: Config
    _job_id: str
    # For each URL that had a stored page and is now with the spider: the result of its write.
    _write_results: dict[str, WriteResult | None] = field(default_factory=dict)
    # For each URL that is on a revisit: the name of that visit.
    _visit_names: dict[str, str] = field(default_factory=dict)

    def record_download(self, fetch: Fetch, outcome: Outcome) -> Outcome:
        """Record a download that has ended, free its slot, and return the policies' outcome."""
        if fetch.transfer:
            fetch.transfer.update_counters(self._worker.links.counters)
        if fetch.kind is FetchKind.ROBOTS:
            self._record_robots(fetch.lease, outcome)
        elif fetch.kind is FetchKind.HEALTH_CHECK:
            self._record_health_check(fetch, outcome)
        else:
            original_outcome = outcome
            outcome = self._policies.after_response(fetch, outcome)
            self._count_fetched_page(fetch, original_outcome)
        self._worker.frontier.mark_downloaded(fetch.lease)
        return outcome

    def _record_robots(self, lease: Lease, outcome: Outcome) -> None:
        failures = self._worker.failures
        match outcome:
            case RobotsParsed(rules):
                failures.record_robots(lease, rules)
            case Redirected(_, target, extra):
                self._worker.frontier.redirect_robots(lease, target, encode_extra(extra))
            case Cancelled():
                failures.end_robots_wait(lease)
            case Failed(error):
                failures.record_failure(lease, error)
            case _:
                cause, detail, *_ = get_reason(outcome)
                failures.record_failure(lease, FetchError(ErrorKind.TRANSIENT, cause, detail))

    def _record_health_check(self, fetch: Fetch, outcome: Outcome) -> None:
        error = outcome.error if isinstance(outcome, Failed) else None
        if fetch.response and fetch.response.status in self._config.retry_statuses:
            error = make_http_error(fetch.response)
        if not isinstance(outcome, Cancelled):
            self._policies.after_health_check(fetch, error)

    def _count_fetched_page(self, fetch: Fetch, outcome: Outcome) -> None:
        response = outcome.response if isinstance(outcome, Responded) else fetch.response
        if not response or response.status >= 300 or fetch.is_response_rejected:
            return
        # A page that is replayed from the corpus after a crash was counted before that.
        is_replay = not fetch.transfer and STORED_COPY in response.flags
        if not (is_replay or SUBREQUEST in fetch.request.meta):
            counters = self._worker.links.counters
            counters["fetched"] += 1
            counters[f"depth/{min(fetch.lease.entry.depth, _MAX_COUNTED_DEPTH)}"] += 1

    def check_before_callback(self, fetch: Fetch, outcome: Outcome) -> Outcome:
        """Return the outcome that the spider is to get, which a policy may have replaced."""
        lease = fetch.lease
        outcome = self._policies.before_callback(fetch, outcome)
        if lease.stored_page and isinstance(outcome, Responded):
            self._write_results[lease.entry.url] = None
        if lease.entry.history or lease.page_extra.must_render is not None:
            self._visit_names[lease.entry.url] = lease.get_visit_name(self._job_id)
        return outcome

    async def store_page(self, url: str, make_write: PageWriteFactory) -> WriteResult | None:
        """Write the page at ``url`` durably. Returns None if the store has failed."""
        visit_name = self._visit_names.get(url)
        write_result = await self._store.write_page(
            (lambda: replace(make_write(), job=visit_name)) if visit_name else make_write
        )
        if url in self._write_results:
            # It is counted later, since a policy may undo the write.
            self._write_results[url] = write_result
        elif write_result:
            self._worker.links.counters["pages/" + write_result.outcome] += 1
        return write_result

    async def record_completion(self, fetch: Fetch, outcome: Outcome) -> Queue | None:
        """Schedule what the fetch leads to, and finish its lease.

        Returns the URL's new queue, or None if the lease is kept for a retry.
        """
        lease = fetch.lease
        completion = Completion(outcome, get_queue(outcome), get_reason(outcome))
        self._visit_names.pop(lease.entry.url, None)
        if output := fetch.spider_output:
            self._worker.failures.charge_cpu_time(lease.host, output.cpu_seconds)
            completion.page = output.page
            if completion.reason.cause == "fetched":
                completion.reason = Reason(output.item.result or "dropped")
        if lease.stored_page:
            await self._record_revisit(fetch, completion)
        if (
            self._store.failure
            and not (fetch.is_stored or completion.is_overridden)
            and completion.queue is not None
        ):
            completion.override_result(Queue.WAITING, Reason())
        if completion.is_accepted:
            self._policies.before_links(fetch, completion)
            await self._link_scheduler.schedule_links(fetch, completion)
        await self._policies.before_commit(fetch, completion)
        self._worker.frontier.finish_lease(lease, completion.queue, completion.reason)
        fetch.unregister_request()
        return completion.queue

    async def _record_revisit(self, fetch: Fetch, completion: Completion) -> None:
        """Let the policies review the fetch of a stored page, and count the write if it stands."""
        completion.write_result = self._write_results.pop(fetch.lease.entry.url, None)
        await self._policies.after_revisit(fetch, completion)
        if completion.is_overridden:
            # The stored page stays current, but the redirect's target is still worth fetching.
            if completion.queue == Queue.ERROR and isinstance(completion.outcome, Redirected):
                self._link_scheduler.add_redirect_target(fetch, completion, completion.outcome)
        elif result := completion.removal_result or completion.write_result:
            counters = self._worker.links.counters
            counters["pages/" + result.outcome] += 1
            counters["changed"] += bool(result.replaced_id and result.outcome == "stored")
