"""The fixtures that all test packages share, and the distribution of tests over workers."""

from contextlib import closing

import pytest

from tests.fork_client import ForkClient
from tests.project import Project, build_environment
from tests.search.conftest import Engine
from tests.web import Web


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Order and group the tests for ``--dist loadgroup``.

    Files whose tests use servers or commands go first, so that the short tests fill the end of the
    run. The tests that share a module-scoped fixture stay on one worker, which sets it up once.
    """
    slow_paths = {item.path for item in items if {"web", "project"} & set(item.fixturenames)}
    items.sort(key=lambda item: item.path not in slow_paths)
    for item in items:
        fixture_stacks = item._fixtureinfo.name2fixturedefs.values()
        if any(stack[-1].scope == "module" for stack in fixture_stacks):
            item.add_marker(pytest.mark.xdist_group(item.module.__name__))


@pytest.fixture(scope="session", autouse=True)
def fork_client():
    Project.fork_client = ForkClient(build_environment())
    yield Project.fork_client
    Project.fork_client.close()


@pytest.fixture
def web():
    with closing(Web()) as web:
        yield web


@pytest.fixture
def project(tmp_path):
    with closing(Project(tmp_path)) as project:
        yield project


@pytest.fixture(scope="module")
def module_web():
    with closing(Web()) as web:
        yield web


@pytest.fixture(scope="module")
def create_module_project(tmp_path_factory):
    """A factory of projects for module-scoped fixtures, whose tests share one crawl."""
    projects = []

    def create_project():
        projects.append(Project(tmp_path_factory.mktemp("project")))
        return projects[-1]

    yield create_project
    for project in projects:
        project.close()


@pytest.fixture
def engine(tmp_path):
    engine = Engine(tmp_path / "data")
    yield engine
    engine.searcher.close()
