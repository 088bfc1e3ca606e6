"""Normalizes text and converts it to index terms. Pages and queries use the same functions.

Text is indexed twice. Stems and single CJK characters have positions, so a word or phrase matches
regardless of how it would be segmented. The segmenter's Chinese words only add to the score, and
a user dictionary can add words to the segmenter.
"""

import re
import unicodedata
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from importlib.resources import files
from itertools import chain, pairwise
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from opencc import OpenCC
from tantivy import Filter, TextAnalyzer, TextAnalyzerBuilder, Tokenizer
from w3lib.encoding import read_bom

from searchengine.errors import InvalidInputError
from searchengine.extract.dom import CJK_RANGES
from searchengine.extract.titles import split_title

_PLANE_SIZE = 0x10000
_SURROGATES = range(0xD800, 0xE000)
_HAN = range(0x3400, 0xA000)
# OpenCC converts these according to the surrounding word, but normalization has no context.
_EXTRA_VARIANTS = str.maketrans("着瞭妳", "著了你")
# Replaces punctuation between two CJK characters. It is a letter, so it takes a token position.
BREAK_TOKEN = "\u01c2"
_PUNCTUATION = re.compile(
    rf"[\W_](?<=[{CJK_RANGES}].)(?:(?<! )| *+[\W_])[\W_]*+(?=[{CJK_RANGES}])", re.DOTALL
)
# For shorter text, numpy's call overhead makes it slower than `str.translate`.
_MIN_VECTORIZED_LENGTH = 40

# A user dictionary: one word and its frequency on each line. A string is cheap to hash and pickle.
Dictionary = str

CJK_RUN = re.compile(f"[{CJK_RANGES}]+")
# A letter or digit of a script that has spaces between its words.
LETTER = f"[^\\W_{CJK_RANGES}]"
SPACED_WORD = re.compile(f"{LETTER}+")
WORD_OR_CJK_RUN = re.compile(f"{CJK_RUN.pattern}|{SPACED_WORD.pattern}")
_NOT_WORD = re.compile(r"[\W_]+")
_MAX_TERM_BYTES = 130
_PROGRAMMING_LANGUAGE = re.compile(r"\b(?:c\+\+|[cf]#)", re.ASCII)
_SECTION_NUMBER = re.compile(r"(?:[a-z]\.)?\d[\d.]*[.、]\d*\s*|第\s*\d+\s*[章节]")
_MAX_SECTION_NUMBER_LENGTH = 30
_DICTIONARY_CELL = re.compile(r'[^\s,;、|"]+')
_MAX_DICTIONARY_BYTES = 32 << 20
_MAX_WORD_FREQUENCY = 10**9


def normalize_text(text: str) -> str:
    """Return `text` in lower case and simplified Chinese, without full-width forms or accents.

    Only Latin accents are removed. The mapping is one to one, so every character keeps its offset.
    """
    if text.isascii():
        return text.lower()
    if len(text) < _MIN_VECTORIZED_LENGTH:
        return text.translate(_build_normalization_map())
    codes = _to_code_points(text)
    mapped = _build_normalization_table().take(codes, mode="clip")
    return np.where(codes < _PLANE_SIZE, mapped, codes).tobytes().decode("utf-32-le")


def separate_cjk(text: str) -> str:
    """Return `text` with a space between each CJK character and its neighbors.

    Punctuation between two CJK characters becomes `BREAK_TOKEN`.
    """
    if text.isascii():
        return text
    codes = _to_code_points(_PUNCTUATION.sub(BREAK_TOKEN, text))
    is_cjk = _build_cjk_table().take(codes, mode="clip")
    offsets = np.zeros(len(codes), np.intp)
    np.cumsum((is_cjk[1:] | is_cjk[:-1]).view(np.uint8) + 1, out=offsets[1:])
    separated = np.full(offsets[-1] + 1, ord(" "), "<u4")
    separated[offsets] = codes
    return separated.tobytes().decode("utf-32-le")


def encode_alphanumerics(text: str) -> bytes:
    codes = _to_code_points(normalize_text(text))
    is_alphanumeric = _build_alphanumeric_table().take(codes, mode="clip")
    return codes[is_alphanumeric].tobytes().decode("utf-32-le").encode()


@cache
def load_simplified_forms() -> dict[int, int]:
    """Return the simplified form of each traditional Han character, as code points."""
    characters = "\n".join(map(chr, _HAN))
    converted = OpenCC("t2s").convert(OpenCC("hk2s").convert(characters))
    pairs = zip(characters[::2], converted[::2], strict=True)
    return {ord(source): ord(target) for source, target in pairs if source != target}


def _normalize_character(character: str) -> str:
    normalized = unicodedata.normalize("NFKC", character)
    normalized = (normalized if len(normalized) == 1 else character).lower()[0]
    base = unicodedata.normalize("NFD", normalized)[0]
    return base if base.isascii() else normalized


@cache
def _build_normalization_map() -> dict[int, int]:
    han_map = load_simplified_forms() | _EXTRA_VARIANTS
    codes = chain(range(_HAN.start), range(0xF900, _PLANE_SIZE))
    pairs = ((code, ord(_normalize_character(chr(code)))) for code in codes)
    other_map = {source: han_map.get(target, target) for source, target in pairs}
    return other_map | han_map | dict.fromkeys((*_SURROGATES, ord(BREAK_TOKEN)), ord("?"))


@cache
def _build_normalization_table() -> NDArray[np.uint32]:
    table = np.arange(_PLANE_SIZE, dtype="<u4")
    table[list(_build_normalization_map())] = list(_build_normalization_map().values())
    return table


@cache
def _build_cjk_table() -> NDArray[np.bool_]:
    table = np.zeros(4 * _PLANE_SIZE, bool)
    for first, last in re.findall("(.)(?:-(.))?", CJK_RANGES):
        table[ord(first) : ord(last or first) + 1] = True
    return table


