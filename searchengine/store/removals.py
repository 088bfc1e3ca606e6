"""The removals and hidden pages of a corpus, in a database that outlives any catalog."""

import re
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, NamedTuple

from searchengine.store import changelog
from searchengine.store.catalog import SCAN_BATCH_SIZE, delete_database
from searchengine.store.commit_lock import get_corpus_root
from searchengine.system import disk
from searchengine.system.database import IN_JSON_ARRAY, Database, DatabaseFormat
from searchengine.urls.normalization import get_domain, get_host, get_port
from searchengine.urls.patterns import UrlPattern

REMOVALS_NAME = "removals.sqlite"
_FORMAT = DatabaseFormat(f"""
CREATE TABLE head (identity TEXT, purged INTEGER);
INSERT INTO head VALUES (lower(hex(randomblob(8))), 0);
CREATE TABLE removals (
    kind TEXT, value TEXT, aliases TEXT, digests TEXT, time REAL, PRIMARY KEY (kind, value)
);
{changelog.SCHEMA}
""")
# These tables are created on first use.
_HIDDEN_TABLE = "hidden (url TEXT PRIMARY KEY, digest TEXT, job TEXT) WITHOUT ROWID"
_SCOPES_TABLE = "scopes (job TEXT PRIMARY KEY, revision TEXT)"
_DIRECTORY_SUFFIX = re.compile(r"/(?:index\.(?:html?|php))?$")


class HiddenPage(NamedTuple):
    """A page that is outside the scope of `job`, which fetched it last. It is never erased."""

    url: str
    digest: str | None
    job: str


class Removal(NamedTuple):
    """A rule that keeps a URL, a host or the URLs that match a pattern out of the corpus.

    URLs are stored without a scheme, so they match both http and https. The removal of a URL also
    matches its `aliases`, and any other URL on its domain whose body has one of its `digests`.
    """

    kind: Literal["url", "host", "pattern"]
    value: str
    aliases: Collection[str] = ()
    digests: Collection[str] = ()
    created_at: float = 0

    @property
    def key(self) -> tuple[str, str]:
        return self.kind, self.value


def strip_scheme(url: str) -> str:
    return url.partition("://")[2]


def add_schemes(schemeless_urls: Iterable[str]) -> list[str]:
    return [f"{scheme}://{url}" for url in schemeless_urls for scheme in ("http", "https")]


def get_variant_key(schemeless_url: str) -> str:
    """Return the URL without "www.", its query, a final slash and a directory index name."""
    return _DIRECTORY_SUFFIX.sub("", schemeless_url.partition("?")[0]).removeprefix("www.")


class Blocklist:
    """Matches the URLs that `removals` remove, or that one of `hidden_lookups` reports hidden."""

    def __init__(
        self,
        removals: Iterable[Removal] = (),
        hidden_lookups: Iterable[Callable[[str], bool]] = (),
    ) -> None:
        self.removals = [*removals]
        self.hidden_lookups = [*hidden_lookups]
        # The registrable domains of the removed URLs.
        self.removed_domains: set[str] = set()
        self._urls: set[str] = set()
        self._by_digest: dict[str | None, list[tuple[str, Removal]]] = {}
        self._by_variant_key: dict[str, list[Removal]] = {}
        for removal in (removal for removal in self.removals if removal.kind == "url"):
            domain = get_domain(get_host(f"http://{removal.value}"))
            self.removed_domains.add(domain)
            self._urls.update([removal.value], removal.aliases)
            self._by_variant_key.setdefault(get_variant_key(removal.value), []).append(removal)
            for digest in removal.digests:
                self._by_digest.setdefault(digest, []).append((domain, removal))
        self._hosts = {value for kind, value, *_ in self.removals if kind == "host"}
        self._patterns = [
            UrlPattern("--pattern", value) for kind, value, *_ in self.removals if kind == "pattern"
        ]

    def __bool__(self) -> bool:
        return bool(self.removals or self.hidden_lookups)

    def is_blocked(self, url: str, digest: str | None = None) -> bool:
        """Return whether `url` is hidden, or is removed when its body has `digest`."""
        return self.is_hidden(url) or self.is_removed(url, digest)

    def is_hidden(self, url: str) -> bool:
        """Return whether `url` is outside the scope of the job that fetched it last."""
        return any(lookup(url) for lookup in self.hidden_lookups)

    def is_removed(self, url: str, digest: str | None = None) -> bool:
        """Return whether a removal matches `url`, or `digest` on the URL's domain."""
        if not self.removals:
            return False
        if strip_scheme(url) in self._urls or self.matches_host_or_pattern(url):
            return True
        return digest in self._by_digest and bool(self.find_by_digest(url, digest))

    def find_by_digest(self, url: str, digest: str | None) -> list[Removal]:
        """Return the removals on the domain of `url` that have `digest`."""
        url_domain = get_domain(get_host(url))
        candidates = self._by_digest.get(digest, ())
        return [removal for domain, removal in candidates if domain == url_domain]

    def find_by_variant_key(self, key: str) -> list[Removal]:
        return self._by_variant_key.get(key, [])

    def matches_host_or_pattern(self, url: str) -> bool:
        """Return whether a host or pattern removal matches `url`. A regex timeout is no match."""
        if self._hosts:
            host = get_host(url)
            if host in self._hosts or f"{host}:{get_port(url)}" in self._hosts:
                return True
        return any(pattern.matches_url(url, on_timeout=False) for pattern in self._patterns)


