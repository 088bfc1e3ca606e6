"""HTTP handlers for the search page and the JSON API."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from urllib.parse import unquote, urlencode

from aiohttp import web

from searchengine.console.layout import render_error, render_json, render_template
from searchengine.errors import EXPECTED_ERRORS, InvalidInputError, UserError
from searchengine.search.index.manifest import IndexNotFoundError
from searchengine.search.query.options import MAX_RESULTS, OPTION_TYPES, PERIOD_DAYS, parse_options
from searchengine.search.query.parser import clean_query
from searchengine.search.query.searcher import Searcher
from searchengine.store.shards import list_shard_directories

# The options that carry over to the next query from the search box.
_PERSISTENT_OPTIONS = ("sort", "within")
_LANGUAGE_NAMES = {"zh": "中文", "en": "English", "ja": "日本語", "ko": "한국어"}


def add_routes(app: web.Application, data_dir: Path, searcher: Searcher) -> None:
    handlers = _SearchHandlers(data_dir, searcher)
    app.add_routes(
        [
            web.get("/", handlers.serve_search_page),
            web.get("/search", handlers.serve_search_page),
            web.get("/api/search", handlers.serve_search_api),
            web.get("/api/suggest", handlers.serve_suggestions),
            web.get("/opensearch.xml", _serve_opensearch_description),
        ]
    )
    app.on_cleanup.append(handlers.close)


async def _serve_opensearch_description(request: web.Request) -> web.Response:
    """Return the OpenSearch description document, from which a browser adds this engine."""
    scheme = "https" if request.headers.get("X-Forwarded-Proto") == "https" else request.scheme
    # The host middleware has validated `request.host`.
    response = render_template("templates/opensearch.xml", origin=f"{scheme}://{request.host}")
    response.content_type = "application/opensearchdescription+xml"
    return response


class _SearchHandlers:
    """Runs `searcher` on one dedicated thread, so that a slow query blocks no other route."""

    def __init__(self, data_dir: Path, searcher: Searcher) -> None:
        self._data_dir = data_dir
        self._searcher = searcher
        self._executor = ThreadPoolExecutor(1, "search")

    async def _run_in_executor[T](
        self, function: Callable[..., T], *args: str, **kwargs: object
    ) -> T:
        return await asyncio.wrap_future(self._executor.submit(function, *args, **kwargs))

    async def serve_search_api(self, request: web.Request) -> web.Response:
        try:
            query, parameters = _split_parameters(request)
            response = await self._run_in_executor(
                self._searcher.search, query, **parse_options(parameters)
            )
        except EXPECTED_ERRORS as error:
            return render_json({"error": str(error), "results": []}, _get_error_status(error))
        return render_json(response.to_json())

    async def serve_suggestions(self, request: web.Request) -> web.Response:
        """Return the completions of `q` in the OpenSearch Suggestions format, for browsers."""
        try:
            query, parameters = _split_parameters(request)
            if parameters:
                raise InvalidInputError("q is the only parameter")
            suggestions = await self._run_in_executor(self._searcher.suggest_queries, query)
        except EXPECTED_ERRORS as error:
            return render_json({"error": str(error)}, _get_error_status(error))
        return render_json([query.encode(errors="replace").decode(), suggestions])

    async def serve_search_page(self, request: web.Request) -> web.Response:
        query = clean_query(request.query.get("q", ""))
        # Unlike the API, the page ignores unknown parameters, which shared links often gain.
        parameters = {name: request.query[name] for name in OPTION_TYPES if name in request.query}
        try:
            if not (query or parameters.keys() - {"page", "limit", "fold"}):
                page_count = await self._run_in_executor(self._searcher.count_pages)
                return render_template("templates/home.html", query="", page_count=page_count)
            response = await self._run_in_executor(
                self._searcher.search, query, **parse_options(parameters.items())
            )
            return render_template(
                "templates/results.html",
                query=response.query,
                response=response,
                hidden_inputs={
                    name: parameters[name] for name in _PERSISTENT_OPTIONS if parameters.get(name)
                },
                build_link=partial(_build_search_link, {"q": response.query} | parameters),
                format_url=_format_display_url,
                language_names=_LANGUAGE_NAMES,
                periods=PERIOD_DAYS,
                max_results=MAX_RESULTS,
            )
        except IndexNotFoundError:
            return render_template(
                "templates/no_index.html",
                query=query,
                has_corpus=self._has_corpus(),
                data_dir=self._data_dir,
            )
        except EXPECTED_ERRORS as error:
            return render_error(str(error), _get_error_status(error), query)

    def _has_corpus(self) -> bool:
        try:
            return bool(list_shard_directories(self._data_dir))
        except UserError:
            return True

    async def close(self, _: web.Application) -> None:
        await self._run_in_executor(self._searcher.close)
        self._executor.shutdown()


def _split_parameters(request: web.Request) -> tuple[str, list[tuple[str, str]]]:
    query, *repeated = request.query.getall("q", [""])
    if repeated:
        raise InvalidInputError("q is repeated")
    return query, [(name, value) for name, value in request.query.items() if name != "q"]


def _build_search_link(parameters: dict[str, str], **overrides: object) -> str:
    """Return the URL of the search `parameters` with `overrides`, by default at its first page."""
    merged = parameters | {"page": ""} | overrides
    return "/?" + urlencode(
        {name: value for name, value in merged.items() if value}, errors="replace"
    )


def _get_error_status(error: Exception) -> int:
    return 400 if isinstance(error, InvalidInputError) else 503


def _format_display_url(url: str) -> str:
    """Return `url` percent-decoded, unless that produces unprintable or invalid characters."""
    text = unquote(url)
    return text if text.isprintable() and "\ufffd" not in text else url
