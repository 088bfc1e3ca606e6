"""Incremental indexing, link analysis, crash recovery and near-duplicate clusters."""

import shutil
import signal
import sqlite3
from contextlib import closing
from itertools import count
from random import Random
from tempfile import TemporaryFile

import numpy as np
import pytest

from searchengine.errors import LockHeldError, UserError
from searchengine.search.index import indexer, link_analysis, manifest, postings
from searchengine.search.index.indexer import Indexer
from searchengine.search.index.state import StateDatabase
from searchengine.store import Corpus
from searchengine.store.catalog import Catalog
from tests.project import wait_until
from tests.search.conftest import Engine, make_page_write, make_prose, make_url


def test_only_changes_are_indexed_and_only_the_newest_version_matches(engine):
    result = engine.update_index({"a": "old otter", "b": "gone otter", "c": "same otter"})
    assert result.added_count == 3
    assert engine.update_index().added_count == 0
    result = engine.update_index({"a": "new otter", "b": None, "c": "same otter"})
    assert (result.added_count, result.removed_count) == (1, 2)
    assert sorted(engine.find_urls("otter")) == ["a", "c"]
    assert [engine.find_urls(word) for word in ("old", "gone", "new")] == [[], [], ["a"]]
    engine.update_index({"a": "old otter"})
    assert (engine.find_urls("old"), engine.find_urls("new")) == (["a"], [])


def test_body_under_two_urls_is_one_result_while_either_url_has_it(engine):
    engine.update_index({"a": "otter", "http://other.test/": "otter"})
    assert engine.find_urls("otter") == ["a"]
    assert engine.find_urls("otter site:other.test") == ["http://other.test/"]
    engine.update_index({"a": None})
    assert engine.find_urls("otter") == ["http://other.test/"]
    assert engine.find_urls("otter site:site.test") == []


def test_anchor_text_is_added_and_removed_with_its_link(engine):
    engine.update_index(
        {"target": "nothing here", "early": "<nav><a href=late>清华大学</a></nav>x"}
    )
    engine.update_index(
        {"source": "<a href=target#x>otter</a> <a rel=nofollow href=target>spam</a>"}
    )
    assert sorted(engine.find_urls("otter")) == ["source", "target"]
    assert engine.find_urls("spam") == ["source"]
    engine.update_index({"source": "no link", "late": "welcome"})
    assert (engine.find_urls("otter"), engine.find_urls("清华")) == ([], ["late"])


def test_distinct_anchor_texts_of_a_page_are_limited(engine, monkeypatch):
    monkeypatch.setattr(link_analysis, "_CHUNK_ROWS", 7)
    links = {f"{n}": f"<a href=target>label{n // 2}</a> {n}" for n in range(60)}
    engine.update_index(links | {"target": "x"})
    indexed_labels = [n for n in range(30) if "target" in engine.find_urls(f"label{n}")]
    assert indexed_labels == list(range(link_analysis.MAX_ANCHORS))


def test_pagerank_matches_the_exact_solution(monkeypatch):
    monkeypatch.setattr(link_analysis, "_EDGES_PER_BLOCK", 16)
    links = np.random.default_rng(0).random((40, 40)) < 0.06
    with TemporaryFile() as edge_file:
        graph = link_analysis.LinkGraph(40, edge_file)
        graph.add_edges(*np.nonzero(links))
        ranks = graph.compute_pagerank()
    assert not links.any(axis=1).all()
    links[~links.any(axis=1)] = True
    transitions = (links / links.sum(axis=1, keepdims=True)).T
    assert ranks == pytest.approx(
        np.linalg.solve(np.eye(40) - 0.85 * transitions, np.full(40, 0.15)), 1e-3
    )


@pytest.mark.parametrize("seed", range(4))
def test_random_history_on_any_shards_indexes_the_current_pages(engine, monkeypatch, seed):
    """Workers read ahead, so the pending batches may add and remove the same page."""

    def run_all_jobs_first(_pool, function, jobs, *arguments, in_process):
        return [function(job, *arguments) for job in jobs]

    monkeypatch.setattr(indexer, "_CHANGES_PER_BATCH", 2)
    monkeypatch.setattr(indexer.ProcessPool, "map_jobs", run_all_jobs_first)
    rng = Random(seed)
    ids = count(1, 100)
    writer_options = {"reserve_ids": lambda *_: next(ids)} if seed % 2 else {}
    words = [f"word{n}" for n in range(5)]
    current_pages = {}
    for _ in range(8):
        for _ in range(rng.randint(1, 4)):
            pages = {f"{n}": rng.choice([None, *words]) for n in rng.sample(range(6), 3)}
            engine.store_pages(pages, **writer_options)
            current_pages |= pages
        engine.update_index()
        for word in words:
            expected_urls = {url for url, body in current_pages.items() if body == word}
            urls = engine.find_urls(word)
            assert len(urls) == bool(expected_urls) and expected_urls.issuperset(urls)


