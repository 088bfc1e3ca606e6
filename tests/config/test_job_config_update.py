"""Which values a job keeps between starts, depending on their source."""

from contextlib import closing
from dataclasses import replace

import pytest

from searchengine.config.job_config_update import FileValues, list_config_keys, update_job_config
from searchengine.config.job_record import JobRecord
from searchengine.errors import InvalidInputError
from searchengine.frontier.admission import Candidates
from searchengine.frontier.contract import ChangeBatch, Entry, compute_url_key
from searchengine.frontier.job_config import JobConfig
from searchengine.frontier.scope import ScopeFilter, rebuild_scope_counters, record_existing_seeds
from searchengine.frontier.sqlite.backend import SqliteBackend
from searchengine.urls.normalization import get_host

SEED_A = "http://a.test/"
SEED_B = "http://b.test/"


def start_job(stored, file_fields, cli_fields=None, *, is_shared=False):
    """Return the update for a file with `file_fields`, and a command line with `cli_fields`."""
    cli_fields = cli_fields or {}
    file = FileValues(
        exists=True,
        is_empty=not file_fields,
        keys=frozenset(list_config_keys(file_fields) - list_config_keys(cli_fields)),
        has_seeds="seeds" in file_fields,
        has_default_seeds=True,
    )
    settings = file_fields.get("settings", {}) | cli_fields.get("settings", {})
    overrides = file_fields | cli_fields | {"settings": settings}
    return update_job_config(stored, overrides, file, JobRecord(), is_shared=is_shared)


def test_file_value_lasts_while_it_is_set_and_command_line_value_is_persisted():
    file_fields = {"seeds": [SEED_A], "depth_limit": 2, "budgets": {"host_budget": 5}}
    file_fields["settings"] = {"DOWNLOAD_DELAY": 0, "USER_AGENT": "file"}
    job_config = start_job(
        None, file_fields, {"settings": {"USER_AGENT": "typed"}, "deny": ["x"]}
    ).job_config
    update = start_job(job_config, {"seeds": [SEED_A]})
    assert (update.job_config.depth_limit, update.job_config.budgets, update.job_config.deny) == (
        0,
        {},
        ["x"],
    )
    assert update.job_config.settings == {"USER_AGENT": "typed"}
    assert update.changes == [
        "HOST_BUDGET: 5 -> default",
        "DEPTH_LIMIT: 2 -> 0",
        "DOWNLOAD_DELAY: 0 -> default",
    ]
    assert (update.job_config.scope_revision, update.job_config.link_revision) == (0, 1)
    assert start_job(update.job_config, {"seeds": [SEED_A]}).job_config == update.job_config


def test_command_line_keeps_the_seeds_of_the_file_and_cannot_change_the_scope():
    file_fields = {"seeds": [SEED_A], "scope": "host"}
    job_config = start_job(None, file_fields).job_config
    update = start_job(job_config, file_fields, {"seeds": [SEED_B]})
    assert not update.deleted_seeds and update.job_config.file_seeds["seeds"] == [SEED_A]
    assert not start_job(update.job_config, file_fields).deleted_seeds
    with pytest.raises(InvalidInputError, match="this job's scope is host"):
        start_job(job_config, file_fields, {"scope": "web"})


def test_a_file_with_only_a_workers_settings_deletes_nothing():
    job_config = start_job(None, {"seeds": [SEED_A], "deny": ["x"]}, is_shared=True).job_config
    update = start_job(job_config, {"settings": {"USER_AGENT": "b"}}, is_shared=True)
    assert update.job_config == replace(job_config, settings={"USER_AGENT": "b"})
    assert start_job(job_config, {}, is_shared=True).job_config == job_config


def test_empty_file_is_rejected_without_a_job_record():
    with pytest.raises(InvalidInputError, match="is empty; restore its seeds"):
        start_job(None, {})
    with pytest.raises(InvalidInputError, match="is empty, but it configured the job"):
        start_job(start_job(None, {"seeds": [SEED_A]}).job_config, {})


def test_config_from_the_last_release_keeps_and_lists_values_of_unknown_origin():
    released = JobConfig(seeds=[SEED_A, SEED_B], deny=["x"], settings={"DOWNLOAD_DELAY": 0})
    update = start_job(released, {"seeds": [SEED_A]})
    assert (update.job_config.deny, update.job_config.settings) == (["x"], {"DOWNLOAD_DELAY": 0})
    assert 'deny = ["x"], DOWNLOAD_DELAY = 0' in update.warnings[0]
    assert update.deleted_seeds == [SEED_B]
    assert not start_job(released, {"seeds": ["http://c.test/"]}).deleted_seeds
    assert not start_job(replace(released, start_time=1), {"seeds": [SEED_A]}).deleted_seeds


def make_entry(url, **fields):
    return Entry(compute_url_key(url), url, get_host(url), **fields)


def test_a_released_jobs_added_seeds_and_redirects_survive_an_edit(tmp_path):
    released = JobConfig(seeds=[SEED_A, SEED_B], scope="host")
    entries = [
        *map(make_entry, (SEED_A, SEED_B, "http://added.test/")),
        make_entry("http://www.a.test/", parent_key=compute_url_key(SEED_A)),
        make_entry("http://www.b.test/", parent_key=compute_url_key(SEED_B)),
    ]
    sitemaps = [
        make_entry(
            f"http://cdn.test/{index}",
            depth=1,
            parent_key=compute_url_key(url),
            extra='{"offsite":true}',
        )
        for index, url in enumerate((SEED_A, SEED_B))
    ]
    named = make_entry("http://without-row.test/")
    with closing(SqliteBackend(tmp_path)) as backend:
        candidates = Candidates(seeds=entries, user_urls=[named], offsite=sitemaps)
        changes = ChangeBatch()
        released.build_admission_policy().admit_candidates(backend, candidates, changes)
        backend.add_changes(changes)
        record_existing_seeds(backend, released, released.seeds)
        job_config = start_job(released, {"seeds": [SEED_A]}).job_config
        rebuild_scope_counters(backend, job_config, job_config.seeds, ())
        rejections = ScopeFilter(backend, job_config).find_rejections([*entries, *sitemaps, named])
    expected_urls = (SEED_B, "http://www.b.test/", "http://cdn.test/1")
    assert rejections == dict.fromkeys(map(compute_url_key, expected_urls), "scope")
