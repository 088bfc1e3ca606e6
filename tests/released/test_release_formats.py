"""Each format that release 409e8a6 stores is read whole, and each of its jobs resumes.

`tests/released/make.py` wrote the archive. A project's expected.json has the output of that
release's commands.
"""

import io
import json
import lzma
import tarfile
from collections import Counter
from contextlib import ExitStack, closing
from functools import cache
from pathlib import Path

import pytest
from warcio.archiveiterator import ArchiveIterator

from searchengine.frontier.contract import ChangeBatch, LeaseRequest, Queue, compute_url_key
from searchengine.frontier.entry_extra import decode_extra, encode_extra
from searchengine.frontier.host_state_format import decode_host_state, encode_host_state
from searchengine.frontier.job_config import JobConfig
from searchengine.frontier.schedule import VisitHistory
from searchengine.frontier.scope import iter_all_entries
from searchengine.frontier.sqlite.backend import SqliteBackend
from searchengine.search.opensearch import writer
from searchengine.status.history import encode_history, read_history
from searchengine.status.workers import publish_heartbeat, read_workers
from searchengine.store import Corpus
from tests.project import Project, wait_until
from tests.redis_server import RedisServer
from tests.released import site
from tests.released.site import NEWS, ORIGIN
from tests.status.conftest import Job

FULL_JOBS = ["sqlite", "redis"]
CONTINUOUS_JOBS = ["continuous-sqlite", "continuous-redis"]
ALL_JOBS = [*FULL_JOBS, *CONTINUOUS_JOBS, "refresh-sqlite"]
# The keys of `status --json` that depend on neither the time nor the machine.
STABLE_STATUS_KEYS = (
    "waiting", "running", "done", "error", "fetched", "requests", "bytes", "host_count", "pages",
    "depths", "statuses", "refused", "refused_examples", "errors", "error_examples", "seconds",
    "orders", "bloom",
)  # fmt: skip


@cache
def decompress_archive():
    return lzma.decompress(Path(__file__).with_name("release-409e8a6.tar.xz").read_bytes())


@pytest.fixture
def open_job(tmp_path):
    """Return a function that unpacks the named project of the archive, and returns its job."""

    def open_job(name):
        with tarfile.open(fileobj=io.BytesIO(decompress_archive())) as archive:
            members = [member for member in archive if member.name.startswith(name + "/")]
            archive.extractall(tmp_path, members, filter="data")
        directory = tmp_path / name
        redis = stack.enter_context(RedisServer(directory / "redis")) if "redis" in name else None
        job = Job(stack.enter_context(closing(Project(directory))), redis)
        job.expected = json.loads((directory / "expected.json").read_text())
        return job

    with ExitStack() as stack:
        yield open_job


def assert_contains(actual, expected, path=""):
    """Assert that `actual` has each key and value of `expected`. Its dictionaries may have more."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert key in actual, f"{path}/{key} is missing"
            assert_contains(actual[key], value, f"{path}/{key}")
    else:
        assert actual == expected, path


def read_host_states(view):
    """Return the stored JSON of each host that has a state, by host name."""
    names = {stored.entry.host for stored in iter_all_entries(view)}
    return {name: state for name in names if (state := view.find_host(name).state)}


def parse_unmigrated_fields(state):
    """Parse the JSON of a host's `state`, without the fields of the old speculation record."""
    old_keys = {"hinting_pages", "wrong_guesses", "barren", "has_right_guess"}
    return json.loads(
        state, object_hook=lambda fields: {key: fields[key] for key in fields.keys() - old_keys}
    )


def read_records(project):
    """Return the URL and body of each record, current or not, by id."""
    with Corpus(project.data_directory) as corpus:
        records = filter(None, (corpus.get(row.id) for row in project.read_versions()))
        return {record.id: (record.url, record.body) for record in records}


def read_json_lines(text):
    return [json.loads(line) for line in text.splitlines()]


