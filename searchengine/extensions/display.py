"""The live progress display for a terminal. It is a separate module as rich is slow to import."""

import logging
import sys
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Self

from rich.console import Console, Group
from rich.live import Live
from rich.table import Table
from rich.text import Text


class Display:
    """A context manager that shows a table of metrics on stderr, with log lines scrolling above."""

    def __init__(self) -> None:
        console = Console(file=sys.stderr)
        self._live = Live(
            console=console, auto_refresh=False, transient=True, redirect_stdout=False
        )
        self._exit_stack = ExitStack()

    def __enter__(self) -> Self:
        original_stderr = sys.stderr
        self._exit_stack.enter_context(self._live)
        for handler in logging.root.handlers:
            if isinstance(handler, logging.StreamHandler) and handler.stream is original_stderr:
                handler.setStream(sys.stderr)
                self._exit_stack.callback(handler.setStream, original_stderr)
        return self

    def __exit__(self, *_: object) -> None:
        self._exit_stack.close()

    def show_metrics(self, metrics: Mapping[str, str], elapsed: str, status: str) -> None:
        table = Table(box=None, header_style="dim", pad_edge=False)
        for name in ("time", *metrics):
            table.add_column(name, justify="right")
        table.add_row(elapsed, *metrics.values(), style="bold")
        self._live.update(Group(table, Text(status, style="yellow")), refresh=True)
