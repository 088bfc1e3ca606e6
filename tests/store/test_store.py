"""The record formats, crash recovery, verification and merging."""

import os
from contextlib import closing, suppress
from functools import partial
from itertools import starmap
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from searchengine.errors import Damaged, InvalidInputError, LockHeldError, UserError
from searchengine.store import Corpus
from searchengine.store.merge import MergeResult, merge_corpora
from searchengine.store.verify import rebuild_damaged_catalogs, verify_corpus
from searchengine.store.writer import CorpusWriter, PageWrite
from tests.formats import read_shard, read_shard_ids
from tests.store.corpora import build_write, read_record_files, run_until_killed, write_pages

FORGED_RECORD = "\n\x0c\r\t9\t1\tx"
RAW_NAME = "doc_raw_0000.bin"
INDEX_NAME = "doc_id.bin"


def replace_bytes(path, old, new):
    assert old in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(old, new, 1))


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.lists(st.lists(st.text() | st.just(FORGED_RECORD)).map("".join), min_size=1, max_size=6))
def test_pages_round_trip_across_rolling_files_and_cannot_forge_records(texts):
    bodies = [f"{index}:{text}" for index, text in enumerate(texts)]
    with TemporaryDirectory() as temporary_path:
        directory = Path(temporary_path)
        write_pages(directory, *starmap(build_write, enumerate(bodies)), max_raw_bytes=40)
        escaped = [body.replace("\n\x0c\r\t", "\n\x0c\n\t").encode() for body in bodies]
        expected = [(n + 1, f"http://a.test/{n}", body) for n, body in enumerate(escaped)]
        assert read_shard(directory) == expected
        with Corpus(directory) as corpus:
            assert [(doc.id, doc.url, doc.body) for doc in corpus] == expected
        assert verify_corpus(directory).problems == []


def test_kill_at_each_commit_step_loses_and_duplicates_no_page(tmp_path):
    step = 0
    was_killed = True
    while was_killed:
        step += 1
        directory = tmp_path / str(step)
        write_pages(directory, build_write(1))
        was_killed = run_until_killed(
            partial(write_pages, directory, build_write(2), build_write(3), max_raw_bytes=60), step
        )
        assert verify_corpus(directory).problems == []
        write_pages(directory, build_write(2, "changed"), build_write(3))
        assert [record[:2] for record in read_shard(directory)] == [
            (n, build_write(n).url) for n in (1, 2, 3)
        ]
        assert verify_corpus(directory).notices == []
    assert step > 6


@pytest.mark.parametrize(
    ("name", "corrupt_file"),
    [
        (RAW_NAME, lambda path: replace_bytes(path, b" 2 ", b" 7 ")),
        (RAW_NAME, lambda path: replace_bytes(path, b"\x0c", b"x")),
        (RAW_NAME, lambda path: replace_bytes(path, b"\t2\t", b"\t5\t")),
        (RAW_NAME, lambda path: os.truncate(path, 30)),
        (RAW_NAME, Path.unlink),
        (INDEX_NAME, lambda path: replace_bytes(path, b"test/2", b"test/22")),
        (INDEX_NAME, lambda path: os.truncate(path, 18)),
        (INDEX_NAME, lambda path: path.write_bytes(path.read_bytes() + b"2\thttp://a.test/\n")),
        (INDEX_NAME, Path.unlink),
    ],
)
def test_corruption_is_reported_and_files_are_unchanged(tmp_path, name, corrupt_file):
    write_pages(tmp_path, build_write(1), build_write(2), build_write(3))
    corrupt_file(tmp_path / name)
    files_before = read_record_files(tmp_path)
    assert list(rebuild_damaged_catalogs(tmp_path)) == []
    assert verify_corpus(tmp_path).problems[0].startswith(f"{tmp_path / name}, offset ")
    with suppress(Damaged):
        write_pages(tmp_path)
    assert read_record_files(tmp_path) == files_before


def test_uncommitted_tail_is_a_notice_and_is_truncated(tmp_path):
    write_pages(tmp_path, build_write(1))
    committed_files = read_record_files(tmp_path)
    for path, content in committed_files.items():
        path.write_bytes(content + b"2\t")
    report = verify_corpus(tmp_path)
    assert (report.problems, len(report.notices)) == ([], 2)
    write_pages(tmp_path)
    assert read_record_files(tmp_path) == committed_files


