"""Finds what has changed on a page or sitemap since a continuous crawl last visited it.

The modification times in a sitemap or feed also make the pages that it lists due.
"""

import asyncio
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from itertools import batched
from typing import NamedTuple

from searchengine.crawl.policies.chain import PolicyChain
from searchengine.extract.page import ParsedPage
from searchengine.extract.sitemaps import Sitemap
from searchengine.frontier.schedule import DAY_SECONDS, VisitHistory
from searchengine.frontier.worker.frontier import FrontierWorker
from searchengine.frontier.worker.leases import ChangeSummary, Lease
from searchengine.store.async_store import AsyncStore
from searchengine.store.writer import WriteResult
from searchengine.system.cache import GenerationalCache
from searchengine.urls.normalization import WEB_SCHEMES

# Time zones range from UTC+14 to UTC-12.
_MAX_SECONDS_EAST = 14 * 3600
_MAX_SECONDS_WEST = 12 * 3600
# A sitemap may be regenerated this long after a page changes.
_MAX_SITEMAP_LAG = 2 * DAY_SECONDS
# If more entries than this, and over half of all, are due, the sitemap timestamps every entry.
_MAX_ALL_DUE = 20
_RECHECK_BACKOFF_FACTOR = 2
_CACHE_BYTES = 16 << 20
_ENTRY_BYTES = 300
_DATE = re.compile(r"(\d{4})[-/.](\d\d?)(?:[-/.](\d\d?)[T\s]*(.*))?")
_ZONE_NAME = re.compile(r"\s*(?:UTC|GMT)(?=[+-])|\s+(?=[Z+-])")


_BATCH_SIZE = 2000


class TimeRange(NamedTuple):
    """The Unix times that a ``lastmod`` value can denote."""

    earliest: float
    latest: float
    has_zone: bool
    # If false, the value stays the same when the page is edited again within the range.
    has_time: bool


@dataclass(slots=True)
class LastmodObservation:
    """A URL's current ``lastmod``, when it was first read, and when it last caused a recheck."""

    time_range: TimeRange
    first_read_at: float
    rechecked_at: float = 0


class DuePages(NamedTuple):
    """URLs to revisit: ``changed`` have a new ``lastmod``, and ``rechecks`` an imprecise one."""

    changed: list[str]
    rechecks: list[str]


def parse_lastmod(text: str) -> TimeRange | None:
    """Parse a W3C datetime, a common variant of one, or an RFC 5322 date."""
    try:
        iso_text, period_days = _normalize_datetime(text)
        parsed = _parse_datetime(iso_text)
        timestamp = parsed.replace(tzinfo=parsed.tzinfo or UTC).timestamp()
    except ValueError, OverflowError:
        return None
    # Site generators write a date as midnight.
    has_time = bool(parsed.hour or parsed.minute or parsed.second)
    precision = (1 if parsed.second else 60) if has_time else period_days * DAY_SECONDS
    if parsed.tzinfo and has_time:
        return TimeRange(timestamp, timestamp + precision, True, True)
    latest = timestamp + precision + _MAX_SECONDS_WEST
    return TimeRange(timestamp - _MAX_SECONDS_EAST, latest, False, has_time)


def _normalize_datetime(text: str) -> tuple[str, int]:
    """Return ``text`` in ISO 8601 if it starts with a date, and that date's precision in days."""
    match = _DATE.fullmatch(text.upper())
    if not match:
        return text, 1
    year, month, day, time_text = match.groups("")
    date_text = f"{year}-{month:0>2}-{day or 1:0>2}"
    time_text = _ZONE_NAME.sub("", time_text).replace("UTC", "Z").replace("GMT", "Z")
    time_text = re.sub(r"^(?=\d:)", "0", time_text.replace(" ", ""))
    iso_text = f"{date_text}T{time_text}" if time_text[:1].isdigit() else date_text
    return iso_text, 1 if day else 31


def _parse_datetime(text: str) -> datetime:
    with suppress(ValueError):
        return datetime.fromisoformat(text)
    return parsedate_to_datetime(text)


class LastmodTracker:
    """Caches when each recent ``lastmod`` value was first read.

    Otherwise an imprecise value would make its page due at every read of the sitemap. An evicted
    value costs one more request.
    """

    def __init__(self) -> None:
        self._observations = GenerationalCache[str, LastmodObservation](_CACHE_BYTES)

    def record_lastmods(
        self, lastmods: Mapping[str, str], previous_read_at: float, now: float
    ) -> dict[str, LastmodObservation]:
        """Record a sitemap's ``lastmods`` by URL, and return those that can make a page due."""
        oldest = (previous_read_at or now) - _MAX_SITEMAP_LAG
        time_ranges = {text: parse_lastmod(text) for text in set(lastmods.values())}
        recent = {}
        for url, text in lastmods.items():
            time_range = time_ranges[text]
            if not time_range or time_range.latest < oldest:
                continue
            # Some servers label their local time as UTC.
            if time_range.earliest > now + _MAX_SECONDS_EAST * time_range.has_zone:
                continue
            size = _ENTRY_BYTES + len(url)
            observation = self._observations.get(url, size)
            if observation is None or observation.time_range != time_range:
                observation = LastmodObservation(time_range, now)
                self._observations.put(url, observation, size)
            recent[url] = observation
        return recent


