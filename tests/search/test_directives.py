"""nosnippet, max-snippet, data-nosnippet and unavailable_after, in every interface."""

import json
import time
from datetime import UTC, datetime

import pytest
from warcio.archiveiterator import ArchiveIterator

from searchengine.search.index import manifest
from searchengine.search.index.content import CONTENT_KEYS
from searchengine.store import Corpus
from tests.search.conftest import Engine, make_page_write, make_prose, make_url
from tests.store.test_commands import export_corpus
from tests.store.test_exports import read_rows
from tests.web import Response, make_html

PAST = "unavailable_after:2010-06-25T15:00:00Z"
FUTURE = "unavailable_after:2099-06-25T15:00:00Z"
FUTURE_TIME = datetime(2099, 6, 25, 15, tzinfo=UTC).timestamp()


def make_article(word, robots="", extra=""):
    """Return a page that has ``word`` in its description, a heading and its body."""
    return (
        f"<title>Otter {make_prose(word * 3, 1)}</title><meta name=robots content='{robots}'>"
        f"<meta name=description content='About {word}'><h2>{word} counts by river</h2>"
        f"<p>{make_prose(word, 40)} otter {word} {make_prose(word * 2, 40)}</p>{extra}"
    )


def get_snippet(engine, query):
    [result] = engine.searcher.search(query).results
    return result.snippet.text


def check_snippet_directives(engine):
    """Index restricted pages and check results and suggestions. OpenSearch runs this too."""
    engine.update_index(
        {
            "open": make_article("aardvark", extra="<h2>counts diver otter</h2>"),
            "none": make_article(
                "bandicoot", "nosnippet", "<h2>otter liver counts</h2>穿山甲住在山里"
            ),
            "zero": make_article("capybara", "max-snippet:0"),
            "short": make_article("dormouse", "max-snippet: 20"),
            "part": make_article(
                "echidna",
                extra="<p>Visible start<span data-nosnippet> flamingo <b>gazelle</b> </span>end."
                "<section data-nosnippet><h2>hedgehog heading</h2><pre>iguana</pre></section>"
                "<img alt='jackrabbit' data-nosnippet>",
            ),
        }
    )
    searcher = engine.searcher
    assert "aardvark" in get_snippet(engine, "aardvark")
    assert searcher.suggest_queries("aardv") == ["aardvark", "aardvark counts by river"]
    assert searcher.search("aardvork").did_you_mean == "aardvark"
    for query in ("bandicoot", '"about bandicoot"', "穿山甲", "capybara"):
        assert get_snippet(engine, query) == ""
    for query in ("dormouse", f'"{make_prose("dormouse", 10)}"'):
        assert 0 < len(get_snippet(engine, query)) <= 20
    assert "dormouse" in get_snippet(engine, "dormouse")
    assert searcher.suggest_queries("dormo") == ["dormouse"]
    assert "Visible start end." in get_snippet(engine, "visible")
    hidden_words = ["flamingo", "gazelle", "hedgehog", "iguana", "jackrabbit"]
    for word in [*hidden_words, "bandicoot", "capybara"]:
        [result] = searcher.search(f'"{word}"').results
        assert result.title.text.startswith("Otter ")
        assert word not in repr(result)
        assert searcher.suggest_queries(word[:-2]) == []
        assert searcher.search(word[:-1] + "q").did_you_mean is None
    assert searcher.search("counts river otter").did_you_mean == "counts diver otter"
    assert searcher.search("otter river counts").did_you_mean is None
    assert searcher.suggest_queries("穿山") == searcher.suggest_queries("chuanshanjia") == []


