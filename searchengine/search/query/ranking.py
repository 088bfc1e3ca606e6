"""Translates a parsed query into clauses that select and score pages."""

from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from itertools import accumulate, islice, pairwise
from typing import NamedTuple

from searchengine.search.analysis.terms import (
    BREAK_TOKEN,
    CJK_RUN,
    WORD_OR_CJK_RUN,
    Dictionary,
    compute_heading_key,
    compute_word_set_key,
    extract_terms,
    load_stop_words,
    remove_breaks,
    replace_symbols,
    segment_chinese,
    stem_words,
)
from searchengine.search.query.clauses import MATCH_NONE, Bool, Clause, MatchAll, Phrase, match_any
from searchengine.search.query.parser import ParsedQuery, QueryPart

# BM25 weights. "text" includes the title, headings and highlighted text, so theirs are additional.
_FIELD_WEIGHTS = {"text": 1.0, "title": 0.6, "headings": 0.6, "anchors": 0.2, "marked": 0.2}
# A Chinese word scores a second time where the page was segmented into the same word. Other words
# have only a stem, which therefore counts double.
_SEGMENTED_WEIGHTS = {"text_words": 1.0, "title_words": 0.6}
_STEM_WEIGHT = 2.0
# In a descriptive query, characters and bigrams compensate for different segmentation or wording.
_NGRAM_WEIGHTS = {"text": 0.5, "title": 0.3}
# The boost for the whole query as a phrase.
_IN_ORDER_WEIGHTS = {"text": 0.5, "title": 1.0, "headings": 1.0, "anchors": 0.3}
_MAX_IN_ORDER_TERMS = 24
# The boosts for a title or heading that has exactly the query's words: in order, and in any order.
_HEADING_KEY_WEIGHT = 3.0
_WORD_SET_WEIGHT = 4.5
# The boost for two adjacent query words within `_SLOP` terms on the page, in either order.
_PROXIMITY_WEIGHTS = {"text": 0.8, "headings": 0.6}
_SLOP = 3
_MAX_PROXIMITY_PAIRS = 6
# A page must have all of up to this many words. A longer query, or a question, is descriptive.
_MAX_KEYWORDS = 4
_MAX_WORDS = 32
_MAX_PHRASE_VARIANTS = 16
_QUESTION_MARKERS = (
    "?",
    "什么",
    "谁",
    "哪",
    "多少",
    "怎么",
    "怎样",
    "如何",
    "为何",
    "何时",
    "何处",
    "吗",
)


class Keyword(NamedTuple):
    """A query word with its index terms: a stem, or the characters of a Chinese word."""

    word: str
    terms: list[str]
    weight: float