def test_shards_are_indexed_as_one_corpus(engine, tmp_path):
    engine.store_pages({"a": "old otter", "b": "twin"}, reserve_ids=lambda *_: 1)
    engine.update_index()
    worker = Engine(tmp_path / "worker")
    worker.store_pages({"a": "new otter", "b": "twin"}, reserve_ids=lambda *_: 50)
    shutil.move(worker.data_dir / "shard-000", engine.data_dir / "shard-001")
    engine.update_index()
    assert [engine.find_urls(word) for word in ("old", "new", "twin")] == [[], ["a"], ["b"]]


def test_replaced_catalog_rebuilds_the_index(engine, tmp_path):
    engine.update_index({"a": "otter", "b": "beaver"})
    assert engine.find_urls("otter") == ["a"]
    other = Engine(tmp_path / "other")
    other.store_pages({"c": "beaver too", "d": "mink", "e": "stoat"})
    shutil.copytree(other.data_dir, engine.data_dir, dirs_exist_ok=True)
    engine.update_index()
    assert [engine.find_urls(word) for word in ("otter", "beaver", "stoat")] == [[], ["c"], ["e"]]
    assert len(list((engine.data_dir / "index").glob("gen-*"))) == 1


def test_summary_only_option_is_stored_in_the_index(engine):
    head = "<title>otter</title><meta name=description content=mink>"
    page = f"{head}first {make_prose(1)}<h2>last</h2>"
    engine.update_index({"a": page}, summary_only=True)
    engine.update_index()
    matches = [engine.find_urls(word) for word in ("otter", "mink", "first", "last")]
    assert matches == [["a"], ["a"], ["a"], []]
    engine.update_index(summary_only=False)
    assert engine.find_urls("last") == ["a"]


def test_user_dictionary_words_are_not_split(engine, tmp_path):
    engine.update_index({"whole": "我们喝蓝色火焰茶。", "apart": "蓝色的天，火焰很高，喝茶。"})
    assert len(engine.find_urls("蓝色火焰茶")) == 2
    (tmp_path / "words.txt").write_text("蓝色火焰茶\n", "utf-8")
    run = engine.run_command("index", "-s", f"INDEX_USER_DICT={tmp_path / 'words.txt'}")
    assert "settings have changed" in run.stderr and "Indexing: 2 of 2" in run.stderr
    assert engine.find_urls("蓝色火焰茶") == ["whole"]


@pytest.mark.parametrize(
    ("owner", "function_name"),
    [
        (StateDatabase, "apply_changes"),
        (link_analysis, "_save_results"),
        (postings, "encode_documents"),
        (Catalog, "set_near_duplicates"),
        (StateDatabase, "dequeue_entries"),
    ],
)
def test_interrupt_at_any_step_loses_nothing(engine, monkeypatch, owner, function_name):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    engine.update_index({"a": "old otter", "b": "otter"})
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(owner, function_name, raise_interrupt)
        engine.update_index({"a": "new otter <a href=b>mink</a>"})
    engine.update_index()
    assert sorted(engine.find_urls("otter")) == sorted(engine.find_urls("mink")) == ["a", "b"]
    assert (engine.find_urls("old"), engine.searcher.count_pages()) == ([], 2)


@pytest.mark.long
def test_kill_loses_nothing_and_leaves_no_worker(engine):
    engine.store_pages({f"{n}": f"otter page{n} {make_prose(n, 30)}" for n in range(3000)})
    for stage in ("Reading", "Ranking"):
        with engine.start_command("index", "-s", "INDEX_WORKERS=2") as run:
            next((line for line in run.stderr if line.startswith(stage)), None)
            run.kill()
            run.stderr.read()  # The workers inherit the pipe, so this returns once all have exited.
    assert "Pages in the index: 3,000" in engine.run_command("index").stdout
    assert engine.searcher.search("otter").total == engine.searcher.count_pages() == 3000


def test_follow_waits_for_a_corpus_and_indexes_new_pages(engine):
    with engine.start_command("index", "--follow") as run:
        assert "Waiting" in run.stderr.readline()
        engine.store_pages({"a": "old otter"})
        next(line for line in run.stdout if line.startswith("Following"))
        with pytest.raises(LockHeldError):
            Indexer(engine.data_dir)
        engine.store_pages({"a": "new otter", "b": "<a href=a>mink</a>"})
        wait_until(lambda: sorted(engine.find_urls("mink")) == ["a", "b"])
        assert (engine.find_urls("old"), engine.find_urls("new")) == ([], ["a"])
        run.send_signal(signal.SIGINT)
        assert "Traceback" not in run.stderr.read()


