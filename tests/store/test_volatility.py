"""How volatility is learned across the URLs of a host, tested again, and stored."""

import json
import sqlite3
import tarfile
from contextlib import closing
from dataclasses import replace
from itertools import count
from random import Random

import pytest

from searchengine.store import Corpus, volatility
from searchengine.store.catalog import CATALOG_NAME
from searchengine.store.compaction import CompactOptions, compact_corpus
from searchengine.store.writer import CorpusWriter
from tests.extract.pages import make_paragraph
from tests.project import ROOT
from tests.store.corpora import build_write, read_all_bytes, remove_targets, write_pages
from tests.web import Response

JOB_NUMBERS = count()


def build_page_write(name, aside, main=""):
    return build_write(
        name, f"<main><p>{make_paragraph(name)}</p>{main}</main><aside>{aside}</aside>"
    )


def count_stored(directory, writes):
    """Write `writes` in a new job. Return how many of them changed their URL's document."""
    results = write_pages(directory, *writes, job=f"job {next(JOB_NUMBERS)}")
    return sum(result.outcome != "unchanged" for result in results)


def build_pixel_writes(names, crawl_number):
    return [build_page_write(n, f"<img src='/t.gif?{crawl_number}.{n}'>") for n in names]


def read_states(directory, table):
    with closing(sqlite3.connect(directory / CATALOG_NAME)) as database:
        return dict(database.execute(f"SELECT key, state FROM {table}"))


def test_large_site_learns_from_a_few_of_its_urls(tmp_path):
    counts = [count_stored(tmp_path, build_pixel_writes(range(100), n)) for n in range(4)]
    assert counts[:2] == [100, 100]
    assert counts[2] < 25
    assert counts[3] == 0
    # A new URL adds no redundant record.
    assert [count_stored(tmp_path, build_pixel_writes([100], n)) for n in range(3)] == [1, 0, 0]


def test_site_wide_edits_are_no_evidence_for_the_host(tmp_path):
    for day in (14, 15, 16):
        writes = [build_page_write(n, f"Deadline: {day} March") for n in range(40)]
        assert count_stored(tmp_path, writes) == 40


def test_host_evidence_does_not_apply_to_a_stable_url_or_another_label(tmp_path):
    stable = build_page_write("stable", "Count: 5")
    for crawl_number in range(4):
        writes = [build_page_write(n, f"Count: {crawl_number}{n}") for n in range(30)]
        count_stored(tmp_path, [*writes, stable])
    count_stored(tmp_path, [build_page_write("new", "Price: 5")])
    edits = [build_page_write("stable", "Count: 6"), build_page_write("new", "Price: 6")]
    assert count_stored(tmp_path, edits) == 2


def test_one_counterexample_reverses_the_decision_for_the_host(tmp_path):
    for crawl_number in range(4):
        count_stored(tmp_path, build_pixel_writes(range(30), crawl_number))
    assert count_stored(tmp_path, build_pixel_writes([0], 3)) == 1
    assert [count_stored(tmp_path, build_pixel_writes([30], n)) for n in range(2)] == [1, 1]


def test_render_time_that_repeats_randomly_stops_adding_records(tmp_path):
    rng = Random(0)

    def crawl_site(get_time):
        writes = [build_page_write(n, f"Page: {get_time(n)}ms") for n in range(40)]
        return count_stored(tmp_path, writes)

    counts = [crawl_site(lambda _: rng.randint(1, 8)) for _ in range(12)]
    assert counts[-6:] == [0] * 6
    # If the values settle after all, they are stored.
    counts = [crawl_site(lambda n: 100 + n) for _ in range(volatility.NOISE_REPEAT_LIMIT + 1)]
    assert sum(counts) == 40


def test_image_host_that_is_chosen_among_three_stops_adding_records(tmp_path):
    rng = Random(0)
    counts = []
    for _ in range(7):
        writes = [
            build_page_write(n, f"<img src=//{rng.randrange(3)}.cdn.test/a>") for n in range(100)
        ]
        counts.append(count_stored(tmp_path, writes))
    assert counts[-3:] == [0] * 3


def test_prices_that_alternate_are_stored_as_soon_as_they_settle(tmp_path):
    for discount in (0, 5, 0, 5, 0, 5, 5):
        writes = [build_page_write(n, f"Price: {100 + n - discount} EUR") for n in range(20)]
        count_stored(tmp_path, writes)
    with Corpus(tmp_path) as corpus:
        assert [corpus.get_pages([write.url])[write.url].digest for write in writes] == [
            write.digest for write in writes
        ]


def test_state_follows_a_url_from_shard_to_shard(tmp_path):
    results = []
    for crawl_number, price in enumerate((1, 2, 3, 4, 5, 5)):
        options = {"job": f"job {crawl_number}", "reserve_ids": lambda _, highest: highest + 1}
        with (
            closing(CorpusWriter(tmp_path, **options)) as first_writer,
            closing(CorpusWriter(tmp_path, **options)) as second_writer,
        ):
            writer = (first_writer, second_writer)[crawl_number % 2]
            results += [
                result.outcome
                for result in writer.write_pages([build_page_write(1, f"Price: {price}")])
            ]
    assert results == ["stored"] * 3 + ["unchanged"] * 2 + ["stored"]


