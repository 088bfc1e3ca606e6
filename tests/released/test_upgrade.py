"""The first version of each stored format is migrated, and a job in it resumes."""

import json
import signal
import sqlite3
import tarfile
import time
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pybloom_live import ScalableBloomFilter

from searchengine.errors import UserError
from searchengine.extract import EXTRACTOR_VERSION
from searchengine.frontier.contract import Queue
from searchengine.frontier.migrations import migrate_reason_to_version_2
from searchengine.frontier.redis.connection import RedisConnection
from searchengine.frontier.sqlite import view as sqlite_view
from searchengine.reasons import Reason
from searchengine.search.index import manifest
from searchengine.search.index.state import StateDatabase
from searchengine.store.catalog import Catalog
from searchengine.system import disk
from tests.project import Project, kill_at_call
from tests.redis_server import RedisServer
from tests.released.site import ORIGIN, STORED_URLS, serve_site
from tests.search.conftest import Engine
from tests.status.conftest import Job

EXPECTED_REASONS = {
    "/moved": f"redirect 301 to {ORIGIN}/p1",
    "/away": "redirect 302 to http://elsewhere.test/, refused: scope",
    "/film": "refused: content_type video/mp4",
    "/no": "refused: robots",
    "/map.txt": "listing of 1 URLs",
    "/missing": "HTTP 404",
    "/twin": "stored",
    "/p2": "alias",
}


