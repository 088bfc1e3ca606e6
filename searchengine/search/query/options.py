"""The options of a search other than its query, and their parsing from URL parameters."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from datetime import UTC, datetime, timedelta
from typing import Any

from searchengine.errors import InvalidInputError
from searchengine.search.query.clauses import Clause
from searchengine.search.query.parser import OPERATORS, build_after_filter, build_host_filter
from searchengine.system.key_map import KeyMap

MAX_LIMIT = 100
MAX_RESULTS = 1000
SORT_ORDERS = ("relevance", "date")
# The values of `within`, in days before today.
PERIOD_DAYS = {"day": 1, "week": 7, "month": 31, "year": 366}
_FILTER_BUILDERS = OPERATORS | {"site": build_host_filter}
_BOOLEANS = {"0": False, "false": False, "1": True, "true": True}


@dataclass(frozen=True, slots=True, kw_only=True)
class SearchOptions:
    """Paging, order and filters. The fields are named after the API's parameters."""

    page: int = 1
    limit: int = 10
    # Whether to collapse each cluster of near duplicates to its best match.
    fold: bool = True
    sort: str = "relevance"
    within: str = ""
    after: str = ""
    before: str = ""
    site: str = ""
    lang: str = ""
    filetype: str = ""
    # If not 0, list the cluster of the page with this key instead of searching.
    similar: int = 0

    def __post_init__(self) -> None:
        if not 1 <= self.limit <= MAX_LIMIT:
            raise InvalidInputError(f"limit must be from 1 to {MAX_LIMIT}, not {self.limit}")
        if not 1 <= self.page <= MAX_RESULTS // self.limit:
            raise InvalidInputError(
                f"page must be from 1 to {MAX_RESULTS // self.limit}, as only the first"
                f" {MAX_RESULTS:,} results are listed"
            )
        if self.sort not in SORT_ORDERS:
            raise InvalidInputError(f"sort must be {' or '.join(SORT_ORDERS)}")
        if self.within and self.within not in PERIOD_DAYS:
            raise InvalidInputError(f"within must be one of {', '.join(PERIOD_DAYS)}")
        if not 0 <= self.similar < 1 << 63:
            raise InvalidInputError("similar must be a document id")

    def build_filters(self) -> list[Clause]:
        values = PARAMETER_KEYS.encode(self)
        clauses = [build(values[name]) for name, build in _FILTER_BUILDERS.items() if values[name]]
        if self.within:
            first_day = datetime.now(UTC).date() - timedelta(PERIOD_DAYS[self.within])
            clauses.append(build_after_filter(first_day.isoformat()))
        return clauses


# The query parameters of the API and of the search page.
PARAMETER_KEYS = KeyMap(
    SearchOptions,
    page="page",
    limit="limit",
    fold="fold",
    sort="sort",
    within="within",
    after="after",
    before="before",
    site="site",
    lang="lang",
    filetype="filetype",
    similar="similar",
)
OPTION_TYPES: dict[str, type] = {
    key: type(default) for key, default in PARAMETER_KEYS.encode(SearchOptions()).items()
}


def parse_options(parameters: Iterable[tuple[str, str]]) -> dict[str, Any]:
    """Return the arguments of `Searcher.search` for URL `parameters`, ignoring empty ones."""
    options: dict[str, Any] = {}
    for name, text in parameters:
        if name not in OPTION_TYPES:
            raise InvalidInputError(
                f"{name[:50]!r} is not a parameter; use q, {', '.join(OPTION_TYPES)}"
            )
        if name in options:
            raise InvalidInputError(f"{name} is repeated")
        if value := text.encode(errors="replace").decode().strip():
            options[name] = _parse_value(name, value)
    return asdict(PARAMETER_KEYS.decode(options))


def _parse_value(name: str, text: str) -> object:
    value_type = OPTION_TYPES[name]
    try:
        return _BOOLEANS[text.lower()] if value_type is bool else value_type(text)
    except KeyError, ValueError:
        raise InvalidInputError(
            f"{name} must be {'0 or 1' if value_type is bool else 'an integer'}"
        ) from None
