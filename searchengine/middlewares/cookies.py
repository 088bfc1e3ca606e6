"""Stores each host's cookies and sends them back, since some sites serve no content otherwise."""

import time
from typing import Self
from urllib.parse import unquote

from scrapy import Request
from scrapy.crawler import Crawler
from scrapy.exceptions import NotConfigured
from scrapy.http import Response

from searchengine.crawl.fetch import Fetch, get_header
from searchengine.fetch.cookies import (
    apply_set_cookie_headers,
    format_cookie_header,
    merge_cookies,
    parse_cookie_header,
    select_cookies,
)
from searchengine.urls.traps import is_token, parse_query


class HostCookiesMiddleware:
    """Keeps a cookie jar for each host.

    The jar is stored with the job, so it accepts no cookie that may be the result of a login.
    """

    @classmethod
    def from_crawler(cls, crawler: Crawler) -> Self:
        if str(crawler.settings["COOKIES_ENABLED"]).lower() in ("1", "true"):
            raise NotConfigured  # Scrapy's cookie middleware is in use.
        return cls()

    def process_request(self, request: Request) -> None:
        fetch = Fetch.for_request(request)
        jar = fetch.lease.host.state.cookies.jar
        if (
            jar
            and _uses_host_cookies(fetch)
            and (cookies := select_cookies(jar, fetch.lease.entry.url, time.time()))
        ):
            request_cookies = parse_cookie_header(get_header(request, "Cookie"))
            cookies = merge_cookies(request_cookies, cookies)
            request.headers["Cookie"] = format_cookie_header(cookies)
            request.meta["host_cookies"] = True

    def process_response(self, request: Request, response: Response) -> Response:
        # The handler title-cases header names, so Scrapy's slower look-up is not needed.
        if headers := dict.get(response.headers, b"Set-Cookie"):
            fetch = Fetch.for_request(request)
            is_anonymous = request.method == "GET" and "Authorization" not in request.headers
            if is_anonymous and _uses_host_cookies(fetch):
                _store_cookies(fetch, headers)
        return response


def _uses_host_cookies(fetch: Fetch) -> bool:
    request = fetch.request
    has_own_cookies = fetch.is_custom and "Cookie" in request.headers
    if has_own_cookies and "host_cookies" not in request.meta:
        return False
    return not (fetch.lease.host.state.login.is_signed_in or request.meta.get("dont_merge_cookies"))


def _store_cookies(fetch: Fetch, headers: list[bytes]) -> None:
    state = fetch.lease.host.state.cookies
    url = fetch.lease.entry.url
    if "redirect_urls" not in fetch.request.meta:
        headers = _drop_preference_cookies(headers, url)
    old_cookies = [cookie[:3] for cookie in state.jar]
    state.jar = apply_set_cookie_headers(state.jar, url, headers, time.time())
    fetch.has_new_cookie = any(cookie[:3] not in old_cookies for cookie in state.jar)


def _drop_preference_cookies(headers: list[bytes], url: str) -> list[bytes]:
    """Return the Set-Cookie ``headers`` whose value is no query value or path segment of ``url``.

    Otherwise a link such as ``?lang=de`` would switch the language of all later pages.
    """
    query = parse_query(url.partition("?")[2])
    parts = {*(value for value in query.values() if not is_token(value)), *url.split("/")[3:]}
    preferences = {part for part in parts if part and not part.isdigit()}
    preferences |= {unquote(value, "latin-1") for value in preferences}
    return [
        header
        for header in headers
        if header.partition(b";")[0].partition(b"=")[2].decode("latin-1") not in preferences
    ]