@pytest.mark.parametrize("name", ALL_JOBS)
def test_job_state_keeps_every_key_and_value_when_encoded_again(open_job, name):
    with open_job(name).open_view() as view:
        host_states = read_host_states(view)
        assert host_states
        for host, state in host_states.items():
            encoded = encode_host_state(decode_host_state(state))
            assert_contains(json.loads(encoded), parse_unmigrated_fields(state), host)

        metadata = view.get_metadata("")
        JobConfig.load(view).save(view)
        assert_contains(json.loads(view.get_metadata("plan")["plan"]), json.loads(metadata["plan"]))

        assert encode_history(read_history(view)) == {"history/1": metadata["history/1"]}

        old_heartbeats = view.get_metadata("worker/")
        assert old_heartbeats
        workers = read_workers(view)
        view.set_metadata(dict.fromkeys(old_heartbeats))
        for worker in workers:
            publish_heartbeat(view, worker, {})
        heartbeats = view.get_metadata("worker/")
        for key, old_heartbeat in old_heartbeats.items():
            assert_contains(json.loads(heartbeats[key]), json.loads(old_heartbeat), key)

        histories = [stored.entry.history for stored in iter_all_entries(view)]
        assert all(histories) == (name in CONTINUOUS_JOBS)
        for history in filter(None, histories):
            assert VisitHistory.from_json(history).to_json() == history


@pytest.mark.parametrize("name", [*FULL_JOBS, *CONTINUOUS_JOBS])
def test_entry_extra_keeps_its_text_when_encoded_again(open_job, name):
    with open_job(name).open_view() as view:
        extras = {stored.entry.extra for stored in iter_all_entries(view)} - {""}
    # A batch of speculative URLs is only read.
    extras = {extra for extra in extras if "hint" not in json.loads(extra)}
    assert extras
    # The text matters, and not only its value: a control request's key is a hash of it.
    assert {extra: encode_extra(decode_extra(extra)) for extra in extras} == {
        extra: extra for extra in extras
    }


def test_archive_covers_each_config_field_host_state_and_kind_of_waiting_url(open_job):
    """Guard against a regenerated archive in which the other tests would check less."""
    config_keys = set()
    state_keys = set()
    extra_keys = set()
    for name in ("sqlite", "continuous-sqlite", "refresh-sqlite"):
        with open_job(name).open_view() as view:
            config = json.loads(view.get_metadata("plan")["plan"])
            config_keys |= {key for key, value in config.items() if value}
            for state in read_host_states(view).values():
                state_keys |= json.loads(state).keys()
            for stored in iter_all_entries(view):
                if stored.queue < Queue.DONE:
                    extra_keys |= json.loads(stored.entry.extra or "{}").keys()
    assert config_keys == config.keys()
    assert state_keys >= {"patterns", "parameters", "losses", "cookies", "outages", "failures"}
    assert state_keys >= {"closed", "throttled", "checkpoint", "hinting_pages", "hub_rate"}
    assert extra_keys >= {"chain", "request", "guess", "hint", "listing", "feed", "offsite"}


@pytest.mark.parametrize("name", ALL_JOBS)
def test_commands_read_the_job_and_corpus_as_the_release_did(open_job, name):
    job = open_job(name)
    status = job.run_json_command("status")
    expected_status = job.expected["status"]
    assert status.keys() >= expected_status.keys()
    assert_contains(status, {key: expected_status[key] for key in STABLE_STATUS_KEYS})
    assert status["workers"] == expected_status["workers"]
    assert status["corpus"]["records"] == expected_status["corpus"]["records"]
    assert sorted(job.run_command("urls", "--reasons").splitlines()) == job.expected["urls"]
    assert job.run_command("remove", "--list").splitlines() == job.expected["removals"]
    job.run_command("export", "-o", "all.jsonl")
    rows = read_json_lines((job.project.directory / "all.jsonl").read_text())
    for row, expected_row in zip(rows, job.expected["export"], strict=True):
        assert_contains(row, expected_row)
    job.run_command("verify")


