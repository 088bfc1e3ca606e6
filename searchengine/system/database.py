"""SQLite connections, format versions and bulk statements.

Each statement reads or writes many rows, mostly as JSON. Python releases the GIL for each row that
it steps through, and a thread that must reacquire it from a busy event loop for every row is a
hundred times slower than one that does so once.
"""

import sqlite3
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple, cast

import orjson

from searchengine.errors import (
    Damaged,
    LockHeldError,
    MigrationBlockedError,
    NewerFormatError,
    UserError,
)
from searchengine.system import disk

# Append this to a column name to match any value of a list parameter.
IN_JSON_ARRAY = "IN (SELECT value FROM json_each(?))"
_FILE_SUFFIXES = ("", "-wal", "-shm", "-journal")
_MIN_SQLITE_VERSION = (3, 35)
_CHECKPOINT_ATTEMPTS = 10
_INSERT_ROW_COUNTS = (2, 8, 32, 64, 128, 256, 512, 1024)


def build_json_columns(column_count: int) -> str:
    """Return SQL that selects the first `column_count` array elements of each `json_each` row."""
    return ", ".join(f"json_extract(value, '$[{index}]')" for index in range(column_count))


def _encode_parameter(value: object) -> object:
    return orjson.dumps(value, default=list).decode() if isinstance(value, list | dict) else value


def _get_open_mode(path: Path) -> str:
    if not disk.is_read_only(path):
        return "rw"
    # SQLite would try to create the write-ahead log, unless the file is declared immutable.
    return "ro" if path.with_name(path.name + "-wal").exists() else "ro&immutable=1"


def connect_database(path: Path, *, create: bool = False) -> sqlite3.Connection:
    """Return a connection to `path` in autocommit mode, without checking its format version."""
    return sqlite3.connect(
        f"{path.absolute().as_uri()}?mode={'rwc' if create else _get_open_mode(path)}",
        uri=True,
        timeout=60,
        isolation_level=None,
        check_same_thread=False,
    )


def begin_snapshot(connection: sqlite3.Connection) -> None:
    """Start a read transaction, so that `connection` sees no later commit. It blocks no writer."""
    connection.execute("BEGIN")
    connection.execute("SELECT count(*) FROM sqlite_master").fetchall()


def _remove_database(path: Path) -> None:
    for suffix in _FILE_SUFFIXES:
        Path(f"{path}{suffix}").unlink(missing_ok=True)


def copy_database(source: sqlite3.Connection, target_path: Path) -> None:
    """Copy the snapshot of `source` to one file at `target_path`, with the same permissions."""
    source_path = Path(source.execute("PRAGMA database_list").fetchone()[2])
    _remove_database(target_path)
    target_path.touch(mode=0o600)
    with closing(connect_database(target_path)) as target:
        source.backup(target)
    disk.copy_mode(source_path, target_path)


def quarantine_database(path: Path) -> None:
    """Rename the database at `path`, if there is one, and its logs to `damaged-*`."""
    if not path.exists():
        # An orphaned write-ahead log would be replayed into the next database at this path.
        _remove_database(path)
        return
    for suffix in reversed(_FILE_SUFFIXES):
        file_path = Path(f"{path}{suffix}")
        disk.get_damaged_path(file_path).unlink(missing_ok=True)
        if file_path.exists():
            file_path.replace(disk.get_damaged_path(file_path))


class DatabaseFormat(NamedTuple):
    """A database's `schema` at its newest version, and its `migrations` from version 1."""

    schema: str
    migrations: Sequence[Callable[[Database], None]] = ()
    # Whether deleted content is overwritten on disk.
    secure_delete: bool = False

    @property
    def version(self) -> int:
        return len(self.migrations) + 1


