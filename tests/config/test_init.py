"""The rules and settings that `init` writes, and the warnings about intranet hosts."""

import signal
import tomllib

import pytest

from searchengine.frontier.job_config import JobConfig
from searchengine.urls.patterns import build_allow_patterns
from tests.project import wait_until
from tests.web import generate_text, make_html, make_redirect


@pytest.mark.parametrize(
    ("seeds", "allowed", "rejected"),
    [
        (
            ["a.test/docs/"],
            ["a.test/docs", "www.a.test:8443/docs/1", "added-later.test/1"],
            ["a.test/", "a.test/docs-old/", "a.test/hr/?to=/docs/", "blog.a.test/docs/"],
        ),
        (["www.a.test/docs"], ["a.test/docs/1", "a.test/docs?page=2"], ["www.a.test/hr/pay"]),
        (["a.test/c++/it's/intro.html?x=/y/"], ["a.test/c++/it's/2"], ["a.test/c++/other"]),
        (["a.test/wiki/Main_Page"], ["a.test/wiki/Other"], ["a.test/w/index.php"]),
        (["[::1]:8000/docs/"], ["[::1]:8000/docs/1"], ["[::1]:8000/hr/"]),
        (
            ["a.test/docs/", "a.test/news/", "blog.a.test/", "b.test/"],
            ["a.test/news/1", "blog.a.test/1", "shop.b.test/1"],
            ["a.test/hr/pay"],
        ),
    ],
)
def test_allow_patterns_confine_a_seed_to_its_directory(seeds, allowed, rejected):
    rules = JobConfig(
        allow=build_allow_patterns([f"http://{seed}" for seed in seeds])
    ).build_link_rules()
    rejection_rules = {url: rules.check_url(f"https://{url}") for url in allowed + rejected}
    assert rejection_rules == dict.fromkeys(allowed) | dict.fromkeys(rejected, "allow")


@pytest.mark.parametrize("paths", [["/"], ["/index.php?p=1"], ["/blog/feed/"], ["/docs/", "/"]])
def test_a_seed_for_a_whole_site_needs_no_pattern(paths):
    assert build_allow_patterns([f"http://a.test{path}" for path in paths]) == []


def test_intranet_directory_is_crawled_once_its_network_is_allowed(web, project):
    paths = ("/docs/1", "/hr/pay")
    site = web.start_site(
        {"/docs/": make_html(*paths)}
        | {path: make_html(text=generate_text(path)) for path in paths}
    )
    dns = web.start_dns({"wiki.corp.test": site.address})
    options = {"DNS_SERVERS": dns.address, "DOWNLOAD_DELAY": 0, "RENDER": "never"}
    seed = site.url("/docs/", host="wiki.corp.test")
    setting = f'ALLOWED_NETWORKS = ["{site.address}"]'

    output = project.start("init", seed, "http://typo.corp.test/docs/", **options).wait().output
    assert f"wiki.corp.test is at {site.address}" in output and setting in output
    assert "typo.corp.test does not resolve" in output
    path = project.directory / "searchengine.toml"
    settings = tomllib.loads(path.read_text())["settings"]
    assert settings["KEEP_VERSIONS_SECONDS"] == 86400 and "ALLOWED_NETWORKS" not in settings

    crawl = project.start("crawl", "portal", continuous=1, **options)
    wait_until(lambda: setting in crawl.output and "does not resolve" in crawl.output)
    wait_until(lambda: f"The seed {seed} gave no page: private address" in crawl.output)
    crawl.process.send_signal(signal.SIGINT)
    crawl.wait(None)
    assert not site.requests

    path.write_text(path.read_text().replace(f"# {setting}", setting))
    crawl = project.start("crawl", "portal", **options)
    wait_until(lambda: project.read_counters().get("pages/stored") == 2)
    assert setting not in crawl.output and "/hr/pay" not in site.paths
    assert project.read_pages().keys() == {seed, seed + "1"}


def test_a_continuous_crawl_reports_a_failed_seed_beside_a_working_one(web, project):
    site = web.start_site({"/": make_html(text="home"), "/old": make_redirect("/missing", 301)})
    crawl = project.start_crawl(site, site.url("/old"), continuous=1)
    wait_until(lambda: f"The seed {site.url('/old')} gave no page: HTTP 404" in crawl.output)
    assert crawl.output.count("gave no page") == 1
