"""Explain why a URL is, or is not, in the corpus.

The functions that describe one aspect of a URL return a sentence for the summary, and also record
what they find in the `Explanation` that they are given.
"""

import re
import time
from contextlib import nullcontext
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path

import orjson

from searchengine.extract.action_controls import exclude_action_links
from searchengine.extract.isolated_scan import parse_stored_page
from searchengine.extract.page import ParseOptions
from searchengine.fetch.robots import ROBOTS_KEYS
from searchengine.frontier.contract import (
    EVICTED,
    Entry,
    FrontierView,
    Queue,
    StoredEntry,
    compute_url_key,
)
from searchengine.frontier.job_config import JobConfig
from searchengine.reasons import Reason
from searchengine.status.corpus import open_corpus
from searchengine.status.formatting import describe_rule, format_count, format_duration
from searchengine.status.hosts import HostStatus, load_host_state, read_host_statuses
from searchengine.status.workers import EXAMPLE_PREFIX, read_overrides, read_workers
from searchengine.store.catalog import PageRow
from searchengine.store.reader import Corpus
from searchengine.system.clock import format_iso_time
from searchengine.urls.normalization import append_hash_route, get_host, get_origin
from searchengine.urls.traps import remove_parameters
from searchengine.urls.user_input import parse_url_candidates

# For these rules, the recorded example is the page that contained the links, not a rejected URL.
SOURCE_EXAMPLE_RULES = ("invalid", "links_per_page", "urls_per_listing")
_MAX_CHAIN_LENGTH = 1000
_MAX_REDIRECTS = 20
_SEARCH_TIMEOUT_SECONDS = 2
_NON_HTTP_SCHEME = re.compile(r"(?:mailto|tel|sms|javascript|data|about|magnet):(?!\d{1,5}/)", re.I)


@dataclass(kw_only=True)
class Explanation:
    """The state of one URL in the corpus and in the job, as `status URL` reports it."""

    url: str
    summary: str = ""
    # The id of the URL's document. For an alias, `alias_of` is the URL that it was stored under.
    id: int | None = None
    alias_of: str | None = None
    is_removed: bool = False
    queue: str | None = None
    reason: str = ""
    rule: str | None = None
    depth: int | None = None
    failure_count: int = 0
    # In a continuous crawl, when the next visit is or was due, in ISO 8601.
    next_visit: str | None = None
    # The links from a seed to the URL. An incomplete chain lacks its first URLs.
    link_chain: list[str] = field(default_factory=list)
    is_chain_complete: bool = True
    host: HostStatus | None = None
    redirect: Explanation | None = None

    @property
    def redirect_chain(self) -> list[Explanation]:
        return [self, *(self.redirect.redirect_chain if self.redirect else ())]


def explain_url(view: FrontierView | None, data_dir: Path, user_input: str) -> Explanation:
    """Explain the URL in `user_input`, from the job in `view` and the corpus in `data_dir`.

    Input without a scheme matches several URLs. The one with the most known state is returned.
    """
    if _NON_HTTP_SCHEME.match(user_input.strip()):
        explanation = Explanation(url=user_input.strip().partition(":")[0] + ":...")
        explanation.summary = f"A link to it is refused by {_record_rule(explanation, 'scheme')}."
        return explanation
    urls = parse_url_candidates(user_input)
    if view and (host := view.find_host(get_host(urls[0]))):
        urls.sort(
            key=lambda url: get_origin(url) not in load_host_state(host).health.served_origins
        )
    route_urls = [route for url in urls if (route := append_hash_route(url, user_input)) != url]
    with open_corpus(data_dir) or nullcontext() as corpus:
        return max(
            (_build_explanation(view, corpus, url, ()) for url in (*route_urls, *urls)),
            key=lambda item: (bool(item.id), bool(item.queue), item.is_removed, bool(item.rule)),
        )


def _build_explanation(
    view: FrontierView | None, corpus: Corpus | None, url: str, previous_urls: tuple[str, ...]
) -> Explanation:
    """Explain the normalized `url` and its redirect targets. `previous_urls` redirected to it."""
    explanation = Explanation(url=url)
    sentences = [_describe_corpus_state(corpus, explanation)]
    stored = view.find_entry(compute_url_key(url)) if view else None
    if view:
        sentences.append(_describe_job_state(view, corpus, stored, explanation))
    elif not explanation.id:
        sentences.append(
            "There is no job state that could give the reason; a crawl with -s JOBDIR keeps it."
        )
    if stored and stored.due_in_seconds is not None:
        sentences.append(_describe_next_visit(stored.due_in_seconds, explanation))
    explanation.summary = " ".join(filter(None, sentences))
    target = stored.reason.target if stored and not stored.reason.rule else ""
    if target and target not in (*previous_urls, url) and len(previous_urls) < _MAX_REDIRECTS:
        explanation.redirect = _build_explanation(view, corpus, target, (*previous_urls, url))
    return explanation


