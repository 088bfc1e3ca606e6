"""Engine-independent query clauses, and the interfaces of the engines that evaluate them."""

import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from searchengine.search.analysis.terms import Dictionary
from searchengine.search.index.state import IndexedPage

type Clause = Phrase | OneOf | Prefix | Fuzzy | Range | Bool | MatchAll

COUNT_AGGREGATION: dict[str, Any] = {"pages": {"value_count": {"field": "id"}}}


@dataclass(slots=True)
class Phrase:
    """Matches one term, or several in order, displaced by up to `slop` positions."""

    field: str
    terms: Sequence[str]
    boost: float = 1.0
    slop: int = 0


@dataclass(slots=True)
class OneOf:
    field: str
    values: Sequence[int | str]


@dataclass(slots=True)
class Prefix:
    field: str
    prefix: str


@dataclass(slots=True)
class Fuzzy:
    field: str
    # The maximum edit distance from this term is 1.
    term: str


@dataclass(slots=True)
class Range:
    """Matches values from `low`, inclusive, to `high`, exclusive."""

    field: str
    low: int
    high: int


@dataclass(slots=True)
class Bool:
    """A Boolean combination of clauses. `filters` are required, and do not affect the score.

    Without `must` or `filters`, at least one `should` clause has to match.
    """

    must: Sequence[Clause] = ()
    should: Sequence[Clause] = ()
    filters: Sequence[Clause] = ()
    must_not: Sequence[Clause] = ()


class MatchAll:
    """Matches every page, with a score of 1."""


def match_any(clauses: Iterable[Clause]) -> Clause:
    alternatives = [*clauses]
    return alternatives[0] if len(alternatives) == 1 else Bool(should=alternatives)


MATCH_NONE = Bool()


def match_expired() -> Clause:
    return Range("expires", 0, int(time.time()) + 1)


class Hit(NamedTuple):
    """A matching page. `id` is its key in the index: the document id, in the embedded index."""

    id: int
    cluster_id: int
    score: float


class IndexReader(Protocol):
    """Read access to an index for one request. No clause matches an expired page."""

    dictionary: Dictionary

    def count_pages(self) -> int: ...

    def find_top_hits(self, clause: Clause, limit: int, *, by_date: bool = False) -> list[Hit]: ...

    def count_matches(self, clause: Clause) -> int: ...

    def aggregate_matches(self, clause: Clause, aggregations: dict[str, Any]) -> dict[str, Any]:
        """Run `aggregations` on the matches of `clause`, in the JSON form of both engines."""

    def get_pages(self, ids: Sequence[int]) -> dict[int, IndexedPage]: ...

    def get_snapshot_ids(self, pages: Mapping[int, IndexedPage]) -> set[int]: ...

    def find_terms(self, field: str, prefixes: Collection[str], limit: int) -> dict[str, int]:
        """Return the page counts of the `limit` most frequent terms for each of `prefixes`.

        The counts may include deleted pages.
        """

    def get_frequencies(self, field: str, terms: Collection[str]) -> dict[str, int]:
        """Return the page count of each of `terms` in `field`, as `find_terms` counts it."""


class Engine(Protocol):
    def open_reader(self) -> AbstractContextManager[IndexReader]:
        """Return a context with a reader, in which any failure of the index raises UserError."""

    def close(self) -> None: ...
