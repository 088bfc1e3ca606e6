"""Parses robots.txt responses, and rejects the requests that their rules disallow."""

from collections.abc import Awaitable
from contextlib import suppress
from typing import Never

from scrapy import Request, signals
from scrapy.http import Response
from scrapy.utils.misc import build_from_crawler, load_object

from searchengine.adapters import EndFetch, SessionComponent
from searchengine.crawl.fetch import Failed, Fetch, Outcome, Rejected, RobotsParsed, make_http_error
from searchengine.engine import internals
from searchengine.fetch import robots
from searchengine.frontier.worker.leases import FetchKind
from searchengine.middlewares.redirect import continue_chain, get_next_hop
from searchengine.reasons import FetchError
from searchengine.urls.normalization import normalize_url

# The first attempts time out early, so that an unresponsive host is tried four times in 30 seconds.
_SHORT_TIMEOUT_SECONDS = 5
_LONG_TIMEOUT_SECONDS = 20
_SHORT_ATTEMPT_COUNT = 4
_MAX_REDIRECTS = 5
_REDIRECT_STATUSES = (301, 302, 303, 307, 308)


class RobotsMiddleware(SessionComponent):
    """Handles the fetch of a robots.txt, which the frontier schedules before a host's other URLs.

    RFC 9309 defines how its redirects and errors are treated, so the other middlewares skip it.
    """

    def process_request(self, request: Request) -> None:
        fetch = Fetch.for_request(request)
        lease = fetch.lease
        if lease.robots_target:
            is_early = lease.robots_target[0].state.health.failure_count < _SHORT_ATTEMPT_COUNT
            timeout = _SHORT_TIMEOUT_SECONDS if is_early else _LONG_TIMEOUT_SECONDS
            request.meta["download_timeout"] = min(timeout, self.session.config.http.timeout)
            request.meta["download_maxsize"] = robots.MAX_BYTES + 1
            continue_chain(fetch)
        elif (
            lease.robots
            and not request.meta.get("dont_obey_robotstxt")
            and not lease.robots.is_allowed(fetch.exact_url or lease.entry.url)
        ):
            raise EndFetch(Rejected("robots"))

    def process_response(
        self, request: Request, response: Response
    ) -> Response | Awaitable[Response]:
        fetch = Fetch.for_request(request)
        return self._end_fetch(fetch, response) if fetch.kind is FetchKind.ROBOTS else response

    async def _end_fetch(self, fetch: Fetch, response: Response) -> Never:
        raise EndFetch(await self._parse_robots(fetch, response))

    async def _parse_robots(self, fetch: Fetch, response: Response) -> Outcome:
        if response.status >= 500 or response.status == 429:
            return Failed(make_http_error(response))
        if response.status in _REDIRECT_STATUSES and response.headers.get("Location"):
            with suppress(FetchError):  # After an invalid redirect, the file counts as missing.
                return get_next_hop(fetch, response, _MAX_REDIRECTS)
        body = response.body if 200 <= response.status < 300 else b""
        rules, hrefs = robots.parse_robots_txt(body, self.session.config.page_options.product_token)
        await self._signal_robots_parsed(fetch.request, response, body)
        sitemap_urls = []
        for href in hrefs:
            with suppress(ValueError):
                sitemap_urls.append(normalize_url(href, fetch.lease.entry.url))
        return RobotsParsed(rules, sitemap_urls)

    async def _signal_robots_parsed(
        self, request: Request, response: Response, body: bytes
    ) -> None:
        """Send ``robots_parsed`` with a Scrapy parser, as listeners like SitemapSpider expect."""
        crawler = self.crawler
        if internals.count_listeners(crawler, [signals.robots_parsed]):
            parser_class = load_object(crawler.settings["ROBOTSTXT_PARSER"])
            parser = build_from_crawler(parser_class, crawler, body)
            await crawler.signals.send_catch_log_async(
                signals.robots_parsed, robotparser=parser, request=request, response=response
            )
