"""The bottleneck that a worker reports, and the job's history."""

import math
from itertools import pairwise

import pytest
from scrapy.settings import Settings

from searchengine.config.location import format_job_options
from searchengine.console.dashboard.routes import build_plots
from searchengine.extensions.monitor import LinkSampler
from searchengine.status import history
from searchengine.status.history import Sample
from tests.project import wait_until
from tests.status.conftest import Job, serve_endless_chain, wait_for_requests
from tests.web import hang_until_disconnect, make_html

PIPELINES = """
import asyncio, time

class CpuBoundPipeline:
    def process_item(self, item):
        deadline = time.thread_time() + 0.05
        while time.thread_time() < deadline:
            pass
        return item

class BlockedPipeline:
    async def process_item(self, item):
        await asyncio.sleep(100)
"""


def serve_many_links(request):
    return make_html(
        *(f"{request.path.rstrip('/')}/p{index}" for index in range(50)), text=request.path
    )


@pytest.mark.parametrize(
    ("limit", "route", "settings"),
    [
        ("concurrency", hang_until_disconnect, {"CONCURRENT_REQUESTS": 1}),
        ("cpu", serve_many_links, {"ITEM_PIPELINES": '{"slow.CpuBoundPipeline": 1}'}),
        (
            "disk",
            serve_many_links,
            {"ITEM_PIPELINES": '{"slow.BlockedPipeline": 1}', "RESPONSE_MAX_ACTIVE_SIZE": 100},
        ),
    ],
)
def test_report_names_the_bottleneck(project, web, limit, route, settings):
    (project.directory / "slow.py").write_text(PIPELINES)
    job = Job(project)
    sites = [web.start_site(default=route) for _ in range(2)]
    job.start_crawl(*sites, **settings)
    wait_until(lambda: sites[0].requests or sites[1].requests)
    assert limit in job.wait_for_report(lambda report: report.limit == limit).summary.lower()


def test_slow_dns_is_reported_as_the_bottleneck_and_timed(project, web):
    job = Job(project)
    site = web.start_site(default=serve_endless_chain)
    dns = web.start_dns({"*.slow.test": None})
    slow_urls = [f"http://h{index}.slow.test:{site.port}/" for index in range(5)]
    job.start_crawl(site, *slow_urls, DNS_SERVERS=dns.address, DNS_TIMEOUT=3, DOWNLOAD_DELAY=0.1)
    wait_for_requests(site, 1)
    job.wait_for_report(lambda report: report.limit == "dns")
    job.wait_for_report(lambda report: report.phase_seconds["dns"] >= 5)


def test_a_month_of_history_is_bounded_and_covers_the_month(monkeypatch):
    monkeypatch.setattr(history, "MAX_SAMPLES", 100)
    month_seconds = 30 * 86400
    samples = []
    for timestamp in (*range(0, month_seconds, 600), *range(month_seconds, month_seconds + 600, 2)):
        samples = history.append_sample(samples, Sample(timestamp, 5 * timestamp, 0, 0, 0, 0))
    gaps = [after.time - before.time for before, after in pairwise(samples)]
    assert (len(samples), samples[0].time) == (100, 0)
    assert max(gaps) < month_seconds / 4 and gaps[-1] == 2
    assert history.compute_recent_rate(samples) == 5
    plot = build_plots(samples, math.inf)["rate"]
    assert (plot.y_max, {point.split(",")[1] for point in plot.points.split()}) == (5, {"0.0"})
    assert 600 <= build_plots(samples, 600)["done"].duration_seconds < 3600


def test_history_stays_sorted_when_the_clock_moves_backward():
    samples = [Sample(timestamp, 0, 0, 0, 0, 0) for timestamp in (10, 20, 30)]
    assert [
        sample.time for sample in history.append_sample(samples, Sample(20, 0, 0, 0, 0, 0))
    ] == [10, 20]


@pytest.mark.parametrize("count", [0, 1, 2])
def test_a_short_history_can_be_plotted(count):
    samples = [Sample(index / 100, index, 0, 0, 0, 0) for index in range(count)]
    assert {bool(plot.points) for plot in build_plots(samples, 600).values()} == {count == 2}


def test_dominant_prefix_covers_most_new_links_of_a_host():
    sampler = LinkSampler()
    sampler.add_urls(
        f"http://a.test/{path}{index}"
        for path in ("list?page=", "list?q=", "")
        for index in range(99)
    )
    sampler.add_urls(
        f"http://b.test/{path}{index}" for path in ("x/", "y/", "") for index in range(99)
    )
    for batch in range(10):
        sampler.add_urls(f"http://h{batch}-{index}.test/x/y" for index in range(400))
    assert sampler.get_dominant_prefixes() == {"a.test": "http://a.test/list?"}


@pytest.mark.parametrize(
    ("settings", "options"),
    [
        ({}, ""),
        ({"JOBDIR": "my job", "DATA_DIR": "d"}, "-s JOBDIR='my job'"),
        ({"REDIS_URL": "redis://h", "REDIS_CRAWL": "c"}, "-s REDIS_URL=redis://h -s REDIS_CRAWL=c"),
        ({"REDIS_URL": "redis://:secret@h"}, '-s REDIS_URL="$REDIS_URL"'),
        ({"REDIS_URL": "unix:///r?password=secret"}, '-s REDIS_URL="$REDIS_URL"'),
    ],
)
def test_suggested_commands_name_the_job_but_no_password(settings, options):
    assert format_job_options(Settings(settings, "cmdline")) == options
