"""Remove documents from a corpus, extend a removal as crawls continue, and lift a removal.

A URL that serves a removed body becomes an alias of the removal, so it stays removed after the body
is edited. A *variant* of a removed URL differs from it only in its query, a final slash, a
directory index name or "www.". It becomes an alias if it has the text of any known version.
"""

import re
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import batched, chain
from pathlib import Path
from typing import Literal

from searchengine.errors import Damaged, InvalidInputError
from searchengine.extract import dom
from searchengine.store.catalog import PageRow
from searchengine.store.changelog import Cursor
from searchengine.store.commit_lock import CommitLock
from searchengine.store.delta import get_change_logs, get_latest_cursor
from searchengine.store.reader import Corpus
from searchengine.store.records import compute_digest
from searchengine.store.removals import (
    Blocklist,
    Removal,
    add_schemes,
    get_variant_key,
    strip_scheme,
)
from searchengine.store.shards import BATCH_SIZE
from searchengine.urls.normalization import append_hash_route, get_domain, get_host, get_port
from searchengine.urls.patterns import validate_pattern
from searchengine.urls.rules import get_file_suffix
from searchengine.urls.user_input import SCHEME_PREFIX, parse_url_candidates

_MAX_LISTED_URLS = 20
# Marks a hash of a page's text among the `digests` of a removal.
_TEXT_PREFIX = "text:"
_MAX_TEXT_HASHES = 100
_MAX_ALIASES = 1000
_MAX_STORED_VARIANTS = 200


@dataclass(frozen=True)
class RemovalResult:
    """What a removal matched. Each list has at most `_MAX_LISTED_URLS` entries."""

    url_count: int
    document_count: int
    example_urls: list[str]
    # URLs that are not removed, and so keep the body of a removed URL in the corpus.
    remaining_urls: list[str]


@dataclass(frozen=True)
class LiftResult:
    # The URLs that have their page again, because no compaction has erased it.
    restored_url_count: int


def parse_removals(targets: Iterable[str], patterns: Iterable[str]) -> list[Removal]:
    """Convert command-line `targets` and `patterns` to removals.

    A target without a scheme, path, query or fragment is a host, and any other is a URL.
    """
    removals = [Removal("pattern", validate_pattern(pattern).text) for pattern in patterns]
    for target in map(str.strip, targets):
        url = parse_url_candidates(target, allow_single_label=True)[0]
        if SCHEME_PREFIX.match(target) or re.search("[/?#]", target):
            removals.append(Removal("url", strip_scheme(append_hash_route(url, target))))
        elif re.search(r"[:：]\d+$", target):
            removals.append(Removal("host", f"{get_host(url)}:{get_port(url)}"))
        else:
            removals.append(Removal("host", get_host(url)))
    return removals


def list_removals(data_dir: Path) -> list[Removal]:
    """Return the removals that are in force in `data_dir`, oldest first."""
    with Corpus(data_dir) as corpus:
        return sorted(corpus.get_blocklist().removals, key=lambda removal: removal.created_at)


def apply_removals(
    data_dir: Path, removals: Sequence[Removal], *, dry_run: bool = False
) -> RemovalResult:
    """Add `removals` to the corpus in `data_dir`. With `dry_run`, only report what they match."""
    with Corpus(data_dir, include_hidden=True) as corpus:
        existing = {removal.key: removal for removal in corpus.get_blocklist().removals}
        blocklist = Blocklist(
            _expand_removal(corpus, existing.get(removal.key, removal)) for removal in removals
        )
        cursor = get_latest_cursor(corpus)
        pages = [*_iter_blocked_pages(corpus, blocklist)]
        result = _summarize_matches(corpus, blocklist, pages)
        if not dry_run:
            _commit_removals(corpus, data_dir, blocklist, pages, cursor, is_lifted=False)
    return result


def lift_removals(
    data_dir: Path, removals: Sequence[Removal], *, dry_run: bool = False
) -> LiftResult:
    """Cancel `removals`, which must be in force. With `dry_run`, only report the effect."""
    with Corpus(data_dir, include_hidden=True) as corpus:
        existing = {removal.key: removal for removal in corpus.get_blocklist().removals}
        for kind, value, *_ in removals:
            if (kind, value) not in existing:
                raise InvalidInputError(
                    f"the {kind} {value} is not removed; see: searchengine remove --list"
                )
        lifted = Blocklist(existing.pop(key) for key in {removal.key for removal in removals})
        cursor = get_latest_cursor(corpus)
        pages = [*_iter_blocked_pages(corpus, lifted)]
        if not dry_run:
            _commit_removals(corpus, data_dir, lifted, pages, cursor, is_lifted=True)
    remaining = Blocklist(existing.values())
    return LiftResult(
        len({page.url for page in pages if not remaining.is_blocked(page.url, page.digest)})
    )


