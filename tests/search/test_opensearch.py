"""Several machines' corpora as one index, in a real OpenSearch."""

import json
import time
from contextlib import closing
from itertools import count

import pytest

from searchengine.config.search import build_cluster_target
from searchengine.errors import InvalidInputError, ServerUnreachableError
from searchengine.search.opensearch import writer
from searchengine.search.opensearch.connection import Connection
from searchengine.search.opensearch.engine import OpenSearchEngine
from searchengine.search.query.searcher import Searcher
from tests.cluster.conftest import create_tree_sites
from tests.opensearch_server import OpenSearchServer
from tests.project import wait_until
from tests.redis_server import RedisServer
from tests.search import (
    test_directives,
    test_filters,
    test_matching,
    test_queries,
    test_suggestions,
)
from tests.search.conftest import Engine, make_page_write, make_prose, make_url
from tests.store.corpora import read_all_bytes
from tests.web import Response

_index_numbers = count()


@pytest.fixture(scope="module")
def node():
    with closing(OpenSearchServer()) as server:
        yield server


class Machine(Engine):
    """A corpus whose index is the one in OpenSearch at `url`."""

    def __init__(self, data_dir, url):
        super().__init__(data_dir)
        self.url = url
        self.searcher = Searcher(OpenSearchEngine(url, data_dir))
        self.settings["OPENSEARCH_URL"] = url

    def update_index(self, pages=None, **options):
        return super().update_index(pages, cluster=build_cluster_target(self.settings), **options)


@pytest.fixture
def machines(node, tmp_path):
    url = f"{node.url}/test-{next(_index_numbers)}"
    return Machine(tmp_path / "one", url), Machine(tmp_path / "two", url)


def get_comparable_response(searcher, query):
    """Return the JSON response for `query` without the values and orders that vary by engine."""
    response = searcher.search(query).to_json()
    masked_values = {"score": 0, "id": 0, "fetched": 0, "copies": 0}
    results = [result | masked_values for result in response["results"]]
    results.sort(key=lambda result: result["url"])
    facets = {name: sorted(map(str, counts)) for name, counts in response["facets"].items()}
    return {**response, "took_ms": 0, "results": results, "facets": facets}


def list_queries(test):
    """Return the first argument of each case in the innermost parametrization of `test`."""
    return [case[0] for case in test.pytestmark[0].args[1]]


@pytest.mark.servers
@pytest.mark.parametrize(
    ("module", "test"),
    [
        (test_queries, test_queries.test_query_matches_expected_pages),
        (test_matching, test_matching.test_query_matches_expected_pages),
        (test_filters, test_filters.test_operators_apply_to_any_query),
        (test_suggestions, test_suggestions.test_did_you_mean_corrects_typos_and_pinyin),
        (test_suggestions, test_suggestions.test_suggestions_come_from_titles_and_words),
    ],
)
def test_responses_equal_those_of_the_embedded_index(machines, module, test):
    clustered, embedded = machines[0], Engine(machines[0].data_dir)
    clustered.update_index(module.PAGES)
    embedded.update_index()
    for query in list_queries(test):
        assert get_comparable_response(clustered.searcher, query) == get_comparable_response(
            embedded.searcher, query
        )
        assert {*clustered.searcher.suggest_queries(query)} == {
            *embedded.searcher.suggest_queries(query)
        }
    if module is test_filters:
        assert clustered.find_urls("otter", sort="date") == embedded.find_urls("otter", sort="date")


@pytest.mark.servers
def test_snippet_directives_are_obeyed(machines):
    test_directives.check_snippet_directives(machines[0])


@pytest.mark.servers
def test_expired_pages_leave_results(machines, monkeypatch):
    test_directives.check_expiry(machines[0], monkeypatch)


@pytest.mark.servers
def test_version_1_index_is_searched_and_then_migrated(machines, monkeypatch):
    first, second = machines
    get_fields = writer.build_fields

    def omit_expires(fields):
        return {name: value for name, value in fields.items() if name != "expires"}

    with monkeypatch.context() as patch:
        patch.setattr(writer, "FORMAT_VERSION", 1)
        patch.setattr(writer, "FIELDS", omit_expires(writer.FIELDS))
        patch.setattr(writer, "build_fields", lambda *args: omit_expires(get_fields(*args)))
        first.update_index({"old": "otter old"})
    connection = Connection(first.url)
    assert connection.fetch_metadata()["version"] == 1
    assert second.find_urls("otter") == ["old"]
    second.update_index(
        [
            make_page_write("new", "otter new"),
            make_page_write("past", "otter", directives=test_directives.PAST),
        ]
    )
    assert connection.fetch_metadata()["version"] == 2
    assert sorted(first.find_urls("otter")) == ["new", "old"]
    assert first.searcher.count_pages() == 2


