"""List a job's URLs by queue, cause and host."""

from collections.abc import Iterator
from typing import get_args

from searchengine.errors import InvalidInputError
from searchengine.frontier.contract import FrontierView, Queue, StoredEntry
from searchengine.reasons import KNOWN_CAUSES
from searchengine.urls.rules import Rule
from searchengine.urls.user_input import parse_user_host

_RULES = {rule for literal in get_args(Rule) for rule in get_args(literal)}
_QUEUES = {queue.name.lower(): queue for queue in Queue}


def list_urls(view: FrontierView, queue: str, cause: str, host: str) -> Iterator[StoredEntry]:
    """Return the entries of the job `view` that match `queue`, `cause` and `host`.

    Each filter is unparsed user input, and matches everything if empty. `cause` may name a rule.
    """
    if queue and queue.lower() not in _QUEUES:
        raise InvalidInputError(f"there is no queue {queue!r}; the queues are {', '.join(_QUEUES)}")
    host_name = parse_user_host(host) if host else None
    cause = _parse_cause(cause.strip())
    if host_name and not view.find_host(host_name):
        raise InvalidInputError(f"this job has no URL of {host_name}")
    queues = [_QUEUES[queue.lower()]] if queue else list(reversed(Queue))
    stored_cause = "refused" if cause in _RULES else cause or None
    return (
        stored
        for selected_queue in queues
        for stored in view.iter_entries(selected_queue, host=host_name, cause=stored_cause)
        if cause not in _RULES or stored.reason.rule == cause
    )


def _parse_cause(user_input: str) -> str:
    status = user_input.lower().removeprefix("http").strip()
    if status.isdecimal():
        return f"HTTP {status}"
    names = {name.lower(): name for name in ("", *KNOWN_CAUSES, *_RULES)}
    if user_input.lower() not in names:
        raise InvalidInputError(
            f"there is no cause {user_input!r}; give an HTTP status, a rule or one of"
            f" {', '.join(sorted(KNOWN_CAUSES))}"
        )
    return names[user_input.lower()]
