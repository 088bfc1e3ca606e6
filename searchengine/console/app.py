"""Builds and serves the web application, with a Host check and security headers on every route."""

import asyncio
import signal
from collections.abc import Callable, Collection
from ipaddress import ip_address
from pathlib import Path

from aiohttp import hdrs, web
from aiohttp.typedefs import Handler, Middleware
from yarl import URL

from searchengine.console import dashboard, layout, search_pages, snapshots
from searchengine.errors import UserError
from searchengine.search.query.searcher import Searcher

_STATIC_CONTENT_TYPES = {
    "style.css": "text/css",
    "suggest.js": "text/javascript",
    "snapshot.js": "text/javascript",
}
_SECURITY_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; style-src 'self'; script-src 'self'; connect-src 'self'; "
        "img-src 'self' data:; frame-src 'self'; form-action 'self'; base-uri 'none'; "
        "frame-ancestors 'none'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "X-DNS-Prefetch-Control": "off",
    "X-Robots-Tag": "noindex, nofollow",
}


def create_app(
    data_dir: Path,
    *,
    searcher: Searcher,
    allowed_hosts: Collection[str],
    open_frontier: dashboard.OpenFrontier,
    job_options: str,
) -> web.Application:
    app = web.Application(
        middlewares=[_create_host_middleware(allowed_hosts), layout.handle_not_found]
    )
    app.on_response_prepare.append(_add_security_headers)
    app.router.add_get(
        "/static/{name}", layout.create_static_handler("static", _STATIC_CONTENT_TYPES)
    )
    search_pages.add_routes(app, data_dir, searcher)
    snapshots.add_routes(app, data_dir)
    dashboard.add_routes(app, open_frontier, data_dir, job_options)
    return app


async def serve_app(
    app: web.Application, host: str, port: int, on_ready: Callable[[str], None]
) -> None:
    """Serve `app` until SIGINT or SIGTERM, and call `on_ready` with its URL once it listens."""
    stop_event = asyncio.Event()
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(signal_number, stop_event.set)
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=2, max_line_size=1 << 16)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, host, port).start()
        except (OSError, UnicodeError) as error:
            raise UserError(f"cannot listen on {host} port {port}: {error}") from error
        address, port = runner.addresses[0][:2]
        on_ready(str(URL.build(scheme="http", host=address, port=port, path="/")))
        await stop_event.wait()
    finally:
        await runner.cleanup()


def _create_host_middleware(names: Collection[str]) -> Middleware:
    """Return middleware that accepts only loopback, the local address or `names` as the Host.

    This prevents DNS rebinding, in which a web page points its own host name at this server.
    """
    allowed_names = {"localhost", *(name.lower() for name in names)}

    @web.middleware
    async def check_host(request: web.Request, handler: Handler) -> web.StreamResponse:
        host = _parse_host_header(request.headers.get(hdrs.HOST, ""))
        if host not in allowed_names and not _is_own_address(host, request):
            raise web.HTTPMisdirectedRequest(
                text="The Host header is not allowed. Add the name to SERVE_ALLOWED_HOSTS.\n"
            )
        return await handler(request)

    return check_host


def _parse_host_header(header: str) -> str | None:
    try:
        return None if "@" in header else URL.build(authority=header).raw_host
    except ValueError:
        return None


def _is_own_address(host: str | None, request: web.Request) -> bool:
    try:
        address = ip_address(host or "")
    except ValueError:
        return False
    return address.is_loopback or str(address) == request.get_extra_info("sockname", [""])[0]


async def _add_security_headers(_: web.Request, response: web.StreamResponse) -> None:
    for name, value in _SECURITY_HEADERS.items():
        response.headers.setdefault(name, value)
