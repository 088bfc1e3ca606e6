"""Generates and stores the corpora of the search benchmarks."""

from collections.abc import Iterable, Iterator
from contextlib import closing
from datetime import date, timedelta
from importlib.resources import files
from itertools import batched, cycle
from pathlib import Path

import numpy as np

from searchengine.store.writer import CorpusWriter, PageWrite

_STOP_WORDS = "the of and to in a is that for it as was with be by on not are this or from at which"
_SYLLABLES = [
    onset + vowel + coda
    for onset in "bcdfghklmnprstvw"
    for vowel in "aeiou"
    for coda in ("", "n", "r", "l")
]
_PAGE = """<!doctype html><html><head><meta charset="utf-8"><title>{title} - Site {host}</title>
<meta name="description" content="{description}"><style>body{{margin:0}} a{{color:#333}}</style>
<script>window.slots = window.slots || []; slots.push({{id: {number}}});</script></head><body>
<nav>{menu}</nav><main><h1>{title}</h1><time datetime="{day}">{day}</time>
{body}<ul>{links}</ul></main>
<footer>© Site {host}. All rights reserved. 版权所有</footer></body></html>"""


def store_pages(data_dir: Path, page_writes: Iterable[PageWrite], job: str = "bench") -> None:
    with closing(CorpusWriter(data_dir, job=job)) as writer:
        for batch in batched(page_writes, 1000, strict=False):
            writer.write_pages(list(batch))


class Language:
    """Generates text by sampling `words` in proportion to their `weights`."""

    def __init__(self, words: list[str], weights, separator: str, period: str, rng) -> None:
        self.separator = separator
        self._period = period
        self._words = np.array(words, object)
        self._rng = rng
        self._cumulative_weights = np.cumsum(weights) / np.sum(weights)

    def sample_words(self, count: int) -> list[str]:
        indices = self._cumulative_weights.searchsorted(self._rng.random(count))
        return self._words.take(indices, mode="clip").tolist()

    def make_phrase(self, word_count: int) -> str:
        return self.separator.join(self.sample_words(word_count))

    def make_paragraph(self, word_count: int) -> str:
        sentences = batched(self.sample_words(word_count), 12, strict=False)
        return "".join(self.separator.join(words) + self._period for words in sentences)


class Web:
    """A synthetic web of articles with 150 to 650 words and 20 links. 60% of them are Chinese.

    Chinese words have their frequencies from jieba's dictionary. The other language has English
    stop words and 50,000 generated words, with a Zipf distribution. Links follow a power law.
    """

    def __init__(self, size: int, seed: int = 0) -> None:
        self.size = size
        self.rng = np.random.default_rng(seed)
        lines = files("jieba").joinpath("dict.txt").read_text("utf-8").splitlines()
        chinese, counts, _ = zip(*map(str.split, lines), strict=True)
        generated = ("".join(self.rng.choice(_SYLLABLES, 2 + n % 2)) for n in range(50_000))
        latin = [*_STOP_WORDS.split(), *dict.fromkeys(generated)]
        self._languages = (
            Language(list(chinese), [*map(int, counts)], "", "。", self.rng),
            Language(latin, 1 / np.arange(2, len(latin) + 2), " ", ". ", self.rng),
        )

    def get_language(self, number: int) -> Language:
        return self._languages[number % 5 >= 3]

    def get_url(self, number: int) -> str:
        return f"http://site{number % 500}.test/article/{number}.html"

    def iter_page_writes(self, numbers: Iterable[int]) -> Iterator[PageWrite]:
        for number in numbers:
            language = self.get_language(number)
            lengths = self.rng.integers(30, 130, 5)
            sections = [f"<p>{language.make_paragraph(length)}</p>" for length in lengths]
            sections[2] = f"<h2>{language.make_phrase(4)}</h2>{sections[2]}"
            menu = {self.get_url(number % 500 + 500 * n): f"Section {n}" for n in range(10)}
            targets = (self.size * self.rng.random(10) ** 3).astype(int).tolist()
            links = {self.get_url(target): language.make_phrase(3) for target in targets}
            html = _PAGE.format(
                number=number,
                host=number % 500,
                day=date(2024, 1, 1) + timedelta(number % 997),
                title=language.make_phrase(6),
                description=language.make_phrase(15),
                menu="".join(f'<a href="{url}">{text}</a> ' for url, text in menu.items()),
                body="\n".join(sections),
                links="".join(f'<li><a href="{u}">{text}</a></li>' for u, text in links.items()),
            )
            yield PageWrite.from_html(self.get_url(number), html, [*(menu | links)])

    def make_queries(self, count: int) -> list[list[str]]:
        """Return `count` queries of one to four words, sampled at their frequencies in the text."""
        return [self.get_language(n).sample_words(1 + n % 4) for n in range(count)]

    def make_filtered_queries(self, count: int) -> list[dict[str, str]]:
        """Return the API parameters of `count` queries, each with an operator, filter or order."""
        choices = [
            (" after:2025-06", {}),
            (" before:2025 lang:zh", {}),
            (" filetype:html -site:site3.test", {}),
            ("", {"site": "site7.test"}),
            ("", {"sort": "date"}),
            ("", {"sort": "date", "after": "2026-01-01"}),
            ("", {"page": "3"}),
        ]
        return [
            {"q": " ".join(words) + operators, **options}
            for words, (operators, options) in zip(self.make_queries(count), cycle(choices))
        ]

    def make_query_prefixes(self, count: int) -> list[str]:
        """Return `count` queries, each truncated after a random character."""
        texts = (
            self.get_language(n).separator.join(words)
            for n, words in enumerate(self.make_queries(count))
        )
        return [text[: self.rng.integers(len(text)) + 1] for text in texts]
