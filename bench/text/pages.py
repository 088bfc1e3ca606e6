"""Compare main text, dates and authors with trafilatura and resiliparse, on labelled pages.

python -m bench.text.pages --pages DIRECTORY
"""

import argparse
import os
import sys
import time
from collections import Counter
from statistics import fmean

import trafilatura
from resiliparse.extract.html2text import extract_plain_text

from bench.harness.table import Table
from bench.text.labelled import read_labelled_pages, score_text, split_words
from searchengine.extract.text import PageText

_COLUMN_FORMATS = {"Lost": ".1%", "Dates": ".1%", "Authors": ".1%", "ms a page": ".1f"}


def _extract_with_searchengine(page):
    article = PageText(page.body, page.url).build_article()
    return article.text, article.published, article.author


def _extract_with_trafilatura(page):
    return trafilatura.extract(page.body.decode(), page.url) or "", None, None


def _extract_with_resiliparse(page):
    return extract_plain_text(page.body.decode(), main_content=True), None, None


EXTRACTORS = {
    "searchengine": _extract_with_searchengine,
    "trafilatura": _extract_with_trafilatura,
    "resiliparse": _extract_with_resiliparse,
}


def has_same_names(actual, expected):
    actual_words, expected_words = (
        {*split_words((names or "").lower())} - {"and"} for names in (actual, expected)
    )
    return actual_words == expected_words


def _measure_page(page, name):
    """Return each metric of the extractor `name` on `page`, or None where it does not apply."""
    start_time = time.process_time()
    text, date, author = EXTRACTORS[name](page)
    seconds = time.process_time() - start_time
    if name == "trafilatura":  # Its metadata is not timed.
        metadata = trafilatura.extract_metadata(page.body.decode(), page.url)
        date, author = metadata.date, metadata.author
    f1, recall = score_text(text, page.text)
    is_wcxb = page.source.startswith("wcxb")
    metrics = {
        "WCXB": (is_wcxb, f1),
        "Its articles": (is_wcxb and page.kind == "article", f1),
        "Chinese": (page.is_chinese, f1),
        "Other": (not is_wcxb and not page.is_chinese, f1),
        "Lost": (is_wcxb, recall < 0.5),
        "Dates": (page.date, date == page.date),
        "Authors": (page.author, has_same_names(author, page.author)),
        "ms a page": (True, seconds * 1000),
    }
    return {column: value if applies else None for column, (applies, value) in metrics.items()}


def _format_cell(column, rows):
    values = [row[column] for row in rows if row[column] is not None]
    return format(fmean(values), _COLUMN_FORMATS.get(column, ".3f")) if any(values) else ""


def main(argv):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pages", default=os.environ.get("BENCH_PAGES"), metavar="DIRECTORY")
    directory = parser.parse_args(argv).pages
    if not directory:
        print("Skipped: pass a directory of labelled pages in --pages or BENCH_PAGES.")
        return 0
    measurements = {}
    page_counts = Counter()
    for page in read_labelled_pages(directory):
        subsets = ["all", "set aside"] if page.is_held_out else ["all"]
        page_counts.update(subsets)
        for name in EXTRACTORS:
            row = _measure_page(page, name)
            for subset in subsets:
                measurements.setdefault((subset, name), []).append(row)
    table = Table("Pages", "Extractor", *row, label_count=2, label_width=14)
    for (subset, name), rows in measurements.items():
        table.print_row(
            f"{subset}, {page_counts[subset]:,}",
            name,
            *(_format_cell(column, rows) for column in row),
        )
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
