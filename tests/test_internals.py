"""The project's assumptions about private parts of its libraries, and about its own imports."""

import ast
import inspect
import re
from graphlib import TopologicalSorter
from hashlib import sha256

import grimp
import pytest
from scrapy.core import engine
from scrapy.core.downloader.handlers import DownloadHandlers
from scrapy.core.scraper import Scraper
from scrapy.utils.reactor import CallLaterOnce

from searchengine.reasons import Reason
from tests.project import ROOT

PACKAGE_DIRECTORY = ROOT / "searchengine"
SCRAPY_FREE_PACKAGES = {
    "archive",
    "console",
    "crawl",
    "export",
    "extract",
    "fetch",
    "frontier",
    "search",
    "status",
    "store",
    "system",
    "urls",
}


@pytest.fixture(scope="module")
def import_graph():
    return grimp.build_graph(
        "searchengine",
        include_external_packages=True,
        exclude_type_checking_imports=True,
        cache_dir=None,
    )


def test_engine_can_be_woken_before_the_scheduler_opens():
    source = inspect.getsource(engine.ExecutionEngine.open_spider_async)
    assert "nextcall = CallLaterOnce(self._start_scheduled_requests)" in source
    assert source.index("self._slot = _Slot(") < source.index("scheduler.open(")
    assert callable(CallLaterOnce.schedule)


def test_engine_methods_that_the_runner_replaces_are_unchanged():
    """If this fails, read the change in Scrapy, and apply it to engine/internals or the runner."""
    methods = (
        engine.ExecutionEngine._start_scheduled_requests,
        engine.ExecutionEngine._start_scheduled_request,
        engine.ExecutionEngine._download,
        engine.ExecutionEngine._handle_downloader_output,
        Scraper._scrape,
        Scraper._handle_spider_error,
        DownloadHandlers.download_request_async,
    )
    source = "".join(map(inspect.getsource, methods))
    assert sha256(source.encode()).hexdigest()[:12] == "c3dc9b5d1bf8"


def test_lower_packages_do_not_import_scrapy(import_graph):
    assert all((PACKAGE_DIRECTORY / name).is_dir() for name in SCRAPY_FREE_PACKAGES)
    importers = import_graph.find_modules_that_directly_import("scrapy")
    importing_packages = {module.split(".")[1] for module in importers}
    assert {"engine", "middlewares"} <= importing_packages
    assert not importing_packages & SCRAPY_FREE_PACKAGES


def test_module_imports_have_no_cycle(import_graph):
    dependencies = {
        module: import_graph.find_modules_directly_imported_by(module)
        for module in import_graph.modules
    }
    order = list(TopologicalSorter(dependencies).static_order())
    assert order.index("searchengine.frontier.worker.frontier") < order.index(
        "searchengine.extensions.session"
    )


def is_private(name):
    """A named tuple's methods, such as ``_replace``, are public."""
    return name.startswith("_") and not name.startswith("__") and name not in dir(Reason)


def uses_foreign_private_name(tree):
    own_names = {getattr(node, "name", "") for node in ast.walk(tree)}
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and is_private(node.attr) and node.attr not in own_names:
            if getattr(node.value, "id", "") not in ("self", "cls", "os"):
                return True
        elif isinstance(node, ast.ImportFrom):
            names = [*node.module.split("."), *(alias.name for alias in node.names)]
            if any(map(is_private, names)) or "pydispatch" in names:
                return True
    return False


def test_only_engine_internals_use_private_names_of_other_modules():
    paths = {
        str(path.relative_to(PACKAGE_DIRECTORY))
        for path in PACKAGE_DIRECTORY.rglob("*.py")
        if uses_foreign_private_name(ast.parse(path.read_text()))
    }
    assert paths == {"engine/internals/__init__.py"}


@pytest.mark.parametrize(
    ("patch", "expected_message"),
    [
        ("del scrapy.core.scraper.Scraper._handle_spider_error", "scraper._handle_spider_error"),
        ("del scrapy.downloadermiddlewares.cookies._split_domain", "has no _split_domain"),
    ],
)
def test_missing_private_name_stops_the_crawl_at_its_start(web, project, patch, expected_message):
    preamble = f"import scrapy.core.scraper, scrapy.downloadermiddlewares.cookies; {patch}"
    site = web.start_site()
    run = project.crawl(site, preamble=preamble, expected_status=1, COOKIES_ENABLED=True)
    (line,) = run.output.splitlines()
    assert expected_message in line and "which searchengine needs" in line
    assert not site.requests


def test_architecture_page_names_only_existing_files():
    architecture = (ROOT / "docs/architecture.md").read_text()
    steps = architecture.split("## One URL")[1].split("\n## ")[0]
    step_files = re.findall(r"^\| \d+ \| `([\w/]+\.py)`", steps, re.MULTILINE)
    assert 10 < len(step_files) == len(set(step_files))
    named_files = re.findall(r"`([\w/]+\.py)`", architecture)
    assert [
        name
        for name in named_files
        if not ((PACKAGE_DIRECTORY / name).exists() or (ROOT / name).exists())
    ] == []
