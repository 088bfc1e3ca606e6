"""The pool of child processes that convert documents during a crawl."""

import asyncio
import signal
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from queue import LifoQueue

from searchengine.extract.documents.formats import DocumentKind
from searchengine.reasons import Reason
from searchengine.system.child_process import ChildExitedError, IsolatedProcess
from searchengine.system.process_pool import get_default_process_count


@dataclass(frozen=True, kw_only=True)
class DocumentLimits:
    timeout_seconds: float
    max_memory_bytes: int
    max_page_bytes: int


class ConverterPool:
    """One converter process for each core, and at least two. Each starts on its first use."""

    def __init__(self, limits: DocumentLimits) -> None:
        self._limits = limits
        self._processes = [
            IsolatedProcess(f"{__package__}.convert", str(limits.max_memory_bytes))
            for _ in range(max(2, get_default_process_count()))
        ]
        self._idle_processes: LifoQueue[IsolatedProcess] = LifoQueue()
        for process in self._processes:
            self._idle_processes.put(process)
        self._executor = ThreadPoolExecutor(len(self._processes), "documents")

    async def convert_document(
        self, body: bytes, kind: DocumentKind, content_type: str, url: str
    ) -> str | Reason:
        """Return the HTML page for the document `body`, or the reason why conversion failed.

        A reason with an empty cause means that `body` is not a document.
        """
        return await asyncio.get_running_loop().run_in_executor(
            self._executor, self._call_converter, body, kind, content_type, url
        )

    def _call_converter(self, body: bytes, *arguments: str) -> str | Reason:
        timeout_seconds = self._limits.timeout_seconds
        process = self._idle_processes.get()
        try:
            page, cause, detail = process.call_handler(
                timeout_seconds, body, *arguments, self._limits.max_page_bytes
            )
            return str(page) or Reason.from_detail(cause, detail)
        except ChildExitedError as error:
            if error.is_timeout:
                return Reason("too complex", f"conversion timed out after {timeout_seconds:g} s")
            # Native code aborts with one of these signals when an allocation fails.
            if -error.exit_code in (signal.SIGABRT, signal.SIGTRAP, signal.SIGILL):
                return Reason("too complex", "conversion exceeded DOCUMENT_MAX_MEMORY_BYTES")
            return Reason("broken document", "the converter process crashed")
        finally:
            self._idle_processes.put(process)

    def close(self) -> None:
        self._executor.shutdown(wait=False, cancel_futures=True)
        for process in self._processes:
            process.close()
