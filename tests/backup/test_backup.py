"""The `backup` command. Each test runs in the directory `project`."""

import errno
import os
import shutil
import stat
import threading
import tomllib
from contextlib import chdir, closing
from pathlib import Path

import pytest

from searchengine.backup import snapshots
from searchengine.backup.project import create_backup
from searchengine.config.job_record import JobRecord
from searchengine.errors import InvalidInputError, LockHeldError, UserError
from searchengine.frontier.job_config import JobConfig
from searchengine.frontier.sqlite.view import SqliteView
from searchengine.search.index.health import is_index_consistent
from searchengine.search.index.indexer import Indexer
from searchengine.search.query.searcher import Searcher
from searchengine.status.report import read_report
from searchengine.store import Corpus, compaction
from searchengine.store.compaction import CompactOptions, compact_corpus
from searchengine.store.verify import verify_corpus
from tests.backup.simulation import (
    SimulatedCrawl,
    SimulatedSite,
    build_settings,
    crawl_to_end,
    get_url,
    read_pages,
)
from tests.cluster.conftest import create_tree_sites, redis  # noqa: F401
from tests.project import Project, wait_until
from tests.store.corpora import build_write, remove_targets, run_until_killed, write_pages


@pytest.fixture(autouse=True)
def source(tmp_path, monkeypatch):
    directory = tmp_path / "project"
    directory.mkdir()
    monkeypatch.chdir(directory)
    return directory


@pytest.fixture
def target(tmp_path):
    return tmp_path / "backup"


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def update_index(data_dir):
    with closing(Indexer(data_dir, worker_count=1)) as indexer:
        indexer.update()


def test_backups_taken_during_a_crawl_indexing_and_compaction_resume(tmp_path, source, monkeypatch):
    monkeypatch.setattr(compaction, "_ROLLBACK_WINDOW_SECONDS", 0)
    site = SimulatedSite(60)
    stop = threading.Event()
    errors = []

    def repeat_operation(operation):
        try:
            while not stop.wait(0.005):
                operation()
        except BaseException as error:
            errors.append(error)

    def crawl_step():
        if not crawl.run_step():
            number = sum(site.versions) % 60
            site.edit_page(number)
            crawl.revisit_page(number)

    with (
        closing(SimulatedCrawl(source, site, max_raw_bytes=3000)) as crawl,
        closing(Indexer(source / "data", worker_count=1)) as indexer,
    ):
        options = CompactOptions(compress=True)
        operations = [crawl_step, indexer.update, lambda: compact_corpus(source / "data", options)]
        threads = [
            threading.Thread(target=repeat_operation, args=[operation]) for operation in operations
        ]
        for thread in threads:
            thread.start()
        try:
            results = []
            while not errors and (len(results) < 6 or sum(site.versions) < 5):
                results.append(create_backup(build_settings(), tmp_path / f"b{len(results)}"))
                stop.wait(0.2)
        finally:
            stop.set()
            for thread in threads:
                thread.join()
    assert errors == []
    for number, result in enumerate(results):
        backup = tmp_path / f"b{number}"
        report = verify_corpus(backup / "data")
        assert (report.problems, report.notices, report.record_count) == (
            [],
            [],
            result.record_count,
        )
        assert result.has_index
        crawl_to_end(backup, site)
        assert read_pages(backup / "data").keys() == site.get_expected_pages().keys()
        update_index(backup / "data")
        with Corpus(backup / "data") as corpus, closing(Searcher(backup / "data")) as searcher:
            assert is_index_consistent(corpus, backup / "data")
            assert searcher.count_pages() == len(list(corpus))


def test_crawl_commits_while_the_records_are_copied(source, target, monkeypatch):
    write_pages(source / "data", build_write("a", "same"), first_id=1)
    (source / "data/shard-000").rename(source / "data/shard-001")
    write_pages(
        source / "data",
        build_write("b", "same"),
        build_write("c"),
        build_write("removed"),
        first_id=10,
    )
    remove_targets(source / "data", build_write("removed").url)
    copy_file = snapshots.copy_file

    def write_then_copy(*paths, **options):
        write_pages(
            source / "data",
            build_write(f"late-{len(os.listdir('data/shard-000'))}"),
            first_id=next(ids),
        )
        copy_file(*paths, **options)

    ids = iter(range(100, 200))
    monkeypatch.setattr(snapshots, "copy_file", write_then_copy)
    assert create_backup(build_settings(), target).record_count == 3
    report = verify_corpus(target / "data")
    assert (report.problems, report.notices, report.shard_count) == ([], [], 2)
    assert sorted(read_pages(target / "data")) == [build_write(name).url for name in "abc"]


