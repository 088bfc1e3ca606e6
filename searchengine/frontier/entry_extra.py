"""The typed form of ``Entry.extra``, which says what an entry is besides a URL."""

from dataclasses import dataclass, field
from typing import Any

import orjson

from searchengine.fetch.redirects import REDIRECT_CHAIN_KEYS, RedirectChain
from searchengine.frontier.contract import Entry, compute_url_key
from searchengine.system.key_map import KeyMap
from searchengine.urls.normalization import get_host

# URLs that only scripts name, each with its depth and the key of the page that named it.
type SpeculativeUrls = dict[str, tuple[int, int]]


@dataclass(frozen=True, slots=True)
class ControlExpectation:
    """If a control request returns a page with ``fingerprint``, ``parameter_names`` matter."""

    fingerprint: list[int]
    parameter_names: list[str]


@dataclass(frozen=True, slots=True, kw_only=True)
class PageExtra:
    """A seed, a link or a redirect's target."""

    # The redirects that led here. For a variant of a URL, it has only the exact URL to request.
    chain: RedirectChain | None = None
    # Whether it was requeued after a checkpoint set its cookie.
    is_repeat: bool = False
    # Whether only a script named it.
    is_speculative: bool = False
    # Whether it is a second request for a page, only to read its scripts.
    is_rescan: bool = False
    # Whether it is a ``Batch``, whose URL only selects the host.
    is_batch: bool = False
    # Whether it tests an ignored parameter, as a sampled variant or as the control request.
    is_sample: bool = False
    control: ControlExpectation | None = None
    # True once it is requeued for rendering, and False on the revisits after that.
    must_render: bool | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class SitemapExtra:
    """A sitemap or feed. ``level`` is 1 plus the number of sitemap indexes that led to it."""

    level: int = 1
    # Whether a page named it as its feed.
    is_feed: bool = False
    # Whether the scope applies only to its entries, and not to its own URL.
    is_offsite: bool = False
    chain: RedirectChain | None = None
    # Whether it is requested again for entries that earlier link rules rejected.
    is_repeat: bool = False


@dataclass(frozen=True, slots=True)
class RequestExtra:
    """A request that a spider yielded. ``literal`` is empty if the request is only in memory."""

    literal: str


type EntryExtra = PageExtra | SitemapExtra | RequestExtra

# The extra of an ordinary link. It is stored as an empty string.
PLAIN_PAGE = PageExtra()

_PAGE_KEYS = KeyMap(
    PageExtra,
    is_repeat="again",
    is_speculative="guess",
    is_rescan="rescan",
    is_batch="hint",
    is_sample="sample",
    control="control",
    must_render="render",
    chain="chain",
)
# The other variants, by the stored key that identifies each.
_VARIANT_KEYS: dict[str, KeyMap[Any]] = {
    "request": KeyMap(RequestExtra, literal="request"),
    "listing": KeyMap(
        SitemapExtra,
        level="listing",
        is_feed="feed",
        is_offsite="offsite",
        is_repeat="again",
        chain="chain",
    ),
}
_NESTED_KEYS: dict[str, KeyMap[Any]] = {
    "chain": REDIRECT_CHAIN_KEYS,
    "control": KeyMap(ControlExpectation, fingerprint="fingerprint", parameter_names="names"),
}
_KEY_MAP_BY_TYPE = {
    key_map.record_type: key_map
    for key_map in (_PAGE_KEYS, *_VARIANT_KEYS.values(), *_NESTED_KEYS.values())
}


def encode_extra(extra: EntryExtra) -> str:
    """Return ``extra`` as JSON without its unset fields, or an empty string if it has no others.

    The text must not change between releases: the key of a control request is a hash of it.
    """
    text = orjson.dumps(extra, _encode_fields, orjson.OPT_PASSTHROUGH_DATACLASS).decode()
    return "" if text == "{}" else text


def _encode_fields(record: object) -> dict[str, Any]:
    if isinstance(record, RedirectChain) and not record.visited_urls:
        return {"exact": record.exact_url}
    return {
        key: value
        for key, value in _KEY_MAP_BY_TYPE[type(record)].encode(record).items()
        if value is not None and (value is not False or key == "render")
    }


def decode_extra(text: str) -> EntryExtra:
    """Parse the stored ``text`` of an entry's extra."""
    if not text:
        return PLAIN_PAGE
    stored = orjson.loads(text)
    if "hint" in stored:
        return PageExtra(is_batch=True)
    key_map = next((_VARIANT_KEYS[key] for key in _VARIANT_KEYS if key in stored), _PAGE_KEYS)
    fields = {
        key: _NESTED_KEYS[key].decode(value) if key in _NESTED_KEYS else value
        for key, value in stored.items()
        if key in key_map.keys.values()
    }
    return key_map.decode(fields)


@dataclass(frozen=True, slots=True)
class Batch:
    """Speculative URLs for a host's pool, and the keys of pages whose scripts are to be read."""

    urls: SpeculativeUrls = field(default_factory=dict)
    page_keys: list[int] = field(default_factory=list)

    def make_entry(self, url: str, rank: float, parent_key: int = 0) -> Entry:
        """Return an entry on the host of ``url``. Equal batches of one parent share a key."""
        host = get_host(url)
        extra = orjson.dumps({"hint": {"urls": self.urls, "pages": self.page_keys}}).decode()
        key = compute_url_key(f"{host} {parent_key} {extra}")
        return Entry(key, url, host, 1, rank, parent_key, extra)

    @classmethod
    def from_entry(cls, entry: Entry) -> Batch:
        source = (entry.depth, entry.parent_key)
        match orjson.loads(entry.extra)["hint"]:
            case {"urls": urls, "pages": page_keys}:
                return cls(urls, page_keys)
            # Earlier versions stored a list of URLs, True for the entry's own URL, or "unread".
            case list(urls):
                return cls(dict.fromkeys(urls, source))
            case True:
                return cls({entry.url: source})
            case _:
                return cls(page_keys=[compute_url_key(entry.url)])
