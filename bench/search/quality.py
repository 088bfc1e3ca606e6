"""Measures the quality of ranking, phrase matching, highlighting and spelling correction.

python -m bench search_quality --cmrc cmrc2018_dev.json --manuals /usr/share/doc/python3.11/html
"""

import argparse
import json
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from html import escape
from pathlib import Path
from random import Random
from statistics import fmean
from string import ascii_lowercase
from tempfile import TemporaryDirectory

import lxml.html
import rjieba
from opencc import OpenCC

from bench.harness.table import Table
from bench.search.corpus import store_pages
from searchengine.config.search import build_cluster_target, open_searcher
from searchengine.extract.dom import CJK_RANGES
from searchengine.extract.page import ParseOptions, build_parsed_page
from searchengine.extract.scan import scan_page
from searchengine.search.analysis.terms import CJK_RUN, compute_heading_key
from searchengine.search.index.indexer import Indexer
from searchengine.search.query.searcher import Searcher
from searchengine.store.writer import PageWrite
from searchengine.urls.normalization import normalize_url
from tests.opensearch_server import OpenSearchServer

# Each query, with the URL of the page that it should find.
Questions = list[tuple[str, str]]

_MAX_PAGES_TO_SPLIT = 100
_SECTION_XPATH = "//div[@class='section'][not(div[@class='section'])]"
_PARAGRAPH_XPATH = "(//p | //div[@class='para'])[not(.//p | .//div | .//pre | .//ul | .//table)]"
_WORDS = re.compile(rf"\W*(?:[{CJK_RANGES}]|[^\W{CJK_RANGES}]+)\W*")
_NUMBERING = re.compile(
    r"^(?:(?:Chapter|Part|Appendix|第|附录)\s*)?(?:\d+|[A-Z]+)\s*章?(?:\.\d+)*[.\s]\s*(?<=\s)"
)


def parse_html(body: bytes):
    return lxml.html.document_fromstring(body, lxml.html.HTMLParser(encoding="utf-8"))


def iter_manual_pages(directory: Path) -> Iterator[tuple[str, bytes]]:
    """Yield the URL and body of each page of the manual in `directory`.

    A DocBook manual with few pages would be too easy, so each of its sections becomes a page.
    """
    paths = sorted(directory.rglob("*.html"))
    for path in paths:
        url = normalize_url(f"http://manual.test/{path.relative_to(directory)}")
        body = path.read_bytes()
        if len(paths) > _MAX_PAGES_TO_SPLIT:
            yield url, body
            continue
        for number, section in enumerate(parse_html(body).xpath(_SECTION_XPATH)):
            title = escape(section.xpath("normalize-space(.//*[@class='title'])"))
            html = lxml.html.tostring(section, encoding="unicode", with_tail=False)
            yield f"{url}?section={number}", f"<title>{title}</title>{html}".encode()


def load_manual(directory: Path) -> tuple[list[PageWrite], Questions]:
    """Return a manual's pages, and a query for each heading that occurs on only one page."""
    page_writes = []
    urls_by_heading = defaultdict(set)
    for url, body in iter_manual_pages(directory):
        links = build_parsed_page(scan_page(body, url, "utf-8"), "utf-8", ParseOptions()).links
        page_writes.append(PageWrite.from_html(url, body.decode(errors="replace"), links))
        for heading in parse_html(body).iter("h1", "h2", "h3", "h4"):
            text = " ".join(heading.text_content().replace("¶", "").split())
            numbering = _NUMBERING.match(text)
            if numbering and re.search(r"[.\d]", numbering[0]):
                text = text[numbering.end() :]
            urls_by_heading[text.lower()].add(url)
    return page_writes, [
        (text, *urls) for text, urls in urls_by_heading.items() if len(urls) == 1 and text
    ]


def load_cmrc(path: Path) -> tuple[list[PageWrite], Questions]:
    page_writes = []
    questions = []
    for number, passage in enumerate(json.loads(path.read_text("utf-8"))):
        url = f"http://cmrc.test/{number}"
        title = escape(passage["title"])
        text = escape(passage["context_text"])
        page_writes.append(PageWrite.from_html(url, f"<title>{title}</title><p>{text}</p>"))
        questions += [(question["query_text"], url) for question in passage["qas"]]
    return page_writes, questions


def reverse_words(questions: Questions) -> Questions:
    """Return `questions` with their words reversed, so that none matches a whole heading."""
    segmented = (
        ([word for word in rjieba.cut(text) if word.strip()], url) for text, url in questions
    )
    return [
        (" ".join(filter(str.isalnum, words[::-1])), url) for words, url in segmented if words[1:]
    ]


def make_script_variants(questions: Questions) -> dict[str, Questions]:
    """Return `questions` in both Chinese scripts, each with and without question marks."""
    to_traditional = OpenCC("s2tw").convert
    variants = {
        "questions": questions,
        "traditional": [(to_traditional(query), url) for query, url in questions],
    }
    return variants | {
        f"{name}, no ?": [(re.sub("[?？]", "", query), url) for query, url in variant]
        for name, variant in variants.items()
    }


def sample_phrases(page_writes: list[PageWrite], count: int, rng: Random) -> Questions:
    """Return `count` phrases of three to eight words, with punctuation, from random paragraphs."""
    paragraphs = [
        (words, page_write.url)
        for page_write in page_writes
        for paragraph in parse_html(page_write.body).xpath(_PARAGRAPH_XPATH)
        if len(words := _WORDS.findall(" ".join(paragraph.text_content().split()))) >= 8
    ]
    samples = []
    while len(samples) < count:
        words, url = rng.choice(paragraphs)
        length = rng.randint(3, 8) * (2 if CJK_RUN.search("".join(words)) else 1)
        start = rng.randint(0, max(0, len(words) - length))
        phrase = "".join(words[start : start + length]).strip()
        if '"' not in phrase:
            samples.append((phrase, url))
    return samples