class RemovalDatabase:
    """The `removals.sqlite` of the corpus in `data_dir`, which is created on the first write.

    `change_log` lists the URLs that removals and hidden pages have affected. With `mask_hidden`,
    the result of `get_blocklist` also matches the hidden pages.
    """

    def __init__(self, data_dir: Path, *, mask_hidden: bool = False) -> None:
        self._mask_hidden = mask_hidden
        self.path = get_corpus_root(data_dir) / REMOVALS_NAME
        self._db: Database | None = None
        # SQLite changes `PRAGMA data_version` only for the commits of other connections, so this
        # class resets the cached value after each of its own.
        self._data_version: object = None
        self._blocklist = Blocklist()
        self.change_log: changelog.ChangeLog | None = None

    def _open_if_exists(self) -> Database | None:
        if not self._db and self.path.exists():
            self._db = Database(self.path, _FORMAT, lock_path=self.path.with_suffix(".lock"))
            identity = self._db.query_value("SELECT identity FROM head")
            self.change_log = changelog.ChangeLog(self._db, identity)
        return self._db

    def _query_optional_table(
        self, table: str, columns: str, source: str, *parameters: object
    ) -> list[Any]:
        """Return the rows of a query on `table`, or no rows if it has not been created."""
        db = self._open_if_exists()
        return db.query_rows(columns, source, *parameters) if db and db.has_table(table) else []

    def get_blocklist(self) -> Blocklist:
        """Return the current blocklist. It is the same object until the database changes."""
        db = self._open_if_exists()
        if db and (data_version := db.query_value("PRAGMA data_version")) != self._data_version:
            rows = db.query_rows("kind, value, json(aliases), json(digests), time", "removals")
            has_hidden = self._mask_hidden and self.has_hidden_pages()
            hidden_lookups = [self._is_hidden] if has_hidden else []
            self._blocklist = Blocklist(map(Removal._make, rows), hidden_lookups)
            self._data_version = data_version
        return self._blocklist

    def has_hidden_pages(self) -> bool:
        return bool(self._query_optional_table("hidden", "1", "(SELECT * FROM hidden LIMIT 1)"))

    def _is_hidden(self, url: str) -> bool:
        return bool(self._db and self._db.query_value("SELECT 1 FROM hidden WHERE url = ?", url))

    def get_hidden_pages(self, urls: Sequence[str]) -> dict[str, HiddenPage]:
        source = f"hidden WHERE url {IN_JSON_ARRAY}"
        rows = self._query_optional_table("hidden", "url, digest, job", source, list(urls))
        return {row[0]: HiddenPage(*row) for row in rows}

    def iter_hidden_batches(self) -> Iterator[list[HiddenPage]]:
        source = f"(SELECT * FROM hidden WHERE url > ? ORDER BY url LIMIT {SCAN_BATCH_SIZE})"
        last_url = ""
        while rows := self._query_optional_table("hidden", "url, digest, job", source, last_url):
            yield [HiddenPage(*row) for row in rows]
            last_url = rows[-1][0]

    def update_hidden(
        self, *, hide: Sequence[HiddenPage] = (), reveal: Sequence[HiddenPage] = ()
    ) -> None:
        """Hide the pages in `hide` and reveal those in `reveal`, in one transaction."""
        if not (hide or reveal):
            return
        with self._begin_write() as log:
            log.db.execute(f"CREATE TABLE IF NOT EXISTS {_HIDDEN_TABLE}")
            log.db.replace_rows("hidden", [tuple(page) for page in hide])
            revealed_urls = [page.url for page in reveal]
            log.db.execute(f"DELETE FROM hidden WHERE url {IN_JSON_ARRAY}", revealed_urls)
            log.append_changes([(page.url, page.digest) for page in (*hide, *reveal)])

    def get_scope_revision(self, job: str) -> str | None:
        """Return the revision of the scope of `job` that the hidden pages reflect."""
        rows = self._query_optional_table("scopes", "revision", "scopes WHERE job = ?", job)
        return rows[0][0] if rows else None

    def set_scope_revision(self, job: str, revision: str) -> None:
        """Record that the hidden pages reflect `revision` of the scope of `job`."""
        db = self._open_for_writing().db
        with db.transaction():
            db.execute(f"CREATE TABLE IF NOT EXISTS {_SCOPES_TABLE}")
            db.replace_rows("scopes", [(job, revision)])

    def _open_for_writing(self) -> changelog.ChangeLog:
        """Open the database and return its change log. A missing one is created atomically."""
        if not self._open_if_exists():
            with disk.wait_for_lock(self.path.with_suffix(".lock")):
                if not self.path.exists():
                    staging_path = self.path.with_suffix(".draft")
                    delete_database(staging_path)
                    Database(staging_path, _FORMAT, lock_path=staging_path, create=True).close()
                    staging_path.replace(self.path)
                    disk.fsync_path(self.path.parent)
            self._open_if_exists()
        assert self.change_log
        return self.change_log

    @contextmanager
    def _begin_write(self) -> Iterator[changelog.ChangeLog]:
        """Yield the change log inside a transaction, and then invalidate the cached blocklist."""
        log = self._open_for_writing()
        with log.db.transaction():
            yield log
        self._data_version = None

    def update_removals(
        self,
        added: Iterable[Removal],
        lifted: Iterable[Removal],
        change_batches: Iterable[Sequence[tuple[str, str | None]]],
    ) -> None:
        """Insert `added`, delete `lifted` and log `change_batches`, in one transaction.

        The caller holds the corpus's commit lock exclusively.
        """
        with self._begin_write() as log:
            for kind, value, aliases, digests, created_at in added:
                row = kind, value, sorted(aliases), sorted(digests), created_at or time.time()
                log.db.execute("REPLACE INTO removals VALUES (?, ?, ?, ?, ?)", *row)
            for removal in lifted:
                log.db.execute("DELETE FROM removals WHERE kind = ? AND value = ?", *removal.key)
            for changes in change_batches:
                log.append_changes(changes)

    def extend_removal(
        self, old: Removal, new: Removal, changes: Sequence[tuple[str, str | None]]
    ) -> None:
        """Apply the difference between `old` and `new`, and log `changes`.

        Another process may have extended or lifted the removal since `old` was read.
        """
        condition = "WHERE kind = ? AND value = ?"
        dropped_digests = set(old.digests).difference(new.digests)
        with self._begin_write() as log:
            for aliases, digests in log.db.query_rows(
                "json(aliases), json(digests)", f"removals {condition}", *old.key
            ):
                log.db.execute(
                    f"UPDATE removals SET aliases = ?, digests = ? {condition}",
                    sorted({*aliases, *new.aliases}),
                    sorted({*digests, *new.digests} - dropped_digests),
                    *old.key,
                )
                log.append_changes(changes)

    def get_unpurged_sequence_number(self) -> int:
        """Return the last change's sequence number, or 0 if the indexes are purged up to it."""
        db = self._open_if_exists()
        last = self.change_log.get_last_sequence_number() if self.change_log else 0
        return last if db and last > db.query_value("SELECT purged FROM head") else 0

    def mark_purged(self, sequence_number: int) -> None:
        if db := self._open_if_exists():
            db.execute("UPDATE head SET purged = ?", sequence_number)

    def close(self) -> None:
        if self._db:
            self._db.close()
