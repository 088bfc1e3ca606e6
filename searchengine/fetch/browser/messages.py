"""The requests that a rendered page makes, and their responses."""

from collections.abc import Iterable
from typing import NamedTuple

CODE_RESOURCE_TYPES = ("Script", "Stylesheet")
_STATIC_SUFFIXES = (".js", ".mjs", ".css")


class BrowserRequest(NamedTuple):
    """A request that a page makes. `resource_type` is a ResourceType of the DevTools protocol."""

    url: str
    method: str
    headers: dict[str, str]
    body: bytes
    resource_type: str

    @property
    def endpoint(self) -> str:
        """The URL without its query."""
        return self.url.partition("?")[0]

    @property
    def is_code(self) -> bool:
        return self.resource_type in CODE_RESOURCE_TYPES

    @property
    def is_static_file(self) -> bool:
        """Whether the request is for a script or stylesheet file, and not a JSONP endpoint."""
        return self.is_code and self.endpoint.endswith(_STATIC_SUFFIXES)

    def get_header(self, name: str) -> str:
        return _join_values(self.headers.items(), name)


class BrowserResponse(NamedTuple):
    """The result of a `BrowserRequest`. `status` is 0 if there was no response.

    `failure` describes a transient error, and `rejection_reason` a permanent one.
    """

    status: int = 0
    headers: tuple[tuple[str, str], ...] = ()
    body: bytes = b""
    failure: str = ""
    rejection_reason: str = ""
    network_seconds: float = 0

    def get_header(self, name: str) -> str:
        return _join_values(self.headers, name)


def _join_values(headers: Iterable[tuple[str, str]], name: str) -> str:
    return ", ".join(value for key, value in headers if key.lower() == name)