@pytest.mark.parametrize("name", FULL_JOBS)
def test_index_is_searched_as_the_release_did(open_job, name):
    job = open_job(name)
    expected = job.expected["search"]
    del expected["took_ms"]
    response = job.run_json_command("search", "otter", "--limit", 100)
    expected_results = expected.pop("results")
    assert len(expected_results) > 20
    for result, expected_result in zip(response["results"], expected_results, strict=True):
        assert_contains(result, expected_result)
    assert_contains(response, expected)


def test_opensearch_documents_are_decoded_and_keep_their_mapping(open_job):
    expected = open_job("sqlite").expected["opensearch"]
    metadata = expected["mappings"]["_meta"]["searchengine"]
    assert metadata["version"] == 1
    assert_contains(writer.build_mappings(metadata), expected["mappings"])
    assert expected["documents"]
    for expected_document in expected["documents"]:
        page = writer.decode_page(expected_document["page"])
        [(*_, encoded)] = writer.encode_cluster_documents([page], "", "source", "generation")
        document = json.loads(encoded)
        # Encoding hashes the duplicate cluster's id again, and lists sets in any order.
        for fields in (document, expected_document):
            assert fields.pop("family") == fields["page"].pop("family")
            for name, value in fields.items():
                fields[name] = sorted(value) if isinstance(value, list) else value
        assert_contains(document, expected_document)


def test_migrated_bloom_filter_contains_the_urls_of_the_first_run(open_job):
    project = open_job("sqlite").project
    assert (project.job_directory / "seen.bloom").read_bytes().startswith(b"bloom v1")
    rows = read_json_lines((project.directory / "first.jsonl").read_text())
    keys = [compute_url_key(row["url"]) for row in rows]
    with closing(SqliteBackend(project.job_directory)) as backend:
        assert keys and backend.filter_unseen([*keys, 1]) == [1]
        backend.sync_changes(ChangeBatch(), LeaseRequest())
    with closing(SqliteBackend(project.job_directory)) as backend:
        assert all(map(backend.has_seen, keys))
        assert not backend.has_seen(1)


@pytest.mark.parametrize("name", FULL_JOBS)
def test_export_continues_from_the_cursor_in_each_format(open_job, name):
    job = open_job(name)
    directory = job.project.directory
    first_urls = {row["url"] for row in read_json_lines((directory / "first.jsonl").read_text())}
    current_urls = {row["url"] for row in job.expected["export"]}
    for previous in ("first.jsonl", "first.parquet", "first.warc.gz", "empty.jsonl"):
        job.run_command("export", "-o", "changes.jsonl", "--since", previous)
        rows = read_json_lines((directory / "changes.jsonl").read_text())
        changes = {row["url"]: row["change"] for row in rows}
        assert changes[ORIGIN + "/p5"] == "removed"
        exported_urls = {url for url, change in changes.items() if change != "removed"}
        assert exported_urls == current_urls - first_urls


