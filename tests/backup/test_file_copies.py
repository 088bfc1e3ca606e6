"""Recovery from a plain file copy, in which each file is from another instant of a crawl."""

import os
import random
import re
import shutil
from contextlib import closing
from functools import partial

import pytest

from searchengine.backup.repair import repair_project
from searchengine.errors import Damaged
from searchengine.store import Corpus, compaction
from searchengine.store.compaction import CompactOptions, compact_corpus
from searchengine.store.salvage import Repair
from searchengine.store.verify import repair_corpus, verify_corpus
from tests.backup.simulation import (
    SimulatedCrawl,
    SimulatedSite,
    build_settings,
    crawl_to_end,
    read_pages,
)
from tests.formats import read_shard_ids
from tests.store.corpora import build_write, read_record_files, run_until_killed, write_pages

PAGE_COUNT = 30
COPY_COUNT = 12
RAW_NAME = "doc_raw_0000.bin"


def read_tree(directory):
    paths = filter(lambda path: path.is_file(), directory.rglob("*"))
    return {str(path.relative_to(directory)): path.read_bytes() for path in paths}


def record_crawl(directory, site, rng, monkeypatch, *, with_compaction):
    """Crawl `site`. Return the files at each fsync and step, and every record by its id."""
    snapshots = []
    records = {}
    with closing(SimulatedCrawl(directory, site)) as crawl, monkeypatch.context() as patch:
        patch.setattr(os, "fsync", lambda _: snapshots.append(read_tree(directory)))
        patch.setattr(compaction, "_ROLLBACK_WINDOW_SECONDS", 0)
        while crawl.run_step():
            snapshots.append(read_tree(directory))
            with Corpus(directory / "data") as corpus:
                records |= {
                    row.id: (row.url, corpus.read_body(row)) for row in corpus.iter_records()
                }
            if rng.random() < 0.7:
                number = rng.randrange(PAGE_COUNT // 2)
                crawl.revisit_page(number)
                site.edit_page(number)
            # After a checkpoint, SQLite starts the write-ahead log again.
            for db in (crawl.writer.shard.catalog.db, crawl.backend._db):
                if rng.random() < 0.3:
                    db.execute("PRAGMA wal_checkpoint").fetchall()
            if with_compaction and rng.random() < 0.3:
                compact_corpus(directory / "data", CompactOptions(compress=rng.random() < 0.3))
    return snapshots, records


def write_copy(directory, snapshots, rng):
    """Write each file as it was at a random instant. An appended file may end at any byte."""
    first = rng.randrange(3, len(snapshots))
    window = snapshots[first : first + rng.choice([4, 15, len(snapshots)])]
    for name in sorted({name for snapshot in window for name in snapshot}):
        instant = rng.randrange(len(window))
        content = window[instant].get(name)
        if content is None:
            continue
        earlier = window[max(0, instant - 1)].get(name, content)
        if name.endswith((".bin", "-wal")) and content.startswith(earlier):
            content = content[: rng.randint(len(earlier), len(content))]
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content)


def find_record_ids(data_dir, records):
    """Return the ids that doc_id.bin lists, and those that a plain raw file holds completely."""
    listed_ids = re.findall(rb"(\d+)\t.*\n", (data_dir / "doc_id.bin").read_bytes())
    raw = b"".join(path.read_bytes() for path in data_dir.glob("doc_raw_*.bin"))
    complete_ids = {
        doc_id
        for doc_id, (_, body) in records.items()
        if re.search(rb"(?<!\d)%d\t%d\t%s\n\x0c\r\t" % (doc_id, len(body), body), raw)
    }
    return set(map(int, listed_ids)), complete_ids


@pytest.mark.parametrize("with_compaction", [False, True])
@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(n, marks=pytest.mark.long) for n in range(2, 12))]
)
def test_any_file_copy_is_repaired_and_resumed(tmp_path, monkeypatch, seed, with_compaction):
    rng = random.Random(seed)
    site = SimulatedSite(PAGE_COUNT)
    snapshots, records = record_crawl(
        tmp_path / "live", site, rng, monkeypatch, with_compaction=with_compaction
    )
    monkeypatch.setattr(os, "fsync", lambda _: None)
    repaired_count = 0
    for number in range(COPY_COUNT):
        copy = tmp_path / f"copy-{number}"
        data_dir = copy / "data"
        write_copy(copy, snapshots, rng)
        listed_ids, complete_ids = find_record_ids(data_dir, records)
        settings = build_settings(DATA_DIR=data_dir, JOBDIR=copy / "state")
        repaired_count += bool(list(repair_project(settings)))
        report = verify_corpus(data_dir)
        assert (report.problems, report.notices) == ([], [])
        assert list(repair_project(settings)) == []
        with Corpus(data_dir) as corpus:
            retained = {row.id: (row.url, corpus.read_body(row)) for row in corpus.iter_records()}
        assert retained.items() <= records.items()
        # With compactions, the catalog may show that a complete record had been dropped.
        assert with_compaction or retained.keys() >= listed_ids & complete_ids

        crawl_to_end(copy, site)
        assert read_pages(data_dir).keys() == site.get_expected_pages().keys()
        assert verify_corpus(data_dir).problems == []
        with Corpus(data_dir) as corpus:
            new_ids = {row.id for row in corpus.iter_records()} - retained.keys()
        assert new_ids.isdisjoint(listed_ids | complete_ids)
        shutil.rmtree(copy)
    assert repaired_count >= COPY_COUNT // 4


