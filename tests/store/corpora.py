"""Helpers that write a corpus, inspect its files, and kill an operation at a chosen step."""

import multiprocessing
import os
import re
import signal
import warnings
from compression import zstd
from contextlib import closing, suppress
from itertools import count
from pathlib import Path

from searchengine.store import Corpus
from searchengine.store.takedown import apply_removals, parse_removals
from searchengine.store.writer import CorpusWriter, PageWrite
from searchengine.system.database import Database

_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"


def build_write(name, text=None, links=()):
    """Return the write of a page at `http://a.test/{name}`."""
    return PageWrite.from_html(f"http://a.test/{name}", text or f"<p>第 {name} 页</p>", links)


def write_pages(directory, *writes, job="one", first_id=None, **options):
    """Commit `writes` as one group. With `first_id`, write as one worker of a shared crawl."""
    reserve_ids = (lambda *_: first_id) if first_id else None
    with closing(CorpusWriter(directory, job=job, reserve_ids=reserve_ids, **options)) as writer:
        return writer.write_pages(writes)


def remove_targets(directory, *targets):
    """Remove `targets`, which are URLs or hosts, from the corpus in `directory`."""
    apply_removals(directory, parse_removals(targets, []))


def read_record_files(directory):
    """Return the content of each `doc_id.bin` and uncompressed raw file, by path."""
    return {path: path.read_bytes() for path in directory.rglob("doc_*.bin")}


def read_current_urls(directory):
    with Corpus(directory) as corpus:
        return {url for _, urls in corpus.iter_with_urls() for url in urls}


def read_all_bytes(directory):
    """Return the lower-cased content of every file, and of every zstd frame inside one."""
    contents = []
    for path in filter(Path.is_file, directory.rglob("*")):
        content = path.read_bytes()
        contents.append(content)
        for match in re.finditer(re.escape(_ZSTD_MAGIC), content):
            with suppress(zstd.ZstdError):
                contents.append(zstd.ZstdDecompressor().decompress(content[match.start() :]))
    return b"".join(contents).lower()


def run_until_killed(operation, step, *extra_functions):
    """Call `operation` in a forked process, and return whether it was killed before it finished.

    The process gets SIGKILL at its `step`th call of `os.fsync`, `os.replace`, `os.writev` or one of
    `extra_functions`, which are names in `os`, or "transaction" for `Database.transaction`.
    """
    call_numbers = count(1)

    def add_kill_point(function):
        def call_or_kill(*arguments, **keywords):
            if next(call_numbers) == step:
                os.kill(os.getpid(), signal.SIGKILL)
            return function(*arguments, **keywords)

        return call_or_kill

    def run_operation():
        for name in ("fsync", "replace", "writev", *extra_functions):
            owner = Database if name == "transaction" else os
            setattr(owner, name, add_kill_point(getattr(owner, name)))
        operation()

    process = multiprocessing.get_context("fork").Process(target=run_operation, daemon=True)
    # Python warns of a fork beside the idle thread pools of libraries, which the child never uses.
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        process.start()
    process.join()
    assert process.exitcode in (0, -signal.SIGKILL)
    return bool(process.exitcode)
