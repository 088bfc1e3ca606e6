"""Writes one machine's pages to a shared OpenSearch index, and defines its document format.

Text is analyzed before it is sent, so the terms are the same as in the embedded index.
"""

import secrets
from base64 import b64decode, b64encode
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import batched
from pathlib import Path
from typing import Any

import orjson
from xxhash import xxh3_64_intdigest

from searchengine.errors import InvalidInputError
from searchengine.search.analysis.terms import Dictionary, build_analyzer, stem_words
from searchengine.search.index.content import Content
from searchengine.search.index.fields import FIELDS, build_fields
from searchengine.search.index.manifest import IndexNotFoundError, Manifest
from searchengine.search.index.postings import MIN_PARALLEL_PAGES, PostingsWriter
from searchengine.search.index.state import INDEXED_PAGE_KEYS, IndexedPage
from searchengine.search.opensearch.connection import FORMAT_VERSION, Connection
from searchengine.system import disk
from searchengine.system.process_pool import ProcessPool, iter_batches

_DELETES_PER_REQUEST = 5000
_MERGE_TIMEOUT_SECONDS = 86400
_INDEX_SETTINGS = {
    "index.merge.policy.expunge_deletes_allowed": 0,
    "index.auto_expand_replicas": "0-1",
}

_MAPPINGS_BY_KIND: dict[str, dict[str, Any]] = {
    "number": {"type": "long"},
    "weight": {"type": "float", "index": False},
    "stems": {"type": "text", "analyzer": "whitespace"},
    "segmented": {"type": "text", "analyzer": "whitespace", "index_options": "freqs"},
    # Terms can be listed only from doc values, so this field also has the Chinese words.
    "words": {"type": "keyword"},
    "key": {"type": "keyword", "norms": True, "doc_values": False},
    "facet": {"type": "keyword"},
}
# The fields that the embedded index does not have.
_CLUSTER_MAPPINGS = {
    **{name: {"type": "keyword", "ignore_above": 8000} for name in ("source", "generation", "url")},
    "fetched": {"type": "double"},
    "page": {"type": "object", "enabled": False},
}
_split_words = build_analyzer(stemming=False).analyze


def read_source_id(root: Path) -> str:
    """Return the id that identifies this corpus in a cluster, or "" if it has none yet."""
    with suppress(OSError):
        return (root / "source").read_text().strip()
    return ""


