"""Learn which positions of a page are volatile, so that a refetch need not add a record.

A position outside the main text is volatile once it has changed on several consecutive fetches of
its URL. Every later fetch tests that: if the value repeats, the position is no longer volatile, and
the page is stored with that value. Evidence is also pooled per host, to shorten the learning on
other URLs and to recognize values that repeat by chance. The state holds only hashes and counters.
"""

import time
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass, field
from enum import Enum, auto

import orjson

from searchengine.extract.changes import ContentPosition, Difference, PageContent, hash_text
from searchengine.store.catalog import Catalog, PageRow, VolatilityRow
from searchengine.urls.normalization import get_origin

# Consecutive changes at one URL that make a position volatile there.
MIN_CHANGE_COUNT = 3
# Fetches, each a URL's second consecutive change or later, that make it volatile on the host.
MIN_HOST_CHANGE_COUNT = 20

# A position is random noise, as a render time is, if its values recur more often than they repeat
# on consecutive fetches. One repeat proves nothing there, so it takes this many to store a value.
NOISE_REPEAT_LIMIT = 8
_MIN_NOISE_SCORE = 8
_MAX_NOISE_SCORE = 32
# With fewer distinct values, a recurring value may be a price that alternates.
_MIN_NOISE_VALUE_COUNT = 3

MAX_URL_POSITIONS = 256
MAX_HOST_POSITIONS = 1024
_MAX_RECENT_VALUES = 6
_VALUE_HASH_MASK = 0xFFFFFFFF
# A host's state outlives the removal of a page, so its hashes are too short to identify anything.
_HOST_HASH_MASK = 0xFF
# SQLite's JSON functions may round a timestamp to 15 digits.
_TIMESTAMP_TOLERANCE = 0.0001


class Comparison(Enum):
    """How the content of a fetched page relates to that of the stored version."""

    EQUAL = auto()
    # The content differs only at volatile positions.
    VOLATILE = auto()
    CHANGED = auto()


@dataclass(slots=True)
class _UrlPosition:
    """The history of one page position at one URL. `value_hashes` are distinct, oldest first."""

    context_hash: int
    value_hashes: list[int]
    margins: Sequence[int]
    change_count: int = 0
    repeat_count: int = 0


@dataclass(slots=True)
class _HostPosition:
    """The evidence that a page position is volatile, pooled from all the URLs of a host."""

    change_count: int = 0
    noise_score: int = 0
    last_url_hash: int = -1
    last_value_hash: int = -1

    @property
    def is_noise(self) -> bool:
        return self.noise_score >= _MIN_NOISE_SCORE

    @property
    def repeat_limit(self) -> int:
        """Return the number of consecutive repeats that ends this position's volatility."""
        return NOISE_REPEAT_LIMIT if self.is_noise else 1

    def count_change(self, url_hash: int, value_hash: int) -> None:
        """Count a change, unless it may be the same URL or the same site-wide edit as the last."""
        url_hash &= _HOST_HASH_MASK
        value_hash &= _HOST_HASH_MASK
        if url_hash != self.last_url_hash and value_hash != self.last_value_hash:
            self.change_count = min(self.change_count + 1, MIN_HOST_CHANGE_COUNT)
            self.last_url_hash = url_hash
            self.last_value_hash = value_hash


@dataclass(slots=True)
class _HostVolatility:
    """A host's positions by context hash, with the most recently updated last."""

    positions: dict[int, _HostPosition] = field(default_factory=dict)

    def get_position(self, context_hash: int) -> _HostPosition:
        return self.positions.get(context_hash) or _HostPosition()

    def set_position(self, context_hash: int, position: _HostPosition) -> None:
        self.positions.pop(context_hash, None)
        if position.change_count or position.noise_score:
            self.positions[context_hash] = position
        if len(self.positions) > MAX_HOST_POSITIONS:
            del self.positions[next(iter(self.positions))]


