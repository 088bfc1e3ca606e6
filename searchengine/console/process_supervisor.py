"""Run the crawl, the indexer and the server as subprocesses, and restart any that exits."""

import asyncio
import math
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext, suppress
from dataclasses import dataclass, field
from datetime import timedelta
from functools import partial
from typing import Any, TextIO
from urllib.parse import urlsplit

from searchengine.config.location import open_view
from searchengine.config.values import get_float
from searchengine.console import process_events
from searchengine.errors import EXPECTED_ERRORS, UserError
from searchengine.extensions.display import Display
from searchengine.status.history import compute_recent_rate, read_freshness, read_history
from searchengine.system.child_process import ChildProcess
from searchengine.system.terminal import sanitize_line

# A child that a signal kills sooner than this after its start is restarted with a growing backoff.
_MIN_RUN_SECONDS = 2
_MIN_BACKOFF_SECONDS = 0.5
_MAX_BACKOFF_SECONDS = 60
_STOP_TIMEOUT_SECONDS = 20
_MAX_LINE_BYTES = 1 << 20


# A subprocess that fails within this time of starting would fail again, so it is not restarted.
_STARTUP_SECONDS = 10


@dataclass
class SupervisedProcess:
    """Keeps `command` running, and passes its output lines and restart notices to `on_output`.

    `command` is read again at each start. `env` is added to the child's environment, and the child
    inherits the descriptors in `pass_fds`.
    """

    name: str
    command: list[str]
    on_output: Callable[[str], None]
    env: Mapping[str, str] = field(default_factory=dict)
    pass_fds: tuple[int, ...] = ()
    _process: ChildProcess | None = None

    @property
    def is_running(self) -> bool:
        return bool(self._process and self._process.returncode is None)

    async def run_until_stopped(self, stop: asyncio.Event, is_starting: Callable[[], bool]) -> None:
        """Run the child and restart it whenever it exits, until `stop` is set and it has exited.

        Raises UserError if the first run exits with an error while `is_starting` returns True.
        """
        backoff_seconds = 0.0
        while not stop.is_set():
            started_at = time.monotonic()
            exit_code = await self._run_once(stop)
            if stop.is_set():
                return
            if exit_code > 0 and not backoff_seconds and is_starting():
                raise UserError(f"{self.name} could not start")
            stable_seconds = _MAX_BACKOFF_SECONDS if exit_code >= 0 else _MIN_RUN_SECONDS
            if backoff_seconds and time.monotonic() - started_at < stable_seconds:
                backoff_seconds = min(2 * backoff_seconds, _MAX_BACKOFF_SECONDS)
            else:
                backoff_seconds = _MIN_BACKOFF_SECONDS
            event = "was killed by signal" if exit_code < 0 else "ended with status"
            self.on_output(
                f"It {event} {abs(exit_code)}. Starting it again in {backoff_seconds:g} s."
            )
            with suppress(TimeoutError):
                await asyncio.wait_for(stop.wait(), backoff_seconds)

    async def _run_once(self, stop: asyncio.Event) -> int:
        process = self._process = ChildProcess(
            self.command,
            {"PYTHONUNBUFFERED": "1", **self.env},
            self.pass_fds,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            # A shell's background jobs ignore SIGINT, and their children would inherit that.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        output_task = asyncio.create_task(self._forward_output(process))
        stop_task = asyncio.create_task(self._terminate_on_stop(stop))
        # Closing the process also kills its own children, which would keep the output pipe open.
        with ThreadPoolExecutor(1) as waiter, closing(process):
            exit_code = await asyncio.wrap_future(waiter.submit(process.wait))
        stop_task.cancel()
        with suppress(TimeoutError):
            await asyncio.wait_for(output_task, 1)
        return exit_code

    async def _forward_output(self, process: ChildProcess) -> None:
        reader = asyncio.StreamReader(_MAX_LINE_BYTES)
        transport, _ = await asyncio.get_running_loop().connect_read_pipe(
            lambda: asyncio.StreamReaderProtocol(reader), process.stdout
        )
        with closing(transport):
            while not reader.at_eof():
                with suppress(ValueError):  # The line is longer than _MAX_LINE_BYTES.
                    if line := (await reader.readline()).decode(errors="replace").rstrip():
                        self.on_output(line)

    async def _terminate_on_stop(self, stop: asyncio.Event) -> None:
        await stop.wait()
        self.send_signal(signal.SIGINT)
        self.send_signal(signal.SIGCONT)  # A suspended process cannot handle SIGINT.
        await asyncio.sleep(_STOP_TIMEOUT_SECONDS)
        self.send_signal(signal.SIGKILL)

    def send_signal(self, signal_number: int) -> None:
        if self._process:
            self._process.send_signal(signal_number)


class ProcessSupervisor:
    """Starts the subprocesses of `run`, restarts those that exit, and shows their progress.

    `crawl_arguments` are the arguments of the crawl's command line, and `shared_options` are
    appended to those of every subprocess. The server listens on `host` and `port`.
    """

    def __init__(
        self,
        settings: Any,
        crawl_arguments: list[str],
        shared_options: list[str],
        host: str,
        port: int,
    ) -> None:
        self._settings = settings
        self._log_interval = get_float(settings, "LOGSTATS_INTERVAL")
        self._stop = asyncio.Event()
        self._server_url = ""
        self._listening_since = math.inf
        self._indexed_count = 0
        commands = {
            "crawl": [*crawl_arguments, *shared_options, "-s", "LOGSTATS_INTERVAL=0"],
            "index": ["index", "--follow", *shared_options],
            "serve": ["serve", *shared_options, "--host", host, "--port", str(port)],
        }
        if settings["KEEP_VERSIONS_SECONDS"] not in (None, ""):
            commands["compact"] = ["compact", "--follow", *shared_options]
        # Both ends stay open until this process exits, for subprocesses that are restarted.
        self._event_fd, write_fd = os.pipe()
        event_env = {process_events.EVENT_FD_VARIABLE: str(write_fd)}
        self._processes = {
            name: SupervisedProcess(
                name,
                [sys.executable, "-m", "searchengine", *arguments],
                partial(_print_line, prefix=f"{name}: "),
                # The crawl sends no events. Its spider may run commands of its own, which must
                # not inherit the variable without the descriptor.
                env={} if name == "crawl" else event_env,
                pass_fds=() if name == "crawl" else (write_fd,),
            )
            for name, arguments in commands.items()
        }

    async def run(self) -> None:
        """Run until SIGINT, SIGTERM or SIGHUP. A second signal kills the subprocesses at once.

        Raises `UserError` if a subprocess cannot start.
        """
        loop = asyncio.get_running_loop()
        for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal_number != signal.SIGHUP or signal.getsignal(signal_number) != signal.SIG_IGN:
                loop.add_signal_handler(signal_number, self._handle_signal)
        loop.add_reader(self._event_fd, self._read_events)
        progress_task = asyncio.create_task(self._show_progress())
        errors = await asyncio.gather(*map(self._supervise_process, self._processes.values()))
        progress_task.cancel()
        if error := next(filter(None, errors), None):
            raise error

    async def _supervise_process(self, process: SupervisedProcess) -> UserError | None:
        try:
            await process.run_until_stopped(self._stop, self._is_starting)
        except UserError as error:
            self._stop.set()
            return error
        return None

    def _is_starting(self) -> bool:
        # Counting from when the server first listened allows more time on a loaded machine.
        return time.monotonic() - self._listening_since < _STARTUP_SECONDS

    def _handle_signal(self) -> None:
        if self._stop.is_set():
            for process in self._processes.values():
                process.send_signal(signal.SIGKILL)
        self._stop.set()

    def _read_events(self) -> None:
        for event in process_events.read_events(self._event_fd):
            if isinstance(event, process_events.IndexUpdated):
                self._indexed_count = event.page_count
            else:
                self._server_url = event.url
                self._listening_since = min(self._listening_since, time.monotonic())
                # A restarted server reuses the port, even one that the system chose.
                self._processes["serve"].command[-1] = str(urlsplit(event.url).port)
                message = f"Serving on {event.url} (Ctrl-C stops it)"
                _print_line(message, file=sys.stderr if sys.stdout.isatty() else sys.stdout)

    async def _show_progress(self) -> None:
        start_time = time.monotonic()
        with Display() if sys.stderr.isatty() else nullcontext() as display:
            while display or self._log_interval:
                await asyncio.sleep(1 if display else self._log_interval)
                metrics = await asyncio.to_thread(self._read_metrics)
                if display:
                    elapsed = timedelta(seconds=round(time.monotonic() - start_time))
                    display.show_metrics(metrics, str(elapsed), self._describe_state())
                else:
                    _print_line(", ".join(f"{value} {name}" for name, value in metrics.items()))

    def _read_metrics(self) -> dict[str, str]:
        """Return the formatted metrics to display, without the job's if it cannot be read yet."""
        metrics = {"indexed": f"{self._indexed_count:,}"}
        with suppress(*EXPECTED_ERRORS):
            if view := open_view(self._settings):
                with closing(view):
                    counters = view.get_counters()
                    history = read_history(view)
                    freshness = read_freshness(view, history, time.time())
                metrics["pages/s"] = f"{compute_recent_rate(history):,.1f}"
                metrics |= {name: f"{counters[name]:,}" for name in ("waiting", "error")}
                if freshness:
                    metrics |= {
                        "due": f"{freshness.due:,}",
                        "overdue": f"{freshness.overdue:,}",
                        "new/h": f"{freshness.new_per_hour:,.0f}",
                        "changed/h": f"{freshness.changed_per_hour:,.0f}",
                    }
        return metrics

    def _describe_state(self) -> str:
        if self._stop.is_set():
            return "Stopping"
        stopped = [name for name, process in self._processes.items() if not process.is_running]
        if stopped or not self._server_url:
            return f"Starting: {', '.join(stopped or ['serve'])}"
        return f"Search at {self._server_url}   Dashboard at {self._server_url}crawl"


def _print_line(line: str, *, prefix: str = "", file: TextIO | None = None) -> None:
    # The subprocesses keep running if the terminal or the pipe has been closed.
    with suppress(OSError):
        print(sanitize_line(prefix + line), file=file or sys.stderr, flush=True)
