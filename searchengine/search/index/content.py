"""The stored content of a page, which suffices to display it and to reindex it without parsing."""

from collections.abc import Mapping, Sequence
from compression import zstd
from itertools import chain
from typing import TYPE_CHECKING, Any, NamedTuple

import orjson

from searchengine.extract.directives import get_snippet_limit
from searchengine.extract.documents.formats import HTML_MEDIA_TYPE
from searchengine.store.catalog import DocRow
from searchengine.system.key_map import KeyMap

if TYPE_CHECKING:
    from searchengine.extract.text import PageText

SUMMARY_LENGTH = 300
_DISPLAYED_KEYS = ("title", "description", "text", "headings", "marked", "author")
# Before format 4, the content is a JSON array that starts with the values of these keys.
_ARRAY_KEYS = (*_DISPLAYED_KEYS, "published", "fetched", "charset", "length")
_COMPRESSOR = zstd.ZstdCompressor(1)


class Content(NamedTuple):
    """The extracted text, metadata and robots directives of a page."""

    title: str
    description: str
    text: str
    headings: list[str]
    # Meta keywords, emphasized text and the ALT text of images.
    highlighted: list[str]
    author: str
    published: str
    fetch_time: float
    charset: str
    # The size of the stored body, in bytes.
    length: int
    language: str
    media_type: str
    # The display directives in the page's HTML, and those of the latest visit to each of its URLs.
    html_directives: Sequence[str] = ()
    url_directives: Mapping[str, list[str]] = {}
    # The values of the _DISPLAYED_KEYS that differ once the data-nosnippet content is removed.
    display_overrides: Mapping[str, Any] = {}

    @property
    def directives(self) -> list[str]:
        """Return the display directives of the HTML and of all URLs together."""
        return [*self.html_directives, *chain.from_iterable(self.url_directives.values())]

    def get_url_directives(self, url: str) -> list[str]:
        return [*self.html_directives, *self.url_directives.get(url, ())]

    def to_displayable(self) -> Content:
        """Return a copy with only the text that results and suggestions may show.

        Under `max-snippet` the body stays whole, and the caller limits what it quotes from it.
        """
        page = CONTENT_KEYS.decode(
            {**CONTENT_KEYS.encode(self), **self.display_overrides, "display_overrides": {}}
        )
        limit = get_snippet_limit(self.directives)
        if limit is None:
            return page
        if limit == 0:
            return page._replace(description="", text="", headings=[], highlighted=[])
        return page._replace(headings=[text for text in page.headings if len(text) <= limit])

    def to_bytes(self) -> bytes:
        data = orjson.dumps(CONTENT_KEYS.encode(self))
        return _COMPRESSOR.compress(data, zstd.ZstdCompressor.FLUSH_FRAME)

    @classmethod
    def from_bytes(cls, data: bytes) -> Content:
        """Decode `data` from `to_bytes`, or from the JSON array that formats before 4 stored."""
        fields = orjson.loads(zstd.ZstdDecompressor().decompress(data))
        if not isinstance(fields, dict):
            fields = dict(
                zip(_ARRAY_KEYS, fields, strict=False), language="", media_type=HTML_MEDIA_TYPE
            )
        return CONTENT_KEYS.decode(fields)


CONTENT_KEYS = KeyMap(
    Content,
    title="title",
    description="description",
    text="text",
    headings="headings",
    highlighted="marked",
    author="author",
    published="published",
    fetch_time="fetched",
    charset="charset",
    length="length",
    language="language",
    media_type="media_type",
    html_directives="html_directives",
    url_directives="url_directives",
    display_overrides="display_overrides",
)


def get_display_overrides(full: Content, redacted: Content) -> dict[str, Any]:
    """Return the displayed fields of `redacted` that differ from those of `full`."""
    old, new = CONTENT_KEYS.encode(full), CONTENT_KEYS.encode(redacted)
    return {key: new[key] for key in _DISPLAYED_KEYS if new[key] != old[key]}


def build_content(page: PageText, row: DocRow, *, summary_only: bool) -> Content:
    keywords = page.get_page_meta_value("keywords")
    return Content(
        title=page.title,
        description=page.description,
        text=page.searchable_text[:SUMMARY_LENGTH] if summary_only else page.searchable_text,
        headings=[] if summary_only else page.headings,
        author=page.author,
        published=page.published,
        language=page.language,
        media_type=page.media_type,
        highlighted=[keywords] if summary_only else [keywords, *page.extract_highlighted_texts()],
        fetch_time=row.fetched_at,
        charset=row.charset,
        length=row.size,
    )
