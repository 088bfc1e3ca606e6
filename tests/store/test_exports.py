"""The export formats, and incremental exports with `--since`."""

import json
import sqlite3
import time
from contextlib import closing
from random import Random

import duckdb
import pandas as pd
import pytest
from warcio.archiveiterator import ArchiveIterator

from searchengine.errors import Damaged, InvalidInputError
from searchengine.store.writer import PageWrite
from tests.extract.pages import make_article_page
from tests.store.corpora import build_write, write_pages
from tests.store.test_commands import export_corpus, read_stdout, run_command

TEXT_FORMATS = ["jsonl", "jsonl.gz", "jsonl.zst", "parquet"]
FIELDS = "id url aliases fetched noarchive cursor title text markdown language published author"


@pytest.fixture
def data_dir(tmp_path):
    dated_html = make_article_page(
        "One", head="<meta name=date content=2024-05-01><meta name=author content=鲁迅>"
    )
    write_pages(
        tmp_path / "data",
        build_write(1, dated_html),
        build_write("alias", dated_html),
        build_write(2),
        build_write(3),
    )
    return tmp_path / "data"


def read_rows(path):
    if path.suffix == ".parquet":
        return duckdb.sql(f"FROM '{path}'").to_arrow_table().to_pylist()
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def export_changes(data_dir, since, name="delta.jsonl"):
    """Export the changes after `since`, and return each one's kind by its URL's last segment."""
    rows = read_rows(export_corpus(data_dir, name, str(since)))
    return {row["url"].rpartition("/")[2]: row["change"] for row in rows}


@pytest.mark.parametrize("suffix", TEXT_FORMATS)
def test_exports_load_in_duckdb_and_pandas(data_dir, suffix):
    path = export_corpus(data_dir, f"x.{suffix}")
    lines = read_rows(export_corpus(data_dir, "plain.jsonl"))
    assert [*lines[0]] == [*FIELDS.split(), "description", "media_type", "truncated", "robots"]
    query = f"SELECT id, aliases, text, published::TEXT, author FROM '{path}' ORDER BY id"
    first, *others = duckdb.sql(query).fetchall()
    assert first == (1, ["http://a.test/alias"], lines[0]["text"], "2024-05-01", "鲁迅")
    assert len(others) == 2 and "\n\n" in first[2]
    frame = pd.read_parquet(path) if suffix == "parquet" else pd.read_json(path, lines=True)
    assert frame["markdown"].tolist() == [line["markdown"] for line in lines]
    assert suffix != "parquet" or read_rows(path) == lines


def test_standard_output_has_only_rows_and_no_control_character(project, data_dir):
    write_pages(data_dir, build_write(4, "<p>a\x1b[2J\x9b2J"))
    stderr = run_command(project, "export", "-o", "-")
    assert b"a\\u001b[2J\\u009b2J" in read_stdout(project)
    assert (read_stdout(project), stderr) == (export_corpus(data_dir, "x.jsonl").read_bytes(), "")


@pytest.mark.parametrize("suffix", [*TEXT_FORMATS, "warc.gz"])
def test_since_an_earlier_export_lists_only_later_changes(data_dir, suffix):
    full = export_corpus(data_dir, f"full.{suffix}")
    empty = export_corpus(data_dir, f"empty.{suffix}", str(full))
    moved = full.rename(data_dir.parent / "any name")
    write_pages(
        data_dir,
        build_write(1, "<p>new"),
        build_write("alias", "<p>new"),
        PageWrite("http://a.test/2"),
        build_write(3),
        build_write(4),
        job="two",
    )
    expected = {"1": "changed", "2": "removed", "4": "added"}
    assert (
        export_changes(data_dir, moved)
        == export_changes(data_dir, empty, "delta.parquet")
        == expected
    )
    assert export_changes(data_dir, data_dir.parent / "delta.parquet") == {}
    assert export_changes(data_dir, data_dir.parent / "delta.jsonl") == {}


