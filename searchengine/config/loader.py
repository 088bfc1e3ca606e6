"""Validate Scrapy settings and convert them to a `Config`.

No error message here includes a value from COOKIES_FILE or HOST_HEADERS.
"""

import re
import ssl
import time
import unicodedata
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from scrapy.settings import BaseSettings

from searchengine.config.crawl import Config, HttpOptions
from searchengine.config.secrets import parse_host_and_port
from searchengine.config.values import (
    get_bool,
    get_dict,
    get_float,
    get_http_statuses,
    get_int,
    get_path,
    get_string_list,
    is_proxied,
)
from searchengine.errors import InvalidInputError
from searchengine.extract.documents.converter_pool import DocumentLimits
from searchengine.extract.page import ParseOptions, get_product_token
from searchengine.fetch.browser.options import (
    BrowserOptions,
    find_browser,
    get_install_instructions,
)
from searchengine.fetch.cookies import Cookie
from searchengine.fetch.decompression import ACCEPTED_ENCODINGS
from searchengine.fetch.guard import AddressGuard
from searchengine.fetch.tls import create_tls_context
from searchengine.frontier.bloom.sizing import MIN_CAPACITY
from searchengine.frontier.politeness import Politeness
from searchengine.urls.user_input import parse_user_host

_UNLIMITED_CONCURRENCY = 4096
_MAX_WORKER_COUNT = 256
_CREDENTIAL_HEADERS = ("Cookie", "Authorization")
_TLS_VERSIONS = {
    "TLSv1.0": ssl.TLSVersion.TLSv1,
    "TLSv1.1": ssl.TLSVersion.TLSv1_1,
    "TLSv1.2": ssl.TLSVersion.TLSv1_2,
    "TLSv1.3": ssl.TLSVersion.TLSv1_3,
}
# The supported keys of an entry of DOWNLOAD_SLOTS, each with its minimum value.
_SLOT_MINIMUMS = {"delay": 0, "concurrency": 1}
_MAX_COOKIE_FILE_BYTES = 4 << 20
_COOKIE_BOOLEANS = {"true": True, "false": False}
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)


def get_bloom_capacity(settings: BaseSettings) -> int:
    return max(get_int(settings, "BLOOM_CAPACITY", 1), MIN_CAPACITY)


