"""Several writers that append to one shard in turn, as the workers of an embedded crawl do."""

import fcntl
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest

from searchengine.store import Corpus, writer
from searchengine.store.catalog import Catalog
from searchengine.store.position import contains_position
from searchengine.store.records import INDEX_NAME, Position, read_records
from searchengine.store.recovery import APPEND_LOCK
from searchengine.store.writer import CorpusWriter, PageWrite
from searchengine.system.disk import AppendFile


@pytest.fixture
def writers(tmp_path):
    """A primary writer and three secondary ones, with raw files of a few records each."""
    with ExitStack() as stack:
        yield [
            stack.enter_context(
                closing(
                    CorpusWriter(tmp_path, job="job", max_raw_bytes=900, is_secondary=bool(index))
                )
            )
            for index in range(4)
        ]


def make_write(name, text=None):
    return PageWrite.from_html(f"http://site.test/{name}", f"<p>{text or name}</p>" * 20)


def read_listed_urls(directory):
    """Return the URLs in the record files, after checking that the ids are dense."""
    records = list(read_records(directory, 0, Position(0, 0)))
    assert [record[0] for record in records] == list(range(1, len(records) + 1))
    with Corpus(directory) as corpus:
        assert [doc.id for doc in corpus] == [record[0] for record in records]
    return [record[1] for record in records]


def test_concurrent_writers_assign_dense_ids_and_store_each_body_once(tmp_path, writers):
    def write_groups(index):
        rng = random.Random(index)
        for group in range(15):
            texts = [f"text {rng.randrange(80)}" for _ in range(rng.randint(1, 4))]
            writes = [make_write(f"{index}/{group}/{n}", text) for n, text in enumerate(texts)]
            yield from zip(writes, writers[index].write_pages(writes), strict=True)

    with ThreadPoolExecutor(len(writers)) as executor:
        groups = executor.map(list, map(write_groups, range(len(writers))))
        pairs = {(write.digest, result.doc_id) for group in groups for write, result in group}
    assert len(pairs) == len(dict(pairs)) == len(read_listed_urls(tmp_path))
    position = writers[0].shard.read_position()
    assert position.last_id == len(pairs)
    assert contains_position(writers[1].shard.catalog, position)


@pytest.mark.parametrize(
    ("owner", "function_name", "call_number", "is_listed"),
    [
        (writer, "write_journal", 1, False),
        (AppendFile, "append", 2, False),
        (AppendFile, "append", 3, False),
        (Catalog, "commit", 1, True),
    ],
)
def test_next_writer_recovers_an_interrupted_commit(
    tmp_path, writers, monkeypatch, owner, function_name, call_number, is_listed
):
    writers[0].write_pages([make_write("first")])
    original = getattr(owner, function_name)
    calls = iter(range(1, 99))

    def call_or_fail(*arguments):
        if next(calls) == call_number:
            raise OSError("interrupted")
        return original(*arguments)

    # These records fill the first raw file and start the second, so there are three appends.
    writes = [make_write(f"page-{number}") for number in range(3)]
    with monkeypatch.context() as patch, pytest.raises(OSError, match="interrupted"):
        patch.setattr(owner, function_name, call_or_fail)
        writers[1].write_pages(writes)
    assert (tmp_path / INDEX_NAME).read_text().count("\n") == 1 + 3 * is_listed
    results = writers[2].write_pages([make_write("other"), *writes])
    assert [result.outcome for result in results[1:]] == [
        "unchanged" if is_listed else "stored"
    ] * 3
    writers[0].write_pages([make_write("last")])
    urls = read_listed_urls(tmp_path)
    assert len(urls) == len(set(urls)) == 6


def test_writer_that_was_already_waiting_recovers_the_commit(tmp_path, writers, monkeypatch):
    original_flock = fcntl.flock

    def fail_commit(*_):
        raise OSError("interrupted")

    def interrupt_other_writer_and_lock(file, operation):
        # The waiting writer has opened the lock file by the time that the other one gets the lock.
        if file.name.name == APPEND_LOCK:
            monkeypatch.undo()
            with monkeypatch.context() as patch, pytest.raises(OSError, match="interrupted"):
                patch.setattr(Catalog, "commit", fail_commit)
                writers[1].write_pages([make_write("interrupted")])
        original_flock(file, operation)

    monkeypatch.setattr(fcntl, "flock", interrupt_other_writer_and_lock)
    writers[2].write_pages([make_write("waiting")])
    assert read_listed_urls(tmp_path) == [
        "http://site.test/interrupted",
        "http://site.test/waiting",
    ]
