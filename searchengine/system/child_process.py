"""Starts and kills child processes, and runs uninterruptible work in one.

`ChildProcess` is the mechanism under three roles: `IsolatedProcess` (here), `OffloadProcess` and
`SupervisedProcess`. The `serve_*` functions are the main loops that run in the child.
"""

import fcntl
import mmap
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from io import FileIO
from multiprocessing.connection import Connection, Pipe
from socket import socket
from typing import Any

import orjson

# The wall-clock limit of a call, as a multiple of its CPU time limit.
_WALL_TIME_FACTOR = 10
_OFFLOAD_CPU_SECONDS = 10


def kill_on_pipe_close(read_fd: int, process_id: int) -> None:
    """Make Linux kill `process_id` when the write end of the idle pipe `read_fd` is closed.

    A parent that holds the write end thus takes its child with it, however it exits. Unlike
    PR_SET_PDEATHSIG, this does not depend on the thread that started the child.
    """
    if sys.platform == "linux":
        fcntl.fcntl(read_fd, fcntl.F_SETOWN, process_id)
        fcntl.fcntl(read_fd, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(read_fd, fcntl.F_SETFL, os.O_ASYNC)


class ChildProcess(subprocess.Popen[bytes]):
    """A subprocess that is killed when its parent exits, and that Ctrl-C does not reach.

    `env` is added to the parent's environment. To restart a child, close it and create another.
    """

    def __init__(
        self, command: list[str], env: Mapping[str, str], pass_fds: Sequence[int], **options: Any
    ) -> None:
        read_fd, write_fd = os.pipe()
        self._liveness_pipe = FileIO(write_fd, "w")
        with FileIO(read_fd):
            super().__init__(
                command,
                env={**os.environ, **env},
                pass_fds=(*pass_fds, read_fd),
                start_new_session=True,
                **options,
            )
            kill_on_pipe_close(read_fd, self.pid)

    def close(self) -> int:
        """Kill the child's process group if it is still running, and return the exit code."""
        # After the first call, the id may belong to another process.
        if not self._liveness_pipe.closed:
            with self._liveness_pipe, suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)
        return self.wait()


def start_module(
    arguments: Sequence[str],
    stdin_fd: int,
    *pass_fds: int,
    stderr_fd: int | None = subprocess.DEVNULL,
) -> ChildProcess:
    """Run ``python -m`` with `arguments`, and with this process's import path."""
    # numpy would start a thread for each core, and they busy-wait for a while.
    env = {"PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"}
    command = [sys.executable, "-P", "-m", *arguments]
    return ChildProcess(command, env, pass_fds, stdin=stdin_fd, stderr=stderr_fd)


class ChildExitedError(Exception):
    """A child exited during a call. `is_timeout` distinguishes a time limit from a crash."""

    def __init__(self, exit_code: int) -> None:
        self.is_timeout = -exit_code in (signal.SIGPROF, signal.SIGALRM)
        self.exit_code = exit_code


class IsolatedProcess:
    """Runs work that may hang or crash in a child, whose `module` calls `serve_isolated_calls`.

    Calls block, and only one thread at a time may make them.
    """

    def __init__(self, module: str, *arguments: str) -> None:
        self._arguments = [module, *arguments]
        self._child: tuple[ChildProcess, Connection] | None = None

    def call_handler(self, cpu_seconds: float, data: bytes, *arguments: object) -> Any:
        """Return the child's `handler(data, *arguments)`, passing arguments and result as JSON.

        Raises ChildExitedError if the child crashes or exceeds `cpu_seconds`. The next call then
        starts a new child.
        """
        if not self._child:
            parent_end, child_end = Pipe()
            with child_end:
                self._child = start_module(self._arguments, child_end.fileno()), parent_end
        process, connection = self._child
        try:
            connection.send_bytes(orjson.dumps([cpu_seconds, *arguments]))
            connection.send_bytes(data)
            return orjson.loads(connection.recv_bytes())
        except EOFError, OSError:
            self.close()
            raise ChildExitedError(process.wait()) from None

    def close(self) -> None:
        # Another thread may be in `call_handler`, and will call this too once the child is dead.
        child, self._child = self._child, None
        for resource in child or ():
            resource.close()


def encode_json_line(value: object) -> bytes:
    return orjson.dumps(value, list, orjson.OPT_APPEND_NEWLINE)


def _call_with_time_limit(
    handler: Callable[..., object], cpu_seconds: float, *arguments: object
) -> bytes:
    """Return `handler(*arguments)` as a JSON line, or die by a signal after `cpu_seconds`."""
    signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
    signal.setitimer(signal.ITIMER_REAL, _WALL_TIME_FACTOR * cpu_seconds)
    try:
        return encode_json_line(handler(*arguments))
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.setitimer(signal.ITIMER_PROF, 0)


def serve_isolated_calls(handler: Callable[..., object]) -> None:
    """Run `handler` for each call of the parent's `IsolatedProcess`, until it disconnects."""
    connection = Connection(0)
    while True:
        try:
            cpu_seconds, *arguments = orjson.loads(connection.recv_bytes())
            data = connection.recv_bytes()
        except EOFError, OSError:
            return
        connection.send_bytes(_call_with_time_limit(handler, cpu_seconds, data, *arguments))


def serve_offloaded_calls(handler: Callable[..., object]) -> None:
    """Run `handler` for each call of the parent's `OffloadProcess`, until it disconnects."""
    memory = mmap.mmap(int(sys.argv[1]), 0)
    parent = socket(fileno=0)
    with suppress(OSError):
        parent.sendall(b"\n")  # An empty line reports that the child is ready.
        for line in parent.makefile("rb"):
            start, end, *arguments = orjson.loads(line)
            try:
                result = _call_with_time_limit(
                    handler, _OFFLOAD_CPU_SECONDS, memory[start:end], *arguments
                )
            except Exception:  # The parent repeats the call itself, and reports the exception.
                result = encode_json_line(None)
            parent.sendall(result)
