"""Serializes HTTP/1.1 requests, for a server or for a proxy."""

import re
from base64 import b64encode
from collections.abc import Sequence
from urllib.parse import unquote_to_bytes, urlsplit

from searchengine.fetch.transfer import Transfer
from searchengine.urls.normalization import get_host, get_port

_METHOD = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0a-\x1f\x7f]")
_BODILESS_METHODS = ("GET", "HEAD", "OPTIONS", "TRACE")
_UPLOAD_METHODS = ("POST", "PUT", "PATCH")


def serialize_request(transfer: Transfer) -> bytes:
    """Return the request of `transfer`, and set its `sent_headers`.

    Raises ValueError if the method is not a token, or the URL or a header has a control character.
    """
    url = transfer.wire_url or transfer.url
    _, _, authority, path = url.split("/", 3)
    headers = _complete_headers(transfer, authority.replace(".:", ":").rstrip("."))
    target = "/" + path
    if transfer.proxy and url.startswith("http:"):
        target = url
        headers += _get_proxy_credentials(transfer.proxy)
    transfer.sent_headers = headers
    return _serialize_head(transfer.method, target, headers) + transfer.request_body


def serialize_tunnel_request(transfer: Transfer, proxy_url: str) -> bytes:
    """Return the CONNECT request that asks `proxy_url` for a tunnel to the server of `transfer`."""
    target = f"{get_host(transfer.url)}:{get_port(transfer.url)}"
    headers = {"Host": target, **(transfer.proxy_headers or {})}
    headers.update(_get_proxy_credentials(proxy_url))
    return _serialize_head("CONNECT", target, list(headers.items()))


def _complete_headers(transfer: Transfer, authority: str) -> list[tuple[str, str]]:
    """Return the headers of `transfer`, with those that HTTP requires and the body's own length."""
    headers = [("Host", authority)]
    names = set()
    for header in transfer.headers:
        name = header[0].lower()
        names.add(name)
        if name == "host":
            headers[0] = header
        elif name not in ("content-length", "transfer-encoding"):
            headers.append(header)
    if "accept" not in names:
        headers.append(("Accept", "*/*"))
    body = transfer.request_body
    if body or transfer.method not in _BODILESS_METHODS:
        headers.append(("Content-Length", str(len(body))))
    if (body or transfer.method in _UPLOAD_METHODS) and "content-type" not in names:
        headers.append(("Content-Type", "application/octet-stream"))
    if not transfer.keep_alive:
        headers = [header for header in headers if header[0].lower() != "connection"]
        headers.append(("Connection", "close"))
    return headers


def _get_proxy_credentials(proxy_url: str) -> list[tuple[str, str]]:
    """Return the Proxy-Authorization header for the user information in `proxy_url`, if any."""
    parts = urlsplit(proxy_url)
    if not (parts.username or parts.password):
        return []
    credentials = unquote_to_bytes(f"{parts.username}:{parts.password or ''}")
    return [("Proxy-Authorization", "Basic " + b64encode(credentials).decode())]


def _serialize_head(method: str, target: str, headers: Sequence[tuple[str, str]]) -> bytes:
    lines = [f"{method} {target} HTTP/1.1", *map(": ".join, headers)]
    if not _METHOD.fullmatch(method) or _CONTROL_CHARACTER.search("".join(lines)):
        raise ValueError("the request has an invalid method or a control character")
    # A header value that is not UTF-8, such as a GBK cookie, holds surrogate escapes.
    return "\r\n".join([*lines, "\r\n"]).encode(errors="surrogateescape")
