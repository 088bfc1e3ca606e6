"""Reports and explanations of a job that has finished, been stopped or been killed."""

import json
import re
import shutil
import signal
from contextlib import ExitStack, closing

import pytest
from prometheus_client.parser import text_string_to_metric_families

from searchengine.errors import InvalidInputError
from searchengine.status import corpus, formatting
from searchengine.status.explain import explain_url
from searchengine.store.writer import CorpusWriter
from tests.fork_client import ROOT
from tests.search.conftest import Engine
from tests.status.conftest import Job, create_job, serve_endless_chain, wait_for_requests
from tests.store import corpora
from tests.web import Response, Web, hang_until_disconnect, make_html, make_redirect

DEEP_PATH = "/" + "/".join(f"d{index}" for index in range(30))
FACETS = [f"/list?colour=c{index}&shape=s{index}" for index in range(4)]
UNFOLLOWED_LINKS = '<a rel=nofollow href="/unfollowed">x</a><a href="/member?a1">Log out</a>'
LINKS = ["/a", "/copy", "/moved", "/away", "/gone", "/private", "/quiet", "/data", "/secret/1"]


@pytest.fixture(scope="module", params=["sqlite", "redis"])
def finished_job(request, tmp_path_factory):
    with ExitStack() as stack:
        web = stack.enter_context(closing(Web()))
        job = create_job(stack, tmp_path_factory.mktemp("finished"), request.param)
        job.other_site = web.start_site()
        job.site = web.start_site(
            {
                "/robots.txt": Response(
                    "User-agent: *\nDisallow: /private", content_type="text/plain"
                ),
                "/": make_html(
                    *LINKS, *FACETS, "/file.pdf", DEEP_PATH, "/cal/1990/01", job.other_site.url()
                ),
                "/a": make_html("/b"),
                "/copy": make_html("/b"),
                "/b": make_html("/c") + UNFOLLOWED_LINKS,
                "/c": make_html(text="the end"),
                "/moved": make_redirect("/again"),
                "/again": make_redirect("/c"),
                "/away": make_redirect(job.other_site.url("/there")),
                "/gone": Response("", 404),
                "/quiet": '<meta name="robots" content="noindex">',
                "/data": Response("{}", content_type="application/json"),
                "/cal/1990/01": make_html("/cal/1989/01"),
            },
            default=lambda request: make_html(text=request.path),
        )
        job.start_crawl(job.site, scope="host", deny="/secret/").wait()
        yield job


def test_counts_match_the_requests_served(finished_job):
    status = finished_job.run_json_command("status")
    assert [status[name] for name in ("waiting", "running", "done", "error")] == [0, 0, 17, 1]
    assert (status["state"], status["limit"]) == ("finished", None)
    assert status["requests"] == sum(status["statuses"].values()) == len(finished_job.site.requests)
    assert status["statuses"]["302"] == 3
    assert status["pages"] == {"stored": 10, "alias": 1}
    assert status["corpus"]["records"] == 10
    assert status["errors"] == {"HTTP 404": 1}
    assert status["error_examples"] == {"HTTP 404": finished_job.site.url("/gone")}
    assert status["refused_examples"]["path_depth"] == finished_job.site.url(DEEP_PATH)
    assert [(worker["state"], worker["ended"]) for worker in status["workers"]] == [
        ("ended", "finished")
    ]
    assert "0 waiting, 0 running, 17 done, 1 error" in finished_job.run_command("status")


def test_json_keys_are_the_documented_and_released_ones(finished_job):
    status = finished_job.run_json_command("status")
    explanation = finished_job.run_json_command("status", finished_job.site.url())
    records = [status, status["workers"][0], status["corpus"], explanation, explanation["host"]]
    assert [" ".join(record) for record in records] == [
        "waiting running done error state limit summary time pages_per_second fetched requests"
        " bytes host_count pages depths statuses refused refused_examples errors error_examples"
        " seconds findings hosts workers orders bloom corpus index freshness",
        "name pid pid_space started time limit cpu requests concurrency hosts delay disk_free"
        " disk_reserve hot_spots throttled orders ended trouble state",
        "folder records exact bytes disk_free",
        "url summary id alias_of removed queue reason rule depth tries next_visit chain"
        " chain_is_whole host redirect",
        "name urls waiting errors delay rest condition why patterns ignored_parameters",
    ]


