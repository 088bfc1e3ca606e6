"""Runs queries against the embedded tantivy index in DATA_DIR."""

import sqlite3
from collections.abc import Collection, Iterator, Mapping, Sequence
from compression import zstd
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import orjson
from tantivy import FieldType, Occur, Query

from searchengine.errors import Damaged, UserError
from searchengine.search.index import manifest
from searchengine.search.index.postings import open_inverted_index
from searchengine.search.index.state import IndexedPage, StateDatabase
from searchengine.search.query.clauses import (
    COUNT_AGGREGATION,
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
from searchengine.store.changelog import Cursor

_CORRUPTION_ERRORS = ValueError, sqlite3.DatabaseError, zstd.ZstdError


def _get_file_version(path: Path) -> tuple[int, int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns, status.st_size


class EmbeddedEngine:
    """An `Engine` whose readers see the latest commit of the current index generation."""

    def __init__(self, data_dir: Path) -> None:
        self._data_dir = data_dir
        self._reader: _GenerationReader | None = None
        self._manifest_version: object = None

    @contextmanager
    def open_reader(self) -> Iterator[_GenerationReader]:
        version = _get_file_version(manifest.get_manifest_path(self._data_dir))
        try:
            if not self._reader or self._manifest_version != version:
                self.close()
                self._reader = _GenerationReader(self._data_dir)
                self._manifest_version = version
            self._reader.refresh_view()
            yield self._reader
        except BaseException as error:
            # On a corrupt file tantivy raises ValueError, or a panic, whose class is not exported.
            if (
                not isinstance(error, _CORRUPTION_ERRORS)
                and type(error).__name__ != "PanicException"
            ):
                raise
            self.close()
            raise Damaged(f"cannot read the index: {error}; {manifest.REBUILD_HINT}") from error

    def close(self) -> None:
        if self._reader:
            self._reader.close()
        self._reader = None


class _GenerationReader:
    """An `IndexReader` for one generation, which may lack the fields of later releases."""

    def __init__(self, data_dir: Path) -> None:
        generation = manifest.load_manifest(data_dir)
        self.dictionary = generation.options.dictionary
        self._index = open_inverted_index(generation.directory)
        self._schema = self._index.schema
        self._searcher = self._index.searcher()
        self._meta_path = generation.directory / "terms" / "meta.json"
        self._fields = {
            field["name"] for field in orjson.loads(self._meta_path.read_bytes())["schema"]
        }
        self._commit_version: object = None
        self._state = StateDatabase(generation.directory)
        self._corpus = LocalCorpus(data_dir)
        # The inverted index has every change up to this cursor. Later removals are masked here.
        self._committed_cursor: Cursor = {}
        self._removed_ids: list[int] = []
        self._removed_query = Query.empty_query()
        # Queries for the removed and the expired pages, if there are any.
        self._exclusions: list[Query] = []

    def refresh_view(self) -> None:
        """Load the latest commit, and find the removed and expired pages that it still contains."""
        removed_ids: list[int] = []
        if self._corpus.has_removals:
            # The cursor is read first, so an empty queue proves that its changes are committed.
            cursor = self._state.cursor
            if not self._state.get_queued_pages(urgent=True, limit=1):
                self._committed_cursor = cursor
            removed_ids = self._corpus.get_ids_removed_after(self._committed_cursor)
        if removed_ids is not self._removed_ids:
            self._removed_ids = removed_ids
            self._removed_query = self._build_query(OneOf("id", removed_ids))
        if (version := _get_file_version(self._meta_path)) != self._commit_version:
            self._index.reload()
            self._searcher = self._index.searcher()
            self._commit_version = version
        self._exclusions = [self._removed_query] if removed_ids else []
        if "expires" in self._fields:
            expired_query = self._build_query(match_expired())
            if self._searcher.search(expired_query, 1, count=False).hits:
                self._exclusions.append(expired_query)

    def count_pages(self) -> int:
        return self.count_matches(MatchAll()) if self._exclusions else self._searcher.num_docs

    def find_top_hits(self, clause: Clause, limit: int, *, by_date: bool = False) -> list[Hit]:
        order: Any = (
            {"order_by_field": self._require_field("date")}
            if by_date
            else {"weight_by_field": "weight"}
        )
        hits = self._searcher.search(self._build_visible_query(clause), limit, False, **order).hits
        addresses = [address for _, address in hits]
        columns = (self._searcher.fast_field_values(name, addresses) for name in ("id", "family"))
        scores = [0.0 if by_date else score for score, _ in hits]
        return [*map(Hit._make, zip(*columns, scores, strict=True))]

    def count_matches(self, clause: Clause) -> int:
        return int(self.aggregate_matches(clause, COUNT_AGGREGATION)["pages"]["value"])

    def aggregate_matches(self, clause: Clause, aggregations: dict[str, Any]) -> dict[str, Any]:
        return self._searcher.aggregate(self._build_visible_query(clause), aggregations)

    def get_pages(self, ids: Sequence[int]) -> dict[int, IndexedPage]:
        return self._corpus.exclude_removed((page.id, page) for page in self._state.get_pages(ids))

    def get_snapshot_ids(self, pages: Mapping[int, IndexedPage]) -> set[int]:
        return self._corpus.get_snapshot_ids(pages.values())

    def find_terms(self, field: str, prefixes: Collection[str], limit: int) -> dict[str, int]:
        return {
            term: page_count
            for prefix in prefixes
            if field in self._fields
            for term, page_count in self._searcher.terms_with_prefix(field, prefix, limit=limit)
        }

    def get_frequencies(self, field: str, terms: Collection[str]) -> dict[str, int]:
        if field not in self._fields:
            return {}
        return {term: count for term in terms if (count := self._searcher.doc_freq(field, term))}

    def _build_visible_query(self, clause: Clause) -> Query:
        query = self._build_query(clause)
        for exclusion in self._exclusions:
            query = query.and_must_not_match(exclusion)
        return query

    def _require_field(self, field: str) -> str:
        if field not in self._fields:
            raise UserError(
                f"this index is too old for that filter or order: it has no field {field!r};"
                " run: searchengine index"
            )
        return field

    def _build_query(self, clause: Clause) -> Query:
        match clause:
            case Phrase(field, terms, boost, slop):
                if field not in self._fields:
                    return Query.empty_query()
                if len(terms) == 1:
                    query = Query.term_query(self._schema, field, terms[0], index_option="freq")
                else:
                    query = Query.phrase_query(self._schema, field, [*terms], slop)
                return query if boost == 1 else Query.boost_query(query, boost)
            case Bool(must, should, filters, must_not):
                groups = (Occur.Must, must), (Occur.Should, should), (Occur.MustNot, must_not)
                subqueries = [
                    (occur, self._build_query(child)) for occur, group in groups for child in group
                ]
                subqueries += (
                    (Occur.Must, Query.const_score_query(self._build_query(child), 0))
                    for child in filters
                )
                return Query.boolean_query(subqueries)
            case OneOf(field, values):
                return Query.term_set_query(self._schema, self._require_field(field), values)
            case Prefix(field, prefix):
                literal = "".join(f"\\x{{{ord(character):x}}}" for character in prefix)
                return Query.regex_query(self._schema, field, f"{literal}.*")
            case Fuzzy(field, term):
                return Query.fuzzy_term_query(self._schema, field, term)
            case Range(field, low, high):
                return Query.range_query(
                    self._schema,
                    self._require_field(field),
                    FieldType.Unsigned,
                    low,
                    high,
                    include_upper=False,
                )
            case MatchAll():
                return Query.const_score_query(Query.all_query(), 1)

    def close(self) -> None:
        self._state.close()
        self._corpus.close()
