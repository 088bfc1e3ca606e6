"""Learns a site's template, which is the text that repeats across a sample of its pages."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from xxhash import xxh3_64_intdigest

MIN_TEMPLATE_PAGES = 3
# A template text must be on this share of the sampled pages.
_MIN_PAGE_SHARE = 0.5
# Its page count must also reach this share of the most frequent text's page count.
_MIN_SHARE_OF_MAX_COUNT = 0.8
# A DOM path is boilerplate if it has no main text on this share of the pages that have the path.
_MIN_BOILERPLATE_SHARE = 0.6


def compute_text_key(text: str) -> int:
    """Return a 52-bit hash of `text`, which JSON represents exactly."""
    return xxh3_64_intdigest(text.encode(errors="replace")) >> 12


class TemplateSample(NamedTuple):
    """One page's contribution to its site's template. Texts are hashed by `compute_text_key`."""

    # Equal for copies of one page, which count only once.
    identity_key: int = 0
    # Equal for the pages of one thread or article. The main text that they share counts only once.
    subject_key: int = 0
    main_keys: Sequence[int] = ()
    other_keys: Sequence[int] = ()
    # The DOM paths of all blocks, and those of them that have no main text.
    path_hashes: Sequence[int] = ()
    boilerplate_path_hashes: Sequence[int] = ()


class SiteTemplate(NamedTuple):
    """The texts and DOM paths that are boilerplate on a site."""

    page_count: int = 0
    # The texts that nearly all sampled pages have.
    template_keys: frozenset[int] = frozenset()
    # The texts that several have. These include an article's lead, if list pages quote it.
    repeated_keys: frozenset[int] = frozenset()
    # The DOM paths that seldom have main text, such as that of a "Last modified" line.
    boilerplate_path_hashes: frozenset[int] = frozenset()

    @classmethod
    def from_samples(cls, samples: Iterable[TemplateSample]) -> SiteTemplate:
        pages = {sample.identity_key: sample for sample in samples if sample.identity_key}.values()
        if len(pages) < MIN_TEMPLATE_PAGES:
            return cls()
        text_counts = Counter(key for page in pages for key in page.other_keys)
        main_pairs = {(key, page.subject_key) for page in pages for key in page.main_keys}
        text_counts.update(key for key, _ in main_pairs)
        min_page_count = max(MIN_TEMPLATE_PAGES, _MIN_PAGE_SHARE * len(pages))
        min_text_count = max(
            min_page_count, _MIN_SHARE_OF_MAX_COUNT * max(text_counts.values(), default=0)
        )
        path_counts = Counter(path for page in pages for path in page.path_hashes)
        boilerplate_counts = Counter(
            path for page in pages for path in page.boilerplate_path_hashes
        )
        return cls(
            len(pages),
            frozenset(key for key, count in text_counts.items() if count >= min_text_count),
            frozenset(key for key, count in text_counts.items() if count >= MIN_TEMPLATE_PAGES),
            frozenset(
                path
                for path, count in boilerplate_counts.items()
                if count >= max(min_page_count, _MIN_BOILERPLATE_SHARE * path_counts[path])
            ),
        )

    def contains_text(self, text: str) -> bool:
        return bool(self.template_keys) and compute_text_key(text) in self.template_keys

    def is_repeated_text(self, text: str) -> bool:
        return bool(self.repeated_keys) and compute_text_key(text) in self.repeated_keys


EMPTY_TEMPLATE = SiteTemplate()
