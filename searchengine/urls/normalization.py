"""Resolves URLs as a browser does, normalizes them to identify pages, and returns their parts.

A page's links are resolved in bulk, with few calls to the URL parser.
Most links consist of a *stem*, such as `/`, `../` or `http://host/`, followed by a path and query
that parsing and normalization would not change. Only the stem is resolved, once for all the links
that share it.
"""

import re
from functools import cache, lru_cache
from typing import TYPE_CHECKING
from urllib.parse import quote

import ada_url

from searchengine.system.cache import GenerationalCache

if TYPE_CHECKING:
    from tldextract import TLDExtract

WEB_SCHEMES = ("http://", "https://")

TRACKING_PARAMETER_NAMES = (
    r"utm_\w+|gclid|fbclid|msclkid|yclid|spm|jsessionid|phpsessid|aspsessionid\w*"
)
_TRACKING_PARAMETER = re.compile(rf"(?:{TRACKING_PARAMETER_NAMES})=", re.IGNORECASE)
_PATH_SESSION = re.compile(r";jsessionid=[^/;]*", re.IGNORECASE)
_CREDENTIALS = re.compile(r"^(\w+://)[^/]*@")
_NEEDS_NORMALIZATION = re.compile(r"[#?;@]")
_NON_ASCII = re.compile(r"[^\x00-\x7f]")
# Browsers decode these charsets as gb18030, but encode them without its four-byte forms.
_QUERY_CODECS = {"gb18030": "gbk"}


_STEM = r"https?://[a-z0-9][a-z0-9.:-]*+/|//[a-z0-9][a-z0-9.:-]*+/|/|(?:\.\.?/)*+"
_SAFE_CHARACTERS = r"[A-Za-z0-9_~,=+/-]*+"
# No segment starts with a dot, and no dot is escaped.
_PATH = rf"(?=[A-Za-z0-9_~%-]){_SAFE_CHARACTERS}(?:(?:\.(?<!/\.)|%(?!2[eE])){_SAFE_CHARACTERS})*+"
_QUERY = rf"\?(?:(?!(?i:{TRACKING_PARAMETER_NAMES})=)[A-Za-z0-9_~.,=%+/:-]++&?)++"
# Captures a stem and the remainder, or else the whole href. The text of a fragment is dropped.
_HREF_LINE = re.compile(
    rf"({_STEM})({_PATH}(?:{_QUERY}|))(?:\n|#.*+\n)|([^#\n]*+#?).*+\n", re.ASCII
)
_MAX_CACHED_LENGTH = 300
_CACHE_ENTRY_BYTES = 150

# The resolved form of absolute stems and hrefs, which is the same on every page.
_absolute_url_cache: GenerationalCache[str, str] = GenerationalCache(4 << 20)


def resolve_url(href: str, base_url: str | None = None, charset: str = "utf-8") -> str:
    """Resolve `href` against `base_url` as a browser does. Raise ValueError if it is invalid.

    `charset` is the encoding of the page, which also applies to non-ASCII text in the query.
    """
    if not href.isascii() and not charset.startswith("utf"):
        href = _encode_query(href, _QUERY_CODECS.get(charset, charset))
    url: str = ada_url.normalize_url(href) if base_url is None else ada_url.join_url(base_url, href)
    return url


def _encode_query(href: str, codec: str) -> str:
    def encode_character(match: re.Match[str]) -> str:
        try:
            return quote(match[0].encode(codec))
        except UnicodeError, LookupError:
            return quote(f"&#{ord(match[0])};")

    before_fragment, hash_mark, fragment = href.partition("#")
    path, question_mark, query = before_fragment.partition("?")
    return path + question_mark + _NON_ASCII.sub(encode_character, query) + hash_mark + fragment


def strip_ignored_parts(url: str) -> str:
    """Return `url` without its credentials, fragment, session ids and tracking parameters."""
    if not _NEEDS_NORMALIZATION.search(url):
        return url
    path, _, query = url.partition("#")[0].partition("?")
    path = strip_credentials(path)
    if ";" in path and path.startswith(WEB_SCHEMES):
        origin = get_origin(path)
        path = ada_url.normalize_url(origin + _PATH_SESSION.sub("", path[len(origin) :]))
    if _TRACKING_PARAMETER.search(query):
        query = "&".join(part for part in query.split("&") if not _TRACKING_PARAMETER.match(part))
    return f"{path}?{query}" if query else path


def strip_credentials(url: str) -> str:
    return _CREDENTIALS.sub(r"\1", url) if "@" in url else url


def normalize_url(href: str, base_url: str | None = None, charset: str = "utf-8") -> str:
    """Return the URL that identifies the page at `href`. Raise ValueError if `href` is invalid."""
    return strip_ignored_parts(resolve_url(href, base_url, charset))