def test_unchanged_project_file_is_copied_byte_for_byte(source, target):
    text = '# Comment\n[crawl]\nseeds = "lists/seeds.txt"\n[settings]\nJOBDIR = "state"\n'
    (source / "searchengine.toml").write_text(text)
    (source / "lists").mkdir()
    (source / "lists/seeds.txt").write_text(get_url(0))
    crawl_to_end(source, SimulatedSite(3))
    create_backup(build_settings(), target)
    assert sorted(os.listdir(target)) == ["data", "lists", "searchengine.toml", "state"]
    assert (target / "searchengine.toml").read_text() == text
    assert (target / "lists/seeds.txt").read_text() == get_url(0)


def test_no_path_refers_to_the_original_and_secrets_keep_their_modes(tmp_path, source, target):
    outside = tmp_path / "outside"
    crawl_to_end(outside, SimulatedSite(3))
    for name in ("seeds.txt", "cookies.txt", "words.txt"):
        (outside / name).write_text(get_url(0))
    with closing(SqliteView(outside / "state")) as view:
        seed_fields = {"seed_file": str(outside / "seeds.txt")}
        JobConfig(**seed_fields, file_seeds=seed_fields).save(view)
    (source / "searchengine.toml").write_text(
        f"""[crawl]
        seeds = "../outside/seeds.txt"
        deny = ['\\d+"', "新闻"]
        [settings]
        DATA_DIR = "{outside}/data"
        JOBDIR = "/overridden"
        COOKIES_FILE = "{outside}/cookies.txt"
        INDEX_USER_DICT = "../outside/words.txt"
        WARC_DIR = "{outside}/warc"
        OPENSEARCH_URL = "http://127.0.0.1:9/pages"
        DOWNLOAD_DELAY = 0.5
        FEEDS = {{ "{outside}/items.csv" = {{ format = "csv", overwrite = true }} }}
        [settings.HOST_HEADERS."site.test"]
        X-Api-Key = "secret"
        """
    )
    (source / "searchengine.toml").chmod(0o600)
    (outside / "state/frontier.sqlite").chmod(0o640)
    (outside / "data").chmod(0o750)
    with JobRecord.edit_locked() as record:
        record.job_directory = str(outside / "state")
        record.seeded_job_ids = ["earlier"]
        record.index_settings = {str(outside / "data"): ["INDEX_USER_DICT"]}

    result = create_backup(build_settings(JOBDIR=outside / "state"), target)
    assert tomllib.loads((target / "searchengine.toml").read_text()) == {
        "crawl": {"seeds": "seeds.txt", "deny": ['\\d+"', "新闻"]},
        "settings": {
            "DATA_DIR": "data",
            "JOBDIR": "state",
            "COOKIES_FILE": "cookies.txt",
            "INDEX_USER_DICT": "words.txt",
            "WARC_DIR": "warc",
            "OPENSEARCH_URL": "",
            "DOWNLOAD_DELAY": 0.5,
            "FEEDS": {"items.csv": {"format": "csv", "overwrite": True}},
            "HOST_HEADERS": {"site.test": {"X-Api-Key": "secret"}},
        },
    }
    assert len(result.notices) == 2
    with closing(SqliteView(target / "state")) as view:
        job_config = JobConfig.load(view)
    assert job_config.seed_file == job_config.file_seeds["seed_file"] == "seeds.txt"
    with chdir(target):
        assert JobRecord.load() == JobRecord(
            job_directory="state",
            seeded_job_ids=["earlier"],
            index_settings={"data": ["INDEX_USER_DICT"]},
        )
    expected_modes = {
        ".": 0o700,
        "data": 0o750,
        "state/frontier.sqlite": 0o640,
        "cookies.txt": 0o600,
        "searchengine.toml": 0o600,
        "searchengine.toml.original": 0o600,
    }
    assert {name: get_mode(target / name) for name in expected_modes} == expected_modes


