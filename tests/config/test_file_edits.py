"""Edits of searchengine.toml between two starts of a job, on both back ends."""

import json
import signal
from contextlib import closing

import pytest

from searchengine.config.job_record import JOB_RECORD_NAME
from searchengine.frontier.contract import compute_url_key
from searchengine.frontier.sqlite.view import SqliteView
from searchengine.store import Corpus
from searchengine.store.compaction import CompactOptions, compact_corpus
from searchengine.store.merge import merge_corpora
from searchengine.store.writer import PageWrite
from tests.project import Project, wait_until
from tests.redis_server import RedisServer
from tests.store.corpora import write_pages
from tests.web import Response, generate_text, make_html, make_redirect, serve_in_sequence

SETTINGS = {"JOBDIR": "state", "DOWNLOAD_DELAY": 0, "DNS_SERVERS": "127.0.0.1:9"}
SETTINGS["ALLOWED_NETWORKS"] = ["127.1.0.0/16"]


def write_project_file(project, settings, **arguments):
    """Write searchengine.toml. A setting of None is omitted."""
    lines = []
    for name, values in (("crawl", arguments), ("settings", settings)):
        lines.append(f"[{name}]")
        lines += [
            f"{key} = {json.dumps(value)}" for key, value in values.items() if value is not None
        ]
    (project.directory / "searchengine.toml").write_text("\n".join(lines) + "\n")


def run_crawl(project, **options):
    output = project.start("crawl", "portal", **options).wait().output
    assert "Traceback" not in output, output
    return output


def start_site(web, links):
    """Start a site on which each path of `links` has its own text and those links."""
    site = web.start_site()
    for path, hrefs in links.items():
        site.routes[path] = make_html(*hrefs, text=generate_text(site.url(path)))
    return site


def publish_stories(site):
    """Give the front page a new link on each request, so that it is revisited often."""
    front_page = site.routes["/"]
    site.routes["/"] = lambda _: f'{front_page}<a href="/story/{len(site.requests)}">story</a>'
    site.default = lambda request: make_html(text=generate_text(site.url(request.path)))


def list_urls(site, *paths):
    return {site.url(path) for path in paths}


@pytest.fixture
def redis(tmp_path):
    with RedisServer(tmp_path / "redis") as server:
        yield server


@pytest.fixture(params=["sqlite", "redis"])
def settings(request):
    if request.param == "sqlite":
        return SETTINGS
    return SETTINGS | {"JOBDIR": None, "REDIS_URL": request.getfixturevalue("redis").url}


def test_edits_hide_pages_and_undoing_them_restores_pages(web, project, settings):
    linked = start_site(web, {"/": []})
    moved = start_site(web, {"/": ["/1"], "/1": []})
    old_name = web.start_site({"/": make_redirect(moved.url(), 301)})
    seeded_by_command = start_site(web, {"/": ["/1"], "/1": []})
    main = start_site(
        web,
        {
            "/": ["/hr/pay", "/tag/1", "/noindex", linked.url()],
            "/hr/pay": [],
            **{path: [] for path in ("/tag/1", "/tag/listed", "/tag/behind")},
        },
    )
    main.routes["/noindex"] = '<meta name="robots" content="noindex"><a href="/tag/behind">x</a>'
    main.routes["/robots.txt"] = Response(
        f"Sitemap: {main.url('/map.txt')}", content_type="text/plain"
    )
    main.routes["/map.txt"] = Response(main.url("/tag/listed"), content_type="text/plain")
    foreign_url = "http://other-job.test/hr/page"
    seeds = [main.url(), old_name.url()]
    write_project_file(project, settings, seeds=seeds, scope="host", deny=["/tag/"])
    run_crawl(project)
    project.start("seed", seeded_by_command.url()).wait()
    write_pages(
        project.data_directory, PageWrite.from_html(foreign_url, "other"), job="other", first_id=900
    )

    write_project_file(project, settings, seeds=seeds[:1], scope="domain", deny=["/hr/"])
    output = run_crawl(project)
    assert f"seeds: deleted {old_name.url()}" in output
    assert 'deny: ["/tag/"] -> ["/hr/"]' in output and 'scope: "host" -> "domain"' in output
    expected_urls = {
        foreign_url,
        *list_urls(main, "/", "/tag/1", "/tag/listed", "/tag/behind"),
        *list_urls(seeded_by_command, "/", "/1"),
    }
    assert project.read_pages().keys() == expected_urls
    compact_corpus(project.data_directory, CompactOptions())

    write_project_file(project, settings, seeds=seeds, scope="web")
    assert "Restored 3 hidden pages" in run_crawl(project)
    restored_urls = {main.url("/hr/pay"), linked.url(), *list_urls(moved, "/", "/1")}
    assert project.read_pages().keys() == expected_urls | restored_urls
    assert moved.paths == ["/", "/1"] and main.paths.count("/hr/pay") == 1