def test_history_covers_the_whole_job(finished_job):
    report = finished_job.read_report()
    assert (report.history[0].done, report.history[-1].done) == (0, report.done)


@pytest.mark.parametrize(
    ("path", "queue", "rule"),
    [
        ("/private", "done", "robots"),
        ("/quiet", "done", "noindex"),
        ("/data", "done", "content_type"),
        ("/away", "done", "scope"),
        ("/gone", "error", None),
        ("/file.pdf", None, "document"),
        ("/file.zip", None, "suffix"),
        ("/secret/1", None, "deny"),
        (DEEP_PATH, None, "path_depth"),
        ("/private/unseen", None, "robots"),
        ("/unfollowed", None, "nofollow"),
        ("/member?do=logout", None, "action"),
        ("/member?a1", None, "action"),
        ("/unlinked", None, None),
    ],
)
def test_explanation_of_a_missing_url_has_its_queue_and_rule(finished_job, path, queue, rule):
    explanation = finished_job.explain_url(finished_job.site.url(path))
    assert (explanation.id, explanation.queue, explanation.rule) == (None, queue, rule)
    assert (f"the rule {rule}: " in explanation.summary) == bool(rule)


def test_explanation_of_a_stored_url_has_its_id_and_link_chain(finished_job):
    url = finished_job.site.url
    pages = finished_job.project.read_pages()
    explanation = finished_job.explain_url(url("/b?utm_source=x#top").removeprefix("http://"))
    assert (explanation.url, explanation.id, explanation.alias_of) == (
        url("/b"),
        pages[url("/b")].id,
        None,
    )
    assert (explanation.link_chain, explanation.is_chain_complete) == (
        [url(), url("/a"), url("/b")],
        True,
    )
    alias = finished_job.explain_url(url("/copy"))
    assert (alias.id, alias.alias_of) == (pages[url("/a")].id, url("/a"))
    assert finished_job.explain_url(finished_job.other_site.url()).rule == "scope"


def test_redirects_are_followed_to_the_document(finished_job):
    url = finished_job.site.url
    explanation = finished_job.run_json_command("status", url("/moved"))
    assert explanation["redirect"]["url"] == url("/again")
    assert (
        explanation["redirect"]["redirect"]["id"] == finished_job.project.read_pages()[url("/c")].id
    )
    assert "It is in the corpus as document" in finished_job.run_command("status", url("/moved"))


@pytest.mark.parametrize(
    "user_input", ["", "two arguments", "ftp://a.test/", "http://[", "x" * 70_000]
)
def test_invalid_url_is_rejected(finished_job, user_input):
    with pytest.raises(InvalidInputError):
        finished_job.explain_url(user_input)


def test_metrics_match_the_report(finished_job):
    client = finished_job.start_server()
    report = finished_job.read_report()
    families = text_string_to_metric_families(client.get("/metrics").text)
    values = {
        (sample.name.removeprefix("searchengine_"), *sample.labels.values()): sample.value
        for family in families
        for sample in family.samples
    }
    assert values["readable",] == values["state", "finished"] == values["errors", "HTTP 404"] == 1
    assert {queue: values["urls", queue] for queue in report.queues} == report.queues
    assert values["requests_total",] == len(finished_job.site.requests)
    assert values["refused_total", "robots"] == 1
    assert client.get("/metrics", Accept="application/openmetrics-text").text.endswith("# EOF\n")


def test_a_killed_job_is_not_shown_as_running(job, web):
    site = web.start_site({"/": make_html("/stuck", "/later"), "/stuck": hang_until_disconnect})
    run = job.start_crawl(site)
    wait_for_requests(site, 3)
    job.wait_for_report(lambda report: report.state == "running")
    run.process.kill()
    run.wait(None)
    report = job.read_report()
    assert (report.state, report.pages_per_second, report.workers[0].state) == ("killed", 0, "lost")
    assert f"{report.running} left running" in report.summary
    assert job.explain_url(site.url()).host.wait_reason == "no crawl is running"
    assert "when the crawl was killed" in job.explain_url(site.url("/stuck")).summary


