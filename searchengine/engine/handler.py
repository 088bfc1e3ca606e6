"""The download handler for HTTP and HTTPS, and a wrapper that guards third-party handlers."""

import asyncio
import logging
import resource
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import cached_property, partial
from typing import TYPE_CHECKING

from scrapy import Request
from scrapy.core.downloader.handlers.base import BaseDownloadHandler
from scrapy.exceptions import CloseSpider, DownloadCancelledError, IgnoreRequest
from scrapy.http import Response
from scrapy.utils.misc import load_object

from searchengine.adapters import EndFetch, SessionComponent
from searchengine.config.crawl import HttpOptions
from searchengine.config.secrets import has_password_in_body, has_password_in_query
from searchengine.crawl.fetch import Cancelled, Fetch, Rejected, get_header
from searchengine.crawl.redaction import (
    is_redirect_handled_by_spider,
    redact_transfer,
    restore_request,
)
from searchengine.crawl.session import CrawlSession
from searchengine.engine.responses import build_response
from searchengine.extract.documents.formats import has_document_type_or_suffix, may_be_document_type
from searchengine.extract.sniff import is_parseable_type, parse_media_type, select_content_type
from searchengine.fetch.client import HttpClient, decode_response_body
from searchengine.fetch.connector import ConnectionPool, Connector
from searchengine.fetch.tls import IntermediateFetcher, get_issuer_url
from searchengine.fetch.transfer import Transfer
from searchengine.frontier.worker.leases import FetchKind, Host, Lease
from searchengine.reasons import ErrorKind, FetchError
from searchengine.system import clock
from searchengine.urls.normalization import get_origin, resolve_url, strip_credentials

if TYPE_CHECKING:
    from searchengine.archive.archiver import Archiver

logger = logging.getLogger(__name__)

# If ``Request.meta`` has this key, the body is not downloaded unless its type can be a page's.
PAGES_ONLY = "download_pages_only"

# The body of a response whose status is not 2xx is truncated at this size.
_MAX_ERROR_BODY_BYTES = 1 << 20
_MAX_CERTIFICATE_BYTES = 64 << 10
_MAX_SMALL_BODY_BYTES = 32 << 10
# How long before the end of a host's delay the connection for its next request is opened.
_PRECONNECT_SECONDS = 0.25
_MAX_LATENESS_SECONDS = 1


