"""The crawlers that benchmarks compare: how to start each one and count its stored pages."""

import shutil
import signal
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from bench.harness.nginx import Site
from bench.harness.process import SEARCHENGINE
from searchengine.store import Corpus

# Restricts wget2 to pages. On real pages it would otherwise fetch every src and href attribute.
_PAGE_URL_PATTERN = r"([0-9]|test)/(robots\.txt|index\.html|[a-z]+/[0-9]+\.html)?$"


def _count_page_files(output_directory: Path) -> int:
    return sum(1 for _ in (output_directory / "pages").rglob("*.html"))


@dataclass(frozen=True)
class Crawler:
    """How to run one crawler. Both callables take the directory that the crawler writes to."""

    build_command: Callable[[Site, Path], list[str]]
    is_installed: bool = True
    count_stored_pages: Callable[[Path], int] = _count_page_files
    stop_signal: signal.Signals = signal.SIGKILL
    # With more than one, the workers share a crawl through a private Redis server.
    worker_count: int = 1
    # The exit codes with which a run still counts as a valid measurement.
    accepted_exit_codes: tuple[int, ...] = (0,)


def format_settings(**settings: object) -> list[str]:
    """Return ``settings`` as ``-s NAME=VALUE`` command-line arguments."""
    return [argument for name, value in settings.items() for argument in ("-s", f"{name}={value}")]


def build_searchengine_command(
    site: Site, output_directory: Path, arguments: Sequence[str] = ("crawl", "portal")
) -> list[str]:
    """Return the command that crawls the hosts of ``site`` with no delay.

    ``arguments`` is the subcommand and its options. The corpus is written to ``data``, and the job
    to ``state``, under ``output_directory``.
    """
    settings = format_settings(
        DOWNLOAD_DELAY=0, DATA_DIR=output_directory / "data", JOBDIR=output_directory / "state"
    )
    spider_arguments = ("-a", f"seeds={site.seed_file}", "-a", "scope=host")
    return [*SEARCHENGINE, *arguments, *spider_arguments, *settings]


def count_corpus_urls(output_directory: Path) -> int:
    """Return the number of URLs whose pages can be read from the corpus in ``output_directory``."""
    with Corpus(output_directory / "data") as corpus:
        return sum(len(urls) for row, urls in corpus.iter_current_rows() if corpus.read_body(row))


def build_peer_command(module: str, site: Site, output_directory: Path) -> list[str]:
    """Return the command that crawls ``site`` with the third-party crawler in ``module``."""
    return [sys.executable, "-m", module, str(site.seed_file), str(output_directory)]


def build_wget2_command(site: Site, output_directory: Path) -> list[str]:
    """Return the wget2 command that downloads the pages of ``site`` recursively."""
    # Without --span-hosts, wget2 stays on the hosts that are on its command line.
    command = [
        *("wget2", "--no-config", "--quiet", "--recursive", "--level=0"),
        f"--max-threads={100 if site.web.latency_seconds else 8}",
        *("--no-ocsp", "--no-ocsp-stapling", "--no-hsts", "--no-hpkp", "--no-proxy"),
        *("--no-tcp-fastopen", "--ignore-tags=img,link,script,form", "--compression=gzip"),
    ]
    if site.ca_file:
        command.append(f"--ca-certificate={site.ca_file}")
    if site.web.has_real_pages:
        command += ["--filter-urls", f"--accept-regex={_PAGE_URL_PATTERN}"]
    return [*command, f"--directory-prefix={output_directory}/pages", *site.seeds]


_SEARCHENGINE_CRAWLER = Crawler(
    build_searchengine_command, count_stored_pages=count_corpus_urls, stop_signal=signal.SIGINT
)
_ONE_PROCESS_ARGUMENTS = ("crawl", "portal", "-s", "CRAWL_WORKERS=1")
_SUBCLASS_ARGUMENTS = ("runspider", "bench/peers/subclass.py")
CRAWLERS = {
    "searchengine": _SEARCHENGINE_CRAWLER,
    "one process": replace(
        _SEARCHENGINE_CRAWLER,
        build_command=partial(build_searchengine_command, arguments=_ONE_PROCESS_ARGUMENTS),
    ),
    "two workers": replace(
        _SEARCHENGINE_CRAWLER, is_installed=bool(shutil.which("redis-server")), worker_count=2
    ),
    "subclass": replace(
        _SEARCHENGINE_CRAWLER,
        build_command=partial(build_searchengine_command, arguments=_SUBCLASS_ARGUMENTS),
    ),
    "scrapy": Crawler(partial(build_peer_command, "bench.peers.stock_scrapy")),
    "crawlee": Crawler(
        partial(build_peer_command, "bench.peers.crawlee_parsel"),
        is_installed=bool(find_spec("crawlee")),
    ),
    # wget2 exits with 8 if any response was an HTTP error.
    "wget2": Crawler(
        build_wget2_command, is_installed=bool(shutil.which("wget2")), accepted_exit_codes=(0, 8)
    ),
}
