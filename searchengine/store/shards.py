"""Combine the catalogs of a corpus's shards, to find the current page of each URL."""

import heapq
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import batched, chain, groupby
from operator import attrgetter
from os import PathLike
from pathlib import Path
from typing import Self

from searchengine.errors import InvalidInputError, UserError
from searchengine.extract.directives import select_display_directives
from searchengine.store.catalog import CATALOG_NAME, Catalog, DocRow, PageRow
from searchengine.store.records import INDEX_NAME, get_stored_path
from searchengine.store.removals import Blocklist, RemovalDatabase

MERGE_STAGING_NAME = "unfinished-merge"
# The number of rows to look up in one query.
BATCH_SIZE = 500

# Maps each URL to the sorted directives that restrict how its page may be shown.
UrlDirectives = dict[str, list[str]]


def list_shard_directories(data_dir: Path) -> list[Path]:
    """Return those of `data_dir` and its `shard-*` subdirectories that contain corpus files."""
    if (data_dir / MERGE_STAGING_NAME).exists():
        raise UserError(
            f"a merge into {data_dir} has not finished; if it was stopped, run it again"
        )
    return [
        directory
        for directory in (data_dir, *sorted(data_dir.glob("shard-*")))
        if (directory / INDEX_NAME).exists()
        or (directory / CATALOG_NAME).exists()
        or get_stored_path(directory, 0).exists()
    ]


def require_shards(data_dir: Path) -> list[Path]:
    """Return the shard directories of `data_dir`, or raise InvalidInputError if it has none."""
    directories = list_shard_directories(data_dir)
    if not directories:
        raise InvalidInputError(
            f"there is no corpus in {data_dir}; name its directory with -s DATA_DIR"
        )
    return directories


def _get_recency(page: PageRow) -> tuple[float, int]:
    return page.checked_at, page.doc_id


def _mask_blocked_pages(pages: Iterable[PageRow], blocklist: Blocklist) -> Iterable[PageRow]:
    if not blocklist:
        return pages
    return (
        page._replace(digest=None, doc_id=0)
        if blocklist.is_blocked(page.url, page.digest)
        else page
        for page in pages
    )


