"""Suggests queries from the terms of the index: completions, and corrections for "Did you mean".

Both also convert toneless pinyin to Chinese words.
"""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import islice
from math import log
from string import ascii_lowercase
from typing import NamedTuple

from rapidfuzz import process
from rapidfuzz.distance import OSA

from searchengine.extract.directives import get_snippet_limit
from searchengine.search.analysis.terms import (
    CJK_RUN,
    SPACED_WORD,
    WORD_OR_CJK_RUN,
    compute_heading_key,
    extract_terms,
    list_titles,
    load_stop_words,
    normalize_text,
    segment_chinese,
    stem_words,
    strip_section_number,
)
from searchengine.search.index.content import Content
from searchengine.search.query.clauses import Bool, Clause, Fuzzy, Hit, IndexReader, Phrase, Prefix
from searchengine.search.query.parser import ParsedQuery, clean_query, parse_query
from searchengine.search.query.ranking import QueryPlan

MAX_SUGGESTIONS = 8
_MAX_INPUT_LENGTH = 100
_MAX_TITLE_LENGTH = 100
_MAX_WORD_COMPLETIONS = 4
_MAX_CANDIDATE_TERMS = 12
_MAX_PAGES_PER_WORD = 50
# A shorter prefix matches too many titles to be useful.
_MIN_TITLE_PREFIX_BYTES = 3
_LAST_WORD = re.compile(f"(?:{WORD_OR_CJK_RUN.pattern})$")

_MAX_PINYIN_LENGTH = 60
_MAX_SYLLABLE_LENGTH = 6
_WORDS_PER_CHARACTER = 300
_COMMON_HAN = range(0x4E00, 0x9FA6)
# All pinyin matches this pattern, so other words are rejected without loading the readings.
_PINYIN_PATTERN = re.compile(r"(?:(?:[zcs]h|[bpmfdtnlgkhjqxrzcsyw])?+[aeiouv]++(?:ng?|r)?)+")

# Pages contain typos too. A word is corrected only if at most this fraction of pages has it,
# and only to a spelling that is this many times as frequent.
_RARE_FRACTION = 1e-4
_MIN_FREQUENCY_RATIO = 30
_MAX_CORRECTED_WORDS = 24
_MAX_SUSPECTS = 4
_MAX_CORRECTION_CANDIDATES = 12
_MAX_WORD_LENGTH = 40
# A word of at least this length may have two errors.
_LONG_WORD_LENGTH = 7
_MAX_PREFIX_TERMS = 20_000


def suggest_queries(index: IndexReader, raw_query: str) -> list[str]:
    """Return completions of `raw_query`, each of which matches a page in the index."""
    text = clean_query(raw_query) if len(raw_query) <= _MAX_INPUT_LENGTH else ""
    parsed = parse_query(text)
    # Only a word or phrase at the end of the query is completed.
    if not parsed.included or parsed.included[-1].start + len(parsed.included[-1].text) < len(text):
        return []
    has_only_words = not (parsed.filters or parsed.excluded or parsed.included[-1].is_phrase)
    completions: list[str] = []
    if not raw_query[-1].isspace():
        completions += islice(_complete_last_word(index, text, parsed), _MAX_WORD_COMPLETIONS)
    if has_only_words:
        completions += _complete_titles(index, text)
        if not completions:
            chinese = _convert_pinyin(index, normalize_text(text).replace(" ", ""))
            completions = [chinese, *_complete_titles(index, chinese)] if chinese else []
    distinct = {normalize_text(completion): completion for completion in reversed(completions)}
    distinct.pop(normalize_text(text), None)
    return [*reversed(distinct.values())][:MAX_SUGGESTIONS]


def _complete_titles(index: IndexReader, text: str) -> Iterator[str]:
    """Yield one title or heading that starts with `text` from each page, in PageRank order."""
    prefix = compute_heading_key(text)
    if len(prefix.encode()) < _MIN_TITLE_PREFIX_BYTES:
        return
    hits = index.find_top_hits(Prefix("names", prefix), MAX_SUGGESTIONS)
    for page in _load_displayable_pages(index, hits):
        titles = (
            strip_section_number(title)[:_MAX_TITLE_LENGTH]
            for title in list_titles(page.title, page.headings)
            if compute_heading_key(title).startswith(prefix)
        )
        yield from islice(titles, 1)


