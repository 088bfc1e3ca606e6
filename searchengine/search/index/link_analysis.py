"""Computes each page's PageRank and incoming anchor text in one pass over all stored links."""

import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from math import log2
from multiprocessing.process import BaseProcess
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any

import numpy as np
import orjson
from numpy.typing import NDArray

from searchengine.errors import EXPECTED_ERRORS, UserError
from searchengine.search.index.records import hash_urls
from searchengine.search.index.state import StateDatabase
from searchengine.system.database import IN_JSON_ARRAY, Database, build_json_columns
from searchengine.system.process_pool import SPAWN_CONTEXT, initialize_spawned_process

MAX_ANCHORS = 12
# The cost of a pass grows with the index, so a large one waits until this fraction has changed.
_SMALL_INDEX_PAGES = 10_000
_MIN_CHANGED_FRACTION = 0.005
# A page is reindexed when log2(1 + PageRank) has changed by more than this.
_REINDEX_RANK_CHANGE = 0.2
# The pause after a background run, as a multiple of its duration.
_IDLE_FACTOR = 4
_CHUNK_ROWS = 2000
_CHUNK_BYTES = 2 << 20

_DAMPING = 0.85
_TOLERANCE = 1e-5
_MAX_ITERATIONS = 100
_EDGES_PER_BLOCK = 1 << 20

# A node is a page's position in id order, from 0.
type NodeArray = NDArray[np.int32]


def is_analysis_due(state: StateDatabase) -> bool:
    return state.unranked_count > 0 and (
        state.page_count < _SMALL_INDEX_PAGES
        or state.unranked_count >= state.page_count * _MIN_CHANGED_FRACTION
    )


def analyze_links(directory: Path) -> None:
    """Update PageRank and anchor text in the generation `directory`. The indexer may be running."""
    with closing(StateDatabase(directory)) as state, TemporaryFile(dir=directory) as edge_file:
        unranked_count = state.unranked_count
        nodes = _NodeIndex(state.db)
        if len(nodes.ids):
            graph = LinkGraph(len(nodes.ids), edge_file)
            anchors = _AnchorTable(state.db, len(nodes.ids))
            for rows in _scan_table(state.db, "links", "targets, labelled, labels"):
                ids, link_hashes, anchor_hashes, anchor_texts = zip(*rows, strict=True)
                graph.add_edges(*nodes.resolve_edges(ids, link_hashes))
                pairs = zip(anchor_texts, anchor_hashes, strict=True)
                texts = "\n".join(lines for lines, hashes in pairs if hashes).split("\n")
                anchors.add_texts(nodes.resolve_links(ids, anchor_hashes)[1], texts)
            _save_results(state, nodes.ids, graph.compute_pagerank(), anchors)
        state.db.execute("UPDATE progress SET unranked = unranked - ?", unranked_count)


def _scan_table(db: Database, table: str, columns: str) -> Iterator[list[Any]]:
    """Yield the id and `columns` of all rows in bounded chunks, each from its own short read."""
    sql = f"SELECT id, {columns} FROM {table} WHERE id > ? ORDER BY id LIMIT {_CHUNK_ROWS}"
    last_id = 0
    while True:
        rows = []
        byte_count = 0
        with closing(db.execute(sql, last_id)) as cursor:
            for row in cursor:
                rows.append(row)
                byte_count += sum(map(len, row[1:]))
                if byte_count > _CHUNK_BYTES:
                    break
        if not rows:
            return
        yield rows
        last_id = rows[-1][0]