@pytest.mark.long
def test_run_prints_the_edit_and_stops_requesting_and_serving_the_pages(web, project):
    retained = start_site(web, {"/": ["/hr/pay"], "/hr/pay": []})
    deleted = start_site(web, {"/": ["/1"], "/1": []})
    settings = SETTINGS | {"REVISIT_MIN_SECONDS": 0.1}
    sitemap = Response(retained.url("/listed"), headers={"ETag": '"1"'}, content_type="text/plain")
    retained.routes |= {
        "/robots.txt": Response(f"Sitemap: {retained.url('/map.txt')}", content_type="text/plain"),
        "/map.txt": lambda request: (
            Response(status=304) if request.headers["If-None-Match"] else sitemap
        ),
    }
    seeds = [retained.url(), retained.url("/hr/pay"), deleted.url()]
    write_project_file(project, settings, seeds=seeds, scope="domain", deny="/listed")
    crawl = project.start("crawl", "portal", continuous=1)
    wait_until(lambda: deleted.paths.count("/") > 1 and "/1" in deleted.paths)
    wait_until(lambda: len(project.read_pages()) == 4 and retained.paths.count("/map.txt") > 1)
    crawl.process.send_signal(signal.SIGINT)
    crawl.wait(None)
    project.start("index").wait()

    write_project_file(project, settings, seeds=[retained.url()], scope="domain", deny="/hr/")
    publish_stories(retained)
    retained.requests.clear()
    deleted.requests.clear()
    run = project.start("run", "--port", 0)
    wait_until(lambda: retained.paths.count("/") > 2 and "/listed" in retained.paths)
    wait_until(lambda: project.read_url_state(retained.url("/hr/pay")) == "done: refused: deny")
    assert f"seeds: deleted {seeds[1]}, {seeds[2]}" in run.output and "Hid 3 pages" in run.output
    assert "/hr/pay" not in retained.paths and not deleted.requests
    with closing(SqliteView(project.job_directory)) as view:
        excluded = view.find_entry(compute_url_key(deleted.url()))
        assert (excluded.reason.rule, excluded.due_in_seconds, view.get_counters()["error"]) == (
            "scope",
            None,
            0,
        )
    words = [
        generate_text(url).split()[0]
        for url in (retained.url(), retained.url("/hr/pay"), deleted.url())
    ]

    def is_only_retained_page_listed():
        results = project.start("search", " OR ".join(words)).wait().output
        assert "/hr/" not in results and deleted.address not in results
        return retained.url() in results

    # The front page changes on every visit, so a search can race with its reindexing.
    wait_until(is_only_retained_page_listed)
    project.start("export", "-o", "pages.jsonl").wait()
    rows = map(json.loads, (project.directory / "pages.jsonl").read_text().splitlines())
    exported_urls = {row["url"] for row in rows}
    assert retained.url() in exported_urls and exported_urls.isdisjoint(
        [*seeds[1:], deleted.url("/1")]
    )

    project.start("seed", deleted.url()).wait()
    wait_until(lambda: list_urls(deleted, "/", "/1") <= project.read_pages().keys())
    wait_until(lambda: "/" in deleted.paths)
    run.process.send_signal(signal.SIGINT)
    assert "Traceback" not in run.wait().output
    assert "Its page is hidden" in project.start("status", seeds[1]).wait().output


def test_a_temporary_redirect_of_a_seed_is_not_in_the_scope_after_an_edit(web, project):
    status_site = start_site(web, {"/": ["/1"], "/1": []})
    site = start_site(web, {"/": []})
    site.routes["/"] = serve_in_sequence(
        site.routes["/"], make_redirect(status_site.url()), site.routes["/"]
    )
    settings = SETTINGS | {"REVISIT_MIN_SECONDS": 0.1}
    write_project_file(project, settings, seeds=[site.url()], continuous=True)
    crawl = project.start("crawl", "portal")
    wait_until(lambda: "/1" in status_site.paths and len(project.read_pages()) == 3)
    crawl.process.send_signal(signal.SIGINT)
    crawl.wait(None)
    write_project_file(project, settings, seeds=[site.url()], scope="domain")
    run_crawl(project)
    assert project.read_pages().keys() == {site.url()}


def test_deleting_the_delay_restores_the_default(web, project):
    first = start_site(web, {"/": []})
    added = start_site(web, {"/": []})
    write_project_file(project, SETTINGS, seeds=[first.url()])
    run_crawl(project, USER_AGENT="typed-agent")
    write_project_file(
        project, SETTINGS | {"DOWNLOAD_DELAY": None}, seeds=[first.url(), added.url()]
    )
    assert "DOWNLOAD_DELAY: 0 -> default" in run_crawl(project)
    assert added.paths == ["/"] and min(added.get_request_intervals()) >= 1
    assert added.requests[-1].headers["User-Agent"] == "typed-agent"