def test_without_a_jobdir_the_unfinished_job_is_shown_and_then_the_corpus(project, web):
    def read_status(*arguments):
        return json.loads(project.start("status", *arguments, "--json").wait().output)

    assert "there is no corpus" in project.start("status").wait(2).output
    site = web.start_site(default=serve_endless_chain)
    run = project.start_crawl(site, JOBDIR=None, DOWNLOAD_DELAY=0.05)
    wait_for_requests(site, 3)
    run.process.send_signal(signal.SIGINT)
    run.wait(None)
    assert [read_status()[key] for key in ("state", "waiting")] == ["stopped", 1]
    [job_directory] = project.data_directory.glob("unfinished-jobs/*")
    site.default = make_html(text="the end")
    project.crawl(site, JOBDIR=job_directory)
    final_status = read_status()
    assert final_status["state"] == "none"
    assert [final_status[queue] for queue in ("waiting", "running", "done", "error")] == [
        0,
        0,
        0,
        0,
    ]
    assert final_status["corpus"]["records"] == len(project.read_records())
    assert read_status(site.url())["id"] == 1
    assert "no unfinished job" in project.start("pause").wait(2).output


def test_summary_of_a_failed_crawl_has_its_error(project, web):
    site = web.start_site()
    site.stop()
    project.crawl(site, expected_status=1)
    assert "no seed can be reached" in Job(project).read_report().summary


def test_record_count_of_a_large_corpus_is_estimated(tmp_path, monkeypatch):
    Engine(tmp_path).store_pages({f"page-{index}": make_html(text=index) for index in range(500)})
    assert str(corpus.measure_corpus(tmp_path)).startswith("500 records")
    monkeypatch.setattr(corpus, "_MAX_EXACT_COUNT", 100)
    size = corpus.measure_corpus(tmp_path)
    assert (size.is_exact, size.record_count) == (False, pytest.approx(500, rel=0.05))


@pytest.mark.parametrize("job", ["redis"], indirect=True)
def test_killed_worker_is_reported_as_lost_while_another_runs(job, web):
    site = web.start_site(default=serve_endless_chain)
    runs = [job.start_crawl(site, DOWNLOAD_DELAY=0.1, REDIS_FORGET_DONE=1) for _ in range(2)]
    wait_for_requests(site, 4)
    job.wait_for_report(
        lambda report: (
            len(report.workers) == 2
            and min(worker.time for worker in report.workers)
            > max(worker.start_time for worker in report.workers)
        )
    )
    assert job.run_command("pause").endswith("until you run resume.\n")
    assert [worker.limit for worker in job.read_report().workers] == ["paused", "paused"]
    runs[0].process.kill()
    runs[0].wait(None)
    report = job.read_report()
    assert (report.state, [finding.kind for finding in report.findings]) == ("paused", ["lost"])
    assert job.explain_url(site.url("/1")).id


def test_explanation_of_an_alias_names_its_missing_shard(tmp_path):
    html = "<p>the same</p>"
    with closing(CorpusWriter(tmp_path, job="one", reserve_ids=lambda *_: 100)) as writer:
        writer.write_pages([corpora.build_write(1, html)])
        corpora.write_pages(tmp_path, corpora.build_write(2, html), first_id=200)
    shutil.rmtree(tmp_path / "shard-000")
    explanation = explain_url(None, tmp_path, "http://a.test/2")
    assert (
        explanation.id is None
        and "alias of document 100, whose shard is not here" in explanation.summary
    )


def test_finished_job_is_shown_as_stopped_after_a_retry(job, web):
    job.start_crawl(web.start_site({"/": make_html("/gone"), "/gone": Response("", 404)})).wait()
    job.run_command("retry")
    report = job.read_report()
    assert report.state == "stopped"
    assert re.match(r"The crawl finished .* ago\. To resume with 1 URL,", report.summary)


def test_every_documented_rule_has_a_description():
    table = (ROOT / "docs/crawling.md").read_text().split("| Rule |")[1].split("\n\n")[0]
    rules = re.findall(r"`(\w+)`", "".join(re.findall(r"^\|[^|]*", table, re.MULTILINE)))
    assert set(rules) == {*formatting.RULE_DESCRIPTIONS, *formatting.TRAP_RULE_DESCRIPTIONS}
