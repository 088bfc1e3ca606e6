"""The stored form of a host's state, and the versions of its records."""

from dataclasses import fields, replace

import orjson
import pytest

from searchengine.errors import NewerFormatError
from searchengine.extract.signatures import Signature
from searchengine.frontier.challenge_state import Observation, PageCluster
from searchengine.frontier.host_state import HostState
from searchengine.frontier.host_state_format import (
    RECORD_FORMATS,
    decode_host_state,
    encode_host_state,
)
from searchengine.frontier.speculation_state import ALL_PAGES, SpeculationState


def test_every_record_has_a_format_and_no_top_level_key_is_shared():
    assert list(RECORD_FORMATS) == [field.name for field in fields(HostState)]
    keys = ["versions"]
    for record_format in RECORD_FORMATS.values():
        object_key = record_format.object_key
        keys += [object_key] if object_key else record_format.key_map.keys.values()
    assert len(keys) == len(set(keys))


def test_nested_records_round_trip_under_their_stored_keys():
    state = HostState()
    state.health.check_url = "http://a.test/"
    state.traps.get_pattern_stats("/*").blocked_count = 3
    state.speculation.add_urls({"http://a.test/2": [1, 5]})
    state.removals.needs_health_check = True
    observation = Observation("http://a.test/1", 403, signature=Signature(403))
    state.challenges.clusters.append(PageCluster(observation, members=[observation]))
    stored_observation = {"url": "http://a.test/1", "status": 403, "signature": {"status": 403}}
    text = encode_host_state(state)
    assert orjson.loads(text) == {
        "failure": "connect",
        "witness": "http://a.test/",
        "versions": {"speculation": 2},
        "url_groups": {"/0": {"urls": {"http://a.test/2": [1, 5]}}},
        "patterns": {"/*": {"cut": 3}},
        "losses": {"wants_probe": True},
        "challenges": {
            "clusters": [{"first": stored_observation, "members": [stored_observation]}]
        },
    }
    assert decode_host_state(text) == state


def test_speculation_record_of_version_1_keeps_its_misses_and_skipped_scripts():
    stored = {
        "hinting_pages": 30,
        "wrong_guesses": 5,
        "has_unread_scripts": True,
        "patterns": {"/*": {"pages": 2, "barren": 9, "wrong_guesses": 3, "has_right_guess": True}},
    }
    state = decode_host_state(orjson.dumps(stored).decode())
    assert state.speculation == SpeculationState(credit=15, unread_page_keys=[ALL_PAGES])
    assert state.traps.patterns["/*"].page_count == 2
    assert decode_host_state(encode_host_state(state)) == state


def test_record_is_migrated_once_and_then_rejected_by_older_code(monkeypatch):
    def convert_latency_to_milliseconds(stored):
        stored["latency"] *= 1000

    version_2 = replace(RECORD_FORMATS["timing"], migrations=[convert_latency_to_milliseconds])
    with monkeypatch.context() as patch:
        patch.setitem(RECORD_FORMATS, "timing", version_2)
        text = encode_host_state(decode_host_state('{"latency": 0.25}'))
        assert decode_host_state(text).timing.latency == 250
    with pytest.raises(NewerFormatError, match="timing record"):
        decode_host_state(text)