@pytest.mark.parametrize(
    "corrupt_file",
    [Path.unlink, lambda path: path.write_bytes(b"x" * 9000), lambda path: os.truncate(path, 8192)],
)
def test_missing_or_corrupt_catalog_is_rebuilt(tmp_path, corrupt_file):
    write_pages(tmp_path, build_write(1, '<meta name=robots content=noarchive><a href="/2">2</a>'))
    write_pages(tmp_path, build_write(2))
    corrupt_file(tmp_path / "catalog.sqlite")
    assert "--rebuild" in verify_corpus(tmp_path).problems[0]
    assert list(rebuild_damaged_catalogs(tmp_path)) == [tmp_path]
    assert verify_corpus(tmp_path).problems == []
    with Corpus(tmp_path) as corpus:
        assert corpus.links(1) == [corpus.get(2).url]
        assert corpus.get(1).noarchive


def test_writer_excludes_other_writers_but_not_readers(tmp_path):
    data_dir = tmp_path / "data"
    with closing(CorpusWriter(data_dir, job="one")) as writer, Corpus(data_dir) as corpus:
        for number in (1, 2):
            writer.write_pages([build_write(number)])
            assert len(list(corpus)) == verify_corpus(data_dir).record_count == number
        with pytest.raises(LockHeldError):
            write_pages(data_dir)
        with pytest.raises(LockHeldError):
            list(rebuild_damaged_catalogs(data_dir))
        with pytest.raises(LockHeldError):
            merge_corpora([data_dir], tmp_path / "merged")


def test_merge_drops_duplicates_and_retains_other_records(tmp_path):
    first, second, merged_directory = (tmp_path / name for name in ("first", "second", "merged"))
    write_pages(
        first,
        build_write("x", "early"),
        build_write("y", "same"),
        build_write("old"),
        build_write("gone"),
        first_id=1,
    )
    write_pages(
        second, build_write("x", "late", ["http://b.test/"]), build_write("z", "same"), first_id=20
    )
    changed = build_write("old", "new")
    changed.etag = '"7"'
    write_pages(first, changed, PageWrite("http://a.test/gone"), job="two", first_id=10)
    assert merge_corpora([first, second], merged_directory) == MergeResult(
        shard_count=2, record_count=5, duplicate_count=2, orphan_count=0
    )
    assert read_shard_ids(merged_directory) == [2, 3, 4, 10, 20]
    assert verify_corpus(merged_directory).problems == []
    with Corpus(merged_directory) as corpus, Corpus(first, second) as sources:
        assert list(corpus) == list(sources)
        assert corpus.urls(2) == ["http://a.test/y", "http://a.test/z"]
        assert corpus.get_pages([changed.url])[changed.url].etag == '"7"'
        assert corpus.links(20) == ["http://b.test/"]
        assert corpus.get("http://a.test/gone") is None
    assert write_pages(merged_directory, build_write("next"))[0].doc_id == 22


def test_merge_rejects_conflicting_ids_and_a_nonempty_target(tmp_path):
    first = tmp_path / "shard-000"
    second = tmp_path / "shard-001"
    write_pages(first, build_write(1))
    write_pages(second, build_write(2))
    assert "id 1 is also used" in verify_corpus(tmp_path).problems[0]
    with pytest.raises(InvalidInputError, match="id 1 names different"):
        merge_corpora([first, second], tmp_path / "merged")
    assert read_record_files(tmp_path / "merged") == {}
    with pytest.raises(InvalidInputError, match="already holds"):
        merge_corpora([first], second)


@pytest.mark.parametrize("step", [1, 6, 10, 11, 12, 13])
def test_output_of_a_killed_merge_is_rejected_until_it_is_rerun(tmp_path, step):
    write_pages(tmp_path / "a", build_write(1), build_write(2))
    assert run_until_killed(partial(merge_corpora, [tmp_path / "a"], tmp_path / "m"), step)
    with pytest.raises(UserError, match="has not finished"):
        write_pages(tmp_path / "m")
    merge_corpora([tmp_path / "a"], tmp_path / "m")
    assert read_shard(tmp_path / "m") == read_shard(tmp_path / "a")
