"""Named counting semaphores for several processes, which a process releases when it dies."""

import fcntl
from collections.abc import Sequence
from contextlib import ExitStack
from random import randrange
from tempfile import TemporaryFile

from xxhash import xxh3_64_intdigest

# The kernel keeps a file's locks in a list, so several files keep each list short.
_FILE_COUNT = 8
_MAX_SLOTS = 1 << 16
_MAX_NAMES = 1 << 46


class SharedSlots:
    """Each slot is a lock on one byte of an empty file, at an offset derived from its name.

    Processes share the slots by inheriting `descriptors`.
    """

    def __init__(self, descriptors: Sequence[int]) -> None:
        self.descriptors = descriptors
        # The descriptor and the offset of each slot that this process holds, by name.
        self._held_slots: dict[str, list[tuple[int, int]]] = {}

    @classmethod
    def create(cls, resources: ExitStack) -> SharedSlots:
        """Return a new set of semaphores, whose files `resources` closes."""
        return cls([resources.enter_context(TemporaryFile()).fileno() for _ in range(_FILE_COUNT)])

    def try_acquire(self, name: str, slot_count: int) -> bool:
        """Take one of the `slot_count` slots of `name`, and return whether one was free."""
        name_hash, file_index = divmod(xxh3_64_intdigest(name.encode()), len(self.descriptors))
        descriptor = self.descriptors[file_index]
        held_slots = self._held_slots.get(name, ())
        slot_count = min(slot_count, _MAX_SLOTS)
        start = randrange(slot_count)
        for index in range(start, start + slot_count):
            offset = name_hash % _MAX_NAMES * _MAX_SLOTS + index % slot_count
            # A process can always lock a byte that it already holds.
            if (descriptor, offset) not in held_slots and _try_lock_byte(descriptor, offset):
                self._held_slots.setdefault(name, []).append((descriptor, offset))
                return True
        return False

    def release(self, name: str) -> None:
        held_slots = self._held_slots[name]
        descriptor, offset = held_slots.pop()
        fcntl.lockf(descriptor, fcntl.LOCK_UN, 1, offset)
        if not held_slots:
            del self._held_slots[name]


def _try_lock_byte(descriptor: int, offset: int) -> bool:
    try:
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, offset)
    except BlockingIOError, PermissionError:
        return False
    return True
