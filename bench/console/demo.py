"""Serve a small web with three faulty hosts, for trying out ``status`` and the dashboard.

It has ten healthy sites, a spider trap, a rate-limiting host and a host that refuses connections.
All hosts and links are within 127.0.7.0/24, and the servers stop after --minutes.
"""

import argparse
import asyncio
import socket
import sys
import time
from contextlib import ExitStack, suppress
from random import Random

from aiohttp import web

NETWORK = "127.0.7.0/24"
PORTAL_HOST = "127.0.7.1"
TRAP_HOST = "127.0.7.66"
RATE_LIMITED_HOST = "127.0.7.42"
DEAD_HOST = "127.0.7.99"
HEALTHY_HOSTS = [f"127.0.7.{number}" for number in range(10, 20)]
# The rate-limited host responds with 429 to a request within this many seconds of the last page.
MIN_INTERVAL_SECONDS = 1.5
_TRAP_LINK_COUNT = 40
_TRAP_DEPTH = 4


class DemoWeb:
    """Generates the responses of every host. A request's local address identifies its host."""

    def __init__(self, pages_per_site: int) -> None:
        self._pages_per_site = pages_per_site
        self._last_served_time = 0.0

    async def handle_request(self, request: web.Request) -> web.Response:
        host, port = request.get_extra_info("sockname")
        rng = Random(host + request.path)
        if request.path == "/robots.txt":
            return web.Response(text="User-agent: *\nDisallow: /private/\n")
        if host == RATE_LIMITED_HOST:
            if time.monotonic() - self._last_served_time < MIN_INTERVAL_SECONDS:
                return web.Response(status=429, headers={"Retry-After": "8"})
            self._last_served_time = time.monotonic()
        if request.path.startswith("/old/"):
            raise web.HTTPNotFound
        if request.path.startswith("/go/"):
            raise web.HTTPFound(request.path.replace("/go/", "/news/"))
        await asyncio.sleep(rng.uniform(0.01, 0.08))
        if host == PORTAL_HOST:
            linked_hosts = (*HEALTHY_HOSTS, TRAP_HOST, RATE_LIMITED_HOST, DEAD_HOST)
            links = [f"http://{linked_host}:{port}/" for linked_host in linked_hosts]
        elif host == TRAP_HOST and request.path.startswith(("/shop/", "/calendar/")):
            links = _generate_trap_links(request.path)
        else:
            links = self._generate_site_links(host, request.path, rng)
        anchors = "".join(f'<a href="{link}">{link}</a>\n' for link in links)
        text = f"<!doctype html><title>{host}{request.path}</title>\n{anchors}"
        return web.Response(text=text, content_type="text/html")

    def _generate_site_links(self, host: str, path: str, rng: Random) -> list[str]:
        """Return the links of an ordinary page: its children in a binary tree, and a few others.

        The others lead to a 404, a redirect, a URL that robots.txt disallows, or a PDF file.
        """
        last_segment = path.rpartition("/")[2]
        index = int(last_segment) if last_segment.isdecimal() else 0
        page_count = self._pages_per_site // (3 if host == RATE_LIMITED_HOST else 1)
        links = [f"/news/{child}" for child in (2 * index + 1, 2 * index + 2) if child < page_count]
        extra_links = [f"/old/{index}", f"/go/{index}", f"/private/{index}", f"/files/{index}.pdf"]
        links += [link for link in extra_links if rng.random() < 0.06]
        if host == TRAP_HOST:
            links += ["/shop/all", "/calendar/1990/01"]
        return links


def _generate_trap_links(path: str) -> list[str]:
    """Return the links of the trap page at ``path``: calendar years, or combinations of filters.

    No link rule can distinguish the filter URLs from real pages.
    """
    if path.startswith("/calendar/"):
        return [f"/calendar/{year}/01" for year in range(1970, 1990)]
    if path.count("/") > _TRAP_DEPTH:
        return []
    return [f"{path}/filter-{number}" for number in range(_TRAP_LINK_COUNT)]


async def serve_demo(port: int, seconds: float, pages_per_site: int) -> None:
    """Serve the demo web on ``port`` for ``seconds``, and print the command that crawls it."""
    app = web.Application()
    app.router.add_get("/{path:.*}", DemoWeb(pages_per_site).handle_request)
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
    await runner.setup()
    with ExitStack() as stack:
        # Binding without listening refuses connections, and keeps other programs off the port.
        dead_socket = stack.enter_context(socket.socket())
        dead_socket.bind((DEAD_HOST, port))
        port = dead_socket.getsockname()[1]
        try:
            for host in (PORTAL_HOST, TRAP_HOST, RATE_LIMITED_HOST, *HEALTHY_HOSTS):
                await web.TCPSite(runner, host, port).start()
            print(f"The demo web is up for {seconds / 60:g} minutes. Crawl it with:", flush=True)
            print(
                f"searchengine crawl portal -a seeds=http://{PORTAL_HOST}:{port}/"
                f" -s ALLOWED_NETWORKS={NETWORK} -s DATA_DIR=demo/data -s JOBDIR=demo/state"
                f" -s CLOSESPIDER_TIMEOUT={seconds:g}",
                flush=True,
            )
            await asyncio.sleep(seconds)
        finally:
            await runner.cleanup()


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench console_demo", description=__doc__)
    parser.add_argument("--port", type=int, default=8800, help="default 8800; 0 picks a free port")
    parser.add_argument("--minutes", type=float, default=15, help="default 15")
    parser.add_argument("--pages", type=int, default=240, help="pages per site; default 240")
    options = parser.parse_args(argv)
    try:
        with suppress(KeyboardInterrupt):
            asyncio.run(serve_demo(options.port, 60 * options.minutes, options.pages))
    except (OSError, OverflowError) as error:
        print(f"error: cannot listen on {NETWORK}: {error}", file=sys.stderr)
        return 1
    return 0
