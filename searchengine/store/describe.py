"""Look up one document by an id or URL that a user typed, with its catalog metadata."""

import re
from dataclasses import dataclass
from pathlib import Path

from searchengine.errors import InvalidInputError, UserError
from searchengine.store.reader import Corpus, Document
from searchengine.store.records import get_stored_path
from searchengine.system.clock import format_iso_time
from searchengine.urls.normalization import append_hash_route
from searchengine.urls.user_input import parse_url_candidates


@dataclass(frozen=True)
class DocumentDescription:
    document: Document
    # The URLs at which the document is current. This is empty for an old version.
    urls: list[str]
    # For an old version, the current document of its URL, if there is one.
    successor: Document | None
    directives: list[str]
    link_count: int
    raw_path: Path
    offset: int


def find_document(corpus: Corpus, id_or_url: str) -> Document:
    """Return the document that `id_or_url` names, or raise UserError with the reason for none.

    The scheme of a URL is optional.
    """
    if re.fullmatch("[0-9]{1,30}", id_or_url):
        if document := corpus.get(int(id_or_url)):
            return document
        raise UserError(f"no document has id {id_or_url}")
    try:
        urls = parse_url_candidates(id_or_url, allow_single_label=True)
    except InvalidInputError:
        raise InvalidInputError("the argument is neither an id nor a URL") from None
    for url in urls:
        if document := corpus.get(append_hash_route(url, id_or_url)):
            return document
    if any(map(corpus.get_blocklist().is_hidden, urls)):
        raise UserError(
            f"{id_or_url} is hidden, since an edit of searchengine.toml put it out of scope"
        )
    if any(map(corpus.get_blocklist().is_blocked, urls)):
        raise UserError(f"{id_or_url} was removed; see: searchengine remove --list")
    for page in corpus.get_pages(urls).values():
        raise UserError(
            f"{page.url} was removed: it was gone or noindex on {format_iso_time(page.checked_at)}"
        )
    raise UserError(f"no document is stored for {' or '.join(urls)}")


def describe_document(corpus: Corpus, document: Document) -> DocumentDescription:
    row = corpus.get_records([document.id])[document.id]
    urls = corpus.urls(document.id)
    return DocumentDescription(
        document=document,
        urls=urls,
        successor=None if urls else corpus.get(document.url),
        directives=document.robots + (["nofollow"] if "nofollow" in row.directives else []),
        link_count=len(corpus.links(document.id)),
        raw_path=get_stored_path(corpus.find_shard(row).directory, row.file_number),
        offset=row.offset,
    )
