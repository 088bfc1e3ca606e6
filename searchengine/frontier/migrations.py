"""The format conversions that both back ends apply when they migrate a frontier.

Version 2 stores a reason's fields, whereas version 1 stored the text that `status` displays.
"""

import re
from typing import Any

from searchengine.reasons import Reason

_VERSION_1_PATTERNS: dict[Any, re.Pattern[str]] = {
    "refused": re.compile(r"refused: (?P<rule>\w+) ?(?P<detail>[^\t]*)"),
    "redirect": re.compile(
        r"redirect (?P<detail>\d+) to (?P<target>\S+?)(?:, refused: (?P<rule>\w+))?"
    ),
    "listing": re.compile(r"listing of (?P<detail>\d+) URLs"),
}


def migrate_reason_to_version_2(stored: str) -> str:
    """Return the reason `stored` in the format of version 2. The conversion is idempotent."""
    for cause, pattern in _VERSION_1_PATTERNS.items():
        if match := pattern.fullmatch(stored):
            fields: dict[str, Any] = match.groupdict()
            return Reason(cause, **fields).encode()
    return stored
