"""Exceptions whose messages are shown to the user."""

import sqlite3


class UserError(Exception):
    """An error that the user can act on. Its message is shown instead of a traceback."""


class InvalidInputError(UserError):
    """An argument, setting or file that the user supplied is invalid."""


class LockHeldError(UserError):
    """Another process holds the lock on a corpus or job."""


class ServerUnreachableError(UserError):
    """A server that a command depends on is temporarily unavailable."""


class Damaged(UserError):
    """Stored data is corrupt. The name is part of the corpus reader's public API."""


class RecordCompactedError(Damaged):
    """A compaction removed a record after it was looked up."""


class NewerFormatError(UserError):
    def __init__(self, subject: str, version: int, max_version: int) -> None:
        super().__init__(
            f"{subject} has format version {version}, from a later release;"
            f" this release reads versions up to {max_version}"
        )


class MigrationBlockedError(LockHeldError):
    def __init__(self, subject: str) -> None:
        super().__init__(
            f"{subject} has an older format, and cannot be migrated while it is in use;"
            " stop the crawl, then run this again"
        )


# Errors caused by the input or the environment. Any other exception is a bug, and gets a traceback.
EXPECTED_ERRORS = (UserError, OSError, sqlite3.Error)
