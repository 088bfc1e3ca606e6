"""The part of a host's state by which its challenge pages are recognized."""

from dataclasses import dataclass, field
from typing import Any, Literal

from searchengine.extract.signatures import Signature

# Two responses of one template differ by an identifier, and by a few occurrences of their URLs.
_SIZE_TOLERANCE = 48
_URL_OCCURRENCE_COUNT = 3

# Not classified yet; being tested; or classified as the real content of its URLs, as probably a
# challenge page, or as certainly one.
Classification = Literal["", "testing", "ordinary", "suspected", "confirmed"]


@dataclass(slots=True)
class Observation:
    """The features of one response by which it is compared with its host's others."""

    url: str = ""
    status: int = 0
    # These two are cheap to compute, and select the responses that need a signature.
    title_hash: int = 0
    size: int = 0
    signature: Signature | None = None
    # Whether the corpus already holds this page, and whether it is too long to be a challenge.
    is_unchanged: bool = False
    is_distinct: bool = False
    # The URL's catalog row before this response, for a rollback.
    old_row: list[Any] = field(default_factory=list)
    # Whether the response is unlike the stored page, and that page's signature if it has one.
    is_replacement: bool = False
    old_signature: Signature | None = None

    def has_same_shape(self, other: Observation) -> bool:
        """Return whether ``other`` has the same status and title, and about the same size."""
        if self.title_hash != other.title_hash or self.status != other.status:
            return False
        tolerance = _SIZE_TOLERANCE + _URL_OCCURRENCE_COUNT * abs(len(self.url) - len(other.url))
        return abs(self.size - other.size) <= tolerance


@dataclass(slots=True)
class PageCluster:
    """The URLs of a host that returned nearly the same short page."""

    first: Observation
    classification: Classification = ""
    # The responses that were accepted since the cluster was last classified.
    members: list[Observation] = field(default_factory=list)
    # An earlier page of the host that is not in the cluster. It is the health-check URL.
    reference: Observation | None = None
    has_several_urls: bool = False
    has_varying_identifiers: bool = False
    # Whether it has replaced two different stored pages.
    replaces_pages: bool = False
    # During a test: the response whose URL is requested again, after a health check.
    tested: Observation | None = None
    needs_health_check: bool = False
    suspected_at: float = 0
    is_reported: bool = False

    def end_test(self, classification: Classification) -> None:
        self.classification = classification
        self.members = []
        self.tested = None
        self.needs_health_check = False


@dataclass(slots=True)
class ChallengeState:
    # The latest accepted responses that are in no cluster, oldest first.
    recent: list[Observation] = field(default_factory=list)
    clusters: list[PageCluster] = field(default_factory=list)
    # Tests that found no challenge, and consecutive 403 responses to URLs that are not stored.
    negative_test_count: int = 0
    forbidden_count: int = 0
    # Whether URLs have ended in the error queue with the cause "challenge".
    has_errors: bool = False

    @property
    def reference_url(self) -> str:
        """The URL of a page that the host served before its latest cluster, or an empty string."""
        urls = [cluster.reference.url for cluster in self.clusters if cluster.reference]
        return urls[-1] if urls else ""

    @property
    def health_check_url(self) -> str | None:
        """The URL to request before any other, if a cluster's test requires one."""
        for cluster in self.clusters:
            if cluster.needs_health_check and cluster.reference:
                return cluster.reference.url
        return None