class GuardedHttpHandler(BaseDownloadHandler, SessionComponent):
    """Downloads requests through the address guard, and reports their timing to the frontier.

    It also adds the default headers, and decompresses, redacts and archives each response.
    """

    # It is created at the first request, after the limit on open files has been raised.
    _client: HttpClient | None = None

    @cached_property
    def _intermediates(self) -> IntermediateFetcher:
        return IntermediateFetcher(self._options.tls_context, self._download_issuer_certificate)

    @cached_property
    def _options(self) -> HttpOptions:
        return self.session.config.http

    def _create_client(self) -> HttpClient:
        max_open_files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        spare_file_count = max_open_files - 2 * self.session.config.concurrency - 128
        self._client = HttpClient(
            Connector(self.session.resolver, self._options.bind_address),
            ConnectionPool(min(2048, spare_file_count), self._options.keep_alive_seconds),
            self._options.tls_context,
        )
        return self._client

    async def download_request(self, request: Request) -> Response:
        session = self.session
        fetch = Fetch.for_request(request)
        lease = fetch.lease
        fetch.transfer = transfer = self._build_transfer(fetch)
        restore_request(transfer, session.token_vault)
        client = self._client or self._create_client()
        due_at = lease.host.due_at
        try:
            await client.fetch_response(transfer)
        except FetchError as error:
            raise await self._reclassify_error(client, fetch, transfer, error) from None
        # If requests are sent late, a connection that is opened on time could expire unused.
        if lease.delay and transfer.started_at - due_at < _MAX_LATENESS_SECONDS:
            _schedule_preconnection(client, lease.host, transfer)
        if lease.delay and transfer.status < 300:  # An error must start its backoff at once.
            await session.backlog.wait_for_own_iteration()
        if session.backlog.is_full and lease.is_scheduled and _has_large_body(transfer):
            await session.backlog.wait_for_capacity()
        decode_response_body(transfer, keep_entity=session.archiver is not None)
        response = build_response(request, transfer)
        is_signed_in = lease.host.state.login.is_signed_in
        is_redacted = redact_transfer(transfer, session.token_vault, is_signed_in=is_signed_in)
        if is_redacted and not is_redirect_handled_by_spider(fetch):
            response = build_response(request, transfer)
        if lease.is_scheduled:
            session.backlog.add_response(fetch, len(transfer.response_body))
        if session.archiver and not session.store.get_blocklist().is_blocked(lease.entry.url):
            await _archive_transfer(session.archiver, fetch, transfer)
        transfer.raw_body = b""
        request.meta["download_latency"] = transfer.first_byte_at - transfer.started_at
        warn_bytes = request.meta.get("download_warnsize", self._options.warn_bytes)
        if len(transfer.response_body) > warn_bytes > 0:
            logger.warning("The body of %s is over DOWNLOAD_WARNSIZE", transfer.url)
        return response

    async def _reclassify_error(
        self, client: HttpClient, fetch: Fetch, transfer: Transfer, error: FetchError
    ) -> Exception:
        """Return the exception to raise for ``error``, which may not be the URL's fault.

        A GET that fails on a reused connection is requeued. An origin with an incomplete
        certificate chain counts as unreachable while the missing certificates are downloaded.
        """
        if (
            transfer.is_connection_reused
            and error.reason.cause in ("connection lost", "not HTTP")
            and transfer.method == "GET"
            and fetch.kind is not FetchKind.AWAITED
        ):
            return EndFetch(Cancelled(error))
        if not transfer.is_issuer_missing:
            return error
        origin = get_origin(transfer.url)
        pending_origins = self._intermediates.pending_origins
        if pending_origins.get(origin, 1) is None:
            certificate = await client.fetch_certificate(transfer)
            pending_origins.put(origin, bool(get_issuer_url(certificate)), 1)
            self.session.start_task(self._intermediates.complete_chain(origin, certificate))
        if pending_origins.get(origin, 1):
            detail = "the issuer's certificate is being downloaded"
            return FetchError(ErrorKind.UNREACHABLE, "certificate", detail)
        return error

    async def _download_issuer_certificate(self, url: str) -> bytes:
        """Return the body at ``url``, or b"" on failure. The address guard and the delay apply."""
        meta = {"dont_obey_robotstxt": True, "download_maxsize": _MAX_CERTIFICATE_BYTES}
        with suppress(IgnoreRequest, DownloadCancelledError):
            request = Request(url, meta=meta, dont_filter=True)
            return (await self.crawler.engine.download_async(request)).body
        return b""

    def _build_transfer(self, fetch: Fetch) -> Transfer:
        request = fetch.request
        meta = request.meta
        url = strip_credentials(resolve_url(request.url)) if fetch.is_custom else request.url
        headers = self._options.headers
        proxy_headers = None
        if request.headers:
            headers, proxy_headers = self._merge_headers(request, is_https=url[4] == "s")
        if credentials := fetch.credentials:
            other_headers = (header for header in headers if header[0].title() not in credentials)
            headers = [*other_headers, *credentials.items()]
        return Transfer(
            url=(fetch.exact_url or url).partition("#")[0],
            method=request.method,
            headers=headers,
            request_body=request.body,
            proxy=meta.get("proxy"),
            proxy_headers=proxy_headers,
            timeout=meta.get("download_timeout", self._options.timeout),
            max_bytes=meta.get("download_maxsize", self._options.max_bytes),
            truncate=fetch.kind is FetchKind.ROBOTS,
            on_send=partial(self.session.worker.frontier.mark_sent, fetch.lease),
            on_head=partial(self._on_response_headers, fetch.lease, PAGES_ONLY in meta),
        )

    def _merge_headers(
        self, request: Request, *, is_https: bool
    ) -> tuple[list[tuple[str, str]], dict[str, str]]:
        """Return the server's headers, with the defaults, and those for a proxy's CONNECT."""
        headers = [
            (name.decode(errors="replace"), value.decode(errors="surrogateescape"))
            for name, values in request.headers.items()
            for value in values
        ]
        proxy_headers = {
            name: value
            for name, value in headers
            if is_https and name.lower() == "proxy-authorization"
        }
        defaults = [header for header in self._options.headers if header[0] not in request.headers]
        server_headers = [header for header in headers if header[0] not in proxy_headers]
        return defaults + server_headers, proxy_headers

    def _on_response_headers(self, lease: Lease, is_pages_only: bool, transfer: Transfer) -> None:
        """Report the first byte to the frontier, and limit or reject the body before it is read."""
        proxy = transfer.proxy
        peer_url = strip_credentials(resolve_url(proxy)) if proxy else transfer.url
        self.session.worker.frontier.mark_first_byte(lease, peer_url, transfer.peer_address)
        if transfer.status == 407 and proxy:
            raise FetchError(ErrorKind.UNREACHABLE, "proxy", "it returned HTTP 407")
        content_types = transfer.get_response_header(b"Content-Type")
        has_one_type = len(content_types) == 1 and "," not in content_types[0]
        transfer.content_type = (
            content_types[0] if has_one_type else select_content_type(content_types)
        )
        if not 200 <= transfer.status < 300:
            transfer.truncate = True
            transfer.max_bytes = _MAX_ERROR_BODY_BYTES
        elif is_pages_only and not is_parseable_type(
            media_type := parse_media_type(transfer.content_type)
        ):
            reads_documents = self.session.job_config.documents
            if not reads_documents and has_document_type_or_suffix(media_type, transfer.url):
                raise EndFetch(Rejected("document", media_type))
            if not (reads_documents and may_be_document_type(media_type)):
                raise EndFetch(Rejected("content_type", media_type))

    async def close(self) -> None:
        if self._client:
            self._client.close()


