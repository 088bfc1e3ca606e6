"""Check a crawl of real manuals against their files, and URL resolution against WHATWG vectors.

The manuals are traversed using only the standard library, and the corpus is read by a parser that
shares no code with the store.
"""

import argparse
import json
from html.parser import HTMLParser
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.parse import unquote, urldefrag, urljoin, urlsplit

from bench.harness import nginx
from bench.harness.crawlers import build_searchengine_command
from bench.harness.process import measure_command
from bench.harness.table import Table
from bench.harness.webs import WEBS
from searchengine.urls.normalization import resolve_url
from tests.formats import read_shard


class _HrefParser(HTMLParser):
    """Collects the targets of the ``<a>`` and ``<area>`` links in ``html``, except for nofollow."""

    def __init__(self, html: str) -> None:
        super().__init__()
        self.hrefs: list[str] = []
        self.feed(html)

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag in ("a", "area") and "nofollow" not in (dict(attrs).get("rel") or ""):
            self.hrefs += [value for name, value in attrs if name == "href" and value]


def read_reachable_pages(seed: str, root: Path) -> dict[str, bytes]:
    """Return the HTML files under ``root`` that are reachable from the URL ``seed``, by URL."""
    seed_parts = urlsplit(seed)
    pages = {}
    pending_urls = [seed]
    while pending_urls:
        url = pending_urls.pop()
        parts = urlsplit(url)
        path = root / seed_parts.hostname / unquote(parts.path[1:])
        if parts.path.endswith("/"):
            path /= "index.html"
        if url in pages or parts.netloc != seed_parts.netloc or path.suffix != ".html":
            continue
        if path.is_file():
            pages[url] = path.read_bytes()
            hrefs = _HrefParser(pages[url].decode()).hrefs
            pending_urls += {urldefrag(urljoin(url, href.strip())).url for href in hrefs}
    return pages


def check_manuals() -> bool:
    """Crawl the manuals, and return whether each distinct page was stored once and unaltered."""
    with nginx.serve_web(WEBS["manuals"]) as site, TemporaryDirectory() as directory:
        measure_command(build_searchengine_command(site, Path(directory)), Path(directory, "log"))
        bodies = {url: body for _, url, body in read_shard(Path(directory, "data"))}
        table = Table("Manual", "Reachable", "Distinct", "Stored", "Mismatched")
        is_success = True
        for seed in site.seeds:
            netloc = urlsplit(seed).netloc
            expected = read_reachable_pages(seed, site.root)
            stored = {url: body for url, body in bodies.items() if urlsplit(url).netloc == netloc}
            mismatch_count = sum(expected.get(url) != body for url, body in stored.items())
            distinct_count = len(set(expected.values()))
            manual_path = (site.root / urlsplit(seed).hostname).resolve()
            table.print_row(manual_path, len(expected), distinct_count, len(stored), mismatch_count)
            is_success &= not mismatch_count
            is_success &= distinct_count == len(set(stored.values())) == len(stored)
    return is_success


def check_vectors(path: Path) -> bool:
    """Return whether every http(s) test vector in the file ``path`` resolves as expected."""
    vectors = [
        vector
        for vector in json.loads(path.read_text())
        if isinstance(vector, dict) and vector.get("protocol") in ("http:", "https:")
    ]
    passed_count = sum(
        resolve_url(vector["input"], vector["base"]) == vector["href"] for vector in vectors
    )
    print(f"{passed_count} of {len(vectors)} WHATWG vectors resolve")
    return passed_count == len(vectors)


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench conformance", description=__doc__)
    parser.add_argument("--vectors", type=Path, help="urltestdata.json of web-platform-tests")
    options = parser.parse_args(argv)
    is_success = check_manuals()
    if options.vectors:
        is_success &= check_vectors(options.vectors)
    return int(not is_success)
