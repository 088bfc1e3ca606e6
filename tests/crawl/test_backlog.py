"""The limit on the total size of the responses in open fetches."""

import asyncio

import pytest

from searchengine.crawl.fetch import ResponseBacklog


@pytest.mark.parametrize("cause", ["removed response", "awaited request"])
def test_download_waits_until_the_backlog_has_capacity(cause):
    async def run_test():
        backlog = ResponseBacklog(100)
        backlog.add_response("large", 200)
        backlog.add_response("small", 1)
        waiter = asyncio.create_task(backlog.wait_for_capacity())
        await asyncio.sleep(0)
        backlog.remove_response("small")
        assert not (await asyncio.wait([waiter], timeout=0.01))[0]
        if cause == "removed response":
            backlog.remove_response("large")
            await asyncio.wait_for(waiter, 5)
        else:
            with backlog.count_awaited_request():
                await asyncio.wait_for(waiter, 5)
            assert backlog.is_full

    asyncio.run(run_test())


def test_long_queue_is_resumed_in_batches_and_holds_back_requests():
    async def run_test():
        backlog = ResponseBacklog(100)
        idle_limit = backlog.max_new_requests
        futures = [backlog.wait_for_own_iteration() for _ in range(40)]
        assert backlog.max_new_requests == 0
        await asyncio.sleep(0)
        assert [future.done() for future in futures] == [True] * 10 + [False] * 30
        assert 0 < backlog.max_new_requests < idle_limit
        await futures[-1]
        assert backlog.max_new_requests == idle_limit

    asyncio.run(run_test())


def test_waiting_pages_continue_in_order_in_separate_iterations():
    events = []

    async def process_page(backlog, index):
        await backlog.wait_for_own_iteration()
        events.append(index)
        asyncio.get_running_loop().call_soon(events.append, "next iteration")

    async def run_test():
        backlog = ResponseBacklog(100)
        tasks = [asyncio.create_task(process_page(backlog, index)) for index in range(4)]
        await asyncio.sleep(0)
        tasks[1].cancel()
        await asyncio.wait(tasks)

    asyncio.run(run_test())
    assert events == [0, "next iteration", 2, "next iteration", 3, "next iteration"]
