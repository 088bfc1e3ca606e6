"""Budgets in a continuous crawl."""

import json
import signal
import time
from contextlib import closing

from searchengine import defaults
from searchengine.frontier.contract import ChangeBatch, Entry
from searchengine.frontier.job_config import JobConfig
from searchengine.frontier.sqlite.backend import SqliteBackend
from tests.project import wait_until
from tests.web import generate_text, make_html


def test_default_budgets_do_not_end_a_continuous_crawls_discovery(tmp_path):
    counters = {
        "host a.test": defaults.HOST_BUDGET,
        "domain a.test": defaults.DOMAIN_BUDGET,
        "hosts b.test": defaults.SUBDOMAIN_BUDGET,
    }
    entries = [Entry(1, f"http://{host}/new", host) for host in ("a.test", "new.b.test")]
    with closing(SqliteBackend(tmp_path)) as backend:
        backend.add_changes(ChangeBatch(keyed_counters=counters))

        def list_rejection_rules(*, age_days, **fields):
            admission = JobConfig(
                start_time=time.time() - age_days * 86400, **fields
            ).build_admission_policy()
            return [admission.find_rejection_rule(backend, entry) for entry in entries]

        assert list_rejection_rules(age_days=2) == ["host_budget", "subdomains"]
        assert list_rejection_rules(age_days=0, continuous=True) == [None, "subdomains"]
        assert list_rejection_rules(age_days=1.1, continuous=True) == [None, None]
        budgets = {"host_budget": 5, "subdomain_budget": 5}
        rules = list_rejection_rules(age_days=900, continuous=True, budgets=budgets)
        assert rules == ["host_budget", "subdomains"]


def test_exhausted_budget_is_reported_and_raising_it_fetches_the_remaining_urls(web, project):
    site = web.start_site({"/": make_html(*(f"/{number}" for number in range(9)))})
    site.default = lambda request: make_html(text=generate_text(request.path))

    def read_status():
        return json.loads(project.start("status", "--json", JOBDIR="state").wait().output)

    crawl = project.start_crawl(site, continuous=1, HOST_BUDGET=4)
    wait_until(lambda: f"{site.address}: HOST_BUDGET is reached" in crawl.output)
    wait_until(lambda: project.read_counters()["done"] == 4)
    status = read_status()
    findings = [(finding["kind"], finding["subject"]) for finding in status["findings"]]
    assert ("budget reached", site.address) in findings and "up to date" not in status["summary"]
    crawl.process.send_signal(signal.SIGINT)
    assert crawl.wait(None).output.count("HOST_BUDGET is reached") == 1

    project.crawl(site, continuous=0, HOST_BUDGET=50)
    assert len(project.read_pages()) == 10 and not read_status()["findings"]
