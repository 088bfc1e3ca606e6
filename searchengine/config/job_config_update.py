"""Compute a job's configuration from the stored one, searchengine.toml and the command line.

A value from the command line is persisted. A value from the file lasts only while the file sets
it. Values are addressed by *key*: a field of JobConfig, `budgets.NAME` or `settings.NAME`.
"""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import orjson

from searchengine import defaults
from searchengine.config.job_record import PROJECT_FILE_NAME, JobRecord, build_lost_file_error
from searchengine.errors import InvalidInputError
from searchengine.frontier.contract import compute_url_key
from searchengine.frontier.job_config import SEED_FIELDS, JobConfig
from searchengine.urls.normalization import get_domain, get_host

_SCOPE_FIELDS = (*SEED_FIELDS, "file_seeds", "scope", "allow", "deny", "domains")
_LINK_FIELDS = (
    "scope", "allow", "domains", "depth_limit", "max_url_length", "max_chain", "documents",
)  # fmt: skip
_MAX_LISTED_ITEMS = 10
INTEGER_SETTING_FIELDS = {
    "DEPTH_LIMIT": "depth_limit",
    "URLLENGTH_LIMIT": "max_url_length",
    "MAX_LINK_CHAIN": "max_chain",
}
BOOLEAN_SETTING_FIELDS = {"ACTION_LINKS_ENABLED": "actions", "DOCUMENTS_ENABLED": "documents"}
# The fields of a JobConfig that are tables of values.
TABLE_FIELDS = ("budgets", "settings")
# The setting or argument for each field of a JobConfig that has another name.
_OPTION_NAMES = {
    **{field: name for name, field in (INTEGER_SETTING_FIELDS | BOOLEAN_SETTING_FIELDS).items()},
    "order": "CRAWL_ORDER",
    "domains": "allowed_domains",
}


@dataclass(frozen=True, kw_only=True)
class FileValues:
    """What searchengine.toml contributes to one start of a job."""

    exists: bool = False
    is_empty: bool = True
    # The keys whose values come from the file, and are not overridden.
    keys: frozenset[str] = frozenset()
    # Whether the file has seeds, overridden or not.
    has_seeds: bool = False
    # Whether the spider crawls the built-in portals when it is given no seeds.
    has_default_seeds: bool = False


def list_config_keys(fields: Mapping[str, Any]) -> set[str]:
    """Return the key of each value in the JobConfig `fields`, as in `settings.USER_AGENT`."""
    keys = {f"{table}.{name}" for table in TABLE_FIELDS for name in fields.get(table, ())}
    return keys | fields.keys() - {*TABLE_FIELDS, "seed_file", "seed_version"}


def get_option_name(key: str) -> str:
    """Return the name of the setting or argument that sets the configuration `key`."""
    table, _, name = key.rpartition(".")
    return name.upper() if table else _OPTION_NAMES.get(key, key)


@dataclass(frozen=True, kw_only=True)
class JobConfigUpdate:
    """The job configuration to run, and how it differs from the stored one."""

    job_config: JobConfig
    # Whether searchengine.toml in the working directory is this job's file.
    is_file_authoritative: bool = False
    # The seeds that the file no longer lists.
    deleted_seeds: Sequence[str] = ()
    # Lines for the log.
    changes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def update_job_config(
    stored: JobConfig | None,
    overrides: Mapping[str, Any],
    file: FileValues,
    record: JobRecord,
    *,
    is_shared: bool,
) -> JobConfigUpdate:
    """Return `stored`, or a new configuration, updated with the fields in `overrides`.

    `file` says which of those come from searchengine.toml. Raises `InvalidInputError` for a change
    that the job does not allow, and for a file that has lost its contents or its seeds.
    """
    _check_file_contents(stored, overrides, file, record, is_shared=is_shared)
    is_authoritative = _is_authoritative(stored, file, record, is_shared=is_shared)
    if stored is None:
        config = (
            _create_job_config(overrides, file, record)
            if is_authoritative
            else JobConfig(**overrides)
        )
        config = replace(config.apply_overrides(overrides), start_time=time.time())
        return JobConfigUpdate(job_config=config, is_file_authoritative=is_authoritative)
    if is_authoritative:
        update = _apply_file(stored, overrides, file)
    else:
        update = JobConfigUpdate(job_config=_apply_arguments(stored, overrides, file))
    config = _advance_revisions(stored, update.job_config)
    return replace(update, job_config=replace(config, start_time=stored.start_time or time.time()))


def hash_scope(job_config: JobConfig) -> str:
    """Return a hash of the fields of `job_config` that decide which pages are in its scope."""
    return str(compute_url_key(repr([getattr(job_config, name) for name in _SCOPE_FIELDS])))