def _describe_corpus_state(corpus: Corpus | None, explanation: Explanation) -> str:
    page = corpus.get_pages([explanation.url]).get(explanation.url) if corpus else None
    if not corpus or not page:
        return "It is not in the corpus."
    if corpus.get_blocklist().is_hidden(explanation.url):
        return "Its page is hidden, because an edit of searchengine.toml put it out of scope."
    if not page.digest:
        explanation.is_removed = True
        return "It was in the corpus, and was removed when a later visit found no page to store."
    record = corpus.find_records_by_digest([page.digest]).get(page.digest)
    if not record:
        return f"It is an alias of document {page.doc_id}, whose shard is not here."
    explanation.id = record.id
    if record.url == explanation.url:
        return f"It is in the corpus as document {record.id}."
    explanation.alias_of = record.url
    return f"It is in the corpus as an alias of document {record.id}, {record.url}: the same page."


def _describe_job_state(
    view: FrontierView, corpus: Corpus | None, stored: StoredEntry | None, explanation: Explanation
) -> str:
    if host := view.find_host(get_host(explanation.url)):
        [explanation.host] = read_host_statuses(view, [host])
    if not stored:
        if explanation.id:
            return "This job has not visited it."
        return _describe_unseen_url(view, corpus, explanation)
    explanation.queue = stored.queue.name.lower()
    explanation.reason = str(stored.reason)
    explanation.depth = stored.entry.depth
    explanation.failure_count = stored.entry.retry_count
    _trace_link_chain(view, stored.entry, explanation)
    if stored.reason.cause == "trap":
        return (
            f"It was skipped as a trap: the URLs of its pattern, {stored.reason.detail}, brought"
            " nothing new (TRAP_PAGES)."
        )
    if stored.reason.cause == "kept":
        return (
            f"Its stored copy is kept: this visit found {stored.reason.detail}, as did all visits"
            " to its site."
        )
    if stored.queue == Queue.ERROR:
        return f"It is in the error queue: {stored.reason}."
    if stored.queue == Queue.DONE:
        return _describe_done_url(stored.reason, explanation)
    return _describe_pending_url(view, stored, explanation)


def _describe_next_visit(due_in_seconds: float, explanation: Explanation) -> str:
    explanation.next_visit = format_iso_time(time.time() + due_in_seconds)
    if due_in_seconds > 0:
        return f"Its next visit is in {format_duration(due_in_seconds)}."
    return f"Its next visit was due {format_duration(-due_in_seconds)} ago."


def _trace_link_chain(view: FrontierView, entry: Entry, explanation: Explanation) -> None:
    """Follow the parents of `entry` back towards a seed, and record them in `explanation`."""
    urls = {entry.key: entry.url}
    while entry.parent_key and entry.parent_key not in urls and len(urls) < _MAX_CHAIN_LENGTH:
        parent = view.find_entry(entry.parent_key)
        if not parent:
            break
        entry = parent.entry
        urls[entry.key] = entry.url
    explanation.link_chain = list(reversed(urls.values()))
    explanation.is_chain_complete = not entry.parent_key


def _record_rule(explanation: Explanation, rule: str) -> str:
    """Record in `explanation` that `rule` rejected its URL, and return a phrase for the rule."""
    explanation.rule = rule
    return f"the rule {rule}" + (f": {describe_rule(rule)}" if describe_rule(rule) else "")


def _describe_done_url(reason: Reason, explanation: Explanation) -> str:
    rule_text = _record_rule(explanation, reason.rule) if reason.rule else ""
    if reason.target:
        rejection = f", which was refused by {rule_text}" if reason.rule else ""
        return f"It redirects to {reason.target}{rejection}."
    if reason.rule:
        return f"It was refused by {rule_text}" + (f" ({reason.detail})." if reason.detail else ".")
    if reason == EVICTED:
        return "It was evicted when FRONTIER_MAX_WAITING was reached. A new link requeues it."
    if reason.cause == "copy":
        return "It differs from another URL only by a parameter that never changes the page."
    if reason.cause == "dropped":
        return "It was fetched, and a pipeline dropped it."
    if explanation.id:
        return ""
    if reason.cause in ("stored", "alias", "unchanged") and not explanation.is_removed:
        return "The job has stored it, under another DATA_DIR."
    return f"It is done: {explanation.reason}."


def _describe_pending_url(view: FrontierView, stored: StoredEntry, explanation: Explanation) -> str:
    overrides = read_overrides(view)
    if block_reason := overrides.find_block_reason(explanation.url, stored.entry.host):
        return f"It is {explanation.queue}, but will not be fetched ({block_reason})."
    state = f"is {explanation.queue}"
    if explanation.failure_count:
        state += f" after {format_count(explanation.failure_count, 'failure')} ({stored.reason})"
    if not any(worker.is_alive for worker in read_workers(view)):
        if stored.queue == Queue.RUNNING:
            state = "was running when the crawl was killed"
        return f"It {state}, and no crawl is running. Run the crawl again to resume."
    if overrides.paused:
        return f"It {state}, and the crawl is paused."
    host = explanation.host
    if not host:
        return f"It {state}."
    backlog = f"Its host has {format_count(host.waiting_count, 'URL')} waiting"
    if host.has_long_wait:
        backlog += f", and its next request is in {format_duration(host.wait_seconds)}"
    label = "Why it waits" if host.condition == "ok" else f"It is {host.condition}"
    return f"It {state}. {backlog}. {label}: {host.wait_reason}."


