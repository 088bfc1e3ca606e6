"""The CONTENT_SELECTORS setting: CSS selectors that identify the main text of particular sites."""

from collections.abc import Mapping

from searchengine.errors import InvalidInputError
from searchengine.urls.normalization import get_host, get_path_and_query
from searchengine.urls.user_input import parse_url_candidates

# Maps a host name followed by a path prefix to a CSS selector.
ContentSelectors = dict[str, str]


def validate_selectors(setting: Mapping[str, str]) -> ContentSelectors:
    """Return `setting` with normalized keys. Raise InvalidInputError for a bad key or selector."""
    selectors = {}
    for site, selector in setting.items():
        from turbohtml import Element  # Not imported for the usual, empty setting.

        try:
            url = parse_url_candidates(str(site).lstrip("*."), allow_single_label=True)[0]
            Element("p").select(selector)
        except (InvalidInputError, ValueError, TypeError) as error:
            raise InvalidInputError(f"CONTENT_SELECTORS, for {site!r}: {error}") from None
        selectors[get_host(url) + get_path_and_query(url)] = selector
    return selectors


def find_selector(url: str, selectors: ContentSelectors) -> str:
    """Return the selector for `url`, or "". The longest domain wins, and then the longest path."""
    labels = get_host(url).split(".")
    for start in range(len(labels) if selectors else 0):
        location = ".".join(labels[start:]) + get_path_and_query(url)
        if prefixes := [prefix for prefix in selectors if location.startswith(prefix)]:
            return selectors[max(prefixes, key=len)]
    return ""
