"""Reading searchengine.toml, and detecting mistyped names."""

import json
import re
from contextlib import nullcontext

import pytest
from scrapy.settings import Settings, default_settings

from searchengine.config import names, project
from searchengine.config.arguments import check_arguments, read_job_overrides
from searchengine.config.loader import load_http_options
from searchengine.config.project import configure_settings
from searchengine.config.search import reset_deleted_index_settings
from searchengine.errors import InvalidInputError
from searchengine.frontier.job_config import JobConfig
from searchengine.spiders.portal import PortalSpider
from tests.crawl.test_scrapy_compatibility import run_scrapy, start_chain_site
from tests.fork_client import ROOT


def test_every_command_reads_the_file_and_the_command_line_wins(web, project):
    site = start_chain_site(web)
    (project.directory / "searchengine.toml").write_text(f"""
[crawl]
seeds = ["{site.url()}"]
deny = ["", '(?i)/(Y)\\1', '(?i)(/)(X)']

[settings]
DATA_DIR = "corpus"
JOBDIR = "job"
DOWNLOAD_DELAY = 0
DEPTH_LIMIT = 1
LOG_FILE = "crawl.log"
DOWNLOADER_MIDDLEWARES."searchengine.middlewares.robots.RobotsMiddleware" = false
""")
    project.start("crawl", "portal").wait()
    assert [request.path for request in site.requests] == ["/", "/1"]
    assert "Finished" in (project.directory / "crawl.log").read_text()
    assert json.loads(project.start("status", "--json").wait().output)["done"] == 2
    assert "index: 2 " in project.start("index").wait().output
    assert project.start("settings", "--get", "JOBDIR").wait().output == "job\n"
    assert not project.data_directory.exists()

    site.requests.clear()
    (project.directory / "scrapy.cfg").write_text((ROOT / "scrapy.cfg").read_text())
    run_scrapy(
        project, "crawl", "portal", "-a", "deny=/3", "-s", "DEPTH_LIMIT=5", "-s", "JOBDIR=two"
    )
    assert site.paths == ["/", "/1", "/x", "/2"]
    assert "Records: 4." in run_scrapy(project, "verify")


def test_the_example_in_the_docs_is_read(tmp_path, monkeypatch):
    (example,) = re.findall(r"```toml\n(.*?)```", (ROOT / "docs/settings.md").read_text(), re.S)
    (tmp_path / "searchengine.toml").write_text(example, encoding="utf-8-sig", newline="\r\n")
    monkeypatch.chdir(tmp_path)
    file = project.read_project_file()
    assert (file.crawl["scope"], file.settings["JOBDIR"]) == ("domain", "state")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"[crawl]\nsedes = 'a.test'", "no argument 'sedes'; did you mean seeds?"),
        (b"[crawl]\nDEPTH_LIMIT = 1", "did you mean the setting DEPTH_LIMIT?"),
        (b"[settings]\nDATA_DRI = 'x'", "no setting DATA_DRI; did you mean DATA_DIR?"),
        (b"[settings]\njobdir = 'x'", "did you mean JOBDIR?"),
        (b"[settings]\nscope = 'host'", "it is an argument of the spider"),
        (b"[setings]", "no table [setings]; did you mean [settings]?"),
        (b"seeds = 'a.test'", "seeds must be in the table [crawl]"),
        (b"[settings]\nDATA_DIR = data", "line 2, column 12); a string needs quotes"),
        ("[crawl]\nscope = “host”".encode(), "that is a LEFT DOUBLE QUOTATION MARK"),
        ("[crawl]\nscope =\xa0'host'".encode(), "that is a NO-BREAK SPACE"),
        (b'[crawl]\ndeny = "\\?page="', "a backslash in single quotes"),
        (b'[settings]\nDATA_DIR = "C:\\Users"', "a backslash in single quotes"),
        (b"[settings]\nITEM_PIPELINES = ['a.B']", "ITEM_PIPELINES must be a table"),
        (b"[settings]\nCLOSESPIDER_PAGECOUNT = 'ten'", "'ten' is not a number"),
        (b"[settings]\nHTTPCACHE_ENABLED = 'yes'", "'yes' is not 0, 1"),
        (b"[settings]\nLOG_LEVEL = 'loud'", "'loud' is not one of"),
        (b"```toml\n[crawl]\n```", "delete the lines of the Markdown code fence"),
        ("# 注释".encode("gbk"), "save it as UTF-8"),
        ("[crawl]".encode("utf-16"), "save it as UTF-8"),
        (b"#" * 2_000_000, "over 1 MiB"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_invalid_file_is_rejected_with_its_cause(tmp_path, monkeypatch, text, message):
    (tmp_path / "searchengine.toml").write_bytes(text)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InvalidInputError, match=rf"^searchengine\.toml.*{re.escape(message)}"):
        project.read_project_file()


def test_arguments_are_normalized_and_an_invisible_header_character_is_named():
    spider = PortalSpider(scope=" Domain", deny=["/人事/"])
    spider.settings = Settings({"USER_AGENT": "my\xa0bot"})
    configure_settings(spider.settings)
    job_config = JobConfig(**read_job_overrides(spider))
    assert job_config.scope == "domain"
    assert job_config.build_link_rules().check_url("http://a.test/%E4%BA%BA%E4%BA%8B/1") == "deny"
    with pytest.raises(InvalidInputError, match="'User-Agent' holds a NO-BREAK SPACE"):
        load_http_options(spider.settings)