@pytest.mark.servers
def test_each_machine_writes_its_own_changes_and_removals(machines, node):
    first, second = machines
    article = f"<title>Minks</title>mink {make_prose(1)}"
    first.update_index(
        {"a": "otter old", "b": "otter gone", "moved": "otter early", "m": article, "n": article}
    )
    second.update_index({"c": "otter zyzzyva", "d": "otter", "moved": "otter late"})
    first.update_index({"a": "otter new", "b": None})
    assert sorted(second.find_urls("otter")) == ["a", "c", "d", "moved"]
    first.update_index(rebuild=True)
    assert [second.find_urls(word) for word in ("old", "gone", "early", "late")] == [
        [],
        [],
        [],
        ["moved"],
    ]
    with first.start_server() as client:
        results = client.search("otter")["results"]
        assert [result["url"] for result in results if result["snapshot"]] == [make_url("a")]
        duplicates = json.loads(client.get(client.search("mink")["results"][0]["copies"]).text)
        assert duplicates["results"][0]["aliases"] == [make_url("n")]
    assert second.run_command("remove", make_url("c")).returncode == 0
    assert first.find_urls("zyzzyva") == []
    assert second.run_command("compact").returncode == 0
    assert b"zyzzyva" not in read_all_bytes(second.data_dir)
    node.send_request("DELETE", "/" + first.url.rpartition("/")[2])
    for machine in machines:
        machine.update_index()
    assert sorted(first.find_urls("otter")) == ["a", "d", "moved"]
    with pytest.raises(InvalidInputError, match="another INDEX_USER_DICT"):
        second.update_index(dictionary="水獭 0\n")


@pytest.mark.servers
@pytest.mark.timeout(300)
def test_two_workers_share_one_index_across_a_cluster_restart(
    web, project, machines, node, tmp_path
):
    sites, urls = create_tree_sites(web, 6, 25)
    first, second = machines
    with (
        RedisServer(tmp_path / "redis") as redis,
        first.start_command("index", "--follow") as first_indexer,
        second.start_command("index", "--follow") as second_indexer,
    ):
        options = {"REDIS_URL": redis.url, "JOBDIR": None, "DOWNLOAD_DELAY": 0.4}
        crawls = [
            project.start_crawl(*sites, DATA_DIR=machine.data_dir, **options)
            for machine in machines
        ]
        for indexer in (first_indexer, second_indexer):
            next(line for line in indexer.stdout if line.startswith("Following"))
        wait_until(lambda: first.searcher.count_pages() > 5)
        node.kill()
        with pytest.raises(ServerUnreachableError):
            first.find_urls("link")
        assert "cannot reach OpenSearch" in first.run_command("search", "link").stderr
        time.sleep(1)
        node.start()
        for crawl in crawls:
            crawl.wait()
        wait_until(lambda: second.searcher.count_pages() == len(urls))
        assert first_indexer.poll() is second_indexer.poll() is None
    result_urls = [
        url for page in (1, 2) for url in first.find_urls("http", fold=False, limit=100, page=page)
    ]
    assert sorted(result_urls) == sorted(urls)
    assert all((machine.data_dir / "shard-000/doc_id.bin").read_bytes() for machine in machines)


@pytest.mark.parametrize(
    "url", ["host:9200", "ftp://me:secret@host", "http://me:sec/ret@host", "http://host/Upper"]
)
def test_invalid_url_is_rejected_without_echoing_the_password(url):
    with pytest.raises(InvalidInputError, match="OPENSEARCH_URL must be") as raised:
        Connection(url)
    assert "sec" not in str(raised.value)


@pytest.mark.parametrize(
    ("status", "message"),
    [
        (401, "user name or password"),
        (200, "not created by searchengine"),
        (500, "returned status 500"),
    ],
)
def test_server_error_is_reported_in_one_line_without_the_password(web, tmp_path, status, message):
    site = web.start_site(default=Response("{}", status, content_type="application/json"))
    machine = Machine(tmp_path, site.url().replace("//", "//me:secret@"))
    machine.store_pages([make_page_write("a", "otter")])
    for run in (machine.run_command("index"), machine.run_command("search", "otter")):
        assert message in run.stderr and "secret" not in run.stderr
        assert len(run.stderr.splitlines()) == 1
    assert site.requests[0].headers["Authorization"] == "Basic bWU6c2VjcmV0"
