"""The public reader of a corpus. It also works while a crawl writes to the corpus."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import InitVar, dataclass, field
from functools import cached_property
from itertools import batched
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

from searchengine.errors import RecordCompactedError
from searchengine.extract.directives import select_display_directives
from searchengine.extract.selectors import validate_selectors
from searchengine.store.catalog import DocRow
from searchengine.store.extractor import Extractor
from searchengine.store.removals import Blocklist
from searchengine.store.shards import BATCH_SIZE, ShardSet, UrlDirectives, get_url_directives
from searchengine.urls.normalization import append_hash_route, normalize_url

if TYPE_CHECKING:
    from searchengine.extract.text import Article


@dataclass(frozen=True)
class Document:
    """One stored version of a page. `body` is UTF-8, and `charset` is the original encoding.

    The text is extracted on the first access to `article`, or to a property that is taken from it.
    """

    id: int
    url: str
    body: bytes
    fetched: float
    charset: str
    noarchive: bool
    canonical: str | None
    extractor: InitVar[Extractor]
    # The robots directives that the catalog has for the document's URLs.
    stored_directives: frozenset[str] = field(default=frozenset(), repr=False)

    def __post_init__(self, extractor: Extractor) -> None:
        # The extractor is not a field, so comparisons and `dataclasses.asdict` ignore it.
        vars(self)["extractor"] = extractor

    @cached_property
    def robots(self) -> list[str]:
        """Return the sorted directives that restrict how this page may be shown."""
        from searchengine.extract.html_directives import read_html_directives

        directives = select_display_directives(self.stored_directives)
        directives |= read_html_directives(self.body)
        return sorted(directives | {"noarchive"} if self.noarchive else directives)

    @property
    def html(self) -> str:
        return self.body.decode(errors="replace")

    @cached_property
    def article(self) -> Article:
        extractor: Extractor = vars(self)["extractor"]
        return extractor.extract_page(self.body, self.url).build_article()

    @property
    def title(self) -> str:
        return self.article.title

    @property
    def text(self) -> str:
        return self.article.text

    @property
    def markdown(self) -> str:
        return self.article.markdown

    @property
    def language(self) -> str | None:
        return self.article.language

    @property
    def published(self) -> str | None:
        return self.article.published

    @property
    def author(self) -> str | None:
        return self.article.author

    @property
    def description(self) -> str | None:
        return self.article.description

    @property
    def media_type(self) -> str:
        return self.article.media_type

    @property
    def truncated(self) -> bool:
        """Return whether `text` and `markdown` stop at a limit of the extractor."""
        return self.article.truncated


class Corpus(ShardSet):
    """The documents under one or more directories, for use by one thread at a time.

    A document is *current* while the latest fetch of some URL returned its body. Iteration yields
    the current documents in id order, and `get` also finds the others. `selectors` has the form of
    the setting CONTENT_SELECTORS. `include_hidden` adds the pages that an edit of searchengine.toml
    has put out of scope.
    """

    def __init__(
        self,
        *directories: str | PathLike[str],
        selectors: Mapping[str, str] | None = None,
        include_hidden: bool = False,
    ) -> None:
        self._selectors = validate_selectors(selectors or {})
        self._absolute_directories = [Path(directory).absolute() for directory in directories]
        self._extractor = self.create_extractor()
        super().__init__(*directories, include_hidden=include_hidden)

    def create_extractor(self, cache_path: str = "") -> Extractor:
        return Extractor(self._absolute_directories, self._selectors, cache_path)

    def refresh(self) -> None:
        self._extractor.clear_templates()
        super().refresh()

    def __iter__(self) -> Iterator[Document]:
        return (document for document, _ in self.iter_with_urls())

    def iter_with_urls(self) -> Iterator[tuple[Document, list[str]]]:
        """Yield each current document with its URLs, in id order."""
        return self.load_documents(self.iter_current_rows())

    def load_documents(
        self, current_rows: Iterator[tuple[DocRow, list[str]]]
    ) -> Iterator[tuple[Document, list[str]]]:
        """Yield the document and URLs of each of `current_rows`, unless it is removed meanwhile."""
        for batch in batched(current_rows, BATCH_SIZE, strict=False):
            noarchive_ids = self.find_noarchive_ids(batch)
            directives = get_url_directives(self, (urls for _, urls in batch))
            for row, row_urls in batch:
                blocklist = self.get_blocklist()
                urls = [url for url in row_urls if not blocklist.is_blocked(url, row.digest)]
                if urls and (
                    document := self._load_document(row, urls, noarchive_ids, directives, blocklist)
                ):
                    yield document, urls

    def get(self, id_or_url: int | str) -> Document | None:
        """Return the record with the given id, or the current document of the given URL."""
        if isinstance(id_or_url, int):
            row = self.get_records([id_or_url]).get(id_or_url) if 0 < id_or_url < 1 << 63 else None
        else:
            try:
                url = normalize_url(id_or_url)
            except ValueError:
                return None
            route_url = append_hash_route(url, id_or_url)
            pages = self.get_pages([route_url, url])
            page = pages.get(route_url) or pages.get(url)
            row = self.find_record(page.digest) if page else None
        if not row or self.find_removed_ids([row]):
            return None
        urls = self.get_current_urls([row]).get(row.id, [])
        directives = get_url_directives(self, [urls])
        noarchive_ids = self.find_noarchive_ids([(row, urls)])
        return self._load_document(row, urls, noarchive_ids, directives, self.get_blocklist())

    def urls(self, doc_id: int) -> list[str]:
        """Return the current URLs of the document `doc_id`, with the record's own URL first.

        The list is empty if the document is not current.
        """
        return self.get_current_urls([*self.get_records([doc_id]).values()]).get(doc_id, [])

    def links(self, doc_id: int) -> list[str]:
        """Return the followable links of the document `doc_id`, resolved and normalized."""
        if self.get_blocklist() and self.find_removed_ids([*self.get_records([doc_id]).values()]):
            return []
        return next(filter(None, (shard.read_links(doc_id) for shard in self.shards)), [])

    def _load_document(
        self,
        row: DocRow,
        urls: list[str],
        noarchive_ids: set[int],
        directives: UrlDirectives,
        blocklist: Blocklist,
    ) -> Document | None:
        """Read the record `row`. Return None if it has no unblocked URL or was compacted away."""
        url = next(iter(urls), None) if blocklist.is_blocked(row.url, row.digest) else row.url
        url_directives = (directive for alias in urls for directive in directives.get(alias, ()))
        if url:
            with suppress(RecordCompactedError):
                return Document(
                    id=row.id,
                    url=url,
                    body=self.read_body(row),
                    fetched=row.fetched_at,
                    charset=row.charset,
                    noarchive=row.id in noarchive_ids,
                    canonical=row.canonical,
                    extractor=self._extractor,
                    stored_directives=frozenset(url_directives if urls else row.directives.split()),
                )
        return None
