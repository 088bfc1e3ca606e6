"""Spider-trap detection by URL: structural limits, and the patterns that group similar URLs."""

import re
import time
from collections import Counter
from collections.abc import Collection
from typing import Literal

from searchengine.urls.normalization import get_path_and_query

TrapRule = Literal["path_depth", "repeated_segments", "parameters"]

MAX_SEGMENTS = 24
MAX_SEGMENT_REPEATS = 3
MAX_PARAMETERS = 16
MAX_PARAMETER_REPEATS = 4
CALENDAR_YEARS_AHEAD = 2
CALENDAR_FIRST_YEAR = 1990
_COMMIT_HASH_LENGTH = 40

_DATE = re.compile(
    r"(?<![0-9A-Za-z])([12]\d{3})(?:[-/_.](?:0[1-9]|1[0-2])(?![0-9A-Za-z])|/[1-9](?![^/?]))"
    r"|[?&](?:y|yr|year|\w*_year|date|day|month|ym)=([12]\d{3})(?:\d\d){0,2}(?!\d)"
)
# Every match of `_DATE` contains this, which is much faster to search for.
_YEAR = re.compile(r"[12]\d{3}")
_UNAMBIGUOUS_DATE = re.compile(
    r"\d{4}[-/_.]1[0-2](?!\d)|[?&](?:y|yr|year|\w*_year|date|day|month|ym)="
)
_DIGITS = re.compile(r"\d+")
_TOKEN = re.compile(r"\w+|[0-9a-f-]{36}|[\w%.~-]{20,}|0\.\d+", re.ASCII)
# The query parameters that select which kind of page a script returns.
_OPERATION_PARAMETERS = frozenset(
    ("a", "act", "action", "do", "mod", "mode", "op", "option", "task", "view")
)
_WORD = re.compile(r"[A-Za-z_.-]{1,20}")
# A second path segment that names a kind of page, or a wiki's namespace.
_VIEW_SEGMENT = re.compile(r"[a-z]{1,8}/(?=.)|[A-Za-z_]{1,20}:")
# The two segments before a commit's hash, in the URL of a file or directory at that revision.
_REVISION = re.compile(r"(?:/[^/?]{1,20}){1,2}(?=/[0-9a-f]{40}(?:[0-9a-f]{24})?/)")
# Appended to the pattern of a URL whose date is outside the calendar limits.
FAR_DATES_SUFFIX = " (far dates)"


def check_url_structure(path: str, query: str) -> TrapRule | None:
    """Return the rule that rejects `path` or `query` as too deep or repetitive, or None."""
    if path.count("/") > MAX_SEGMENT_REPEATS:
        segments = path.split("/")
        if len(segments) > MAX_SEGMENTS + 1:
            return "path_depth"
        # Numbers repeat in legitimate paths, such as /01/01/01/01/photo.html.
        if len(segments) - len(set(segments)) >= MAX_SEGMENT_REPEATS:
            words = [segment for segment in segments if segment and not segment.isdigit()]
            if _count_max_repeats(words) > MAX_SEGMENT_REPEATS:
                return "repeated_segments"
    if query.count("&") >= MAX_PARAMETER_REPEATS:
        names = [parameter.partition("=")[0] for parameter in query.split("&")]
        if len(names) > MAX_PARAMETERS or _count_max_repeats(names) > MAX_PARAMETER_REPEATS:
            return "parameters"
    return None


def _count_max_repeats(items: list[str]) -> int:
    return max(Counter(items).values(), default=0)


def compute_url_pattern(url: str, suffix: str = "") -> str:
    """Return the pattern that groups `url` with similar URLs of its host.

    Examples are `/shop/*` and `/doku.php?do=edit&id=*`. A file `suffix` becomes part of it.
    """
    path, _, query = get_path_and_query(url).partition("?")
    section, _, subpath = path[1:].partition("/")
    if revision := _find_revision(path):
        pattern = f"/*{_DIGITS.sub('0', revision[0])}/*"
    elif subpath:
        view = _VIEW_SEGMENT.match(subpath)
        section = section if section.isalpha() else _DIGITS.sub("0", section)
        pattern = f"/{section[:40]}/{view[0] if view else ''}*"
    else:
        pattern = f"/{_DIGITS.sub('0', section[:40])}" if query and "." in section else "/*"
    if suffix:
        pattern = f"{pattern if pattern[-1] == '*' else '/*'}.{suffix}"
    if query:
        parameters = parse_query(query).items()
        operations = sorted(
            f"{name}={value}"
            for name, value in parameters
            if name in _OPERATION_PARAMETERS and _WORD.fullmatch(value)
        )
        wildcards = sorted(
            f"{name[:20]}=*" for name, value in parameters if f"{name}={value}" not in operations
        )
        pattern += "?" + "&".join(operations[:3] + (wildcards if len(wildcards) < 3 else ["*"]))
    return pattern + FAR_DATES_SUFFIX if _has_out_of_range_date(url) else pattern


def is_revision_url(url: str) -> bool:
    """Return whether the path of `url` selects a commit of a repository by its hash."""
    return bool(_find_revision(get_path_and_query(url).partition("?")[0]))


def _find_revision(path: str) -> re.Match[str] | None:
    return _REVISION.search(path) if len(path) > _COMMIT_HASH_LENGTH else None


def parse_query(query: str) -> dict[str, str]:
    """Return the undecoded parameters of `query`. A bare value, as in `?123`, has the name ""."""
    parts = (part.partition("=") for part in query.split("&") if part)
    return dict((name, value) if equals else ("", name) for name, equals, value in parts)


def remove_parameters(url: str, names: Collection[str]) -> str:
    base_url, _, query = url.partition("?")
    parameters = [part for part in query.split("&") if part.partition("=")[0] not in names]
    return f"{base_url}?{'&'.join(parameters)}" if any(parameters) else base_url


def is_token(value: str) -> bool:
    return len(value) >= 8 and bool(_TOKEN.fullmatch(value)) and not value.isalpha()


def _has_out_of_range_date(url: str) -> bool:
    path_start = url.find("/", 8)
    match = _DATE.search(url, path_start) if _YEAR.search(url, path_start) else None
    return match is not None and not (
        CALENDAR_FIRST_YEAR
        <= int(match[1] or match[2])
        <= time.gmtime().tm_year + CALENDAR_YEARS_AHEAD
    )


def has_unambiguous_date(url: str) -> bool:
    """Return whether `url` certainly has a date, unlike `/thread/2950/1`, which only may."""
    return bool(_UNAMBIGUOUS_DATE.search(url, url.find("/", 8)))
