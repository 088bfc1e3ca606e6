"""Query-time lookups in the corpus, for state that can change without an index update."""

from collections.abc import Collection, Iterable
from pathlib import Path

from searchengine.errors import UserError
from searchengine.search.index.state import IndexedPage
from searchengine.store.changelog import Cursor
from searchengine.store.delta import find_affected_records
from searchengine.store.removals import RemovalDatabase
from searchengine.store.shards import ShardSet

_CHANGES_PER_CHUNK = 1000


class LocalCorpus:
    """Reads removal rules and `noarchive` flags from the corpus, which need not exist."""

    def __init__(self, data_dir: Path) -> None:
        self._data_dir = data_dir
        self._removals = RemovalDatabase(data_dir, mask_hidden=True)
        self._shards: ShardSet | None = None
        # The cached result of `get_ids_removed_after`, and its range of sequence numbers.
        self._removed_ids: list[int] = []
        self._removed_range: object = None

    def _open_shards(self) -> ShardSet | None:
        try:
            self._shards = self._shards or ShardSet(self._data_dir)
            self._shards.refresh()
        except UserError:
            return None
        return self._shards

    def get_snapshot_ids(self, pages: Collection[IndexedPage]) -> set[int]:
        """Return the ids of the `pages` that the corpus has and that are not `noarchive`."""
        if not (pages and (corpus := self._open_shards())):
            return set()
        rows = corpus.get_records([page.id for page in pages])
        return rows.keys() - corpus.find_noarchive_ids(
            [(rows[page.id], page.urls) for page in pages if page.id in rows]
        )

    def exclude_removed[K](self, pages: Iterable[tuple[K, IndexedPage]]) -> dict[K, IndexedPage]:
        """Return `pages` without their removed URLs, omitting a page that has no URL left."""
        blocklist = self._removals.get_blocklist()
        return {
            key: page._replace(urls=urls)
            for key, page in pages
            if (urls := [url for url in page.urls if not blocklist.is_blocked(url)])
        }

    @property
    def has_removals(self) -> bool:
        return bool(self._removals.get_blocklist())

    def get_ids_removed_after(self, cursor: Cursor) -> list[int]:
        """Return the ids removed after `cursor`, as the same list object while it is unchanged."""
        if not (log := self._removals.change_log):
            return []
        start, end = cursor.get(log.identity, 0), log.get_last_sequence_number()
        if self._removed_range != (start, end) and (corpus := self._open_shards()):
            chunks = (
                log.read_changes(number, number + _CHANGES_PER_CHUNK)
                for number in range(start, end, _CHANGES_PER_CHUNK)
            )
            self._removed_ids = [
                doc_id
                for changes in chunks
                for doc_id in corpus.find_removed_ids(find_affected_records(corpus, changes))
            ]
            self._removed_range = start, end
        return self._removed_ids

    def close(self) -> None:
        self._removals.close()
        if self._shards:
            self._shards.close()
