"""The spider that crawls the web from portal sites."""

from collections.abc import AsyncIterator, Awaitable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, Self

from scrapy import Request, Spider
from scrapy.crawler import Crawler
from scrapy.exceptions import IgnoreRequest
from scrapy.http import HtmlResponse, Response, TextResponse
from scrapy.settings import BaseSettings

from searchengine.adapters import get_session, session_opened
from searchengine.config import project
from searchengine.crawl.fetch import Fetch, SpiderOutput, get_header_values
from searchengine.crawl.page_parser import build_response_info
from searchengine.crawl.seeding import get_seeds
from searchengine.crawl.session import CrawlSession
from searchengine.errors import InvalidInputError, UserError
from searchengine.extract.page import ParseOptions
from searchengine.extract.response_parser import parse_response
from searchengine.extract.session_signals import extract_session_signals
from searchengine.items import PageItem

PORTALS = (
    "https://www.sina.com.cn/",
    "https://www.sohu.com/",
    "https://www.qq.com/",
    "https://www.163.com/",
    "https://www.ifeng.com/",
    "http://www.xinhuanet.com/",
    "http://www.people.com.cn/",
    "https://www.cctv.com/",
    "https://www.csdn.net/",
    "https://www.zol.com.cn/",
    "https://www.autohome.com.cn/",
)
_VALIDATOR_HEADERS = (b"Etag", b"Last-Modified")
_PASSWORD_FORM_XPATH = "//form[.//input[translate(@type, 'PASWORD', 'pasword') = 'password']]"


class PortalSpider(Spider):
    """Stores each page and follows its links. An argument of None keeps the job's saved value."""

    name = "portal"

    seeds: str | Sequence[str] | None = None
    scope: str | None = None
    allow: str | Sequence[str] | None = None
    deny: str | Sequence[str] | None = None
    topics: str | Sequence[str] | None = None
    refresh: str | bool | None = None
    continuous: str | bool | None = None

    def __init__(self, name: str | None = None, **arguments: Any) -> None:
        super().__init__(name, **arguments)
        self.argument_names = list(arguments)
        # The arguments whose values come from searchengine.toml.
        self.file_arguments: list[str] = []
        # What ``from_crawler`` passed to the constructor, for the spiders of other workers.
        self.constructor_arguments: tuple[Sequence[Any], dict[str, Any]] = (), arguments
        self._parse_options = ParseOptions()
        self._sign_in_task: Awaitable[None] | None = None
        if self.seeds is None and self.start_urls:
            self.seeds = self.start_urls

    @classmethod
    def update_settings(cls, settings: BaseSettings) -> None:
        super().update_settings(settings)
        project.configure_settings(settings)
        project.set_scrapy_log_level(settings)

    @classmethod
    def from_crawler(cls, crawler: Crawler, *args: Any, **arguments: Any) -> Self:
        file_values = {}
        with suppress(InvalidInputError):  # The error is reported when the session opens.
            file_values = project.read_project_file().crawl
        spider = super().from_crawler(crawler, *args, **file_values | arguments)
        spider.constructor_arguments = args, file_values | arguments
        spider.file_arguments = [name for name in file_values if name not in arguments]
        crawler.signals.connect(spider._on_session_opened, session_opened)
        return spider

    def _on_session_opened(self) -> None:
        session = get_session(self.crawler)
        self._parse_options = session.parse_options
        if type(self).sign_in is not PortalSpider.sign_in:
            session.login_monitor.is_signing_in = True
            self._sign_in_task = session.start_task(self._run_sign_in(session))

    async def _run_sign_in(self, session: CrawlSession) -> None:
        await session.seeder.register_user_urls(get_seeds(session.job_config, ())[0])
        await self.sign_in()
        session.login_monitor.finish_sign_in()

    async def sign_in(self) -> None:
        """Override this to sign in. Each run calls it, and fetches no page until it returns."""

    async def submit_login(self, url: str, fields: Mapping[str, str]) -> Response:
        """Submit the password form at ``url`` that best matches ``fields``. Return the response.

        A failed login raises UserError, which stops the crawl. The user asked for both requests, so
        neither the scope nor robots.txt applies to them.
        """
        from form2request import form2request  # Most crawls do not need it.

        def make_error(detail: object) -> UserError:
            return UserError(f"could not sign in at {url.partition('?')[0]}: {detail}")

        download = self.crawler.engine.download_async
        meta = {"dont_obey_robotstxt": True}
        try:
            page = await download(Request(url, meta=meta, dont_filter=True))
            forms = page.xpath(_PASSWORD_FORM_XPATH) if isinstance(page, HtmlResponse) else []
            if not forms:
                raise make_error(f"the response (HTTP {page.status}) has no form with a password")
            form = max(forms, key=lambda form: len({*form.xpath(".//@name").getall()} & {*fields}))
            submission = form2request(
                form, {name: str(value) for name, value in fields.items()}, method="POST"
            )
            response = await download(
                Request(
                    submission.url,
                    method="POST",
                    headers=[*submission.headers, ("Referer", page.url)],
                    body=submission.body,
                    meta=meta,
                    dont_filter=True,
                )
            )
        except IgnoreRequest as error:
            raise make_error(error) from None
        if isinstance(response, HtmlResponse):
            session_signals = extract_session_signals(response.body, response.encoding)
            if session_signals and session_signals.is_sign_in_page:
                names = ", ".join(form.xpath(".//input[not(@type = 'hidden')]/@name").getall())
                raise make_error(f"it asks for a password again; the form's fields are {names}")
        if response.status >= 400:
            raise make_error(f"the server returned HTTP {response.status}")
        return response

    async def start(self) -> AsyncIterator[Any]:
        """Add the seeds to the frontier in bulk, after any sign-in. No request is yielded."""
        if self._sign_in_task:
            await self._sign_in_task
        session = get_session(self.crawler)
        await session.start_task(session.seeder.add_seeds(PORTALS))
        return
        yield

    def parse(self, response: Response, **kwargs: Any) -> Iterator[Any]:
        is_redirect = 300 <= response.status < 400
        if (
            isinstance(response, TextResponse)
            and not is_redirect
            and (item := self.read_page(response))
        ):
            yield item

    def read_page(self, response: TextResponse) -> PageItem | None:
        """Parse ``response``, record its links to be followed, and return its item.

        Returns None if the page has a ``noindex`` directive.
        """
        fetch = Fetch.find_by_result(response)
        if fetch and fetch.parsed_response and fetch.parsed_response.response is response:
            _, source, page, cpu_seconds = fetch.parsed_response
        else:
            source = build_response_info(fetch, response)
            markup = fetch.markup if fetch else None
            page, cpu_seconds = parse_response(response.body, source, self._parse_options, markup)
        etags, dates = get_header_values(response, _VALIDATOR_HEADERS)
        item = PageItem(
            url=source.url,
            html="" if fetch and fetch.stays_undecoded else response.text,
            title=page.title,
            depth=fetch.lease.entry.depth if fetch else 0,
            charset=source.charset,
            links=page.links,
            canonical=page.canonical,
            directives=" ".join(sorted(page.directives)),
            etag=etags[-1] if etags else None,
            modified=dates[-1] if dates else None,
        )
        if fetch:
            fetch.spider_output = SpiderOutput(page, item, cpu_seconds)
        return None if "noindex" in page.directives else item
