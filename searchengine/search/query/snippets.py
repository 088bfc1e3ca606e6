"""Selects the excerpt of a page that best shows a match, and highlights the query in it."""

import re
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from itertools import chain, islice
from typing import NamedTuple

from searchengine.extract.directives import get_snippet_limit
from searchengine.extract.dom import CJK_RANGES
from searchengine.search.analysis.terms import (
    CJK_RUN,
    LETTER,
    extract_terms,
    normalize_text,
    remove_breaks,
    replace_symbols,
    stem_words,
)
from searchengine.search.index.content import Content
from searchengine.search.query.ranking import Keyword, QueryPlan

_SNIPPET_LENGTH = 220
_CJK_SNIPPET_LENGTH = 110
_MAX_CANDIDATES = 60
_MAX_OCCURRENCES = 2000
_match_letter = re.compile(LETTER).match
_TOKEN = re.compile(rf"c\+\+|[cf]#|{LETTER}+|[{CJK_RANGES}]")

Span = tuple[int, int]
_SpanFinder = Callable[[str], Iterator[Span]]


class HighlightedText(NamedTuple):
    """Plain text, and the character ranges in it that match the query."""

    text: str
    spans: list[Span]

    def iter_segments(self) -> Iterator[tuple[str, bool]]:
        """Yield consecutive segments of `text`, each with whether it is highlighted."""
        offset = 0
        for start, end in self.spans:
            yield self.text[offset:start], False
            yield self.text[start:end], True
            offset = end
        yield self.text[offset:], False


@lru_cache(4096)
def _stem_word(word: str) -> str:
    return "".join(stem_words(replace_symbols(word)))


def _find_offsets(normalized: str, needle: str) -> Iterator[int]:
    offset = -1
    while (offset := normalized.find(needle, offset + 1)) >= 0:
        yield offset


@lru_cache(256)
def _get_common_prefix(word: str) -> str:
    """Return the prefix that all inflections of `word` share: "happ" for the stem "happi"."""
    if CJK_RUN.match(word):
        return word
    stem = re.sub(r"(?<=^[cf])(plusplus|sharp)$|(?<=..)[eil]$", "", _stem_word(word))
    while not word.startswith(stem):
        stem = stem[:-1]
    return stem or word


def _find_word_spans(keyword: Keyword, normalized: str) -> Iterator[Span]:
    offsets = _find_offsets(normalized, _get_common_prefix(keyword.word))
    if CJK_RUN.match(keyword.word):
        yield from ((start, start + len(keyword.word)) for start in offsets)
        return
    for start in islice(offsets, _MAX_OCCURRENCES):
        is_word_start = not (start and _match_letter(normalized, start - 1))
        token = is_word_start and _TOKEN.match(normalized, start)
        if token and _stem_word(token[0][:200]) == keyword.terms[0]:
            yield start, token.end()


def _make_phrase_finder(phrase: str) -> _SpanFinder:
    """Return a function that yields the spans of `phrase` in a normalized text.

    A span includes the phrase's leading and trailing punctuation where the text has it too.
    """
    tokens = [*_TOKEN.finditer(phrase)]
    if not tokens:
        return lambda _: iter(())
    terms = remove_breaks(extract_terms(phrase))
    prefix, suffix = phrase[: tokens[0].start()].strip(), phrase[tokens[-1].end() :].strip()
    pattern = re.compile(r"[\W_]*+".join(_build_token_pattern(token[0]) for token in tokens))

    def find_spans(text: str) -> Iterator[Span]:
        offset = 0
        for _ in range(_MAX_OCCURRENCES):
            if not (match := pattern.search(text, offset)):
                return
            start, end = match.span()
            is_inside_word = start and _match_letter(text, start - 1) and _match_letter(text, start)
            if is_inside_word or remove_breaks(extract_terms(match[0])) != terms:
                offset = start + 1
                continue
            start -= len(prefix) if text.endswith(prefix, 0, start) else 0
            offset = end + len(suffix) if text.startswith(suffix, end) else end
            yield start, offset

    return find_spans


def _build_token_pattern(token: str) -> str:
    if CJK_RUN.match(token) or token[-1] in "+#":
        return re.escape(token)
    return f"{re.escape(_get_common_prefix(token))}{LETTER}*+"


