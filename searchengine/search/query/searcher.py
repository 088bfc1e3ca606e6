"""The search service that the commands and HTTP handlers call, and its typed results.

`Searcher` plans a query, `_MatchCollector` collects and counts its hits, and `_iter_results` loads
and highlights those on the requested page.
"""

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any

from searchengine.errors import InvalidInputError
from searchengine.extract.directives import allows_snapshot, is_expired
from searchengine.search.analysis.terms import extract_terms
from searchengine.search.index.content import Content
from searchengine.search.index.fields import FACETS, get_file_type
from searchengine.search.query.clauses import (
    COUNT_AGGREGATION,
    Bool,
    Clause,
    Engine,
    Hit,
    IndexReader,
    MatchAll,
    OneOf,
    Phrase,
)
from searchengine.search.query.embedded import EmbeddedEngine
from searchengine.search.query.options import MAX_RESULTS, SearchOptions
from searchengine.search.query.parser import Site, parse_query
from searchengine.search.query.ranking import QueryPlan
from searchengine.search.query.snippets import HighlightedText, Highlighter
from searchengine.search.query.suggestions import correct_query, suggest_queries

_MAX_ALIASES = 100

# If fewer results have every word, partial matches are appended.
_MIN_COMPLETE_MATCHES = 10
# The total accounts for near duplicates among this many top hits.
_WINDOW_SIZE = 200
_MAX_WINDOW_SIZE = 10_000
_MAX_FACET_VALUES = 10
_FACET_AGGREGATIONS = {
    name: {"terms": {"field": name, "size": _MAX_FACET_VALUES, "shard_size": 1000}}
    for name in FACETS
}


@dataclass(frozen=True, slots=True)
class Result:
    """One matching page, with only the text that its robots directives allow to be shown."""

    id: int
    # The page's key in the index, which is the value for the option `similar`.
    key: int
    url: str
    # Other URLs that have the same body.
    aliases: list[str]
    title: HighlightedText
    snippet: HighlightedText
    score: float
    pagerank: float
    # The number of other URLs with this article: aliases and near duplicates.
    similar_count: int
    is_partial: bool
    missing_words: list[str]
    content: Content
    has_snapshot: bool

    @property
    def fetched_at(self) -> datetime:
        return datetime.fromtimestamp(self.content.fetch_time, UTC)

    @property
    def filetype(self) -> str:
        return get_file_type(self.content)

    def to_json(self) -> dict[str, object]:
        return {
            "id": self.id,
            "url": self.url,
            "aliases": self.aliases,
            "title": self.title.text,
            "title_highlights": self.title.spans,
            "snippet": self.snippet.text,
            "highlights": self.snippet.spans,
            "score": round(self.score, 4),
            "pagerank": round(self.pagerank, 4),
            "similar": self.similar_count,
            "copies": f"/api/search?similar={self.key}" if self.similar_count else None,
            "partial": self.is_partial,
            "missing": self.missing_words,
            "author": self.content.author or None,
            "published": self.content.published or None,
            "fetched": self.fetched_at.isoformat(timespec="seconds"),
            "language": self.content.language or None,
            "filetype": self.filetype,
            "charset": self.content.charset,
            "length": self.content.length,
            "snapshot": f"/snapshot/{self.id}" if self.has_snapshot else None,
        }


