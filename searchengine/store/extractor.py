"""Extract the text of stored pages, with site templates learned from other pages of the corpus."""

import sqlite3
import weakref
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from secrets import token_hex
from typing import TYPE_CHECKING, Any

import orjson

from searchengine.errors import Damaged
from searchengine.extract.selectors import ContentSelectors, find_selector
from searchengine.extract.template import (
    EMPTY_TEMPLATE,
    MIN_TEMPLATE_PAGES,
    SiteTemplate,
    TemplateSample,
    compute_text_key,
)
from searchengine.store.shards import ShardSet
from searchengine.system.cache import GenerationalCache
from searchengine.system.database import IN_JSON_ARRAY
from searchengine.urls.normalization import get_origin

if TYPE_CHECKING:
    from searchengine.extract.text import PageText

# A template is learned from up to this many pages of a section.
TEMPLATE_SAMPLE_SIZE = 10
# A URL directory with this many pages is a section, with its own template.
_MIN_SECTION_PAGES = 24
_MAX_CANDIDATES = 200
_MAX_PATH_DEPTH = 8
_CACHE_BYTES = 16 << 20
# The estimated memory of a cache entry, and of each key in its template.
_ENTRY_BYTES = 300
_KEY_BYTES = 100
_SCHEMA = """
PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF;
CREATE TABLE IF NOT EXISTS samples (digest TEXT PRIMARY KEY, sample BLOB)
"""


class Extractor:
    """Extracts pages of the corpus in `directories`, each with the template of its section.

    It opens the corpus itself, so it can outlive the reader that created it and be pickled to
    worker processes. These share their template samples in the scratch database at `cache_path`.
    """

    def __init__(
        self, directories: Sequence[Path], selectors: ContentSelectors, cache_path: str = ""
    ) -> None:
        self._directories = directories
        self._selectors = selectors
        self._cache_path = cache_path
        # Maps a URL prefix to its template and the number of pages that this was learned from.
        self._templates = GenerationalCache[str, tuple[SiteTemplate, int]](_CACHE_BYTES)
        self._token = token_hex()

    def __reduce__(self) -> tuple[Any, ...]:
        arguments = self._token, self._directories, self._selectors, self._cache_path
        return _unpickle_extractor, arguments

    def extract_page(self, body: bytes, url: str) -> PageText:
        template, _ = self._get_template(url)
        return _parse_page(body, url, template, find_selector(url, self._selectors))

    def get_sample_size(self, url: str) -> int:
        """Return the number of pages that the template for `url` was learned from.

        Below TEMPLATE_SAMPLE_SIZE, the template can still improve as the site gains pages.
        """
        return self._get_template(url)[1]

    def clear_templates(self) -> None:
        """Discard the cached templates, so that pages stored since then are taken into account."""
        self._templates.clear()

    def _get_template(self, url: str) -> tuple[SiteTemplate, int]:
        origin = get_origin(url)
        segments = url[len(origin) :].partition("?")[0].split("/", _MAX_PATH_DEPTH)[1:-1]
        return self._learn_template("/".join([origin, *segments, ""]), len(segments))

    def _learn_template(self, prefix: str, depth: int) -> tuple[SiteTemplate, int]:
        """Return the template and sample size for `prefix`, or for its parent if it is small."""
        if cached := self._templates.current_generation.get(prefix):
            return cached
        digests_by_url = self._corpus.find_digests_by_prefix(prefix, _MAX_CANDIDATES)
        entry_bytes = _ENTRY_BYTES + len(prefix)
        if depth and len(digests_by_url) < _MIN_SECTION_PAGES:
            entry = self._learn_template(prefix[: prefix.rindex("/", 0, -1) + 1], depth - 1)
        else:
            urls = sorted(digests_by_url, key=compute_text_key)
            digests = [*dict.fromkeys(digests_by_url[url] for url in urls)][:TEMPLATE_SAMPLE_SIZE]
            template = (
                SiteTemplate.from_samples(self._load_samples(digests))
                if len(digests) >= MIN_TEMPLATE_PAGES
                else EMPTY_TEMPLATE
            )
            entry = template, len(digests)
            key_count = len(template.repeated_keys) + len(template.boilerplate_path_hashes)
            entry_bytes += _KEY_BYTES * key_count
        self._templates.put(prefix, entry, entry_bytes)
        return entry

    def _load_samples(self, digests: list[str]) -> list[TemplateSample]:
        """Return the template samples of `digests`, and parse the pages that are not cached."""
        query = f"SELECT digest, sample FROM samples WHERE digest {IN_JSON_ARRAY}"
        encoded = dict(self._db.execute(query, [orjson.dumps(digests).decode()]))
        uncached_digests = [digest for digest in digests if digest not in encoded]
        for digest, row in self._corpus.find_records_by_digest(uncached_digests).items():
            with suppress(Damaged):  # The damage is reported when that page itself is read.
                sample = _parse_page(self._corpus.read_body(row)).build_template_sample()
                encoded[digest] = orjson.dumps(tuple(sample))
                self._db.execute("REPLACE INTO samples VALUES (?, ?)", (digest, encoded[digest]))
        return [
            TemplateSample(*orjson.loads(encoded[digest]))
            for digest in digests
            if digest in encoded
        ]

    @cached_property
    def _corpus(self) -> ShardSet:
        corpus = ShardSet(*self._directories)
        weakref.finalize(self, corpus.close)
        return corpus

    @cached_property
    def _db(self) -> sqlite3.Connection:
        db = sqlite3.connect(
            self._cache_path, timeout=60, isolation_level=None, check_same_thread=False
        )
        weakref.finalize(self, db.close)
        db.executescript(_SCHEMA)
        return db


def _parse_page(*arguments: Any) -> PageText:
    # The import is slow, and many users of a corpus extract no text.
    from searchengine.extract.text import PageText

    return PageText(*arguments)


_worker_extractors: dict[str, Extractor] = {}


def _unpickle_extractor(token: str, *arguments: Any) -> Extractor:
    """Return this process's extractor for `token`, so that its cache lasts from job to job."""
    if token not in _worker_extractors:
        _worker_extractors.clear()
        _worker_extractors[token] = Extractor(*arguments)
    return _worker_extractors[token]