def append_hash_route(url: str, href: str) -> str:
    """Return `url`, the normalized form of `href`, with the fragment of `href` if it is a route.

    A route is a fragment that starts with `/` or `!`, by which a script selects the page to show.
    """
    fragment = href.partition("#")[2].partition("#")[0].strip()
    if not (url.startswith(WEB_SCHEMES) and fragment[:1] in ("/", "!") and fragment.strip("/!")):
        return url
    return resolve_url(f"{url}#{fragment}".encode(errors="replace").decode())


def get_origin(url: str) -> str:
    """Return `scheme://host[:port]` of the normalized HTTP(S) `url`."""
    return url[: url.index("/", 8)]


def get_path_and_query(url: str) -> str:
    return url[url.index("/", 8) :]


def get_host(url: str) -> str:
    """Return the host of the normalized HTTP(S) `url`, without its port or a trailing dot."""
    authority = url.split("/", 3)[2]
    if ":" in authority and authority[-1] != "]":
        authority = authority.rpartition(":")[0]
    return authority.rstrip(".") or authority


def is_front_page(url: str) -> bool:
    return url.count("/") == 3 and url.endswith("/")


def get_port(url: str) -> int:
    port = get_origin(url).rpartition(":")[2]
    default_port = 443 if url[4] == "s" else 80
    return int(port) if port.isdigit() else default_port


@cache
def load_public_suffix_list() -> TLDExtract:
    # A module-level import would add a tenth to the start-up time of every command.
    from tldextract import TLDExtract

    return TLDExtract(suffix_list_urls=(), cache_dir=None, include_psl_private_domains=True)


def is_ip_literal(host: str) -> bool:
    return host[0] == "[" or host.rpartition(".")[2].isdigit()


@lru_cache(maxsize=16384)
def get_domain(host: str) -> str:
    """Return the registered domain of `host`. An IP address is its own domain."""
    if is_ip_literal(host) or host.count(".") < 2:
        return host
    domain = load_public_suffix_list()(host).top_domain_under_public_suffix
    return domain or ".".join(host.split(".")[-2:])


def has_public_suffix(host: str) -> bool:
    return bool(load_public_suffix_list()(host).suffix)


def resolve_hrefs(hrefs: list[str], base_url: str, charset: str) -> list[str]:
    """Return the normalized URL for each of `hrefs`, or an empty string where it is invalid."""
    if not hrefs or not base_url.startswith(WEB_SCHEMES):
        return [resolve_href(href, base_url, charset) for href in hrefs]
    matches = _HREF_LINE.findall("\n".join(hrefs) + "\n")
    if len(matches) != len(hrefs):
        return resolve_hrefs([href.replace("\n", "") for href in hrefs], base_url, charset)
    get_cached = _absolute_url_cache.current_generation.get
    page_cache = _PageUrlCache(base_url, charset)
    # This runs for every link of every page, so a cache hit makes no Python-level call.
    return [
        (prefix := get_cached(stem) or page_cache[stem or "./"]) and prefix + remainder
        if remainder
        else get_cached(whole_href) or page_cache[whole_href]
        for stem, remainder, whole_href in matches
    ]


def resolve_absolute_url(url: str) -> str:
    match = _HREF_LINE.fullmatch(url + "\n")
    if match and match[2] and url.startswith(WEB_SCHEMES):
        prefix = _resolve_cached_absolute_href(match[1])
        return prefix and prefix + match[2]
    return resolve_href(url, None)


def _resolve_cached_absolute_href(href: str) -> str:
    size = _CACHE_ENTRY_BYTES + 2 * len(href)
    url = _absolute_url_cache.get(href, size)
    if url is None:
        url = resolve_href(href, None)
        _absolute_url_cache.put(href, url, size)
    return url


class _PageUrlCache(dict[str, str]):
    """Maps the hrefs of one page to their URLs, resolving each on its first lookup.

    An href that depends only on the page's origin or directory is also cached across pages.
    """

    def __init__(self, base_url: str, charset: str) -> None:
        self._base_url = base_url
        self._root_url = get_origin(base_url) + "/"
        self._directory_url = base_url.partition("#")[0].partition("?")[0].rpartition("/")[0] + "/"
        self._charset = charset

    def __missing__(self, href: str) -> str:
        if len(href) > _MAX_CACHED_LENGTH:
            url = resolve_href(href, self._base_url, self._charset)
        elif href.startswith(WEB_SCHEMES) and href.isascii():
            url = _resolve_cached_absolute_href(href)
        elif href[:1] == "/":
            url = _resolve_cached_href(href, self._root_url, self._charset)
        elif href[:1] == ".":
            url = _resolve_cached_href(href, self._directory_url, self._charset)
        else:
            url = resolve_href(href, self._base_url, self._charset)
        self[href] = url
        return url


def resolve_href(href: str, base_url: str | None, charset: str = "utf-8") -> str:
    """Return the normalized URL for `href`, or an empty string if it is invalid."""
    try:
        return normalize_url(href, base_url, charset)
    except ValueError:
        return ""


_resolve_cached_href = lru_cache(maxsize=16_000)(resolve_href)
