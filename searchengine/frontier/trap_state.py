"""The part of a host's state by which its spider traps and ignorable parameters are recognized."""

from collections.abc import Iterable
from dataclasses import dataclass, field

MAX_PATTERNS = 64
_MAX_PARAMETER_SAMPLES = 200
_MIN_ISSUING_PAGES = 4
_FEW_VALUES = 16
_MAX_VALUES = 64
_DEPRIORITIZE_SCORE = 8
_DEPRIORITIZE_NEAR_DUPLICATES = 64
# Among skipped URLs, this one is fetched, and then one whenever their count has doubled.
_FIRST_SAMPLE = 8


def is_sampled(skipped_count: int) -> bool:
    """Return whether the URL at this position among the skipped ones is still fetched."""
    return skipped_count >= _FIRST_SAMPLE and skipped_count.bit_count() == 1


@dataclass(slots=True)
class PatternStats:
    """How much new content the URLs of one pattern have produced."""

    page_count: int = 0
    # Pages that had new content, or led to a page that had.
    useful_count: int = 0
    # Since the last useful page: a weighted count of the pages without new content, and the number
    # of those that a page of the same pattern linked to.
    duplicate_score: float = 0
    near_duplicate_count: int = 0
    # How many more consecutive pages must be new before comparisons are only sampled again.
    remaining_comparisons: int = 0
    # Pages whose links were searched for a parameter that they all carry.
    inspected_count: int = 0
    # URLs that were blocked as a trap, and the time of the first.
    blocked_count: int = 0
    blocked_at: float = 0
    # URLs that were skipped because the first ones were files, or feeds without new entries.
    skipped_count: int = 0
    # The parameters in which its URLs differ from their referrers. A final "#" marks a number.
    varying_parameters: list[str] = field(default_factory=list)

    @property
    def has_parameter_combinations(self) -> bool:
        """Whether its URLs vary in more than an id and a page number."""
        names = self.varying_parameters
        return len(names) > 2 or sum(not name.endswith("#") for name in names) > 1

    @property
    def has_duplicates(self) -> bool:
        return bool(self.duplicate_score or self.near_duplicate_count)

    @property
    def is_deprioritized(self) -> bool:
        return (
            self.duplicate_score >= _DEPRIORITIZE_SCORE
            or self.near_duplicate_count >= _DEPRIORITIZE_NEAR_DUPLICATES
        )


@dataclass(slots=True)
class ParameterStats:
    """The results of fetching pages under different values of one query parameter."""

    # The fingerprints of the pages that stayed the same, and the number that changed.
    unchanged_fingerprints: list[int] = field(default_factory=list)
    changed_count: int = 0
    sample_count: int = 0
    # The hashes of its latest values, and the number of pages that introduced a new one.
    value_hashes: list[int] = field(default_factory=list)
    issuing_page_count: int = 0
    # While it is ignored: the pages that have a skipped variant, and those that were sampled.
    skipped_count: int = 0
    test_count: int = 0
    # Whether a counterexample has shown that it changes a page.
    is_significant: bool = False

    @property
    def is_issued(self) -> bool:
        """Whether the host keeps generating new values, as it does for a session id."""
        return self.issuing_page_count >= _MIN_ISSUING_PAGES and not self.is_significant

    @property
    def has_few_values(self) -> bool:
        return len(self.value_hashes) <= _FEW_VALUES

    @property
    def required_unchanged_count(self) -> int:
        return 2 + 2 * self.changed_count

    @property
    def is_ignored(self) -> bool:
        return len(self.unchanged_fingerprints) >= self.required_unchanged_count and self.is_issued

    @property
    def is_decided(self) -> bool:
        return self.is_ignored or self.is_significant

    @property
    def is_under_test(self) -> bool:
        """Whether its pages are compared, which continues while it is or may become ignored."""
        unchanged_count = len(self.unchanged_fingerprints)
        if self.is_significant or self.changed_count > unchanged_count + 1:
            return False
        return (
            unchanged_count >= self.required_unchanged_count
            or self.sample_count <= _MAX_PARAMETER_SAMPLES
        )

    def add_values(self, hashes: Iterable[int]) -> bool:
        """Store the ``hashes`` of some values, and return whether any is new."""
        new_hashes = sorted(set(hashes).difference(self.value_hashes))
        self.value_hashes = (self.value_hashes + new_hashes)[-_MAX_VALUES:]
        return bool(new_hashes)


@dataclass(slots=True)
class TrapState:
    patterns: dict[str, PatternStats] = field(default_factory=dict)
    parameters: dict[str, ParameterStats] = field(default_factory=dict)
    # Parameters and patterns whose skipped URLs are still to be requeued.
    reinstated_parameters: list[str] = field(default_factory=list)
    reinstated_patterns: list[str] = field(default_factory=list)

    @property
    def ignored_parameters(self) -> list[str]:
        """The names of the query parameters that never change a page."""
        return [name for name, parameter in self.parameters.items() if parameter.is_ignored]

    def get_pattern_stats(self, pattern: str) -> PatternStats:
        """Return the statistics of ``pattern``. A new one may evict the one with fewest URLs."""
        if pattern not in self.patterns:
            if len(self.patterns) >= MAX_PATTERNS:
                url_counts = {
                    name: stats.page_count + stats.blocked_count
                    for name, stats in self.patterns.items()
                }
                del self.patterns[min(url_counts, key=url_counts.__getitem__)]
            self.patterns[pattern] = PatternStats()
        return self.patterns[pattern]