def add_typo(text: str, rng: Random) -> str | None:
    """Return `text` with one letter deleted, inserted, replaced or transposed, if it has a word."""
    if not (words := [*re.finditer(r"[a-z]{3,}", text)]):
        return None
    word = rng.choice(words)
    offset = rng.randrange(word.start(), word.end() - 1)
    letter = rng.choice(ascii_lowercase)
    first, second = text[offset : offset + 2]
    replacement = rng.choice([second, letter + first + second, letter + second, second + first])
    return (
        text[:offset] + replacement + text[offset + 2 :]
        if replacement != first + second
        else add_typo(text, rng)
    )


def score_ranking(searcher: Searcher, questions: Questions) -> dict[str, float]:
    reciprocal_ranks = []
    for question, url in questions:
        urls = [result.url for result in searcher.search(question).results]
        reciprocal_ranks.append(1 / (urls.index(url) + 1) if url in urls else 0)
    return {"MRR@10": fmean(reciprocal_ranks)}


def score_phrases(searcher: Searcher, questions: Questions) -> dict[str, float]:
    """Return the fractions of the phrases that find their page, and that are fully highlighted."""
    matched = []
    highlighted = []
    for phrase, url in questions:
        results = searcher.search(f'"{phrase}"', fold=False).results
        if len(results) == 10:
            # A common phrase may rank its page lower, so search for it on that page alone.
            results += searcher.search(f'"{phrase}" site:{url}', fold=False, limit=100).results
        match = next((result for result in results if url in (result.url, *result.aliases)), None)
        segments = match.snippet.iter_segments() if match else ()
        # The leading "x" keeps a number at the start from being stripped as a section number.
        keys = [compute_heading_key(f"x {text}") for text, is_match in segments if is_match]
        matched.append(bool(match))
        highlighted.append(any(compute_heading_key(f"x {phrase}")[1:] in key for key in keys))
    return {"found": fmean(matched), "fully highlighted": fmean(highlighted)}


def score_corrections(searcher: Searcher, questions: Questions) -> dict[str, float]:
    rng = Random(1)
    pairs = [(text, typo) for text, _ in questions if (typo := add_typo(text, rng))]
    corrected = fmean(searcher.search(typo).did_you_mean == text for text, typo in pairs)
    false_positives = fmean(bool(searcher.search(text).did_you_mean) for text, _ in pairs)
    return {"corrected": corrected, "offered with no typo": false_positives}


@contextmanager
def open_test_index(page_writes: list[PageWrite], in_opensearch: bool) -> Iterator[Searcher]:
    """Index `page_writes` in a temporary directory, and yield a searcher.

    With OpenSearch, two corpora have half of the pages each, and the node restarts between them.
    """
    with ExitStack() as stack:
        root = Path(stack.enter_context(TemporaryDirectory()))
        node = stack.enter_context(closing(OpenSearchServer())) if in_opensearch else None
        settings = {"DATA_DIR": root / "0", "OPENSEARCH_URL": node and node.url}
        machine_count = 2 if node else 1
        for number in range(machine_count):
            if node and number:
                node.kill()
                node.start()
            directory = root / str(number)
            store_pages(directory, page_writes[number::machine_count])
            with closing(Indexer(directory, cluster=build_cluster_target(settings))) as indexer:
                indexer.retry_until_reachable(indexer.update, 60)
        yield stack.enter_context(closing(open_searcher(settings)))


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench search_quality", description=__doc__)
    parser.add_argument("--cmrc", type=Path, help="CMRC 2018's JSON")
    parser.add_argument(
        "--manuals", type=Path, nargs="+", default=[], help="directories of HTML files"
    )
    parser.add_argument("--sample", type=int, default=1000, help="queries from each manual")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--opensearch", action="store_true", help="start OpenSearch, and index there"
    )
    options = parser.parse_args(argv)
    if not (options.cmrc or options.manuals):
        parser.error("--cmrc or --manuals is required")
    table = Table(
        "data", "queries", "measure", "pages", "count", "score", label_count=3, label_width=22
    )
    for path in filter(None, [options.cmrc, *options.manuals]):
        if path is options.cmrc:
            page_writes, questions = load_cmrc(path)
            evaluations = [
                (kind, score_ranking, queries)
                for kind, queries in make_script_variants(questions).items()
            ]
        else:
            page_writes, questions = load_manual(path)
            rng = Random(options.seed)
            questions = rng.sample(questions, min(len(questions), options.sample))
            evaluations = [
                ("headings", score_ranking, questions),
                ("their words, reversed", score_ranking, reverse_words(questions)),
                ("headings with a typo", score_corrections, questions),
                ("phrases", score_phrases, sample_phrases(page_writes, options.sample, rng)),
            ]
        name = path.parent.name if path.name == "html" else path.name
        with open_test_index(page_writes, options.opensearch) as searcher:
            for kind, evaluate, queries in evaluations:
                for measure, score in evaluate(searcher, queries).items():
                    table.print_row(
                        name, kind, measure, len(page_writes), len(queries), f"{score:.4f}"
                    )


if __name__ == "__main__":
    main(sys.argv[1:])
