"""Converts between the values of `contract.py` and the JSON that the Lua script exchanges."""

from binascii import a2b_base64, b2a_base64
from collections.abc import Iterator, Sequence
from typing import Any

from searchengine.frontier.contract import (
    ChangeBatch,
    Entry,
    HostLease,
    LeaseRequest,
    LeaseResponse,
    Queue,
    StoredEntry,
    Transition,
)
from searchengine.reasons import Reason
from searchengine.system.key_map import KeyMap

# The most items of one kind in a run of the script, during which Redis serves no other client.
CHUNK_SIZE = 2000
# This is lower, because releasing a host may requeue dozens of URLs.
_HOST_CHUNK_SIZE = 250
# The names by which the Lua script reads the fields.
LEASE_REQUEST_KEYS = KeyMap(
    LeaseRequest,
    refills="refills",
    host_names="host_names",
    max_hosts="max_hosts",
    horizon_seconds="horizon_seconds",
    by_rank="by_rank",
    entries_per_host="entries_per_host",
    requeue_due_revisits="requeue_due_revisits",
)


def iter_chunks[T](items: Sequence[T], size: int = CHUNK_SIZE) -> Iterator[Sequence[T]]:
    return (items[start : start + size] for start in range(0, len(items), size))


def encode_key(key: int) -> str:
    return b2a_base64(key.to_bytes(8, "little", signed=True))[:11].decode()


def _decode_key(text: str) -> int:
    return int.from_bytes(a2b_base64(text + "="), "little", signed=True)


def encode_bloom_hashes(keys: Sequence[int]) -> list[str]:
    """Return the three Bloom hashes of each of `keys` as one hex string.

    The script parses a string only if it needs the hashes, whereas numbers would always be parsed.
    """
    if not keys:
        return []
    # Imported here so that read-only commands do not have to load numpy.
    from searchengine.frontier.redis.bloom_hashes import hash_keys

    return hash_keys(keys).astype(">u8").tobytes().hex(" ", 3 * 8).split()


def _encode_additions(entries: Sequence[Entry]) -> list[tuple[object, ...]]:
    all_hashes = encode_bloom_hashes([entry.key for entry in entries])
    return [
        (
            hashes,
            encode_key(entry.key),
            entry.host,
            entry.url.startswith("https"),
            entry.url.partition("://")[2][len(entry.host) :],
            entry.depth,
            entry.rank,
            encode_key(entry.parent_key),
            entry.extra,
        )
        for hashes, entry in zip(all_hashes, entries, strict=True)
    ]


def _encode_transitions(transitions: list[Transition]) -> list[tuple[object, ...]]:
    latest = {transition.key: transition for transition in transitions}
    return [
        (
            hashes,
            encode_key(transition.key),
            transition.queue,
            transition.reason.encode(),
            transition.retry_count,
            transition.rank_penalty,
            transition.next_visit or False,
        )
        for hashes, transition in zip(
            encode_bloom_hashes(list(latest)), latest.values(), strict=True
        )
    ]


def encode_changes(changes: ChangeBatch) -> list[dict[str, Any]]:
    """Return `changes` as chunks, each for one run of the script. A small batch is one chunk.

    A crash between chunks loses nothing: a host is in the scope before its URLs are added, and a
    page's links are added before the page is finished.
    """
    divisible: dict[str, Sequence[Any]] = {
        "keyed_counters": list(changes.keyed_counters.items()),
        "additions": _encode_additions(changes.additions),
        "expedited_keys": list(map(encode_key, changes.expedited_keys)),
        "rank_boosts": [(encode_key(key), amount) for key, amount in changes.rank_boosts.items()],
    }
    completions: dict[str, Sequence[Any]] = {
        "transitions": _encode_transitions(changes.transitions),
        "requeues": _encode_additions(changes.requeues),
    }
    chunks: list[dict[str, Any]] = [completions | divisible]
    if any(len(items) > CHUNK_SIZE for items in divisible.values()):
        chunks = [{name: part} for name, items in divisible.items() for part in iter_chunks(items)]
        chunks.append(completions)
    first_updates, *other_updates = list(iter_chunks(changes.host_updates, _HOST_CHUNK_SIZE)) or [
        ()
    ]
    chunks[-1]["host_updates"] = first_updates
    chunks += [{"host_updates": updates} for updates in other_updates]
    chunks[-1] |= {"max_waiting": changes.max_waiting, "counters": changes.counters}
    return chunks


def decode_entry(fields: list[Any]) -> Entry:
    key, url, host, depth, rank, parent_key, extra, retry_count, history = fields
    return Entry(
        _decode_key(key), url, host, depth, float(rank), _decode_key(parent_key), extra,
        retry_count, history,
    )  # fmt: skip


def decode_stored_entry(fields: list[Any]) -> StoredEntry:
    entry, queue, reason, *due_in_seconds = fields
    return StoredEntry(decode_entry(entry), Queue(queue), Reason.decode(reason), *due_in_seconds)


def decode_lease_response(fields: dict[str, Any]) -> LeaseResponse:
    return LeaseResponse(
        hosts=[HostLease(*lease) for lease in fields["hosts"]],
        entries=list(map(decode_entry, fields["entries"])),
        unfinished_count=fields["unfinished_count"],
        seed_batch_count=fields["seed_batch_count"],
        is_contended=fields["is_contended"],
        hosts_to_release=list(fields["hosts_to_release"]),
    )