def _check_file_contents(
    stored: JobConfig | None,
    overrides: Mapping[str, Any],
    file: FileValues,
    record: JobRecord,
    *,
    is_shared: bool,
) -> None:
    """Raise `InvalidInputError` if `file` has lost its contents or seeds, as in a failed save."""
    is_configured = bool(stored and stored.file_keys) and not is_shared
    if file.is_empty and file.exists and is_configured:
        raise build_lost_file_error("is empty")
    if file.has_seeds or "seeds" in overrides:
        return
    if record.has_seeds and record.has_job():
        raise build_lost_file_error("has no seeds")
    if file.is_empty and file.exists and file.has_default_seeds and stored is None:
        raise InvalidInputError(
            f"{PROJECT_FILE_NAME} is empty; restore its seeds, or delete it to crawl the"
            " built-in portals"
        )


def _is_authoritative(
    stored: JobConfig | None, file: FileValues, record: JobRecord, *, is_shared: bool
) -> bool:
    """Return whether `file` is the job's own, so that a value that it omits counts as deleted.

    A worker that joins a shared job may have a file with only its machine's settings.
    """
    if file.is_empty:
        return False
    if stored is None or stored.file_keys is None:
        return bool(file.keys)
    if file.has_seeds:
        return True
    is_recorded = record.job_id == stored.job_id
    if stored.file_seeds:
        return is_recorded and record.has_seeds
    return is_recorded or not is_shared


def _create_job_config(
    overrides: Mapping[str, Any], file: FileValues, record: JobRecord
) -> JobConfig:
    config = JobConfig(**overrides, file_keys=sorted(file.keys))
    if "seeds" not in file.keys:
        return config
    config = replace(config, file_seeds=_get_seed_fields(config))
    # An edit between two jobs applies to the pages of the earlier one.
    is_edited = bool(record.seeded_job_ids) and record.scope_hash != hash_scope(config)
    return replace(config, scope_revision=int(is_edited))


def _apply_arguments(
    stored: JobConfig, overrides: Mapping[str, Any], file: FileValues
) -> JobConfig:
    """Return `stored` updated with `overrides`, for a start without the job's own file."""
    config = stored.apply_overrides(overrides)
    if stored.file_keys is None:
        return config
    overridden_keys = list_config_keys(overrides) - file.keys
    return replace(config, file_keys=sorted(set(stored.file_keys) - overridden_keys))


def _apply_file(
    stored: JobConfig, overrides: Mapping[str, Any], file: FileValues
) -> JobConfigUpdate:
    """Return `stored` updated with `overrides`, without the values that `file` no longer sets."""
    old_keys = set(stored.file_keys or ())
    deleted_keys = old_keys - list_config_keys(overrides)
    warnings = []
    if "order" in deleted_keys:
        deleted_keys.remove("order")
        if stored.order != defaults.CRAWL_ORDER:
            warnings.append(f"CRAWL_ORDER stays {stored.order}; to change it, start a new job")
    base = _reset_to_defaults(stored, deleted_keys - {"seeds"})
    if "scope" in file.keys:
        base = replace(base, scope=overrides["scope"])
    config = replace(base.apply_overrides(overrides), file_keys=sorted(file.keys))
    config, deleted_seeds = _update_file_seeds(stored, config, file)

    changes = [
        _describe_change(stored, config, key)
        for key in sorted((deleted_keys | file.keys) - {"seeds"})
        if _get_value(stored, key) != _get_value(config, key)
    ]
    old_seeds = _get_file_seeds(stored, config)
    if config.file_seeds != old_seeds:
        changes.insert(0, _describe_seed_change(old_seeds, config.file_seeds))
    if stored.file_keys is None:
        warnings += _describe_persisted_values(config, list_config_keys(overrides))
    return JobConfigUpdate(
        job_config=config,
        is_file_authoritative=True,
        deleted_seeds=deleted_seeds,
        changes=changes,
        warnings=warnings,
    )


def _get_seed_fields(config: JobConfig) -> dict[str, Any]:
    return {name: getattr(config, name) for name in SEED_FIELDS}


def _get_file_seeds(stored: JobConfig, config: JobConfig) -> Mapping[str, Any]:
    """Return the seed fields that the file gave to `stored`, whose successor is `config`."""
    if stored.start_time:
        return stored.file_seeds
    # An earlier release kept only the latest list, without its source. One that overlaps the
    # file's list is an earlier version of it.
    is_same_file = stored.seed_file and stored.seed_file == config.seed_file
    if config.has_file_seeds and (is_same_file or not set(stored.seeds).isdisjoint(config.seeds)):
        return _get_seed_fields(stored)
    return {}


