"""Storage and seeding for a job whose frontier is in Redis, where several workers share it."""

import asyncio
import logging
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import orjson
from scrapy import Request
from scrapy.core.engine import ExecutionEngine
from scrapy.crawler import Crawler
from scrapy_redis.spiders import RedisMixin

from searchengine import defaults
from searchengine.config.crawl import Config
from searchengine.config.loader import get_bloom_capacity
from searchengine.config.redis import connect_redis
from searchengine.config.values import get_bool, get_float, get_path
from searchengine.crawl.seeding import MakeSeeder, Seeder
from searchengine.engine.internals import is_closing
from searchengine.errors import InvalidInputError, LockHeldError
from searchengine.frontier.contract import FrontierBackend
from searchengine.frontier.job_config import JobConfig
from searchengine.frontier.redis.backend import FeedBatch, IdAllocator, RedisBackend, RedisOptions
from searchengine.frontier.redis.connection import RedisLoadingError, RedisUnavailableError
from searchengine.frontier.worker.links import LinkBuffer
from searchengine.frontier.worker.synchronizer import BackendThread, Synchronizer
from searchengine.store.writer import CORPUS_LOCK, ReserveIds, recover_idle_shards
from searchengine.system import clock, disk
from searchengine.system.terminal import sanitize_line
from searchengine.urls.user_input import parse_user_url

logger = logging.getLogger(__name__)

# Long enough for Redis to start or restart, and short enough to report a wrong URL promptly.
_CONNECT_TIMEOUT_SECONDS = 10
# The key of the job metadata that says whether the job uses the built-in seeds.
_DEFAULT_SEEDS_KEY = "portals"
_POLL_SECONDS = 0.2


def parse_feed_item(item: bytes) -> str | Request:
    """Parse a URL, or a request in scrapy-redis's JSON format. Raises ValueError if invalid."""
    text = item.decode().strip()
    if not text.startswith("{"):
        return parse_user_url(text)
    fields = orjson.loads(text)
    if not isinstance(fields.get("url"), str):
        raise ValueError("the JSON object has no string 'url'")
    url = fields["url"] = parse_user_url(fields["url"].strip())
    if len(fields) == 1:
        return url
    reader = RedisMixin()
    reader.redis_encoding = "utf-8"
    try:
        request: Request = reader.make_request_from_data(orjson.dumps(fields))
    except (TypeError, AttributeError) as error:
        raise ValueError(f"cannot build a request for {url}: {error}") from None
    # With dont_filter, each worker that reads the batch would fetch it.
    request.dont_filter = False
    request.meta["is_start_request"] = True
    return request


class Feed(NamedTuple):
    key: str
    # How long to wait for new items after the frontier is drained.
    idle_seconds: float
    # Whether a crawl without seeds starts from the built-in portals.
    uses_default_seeds: bool


class RedisSeeder(Seeder):
    """Adds the job's seeds and the feed's items. It adds the seeds again if Redis loses data."""

    def __init__(
        self,
        links: LinkBuffer,
        synchronizer: Synchronizer,
        backend: BackendThread,
        job_config: JobConfig,
        config: Config,
        engine: ExecutionEngine,
        feed: Feed,
    ) -> None:
        super().__init__(links, synchronizer, backend, job_config, config)
        self._engine = engine
        self._feed = feed
        self._default_seeds: Sequence[str] | None = None
        self._epoch = backend.epoch
        self._is_feeding = True
        self._last_busy_time = clock.now()

    def expects_more(self) -> bool:
        is_waiting = clock.now() - self._last_busy_time < self._feed.idle_seconds
        is_reseeding = self._epoch != self._backend.epoch
        return self._is_feeding or is_waiting or is_reseeding or super().expects_more()

    async def add_seeds(self, default_seeds: Sequence[str]) -> None:
        self._default_seeds = default_seeds if self._feed.uses_default_seeds else ()
        job_config = self._job_config
        if job_config.seed_file and not Path(job_config.seed_file).exists():
            await self._wait_for_seeds(job_config.seed_file)
        elif job_config.seeds or job_config.seed_file or job_config.refresh or self._default_seeds:
            await super().add_seeds(self._default_seeds)
        self.is_done = True

    async def _wait_for_seeds(self, seed_file: str) -> None:
        """Wait until another worker has added ``seed_file``, which this machine does not have."""
        has_logged = False
        while not await self._get_seeded_version():
            if not has_logged:
                logger.info("Crawling while another worker reads the seed file %s", seed_file)
            has_logged = True
            await asyncio.sleep(_POLL_SECONDS)
        await self._synchronizer.wait_for_commit()

    async def run(self) -> None:
        if self._feed.idle_seconds:
            logger.info("Waiting for start URLs at %s in Redis", self._feed.key)
        while True:
            if (epoch := self._backend.epoch) != self._epoch:
                if self._default_seeds is not None:
                    await self.add_seeds(self._default_seeds)
                self._epoch = epoch
            batch = await self._backend.call(RedisBackend.read_feed, self._feed.key)
            if batch.items or not self._synchronizer.is_drained:
                self._last_busy_time = clock.now()
            if batch.items:
                self._is_feeding = True
                await self._add_batch(batch)
                continue
            if self._is_feeding:
                # Another worker may have committed a batch since this worker's last sync.
                await self._synchronizer.wait_for_commit()
                self._is_feeding = False
                self._synchronizer.request_sync()
            await asyncio.sleep(_POLL_SECONDS)

    async def _add_batch(self, batch: FeedBatch) -> None:
        epoch = self._backend.epoch
        if not self._engine.running:
            await asyncio.sleep(_POLL_SECONDS)
            return
        for item in batch.items:
            self._add_item(item)
        await self._synchronizer.wait_for_commit()
        await self._backend.call_unless_lost(
            epoch, lambda backend: backend.acknowledge_feed_batch(batch)
        )

    def _add_item(self, item: bytes) -> None:
        try:
            seed = parse_feed_item(item)
        except ValueError as error:
            logger.warning("Skipping an item of %s: %s", self._feed.key, sanitize_line(str(error)))
            self._links.count_rejection("invalid")
            return
        if isinstance(seed, str):
            self._links.add_entries([self._links.make_entry(seed)], "seeds")
        else:
            self._engine.crawl(seed)