def select_due_pages(
    observations: Mapping[str, LastmodObservation],
    checked_at: Mapping[str, float],
    *,
    entry_count: int,
    previous_read_at: float,
    now: float,
) -> DuePages:
    """Return the URLs of ``observations`` to revisit now.

    ``checked_at`` has the time of the last visit of each stored page. ``entry_count`` is the number
    of the sitemap's entries that have a ``lastmod``.
    """
    changed = []
    uncertain = []
    for url, observation in observations.items():
        time_range = observation.time_range
        modified_by = min(time_range.latest, observation.first_read_at)
        if time_range.has_zone and time_range.earliest <= now:
            modified_by = time_range.latest
        if checked_at.get(url, previous_read_at) < modified_by:
            changed.append(url)
        elif not time_range.has_time and checked_at.get(url, time_range.latest) < time_range.latest:
            uncertain.append(url)
    max_due = max(_MAX_ALL_DUE, entry_count / 2)
    rechecks = []
    for url in uncertain if len(uncertain) <= max_due else ():
        observation = observations[url]
        last_check = max(checked_at[url], observation.rechecked_at)
        interval = _RECHECK_BACKOFF_FACTOR * (last_check - observation.first_read_at)
        if last_check < min(last_check + interval, observation.time_range.latest) <= now:
            observation.rechecked_at = now
            rechecks.append(url)
    return DuePages(changed if len(changed) <= max_due else [], rechecks)


@dataclass(eq=False)
class ChangeDetector:
    """Sets each lease's ``change_summary``. It must run before the visit's links are buffered."""

    _worker: FrontierWorker
    _store: AsyncStore
    _policies: PolicyChain
    _lastmods: LastmodTracker = field(default_factory=LastmodTracker)

    async def detect_page_changes(
        self, lease: Lease, page: ParsedPage, write_result: WriteResult | None
    ) -> list[str]:
        """Return the links that are new on ``page``, including those that are already queued."""
        raw_urls = [url for url in page.links if url.startswith(WEB_SCHEMES)]
        urls = [self._policies.normalize_url(lease.host, url) for url in raw_urls]
        new_urls = await self._filter_new_urls(lease, urls)
        replaced_id = write_result and write_result.replaced_id
        lease.change_summary = ChangeSummary(
            bool(replaced_id or new_urls), len(urls), len(new_urls)
        )
        if not replaced_id:
            return new_urls
        old_urls = set(await asyncio.to_thread(self._store.read_links, replaced_id))
        return new_urls + [
            url for raw_url, url in zip(raw_urls, urls, strict=True) if raw_url not in old_urls
        ]

    async def detect_sitemap_changes(self, lease: Lease, sitemap: Sitemap) -> list[str]:
        """Return the new URLs in ``sitemap``, and make its modified pages due.

        A first visit returns none: it does not need them, and a large sitemap has many.
        """
        urls = sitemap.pages + sitemap.sitemaps
        previous_read_at = VisitHistory.from_json(lease.entry.history).last_success_time
        new_urls = await self._filter_new_urls(lease, urls) if previous_read_at else []
        due_pages = await self._find_due_pages(sitemap.lastmods, previous_read_at)
        self._worker.links.reschedule_now(due_pages.changed + due_pages.rechecks)
        lease.change_summary = ChangeSummary(
            is_changed=bool(new_urls or due_pages.changed),
            link_count=len(urls),
            new_link_count=len(new_urls),
            is_listing=True,
            is_feed=sitemap.is_feed,
            validators=sitemap.validators,
        )
        return new_urls

    async def _filter_new_urls(self, lease: Lease, urls: list[str]) -> list[str]:
        links = self._worker.links
        new_urls: list[str] = []
        if not links.rules.check_depth(depth := lease.entry.depth + 1):
            for batch in batched(urls, _BATCH_SIZE, strict=False):
                entries = [links.make_entry(url, depth) for url in links.filter_new_urls(batch)]
                new_urls += (
                    entry.url for entry in await self._worker.backend.filter_admissible(entries)
                )
        return new_urls

    async def _find_due_pages(
        self, lastmods: Mapping[str, str], previous_read_at: float
    ) -> DuePages:
        """Return the pages that ``lastmods`` make due: none on a sitemap's first read."""
        now = time.time()
        recent = self._lastmods.record_lastmods(lastmods, previous_read_at, now)
        if not (recent and previous_read_at):
            return DuePages([], [])
        pages = await asyncio.to_thread(self._store.get_stored_pages, [*recent])
        return select_due_pages(
            recent,
            {url: page.checked_at for url, page in pages.items()},
            entry_count=len(lastmods),
            previous_read_at=previous_read_at,
            now=now,
        )
