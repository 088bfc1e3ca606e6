"""Runs the ``searchengine`` command in a temporary directory, as a user would."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import closing, suppress
from functools import cache

from searchengine.errors import EXPECTED_ERRORS
from searchengine.frontier.contract import compute_url_key
from searchengine.frontier.sqlite.view import SqliteView
from searchengine.status.workers import read_workers
from searchengine.store import Corpus
from tests.fork_client import ROOT

_CRAWL_COMMAND = ("crawl", "portal")
_RUN_MODULE = "import runpy; runpy.run_module({!r}, run_name='__main__', alter_sys=True)"


def build_environment():
    """Return this process's environment without proxies, and with bytecode caching enabled."""
    environment = {
        name: value
        for name, value in os.environ.items()
        if not name.lower().endswith("_proxy") and name != "PYTHONDONTWRITEBYTECODE"
    }
    # No test uses a public certificate, and loading them is a noticeable part of a short crawl.
    return environment | {"SSL_CERT_FILE": os.devnull}


@cache
def _open_rejecting_socket():
    # A UDP socket that is connected to itself rejects all other senders, as a closed port does.
    udp_socket = socket.socket(type=socket.SOCK_DGRAM)
    udp_socket.bind(("127.0.0.1", 0))
    udp_socket.connect(udp_socket.getsockname())
    return udp_socket


def reserve_closed_port():
    """Return ``address:port`` of a UDP port that this process holds and that rejects queries."""
    return "{}:{}".format(*_open_rejecting_socket().getsockname())


def override_constants(module, **constants):
    """Return a ``preamble`` that replaces the named constants of ``module`` in a command."""
    missing_names = constants.keys() - vars(module).keys()
    assert not missing_names, f"{module.__name__} does not define {missing_names}"
    return f"import {module.__name__} as module; vars(module).update({constants!r})\n"


def kill_at_call(owner, function_name, call_number, *, before=False):
    """Return a ``preamble`` that kills the command at a call of a function of ``owner``.

    ``owner`` is a class or a module. Calls are counted once the project's directory has a file
    named ``armed``. SIGKILL is sent after call ``call_number`` returns, or ``before`` it runs.
    """
    assert hasattr(owner, function_name), f"{owner} does not define {function_name}"
    is_class = isinstance(owner, type)
    owner_path = f"{owner.__module__}:{owner.__name__}" if is_class else owner.__name__
    call = f"install_kill_hook{owner_path, function_name, call_number, before}"
    return f"from tests.processes import install_kill_hook; {call}\n"


def wait_until(condition, timeout_seconds=60):
    """Poll ``condition`` until its result is true, and return that result."""
    deadline = time.monotonic() + timeout_seconds
    while True:
        cpu_start = time.thread_time()
        result = condition()
        if result:
            return result
        assert time.monotonic() < deadline, f"condition is still false after {timeout_seconds} s"
        # An expensive condition is polled less often, to leave the CPU to the command under test.
        time.sleep(min(0.01 + 10 * (time.thread_time() - cpu_start), 0.2))


class CommandRun:
    """A started command. ``output`` has its standard output and standard error so far."""

    def __init__(self, process, log_path):
        self.process = process
        self._log_path = log_path

    @property
    def output(self):
        return self._log_path.read_text(errors="replace")

    def suspend(self):
        """Send SIGSTOP, and wait until every thread has stopped."""
        self.process.send_signal(signal.SIGSTOP)
        os.waitpid(self.process.pid, os.WUNTRACED)

    def wait(self, expected_status=0, timeout=120):
        """Wait for the exit, and assert that the status is ``expected_status``, unless None."""
        status = self.process.wait(timeout)
        assert expected_status in (None, status), f"exit status {status}\n{self.output}"
        return self


