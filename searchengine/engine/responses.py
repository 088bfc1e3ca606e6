"""Builds Scrapy responses from transfers and from generated HTML."""

from functools import lru_cache
from ipaddress import ip_address

from scrapy import Request
from scrapy.http import Headers, HtmlResponse, Response, TextResponse
from scrapy.responsetypes import responsetypes

from searchengine.fetch.transfer import Transfer

_parse_address = lru_cache(maxsize=4096)(ip_address)


def build_response(request: Request, transfer: Transfer) -> Response:
    # The names are already unique, which avoids the slow case-insensitive insertion of Headers.
    headers = Headers()
    dict.update(headers, transfer.header_values)
    dict.pop(headers, b"Content-Encoding", None)
    if transfer.content_type:
        content_type = transfer.content_type.encode(errors="surrogateescape")
        dict.__setitem__(headers, b"Content-Type", [content_type])
    response_class: type[Response] = HtmlResponse
    if not transfer.content_type.startswith("text/html"):
        response_class = responsetypes.from_args(headers, request.url, body=transfer.response_body)
    response = response_class(
        request.url,
        status=transfer.status,
        body=transfer.response_body,
        protocol=transfer.protocol,
        ip_address=_parse_address(transfer.peer_address) if transfer.peer_address else None,
    )
    response.headers = headers
    return response


def decode_body(transfer: Transfer) -> str:
    """Return the response body of ``transfer`` as the spider sees it, or "" if it is not text."""
    response = build_response(Request(transfer.url), transfer)
    return response.text if isinstance(response, TextResponse) else ""


def make_html_response(response: Response, body: bytes, content_type: str) -> HtmlResponse:
    headers = response.headers.copy()
    headers["Content-Type"] = content_type.encode("latin-1")
    headers.pop("Content-Length", None)
    attributes = {name: getattr(response, name) for name in Response.attributes}
    return HtmlResponse(**attributes | {"headers": headers, "body": body})
