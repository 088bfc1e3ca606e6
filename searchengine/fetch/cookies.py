"""A bounded cookie jar (RFC 6265), made of plain lists so that it can be stored as JSON."""

import hmac
import math
import re
import secrets
from collections.abc import Iterable
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any, NamedTuple

from searchengine.urls.normalization import get_domain, get_host, get_origin

MAX_COOKIES = 20
MAX_JAR_BYTES = 8192
_MAX_COOKIE_BYTES = 4096
REDACTED_VALUE_PREFIX = "(hidden)"
_SALT = secrets.token_bytes()

_CONTROL_CHARACTER = re.compile(r"[\0-\x08\n-\x1f\x7f]")
# `str.strip` would also remove the bytes 0x85 and 0xA0, which can end a UTF-8 character.
_WHITESPACE = " \t"

CookieJar = list[list[Any]]
# The name and value of each cookie, in the order of a Cookie header. A name can repeat.
CookiePairs = list[tuple[str, str]]


class Cookie(NamedTuple):
    """One cookie. A jar stores its fields by position, so their order is a storage format.

    `name` and `value` are bytes decoded as Latin-1, which preserves any encoding.
    """

    # With a leading dot, it also matches subdomains.
    domain: str
    name: str
    value: str
    path: str = "/"
    secure: bool = False
    # A Unix time, or 0 for a cookie that does not expire.
    expires: float = 0


def apply_set_cookie_headers(
    jar: CookieJar, url: str, headers: Iterable[bytes], now: float, limit_factor: int = 1
) -> CookieJar:
    """Return a copy of `jar`, updated with the Set-Cookie `headers` of the response to `url`.

    The oldest cookies are evicted once the jar exceeds `limit_factor` times its limits.
    """
    received = (_parse_set_cookie(header.decode("latin-1"), url, now) for header in headers)
    cookies = {
        (cookie.domain, cookie.name, cookie.path): cookie
        for cookie in [*(Cookie(*fields) for fields in jar), *filter(None, received)]
    }
    unexpired = [cookie for cookie in cookies.values() if (cookie.expires or math.inf) > now]
    retained = unexpired[-limit_factor * MAX_COOKIES :]
    while sum(len(c.name + c.value + c.path) for c in retained) > limit_factor * MAX_JAR_BYTES:
        del retained[0]
    return list(map(list, retained))


def select_cookies(jar: CookieJar, url: str, now: float) -> CookiePairs:
    """Return the cookies to send to `url`: longest path first, then oldest (RFC 6265, 5.4)."""
    host = get_host(url)
    path = _get_url_path(url)
    matching = {
        (cookie.domain.lstrip("."), cookie.name, cookie.path): cookie
        for cookie in (Cookie(*fields) for fields in jar)
        if _matches_domain(cookie.domain, host)
        and _matches_path(cookie.path, path)
        and (url[4] == "s" or not cookie.secure)
        and (cookie.expires or math.inf) > now
    }
    ordered = sorted(matching.values(), key=lambda cookie: -len(cookie.path))
    return [(cookie.name, cookie.value) for cookie in ordered]


def merge_cookies(older: CookiePairs, newer: CookiePairs) -> CookiePairs:
    """Return `newer`, after the cookies of `older` that have other names."""
    replaced_names = {name for name, _ in newer}
    return [pair for pair in older if pair[0] not in replaced_names] + newer


def format_cookie_header(cookies: CookiePairs) -> bytes:
    return "; ".join(f"{name}={value}" for name, value in cookies).encode("latin-1")


def redact_set_cookie(header: bytes) -> bytes:
    """Replace the value in a Set-Cookie `header` with a keyed hash, which still shows a change."""
    pair, separator, attributes = header.partition(b";")
    redacted = REDACTED_VALUE_PREFIX + hmac.digest(_SALT, pair, "sha256").hex()[:12]
    return pair.partition(b"=")[0][:100] + b"=" + redacted.encode() + separator + attributes


def parse_cookie_header(header: str) -> CookiePairs:
    """Split a Cookie header that was decoded as Latin-1."""
    parts = (pair.strip(_WHITESPACE).partition("=") for pair in header.split(";"))
    return [(name, value) for name, equals, value in parts if equals]


def has_cookies_for_host(jar: CookieJar, host: str) -> bool:
    return any(_matches_domain(cookie[0], host) for cookie in jar)


def _parse_set_cookie(header: str, url: str, now: float) -> Cookie | None:
    pair, *attribute_texts = header.split(";")
    name, equals, value = (part.strip(_WHITESPACE) for part in pair.partition("="))
    if not equals or _CONTROL_CHARACTER.search(pair) or len(header) > _MAX_COOKIE_BYTES:
        return None
    attributes = {
        key.strip().lower(): text.strip()
        for key, _, text in (attribute.partition("=") for attribute in attribute_texts)
    }
    host = get_host(url)
    domain = "." + attributes.get("domain", "").lower().lstrip(".")
    if not (_matches_domain(domain, host) and domain.endswith("." + get_domain(host))):
        domain = host
    path = attributes.get("path", "")
    path = path if path.startswith("/") else _get_url_path(url).rpartition("/")[0] or "/"
    return Cookie(domain, name, value, path, "secure" in attributes, _parse_expiry(attributes, now))


def _parse_expiry(attributes: dict[str, str], now: float) -> float:
    with suppress(KeyError, ValueError, OverflowError):
        return now + min(int(attributes["max-age"]), 1e9)
    with suppress(KeyError, ValueError, OverflowError):
        return parsedate_to_datetime(attributes["expires"].replace("-", " ")).timestamp() or 1
    return 0


def _get_url_path(url: str) -> str:
    return url[len(get_origin(url)) :].partition("?")[0]


def _matches_path(cookie_path: str, request_path: str) -> bool:
    # RFC 6265, 5.1.4.
    prefix = cookie_path if cookie_path.endswith("/") else cookie_path + "/"
    return request_path == cookie_path or request_path.startswith(prefix)


def _matches_domain(domain: str, host: str) -> bool:
    return f".{host}".endswith(domain) if domain[0] == "." else host == domain
