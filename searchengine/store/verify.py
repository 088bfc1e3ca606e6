"""Check a corpus's record files and catalogs against each other, and repair them on request."""

import heapq
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from itertools import pairwise, takewhile
from pathlib import Path

from searchengine.errors import Damaged
from searchengine.store import recovery
from searchengine.store.catalog import (
    CATALOG_NAME,
    EMPTY_EXTENT,
    REBUILD_ADVICE,
    SHARD_LOCK,
    Catalog,
    DocRow,
    Extent,
)
from searchengine.store.commit_lock import REWRITE_LOCK, CommitLock, get_corpus_root
from searchengine.store.reader import Corpus
from searchengine.store.records import (
    END_MARK,
    INDEX_NAME,
    Position,
    build_corruption_error,
    build_unlisted_data_error,
    encode_index_line,
    get_file_size,
    get_raw_path,
    get_raw_size,
    get_rewrite_directory,
    get_stored_path,
    open_index,
    read_records,
)
from searchengine.store.salvage import Repair, iter_lost_pages, reset_lost_pages, salvage_shard
from searchengine.store.shards import require_shards
from searchengine.store.writer import CORPUS_LOCK
from searchengine.system import disk

MAX_PROBLEMS = 100

# A damaged catalog raises these, from SQLite itself or from a row with invalid values.
_CATALOG_ERRORS = (sqlite3.DatabaseError, ValueError, TypeError, IndexError)


@dataclass(frozen=True)
class VerificationReport:
    shard_count: int
    record_count: int
    page_bytes: int
    # The first `MAX_PROBLEMS` cases of corruption, and the number of further ones.
    problems: list[str]
    omitted_problem_count: int
    # Harmless inconsistencies, which a crash or a running crawl leaves.
    notices: list[str]


@dataclass
class _Findings:
    """The counts and messages that the checks have collected so far."""

    record_count: int = 0
    page_bytes: int = 0
    problems: list[str] = field(default_factory=list)
    omitted_problem_count: int = 0
    notices: list[str] = field(default_factory=list)

    def add_problem(self, problem: Damaged | str) -> None:
        if str(problem) in self.problems:
            return
        if len(self.problems) < MAX_PROBLEMS:
            self.problems.append(str(problem))
        else:
            self.omitted_problem_count += 1

    @contextmanager
    def collect_problems(self) -> Iterator[None]:
        try:
            yield
        except Damaged as error:
            self.add_problem(error)


def verify_corpus(data_dir: Path) -> VerificationReport:
    """Check every shard of `data_dir` without changing its data. Only compactions have to wait."""
    findings = _Findings()
    directories = require_shards(data_dir)
    with block_compaction(directories):
        catalog_validity = [_check_shard(directory, findings) for directory in directories]
        if all(catalog_validity):
            with Corpus(data_dir) as corpus:
                corpus.get_blocklist()  # This raises if the removal database is damaged.
                _check_ids_are_unique(corpus, findings)
                _check_page_references(corpus, findings)
    return VerificationReport(
        shard_count=len(directories),
        record_count=findings.record_count,
        page_bytes=findings.page_bytes,
        problems=findings.problems,
        omitted_problem_count=findings.omitted_problem_count,
        notices=findings.notices,
    )


def rebuild_damaged_catalogs(data_dir: Path) -> Iterator[Path]:
    """Rebuild each missing or damaged catalog whose records are intact, and yield its directory.

    A valid catalog is never rebuilt. It has more information than the records, and its digests are
    the only way to detect a body that has changed on the disk.
    """
    with _lock_corpus(data_dir) as directories:
        for directory in directories:
            findings = _Findings()
            if not _check_shard(directory, findings) and len(findings.problems) == 1:
                recovery.rebuild_catalog(directory)
                yield directory