class Highlighter:
    """Finds a query in page text. A phrase, or the whole query in order, is a single span."""

    def __init__(self, plan: QueryPlan) -> None:
        self._plan = plan
        whole_query = [plan.text] if plan.keywords and plan.text != plan.keywords[0].word else []
        phrases = dict.fromkeys([*whole_query, *(part.text for part in plan.phrases)])
        self._phrase_finders = [*map(_make_phrase_finder, phrases)]
        self._word_finders: dict[str, _SpanFinder] = {
            keyword.word: partial(_find_word_spans, keyword) for keyword in plan.keywords
        }

    def highlight_text(self, text: str) -> HighlightedText:
        normalized = normalize_text(text)
        finders = [*self._phrase_finders, *self._word_finders.values()]
        spans: list[Span] = []
        for start, end in sorted(span for find in finders for span in find(normalized)):
            if spans and start <= spans[-1][1]:
                spans[-1] = spans[-1][0], max(end, spans[-1][1])
            else:
                spans.append((start, end))
        return HighlightedText(text, spans)

    def find_missing_words(self, page: Content, anchors: str) -> list[str]:
        """Return the keywords that neither `page` nor `anchors` has, as the query spells them."""
        text = normalize_text(
            "\n".join([page.title, page.text, page.description, *page.highlighted, anchors])
        )
        return [
            _restore_spelling(word, self._plan.parsed.text)
            for word, find in self._word_finders.items()
            if not any(find(text))
        ]

    def build_snippet(self, page: Content) -> HighlightedText:
        """Return the best excerpt of the displayable `page`, within its `max-snippet`."""
        body = page.text.removeprefix(f"{page.title}\n")
        is_cjk = sum(map(len, CJK_RUN.findall(body[:_SNIPPET_LENGTH]))) > _SNIPPET_LENGTH // 4
        width = _CJK_SNIPPET_LENGTH if is_cjk else _SNIPPET_LENGTH
        text, span = self._locate_match(page, body, width)
        text = text.replace("\n", " ")
        excerpt = _make_excerpt(text, span, width)
        limit = get_snippet_limit(page.directives)
        if limit is not None and len(excerpt) > limit:
            excerpt = _make_short_excerpt(text, span, limit)
        return self.highlight_text(excerpt)

    def _locate_match(self, page: Content, body: str, width: int) -> tuple[str, Span]:
        """Return the text of `page` to quote, and the span to show. Phrases take precedence."""
        normalized = normalize_text(body)
        if span := self._find_first_phrase(normalized):
            return body, span
        for text in [page.description, *page.highlighted] if self._plan.phrases else ():
            if span := self._find_first_phrase(normalize_text(text)):
                return text, span
        span = self._find_best_word(normalized, width)
        if span or not page.description:
            return body, span or (0, 0)
        span = self._find_best_word(normalize_text(page.description), width)
        return page.description, span or (0, 0)

    def _find_first_phrase(self, normalized: str) -> Span | None:
        return next((span for find in self._phrase_finders for span in find(normalized)), None)

    def _find_best_word(self, normalized: str, width: int) -> Span | None:
        """Return the keyword span with the most other keywords nearby. Rare ones weigh more."""
        limit = max(3, _MAX_CANDIDATES // max(1, len(self._word_finders)))
        spans_by_word = {
            word: [*islice(find(normalized), limit)] for word, find in self._word_finders.items()
        }
        weights = {
            _get_common_prefix(word): 1 + 1 / len(spans)
            for word, spans in spans_by_word.items()
            if spans
        }

        def score_span(span: Span) -> float:
            context = normalized[max(0, span[0] - width // 5) : span[0] + width * 3 // 4]
            return sum(weight for prefix, weight in weights.items() if prefix in context)

        return max(sorted(chain(*spans_by_word.values())), key=score_span, default=None)


def _restore_spelling(word: str, query: str) -> str:
    start = normalize_text(query).find(word)
    return word if start < 0 else query[start : start + len(word)]


def _make_short_excerpt(text: str, span: Span, limit: int) -> str:
    """Return at most `limit` characters around `span`, ellipses included."""
    width = limit - len("……")
    if width <= 0:
        return ""
    context_length = max(0, width - (span[1] - span[0])) // 4
    start = max(0, min(span[0] - context_length, len(text) - width))
    end = start + width
    if start:
        start = text.find(" ", start - 1, span[0]) + 1 or start
    if end < len(text):
        end = max(text.rfind(" ", max(span[1], start, end - 15), end + 1), 0) or end
    return "…" * (start > 0) + text[start:end] + "…" * (end < len(text))


def _make_excerpt(text: str, span: Span, width: int) -> str:
    """Return about `width` characters of `text` that contain `span`, cut at spaces if possible."""
    start = max(0, min(span[0] - width // 5, len(text) - width))
    end = max(start + width, span[1] + 20)
    if start:
        start = text.find(" ", start, min(span[0], start + 15)) + 1 or start
    if end < len(text):
        end = max(text.rfind(" ", end - 15, end), 0) or end
    return "…" * (start > 0) + text[start:end] + "…" * (end < len(text))
