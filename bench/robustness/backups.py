"""Back up a project at a random instant of ``run``, move the backup, resume it, and check it.

Each page differs on every request, and is the only page that links to its children. The front pages
change on every revisit, so there are old versions for ``run`` to compact. The original project is
deleted before the backup is resumed.
"""

import argparse
import itertools
import random
import shutil
import signal
import time
from collections import Counter
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from searchengine.search.query.searcher import Searcher
from searchengine.status.corpus import measure_index
from searchengine.store import Corpus
from tests.project import Project, reserve_closed_port, wait_until
from tests.web import Site, Web, generate_text, make_html

_HOST_COUNT = 4
_RESUME_TIMEOUT_SECONDS = 180
_CONFIG_TEMPLATE = """
[crawl]
seeds = "{directory}/seeds.txt"
scope = "host"

[settings]
DATA_DIR = "{directory}/data"
JOBDIR = "{directory}/state"
DNS_SERVERS = ["{dns_address}"]
DOWNLOAD_DELAY = 0.02
DOC_RAW_MAX_BYTES = 200_000
REVISIT_MIN_SECONDS = 1
KEEP_VERSIONS_SECONDS = 0
"""


class TrialResult(NamedTuple):
    """The outcome of one backup and resume. Every count in ``faults`` should be 0."""

    # The number of pages in the backup before it was resumed.
    stored_count: int
    backup_seconds: float
    faults: Counter[str]


def start_sites(web: Web, page_count: int) -> list[Site]:
    """Start sites of ``page_count`` pages each, which link as a binary tree."""
    request_numbers = itertools.count()

    def serve_page(request):
        index = int(request.path[1:] or 0)
        children = [f"/{child}" for child in (2 * index + 1, 2 * index + 2) if child < page_count]
        return make_html(*children, text=generate_text(next(request_numbers), 200))

    return [web.start_site(default=serve_page) for _ in range(_HOST_COUNT)]


def read_current_urls(data_directory: Path) -> set[str]:
    """Return the URLs with a stored page in ``data_directory``, which may have no corpus yet."""
    if not (data_directory / "catalog.sqlite").exists():
        return set()
    with Corpus(data_directory) as corpus:
        return {row.url for row in corpus.iter_pages() if row.digest}


def take_backup(
    directory: Path, sites: list[Site], request_count: int, backup_directory: Path
) -> float:
    """Back up a running project after ``request_count`` requests, and return how long that took."""
    directory.mkdir()
    (directory / "seeds.txt").write_text("\n".join(site.url() for site in sites))
    config = _CONFIG_TEMPLATE.format(directory=directory, dns_address=reserve_closed_port())
    (directory / "searchengine.toml").write_text(config)
    with closing(Project(directory)) as project:
        run = project.start("run", "--port", 0)
        wait_until(lambda: sum(len(site.requests) for site in sites) >= request_count, 600)
        start_time = time.monotonic()
        project.start("backup", backup_directory).wait()
        backup_seconds = time.monotonic() - start_time
        run.process.send_signal(signal.SIGTERM)
        run.wait()
    return backup_seconds


def resume_backup(directory: Path, expected_urls: set[str]) -> Counter[str]:
    """Run the backup in ``directory`` until it has ``expected_urls``, and count faults."""
    faults = Counter[str]()
    with closing(Project(directory)) as project:
        faults["verify failed on the backup"] += project.start("verify").wait(None).process.poll()
        run = project.start("run", "--port", 0)
        wait_until(lambda: "Serving on" in run.output or run.process.poll() is not None, 600)
        deadline = time.monotonic() + _RESUME_TIMEOUT_SECONDS  # A timeout counts as lost pages.
        while time.monotonic() < deadline:
            time.sleep(0.2)
            if read_current_urls(project.data_directory) >= expected_urls:
                break
        run.process.send_signal(signal.SIGTERM)
        run.wait()
        faults["verify failed at the end"] += project.start("verify").wait(None).process.poll()
        project.start("index").wait()
        records = project.read_versions()
    urls = read_current_urls(project.data_directory)
    faults["lost"] += len(expected_urls - urls)
    # A revisit stores a new version under its own job name, so it does not count as a duplicate.
    faults["stored twice"] += len(records) - len({(row.url, row.job) for row in records})
    with closing(Searcher(project.data_directory)) as searcher:
        faults["index size differs"] += searcher.count_pages() != len(urls)
    faults["index not current"] += measure_index(project.data_directory).state != "current"
    return faults


def run_trial(directory: Path, rng: random.Random, page_count: int) -> TrialResult:
    """Run one trial in ``directory``, on sites of ``page_count`` pages each."""
    with closing(Web()) as web:
        sites = start_sites(web, page_count)
        expected_urls = {
            site.url(f"/{index or ''}") for site in sites for index in range(page_count)
        }
        request_count = rng.randrange(1, len(expected_urls) * 4 // 5)
        backup_seconds = take_backup(directory / "live", sites, request_count, directory / "backup")
        shutil.rmtree(directory / "live")
        restored = (directory / "backup").rename(directory / "restored")
        stored_count = len(read_current_urls(restored / "data"))
        faults = resume_backup(restored, expected_urls)
        faults["original recreated"] += (directory / "live").exists()
    return TrialResult(stored_count, backup_seconds, faults)


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench backups", description=__doc__)
    parser.add_argument("--trials", type=int, default=20)
    parser.add_argument("--pages", type=int, default=150, help="pages on each of the four sites")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(argv)
    rng = random.Random(options.seed)
    total_faults = Counter[str]()
    for number in range(1, options.trials + 1):
        with TemporaryDirectory() as directory:
            result = run_trial(Path(directory), rng, options.pages)
        total_faults.update(result.faults)
        print(
            f"trial {number}: {result.stored_count} of {options.pages * _HOST_COUNT} pages in the"
            f" backup, which took {result.backup_seconds:.1f} s; {result.faults.total()} faults",
            flush=True,
        )
    print(", ".join(f"{name}: {count}" for name, count in total_faults.items()))
    return int(any(total_faults.values()))
