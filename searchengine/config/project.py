"""Read searchengine.toml, and merge the sources of settings.

In order of increasing priority, they are: this package's defaults, the Scrapy project's
settings.py, the spider's `custom_settings`, searchengine.toml and the command line.
"""

import logging
import re
import tomllib
import unicodedata
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from scrapy.settings import SETTINGS_PRIORITIES, BaseSettings, default_settings

from searchengine import defaults
from searchengine import settings as package_settings
from searchengine.config import names
from searchengine.config.job_record import PROJECT_FILE_NAME, JobRecord, build_lost_file_error
from searchengine.config.values import get_bool, get_dict, get_float
from searchengine.errors import InvalidInputError

_FILE_TABLES = ("crawl", "settings")
FILE_PRIORITY = SETTINGS_PRIORITIES["spider"] + 5
_MAX_FILE_BYTES = 1 << 20
# Settings that are never filled in from this package. All but the last belong to the user's Scrapy
# project, and the event loop is fixed before a spider is chosen.
_UNMERGED_SETTINGS = (
    "BOT_NAME", "SPIDER_MODULES", "NEWSPIDER_MODULE", "COMMANDS_MODULE", "ADDONS",
    "ASYNCIO_EVENT_LOOP",
)  # fmt: skip
# Scrapy imports every component in its tables, even one that is mapped to None. These three, each
# with the setting that enables it, would take a sixth of a crawl's start-up time.
_SLOW_IMPORTS = {
    "REMOTE_CONTROL_ENABLED": (
        "EXTENSIONS_BASE",
        "scrapy.extensions.remote_control.RemoteControl",
    ),
    "TELNETCONSOLE_ENABLED": ("EXTENSIONS_BASE", "scrapy.extensions.telnet.TelnetConsole"),
    "COOKIES_ENABLED": (
        "DOWNLOADER_MIDDLEWARES_BASE",
        "scrapy.downloadermiddlewares.cookies.CookiesMiddleware",
    ),
}


class ProjectFile(NamedTuple):
    crawl: dict[str, Any]
    settings: dict[str, Any]
    # Whether the file is missing, or holds nothing but comments and white space.
    is_empty: bool = False


def read_project_file() -> ProjectFile:
    """Return the working directory's validated searchengine.toml, or an empty one if missing."""
    try:
        text = _read_file_text()
        return _validate_tables(tomllib.loads(text))
    except UnicodeError:
        raise InvalidInputError(f"{PROJECT_FILE_NAME} is not UTF-8; save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise InvalidInputError(
            f"{PROJECT_FILE_NAME}: {error}{_suggest_syntax_fix(text, str(error))}"
        ) from None
    except (InvalidInputError, OSError, RecursionError) as error:
        raise InvalidInputError(f"{PROJECT_FILE_NAME}: {error}") from None


def check_file_is_present() -> None:
    """Raise `InvalidInputError` if searchengine.toml configured a job, but is empty or missing."""
    if read_project_file().is_empty and JobRecord.load().has_job():
        raise build_lost_file_error(
            "is empty" if Path(PROJECT_FILE_NAME).exists() else "is missing"
        )


def _read_file_text() -> str:
    path = Path(PROJECT_FILE_NAME)
    if not path.exists():
        return ""
    if path.stat().st_size > _MAX_FILE_BYTES:
        raise InvalidInputError("it is over 1 MiB; put a long list of seeds in a file of its own")
    return path.read_text(encoding="utf-8-sig")


def _suggest_syntax_fix(text: str, error: str) -> str:
    """Return advice to append to the TOML `error` in `text`, or "" if there is none."""
    position = re.search(r"line (\d+), column (\d+)", error)
    character = (
        text.split("\n")[int(position[1]) - 1][int(position[2]) - 1 :][:1] if position else ""
    )
    # An editor or an input method may have inserted a look-alike character.
    if not character.isascii():
        return f"; that is a {unicodedata.name(character, 'character')}, where TOML needs ASCII"
    if character == "`":
        return "; delete the lines of the Markdown code fence"
    if character == "\\" or "'\\'" in error or "hex" in error:
        return "; put a string that contains a backslash in single quotes"
    return "; a string needs quotes" if "Invalid value" in error else ""


