"""Measures the precision and recall of near-duplicate clusters, on manuals with generated edits.

python -m bench search_duplicates /usr/share/doc/postgresql-doc-15/html /usr/share/debian-reference

The labels are generated. Two pages are duplicates only if they come from the same article.
"""

import argparse
import sqlite3
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from html import escape
from itertools import combinations
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory

import lxml.html

from bench.harness.table import Table
from bench.search.corpus import store_pages
from bench.search.quality import iter_manual_pages, parse_html
from searchengine.search.index.indexer import Indexer
from searchengine.store import Corpus
from searchengine.store.writer import PageWrite

_MIN_TEXT_BYTES = 300
# Selects the article element of a Sphinx or a DocBook page.
_ARTICLE_XPATH = (
    "//div[@role='main'] | /html/body[not(.//@role='main')]/div[not(contains(@class, 'nav'))]"
)


def _serialize_element(element) -> str:
    return lxml.html.tostring(element, encoding="unicode", with_tail=False)


def iter_articles(directory: Path) -> Iterator[tuple[str, str, str]]:
    """Yield the title, article HTML and full HTML of each page with enough text outside links."""
    for _, body in iter_manual_pages(directory):
        tree = parse_html(body)
        for part in tree.xpath(_ARTICLE_XPATH)[-1:]:
            if len("".join(part.xpath(".//text()[not(ancestor::a)]")).encode()) >= _MIN_TEXT_BYTES:
                yield (
                    tree.findtext(".//title") or "",
                    _serialize_element(part),
                    body.decode(errors="replace"),
                )


class Editor:
    """Generates near duplicates of articles, with filler text from `texts`."""

    def __init__(self, texts: list[str], seed: int) -> None:
        self.rng = Random(seed)
        self._filler = " ".join(" ".join(texts).split())

    def make_filler(self, length: int) -> str:
        start = self.rng.randrange(len(self._filler) - length)
        return escape(self._filler[start : start + length])

    def add_timestamp(self, title: str, article: str, page: str) -> str:
        day = self.rng.randint(1, 28)
        views = self.rng.randint(1, 99999)
        return f"{page}<p>Updated 2026-03-{day:02} 08:30, {views} views</p>"

    def replace_template(self, title: str, article: str, page: str) -> str:
        """Return `article` with another site's menus, and a note that is not marked boilerplate."""
        menu = "".join(f'<li><a href="/{n}">{self.make_filler(15)}</a></li>' for n in range(30))
        return (
            f"<title>{escape(title)} | Mirror</title><div><ul>{menu}</ul></div><div>{article}</div>"
            f"<div>{self.make_filler(60)}</div><footer>{self.make_filler(300)}</footer>"
        )

    def add_typos(self, title: str, article: str, page: str) -> str:
        """Return `article` with one character in 300 replaced."""
        tree = lxml.html.fragment_fromstring(article)
        for element in tree.iter("p", "pre", "td", "li"):
            if element.text:
                element.text = "".join(
                    "x" if self.rng.random() < 1 / 300 else char for char in element.text
                )
        return f"<title>{escape(title)}</title>{_serialize_element(tree)}"

    def add_paragraph(self, title: str, article: str, page: str) -> str:
        """Return `article` with a new paragraph that is 5% of its length."""
        length = len(" ".join(lxml.html.fromstring(article).text_content().split())) // 20
        return f"<title>{escape(title)}</title>{article}<p>{self.make_filler(length)}</p>"


def make_labelled_pages(directory: Path, seed: int) -> list[tuple[str, str, object, str]]:
    """Return the URL, HTML, cluster label and kind of each original and generated page."""
    originals = list(iter_articles(directory))
    editor = Editor(
        [lxml.html.fromstring(html).text_content() for _, html, _ in originals[:400]], seed
    )
    pages = [
        (f"http://manual.test/{number}", html, number, "original")
        for number, (_, _, html) in enumerate(originals)
    ]
    edits = [editor.add_timestamp, editor.replace_template, editor.add_typos, editor.add_paragraph]
    for number in editor.rng.sample(range(len(originals)), min(300, len(originals) // 2)):
        for edit in editor.rng.sample(edits, 2):
            host = "mirror" if edit == editor.replace_template else "manual"
            url = f"http://{host}.test/{edit.__name__}/{number}"
            pages.append((url, edit(*originals[number]), number, edit.__name__))
    # The hard case: short, distinct pages with one long template that is not marked as boilerplate.
    template = editor.make_filler(3000)
    for number, title in enumerate(dict.fromkeys(title for title, _, _ in originals[:100])):
        text = editor.make_filler(150)
        html = f"<title>{escape(title)} - Shop</title><p>{text}</p><p>{template}</p>"
        pages.append((f"http://shop.test/{number}", html, f"shop {number}", "template only"))
    editor.rng.shuffle(pages)
    return pages


def _list_duplicate_pairs(labels: dict[str, object]) -> set[tuple[str, str]]:
    clusters = defaultdict(list)
    for url, label in sorted(labels.items()):
        clusters[label].append(url)
    return {pair for urls in clusters.values() for pair in combinations(urls, 2)}


def detect_clusters(pages: list[tuple[str, str, object, str]]) -> dict[str, object]:
    with TemporaryDirectory() as data_dir:
        store_pages(Path(data_dir), (PageWrite.from_html(url, html) for url, html, _, _ in pages))
        with closing(Indexer(Path(data_dir))) as indexer:
            indexer.update()
        with (
            Corpus(data_dir) as corpus,
            closing(sqlite3.connect(f"{data_dir}/catalog.sqlite")) as db,
        ):
            original_ids = dict(db.execute("SELECT id, original FROM near_duplicates"))
            current = corpus.iter_current_rows()
            return {url: original_ids.get(row.id, row.id) for row, urls in current for url in urls}


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench search_duplicates", description=__doc__)
    parser.add_argument("manuals", type=Path, nargs="+", help="directories of HTML files")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(argv)
    headings = "pages", "true pairs", "precision", "recall", "template merges"
    table = Table("manual", *headings, label_width=20)
    for directory in options.manuals:
        pages = make_labelled_pages(directory, options.seed)
        expected = _list_duplicate_pairs({url: label for url, _, label, _ in pages})
        detected = _list_duplicate_pairs(detect_clusters(pages))
        merge_count = sum("shop.test" in first + second for first, second in detected)
        scores = (f"{len(expected & detected) / len(pairs):.3f}" for pairs in (detected, expected))
        name = directory.parent.name if directory.name == "html" else directory.name
        table.print_row(name, len(pages), len(expected), *scores, merge_count)


if __name__ == "__main__":
    main(sys.argv[1:])
