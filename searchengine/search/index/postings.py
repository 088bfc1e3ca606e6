"""The interface for writing to an inverted index, and the embedded tantivy index and its writer."""

import atexit
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import mkdtemp
from typing import Protocol

import orjson
from tantivy import FieldType, Index, IndexWriter, Order, Query, Schema, SchemaBuilder

from searchengine.errors import Damaged, UserError
from searchengine.search.analysis.terms import Dictionary, build_analyzer
from searchengine.search.index.fields import FIELDS, build_fields
from searchengine.search.index.manifest import REBUILD_HINT, Manifest
from searchengine.search.index.state import IndexedPage
from searchengine.system.disk import is_read_only
from searchengine.system.process_pool import ProcessPool, iter_batches

# Fewer pages are encoded in this process, without starting workers.
MIN_PARALLEL_PAGES = 400
_HEAP_BYTES_PER_THREAD = 64_000_000
_ID_BATCH_SIZE = 100_000

# The tokenizer and the index option for each kind of text field.
_TEXT_OPTIONS = {
    "stems": ("stems", "position"),
    "segmented": ("whitespace", "freq"),
    "words": ("words", "basic"),
    "key": ("raw", "basic"),
    "facet": ("raw", "basic"),
}


class PostingsWriter(Protocol):
    """Writes the pages of one index generation to an inverted index."""

    def write_pages(self, ids: list[int], pages: Iterator[IndexedPage]) -> Iterator[int]:
        """Durably replace the documents with `ids` by `pages`, yielding counts of written pages.

        An id that has no page is deleted.
        """

    def ensure_index(self, requeue_all: Callable[[], None]) -> None:
        """Create the inverted index if needed, and call `requeue_all` if it has lost the pages."""
        return

    def iter_ids_to_rewrite(self) -> Iterator[list[int]]:
        """Yield the ids of the pages to write again so that a purge erases all deleted pages."""
        yield from ()

    def finish_writing(self, *, purge: bool = False) -> None:
        """Clean up once the queue is empty. With `purge`, erase deleted pages from the disk."""

    def close(self) -> None: ...


class EmbeddedWriter(PostingsWriter):
    """Writes to the tantivy index in the generation's directory."""

    def __init__(self, manifest: Manifest, workers: ProcessPool) -> None:
        self._manifest = manifest
        self._workers = workers
        self._index = open_inverted_index(manifest.directory)
        self._writer: IndexWriter | None = None

    def write_pages(self, ids: list[int], pages: Iterator[IndexedPage]) -> Iterator[int]:
        with self._use_writer() as writer:
            writer.delete_documents_by_query(Query.term_set_query(SCHEMA, "id", ids))
            for documents in self._workers.map_jobs(
                encode_documents,
                iter_batches(pages, lambda page: len(page.content)),
                self._manifest.options.dictionary,
                in_process=len(ids) < MIN_PARALLEL_PAGES,
            ):
                for document in documents:
                    writer.add_json(document)
                yield len(documents)
            writer.commit()

    def iter_ids_to_rewrite(self) -> Iterator[list[int]]:
        # A deleted page stays on disk as long as its segment does, and tantivy's bindings cannot
        # force a merge. Rewriting the live pages of a segment empties it, so that it is dropped.
        self.finish_writing()
        self._index.reload()
        searcher = self._index.searcher()
        meta = orjson.loads((self._manifest.directory / "terms" / "meta.json").read_bytes())
        has_deletes = [bool(segment["deletes"]) for segment in meta["segments"]]
        last_id = 0
        while any(has_deletes):
            query = Query.range_query(SCHEMA, "id", FieldType.Unsigned, last_id + 1)
            hits = searcher.search(
                query, _ID_BATCH_SIZE, count=False, order_by_field="id", order=Order.Asc
            ).hits
            if not hits:
                return
            yield [doc_id for doc_id, address in hits if has_deletes[address.segment_ord]]
            last_id = hits[-1][0]

    def finish_writing(self, *, purge: bool = False) -> None:
        if purge:
            self.finish_writing()
            with self._use_writer() as collector:
                collector.garbage_collect_files()
        if writer := self._writer:
            self._writer = None
            # A merge that fails leaves its segments unchanged.
            with suppress(ValueError):
                writer.wait_merging_threads()

    def close(self) -> None:
        self._writer = None

    @contextmanager
    def _use_writer(self) -> Iterator[IndexWriter]:
        """Yield tantivy's writer, and discard it with its uncommitted changes on an error."""
        thread_count = self._workers.process_count // 2 + 1
        try:
            self._writer = self._writer or self._index.writer(
                _HEAP_BYTES_PER_THREAD * thread_count, thread_count
            )
            yield self._writer
        except BaseException as error:
            self._writer = None
            # tantivy reports a full disk or a corrupt file as ValueError.
            if isinstance(error, ValueError):
                raise UserError(f"cannot write {self._manifest.directory}: {error}") from error
            raise


def _build_schema() -> Schema:
    builder = SchemaBuilder()
    for name, kind in FIELDS.items():
        if kind == "number":
            builder.add_unsigned_field(name, indexed=name in ("id", "family"), fast=True)
        elif kind == "weight":
            builder.add_float_field(name, fast=True)
        else:
            tokenizer, index_option = _TEXT_OPTIONS[kind]
            builder.add_text_field(
                name, fast=kind == "facet", tokenizer_name=tokenizer, index_option=index_option
            )
    return builder.build()


SCHEMA = _build_schema()


def open_inverted_index(generation: Path, *, create: bool = False) -> Index:
    directory = generation / "terms"
    if create:
        directory.mkdir()
    try:
        index = Index(SCHEMA, str(directory)) if create else _open_existing_index(directory)
        index.config_reader("manual")
    except ValueError as error:
        raise Damaged(f"cannot open {directory}: {error}; {REBUILD_HINT}") from error
    index.register_tokenizer("stems", build_analyzer())
    index.register_tokenizer("words", build_analyzer(stemming=False))
    return index


def _open_existing_index(directory: Path) -> Index:
    """Open the index in `directory`, through temporary symbolic links if it is read-only.

    tantivy creates a lock file even for reading.
    """
    if directory.is_dir() and is_read_only(directory):
        link_directory = Path(mkdtemp(prefix="searchengine-"))
        atexit.register(shutil.rmtree, link_directory, ignore_errors=True)
        for file in directory.iterdir():
            if file.suffix != ".lock":
                (link_directory / file.name).symlink_to(file.resolve())
        directory = link_directory
    return Index.open(str(directory))


def encode_documents(pages: list[IndexedPage], dictionary: Dictionary) -> list[str]:
    """Return each of `pages` as a tantivy JSON document. This runs in worker processes."""
    return [orjson.dumps(build_fields(page, dictionary)).decode() for page in pages]
