"""The validated settings of a crawl. This module must not import Scrapy, even indirectly."""

import ssl
from dataclasses import dataclass, field
from pathlib import Path

from searchengine.extract.documents.converter_pool import DocumentLimits
from searchengine.extract.page import ParseOptions
from searchengine.fetch.browser.options import BrowserOptions
from searchengine.fetch.cookies import Cookie
from searchengine.fetch.guard import AddressGuard
from searchengine.frontier.politeness import Politeness


@dataclass(frozen=True, kw_only=True)
class HttpOptions:
    # The default request headers.
    headers: list[tuple[str, str]]
    # The default Cookie and Authorization headers, which `headers` omits.
    credential_headers: dict[str, str] = field(repr=False)
    timeout: float
    max_bytes: int
    warn_bytes: int
    keep_alive_seconds: float
    bind_address: tuple[str, int] | None
    tls_context: ssl.SSLContext
    # Whether the environment names a proxy.
    is_proxied: bool


@dataclass(frozen=True, kw_only=True)
class Config:
    data_dir: Path
    max_raw_bytes: int
    compress_records: bool
    warc_dir: Path | None
    max_warc_bytes: int
    min_free_bytes: int
    max_waiting: int
    # The number of worker processes, or None to add them as the crawl needs them.
    worker_count: int | None
    concurrency: int
    politeness: Politeness
    guard: AddressGuard
    http: HttpOptions
    page_options: ParseOptions
    document_limits: DocumentLimits
    # None if RENDER is "never".
    browser: BrowserOptions | None
    cookies: list[Cookie] = field(repr=False)
    host_headers: dict[str, dict[str, str]] = field(repr=False)
    sitemaps_enabled: bool
    retry_times: int
    retry_statuses: frozenset[int]
    redirect_statuses: frozenset[int]
    max_redirects: int
    max_active_bytes: int
    dns_servers: list[str]
    dns_timeout: float
    dns_cache_size: int
    max_outage_seconds: float
    min_refresh_seconds: float
    min_revisit_seconds: float
    removal_confirm_seconds: float
    trap_pages: int
    speculative_attempts: int