@pytest.mark.parametrize("name", FULL_JOBS)
def test_killed_job_resumes_with_no_page_lost_or_stored_twice(web, open_job, name):
    job = open_job(name)
    project = job.project
    proxy = site.serve_site(web, project)
    site.add_subdomain_routes(proxy)
    old_urls = set(project.read_pages())
    old_records = read_records(project)
    job.run_command("resume")
    run = job.start_crawl(command=("runspider", "spider.py"), WARC_DIR="warc").wait()
    assert "Traceback" not in run.output

    new_urls = (site.STORED_URLS | site.UNFINISHED_SUBDOMAIN_URLS) - old_urls - {ORIGIN + "/p5"}
    assert set(project.read_pages()) == old_urls | new_urls
    records = read_records(project)
    assert records.items() >= old_records.items()
    assert {records[doc_id][0] for doc_id in records.keys() - old_records} <= new_urls
    assert len({body for _, body in records.values()}) == len(records)
    # The only stored page that is requested again is the health check of the host that failed.
    assert old_urls & set(proxy.paths) <= {"http://busy.old.test/limited"}

    # The stored configuration, request, cookies and blocks still apply.
    requests = {request.path: request.headers for request in proxy.requests}
    assert {headers["User-Agent"] for headers in requests.values()} == {"oldbot/1.0"}
    assert (project.directory / "callback.txt").read_text() == "header meta keyword"
    assert requests["http://cookie.old.test/members"]["Cookie"] == "pass=1"
    assert not [url for url in requests if "blocked" in url or url.endswith("/gate")]

    # The WARC file that the kill left open is completed, and the new pages are in another.
    responses = Counter()
    for path in project.directory.glob("warc/*.warc.gz*"):
        assert path.suffix == ".gz"
        with path.open("rb") as file:
            for record in ArchiveIterator(file, check_digests="raise"):
                if record.rec_type in ("response", "revisit"):
                    responses[record.rec_headers["WARC-Target-URI"]] += 1
    assert responses.keys() >= old_urls | new_urls

    job.run_command("index")
    response = job.run_json_command("search", "otter", "--limit", 100, "--no-fold")
    otter_urls = site.STORED_URLS - {ORIGIN + path for path in ("/", "/p5")}
    results = response["results"]
    assert {url for result in results for url in (result["url"], *result["aliases"])} == otter_urls
    job.run_command("verify")


def test_warc_revisit_refers_to_a_capture_of_the_release(web, open_job):
    project = open_job("sqlite").project
    site.serve_site(web, project)
    url = ORIGIN + "/p3"
    project.crawl(url, JOBDIR=None, allow="/p3$", WARC_DIR="warc")
    headers = []
    for path in sorted(project.directory.glob("warc/*.warc.gz")):
        with path.open("rb") as file:
            headers += [
                record.rec_headers
                for record in ArchiveIterator(file)
                if record.rec_headers["WARC-Target-URI"] == url and record.rec_type != "request"
            ]
    response, revisit = headers
    assert (response["WARC-Type"], revisit["WARC-Type"]) == ("response", "revisit")
    assert revisit["WARC-Refers-To-Date"] == response["WARC-Date"]


@pytest.mark.parametrize("name", CONTINUOUS_JOBS)
def test_continuous_job_resumes_its_schedule(web, open_job, name):
    job = open_job(name)
    proxy = site.serve_site(web, job.project)
    site.add_news_routes(proxy, story_count=7)
    old_records = read_records(job.project)

    def read_visit_counts():
        with job.open_view() as view:
            entries = [stored.entry for stored in iter_all_entries(view)]
        return {entry.url: VisitHistory.from_json(entry.history).visit_count for entry in entries}

    def has_revisited_all():
        counts = read_visit_counts()
        return all(counts.get(url, 0) > count for url, count in old_counts.items())

    old_counts = read_visit_counts() | {f"{NEWS}/story-6": 0}
    assert len(old_counts) == 9
    run = job.start_crawl()
    wait_until(has_revisited_all)
    run.process.terminate()
    assert "Traceback" not in run.wait().output

    assert set(job.project.read_pages()) == old_counts.keys() - {f"{NEWS}/feed.xml"}
    records = read_records(job.project)
    assert records.items() >= old_records.items()
    assert len(set(records.values())) == len(records)
    feed_request = next(request for request in proxy.requests if request.path == f"{NEWS}/feed.xml")
    assert feed_request.headers["If-None-Match"] == '"1"'


def test_refresh_job_resumes_with_the_urls_that_it_had_not_visited(web, open_job):
    job = open_job("refresh-sqlite")
    proxy = site.serve_site(web, job.project)
    old_records = read_records(job.project)
    old_pages = job.project.read_pages()
    rows = (line.split("\t") for line in job.expected["urls"])
    unfinished_urls = [url for url, queue, *_ in rows if queue in ("waiting", "running")]
    assert len(unfinished_urls) > 20
    job.start_crawl().wait()
    assert sorted(proxy.paths) == sorted(unfinished_urls)
    assert read_records(job.project) == old_records
    assert job.project.read_pages().keys() == old_pages.keys()
