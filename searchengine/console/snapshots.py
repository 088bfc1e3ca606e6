"""Serves snapshots: stored pages, sanitized so that they can neither run nor load anything.

A Content Security Policy does not block every connection (`<link rel=preconnect>`, for example),
so only allowlisted tags and attributes are written. The policy and the sandboxed frame are further
layers of defense.

Styles are removed too. Without the scripts, images and style sheets that they depend on, they can
hide the text or leave it white on white.
"""

import asyncio
import time
from collections.abc import Mapping
from datetime import UTC, datetime
from html import escape
from pathlib import Path
from typing import Any

from aiohttp import web
from lxml import etree

from searchengine.console.layout import render_error, render_template
from searchengine.errors import EXPECTED_ERRORS, UserError
from searchengine.extract.directives import allows_snapshot
from searchengine.extract.html_directives import DATA_NOSNIPPET, remove_nosnippet_content
from searchengine.store import Corpus, Document
from searchengine.urls.normalization import WEB_SCHEMES, resolve_url

_CONTENT_SECURITY_POLICY = (
    "sandbox allow-popups allow-popups-to-escape-sandbox; default-src 'none'; "
    "style-src 'unsafe-inline'; base-uri 'none'; form-action 'none'; frame-ancestors 'self'"
)
_TAG_NAMES = """a abbr address article aside b bdi bdo big blockquote br caption center cite code
col colgroup dd del details dfn div dl dt em fieldset figcaption figure footer h1 h2 h3 h4 h5
h6 header hr i ins kbd label legend li main mark nav ol p pre q rp rt ruby s samp section small
span strike strong sub summary sup table tbody td tfoot th thead time tr tt u ul var"""
_ALLOWED_TAGS = frozenset(_TAG_NAMES.split())
_ALLOWED_ATTRIBUTES = frozenset(
    ("colspan", "dir", "id", "lang", "name", "rowspan", "span", "start", "title")
)
_VOID_TAGS = frozenset(("br", "col", "hr"))
# These elements are dropped with their content. Other unknown tags are dropped without it.
_DROPPED_TAGS = frozenset(
    ("script", "title", "template", "svg", "iframe", "noembed", "select", "style")
)
_MAX_DEPTH = 200
_HEAD = """<!doctype html><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<style>
:root { color-scheme: light dark }
body { max-width: 50rem; margin: 1rem auto; padding: 0 1rem; font: 16px/1.55 system-ui, sans-serif;
  overflow-wrap: break-word }
pre, table { display: block; overflow-x: auto }
li:has(> a:only-child) { display: inline-block; margin-inline-end: 1em }
td, th { padding: .1em .5em; text-align: start; vertical-align: top }
</style>"""
_TRUNCATION_NOTICE = "<p><strong>This snapshot is truncated: the page is too large.</strong></p>"

# The CPU time limit for parsing one page.
MAX_PARSE_SECONDS = 3.0
_CHUNK_BYTES = 32 << 10
# An unmatched end tag makes the parser scan all open elements. Beyond this depth the chunks are
# smaller, so that the time limit is still checked often.
_DEEP_NESTING = 5000
_DEEP_CHUNK_BYTES = 256


def add_routes(app: web.Application, data_dir: Path) -> None:
    async def serve_snapshot(request: web.Request) -> web.Response:
        try:
            page, url = await asyncio.to_thread(
                _load_snapshot, data_dir, int(request.match_info["id"])
            )
        except EXPECTED_ERRORS as error:
            return render_error(str(error), 404)
        if not request.path.endswith("/page"):
            fetched_at = datetime.fromtimestamp(page.fetched, UTC)
            return render_template(
                "templates/snapshot.html", doc_id=page.id, url=url, fetched_at=fetched_at
            )
        return web.Response(
            text=await asyncio.to_thread(_render_snapshot, page, url),
            content_type="text/html",
            headers={"Content-Security-Policy": _CONTENT_SECURITY_POLICY},
        )

    app.router.add_get("/snapshot/{id:[0-9]{1,18}}", serve_snapshot)
    app.router.add_get("/snapshot/{id:[0-9]{1,18}}/page", serve_snapshot)


