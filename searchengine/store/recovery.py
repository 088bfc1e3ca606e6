"""Make a shard's raw files, id index and catalog agree after a crash or the loss of the catalog."""

import os
import shutil
from collections.abc import Iterator
from contextlib import closing, suppress
from itertools import batched
from pathlib import Path
from typing import NamedTuple

import orjson

from searchengine.errors import Damaged
from searchengine.extract.isolated_scan import parse_stored_page
from searchengine.extract.page import ParseOptions
from searchengine.store.catalog import (
    CATALOG_NAME,
    Catalog,
    DocRow,
    Extent,
    PageRow,
    delete_database,
    pack_links,
)
from searchengine.store.records import (
    INDEX_NAME,
    Record,
    build_corruption_error,
    build_unlisted_data_error,
    compute_digest,
    get_file_size,
    get_raw_path,
    get_raw_size,
    get_rewrite_directory,
    get_stored_path,
    is_compressed,
    list_raw_file_numbers,
    read_records,
)
from searchengine.system import disk
from searchengine.system.database import quarantine_database

COPY_ADVICE = "if these files were copied during a crawl, run: searchengine verify --rebuild"

# The workers that write one shard hold this lock in turn. The file is empty between commits.
APPEND_LOCK = "append.lock"
_JOURNAL_NAME = "last_group.json"
_RETIRED_ID_NAME = "last_id.txt"


class Journal(NamedTuple):
    """The rows of the last group, from which recovery can finish an interrupted commit."""

    docs: dict[int, DocRow]
    pages: dict[str, PageRow]


