"""Parses a query into words, phrases and filter clauses. There are no syntax errors."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import date
from typing import NamedTuple

from langcodes import Language, tag_is_valid

from searchengine.errors import InvalidInputError
from searchengine.extract.documents.formats import MEDIA_TYPES
from searchengine.extract.dom import CJK_RANGES, compose_accents
from searchengine.search.analysis.terms import normalize_text
from searchengine.search.index.fields import (
    compute_day_key,
    get_indexed_path,
    get_site,
    list_site_names,
)
from searchengine.search.query.clauses import (
    MATCH_NONE,
    Bool,
    Clause,
    OneOf,
    Prefix,
    Range,
    match_any,
)
from searchengine.urls.user_input import parse_user_url

_DATE = re.compile(
    r"(\d{4})(?:[-/.年](\d\d?)(?:[-/.月](\d\d?)[日号]?|月)?|年)?|(\d{4})(\d\d)(\d\d)", re.ASCII
)
_FILE_TYPES = {"html": "html", "htm": "html", "markdown": "md"} | {
    suffix: suffix for suffix in MEDIA_TYPES
}


class Site(NamedTuple):
    """The value of `site:`: a domain or a host and port, and a path prefix."""

    name: str
    path: str

    @classmethod
    def from_input(cls, value: str) -> Site:
        value = value.lstrip("*.")
        with suppress(ValueError):
            url = parse_user_url(value, allow_single_label=True)
            return cls(get_site(url).rstrip("."), get_indexed_path(url))
        return cls(value, "/")

    def contains_url(self, url: str) -> bool:
        return self.name in list_site_names(url) and get_indexed_path(url).startswith(self.path)


def build_site_filter(value: str) -> Clause:
    name, path = Site.from_input(value)
    host = OneOf("sites", [name])
    return host if path == "/" else Bool(filters=[host, Prefix("paths", path)])


def build_host_filter(value: str) -> Clause:
    """Return a filter for the host `value` without its subdomains, as the site facet counts it."""
    return OneOf("site", [Site.from_input(value).name])


def build_after_filter(value: str) -> Clause:
    return Range(
        "date", compute_day_key(_parse_first_day("after", value)), compute_day_key(date.max) + 1
    )


def build_before_filter(value: str) -> Clause:
    return Range(
        "date", compute_day_key(date.min), compute_day_key(_parse_first_day("before", value))
    )


def _parse_first_day(name: str, value: str) -> date:
    if match := _DATE.fullmatch(normalize_text(value)):
        year, month, day = [*map(int, filter(None, match.groups())), 1, 1][:3]
        with suppress(ValueError):
            return date(year, month, day)
    raise InvalidInputError(f"{name} needs a date, such as 2026, 2026-03 or 2026-03-01")


def build_language_filter(value: str) -> Clause:
    if len(value) > 40 or not tag_is_valid(normalize_text(value)):
        raise InvalidInputError("lang needs a language code, such as zh, zh-TW or en")
    tag = Language.get(normalize_text(value)).prefer_macrolanguage()
    if tag.language == "zh" and (tag.script or tag.territory):
        return OneOf("languages", [f"zh-{tag.maximize().script}".lower()])
    return OneOf("languages", [tag.to_tag().lower()])


def build_file_type_filter(value: str) -> Clause:
    if suffix := _FILE_TYPES.get(normalize_text(value).lstrip(".")):
        return OneOf("filetype", [suffix])
    raise InvalidInputError(f"filetype needs one of html, {', '.join(MEDIA_TYPES)}")


# Each builds a clause from the operator's value, or raises InvalidInputError.
OPERATORS: dict[str, Callable[[str], Clause]] = {
    "site": build_site_filter,
    "after": build_after_filter,
    "before": build_before_filter,
    "lang": build_language_filter,
    "filetype": build_file_type_filter,
}

# Words after this many characters are dropped. Operators apply at any position.
MAX_QUERY_LENGTH = 300
MAX_OPERATORS = 100

_OPERATOR = f"(?:{'|'.join(OPERATORS)}|intitle):"
_PART = re.compile(
    rf"""(?P<minus>(?<!\S)-(?=[\w"“「『]))?
    (?: (?P<operator>{_OPERATOR})(?P<space>\ )?(?=\S) )?
    (?: (?P<quoted> "[^"]*" | “(?:[^“”]|“[^“”]*”){{0,{MAX_QUERY_LENGTH}}}+” | 「[^「」]*」
          | ["“”「『](?:(?!\ -?{_OPERATOR})[^"“”」』])*+["“”」』]? )
      | (?P<word>[^\s"“”「『](?:(?!(?<=[{CJK_RANGES}]){_OPERATOR})[^\s"“”「『])*+) )""",
    re.VERBOSE,
)
_QUOTED = re.compile(r""".(.*?)["“”」』]?""")


class QueryPart(NamedTuple):
    """A normalized word or phrase, whose offset in `ParsedQuery.text` is `start`."""

    text: str
    start: int
    is_phrase: bool = False
    field: str = "text"


@dataclass(slots=True)
class ParsedQuery:
    """The parts of the cleaned and truncated query `text`. `notes` describe invalid operators."""

    text: str = ""
    included: list[QueryPart] = field(default_factory=list)
    excluded: list[QueryPart] = field(default_factory=list)
    sites: list[Site] = field(default_factory=list)
    filters: list[Clause] = field(default_factory=list)
    negated_filters: list[Clause] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


# Takes the preceding word and a word that follows a dash. True means a command-line option.
OptionPredicate = Callable[[str, str], bool]


def clean_query(raw_query: str) -> str:
    """Return `raw_query` on one line, with composed accents and without lone surrogates."""
    return compose_accents(" ".join(raw_query.split()).encode(errors="replace").decode())


def parse_query(raw_query: str, is_option: OptionPredicate = lambda *_: False) -> ParsedQuery:
    parsed = ParsedQuery(_truncate_query(clean_query(raw_query)))
    filters_by_operator: dict[str, list[Clause]] = {}
    for match in _PART.finditer(normalize_text(parsed.text)):
        operator = (match["operator"] or "").removesuffix(":")
        part = _build_part(match)
        if operator in OPERATORS:
            # A path is case-sensitive, so the value comes from the text before normalization.
            value = parsed.text[part.start : part.start + len(part.text)]
            try:
                clause = OPERATORS[operator](value)
            except InvalidInputError as error:
                if match["space"]:  # This is prose, as in "before: the war".
                    parsed.included += [QueryPart(operator, match.start("operator")), part]
                else:
                    parsed.notes.append(f"{error}. To search for it as text, put it in quotes.")
                    parsed.filters.append(MATCH_NONE)
                continue
            if match["minus"]:
                parsed.negated_filters.append(clause)
            else:
                filters_by_operator.setdefault(operator, []).append(clause)
                parsed.sites += [Site.from_input(value)] if operator == "site" else []
        elif part.text:
            is_excluded = match["minus"] and (
                part.is_phrase or not _is_option(part.text, parsed.included, is_option)
            )
            (parsed.excluded if is_excluded else parsed.included).append(part)
    for operator, clauses in filters_by_operator.items():
        parsed.filters += clauses if operator in ("after", "before") else [match_any(clauses)]
    return parsed


def _build_part(match: re.Match[str]) -> QueryPart:
    field = "title" if match["operator"] == "intitle:" else "text"
    if quoted := _QUOTED.fullmatch(match["quoted"] or ""):
        return QueryPart(quoted[1], match.start("quoted") + 1, is_phrase=True, field=field)
    return QueryPart(match["word"], match.start("word"), is_phrase=field == "title", field=field)


def _is_option(word: str, preceding: list[QueryPart], is_option: OptionPredicate) -> bool:
    return word.isascii() and (
        len(word) == 1 or (bool(preceding) and is_option(preceding[-1].text, word))
    )


def _truncate_query(text: str) -> str:
    """Return `text` without the words after `MAX_QUERY_LENGTH`, but with its operators."""
    if len(text) <= MAX_QUERY_LENGTH:
        return text
    truncated = ""
    remaining_length = MAX_QUERY_LENGTH
    offset = operator_count = 0
    for match in _PART.finditer(normalize_text(text)):
        if match["operator"] or (match["minus"] and operator_count < MAX_OPERATORS // 2):
            operator_count += 1
            if operator_count > MAX_OPERATORS:
                raise InvalidInputError(f"a query may have at most {MAX_OPERATORS} operators")
            truncated += " " + text[match.start() : match.end()][:MAX_QUERY_LENGTH]
        elif remaining_length > 0:
            truncated += text[offset : match.end()][:remaining_length]
            remaining_length -= match.end() - offset
        offset = match.end()
    return truncated.strip()
