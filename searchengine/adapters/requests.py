"""Keys and serialization for the Scrapy requests that are stored in the frontier."""

import ast
import logging

from scrapy import Request, Spider
from scrapy.crawler import Crawler
from scrapy.utils.request import RequestFingerprinter, request_from_dict

from searchengine.config.secrets import has_credentials
from searchengine.frontier.contract import compute_url_key
from searchengine.urls.normalization import normalize_url, strip_credentials

logger = logging.getLogger(__name__)


def compute_request_key(request: Request, crawler: Crawler) -> int:
    """Return the frontier key of ``request``, which is the hash of its fingerprint.

    With the default fingerprinter, a GET without a body has the key of its URL, as a link does.
    """
    fingerprinter = crawler.request_fingerprinter
    if request.method == "GET" and not request.body and type(fingerprinter) is RequestFingerprinter:
        return compute_url_key(normalize_url(request.url))
    return compute_url_key(fingerprinter.fingerprint(request).hex())


class RequestCodec:
    """Serializes requests as Python literals, so that loading one executes no code.

    A request that is not a literal, such as one with a lambda callback, is held in memory instead.
    So is one with credentials, except for the crawl's ``authorization`` header, which a middleware
    adds again. With ``warn``, the first such request logs a warning.
    """

    def __init__(self, spider: Spider, authorization: bytes | None, *, warn: bool) -> None:
        self._spider = spider
        self._authorization = authorization
        self._in_memory: dict[int, Request] = {}
        self._should_warn = warn

    def encode_request(self, key: int, request: Request) -> str:
        """Return the literal for ``request``, or "" if it is held in memory under ``key``."""
        if "@" in request.url or "Authorization" in request.headers:
            request = request.replace(
                url=strip_credentials(request.url), parent_id=request.parent_id
            )
            if request.headers.get("Authorization") == self._authorization:
                request.headers.pop("Authorization", None)
        if "redirect_times" in request.meta and self._spider.settings.getbool("COOKIES_ENABLED"):
            request.headers.pop("Cookie", None)  # Scrapy's cookie middleware adds it again.
        if not has_credentials(request) and (text := self._format_literal(request)):
            return text
        if self._should_warn:
            logger.warning(
                "A request will not survive a restart: its callback must be a method of the spider,"
                " its meta and cb_kwargs must hold plain values, and it must hold no credentials"
            )
        self._should_warn = False
        self._in_memory[key] = request
        return ""

    def _format_literal(self, request: Request) -> str:
        try:
            text = repr(request.to_dict(spider=self._spider))
            ast.literal_eval(text)
        except ValueError, SyntaxError, RecursionError:
            return ""
        return text

    def decode_request(self, key: int, text: str) -> Request:
        """Return the request that was encoded as ``text``. Raises ValueError if it is lost."""
        if text:
            fields = ast.literal_eval(text)
            fields.pop("id", None)
            return request_from_dict(fields, spider=self._spider)
        if key not in self._in_memory:
            raise ValueError("it was held in the memory of another process")
        return self._in_memory[key].copy()

    def discard_request(self, key: int) -> None:
        self._in_memory.pop(key, None)