def test_commands_fail_until_a_lost_file_is_restored(web, project):
    site = start_site(web, {"/": []})
    write_project_file(project, SETTINGS | {"JOBDIR": "job"}, seeds=[site.url()])
    run_crawl(project)
    path = project.directory / "searchengine.toml"
    text = path.read_text()
    # If the check failed, the unreachable DNS server would prevent a crawl of the built-in portals.
    options = {"DNS_SERVERS": "127.0.0.1:9", "CLOSESPIDER_TIMEOUT": 3}
    for content, problem in (("# Every comm", "is empty"), ("[crawl]\n", "has no seeds")):
        path.write_text(content)
        output = project.start("crawl", "portal", **options).wait(1).output
        assert f"searchengine.toml {problem}, but it configured the job" in output
    path.unlink()
    output = project.start("compact").wait(2).output
    assert "searchengine.toml is missing" in output and JOB_RECORD_NAME in output
    assert not (project.data_directory / "unfinished-jobs").exists()
    path.write_text(text)
    assert "changed" not in run_crawl(project)
    assert project.read_pages().keys() == {site.url()}


def test_an_edit_between_temporary_jobs_applies_to_the_earlier_jobs_pages(web, project, tmp_path):
    site = start_site(web, {"/": ["/hr/pay"], "/hr/pay": []})
    deleted = start_site(web, {"/": []})
    settings = SETTINGS | {"JOBDIR": None}
    write_project_file(project, settings, seeds=[site.url(), deleted.url()], scope="host")
    run_crawl(project)
    write_project_file(project, settings, seeds=[site.url()], scope="host", deny="/hr/")
    run_crawl(project)
    assert project.read_pages().keys() == {site.url()}

    merge_corpora([project.data_directory], tmp_path / "merged")
    for include_hidden, page_count in ((False, 1), (True, 3)):
        with Corpus(tmp_path / "merged", include_hidden=include_hidden) as corpus:
            assert len(list(corpus)) == page_count

    run_crawl(project, seeds=deleted.url())
    assert project.read_pages().keys() == {site.url(), deleted.url()}


def test_in_the_web_scope_a_deleted_seed_stays_only_if_another_site_links_to_it(web, project):
    unlinked = start_site(web, {"/": []})
    linked = start_site(web, {"/": []})
    main = start_site(web, {"/": [linked.url()]})
    write_project_file(project, SETTINGS, seeds=[main.url(), linked.url(), unlinked.url()])
    run_crawl(project)
    write_project_file(project, SETTINGS, seeds=[main.url()])
    run_crawl(project)
    assert project.read_pages().keys() == {main.url(), linked.url()}


@pytest.mark.long
def test_a_running_worker_on_another_machine_follows_the_edit(web, project, redis, tmp_path):
    site = start_site(web, {"/": ["/hr/pay", "/tag/1"], "/hr/pay": [], "/tag/1": []})
    deleted = start_site(web, {"/": []})
    settings = {"REDIS_URL": redis.url, "DNS_SERVERS": "127.0.0.1:9", "REDIS_FORGET_DONE": True}
    job_settings = settings | {"DOWNLOAD_DELAY": 0, "REVISIT_MIN_SECONDS": 0.1}
    arguments = {"scope": "host", "continuous": True}
    write_project_file(
        project, job_settings, seeds=[site.url(), deleted.url()], deny="/tag/", **arguments
    )
    crawl = project.start("crawl", "portal")
    wait_until(lambda: "/hr/pay" in site.paths and len(project.read_pages()) == 3)
    crawl.process.send_signal(signal.SIGINT)
    crawl.wait(None)

    # This machine has the pages, and a file with only its own settings.
    (tmp_path / "other").mkdir()
    with closing(Project(tmp_path / "other")) as other:
        project.data_directory.rename(other.data_directory)
        write_project_file(other, settings)
        worker = other.start("crawl", "portal")
        wait_until(lambda: "Crawling into" in worker.output)
        assert "changed" not in worker.output and len(other.read_pages()) == 3

        write_project_file(project, job_settings, seeds=[site.url()], deny="/hr/", **arguments)
        publish_stories(site)
        editor = project.start("crawl", "portal")
        wait_until(lambda: "Hid 2 pages" in worker.output and "/tag/1" in site.paths)
        assert not other.read_pages().keys() & {site.url("/hr/pay"), deleted.url()}
        site.requests.clear()
        deleted.requests.clear()
        wait_until(lambda: site.paths.count("/") > 2)
        assert "/hr/pay" not in site.paths and not deleted.requests
        assert "rule scope" in other.start("status", deleted.url()).wait().output
        assert "Traceback" not in worker.output + editor.output
