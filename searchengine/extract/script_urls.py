"""Finds page URLs in scripts and click handlers, without running them."""

import re
from collections.abc import Iterable, Iterator
from functools import lru_cache, partial
from random import Random

from ahocorasick_rs import BytesAhoCorasick, MatchKind

from searchengine.urls.normalization import WEB_SCHEMES, get_host, get_origin, resolve_hrefs

MAX_SPECULATIVE_URLS = 2000
MAX_STRINGS = 20_000
_MAX_REDIRECTS = 4

_NAVIGATION_TEMPLATE = (
    r"""(?:\blocation(?:\.href)?\s*=|\blocation\.(?:replace|assign)\s*\(|\bnavigate\s*\({}"""
    r""")\s*\\?(["'])([^"'<>\n]{{1,2000}}?)\\?\1(?!\s*\+)"""
)
_REDIRECT = re.compile(_NAVIGATION_TEMPLATE.format(""))
_CLICK_NAVIGATION = re.compile(_NAVIGATION_TEMPLATE.format(r"|\bopen\s*\("))
# A handler may also pass a page's URL to a function that the site defines.
_CLICK_CALL = re.compile(r"""\w\(\s*(["'])([\w./:%-]+\.s?html?)\1\s*[,)]""")
_DESTRUCTIVE_HANDLER = re.compile(r"confirm|del|remove", re.IGNORECASE)

# The first bytes of a string literal that may be a path, whose slash may be escaped, or a URL. The
# search takes twice as long if "http" has a quote before it too.
_PATH_STARTS = [
    quote + slash for quote in (b'"', b"'") for slash in (b"/", b"\\/", b"\\\\", b"\\u")
]
_LITERAL_STARTS = BytesAhoCorasick([*_PATH_STARTS, b"http"], MatchKind.LeftmostFirst)
# The rest of such a literal. It captures the scheme, and the text from the first slash.
_URL_LITERAL = re.compile(
    rb"""(?:["']|(?<=["'])(https?:))(\\*+(?:/|(?<=\\)u002F)[^"'\t-\r <>{}$*|^()\[\]`]{1,500}+)"""
    rb"""["'](?!\s*\+)"""
)
# The text before a literal that is an object value or array item. It is matched in reverse, and
# captures the reversed key.
_REVERSED_DATA_CONTEXT = re.compile(rb"""\\*+\s*+(?::\s*+["']?\\*+([\w@-]*+)|\[|,\s*+["'])""")
_CONTEXT_LENGTH = 48
_NON_PAGE_KEY = re.compile(
    r"api|ajax|endpoint|action|src|im(?:g|age)|pic|icon|logo|thumb|avatar|cdn|base|prefix|root"
    r"|assets?|public|callback|track|beacon|report|upload|socket|cookie|context|^@type|^page$"
)
_REQUEST_CALLS = (b"ajax", b"axios", b"fetch", b"post", b"request", b"open")
_PAGE_SUFFIXES = frozenset(("html", "htm", "shtml", "php", "asp", "aspx", "jsp", "do", "pdf"))
_NON_PAGE_PATH = re.compile(
    r"/(?:_?api|ajax|rest|rpc|graphql|oauth2?|wp-json|wp-admin|wp-content|wp-includes|_next|_nuxt"
    r"|cdn-cgi|static|assets|node_modules)(?:[/?.]|$)|/:\w|ajax="
)
_NON_PAGE_HOST = re.compile(r"api\b|cdn|static|img|image|assets|auth|gateway")
_ESCAPE = re.compile(r"\\+(?:u([0-9a-fA-F]{4}))?")


def find_redirect_targets(scripts: Iterable[str]) -> list[str]:
    """Return the first hrefs to which `scripts` navigate.

    The navigation may be conditional, so it is reliable only on a page without other content.
    """
    literals = (match[2] for script in scripts for match in _REDIRECT.finditer(script))
    return [*map(_unescape_literal, dict.fromkeys(literals))][:_MAX_REDIRECTS]


