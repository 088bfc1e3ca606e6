"""The HTTP handlers for `/crawl` and `/metrics`, and the data for the dashboard's plots."""

import asyncio
import math
import shlex
import time
from bisect import bisect_right
from collections.abc import Callable, Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass, field
from functools import partial
from itertools import islice, pairwise
from pathlib import Path
from typing import NamedTuple

from aiohttp import hdrs, web
from prometheus_client.exposition import choose_encoder

from searchengine.console.dashboard.metrics import ReportCollector
from searchengine.console.layout import create_static_handler, render_template
from searchengine.errors import EXPECTED_ERRORS, InvalidInputError
from searchengine.frontier.contract import FrontierView
from searchengine.status import formatting
from searchengine.status.explain import SOURCE_EXAMPLE_RULES, explain_url
from searchengine.status.history import Sample, compute_rate
from searchengine.status.hosts import HostStatus, read_host_statuses
from searchengine.status.report import QUEUE_NAMES, Report, read_report
from searchengine.status.skipped_urls import SkippedUrls, read_skipped_urls
from searchengine.status.url_list import list_urls
from searchengine.status.workers import MAX_EXAMPLE_LENGTH
from searchengine.urls.user_input import parse_user_host

OpenFrontier = Callable[[], FrontierView | None]

_ASSETS = {"dashboard.css": "text/css", "live.js": "text/javascript"}
_MAX_LISTED_URLS = 500
_MIN_CACHE_SECONDS = 1
_MAX_CACHE_SECONDS = 30
# A report is cached for this multiple of the CPU time that it took to read.
_CACHE_TO_READ_RATIO = 50
_TIME_SPANS = {"10 min": 600, "1 h": 3600, "1 day": 86_400, "all": math.inf}
# The rate is averaged over steps of at least this fraction of the plot's width.
_MIN_STEP_FRACTION = 1 / 90


class Plot(NamedTuple):
    # The points of an SVG polyline, in a view box of 1000 by 100.
    points: str = ""
    # The value at the top of the view box, and the time that its width covers.
    y_max: float = 0
    duration_seconds: float = 0


def add_routes(
    app: web.Application, open_frontier: OpenFrontier, data_dir: Path, job_options: str = ""
) -> None:
    """Add the dashboard and the metrics to `app`.

    `job_options` select the job on a command line, and are appended to each suggested command.
    """
    dashboard = _Dashboard(open_frontier, data_dir, job_options)
    app.router.add_get("/crawl", partial(dashboard.handle_report, "page"))
    app.router.add_get("/crawl/live", partial(dashboard.handle_report, "live"))
    app.router.add_get("/crawl/url", dashboard.handle_url)
    app.router.add_get("/crawl/urls", dashboard.handle_urls)
    app.router.add_get("/crawl/host", dashboard.handle_host)
    app.router.add_get("/crawl/static/{name}", create_static_handler("dashboard", _ASSETS))
    app.router.add_get("/metrics", dashboard.handle_metrics)


