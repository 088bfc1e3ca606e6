"""The `searchengine` command: `scrapy` with this project's settings, from any directory."""

import atexit
import gc
import os
import sys
from typing import TYPE_CHECKING

from searchengine import __version__

if TYPE_CHECKING:
    from scrapy.settings import BaseSettings, Settings


class SettingNameCheckAddon:
    """A Scrapy add-on that checks setting names, as the first code to see the command line's."""

    def update_settings(self, settings: BaseSettings) -> None:
        """Do nothing: the settings that a spider adds are checked when its job opens."""

    @classmethod
    def update_pre_crawler_settings(cls, settings: BaseSettings) -> None:
        from searchengine.config.project import check_settings

        check_settings(settings)


def _load_settings() -> Settings:
    """Return this package's settings, overridden by those of an enclosing Scrapy project."""
    from scrapy.utils.conf import init_env
    from scrapy.utils.project import ENVVAR, get_project_settings

    from searchengine import settings as package_settings
    from searchengine.config.project import check_settings, configure_settings

    init_env(os.environ.get("SCRAPY_PROJECT", "default"))
    os.environ.setdefault(ENVVAR, package_settings.__name__)
    settings = get_project_settings()
    spider_modules = dict.fromkeys(
        [*settings.getlist("SPIDER_MODULES"), *package_settings.SPIDER_MODULES]
    )
    merged = {
        "SPIDER_MODULES": list(spider_modules),
        "COMMANDS_MODULE": package_settings.COMMANDS_MODULE,
        "ADDONS": {
            **package_settings.ADDONS,
            SettingNameCheckAddon: 1,
            **settings.getdict("ADDONS"),
        },
        "EDITOR": os.environ.get("EDITOR", settings["EDITOR"]),
    }
    if not settings.getpriority("ASYNCIO_EVENT_LOOP"):
        merged["ASYNCIO_EVENT_LOOP"] = package_settings.ASYNCIO_EVENT_LOOP
    settings.setdict(merged, "project")
    configure_settings(settings)
    check_settings(settings)
    return settings


def _exit_without_teardown(exit_codes: list[int]) -> None:
    """Exit at once with the first of `exit_codes`, if there is one.

    After `shell`, the event loop still runs on a thread, and may crash during interpreter shutdown.
    """
    if exit_codes:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(exit_codes[0])


def main() -> None:
    command = next((argument for argument in sys.argv[1:] if not argument.startswith("-")), None)
    if command == "version" or sys.argv[1:] == ["--version"]:
        print(f"searchengine {__version__}")
        if len(sys.argv) == 2:
            return
    # Garbage collection during Scrapy's import and at exit would be a fifth of a short command.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    shell_exit_codes: list[int] = []
    atexit.register(_exit_without_teardown, shell_exit_codes)
    from scrapy.cmdline import execute

    from searchengine.errors import InvalidInputError
    from searchengine.system.terminal import sanitize_line

    try:
        execute(settings=_load_settings())
    except SystemExit as system_exit:
        if command == "shell" and isinstance(system_exit.code, int):
            shell_exit_codes.append(system_exit.code)
        raise
    except InvalidInputError as error:
        print(f"error: {sanitize_line(str(error))}", file=sys.stderr)
        sys.exit(1 if command in ("crawl", "runspider") else 2)


if __name__ == "__main__":
    main()