def _schedule_preconnection(client: HttpClient, host: Host, transfer: Transfer) -> None:
    """Connect to the origin of ``transfer`` again shortly before ``host`` is due.

    The TCP and TLS handshakes then overlap the delay, instead of adding to it.
    """
    wait_seconds = host.due_at - _PRECONNECT_SECONDS - clock.now()
    if wait_seconds > 0 and transfer.status < 400 and not transfer.proxy:
        asyncio.get_running_loop().call_later(
            wait_seconds, _preconnect_if_due, client, host, get_origin(transfer.url), host.due_at
        )


def _preconnect_if_due(client: HttpClient, host: Host, origin: str, due_at: float) -> None:
    """Connect if ``host`` is still due at ``due_at``, and its next URL is on ``origin``."""
    next_lease = host.is_leased and host.due_at == due_at and host.peek_lease(due_at)
    if next_lease and next_lease.origin == origin and not host.active_count:
        client.start_preconnection(origin)


def _has_large_body(transfer: Transfer) -> bool:
    body = transfer.raw_body
    return not isinstance(body, bytes) or len(body) > _MAX_SMALL_BODY_BYTES


async def _archive_transfer(archiver: Archiver, fetch: Fetch, transfer: Transfer) -> None:
    from searchengine.archive.records import Capture

    is_private = fetch.credentials is not None or has_password_in_body(fetch.request)
    if not (fetch.is_custom and has_password_in_query(transfer.url)):
        await archiver.write_capture(Capture(transfer, fetch.credentials or (), is_private))


class ThirdPartyHandlers:
    """Applies the address guard, delays, default headers and redaction to other download handlers.

    ``download`` calls the handler, such as scrapy-playwright's. Its ``transient_errors`` are
    retried, and any other exception is a permanent error.
    """

    def __init__(
        self,
        session: CrawlSession,
        download: Callable[[Request], Awaitable[Response]],
        transient_errors: list[str | type[Exception]],
    ) -> None:
        self._session = session
        self._download = download
        self._transient_errors = tuple(
            load_object(error) if isinstance(error, str) else error for error in transient_errors
        )

    async def download_fetch(self, fetch: Fetch) -> Response:
        session = self._session
        request = fetch.request
        url = fetch.exact_url or fetch.lease.entry.url
        timeout = request.meta.setdefault("download_timeout", session.config.http.timeout)
        fetch.transfer = transfer = Transfer(url=url, timeout=timeout, started_at=clock.now())
        for name, value in session.config.http.headers:
            if name != "Accept-Encoding":
                request.headers.setdefault(name, value)
        # A robots.txt over the size limit is to be truncated, but other handlers would fail it.
        if fetch.kind is FetchKind.ROBOTS:
            request.meta.pop("download_maxsize", None)
        try:
            if request.meta.get("proxy"):
                await session.resolver.check_proxied_host(url)
            else:
                await session.resolver.check_all_addresses(url)
            session.worker.frontier.mark_sent(fetch.lease)
            transfer.sent_at = clock.now()
            wire_url = session.token_vault.restore_url(url)
            if fetch.exact_url or wire_url != url:
                request = request.replace(url=wire_url)
            if fetch.credentials:
                request = request.copy()
                for name, value in fetch.credentials.items():
                    request.headers[name] = value.encode(errors="surrogateescape")
            response = await self._call_handler(request)
            session.worker.frontier.mark_first_byte(fetch.lease)
            transfer.first_byte_at = clock.now()
            transfer.status = response.status
            transfer.response_body = response.body
            if not is_redirect_handled_by_spider(fetch):
                response = self._redact_response(response, fetch, transfer)
            return response if wire_url == url else response.replace(url=url, request=None)
        finally:
            transfer.ended_at = clock.now()

    async def _call_handler(self, request: Request) -> Response:
        try:
            return await self._download(request)
        except FetchError, IgnoreRequest, CloseSpider:
            raise
        except Exception as error:
            is_transient = isinstance(error, self._transient_errors)
            kind = ErrorKind.TRANSIENT if is_transient else ErrorKind.PERMANENT
            raise FetchError(kind, "download", f"{type(error).__name__}: {error}") from None

    def _redact_response(self, response: Response, fetch: Fetch, transfer: Transfer) -> Response:
        transfer.content_type = get_header(response, "Content-Type")
        transfer.set_response_headers(
            [(name, value) for name, values in response.headers.items() for value in values]
        )
        is_signed_in = fetch.lease.host.state.login.is_signed_in
        if not redact_transfer(transfer, self._session.token_vault, is_signed_in=is_signed_in):
            return response
        redacted_response = response.replace(body=transfer.response_body, headers={})
        for name, value in transfer.response_headers:
            redacted_response.headers.appendlist(name, value)
        return redacted_response
