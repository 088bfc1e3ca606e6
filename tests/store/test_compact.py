"""Compaction and compression, with kills and with concurrent writers and readers."""

import shutil
import subprocess
import threading
import time
from contextlib import closing
from functools import partial
from itertools import count, takewhile
from random import Random

import pytest

from searchengine.errors import Damaged, InvalidInputError
from searchengine.store import Corpus, compaction, records
from searchengine.store.compaction import CompactOptions, RawFileRewrite, compact_corpus
from searchengine.store.merge import merge_corpora
from searchengine.store.verify import rebuild_damaged_catalogs, verify_corpus
from searchengine.store.writer import CorpusWriter, PageWrite
from tests.formats import read_shard, read_shard_ids
from tests.store.corpora import (
    build_write,
    read_all_bytes,
    read_record_files,
    remove_targets,
    run_until_killed,
    write_pages,
)

SMALL_FILES = {"max_raw_bytes": 90}
PLAIN = CompactOptions()
COMPRESS = CompactOptions(compress=True)


def write_aged_corpus(directory):
    """Write seven records in three files, and return the current documents.

    Record 1 is superseded, record 3 is removed, and the page of record 5 is gone from its site.
    """
    write_pages(
        directory,
        build_write(1),
        build_write(2),
        build_write(3, "zyzzyva"),
        build_write(4),
        build_write(5),
        build_write(6),
        **SMALL_FILES,
    )
    write_pages(
        directory, build_write(1, "new"), PageWrite(build_write(5).url), job="two", **SMALL_FILES
    )
    remove_targets(directory, build_write(3).url)
    return read_documents(directory)


def read_documents(directory):
    with Corpus(directory) as corpus:
        return [(doc.id, doc.url, doc.body) for doc in corpus]


@pytest.mark.parametrize("options", [PLAIN, COMPRESS])
def test_only_current_records_are_retained_with_their_ids(tmp_path, options):
    expected = write_aged_corpus(tmp_path)
    result = compact_corpus(tmp_path, options)
    assert (result.removed_count, result.superseded_count) == (1, 2)
    assert read_shard(tmp_path) == read_documents(tmp_path) == expected
    assert [record[0] for record in expected] == [2, 4, 6, 7]
    assert b"zyzzyva" not in read_all_bytes(tmp_path)
    assert (verify_corpus(tmp_path).problems, verify_corpus(tmp_path).notices) == ([], [])
    assert compact_corpus(tmp_path, options).file_count == 0
    assert write_pages(tmp_path, build_write(8), job="three")[0].doc_id == 8
    assert verify_corpus(tmp_path).problems == []


@pytest.mark.parametrize("options", [PLAIN, COMPRESS])
def test_dropped_id_is_not_reused_after_a_catalog_rebuild(tmp_path, options):
    write_pages(tmp_path, build_write(1), build_write(2), build_write(3), max_raw_bytes=1)
    remove_targets(tmp_path, "a.test")
    compact_corpus(tmp_path, options)
    (tmp_path / "catalog.sqlite").unlink()
    assert [*rebuild_damaged_catalogs(tmp_path)] == [tmp_path]
    assert write_pages(tmp_path, PageWrite.from_html("http://b.test/", "b"))[0].doc_id == 4
    assert (read_shard_ids(tmp_path), verify_corpus(tmp_path).problems) == ([4], [])


def test_keep_seconds_counts_from_when_a_version_was_superseded(tmp_path):
    old_write = build_write(1)
    old_write.fetched_at -= 1e7
    write_pages(tmp_path / "a", old_write, build_write(2, "zyzzyva"))
    write_pages(tmp_path / "a", build_write(1, "new"), job="two")
    remove_targets(tmp_path / "a", build_write(2).url)
    merge_corpora([tmp_path / "a"], tmp_path / "merged")
    for directory in (tmp_path / "a", tmp_path / "merged"):
        compact_corpus(directory, CompactOptions(keep_seconds=3600))
        assert read_shard_ids(directory) == [1, 3]
        time.sleep(0.02)
        compact_corpus(directory, CompactOptions(keep_seconds=0.01))
        assert read_shard_ids(directory) == [3]


