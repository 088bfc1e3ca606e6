"""The `remove` command, and the erasure of removed pages by `compact`."""

import json
import shutil
import signal
from functools import partial
from itertools import count

import pytest

from searchengine.errors import InvalidInputError
from searchengine.store import Corpus
from searchengine.store.merge import merge_corpora
from searchengine.store.takedown import apply_removals, lift_removals, parse_removals
from searchengine.store.verify import rebuild_damaged_catalogs, verify_corpus
from searchengine.store.writer import PageWrite
from tests.formats import read_shard, read_shard_ids
from tests.project import wait_until
from tests.search.conftest import make_prose, make_url
from tests.store.corpora import (
    build_write,
    read_all_bytes,
    read_current_urls,
    remove_targets,
    run_until_killed,
    write_pages,
)
from tests.web import make_html

PAGES = {
    "http://a.test/1": "one",
    "https://a.test/1?print": "one",
    "http://mirror.test/1": "one",
    "https://a.test/%E7%86%8A": "panda",
    "http://a.test:8080/3": "port",
    "http://www.a.test/4": "www",
    "http://a.test.other.test/5": "other",
}
ONE, PRINT, MIRROR, PANDA, PORT, WWW, OTHER = PAGES


@pytest.mark.parametrize(
    ("targets", "patterns", "removed_urls", "document_count"),
    [
        ([ONE], [], {ONE, PRINT}, 0),
        ([" A.test/1#top ", "mirror.test"], [], {ONE, PRINT, MIRROR}, 1),
        (["http://a.test/熊"], [], {PANDA}, 1),
        (["a.test"], [], {ONE, PRINT, PANDA, PORT}, 2),
        (["a.test:8080"], [], {PORT}, 1),
        ([], [r"\?print", "//www"], {PRINT, WWW}, 1),
        (["nowhere.test"], [], set(), 0),
    ],
)
def test_target_removes_its_urls_and_lifting_restores_them(
    tmp_path, targets, patterns, removed_urls, document_count
):
    write_pages(tmp_path, *(PageWrite.from_html(url, text) for url, text in PAGES.items()))
    removals = parse_removals(targets, patterns)
    dry_run_result = apply_removals(tmp_path, removals, dry_run=True)
    assert (
        dry_run_result.url_count,
        dry_run_result.document_count,
        {*dry_run_result.example_urls},
    ) == (len(removed_urls), document_count, removed_urls)
    assert read_current_urls(tmp_path) == {*PAGES}
    assert apply_removals(tmp_path, removals) == dry_run_result
    assert read_current_urls(tmp_path) == PAGES.keys() - removed_urls
    with Corpus(tmp_path) as corpus:
        assert removed_urls.isdisjoint(doc.url for doc in corpus) and not any(
            map(corpus.get, removed_urls)
        )
    assert apply_removals(tmp_path, removals).url_count == 0
    assert lift_removals(tmp_path, removals).restored_url_count == len(removed_urls)
    assert read_current_urls(tmp_path) == {*PAGES}
    with pytest.raises(InvalidInputError, match="is not removed"):
        lift_removals(tmp_path, removals)


def test_open_reader_immediately_omits_every_removed_version(tmp_path):
    write_pages(tmp_path, build_write(1), build_write(2, "old", ["http://b.test/"]))
    write_pages(tmp_path, build_write(2, "new"), job="two")
    with Corpus(tmp_path) as corpus:
        iterator = iter(corpus)
        next(iterator)
        remove_targets(tmp_path, build_write(2).url)
        assert ([*iterator], corpus.get(2), corpus.get(3), corpus.links(2)) == ([], None, None, [])


def test_removal_applies_to_later_jobs_rebuilds_and_merges(tmp_path):
    first, second, merged = (tmp_path / name for name in ("first", "second", "merged"))
    write_pages(first, build_write(1), build_write(2, "zyzzyva"), first_id=1)
    write_pages(second, build_write(2, "zyzzyva, elsewhere"), first_id=10)
    remove_targets(first, build_write(2).url)
    results = write_pages(
        first, build_write(2, "changed"), build_write("2?new", "zyzzyva"), job="two", first_id=5
    )
    assert [result.outcome for result in results] == ["removed"] * 2
    (first / "shard-000/catalog.sqlite").unlink()
    assert [*rebuild_damaged_catalogs(first)]
    assert (
        read_current_urls(first) == read_current_urls(first / "shard-000") == {build_write(1).url}
    )
    merge_corpora([second, first / "shard-000"], merged)
    write_pages(merged, build_write(2, "zyzzyva again"), job="three")
    assert read_shard_ids(merged) == [1]
    assert b"zyzzyva" not in read_all_bytes(merged) and verify_corpus(merged).problems == []


