"""Compare with Crawlee's adaptive crawler on a web where a tenth of the sites need a browser.

Those sites use the real docsify, React and Vue. The others are static, with a script that adds no
content. Each page contains a unique word, and counts only if that word was stored. There is no
delay, and the time is measured from the first request until the process exits.
"""

import argparse
import re
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from bench.harness import nginx, webs
from bench.harness.crawlers import build_peer_command, build_searchengine_command, format_settings
from bench.harness.pages import PageGenerator
from bench.harness.process import measure_command
from bench.harness.table import Table, format_ratio_cells
from searchengine.store import Corpus
from tests.scripts import apps
from tests.tools import install_frameworks

_LOCATIONS = """location / {
    types { text/html html; text/css css; text/javascript js; application/json json; }
    default_type text/html; try_files $uri ${uri}index.html =404;
}"""
_STATIC_SITE_SCRIPT = b"addEventListener('click', event => event.target.classList.toggle('open'))"
# The values of searchengine's RENDER setting, and the baseline.
CRAWLER_NAMES = ("auto", "always", "never", "crawlee")


class RenderingResult(NamedTuple):
    stored_words: set[str]
    seconds: float
    request_count: int


def _generate_static_site(generator: PageGenerator, words: list[str]) -> dict[str, bytes]:
    """Return the files of a site that has one page for each of ``words``, by URL path."""
    files = {"/site.js": _STATIC_SITE_SCRIPT}
    for page_index, word in enumerate(words):
        targets = (*range(10), 2 * page_index + 1, 2 * page_index + 2)
        hrefs = [webs.get_page_path(target % len(words)) for target in targets]
        body = generator.generate_page(word, hrefs, 20_000)
        files[webs.get_page_path(page_index)] = body + b"<script src=/site.js></script>"
    return files


def write_sites(root: Path, options: argparse.Namespace) -> tuple[set[str], set[str]]:
    """Write the sites under ``root``. Return the unique words of the static and rendered pages."""
    modules = install_frameworks(Path(sys.prefix, "tools"))
    generator = PageGenerator()
    static_words = set()
    rendered_words = set()
    for host_index in range(options.hosts):
        site_name = f"{options.seed} {host_index}"
        words = [apps.get_unique_word(site_name, index) for index in range(options.pages)]
        if host_index % 10 == 0:
            build_app = apps.APPS[host_index // 10 % 3]
            app_files = build_app(modules, site_name, options.pages)
            files = {url_path: body for url_path, (body, _) in app_files.items()}
            rendered_words.update(words)
        else:
            files = _generate_static_site(generator, words)
            static_words.update(words)
        files["/robots.txt"] = webs.ROBOTS_TXT.encode()
        for url_path, body in files.items():
            path = root / webs.get_address(host_index) / (url_path[1:] or "index.html")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(body)
    return static_words, rendered_words


def measure_crawler(crawler_name: str, site: nginx.Site, max_seconds: float) -> RenderingResult:
    """Crawl ``site`` with ``crawler_name``, and return the unique words that it stored."""
    with TemporaryDirectory(prefix="bench-crawl-") as directory_name:
        directory = Path(directory_name)
        (directory / "pages").mkdir()
        if crawler_name == "crawlee":
            command = build_peer_command("bench.peers.crawlee_adaptive", site, directory)
        else:
            command = build_searchengine_command(site, directory)
            command += format_settings(RENDER=crawler_name)
        site.clear_log()
        deadline = time.monotonic() + max_seconds
        usage = measure_command(
            command, directory / "output", should_stop=lambda: time.monotonic() > deadline
        )
        requests = site.read_access_log()
        if not requests or (usage.exit_code and not usage.stopped_at):
            sys.exit((directory / "output").read_text()[-3000:])
        seconds = time.time() - requests[0].start
        if crawler_name == "crawlee":
            texts = [path.read_text() for path in (directory / "pages").iterdir()]
        else:
            with Corpus(directory / "data") as corpus:
                texts = [document.html for document in corpus]
    words = {word for text in texts for word in re.findall(r"\b[a-z]{12}\b", text)}
    return RenderingResult(words, seconds, len(requests))


def _parse_options(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench rendering", description=__doc__)
    parser.add_argument("--hosts", type=int, default=60)
    parser.add_argument("--pages", type=int, default=30, help="pages per host")
    parser.add_argument("--crawlers", nargs="+", choices=CRAWLER_NAMES, default=CRAWLER_NAMES)
    parser.add_argument("--runs", type=int, default=1, help="alternating runs of auto and crawlee")
    parser.add_argument("--seconds", type=float, default=900, help="time limit of a crawl")
    parser.add_argument("--seed", type=int, default=0)
    return parser.parse_args(argv)


def main(argv: list[str]) -> int:
    options = _parse_options(argv)
    print(__doc__)
    table = Table("Crawler", "Static pages", "Rendered pages", "Requests", "Seconds", "Pages/s")
    rates = {name: [] for name in CRAWLER_NAMES}
    is_complete = True
    repeated_names = [name for name in ("auto", "crawlee") if name in options.crawlers]
    with TemporaryDirectory(prefix="bench-web-") as directory:
        root = Path(directory, "www")
        port = nginx.find_free_port()
        static_words, rendered_words = write_sites(root, options)
        expected_words = static_words | rendered_words
        seeds = [f"http://{webs.get_address(index)}:{port}/" for index in range(options.hosts)]
        with nginx.serve_files(
            root, seeds, Path(directory), webs.WebSpec(""), locations=_LOCATIONS
        ) as site:
            for name in (*options.crawlers, *repeated_names * (options.runs - 1)):
                words, seconds, request_count = measure_crawler(name, site, options.seconds)
                rate = len(words & expected_words) / seconds
                rates[name].append(rate)
                is_complete &= name != "auto" or words >= expected_words
                table.print_row(
                    name,
                    f"{len(words & static_words):,} of {len(static_words):,}",
                    f"{len(words & rendered_words):,} of {len(rendered_words):,}",
                    f"{request_count:,}",
                    f"{seconds:.1f}",
                    f"{rate:.1f}",
                )
    if rates["auto"] and rates["crawlee"] and all(rates["crawlee"]):
        print("\nauto / crawlee:", *format_ratio_cells(rates["auto"], rates["crawlee"]))
    return int(not is_complete)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