def test_released_catalog_gains_the_state_and_keeps_its_documents(tmp_path):
    with tarfile.open(ROOT / "tests/released/format-1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    directory = tmp_path / "redis/data"
    with Corpus(directory) as corpus:
        released = [(document.url, document.body) for document in corpus]
        counts = [count_stored(directory, build_pixel_writes([1], n)) for n in range(4)]
        *documents, _ = [(document.url, document.body) for document in corpus]
    assert counts == [1, 1, 1, 0]
    assert documents == released != []


def test_state_is_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr(volatility, "MAX_URL_POSITIONS", 4)
    monkeypatch.setattr(volatility, "MAX_HOST_POSITIONS", 2)
    for crawl_number in range(5):
        items = "".join(f"<p>{crawl_number}{n}" for n in range(10))
        assert count_stored(tmp_path, [build_page_write(1, items)]) == 1
    for table, limit in (("url_volatility", 4), ("host_volatility", 2)):
        (state,) = read_states(tmp_path, table).values()
        assert len(json.loads(state)) == limit


def test_state_of_a_page_that_stopped_changing_is_deleted(tmp_path):
    for price in (1, 2, *[2] * volatility.NOISE_REPEAT_LIMIT):
        count_stored(tmp_path, [build_page_write(1, f"Price: {price}")])
    assert read_states(tmp_path, "url_volatility") == {}


def test_compaction_leaves_no_state_or_text_of_a_removed_page(tmp_path):
    for number in range(5):
        writes = [build_page_write(n, f"Secret{n}label: secret{n}value{number}") for n in (1, 2)]
        count_stored(tmp_path, writes)
    remove_targets(tmp_path, writes[0].url)
    compact_corpus(tmp_path, CompactOptions())
    assert [*read_states(tmp_path, "url_volatility")] == [writes[1].url]
    assert b"secret1" not in read_all_bytes(tmp_path)


def test_settled_price_is_stored_although_the_server_supports_304(web, project):
    price = 0

    def serve_shop(request):
        etag = f'"{price}"'
        if request.headers.get("If-None-Match") == etag:
            return Response("", 304, {"ETag": etag})
        return Response(
            build_page_write(1, f"Tickets: {price} EUR").body.decode(), 200, {"ETag": etag}
        )

    site = web.start_site({"/": serve_shop})
    for crawl_number, new_price in enumerate((25, 26, 27, 28, 28)):
        price = new_price
        project.crawl(site, JOBDIR=f"job{crawl_number}")
    assert b"Tickets: 28 EUR" in project.read_pages()[site.url()].body


class RandomPage:
    """A page with per-request noise, and with numbers that are edited at random."""

    NOISES = ("<img src='/t.gif?{}'>", "Served in 0.{} s", "<a href='/in?token=a{}'>Log in</a>", "")

    def __init__(self, rng, name):
        self.rng = rng
        self.name = name
        self.noise = rng.choice(self.NOISES)
        self.has_etag = rng.random() < 0.5
        self.numbers = {"main": 1, "price": 1, "link": 1}
        self.edit_rates = {key: rng.choice((0, 0.2, 0.6, 1)) for key in self.numbers}

    def edit_numbers(self):
        for key, rate in self.edit_rates.items():
            if self.rng.random() < rate:
                self.numbers[key] += self.rng.randint(1, 9)

    def get_fragments(self):
        return (
            f"<p>It has {self.numbers['main']} views.</p>",
            f"Tickets: {self.numbers['price']} EUR ",
            f"<a href='story.php?sid={self.numbers['link']}'>Story</a>",
        )

    def fetch_page(self, corpus):
        """Return the write that results from a conditional request for this page."""
        main, price, link = self.get_fragments()
        noise = self.noise.format(self.rng.getrandbits(40))
        write = build_page_write(self.name, f"<p>{price}{noise}<p>{link}", main)
        etag = str(self.numbers) if self.has_etag else None
        row = corpus.get_pages([write.url]).get(write.url)
        if row and etag and row.etag == etag:
            write = build_write(self.name, self.read_stored_html(corpus))
        return replace(write, etag=etag)

    def read_stored_html(self, corpus):
        url = build_write(self.name).url
        digest = corpus.get_pages([url])[url].digest
        return corpus.read_body(corpus.find_record(digest)).decode()


@pytest.mark.parametrize("seed", range(12))
def test_corpus_converges_to_a_randomly_edited_site(tmp_path, seed):
    rng = Random(seed)
    pages = [RandomPage(rng, name) for name in range(rng.choice((1, 5, 30)))]
    write_pages(tmp_path)

    with Corpus(tmp_path) as corpus:

        def crawl_pages(selection):
            return count_stored(tmp_path, [page.fetch_page(corpus) for page in selection])

        crawl_pages(pages)
        for _ in range(rng.randint(1, 8)):
            for page in pages:
                page.edit_numbers()
            visited = [page for page in pages if rng.random() < 0.9]
            crawl_pages(visited)
            for page in visited:
                assert page.get_fragments()[0] in page.read_stored_html(corpus)

        # The first crawl sees page page's final content, and the second sees it repeat.
        crawl_pages(pages)
        crawl_pages(pages)
        for page in pages:
            stored = page.read_stored_html(corpus)
            assert all(fragment in stored for fragment in page.get_fragments())
        assert crawl_pages(pages) == 0
