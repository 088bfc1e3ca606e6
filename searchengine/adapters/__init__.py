"""Shared code of the Scrapy components: access to the crawl session, and outcomes as exceptions."""

from functools import cached_property
from typing import Self

from scrapy import Request
from scrapy.crawler import Crawler
from scrapy.exceptions import IgnoreRequest
from scrapy.http import HtmlResponse, TextResponse

from searchengine.crawl.fetch import (
    SUBREQUEST,
    Aborted,
    Cancelled,
    Failed,
    HtmlContent,
    Outcome,
    Raised,
    Rejected,
    TextContent,
    get_reason,
)
from searchengine.crawl.session import CrawlSession

TextContent.register(TextResponse)
HtmlContent.register(HtmlResponse)

# A signal without arguments: the session has started, and no request has been sent.
session_opened = object()
# A signal with ``reason`` and ``error_message``: no request is left, but the stores are still open.
session_closing = object()


class SessionOwner:
    """The base class of the extension that opens the session, by which lower layers look it up."""

    session: CrawlSession | None = None


def get_session(crawler: Crawler) -> CrawlSession:
    """Return the session of ``crawler``. Raises RuntimeError before ``session_opened``."""
    owner = crawler.get_extension(SessionOwner)
    if not (owner and owner.session):
        raise RuntimeError("the crawl session is not open")
    return owner.session


class SessionComponent:
    """A Scrapy component that uses the session. The look-up is lazy: the session opens later."""

    def __init__(self, crawler: Crawler) -> None:
        self.crawler = crawler

    @classmethod
    def from_crawler(cls, crawler: Crawler) -> Self:
        return cls(crawler)

    @cached_property
    def session(self) -> CrawlSession:
        return get_session(self.crawler)


class EndFetch(IgnoreRequest):
    """Raised by a middleware to end a fetch with ``outcome``."""

    def __init__(self, outcome: Outcome) -> None:
        super().__init__()
        self.outcome = outcome


def build_subrequest(url: str) -> Request:
    """Return a request for exactly ``url`` that serves another fetch, and follows no redirect."""
    meta = {"dont_redirect": True, "verbatim_url": True, SUBREQUEST: True}
    return Request(url, meta=meta, dont_filter=True)


def get_error(outcome: Outcome) -> BaseException | None:
    """Return the exception that an errback or an awaiting caller gets for ``outcome``, if any."""
    if isinstance(outcome, Raised | Cancelled):
        return outcome.error
    if isinstance(outcome, Rejected | Failed | Aborted):
        return IgnoreRequest(str(get_reason(outcome)))
    return None
