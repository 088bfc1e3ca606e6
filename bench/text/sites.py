"""Crawl, export and search real manuals and wikis, and check the extracted text.

The benchmark locates each site's content by an XPath that the extractor does not receive. A line
outside the content that occurs on at least half of the pages is template text. A paragraph inside
it that occurs on under a quarter of the pages is unique text, and a sample of those paragraphs is
searched by phrase.
"""

import argparse
import re
import shutil
import sys
from collections import Counter
from contextlib import ExitStack, closing
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory

import orjson
from lxml import html

from bench.harness import nginx, webs
from bench.harness.crawlers import build_searchengine_command
from bench.harness.installs import INSTALLERS, generate_articles
from bench.harness.process import SEARCHENGINE, measure_command
from bench.harness.table import Table
from bench.text.labelled import split_words
from searchengine.search.query.searcher import Searcher
from searchengine.store import Corpus

_DOCBOOK_XPATH = "/html/body/div[not(starts-with(@class, 'nav') or @id='banner')]"
_HANDBOOK_DIRECTORY = Path("/usr/share/doc/debian-handbook/html")
MANUALS = {
    "Python": (webs.MANUALS[0], "//div[@role='main']"),
    "PostgreSQL": (webs.MANUALS[1], _DOCBOOK_XPATH),
    "Reference, zh": (webs.MANUALS[2], _DOCBOOK_XPATH),
    "Handbook, en": (_HANDBOOK_DIRECTORY / "en-US/index.html", _DOCBOOK_XPATH),
    "Handbook, zh": (_HANDBOOK_DIRECTORY / "zh-CN/index.html", _DOCBOOK_XPATH),
}
APPLICATIONS = {
    "DokuWiki": "//div[contains(@class, 'page group')]",
    "MediaWiki": "//h1 | //div[@id='mw-content-text']",
    "WordPress": "//main",
}
_PARAGRAPH_XPATH = ".//p[not(.//p | .//pre | .//div)] | .//div[@class='para'][not(.//div | .//pre)]"
PHRASE = re.compile(r"(?<= )(?:[A-Za-z]+ ){7}[A-Za-z]+(?= )|[\u4e00-\u9fff]{10}")


def serve_site(stack, name, directory):
    """Serve the manual or application `name` from `directory` until `stack` closes."""
    origin = f"http://{webs.get_address(0)}:{nginx.find_free_port()}"
    options = {}
    if name in APPLICATIONS:
        installation = INSTALLERS[name](stack, directory, origin, generate_articles(60, 0))
        options["locations"] = installation.locations
        seed = origin + "/"
    else:
        front_page = MANUALS[name][0]
        if not front_page.exists():
            raise nginx.UnavailableError(f"{front_page.parent} is not installed")
        (directory / webs.get_address(0)).symlink_to(front_page.parent)
        seed = f"{origin}/{front_page.name}"
    server = nginx.serve_files(directory, [seed], directory, webs.WebSpec(name), **options)
    return stack.enter_context(server)


def _crawl_site(site, output_directory):
    """Crawl `site` as a new job, and return the number of records in the corpus."""
    shutil.rmtree(output_directory / "state", ignore_errors=True)
    measure_command(build_searchengine_command(site, output_directory), output_directory / "log")
    return (output_directory / "data/doc_id.bin").read_bytes().count(b"\n")


def _normalize_line(text):
    return " ".join(split_words(text.lower()))


def _iter_paragraphs(elements):
    """Yield the text of each paragraph in `elements` that is not mostly links."""
    for paragraph in (match for element in elements for match in element.xpath(_PARAGRAPH_XPATH)):
        text = paragraph.text_content()
        if 2 * sum(len(link.text_content()) for link in paragraph.iter("a")) < len(text):
            yield " ".join(text.split())