def _expand_removal(corpus: Corpus, removal: Removal) -> Removal:
    """Return a URL's `removal` with its document's digests, text hash and same-domain aliases."""
    if removal.kind != "url":
        return removal
    pages = corpus.get_pages(add_schemes([removal.value])).values()
    digests = [page.digest for page in pages if page.digest]
    rows = [*corpus.find_records_by_digest(digests).values()]
    urls = chain(*corpus.get_current_urls(rows).values())
    domain = get_domain(get_host(f"http://{removal.value}"))
    aliases = {strip_scheme(url) for url in urls if get_domain(get_host(url)) == domain}
    removal = removal._replace(
        aliases={*removal.aliases, *aliases} - {removal.value}, digests={*removal.digests, *digests}
    )
    for row in rows:
        # A damaged record must not prevent its own removal.
        with suppress(Damaged):
            removal = _add_document_text(corpus, removal, corpus.read_body(row))
    return removal


def _iter_blocked_pages(corpus: Corpus, blocklist: Blocklist) -> Iterator[PageRow]:
    """Yield each shard's stored pages that `blocklist` matches, even if already removed."""
    removals = blocklist.removals
    url_removals = [removal for removal in removals if removal.kind == "url"]
    urls = add_schemes(url for removal in url_removals for url in (removal.value, *removal.aliases))
    digests = [digest for removal in url_removals for digest in removal.digests]
    prefixes = add_schemes(
        {re.sub(r":\d+$", "", removal.value) for removal in removals if removal.kind == "host"}
    )
    if any(removal.kind == "pattern" for removal in removals):
        prefixes = [""]
    for shard in corpus.shards:
        for page in chain(
            shard.find_pages("url", urls),
            shard.find_pages("digest", digests),
            *map(shard.iter_pages, prefixes),
        ):
            if page.digest and blocklist.is_blocked(page.url, page.digest):
                yield page


def _summarize_matches(corpus: Corpus, blocklist: Blocklist, pages: list[PageRow]) -> RemovalResult:
    url_count = document_count = 0
    example_urls: list[str] = []
    remaining_urls: list[str] = []
    for digests in batched({page.digest or "" for page in pages}, BATCH_SIZE, strict=False):
        rows = [*corpus.find_records_by_digest(digests).values()]
        current_urls = corpus.get_current_urls(rows)
        for row in rows:
            urls = current_urls.get(row.id, ())
            if blocked_urls := [url for url in urls if blocklist.is_blocked(url, row.digest)]:
                other_urls = [url for url in urls if url not in blocked_urls]
                url_count += len(blocked_urls)
                document_count += not other_urls
                example_urls = sorted(example_urls + blocked_urls)[:_MAX_LISTED_URLS]
                remaining_urls = sorted(remaining_urls + other_urls)[:_MAX_LISTED_URLS]
    return RemovalResult(url_count, document_count, example_urls, remaining_urls)


def _commit_removals(
    corpus: Corpus,
    data_dir: Path,
    blocklist: Blocklist,
    pages: list[PageRow],
    cursor: Cursor,
    *,
    is_lifted: bool,
) -> None:
    """Add or lift the removals of `blocklist`, and log `pages` as changed.

    Matching pages that a crawl has stored since `cursor` are logged too. The commit lock keeps the
    crawl from storing any more before the removals are in force.
    """
    changes = dict.fromkeys((page.url, page.digest) for page in pages)
    with CommitLock(data_dir).acquire_exclusive():
        corpus.refresh()
        for log in get_change_logs(corpus):
            recent = log.read_changes(cursor.get(log.identity, 0), log.get_last_sequence_number())
            changes |= dict.fromkeys(
                (url, digest) for _, url, digest in recent if blocklist.is_blocked(url, digest)
            )
        added, lifted = ([], blocklist.removals) if is_lifted else (blocklist.removals, [])
        batches = batched(changes, BATCH_SIZE, strict=False)
        corpus.removal_databases[0].update_removals(added, lifted, batches)


def _hash_text(body: bytes) -> str | None:
    """Return a hash of the text of a UTF-8 page, or None if it has none.

    Unlike a digest, it ignores scripts and attributes, which hold tokens and the page's own URL.
    """
    document = dom.parse_html(body)
    for element in document.select("script, style"):
        element.decompose()
    text = dom.normalize_text(document.text)
    return _TEXT_PREFIX + compute_digest(text.encode()) if text else None


