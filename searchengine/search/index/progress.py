"""Reports the indexer's progress on standard error."""

import time
from typing import Self

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TaskID

from searchengine.system.terminal import sanitize_line

_LOG_INTERVAL_SECONDS = 5


class IndexProgress:
    """Receives the indexer's progress and messages. This base class discards them."""

    # Whether to report the routine stages, and the wait for a corpus.
    show_progress = True

    def report_progress(self, stage: str, done: int, total: int) -> None:
        pass

    def log_message(self, message: str) -> None:
        pass


class IndexDisplay(IndexProgress):
    """Shows progress bars on a terminal, and otherwise prints a line every few seconds."""

    def __init__(self, *, show_progress: bool = True) -> None:
        self.show_progress = show_progress
        self._console = Console(stderr=True, soft_wrap=True)
        self._bars = Progress(
            *Progress.get_default_columns(),
            MofNCompleteColumn(),
            console=self._console,
            transient=True,
            refresh_per_second=4,
        )
        self._tasks: dict[str, TaskID] = {}
        self._last_log_time = time.monotonic()

    def report_progress(self, stage: str, done: int, total: int) -> None:
        if not self.show_progress:
            return
        if self._console.is_interactive:
            if stage not in self._tasks:
                self._bars.start()
                self._tasks[stage] = self._bars.add_task(stage)
            self._bars.update(self._tasks[stage], completed=done, total=total)
        elif done == total or time.monotonic() - self._last_log_time > _LOG_INTERVAL_SECONDS:
            self._last_log_time = time.monotonic()
            self.log_message(f"{stage}: {done:,} of {total:,}")

    def log_message(self, message: str) -> None:
        self._console.out(sanitize_line(message), highlight=False)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._tasks:
            self._bars.stop()