def _read_expected_text(data_directory, xpath):
    """Split each stored page at `xpath`, and return the content, unique text and template text.

    The content is a text for each document id, and the unique text is a list of (id, paragraph).
    """
    contents = {}
    paragraphs = []
    outside_line_counts = Counter()
    with Corpus(data_directory) as corpus:
        for document in corpus:
            tree = html.fromstring(document.body, parser=html.HTMLParser(encoding="utf-8"))
            elements = tree.xpath(xpath)
            if not elements:
                continue
            texts = (text for element in elements for text in element.itertext())
            contents[document.id] = _normalize_line(" ".join(texts))
            paragraphs += ((document.id, text) for text in sorted({*_iter_paragraphs(elements)}))
            for element in elements:
                element.drop_tree()
            outside_texts = tree.xpath("//body//text()[not(parent::script)]")
            outside_line_counts.update({*map(_normalize_line, outside_texts)} - {""})
    page_counts = Counter(text for _, text in paragraphs)
    return (
        contents,
        [(doc_id, text) for doc_id, text in paragraphs if 4 * page_counts[text] < len(contents)],
        {line for line, count in outside_line_counts.items() if 2 * count >= len(contents)},
    )


def evaluate_site(data_directory, rows, xpath, sample_size):
    """Return the result table's cells for one site. `rows` maps each id to its exported row."""
    contents, unique_paragraphs, template_lines = _read_expected_text(data_directory, xpath)
    exported_texts = {doc_id: "".join(split_words(row["text"])) for doc_id, row in rows.items()}
    exported_count = sum(
        "".join(split_words(text)) in exported_texts[doc_id] for doc_id, text in unique_paragraphs
    )
    leaks = [
        (rows[doc_id]["url"], line)
        for doc_id, content in contents.items()
        for exported_line in map(_normalize_line, re.split("[\n\t]", rows[doc_id]["text"]))
        for line in template_lines
        if (line == exported_line or (len(line) > 15 and line in exported_line))
        and line not in content
    ]
    phrases = [
        (rows[doc_id], phrase)
        for doc_id, text in unique_paragraphs
        for phrase in PHRASE.findall(text)[:1]
    ]
    sample = Random(0).sample(phrases, min(sample_size, len(phrases)))
    with closing(Searcher(data_directory)) as searcher:
        misses = [
            (row["url"], phrase)
            for row, phrase in sample
            if not is_phrase_searchable(searcher, row["id"], row["url"], phrase)
        ]
    for url, text in leaks[:5] + misses[:5]:
        print(url, text, file=sys.stderr)
    return (
        len(contents),
        len(template_lines),
        len({url for url, _ in leaks}),
        f"{exported_count / len(unique_paragraphs):.1%}",
        f"{len(sample) - len(misses)} of {len(sample)}",
    )


def is_phrase_searchable(searcher, doc_id, url, phrase):
    site_filter = url.partition("//")[2]
    response = searcher.search(f'"{phrase}" site:{site_filter}', limit=100, fold=False)
    return any(result.id == doc_id for result in response.results)


def main(argv):
    parser = argparse.ArgumentParser(prog="python -m bench.text.sites", description=__doc__)
    parser.add_argument("--sites", nargs="+", default=[*MANUALS, *APPLICATIONS])
    parser.add_argument("--samples", type=int, default=1000)
    options = parser.parse_args(argv)
    headings = "Pages", "Template lines", "Pages with one", "Paragraphs exported", "Found"
    table = Table("Site", "New records on a recrawl", *headings, label_width=14)
    for name in options.sites:
        with ExitStack() as stack:
            output_directory = Path(stack.enter_context(TemporaryDirectory(prefix="bench-site-")))
            try:
                site = serve_site(stack, name, output_directory)
            except nginx.UnavailableError as error:
                table.print_row(name, f"skipped: {error}")
                continue
            first_count, second_count = (_crawl_site(site, output_directory) for _ in range(2))
            for command in (["index"], ["export", "-o", f"{output_directory}/all.jsonl"]):
                measure_command(
                    [*SEARCHENGINE, *command, "-s", f"DATA_DIR={output_directory}/data"],
                    output_directory / "log",
                )
            rows = map(orjson.loads, (output_directory / "all.jsonl").read_bytes().splitlines())
            xpath = APPLICATIONS.get(name) or MANUALS[name][1]
            table.print_row(
                name,
                second_count - first_count,
                *evaluate_site(
                    output_directory / "data",
                    {row["id"]: row for row in rows},
                    xpath,
                    options.samples,
                ),
            )
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