@dataclass(frozen=True, slots=True)
class Results:
    """One page of results, with the counts for the whole query."""

    query: str
    options: SearchOptions
    total: int
    is_exact: bool
    # This many of the `total` results have every word, and precede the partial matches.
    complete_count: int
    facets: dict[str, list[tuple[str, int]]]
    did_you_mean: str | None
    notes: list[str]
    elapsed_seconds: float
    results: list[Result]

    @property
    def page(self) -> int:
        return self.options.page

    @property
    def page_count(self) -> int:
        limit = self.options.limit
        return min(-(-self.total // limit), MAX_RESULTS // limit)

    @property
    def is_truncated(self) -> bool:
        """Return whether this is the last page that can be listed, although more results exist."""
        return self.page == self.page_count and self.total > self.page * self.options.limit

    @property
    def is_partial(self) -> bool:
        return self.total > 0 and not self.complete_count

    def to_json(self) -> dict[str, object]:
        return {
            "query": self.query,
            "total": self.total,
            "total_is_exact": self.is_exact,
            "complete": self.complete_count,
            "page": self.page,
            "pages": self.page_count,
            "partial": self.is_partial,
            "did_you_mean": self.did_you_mean,
            "notes": self.notes,
            "facets": {
                name: [{"value": value, "count": count} for value, count in counts]
                for name, counts in self.facets.items()
            },
            "took_ms": round(self.elapsed_seconds * 1000, 1),
            "results": [result.to_json() for result in self.results],
        }


class Searcher:
    """Searches the current state of an index, which need not exist until the first query.

    `source` is a data directory or an engine. This class is not thread-safe.
    """

    def __init__(self, source: Path | Engine) -> None:
        self._engine = EmbeddedEngine(source) if isinstance(source, Path) else source

    def count_pages(self) -> int:
        with self._engine.open_reader() as index:
            return index.count_pages()

    def suggest_queries(self, raw_query: str) -> list[str]:
        with self._engine.open_reader() as index:
            return suggest_queries(index, raw_query)

    def search(self, raw_query: str, **option_values: Any) -> Results:
        """Return one page of results for `raw_query`, with the given `SearchOptions` fields."""
        start_time = time.perf_counter()
        options = SearchOptions(**option_values)
        filters = options.build_filters()
        with self._engine.open_reader() as index:
            parsed = parse_query(raw_query, partial(_is_option, index))
            parsed.filters += filters
            parsed.sites[:0] = [Site.from_input(options.site)] if options.site else []
            plan = QueryPlan(parsed, index.dictionary)
            matches = _MatchCollector(index, options)
            if options.similar:
                matches.collect_cluster(_get_cluster_id(index, options.similar), parsed.filters)
            else:
                matches.collect_matches(plan)
            may_correct = options.page == 1 and not (options.similar or parsed.notes)
            return Results(
                query=parsed.text,
                options=options,
                total=matches.total,
                is_exact=matches.is_exact,
                complete_count=matches.complete_count,
                facets={
                    name: counts.most_common(_MAX_FACET_VALUES)
                    for name, counts in matches.facets.items()
                },
                results=list(_iter_results(index, matches, plan, options)),
                did_you_mean=correct_query(
                    index, plan, has_few_matches=matches.complete_count < _MIN_COMPLETE_MATCHES
                )
                if may_correct
                else None,
                notes=parsed.notes,
                elapsed_seconds=time.perf_counter() - start_time,
            )

    def close(self) -> None:
        self._engine.close()


def _is_option(index: IndexReader, previous_word: str, word: str) -> bool:
    """Return whether most pages with `previous_word` before `word` have `word` after a dash."""
    if not index.get_frequencies("options", [word]):
        return False
    phrase = Phrase("text", extract_terms(f"{previous_word} {word}"))
    with_dash = Bool(filters=[phrase, Phrase("options", [word])])
    return 2 * index.count_matches(with_dash) > index.count_matches(phrase)


def _get_cluster_id(index: IndexReader, doc_id: int) -> int:
    if page := index.get_pages([doc_id]).get(doc_id):
        return page.cluster_id
    raise InvalidInputError(
        f"document {doc_id} is not in the index; its page may have changed or been removed"
    )


def _iter_results(
    index: IndexReader, matches: _MatchCollector, plan: QueryPlan, options: SearchOptions
) -> Iterator[Result]:
    """Yield the results on the requested page, except those that were just removed or expired."""
    offset = (options.page - 1) * options.limit
    hits = matches.hits[offset : offset + options.limit]
    entries = index.get_pages([hit.id for hit in hits])
    url_counts = _count_cluster_urls(index, hits)
    snapshot_ids = index.get_snapshot_ids(entries)
    highlighter = Highlighter(plan)
    now = time.time()
    for position, hit in enumerate(hits, offset):
        if not (entry := entries.get(hit.id)):
            continue
        page = Content.from_bytes(entry.content)
        live_urls = [url for url in entry.urls if not is_expired(page.get_url_directives(url), now)]
        if not live_urls:
            continue
        # Among aliases, show one that matches the query's `site:`.
        on_site = (url for site in plan.parsed.sites for url in live_urls if site.contains_url(url))
        url = next(on_site, live_urls[0])
        expired_url_count = len(entry.urls) - len(live_urls)
        displayable = page.to_displayable()
        is_partial = position >= matches.complete_count
        yield Result(
            id=entry.id,
            key=hit.id,
            url=url,
            aliases=[alias for alias in live_urls if alias != url][:_MAX_ALIASES],
            title=highlighter.highlight_text(displayable.title),
            snippet=highlighter.build_snippet(displayable),
            score=hit.score,
            pagerank=entry.pagerank,
            similar_count=max(0, url_counts.get(hit.cluster_id, 1) - 1 - expired_url_count),
            is_partial=is_partial,
            missing_words=highlighter.find_missing_words(page, entry.anchors) if is_partial else [],
            content=displayable._replace(text=""),
            has_snapshot=hit.id in snapshot_ids and allows_snapshot(page.directives, now),
        )


class _MatchCollector:
    """Accumulates the matches of one search, far enough to fill the requested page."""

    def __init__(self, index: IndexReader, options: SearchOptions) -> None:
        self._index = index
        self._by_date = options.sort == "date"
        self._required_count = options.page * options.limit
        self._collapse = options.fold and not options.similar
        self.hits: list[Hit] = []
        # The first `complete_count` of the `total` matches have every word.
        self.total = self.complete_count = 0
        self.is_exact = True
        self.facets = {name: Counter[str]() for name in FACETS}

    def collect_matches(self, plan: QueryPlan) -> None:
        """Collect the complete matches of `plan`, and then partial matches if those are few."""
        # A descriptive query relies on ranking. An order by date has none, so it needs every word.
        require_all = self._by_date or not plan.is_descriptive
        is_exhausted = self._add_matches(
            plan.build_match_clause(require_all=require_all),
            plan.build_ranking_clause(require_all=require_all),
        )
        self.complete_count = self.total
        has_few_matches = is_exhausted and self.total < _MIN_COMPLETE_MATCHES
        if require_all and plan.allows_partial_match and has_few_matches:
            words = [keyword.word for keyword in plan.keywords]
            frequencies = self._index.get_frequencies("text_words", words)
            common_words = {word for word, count in frequencies.items() if count > _WINDOW_SIZE}
            self._add_matches(
                plan.build_match_clause(require_all=False, common_words=common_words),
                plan.build_ranking_clause(require_all=False, common_words=common_words),
            )

    def collect_cluster(self, cluster_id: int, filters: Sequence[Clause]) -> None:
        clause = Bool([MatchAll()], filters=[OneOf("family", [cluster_id]), *filters])
        self._add_matches(clause, clause)
        self.complete_count = self.total

    def _add_matches(self, match_clause: Clause, ranking_clause: Clause) -> bool:
        """Append the matches that are not collected yet, and return whether none remain.

        Both clauses match the same pages. `match_clause` is the faster one, and does not rank.
        """
        clause = match_clause if self._by_date else ranking_clause
        window_size = max(_WINDOW_SIZE, 2 * self._required_count)
        if not (hits := self._find_new_hits(clause, window_size)):
            return True
        is_exhausted = len(hits) < window_size
        count = self._count_facets(
            OneOf("id", [hit.id for hit in hits])
            if is_exhausted
            else Bool([match_clause], must_not=self._match_collected())
        )
        # The window for the total is fixed, so every page of results reports the same total.
        top_hits = hits[:_WINDOW_SIZE]
        self.total += count - len(top_hits) + len(self._collapse_duplicates(top_hits))
        self.is_exact &= count <= _WINDOW_SIZE or not self._collapse
        self.hits += self._collapse_duplicates(hits)
        while not is_exhausted and len(self.hits) <= self._required_count:
            # Near duplicates filled the window, so search again without their clusters.
            window_size = min(4 * window_size, _MAX_WINDOW_SIZE)
            hits = self._find_new_hits(clause, window_size)
            is_exhausted = len(hits) < window_size
            self.hits += self._collapse_duplicates(hits)
        if is_exhausted and len(self.hits) <= self._required_count:
            self.total = len(self.hits)
            self.is_exact = True
        return is_exhausted

    def _count_facets(self, clause: Clause) -> int:
        counts = self._index.aggregate_matches(clause, COUNT_AGGREGATION | _FACET_AGGREGATIONS)
        for name, counter in self.facets.items():
            counter.update({row["key"]: row["doc_count"] for row in counts[name]["buckets"]})
        return int(counts["pages"]["value"])

    def _match_collected(self) -> list[Clause]:
        """Return clauses for the collected hits, and for their clusters if those are collapsed."""
        if self._collapse and self.hits:
            return [OneOf("family", [hit.cluster_id for hit in self.hits])]
        return [OneOf("id", [hit.id for hit in self.hits])] if self.hits else []

    def _find_new_hits(self, clause: Clause, limit: int) -> list[Hit]:
        clause = Bool([clause], must_not=self._match_collected()) if self.hits else clause
        return self._index.find_top_hits(clause, limit, by_date=self._by_date)

    def _collapse_duplicates(self, hits: list[Hit]) -> list[Hit]:
        if not self._collapse:
            return hits
        best_hits: dict[int, Hit] = {}
        for hit in hits:
            best_hits.setdefault(hit.cluster_id, hit)
        return [*best_hits.values()]


def _count_cluster_urls(index: IndexReader, hits: Sequence[Hit]) -> dict[int, int]:
    """Return the number of URLs in the cluster of each of `hits`, keyed by cluster id."""
    if not hits:
        return {}
    cluster_ids = [*{hit.cluster_id for hit in hits}]
    aggregation = {
        "terms": {"field": "family", "size": len(cluster_ids)},
        "aggs": {"aliases": {"sum": {"field": "aliases"}}},
    }
    response = index.aggregate_matches(OneOf("family", cluster_ids), {"clusters": aggregation})
    return {
        int(bucket["key"]): bucket["doc_count"] + int(bucket["aliases"]["value"] or 0)
        for bucket in response["clusters"]["buckets"]
    }