@dataclass(eq=False)
class _Dashboard:
    """The request handlers. They read the job on a thread, and share one cached report."""

    open_frontier: OpenFrontier
    data_dir: Path
    job_options: str
    _report_lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    _cached_report: Report | None = None
    _expiry_time: float = 0

    async def handle_report(self, template: str, request: web.Request) -> web.Response:
        try:
            report = await self._get_report()
        except EXPECTED_ERRORS as error:
            return self._render_page(template, 200, report=None, error_message=str(error))
        span = request.query.get("span", "")
        span = span if span in _TIME_SPANS else "all"
        return self._render_page(
            template,
            200,
            report=report,
            plots=build_plots(report.history, _TIME_SPANS[span]),
            selected_span=span,
            spans=_TIME_SPANS,
            source_example_rules=SOURCE_EXAMPLE_RULES,
            max_example_length=MAX_EXAMPLE_LENGTH,
        )

    async def handle_url(self, request: web.Request) -> web.Response:
        url = _require_parameter(request, "url")
        return await self._render_result("url", lambda view: explain_url(view, self.data_dir, url))

    async def handle_host(self, request: web.Request) -> web.Response:
        name = _require_parameter(request, "name")
        return await self._render_result("host", lambda view: _read_host(_require_job(view), name))

    async def handle_urls(self, request: web.Request) -> web.Response:
        filters = {name: request.query.get(name, "").strip() for name in ("queue", "cause", "host")}
        options = (f"--{name} {shlex.quote(value)}" for name, value in filters.items() if value)
        return await self._render_result(
            "urls",
            # One more than the limit tells the template that the list is truncated.
            lambda view: list(
                islice(list_urls(_require_job(view), **filters), _MAX_LISTED_URLS + 1)
            ),
            queues=QUEUE_NAMES,
            filters=filters,
            max_urls=_MAX_LISTED_URLS,
            command=" ".join(["urls", *options]),
        )

    async def handle_metrics(self, request: web.Request) -> web.Response:
        try:
            collector = ReportCollector(await self._get_report())
        except EXPECTED_ERRORS:
            collector = ReportCollector(None)
        encode, content_type = choose_encoder(request.headers.get(hdrs.ACCEPT, ""))
        return web.Response(body=encode(collector), headers={hdrs.CONTENT_TYPE: content_type})

    async def _render_result(
        self, template: str, read: Callable[[FrontierView | None], object], **values: object
    ) -> web.Response:
        """Render `template` with the result of `read`, or with the error that it raises."""
        try:
            result = await asyncio.to_thread(self._call_with_view, read)
        except EXPECTED_ERRORS as error:
            status = 400 if isinstance(error, InvalidInputError) else 503
            return self._render_page(
                template, status, result=None, error_message=str(error), **values
            )
        return self._render_page(template, 200, result=result, error_message="", **values)

    def _render_page(self, template: str, status: int, **values: object) -> web.Response:
        response = render_template(
            f"dashboard/{template}.html",
            status=status,
            formatting=formatting,
            job_options=self.job_options,
            **values,
        )
        response.headers[hdrs.CACHE_CONTROL] = "no-store"
        return response

    async def _get_report(self) -> Report:
        async with self._report_lock:
            if not self._cached_report or time.monotonic() >= self._expiry_time:
                self._cached_report, cpu_seconds = await asyncio.to_thread(self._read_timed_report)
                self._expiry_time = time.monotonic() + min(
                    max(_CACHE_TO_READ_RATIO * cpu_seconds, _MIN_CACHE_SECONDS), _MAX_CACHE_SECONDS
                )
            return self._cached_report

    def _read_timed_report(self) -> tuple[Report, float]:
        start_time = time.thread_time()
        report = self._call_with_view(lambda view: read_report(view, self.data_dir))
        return report, time.thread_time() - start_time

    def _call_with_view[T](self, read: Callable[[FrontierView | None], T]) -> T:
        # The job is opened for each read, because it may start, end or be replaced at any time.
        view = self.open_frontier()
        with closing(view) if view else nullcontext():
            return read(view)


def _require_parameter(request: web.Request, name: str) -> str:
    value = request.query.get(name, "")
    if not value.strip():
        raise web.HTTPSeeOther("/crawl")
    return value


def _require_job(view: FrontierView | None) -> FrontierView:
    if not view:
        raise InvalidInputError(
            "there is no job here; give both crawl and serve the same -s JOBDIR"
        )
    return view


def _read_host(view: FrontierView, user_input: str) -> tuple[HostStatus, list[SkippedUrls]]:
    name = parse_user_host(user_input)
    host = view.find_host(name) or view.find_host("www." + name)
    if not host:
        raise InvalidInputError(f"this job has no URL of {name}")
    return read_host_statuses(view, [host])[0], read_skipped_urls(view, host.name)


def build_plots(history: Sequence[Sample], span_seconds: float) -> dict[str, Plot]:
    """Return plots of the last `span_seconds` of `history`: one for each queue, and "rate"."""
    start_time = history[-1].time - span_seconds if history else 0
    start_index = bisect_right(history, start_time, key=lambda sample: sample.time) - 1
    samples = history[max(0, start_index) :]
    plots = {
        queue: _build_plot([(sample.time, getattr(sample, queue)) for sample in samples])
        for queue in QUEUE_NAMES
    }
    rates = [
        (after.time, compute_rate(before, after))
        for before, after in pairwise(_downsample_history(samples))
    ]
    return plots | {"rate": _build_plot([(samples[0].time, rates[0][1]), *rates] if rates else [])}


def _downsample_history(samples: Sequence[Sample]) -> list[Sample]:
    selected = list(samples[-1:])
    for sample in reversed(samples[:-1]):
        min_step = max(1, _MIN_STEP_FRACTION * (samples[-1].time - samples[0].time))
        if selected[-1].time - sample.time >= min_step or sample is samples[0]:
            selected.append(sample)
    return selected[::-1]


def _build_plot(series: Sequence[tuple[float, float]]) -> Plot:
    if len(series) < 2:
        return Plot()
    start_time = series[0][0]
    duration = series[-1][0] - start_time
    y_max = _round_axis_maximum(max(1, *(value for _, value in series)))
    points = (
        f"{1000 * (timestamp - start_time) / duration:.1f},{100 - 100 * value / y_max:.1f}"
        for timestamp, value in series
    )
    return Plot(" ".join(points), y_max, duration)


def _round_axis_maximum(value: float) -> float:
    unit: float = 10 ** math.floor(math.log10(value))
    return next(step * unit for step in (1, 2, 3, 4, 5, 6, 8, 10) if step * unit >= value)
