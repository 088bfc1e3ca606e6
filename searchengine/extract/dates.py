"""Finds calendar dates in text and in URL paths."""

import re
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta
from html import escape

from turbohtml.extract import DateExtraction, dates

_MIN_DATE = date(1900, 1, 1)
_YEAR = r"(?:19|20)\d\d"
YEAR_PATTERN = re.compile(rf"(?<!\d){_YEAR}(?!\d)")
_YEAR_FIRST_DATE = re.compile(
    rf"(?<!\d)({_YEAR}) ?[-/.年년] ?(\d\d?) ?[-/.月월] ?(\d\d(?=\d\d:)|\d\d?(?!\d))"
)
_COMPACT_DATE = re.compile(rf"({_YEAR})(\d\d)(\d\d)(?:T.*|\d{{4}}|\d{{6}})?")
_SLASHED_DATE = re.compile(rf"(?<![\d/])(\d\d?)/(\d\d?)/({_YEAR})(?!\d)")
_PATH_DATE = re.compile(rf"[/_t-]({_YEAR})[-/_]?([01]\d)[-/_]?([0-3]\d)(?=[-/_.]|$)")
# Text that hides a month's name from turbohtml: "Sept. 3rd", "3 de mayo de", "03-Sep-2024".
_MONTH_NOISE = re.compile(
    r"(?<=Sep)t\b\.?|(?<=[a-z]{3})[.-]|-(?=[A-Z])| de(?= )|(?<=\d)(?:st|nd|rd|th)(?: of)?\b"
)
_MAX_TEXT_LENGTH = 200


def _format_date(year: str, month: str, day: str) -> str:
    """Return the date as YYYY-MM-DD, or an empty string if it cannot be a publication date."""
    with suppress(ValueError):
        parsed_date = date(int(year), int(month), int(day))
        # A future date belongs to an event.
        if _MIN_DATE <= parsed_date <= datetime.now(UTC).date() + timedelta(1):
            return parsed_date.isoformat()
    return ""


def find_date(text: str, *, month_first: bool = False) -> str:
    """Return the date in `text` as YYYY-MM-DD, or an empty string.

    With `month_first`, 05/06/2024 is in May, and otherwise in June.
    """
    text = text[:_MAX_TEXT_LENGTH]
    if match := _YEAR_FIRST_DATE.search(text) or _COMPACT_DATE.fullmatch(text):
        return _format_date(*match.groups())
    if match := _SLASHED_DATE.search(text):
        month, day = match.group(1, 2) if month_first else match.group(2, 1)
        return _format_date(match[3], month, day) or _format_date(match[3], day, month)
    if not YEAR_PATTERN.search(text):
        return ""
    text = " ".join(_MONTH_NOISE.sub(" ", text).split()).replace(" ,", ",")
    options = DateExtraction(original=True, min_date=_MIN_DATE, extensive_search=False)
    result = dates(f"<time>{escape(text)}</time>", options)
    return result.date if result else ""


def find_date_in_path(url: str) -> str:
    match = _PATH_DATE.search(url.partition("?")[0], len("https://"))
    return _format_date(*match.groups()) if match else ""


def count_days_between(first_date: str, second_date: str) -> int:
    return abs(date.fromisoformat(first_date) - date.fromisoformat(second_date)).days
