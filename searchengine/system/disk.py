"""File locks and durable writes."""

import fcntl
import os
import resource
import stat
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from io import FileIO
from pathlib import Path
from typing import BinaryIO
from weakref import WeakValueDictionary

from searchengine.errors import LockHeldError, UserError

DAMAGED_PREFIX = "damaged-"

_MAX_WRITE_BUFFERS = os.sysconf("SC_IOV_MAX")
_MOUNTS = Path("/proc/self/mounts")
_NETWORK_FILE_SYSTEMS = (
    "nfs",
    "nfs4",
    "cifs",
    "smb3",
    "smbfs",
    "afs",
    "fuse.sshfs",
    "fuse.glusterfs",
)
_held_locks: WeakValueDictionary[Path, FileIO] = WeakValueDictionary()


def acquire_lock(path: Path, *, shared: bool = False) -> FileIO:
    """Lock `path` until the returned file is closed or the process exits.

    Raises LockHeldError if it is locked, and UserError if it is on a network file system.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    if (file_system := get_file_system_type(path.parent)) in _NETWORK_FILE_SYSTEMS:
        raise UserError(
            f"{path.parent} is on a network file system ({file_system}), where SQLite's"
            " write-ahead log is not safe; use a local disk"
        )
    return try_lock(path, shared=shared)


def try_lock(path: Path, *, shared: bool = False) -> FileIO:
    """Lock `path` on any type of file system, or raise LockHeldError."""
    try:
        file = _open_locked(path, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except BlockingIOError:
        raise LockHeldError(f"{path.parent} is in use by another process") from None
    _held_locks[path.resolve()] = file
    return file


def wait_for_lock(path: Path, *, shared: bool = False) -> FileIO:
    return _open_locked(path, fcntl.LOCK_SH if shared else fcntl.LOCK_EX)


def _open_locked(path: Path, flock_operation: int) -> FileIO:
    file = FileIO(path, "a+")
    try:
        fcntl.flock(file, flock_operation)
    except BaseException:
        file.close()
        raise
    return file


def get_file_system_type(directory: Path) -> str:
    directory = directory.resolve()
    with suppress(OSError, ValueError):
        mounts = (line.split() for line in _MOUNTS.read_text(errors="replace").splitlines())
        types = {Path(path.replace("\\040", " ")): name for _, path, name, *_ in mounts}
        return next((types[path] for path in (directory, *directory.parents) if path in types), "")
    return ""


def is_read_only(path: Path) -> bool:
    return not (os.access(path, os.W_OK) and os.access(path.parent, os.W_OK))


def raise_open_file_limit(file_count: int) -> None:
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    file_count = file_count if hard_limit == resource.RLIM_INFINITY else min(hard_limit, file_count)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft_limit, file_count), hard_limit))


def is_locked_by_this_process(path: Path) -> bool:
    file = _held_locks.get(path.resolve())
    return file is not None and not file.closed


def fsync_path(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def copy_mode(source: Path, target: Path) -> None:
    """Give `target` the permissions of `source`. Its owner can always read and write it."""
    target.chmod(stat.S_IMODE(source.stat().st_mode) | stat.S_IRUSR | stat.S_IWUSR)


def get_damaged_path(path: Path) -> Path:
    """Return where a repair keeps the old content of `path`."""
    return path.with_name(f"{DAMAGED_PREFIX}{path.name}")


def write_atomically(path: Path, chunks: Iterable[bytes | memoryview]) -> None:
    with open_atomic_writer(path) as file:
        file.writelines(chunks)


@contextmanager
def open_atomic_writer(path: Path) -> Iterator[BinaryIO]:
    """Yield a file that then replaces `path`. A crash leaves the old or the whole new file."""
    temporary_path = path.with_name(path.name + ".tmp")
    try:
        with temporary_path.open("wb") as file:
            yield file
        fsync_path(temporary_path)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)
    fsync_path(path.parent)


class AppendFile:
    """An append-only file. Each append is flushed to disk before it returns."""

    def __init__(self, path: Path) -> None:
        self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        fsync_path(path.parent)

    @property
    def size(self) -> int:
        return os.fstat(self._descriptor).st_size

    def append(self, chunks: Sequence[bytes]) -> None:
        for start in range(0, len(chunks), _MAX_WRITE_BUFFERS):
            buffers = chunks[start : start + _MAX_WRITE_BUFFERS]
            size = sum(map(len, buffers))
            written = os.writev(self._descriptor, buffers)
            while written < size:
                written += os.write(self._descriptor, b"".join(buffers)[written:])
        os.fsync(self._descriptor)
        if sys.platform == "linux":
            # Otherwise the crawled pages would evict the databases from the page cache.
            os.posix_fadvise(self._descriptor, 0, 0, os.POSIX_FADV_DONTNEED)

    def close(self) -> None:
        os.close(self._descriptor)
