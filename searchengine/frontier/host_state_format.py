"""The stored form of a host's state: one JSON object, without the fields that are empty."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import orjson

from searchengine.errors import NewerFormatError
from searchengine.extract.signatures import Signature
from searchengine.frontier.challenge_state import ChallengeState, Observation, PageCluster
from searchengine.frontier.host_state import (
    CheckpointState,
    CookieState,
    HealthState,
    HostState,
    LoginState,
    RemovalState,
    RenderingState,
    RevisitState,
    RollbackState,
    TimingState,
)
from searchengine.frontier.speculation_state import ALL_PAGES, SpeculationState, UrlGroup
from searchengine.frontier.trap_state import ParameterStats, PatternStats, TrapState
from searchengine.system.key_map import KeyMap

type JsonObject = dict[str, Any]

_OLD_MAX_MISSES = 20


@dataclass(frozen=True)
class RecordFormat:
    """How one policy's record is stored.

    Its fields are in a nested object at ``object_key``, or else at the top level. Each of
    ``migrations`` converts the object that holds them to the next version, in place.
    """

    key_map: KeyMap[Any]
    object_key: str = ""
    migrations: Sequence[Callable[[JsonObject], None]] = ()


def _migrate_speculation_to_version_2(stored: JsonObject) -> None:
    """Give a host the misses that version 1 still allowed it, and mark its skipped scripts."""
    if stored.get("hinting_pages"):
        stored["attempt_credit"] = _OLD_MAX_MISSES - stored.get("wrong_guesses", 0)
    if stored.get("has_unread_scripts") or stored.get("skipped_guesses"):
        stored["unread_pages"] = [ALL_PAGES]


# By field of HostState. The names are also the keys of the stored object "versions", which lists
# the records that are past version 1.
RECORD_FORMATS = {
    "timing": RecordFormat(
        KeyMap(
            TimingState,
            latency="latency",
            crawl_delay="crawl_delay",
            delay="delay",
            backoff_reason="why",
        )
    ),
    "health": RecordFormat(
        KeyMap(
            HealthState,
            served_origins="served",
            closed_origins="closed",
            failure_count="failures",
            failing_origin="failing",
            failing_since="failing_since",
            failed_at="failed_at",
            last_failure="failure",
            failed_url_streak="streak",
            throttle_count="throttled",
            throttled_delay="throttled_delay",
            throttled_until="throttled_until",
            check_url="witness",
            failed_try_streak="failed_tries",
            suspect_origin="doubted",
            passed_check="passed_health_check",
            last_try_at="last_try_at",
            outages="outages",
        )
    ),
    "cookies": RecordFormat(KeyMap(CookieState, jar="cookies")),
    "checkpoint": RecordFormat(
        KeyMap(
            CheckpointState,
            url="checkpoint",
            redirect_target="bounced_to",
            redirected_urls="bounced",
            has_passed="has_passed",
        )
    ),
    "traps": RecordFormat(
        KeyMap(
            TrapState,
            patterns="patterns",
            parameters="parameters",
            reinstated_parameters="reinstated_parameters",
            reinstated_patterns="reinstated_patterns",
        )
    ),
    "removals": RecordFormat(
        KeyMap(
            RemovalState,
            live_count="confirmed",
            missing_streak="lost",
            retained_count="kept",
            passed_check_count="proofs",
            is_site_unhealthy="is_unsound",
            needs_health_check="wants_probe",
            passed_health_check="passed_probe",
            removed_rows="removed_rows",
            missing_body_hash="body",
            changed_record_id="changed_to",
            changed_row="changed_row",
        ),
        object_key="losses",
    ),
    "challenges": RecordFormat(
        KeyMap(
            ChallengeState,
            recent="recent",
            clusters="clusters",
            negative_test_count="negative_test_count",
            forbidden_count="forbidden_count",
            has_errors="has_errors",
        ),
        object_key="challenges",
    ),
    "rollbacks": RecordFormat(KeyMap(RollbackState, pending_rows="rollbacks")),
    "revisits": RecordFormat(KeyMap(RevisitState, hub_rate="hub_rate", page_rate="page_rate")),
    "speculation": RecordFormat(
        KeyMap(
            SpeculationState,
            credit="attempt_credit",
            groups="url_groups",
            productive_shapes="productive_shapes",
            page_shapes="page_shapes",
            script_debt="script_debt",
            unread_page_keys="unread_pages",
        ),
        migrations=[_migrate_speculation_to_version_2],
    ),
    "rendering": RecordFormat(KeyMap(RenderingState, page_kinds="renders")),
    "login": RecordFormat(
        KeyMap(
            LoginState,
            is_signed_in="signed_in",
            offers_sign_out="offers_sign_out",
            sign_in_url="sign_in_url",
        )
    ),
}

_PATTERN_KEYS = KeyMap(
    PatternStats,
    page_count="pages",
    useful_count="good",
    duplicate_score="waste",
    near_duplicate_count="echoes",
    remaining_comparisons="watched",
    inspected_count="noticed",
    blocked_count="cut",
    blocked_at="cut_at",
    skipped_count="skipped_count",
    varying_parameters="varied",
)
_GROUP_KEYS = KeyMap(UrlGroup, urls="urls", request_count="requests", rejected_count="rejected")
_PARAMETER_KEYS = KeyMap(
    ParameterStats,
    unchanged_fingerprints="same",
    changed_count="changed",
    sample_count="samples",
    value_hashes="values",
    issuing_page_count="issuing_pages",
    skipped_count="skipped_count",
    test_count="test_count",
    is_significant="is_significant",
)
_CLUSTER_KEYS = KeyMap(
    PageCluster,
    first="first",
    classification="classification",
    members="members",
    reference="reference",
    has_several_urls="has_several_urls",
    has_varying_identifiers="has_varying_identifiers",
    replaces_pages="replaces_pages",
    tested="tested",
    needs_health_check="needs_health_check",
    suspected_at="suspected_at",
    is_reported="is_reported",
)
_OBSERVATION_KEYS = KeyMap(
    Observation,
    url="url",
    status="status",
    title_hash="title_hash",
    size="size",
    signature="signature",
    is_unchanged="is_unchanged",
    is_distinct="is_distinct",
    old_row="old_row",
    is_replacement="is_replacement",
    old_signature="old_signature",
)
_SIGNATURE_KEYS = KeyMap(
    Signature,
    status="status",
    word_buckets="word_buckets",
    targets_hash="targets_hash",
    url_words_hash="url_words_hash",
    identifiers_hash="identifiers_hash",
    has_marker="has_marker",
    has_prominent_marker="has_prominent_marker",
)

# The stored keys whose value is a record, a list of records, or a table of records by name.
_NESTED_KEYS: dict[str, KeyMap[Any]] = {
    "patterns": _PATTERN_KEYS,
    "parameters": _PARAMETER_KEYS,
    "clusters": _CLUSTER_KEYS,
    "url_groups": _GROUP_KEYS,
    **dict.fromkeys(("recent", "members", "first", "reference", "tested"), _OBSERVATION_KEYS),
    **dict.fromkeys(("signature", "old_signature"), _SIGNATURE_KEYS),
}
_TABLE_KEYS = ("patterns", "parameters", "url_groups")
_KEY_MAP_BY_TYPE = {key_map.record_type: key_map for key_map in _NESTED_KEYS.values()}


def encode_host_state(state: HostState) -> str:
    """Return ``state`` as JSON. Empty fields are omitted, because every host has a state."""
    stored: JsonObject = {}
    for name, record_format in RECORD_FORMATS.items():
        fields = _encode_record(getattr(state, name), record_format.key_map)
        if fields and record_format.object_key:
            stored[record_format.object_key] = fields
        else:
            stored |= fields
        if record_format.migrations:
            stored.setdefault("versions", {})[name] = len(record_format.migrations) + 1
    return orjson.dumps(stored, _encode_record, orjson.OPT_PASSTHROUGH_DATACLASS).decode()


def _encode_record(record: Any, key_map: KeyMap[Any] | None = None) -> JsonObject:
    keys = (key_map or _KEY_MAP_BY_TYPE[type(record)]).keys
    return {key: value for name, key in keys.items() if (value := getattr(record, name))}


def decode_host_state(text: str) -> HostState:
    """Parse a stored state, and migrate its older records. Raises NewerFormatError."""
    stored = orjson.loads(text or "{}")
    versions = stored.get("versions", {})
    records = {}
    for name, record_format in RECORD_FORMATS.items():
        fields = stored.get(record_format.object_key, {}) if record_format.object_key else stored
        version = versions.get(name, 1)
        latest_version = len(record_format.migrations) + 1
        if version > latest_version:
            raise NewerFormatError(f"the {name} record of a host", version, latest_version)
        for migrate in record_format.migrations[version - 1 :]:
            migrate(fields)
        records[name] = _decode_record(fields, record_format.key_map)
    return HostState(**records)


def _decode_record(fields: JsonObject, key_map: KeyMap[Any]) -> Any:
    """Build the record of ``key_map`` from those of ``fields`` that belong to it."""
    return key_map.record_type(
        **{
            name: _decode_nested(key, fields[key]) if key in _NESTED_KEYS else fields[key]
            for name, key in key_map.keys.items()
            if key in fields
        }
    )


def _decode_nested(key: str, value: Any) -> Any:
    key_map = _NESTED_KEYS[key]
    if key in _TABLE_KEYS:
        return {name: _decode_record(fields, key_map) for name, fields in value.items()}
    if isinstance(value, list):
        return [_decode_record(fields, key_map) for fields in value]
    return _decode_record(value, key_map)