def _complete_last_word(index: IndexReader, text: str, parsed: ParsedQuery) -> Iterator[str]:
    """Yield `text` with its last word completed, from pages that have the preceding terms too."""
    match = _LAST_WORD.search(normalize_text(text))
    if not match or text.endswith(" -", 0, match.start()):
        return
    words = segment_chinese(match[0], index.dictionary) or [match[0]]
    included_text = " ".join(part.text for part in parsed.included)
    # The segmenter may split an incomplete Chinese word in two.
    for prefix in dict.fromkeys(["".join(words[-2:]), words[-1]]):
        preceding_terms = extract_terms(included_text[: -len(prefix)])[-2:]
        filters = [*parsed.filters, *(Phrase("text", [term]) for term in preceding_terms)]
        counts = index.find_terms(_get_word_field(prefix), [prefix], _MAX_CANDIDATE_TERMS)
        for word in sorted(counts.keys() - {prefix}, key=lambda word: (-counts[word], word)):
            if spelling := _find_displayable_word(index, word, *filters):
                yield text[: -len(prefix)] + spelling


def _get_word_field(word: str) -> str:
    return "text_words" if CJK_RUN.match(word) else "spellings"


def _find_displayable_word(index: IndexReader, word: str, *filters: Clause) -> str:
    """Return the normalized `word` as a page writes it, or "" if no page may show it."""
    clause = Bool(filters=[Phrase(_get_word_field(word), [word]), *filters])
    # The first page may almost always show the word, so more pages are loaded only if it may not.
    for limit in (1, _MAX_PAGES_PER_WORD):
        hits = index.find_top_hits(clause, limit)
        for page in _load_displayable_pages(index, hits):
            if spelling := _find_word(page, word):
                return spelling
        if not hits:
            break
    return ""


def _find_word(page: Content, word: str) -> str:
    texts = [page.title]
    limit = get_snippet_limit(page.directives)
    if limit is None or len(word) <= limit:
        texts += [page.text, page.description, *page.highlighted]
    for text in texts:
        if (start := normalize_text(text).find(word)) >= 0:
            return text[start : start + len(word)].lower()
    return ""


def _load_displayable_pages(index: IndexReader, hits: Sequence[Hit]) -> Iterator[Content]:
    entries = index.get_pages([hit.id for hit in hits])
    for hit in hits:
        if hit.id in entries:
            yield Content.from_bytes(entries[hit.id].content).to_displayable()


def _convert_pinyin(index: IndexReader, letters: str) -> str:
    """Return the pinyin `letters` as Chinese text in the pages' own script, or "" if that fails."""
    if not _looks_like_pinyin(letters):
        return ""
    words = [_find_displayable_word(index, word) for word in _find_chinese_words(index, letters)]
    return "".join(words) if all(words) else ""


@cache
def _load_readings() -> dict[str, list[str]]:
    """Return the toneless readings of each normalized character, the most common one first."""
    os.environ["PYPINYIN_NO_PHRASES"] = "1"  # The phrase table would take 50 MB.
    from pypinyin.pinyin_dict import pinyin_dict

    with_tones = "\n".join(pinyin_dict.get(code, "") for code in _COMMON_HAN)
    lines = normalize_text(re.sub("[üǖǘǚǜ]", "v", with_tones)).split("\n")
    return {
        character: [*dict.fromkeys(line.split(","))]
        for character, line in zip(map(chr, _COMMON_HAN), lines, strict=True)
        if line and normalize_text(character) == character
    }


@cache
def _build_syllable_index() -> dict[str, list[str]]:
    characters: dict[str, list[str]] = {}
    for character, syllables in _load_readings().items():
        for syllable in syllables:
            characters.setdefault(syllable, []).append(character)
    return characters


def _looks_like_pinyin(letters: str) -> bool:
    return len(letters) <= _MAX_PINYIN_LENGTH and bool(_PINYIN_PATTERN.fullmatch(letters))


def _find_chinese_words(index: IndexReader, letters: str) -> list[str]:
    """Return the most likely indexed words whose pinyin is exactly `letters`, or an empty list.

    A result of half or more single characters is rejected, as those can spell any pinyin.
    """
    word_cost = 2 * log(index.count_pages() + 2)
    # For each offset, the cost and the words of the cheapest conversion of the letters before it.
    best: dict[int, tuple[float, list[str]]] = {0: (0, [])}
    for start in range(len(letters)):
        if start not in best or not _is_syllable_sequence(letters[start:]):
            continue
        prefix_cost, words = best[start]
        first_characters = {
            character
            for end in range(start + 1, min(start + _MAX_SYLLABLE_LENGTH, len(letters)) + 1)
            if _is_syllable_sequence(letters[end:])
            for character in _build_syllable_index().get(letters[start:end], ())
        }
        frequencies = index.find_terms("text_words", first_characters, _WORDS_PER_CHARACTER)
        for word, page_count in frequencies.items():
            for end, rare_count in _match_readings(word, letters, start):
                cost = prefix_cost + word_cost - log(page_count) + rare_count
                if end not in best or cost < best[end][0]:
                    best[end] = cost, [*words, word]
    words = best.get(len(letters), (0, []))[1]
    return words if 2 * sum(len(word) == 1 for word in words) < len("".join(words)) else []


