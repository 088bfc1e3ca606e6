"""A pool of `multiprocessing` workers that start on demand and are killed with their parent."""

import multiprocessing
import os
import signal
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor

from searchengine.errors import UserError
from searchengine.system.child_process import kill_on_pipe_close

SPAWN_CONTEXT = multiprocessing.get_context("spawn")
_MAX_DEFAULT_PROCESSES = 8
_MAX_BATCH_ITEMS = 100
_MAX_BATCH_BYTES = 1 << 20


def get_default_process_count() -> int:
    return min(os.process_cpu_count() or 1, _MAX_DEFAULT_PROCESSES)


def iter_batches[T](items: Iterable[T], get_size: Callable[[T], int]) -> Iterator[list[T]]:
    batch: list[T] = []
    batch_bytes = 0
    for item in items:
        batch.append(item)
        batch_bytes += get_size(item)
        if len(batch) == _MAX_BATCH_ITEMS or batch_bytes >= _MAX_BATCH_BYTES:
            yield batch
            batch = []
            batch_bytes = 0
    if batch:
        yield batch


def initialize_spawned_process() -> None:
    """Make this child of `SPAWN_CONTEXT` ignore Ctrl-C and exit with its parent."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if parent := multiprocessing.parent_process():
        kill_on_pipe_close(parent.sentinel, os.getpid())
        if not parent.is_alive():
            os._exit(1)


class ProcessPool:
    """Runs CPU-bound jobs on up to `process_count` worker processes."""

    def __init__(self, process_count: int) -> None:
        self.process_count = process_count
        self._executor: ProcessPoolExecutor | None = None

    def map_jobs[R](
        self, function: Callable[..., R], jobs: Iterable[object], *options: object, in_process: bool
    ) -> Iterator[R]:
        """Yield `function(job, *options)` for each of `jobs`, in order, reading only a few ahead.

        With `in_process`, the jobs run in this process. Raises UserError if a worker dies.
        """
        if in_process or self.process_count == 1:
            yield from (function(job, *options) for job in jobs)
            return
        futures: deque[Future[R]] = deque()
        try:
            for job in jobs:
                self._executor = self._executor or ProcessPoolExecutor(
                    self.process_count, SPAWN_CONTEXT, initialize_spawned_process
                )
                futures.append(self._executor.submit(function, job, *options))
                if len(futures) > 4 * self.process_count:
                    yield futures.popleft().result()
            while futures:
                yield futures.popleft().result()
        except BrokenExecutor as error:
            raise UserError("a worker process was killed; run the command again") from error

    def close(self) -> None:
        if self._executor:
            self._executor.shutdown(cancel_futures=True)
