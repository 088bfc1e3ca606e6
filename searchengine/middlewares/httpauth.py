"""HTTP Basic authentication, from Scrapy's settings, spider attributes and ``meta`` keys."""

from contextlib import suppress
from typing import Self

from scrapy import Request, Spider, signals
from scrapy.crawler import Crawler

from searchengine.config.secrets import BasicAuth, get_basic_auth
from searchengine.crawl.fetch import Fetch
from searchengine.errors import InvalidInputError
from searchengine.urls.normalization import get_origin


class HttpAuthMiddleware:
    """Adds the ``Authorization`` header.

    Scrapy's middleware encodes credentials as Latin-1, and treats the port as part of the domain.
    """

    def __init__(self) -> None:
        self._auth: BasicAuth | None = None

    @classmethod
    def from_crawler(cls, crawler: Crawler) -> Self:
        middleware = cls()
        crawler.signals.connect(middleware.spider_opened, signals.spider_opened)
        return middleware

    def spider_opened(self, spider: Spider) -> None:
        with suppress(InvalidInputError):  # The error is reported when the session opens.
            self._auth = get_basic_auth(spider)

    def process_request(self, request: Request) -> None:
        meta = request.meta
        if meta.get("http_user") or meta.get("http_pass"):
            self._add_request_credentials(request)
        elif self._auth:
            fetch = Fetch.for_request(request)
            if fetch.may_carry_credentials and self._auth.applies_to(fetch.lease.entry.url):
                request.headers.setdefault("Authorization", self._auth.header)

    def _add_request_credentials(self, request: Request) -> None:
        """Add the credentials in ``meta``. Without a domain, only their first origin gets them."""
        meta = request.meta
        url = Fetch.for_request(request).lease.entry.url
        domain = meta.get("http_auth_domain")
        auth = BasicAuth.from_credentials(meta.get("http_user"), meta.get("http_pass"), domain)
        if not domain and meta.setdefault("_auth_origin", get_origin(url)) != get_origin(url):
            return
        if auth.applies_to(url):
            request.headers.setdefault("Authorization", auth.header)