class Project:
    """A working directory for commands, with readers for the corpus and the job in it.

    In ``options``, an upper-case name is a setting and any other name is a spider argument.
    An option whose value is None is omitted.
    """

    # Set for a pytest session. Without it, as in benchmarks, every command is a real launch.
    fork_client = None

    def __init__(self, directory):
        self.directory = directory
        self.data_directory = directory / "data"
        self.job_directory = directory / "state"
        self.env = build_environment()
        self.env["PYTHONPATH"] = os.pathsep.join([str(ROOT), str(directory)])
        self.runs = []
        # Python source that every command executes first.
        self.preamble = ""

    def accelerate_clock(self, speed):
        """Make time pass ``speed`` times as fast in every later command: see ``tests.fork_clock``.

        Timeouts shrink too (the first one for robots.txt is 5 s), so a ``speed`` above 5 makes a
        test sensitive to load. Multiply an interval that the test measures by ``speed``.
        """
        call = f"accelerate_clock({speed}, {time.monotonic()})"
        self.preamble += f"from tests.fork_clock import accelerate_clock; {call}\n"

    def start(
        self,
        *command_arguments,
        module="searchengine",
        prefix=(),
        preamble="",
        fork=True,
        **options,
    ):
        """Start ``python -m module``, forked from the preloaded process where that is equivalent.

        ``preamble`` is Python source that the process executes before the command. ``fork=False``
        starts a new interpreter, and so does ``prefix``, a command that wraps it.
        """
        arguments = list(map(str, command_arguments))
        for name, value in options.items():
            if value is not None:
                arguments += ["-s" if name.isupper() else "-a", f"{name}={value}"]
        log_path = self.directory / f"run-{len(self.runs)}.log"
        preamble = self.preamble + preamble
        client = self.fork_client
        with log_path.open("wb") as log_file:
            if fork and not prefix and client and client.can_fork(self.directory, self.env):
                process = client.fork_command(
                    module, arguments, self.directory, self.env, log_path, preamble
                )
            else:
                script = f"{preamble}\n{_RUN_MODULE.format(module)}"
                target = ["-c", script] if preamble else ["-m", module]
                command = [*prefix, sys.executable, *target, *arguments]
                process = subprocess.Popen(
                    command, cwd=self.directory, env=self.env, stdout=log_file, stderr=log_file
                )
        run = CommandRun(process, log_path)
        self.runs.append(run)
        return run

    def start_crawl(self, *seeds, command=_CRAWL_COMMAND, **options):
        """Start a crawl of ``seeds``, each a URL or a ``Site``, by default without a delay."""
        urls = ",".join(seed.url() if hasattr(seed, "url") else str(seed) for seed in seeds)
        defaults = {
            "seeds": urls or None,
            "DOWNLOAD_DELAY": 0,
            "JOBDIR": "state",
            # No DNS query may leave the machine.
            "DNS_SERVERS": reserve_closed_port(),
            "RETRY_LAST_SECONDS": 4,
        }
        if self.preamble or options.get("preamble"):
            defaults["CRAWL_WORKERS"] = 1  # A preamble does not reach other worker processes.
        return self.start(*command, **defaults | options)

    def crawl(self, *seeds, command=_CRAWL_COMMAND, expected_status=0, **options):
        """Run a crawl to its end. One that is expected to succeed must log no traceback."""
        run = self.start_crawl(*seeds, command=command, **options).wait(expected_status)
        assert expected_status or "Traceback" not in run.output, run.output
        return run

    def read_pages(self):
        """Return a mapping of each stored URL to its current document."""
        with Corpus(self.data_directory) as corpus:
            return {url: doc for doc in corpus for url in corpus.urls(doc.id)}

    def read_versions(self):
        """Return every record of the corpus, superseded ones included."""
        with Corpus(self.data_directory) as corpus:
            return list(corpus.iter_records())

    def read_records(self):
        """Return the ``[doc_id, url]`` of each line of ``doc_id.bin``."""
        path = self.data_directory / "doc_id.bin"
        if not path.exists():
            return []
        return [line.split("\t") for line in path.read_text().splitlines()]

    def read_counters(self):
        with closing(SqliteView(self.job_directory)) as view:
            return view.get_counters()

    def list_workers(self):
        """Return the status of each worker, or none if the job has not been created yet."""
        with suppress(*EXPECTED_ERRORS), closing(SqliteView(self.job_directory)) as view:
            return read_workers(view)
        return []

    def read_url_state(self, url):
        """Return ``queue: reason`` for ``url``, or None if the frontier never admitted it."""
        with closing(SqliteView(self.job_directory)) as view:
            entry = view.find_entry(compute_url_key(url))
        return entry and f"{entry.queue.name.lower()}: {entry.reason}"

    def close(self):
        for run in self.runs:
            run.process.kill()
            run.process.wait()
