"""Renders templates, with autoescaping, and serves static files."""

from collections.abc import Mapping
from importlib.resources import files

import orjson
from aiohttp import web
from aiohttp.typedefs import Handler
from jinja2 import Environment, FunctionLoader, StrictUndefined


def _read_resource(name: str) -> str:
    return files("searchengine.console").joinpath(name).read_text(encoding="utf-8")


TEMPLATES = Environment(
    loader=FunctionLoader(_read_resource),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def render_template(template: str, *, status: int = 200, **values: object) -> web.Response:
    """Return an HTML response from `template`, which is a path relative to this package."""
    text = TEMPLATES.get_template(template).render(values)
    return web.Response(text=text, status=status, content_type="text/html")


def render_error(message: str, status: int, query: str = "") -> web.Response:
    return render_template("templates/error.html", status=status, message=message, query=query)


def render_json(payload: object, status: int = 200) -> web.Response:
    return web.Response(
        body=orjson.dumps(payload), status=status, content_type="application/json", charset="utf-8"
    )


@web.middleware
async def handle_not_found(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except web.HTTPNotFound:
        if request.path.startswith("/api/"):
            return render_json({"error": "there is no such path; search at /api/search"}, 404)
        return render_error("There is no page at this address.", 404)


def create_static_handler(directory: str, content_types: Mapping[str, str]) -> Handler:
    """Return a handler for the files that `content_types` names, in this package's `directory`."""

    async def serve_static_file(request: web.Request) -> web.Response:
        name = request.match_info["name"]
        if name not in content_types:
            raise web.HTTPNotFound
        return web.Response(
            text=_read_resource(f"{directory}/{name}"),
            content_type=content_types[name],
            headers={"Cache-Control": "max-age=300"},
        )

    return serve_static_file
