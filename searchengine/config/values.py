"""Typed accessors for settings. Each raises `InvalidInputError` for a value of the wrong type."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.request import getproxies

from scrapy.settings import BaseSettings

from searchengine.errors import InvalidInputError

SettingValues = Mapping[Any, Any]


def get_float(settings: SettingValues, name: str, minimum: float = 0) -> float:
    try:
        value = float(settings[name])
    except TypeError, ValueError:
        value = math.nan
    if not minimum <= value < math.inf:
        raise InvalidInputError(
            f"{name}: {settings[name]!r} is not a number of {minimum:g} or more"
        )
    return value


def get_int(settings: SettingValues, name: str, minimum: int = 0) -> int:
    value = get_float(settings, name, minimum)
    if not value.is_integer():
        raise InvalidInputError(f"{name}: {settings[name]!r} is not a whole number")
    return int(value)


def get_bool(settings: BaseSettings, name: str) -> bool:
    try:
        return settings.getbool(name)
    except TypeError, ValueError:
        raise InvalidInputError(f"{name}: {settings[name]!r} is not 0, 1, True or False") from None


def get_path(settings: SettingValues, name: str) -> Path:
    try:
        return Path(settings[name]).expanduser()
    except TypeError, RuntimeError:
        raise InvalidInputError(f"{name}: {settings[name]!r} is not a path") from None


def get_string_list(settings: BaseSettings, name: str) -> list[str]:
    try:
        return [str(item).strip() for item in settings.getlist(name)]
    except TypeError:
        raise InvalidInputError(f"{name}: {settings[name]!r} is not a list") from None


def get_dict(settings: BaseSettings, name: str) -> dict[Any, Any]:
    try:
        return settings.getdict(name)
    except TypeError, ValueError:
        raise InvalidInputError(
            f"{name} is not a table; on a command line, write it as JSON"
        ) from None


def is_proxied(settings: BaseSettings) -> bool:
    """Return whether the environment names a proxy, and HTTPPROXY_ENABLED lets a crawl use it."""
    return get_bool(settings, "HTTPPROXY_ENABLED") and bool({"http", "https"} & {*getproxies()})


def get_http_statuses(settings: BaseSettings, name: str) -> frozenset[int]:
    return frozenset(get_int({name: item}, name, 100) for item in get_string_list(settings, name))