def test_removal_is_atomic_under_a_kill_at_each_step(tmp_path):
    write_pages(tmp_path / "start", build_write(1), build_write(2), build_write(3))
    all_urls = read_current_urls(tmp_path / "start")
    removals = parse_removals(["a.test/1", "a.test/2"], [])

    def remove_lift_and_remove(directory):
        apply_removals(directory, removals)
        lift_removals(directory, removals)
        apply_removals(directory, removals)

    for step in count(1):
        directory = shutil.copytree(tmp_path / "start", tmp_path / str(step))
        if not run_until_killed(partial(remove_lift_and_remove, directory), step, "transaction"):
            break
        assert (
            read_current_urls(directory) in (all_urls, {build_write(3).url})
            and verify_corpus(directory).problems == []
        )
        apply_removals(directory, removals)
        assert read_current_urls(directory) == {build_write(3).url}
    assert step > 5


SECRET_HTML = """<title>Zyzzyva quagga</title><meta name=author content=Xanthippe><h1>Zyzzyva</h1>
<p>otter 饕餮 {} <a href=kept>wyvern</a> <a href=/gryphon>more</a>"""
SECRET_TERMS = [
    "zyzzyva",
    "quagga",
    "xanthippe",
    "饕餮",
    "wyvern",
    "gryphon",
    make_prose(1).split()[5],
]


@pytest.mark.parametrize("is_indexer_running", [False, True])
def test_page_is_omitted_from_search_and_exports_and_then_erased(
    engine, tmp_path, is_indexer_running
):
    other_pages = {f"{n}": f"otter {make_prose(n + 9, 30)}" for n in range(30)}
    engine.update_index(
        other_pages | {"kept": "otter", "secret": SECRET_HTML.format(make_prose(1))}
    )
    engine.update_index({"secret": SECRET_HTML.format(make_prose(1) + " edited")})
    [generation] = engine.data_dir.glob("index/gen-*")
    engine.run_command("export", "-o", tmp_path / "before.jsonl")
    assert all(term.encode() in read_all_bytes(engine.data_dir) for term in SECRET_TERMS)
    with (
        engine.start_server() as client,
        engine.start_command(
            *(["index", "--follow"] if is_indexer_running else ["version"])
        ) as background_command,
    ):
        background_command.stdout.readline()
        snapshot = client.search("zyzzyva")["results"][0]["snapshot"]
        assert (
            "Would remove 1 document"
            in engine.run_command("remove", "--dry-run", make_url("secret")).stdout
        )
        assert (
            "Removed 1 document at 1 URL" in engine.run_command("remove", make_url("secret")).stdout
        )
        response = client.search("otter")
        assert (response["total"], response["facets"]["site"][0]["count"]) == (31, 31)
        assert client.search("zyzzyv")["did_you_mean"] is None
        assert json.loads(client.get("/api/suggest?q=zyz").text)[1] == []
        assert client.get(snapshot).status == 404
        assert "remove --list" in engine.run_command("show", make_url("secret")).stderr
        assert engine.run_command("remove", "--list").stdout.endswith("site.test/secret\n")

        compaction = engine.run_command("compact", "--keep", "7d")
        assert "Removed records erased: 2." in compaction.stdout, compaction.stderr
        remaining_bytes = read_all_bytes(engine.data_dir)
        assert [term for term in SECRET_TERMS if term.encode() in remaining_bytes] == []
        assert client.search("otter")["total"] == 31
    with engine.searcher._engine.open_reader() as index:
        assert (
            index.get_frequencies("spellings", SECRET_TERMS)
            == index.get_frequencies("anchors", SECRET_TERMS)
            == {}
        )
    changes = engine.run_command("export", "-o", "-", "--since", tmp_path / "before.jsonl").stdout
    assert [(row["change"], row["url"]) for row in map(json.loads, changes.splitlines())] == [
        ("removed", make_url("secret"))
    ]
    assert "(0 added, 0 removed)" in engine.run_command("index").stdout and generation.exists()


