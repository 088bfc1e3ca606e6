"""Scans large pages in a child process, which is killed if a scan takes too long.

A scan cannot be interrupted, and its time grows with the nesting depth times the number of
unmatched end tags: 100,000 of each take 18 seconds.
"""

import asyncio
from concurrent.futures import ThreadPoolExecutor

from searchengine.extract.page import ParsedPage, ParseOptions, build_parsed_page
from searchengine.extract.scan import ScanResult, count_tags, scan_page
from searchengine.system.child_process import ChildExitedError, IsolatedProcess

SCAN_TIMEOUT_SECONDS = 3
# A page that is within either limit is scanned in the calling process.
_MAX_IN_PROCESS_BYTES = 72_000
_MAX_IN_PROCESS_TAGS = 16_000

_stored_page_process = IsolatedProcess(scan_page.__module__)


def needs_isolated_scan(body: bytes) -> bool:
    return len(body) > _MAX_IN_PROCESS_BYTES and count_tags(body) > _MAX_IN_PROCESS_TAGS


def _scan_in_child(
    process: IsolatedProcess, body: bytes, url: str, encoding: str, *flags: bool
) -> ScanResult | None:
    try:
        return ScanResult(*process.call_handler(SCAN_TIMEOUT_SECONDS, body, url, encoding, *flags))
    except ChildExitedError:
        return None


class AsyncIsolatedScanner:
    """Scans one page at a time in a child process, without blocking the event loop."""

    def __init__(self) -> None:
        self._process = IsolatedProcess(scan_page.__module__)
        self._executor = ThreadPoolExecutor(1, "scanner")

    async def scan_page(
        self, body: bytes, url: str, encoding: str, *flags: bool
    ) -> ScanResult | None:
        """Scan `body` with the `include_*` arguments in `flags`. Return None on a timeout."""
        return await asyncio.get_running_loop().run_in_executor(
            self._executor, _scan_in_child, self._process, body, url, encoding, *flags
        )

    def close(self) -> None:
        self._executor.shutdown(wait=False, cancel_futures=True)
        self._process.close()


def parse_stored_page(
    body: bytes, url: str, charset: str, directives: str, options: ParseOptions
) -> ParsedPage:
    """Parse a stored UTF-8 `body` as the crawl did. Return an empty page if the scan times out."""
    arguments = body, url, "utf-8", options.include_anchor_text
    result = (
        _scan_in_child(_stored_page_process, *arguments)
        if needs_isolated_scan(body)
        else scan_page(*arguments)
    )
    return build_parsed_page(result, charset, options, [directives]) if result else ParsedPage()
