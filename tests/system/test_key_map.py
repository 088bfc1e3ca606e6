from dataclasses import dataclass
from typing import NamedTuple

import pytest

from searchengine.system.key_map import KeyMap


@dataclass
class DataclassRecord:
    page_count: int
    error_message: str = ""


class TupleRecord(NamedTuple):
    page_count: int
    error_message: str = ""


@pytest.mark.parametrize("record_type", [DataclassRecord, TupleRecord])
def test_record_round_trips_under_its_external_keys(record_type):
    key_map = KeyMap(record_type, page_count="pages", error_message="trouble")
    assert key_map.encode(record_type(3, "full")) == {"pages": 3, "trouble": "full"}
    assert key_map.decode({"pages": 3, "trouble": "full"}) == record_type(3, "full")
    assert key_map.decode({"pages": 3}) == record_type(3)


@pytest.mark.parametrize("record_type", [DataclassRecord, TupleRecord])
def test_map_that_differs_from_the_fields_is_rejected(record_type):
    with pytest.raises(TypeError, match="error_message"):
        KeyMap(record_type, page_count="pages")
    with pytest.raises(TypeError, match="renamed"):
        KeyMap(record_type, page_count="pages", error_message="trouble", renamed="old")