@pytest.mark.parametrize(
    ("log_path", "expected_path"), [("/dev/null", "/dev/null"), ("/dev/shm/crawl.log", "crawl.log")]
)
def test_output_path_is_relocated_unless_it_is_a_device(source, target, log_path, expected_path):
    write_pages(source / "data", build_write(1))
    create_backup(build_settings(LOG_FILE=log_path), target)
    settings = tomllib.loads((target / "searchengine.toml").read_text())["settings"]
    assert settings["LOG_FILE"] == expected_path


@pytest.mark.parametrize(
    ("name", "overrides", "message"),
    [
        ("occupied", {}, "not empty"),
        ("occupied/file", {}, "not a directory"),
        ("data/backup", {}, "is inside data"),
        ("link/backup", {}, "is inside state"),
        ("new", {"DATA_DIR": "mistyped"}, "no corpus in mistyped"),
        ("new", {"JOBDIR": "mistyped"}, "no crawl in mistyped"),
    ],
)
def test_invalid_source_or_target_is_rejected(source, name, overrides, message):
    crawl_to_end(source, SimulatedSite(1))
    Path("occupied").mkdir()
    Path("occupied/file").touch()
    Path("link").symlink_to("state")
    before = sorted(source.rglob("*"))
    with pytest.raises(InvalidInputError, match=message):
        create_backup(build_settings(**overrides), Path(name))
    assert sorted(source.rglob("*")) == before


def test_full_disk_leaves_no_partial_backup(source, target, monkeypatch):
    crawl_to_end(source, SimulatedSite(3))
    with pytest.raises(UserError, match="beyond DISK_MIN_FREE_BYTES"):
        create_backup(build_settings(DISK_MIN_FREE_BYTES=1 << 60), target)

    def fail_copy(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(shutil, "copyfile", fail_copy)
    with pytest.raises(UserError, match="No space left"):
        create_backup(build_settings(), target)
    assert not target.exists()


def test_concurrent_backup_to_the_same_target_is_rejected(source, target, monkeypatch):
    write_pages(source / "data", build_write(1))
    copy_file = snapshots.copy_file

    def start_second_backup(*paths, **options):
        with pytest.raises(LockHeldError):
            create_backup(build_settings(), target)
        copy_file(*paths, **options)

    monkeypatch.setattr(snapshots, "copy_file", start_second_backup)
    create_backup(build_settings(), target)
    assert list(read_pages(target / "data")) == [build_write(1).url]


@pytest.mark.parametrize("step", [1, 8])
def test_killed_backup_has_no_corpus_and_can_be_run_again(source, target, step):
    crawl_to_end(source, SimulatedSite(3))
    assert run_until_killed(lambda: create_backup(build_settings(), target), step)
    assert os.listdir(target) == ["incomplete-backup"]
    create_backup(build_settings(), target)
    assert sorted(os.listdir(target)) == ["data", "state"]
    assert read_pages(target / "data") == read_pages(source / "data")


def test_redis_job_is_copied_as_an_embedded_job(source, target, web, redis):  # noqa: F811
    sites, urls = create_tree_sites(web, 2, 40)
    (source / "searchengine.toml").write_text(f'[settings]\nREDIS_URL = "{redis.url}"\n')
    # The job has no seeds of its own, so its copy must not fall back to the built-in portals.
    redis.client.rpush("portal:start_urls", *(site.url() for site in sites))
    with closing(Project(source)) as project:
        worker = project.start_crawl(JOBDIR=None, DOWNLOAD_DELAY=0.03)
        wait_until(lambda: len(sites[0].paths) > 15)
        create_backup(build_settings(), target)
        worker.process.kill()
    redis.kill()
    with closing(SqliteView(target / "state")) as view:
        report = read_report(view, target / "data")
        assert (report.state, report.running, report.workers) == ("stopped", 0, [])
        assert report.done and report.waiting
        assert set(JobConfig.load(view).seeds) & urls
    stored_urls = read_pages(target / "data").keys()
    for site in sites:
        site.requests.clear()

    with closing(Project(target)) as project:
        project.crawl(JOBDIR=None)
        assert project.read_pages().keys() == urls
        assert len(project.read_versions()) == len(urls)
    assert {site.url(path) for site in sites for path in site.paths} == urls - stored_urls