def _add_document_text(corpus: Corpus, removal: Removal, body: bytes) -> Removal:
    """Return `removal` with the text of `body`, and the stored variants that have that text.

    `corpus` must not mask hidden pages.
    """
    text_hash = _hash_text(body)
    if not text_hash or text_hash in removal.digests:
        return removal
    key = get_variant_key(removal.value)
    digests_by_url = {
        url: digest
        for prefix in add_schemes([key, f"www.{key}"])
        for suffix in ("?", "/?", "/index.", "")
        for url, digest in corpus.find_digests_by_prefix(
            prefix + suffix, _MAX_STORED_VARIANTS
        ).items()
        if get_variant_key(strip_scheme(url)) == key
    }
    matches = set()
    for digest, row in corpus.find_records_by_digest(list(digests_by_url.values())).items():
        with suppress(Damaged):
            if _hash_text(corpus.read_body(row)) == text_hash:
                matches.add(digest)
    aliases = {strip_scheme(url) for url, digest in digests_by_url.items() if digest in matches}
    digests = set(removal.digests)
    text_hashes = [digest for digest in removal.digests if digest.startswith(_TEXT_PREFIX)]
    digests.difference_update(text_hashes[_MAX_TEXT_HASHES - 1 :])
    return removal._replace(
        aliases={*removal.aliases, *aliases} - {removal.value}, digests={*digests, text_hash}
    )


class RemovalTracker:
    """Updates the removals and hidden pages of `data_dir` with what `job` fetches.

    Its methods block, and any thread may call them.
    """

    def __init__(self, data_dir: Path, job: str) -> None:
        self._data_dir = data_dir
        self._job = job
        self._lock = threading.Lock()
        self._corpus: Corpus | None = None

    def _get_corpus(self) -> Corpus:
        self._corpus = self._corpus or Corpus(self._data_dir, include_hidden=True)
        self._corpus.refresh()
        return self._corpus

    def match_page(self, url: str, body: bytes) -> Literal["removal", "text"] | None:
        """Extend the removals that `body` at `url` matches, and return the kind of match.

        `body` is the page as the corpus would store it. The result is "removal" if a removal
        now matches the page, "text" if it only has a removed text, and otherwise None.
        """
        digest = compute_digest(body)
        schemeless_url = strip_scheme(url)
        has_removed_text = False
        with self._lock:
            corpus = self._get_corpus()
            blocklist = corpus.get_blocklist()
            is_listed = blocklist.is_removed(url)
            for removal in blocklist.find_by_variant_key(get_variant_key(schemeless_url)):
                if schemeless_url == removal.value:
                    self._save_removal(removal, _add_document_text(corpus, removal, body))
                elif not is_listed:
                    is_same_text = _hash_text(body) in removal.digests
                    has_removed_text |= is_same_text
                    if is_same_text or _is_same_resource(schemeless_url, removal.value):
                        self._add_alias(removal, url)
            if not is_listed:
                for removal in blocklist.find_by_digest(url, digest):
                    self._add_alias(removal, url)
            if corpus.get_blocklist().is_removed(url, digest):
                return "removal"
        return "text" if has_removed_text else None

    def _add_alias(self, removal: Removal, url: str) -> None:
        """Make `url` an alias of `removal`, unless it has a stored page of its own.

        A page with its own stored content may only be serving an error page for a moment.
        """
        corpus = self._get_corpus()
        page = corpus.get_pages([url]).get(url)
        if not (page and page.digest) and len(removal.aliases) < _MAX_ALIASES:
            self._save_removal(
                removal, removal._replace(aliases={*removal.aliases, strip_scheme(url)})
            )

    def _save_removal(self, old: Removal, new: Removal) -> None:
        """Replace the removal `old`, and log the stored pages that its new aliases remove."""
        if new is old:
            return
        corpus = self._get_corpus()
        pages = corpus.get_pages(add_schemes(set(new.aliases).difference(old.aliases)))
        changes = [(page.url, page.digest) for page in pages.values() if page.digest]
        corpus.removal_databases[0].extend_removal(old, new, changes)

    def reveal_page(self, url: str) -> None:
        """Reveal `url` if it was hidden as another job's page, since this job has fetched it."""
        with self._lock:
            database = self._get_corpus().removal_databases[0]
            pages = database.get_hidden_pages([url]).values()
            database.update_hidden(reveal=[page for page in pages if page.job != self._job])

    def close(self) -> None:
        with self._lock:
            if self._corpus:
                self._corpus.close()


def _is_same_resource(variant: str, removed_url: str) -> bool:
    """Return whether a `variant` names the resource at `removed_url`, whatever its body."""
    path, _, query = removed_url.partition("?")
    # A query does not change a static file such as a PDF.
    return variant.partition("?")[2] == query or (not query and bool(get_file_suffix(path)))