def load_config(settings: BaseSettings) -> Config:
    user_agent = settings["ROBOTSTXT_USER_AGENT"] or settings["USER_AGENT"] or ""
    return Config(
        data_dir=get_path(settings, "DATA_DIR"),
        max_raw_bytes=get_int(settings, "DOC_RAW_MAX_BYTES", 1),
        compress_records=get_bool(settings, "DOC_RAW_COMPRESS"),
        warc_dir=get_path(settings, "WARC_DIR") if settings["WARC_DIR"] else None,
        max_warc_bytes=get_int(settings, "WARC_MAX_BYTES", 1),
        min_free_bytes=get_int(settings, "DISK_MIN_FREE_BYTES"),
        max_waiting=get_int(settings, "FRONTIER_MAX_WAITING"),
        worker_count=_get_worker_count(settings),
        concurrency=get_int(settings, "CONCURRENT_REQUESTS") or _UNLIMITED_CONCURRENCY,
        politeness=_load_politeness(settings),
        guard=AddressGuard(get_string_list(settings, "ALLOWED_NETWORKS")),
        http=load_http_options(settings),
        page_options=ParseOptions(
            product_token=get_product_token(str(user_agent)),
            max_links=get_int(settings, "MAX_LINKS_PER_PAGE", 1),
            owned_hosts=frozenset(
                map(parse_user_host, filter(None, get_string_list(settings, "OWN_HOSTS")))
            ),
            follow_meta_refresh=get_bool(settings, "METAREFRESH_ENABLED"),
        ),
        document_limits=DocumentLimits(
            timeout_seconds=get_float(settings, "DOCUMENT_MAX_SECONDS", 0.001),
            max_memory_bytes=get_int(settings, "DOCUMENT_MAX_MEMORY_BYTES", 64 << 20),
            max_page_bytes=get_int(settings, "DOWNLOAD_MAXSIZE"),
        ),
        browser=_load_browser_options(settings),
        cookies=load_cookies(settings),
        host_headers=_load_host_headers(settings),
        sitemaps_enabled=get_bool(settings, "SITEMAPS_ENABLED"),
        retry_times=get_int(settings, "RETRY_TIMES") if get_bool(settings, "RETRY_ENABLED") else 0,
        retry_statuses=get_http_statuses(settings, "RETRY_HTTP_CODES"),
        redirect_statuses=get_http_statuses(settings, "REDIRECT_HTTP_CODES"),
        max_redirects=get_int(settings, "REDIRECT_MAX_TIMES"),
        max_active_bytes=get_int(settings, "RESPONSE_MAX_ACTIVE_SIZE"),
        dns_servers=get_string_list(settings, "DNS_SERVERS"),
        dns_timeout=get_float(settings, "DNS_TIMEOUT", 0.1),
        dns_cache_size=get_int(settings, "DNSCACHE_SIZE", 1),
        max_outage_seconds=get_float(settings, "OUTAGE_GIVE_UP_SECONDS"),
        min_refresh_seconds=get_float(settings, "REFRESH_MIN_SECONDS"),
        min_revisit_seconds=get_float(settings, "REVISIT_MIN_SECONDS", 0.1),
        removal_confirm_seconds=get_float(settings, "LOSS_CONFIRM_SECONDS"),
        trap_pages=get_int(settings, "TRAP_PAGES"),
        speculative_attempts=get_int(settings, "SPECULATIVE_ATTEMPTS"),
    )


def _get_worker_count(settings: BaseSettings) -> int | None:
    """Return CRAWL_WORKERS as a number, or None if it is "auto"."""
    text = str(settings["CRAWL_WORKERS"]).strip().lower()
    if text == "auto":
        return None
    with suppress(InvalidInputError):
        worker_count = get_int({"CRAWL_WORKERS": text}, "CRAWL_WORKERS", 1)
        if worker_count <= _MAX_WORKER_COUNT:
            return worker_count
    raise InvalidInputError(
        f"CRAWL_WORKERS: {settings['CRAWL_WORKERS']!r} is neither auto nor a whole number from 1"
        f" to {_MAX_WORKER_COUNT}"
    )


def load_http_options(settings: BaseSettings) -> HttpOptions:
    address = settings["DOWNLOAD_BIND_ADDRESS"]
    headers = {
        "User-Agent": settings["USER_AGENT"],
        "Accept-Encoding": ACCEPTED_ENCODINGS if get_bool(settings, "COMPRESSION_ENABLED") else "",
        **get_dict(settings, "DEFAULT_REQUEST_HEADERS"),
    }
    header_pairs = [(name, str(value)) for name, value in headers.items() if value is not None]
    for name, value in header_pairs:
        _check_header_is_printable(name, value)
    return HttpOptions(
        headers=[
            (name, value) for name, value in header_pairs if name.title() not in _CREDENTIAL_HEADERS
        ],
        credential_headers={
            name.title(): value
            for name, value in header_pairs
            if name.title() in _CREDENTIAL_HEADERS
        },
        timeout=get_float(settings, "DOWNLOAD_TIMEOUT", 0.001),
        max_bytes=get_int(settings, "DOWNLOAD_MAXSIZE"),
        warn_bytes=get_int(settings, "DOWNLOAD_WARNSIZE"),
        keep_alive_seconds=get_float(settings, "CONNECTION_KEEPALIVE_TIMEOUT"),
        bind_address=(address, 0) if isinstance(address, str) else address and tuple(address),
        tls_context=_create_tls_context(settings),
        is_proxied=is_proxied(settings),
    )