def _is_syllable_sequence(letters: str) -> bool:
    boundaries = {0}
    for start in range(len(letters)):
        if start in boundaries:
            ends = range(start + 1, start + _MAX_SYLLABLE_LENGTH + 1)
            boundaries.update(end for end in ends if letters[start:end] in _build_syllable_index())
    return len(letters) in boundaries


def _match_readings(word: str, letters: str, start: int) -> list[tuple[int, int]]:
    """Return the end offset and count of rare readings for each match of `word` at `start`."""
    matches = [(start, 0)]
    for character in word:
        matches = [
            (end + len(syllable), rare_count + (rank > 0))
            for end, rare_count in matches
            for rank, syllable in enumerate(_load_readings().get(character, ()))
            if letters.startswith(syllable, end)
        ]
        if not matches:
            break
    return matches


class _Word(NamedTuple):
    text: str
    start: int
    end: int


Corrections = dict[_Word, str]


def correct_query(index: IndexReader, plan: QueryPlan, *, has_few_matches: bool) -> str | None:
    """Return a corrected form of the query in `plan` that matches some page, or None.

    Unless it `has_few_matches`, a query of one word is not corrected.
    """
    words = [
        _Word(match[0], part.start + match.start(), part.start + match.end())
        for part in plan.parsed.included
        for match in SPACED_WORD.finditer(part.text)
    ]
    if not 0 < len(words) <= _MAX_CORRECTED_WORDS:
        return None
    checker = _SpellChecker(index, plan, words)
    queries = (
        _apply_corrections(plan.parsed.text, corrections)
        for corrections in checker.iter_corrections(
            has_few_matches=has_few_matches or plan.is_descriptive
        )
        if corrections
    )
    return next(filter(checker.has_results, queries), None)


def _apply_corrections(query: str, corrections: Corrections) -> str:
    for word, replacement in sorted(corrections.items(), key=lambda item: -item[0].start):
        original = query[word.start : word.end]
        if original[0].isupper():
            replacement = replacement.upper() if original.isupper() else replacement.capitalize()
        query = query[: word.start] + replacement + query[word.end :]
    return query


