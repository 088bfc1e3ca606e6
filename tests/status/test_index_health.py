"""How `status` and `/metrics` report an index that lags or is damaged."""

import json
import os
import shutil
import signal
import time

import pytest
from prometheus_client import generate_latest

from searchengine.backup.repair import repair_project
from searchengine.console.dashboard.metrics import ReportCollector
from searchengine.status.report import read_report
from tests.backup.simulation import build_settings


def read_metrics(report):
    return generate_latest(ReportCollector(report)).decode()


def find_largest_file(data_dir, pattern):
    return max(data_dir.glob(f"index/{pattern}"), key=lambda path: path.stat().st_size)


def overwrite_middle(path):
    with path.open("r+b") as file:
        file.seek(path.stat().st_size // 3)
        file.write(b"\xa5" * min(8192, path.stat().st_size // 3))


def test_stopped_indexer_shows_as_lag(engine, monkeypatch):
    engine.store_pages({"a": "otter"})
    assert read_report(None, engine.data_dir).index is None
    with engine.start_command("index", "--follow") as indexer:
        assert indexer.stdout.readline().startswith("Pages in the index: 1")
        assert read_report(None, engine.data_dir).index.state == "current"
        indexer.send_signal(signal.SIGSTOP)
        os.waitpid(indexer.pid, os.WUNTRACED)
        with monkeypatch.context() as patch:
            commit_time = time.time() - 600
            patch.setattr(time, "time", lambda: commit_time)
            engine.store_pages({"b": "heron", "c": "stoat"})
        status = json.loads(engine.run_command("status", "--json").stdout)
        metrics = read_metrics(read_report(None, engine.data_dir))
    assert "behind the corpus by 2 changes, the oldest made 10 min ago" in status["summary"]
    assert (status["index"]["state"], status["index"]["pending"]) == ("behind", 2)
    assert "searchengine_index_pending_changes 2.0" in metrics
    assert "searchengine_index_lag_seconds 6" in metrics
    engine.update_index({"a": None})
    index = read_report(None, engine.data_dir).index
    assert (index.state, index.pages, index.lag_seconds) == ("current", 2, 0)


@pytest.mark.parametrize(
    ("pattern", "corrupt"),
    [
        ("manifest.json", lambda path: path.write_text("{")),
        ("*/state.sqlite", lambda path: path.write_text("x" * 5000)),
        ("*/state.sqlite", overwrite_middle),
        ("*/state.sqlite", os.unlink),
        ("*/terms/meta.json", lambda path: path.write_text("[]")),
        ("*/terms/*.term", lambda path: os.truncate(path, 10)),
        ("*/terms/*.idx", overwrite_middle),
        ("*/terms/*.fast", os.unlink),
        ("*/terms", shutil.rmtree),
    ],
)
def test_damaged_index_is_reported_and_cleared_by_a_repair(engine, pattern, corrupt):
    engine.update_index({"a": "otter", "b": "heron"})
    corrupt(find_largest_file(engine.data_dir, pattern))
    report = read_report(None, engine.data_dir)
    assert "The index is damaged" in report.summary and "index --rebuild" in report.summary
    assert 'searchengine_index_state{state="damaged"} 1.0' in read_metrics(report)
    assert len(list(repair_project(build_settings(DATA_DIR=engine.data_dir)))) == 1
    engine.update_index()
    assert engine.find_urls("heron") == ["b"]


def test_index_without_a_manifest_lags_by_the_whole_corpus(engine):
    engine.update_index({"a": "otter", "b": "heron"})
    (engine.data_dir / "index/manifest.json").unlink()
    index = read_report(None, engine.data_dir).index
    assert (index.state, index.pages, index.pending) == ("behind", 0, 2)


def test_terms_from_an_earlier_instant_than_the_state_are_reported(engine, tmp_path):
    engine.update_index({"a": "otter"})
    terms_directory = find_largest_file(engine.data_dir, "*/terms")
    shutil.copytree(terms_directory, tmp_path / "earlier")
    engine.update_index({"b": "heron"})
    shutil.copytree(tmp_path / "earlier", terms_directory, dirs_exist_ok=True)
    assert "should have 2 searchable pages, but has 1" in read_report(None, engine.data_dir).summary