def repair_corpus(data_dir: Path) -> Iterator[Repair]:
    """Salvage each shard of `data_dir`, rebuild the unusable catalogs, and yield each repair."""
    is_corrupt = False
    with _lock_corpus(data_dir) as directories:
        for directory in directories:
            try:
                repair = salvage_shard(directory)
            except Damaged as error:
                is_corrupt = True
                repair = Repair("shard_skipped", directory, error_message=str(error))
            if repair:
                yield repair
    for directory in rebuild_damaged_catalogs(data_dir):
        yield Repair("catalog_rebuilt", directory)
    # The URLs of one shard may refer to the records of another, so this needs every shard.
    if is_corrupt or get_corpus_root(data_dir) != data_dir:
        return
    with _lock_corpus(data_dir), Corpus(data_dir) as corpus:
        if lost_count := reset_lost_pages(corpus):
            yield Repair("pages_reset", data_dir, lost_count=lost_count)


@contextmanager
def _lock_corpus(data_dir: Path) -> Iterator[list[Path]]:
    """Exclude crawls and compactions from the corpus, and yield its shard directories."""
    directories = require_shards(data_dir)
    with ExitStack() as locks:
        locks.enter_context(disk.acquire_lock(data_dir / CORPUS_LOCK))
        for directory in directories:
            locks.enter_context(disk.acquire_lock(directory / SHARD_LOCK))
        for directory in directories:
            locks.enter_context(disk.wait_for_lock(directory / REWRITE_LOCK))
        yield directories


@contextmanager
def block_compaction(shard_directories: Iterable[Path]) -> Iterator[None]:
    """Wait for the rewrites in progress, and keep the shards' files from being replaced."""
    with ExitStack() as locks:
        for directory in shard_directories:
            if not disk.is_read_only(directory):
                locks.enter_context(disk.wait_for_lock(directory / REWRITE_LOCK, shared=True))
        yield


def finish_rewrite(rewrite_directory: Path) -> None:
    """Install the committed files that a killed compaction has left in `rewrite_directory`.

    Until then, the shard's raw file and its `doc_id.bin` can disagree.
    """
    if rewrite_directory.exists():
        with CommitLock(rewrite_directory.parent).acquire_exclusive():
            recovery.install_rewrite(rewrite_directory)


def _check_shard(directory: Path, findings: _Findings) -> bool:
    """Check the shard in `directory`, and return whether its catalog is valid."""
    path = directory / CATALOG_NAME
    previous_totals = findings.record_count, findings.page_bytes
    try:
        with closing(Catalog(path)) as catalog:
            finish_rewrite(get_rewrite_directory(directory, catalog.get_rewrite_count()))
            extent = catalog.get_extent()
            catalog.check_integrity()
            last_id = _check_cataloged_records(catalog, extent, findings)
    except Damaged as error:
        findings.add_problem(error)
    except _CATALOG_ERRORS as error:
        findings.add_problem(f"{path} is damaged: {error}; {REBUILD_ADVICE}")
    else:
        with findings.collect_problems():
            recovery.check_file_sizes(directory, extent)
            _check_tail(directory, extent, last_id, findings)
        return True
    # The catalog is unusable, so the records are checked again from the start without it.
    for rewrite_directory in filter(recovery.is_partly_installed, directory.glob("rewrite-*")):
        finish_rewrite(rewrite_directory)
    findings.record_count, findings.page_bytes = previous_totals
    with findings.collect_problems():
        listed_extent = _check_listed_records(directory, EMPTY_EXTENT, 0, findings)
        recovery.check_unlisted_records(directory, listed_extent)
    return False


def _check_cataloged_records(catalog: Catalog, extent: Extent, findings: _Findings) -> int:
    """Check each record of `catalog` within `extent`, even after damage, and return the last id."""
    path = catalog.directory / INDEX_NAME
    checked = EMPTY_EXTENT
    last_id = 0
    line_matches = True
    with open_index(catalog.directory) as index_file:
        for row in takewhile(lambda row: row.start < extent.end, catalog.iter_docs()):
            line = encode_index_line(row.id, row.url)
            # One lost or added byte shifts all that follows, so a run of wrong lines is one fault.
            previous_line_matches = line_matches
            line_matches = index_file.read(len(line)) == line
            if previous_line_matches and not line_matches:
                problem = f"the line of record {row.id} is wrong"
                findings.add_problem(build_corruption_error(path, checked.index_size, problem))
            with findings.collect_problems():
                _check_position(catalog.directory, row, checked.end)
            with findings.collect_problems():
                _check_no_end_mark(catalog.directory, row.id, row.start, catalog.read_body(row))
            catalog.read_links(row.id)
            findings.record_count += 1
            findings.page_bytes += row.size
            checked = checked.add_record(row)
            last_id = row.id
    if checked.index_size != extent.index_size or not _is_contiguous(checked.end, extent.end):
        raise ValueError("its records do not add up to what was committed")
    return last_id


