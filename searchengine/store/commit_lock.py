"""The lock that lets a compaction or a removal run between the commits of running crawls."""

import re
import time
from contextlib import suppress
from io import FileIO
from pathlib import Path

from searchengine.errors import LockHeldError
from searchengine.system import disk

# A lock file in each shard. A process that replaces the shard's files holds it exclusively, and
# those that need the files to stay unchanged share it.
REWRITE_LOCK = "rewrite.lock"
_ATTEMPT_TIMEOUT_SECONDS = 5
_MAX_ATTEMPTS = 12


def get_corpus_root(directory: Path) -> Path:
    """Return the parent of `directory` if it is a `shard-NNN` directory, or else `directory`."""
    resolved = directory.resolve()
    return resolved.parent if re.fullmatch(r"shard-\d+", resolved.name) else directory


class CommitLock:
    """A reader-writer file lock on a corpus. Commits share it, and maintenance excludes them.

    A waiter holds a second lock, the turnstile, so that a stream of commits cannot starve a
    compaction. The lock is not reentrant. Closing the returned file releases it.
    """

    def __init__(self, data_dir: Path) -> None:
        self._lock_path = get_corpus_root(data_dir) / "commit.lock"
        self._turnstile_path = self._lock_path.with_name("commit-turn.lock")

    def acquire_shared(self) -> FileIO:
        with disk.wait_for_lock(self._turnstile_path):
            return disk.wait_for_lock(self._lock_path, shared=True)

    def acquire_exclusive(self) -> FileIO:
        """Wait for the commits in progress and block new ones, or raise LockHeldError on a timeout.

        The turnstile is released between attempts, so a worker that is suspended during a commit
        stalls the others for at most `_ATTEMPT_TIMEOUT_SECONDS` at a time.
        """
        for _ in range(_MAX_ATTEMPTS):
            with disk.wait_for_lock(self._turnstile_path):
                deadline = time.monotonic() + _ATTEMPT_TIMEOUT_SECONDS
                while time.monotonic() < deadline:
                    with suppress(LockHeldError):
                        return disk.acquire_lock(self._lock_path)
                    time.sleep(0.002)
            time.sleep(0.5)
        raise LockHeldError(
            f"timed out after {_MAX_ATTEMPTS * _ATTEMPT_TIMEOUT_SECONDS} s waiting for"
            f" {self._lock_path}; a crawl process holds it"
        )