def test_corrupt_record_is_reported_and_other_records_are_indexed(engine):
    engine.store_pages({"a": "otter one", "b": "otter two"})
    raw_path = engine.data_dir / "doc_raw_0000.bin"
    raw_path.write_bytes(raw_path.read_bytes().replace(b"one", b"eno"))
    run = engine.run_command("index")
    assert run.returncode == 1 and "doc_raw_0000.bin, offset 0" in run.stderr
    assert engine.find_urls("otter") == ["b"]


@pytest.mark.parametrize("name", ["manifest.json", "gen-*/state.sqlite", "gen-*/terms/meta.json"])
def test_corrupt_index_error_names_the_rebuild_command(engine, name):
    engine.update_index({"a": "otter"})
    next(manifest.get_index_directory(engine.data_dir).glob(name)).write_bytes(b"rubbish " * 100)
    for operation in (engine.update_index, lambda: engine.find_urls("otter")):
        with pytest.raises(UserError, match="index --rebuild"):
            operation()
    engine.update_index(rebuild=True)
    assert engine.find_urls("otter") == ["a"]


def read_duplicate_pairs(engine):
    catalog = sqlite3.connect(engine.data_dir / "catalog.sqlite")
    with closing(Corpus(engine.data_dir)) as corpus, closing(catalog):
        pairs = catalog.execute("SELECT id, original FROM near_duplicates").fetchall()
        return [
            (corpus.get(duplicate).url, corpus.get(original).url) for duplicate, original in pairs
        ]


def test_near_duplicates_are_clustered_and_collapsed(engine):
    article = f"<h1>Otters</h1><p>otter {make_prose(1)}"
    mirror = "http://mirror.test/"
    engine.update_index(
        {"a": f"<title>Otters - Zoo</title>{article}", "other": f"otter {make_prose(2)}"}
    )
    engine.update_index(
        {mirror: f"<title>Otters | Copy</title><nav>{make_prose(3, 99)}</nav>{article} 08:30"}
    )
    assert read_duplicate_pairs(engine) == [(mirror, make_url("a"))]
    response = engine.searcher.search("otter")
    assert (response.total, [result.similar_count for result in response.results]) == (2, [1, 0])
    assert len(engine.find_urls("otter", fold=False)) == 3
    assert engine.find_urls("otter site:mirror.test") == engine.find_urls("08:30") == [mirror]
    engine.update_index({mirror: None})
    assert read_duplicate_pairs(engine) == []


def test_large_cluster_does_not_displace_other_pages(engine):
    article = f"<title>otter</title>{make_prose(1)}"
    engine.update_index(
        {f"{n}": f"{article} {n}" for n in range(300)} | {"z": f"otter {make_prose(2)}"}
    )
    assert engine.find_urls("otter")[1:] == ["z"]


@pytest.mark.parametrize(
    "head_template", ["<title>Item {} - Shop</title>", "<title>Shop</title><h1>No {}</h1>"]
)
def test_pages_that_share_only_a_template_are_not_clustered(engine, head_template):
    pages = [
        make_page_write(
            f"{n}",
            f"{head_template.format(n)}otter {make_prose(n, 5)} {make_prose('all')}",
            canonical=make_url(""),
        )
        for n in range(5)
    ]
    engine.update_index(pages)
    assert len(engine.find_urls("otter")) == 5


@pytest.mark.parametrize(
    ("extra_word_count", "canonical", "expected_count"),
    [(130, None, 2), (130, make_url("a"), 1), (900, make_url("a"), 2)],
)
def test_canonical_url_only_lowers_the_similarity_threshold(
    engine, extra_word_count, canonical, expected_count
):
    article = f"<title>otter</title>{make_prose(1)}"
    engine.update_index(
        [
            make_page_write("a", article),
            make_page_write(
                "b", f"{article} {make_prose(2, extra_word_count)}", canonical=canonical
            ),
        ]
    )
    assert len(engine.find_urls("otter")) == expected_count


def test_page_is_not_a_duplicate_of_its_previous_version(engine):
    article = f"<title>Otters</title><p>otter {make_prose(1)}"
    engine.update_index({"a": article})
    engine.update_index({"a": f"{article} edited"})
    engine.update_index({"b": f"{article} b", "c": f"{article} c"})
    assert read_duplicate_pairs(engine) == [
        (make_url("b"), make_url("a")),
        (make_url("c"), make_url("a")),
    ]
    engine.update_index({"a": None})
    assert read_duplicate_pairs(engine) == [(make_url("c"), make_url("b"))]
    assert [result.similar_count for result in engine.searcher.search("otter").results] == [1]
