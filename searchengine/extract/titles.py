"""Splits a page's title at its separators, and removes the names of the site and section."""

import re
from collections.abc import Collection, Iterable

# A hyphen or underscore without spaces separates only next to a Han character, so that "pg_dump"
# stays one part.
_SEPARATOR = re.compile(
    r"(\s*[|｜丨]\s*|\s*[–•»]\s+|\s+(?:[-—·«›/_:]|--|::|——)\s+|: | \[(?=[^\]]*\]$)"
    r"|(?<=[\u3001-\u9fff\uff01-\uff1f”]) ?(?:[-_]+|—(?!—)) ?|[-_]+ ?(?=[\u3400-\u9fff]))"
)
# These separators are just as common inside a page's own title.
_WEAK_SEPARATORS = (":", "[", "/")
_NON_WORD = re.compile(r"[\W_]+")
_MAX_SITE_NAME_LENGTH = 30
_MAX_SPLITS = 12


def split_title(title: str) -> list[str]:
    """Return the parts of `title` between separators, such as the page, section and site names."""
    return [*filter(None, map(str.strip, _SEPARATOR.split(title)[::2]))]


def normalize_name(text: str) -> str:
    """Return `text` in lower case, with only its letters and digits."""
    return _NON_WORD.sub("", text.lower())


def remove_site_names(title: str, headings: Iterable[str], site_names: Collection[str]) -> str:
    """Return the part of `title` that names the page itself.

    That is the longest run of parts that equals one of `headings`. Otherwise it is `title` without
    the `site_names` at its ends or, if it has none, without a short last part. `site_names` must be
    normalized by `normalize_name`.
    """
    tokens = _SEPARATOR.split(title, _MAX_SPLITS)  # Parts alternate with separators.
    parts = [normalize_name(part) for part in tokens[::2]]
    ignored_parts = {"", *site_names}
    start, end = 0, len(parts)
    while end > 1 and parts[end - 1] in ignored_parts:
        end -= 1
    while start < end - 1 and parts[start] in ignored_parts:
        start += 1
    heading_names = {*map(normalize_name, headings)} - ignored_parts
    spans = [(first, stop) for first in range(start + 1) for stop in range(len(parts), start, -1)]
    spans += [
        (first, end)
        for first in range(start + 1, end)
        if 2 * sum(map(len, parts[first:end])) > sum(map(len, parts[start:end]))
    ]
    if matches := [span for span in spans if "".join(parts[slice(*span)]) in heading_names]:
        start, end = matches[0]
    elif (
        start == 0
        and 1 < end == len(parts)
        and tokens[-2].strip() not in _WEAK_SEPARATORS
        and not parts[-1].isdigit()
        and len(parts[-1]) <= _MAX_SITE_NAME_LENGTH
    ):
        end -= 1
    return "".join(tokens[2 * start : 2 * end - 1]).strip()
