"""Crawl, index and search a small site on loopback, made of sample articles and the docs."""

import argparse
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from collections.abc import Iterator
from functools import partial
from html import escape
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Thread
from typing import NamedTuple

from markdown_it import MarkdownIt

from bench.harness.process import PROJECT_DIRECTORY, SEARCHENGINE

_PAGE_TEMPLATE = """<!doctype html><meta charset="utf-8"><title>{title} - The demo</title>{meta}
<nav><a href="/">Home</a></nav><main>{body}</main><footer>The searchengine demo</footer>"""
# This file marks a directory that the demo created, and may therefore delete.
_MARKER_NAME = ".demo"


class _SourcePage(NamedTuple):
    path: str
    # An ISO date, or "" for a page that has none.
    published: str
    markdown: str


class _QuietRequestHandler(SimpleHTTPRequestHandler):
    def log_message(self, *_: object) -> None:
        pass


def _iter_source_pages() -> Iterator[_SourcePage]:
    """Yield the articles in ``articles.toml``, and then the pages of the project's docs."""
    articles = tomllib.loads(Path(__file__).with_name("articles.toml").read_text("utf-8"))
    for number, article in enumerate(articles["article"], 1):
        markdown = f"# {article['title']}\n\n{article['text']}"
        yield _SourcePage(f"articles/{number}.html", article["day"], markdown)
    for path in sorted((PROJECT_DIRECTORY / "docs").rglob("*.md")):
        markdown = re.sub(r"\.md(?=[)#])", ".html", path.read_text("utf-8"))
        html_path = path.relative_to(PROJECT_DIRECTORY).with_suffix(".html")
        yield _SourcePage(str(html_path), "", markdown)


def _write_site(root: Path) -> None:
    """Write each source page as HTML under ``root``, with a front page that links to all."""
    renderer = MarkdownIt("js-default")
    list_items = []
    for page in _iter_source_pages():
        title = escape(page.markdown.partition("\n")[0].lstrip("# "))
        meta = ""
        if page.published:
            meta = f'<meta property="article:published_time" content="{page.published}">'
        html = _PAGE_TEMPLATE.format(title=title, meta=meta, body=renderer.render(page.markdown))
        path = root / page.path
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(html, "utf-8")
        list_items.append(f'<li><a href="/{page.path}">{title}</a>')
    html = _PAGE_TEMPLATE.format(title="Contents", meta="", body=f"<ul>{''.join(list_items)}</ul>")
    (root / "index.html").write_text(html, "utf-8")


def _run_command(data_directory: Path, *arguments: str) -> None:
    """Print and run a ``searchengine`` command on ``data_directory``. Exit if it fails."""
    arguments = (*arguments, "-s", f"DATA_DIR={data_directory}")
    print(f"\n$ searchengine {shlex.join(arguments)}", flush=True)
    exit_code = subprocess.run([*SEARCHENGINE, *arguments]).returncode
    if exit_code:
        sys.exit(exit_code)


def _crawl_site(data_directory: Path) -> None:
    """Serve the demo site on a free port, and crawl it into ``data_directory``."""
    with (
        TemporaryDirectory(prefix="demo-web-") as root,
        ThreadingHTTPServer(
            ("127.0.0.1", 0), partial(_QuietRequestHandler, directory=root)
        ) as server,
    ):
        origin = f"http://127.0.0.1:{server.server_port}"
        _write_site(Path(root))
        Thread(target=server.serve_forever, daemon=True).start()
        arguments = ("-a", f"seeds={origin}/", "-a", "scope=host", "-s", "DOWNLOAD_DELAY=0")
        try:
            _run_command(data_directory, "crawl", "portal", *arguments)
        finally:
            server.shutdown()


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.demo.run", description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("demo-data"), help="corpus directory")
    directory = parser.parse_args(argv).data
    if (directory / _MARKER_NAME).exists():
        shutil.rmtree(directory)
    elif directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
        parser.error(f"{directory} was not created by the demo; pass another directory with --data")
    directory.mkdir(parents=True, exist_ok=True)
    (directory / _MARKER_NAME).touch()
    _crawl_site(directory)
    _run_command(directory, "index")
    _run_command(directory, "search", "熊猫吃什么", "--limit", "2")
    _run_command(directory, "search", "bloom fliter", "--limit", "2")
    program = Path(sys.executable).with_name("searchengine")
    serve_command = f"{program} serve -s DATA_DIR={shlex.quote(str(directory))}"
    print(f"\nTo search in a browser:\n\n    {serve_command}")
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