def _check_header_is_printable(name: str, value: str) -> None:
    for character in name + value.replace("\t", " "):
        if not character.isprintable():
            description = unicodedata.name(character, "line break or a control character")
            raise InvalidInputError(
                f"the header {name!r} holds a {description} (U+{ord(character):04X})"
            )


def _create_tls_context(settings: BaseSettings) -> ssl.SSLContext:
    context = create_tls_context(verify=get_bool(settings, "DOWNLOAD_VERIFY_CERTIFICATES"))
    if min_version := _get_tls_version(settings, "DOWNLOAD_TLS_MIN_VERSION"):
        context.minimum_version = min_version
    if max_version := _get_tls_version(settings, "DOWNLOAD_TLS_MAX_VERSION"):
        context.maximum_version = max_version
    ciphers = settings["DOWNLOADER_CLIENT_TLS_CIPHERS"]
    try:
        if ciphers and settings.getpriority("DOWNLOADER_CLIENT_TLS_CIPHERS"):
            context.set_ciphers(str(ciphers))
    except ssl.SSLError:
        raise InvalidInputError(
            f"DOWNLOADER_CLIENT_TLS_CIPHERS: {ciphers!r} names no cipher"
        ) from None
    return context


def _get_tls_version(settings: BaseSettings, name: str) -> ssl.TLSVersion | None:
    if settings[name] and settings[name] not in _TLS_VERSIONS:
        raise InvalidInputError(
            f"{name}: {settings[name]!r} is not one of {', '.join(_TLS_VERSIONS)}"
        )
    return _TLS_VERSIONS.get(settings[name])


def _load_browser_options(settings: BaseSettings) -> BrowserOptions | None:
    mode = str(settings["RENDER"]).strip().lower()
    if mode not in ("never", "auto", "always"):
        raise InvalidInputError(f"RENDER: {settings['RENDER']!r} is not one of never, auto, always")
    if mode == "never":
        return None
    name = settings["RENDER_BROWSER"] and str(settings["RENDER_BROWSER"])
    if instructions := get_install_instructions(name):
        raise InvalidInputError(f"RENDER={mode} needs a browser: {instructions}")
    return BrowserOptions(
        executable_path=find_browser(name) or "",
        renders_all_pages=mode == "always",
        max_tabs=get_int(settings, "RENDER_TABS", 1),
        timeout_seconds=get_float(settings, "RENDER_MAX_SECONDS", 1),
        max_memory_bytes=get_int(settings, "RENDER_MAX_MEMORY_BYTES", 128 << 20),
        max_scrolls=get_int(settings, "RENDER_MAX_SCROLLS"),
        cache_bytes=get_int(settings, "RENDER_CACHE_BYTES"),
        max_page_bytes=get_int(settings, "DOWNLOAD_MAXSIZE"),
        user_agent=str(settings["USER_AGENT"] or ""),
    )


def _load_politeness(settings: BaseSettings) -> Politeness:
    return Politeness(
        delay=get_float(settings, "DOWNLOAD_DELAY"),
        requests_per_host=get_int(settings, "CONCURRENT_REQUESTS_PER_DOMAIN", 1),
        requests_per_address=get_int(settings, "CONCURRENT_REQUESTS_PER_ADDRESS"),
        slots={
            host: _parse_download_slot(host, slot)
            for host, slot in get_dict(settings, "DOWNLOAD_SLOTS").items()
        },
        obey_robots=get_bool(settings, "ROBOTSTXT_OBEY"),
        max_crawl_delay=get_float(settings, "ROBOTSTXT_MAX_CRAWL_DELAY"),
        give_up_seconds=get_float(settings, "HOST_GIVE_UP_SECONDS"),
        last_try_seconds=get_float(settings, "RETRY_LAST_SECONDS"),
    )


def _parse_download_slot(host: str, slot: object) -> dict[str, float]:
    name = f"DOWNLOAD_SLOTS for {host}"
    if not isinstance(slot, Mapping) or any(slot[key] for key in slot.keys() - _SLOT_MINIMUMS):
        raise InvalidInputError(f"{name}: only a delay and a concurrency are supported")
    return {
        key: get_float({name: slot[key]}, name, minimum)
        for key, minimum in _SLOT_MINIMUMS.items()
        if key in slot
    }


