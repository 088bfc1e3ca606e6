"""What a worker process and its coordinator send to each other, pickled, over their socket.

The coordinator sends the `WorkerSpec`, and after that only a reply to each `Call`.
"""

import logging
import pickle
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from scrapy.settings import Settings

from searchengine.frontier.job_config import JobConfig
from searchengine.frontier.sync_batch import SyncBatch
from searchengine.spiders.portal import PortalSpider

# How often a worker sends a `Report`.
REPORT_SECONDS = 0.25
# Higher than the priority of any setting that a user gives.
_FINAL_PRIORITY = 1000
# A secondary worker has its own session extension, and leaves the others here to the coordinator.
_SECONDARY_EXTENSIONS = {
    "searchengine.extensions.secondary.SecondarySession": 0,
    "searchengine.extensions.session.SessionExtension": None,
    "searchengine.extensions.compression.Compression": None,
    "searchengine.extensions.progress.Progress": None,
    "scrapy.extensions.closespider.CloseSpider": None,
    "scrapy.extensions.logcount.LogCount": None,
}


class SpiderSpec(NamedTuple):
    """The part of a `WorkerSpec` that may hold the user's objects."""

    spider_class: type[PortalSpider]
    arguments: Sequence[Any]
    keyword_arguments: dict[str, Any]
    settings: Settings

    @classmethod
    def from_spider(cls, spider: PortalSpider) -> SpiderSpec:
        """Return the spec of `spider`, with its final settings adapted to a secondary worker."""
        settings = spider.crawler.settings.copy()
        settings.frozen = False
        # The add-ons have made their changes, and the spider has been found.
        settings.set("ADDONS", {}, _FINAL_PRIORITY)
        settings.set("SPIDER_MODULES", [], _FINAL_PRIORITY)
        settings.set("LOG_INSTALL_ROOT_HANDLER", False, _FINAL_PRIORITY)
        extensions = settings.getdict("EXTENSIONS") | _SECONDARY_EXTENSIONS
        settings.set("EXTENSIONS", extensions, _FINAL_PRIORITY)
        return cls(type(spider), *spider.constructor_arguments, settings)


class WorkerSpec(NamedTuple):
    """Everything that a worker needs to join the crawl. It reads no configuration file."""

    # A pickled `SpiderSpec`, which can be loaded once `import_path` is on `sys.path`.
    pickled_spider: bytes
    import_path: list[str]
    job_directory: Path
    job_config: JobConfig
    is_new_job: bool
    address_slot_descriptors: Sequence[int]
    # The names of the Scrapy signals that the coordinator counts.
    forwarded_signals: list[str]
    # The level of each of the coordinator's loggers, and the lowest that its handlers accept.
    logger_levels: dict[str, int]
    handler_level: int

    def load_spider(self) -> SpiderSpec:
        spider_spec: SpiderSpec = pickle.loads(self.pickled_spider)
        return spider_spec


class MetadataUpdate(NamedTuple):
    metadata: Mapping[str, str | None]
    overwrite: bool


class LogEntry(NamedTuple):
    logger_name: str
    level: int
    text: str

    @classmethod
    def from_record(cls, record: logging.LogRecord) -> LogEntry:
        return cls(record.name, record.levelno, logging.Formatter().format(record))


class ForwardedSignal(NamedTuple):
    name: str


class Report(NamedTuple):
    """A worker's totals since it started."""

    cpu_seconds: float = 0
    stats: Mapping[str, int] = {}
    user_exception_count: int = 0


class Closed(NamedTuple):
    """A worker's last message. `reason` is Scrapy's close reason."""

    report: Report
    reason: str
    error_message: str
    # Whether the reason must give a non-zero exit status.
    is_error: bool


type Call = SyncBatch | MetadataUpdate
type Notification = LogEntry | ForwardedSignal | Report | Closed