class QueryPlan:
    """The analyzed words of a query. Stop words are dropped, unless it has no other words."""

    def __init__(self, parsed: ParsedQuery, dictionary: Dictionary) -> None:
        self.parsed = parsed
        self._dictionary = dictionary
        self.text = " ".join(part.text for part in parsed.included)
        self.phrases = [
            part for part in parsed.included if part.is_phrase and extract_terms(part.text)
        ]
        words = [(word, part) for part in parsed.included for word in self._split_words(part.text)]
        has_content_word = any(word not in load_stop_words() for word, _ in words)
        stop_words = load_stop_words() if has_content_word else frozenset()
        self._all_keywords = _build_keywords(word for word, _ in words if word not in stop_words)
        # The keywords outside phrases.
        self.keywords = _build_keywords(
            word for word, part in words if word not in stop_words and not part.is_phrase
        )
        self.is_descriptive = len(self.keywords) > _MAX_KEYWORDS or (
            not self.phrases and any(marker in self.text for marker in _QUESTION_MARKERS)
        )
        # Whether a page can match some of the query and not all of it.
        self.allows_partial_match = len(self.keywords) + bool(self.phrases) > 1
        self._chinese_words = [
            keyword.word for keyword in self._all_keywords if CJK_RUN.match(keyword.word)
        ]
        runs = "".join(
            " " if word in stop_words else word for word in segment_chinese(self.text, dictionary)
        ).split()
        bigrams = (first + second for run in runs for first, second in pairwise(run))
        self._bigrams = _take_distinct(pair for pair in bigrams if pair not in self._chinese_words)
        self._filters = [*parsed.filters, *map(self._build_phrase_filter, self.phrases)]
        self._exclusions = [*parsed.negated_filters, *map(self._build_exclusion, parsed.excluded)]

    def _split_words(self, text: str) -> list[str]:
        return [
            word
            for run in WORD_OR_CJK_RUN.findall(replace_symbols(text))
            for word in segment_chinese(run, self._dictionary) or [run]
        ]

    def build_match_clause(self, *, require_all: bool, common_words: Container[str] = ()) -> Clause:
        """Return a faster clause that matches the same pages as `build_ranking_clause`."""
        clauses = [
            Phrase("text_words", [word]) if word in common_words else _match_text_or_anchors(terms)
            for word, terms, _ in self.keywords
        ]
        if self.is_descriptive and not require_all:
            clauses += [Phrase("text", [*bigram]) for bigram in self._bigrams]
        return self._combine_clauses(clauses, [], require_all)

    def build_ranking_clause(
        self, *, require_all: bool, common_words: Container[str] = ()
    ) -> Clause:
        """Return a clause that scores the pages with all keywords, or any without `require_all`.

        The Chinese `common_words` match only as segmented words, which is much faster than as
        phrases of characters.
        """
        clauses = [
            match_any(
                _build_weighted_phrases([word], _SEGMENTED_WEIGHTS)
                if word in common_words
                else _build_weighted_phrases(terms, _FIELD_WEIGHTS, weight)
            )
            for word, terms, weight in self.keywords
        ]
        if self.is_descriptive and not require_all:
            for bigram in self._bigrams:
                clauses += _build_weighted_phrases([*bigram], _NGRAM_WEIGHTS)
        return self._combine_clauses(clauses, [*self._iter_boosts()], require_all)

    def _combine_clauses(
        self, word_clauses: list[Clause], boosts: list[Clause], require_all: bool
    ) -> Clause:
        if not (word_clauses or self._filters or self._exclusions):
            return MATCH_NONE
        if self.phrases and not (require_all and word_clauses):
            # The phrases are filters, so a page needs none of the other words.
            return Bool([], [*word_clauses, *boosts], self._filters, self._exclusions)
        if word_clauses and not require_all:
            word_clauses = [match_any(word_clauses)]
        return Bool(word_clauses or [MatchAll()], boosts, self._filters, self._exclusions)

    def _iter_boosts(self) -> Iterator[Clause]:
        """Yield the optional clauses that raise the score of a page that already matches."""
        for keyword in self._all_keywords:
            if keyword not in self.keywords:
                yield from _build_weighted_phrases(keyword.terms, _FIELD_WEIGHTS, keyword.weight)
        for word in self._chinese_words:
            yield from _build_weighted_phrases([word], _SEGMENTED_WEIGHTS)
        if self.is_descriptive:
            for character in _take_distinct("".join(self._chinese_words)):
                yield from _build_weighted_phrases([character], _NGRAM_WEIGHTS)
        pairs = pairwise(
            terms for word, terms, _ in self._all_keywords if word not in load_stop_words()
        )
        for first, second in islice(pairs, _MAX_PROXIMITY_PAIRS):
            slop = _SLOP + len(first) + len(second) - 1
            yield from _build_weighted_phrases(first + second, _PROXIMITY_WEIGHTS, slop=slop)
        if self._all_keywords and (terms := extract_terms(self.text)):
            scale = len(terms) ** 0.5
            yield Phrase("names", [compute_heading_key(self.text)], _HEADING_KEY_WEIGHT * scale)
            yield Phrase("bags", [compute_word_set_key(self.text)], _WORD_SET_WEIGHT * scale)
            if 1 < len(terms) <= _MAX_IN_ORDER_TERMS and terms != self._all_keywords[0].terms:
                yield from _build_weighted_phrases(terms, _IN_ORDER_WEIGHTS)

    def _build_phrase_filter(self, part: QueryPart) -> Clause:
        return match_any(
            Phrase("title", terms) if part.field == "title" else _match_text_or_anchors(terms)
            for terms in self._list_phrase_variants(part.text)
        )

    def _build_exclusion(self, part: QueryPart) -> Clause:
        variants = (
            self._list_phrase_variants(part.text) if part.is_phrase else [extract_terms(part.text)]
        )
        return match_any(Phrase(part.field, terms) for terms in variants if terms)

    def _list_phrase_variants(self, phrase: str) -> Sequence[Sequence[str]]:
        """Return term sequences for `phrase` that differ in the punctuation between Chinese words.

        The punctuation is as typed, absent, also at each space, or toggled at one word boundary.
        """
        terms = remove_breaks(extract_terms(phrase))
        words = [extract_terms(word) for word in self._split_words(phrase)]
        boundaries = [
            end
            for end, (left, right) in zip(
                accumulate(map(len, words)), pairwise(words), strict=False
            )
            if left and right and CJK_RUN.match(left[-1]) and CJK_RUN.match(right[0])
        ]
        breaks = _find_break_positions(phrase)
        break_sets = [
            breaks,
            set(),
            _find_break_positions(phrase.replace(" ", ",")),
            *(breaks ^ {boundary} for boundary in boundaries),
        ]
        variants = (
            tuple(
                token
                for position, term in enumerate(terms)
                for token in ((BREAK_TOKEN, term) if position in break_set else (term,))
            )
            for break_set in break_sets
        )
        return [*dict.fromkeys(variants)][:_MAX_PHRASE_VARIANTS]


def _find_break_positions(phrase: str) -> set[int]:
    """Return, for each break token in `phrase`, the number of other terms that precede it."""
    positions = (n for n, term in enumerate(extract_terms(phrase)) if term == BREAK_TOKEN)
    return {position - break_count for break_count, position in enumerate(positions)}


def _build_keywords(words: Iterable[str]) -> list[Keyword]:
    keywords: dict[str, Keyword] = {}
    for word in words:
        keyword = (
            Keyword(word, [*word], 1)
            if CJK_RUN.match(word)
            else Keyword(word, stem_words(word), _STEM_WEIGHT)
        )
        if keyword.terms:
            keywords.setdefault("".join(keyword.terms), keyword)
    return [*keywords.values()][:_MAX_WORDS]


def _take_distinct(terms: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(terms))[:_MAX_WORDS]


def _match_text_or_anchors(terms: Sequence[str]) -> Clause:
    return Bool(should=[Phrase("text", terms), Phrase("anchors", terms)])


def _build_weighted_phrases(
    terms: Sequence[str], weights: Mapping[str, float], factor: float = 1.0, *, slop: int = 0
) -> list[Clause]:
    return [Phrase(field, terms, weight * factor, slop) for field, weight in weights.items()]
