"""The commands `show`, `merge`, `verify` and `export`."""

import gzip
import json
import multiprocessing
import os
import pty
import re
from dataclasses import replace
from pathlib import Path

import pytest
import warcio.cli
from warcio.archiveiterator import ArchiveIterator

from searchengine.commands.export import warn_truncated
from searchengine.errors import Damaged, InvalidInputError, UserError
from searchengine.export import export_to_file, rows
from searchengine.store import Corpus
from searchengine.store.writer import PageWrite
from tests.store.corpora import build_write, write_pages

HTML = "<title>新闻</title><p>hello</p><script>\x1b[2J</script>"


@pytest.fixture
def data_dir(tmp_path):
    links = ["http://b.test/", "=1+1", "mailto:a@b.test"]
    write_pages(tmp_path / "data", build_write(1, HTML, links), build_write(2, HTML))
    return tmp_path / "data"


def run_command(project, *arguments, expected_status=0, stdout_path=None, **settings):
    """Run a command with its standard output in `stdout_path`, and return its standard error."""
    stdout_path = str(stdout_path or project.directory / "stdout")
    flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOCTTY
    preamble = f"import os; os.dup2(os.open({stdout_path!r}, {flags}), 1)"
    return project.start(*arguments, preamble=preamble, **settings).wait(expected_status).output


def read_stdout(project):
    return (project.directory / "stdout").read_bytes()


def export_corpus(data_dir, name, since=None):
    """Export the corpus to the file `name` beside its directory, and return that path."""
    with Corpus(data_dir) as corpus:
        export_to_file(corpus, data_dir.parent / name, since, on_truncated=warn_truncated)
    return data_dir.parent / name


def test_show_prints_exact_bytes_to_a_file_and_escapes_them_on_a_terminal(project, data_dir):
    run_command(project, "show", "a.test/2", "--raw")
    assert read_stdout(project) == HTML.encode()
    controller, terminal = pty.openpty()
    run_command(project, "show", "1", stdout_path=os.ttyname(terminal))
    os.close(terminal)
    with open(controller, "rb", buffering=0) as file:
        output = file.read(4096).decode()
    assert "http://a.test/2" in output and "新闻" in output and "\x1b" not in output
    assert run_command(project, "show", "9", expected_status=1) == "error: no document has id 9\n"


def test_show_reports_whether_a_version_is_current(project, data_dir):
    write_pages(data_dir, build_write(3, "old"), build_write(4), job="two")
    write_pages(data_dir, build_write(3, "new"), PageWrite("http://a.test/4"), job="three")
    for doc_id, state in ((1, "current"), (2, "superseded by 4"), (3, "removed")):
        run_command(project, "show", doc_id)
        assert f"\nState:     {state}\n".encode() in read_stdout(project)


def test_verify_rebuilds_the_catalog_of_a_merged_corpus(project, data_dir):
    run_command(project, "merge", data_dir, DATA_DIR="merged")
    (project.directory / "merged/catalog.sqlite").unlink()
    run_command(project, "verify", expected_status=1, DATA_DIR="merged")
    run_command(project, "verify", "--rebuild", DATA_DIR="merged")
    assert read_stdout(project).startswith(b"Rebuilt the catalog of merged.\nOK")


def test_merge_parses_the_raw_file_size_as_a_crawl_does(project, data_dir):
    arguments = project, "merge", data_dir
    error = run_command(*arguments, expected_status=2, DATA_DIR="merged", DOC_RAW_MAX_BYTES=0)
    assert "DOC_RAW_MAX_BYTES" in error
    assert run_command(*arguments, DATA_DIR="merged", DOC_RAW_MAX_BYTES="1e6") == ""


def test_warc_export_passes_the_warcio_check(project, data_dir):
    path = data_dir.parent / "x.warc.gz"
    run_command(project, "export", "-o", path)
    with pytest.raises(SystemExit) as exit_info:
        warcio.cli.main(["check", str(path)])
    assert exit_info.value.code == 0
    with path.open("rb") as file:
        records = [
            (record.rec_type, record.content_stream().read()) for record in ArchiveIterator(file)
        ]
    assert records[1:] == [("resource", HTML.encode()), ("revisit", b"")]


def test_jsonl_has_the_text_and_tsv_has_only_web_links(data_dir):
    row = json.loads(export_corpus(data_dir, "x.jsonl").read_bytes())
    assert (row["url"], row["title"], row["text"]) == ("http://a.test/1", "新闻", "hello")
    graph = export_corpus(data_dir, "x.tsv").read_text()
    assert graph == "source\ttarget\nhttp://a.test/1\thttp://b.test/\n"


def test_noarchive_from_a_later_fetch_is_exported(data_dir):
    write_pages(data_dir, replace(build_write(1, HTML), directives="noarchive"), job="two")
    assert json.loads(export_corpus(data_dir, "x.jsonl").read_bytes())["noarchive"]
    warc = gzip.decompress(export_corpus(data_dir, "x.warc.gz").read_bytes())
    assert b"Searchengine-Robots: noarchive" in warc


@pytest.fixture
def single_process_export(data_dir, monkeypatch):
    """Enlarge the corpus and enable worker processes. Return the export made without them."""
    write_pages(data_dir, *map(build_write, range(3, 350)))
    content = export_corpus(data_dir, "in-process.jsonl").read_bytes()
    monkeypatch.setattr(rows, "_MIN_BATCHES_FOR_WORKERS", 2)
    monkeypatch.setattr(rows, "get_default_process_count", lambda: 2)
    return content


def test_workers_write_the_same_text_in_the_same_order(data_dir, single_process_export):
    assert export_corpus(data_dir, "x.jsonl").read_bytes() == single_process_export
    assert not multiprocessing.active_children()


def exit_process(*_):
    os._exit(1)


def test_killed_worker_fails_the_export(data_dir, single_process_export, monkeypatch):
    monkeypatch.setattr(rows, "_encode_lines", exit_process)
    with pytest.raises(UserError, match="a worker process was killed"):
        export_corpus(data_dir, "x.jsonl")
    assert not list(data_dir.parent.glob("x.*"))


def test_failed_export_leaves_the_old_file_unchanged(data_dir):
    path = export_corpus(data_dir, "x.jsonl")
    old_export = path.read_bytes()
    raw_path = data_dir / "doc_raw_0000.bin"
    raw_path.write_bytes(raw_path.read_bytes().replace(b"hello", b"jello"))
    with pytest.raises(Damaged, match="digest"):
        export_corpus(data_dir, "x.jsonl")
    with pytest.raises(InvalidInputError):
        export_corpus(data_dir, "x.csv")
    assert [path.read_bytes() for path in data_dir.parent.glob("x.*")] == [old_export]


def test_python_example_in_the_docs_runs(data_dir, monkeypatch, capsys):
    manual = (Path(__file__).parents[2] / "docs/corpus.md").read_text()
    monkeypatch.chdir(data_dir.parent)
    exec(re.search(r"```python\n(.*?)```", manual, re.DOTALL)[1])
    assert "1 http://a.test/1" in capsys.readouterr().out