def write_journal(directory: Path, docs: list[DocRow], pages: list[PageRow]) -> None:
    # It is overwritten in place, since ext4 flushes a file that is emptied and then written.
    with open(os.open(directory / _JOURNAL_NAME, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
        file.write(orjson.dumps([docs, pages], default=list))
        file.truncate()


def read_journal(directory: Path) -> Journal:
    """Return the shard's journal, or an empty one if it is missing or unreadable.

    The journal is written without fsync, so a power failure can leave it empty.
    """
    with suppress(OSError, ValueError, TypeError):
        docs, pages = orjson.loads((directory / _JOURNAL_NAME).read_bytes())
        return Journal(
            {row[0]: DocRow(*row) for row in docs}, {row[0]: PageRow(*row) for row in pages}
        )
    return Journal({}, {})


def delete_journal(directory: Path) -> None:
    (directory / _JOURNAL_NAME).unlink(missing_ok=True)


def open_recovered_catalog(directory: Path) -> Catalog:
    """Recover the shard in `directory` and return its catalog. The caller holds the shard lock."""
    if not (directory / CATALOG_NAME).exists():
        rebuild_catalog(directory)
    catalog = Catalog(directory / CATALOG_NAME)
    try:
        # A worker of a killed crawl may still be in its last write.
        with disk.wait_for_lock(directory / APPEND_LOCK):
            recover_shard(catalog)
    except Damaged as error:
        catalog.close()
        raise Damaged(f"{error}; {COPY_ADVICE}") from error
    except BaseException:
        catalog.close()
        raise
    return catalog


def recover_shard(catalog: Catalog) -> None:
    """Add each record that `doc_id.bin` lists to `catalog`, and truncate the uncommitted tails.

    No commit to the shard may be in progress.
    """
    install_rewrite(get_rewrite_directory(catalog.directory, catalog.get_rewrite_count()))
    check_file_sizes(catalog.directory, catalog.get_extent())
    _catalog_tail(catalog)
    for path, size in iter_uncommitted_tails(catalog.directory, catalog.get_extent()):
        os.truncate(path, size)
        disk.fsync_path(path)


def install_rewrite(rewrite_directory: Path) -> None:
    """Move a committed rewrite's files into the shard: the raw file first, then `doc_id.bin`."""
    if not rewrite_directory.exists():
        return
    directory = rewrite_directory.parent
    for file_number in list_raw_file_numbers(rewrite_directory):
        new_path = get_stored_path(rewrite_directory, file_number)
        # The old file is overwritten, unless it has the other form and thus another name.
        other_form = get_raw_path(directory, file_number, compressed=new_path.suffix != ".zst")
        other_form.unlink(missing_ok=True)
        new_path.replace(directory / new_path.name)
        disk.fsync_path(directory)
    with suppress(FileNotFoundError):
        (rewrite_directory / INDEX_NAME).replace(directory / INDEX_NAME)
    disk.fsync_path(directory)
    rewrite_directory.rmdir()


def discard_rewrites(directory: Path) -> None:
    for rewrite_directory in directory.glob("rewrite-*"):
        # The index is deleted first, as an index without its raw file counts as partly installed.
        (rewrite_directory / INDEX_NAME).unlink(missing_ok=True)
        shutil.rmtree(rewrite_directory)


def is_partly_installed(rewrite_directory: Path) -> bool:
    """Return whether `install_rewrite` has started on `rewrite_directory`.

    Without a catalog, this is the only evidence that the rewrite was committed.
    """
    return not any(
        get_stored_path(rewrite_directory.parent, file_number).exists()
        for file_number in list_raw_file_numbers(rewrite_directory)
    )


def write_retired_id(directory: Path, doc_id: int) -> None:
    """Save `doc_id` as the highest id used, so that a rebuilt catalog reuses no dropped id."""
    disk.write_atomically(directory / _RETIRED_ID_NAME, [b"%d\n" % doc_id])


def read_retired_id(directory: Path) -> int:
    with suppress(FileNotFoundError, ValueError):
        return int((directory / _RETIRED_ID_NAME).read_bytes())
    return 0


def rebuild_catalog(directory: Path) -> None:
    """Build a new catalog from the record files in `directory`. The caller holds the shard lock."""
    staging_path = directory / "rebuilding.sqlite"
    delete_database(staging_path)
    for rewrite_directory in filter(is_partly_installed, directory.glob("rewrite-*")):
        install_rewrite(rewrite_directory)
    discard_rewrites(directory)
    try:
        with closing(Catalog(staging_path, create=True)) as catalog:
            _catalog_tail(catalog)
            check_unlisted_records(directory, catalog.get_extent())
            catalog.retire_ids(read_retired_id(directory))
    except BaseException:
        delete_database(staging_path)
        raise
    quarantine_database(directory / CATALOG_NAME)
    staging_path.replace(directory / CATALOG_NAME)
    disk.fsync_path(directory)


def check_unlisted_records(directory: Path, listed_extent: Extent) -> None:
    """Raise Damaged if the files continue past `listed_extent` and the journal does not say why.

    Without a catalog, only the journal distinguishes an uncommitted tail from lost index lines.
    """
    is_journaled = any(
        doc.start == listed_extent.end or (doc.start > listed_extent.end and not doc.offset)
        for doc in read_journal(directory).docs.values()
    )
    for path, size in iter_uncommitted_tails(directory, listed_extent):
        if not is_journaled or not (directory / INDEX_NAME).exists():
            raise build_unlisted_data_error(path, size)


def iter_uncommitted_tails(directory: Path, extent: Extent) -> Iterator[tuple[Path, int]]:
    """Yield the path and committed size of each file that continues past `extent`."""
    if get_file_size(directory / INDEX_NAME) > extent.index_size:
        yield directory / INDEX_NAME, extent.index_size
    for file_number in reversed(list_raw_file_numbers(directory)):
        size = extent.end.offset if file_number == extent.end.file_number else 0
        if file_number >= extent.end.file_number and get_raw_size(directory, file_number) > size:
            if is_compressed(directory, file_number):
                raise build_unlisted_data_error(get_stored_path(directory, file_number), size)
            yield get_raw_path(directory, file_number), size


def check_file_sizes(directory: Path, extent: Extent) -> None:
    """Raise Damaged if `doc_id.bin` or the last raw file is shorter than `extent` says."""
    file_number, offset = extent.end
    for path, size, committed_size in (
        (directory / INDEX_NAME, get_file_size(directory / INDEX_NAME), extent.index_size),
        (get_stored_path(directory, file_number), get_raw_size(directory, file_number), offset),
    ):
        if size < committed_size:
            raise build_corruption_error(
                path, size, f"the file ends here, but {committed_size} bytes were committed"
            )


def _catalog_tail(catalog: Catalog) -> None:
    """Add to `catalog` the records that `doc_id.bin` lists beyond the catalog's extent."""
    journal = read_journal(catalog.directory)
    records = read_records(catalog.directory, *catalog.get_extent(), after_id=catalog.get_last_id())
    # Each record is parsed as it is read, so that a batch holds no bodies.
    entries = (
        (*_build_rows(record, catalog.directory, journal), Extent(record.index_end, record.end))
        for record in records
    )
    for batch in batched(entries, 500, strict=False):
        docs, links, pages, extents = zip(*batch, strict=True)
        catalog.commit([*zip(docs, links, strict=True)], pages, extents[-1])


def _build_rows(record: Record, directory: Path, journal: Journal) -> tuple[DocRow, bytes, PageRow]:
    """Return the doc row, packed links and page row of `record`, using `journal` if it has them."""
    doc_id, url, body = record[:3]
    digest = compute_digest(body)
    doc = journal.docs.get(doc_id)
    page = journal.pages.get(url)
    if not (doc and page and doc.digest == digest):
        mtime = get_stored_path(directory, record.start.file_number).stat().st_mtime
        doc = DocRow(doc_id, url, digest, *record.start, len(body), mtime, "utf-8", "", None, "")
        page = PageRow(url, digest, doc_id, "", 0, mtime, 0, None, None, "utf-8", "")
    parsed = parse_stored_page(body, url, doc.charset, doc.directives, ParseOptions())
    if not doc.job:
        doc = doc._replace(directives=" ".join(sorted(parsed.directives)))
        page = page._replace(directives=doc.directives)
    return doc._replace(canonical=parsed.canonical), pack_links(parsed.links), page