def _validate_tables(tables: dict[str, Any]) -> ProjectFile:
    for name, value in tables.items():
        if not isinstance(value, dict) or name in names.KNOWN_SETTINGS:
            expected_table = (
                "crawl"
                if names.find_closest_name(name, names.SPIDER_ARGUMENTS, 0.8)
                else "settings"
            )
            raise InvalidInputError(f"{name} must be in the table [{expected_table}]")
        if name not in _FILE_TABLES:
            suggestion = names.find_closest_name(name, _FILE_TABLES, 0)
            raise InvalidInputError(f"there is no table [{name}]; did you mean [{suggestion}]?")
    file = ProjectFile(tables.get("crawl", {}), tables.get("settings", {}), is_empty=not tables)
    for name in filter(names.is_mistyped_argument, file.crawl):
        raise names.build_unknown_argument_error(name)
    names.check_user_setting_names(file.settings)
    for name, value in file.settings.items():
        _check_setting_type(name, value)
    for name in (*names.COMPONENT_TABLES, "DEFAULT_REQUEST_HEADERS"):
        if isinstance(entries := file.settings.get(name), dict):
            # TOML has no None, so false disables an entry.
            file.settings[name] = {
                key: None if value is False else value for key, value in entries.items()
            }
    return file


def _check_setting_type(name: str, value: object) -> None:
    """Raise `InvalidInputError` if `value` has the wrong type for the setting `name`.

    Scrapy's own components would otherwise fail with a traceback.
    """
    default = getattr(default_settings, name, None)
    if isinstance(default, dict) and not isinstance(value, Mapping):
        raise InvalidInputError(f"{name} must be a table, as in {name} = {{ key = value }}")
    if isinstance(value, int | float):
        return
    if isinstance(default, bool) or name.endswith("_ENABLED"):
        get_bool(BaseSettings({name: value}), name)
    elif isinstance(default, int | float):
        get_float({name: value}, name)
    elif name == "LOG_LEVEL" and value not in (levels := list(logging.getLevelNamesMapping())):
        raise InvalidInputError(f"{name}: {value!r} is not one of {', '.join(levels)}")


def configure_settings(settings: BaseSettings) -> None:
    """Add searchengine.toml's settings to `settings`, and this package's for those not set.

    A user's table of components is merged with the default one, so that adding a pipeline does not
    disable the store. An invalid file is ignored here, and `check_settings` reports it.
    """
    with suppress(InvalidInputError):
        settings.setdict(read_project_file().settings, FILE_PRIORITY)
    for name, value in vars(package_settings).items():
        if name.isupper() and name not in _UNMERGED_SETTINGS and not settings.getpriority(name):
            settings.set(name, value, "project")
    for name in names.COMPONENT_TABLES:
        _add_missing_entries(settings, name, getattr(defaults, name))
    # Scrapy warns that its default will change, unless the mode is named.
    if (
        settings["FEED_MODE"] is None
        and (feeds := get_dict(settings, "FEEDS"))
        and all(urlsplit(str(uri)).scheme in ("", "file", "stdout") for uri in feeds)
    ):
        settings.set("FEED_MODE", "append", "project")


def check_settings(settings: BaseSettings) -> None:
    read_project_file()
    names.check_setting_names(settings)


def set_scrapy_log_level(settings: BaseSettings) -> None:
    """Limit Scrapy's loggers to warnings, unless `settings` have a log level or a log file."""
    is_explicit = (settings.getpriority("LOG_LEVEL") or 0) > SETTINGS_PRIORITIES["project"]
    if not is_explicit and settings["LOG_LEVEL"] == "INFO":
        _add_missing_entries(
            settings, "LOG_LEVELS", {"scrapy": "INFO" if settings["LOG_FILE"] else "WARNING"}
        )


def _omit_disabled_components(settings: BaseSettings) -> None:
    """Remove each component of `_SLOW_IMPORTS` that its setting disables from its table."""
    addon_paths = map(_get_import_path, get_dict(settings, "ADDONS"))
    if not all(str(path).startswith(("searchengine.", "__main__.Setting")) for path in addon_paths):
        return  # The user's add-on may still enable one.
    for name, (table, path) in _SLOW_IMPORTS.items():
        with suppress(InvalidInputError):  # The component reports the invalid value.
            if not get_bool(settings, name) and path in settings[table]:
                del settings[table][path]


def _add_missing_entries(
    settings: BaseSettings, name: str, default_entries: Mapping[str, object]
) -> None:
    entries = get_dict(settings, name)
    paths = set(map(_get_import_path, entries))
    if missing := {path: value for path, value in default_entries.items() if path not in paths}:
        # Scrapy merges the process's settings into the crawler's once more, and on equal priority
        # the process's would win.
        settings.set(name, missing | entries, (settings.getpriority(name) or 0) + 1)


def _get_import_path(component: object) -> object:
    if isinstance(component, type):
        return f"{component.__module__}.{component.__qualname__}"
    return component


class ProjectAddon:
    """A Scrapy add-on that configures Scrapy's own commands and spiders of any class."""

    @classmethod
    def update_pre_crawler_settings(cls, settings: BaseSettings) -> None:
        configure_settings(settings)

    def update_settings(self, settings: BaseSettings) -> None:
        configure_settings(settings)
        _omit_disabled_components(settings)