class Database:
    """A versioned database, for one thread at a time. It binds lists and dicts as JSON."""

    def __init__(
        self, path: Path, database_format: DatabaseFormat, *, lock_path: Path, create: bool = False
    ) -> None:
        """Open `path`, and migrate it if it is old. `lock_path` is its writer's lock."""
        self.path = path
        if sqlite3.sqlite_version_info < _MIN_SQLITE_VERSION:
            raise UserError(
                f"Python's SQLite is {sqlite3.sqlite_version}, and searchengine needs"
                f" {_MIN_SQLITE_VERSION[0]}.{_MIN_SQLITE_VERSION[1]} or later"
            )
        try:
            self.connection = connect_database(path, create=create)
            version = self._read_version()
            if not version and create:
                self.connection.executescript(
                    f"PRAGMA journal_mode = WAL; BEGIN IMMEDIATE; {database_format.schema}; "
                    f"PRAGMA user_version = {database_format.version}; COMMIT"
                )
                version = database_format.version
            self.execute("PRAGMA synchronous = FULL")
            self.execute(f"PRAGMA secure_delete = {int(database_format.secure_delete)}")
            if 0 < version < database_format.version:
                self._apply_migrations(database_format, lock_path)
        except sqlite3.OperationalError as error:
            raise UserError(f"cannot open {path}: {error}") from error
        except sqlite3.DatabaseError as error:
            raise Damaged(f"{path} is damaged: {error}") from error
        if not version:
            raise Damaged(f"{path} is empty")
        if version > database_format.version:
            raise NewerFormatError(str(path), version, database_format.version)

    def _read_version(self) -> int:
        return int(self.query_value("PRAGMA user_version"))

    def _apply_migrations(self, database_format: DatabaseFormat, lock_path: Path) -> None:
        """Migrate to the newest version under `lock_path`, one transaction for each step."""
        try:
            lock = (
                nullcontext()
                if disk.is_locked_by_this_process(lock_path)
                else disk.acquire_lock(lock_path)
            )
        except LockHeldError:
            raise MigrationBlockedError(str(self.path)) from None
        with lock:
            while (version := self._read_version()) < database_format.version:
                with self.transaction():
                    database_format.migrations[version - 1](self)
                    self.execute(f"PRAGMA user_version = {version + 1}")

    def execute(self, sql: str, *parameters: object) -> sqlite3.Cursor:
        return self.connection.execute(sql, list(map(_encode_parameter, parameters)))

    def query_value(self, sql: str, *parameters: object) -> Any:
        rows = self.execute(sql, *parameters).fetchall()
        return rows[0][0] if rows else None

    def has_table(self, table: str) -> bool:
        return bool(self.query_value("SELECT 1 FROM sqlite_master WHERE name = ?", table))

    def truncate_wal(self) -> None:
        for _ in range(_CHECKPOINT_ATTEMPTS):
            if not self.query_value("PRAGMA wal_checkpoint(TRUNCATE)"):
                return
            time.sleep(0.1)
        raise LockHeldError(f"{self.path} is locked by a long read transaction of another process")

    def replace_rows(self, table: str, rows: Sequence[Sequence[object]]) -> None:
        if rows:
            select = f"SELECT {build_json_columns(len(rows[0]))} FROM json_each(?)"
            self.execute(f"INSERT OR REPLACE INTO {table} {select}", rows)

    def query_rows(self, columns: str, source: str, *parameters: object) -> list[Any]:
        """Return the rows of `SELECT columns FROM source`, fetched as one JSON value."""
        sql = f"SELECT json_group_array(json_array({columns})) FROM {source}"
        return cast("list[Any]", orjson.loads(self.query_value(sql, *parameters)))

    def insert_new_rows(self, table: str, columns: Sequence[str], cells: list[Any]) -> int:
        """Insert rows with `INSERT OR IGNORE`, and return the number inserted.

        `cells` has the values of `columns` for one row after another.

        JSON would be slow here, since SQLite copies each page that a statement with functions
        changes. Statements have a few fixed sizes, and are padded with rows that it ignores
        because they have a null in `columns[0]`, which must be `NOT NULL`.
        """
        width = len(columns)
        # sqlite3 binds an integer faster than None, for which it looks up an adapter.
        padding_row = [None, *[0] * (width - 1)]
        inserted_count = 0
        max_cell_count = _INSERT_ROW_COUNTS[-1] * width
        for start in range(0, len(cells), max_cell_count):
            values = cells[start : start + max_cell_count]
            row_count = next(count for count in _INSERT_ROW_COUNTS if count * width >= len(values))
            values += padding_row * (row_count - len(values) // width)
            placeholders = ", ".join([f"({', '.join('?' * width)})"] * row_count)
            sql = f"INSERT OR IGNORE INTO {table} ({', '.join(columns)}) VALUES {placeholders}"
            inserted_count += self.connection.execute(sql, values).rowcount
        return inserted_count

    @contextmanager
    def transaction(self) -> Iterator[None]:
        self.execute("BEGIN IMMEDIATE")
        try:
            yield
            self.execute("COMMIT")
        finally:
            self.connection.rollback()

    def close(self) -> None:
        self.connection.close()