class VolatilityTracker:
    """Classifies the refetches of one commit. `pages` are the current rows of their URLs."""

    def __init__(self, catalogs: Sequence[Catalog], pages: Mapping[str, PageRow]) -> None:
        self._catalogs = catalogs
        self._hosts: dict[str, _HostVolatility] = {}
        self._new_states: dict[str, str] = {}
        # A state that misses a fetch, as after a crash or a rollback, is discarded.
        self._states = {
            row.key: row.state
            for catalog in catalogs
            for row in catalog.read_volatility("url", [*pages])
            if abs(row.updated_at - pages[row.key].checked_at) < _TIMESTAMP_TOLERANCE
        }

    def is_tracking(self, url: str) -> bool:
        return url in self._states

    def observe_fetch(self, page: PageRow, stored_body: bytes, body: bytes) -> Comparison:
        """Update the state of `page.url` with `body`, and compare it with `stored_body`."""
        content = PageContent(body)
        stored = content if body == stored_body else PageContent(stored_body)
        differences = stored.find_differences(content)
        positions = _decode_url_state(self._states.get(page.url, "[]"))
        if positions or differences:
            host = self._load_host(get_origin(page.url))
            _add_positions(positions, differences or {}, stored)
            for position, history in [*positions.items()]:
                value = content.get_value(position)
                if value is None or not _record_value(page.url, value, history, host):
                    del positions[position]
            self._new_states[page.url] = _encode_url_state(positions)
        if not differences:
            return Comparison.CHANGED if differences is None else Comparison.EQUAL

        is_first_refetch = page.checked_at == page.first_seen_at
        is_volatile = all(
            position in positions
            and _is_volatile(positions[position], host, is_first_refetch=is_first_refetch)
            for position in differences
        )
        if not is_volatile or any(
            # A rewritten block may have been main text in only one of the versions.
            content.is_main_content(position)
            or (not position.token_count and stored.is_main_content(position))
            for position in differences
        ):
            return Comparison.CHANGED
        return Comparison.VOLATILE

    def save_state(self, catalog: Catalog, pages: Mapping[str, PageRow]) -> None:
        """Write the updated state to `catalog`. `pages` are the rows just committed."""
        if not self._new_states:
            return
        url_rows = [
            VolatilityRow(url, pages[url].checked_at, state)
            for url, state in self._new_states.items()
        ]
        host_rows = [
            VolatilityRow(origin, time.time(), _encode_host_state(host))
            for origin, host in self._hosts.items()
        ]
        catalog.write_volatility(url_rows, host_rows)

    def _load_host(self, origin: str) -> _HostVolatility:
        if origin not in self._hosts:
            rows = (
                row
                for catalog in self._catalogs
                for row in catalog.read_volatility("host", [origin])
            )
            latest = max(rows, key=lambda row: row.updated_at, default=None)
            self._hosts[origin] = _decode_host_state(latest.state if latest else "[]")
        return self._hosts[origin]


def _hash_value(value: str | None) -> int:
    return hash_text(value or "") & _VALUE_HASH_MASK


def _add_positions(
    positions: dict[ContentPosition, _UrlPosition],
    differences: Mapping[ContentPosition, Difference],
    stored: PageContent,
) -> None:
    """Start a history for each new position in `differences`, from its value in `stored`."""
    for position, (context_hash, margins) in differences.items():
        history = positions.get(position)
        if not history:
            if len(positions) < MAX_URL_POSITIONS:
                value_hashes = [_hash_value(stored.get_value(position))]
                positions[position] = _UrlPosition(context_hash, value_hashes, margins)
            continue
        history.context_hash = context_hash
        common_margins = [*map(min, history.margins, margins)]
        if common_margins != [*history.margins] and history.change_count >= MIN_CHANGE_COUNT - 1:
            # The field changed outside the span that is known to vary.
            del positions[position]
        history.margins = common_margins


def _record_value(url: str, value: str, history: _UrlPosition, host: _HostVolatility) -> bool:
    """Add one fetch's `value` to `history` and `host`. Return whether to keep tracking it."""
    value_hash = _hash_value(value)
    pooled = host.get_position(history.context_hash)
    has_noise_evidence = len(history.value_hashes) >= _MIN_NOISE_VALUE_COUNT
    if value_hash == history.value_hashes[-1]:
        history.repeat_count += 1
        if has_noise_evidence and history.repeat_count == 1:
            pooled.noise_score = max(pooled.noise_score - 1, 0)
        if history.repeat_count >= pooled.repeat_limit:
            history.change_count = 0
            pooled.change_count = 0
    else:
        history.repeat_count = 0
        history.change_count = min(history.change_count + 1, MIN_CHANGE_COUNT)
        if history.change_count > 1:
            pooled.count_change(hash_text(url), value_hash)
        if value_hash in history.value_hashes:
            if has_noise_evidence:
                pooled.noise_score = min(pooled.noise_score + 1, _MAX_NOISE_SCORE)
            history.value_hashes.remove(value_hash)
        history.value_hashes = [*history.value_hashes, value_hash][-_MAX_RECENT_VALUES:]
    host.set_position(history.context_hash, pooled)
    return history.repeat_count < NOISE_REPEAT_LIMIT


def _is_volatile(history: _UrlPosition, host: _HostVolatility, *, is_first_refetch: bool) -> bool:
    """Return whether a value that differs from the stored one may be ignored."""
    pooled = host.get_position(history.context_hash)
    if history.repeat_count >= pooled.repeat_limit:
        return False
    if pooled.is_noise or history.change_count >= MIN_CHANGE_COUNT:
        return True
    # The host's evidence does not apply to a URL whose previous refetch found the value unchanged.
    is_uncontradicted = is_first_refetch or history.change_count > 1
    return is_uncontradicted and pooled.change_count >= MIN_HOST_CHANGE_COUNT


# The order of each dataclass's fields is the storage format.
def _encode_url_state(positions: Mapping[ContentPosition, _UrlPosition]) -> str:
    return orjson.dumps([(tuple(key), astuple(item)) for key, item in positions.items()]).decode()


def _decode_url_state(state: str) -> dict[ContentPosition, _UrlPosition]:
    return {ContentPosition(*key): _UrlPosition(*values) for key, values in orjson.loads(state)}


def _encode_host_state(host: _HostVolatility) -> str:
    return orjson.dumps([(key, astuple(item)) for key, item in host.positions.items()]).decode()


def _decode_host_state(state: str) -> _HostVolatility:
    return _HostVolatility({key: _HostPosition(*values) for key, values in orjson.loads(state)})