class RedisStorage:
    """The ``Storage`` of a job in Redis, as the settings of ``crawler`` configure it."""

    directory: Path | None = None
    is_temporary = False
    resume_instructions = "again"
    restart_instructions = "give it a new name with -s REDIS_CRAWL=NAME, or use another database"

    def __init__(self, crawler: Crawler) -> None:
        settings = crawler.settings
        self._crawler = crawler
        self._server = connect_redis(settings)
        self._options = RedisOptions(
            bloom_capacity=get_bloom_capacity(settings),
            session_seconds=get_float(settings, "REDIS_LEASE_SECONDS", 2),
        )
        self._forget_done = get_bool(settings, "REDIS_FORGET_DONE")
        key_template = str(settings["REDIS_START_URLS_KEY"] or defaults.REDIS_START_URLS_KEY)
        self._feed_key = key_template.replace("%(name)s", self._server.name)
        self._idle_seconds = 0.0
        if settings["MAX_IDLE_TIME_BEFORE_CLOSE"] is not None:
            self._idle_seconds = get_float(settings, "MAX_IDLE_TIME_BEFORE_CLOSE") or float("inf")
        self.reserve_ids: ReserveIds | None = IdAllocator(self._server, self._is_stopping)

    def _is_stopping(self) -> bool:
        return not self._crawler.crawling or is_closing(self._crawler.engine)

    def open_backend(self) -> FrontierBackend:
        key_type = self._get_feed_type()
        if key_type not in ("none", "list", "set", "zset"):
            raise InvalidInputError(
                f"{self._feed_key} in Redis is a {key_type}; push start URLs to it as a list"
            )
        backend = RedisBackend(self._server, self._options, forget_done=self._forget_done)
        # The first worker decides whether a crawl without seeds starts from the built-in portals.
        has_feed = key_type != "none" or bool(self._idle_seconds)
        backend.set_metadata({_DEFAULT_SEEDS_KEY: "" if has_feed else "yes"}, overwrite=False)
        self._uses_default_seeds = not has_feed and bool(
            backend.get_metadata(_DEFAULT_SEEDS_KEY).get(_DEFAULT_SEEDS_KEY)
        )
        self._warn_if_volatile()
        return backend

    def _get_feed_type(self) -> str:
        """Return the Redis type of the feed's key. It retries while Redis is starting."""
        deadline = time.monotonic() + _CONNECT_TIMEOUT_SECONDS
        while True:
            try:
                return self._server.get_key_type(self._feed_key)
            except RedisUnavailableError as error:
                is_loading = isinstance(error, RedisLoadingError)
                if (time.monotonic() > deadline and not is_loading) or not self._crawler.crawling:
                    raise
                time.sleep(0.1)

    def _warn_if_volatile(self) -> None:
        if not self._server.get_info("persistence").get("aof_enabled", True):
            logger.warning(
                "Redis at %s has appendonly off: if it restarts, the crawl goes back to its last"
                " snapshot or is lost",
                self._server.address,
            )

    @property
    def make_seeder(self) -> MakeSeeder:
        feed = Feed(self._feed_key, self._idle_seconds, self._uses_default_seeds)
        return partial(RedisSeeder, engine=self._crawler.engine, feed=feed)

    def discard_state(self) -> None:
        """Recover the shards of workers that crashed. The job's state stays in Redis."""
        data_dir = get_path(self._crawler.settings, "DATA_DIR")
        if data_dir.exists():
            with suppress(LockHeldError), disk.acquire_lock(data_dir / CORPUS_LOCK, shared=True):
                recover_idle_shards(data_dir)
