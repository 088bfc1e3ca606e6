"""An in-process crawl: the real frontier and store, with pages generated instead of fetched."""

from contextlib import closing

from scrapy.settings import Settings

from searchengine.config.project import configure_settings
from searchengine.crawl.reconciliation import open_writer
from searchengine.frontier.contract import (
    ChangeBatch,
    Entry,
    LeaseRequest,
    NextVisit,
    Queue,
    Transition,
    compute_url_key,
)
from searchengine.frontier.job_config import JobConfig
from searchengine.frontier.schedule import VisitHistory
from searchengine.frontier.sqlite.backend import SqliteBackend
from searchengine.reasons import Reason
from searchengine.store import Corpus
from searchengine.store.writer import PageWrite

HOST = "site.test"


def get_url(number):
    return f"http://{HOST}/{number}"


def build_entry(number):
    return Entry(compute_url_key(get_url(number)), get_url(number), HOST, depth=int(number > 0))


def build_settings(**overrides):
    """Return the settings of a command that is run in the working directory with `overrides`."""
    settings = Settings()
    configure_settings(settings)
    settings.setdict({name: str(value) for name, value in overrides.items()}, "cmdline")
    return settings


def read_pages(data_dir):
    with Corpus(data_dir) as corpus:
        return {url: doc.body for doc in corpus for url in corpus.urls(doc.id)}


class SimulatedSite:
    """A binary tree of pages. Every seventh one is an alias, and `edit_page` changes a body."""

    def __init__(self, page_count):
        self.versions = [0] * page_count

    def get_body(self, number):
        if number % 7 == 6:
            return b"<p>shared</p>"
        return f"<p>page {number}, version {self.versions[number]} {'x' * 9 * number}</p>".encode()

    def list_children(self, number):
        return [child for child in (2 * number + 1, 2 * number + 2) if child < len(self.versions)]

    def edit_page(self, number):
        self.versions[number] += 1

    def get_expected_pages(self):
        return {get_url(n): self.get_body(n) for n in range(len(self.versions))}


class SimulatedCrawl:
    """A continuous crawl of `site` in which a page is revisited only by `revisit_page`."""

    def __init__(self, directory, site, *, max_raw_bytes=600, backend=None, reserve_ids=None):
        self.site = site
        self.fetched_urls = []
        self.backend = backend or SqliteBackend(directory / "state", bloom_capacity=1000)
        try:
            JobConfig(seeds=[get_url(0)]).save(self.backend, overwrite=False)
            self.job = JobConfig.load(self.backend).job_id
            self.writer = open_writer(
                self.backend,
                directory / "data",
                job=self.job,
                max_raw_bytes=max_raw_bytes,
                reserve_ids=reserve_ids,
            )
        except BaseException:
            self.backend.close()
            raise
        self.backend.sync_changes(
            ChangeBatch(additions=[build_entry(0)]),
            LeaseRequest(host_names=[HOST], entries_per_host=0),
        )

    def run_step(self, batch_size=3):
        """Store and finish up to `batch_size` waiting URLs, and return how many there were."""
        entries = self.backend.sync_changes(
            ChangeBatch(), LeaseRequest(refills={HOST: batch_size})
        ).entries
        numbers = [int(entry.url.rpartition("/")[2]) for entry in entries]
        histories = [VisitHistory.from_json(entry.history) for entry in entries]
        writes = []
        for number, history in zip(numbers, histories, strict=True):
            writes.append(PageWrite.from_html(get_url(number), self.site.get_body(number)))
            writes[-1].job = (
                f"{self.job}/{history.visit_count}" if history.visit_count else self.job
            )
            history.visit_count += 1
        changes = ChangeBatch()
        write_results = self.writer.write_pages(writes)
        for entry, number, history, result in zip(
            entries, numbers, histories, write_results, strict=True
        ):
            next_visit = NextVisit(1e6, 0, "", history.to_json())
            reason = Reason(result.outcome)
            changes.transitions.append(
                Transition(entry.key, HOST, Queue.DONE, reason, next_visit=next_visit)
            )
            changes.additions += map(build_entry, self.site.list_children(number))
            changes.counters[f"pages/{result.outcome}"] += 1
            self.fetched_urls.append(entry.url)
        self.backend.sync_changes(changes, LeaseRequest())
        return len(entries)

    def revisit_page(self, number):
        self.backend.sync_changes(ChangeBatch(requeues=[build_entry(number)]), LeaseRequest())

    def run_to_end(self):
        while self.run_step(batch_size=20):
            pass

    def close(self):
        self.writer.close()
        self.backend.close()


def crawl_to_end(directory, site, **options):
    """Run or resume the crawl in `directory`, and return the URLs that it fetched."""
    with closing(SimulatedCrawl(directory, site, **options)) as crawl:
        crawl.run_to_end()
    return crawl.fetched_urls
