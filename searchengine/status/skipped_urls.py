"""Count the URLs that a job skipped on each host, and suggest how to fetch them."""

import shlex
from collections import Counter
from dataclasses import dataclass
from itertools import islice

from searchengine.frontier.contract import FrontierView, Queue
from searchengine.frontier.skipped_urls import read_skipped_counts, read_top_hosts
from searchengine.status.formatting import describe_rule, format_count

_MAX_ERRORS_READ = 50_000
# URLs with these causes have no content, so skipping them loses nothing.
_NO_CONTENT_CAUSES = ("HTTP 404", "HTTP 410", "soft_404", "no text")

# For each rule, what a new job needs in order to fetch the URLs that the rule rejects.
_RULE_FIXES = {
    "depth": "a higher DEPTH_LIMIT",
    "endless_chain": "a higher MAX_LINK_CHAIN",
    "host_budget": "a higher HOST_BUDGET",
    "domain_budget": "a higher DOMAIN_BUDGET",
    "subdomains": "a higher SUBDOMAIN_BUDGET",
    "links_per_page": "a higher MAX_LINKS_PER_PAGE",
    "length": "a higher URLLENGTH_LIMIT",
    "action": "-s ACTION_LINKS_ENABLED=1, which is not safe",
    "shell": "-s RENDER=auto",
    "guess": "a higher SPECULATIVE_ATTEMPTS",
    "robots": "-s ROBOTSTXT_OBEY=0, if the site is yours",
    "noindex": "-s OWN_HOSTS={host}, if the site is yours",
    "nofollow": "-s OWN_HOSTS={host}, if the site is yours",
}
# For each cause of errors, a description and what a retry needs. Either may be empty.
_ERROR_ADVICE = {
    "trap": ("their pattern brought nothing new", "-s TRAP_PAGES=0"),
    "kept": ("the whole site seems to be failing, so their stored copies are kept", ""),
    "challenge": ("the site served a CAPTCHA or block page", "a higher DOWNLOAD_DELAY"),
    "too large": ("", "a higher DOWNLOAD_MAXSIZE"),
    "broken document": ("the file is damaged", "an undamaged copy on the site"),
    "encrypted": ("the file needs a password", "a copy on the site that needs none"),
    "scanned": ("its pages are images", "a copy on the site that has a text layer"),
    "not rendered": ("a browser could not render the page", ""),
    "signed out": ("the site asks to sign in", "valid credentials"),
    "timeout": ("", "a higher DOWNLOAD_TIMEOUT"),
    "private address": ("", "ALLOWED_NETWORKS"),
    "certificate": ("", "SSL_CERT_FILE, or -s DOWNLOAD_VERIFY_CERTIFICATES=0"),
    "crawl-delay": ("", "a higher ROBOTSTXT_MAX_CRAWL_DELAY"),
    "too many redirects": ("", "a higher REDIRECT_MAX_TIMES"),
}


@dataclass(frozen=True)
class SkippedUrls:
    """The URLs of `host` that the rule `cause` rejected or, if `is_error`, that failed with it."""

    host: str
    cause: str
    url_count: int
    is_error: bool
    # If False, the job has more errors than were read, and `url_count` is a lower bound.
    is_exact: bool = True

    @property
    def count_text(self) -> str:
        return ("" if self.is_exact else "at least ") + format_count(self.url_count, "URL")

    @property
    def description(self) -> str:
        return (
            _ERROR_ADVICE.get(self.cause, ("",))[0] if self.is_error else describe_rule(self.cause)
        )

    def describe_fix(self, job_options: str | None) -> str:
        """Return instructions for fetching these URLs.

        `job_options` are the command-line options that select the job, or None if the job is
        deleted when it finishes.
        """
        if not self.is_error:
            setting = _RULE_FIXES.get(self.cause, "them as seeds")
            return "start a new crawl with " + setting.format(host=self.host)
        setting = _ERROR_ADVICE.get(self.cause, ("", ""))[1]
        rerun = "run the crawl again" + (f" with {setting}" if setting else "")
        if job_options is None or self.cause in ("signed out", "challenge"):
            return rerun
        arguments = ["retry", self.host, "--cause", self.cause]
        if self.cause == "blocked":
            arguments = ["unblock", "..."]
        return f"searchengine {shlex.join(arguments)} {job_options}".strip() + f", then {rerun}"


def read_skipped_urls(view: FrontierView, host: str) -> list[SkippedUrls]:
    return _group_skipped_urls(view, [host], host).get(host, [])


def read_most_skipped_urls(view: FrontierView, max_hosts: int) -> list[list[SkippedUrls]]:
    """Return the skipped URLs of the `max_hosts` hosts that have the most, in descending order."""
    groups = [
        [skipped for skipped in group if skipped.cause not in _NO_CONTENT_CAUSES]
        for group in _group_skipped_urls(view, read_top_hosts(view), None).values()
    ]
    groups.sort(key=lambda group: -sum(skipped.url_count for skipped in group))
    return list(filter(None, groups))[:max_hosts]


def _group_skipped_urls(
    view: FrontierView, hosts: list[str], error_host: str | None
) -> dict[str, list[SkippedUrls]]:
    """Group by host the rejections on `hosts` and the errors on `error_host` (None for all)."""
    errors = islice(view.iter_entries(Queue.ERROR, host=error_host), _MAX_ERRORS_READ)
    error_counts = Counter((stored.entry.host, stored.reason.cause) for stored in errors)
    is_exact = error_counts.total() < _MAX_ERRORS_READ
    rows = [
        SkippedUrls(host, cause, count, is_error=True, is_exact=is_exact)
        for (host, cause), count in error_counts.items()
    ]
    for host, counts in read_skipped_counts(view, hosts).items():
        rows += [SkippedUrls(host, rule, count, is_error=False) for rule, count in counts.items()]
    rows_by_host: dict[str, list[SkippedUrls]] = {}
    for row in sorted(rows, key=lambda row: -row.url_count):
        rows_by_host.setdefault(row.host, []).append(row)
    return rows_by_host