def load_cookies(settings: BaseSettings) -> list[Cookie]:
    """Return the unexpired cookies in COOKIES_FILE. A file without any is an error."""
    if not settings["COOKIES_FILE"]:
        return []
    path = get_path(settings, "COOKIES_FILE")
    # The standard library's MozillaCookieJar would reject a file without the header comment, and
    # would print the lines that it cannot parse.
    try:
        lines = (line.strip().removeprefix("#HttpOnly_") for line in _read_cookie_lines(path))
        cookies = [
            _parse_cookie(line_number, line)
            for line_number, line in enumerate(lines, 1)
            if line and not line.startswith("#")
        ]
    except OSError as error:
        raise InvalidInputError(f"COOKIES_FILE {path}: {error.strerror}") from None
    except ValueError as error:
        raise InvalidInputError(f"COOKIES_FILE {path}: {error}") from None
    if unexpired := [cookie for cookie in cookies if not 0 < cookie.expires <= time.time()]:
        return unexpired
    problem = "all of its cookies have expired" if cookies else "it holds no cookie"
    raise InvalidInputError(
        f"COOKIES_FILE {path}: {problem}; sign in with a browser, and save it again"
    )


def _read_cookie_lines(path: Path) -> list[str]:
    with path.open("rb") as file:
        data = file.read(_MAX_COOKIE_FILE_BYTES + 1)
    if len(data) > _MAX_COOKIE_FILE_BYTES:
        raise ValueError(f"it is over {_MAX_COOKIE_FILE_BYTES >> 20} MiB")
    text = data.decode("utf-8-sig", "replace")
    if "\0" in text:
        raise ValueError("this is not UTF-8 text; save the file as UTF-8")
    if re.match(r"\s*(?:\{|\[\s*[{\]])", text):
        raise ValueError("this is JSON; export the cookies in the Netscape format")
    return text.splitlines()


def _parse_cookie(line_number: int, line: str) -> Cookie:
    fields = [part.strip() for part in line.split("\t" if "\t" in line else None, 6)]
    try:
        domain, includes_subdomains, path, is_secure, expires, name, value = [*fields, ""][:7]
        host = parse_user_host(domain.lstrip("."))
        if not ((name + value).isprintable() and path.startswith("/")):
            raise ValueError
        return Cookie(
            f".{host}" if _COOKIE_BOOLEANS[includes_subdomains.lower()] else host,
            name.encode().decode("latin-1"),
            value.encode().decode("latin-1"),
            path,
            _COOKIE_BOOLEANS[is_secure.lower()],
            max(0, float(expires or 0)),
        )
    except ValueError, KeyError, InvalidInputError:
        raise ValueError(
            f"line {line_number} is no cookie: each line of a cookies.txt has seven"
            " tab-separated fields"
        ) from None


def _load_host_headers(settings: BaseSettings) -> dict[str, dict[str, str]]:
    """Return HOST_HEADERS keyed by host, or by `host:port` for a key with a port or a scheme."""
    headers_by_host: dict[str, dict[str, str]] = {}
    for site, headers in get_dict(settings, "HOST_HEADERS").items():
        if not isinstance(headers, Mapping):
            raise InvalidInputError(
                'HOST_HEADERS must be like {"example.com": {"X-Api-Key": "..."}}'
            )
        host, port = parse_host_and_port(str(site), setting_name="HOST_HEADERS")
        host = host if port is None else f"{host}:{port}"
        for name, value in headers.items():
            if not (_HEADER_NAME.fullmatch(str(name)) and str(value).strip().isprintable()):
                raise InvalidInputError(
                    f"HOST_HEADERS: a header for {host} has a bad name, or a line break"
                )
            headers_by_host.setdefault(host, {})[name.title()] = str(value).strip()
    return headers_by_host