class _SpellChecker:
    """Generates corrections for the non-CJK `words` of one query from the terms of the index."""

    def __init__(self, index: IndexReader, plan: QueryPlan, words: list[_Word]) -> None:
        self._index = index
        self._plan = plan
        self._words = words
        self._frequencies = index.get_frequencies("spellings", [word.text for word in words])

    def iter_corrections(self, *, has_few_matches: bool) -> Iterator[Corrections]:
        """Yield alternative sets of corrections, the most likely first. A set may be empty."""
        suspects = self._find_suspects()
        if suspects and (has_few_matches or len(self._words) > 1):
            attempts = {word: self._correct_word(word) for word in suspects[:_MAX_SUSPECTS]}
            typos = {word: text for word, text in attempts.items() if text}
            pinyin = self._correct_pinyin(suspects)
            # A long word is rarely valid pinyin by accident. A short one often resembles English.
            is_long = any(word.end - word.start >= _LONG_WORD_LENGTH for word in pinyin)
            yield from (pinyin, typos) if is_long or len(typos) < len(attempts) else (typos, pinyin)
        yield self._correct_from_heading()

    def has_results(self, query: str) -> bool:
        parsed = replace(parse_query(query), filters=self._plan.parsed.filters, excluded=[])
        plan = QueryPlan(parsed, self._index.dictionary)
        clause = plan.build_match_clause(require_all=not plan.is_descriptive)
        return self._index.count_matches(clause) > 0

    def _find_suspects(self) -> list[_Word]:
        max_frequency = 1 + _RARE_FRACTION * self._index.count_pages()
        return [
            word
            for word in self._words
            if word.text.isascii()
            and len(word.text) <= _MAX_WORD_LENGTH
            and not word.text.isdigit()
            and word.text not in load_stop_words()
            and self._frequencies.get(word.text, 0) <= max_frequency
        ]

    def _occurs_as_phrase(self, corrections: Corrections) -> bool:
        query = self._plan.parsed.text[: self._words[-1].end]
        phrase = _apply_corrections(query, corrections)[self._words[0].start :]
        terms = extract_terms(normalize_text(phrase)) or [""]
        return self._index.count_matches(Phrase("text", terms)) > 0

    def _correct_word(self, word: _Word) -> str | None:
        """Return the spelling similar to `word` that best fits the adjacent words, or None."""
        min_count = _MIN_FREQUENCY_RATIO * self._frequencies.get(word.text, 0)
        counts = self._find_candidates(word.text)
        candidates = sorted(
            (text for text in counts if counts[text] > min_count), key=lambda text: -counts[text]
        )[:_MAX_CORRECTION_CANDIDATES]
        if len(candidates) > 1 and len(self._words) > 1:
            candidates.sort(key=lambda text: self._score_in_context(word, text), reverse=True)
        elif len(candidates) > 1:
            headings = self._index.get_frequencies("names", candidates)
            candidates.sort(key=lambda text: -counts[text] * (3 if text in headings else 1))
        best = next(filter(self._is_displayable, candidates), None)
        # Another inflection of the same word would match the same pages.
        return best if best and stem_words(best) != stem_words(word.text) else None

    def _is_displayable(self, correction: str) -> bool:
        return all(_find_displayable_word(self._index, word) for word in correction.split())

    def _score_in_context(self, word: _Word, text: str) -> tuple[int, int, int]:
        """Return a sort key for replacing `word` by `text`: heading, phrase and bigram matches."""
        position = self._words.index(word)
        terms = stem_words(text)
        bigrams = [[*stem_words(left.text), *terms] for left in self._words[:position][-1:]]
        bigrams += [[*terms, *stem_words(right.text)] for right in self._words[position + 1 :][:1]]
        key = compute_heading_key(_apply_corrections(self._plan.parsed.text, {word: text}))
        return (
            len(self._index.get_frequencies("names", [key])),
            self._occurs_as_phrase({word: text}),
            sum(self._index.count_matches(Phrase("text", bigram)) for bigram in bigrams),
        )

    def _find_candidates(self, word: str) -> dict[str, int]:
        """Return the page counts of spellings similar to `word`.

        It tries one edit, then a split into two words, and then two edits for a long word.
        """
        candidates = self._index.get_frequencies("spellings", _generate_edits(word))
        if candidates or word in self._frequencies:
            return candidates
        splits = [(word[:n], word[n:]) for n in range(2, len(word) - 1)]
        parts = self._index.get_frequencies("spellings", {part for pair in splits for part in pair})
        phrases = (f"{left} {right}" for left, right in splits if left in parts and right in parts)
        candidates = {
            phrase: count
            for phrase in phrases
            if (count := self._index.count_matches(Phrase("text", stem_words(phrase))))
        }
        if candidates or len(word) < _LONG_WORD_LENGTH:
            return candidates
        terms = self._index.find_terms("spellings", [word[:2]], _MAX_PREFIX_TERMS)
        matches = process.extract(word, [*terms], scorer=OSA.distance, score_cutoff=2, limit=None)
        return {text: terms[text] for text, _, _ in matches}

    def _correct_pinyin(self, suspects: list[_Word]) -> Corrections:
        """Return Chinese text for each run of adjacent pinyin words that has one of `suspects`."""
        runs: list[_Word] = []
        for word in filter(lambda word: _looks_like_pinyin(word.text), self._words):
            if runs and self._plan.parsed.text[runs[-1].end : word.start] in (" ", "'"):
                runs[-1] = _Word(runs[-1].text + word.text, runs[-1].start, word.end)
            else:
                runs.append(word)
        return {
            run: text
            for run in runs[:_MAX_SUSPECTS]
            if any(run.start <= word.start < run.end for word in suspects)
            and (text := _convert_pinyin(self._index, run.text))
        }

    def _correct_from_heading(self) -> Corrections:
        """Return the correction of one word that turns the query into a title or heading.

        This detects a typo that is itself a valid word, such as "form" for "from".
        """
        key = compute_heading_key(self._plan.text)
        if (
            len(self._words) < 2
            or len(key) < _LONG_WORD_LENGTH
            or not key.isascii()
            or load_stop_words().issuperset(word.text for word in self._words)
            or self._occurs_as_phrase({})
        ):
            return {}
        clause = Bool([Fuzzy("names", key)], filters=self._plan.parsed.filters)
        for page in _load_displayable_pages(self._index, self._index.find_top_hits(clause, 1)):
            for title in list_titles(page.title, page.headings):
                if OSA.distance(compute_heading_key(title), key) == 1:
                    title_words = SPACED_WORD.findall(normalize_text(title))[-len(self._words) :]
                    pairs = zip(self._words, title_words, strict=False)
                    corrections = {word: text for word, text in pairs if word.text != text}
                    if len(corrections) == 1 and not re.search(r"\d", *corrections.values()):
                        return corrections
        return {}


def _generate_edits(word: str) -> set[str]:
    """Return the strings that are one deletion, transposition, insertion or substitution away."""
    splits = [(word[:n], word[n:]) for n in range(len(word) + 1)]
    edits = {head + tail[1:] for head, tail in splits}
    edits.update(head + tail[1:2] + tail[:1] + tail[2:] for head, tail in splits)
    edits.update(
        head + letter + suffix
        for head, tail in splits
        for letter in ascii_lowercase
        for suffix in (tail, tail[1:])
    )
    return edits - {word, ""}
