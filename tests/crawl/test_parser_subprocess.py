"""The subprocess that parses pages for a busy crawl."""

import asyncio
import os
import signal
import zlib
from contextlib import suppress
from functools import cache
from pathlib import Path
from random import Random

import pytest

from searchengine.crawl import page_parser
from searchengine.extract import response_parser
from searchengine.store import Corpus
from searchengine.system.offload_process import OffloadProcess
from tests.crawl import checksum_subprocess
from tests.processes import is_running, list_descendants
from tests.project import Project, override_constants, wait_until
from tests.web import Response, generate_text, make_html

PAGE_COUNT = 150
ALWAYS_OFFLOAD = override_constants(page_parser, _BUSY_SHARE=0, _WINDOW_SECONDS=0)
NEVER_OFFLOAD = override_constants(page_parser, _BUSY_SHARE=2)


def run_with_subprocess(check_calls):
    async def run_check():
        offload_process = OffloadProcess(1000)
        process_task = asyncio.create_task(offload_process.run(checksum_subprocess.__name__))
        while not (first_call := offload_process.submit_call(b"first")):
            await asyncio.sleep(0.01)
        assert await first_call == zlib.crc32(b"first")
        await check_calls(offload_process, process_task)
        process_task.cancel()

    asyncio.run(run_check())


def test_call_never_overwrites_the_shared_memory_of_a_pending_call():
    async def check_calls(offload_process, _):
        rng = Random(1)
        calls = []
        rejected_count = 0
        while len(calls) < 3000:
            data = rng.randbytes(rng.choice([0, 1, 100, 333, 500, 1000]))
            if call := offload_process.submit_call(data):
                calls.append((call, zlib.crc32(data)))
            else:
                rejected_count += 1
                await asyncio.sleep(0)
        assert [await call for call, _ in calls] == [crc for _, crc in calls] and rejected_count
        assert offload_process.submit_call(bytes(1001)) is None

    run_with_subprocess(check_calls)


def test_exception_or_exit_of_the_subprocess_gives_no_result():
    async def check_calls(offload_process, process_task):
        calls = [offload_process.submit_call(b"a", action) for action in ("raise", "", "exit", "")]
        assert await asyncio.gather(*calls) == [None, zlib.crc32(b"a"), None, None]
        await process_task
        assert offload_process.submit_call(b"a") is None

    run_with_subprocess(check_calls)


@cache
def make_page_text(number):
    return generate_text(number, 3000)


def serve_page(request):
    number = int(request.path.strip("/x") or 0)
    head = f"<title>第{number}页</title><link rel=canonical href=/{number}>"
    head += "<meta name=robots content=noarchive>" * (number % 5 == 0)
    head += f"<a rel=nofollow href=/no/{number}>no</a><a href=/do/{number}>Log out</a>"
    text = head + make_html(
        *(f"/{target}" for target in (number + 1, number + 2) if target < PAGE_COUNT),
        text=make_page_text(number),
    )
    if request.path.endswith("x"):
        text = make_html(text=request.path)
    elif number % 7 == 0:
        text += f"<script>state = {{url: '/{number}x'}}</script>"
    charset = "gbk" if number % 2 else "utf-8"
    headers = {"X-Robots-Tag": "noindex" if number % 9 == 8 else None}
    return Response(
        text.encode(charset), headers=headers, content_type=f"text/html; charset={charset}"
    )


def wait_for_subprocess(run):
    def find_subprocess():
        for pid in list_descendants(run.process.pid):
            # Another child may have exited since it was listed.
            with suppress(OSError):
                if response_parser.__name__.encode() in Path(f"/proc/{pid}/cmdline").read_bytes():
                    return pid
        return None

    return wait_until(find_subprocess)


def read_corpus(project):
    with Corpus(project.data_directory) as corpus:
        return {
            document.url: (
                document.html,
                document.canonical,
                document.noarchive,
                corpus.links(document.id),
            )
            for document in corpus
        }


@pytest.mark.skipif(os.process_cpu_count() == 1, reason="no subprocess is started on one core")
def test_corpus_is_the_same_after_kills_of_the_crawl_and_the_subprocess(
    web, project, tmp_path_factory
):
    site = web.start_site(default=serve_page)
    reference_project = Project(tmp_path_factory.mktemp("reference"))
    reference_project.crawl(site, preamble=NEVER_OFFLOAD)
    run = project.start_crawl(site, preamble=ALWAYS_OFFLOAD, DOWNLOAD_DELAY=0.02)
    subprocess_pid = wait_for_subprocess(run)
    wait_until(lambda: len(project.read_records()) > 70)
    run.process.kill()
    wait_until(lambda: not is_running(subprocess_pid))
    run = project.start_crawl(site, preamble=ALWAYS_OFFLOAD, DOWNLOAD_DELAY=0.02)
    subprocess_pid = wait_for_subprocess(run)
    wait_until(lambda: len(project.read_records()) > 110)
    os.kill(subprocess_pid, signal.SIGKILL)
    assert "Traceback" not in run.wait().output
    assert read_corpus(project) == read_corpus(reference_project)
    assert len(project.read_pages()) > PAGE_COUNT
