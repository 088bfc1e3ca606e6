"""Handles sites that redirect every page to one URL, the *checkpoint*, which sets a cookie."""

from dataclasses import dataclass

from searchengine.crawl.fetch import Completion, Fetch, Outcome, Redirected, Responded
from searchengine.crawl.policies.chain import Policy
from searchengine.frontier.entry_extra import PageExtra
from searchengine.frontier.host_state import CheckpointState
from searchengine.frontier.worker.leases import FetchKind, Lease
from searchengine.frontier.worker.links import LinkBuffer

_MAX_REDIRECTED_URLS = 64


@dataclass(eq=False)
class CheckpointPolicy(Policy):
    """Requeues the pages that were redirected to a checkpoint, once its cookie has arrived.

    They would otherwise be lost, because the frontier fetches the checkpoint's URL only once.
    """

    _links: LinkBuffer

    def before_callback(self, fetch: Fetch, outcome: Outcome) -> Outcome:
        checkpoint = fetch.lease.host.state.checkpoint
        if checkpoint.url and isinstance(outcome, Responded):
            checkpoint.has_passed |= fetch.kind not in (FetchKind.ROBOTS, FetchKind.HEALTH_CHECK)
        return outcome

    async def before_commit(self, fetch: Fetch, completion: Completion) -> None:
        lease = fetch.lease
        redirect = completion.followed_redirect
        if not (redirect and redirect.is_temporary_within(lease.entry.host)):
            return
        if fetch.has_new_cookie and lease.host.state.checkpoint.redirect_target == lease.entry.url:
            self._requeue_redirected_urls(lease, redirect)
        elif not redirect.returns_to_chain and isinstance(redirect.extra, PageExtra):
            self._record_redirect(lease, redirect)

    def _requeue_redirected_urls(self, lease: Lease, redirect: Redirected) -> None:
        """Record the URL of ``lease`` as the checkpoint, and requeue the URLs that led to it."""
        state = lease.host.state
        for url, depth in state.checkpoint.redirected_urls.items():
            if not (url == redirect.target and redirect.returns_to_chain):
                entry = self._links.make_entry(url, depth, extra=PageExtra(is_repeat=True))
                self._links.requeue_entry(entry)
        state.checkpoint = CheckpointState(lease.entry.url)

    def _record_redirect(self, lease: Lease, redirect: Redirected) -> None:
        """Remember the URL of ``lease``, in case the target turns out to be a checkpoint."""
        entry = lease.entry
        checkpoint = lease.host.state.checkpoint
        if lease.page_extra.is_repeat and not checkpoint.has_passed:
            return
        if checkpoint.redirect_target != redirect.target:
            checkpoint.redirect_target = redirect.target
            checkpoint.redirected_urls = {}
        if len(checkpoint.redirected_urls) < _MAX_REDIRECTED_URLS:
            checkpoint.redirected_urls[entry.url] = entry.depth
        if redirect.target == checkpoint.url:
            target = self._links.make_entry(redirect.target, entry.depth, entry.key, redirect.extra)
            self._links.requeue_entry(target)