@pytest.mark.parametrize(
    "options", [PLAIN, pytest.param(COMPRESS, marks=pytest.mark.long)], ids=["plain", "zstd"]
)
def test_kill_at_each_step_loses_no_document(tmp_path, options):
    expected = write_aged_corpus(tmp_path / "start")
    for step in count(1):
        directory = shutil.copytree(tmp_path / "start", tmp_path / str(step))
        if not run_until_killed(
            partial(compact_corpus, directory, options), step, "unlink", "rmdir", "transaction"
        ):
            break
        assert read_documents(directory) == expected
        for recovery_method in ("verify", "crawl", "rebuild"):
            copy = shutil.copytree(directory, tmp_path / f"{step}-{recovery_method}")
            if recovery_method == "crawl":
                write_pages(copy, job="three")
            elif recovery_method == "rebuild":
                for path in copy.glob("catalog.sqlite*"):
                    path.unlink()
                assert [*rebuild_damaged_catalogs(copy)] == [copy]
            assert verify_corpus(copy).problems == []
            assert {*expected} <= {*read_shard(copy)}
            compact_corpus(copy, PLAIN)
            assert b"zyzzyva" not in read_all_bytes(copy)
            assert recovery_method == "rebuild" or read_shard(copy) == expected
    assert step > 25


@pytest.mark.parametrize("seed", range(6))
def test_random_history_has_the_same_documents_after_compaction(tmp_path, seed, monkeypatch):
    monkeypatch.setattr(compaction, "_ROLLBACK_WINDOW_SECONDS", 0)
    monkeypatch.setattr(records, "FRAME_BYTES", 30)
    rng = Random(seed)
    ids = count(1, 10)
    shared = {"reserve_ids": lambda *_: next(ids)} if seed % 2 else {}
    writers = [CorpusWriter(tmp_path, job="", **shared, **SMALL_FILES) for _ in range(1 + seed % 2)]
    for round_number in range(40):
        writes = [build_write(n, f"body {rng.randrange(9)}") for n in rng.sample(range(8), 3)]
        writes[0] = PageWrite(writes[0].url) if round_number % 3 == 0 else writes[0]
        for write in writes:
            write.job = str(round_number)
        rng.choice(writers).write_pages(writes)
        if round_number % 13 == 12:
            remove_targets(tmp_path, build_write(rng.randrange(8)).url)
        if round_number % 4 == 0:
            expected = read_documents(tmp_path)
            compact_corpus(tmp_path, rng.choice([PLAIN, COMPRESS]))
            assert read_documents(tmp_path) == expected
            report = verify_corpus(tmp_path)
            assert report.problems == []
            assert report.record_count == len(expected)
    for writer in writers:
        writer.close()


def test_compaction_runs_concurrently_with_a_writer_and_a_reader(tmp_path, monkeypatch):
    monkeypatch.setattr(compaction, "_ROLLBACK_WINDOW_SECONDS", 0)
    stop = threading.Event()
    expected_bodies = {}
    errors = []

    def repeat_operation(operation):
        try:
            for round_number in takewhile(lambda _: not stop.is_set(), count()):
                operation(round_number)
        except Exception as error:
            errors.append(error)

    def write_group(round_number):
        writes = [
            build_write((round_number + n) % 20, f"{(round_number + n) % 20} v{round_number % 7}")
            for n in range(3)
        ]
        for write in writes:
            write.job = str(round_number)
            expected_bodies[write.url] = write.body
        writer.write_pages(writes)

    def check_documents(_):
        for _, url, body in read_documents(tmp_path):
            assert body.split()[0].decode() == url.rpartition("/")[2]

    with closing(CorpusWriter(tmp_path, job="", max_raw_bytes=200)) as writer:
        threads = [
            threading.Thread(target=repeat_operation, args=[operation])
            for operation in (write_group, check_documents)
        ]
        for thread in threads:
            thread.start()
        try:
            rewrite_count = 0
            while rewrite_count < 60 and not errors:
                result = compact_corpus(tmp_path, COMPRESS)
                rewrite_count += result.file_count
                assert result.problems == verify_corpus(tmp_path).problems == []
        finally:
            stop.set()
            for thread in threads:
                thread.join()
    assert errors == []
    assert {url: body for _, url, body in read_documents(tmp_path)} == expected_bodies
    assert {*read_documents(tmp_path)} <= {*read_shard(tmp_path)}