class ShardSet:
    """The shards under `directories`, queried as one corpus by one thread at a time.

    A removed URL appears to have no page. So does a hidden URL, unless `include_hidden` is set.
    """

    def __init__(self, *directories: str | PathLike[str], include_hidden: bool = False) -> None:
        self._directories = [Path(directory) for directory in directories]
        self._shards: dict[Path, Catalog] = {}
        for directory in self._directories:
            require_shards(directory)
        self.removal_databases = [
            RemovalDatabase(directory, mask_hidden=not include_hidden)
            for directory in self._directories
        ]
        self.refresh()

    def refresh(self) -> None:
        """Open the shards that have been created since the last call."""
        for root in self._directories:
            for directory in list_shard_directories(root):
                if directory not in self._shards:
                    self._shards[directory] = Catalog(directory / CATALOG_NAME)

    def get_blocklist(self) -> Blocklist:
        """Return the current removals and hidden pages of all the directories."""
        first, *others = (database.get_blocklist() for database in self.removal_databases)
        if not any(others):
            return first
        return Blocklist(
            (removal for blocklist in (first, *others) for removal in blocklist.removals),
            (lookup for blocklist in (first, *others) for lookup in blocklist.hidden_lookups),
        )

    @property
    def shards(self) -> list[Catalog]:
        return list(self._shards.values())

    def find_doc_rows(self, column: str, values: Sequence[int | str]) -> list[DocRow]:
        """Return every shard's records whose `column` has one of `values`."""
        return [row for shard in self.shards for row in shard.find_docs(column, values)]

    def find_page_rows(self, column: str, values: Sequence[str]) -> list[PageRow]:
        """Return every shard's page rows whose `column` has one of `values`, even outdated ones."""
        return [page for shard in self.shards for page in shard.find_pages(column, values)]

    def read_body(self, row: DocRow) -> bytes:
        return self.find_shard(row).read_body(row)

    def find_removed_ids(self, rows: Sequence[DocRow]) -> set[int]:
        """Return the ids of those `rows` that belong to a blocked URL and have no current URL."""
        blocklist = self.get_blocklist()
        if not blocklist:
            return set()
        blocked_digests = {
            page.digest
            for page in self.find_page_rows("digest", [row.digest for row in rows])
            if blocklist.is_blocked(page.url, page.digest)
        }
        blocked_rows = [
            row
            for row in rows
            if row.digest in blocked_digests or blocklist.is_blocked(row.url, row.digest)
        ]
        return {row.id for row in blocked_rows} - self.get_current_urls(blocked_rows).keys()

    def find_shard(self, row: DocRow) -> Catalog:
        """Return the shard that has a record with the id, URL and digest of `row`."""
        *others, last = self._shards.values()
        matching_shards = (
            shard
            for shard in others
            if any(candidate[:3] == row[:3] for candidate in shard.find_docs("id", [row.id]))
        )
        return next(matching_shards, last)

    def get_last_id(self) -> int:
        return max(shard.get_last_id() for shard in self.shards)

    def get_records(self, ids: Sequence[int]) -> dict[int, DocRow]:
        return {row.id: row for row in self.find_doc_rows("id", ids)}

    def iter_records(self) -> Iterator[DocRow]:
        """Yield every record's row in id order, whether or not the record is current."""
        return heapq.merge(*(shard.iter_docs() for shard in self.shards), key=attrgetter("id"))

    def iter_current_rows(self) -> Iterator[tuple[DocRow, list[str]]]:
        """Yield each current document's row and URLs in id order, without reading its body."""
        self.refresh()
        for rows in batched(self.iter_records(), BATCH_SIZE, strict=False):
            urls = self.get_current_urls(rows)
            yield from ((row, urls[row.id]) for row in rows if row.id in urls)

    def get_current_urls(self, rows: Sequence[DocRow]) -> dict[int, list[str]]:
        """Map the id of each current record in `rows` to its URLs, with the record's own first."""
        digests = [row.digest for row in rows]
        pages: Iterable[PageRow] = self.find_page_rows("digest", digests)
        if len(self._shards) > 1:
            pages = self.get_pages([page.url for page in pages]).values()
            first_records = self.find_records_by_digest(digests)
            rows = [row for row in rows if first_records.get(row.digest, row).id == row.id]
        urls_by_digest: dict[str | None, list[str]] = {}
        for page in _mask_blocked_pages(pages, self.get_blocklist()):
            urls_by_digest.setdefault(page.digest, []).append(page.url)
        return {
            row.id: sorted(urls_by_digest[row.digest], key=row.url.__ne__)
            for row in rows
            if row.digest in urls_by_digest
        }

    def find_records_by_digest(self, digests: Sequence[str]) -> dict[str, DocRow]:
        """Map each of `digests` that is stored to the record with the lowest id that has it."""
        rows = sorted(self.find_doc_rows("digest", digests), key=lambda row: -row.id)
        return {row.digest: row for row in rows}

    def find_record(self, digest: str | None) -> DocRow | None:
        """Return the record with the lowest id that has `digest`, or None if there is none."""
        return self.find_records_by_digest([digest]).get(digest) if digest else None

    def get_pages(self, urls: Sequence[str]) -> dict[str, PageRow]:
        """Map each of `urls` that has been stored to the row of its latest fetch."""
        pages = sorted(self.find_page_rows("url", urls), key=_get_recency)
        return {page.url: page for page in _mask_blocked_pages(pages, self.get_blocklist())}

    def find_noarchive_ids(self, documents: Sequence[tuple[DocRow, Sequence[str]]]) -> set[int]:
        """Return the ids of those `documents`, each a row and its URLs, that are `noarchive`.

        The directive can be in the record or in the latest fetch of its first URL, because a header
        can add it while the body stays the same.
        """
        pages = self.get_pages([urls[0] for _, urls in documents if urls])
        noarchive_urls = {url for url, page in pages.items() if "noarchive" in page.directives}
        return {
            row.id
            for row, urls in documents
            if "noarchive" in row.directives or (urls and urls[0] in noarchive_urls)
        }

    def iter_pages(self, prefix: str = "") -> Iterator[PageRow]:
        """Yield the latest row of every URL that starts with `prefix`, in URL order."""
        get_url = attrgetter("url")
        pages = heapq.merge(*(shard.iter_pages(prefix) for shard in self.shards), key=get_url)
        latest_pages = (max(group, key=_get_recency) for _, group in groupby(pages, get_url))
        return iter(_mask_blocked_pages(latest_pages, self.get_blocklist()))

    def find_digests_by_prefix(self, prefix: str, limit: int) -> dict[str, str]:
        """Map the first `limit` stored URLs that start with `prefix` to their digests."""
        pairs = (
            pair for shard in self.shards for pair in shard.find_digests_by_prefix(prefix, limit)
        )
        blocklist = self.get_blocklist()
        return dict(sorted(pair for pair in pairs if not blocklist.is_blocked(*pair))[:limit])

    def close(self) -> None:
        for shard in self.shards:
            shard.close()
        for database in self.removal_databases:
            database.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def get_url_directives(corpus: ShardSet, url_lists: Iterable[Iterable[str]]) -> UrlDirectives:
    """Return the sorted display directives of the latest fetch of each URL that has any.

    A record's own directives are not used, because a header can change while the body does not.
    """
    pages = corpus.get_pages([*chain.from_iterable(url_lists)])
    return {
        url: sorted(directives)
        for url, page in pages.items()
        if (directives := select_display_directives(page.directives.split()))
    }


def select_urls(url_directives: Mapping[str, list[str]], urls: Iterable[str]) -> UrlDirectives:
    return {url: url_directives[url] for url in urls if url in url_directives}