def test_since_a_time_counts_from_when_a_page_was_stored(data_dir):
    timestamp = time.time()
    backdated_write = build_write(4)
    backdated_write.fetched_at -= 3600
    write_pages(data_dir, backdated_write, build_write(3), job="two")
    assert export_changes(data_dir, timestamp) == {"4": "added"}
    assert len(export_changes(data_dir, "2001-01-01")) == len(export_changes(data_dir, "1h")) == 4
    assert export_changes(data_dir, "2999-01-01T00:00Z") == {}


def test_since_a_time_works_without_commit_times(data_dir):
    timestamp = time.time()
    write_pages(data_dir, build_write(4), job="two")
    with closing(sqlite3.connect(data_dir / "catalog.sqlite")) as db:
        db.execute("DROP TABLE commits")
    assert export_changes(data_dir, timestamp) == {"4": "added"}
    write_pages(data_dir, build_write(5), job="three")
    assert export_changes(data_dir, timestamp) == {"4": "added", "5": "added"}


def test_removed_page_is_listed_in_warc_and_graph_exports(data_dir):
    full = str(export_corpus(data_dir, "full.jsonl"))
    write_pages(data_dir, PageWrite("http://a.test/2"), job="two")
    assert (
        export_corpus(data_dir, "x.tsv", full).read_text() == "source\ttarget\nhttp://a.test/2\t\n"
    )
    with export_corpus(data_dir, "x.warc.gz", full).open("rb") as file:
        assert [record.rec_type for record in ArchiveIterator(file)] == ["warcinfo", "metadata"]


@pytest.mark.parametrize("seed", range(4))
def test_replica_that_applies_each_delta_equals_the_corpus(data_dir, seed):
    def apply_export(path):
        for row in read_rows(path):
            for url in (row["url"], *row["aliases"]):
                ids_by_url[url] = row["id"]

    rng = Random(seed)
    ids_by_url = {}
    last_export = export_corpus(data_dir, "last.jsonl")
    apply_export(last_export)
    for round_number in range(10):
        for step in range(rng.randint(0, 3)):
            name = rng.randrange(5)
            text = rng.choice([None, "<p>a", "<p>b", "<p>c"])
            write = build_write(name, text) if text else PageWrite(f"http://a.test/{name}")
            shared = {"first_id": 100 + 10 * round_number + step} if seed % 2 else {}
            write_pages(data_dir, write, job=f"{round_number} {step}", **shared)
        apply_export(export_corpus(data_dir, "last.jsonl", str(last_export)))
        all_rows = read_rows(export_corpus(data_dir, "full.jsonl"))
        expected = {url: row["id"] for row in all_rows for url in (row["url"], *row["aliases"])}
        assert {url: doc_id for url, doc_id in ids_by_url.items() if doc_id} == expected


def test_invalid_since_argument_is_rejected(data_dir):
    write_pages(data_dir.parent / "other", build_write(1))
    (data_dir.parent / "truncated.parquet").write_bytes(
        export_corpus(data_dir, "x.parquet").read_bytes()[:99]
    )
    for since, message in {
        "last week": "neither an earlier export nor a time",
        export_corpus(data_dir, "graph.tsv"): "does not say when",
        export_corpus(data_dir.parent / "other", "other.jsonl"): "another corpus",
        data_dir.parent / "truncated.parquet": "cannot read",
    }.items():
        with pytest.raises(InvalidInputError, match=message):
            export_changes(data_dir, since)
    assert not (data_dir.parent / "delta.jsonl").exists()


def test_corrupt_record_fails_a_parquet_export(data_dir):
    raw_path = data_dir / "doc_raw_0000.bin"
    raw_path.write_bytes(raw_path.read_bytes().replace(b"Sport", b"Spurt"))
    with pytest.raises(Damaged):
        export_corpus(data_dir, "x.parquet")
    assert not list(data_dir.parent.glob("x.*"))
