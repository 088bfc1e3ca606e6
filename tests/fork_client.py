"""Starts commands through ``tests.fork_server``, as children of the calling process."""

import ctypes
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

ROOT = Path(__file__).parent.parent
_PR_SET_CHILD_SUBREAPER = 36
# Prefixes of the environment variables that are read at interpreter start-up or at import time.
_STARTUP_VARIABLES = ("PYTHON", "LANG", "LC_", "LD_", "TZ", "HOME", "TLDEXTRACT")


class ForkedProcess:
    """A child process, with the part of ``subprocess.Popen``'s interface that tests use."""

    def __init__(self, pid, args):
        self.pid = pid
        self.args = args
        self.returncode = None
        self._lock = threading.Lock()

    def poll(self):
        with self._lock:
            if self.returncode is None:
                pid, wait_status = os.waitpid(self.pid, os.WNOHANG)
                if pid:
                    self.returncode = os.waitstatus_to_exitcode(wait_status)
        return self.returncode

    def wait(self, timeout=None):
        start_time = time.monotonic()
        while self.poll() is None:
            if timeout is not None and time.monotonic() - start_time > timeout:
                raise subprocess.TimeoutExpired(self.args, timeout)
            time.sleep(0.02)
        return self.returncode

    def send_signal(self, signal_number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal_number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


@contextmanager
def _adopt_orphans():
    """Become the parent of every descendant process that is orphaned during the block."""
    prctl = ctypes.CDLL(None).prctl
    assert prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) == 0, "PR_SET_CHILD_SUBREAPER failed"
    try:
        yield
    finally:
        prctl(_PR_SET_CHILD_SUBREAPER, 0, 0, 0, 0)


def _select_startup_variables(environment):
    return {
        name: value for name, value in environment.items() if name.startswith(_STARTUP_VARIABLES)
    }


class ForkClient:
    """Owns one fork server, which it starts with ``environment`` on first use."""

    def __init__(self, environment):
        self._environment = environment
        self._lock = threading.Lock()
        self._server = None

    def can_fork(self, directory, environment):
        """Return whether a fork would import and configure what a real launch would."""
        expected = self._environment | {"PYTHONPATH": os.pathsep.join([str(ROOT), str(directory)])}
        return (
            sys.platform == "linux"
            and _select_startup_variables(environment) == _select_startup_variables(expected)
            and not any(
                (directory / name).exists() for name in ("searchengine", "sitecustomize.py")
            )
        )

    def fork_command(self, module, arguments, directory, environment, log_path, preamble):
        """Run ``module`` with ``arguments``, after the Python source in ``preamble``."""
        request = {
            "module": module,
            "arguments": arguments,
            "directory": str(directory),
            "environment": environment,
            "log_path": str(log_path),
            "preamble": preamble,
        }
        with self._lock, _adopt_orphans():
            if self._server is None:
                self._start_server()
            try:
                self._connection.sendall(json.dumps(request).encode() + b"\n")
                pid = int(self._connection.recv(32))
            except BaseException as error:
                # Also after a test's timeout: a late response must not reach the next request.
                self._log_file.seek(0)
                error.add_note(f"fork server output:\n{self._log_file.read()}")
                self.close()
                raise
        return ForkedProcess(pid, arguments)

    def _start_server(self):
        self._connection, server_connection = socket.socketpair()
        self._log_file = tempfile.TemporaryFile("w+")  # noqa: SIM115
        # OpenBLAS would start threads at import, and a process with threads cannot fork safely.
        overrides = {"PYTHONPATH": str(ROOT), "OPENBLAS_NUM_THREADS": "1"}
        with server_connection:
            self._server = subprocess.Popen(
                [sys.executable, "-m", "tests.fork_server", str(server_connection.fileno())],
                cwd=ROOT,
                env=self._environment | overrides,
                stdout=self._log_file,
                stderr=self._log_file,
                pass_fds=[server_connection.fileno()],
            )

    def close(self):
        if self._server is not None:
            self._server.kill()
            self._server.wait()
            self._server = None
            self._connection.close()
            self._log_file.close()
