"""The rendering options, and detection of the programs that rendering requires."""

import shutil
from dataclasses import dataclass
from importlib.util import find_spec

_EXECUTABLE_NAMES = ("chromium", "chromium-browser", "google-chrome", "google-chrome-stable")


@dataclass(frozen=True, kw_only=True)
class BrowserOptions:
    executable_path: str
    renders_all_pages: bool
    max_tabs: int
    timeout_seconds: float
    max_memory_bytes: int
    max_scrolls: int
    cache_bytes: int
    max_page_bytes: int
    user_agent: str


def find_browser(name: str | None = None) -> str | None:
    return next(filter(None, map(shutil.which, [name] if name else _EXECUTABLE_NAMES)), None)


def get_install_instructions(name: str | None = None) -> str:
    """Return instructions for installing what rendering needs, or an empty string if nothing."""
    steps = []
    if not find_spec("playwright"):
        steps.append("install Playwright with: pip install '.[render]' (in searchengine's clone)")
    if not find_browser(name):
        steps.append(
            f"RENDER_BROWSER: {name!r} is not an executable"
            if name
            else "install Chromium, as with apt install chromium, or set RENDER_BROWSER"
        )
    return "; and ".join(steps)
