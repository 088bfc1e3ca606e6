"""Worker processes on a real Redis: sharing hosts, and surviving kills and Redis failures."""

import signal
import threading
import time

import pytest

from tests.cluster.conftest import (
    count_requests,
    create_growing_site,
    create_tree_site,
    create_tree_sites,
    get_min_request_interval,
    on_redis_and_kvrocks,
    read_counters,
    read_document_ids,
    wait_for_more_requests,
)
from tests.project import wait_until
from tests.redis_server import SERVERS
from tests.web import make_html, make_redirect


@pytest.mark.parametrize("server_class", SERVERS)
@pytest.mark.long
def test_kills_a_suspension_and_a_redis_restart_lose_nothing(
    web, project, start_worker, tmp_path, server_class
):
    urls = set()
    stop_event = threading.Event()
    sites = [create_growing_site(web, urls, stop_event) for _ in range(9)]
    # Each directory stands for a machine, and the first and third worker share one.
    data_directories = [project.directory / name for name in ("one", "two", "one")]
    with server_class(tmp_path / "durable", "--appendonly", "yes") as redis:
        options = {"REDIS_URL": redis.url, "REDIS_LEASE_SECONDS": 3, "DOWNLOAD_DELAY": 0.2}
        runs = [start_worker(*sites, DATA_DIR=path, **options) for path in data_directories]
        wait_until(lambda: all("Crawling into" in run.output for run in runs))
        wait_for_more_requests(sites, 20)
        runs[0].process.kill()
        runs[0] = start_worker(*sites, DATA_DIR=data_directories[0], **options)
        runs[1].suspend()
        time.sleep(4)
        runs[1].process.send_signal(signal.SIGCONT)
        wait_until(lambda: "its session expired" in runs[1].output)
        redis.restart()
        wait_for_more_requests(sites, 20)
        runs[2].process.kill()
        stop_event.set()
        for run in runs[:2]:
            assert "Traceback" not in run.wait().output
        assert "Redis has restarted" in runs[1].output
        assert read_counters(redis)["done"] == len(urls)
    assert get_min_request_interval(sites) >= 0.2
    ids = read_document_ids(*data_directories[:2])
    assert len(ids) == len(set(ids))
    project.start("merge", *data_directories[:2]).wait()
    project.start("verify").wait()
    assert sorted(url for _, url in project.read_records()) == sorted(urls)
    assert set(read_document_ids(project.data_directory)) <= set(ids)


@on_redis_and_kvrocks
def test_workers_share_the_hosts_and_finish_together(web, project, redis, start_worker):
    urls = set()
    stop_event = threading.Event()
    sites = [create_growing_site(web, urls, stop_event) for _ in range(4)]
    first_run = start_worker(*sites, DOWNLOAD_DELAY=0.2, scope="host")
    wait_until(lambda: count_requests(sites))
    second_run = start_worker(DOWNLOAD_DELAY=0.2)
    second_shard = project.data_directory / "shard-001"
    wait_until(lambda: read_document_ids(second_shard))
    stop_event.set()
    wait_until(lambda: any(run.process.poll() is not None for run in (first_run, second_run)))
    assert count_requests(sites) == len(urls)
    first_run.wait()
    second_run.wait()
    assert set(project.read_pages()) == urls
    assert read_counters(redis)["hosts"] == 4
    assert get_min_request_interval(sites) >= 0.2

    # A worker that joins the finished crawl only recovers the shards.
    id_file = second_shard / "doc_id.bin"
    intact_content = id_file.read_bytes()
    id_file.write_bytes(intact_content + b"99\thttp://torn")
    output = start_worker(*sites).wait().output
    assert "already finished" in output and "REDIS_CRAWL" in output
    assert id_file.read_bytes() == intact_content
    assert count_requests(sites) == len(urls)


@pytest.mark.parametrize("order", ["dfs", "best"])
@on_redis_and_kvrocks
def test_other_crawl_orders_finish_with_max_waiting(web, project, start_worker, order):
    sites, urls = create_tree_sites(web, 2, 15)
    start_worker(*sites, CRAWL_ORDER=order, FRONTIER_MAX_WAITING=100).wait()
    assert set(project.read_pages()) == urls


