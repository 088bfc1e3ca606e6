"""Recognizes CAPTCHA and block pages: different URLs of a host that return one short page.

Placeholders, soft 404s and duplicates also do that, so a cluster of such URLs is a challenge
only on further evidence:

- it has a well-known marker;
- it replaces different stored pages, with a request id or on a site that is otherwise healthy;
- an earlier page of the host now returns it too;
- one of its URLs, requested again, returns another page or another request id.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from searchengine.frontier.challenge_state import (
    ChallengeState,
    Classification,
    Observation,
    PageCluster,
)
from searchengine.frontier.politeness import compute_streak_backoff
from searchengine.frontier.worker.hosts import LeasedHosts
from searchengine.frontier.worker.leases import Host, Lease
from searchengine.system.terminal import sanitize_line

logger = logging.getLogger(__name__)

_RECENT_COUNT = 4
_MAX_CLUSTERS = 4
# A cluster is tested at this size. A test costs two requests, so after some negative ones the
# larger size applies. That is also how often a run of 403s or redirects is tested again.
_TEST_SIZE = 3
_LARGE_TEST_SIZE = 16
_EAGER_TEST_COUNT = 4
# A cluster that stays unconfirmed for this long is stored after all.
_SUSPICION_SECONDS = 300
# A longer run of 403s on a healthy host is a restricted area, and slows the crawl no further.
_MAX_FORBIDDEN_BACKOFFS = 32
_MAX_FORBIDDEN_BACKOFF_SECONDS = 4

# The response is processed; its URL is requested again, as a test; or it is a failed try.
Decision = Literal["accept", "repeat", "challenge"]


@dataclass(eq=False)
class ChallengeClassifier:
    """Groups each host's similar responses into clusters, and classifies the clusters."""

    _hosts: LeasedHosts
    _now: Callable[[], float]

    def needs_signature(self, host: Host, observation: Observation) -> bool:
        """Return whether ``observation`` resembles a cluster or a recent response in shape."""
        state = host.state.challenges
        for cluster in state.clusters:
            if cluster.tested or observation.has_same_shape(cluster.first):
                return True
        return any(map(observation.has_same_shape, state.recent))

    def classify_response(
        self, lease: Lease, observation: Observation, *, is_last_try: bool
    ) -> Decision:
        """Record the ``observation`` of a page, and return the decision for its response."""
        host = lease.host
        state = host.state.challenges
        cluster = _find_cluster(state, observation)
        if state.clusters:
            self._finish_test(host, observation, cluster)
        if not cluster and observation.signature:
            cluster = _create_cluster(state, observation)
        decision: Decision = "accept"
        if cluster:
            decision = self._add_to_cluster(lease, cluster, observation, is_last_try)
            self._hosts.mark_dirty(host, save=cluster.classification != "ordinary")
        else:
            self._add_unclustered(lease, observation)
        if decision == "accept":
            self._count_forbidden(lease, observation)
        elif decision == "repeat":
            host.buffer.appendleft(lease)
        return decision

    def is_challenge(self, host: Host, observation: Observation) -> bool:
        """Return whether a response that is not to join a cluster is a challenge page."""
        cluster = _find_cluster(host.state.challenges, observation)
        return bool(cluster and cluster.classification == "confirmed")

    def classify_health_check(self, host: Host, observation: Observation | None) -> bool:
        """Record the ``observation`` of a health check, and return whether it is a challenge page.

        ``observation`` is None if the health check got no response that could be one.
        """
        state = host.state.challenges
        match = _find_cluster(state, observation) if observation else None
        is_healthy = bool(observation and observation.status == 200 and not match)
        for cluster in state.clusters:
            if cluster.needs_health_check and is_healthy and _replaces_with_content(cluster):
                self._mark_as_challenge(host, cluster, "suspected")
            cluster.needs_health_check = False
        if not (match and observation):
            return False
        if _has_joined(match, observation) and not _is_maintenance_page(match):
            match.has_several_urls = True
            self._mark_as_challenge(host, match, "confirmed")
        return match.classification == "confirmed"

    def record_rendered(self, host: Host, url: str) -> None:
        """Record that the response for ``url`` was only the shell of a rendered page."""
        state = host.state.challenges
        state.recent = [recent for recent in state.recent if recent.url != url]
        for cluster in state.clusters:
            if any(member.url == url for member in cluster.members):
                cluster.end_test("ordinary")

    def record_error(self, host: Host) -> None:
        """Record that a URL has used up its tries on challenge pages."""
        host.state.challenges.has_errors = True
        self._hosts.mark_dirty(host, save=True)

    def _add_unclustered(self, lease: Lease, observation: Observation) -> None:
        state = lease.host.state.challenges
        state.recent.append(observation)
        del state.recent[:-_RECENT_COUNT]
        if observation.status != 200 or not state.clusters:
            return
        if state.has_errors and lease.entry.retry_count:
            state.has_errors = False
            self._hosts.requeue_errors(lease.host, "challenge")
        for cluster in state.clusters[:]:
            if cluster.classification == "ordinary":
                cluster.members.clear()
            elif cluster.classification == "confirmed" and _is_generic(cluster):
                state.clusters.remove(cluster)  # The block is over.

    def _add_to_cluster(
        self, lease: Lease, cluster: PageCluster, observation: Observation, is_last_try: bool
    ) -> Decision:
        host = lease.host
        signature = observation.signature
        assert signature
        cluster.members = [member for member in cluster.members if member.url != observation.url]
        _add_evidence(cluster, observation)
        if signature.has_marker and cluster.has_several_urls:
            self._mark_as_challenge(host, cluster, "confirmed")
        elif (signature.has_prominent_marker and not cluster.classification) or (
            observation.is_replacement
            and cluster.replaces_pages
            and cluster.has_varying_identifiers
        ):
            self._mark_as_challenge(host, cluster, "suspected")
        if cluster.classification == "suspected":
            is_article = is_last_try and _may_be_article(lease, cluster, observation)
            if is_article or self._has_expired(cluster, observation):
                cluster.end_test("ordinary")
        if cluster.classification in ("suspected", "confirmed"):
            return "challenge"
        if cluster.classification == "ordinary" and observation.status == 200:
            if observation.is_replacement:
                cluster.members = [observation]
            return "accept"
        if self._start_test(host, cluster, observation):
            return "repeat"
        cluster.members.append(observation)
        return "accept"

    def _has_expired(self, cluster: PageCluster, observation: Observation) -> bool:
        """Return whether a suspicion is too old to keep a new page out of the corpus."""
        is_old = self._now() - cluster.suspected_at > _SUSPICION_SECONDS
        return is_old and cluster.has_several_urls and not observation.is_replacement

    def _start_test(self, host: Host, cluster: PageCluster, observation: Observation) -> bool:
        """Start a test if ``cluster`` is large enough, and return whether one was started."""
        state = host.state.challenges
        is_eager = not cluster.classification and state.negative_test_count < _EAGER_TEST_COUNT
        test_size = _TEST_SIZE if is_eager else _LARGE_TEST_SIZE
        replaces_first_pages = not cluster.classification and _replaces_with_content(cluster)
        if len(cluster.members) + 1 < test_size and not replaces_first_pages:
            return False
        assert observation.signature
        if not (cluster.reference or observation.signature.identifiers_hash) or cluster.tested:
            cluster.end_test("ordinary")
            return False
        cluster.classification = "testing"
        cluster.tested = observation
        cluster.needs_health_check = bool(cluster.reference)
        return True

    def _finish_test(self, host: Host, observation: Observation, match: PageCluster | None) -> None:
        """Classify the cluster whose test requested ``observation``, if there is one."""
        state = host.state.challenges
        for cluster in state.clusters:
            tested = cluster.tested
            if not (tested and tested.url == observation.url):
                continue
            if cluster is not match or _differ_in_identifiers(tested, observation):
                self._mark_as_challenge(host, cluster, "suspected")
            else:
                state.negative_test_count += 1
                cluster.end_test("ordinary")

    def _mark_as_challenge(
        self, host: Host, cluster: PageCluster, classification: Classification
    ) -> None:
        """Classify ``cluster`` as a challenge page, and have its members rolled back."""
        if cluster.has_several_urls and not cluster.is_reported:
            cluster.is_reported = True
            message = (
                f"{host.name} serves a CAPTCHA or block page, as at {cluster.first.url}. The host"
                " backs off, its URLs are requeued, and its stored pages stay current."
            )
            logger.warning("%s", sanitize_line(message))
        if cluster.classification in ("confirmed", classification):
            return
        for member in cluster.members:
            host.state.rollbacks.pending_rows.setdefault(member.url, member.old_row)
        cluster.end_test(classification)
        cluster.suspected_at = self._now()
        self._hosts.mark_dirty(host, save=True)

    def _count_forbidden(self, lease: Lease, observation: Observation) -> None:
        """Back off after consecutive 403s, by which some sites limit the request rate."""
        host = lease.host
        state = host.state.challenges
        if lease.stored_page:
            return  # It may be private now, or come from a cache that the limit does not cover.
        if observation.status != 403:
            state.forbidden_count = 0
            return
        state.forbidden_count += 1
        seconds = min(compute_streak_backoff(state.forbidden_count), _MAX_FORBIDDEN_BACKOFF_SECONDS)
        if seconds and state.forbidden_count <= _MAX_FORBIDDEN_BACKOFFS:
            reason = f"HTTP 403: {state.forbidden_count} consecutive pages were forbidden"
            self._hosts.back_off(host, host.state.timing.delay + seconds, reason)


