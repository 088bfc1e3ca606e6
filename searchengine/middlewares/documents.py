"""Converts PDF, Office and text documents to HTML pages for the spider, with DOCUMENTS_ENABLED."""

from collections.abc import Awaitable
from functools import cached_property

from scrapy import Request
from scrapy.http import Response

from searchengine.adapters import EndFetch, SessionComponent, session_closing
from searchengine.crawl.fetch import Aborted, Fetch, Rejected, get_header
from searchengine.engine.responses import make_html_response
from searchengine.extract.documents.converter_pool import ConverterPool
from searchengine.extract.documents.formats import (
    HTML_MEDIA_TYPE,
    DocumentKind,
    detect_document_kind,
)
from searchengine.extract.sniff import parse_media_type
from searchengine.reasons import Reason


class DocumentsMiddleware(SessionComponent):
    @cached_property
    def _converters(self) -> ConverterPool | None:
        if not self.session.job_config.documents:
            return None
        pool = ConverterPool(self.session.config.document_limits)
        self.crawler.signals.connect(pool.close, session_closing)
        return pool

    def process_response(
        self, request: Request, response: Response
    ) -> Response | Awaitable[Response]:
        if not (self._converters and response.status == 200 and response.body):
            return response
        content_type = get_header(response, "Content-Type")
        kind = Fetch.for_request(request).expects_page and detect_document_kind(
            response.body, parse_media_type(content_type), request.url
        )
        if not kind:
            return response
        if kind == "damaged":
            detail = "its content does not match its file name or Content-Type"
            raise EndFetch(Aborted(Reason("broken document", detail)))
        if kind == "html":
            _, separator, parameters = content_type.partition(";")
            return make_html_response(
                response, response.body, HTML_MEDIA_TYPE + separator + parameters
            )
        return self._convert_document(self._converters, response, kind, content_type)

    async def _convert_document(
        self, converters: ConverterPool, response: Response, kind: DocumentKind, content_type: str
    ) -> Response:
        page = await converters.convert_document(response.body, kind, content_type, response.url)
        if isinstance(page, Reason):
            raise EndFetch(Aborted(page) if page.cause else Rejected("binary"))
        return make_html_response(response, page.encode(), f"{HTML_MEDIA_TYPE}; charset=utf-8")
