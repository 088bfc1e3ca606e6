"""Follows a chain of redirects, with loop detection and the cookies that the chain sets."""

import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from urllib.parse import quote_from_bytes

from searchengine.fetch.cookies import CookieJar, apply_set_cookie_headers
from searchengine.reasons import ErrorKind, FetchError
from searchengine.system.key_map import KeyMap
from searchengine.urls.normalization import (
    WEB_SCHEMES,
    resolve_url,
    strip_credentials,
    strip_ignored_parts,
)

PERMANENT_REDIRECT_STATUSES = frozenset({301, 308})

_PRINTABLE_ASCII = bytes(range(0x21, 0x7F))


class UnsupportedSchemeError(FetchError):
    """A redirect's target is not an http or https URL."""


def resolve_location(location: bytes, base_url: str) -> str:
    """Return the absolute URL for a `location` header, or raise FetchError if it is invalid.

    Non-ASCII bytes are percent-encoded as they are, whatever their charset.
    """
    try:
        return resolve_url(
            quote_from_bytes(location.strip(), safe=_PRINTABLE_ASCII), base_url
        ).partition("#")[0]
    except ValueError:
        raise FetchError(
            ErrorKind.PERMANENT, "bad redirect", "the Location header is not a valid URL"
        ) from None


@dataclass(slots=True)
class RedirectChain:
    """The state that is passed from each redirect to the request for its target."""

    visited_urls: list[str] = field(default_factory=list)
    cookies: CookieJar = field(default_factory=list)
    # The URL to request, if the server redirects to restore a part that normalization removes.
    exact_url: str = ""

    def follow_redirect(
        self, url: str, location: bytes, cookies: Iterable[bytes], max_redirects: int
    ) -> str:
        """Record that `url` redirects to `location`, and return the normalized target.

        Raises FetchError for an invalid target, a loop, or a chain longer than `max_redirects`.
        """
        exact_url = strip_credentials(resolve_location(location, self.exact_url or url))
        if not exact_url.startswith(WEB_SCHEMES):
            raise UnsupportedSchemeError(
                ErrorKind.PERMANENT, "bad redirect", "the target is not an http(s) URL"
            )
        target = strip_ignored_parts(exact_url)
        has_new_cookies = self.update_cookies(url, cookies)
        self.visited_urls = [*self.visited_urls, url]
        if (
            target in self.visited_urls
            and not has_new_cookies
            and exact_url in (target, self.exact_url)
        ) and (not self.cookies or self.visited_urls.count(target) > 1):
            raise FetchError(ErrorKind.PERMANENT, "redirect loop", target)
        if len(self.visited_urls) > max_redirects:
            raise FetchError(ErrorKind.PERMANENT, "too many redirects", f"over {max_redirects}")
        self.exact_url = exact_url if target in self.visited_urls and exact_url != target else ""
        return target

    def update_cookies(self, url: str, headers: Iterable[bytes]) -> bool:
        """Apply the Set-Cookie `headers` of `url`, and return whether any name or value changed."""
        old_cookies = self.cookies
        self.cookies = apply_set_cookie_headers(old_cookies, url, headers, time.time())
        return [cookie[:3] for cookie in self.cookies] != [cookie[:3] for cookie in old_cookies]


REDIRECT_CHAIN_KEYS = KeyMap(
    RedirectChain, visited_urls="visited", cookies="cookies", exact_url="exact"
)