def test_version_that_becomes_current_during_the_copy_is_retained(tmp_path, monkeypatch):
    write_pages(tmp_path, build_write(1, "first"), build_write(2, "old"))
    write_pages(tmp_path, build_write(1, "second"), build_write(2, "new"), job="two")
    copy_records = RawFileRewrite.copy_records

    def copy_and_crawl(self):
        copy_records(self)
        monkeypatch.undo()
        write_pages(tmp_path, build_write(1, "first"), build_write(3), job="three")

    monkeypatch.setattr(RawFileRewrite, "copy_records", copy_and_crawl)
    compact_corpus(tmp_path, PLAIN)
    assert read_shard_ids(tmp_path) == [1, 3, 4, 5]
    assert read_documents(tmp_path)[0][2] == b"first" and verify_corpus(tmp_path).problems == []


def test_file_that_a_crawl_is_writing_is_purged_but_not_compressed(tmp_path):
    with closing(CorpusWriter(tmp_path, job="one")) as writer:
        writer.write_pages([build_write(1, "zyzzyva"), build_write(2)])
        remove_targets(tmp_path, build_write(1).url)
        compact_corpus(tmp_path, COMPRESS)
        assert b"zyzzyva" not in read_all_bytes(tmp_path) and not [*tmp_path.glob("*.zst")]
        writer.write_pages([build_write(3)])
    assert read_shard_ids(tmp_path) == [2, 3]


@pytest.mark.skipif(not shutil.which("zstd"), reason="needs zstd")
def test_zstd_command_restores_the_exact_raw_files(tmp_path):
    write_pages(
        tmp_path, *(build_write(n, f"{n} " * 50_000) for n in range(12)), max_raw_bytes=600_000
    )
    original_files = read_record_files(tmp_path)
    expected = read_documents(tmp_path)
    compact_corpus(tmp_path, COMPRESS)
    assert not [*tmp_path.glob("doc_raw_*.bin")]
    merge_corpora([tmp_path], tmp_path / "merged")
    assert read_shard(tmp_path / "merged") == expected
    shutil.rmtree(tmp_path / "merged")
    subprocess.run(["zstd", "-q", "-d", "--rm", *tmp_path.glob("*.zst")], check=True)
    assert read_record_files(tmp_path) == original_files and read_documents(tmp_path) == expected
    subprocess.run(["zstd", "-q", "--rm", tmp_path / "doc_raw_0000.bin"], check=True)
    with pytest.raises(Damaged, match="undo that with zstd -d"):
        read_documents(tmp_path)


@pytest.mark.parametrize(
    "corrupt_content",
    [lambda raw: raw[:-5], lambda raw: raw[:20] + b"xx" + raw[22:], lambda raw: b""],
)
def test_corrupt_compressed_file_is_reported_and_unchanged(tmp_path, corrupt_content):
    write_pages(
        tmp_path, build_write(1), build_write(2), build_write(3), build_write(4), **SMALL_FILES
    )
    compact_corpus(tmp_path, COMPRESS)
    write_pages(tmp_path, build_write(1, "new"), build_write(4, "newer"), job="two")
    path = tmp_path / "doc_raw_0000.bin.zst"
    damaged = corrupt_content(path.read_bytes())
    path.write_bytes(damaged)
    assert verify_corpus(tmp_path).problems[0].startswith(f"{path}, offset ")
    result = compact_corpus(tmp_path, PLAIN)
    assert (len(result.problems), result.superseded_count, path.read_bytes()) == (1, 1, damaged)


def test_single_shard_directory_is_rejected(tmp_path):
    write_pages(tmp_path, build_write(1), first_id=1)
    with pytest.raises(InvalidInputError, match="is one shard"):
        compact_corpus(tmp_path / "shard-000", PLAIN)
