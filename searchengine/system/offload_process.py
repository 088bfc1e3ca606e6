"""A child process that takes CPU-bound work off an event loop, as long as it has capacity.

The input goes through shared memory. A socket's buffer holds less than one web page, so the child
would have to wait for the next iteration of the event loop to get the remainder.
"""

import asyncio
import mmap
import os
import socket
from collections import deque
from contextlib import ExitStack, suppress
from tempfile import TemporaryFile
from typing import Any, NamedTuple

import orjson

from searchengine.system.child_process import encode_json_line, start_module


class _Call(NamedTuple):
    # The range of the shared memory that holds the call's input.
    start: int
    end: int
    result: asyncio.Future[Any]


class OffloadProcess(asyncio.Protocol):
    """Submits calls to a child without blocking. At most `buffer_size` bytes of input are queued.

    The child is not restarted: a caller that gets no result does the work itself.
    """

    def __init__(self, buffer_size: int) -> None:
        self._buffer_size = buffer_size
        self._calls: deque[_Call] = deque()
        self._unsent_lines: list[bytes] = []
        self._is_ready = False

    async def run(self, module: str) -> None:
        """Run `module`, which calls `serve_offloaded_calls`, until it exits or this is cancelled.

        Returns at once if the child cannot be started.
        """
        loop = asyncio.get_running_loop()
        self._disconnected = loop.create_future()
        self._partial_line = b""
        parent_end, child_end = socket.socketpair()
        with suppress(OSError), parent_end, child_end, ExitStack() as stack:
            memory_fd = stack.enter_context(TemporaryFile(dir="/dev/shm")).fileno()
            os.posix_fallocate(memory_fd, 0, self._buffer_size)
            self._memory = stack.enter_context(mmap.mmap(memory_fd, self._buffer_size))
            process = start_module([module, str(memory_fd)], child_end.fileno(), memory_fd)
            stack.callback(process.close)
            stack.callback(self._abandon_calls)
            child_end.close()
            self._transport, _ = await loop.create_unix_connection(lambda: self, sock=parent_end)
            stack.callback(self._transport.abort)
            await self._disconnected

    def _abandon_calls(self) -> None:
        self._is_ready = False
        while self._calls:
            self._resolve_oldest_call(None)

    def submit_call(self, data: bytes, *arguments: object) -> asyncio.Future[Any] | None:
        """Return a future of the child's `handler(data, *arguments)`, or None if it is unavailable.

        The child is unavailable while it is not running or its buffer is full. The arguments and
        the result are passed as JSON. The result is None if the handler raises or the child dies.
        """
        start = self._find_free_offset(len(data)) if self._is_ready else None
        if start is None:
            return None
        end = start + len(data)
        self._memory[start:end] = data
        if not self._unsent_lines:
            asyncio.get_running_loop().call_soon(self._flush_calls)
        self._unsent_lines.append(encode_json_line([start, end, *arguments]))
        self._calls.append(_Call(start, end, asyncio.get_running_loop().create_future()))
        return self._calls[-1].result

    def _flush_calls(self) -> None:
        # One write for all calls of a loop iteration, since each write may wake the child.
        if self._is_ready:
            self._transport.write(b"".join(self._unsent_lines))
        self._unsent_lines.clear()

    def _find_free_offset(self, size: int) -> int | None:
        # Calls complete in order, so the memory is a ring buffer.
        if not self._calls:
            return 0 if size <= self._buffer_size else None
        head, tail = self._calls[0].start, self._calls[-1].end
        if tail > head and tail + size > self._buffer_size:
            tail = 0
        return tail if size and (tail > head or tail + size <= head) else None

    def data_received(self, data: bytes) -> None:
        *lines, self._partial_line = (self._partial_line + data).split(b"\n")
        for line in lines:
            if line:
                self._resolve_oldest_call(orjson.loads(line))
            else:
                self._is_ready = not self._disconnected.done()

    def _resolve_oldest_call(self, result: object) -> None:
        future = self._calls.popleft().result
        if not future.done():
            future.set_result(result)

    def connection_lost(self, exc: Exception | None) -> None:
        self._is_ready = False
        if not self._disconnected.done():
            self._disconnected.set_result(None)