def test_index_update_applies_a_compaction_that_it_missed(engine):
    engine.update_index({"a": "old otter", "b": "gone otter", "c": "same otter"})
    engine.store_pages({"a": "new otter", "b": None})
    assert "Old versions dropped: 2." in engine.run_command("compact", "--compress").stdout
    update_result = engine.update_index()
    assert (
        update_result.added_count,
        update_result.removed_count,
        sorted(engine.find_urls("otter")),
    ) == (
        1,
        2,
        ["a", "c"],
    )


@pytest.mark.long
def test_removing_and_compacting_during_a_crawl(web, project):
    def serve_endless_chain(request):
        number = int(request.path[1:] or 0)
        return make_html(
            f"/{number + 1}", text=f"{request.headers['Host']} {make_prose(number, 30)}"
        )

    retained_site = web.start_site(default=serve_endless_chain)
    removed_site = web.start_site(default=serve_endless_chain)
    settings = {"DOWNLOAD_DELAY": 0.03, "DOC_RAW_MAX_BYTES": 5000, "DOC_RAW_COMPRESS": 1}
    crawl = project.start_crawl(retained_site, removed_site, DEPTH_LIMIT=2000, **settings)
    wait_until(lambda: len(removed_site.paths) > 10)
    project.start("remove", removed_site.address, retained_site.url("/3")).wait()
    project.start("compact").wait()
    request_count = len(removed_site.paths)
    record_count = len(project.read_records())
    wait_until(
        lambda: (
            len(project.read_records()) > record_count + 20
            and [*project.data_directory.glob("*.zst")]
        )
    )
    assert f"<p>{removed_site.address}".encode() not in read_all_bytes(project.data_directory)
    crawl.process.send_signal(signal.SIGINT)
    assert "Traceback" not in crawl.wait(None).output and len(removed_site.paths) == request_count
    numbers = [int(url.rpartition("/")[2] or 0) for _, url, _ in read_shard(project.data_directory)]
    assert numbers == [n for n in range(len(numbers) + 1) if n != 3]
    project.start("verify").wait()


def test_removed_page_is_followed_but_not_stored_until_lifted(web, project):
    site = web.start_site(
        {"/": make_html("/hub"), "/hub": make_html("/leaf", text="hub"), "/leaf": "leaf"}
    )
    project.crawl(site, JOBDIR=None, DEPTH_LIMIT=1, DOC_RAW_COMPRESS=1)
    assert [path.name for path in project.data_directory.glob("doc_raw_*")] == [
        "doc_raw_0000.bin.zst"
    ]
    project.start("remove", site.url("/hub")).wait()
    project.start("compact").wait()
    project.crawl(site, JOBDIR=None, command=("crawl", "portal", "-o", "items.jsonl"))
    assert {*project.read_pages()} == {site.url(), site.url("/leaf")}
    assert ">hub<" not in (project.directory / "items.jsonl").read_text()
    project.start("remove", "--lift", site.url("/hub")).wait()
    project.crawl(site, JOBDIR=None)
    assert project.read_pages()[site.url("/hub")].id == 4


@pytest.mark.long
def test_run_compacts_automatically(web, project):
    site = web.start_site({"/": make_html("/a", text="front"), "/a": "first version"})
    project.crawl(site, JOBDIR=None)
    site.routes["/a"] = "second version"
    project.crawl(site, JOBDIR=None)
    run = project.start_crawl(site, command=("run", "--port", "0"), KEEP_VERSIONS_SECONDS=0)
    wait_until(lambda: "Old versions dropped: 1." in run.output)
    project.start("remove", site.url("/a")).wait()
    wait_until(lambda: "Removed records erased: 1." in run.output)
    run.process.send_signal(signal.SIGINT)
    run.wait()
    assert b"second version" not in read_all_bytes(project.data_directory)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["remove"], "name a URL or a host"),
        (["remove", "a b"], "not a URL"),
        (["remove", "--pattern", ".*"], "every URL"),
        (["remove", "--pattern", "("], "not a regular expression"),
        (["compact", "--keep", "7"], "not a time"),
    ],
)
def test_invalid_arguments_change_nothing(project, arguments, message):
    write_pages(project.data_directory, build_write(1))
    assert message in project.start(*arguments).wait(2).output
    assert len(project.read_pages()) == 1
