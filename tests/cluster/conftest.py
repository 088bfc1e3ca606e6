"""Fixtures and generated sites for the tests of a shared crawl."""

from contextlib import closing

import pytest

from searchengine.frontier.redis.backend import RedisBackend, RedisOptions
from searchengine.frontier.redis.connection import RedisConnection
from searchengine.frontier.redis.view import RedisView
from tests.project import wait_until
from tests.redis_server import SERVERS, RedisServer
from tests.web import make_html

on_redis_and_kvrocks = pytest.mark.parametrize("redis", SERVERS, indirect=True)


@pytest.fixture
def redis(request, tmp_path):
    with getattr(request, "param", RedisServer)(tmp_path / "redis") as server:
        yield server


@pytest.fixture
def join_crawl(redis):
    """Return a function that creates a worker's back end in this process."""

    def join_crawl(port=None, forget_done=False, **options):
        connection = RedisConnection(redis.connect(port), "portal")
        redis_options = RedisOptions(**{"bloom_capacity": 1000, **options})
        return RedisBackend(connection, redis_options, forget_done=forget_done)

    return join_crawl


@pytest.fixture
def start_worker(project, redis):
    """Return a function that starts a worker process."""

    def start_worker(*seeds, **options):
        return project.start_crawl(*seeds, **{"REDIS_URL": redis.url, "JOBDIR": None, **options})

    return start_worker


def read_counters(redis):
    with closing(RedisView(RedisConnection(redis.connect(), "portal"))) as view:
        return view.get_counters()


def create_tree_site(web, size):
    """Start a site of `size` pages that link as a binary tree, and return it and their URLs."""
    site = web.start_site()
    paths = ["/", *(f"/{number}" for number in range(1, size))]
    for index, path in enumerate(paths):
        site.routes[path] = make_html(*paths[2 * index + 1 : 2 * index + 3], text=site.url(path))
    return site, {site.url(path) for path in paths}


def create_tree_sites(web, host_count, size):
    sites, urls = zip(*(create_tree_site(web, size) for _ in range(host_count)), strict=True)
    return sites, set().union(*urls)


def create_growing_site(web, urls, stop_event):
    """Start a site whose pages link to new ones until `stop_event` is set, adding all to `urls`."""

    def serve_page(request):
        number = int(request.path[1:] or 1)
        paths = [] if stop_event.is_set() else [f"/{number + 1}", f"/{number + 2}"]
        urls.update(map(site.url, paths))
        return site.routes.setdefault(request.path, make_html(*paths, text=site.url(request.path)))

    site = web.start_site(default=serve_page)
    urls.add(site.url())
    return site


def count_requests(sites):
    return sum(len(site.paths) for site in sites)


def wait_for_more_requests(sites, count):
    target_count = count_requests(sites) + count
    wait_until(lambda: count_requests(sites) >= target_count)


def get_min_request_interval(sites):
    return min(interval for site in sites for interval in site.get_request_intervals())


def read_document_ids(*directories):
    paths = [path for directory in directories for path in directory.rglob("doc_id.bin")]
    return [int(line.split("\t")[0]) for path in paths for line in path.read_text().splitlines()]
