"""The feed of start URLs in Redis, portal:start_urls."""

import json

import pytest

from searchengine.engine.redis_storage import parse_feed_item
from searchengine.frontier.contract import LeasesLostError
from tests.cluster.conftest import create_tree_site, read_counters
from tests.frontier.test_backend import request_leases
from tests.project import wait_until
from tests.web import serve_leaf_page

FEED_KEY = "portal:start_urls"


def test_feed_items_are_crawled_instead_of_the_portals(web, project, redis, start_worker):
    site, urls = create_tree_site(web, 3)
    form_site = web.start_site(default=serve_leaf_page)
    form_site.routes["/post"] = lambda request: f"<p>{request.command} {request.body.decode()}"
    local_file = project.directory / "local.html"
    local_file.write_text("<p>A local file")
    invalid_items = (local_file.as_uri(), b"\xff%", '{"meta": {}}')
    redis.client.rpush(
        FEED_KEY,
        site.url(),
        json.dumps({"url": form_site.url("/meta"), "meta": {"tag": 1}}),
        json.dumps({"url": form_site.url("/post"), "method": "POST", "q": "x"}),
        *invalid_items,
    )
    run = start_worker(scope="host").wait()
    pages = project.read_pages()
    assert set(pages) == urls | {form_site.url("/meta"), form_site.url("/post")}
    assert "POST q=x" in pages[form_site.url("/post")].html
    assert run.output.count("Skipping an item") == read_counters(redis)["refused/invalid"] == 3
    assert not redis.client.exists(FEED_KEY)
    assert "already finished" in start_worker().wait().output
    assert read_counters(redis)["hosts"] == 2


def test_idle_worker_waits_for_more_feed_items(web, project, redis, start_worker):
    first_site, first_urls = create_tree_site(web, 3)
    second_site, second_urls = create_tree_site(web, 3)
    run = start_worker(MAX_IDLE_TIME_BEFORE_CLOSE=0)
    wait_until(lambda: "Waiting for start URLs" in run.output)
    redis.client.lpush(FEED_KEY, first_site.url())
    wait_until(lambda: read_counters(redis)["done"] == 3)
    start_worker(MAX_IDLE_TIME_BEFORE_CLOSE=1).wait()
    redis.client.sadd(FEED_KEY, second_site.url())
    wait_until(lambda: read_counters(redis)["done"] == 6)
    run.process.terminate()
    run.wait()
    assert set(project.read_pages()) == first_urls | second_urls
    assert read_counters(redis)["hosts"] == 2


def test_feed_batch_survives_a_dead_reader_and_a_redis_restart(redis, join_crawl):
    dead_worker = join_crawl()
    live_worker = join_crawl()
    redis.client.zadd(FEED_KEY, {"low": 1, "高%41": 2})
    batch = dead_worker.read_feed(FEED_KEY)
    assert batch.items == ["高%41".encode(), b"low"]
    redis.client.rpush(FEED_KEY, "later")
    redis.client.save()
    request_leases(live_worker)
    redis.restart()
    live_worker.acknowledge_feed_batch(batch)
    assert live_worker.read_feed(FEED_KEY) == batch
    with pytest.raises(LeasesLostError):
        request_leases(live_worker)
    request_leases(live_worker)
    live_worker.acknowledge_feed_batch(batch)
    assert live_worker.read_feed(FEED_KEY).items == [b"later"]
    live_worker.acknowledge_feed_batch(batch)
    assert live_worker.read_feed(FEED_KEY).items == [b"later"]


@pytest.mark.parametrize(
    "item",
    [b"", b"{", b'{"url": 5}', b'{"url": "a.test", "method": 5}', b'{"url": "a.test", "meta": 5}'],
)
def test_invalid_feed_item_is_rejected(item):
    with pytest.raises(ValueError):
        parse_feed_item(item)
