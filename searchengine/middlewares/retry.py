"""Decides whether to retry a failed URL. The frontier schedules the retry."""

from scrapy import Request
from scrapy.http import Response

from searchengine.adapters import EndFetch, SessionComponent
from searchengine.crawl.fetch import Failed, Fetch, make_http_error
from searchengine.frontier.politeness import get_next_retry
from searchengine.reasons import ErrorKind, FetchError, RetryMode


class RetryMiddleware(SessionComponent):
    """Ends a fetch that is to be retried.

    As in Scrapy, the middlewares with a lower priority number see only a URL's last attempt.
    """

    def process_response(self, request: Request, response: Response) -> Response:
        if (
            response.status in self.session.config.retry_statuses
            and not Fetch.for_request(request).is_speculative_miss
        ) and (retry := self._get_next_retry(request)):
            raise EndFetch(Failed(make_http_error(response), retry))
        return response

    def process_exception(self, request: Request, exception: Exception) -> None:
        if (
            isinstance(exception, FetchError)
            and exception.kind is not ErrorKind.PERMANENT
            and (retry := self._get_next_retry(request))
        ):
            raise EndFetch(Failed(exception, retry))

    def _get_next_retry(self, request: Request) -> RetryMode:
        lease = Fetch.for_request(request).lease
        max_retries = request.meta.get("max_retry_times", self.session.config.retry_times)
        if request.meta.get("dont_retry"):
            max_retries = 0
        return get_next_retry(lease.entry.retry_count, max_retries) if lease.is_scheduled else None