class OpenSearchWriter(PostingsWriter):
    """Writes to OpenSearch at least once: a page is dequeued after the cluster acknowledges it."""

    def __init__(self, connection: Connection, manifest: Manifest, workers: ProcessPool) -> None:
        self._connection = connection
        self._client = connection.client
        self._manifest = manifest
        self._workers = workers
        root = manifest.directory.parent.parent
        if not read_source_id(root):
            disk.write_atomically(root / "source", [secrets.token_hex(8).encode()])
        self._source_id = read_source_id(root)

    def ensure_index(self, requeue_all: Callable[[], None]) -> None:
        connection = self._connection
        dictionary = self._manifest.options.dictionary
        mappings = build_mappings({"version": FORMAT_VERSION, "dictionary": dictionary})
        try:
            with connection.translate_errors():
                metadata = connection.fetch_metadata()
        except IndexNotFoundError:
            body = {"settings": _INDEX_SETTINGS, "mappings": mappings}
            with connection.translate_errors():
                # Status 400 means that another machine has just created the index.
                self._client.indices.create(index=connection.index_name, body=body, ignore=400)
                metadata = connection.fetch_metadata()
        if metadata["dictionary"] != dictionary:
            raise InvalidInputError(
                f"the index in {connection.display_name} was created with another INDEX_USER_DICT;"
                " use the same dictionary on every machine, or name a new index in OPENSEARCH_URL"
            )
        if metadata["version"] < FORMAT_VERSION:
            # Version 2 only adds a field, so the mapping is extended and the documents stay.
            with connection.translate_errors():
                self._client.indices.put_mapping(index=connection.index_name, body=mappings)
        # An index with a different uuid was recreated, and has none of this machine's pages.
        uuid_path = self._manifest.directory / "uuid"
        if not uuid_path.exists() or uuid_path.read_text() != metadata["uuid"]:
            requeue_all()
            disk.write_atomically(uuid_path, [metadata["uuid"].encode()])

    def write_pages(self, ids: list[int], pages: Iterator[IndexedPage]) -> Iterator[int]:
        keys_to_delete = {compute_document_key(self._source_id, doc_id) for doc_id in ids}
        with self._connection.translate_errors():
            for documents in self._workers.map_jobs(
                encode_cluster_documents,
                iter_batches(pages, lambda page: len(page.content)),
                self._manifest.options.dictionary,
                self._source_id,
                self._manifest.directory.name,
                in_process=len(ids) < MIN_PARALLEL_PAGES,
            ):
                # A host can move between machines, so several may have a URL. The newest wins.
                versions = self._find_other_versions([url for _, url, _, _ in documents])
                lines = []
                for key, url, fetch_time, document in documents:
                    if all(other_time <= fetch_time for other_time in versions[url].values()):
                        lines += [b'{"index":{"_id":"%d"}}' % key, document]
                        lines += map(_encode_deletion, versions[url])
                        keys_to_delete.discard(key)
                self._send_bulk(lines)
                yield len(documents)
            for keys in batched(keys_to_delete, _DELETES_PER_REQUEST, strict=False):
                self._send_bulk([*map(_encode_deletion, keys)])
            self._client.indices.refresh(index=self._connection.index_name)

    def _find_other_versions(self, urls: list[str]) -> dict[str, dict[int, float]]:
        """Return, for each of `urls`, the key and fetch time of other machines' documents."""
        conditions = {
            "filter": {"terms": {"url": urls}},
            "must_not": {"term": {"source": self._source_id}},
        }
        body = {
            "query": {"bool": conditions},
            "size": 10 * len(urls),
            "_source": False,
            "docvalue_fields": ["url", "fetched"],
        }
        versions: dict[str, dict[int, float]] = {url: {} for url in urls}
        for hit in self._connection.run_search(body)["hits"]["hits"]:
            versions[hit["fields"]["url"][0]][int(hit["_id"])] = hit["fields"]["fetched"][0]
        return versions

    def _send_bulk(self, lines: Sequence[bytes]) -> None:
        if lines:
            body = b"\n".join([*lines, b""])
            items = self._client.bulk(index=self._connection.index_name, body=body)["items"]
            for result in (result for item in items for result in item.values()):
                if error := result.get("error"):
                    raise self._connection.make_status_error(
                        result["status"], error.get("reason", "")
                    )

    def finish_writing(self, *, purge: bool = False) -> None:
        # Delete this machine's documents that only an earlier generation has written.
        conditions = {
            "filter": {"term": {"source": self._source_id}},
            "must_not": {"term": {"generation": self._manifest.directory.name}},
        }
        options = {"index": self._connection.index_name, "request_timeout": _MERGE_TIMEOUT_SECONDS}
        with self._connection.translate_errors():
            self._client.delete_by_query(
                body={"query": {"bool": conditions}}, conflicts="proceed", refresh=True, **options
            )
            if purge:
                self._client.indices.flush(**options)
                self._client.indices.forcemerge(only_expunge_deletes=True, **options)

    def close(self) -> None:
        self._client.close()


def _encode_deletion(key: int) -> bytes:
    return b'{"delete":{"_id":"%d"}}' % key


def build_mappings(metadata: dict[str, Any]) -> dict[str, Any]:
    shared_mappings = {name: _MAPPINGS_BY_KIND[kind] for name, kind in FIELDS.items()}
    return {
        "dynamic": "strict",
        "_meta": {"searchengine": metadata},
        "_source": {"includes": ["page"]},
        "properties": shared_mappings | _CLUSTER_MAPPINGS,
    }


def compute_document_key(source_id: str, doc_id: int) -> int:
    """Return a cluster-wide key for `doc_id`, which is unique only in the corpus `source_id`."""
    return xxh3_64_intdigest(f"{source_id} {doc_id}".encode()) >> 1


def encode_cluster_documents(
    pages: list[IndexedPage], dictionary: Dictionary, source_id: str, generation: str
) -> list[tuple[int, str, float, bytes]]:
    """Return the key, URL, fetch time and JSON of each of `pages`. This runs in workers."""
    documents = []
    for page in pages:
        fields = build_fields(page, dictionary)
        for name, kind in FIELDS.items():
            if kind == "stems":
                values = [fields[name]] if isinstance(fields[name], str) else fields[name]
                fields[name] = [" ".join(stem_words(value)) for value in values]
        cluster_key = compute_document_key(source_id, page.cluster_id)
        fields |= {
            "id": compute_document_key(source_id, page.id),
            "family": cluster_key,
            "spellings": [*{*_split_words(fields["spellings"]), *fields["text_words"].split()}],
            "source": source_id,
            "generation": generation,
            "url": page.urls[0],
            "fetched": Content.from_bytes(page.content).fetch_time,
            "page": INDEXED_PAGE_KEYS.encode(page)
            | {"family": cluster_key, "content": b64encode(page.content).decode()},
        }
        documents.append((fields["id"], fields["url"], fields["fetched"], orjson.dumps(fields)))
    return documents


def decode_page(page: dict[str, Any]) -> IndexedPage:
    return INDEXED_PAGE_KEYS.decode(page | {"content": b64decode(page["content"])})
