"""Parse robots directives from meta tags and X-Robots-Tag headers.

The normal form of a directive has no space or comma, as in `max-snippet:50` or
`unavailable_after:2027-01-31T08:00:00Z`. A list of them is therefore stored with spaces between,
and parses to the same list when it is replayed as a header.
"""

import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from datetime import UTC, date, datetime, time
from email.utils import parsedate_to_datetime

_MAX_SNIPPET_PREFIX = "max-snippet:"
_EXPIRY_PREFIX = "unavailable_after:"
_FLAGS = frozenset({"noindex", "nofollow", "noarchive", "nosnippet"})
_MONTH = "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
# A comma inside a date is followed by a number, or by a month and a number.
_DATE_CONTINUATION = rf"\s*(?:{_MONTH}\s+)?\d"
_DATE_COMMA = re.compile(f",(?={_DATE_CONTINUATION})")
_SEPARATOR = re.compile(f",(?!{_DATE_CONTINUATION})")
_AGENT_PREFIX = re.compile(r"\s*(?!max-|unavailable.after)([a-z][\w-]*)\s*:(.*)", re.DOTALL)
_MAX_SNIPPET = re.compile(r"max-snippet\s*[:=]\s*(\d{1,9})\b")
_EXPIRY = re.compile(r"unavailable[_-]after\s*[:=]\s*(.{1,80}?)(?=[;,]|$)")
# Another directive may follow a date after only a space.
_NEXT_DIRECTIVE = re.compile(r" (?=no(?!v)|max-|unavailable|index|follow|all\b)")
_YEAR_FIRST = re.compile(r"(\d{4})[-/](\d\d?)[-/](\d\d?)T?")
_WEEKDAY = re.compile(r"^(?:MON|TUE|WED|THU|FRI|SAT|SUN)[A-Z]*")
_END_OF_DAY = time(23, 59, 59)


def parse_directives(
    meta_tags: Iterable[tuple[str, str]], headers: Iterable[str], agent: str
) -> set[str]:
    """Return, in normal form, the supported directives that apply to the product token `agent`.

    `meta_tags` are the names and contents of meta tags, and `headers` the X-Robots-Tag values.
    """
    texts = [content for name, content in meta_tags if name.strip().lower() in ("robots", agent)]
    for header in headers:
        applies = True
        for part in _SEPARATOR.split(header.lower()):
            if prefix := _AGENT_PREFIX.match(part):
                applies = prefix[1] in (agent, "robots")
                part = prefix[2]
            if applies:
                texts.append(part)
    if not texts:
        return set()
    text = " ".join(";".join(texts).lower().split())
    words = set(re.split(r"[ ,;]+", text.replace(": ", ":")))
    directives = words & _FLAGS
    if "none" in words:
        directives |= {"noindex", "nofollow"}
    if limits := _MAX_SNIPPET.findall(text):
        directives.add(f"{_MAX_SNIPPET_PREFIX}{min(map(int, limits))}")
    if "unavailable" in text and (expiry := _find_earliest_expiry(text)):
        directives.add(f"{_EXPIRY_PREFIX}{expiry.replace(tzinfo=None).isoformat('T', 'seconds')}Z")
    return directives


def get_snippet_limit(directives: Iterable[str]) -> int | None:
    """Return the maximum snippet length in characters, or None if there is no limit."""
    limits = []
    for directive in directives:
        if directive == "nosnippet":
            return 0
        if directive.startswith(_MAX_SNIPPET_PREFIX):
            with suppress(ValueError):
                limits.append(int(directive.removeprefix(_MAX_SNIPPET_PREFIX)))
    return min((limit for limit in limits if limit >= 0), default=None)


def get_expiry_time(directives: Iterable[str]) -> int | None:
    """Return the earliest `unavailable_after` time in seconds since 1970, or None."""
    expiry = _find_earliest_expiry(";".join(directives).lower())
    return max(0, int(expiry.timestamp())) if expiry else None


def is_expired(directives: Iterable[str], now: float) -> bool:
    expiry_time = get_expiry_time(directives)
    return expiry_time is not None and expiry_time <= now


def allows_snapshot(directives: Collection[str], now: float) -> bool:
    """Return whether a full copy of the page may be shown at `now`."""
    is_limited = "noarchive" in directives or get_snippet_limit(directives) is not None
    return not (is_limited or is_expired(directives, now))


def select_display_directives(directives: Iterable[str]) -> set[str]:
    """Return the directives that restrict a snippet or set an expiry time."""
    prefixes = ("nosnippet", _MAX_SNIPPET_PREFIX, _EXPIRY_PREFIX)
    return {directive for directive in directives if directive.startswith(prefixes)}


def _find_earliest_expiry(text: str) -> datetime | None:
    """Return the earliest valid `unavailable_after` value in the lower-case `text`."""
    values = _EXPIRY.findall(_NEXT_DIRECTIVE.sub(";", _DATE_COMMA.sub(" ", text)))
    return min(filter(None, map(_parse_datetime, values)), default=None)


def _parse_datetime(value: str) -> datetime | None:
    """Parse an ISO 8601, RFC 822 or RFC 850 date into UTC. Return None if it is invalid.

    A value without a known zone is in UTC, and one without a time means the end of that day.
    """
    value = value.strip(" \"'").upper()
    for parse in (_parse_iso_date, datetime.fromisoformat, _parse_rfc_date):
        with suppress(ValueError, OverflowError):
            parsed = parse(value)
            return parsed.replace(tzinfo=parsed.tzinfo or UTC).astimezone(UTC)
    return None


def _parse_iso_date(value: str) -> datetime:
    """Return the end of the day for `value`, an ISO 8601 date without a time."""
    return datetime.combine(date.fromisoformat(value), _END_OF_DAY)


def _parse_rfc_date(value: str) -> datetime:
    """Parse an email-style date, or a year-first date with an email-style time and zone."""
    if match := _YEAR_FIRST.match(value):
        day = date(*map(int, match.groups()))
        value = f"{day.ctime()[4:10]} {day.year} {value[match.end() :]}"
    value = _WEEKDAY.sub("", value)
    return parsedate_to_datetime(value if ":" in value else f"{value} {_END_OF_DAY}")