def test_lost_version_falls_back_to_the_earlier_one_and_is_fetched_again(tmp_path):
    site = SimulatedSite(3)
    crawl_to_end(tmp_path, site)
    data_dir = tmp_path / "data"
    earlier_pages = read_pages(data_dir)
    earlier_raw = (data_dir / RAW_NAME).read_bytes()
    site.edit_page(1)
    with closing(SimulatedCrawl(tmp_path, site)) as crawl:
        crawl.revisit_page(1)
        crawl.run_to_end()
    (data_dir / RAW_NAME).write_bytes(earlier_raw)
    with pytest.raises(Damaged, match="verify --rebuild"):
        crawl_to_end(tmp_path, site)

    salvage, *_ = repair_corpus(data_dir)
    assert (salvage.kind, salvage.retained_count, salvage.lost_count) == ("shard_salvaged", 3, 1)
    assert read_pages(data_dir) == earlier_pages
    assert crawl_to_end(tmp_path, site) == ["http://site.test/1"]
    assert read_pages(data_dir) == site.get_expected_pages()
    assert read_shard_ids(data_dir) == [1, 2, 3, 5]


def test_alias_of_a_record_that_another_shard_lost_is_reset(tmp_path):
    write_pages(tmp_path, build_write("first", "same"), first_id=1)
    (tmp_path / "shard-000").rename(tmp_path / "shard-001")
    write_pages(tmp_path, build_write("second", "same"), build_write("third"), first_id=10)
    os.truncate(tmp_path / "shard-001" / RAW_NAME, 3)
    assert list(repair_corpus(tmp_path))[-1] == Repair("pages_reset", tmp_path, lost_count=2)
    assert verify_corpus(tmp_path).problems == []
    assert list(read_pages(tmp_path)) == [build_write("third").url]


def test_complete_records_without_a_url_are_set_aside(tmp_path):
    for number in (1, 2, 3):
        write_pages(tmp_path, build_write(number))
    raw = (tmp_path / RAW_NAME).read_bytes()
    os.truncate(tmp_path / "doc_id.bin", 20)
    for name in ("catalog.sqlite", "last_group.json"):
        (tmp_path / name).unlink()
    list(repair_corpus(tmp_path))
    assert read_shard_ids(tmp_path) == [1]
    parts = [(tmp_path / name).read_bytes() for name in (RAW_NAME, f"damaged-{RAW_NAME}")]
    assert b"".join(parts) == raw
    assert write_pages(tmp_path, build_write(4))[0].doc_id == 4


@pytest.mark.parametrize(
    ("old", "new"), [(b" 2 ", b" 7 "), (b"\x0c", b"x"), (b"\t2\t16\t", b"\t2\t96\t"), (b"1", b"x")]
)
def test_corrupt_record_is_not_mistaken_for_a_torn_copy(tmp_path, old, new):
    write_pages(tmp_path, build_write(1), build_write(2), build_write(3))
    raw = (tmp_path / RAW_NAME).read_bytes()
    assert old in raw
    (tmp_path / RAW_NAME).write_bytes(raw.replace(old, new, 1))
    before = read_record_files(tmp_path)
    assert [repair.kind for repair in repair_corpus(tmp_path)] == ["shard_skipped"]
    assert read_record_files(tmp_path) == before


@pytest.mark.long
def test_killed_repair_can_be_run_again(tmp_path):
    original = tmp_path / "original"
    write_pages(original, *map(build_write, range(1, 7)), max_raw_bytes=60)
    os.truncate(original / RAW_NAME, 30)
    step = 0
    was_killed = True
    while was_killed:
        step += 1
        copy = shutil.copytree(original, tmp_path / str(step))
        was_killed = run_until_killed(
            partial(list, repair_corpus(copy)), step, "transaction", "truncate"
        )
        list(repair_corpus(copy))
        assert verify_corpus(copy).problems == []
        assert read_shard_ids(copy) == [1, 3, 4, 5, 6]
    assert step > 8
