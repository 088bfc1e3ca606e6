"""The cookies and headers that authenticate a crawl. They are held only in memory."""

import time
from collections.abc import Collection, Iterable, Mapping

from searchengine.fetch.cookies import (
    Cookie,
    CookieJar,
    apply_set_cookie_headers,
    format_cookie_header,
    has_cookies_for_host,
    merge_cookies,
    parse_cookie_header,
    select_cookies,
)
from searchengine.urls.normalization import get_domain, get_host, get_port

# A login session's jar may be this many times as large as an anonymous one.
_JAR_LIMIT_FACTOR = 8
_MAX_JARS = 10_000


class Credentials:
    """Selects the credentials to send with each request.

    `headers_by_host` is keyed by `host` or `host:port`. `default_headers` are sent to the
    registrable `domains`, or to every host if `domains` is empty.
    """

    def __init__(
        self,
        cookies: Iterable[Cookie],
        headers_by_host: Mapping[str, Mapping[str, str]],
        default_headers: Mapping[str, str],
        domains: Collection[str],
    ) -> None:
        self._headers_by_host = headers_by_host
        self._default_headers = default_headers
        self._domains = domains
        self._jars: dict[str, CookieJar] = {}
        for cookie in cookies:
            self._jars.setdefault(get_domain(cookie.domain.lstrip(".")), []).append([*cookie])

    def __bool__(self) -> bool:
        return bool(self._jars or self._headers_by_host or self._default_headers)

    def has_credentials_for(self, url: str) -> bool:
        host = get_host(url)
        has_cookies = has_cookies_for_host(self._jars.get(get_domain(host), []), host)
        return has_cookies or bool(self._get_configured_headers(url))

    def build_headers(self, url: str, request_cookies: str) -> dict[str, str]:
        """Return the headers for `url`. Bytes that are not UTF-8 are surrogate escapes.

        `request_cookies` is the request's Cookie header, decoded as Latin-1. It overrides
        configured cookies of the same name, and the jar overrides both.
        """
        headers = self._get_configured_headers(url)
        configured = headers.get("Cookie", "").encode(errors="surrogateescape").decode("latin-1")
        cookies = merge_cookies(
            parse_cookie_header(configured), parse_cookie_header(request_cookies)
        )
        jar = self._jars.get(get_domain(get_host(url)), [])
        cookies = merge_cookies(cookies, select_cookies(jar, url, time.time()))
        if cookies:
            headers["Cookie"] = format_cookie_header(cookies).decode(errors="surrogateescape")
        return headers

    def _get_configured_headers(self, url: str) -> dict[str, str]:
        host = get_host(url)
        gets_defaults = not self._domains or get_domain(host) in self._domains
        return {
            **(self._default_headers if gets_defaults else {}),
            **self._headers_by_host.get(host, {}),
            **self._headers_by_host.get(f"{host}:{get_port(url)}", {}),
        }

    def store_response_cookies(self, url: str, headers: Iterable[bytes]) -> None:
        domain = get_domain(get_host(url))
        if domain in self._jars or len(self._jars) < _MAX_JARS:
            jar = self._jars.get(domain, [])
            self._jars[domain] = apply_set_cookie_headers(
                jar, url, headers, time.time(), _JAR_LIMIT_FACTOR
            )

    def import_anonymous_cookies(self, host: str, jar: CookieJar) -> None:
        """Add the cookies in `jar`, which `host` set before the crawl signed in to it."""
        if jar:
            self._jars[get_domain(host)] = jar + self._jars.get(get_domain(host), [])
