"""Dictionaries of bounded size."""


def put_bounded[K, V](mapping: dict[K, V], key: K, value: V, max_entries: int) -> None:
    """Set `key` in `mapping`, and evict the least recently set key if it exceeds `max_entries`."""
    mapping.pop(key, None)
    mapping[key] = value
    if len(mapping) > max_entries:
        del mapping[next(iter(mapping))]


class GenerationalCache[K, V]:
    """An approximate LRU cache with two generations of about `max_size / 2` each.

    Callers state the `size` of each entry, in the unit of `max_size`. Hot loops read
    `current_generation` directly, and call `get` only on a miss.
    """

    def __init__(self, max_size: int) -> None:
        self._generation_size = max_size // 2
        self.clear()

    def clear(self) -> None:
        self.current_generation: dict[K, V] = {}
        self._previous_generation: dict[K, V] = {}
        self._remaining_size = self._generation_size

    def get(self, key: K, size: int) -> V | None:
        """Return the value of `key` or None, and promote its entry to the current generation."""
        value = self.current_generation.get(key)
        if value is None and (value := self._previous_generation.pop(key, None)) is not None:
            self.put(key, value, size)
        return value

    def put(self, key: K, value: V, size: int) -> None:
        self._remaining_size -= size
        if self._remaining_size < 0:
            self._previous_generation, self.current_generation = self.current_generation, {}
            self._remaining_size = self._generation_size
        self.current_generation[key] = value
