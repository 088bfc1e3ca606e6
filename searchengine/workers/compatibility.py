"""Finds what would keep a crawl from giving the same results in several processes.

Each worker has its own instance of the spider and of every component, and sends its own signals.
"""

import pickle
from collections.abc import Iterator
from inspect import getmodule
from pathlib import PurePath
from re import Pattern

from scrapy import Spider, signals
from scrapy.crawler import Crawler
from scrapy.settings import BaseSettings, default_settings
from scrapy.statscollectors import StatsCollector
from scrapy.utils.misc import load_object

from searchengine import defaults
from searchengine.config.crawl import Config
from searchengine.config.names import COMPONENT_TABLES
from searchengine.config.secrets import get_authorization_header
from searchengine.engine import internals
from searchengine.spiders.portal import PortalSpider
from searchengine.workers.messages import SpiderSpec

# The features that are on or off, and whose state one process would have to hold.
_SINGLE_PROCESS_FEATURES = (
    "COOKIES_ENABLED",
    "HTTPCACHE_ENABLED",
    "REMOTE_CONTROL_ENABLED",
    "TELNETCONSOLE_ENABLED",
)
_COMPONENT_SETTINGS = (
    "DOWNLOADER", "DUPEFILTER_CLASS", "ITEM_PROCESSOR", "LOG_FORMATTER",
    "REQUEST_FINGERPRINTER_CLASS", "SCHEDULER", "STATS_CLASS",
)  # fmt: skip
_START_SIGNALS = ("engine_started", "spider_opened", "spider_idle", "scheduler_empty")
_END_SIGNALS = ("spider_closed", "engine_stopped")
_PAGE_SIGNALS = (
    "item_dropped", "item_error", "item_scraped", "request_dropped", "request_left_downloader",
    "request_reached_downloader", "request_scheduled", "response_downloaded", "response_received",
    "spider_error",
)  # fmt: skip
# A pipeline whose attributes all have these types collects nothing that another would lack.
_STATELESS_TYPES = (
    str, bytes, int, float, tuple, frozenset, type(None), PurePath, Pattern,
    Crawler, BaseSettings, StatsCollector,
)  # fmt: skip


def find_obstacle(spider: Spider, config: Config) -> str | None:
    """Return why the crawl of `spider` cannot run in several processes, or None if it can."""
    if not isinstance(spider, PortalSpider):
        return f"{type(spider).__name__} is not a subclass of PortalSpider"
    return next(_iter_setting_obstacles(spider, config), None) or next(
        _iter_code_obstacles(spider), None
    )


def has_user_code(spider: Spider) -> bool:
    """Return whether the crawl has a spider, component or listener that is not a default one."""
    listeners = (
        listener
        for signal_name in (*_START_SIGNALS, *_PAGE_SIGNALS)
        for listener in internals.get_listeners(spider.crawler, getattr(signals, signal_name))
    )
    return bool(_list_user_classes(spider)) or not all(map(_is_built_in, listeners))


def _iter_setting_obstacles(spider: PortalSpider, config: Config) -> Iterator[str]:
    settings = spider.settings
    if settings["REDIS_URL"]:
        yield "a crawl with REDIS_URL has one worker for each command that you start"
    if settings.getdict("FEEDS") or settings["FEED_URI"]:
        yield "each worker would write the same feed; use searchengine export after the crawl"
    for name in filter(settings.getbool, _SINGLE_PROCESS_FEATURES):
        yield f"{name} works within one process"
    has_credentials = config.cookies or config.host_headers or config.http.credential_headers
    has_sign_in = type(spider).sign_in is not PortalSpider.sign_in
    if has_credentials or has_sign_in or get_authorization_header(spider):
        yield "a signed-in crawl keeps its login sessions in the memory of one process"


def _iter_code_obstacles(spider: PortalSpider) -> Iterator[str]:
    crawler = spider.crawler
    user_classes = _list_user_classes(spider)
    for user_class in user_classes:
        if user_class.__module__ == "__main__":
            yield f"a worker cannot import {user_class.__name__} from a script; put it in a module"
        for name in ("open_spider", "close_spider", "closed"):
            if hasattr(user_class, name):
                yield f"{user_class.__name__}.{name} would run once in each worker"
    for pipeline in crawler.engine.scraper.itemproc.middlewares:
        for name, value in getattr(pipeline, "__dict__", {}).items():
            if type(pipeline) in user_classes and not isinstance(value, _STATELESS_TYPES):
                yield f"each worker would have its own {type(pipeline).__name__}.{name}"
    yield from _iter_listener_obstacles(crawler, user_classes)
    try:
        pickle.dumps(SpiderSpec.from_spider(spider))
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        yield f"a setting or spider argument cannot be passed to a worker: {error}"


def _iter_listener_obstacles(crawler: Crawler, user_classes: set[type]) -> Iterator[str]:
    """Yield the listeners that would be called in every worker, or would miss other workers' pages.

    A component connects its methods in each worker. A script connects its own only here.
    """
    for signal_name in (*_START_SIGNALS, *_END_SIGNALS, *_PAGE_SIGNALS):
        for listener in internals.get_listeners(crawler, getattr(signals, signal_name)):
            owner_class = type(getattr(listener, "__self__", None))
            description = f"{getattr(listener, '__qualname__', listener)}, for {signal_name},"
            if signal_name not in _PAGE_SIGNALS:
                if owner_class in user_classes:
                    yield f"the listener {description} would run once in each worker"
            elif owner_class not in user_classes and not _is_built_in(listener):
                yield f"the listener {description} would miss the pages of other workers"


def _is_built_in(listener: object) -> bool:
    module = getmodule(listener)
    return module is not None and module.__name__.startswith(("scrapy.", "searchengine."))


def _list_user_classes(spider: Spider) -> set[type]:
    """Return the classes of the spider and of the enabled components, without the default ones."""
    settings = spider.settings
    paths = {
        settings[name]
        for name in _COMPONENT_SETTINGS
        if settings[name] != getattr(defaults, name, getattr(default_settings, name))
    }
    for name in COMPONENT_TABLES:
        default_table = getattr(default_settings, f"{name}_BASE") | getattr(defaults, name)
        paths |= _list_enabled(settings.getdict(name)) - _list_enabled(default_table)
    return {type(spider), *map(load_object, paths)} - {PortalSpider}


def _list_enabled(table: dict[object, object]) -> set[object]:
    """Return the components in `table`, which maps either them to priorities or names to them."""
    return {
        key if isinstance(value, int | float) else value
        for key, value in table.items()
        if value is not None
    }
