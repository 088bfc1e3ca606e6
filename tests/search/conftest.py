"""Helpers that build a corpus with its index, and run commands and HTTP requests against it."""

import http.client
import json
import os
import re
import subprocess
from contextlib import closing, contextmanager
from itertools import count
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory
from urllib.parse import urlencode

from searchengine.extract.page import ParseOptions, build_parsed_page
from searchengine.extract.scan import scan_page
from searchengine.search.index.indexer import Indexer
from searchengine.search.query.searcher import Searcher
from searchengine.store.writer import CorpusWriter, PageWrite
from tests.project import Project

_job_numbers = count()
# A command's preamble, which separates the two streams that `Project` sends to one log.
_REDIRECT_OUTPUT = """
import os
os.dup2(os.open("stdout", os.O_WRONLY), 1)
os.dup2(os.open("stderr", os.O_WRONLY), 2)
"""


def make_url(name):
    return name if "://" in name else f"http://site.test/{name}"


def make_page_write(name, html, **attributes):
    """Return the write that a crawl makes for `html`, or for a removed page if it is None."""
    url = make_url(name)
    if html is None:
        return PageWrite(url)
    links = build_parsed_page(scan_page(html.encode(), url, "utf-8"), "utf-8", ParseOptions()).links
    page_write = PageWrite.from_html(url, html, links)
    for attribute, value in attributes.items():
        assert hasattr(page_write, attribute), f"PageWrite has no attribute {attribute}"
        setattr(page_write, attribute, value)
    return page_write


def make_prose(seed, word_count=200):
    rng = Random(seed)
    return " ".join("".join(rng.choices("bcdfghklmnpqrtvwxz", k=6)) for _ in range(word_count))


def list_highlights(highlighted):
    return [text for text, is_match in highlighted.iter_segments() if is_match]


class Engine:
    """A corpus and its index in `data_dir`. `settings` are passed to every command."""

    def __init__(self, data_dir):
        self.data_dir = data_dir
        self.searcher = Searcher(data_dir)
        self.settings = {"DATA_DIR": data_dir}

    def store_pages(self, pages, **options):
        """Store `pages`, which is a list of writes, or a mapping of names to HTML."""
        if isinstance(pages, dict):
            pages = [make_page_write(name, html) for name, html in pages.items()]
        job = f"job {next(_job_numbers)}"
        with closing(CorpusWriter(self.data_dir, job=job, **options)) as writer:
            return writer.write_pages(pages)

    def update_index(self, pages=None, **options):
        if pages is not None:
            self.store_pages(pages)
        with closing(Indexer(self.data_dir, **{"worker_count": 1, **options})) as indexer:
            return indexer.update()

    def find_urls(self, query, **options):
        """Return the names of the results, without partial matches that follow complete ones."""
        response = self.searcher.search(query, **options)
        return [
            result.url.removeprefix(make_url(""))
            for result in response.results
            if response.is_partial or not result.is_partial
        ]

    @contextmanager
    def _launch_command(self, arguments, create_output):
        """Yield a process, and the paths of its two outputs, which `create_output` creates."""
        with TemporaryDirectory() as directory, closing(Project(Path(directory))) as project:
            paths = Path(directory, "stdout"), Path(directory, "stderr")
            for path in paths:
                create_output(path)
            run = project.start(*arguments, preamble=_REDIRECT_OUTPUT, **self.settings)
            yield run.process, *paths

    def run_command(self, *arguments):
        """Run a command to its end, and return a `CompletedProcess` with its output as text."""
        with self._launch_command(arguments, Path.touch) as (process, stdout_path, stderr_path):
            status = process.wait(90)
            return subprocess.CompletedProcess(
                arguments, status, stdout_path.read_text(), stderr_path.read_text()
            )

    @contextmanager
    def start_command(self, *arguments):
        """Yield a running command whose `stdout` and `stderr` are pipes, and kill it afterwards."""
        with (
            self._launch_command(arguments, os.mkfifo) as (process, stdout_path, stderr_path),
            stdout_path.open() as process.stdout,
            stderr_path.open() as process.stderr,
        ):
            yield process

    @contextmanager
    def start_server(self, *arguments):
        """Yield a client of `serve`, and assert afterwards that the server exits cleanly."""
        with self.start_command("serve", "--port", "0", *arguments) as process:
            yield Client(read_server_port(process))
            process.terminate()
            assert process.wait(30) == 0
            assert process.stderr.read() == ""


def create_indexed_engine(tmp_path_factory, pages):
    engine = Engine(tmp_path_factory.mktemp("data"))
    engine.update_index(pages)
    return engine


def read_server_port(process):
    return int(re.search(r"http://127\.0\.0\.1:(\d+)", process.stdout.readline())[1])


class Client:
    """An HTTP client for a `serve` process on the loopback address."""

    def __init__(self, port):
        self.port = port
        self.url = f"http://127.0.0.1:{port}"

    def get(self, path, **headers):
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)) as connection:
            connection.request("GET", path, headers=headers)
            response = connection.getresponse()
            response.text = response.read().decode()
        return response

    def search(self, query, **parameters):
        return json.loads(self.get(f"/api/search?{urlencode({'q': query, **parameters})}").text)
