"""Maps a record's Python fields to the keys of a stored or documented format."""

import dataclasses
from collections.abc import Mapping
from typing import Any


class KeyMap[T]:
    """The external key of each field of a dataclass or named tuple, given as `field="key"`.

    The map must list every field. Renaming or adding a field without updating it fails at import
    time, so a format cannot change by accident.
    """

    def __init__(self, record_type: type[T], /, **keys: str) -> None:
        if dataclasses.is_dataclass(record_type):
            field_names = [field.name for field in dataclasses.fields(record_type)]
        else:
            field_names = list(getattr(record_type, "_fields", ()))
        if mismatched := sorted(set(field_names) ^ set(keys)):
            raise TypeError(f"the key map and the fields of {record_type} differ in {mismatched}")
        self.record_type = record_type
        self.keys = keys
        self._field_names = {key: name for name, key in keys.items()}

    def encode(self, record: T) -> dict[str, Any]:
        """Return the fields of `record` by their external keys, in the order of the map."""
        return {key: getattr(record, name) for name, key in self.keys.items()}

    def decode(self, stored: Mapping[str, Any]) -> T:
        """Build a record from `stored`. An absent key leaves its field at the default."""
        return self.record_type(**{self._field_names[key]: value for key, value in stored.items()})