def _render_snapshot(page: Document, url: str) -> str:
    body = remove_nosnippet_content(page.body) if DATA_NOSNIPPET in page.robots else page.body
    return sanitize_page(body, url, page.charset)


def _load_snapshot(data_dir: Path, doc_id: int) -> tuple[Document, str]:
    with Corpus(data_dir) as corpus:
        urls = corpus.urls(doc_id)
        page = corpus.get(doc_id) if urls else None
        if not page:
            raise UserError("There is no such snapshot. The page may have changed or been removed.")
        if not allows_snapshot(page.robots, time.time()):
            raise UserError("This page asks search engines not to show a copy of it.")
        return page, urls[0]


def sanitize_page(body: bytes, url: str, charset: str) -> str:
    """Return the UTF-8 HTML `body` sanitized, with a notice if the time limit truncated it.

    Links are resolved against `url`, with the page's original `charset`.
    """
    writer: Any = _SanitizingWriter(url, charset)
    parser = etree.HTMLParser(target=writer, encoding="utf-8", huge_tree=True)
    body = body.removeprefix(b"\xef\xbb\xbf") or b" "
    deadline = time.thread_time() + MAX_PARSE_SECONDS
    offset = 0
    while offset < len(body) and time.thread_time() < deadline:
        chunk_size = _CHUNK_BYTES if writer.depth < _DEEP_NESTING else _DEEP_CHUNK_BYTES
        parser.feed(body[offset : offset + chunk_size])
        offset += chunk_size
    parser.close()
    return _HEAD + (_TRUNCATION_NOTICE if offset < len(body) else "") + "".join(writer.parts)


class _SanitizingWriter:
    """An lxml parser target that writes allowlisted markup to `parts`, without building a tree."""

    def __init__(self, url: str, charset: str) -> None:
        self.depth = 0
        self.parts: list[str] = []
        self._base_url = url
        self._charset = charset
        self._has_base_tag = False
        # The depth of the open element that is being dropped, or 0.
        self._dropped_depth = 0

    def start(self, tag: str, attributes: Mapping[str, str]) -> None:
        self.depth += 1
        if self._dropped_depth:
            return
        if tag in _DROPPED_TAGS:
            self._dropped_depth = self.depth
        elif tag == "base" and not self._has_base_tag and "href" in attributes:
            self._base_url = self._resolve_http_url(attributes["href"]) or self._base_url
            self._has_base_tag = True
        elif tag == "img" and attributes.get("alt"):
            self.data(f"[{attributes['alt']}]")
        elif tag in _ALLOWED_TAGS and self.depth <= _MAX_DEPTH:
            markup = "".join(
                f' {name}="{escape(value)}"'
                for name, value in self._filter_attributes(tag, attributes).items()
            )
            self.parts.append(f"<{tag}{markup}>")

    def _filter_attributes(self, tag: str, attributes: Mapping[str, str]) -> dict[str, str]:
        allowed = {name: value for name, value in attributes.items() if name in _ALLOWED_ATTRIBUTES}
        if tag == "details":
            allowed["open"] = ""
        if tag == "a" and (href := attributes.get("href")):
            if href.startswith("#"):
                allowed["href"] = href
            elif url := self._resolve_http_url(href):
                allowed |= {"href": url, "target": "_blank", "rel": "noopener noreferrer"}
        return allowed

    def _resolve_http_url(self, href: str) -> str | None:
        try:
            url = resolve_url(href, self._base_url, self._charset)
        except ValueError:
            return None
        return url if url.startswith(WEB_SCHEMES) else None

    def data(self, text: str) -> None:
        if not self._dropped_depth:
            self.parts.append(escape(text, quote=False))

    def end(self, tag: str) -> None:
        if self._dropped_depth == self.depth:
            self._dropped_depth = 0
        elif not self._dropped_depth and tag in _ALLOWED_TAGS and tag not in _VOID_TAGS:
            self.parts.append(f"</{tag}>" if self.depth <= _MAX_DEPTH else " ")
        self.depth -= 1

    def close(self) -> None:
        pass