@pytest.fixture
def archive_directory(tmp_path):
    with tarfile.open(Path(__file__).with_name("format-1.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


@pytest.fixture
def sqlite_project(archive_directory):
    with closing(Project(archive_directory / "sqlite")) as project:
        yield project


@pytest.fixture(params=["sqlite", "redis"])
def job(request, archive_directory):
    directory = archive_directory / request.param
    with ExitStack() as stack:
        redis = None
        if request.param == "redis":
            redis = stack.enter_context(RedisServer(directory / "redis"))
        yield Job(stack.enter_context(closing(Project(directory))), redis)


def assert_reasons_are_migrated(job):
    explanations = {path: job.explain_url(ORIGIN + path) for path in EXPECTED_REASONS}
    assert {path: item.reason for path, item in explanations.items()} == EXPECTED_REASONS
    assert [explanations[path].rule for path in ("/away", "/film")] == ["scope", "content_type"]
    assert explanations["/moved"].redirect.id


def search_by_url(job, query):
    response = job.run_json_command("search", query, "--limit", 100, "--no-fold")
    return {result["url"]: result for result in response["results"]}


def test_unfinished_job_resumes_and_its_index_is_updated(web, job):
    project = job.project
    proxy = serve_site(web, project)
    old_pages = project.read_pages()
    results = search_by_url(job, "otter")
    assert 25 < len(old_pages) < len(STORED_URLS)
    assert len(results) == len(old_pages) - 2
    assert results[ORIGIN + "/private"]["snapshot"] is None
    assert job.run_json_command("status")["errors"] == {"HTTP 404": 1}
    assert_reasons_are_migrated(job)

    job.start_crawl().wait()
    pages = project.read_pages()
    assert set(pages) == STORED_URLS
    assert {url: pages[url] for url in old_pages} == old_pages
    assert old_pages.keys().isdisjoint(proxy.paths)
    assert "The text extractor has changed" in project.start("index").wait().output
    assert len(search_by_url(job, "otter")) == len(STORED_URLS) - 2
    manifest_path = manifest.get_manifest_path(project.data_directory)
    assert json.loads(manifest_path.read_text())["extractor"] == EXTRACTOR_VERSION
    project.start("verify").wait()


def test_kill_during_job_migration_loses_nothing(job):
    (job.project.directory / "armed").touch()
    if job.redis:
        preambles = [kill_at_call(RedisConnection, "run_operation", call) for call in (2, 20, 20)]
    else:
        preambles = [kill_at_call(sqlite_view, "migrate_reason_to_version_2", 3)]
    for preamble in preambles:
        job.project.start("status", preamble=preamble, **job.settings).wait(-signal.SIGKILL)
    assert_reasons_are_migrated(job)


def test_job_is_not_migrated_while_an_old_worker_runs(job):
    if job.redis:
        old_worker = hold_redis_session(job.redis.client)
    else:
        old_worker = disk.acquire_lock(job.project.job_directory / "job.lock")
    with old_worker:
        assert "stop the crawl" in job.project.start("status", **job.settings).wait(1).output
    assert_reasons_are_migrated(job)


@contextmanager
def hold_redis_session(client):
    """Keep a session alive. The crawl's server id is cleared, since a restart would expire it."""
    (sessions_key,) = client.keys("portal:crawl:*:sessions")
    client.eval(
        "local crawl = cmsgpack.unpack(redis.call('GET', KEYS[1])) crawl.server = nil"
        " crawl.session_seconds = 1 redis.call('SET', KEYS[1], cmsgpack.pack(crawl))",
        1,
        "portal:crawl",
    )
    client.delete(sessions_key)
    client.zadd(sessions_key, {"old": time.time() + 600})
    yield
    client.zadd(sessions_key, {"old": time.time() + 0.5})


# Adds a migration to a database's format, opens the database, and exits.
MIGRATION_SCRIPT = """
import os, signal
from pathlib import Path

import {database_class.__module__} as module

def add_table(db):
    db.execute("CREATE TABLE added (n)")
    db.execute("INSERT INTO added VALUES (1)")
    if {is_killed}:
        os.kill(os.getpid(), signal.SIGKILL)

module.FORMAT = module.FORMAT._replace(migrations=[*module.FORMAT.migrations, add_table])
module.{database_class.__name__}(Path({path!r})).close()
raise SystemExit
"""


@pytest.mark.parametrize(
    ("database_class", "argument_pattern", "file_pattern"),
    [
        (Catalog, "catalog.sqlite", "catalog.sqlite"),
        (StateDatabase, "index/gen-*", "index/gen-*/state.sqlite"),
    ],
)
def test_future_database_migration_is_atomic_under_a_kill(
    sqlite_project, database_class, argument_pattern, file_pattern
):
    def run_migration(*, is_killed, expected_status):
        script = MIGRATION_SCRIPT.format(
            database_class=database_class, path=str(path), is_killed=is_killed
        )
        sqlite_project.start(preamble=script).wait(expected_status)

    data_directory = sqlite_project.data_directory
    (path,) = data_directory.glob(argument_pattern)
    run_migration(is_killed=True, expected_status=-signal.SIGKILL)
    assert Engine(data_directory).searcher.search("private").results[0].id
    run_migration(is_killed=False, expected_status=0)
    # A migration that has been committed does not run again.
    run_migration(is_killed=True, expected_status=0)
    with closing(sqlite3.connect(*data_directory.glob(file_pattern))) as connection:
        assert connection.execute("SELECT n FROM added").fetchall() == [(1,)]
    with pytest.raises(UserError, match="from a later release"):
        database_class(path)


def test_index_of_an_older_extractor_is_searchable_until_it_is_rebuilt(sqlite_project):
    engine = Engine(sqlite_project.data_directory)
    page_count = engine.searcher.count_pages()
    assert engine.searcher.search("private").total == 1
    assert engine.searcher.search(f"privte otter site:{ORIGIN}").is_partial
    assert engine.searcher.suggest_queries("ott") == []
    with pytest.raises(UserError, match="run: searchengine index"):
        engine.find_urls("otter lang:en")
    assert engine.update_index().added_count == page_count
    assert engine.update_index().added_count == 0


def test_bloom_filter_in_format_1_is_migrated(web, sqlite_project):
    path = sqlite_project.job_directory / "seen.bloom"
    assert path.read_bytes().startswith(b"bloom v1")
    with closing(sqlite_view.SqliteView(sqlite_project.job_directory)) as view:
        capacity = view.get_bloom_stats()["capacity"]
    serve_site(web, sqlite_project)
    output = sqlite_project.crawl(BLOOM_CAPACITY=capacity + 1).output
    assert "from format 1" in output and "Rebuilding" not in output
    assert set(sqlite_project.read_pages()) == STORED_URLS
    bloom = ScalableBloomFilter.from_bytes(path.read_bytes())
    with closing(sqlite_view.SqliteView(sqlite_project.job_directory)) as view:
        keys = [stored.entry.key for queue in Queue for stored in view.iter_entries(queue)]
        assert view.get_bloom_stats()["count"] == len(bloom) == len(keys) > 10
    assert all(key in bloom for key in keys)
    assert bloom.initial_capacity == capacity


_DETAILS = st.from_regex(r"[!-~]{1,20}", fullmatch=True)
_TARGETS = st.from_regex(r"https?://h/[!-~]{0,30}", fullmatch=True)
_RULES = st.sampled_from(["scope", "content_type"])


@settings(derandomize=True)
@given(
    st.builds(Reason, st.just("redirect"), st.just("301"), st.none() | _RULES, _TARGETS)
    | st.builds(Reason, st.just("refused"), st.just("") | _DETAILS, _RULES, st.just(""))
    | st.builds(Reason, st.just("listing"), st.integers(0).map(str), st.none(), st.just(""))
    | st.builds(Reason.from_detail, st.sampled_from(["dns", "HTTP 404", "stored"]), st.text())
)
def test_reason_survives_storage_and_migration(reason):
    stored = reason.encode()
    assert Reason.decode(stored) == reason
    assert migrate_reason_to_version_2(str(reason)) == migrate_reason_to_version_2(stored) == stored
