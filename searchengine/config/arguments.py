"""Read the spider arguments and settings that are stored in a job's configuration."""

import inspect
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from scrapy import Spider
from scrapy.settings import SETTINGS_PRIORITIES, BaseSettings

from searchengine import defaults
from searchengine.config import names
from searchengine.config.job_config_update import (
    BOOLEAN_SETTING_FIELDS,
    INTEGER_SETTING_FIELDS,
    FileValues,
    get_option_name,
    list_config_keys,
)
from searchengine.config.job_record import PROJECT_FILE_NAME
from searchengine.config.project import FILE_PRIORITY, read_project_file
from searchengine.config.values import get_bool, get_dict, get_int
from searchengine.errors import InvalidInputError
from searchengine.urls import seeds
from searchengine.urls.user_input import parse_user_host

_BUDGET_SETTINGS = ("HOST_BUDGET", "DOMAIN_BUDGET", "SUBDOMAIN_BUDGET", "QUERY_BUDGET")
# A resumed job keeps these settings unless they are given again.
_PERSISTED_SETTINGS = (
    "DOWNLOAD_DELAY", "DOWNLOAD_SLOTS", "USER_AGENT", "ROBOTSTXT_USER_AGENT",
    "CONCURRENT_REQUESTS_PER_DOMAIN", "CONCURRENT_REQUESTS_PER_ADDRESS",
    "ROBOTSTXT_MAX_CRAWL_DELAY", "OWN_HOSTS", "TRAP_PAGES", "REVISIT_MIN_SECONDS", "RENDER",
)  # fmt: skip
_PREVALIDATED_SEED_COUNT = 5000


def read_file_values(
    spider: Spider, overrides: Mapping[str, Any], *, has_default_seeds: bool
) -> FileValues:
    """Return which of the JobConfig fields in `overrides` `spider` took from searchengine.toml."""
    file = read_project_file()
    file_arguments = getattr(spider, "file_arguments", ())
    return FileValues(
        exists=Path(PROJECT_FILE_NAME).exists(),
        is_empty=file.is_empty,
        keys=frozenset(
            key
            for key in list_config_keys(overrides)
            if (name := get_option_name(key)) in file_arguments
            or (name in file.settings and spider.settings.getpriority(name) == FILE_PRIORITY)
        ),
        has_seeds="seeds" in file.crawl,
        has_default_seeds=has_default_seeds,
    )


def check_arguments(argument_names: Iterable[str], subclasses: list[type]) -> None:
    """Raise `InvalidInputError` if one of `argument_names` is not an argument of the spider.

    Otherwise a mistyped `seeds` would start a crawl of the built-in portals. A spider with user
    `subclasses` accepts any name, except a likely typo that their source code does not contain.
    """
    for name in argument_names:
        if name in names.SPIDER_ARGUMENTS or name.startswith("_"):
            continue
        if not subclasses or (
            names.is_mistyped_argument(name) and not _is_used_in_source(subclasses, name)
        ):
            raise names.build_unknown_argument_error(name)


def _is_used_in_source(classes: list[type], name: str) -> bool:
    with suppress(OSError, TypeError):
        return any(name in re.findall(r"\w+", inspect.getsource(cls)) for cls in classes)
    return True


def read_job_overrides(spider: Spider) -> dict[str, Any]:
    """Return the JobConfig fields that the user set for `spider`. A resumed job has the others."""
    settings = spider.settings
    overrides: dict[str, Any] = {
        field: get_value(settings, name)
        for fields, get_value in (
            (INTEGER_SETTING_FIELDS, get_int),
            (BOOLEAN_SETTING_FIELDS, get_bool),
        )
        for name, field in fields.items()
        if is_overridden(settings, name)
    }
    overrides["budgets"] = {
        name.lower(): get_int(settings, name)
        for name in _BUDGET_SETTINGS
        if is_overridden(settings, name)
    }
    overrides["settings"] = {
        name: get_dict(settings, name) if name == "DOWNLOAD_SLOTS" else settings[name]
        for name in _PERSISTED_SETTINGS
        if is_overridden(settings, name)
    }
    if is_overridden(settings, "CRAWL_ORDER"):
        overrides["order"] = settings["CRAWL_ORDER"]
    for name in ("scope", "topics", "allow", "deny"):
        if (values := _get_argument_values(spider, name)) is not None:
            overrides[name] = values if name in ("allow", "deny") else ",".join(values)
    if "scope" in overrides:
        overrides["scope"] = overrides["scope"].strip().lower()
    if (values := _get_argument_values(spider, "allowed_domains")) is not None:
        domains = filter(None, ",".join(values).split(","))
        overrides["domains"] = [parse_user_host(name.strip(" .")) for name in domains]
    for name in ("refresh", "continuous"):
        if (value := getattr(spider, name, None)) is not None:
            overrides[name] = get_bool(BaseSettings({name: value}), name)
    if (values := _get_argument_values(spider, "seeds")) is not None:
        overrides |= _parse_seed_fields("\n".join(values))
    return overrides


def is_overridden(settings: BaseSettings, name: str) -> bool:
    """Return whether the setting `name` has more than project priority, or a non-default value."""
    is_explicit = (settings.getpriority(name) or 0) > SETTINGS_PRIORITIES["project"]
    return is_explicit or (settings[name] or None) != (getattr(defaults, name, None) or None)


def _get_argument_values(spider: Spider, name: str) -> list[str] | None:
    value = getattr(spider, name, None)
    if value is None or isinstance(value, str | Path):
        return None if value is None else [str(value)]
    values = list(value) if isinstance(value, Iterable) else [value]
    if not all(isinstance(item, str) for item in values):
        raise InvalidInputError(f"{name} must be a string or a list of strings")
    return values


def _parse_seed_fields(argument: str) -> dict[str, Any]:
    source = seeds.parse_seed_argument(argument)
    if isinstance(source, list):
        return {"seeds": source, "seed_file": ""}
    # Reading the first seeds raises an error for a malformed file before the job starts.
    list(islice(seeds.read_seed_file(source), _PREVALIDATED_SEED_COUNT))
    stat = source.stat()
    return {
        "seeds": [],
        "seed_file": str(source),
        "seed_version": f"{stat.st_size} {stat.st_mtime}",
    }
