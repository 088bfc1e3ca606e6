"""A corpus that is older than its job, and one that is not the job's at all."""

import json
import shutil
from contextlib import closing

import pytest

from searchengine.backup.repair import repair_project
from searchengine.errors import InvalidInputError
from searchengine.frontier.sqlite.view import SqliteView
from searchengine.store import Corpus
from searchengine.store.merge import merge_corpora
from searchengine.store.position import read_position
from searchengine.store.writer import PageWrite
from tests.backup.simulation import (
    SimulatedCrawl,
    SimulatedSite,
    build_settings,
    crawl_to_end,
    get_url,
    read_pages,
)
from tests.cluster.conftest import join_crawl, redis  # noqa: F401
from tests.store.corpora import build_write, write_pages


def read_ids(data_dir):
    with Corpus(data_dir) as corpus:
        return {row.id for row in corpus.iter_records()}


def crawl_past_a_copy(directory, site, **options):
    """Copy `data` to `older` early in a crawl, and return the URLs that it fetched later."""
    with closing(SimulatedCrawl(directory, site, **options)) as crawl:
        for _ in range(3):
            crawl.run_step()
        shutil.copytree(directory / "data", directory / "older")
        crawl.fetched_urls.clear()
        site.edit_page(1)
        crawl.revisit_page(1)
        crawl.run_to_end()
    return crawl.fetched_urls


def restore_older_data(directory):
    shutil.rmtree(directory / "data")
    (directory / "older").rename(directory / "data")


@pytest.mark.parametrize("other_job_page_count", [0, 40])
def test_older_data_requeues_exactly_what_it_lacks(tmp_path, other_job_page_count):
    site = SimulatedSite(20)
    later_urls = crawl_past_a_copy(tmp_path, site)
    issued_ids = read_ids(tmp_path / "data")
    restore_older_data(tmp_path)
    # Another job takes the restored change log past the position that this job has saved.
    write_pages(tmp_path / "data", *map(build_write, range(other_job_page_count)))
    restored_ids = read_ids(tmp_path / "data")

    assert sorted(crawl_to_end(tmp_path, site)) == sorted(later_urls)
    assert read_pages(tmp_path / "data").items() >= site.get_expected_pages().items()
    assert issued_ids.isdisjoint(read_ids(tmp_path / "data") - restored_ids)
    assert crawl_to_end(tmp_path, site) == []


def test_older_data_is_detected_on_redis(tmp_path, join_crawl):  # noqa: F811
    site = SimulatedSite(20)
    options = {"reserve_ids": lambda _, highest_id: highest_id + 1}
    later_urls = crawl_past_a_copy(tmp_path, site, backend=join_crawl(), **options)
    # A worker on another machine starts with an empty DATA_DIR, which is no rollback.
    assert crawl_to_end(tmp_path / "other", site, backend=join_crawl(), **options) == []
    restore_older_data(tmp_path)
    assert sorted(crawl_to_end(tmp_path, site, backend=join_crawl(), **options)) == sorted(
        later_urls
    )
    assert read_pages(tmp_path / "data") == site.get_expected_pages()


def test_rollback_invalidates_the_cursors_of_readers(tmp_path):
    site = SimulatedSite(20)
    crawl_past_a_copy(tmp_path, site)
    restore_older_data(tmp_path)
    with Corpus(tmp_path / "data") as corpus:
        identity = corpus.shards[0].change_log.identity
    crawl_to_end(tmp_path, site)
    with Corpus(tmp_path / "data") as corpus:
        assert corpus.shards[0].change_log.identity != identity


def test_job_without_a_saved_position_is_reconciled(tmp_path):
    site = SimulatedSite(20)
    crawl_past_a_copy(tmp_path, site)
    restore_older_data(tmp_path)
    with closing(SqliteView(tmp_path / "state")) as view:
        view.set_metadata(dict.fromkeys(view.get_metadata("corpus/")))
    assert len(crawl_to_end(tmp_path, site)) == 14
    assert read_pages(tmp_path / "data").keys() == site.get_expected_pages().keys()


def test_repair_invalidates_the_saved_position_of_the_job(tmp_path):
    site = SimulatedSite(20)
    crawl_past_a_copy(tmp_path, site)
    restore_older_data(tmp_path)
    # A torn copy of the frontier has the position of an earlier instant than its URLs.
    with closing(SqliteView(tmp_path / "state")) as view, Corpus(tmp_path / "data") as corpus:
        position = json.dumps(read_position(corpus.shards[0]))
        view.set_metadata(dict.fromkeys(view.get_metadata("corpus/"), position))
    assert crawl_to_end(tmp_path, site) == []
    list(repair_project(build_settings(DATA_DIR=tmp_path / "data", JOBDIR=tmp_path / "state")))
    crawl_to_end(tmp_path, site)
    assert read_pages(tmp_path / "data") == site.get_expected_pages()


def test_merged_corpus_is_accepted_without_fetching(tmp_path):
    site = SimulatedSite(20)
    crawl_to_end(tmp_path, site)
    merge_corpora([tmp_path / "data"], tmp_path / "older")
    restore_older_data(tmp_path)
    assert crawl_to_end(tmp_path, site) == []


@pytest.mark.parametrize(
    "other_writes",
    [
        None,
        [build_write(n) for n in range(50)],
        [PageWrite.from_html(get_url(n), str(n)) for n in range(50)],
    ],
    ids=["no corpus", "another site", "another crawl of the site"],
)
def test_wrong_data_dir_is_rejected_and_unchanged(tmp_path, other_writes):
    site = SimulatedSite(20)
    crawl_to_end(tmp_path, site)
    (tmp_path / "data").rename(tmp_path / "older")
    if other_writes:
        write_pages(tmp_path / "data", *other_writes)
    with pytest.raises(InvalidInputError, match="check DATA_DIR"):
        crawl_to_end(tmp_path, site)
    assert (tmp_path / "data").exists() == bool(other_writes)
    (tmp_path / "data").mkdir(exist_ok=True)
    restore_older_data(tmp_path)
    assert crawl_to_end(tmp_path, site) == []
