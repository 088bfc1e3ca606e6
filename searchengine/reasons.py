"""The reason that a URL is in its queue, and the classification of download errors."""

from enum import Enum, auto
from typing import Literal, NamedTuple, NewType, cast, get_args

from searchengine.urls.rules import Rule

StoreResult = Literal["stored", "alias", "unchanged", "removed"]
# A cause such as "HTTP 404".
HttpCause = NewType("HttpCause", str)
_DoneCause = Literal[
    "fetched", "dropped", "ignored", "refused", "redirect", "listing", "evicted", "copy",
    "wrong guess",
    # A batch of speculative URLs, which sends no request.
    "hint",
]  # fmt: skip
_ErrorCause = Literal[
    "dns", "connect", "proxy", "tls", "certificate", "private address", "timeout",
    "connection lost", "not HTTP", "broken body", "encoding", "too large", "download",
    "bad request", "bad redirect", "redirect loop", "too many redirects",
    "robots.txt", "crawl-delay", "retry-after", "blocked", "no turn", "trap", "kept",
    "too complex", "unreadable", "request lost", "exception",
    "broken document", "encrypted", "scanned", "no text", "not rendered", "signed out",
    "challenge",
]  # fmt: skip
# Causes are stored, and are the names of the error counters. A newly admitted URL has none.
Cause = Literal[""] | StoreResult | _DoneCause | _ErrorCause | HttpCause

KNOWN_CAUSES: tuple[str, ...] = (
    *get_args(StoreResult),
    *get_args(_DoneCause),
    *get_args(_ErrorCause),
)
# "soon" is an ordinary retry, "last" is a final one after a long delay, and None is no retry.
RetryMode = Literal["soon", "last"] | None

_MAX_DETAIL_LENGTH = 300


def get_http_cause(status: int) -> HttpCause:
    return HttpCause(f"HTTP {status}")


class Reason(NamedTuple):
    """Why a URL is in its queue. Code may depend on any field but `detail`, which is prose."""

    cause: Cause = ""
    detail: str = ""
    # The rule that rejected the URL or, for a redirect, its target.
    rule: Rule | None = None
    target: str = ""

    @classmethod
    def from_detail(cls, cause: Cause, detail: object) -> Reason:
        """Return a reason for `cause`, with an untrusted `detail` reduced to one short line."""
        line = " ".join(str(detail).encode(errors="replace").decode().split())
        return cls(cause, line[:_MAX_DETAIL_LENGTH])

    def encode(self) -> str:
        """Return the stored form, `cause[: detail][TAB rule TAB target]`."""
        text = f"{self.cause}: {self.detail}" if self.detail else self.cause
        return f"{text}\t{self.rule or ''}\t{self.target}" if self.rule or self.target else text

    @classmethod
    def decode(cls, stored: str) -> Reason:
        text, rule, target = [*stored.split("\t"), "", ""][:3]
        cause, _, detail = text.partition(": ")
        return cls(cast("Cause", cause), detail, cast("Rule", rule) or None, target)

    def __str__(self) -> str:
        if self.cause == "refused":
            return f"refused: {self.rule} {self.detail}".strip()
        if self.cause == "listing":
            return f"listing of {self.detail} URLs"
        if self.cause == "redirect" and self.target:
            rejection = f", refused: {self.rule}" if self.rule else ""
            return f"redirect {self.detail} to {self.target}{rejection}"
        return self.encode()


class ErrorKind(Enum):
    """The class of a download error, which determines how it is retried."""

    # No connection was made. The URL is not at fault, so its retry count does not increase.
    UNREACHABLE = auto()
    # The address guard or certificate verification rejected the origin.
    REJECTED = auto()
    # The connection was made, but no response arrived.
    NO_RESPONSE = auto()
    # The response was a temporary error, or was incomplete.
    TRANSIENT = auto()
    # A retry would fail in the same way.
    PERMANENT = auto()


class FetchError(Exception):
    """A failed download. `retry_after_seconds` is the backoff that the server requested."""

    def __init__(
        self, kind: ErrorKind, cause: Cause, detail: str = "", *, retry_after_seconds: float = 0
    ) -> None:
        self.kind = kind
        self.reason = Reason.from_detail(cause, detail)
        self.retry_after_seconds = retry_after_seconds
        super().__init__(str(self.reason))


def check_size(size: int, limit: int) -> None:
    if size > limit:
        raise FetchError(ErrorKind.PERMANENT, "too large", f"over the limit of {limit} bytes")