@cache
def _build_alphanumeric_table() -> NDArray[np.bool_]:
    # The last entry applies to every code point above the Basic Multilingual Plane.
    return np.array([*map(str.isalnum, map(chr, range(_PLANE_SIZE))), True])


def _to_code_points(text: str) -> NDArray[np.uint32]:
    return np.frombuffer(text.encode("utf-32-le", "replace"), "<u4")


def build_analyzer(*, stemming: bool = True) -> TextAnalyzer:
    builder = TextAnalyzerBuilder(Tokenizer.simple()).filter(Filter.remove_long(_MAX_TERM_BYTES))
    return (builder.filter(Filter.stemmer("english")) if stemming else builder).build()


stem_words = build_analyzer().analyze


def replace_symbols(normalized: str) -> str:
    """Spell out the symbols of C++, C# and F# in `normalized`, to distinguish them from C and F."""
    if "c++" not in normalized and "c#" not in normalized and "f#" not in normalized:
        return normalized
    return _PROGRAMMING_LANGUAGE.sub(
        lambda match: match[0].replace("++", "plusplus ").replace("#", "sharp "), normalized
    )


def prepare_for_analyzer(normalized: str) -> str:
    """Return `normalized` as the analyzer's input, in which each CJK character is a token."""
    return separate_cjk(replace_symbols(normalized))


def extract_terms(normalized: str) -> list[str]:
    return stem_words(prepare_for_analyzer(normalized))


def remove_breaks(terms: Sequence[str]) -> list[str]:
    return [term for term in terms if term != BREAK_TOKEN]


@cache
def load_stop_words() -> frozenset[str]:
    """Return the words that a query ignores outside phrases. They are still indexed."""
    text = files(__package__).joinpath("stop_words.txt").read_text("utf-8")
    return frozenset(normalize_text(text).split())


def segment_chinese(normalized: str, dictionary: Dictionary) -> list[str]:
    """Return the words of the CJK runs in `normalized`, with a `" "` item between runs."""
    runs = [] if normalized.isascii() else CJK_RUN.findall(normalized)
    return _load_segmenter(dictionary)(" ".join(runs)) if runs else []


@lru_cache(2)
def _load_segmenter(dictionary: Dictionary) -> Callable[[str], list[str]]:
    import rjieba  # The import loads a large dictionary, which English text does not need.

    if not dictionary:
        return rjieba.cut
    segmenter = rjieba.Jieba()
    for word, frequency in map(str.split, dictionary.splitlines()):
        segmenter.add_word(word, max(int(frequency), segmenter.suggest_freq(word)), None)
    return segmenter.cut


def read_dictionary(path: Path) -> Dictionary:
    """Read the user dictionary at `path`, or raise InvalidInputError.

    The format is jieba's: each word may be followed by a frequency and a part-of-speech tag.
    """
    frequencies: dict[str, int] = {}
    for line in _read_dictionary_text(path).splitlines():
        cells = _DICTIONARY_CELL.findall(re.split(r'(?:^|[\s"])#', normalize_text(line))[0])
        for word, next_cell in pairwise([*cells, ""]):
            frequency = (
                min(int(next_cell[:12]), _MAX_WORD_FREQUENCY) if next_cell.isdecimal() else 0
            )
            # Letters and digits are separate tokens, so only a word's CJK runs are added.
            frequencies.update(dict.fromkeys(CJK_RUN.findall(word), frequency))
    if not frequencies:
        raise InvalidInputError(
            f"INDEX_USER_DICT: {path} contains no Chinese word; write one word on each line"
        )
    return "".join(f"{word} {frequency}\n" for word, frequency in sorted(frequencies.items()))


def _read_dictionary_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_DICTIONARY_BYTES + 1)
        if len(data) > _MAX_DICTIONARY_BYTES:
            raise InvalidInputError(
                f"INDEX_USER_DICT: {path} is larger than {_MAX_DICTIONARY_BYTES >> 20} MiB"
            )
        return data.decode(read_bom(data)[0] or "utf-8").lstrip("\ufeff")
    except OSError as error:
        raise InvalidInputError(f"INDEX_USER_DICT: cannot read {path}: {error.strerror}") from error
    except UnicodeError as error:
        raise InvalidInputError(
            f"INDEX_USER_DICT: {path} is not UTF-8; save it as UTF-8"
        ) from error


def strip_section_number(heading: str) -> str:
    heading = heading.strip()
    number = _SECTION_NUMBER.match(normalize_text(heading[:_MAX_SECTION_NUMBER_LENGTH]))
    return heading[number.end() :].lstrip(". ") if number else heading


@lru_cache(256)
def compute_heading_key(heading: str) -> str:
    """Return `heading` normalized, and without its section number, spaces or punctuation."""
    return _NOT_WORD.sub("", replace_symbols(normalize_text(strip_section_number(heading))))


def compute_word_set_key(heading: str) -> str:
    """Return a key for `heading` that ignores word order, inflection and stop words."""
    words = _NOT_WORD.sub(" ", replace_symbols(normalize_text(strip_section_number(heading))))
    terms = {*stem_words(CJK_RUN.sub(" ", words)), *"".join(CJK_RUN.findall(words))}
    return " ".join(sorted(terms - load_stop_words()))


def list_titles(title: str, headings: Sequence[str]) -> list[str]:
    """Return `title`, each of its parts and the `headings`, without duplicates."""
    return [*dict.fromkeys((title, *split_title(title), *headings))]


def compute_heading_keys(title: str, headings: Sequence[str]) -> list[str]:
    return [*filter(None, dict.fromkeys(map(compute_heading_key, list_titles(title, headings))))]