class _NodeIndex:
    """Maps document ids and URL hashes to nodes."""

    def __init__(self, db: Database) -> None:
        id_chunks = [np.zeros(0, np.int64)]
        url_count_chunks = [np.zeros(0, np.int32)]
        hash_bytes = bytearray()
        for rows in _scan_table(db, "pages", "urls"):
            url_lists = [orjson.loads(urls) for _, urls in rows]
            id_chunks.append(np.array([doc_id for doc_id, _ in rows], np.int64))
            url_count_chunks.append(np.array([*map(len, url_lists)], np.int32))
            hash_bytes += hash_urls(url for urls in url_lists for url in urls)
        self.ids = np.concatenate(id_chunks)
        hashes = np.frombuffer(hash_bytes, "<u8")
        order = hashes.argsort()
        self._hashes = hashes[order]
        url_counts = np.concatenate(url_count_chunks)
        self._nodes = np.arange(len(self.ids), dtype=np.int32).repeat(url_counts)[order]

    def resolve_links(
        self, ids: Sequence[int], hashes: Sequence[bytes]
    ) -> tuple[NodeArray, NodeArray]:
        """Return the source and target node of each link in `hashes`, which parallels `ids`.

        The target is -1 for a link to the page itself or to a page that is not indexed.
        """
        sources = _find_indices(self.ids, np.array(ids)).repeat([len(blob) // 8 for blob in hashes])
        indices = _find_indices(self._hashes, np.frombuffer(b"".join(hashes), "<u8"))
        targets = self._nodes[indices]
        targets[(indices < 0) | (sources < 0) | (targets == sources)] = -1
        return sources, targets

    def resolve_edges(
        self, ids: Sequence[int], hashes: Sequence[bytes]
    ) -> tuple[NodeArray, NodeArray]:
        """Return the nodes from `resolve_links`, without duplicate or unresolved links."""
        sources, targets = self.resolve_links(ids, hashes)
        pairs = np.unique((sources.astype(np.int64) << 32 | targets)[targets >= 0])
        return (pairs >> 32).astype(np.int32), pairs.astype(np.int32)


def _find_indices(sorted_values: NDArray[Any], keys: NDArray[Any]) -> NodeArray:
    """Return the index of each of `keys` in `sorted_values`, or -1 for one that is absent."""
    indices = sorted_values.searchsorted(keys).clip(max=len(sorted_values) - 1)
    return np.asarray(np.where(sorted_values[indices] == keys, indices, -1), np.int32)


class LinkGraph:
    """A graph whose edges are in `edge_file`, so that memory depends only on `node_count`."""

    def __init__(self, node_count: int, edge_file: IO[bytes]) -> None:
        self._edge_file = edge_file
        self._out_degrees = np.zeros(node_count)

    def add_edges(self, sources: NodeArray, targets: NodeArray) -> None:
        """Add an edge from each of `sources` to its item in `targets`. Edges must be distinct."""
        nodes, counts = np.unique(sources, return_counts=True)
        self._out_degrees[nodes] += counts
        self._edge_file.write(np.column_stack([targets, sources]).astype(np.int32).tobytes())

    def compute_pagerank(self) -> NDArray[np.float64]:
        """Return the PageRank of each node, scaled to a mean of 1.

        The rank of a node without outgoing edges is distributed over all nodes.
        """
        ranks = np.ones_like(self._out_degrees)
        for _ in range(_MAX_ITERATIONS):
            rank_per_edge = _DAMPING * ranks / np.maximum(self._out_degrees, 1)
            inflow = np.zeros_like(ranks)
            self._edge_file.seek(0)
            while block := self._edge_file.read(8 * _EDGES_PER_BLOCK):
                edges = np.frombuffer(block, np.int32).reshape(-1, 2)
                targets, sources = edges.T.astype(np.intp, order="C")
                np.add.at(inflow, targets, rank_per_edge.take(sources))
            previous_ranks, ranks = ranks, inflow + (1 - inflow.mean())
            if np.abs(ranks - previous_ranks).mean() < _TOLERANCE:
                break
        return ranks


class _AnchorTable:
    """A temporary table of the first `MAX_ANCHORS` distinct anchor texts for each node."""

    def __init__(self, db: Database, node_count: int) -> None:
        self._db = db
        self._text_hashes = np.zeros((node_count, MAX_ANCHORS), np.uint32)
        self._text_counts = np.zeros(node_count, np.uint8)
        db.execute("CREATE TEMP TABLE anchors (node INTEGER, text TEXT)")

    def add_texts(self, targets: NodeArray, texts: list[str]) -> None:
        """Add each of `texts` to its node in `targets`, unless the node has it or is full."""
        # `links` holds indices into both arguments, and each step below narrows it.
        links = np.flatnonzero((targets >= 0) & (self._text_counts[targets] < MAX_ANCHORS))
        if not len(links):
            return
        # The low bit is set because 0 marks an empty slot.
        hashes = (np.fromiter(map(hash, texts), np.int64, len(texts)) | 1).astype(np.uint32)
        # Drop the texts that repeat in this call, then those that earlier calls stored.
        keys = targets[links].astype(np.int64) << 32 | hashes[links]
        links = links[np.unique(keys, return_index=True)[1]]
        links = links[~(self._text_hashes[targets[links]] == hashes[links, None]).any(axis=1)]
        # Assign each node's free slots in link order.
        links = links[np.lexsort((links, targets[links]))]
        nodes = targets[links]
        slots = self._text_counts[nodes] + np.arange(len(nodes)) - nodes.searchsorted(nodes)
        fits = slots < MAX_ANCHORS
        links, nodes = links[fits], nodes[fits]
        self._text_hashes[nodes, slots[fits]] = hashes[links]
        np.add.at(self._text_counts, nodes, 1)
        self._db.execute(
            f"INSERT INTO anchors SELECT {build_json_columns(2)} FROM json_each(?)",
            list(zip(nodes.tolist(), map(texts.__getitem__, links.tolist()), strict=True)),
        )

    def read_texts(self, start: int, stop: int) -> dict[int, str]:
        self._db.execute("CREATE INDEX IF NOT EXISTS temp.by_node ON anchors (node)")
        sql = "SELECT node, group_concat(text, char(10)) FROM anchors WHERE node >= ? AND node < ?"
        return dict(self._db.execute(f"{sql} GROUP BY node", start, stop))


def _save_results(
    state: StateDatabase, ids: NDArray[np.int64], ranks: NDArray[np.float64], anchors: _AnchorTable
) -> None:
    """Store `ranks` and `anchors`, and queue the pages for which they changed enough to reindex."""
    for start in range(0, len(ids), _CHUNK_ROWS):
        chunk = ids[start : start + _CHUNK_ROWS].tolist()
        nodes = {doc_id: node for node, doc_id in enumerate(chunk, start)}
        texts = anchors.read_texts(start, start + _CHUNK_ROWS)
        with state.db.transaction():
            updates = []
            stale_ids = []
            # The indexer may have deleted some of these pages since `ids` was read.
            for doc_id, old_text, indexed_rank in state.db.query_rows(
                "id, anchors, indexed_pagerank", f"pages WHERE id {IN_JSON_ARRAY}", chunk
            ):
                text = texts.get(nodes[doc_id], "")
                rank = float(ranks[nodes[doc_id]])
                rank_change = abs(log2((1 + rank) / (1 + indexed_rank)))
                if text != old_text or rank_change > _REINDEX_RANK_CHANGE:
                    stale_ids.append(doc_id)
                    indexed_rank = rank
                updates.append((text, rank, indexed_rank, doc_id))
            state.db.connection.executemany(
                "UPDATE pages SET anchors = ?, pagerank = ?, indexed_pagerank = ? WHERE id = ?",
                updates,
            )
            state.enqueue_pages(stale_ids, urgent=False)


class LinkAnalyzer:
    """Runs link analysis in a subprocess, so that it does not delay the indexing of new pages."""

    def __init__(self, directory: Path, state: StateDatabase) -> None:
        self._directory = directory
        self._state = state
        self._process: BaseProcess | None = None
        self._start_time = self._next_start_time = 0.0

    def start_if_due(self) -> None:
        now = time.monotonic()
        if self._process and self._process.exitcode is not None:
            if self._process.exitcode:
                raise UserError(
                    f"link analysis failed with exit code {self._process.exitcode};"
                    " run index again to continue"
                )
            self._process = None
            self._next_start_time = now + _IDLE_FACTOR * (now - self._start_time)
        if not self._process and now >= self._next_start_time and is_analysis_due(self._state):
            process = SPAWN_CONTEXT.Process(target=_run_analysis_process, args=[self._directory])
            process.start()
            self._process = process
            self._start_time = now

    def close(self) -> None:
        """Kill the current run, if any. The analysis then remains due."""
        if self._process:
            self._process.kill()
            self._process.join()
            self._process = None


def _run_analysis_process(directory: Path) -> None:
    initialize_spawned_process()
    try:
        analyze_links(directory)
    except EXPECTED_ERRORS as error:
        sys.exit(f"error: {error}")
