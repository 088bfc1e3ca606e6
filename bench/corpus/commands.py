"""Measure the wall time and peak memory of each command and of the reader API on generated corpora.

Each result includes startup and worker processes. Pages are 4 KB, with 20 links. With --real, the
pages of BENCH_PAGES are repeated instead, and each copy has its own links and one unique line.
"""

import argparse
import shutil
import sys
from contextlib import closing
from itertools import batched
from pathlib import Path
from tempfile import TemporaryDirectory

from bench.harness.pages import PageGenerator
from bench.harness.process import SEARCHENGINE, measure_command
from bench.harness.real_pages import load_page_template, load_real_pages
from bench.harness.table import Table
from searchengine.store.writer import CorpusWriter, PageWrite

_OPEN_CORPUS = "import sys; from searchengine.store import Corpus; corpus = Corpus(sys.argv[1])\n"
_ITERATE_SCRIPT = _OPEN_CORPUS + "for _ in corpus: pass"
# Each iteration gets one document by id and then by URL.
_GET_SCRIPT = (
    _OPEN_CORPUS
    + "for index in range(1000):\n"
    + "    corpus.get(corpus.get(index * 7919 % corpus.get_last_id() + 1).url)"
)
_BATCH_SIZE = 500


def _get_url(page_index: int) -> str:
    return f"http://site{page_index % 100}.test/news/{page_index}.html"


def generate_corpus(data_directory: Path, page_count: int, use_real_pages: bool) -> None:
    """Write a corpus of ``page_count`` pages that link to each other to ``data_directory``."""
    generator = PageGenerator()

    def choose_links(count: int) -> list[str]:
        return [_get_url(index) for index in generator.rng.choices(range(page_count), k=count)]

    def generate_page_write(index: int) -> PageWrite:
        if use_real_pages:
            template = load_page_template(index % len(load_real_pages()))
            links = choose_links(template.link_count)
            html = template.render_html(str(index), links, [])
        else:
            links = choose_links(20)
            html = generator.generate_page(str(index), links, 4000)
        return PageWrite.from_html(_get_url(index), html.decode(), links)

    with closing(CorpusWriter(data_directory, job="bench")) as writer:
        for indexes in batched(range(page_count), _BATCH_SIZE, strict=False):
            writer.write_pages([generate_page_write(index) for index in indexes])


def _build_commands(data_directory: Path) -> dict[str, list[str]]:
    """Return the commands to measure, by label, in the order in which they must run."""

    def build_command(*arguments: str, target: Path = data_directory) -> list[str]:
        return [*SEARCHENGINE, *arguments, "-s", f"DATA_DIR={target}"]

    merged_directory = data_directory.with_name("merged")
    return {
        "status": build_command("status"),
        "show": build_command("show", _get_url(1)),
        "verify": build_command("verify"),
        "merge": build_command("merge", str(data_directory), target=merged_directory),
        **{
            f"export {suffix}": build_command("export", "-o", f"{data_directory}{suffix}")
            for suffix in (".warc.gz", ".jsonl", ".parquet", ".tsv")
        },
        "index": build_command("index"),
        "search": build_command("search", "人工智能 芯片"),
        "reader: iterate": [sys.executable, "-c", _ITERATE_SCRIPT, str(data_directory)],
        "reader: 2,000 gets": [sys.executable, "-c", _GET_SCRIPT, str(data_directory)],
        "remove": build_command("remove", "site1.test"),
        "compact": build_command("compact"),
        "compact --compress": build_command("compact", "--compress"),
    }


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench commands", description=__doc__)
    parser.add_argument("--sizes", nargs="+", type=int, default=[10_000, 100_000])
    parser.add_argument("--real", action="store_true", help="use the pages of BENCH_PAGES")
    parser.add_argument("--skip", nargs="+", default=[], metavar="COMMAND")
    options = parser.parse_args(argv)
    print(__doc__)
    table = Table("Command", "Documents", "Wall s", "Peak MB", label_width=18)
    has_failed = False
    for page_count in options.sizes:
        with TemporaryDirectory(prefix="bench-commands-") as directory_name:
            directory = Path(directory_name)
            output_path = directory / "output"
            generate_corpus(directory / "data", page_count, options.real)
            for label, command in _build_commands(directory / "data").items():
                if label.startswith(tuple(options.skip)):
                    continue
                usage = measure_command(command, output_path)
                shutil.rmtree(directory / "merged", ignore_errors=True)
                for export_path in directory.glob("data.*"):
                    export_path.unlink()
                if usage.exit_code:
                    has_failed = True
                    cells = ["failed"]
                    print(output_path.read_text(errors="replace")[-500:], file=sys.stderr)
                else:
                    cells = [f"{usage.wall_seconds:.1f}", usage.peak_bytes // 10**6]
                table.print_row(label, f"{page_count:,}", *cells)
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
