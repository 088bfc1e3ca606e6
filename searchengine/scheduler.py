"""A Scrapy scheduler that is backed by the frontier."""

import secrets
from functools import cached_property, partial

from scrapy import Request, Spider
from scrapy.core.scheduler import BaseScheduler
from scrapy.crawler import Crawler
from scrapy.dupefilters import BaseDupeFilter
from scrapy.utils.defer import deferred_f_from_coro_f, maybe_deferred_to_future
from scrapy.utils.misc import build_from_crawler, load_object

from searchengine.adapters import SessionComponent
from searchengine.adapters.requests import RequestCodec, compute_request_key
from searchengine.config.secrets import get_authorization_header
from searchengine.crawl.fetch import Fetch
from searchengine.dupefilters import BloomDupeFilter
from searchengine.engine.runner import Runner
from searchengine.errors import UserError
from searchengine.extensions.session import SessionExtension
from searchengine.frontier.contract import Entry
from searchengine.frontier.entry_extra import RequestExtra
from searchengine.frontier.order import PRIORITY_STEP
from searchengine.frontier.worker.leases import FetchKind, Lease
from searchengine.reasons import Reason
from searchengine.spiders.portal import PortalSpider
from searchengine.urls.normalization import normalize_url
from searchengine.urls.rules import LinkRules

_PAGE_KINDS = (FetchKind.PAGE, FetchKind.REQUEST)


class FrontierScheduler(SessionComponent, BaseScheduler):
    """Opens the session, queues the spider's requests, and returns only requests that are due.

    A page's links bypass ``enqueue_request``: they are added to the frontier in bulk.
    """

    supports_skip_dupefilter_once = True

    def __init__(self, crawler: Crawler) -> None:
        super().__init__(crawler)
        extension = crawler.get_extension(SessionExtension)
        if extension is None:
            raise RuntimeError(
                f"EXTENSIONS must include {SessionExtension.__module__}.{SessionExtension.__name__}"
            )
        self._extension = extension
        self._dupefilter: BaseDupeFilter = build_from_crawler(
            load_object(crawler.settings["DUPEFILTER_CLASS"]), crawler
        )
        # None until the session is open.
        self._runner: Runner | None = None

    @cached_property
    def _spider(self) -> Spider:
        assert self.crawler.spider
        return self.crawler.spider

    @cached_property
    def _rules(self) -> LinkRules:
        return self.session.job_config.build_link_rules()

    @cached_property
    def _codec(self) -> RequestCodec:
        authorization = get_authorization_header(self._spider)
        return RequestCodec(self._spider, authorization, warn=not self.session.is_one_off)

    @deferred_f_from_coro_f
    async def open(self, spider: Spider) -> None:
        await self._extension.open(spider, self._wake_engine)
        if self._extension.session:
            get_unscheduled = partial(self._get_next_request, unscheduled_only=True)
            self._runner = Runner(
                self.crawler, spider, self.session, get_unscheduled, self._codec.discard_request
            )
        if deferred := self._dupefilter.open():
            await maybe_deferred_to_future(deferred)

    def _wake_engine(self) -> None:
        if self._runner:
            self._runner.wake_engine()

    @deferred_f_from_coro_f
    async def close(self, reason: str) -> None:
        await self._extension.close(reason)
        if deferred := self._dupefilter.close(reason):
            await maybe_deferred_to_future(deferred)

    def __len__(self) -> int:
        return self.session.supervisor.counters["waiting"] if self._runner else 0

    def has_pending_requests(self) -> bool:
        return bool(self._runner) and self.session.has_pending_work

    def next_request(self) -> Request | None:
        if not self._runner:
            return None
        return self._get_next_request(unscheduled_only=self._runner.blocks_scheduled_requests)

    def _get_next_request(self, *, unscheduled_only: bool = False) -> Request | None:
        try:
            lease = self.session.worker.frontier.get_next_lease(
                unscheduled_only=unscheduled_only, max_burst=self.session.backlog.max_new_requests
            )
            return self._build_request(lease) if lease else None
        except Exception as error:  # If it propagated, the engine would stop polling the scheduler.
            self.session.stop_with_error(error)
            return None

    def _build_request(self, lease: Lease) -> Request:
        entry = lease.entry
        if isinstance(lease.extra, RequestExtra):
            try:
                request = self._codec.decode_request(entry.key, lease.extra.literal)
            except (ValueError, TypeError, SyntaxError, ImportError, NameError) as error:
                lease.rejection_reason = Reason.from_detail("request lost", error)
                request = Request(entry.url)
            request.meta.setdefault("depth", entry.depth)
        else:
            request = Request(entry.url, meta={"depth": entry.depth, "verbatim_url": True})
        expects_page = (
            lease.kind in _PAGE_KINDS
            and request.callback in (None, self._spider.parse)
            and isinstance(self._spider, PortalSpider)
        )
        Fetch.register_request(request, lease, expects_page=expects_page)
        return request

    def enqueue_request(self, request: Request) -> bool:
        links = self.session.worker.links
        try:
            url = normalize_url(request.url)
        except ValueError:
            links.count_rejection("invalid")
            return False
        is_seed = bool(request.meta.get("is_start_request") and request.parent_id is None)
        is_explicit = is_seed or request.dont_filter
        allow_offsite = bool(request.meta.get("allow_offsite"))
        is_unfiltered = request.meta.pop("skip_dupefilter_once", False) or request.dont_filter
        if rule := self._rules.check_url(
            url, is_page=False, is_explicit=is_explicit, allow_offsite=allow_offsite
        ):
            links.count_rejection(rule)
            return False
        if not is_unfiltered and self._dupefilter.request_seen(request):
            self._dupefilter.log(request, self._spider)
            return False
        # The frontier admits each key once, so a request that may be repeated gets a random key.
        may_repeat = is_unfiltered or not isinstance(self._dupefilter, BloomDupeFilter)
        key = secrets.randbits(63) if may_repeat else compute_request_key(request, self.crawler)
        entries = [self._build_entry(request, url, key)]
        if is_seed:
            links.add_entries(entries, "seeds")
        else:
            links.add_entries(entries, "exempt" if is_explicit or allow_offsite else "links")
        self.session.worker.synchronizer.request_sync()
        return True

    def _build_entry(self, request: Request, url: str, key: int) -> Entry:
        parent = Fetch.find_by_id(request.parent_id)
        literal = self._codec.encode_request(key, request)
        if not literal and (self.session.config.worker_count or 1) > 1:
            message = f"the request for {url} cannot be passed to a worker; set CRAWL_WORKERS=1"
            self.session.stop_with_error(UserError(message))
        entry = self.session.worker.links.make_entry(
            url,
            request.meta.get("depth", 0),
            parent.lease.entry.key if parent else 0,
            RequestExtra(literal),
        )
        return entry._replace(key=key, rank=entry.rank - request.priority * PRIORITY_STEP)
