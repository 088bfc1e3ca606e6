"""User-supplied regular expressions, matched against URLs in bounded time.

It also generates the `allow` patterns that keep a crawl under the directories of its seeds.
"""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from urllib.parse import unquote

from searchengine.errors import InvalidInputError
from searchengine.urls.normalization import get_domain, get_host, get_path_and_query

MAX_PATTERN_LENGTH = 1000
_TIMEOUT_SECONDS = 0.02
# Python syntax that RE2 interprets differently. \Z is translated, and the rest bypasses RE2.
_END_ANCHOR = re.compile(r"(?<!\\)((?:\\\\)*)\\Z")
_PYTHON_ONLY_SYNTAX = re.compile(r"\{,|\[:")


# A sitemap or a feed lists pages anywhere on its site.
_LISTING_NAME = re.compile(r"feeds?|rss|atom|sitemap.*|.*\.(?:xml|rss|atom|rdf|gz)", re.IGNORECASE)
_ANY_PORT = r"(:\d+)?"


class UrlPattern:
    """A regular expression `text`, from the setting or option `name`, that cannot hang on any URL.

    RE2 matches it in linear time if possible. RE2 has no lookarounds or backreferences, so a
    pattern with those runs in the `regex` module with a timeout.
    """

    def __init__(self, name: str, text: str) -> None:
        try:
            re.compile(text)
        except (re.error, OverflowError, RecursionError) as error:
            raise InvalidInputError(
                f"{name}: {text!r} is not a regular expression: {error}"
            ) from None
        self.text = text
        self._search = _compile_search_function(text)

    def matches_url(self, url: str, *, on_timeout: bool = True) -> bool:
        """Return whether the pattern occurs in `url`, or `on_timeout` if the search times out.

        A non-ASCII pattern is also matched against the percent-decoded `url`.
        """
        try:
            return self._search(url) is not None or (
                not self.text.isascii() and self._search(unquote(url)) is not None
            )
        except TimeoutError:
            return on_timeout


@lru_cache(maxsize=256)
def _compile_search_function(text: str) -> Callable[[str], object]:
    import re2

    if text.isascii() and not _PYTHON_ONLY_SYNTAX.search(text):
        options = re2.Options()
        options.log_errors = False
        options.never_capture = True
        with suppress(re2.error):
            search: Callable[[str], object] = re2.compile(
                _END_ANCHOR.sub(r"\1\\z", text), options
            ).search
            return search
    import regex

    return partial(regex.compile(text).search, timeout=_TIMEOUT_SECONDS)


def validate_pattern(text: str) -> UrlPattern:
    """Compile the `--pattern` option `text`. Raise InvalidInputError if it is unusable."""
    if len(text) > MAX_PATTERN_LENGTH or not text.isprintable():
        raise InvalidInputError(
            f"--pattern takes up to {MAX_PATTERN_LENGTH:,} printable characters"
        )
    pattern = UrlPattern("--pattern", text)
    if pattern.matches_url(""):
        raise InvalidInputError(f"--pattern: {text!r} would match every URL")
    if not text.isascii():
        raise InvalidInputError(
            f"--pattern: {text!r} is not ASCII; URLs are matched percent-encoded,"
            " as status shows them"
        )
    return pattern


def get_seed_directory(url: str) -> str:
    """Return the directory to which the seed `url` confines a crawl, with a trailing slash.

    That is the parent of a page, and the root for a sitemap or a feed. A single segment without a
    suffix, as in `/docs`, is treated as a directory.
    """
    path = get_path_and_query(url).partition("?")[0].partition("#")[0]
    if _LISTING_NAME.fullmatch(path.rstrip("/").rpartition("/")[2]):
        return "/"
    parent, _, name = path.rpartition("/")
    return f"{path}/" if name and not parent and "." not in name else f"{parent}/"


def build_allow_patterns(seeds: Sequence[str]) -> list[str]:
    """Return patterns that confine each seed's domain to its seeds' directories.

    The last pattern admits every other domain, so a seed that is added later is not confined. The
    list is empty if no seed needs confining.
    """
    locations = dict.fromkeys(
        (get_host(url).removeprefix("www."), get_seed_directory(url)) for url in seeds
    )
    confined_domains = dict.fromkeys(
        get_domain(host) for host, _ in locations if (host, "/") not in locations
    )
    patterns = [
        # A site may redirect between its names with and without "www.".
        rf"^https?://(www\.)?{re.escape(host)}{_ANY_PORT}{_escape_path(directory)}"
        for host, directory in locations
        if get_domain(host) in confined_domains
    ]
    if not patterns:
        return []
    domains = "|".join(map(re.escape, confined_domains))
    return [*patterns, rf"^https?://(?!([^/]*\.)?({domains})\.?{_ANY_PORT}/)"]


def _escape_path(directory: str) -> str:
    """Return a pattern for `directory`, with or without its trailing slash, and its subtree."""
    if directory == "/":
        return directory
    # A TOML literal string cannot hold a single quote.
    return re.escape(directory.removesuffix("/")).replace("'", r"\x27") + r"(/|\?|$)"