def _find_cluster(state: ChallengeState, observation: Observation) -> PageCluster | None:
    if observation.signature:
        for cluster in state.clusters:
            if cluster.first.signature and cluster.first.signature.matches(observation.signature):
                return cluster
    return None


def _create_cluster(state: ChallengeState, observation: Observation) -> PageCluster | None:
    """Create a cluster for ``observation`` if a recent response matches it or it has a marker.

    Returns None otherwise. A recent response without a signature is included by its shape, since a
    needless rollback costs only one request.
    """
    signature = observation.signature
    assert signature
    members = []
    references = []
    for recent in state.recent:
        if recent.signature:
            is_alike = recent.signature.matches(signature)
        else:
            is_alike = recent.has_same_shape(observation) and not recent.is_distinct
        if not is_alike and recent.status == 200:
            references.append(recent)
        elif is_alike and not recent.is_unchanged and recent.url != observation.url:
            members.append(recent)
    members_with_signature = [member for member in members if member.signature]
    if not (members_with_signature or signature.has_prominent_marker):
        return None
    cluster = PageCluster(
        first=members_with_signature[0] if members_with_signature else observation,
        members=members,
        reference=references[-1] if references else None,
    )
    state.recent = [recent for recent in state.recent if recent not in members]
    if len(state.clusters) >= _MAX_CLUSTERS:
        state.clusters.remove(min(state.clusters, key=lambda old: old.suspected_at))
    state.clusters.append(cluster)
    return cluster


