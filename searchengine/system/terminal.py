"""Sanitizes crawled text for output to a terminal or a spreadsheet."""

import re

_CONTROL_CHARACTER = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def sanitize_text(text: str) -> str:
    """Replace the control characters in `text`, except tabs and line feeds, with U+FFFD."""
    return _CONTROL_CHARACTER.sub("\ufffd", text.replace("\r\n", "\n"))


def sanitize_line(text: str) -> str:
    return sanitize_text(" ".join(text.split()))


def escape_formula(text: str) -> str:
    return "'" + text if text.lstrip().startswith(("=", "+", "-", "@")) else text