def _is_contiguous(end: Position, start: Position) -> bool:
    """Return whether `start` is at `end`, or at the beginning of a later raw file.

    A compaction may have emptied the files in between.
    """
    return start == end or (start.file_number > end.file_number and not start.offset)


def _check_position(directory: Path, row: DocRow, previous_end: Position) -> None:
    """Raise an error if any bytes lie between `previous_end` and the record of `row`."""
    if not _is_contiguous(previous_end, row.start):
        raise ValueError(f"it does not list the record before {row.id}")
    for file_number in range(previous_end.file_number, row.file_number):
        listed_size = previous_end.offset if file_number == previous_end.file_number else 0
        if get_raw_size(directory, file_number) > listed_size:
            raise build_unlisted_data_error(get_stored_path(directory, file_number), listed_size)


def _check_no_end_mark(directory: Path, doc_id: int, start: Position, body: bytes) -> None:
    if b"\x0c" in body and END_MARK in body:
        path = get_stored_path(directory, start.file_number)
        raise build_corruption_error(path, start.offset, f"record {doc_id} contains an end mark")


def _check_listed_records(
    directory: Path, start: Extent, after_id: int, findings: _Findings
) -> Extent:
    """Check the records that `doc_id.bin` lists after `start`, and return where they end."""
    index_size = get_file_size(directory / INDEX_NAME)
    records = read_records(directory, *start, after_id=after_id)
    extent = start
    for record in takewhile(lambda record: record.index_end <= index_size, records):
        _check_no_end_mark(directory, record.id, record.start, record.body)
        findings.record_count += 1
        findings.page_bytes += len(record.body)
        extent = Extent(record.index_end, record.end)
    return extent


def _check_tail(
    directory: Path, cataloged_extent: Extent, last_id: int, findings: _Findings
) -> None:
    """Check what the files hold beyond `cataloged_extent`, and add a notice for it."""
    listed_extent = _check_listed_records(directory, cataloged_extent, last_id, findings)
    for path, size in recovery.iter_uncommitted_tails(directory, listed_extent):
        findings.notices.append(
            f"{path}, offset {size}: an uncommitted tail, which a running crawl is writing"
            " or the next crawl will remove"
        )
    if listed_extent != cataloged_extent:
        findings.notices.append(
            f"{directory / INDEX_NAME}, offset {cataloged_extent.index_size}: complete records"
            " that were not in the catalog yet; a running crawl or the next one adds them"
        )


def _check_ids_are_unique(corpus: Corpus, findings: _Findings) -> None:
    def iter_locations(shard: Catalog) -> Iterator[tuple[int, Path, int]]:
        return (
            (row.id, get_raw_path(shard.directory, row.file_number), row.offset)
            for row in shard.iter_docs()
        )

    if len(corpus.shards) > 1:
        locations = heapq.merge(*map(iter_locations, corpus.shards))
        for (previous_id, previous_path, _), (doc_id, path, offset) in pairwise(locations):
            if previous_id == doc_id:
                problem = f"id {doc_id} is also used in {previous_path}"
                findings.add_problem(build_corruption_error(path, offset, problem))


def _check_page_references(corpus: Corpus, findings: _Findings) -> None:
    for shard in corpus.shards:
        for page in iter_lost_pages(corpus, shard):
            findings.add_problem(
                f"{shard.directory / CATALOG_NAME}: {page.url} refers to record {page.doc_id},"
                " which no shard has"
            )