def check_expiry(engine, monkeypatch):
    """Check that pages leave the results when the clock passes. OpenSearch runs this too."""
    shared_body = make_article("shared")
    engine.update_index(
        [
            make_page_write("open", make_article("aardvark")),
            make_page_write(
                "past", make_article("bandicoot", "unavailable_after: 25 Jun 2010 15:00 PST")
            ),
            make_page_write("future", make_article("capybara"), directives=FUTURE),
            make_page_write("expired-alias", shared_body, directives=PAST),
            make_page_write("live-alias", shared_body),
        ]
    )
    searcher = engine.searcher
    assert sorted(engine.find_urls("otter")) == ["future", "live-alias", "open"]
    [result] = searcher.search("shared").results
    assert (result.aliases, result.similar_count) == ([], 0)
    assert searcher.suggest_queries("capyb")
    monkeypatch.setattr(time, "time", lambda: FUTURE_TIME)
    for sort in ("relevance", "date"):
        results = searcher.search("otter", sort=sort)
        assert results.total == len(results.results) == searcher.count_pages() == 2
        assert results.facets["site"] == [("site.test", 2)]
    assert searcher.search("capybara").total == 0
    assert searcher.suggest_queries("capyb") == []
    assert searcher.search("capybora").did_you_mean is None


def test_restricted_text_is_searchable_but_not_shown(engine):
    check_snippet_directives(engine)


def test_expired_page_leaves_results_without_reindexing(engine, monkeypatch):
    check_expiry(engine, monkeypatch)


def test_snippet_never_exceeds_max_snippet(engine):
    limits = [1, 2, 3, 9, 10, 11, 50, 219, 221, 500]
    engine.update_index(
        {str(number): make_article(f"word{number}", f"max-snippet:{number}") for number in limits}
    )
    results = engine.searcher.search("otter", fold=False).results
    lengths = {int(result.url.rpartition("/")[2]): len(result.snippet.text) for result in results}
    assert all(lengths[limit] <= limit for limit in limits)
    assert lengths[50] > 30 and lengths[500] > 200


def test_word_of_a_restricted_page_is_suggested_from_another_page(engine):
    pages = {str(number): make_article("aardvark", "nosnippet", number) for number in range(5)}
    engine.update_index(pages | {"open": "<p>One aardvark lives here."})
    assert engine.searcher.suggest_queries("aardv") == ["aardvark"]


def test_title_and_author_do_not_come_from_nosnippet_content(engine):
    html = f"<div data-nosnippet><h1>Flamingo plan</h1><p>By Jane Gazelle</div><p>{make_prose(1)}."
    engine.update_index({"a": html})
    [result] = engine.searcher.search("flamingo").results
    assert "flamingo" not in repr(result).lower() and "Gazelle" not in repr(result)


def test_previous_index_is_searched_and_then_gains_directives_from_html(engine, monkeypatch):
    with monkeypatch.context() as patch:
        for new_field in ("html_directives", "url_directives", "display_overrides"):
            patch.delitem(CONTENT_KEYS.keys, new_field)
        engine.update_index({"a": make_article("aardvark", "nosnippet")})
    path = manifest.get_manifest_path(engine.data_dir)
    path.write_text(json.dumps(json.loads(path.read_text()) | {"extractor": 3}))
    assert "aardvark" in get_snippet(engine, "aardvark")
    engine.update_index()
    assert get_snippet(engine, "aardvark") == ""