def _describe_unseen_url(
    view: FrontierView, corpus: Corpus | None, explanation: Explanation
) -> str:
    """Return why the URL of `explanation` has no entry in the frontier.

    Rejected links are not stored, so this applies the job's rules to the URL again.
    """
    url = explanation.url
    entry = Entry(compute_url_key(url), url, get_host(url), depth=1)
    if not view.filter_unseen([entry.key]):
        return "The job is done with it, and has not kept the reason: see REDIS_FORGET_DONE."
    job_config = JobConfig.load(view) or JobConfig()
    rule = job_config.build_link_rules().check_url(url)
    rule = rule or job_config.build_admission_policy().find_rejection_rule(view, entry)
    if rule:
        return f"A link to it is refused by {_record_rule(explanation, rule)}."
    if sentence := _describe_host_rejection(view, entry, explanation):
        return sentence
    if corpus and (sentence := _describe_rejected_link(view, corpus, job_config, explanation)):
        return sentence
    for key, example_url in view.get_metadata(EXAMPLE_PREFIX).items():
        example_rule = key.removeprefix(EXAMPLE_PREFIX)
        if example_url == url and example_rule not in SOURCE_EXAMPLE_RULES:
            return f"A link to it was refused by {_record_rule(explanation, example_rule)}."
    return (
        "No rule refuses it, but the job has followed no link to it, and none was found in the"
        " stored pages that were searched. The seed command adds it."
    )


def _describe_host_rejection(view: FrontierView, entry: Entry, explanation: Explanation) -> str:
    """Return how a block, robots.txt or the host's state excludes `entry`, or "" if none does."""
    if block_reason := read_overrides(view).find_block_reason(entry.url, entry.host):
        return f"The job has not seen it, and would not fetch it ({block_reason})."
    origin = get_origin(entry.url)
    robots = orjson.loads(view.get_robots_rules(entry.host) or "{}").get(origin)
    if robots and not ROBOTS_KEYS.decode(robots).is_allowed(entry.url):
        return (
            "The job has not seen it, and would refuse it by"
            f" {_record_rule(explanation, 'robots')}."
        )
    host = view.find_host(entry.host)
    if not host:
        return ""
    state = load_host_state(host)
    closure = state.health.closed_origins.get(origin)
    if closure and (host.error_count or origin not in state.health.served_origins):
        return (
            f"The job has not seen it, as it has given up its host ({Reason.decode(closure[0])})."
        )
    stripped_url = remove_parameters(entry.url, state.traps.ignored_parameters)
    if stripped_url != entry.url:
        return f"The job knows it as {stripped_url}: the other parameters never change a page."
    return ""


def _describe_rejected_link(
    view: FrontierView, corpus: Corpus, job_config: JobConfig, explanation: Explanation
) -> str:
    """Search `corpus` for a page whose link to the URL was rejected, and name the page and rule.

    The URL's own site is searched first. Returns "" if no page is found before the timeout.
    """
    deadline = time.monotonic() + _SEARCH_TIMEOUT_SECONDS
    for page in chain(corpus.iter_pages(get_origin(explanation.url) + "/"), corpus.iter_pages()):
        if time.monotonic() > deadline:
            break
        if page.digest and (
            rule := _find_link_rule(view, corpus, job_config, page, explanation.url)
        ):
            return f"The link to it on {page.url} was refused by {_record_rule(explanation, rule)}."
    return ""


def _find_link_rule(
    view: FrontierView, corpus: Corpus, job_config: JobConfig, page: PageRow, url: str
) -> str | None:
    """Return the rule that rejected the link from `page` to `url`, or None if there is none."""
    if url in corpus.links(page.doc_id):
        source = view.find_entry(compute_url_key(page.url))
        return source and job_config.build_link_rules().check_depth(source.entry.depth + 1)
    record = corpus.get_records([page.doc_id]).get(page.doc_id)
    # Parsing is slow, so a page is parsed only if it contains the URL's last path segment.
    segment = url.partition("?")[0].rstrip("/").rpartition("/")[2].partition("%")[0]
    if not record or segment.encode() not in (body := corpus.read_body(record)):
        return None
    parsed = parse_stored_page(body, page.url, page.charset, page.directives, ParseOptions())
    host = view.find_host(get_host(page.url))
    if host and load_host_state(host).login.is_signed_in and not job_config.actions:
        exclude_action_links(parsed, body.decode(errors="replace"), page.url, page.charset)
    if url in parsed.nofollow_links:
        return "nofollow"
    return "action" if url in parsed.action_links else None
