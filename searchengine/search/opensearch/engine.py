"""Runs queries against an index in OpenSearch."""

import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from math import log10
from pathlib import Path
from typing import Any, Self

from searchengine.search.index.manifest import get_index_root
from searchengine.search.index.state import IndexedPage
from searchengine.search.opensearch.connection import Connection
from searchengine.search.opensearch.writer import compute_document_key, decode_page, read_source_id
from searchengine.search.query.clauses import (
    Bool,
    Clause,
    Fuzzy,
    Hit,
    MatchAll,
    OneOf,
    Phrase,
    Prefix,
    Range,
    match_expired,
)
from searchengine.search.query.local_corpus import LocalCorpus

_METADATA_TTL_SECONDS = 10
_MAX_TERMS = 20_000
# The field "spellings" has the terms of both of these fields.
_SPELLING_FIELDS = ("spellings", "text_words")


class OpenSearchEngine:
    """An `Engine` for OpenSearch. It has no point-in-time view, so it is its own `IndexReader`."""

    def __init__(self, url: str, data_dir: Path) -> None:
        self._connection = Connection(url)
        self._corpus = LocalCorpus(data_dir)
        self._root = get_index_root(data_dir, is_opensearch=True)
        self.dictionary = ""
        self._metadata_expiry_time = 0.0

    @contextmanager
    def open_reader(self) -> Iterator[Self]:
        with self._connection.translate_errors():
            if time.monotonic() >= self._metadata_expiry_time:
                self.dictionary = self._connection.fetch_metadata()["dictionary"]
                self._metadata_expiry_time = time.monotonic() + _METADATA_TTL_SECONDS
            yield self

    def count_pages(self) -> int:
        return self.count_matches(MatchAll())

    def find_top_hits(self, clause: Clause, limit: int, *, by_date: bool = False) -> list[Hit]:
        query = _exclude_expired(clause)
        weighted = {
            "function_score": {
                "query": query,
                "field_value_factor": {"field": "weight", "modifier": "log2p"},
            }
        }
        body = {
            "query": query if by_date else weighted,
            "sort": [{"date": "desc"} if by_date else "_score", "id"],
            "size": limit,
            "stored_fields": "_none_",
            "docvalue_fields": ["family"],
            "track_total_hits": False,
        }
        # "log2p" is log10(2 + weight), while tantivy multiplies by log2(2 + weight).
        return [
            Hit(
                hit["sort"][1],
                hit["fields"]["family"][0],
                0 if by_date else hit["sort"][0] / log10(2),
            )
            for hit in self._connection.run_search(body)["hits"]["hits"]
        ]

    def count_matches(self, clause: Clause) -> int:
        body = {"query": _exclude_expired(clause), "size": 0, "track_total_hits": True}
        return int(self._connection.run_search(body)["hits"]["total"]["value"])

    def aggregate_matches(self, clause: Clause, aggregations: dict[str, Any]) -> dict[str, Any]:
        body = {"query": _exclude_expired(clause), "size": 0, "aggs": aggregations}
        return dict(self._connection.run_search(body)["aggregations"])

    def get_pages(self, ids: Sequence[int]) -> dict[int, IndexedPage]:
        body = {"query": _build_query(OneOf("id", ids)), "size": len(ids)}
        hits = self._connection.run_search(body)["hits"]["hits"] if ids else []
        return self._corpus.exclude_removed(
            (int(hit["_id"]), decode_page(hit["_source"]["page"])) for hit in hits
        )

    def get_snapshot_ids(self, pages: Mapping[int, IndexedPage]) -> set[int]:
        # Only the pages of this machine's corpus can have a snapshot here.
        compute_key = partial(compute_document_key, read_source_id(self._root))
        local_pages = [page for key, page in pages.items() if key == compute_key(page.id)]
        return set(map(compute_key, self._corpus.get_snapshot_ids(local_pages)))

    def find_terms(self, field: str, prefixes: Collection[str], limit: int) -> dict[str, int]:
        # Letters and digits need no escaping in a regular expression.
        prefixes = [*filter(str.isalnum, prefixes)]
        if not prefixes:
            return {}
        pattern = f"({'|'.join(prefixes)}).*"
        return self._count_spellings("regexp", pattern, min(limit * len(prefixes), _MAX_TERMS))

    def get_frequencies(self, field: str, terms: Collection[str]) -> dict[str, int]:
        if not terms:
            return {}
        if field in _SPELLING_FIELDS:
            return self._count_spellings("terms", [*terms], len(terms))
        filters = {term: _build_query(Phrase(field, [term])) for term in terms}
        aggregations = {"by_term": {"filters": {"filters": filters}}}
        buckets = self.aggregate_matches(OneOf(field, [*terms]), aggregations)["by_term"]["buckets"]
        return {
            term: bucket["doc_count"] for term, bucket in buckets.items() if bucket["doc_count"]
        }

    def _count_spellings(
        self, query_type: str, include: str | list[str], size: int
    ) -> dict[str, int]:
        """Return page counts for up to `size` terms matching `include`, a pattern or a list."""
        body = {
            "query": {query_type: {"spellings": include}},
            "size": 0,
            "aggs": {"words": {"terms": {"field": "spellings", "include": include, "size": size}}},
        }
        buckets = self._connection.run_search(body)["aggregations"]["words"]["buckets"]
        return {bucket["key"]: bucket["doc_count"] for bucket in buckets}

    def close(self) -> None:
        self._connection.client.close()
        self._corpus.close()


def _exclude_expired(clause: Clause) -> dict[str, Any]:
    """Return the query for `clause` without expired pages. Version 1 of the index has none."""
    return _build_query(Bool([clause], must_not=[match_expired()]))


def _build_query(clause: Clause) -> dict[str, Any]:
    match clause:
        case Phrase(field, [term], boost):
            return {"term": {field: {"value": term, "boost": boost}}}
        case Phrase(field, terms, boost, slop):
            return {
                "match_phrase": {field: {"query": " ".join(terms), "boost": boost, "slop": slop}}
            }
        case Bool(must, should, filters, must_not):
            groups = {"must": must, "should": should, "filter": filters, "must_not": must_not}
            if not (must or should or filters):
                return {"match_none": {}}
            return {
                "bool": {
                    name: [*map(_build_query, group)] for name, group in groups.items() if group
                }
            }
        case OneOf(field, values):
            return {"terms": {field: [*values]}}
        case Prefix(field, prefix):
            return {"prefix": {field: prefix}}
        case Fuzzy(field, term):
            return {"fuzzy": {field: {"value": term, "fuzziness": 1}}}
        case Range(field, low, high):
            return {"range": {field: {"gte": low, "lt": high}}}
        case MatchAll():
            return {"match_all": {}}