def test_an_index_setting_lasts_while_the_file_sets_it(tmp_path, monkeypatch):
    def load_value(line, **overrides):
        (tmp_path / "searchengine.toml").write_text(f"[settings]\n{line}")
        settings = Settings(overrides, "cmdline")
        configure_settings(settings)
        reset_deleted_index_settings(settings)
        return settings["INDEX_SUMMARY_ONLY"]

    monkeypatch.chdir(tmp_path)
    assert load_value("INDEX_SUMMARY_ONLY = true") is True
    assert load_value("") is False
    assert load_value("", INDEX_SUMMARY_ONLY=True) is True
    # None leaves the value that the index remembers.
    assert load_value("") is None


def test_every_entry_point_rejects_a_mistyped_setting_in_one_line(web, project):
    site = web.start_site()
    advice = "there is no setting DEPTH_LIMT; did you mean DEPTH_LIMIT?"
    crawl = ("crawl", "portal", "-a", f"seeds={site.url()}")
    for arguments, status in ((crawl, 1), (("fetch", site.url()), 2), (("index",), 2)):
        assert project.start(*arguments, DEPTH_LIMT=1).wait(status).output == f"error: {advice}\n"
    (project.directory / "searchengine.toml").write_text("[settings]\nDEPTH_LIMT = 1")
    (project.directory / "scrapy.cfg").write_text((ROOT / "scrapy.cfg").read_text())
    for output in (
        run_scrapy(project, *crawl, expected_status=1),
        project.start("list").wait(2).output,
    ):
        assert output.endswith(advice + "\n") and output.count("\n") == 1
    assert not site.requests and not project.data_directory.exists()


@pytest.mark.parametrize(
    ("name", "priority", "suggestion"),
    [
        ("HOST_BUDGETS", "cmdline", "HOST_BUDGET"),
        ("CLOSESPIDER_PAGE_COUNT", "cmdline", "CLOSESPIDER_PAGECOUNT"),
        ("JOB_DIR", "cmdline", "JOBDIR"),
        ("CRAWL_ODER", "project", "CRAWL_ORDER"),
        ("DOWNLOAD_DELY", "spider", "DOWNLOAD_DELAY"),
        *((name, "project", None) for name in ("USER_AGENTS", "MY_DATA_DIR", "LOG_DIR")),
        *((name, "cmdline", None) for name in ("PLAYWRIGHT_BROWSER_TYPE", "REDIS_HOST", "DB_URL")),
    ],
)
def test_setting_name_that_resembles_a_known_one_is_rejected(name, priority, suggestion):
    settings = Settings({name: 1}, priority)
    with (
        pytest.raises(InvalidInputError, match=f"mean {suggestion}\\?")
        if suggestion
        else nullcontext()
    ):
        names.check_setting_names(settings)


def test_mistyped_component_path_is_rejected():
    table = {"searchengine.middlewares.retry.RetryMiddlewares": None}
    with pytest.raises(
        InvalidInputError, match=r"mean searchengine.middlewares.retry.RetryMiddleware\?"
    ):
        names.check_setting_names(Settings({"DOWNLOADER_MIDDLEWARES": table}))


class CustomSpider:
    def parse(self):
        return self.topic


def test_subclass_accepts_any_argument_but_a_mistyped_one():
    check_arguments(["topic", "anything", "seeds", "_job"], [CustomSpider])
    with pytest.raises(InvalidInputError, match="did you mean seeds"):
        check_arguments(["seed"], [CustomSpider])


# The settings that Scrapy's own components read, as in any Scrapy project.
READ_BY_SCRAPY = re.compile(
    r"(ADDONS|AWS|AUTOTHROTTLE|BOT_NAME|CLOSESPIDER|COMMANDS|CONCURRENT_ITEMS|COOKIES|CRAWLSPIDER"
    r"|DEFAULT_(DROP)?ITEM|EDITOR|EVENT_LOOP|FEED|FILES|FORCE|GCS|HTTPCACHE|HTTPERROR|HTTPPROXY"
    r"|IMAGES|ITEM_PROC|LOG|MAIL|MEDIA|MEM|NEWSPIDER|PERIODIC|REACTOR|REDIRECT_(ENABLED|PRIORITY)"
    r"|REFER|REMOTE|SPIDER_(CONTRACTS|LOADER|MODULES)|STATS|STICKY|TELNET|TEMPLATES|UPLOAD|WARN"
    r"|TWISTED_REACTOR_ENABLED|REQUEST_FINGERPRINTER|DOWNLOAD_HANDLERS_BY|.*_BASE).*"
)


def test_each_scrapy_setting_is_either_read_or_rejected():
    source = "".join(path.read_text() for path in (ROOT / "searchengine").rglob("*.py"))
    read_names = {*re.findall(r'"([A-Z_]+)"', source), *names.PROJECT_SETTINGS}
    rejected_names = {*names.UNSUPPORTED_SETTINGS, *names.HANDLER_UNSUPPORTED_SETTINGS}
    scrapy_names = set(filter(str.isupper, vars(default_settings)))
    assert not {
        name
        for name in scrapy_names - read_names - rejected_names
        if not READ_BY_SCRAPY.fullmatch(name)
    }
    reference = (ROOT / "docs/extending.md").read_text()
    assert not {name for name in rejected_names if f"`{name}`" not in reference}
