"""The coordinator's handle on one worker process, and the thread that serves its calls."""

import asyncio
import signal
import subprocess
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Pipe

from searchengine import __version__
from searchengine.frontier.sync_batch import SyncBatch
from searchengine.system.child_process import start_module
from searchengine.workers.messages import (
    Call,
    Closed,
    MetadataUpdate,
    Notification,
    Report,
    WorkerSpec,
)

_MAIN_MODULE = "searchengine.worker_main"

_EXIT_TIMEOUT_SECONDS = 5


class WorkerProcess:
    """Starts a worker with `spec`. It must be created on the event loop.

    `handle_call` runs on this worker's own thread, so that no sync waits for the event loop.
    `handle_notification` runs on the event loop.
    """

    def __init__(
        self,
        spec: WorkerSpec,
        handle_call: Callable[[WorkerProcess, Call], object],
        handle_notification: Callable[[WorkerProcess, Notification], None],
    ) -> None:
        self._handle_call = handle_call
        self._handle_notification = handle_notification
        self._loop = asyncio.get_running_loop()
        self._connection, child_end = Pipe()
        with child_end:
            self._process = start_module(
                [_MAIN_MODULE, __version__, str(child_end.fileno())],
                subprocess.DEVNULL,
                child_end.fileno(),
                *spec.address_slot_descriptors,
                stderr_fd=None,
            )
        self.pid = self._process.pid
        # Whether it has made its first sync, and whether it has been told to stop.
        self.has_joined = False
        self.is_stopping = False
        self.report = Report()
        self.last_message: Closed | None = None
        # The coordinator's running time since the last report, or since the request to stop.
        self.waited_seconds = 0.0
        # Resolved when the worker has disconnected, with the exception if a call failed.
        self._disconnected: asyncio.Future[Exception | None] = self._loop.create_future()
        threading.Thread(
            target=self._serve_messages, args=[spec], name="worker", daemon=True
        ).start()

    def _serve_messages(self, spec: WorkerSpec) -> None:
        call_error = None
        try:
            self._send_message(spec)
            while (message := self._receive_message()) is not None:
                if isinstance(message, SyncBatch | MetadataUpdate):
                    self._send_message(self._handle_call(self, message))
                    self.has_joined |= isinstance(message, SyncBatch)
                else:
                    self._loop.call_soon_threadsafe(self._handle_notification, self, message)
        except Exception as error:
            call_error = error
        with suppress(RuntimeError):  # A forced shutdown has closed the event loop.
            self._loop.call_soon_threadsafe(self._disconnected.set_result, call_error)

    def _send_message(self, message: object) -> None:
        with suppress(OSError):  # The worker has died, which the next read reports.
            self._connection.send(message)

    def _receive_message(self) -> Call | Notification | None:
        with suppress(EOFError, OSError):
            message: Call | Notification = self._connection.recv()
            return message
        return None

    def request_stop(self) -> None:
        """Make the worker finish its requests, release its hosts and exit."""
        if not self.is_stopping:
            self.is_stopping = True
            self.waited_seconds = 0
            self._process.send_signal(signal.SIGTERM)

    def kill(self) -> None:
        self._process.kill()

    async def wait_for_exit(self) -> int:
        """Wait until the worker has exited, and return its exit code.

        If one of its calls fails, it is disconnected, and that exception is raised.
        """
        call_error = await asyncio.shield(self._disconnected)
        self._connection.close()
        with suppress(subprocess.TimeoutExpired):
            await asyncio.to_thread(self._process.wait, _EXIT_TIMEOUT_SECONDS)
        exit_code = await asyncio.to_thread(self._process.close)
        if call_error:
            raise call_error
        return exit_code
