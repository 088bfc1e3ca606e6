"""Crawl real documents, and search them for phrases from the HTML edition of the same book.

The PDFs are those of the Debian Reference. LibreOffice generates the other formats from one of its
chapters.
"""

import shutil
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory

from lxml import html

from bench.harness import nginx, webs
from bench.harness.crawlers import build_searchengine_command
from bench.harness.process import SEARCHENGINE, measure_command
from bench.harness.table import Table
from bench.text.sites import PHRASE, is_phrase_searchable
from searchengine.search.query.searcher import Searcher
from searchengine.store import Corpus

_BOOK_DIRECTORY = webs.MANUALS[2].parent
_MAX_PHRASES = 300


def _read_paragraphs(path):
    return [" ".join(paragraph.text_content().split()) for paragraph in html.parse(path).iter("p")]


def _write_documents(directory):
    """Write the documents to `directory`. Return the expected paragraphs for each file name."""
    files = {}
    for language in ("en", "zh-cn"):
        shutil.copy(_BOOK_DIRECTORY / f"debian-reference.{language}.pdf", directory)
        chapters = sorted(_BOOK_DIRECTORY.glob(f"ch*.{language}.html"))
        files[f"debian-reference.{language}.pdf"] = [
            text for chapter in chapters for text in _read_paragraphs(chapter)
        ]
        for suffix in ("docx", "doc", "odt", "rtf") if shutil.which("soffice") else ():
            options = ["--headless", "--infilter=HTML (StarWriter)", "--convert-to", suffix]
            source = shutil.copy(chapters[2], directory / f"{language}.html")
            subprocess.run(["soffice", *options, source], cwd=directory, capture_output=True)
            files[f"{language}.{suffix}"] = _read_paragraphs(source)
    (directory / "index.html").write_text("".join(f'<a href="{name}">file</a>' for name in files))
    return files


def main(argv):
    if not all(
        (_BOOK_DIRECTORY / f"debian-reference.{name}.pdf").exists() for name in ("en", "zh-cn")
    ):
        print("Skipped: debian-reference-en and debian-reference-zh-cn are not installed.")
        return 0
    with TemporaryDirectory(prefix="bench-documents-") as name:
        output_directory = Path(name)
        origin = f"http://{webs.get_address(0)}:{nginx.find_free_port()}"
        site_root = output_directory / webs.get_address(0)
        site_root.mkdir()
        files = _write_documents(site_root)
        with nginx.serve_files(
            output_directory, [origin + "/"], output_directory, webs.WebSpec("documents")
        ) as site:
            measure_command(
                [*build_searchengine_command(site, output_directory), "-s", "DOCUMENTS_ENABLED=1"],
                output_directory / "log",
            )
        measure_command(
            [*SEARCHENGINE, "index", "-s", f"DATA_DIR={output_directory}/data"],
            output_directory / "log",
        )
        table = Table("File", "Language", "Characters", "Found", label_count=2, label_width=26)
        with (
            Corpus(output_directory / "data") as corpus,
            closing(Searcher(output_directory / "data")) as searcher,
        ):
            for file_name, texts in files.items():
                document = corpus.get(f"{origin}/{file_name}")
                phrases = [phrase for text in texts for phrase in PHRASE.findall(text)[:1]]
                sample = Random(0).sample(phrases, min(_MAX_PHRASES, len(phrases)))
                hit_count = sum(
                    is_phrase_searchable(searcher, document.id, document.url, phrase)
                    for phrase in sample
                )
                table.print_row(
                    file_name,
                    document.language,
                    f"{len(document.text):,}",
                    f"{hit_count} of {len(sample)}",
                )
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