@on_redis_and_kvrocks
def test_robots_txt_may_redirect_to_a_host_of_another_worker(web, project, redis, start_worker):
    busy_site = web.start_site(
        default=lambda request: make_html(f"/{len(busy_site.requests)}", text=request.path)
    )
    busy_site.routes["/rules"] = "User-agent: *\nDisallow: /no"
    other_site = web.start_site(
        {"/robots.txt": make_redirect(busy_site.url("/rules")), "/": make_html("/no", "/yes")}
    )
    start_worker(busy_site, DOWNLOAD_DELAY=0.1)
    wait_until(lambda: busy_site.paths)
    start_worker(busy_site, other_site, DOWNLOAD_DELAY=0.1)
    wait_until(lambda: "/yes" in other_site.paths)
    assert "/no" not in other_site.paths
    assert get_min_request_interval([busy_site]) >= 0.1


def test_seeds_are_added_again_if_a_redis_restart_loses_them(web, project, redis, start_worker):
    sites, urls = create_tree_sites(web, 2, 15)
    run = start_worker(*sites, DOWNLOAD_DELAY=0.1, REDIS_LEASE_SECONDS=2, ROBOTSTXT_OBEY=0)
    wait_for_more_requests(sites, 6)
    run.suspend()
    # Otherwise a request that Redis has not read yet could run between the edits below.
    redis.client.client_kill_filter(_type="normal", skipme=True)
    # Reduce the data to what a snapshot from just before the seeds would contain.
    for key in redis.client.keys("portal:crawl:*"):
        if key.endswith(b":notes"):
            redis.client.hdel(key, "seeded")
        elif not key.endswith(b":sessions"):
            redis.client.delete(key)
    redis.client.save()
    redis.restart()
    run.process.send_signal(signal.SIGCONT)
    run.wait()
    assert set(project.read_pages()) == urls
    assert len(read_document_ids(project.data_directory)) == len(urls)
    assert get_min_request_interval(sites) >= 0.1


def test_lost_crawl_stops_its_workers_and_the_next_is_a_new_job(web, project, redis, start_worker):
    old_site, old_urls = create_tree_site(web, 3)
    project.crawl(old_site)
    site, urls = create_tree_site(web, 40)
    run = start_worker(site, DOWNLOAD_DELAY=0.1)
    wait_for_more_requests([site], 3)
    redis.restart()
    assert "has lost the crawl" in run.wait(1).output and "Traceback" not in run.output
    start_worker(site, DATA_DIR="other").wait()
    redis.client.flushall()
    start_worker(site).wait()
    assert set(project.read_pages()) == urls | old_urls
    ids = read_document_ids(project.data_directory, project.directory / "other")
    assert len(ids) == len(set(ids))


def test_crawl_stops_when_redis_is_full_and_then_resumes(web, project, redis, start_worker):
    site, urls = create_tree_site(web, 40)
    run = start_worker(site, DOWNLOAD_DELAY=0.1)
    wait_for_more_requests([site], 3)
    redis.client.config_set("maxmemory", 1)
    assert "out of memory" in run.wait(1).output and "Traceback" not in run.output
    redis.client.config_set("maxmemory", 0)
    start_worker().wait()
    assert set(project.read_pages()) == urls


@pytest.mark.parametrize(
    "redis_signal", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "suspended"]
)
@on_redis_and_kvrocks
def test_ctrl_c_stops_a_worker_while_redis_is_unavailable(web, redis, start_worker, redis_signal):
    def serve_first_page(_):
        redis.process.send_signal(redis_signal)
        return make_html("/next")

    site = web.start_site({"/": serve_first_page})
    run = start_worker(site, REDIS_PARAMS='{"socket_timeout": 1}')
    wait_until(lambda: "Waiting for the frontier" in run.output)
    run.process.send_signal(signal.SIGINT)
    assert "cannot reach Redis" in run.wait(1, timeout=30).output
    assert "Traceback" not in run.output


@on_redis_and_kvrocks
def test_joining_worker_needs_no_seed_file(web, project, start_worker):
    site, urls = create_tree_site(web, 7)
    seed_path = project.directory / "seeds.txt"
    seed_path.write_text(site.url())
    start_worker(seed_path, CLOSESPIDER_PAGECOUNT=2, DOWNLOAD_DELAY=0.1).wait()
    seed_path.unlink()
    start_worker().wait()
    assert set(project.read_pages()) == urls