def _add_evidence(cluster: PageCluster, observation: Observation) -> None:
    cluster.has_several_urls |= observation.url != cluster.first.url
    cluster.has_varying_identifiers |= _differ_in_identifiers(cluster.first, observation)
    if observation.is_replacement and not cluster.replaces_pages:
        replacements = [member for member in cluster.members if member.is_replacement]
        cluster.replaces_pages = any(_had_other_page(other, observation) for other in replacements)


def _had_other_page(first: Observation, second: Observation) -> bool:
    """Return whether two responses replace stored pages that are unlike each other."""
    if (
        first.old_signature
        and second.old_signature
        and first.old_signature.matches(second.old_signature)
    ):
        return False
    return first.url != second.url


def _differ_in_identifiers(first: Observation, second: Observation) -> bool:
    assert first.signature and second.signature
    return first.signature.identifiers_hash != second.signature.identifiers_hash


def _has_joined(cluster: PageCluster, observation: Observation) -> bool:
    """Return whether a health-check URL that matches ``cluster`` used to return another page."""
    if cluster.classification == "suspected":
        return observation.url != cluster.first.url
    reference = cluster.reference
    return bool(
        reference and reference.url == observation.url and not reference.has_same_shape(observation)
    )


def _replaces_with_content(cluster: PageCluster) -> bool:
    """Return whether the cluster's page has status 200, and replaces different stored pages."""
    return cluster.replaces_pages and cluster.first.status == 200


def _is_maintenance_page(cluster: PageCluster) -> bool:
    """Return whether one constant page replaces a whole stored site.

    RemovalConfirmationPolicy handles that case.
    """
    return _replaces_with_content(cluster) and cluster.classification != "suspected"


def _is_generic(cluster: PageCluster) -> bool:
    """Return whether single URLs of a healthy host may return this response too, as a plain 403."""
    signature = cluster.first.signature
    return bool(signature and signature.status != 200 and not signature.has_marker)


def _may_be_article(lease: Lease, cluster: PageCluster, observation: Observation) -> bool:
    """Return whether a page with a marker may be about challenges, and not be one.

    It is then the constant page of one linked URL, on a host that serves other pages.
    """
    if cluster.has_several_urls or cluster.has_varying_identifiers or observation.is_replacement:
        return False
    return bool(lease.host.state.health.check_url) and not lease.chain
