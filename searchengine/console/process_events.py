"""Typed events that the subprocesses of `run` send to it.

`run` passes the write end of a pipe to its subprocesses. Each event is one line of JSON, short
enough to be written atomically.
"""

import os
from contextlib import suppress
from typing import NamedTuple

import orjson

EVENT_FD_VARIABLE = "SEARCHENGINE_EVENT_FD"
# No less than the capacity of a pipe, so that a read never ends in the middle of an event.
_READ_BYTES = 1 << 20


class ServerListening(NamedTuple):
    url: str


class IndexUpdated(NamedTuple):
    page_count: int


type ProcessEvent = ServerListening | IndexUpdated

_EVENT_TYPES = (ServerListening, IndexUpdated)


def is_supervised() -> bool:
    """Return whether `run` started this process, and therefore displays its progress."""
    return EVENT_FD_VARIABLE in os.environ


def report_event(event: ProcessEvent, text: str) -> None:
    """Send `event` to `run` if it started this process. Otherwise print `text`."""
    if is_supervised():
        line = orjson.dumps([_EVENT_TYPES.index(type(event)), *event]) + b"\n"
        with suppress(BrokenPipeError):
            os.write(int(os.environ[EVENT_FD_VARIABLE]), line)
    else:
        print(text, flush=True)


def read_events(read_fd: int) -> list[ProcessEvent]:
    rows = map(orjson.loads, os.read(read_fd, _READ_BYTES).splitlines())
    return [_EVENT_TYPES[type_index](*fields) for type_index, *fields in rows]