def find_speculative_urls(
    scripts: Iterable[str],
    click_handlers: Iterable[str],
    base_url: str,
    charset: str,
    domain: str,
    max_strings: int = MAX_STRINGS,
) -> list[str]:
    """Return the probable page URLs in `scripts` and `click_handlers`, normalized.

    Only URLs on `domain` and its subdomains are included. If more than `max_strings` literals may
    be paths or URLs, a random sample of that many is examined.
    """
    code = b"\n".join(map(str.encode, scripts))
    starts = _LITERAL_STARTS.find_matches_as_indexes(code)
    if not (starts or click_handlers):
        return []
    offsets = _select_offsets(starts, max_strings, includes_urls=domain.encode() in code)
    hrefs = [*_iter_click_targets(click_handlers), *_iter_data_hrefs(code, offsets, domain)]
    if not (hrefs and base_url.startswith(WEB_SCHEMES)):
        return []
    urls = [*dict.fromkeys(resolve_hrefs(hrefs, base_url, charset))]
    # Most URLs have the page's own origin, and testing a prefix is faster than parsing a host.
    prefixes = (get_origin(base_url) + "/",) if _is_on_domain(base_url, domain) else ()
    local_urls = [url for url in urls if url.startswith(prefixes) or _is_on_domain(url, domain)]
    return local_urls[:MAX_SPECULATIVE_URLS]


def _is_on_domain(url: str, domain: str) -> bool:
    return url.startswith(WEB_SCHEMES) and f".{get_host(url)}".endswith(f".{domain}")


def _iter_click_targets(handlers: Iterable[str]) -> Iterator[str]:
    for handler in dict.fromkeys(handlers):
        match = _CLICK_NAVIGATION.search(handler) or _CLICK_CALL.search(handler)
        if match and not _DESTRUCTIVE_HANDLER.search(handler, 0, match.start(2)):
            yield _unescape_literal(match[2])


def _select_offsets(
    starts: list[tuple[int, int, int]], max_count: int, *, includes_urls: bool
) -> list[int]:
    """Return the offsets of the matches of `_LITERAL_STARTS`, or a sample of `max_count`."""
    offsets = [start for index, start, _ in starts if includes_urls or index < len(_PATH_STARTS)]
    return sorted(Random(0).sample(offsets, max_count)) if len(offsets) > max_count else offsets


def _iter_data_hrefs(code: bytes, offsets: list[int], domain: str) -> Iterator[str]:
    """Yield the probable page hrefs among the literals that start at `offsets` in `code`."""
    encoded_domain = domain.encode()
    # A page may have thousands of literals, so the cheapest checks come first.
    decided_literals = set()
    for match in filter(None, map(partial(_URL_LITERAL.match, code), offsets)):
        scheme, literal = match.groups(b"")
        is_absolute = literal.startswith((b"//", b"\\/\\/")) or scheme
        if (is_absolute and encoded_domain not in literal) or literal in decided_literals:
            continue
        href = _unescape_literal(literal.decode())
        if not _may_be_page_href(href):
            decided_literals.add(literal)
        elif _is_page_data(code, match.start() - bool(scheme)):
            decided_literals.add(literal)
            yield scheme.decode() + href


def _is_page_data(code: bytes, offset: int) -> bool:
    """Return whether the literal at `offset` is a value or an item that may hold a page's URL."""
    context = _REVERSED_DATA_CONTEXT.match(code[max(0, offset - _CONTEXT_LENGTH) : offset][::-1])
    return bool(context and _may_be_page_key(context[1])) and not _is_request_argument(code, offset)


def _may_be_page_href(href: str) -> bool:
    host = ""
    if href[:2] == "//":
        host = href[2:].partition("/")[0]
        href = href[2 + len(host) :]
    _, dot, suffix = href.partition("?")[0].rpartition("/")[2].rpartition(".")
    if (dot and suffix not in _PAGE_SUFFIXES and not suffix[:1].isdigit()) or href[-1:] in "=&?_-":
        return False
    return not (_NON_PAGE_PATH.search(href) or (host.count(".") > 1 and _is_non_page_host(host)))


@lru_cache(maxsize=1024)
def _is_non_page_host(host: str) -> bool:
    return bool(_NON_PAGE_HOST.search(host.partition(".")[0]))


@lru_cache(maxsize=1024)
def _may_be_page_key(reversed_key: bytes | None) -> bool:
    return not (reversed_key and _NON_PAGE_KEY.search(reversed_key[::-1].decode().lower()))


def _is_request_argument(code: bytes, offset: int) -> bool:
    """Return whether `offset` in `code` is among the arguments of a call that sends a request."""
    parenthesis_offset = code.rfind(b"(", max(0, offset - 4 * _CONTEXT_LENGTH), offset)
    is_in_call = parenthesis_offset > 0 and code.find(b")", parenthesis_offset, offset) < 0
    return is_in_call and code.endswith(_REQUEST_CALLS, 0, parenthesis_offset)


def _unescape_literal(literal: str) -> str:
    literal = literal.replace("\\u002F", "/")  # It is by far the most common escape.
    if "\\u" not in literal:
        return literal.replace("\\", "")
    text = _ESCAPE.sub(lambda escape: chr(int(escape[1], 16)) if escape[1] else "", literal)
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
