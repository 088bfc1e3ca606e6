"""Parses a response for the crawl: its links, and what its scripts reveal without being run.

Run as a module, it is the parser subprocess to which a busy crawl offloads this work.
"""

import gc
import time
from typing import Any, Literal, NamedTuple

from searchengine.extract import app_shell
from searchengine.extract.action_controls import exclude_action_links
from searchengine.extract.page import (
    ParsedPage,
    ParseOptions,
    build_parsed_page,
    parse_refresh_header,
)
from searchengine.extract.scan import ScanResult, count_tags, scan_page
from searchengine.extract.script_urls import (
    MAX_STRINGS,
    find_redirect_targets,
    find_speculative_urls,
)
from searchengine.system.child_process import serve_offloaded_calls
from searchengine.urls.normalization import get_host, resolve_hrefs

_MAX_SHELL_TAGS = 5000
# Under "sample", only so many strings are examined in scripts that are larger than this size.
_SAMPLED_STRING_COUNT = 200
_MIN_SAMPLED_SCRIPT_SIZE = 32 << 10

# How much of a page's scripts is searched for URLs.
ScriptMode = Literal["all", "sample", "none"]


class ResponseInfo(NamedTuple):
    """What `parse_response` needs to know about a response, apart from its body."""

    url: str
    # The URL's registered domain. Loading the Public Suffix List to compute it would double the
    # memory of the parser subprocess.
    domain: str
    # The encoding of the body as it is passed, and the one in which the server sent the page.
    encoding: str
    charset: str
    robots_headers: list[str]
    refresh_header: str = ""
    # The scripts of a page with very few links are searched even under "none".
    script_mode: ScriptMode = "all"
    # The absolute URL in a `Link: rel=canonical` header. A `<link>` element overrides it.
    header_canonical: str = ""
    is_signed_in: bool = False


def parse_response(
    body: bytes, info: ResponseInfo, options: ParseOptions, scan_result: ScanResult | None = None
) -> tuple[ParsedPage, float]:
    """Parse the HTML `body`. Return the page and the CPU seconds that parsing took.

    `scan_result` is an earlier scan of `body`, which must include its scripts.
    """
    start_time = time.thread_time()
    reads_scripts = info.script_mode != "none" or scan_result is not None
    scan_result = scan_result or scan_page(
        body, info.url, info.encoding, options.include_anchor_text, reads_scripts
    )
    # A page with few links may be only a script redirect.
    if not reads_scripts and len(scan_result.hrefs) <= app_shell.MAX_SHELL_LINKS:
        return parse_response(body, info._replace(script_mode="sample"), options)
    if info.refresh_header:
        refresh_url = parse_refresh_header(info.refresh_header) or scan_result.refresh_url
        scan_result = scan_result._replace(refresh_url=refresh_url)
    if info.header_canonical and not scan_result.canonical_href:
        scan_result = scan_result._replace(canonical_href=info.header_canonical)
    host = get_host(info.url) if options.owned_hosts else ""
    page = build_parsed_page(scan_result, info.charset, options, info.robots_headers, host=host)
    if info.is_signed_in and not options.follow_action_links:
        html = body.decode(info.encoding, "replace")
        exclude_action_links(page, html, scan_result.base_url, info.charset)
    if "nofollow" not in page.directives:
        page.script_size = sum(map(len, scan_result.scripts))
        is_sampled = info.script_mode != "all" and page.script_size > _MIN_SAMPLED_SCRIPT_SIZE
        page.has_unread_scripts = is_sampled or not reads_scripts
        _analyze_scripts(page, scan_result, body, info)
    return page, time.thread_time() - start_time


def _analyze_scripts(
    page: ParsedPage, scan_result: ScanResult, body: bytes, info: ResponseInfo
) -> None:
    """Add script redirects and speculative URLs to `page`, and set `page.is_app_shell`."""
    base_url = scan_result.base_url
    link_count = len(scan_result.hrefs)
    if (
        app_shell.may_be_app_shell(body, link_count)
        and (app_shell.RENDERED_META_NAME, "") not in scan_result.meta_tags
        and count_tags(body) < _MAX_SHELL_TAGS
    ):
        profile = app_shell.compute_page_profile(body, info.encoding)
        may_be_redirect = (
            profile.content_level is not app_shell.ContentLevel.FULL
            and link_count <= app_shell.MAX_SHELL_LINKS
        )
        hrefs = find_redirect_targets(scan_result.scripts) if may_be_redirect else []
        target_urls = filter(None, resolve_hrefs(hrefs, base_url, info.charset))
        page.links = [*dict.fromkeys([*page.links, *target_urls])]
        is_redirect = bool(hrefs or scan_result.refresh_url) and not profile.has_external_scripts
        page.is_app_shell = (
            profile.content_level is app_shell.ContentLevel.SHELL
            and bool(profile.script_signature)
            and not is_redirect
        )
    if scan_result.scripts or scan_result.click_handlers:
        urls = find_speculative_urls(
            scan_result.scripts,
            scan_result.click_handlers,
            base_url,
            info.charset,
            info.domain,
            _SAMPLED_STRING_COUNT if page.has_unread_scripts else MAX_STRINGS,
        )
        if urls:
            linked_urls = {*page.links, *page.action_links, *page.nofollow_links}
            page.speculative_urls = [url for url in urls if url not in linked_urls]


def _handle_offloaded_call(body: bytes, info: list[Any], options: dict[str, Any]) -> object:
    return parse_response(body, ResponseInfo(*info), ParseOptions(**options))


if __name__ == "__main__":
    gc.freeze()
    serve_offloaded_calls(_handle_offloaded_call)