def test_server_search_command_and_exports_obey_directives(engine):
    engine.update_index(
        [
            make_page_write("meta", make_article("aardvark", "nosnippet")),
            make_page_write(
                "header", make_article("bandicoot"), directives="max-snippet:5 noarchive"
            ),
            make_page_write("expired", make_article("capybara"), directives=PAST),
            make_page_write(
                "part", make_article("dormouse", extra="<i data-nosnippet><p>echidna</i>")
            ),
            make_page_write("future", make_article("flamingo"), directives=FUTURE),
        ]
    )
    with engine.start_server() as client:
        results = client.search("otter")["results"]
        snapshot_urls = {result["url"] for result in results if result["snapshot"]}
        assert snapshot_urls == {make_url("part"), make_url("future")}
        for path in ("/snapshot/{}", "/snapshot/{}/page"):
            statuses = [client.get(path.format(doc_id)).status for doc_id in range(1, 6)]
            assert statuses == [404, 404, 404, 200, 200]
        snapshot = client.get("/snapshot/4/page").text
        assert "dormouse" in snapshot and "echidna" not in snapshot
        outputs = [client.get("/?q=otter").text, json.dumps(results)]
        assert json.loads(client.get("/api/suggest?q=aardv").text) == ["aardv", []]
    for output in [*outputs, engine.run_command("search", "otter").stdout]:
        assert make_url("meta") in output and "flamingo" in output
        assert not any(word in output for word in ("aardvark", "bandicoot", "capybara", "echidna"))

    expected = ["nosnippet", "max-snippet:5, noarchive", PAST, "data-nosnippet", FUTURE]
    for name in ("pages.jsonl", "pages.parquet"):
        exported_rows = read_rows(export_corpus(engine.data_dir, name))
        assert [row["robots"] for row in exported_rows] == expected
        assert "aardvark" in exported_rows[0]["text"]
    with export_corpus(engine.data_dir, "pages.warc.gz").open("rb") as file:
        headers = [record.rec_headers["Searchengine-Robots"] for record in ArchiveIterator(file)]
    assert headers == [None, *expected]


def test_header_alone_adds_and_removes_directives(web, project):
    headers = {
        "/added": None,
        "/removed": "searchengine: nosnippet",
        "/expired": None,
        "/restored": "unavailable_after: Fri, 25 Jun 2010 15:00:00 GMT",
        "/notes.txt": "nosnippet",
    }

    def make_response(request):
        """Respond as a server whose 304 responses repeat X-Robots-Tag."""
        value = headers[request.path]
        response_headers = {"ETag": '"1"'} | ({"X-Robots-Tag": value} if value else {})
        if request.headers.get("If-None-Match"):
            return Response("", 304, headers=response_headers)
        if request.path.endswith(".txt"):
            return Response(
                "Notes\n\nAn otter.", content_type="text/plain", headers=response_headers
            )
        return Response(make_article(request.path), headers=response_headers)

    def crawl_and_search(job):
        project.crawl(site, scope="host", JOBDIR=job, DOCUMENTS_ENABLED=1)
        engine.update_index()
        results = engine.searcher.search("otter").results
        return {result.url.rpartition("/")[2]: bool(result.snippet.text) for result in results}

    site = web.start_site({"/": make_html(*headers), **dict.fromkeys(headers, make_response)})
    engine = Engine(project.data_directory)
    expected = {"added": True, "removed": False, "expired": True, "notes.txt": False}
    assert crawl_and_search("first") == expected
    first_export = export_corpus(project.data_directory, "first.jsonl")
    headers["/added"], headers["/removed"] = headers["/removed"], None
    headers["/expired"], headers["/restored"] = headers["/restored"], None
    expected = {"added": False, "removed": True, "restored": True, "notes.txt": False}
    assert crawl_and_search("second") == expected
    assert len(project.read_versions()) == len(headers) + 1
    changes = read_rows(export_corpus(project.data_directory, "second.jsonl", str(first_export)))
    assert [row["change"] for row in changes] == ["changed"] * 4
    with Corpus(project.data_directory) as corpus:
        assert corpus.get(site.url("/added")).robots == ["nosnippet"]
        assert corpus.get(site.url("/removed")).robots == []


@pytest.mark.parametrize("attribute", ["data-nosnippet", ""])
def test_edit_of_only_the_attribute_takes_effect(engine, attribute):
    template = make_article("aardvark", extra="<p><span {}>flamingo</span>")
    engine.update_index({"a": template.format("" if attribute else "data-nosnippet")})
    engine.update_index({"a": template.format(attribute)})
    assert ("flamingo" in get_snippet(engine, "flamingo")) == (not attribute)