def _update_file_seeds(
    stored: JobConfig, config: JobConfig, file: FileValues
) -> tuple[JobConfig, list[str]]:
    """Return `config` with the current seeds of `file`, and the seed URLs that were deleted."""
    if config.has_file_seeds:
        config = replace(config, file_seeds=_get_seed_fields(config))
    elif not file.has_seeds:
        config = replace(config, file_seeds={})
    current_seeds = {*config.seeds, *config.file_seeds.get("seeds", ())}
    old_seeds = _get_file_seeds(stored, config).get("seeds", ())
    deleted_seeds = [url for url in old_seeds if url not in current_seeds]
    domains = {*stored.deleted_seed_domains, *map(get_domain, map(get_host, deleted_seeds))}
    domains.difference_update(map(get_domain, map(get_host, current_seeds)))
    return replace(config, deleted_seed_domains=sorted(domains)), deleted_seeds


def _advance_revisions(stored: JobConfig, config: JobConfig) -> JobConfig:
    """Return `config`, with its scope and link revisions advanced if it differs from `stored`."""
    if config.file_keys is None:
        is_scope_changed = False
        is_widened = config.budgets != stored.budgets
    else:
        # A file that takes over a job may already exclude some of its pages.
        is_scope_changed = stored.file_keys is None or hash_scope(config) != hash_scope(stored)
        is_widened = _may_admit_more_links(stored, config)
    return replace(
        config,
        scope_revision=stored.scope_revision + is_scope_changed,
        link_revision=stored.link_revision + is_widened,
        link_revision_time=time.time() if is_widened else stored.link_revision_time,
    )


def _may_admit_more_links(stored: JobConfig, config: JobConfig) -> bool:
    if any(getattr(stored, name) != getattr(config, name) for name in (*_LINK_FIELDS, "budgets")):
        return True
    if not set(_list_patterns(stored.deny)) <= set(_list_patterns(config.deny)):
        return True
    seed_file = (config.seed_file, config.seed_version)
    is_new_file = bool(config.seed_file) and seed_file != (stored.seed_file, stored.seed_version)
    return config.scope != "web" and (is_new_file or not set(config.seeds) <= set(stored.seeds))


def _list_patterns(patterns: str | list[str]) -> list[str]:
    return list(filter(None, [patterns] if isinstance(patterns, str) else patterns))


def _reset_to_defaults(config: JobConfig, keys: set[str]) -> JobConfig:
    default_config = JobConfig()
    fields = {key: getattr(default_config, key) for key in keys if "." not in key}
    for table in TABLE_FIELDS:
        items = getattr(config, table).items()
        fields[table] = {name: value for name, value in items if f"{table}.{name}" not in keys}
    return replace(config, **fields)


def _get_value(config: JobConfig, key: str) -> Any:
    """Return the value of `key` in `config`, or None for an absent budget or setting."""
    table, _, name = key.rpartition(".")
    if key in ("allow", "deny"):
        return _list_patterns(getattr(config, key))
    return getattr(config, table).get(name) if table else getattr(config, name)


def _format_value(value: object) -> str:
    return "default" if value is None else orjson.dumps(value, default=str).decode()


def _describe_change(stored: JobConfig, config: JobConfig, key: str) -> str:
    old_value = _format_value(_get_value(stored, key))
    return f"{get_option_name(key)}: {old_value} -> {_format_value(_get_value(config, key))}"


def _describe_seed_change(old: Mapping[str, Any], new: Mapping[str, Any]) -> str:
    if old.get("seed_file") and old["seed_file"] == new.get("seed_file"):
        return f"seeds: {new['seed_file']} was modified"
    old_items, new_items = (
        dict.fromkeys(filter(None, [*fields.get("seeds", ()), fields.get("seed_file")]))
        for fields in (old, new)
    )
    groups = {
        "deleted": [item for item in old_items if item not in new_items],
        "added": [item for item in new_items if item not in old_items],
    }
    parts = [f"{verb} {_format_items(items)}" for verb, items in groups.items() if items]
    return "seeds: " + ("; ".join(parts) or "reordered")


def _format_items(items: list[str]) -> str:
    omitted_count = len(items) - _MAX_LISTED_ITEMS
    suffix = f" and {omitted_count:,} more" if omitted_count > 0 else ""
    return ", ".join(items[:_MAX_LISTED_ITEMS]) + suffix


def _describe_persisted_values(config: JobConfig, overridden_keys: set[str]) -> list[str]:
    """Return a warning for the values of `config` that predate the file, if there are any."""
    names = (*TABLE_FIELDS, *_LINK_FIELDS, "deny", "actions")
    fields = {name: getattr(config, name) for name in names}
    default_config = JobConfig()
    values = [
        f"{get_option_name(key)} = {_format_value(_get_value(config, key))}"
        for key in sorted(list_config_keys(fields) - overridden_keys)
        if _get_value(config, key) != _get_value(default_config, key)
    ]
    if not values:
        return []
    return [
        f"The job remembers values that {PROJECT_FILE_NAME} does not set: {', '.join(values)}."
        " To change one, set it in the file."
    ]
