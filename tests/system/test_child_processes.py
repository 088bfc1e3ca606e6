"""The lifetime of the child processes of each role."""

import asyncio
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from searchengine.console.process_supervisor import SupervisedProcess
from searchengine.errors import UserError
from searchengine.system.child_process import ChildExitedError, IsolatedProcess
from tests.fork_client import ROOT
from tests.processes import is_running
from tests.project import wait_until

# The handler evaluates the call's data as Python.
CHILD_MODULE = """
from searchengine.system.child_process import serve_isolated_calls
serve_isolated_calls(eval)
"""
# Each program starts a child, prints its id, and then waits to be killed.
PARENT_PROGRAMS = {
    "subprocess": """
from searchengine.system.child_process import ChildProcess
child = ChildProcess(["sleep", "60"], {}, ())
print(child.pid, flush=True)
input()
""",
    "multiprocessing": """
from searchengine.system.process_pool import ProcessPool
pool = ProcessPool(2)
print(*pool.map_jobs(eval, ["__import__('os').getpid()"], in_process=False), flush=True)
input()
""",
}
GET_PROCESS_ID = b"__import__('os').getpid()"


@pytest.fixture
def isolated_process(tmp_path, monkeypatch):
    (tmp_path / "evaluator.py").write_text(CHILD_MODULE)
    monkeypatch.syspath_prepend(tmp_path)
    with closing(IsolatedProcess("evaluator")) as process:
        yield process


@pytest.mark.parametrize("mechanism", PARENT_PROGRAMS)
def test_child_is_killed_with_its_parent(mechanism):
    command = [sys.executable, "-c", PARENT_PROGRAMS[mechanism]]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, cwd=ROOT, **pipes) as parent:
        child_id = int(parent.stdout.readline())
        assert is_running(child_id)
        parent.kill()
    wait_until(lambda: not is_running(child_id), 10)


def test_child_outlives_the_thread_that_started_it(isolated_process):
    with ThreadPoolExecutor(1) as thread:
        child_id = thread.submit(isolated_process.call_handler, 5, GET_PROCESS_ID).result()
    time.sleep(0.1)
    assert isolated_process.call_handler(5, GET_PROCESS_ID) == child_id


@pytest.mark.parametrize(
    ("expression", "is_timeout"), [(b"sum(range(10**12))", True), (b"1 / 0", False)]
)
def test_isolated_process_restarts_after_timeout_or_crash(isolated_process, expression, is_timeout):
    child_id = isolated_process.call_handler(5, GET_PROCESS_ID)
    with pytest.raises(ChildExitedError) as raised:
        isolated_process.call_handler(0.1 if is_timeout else 5, expression)
    assert raised.value.is_timeout == is_timeout
    assert isolated_process.call_handler(5, GET_PROCESS_ID) != child_id


def test_supervised_process_is_restarted_and_its_children_are_killed():
    stop = asyncio.Event()
    lines = []

    def on_output(line):
        lines.append(line)
        if len(lines) == 1:
            os.kill(int(line.split()[0]), signal.SIGKILL)
        elif len(lines) == 3:
            stop.set()

    process = SupervisedProcess("shell", ["sh", "-c", "sleep 60 & echo $$ $!; wait"], on_output)
    asyncio.run(process.run_until_stopped(stop, lambda: True))
    assert lines[1] == "It was killed by signal 9. Starting it again in 0.5 s."
    process_ids = [*map(int, f"{lines[0]} {lines[2]}".split())]
    wait_until(lambda: not any(map(is_running, process_ids)), 10)


def test_supervised_process_that_fails_at_startup_raises():
    process = SupervisedProcess("shell", ["sh", "-c", "exit 3"], print)
    with pytest.raises(UserError, match="shell could not start"):
        asyncio.run(process.run_until_stopped(asyncio.Event(), lambda: True))
