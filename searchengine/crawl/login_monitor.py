"""Detects that a host's login session has ended, and stops crawling that host."""

import logging
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from itertools import islice
from typing import TYPE_CHECKING

from searchengine.config.crawl import Config
from searchengine.crawl.fetch import (
    Aborted,
    Fetch,
    HtmlContent,
    Outcome,
    Redirected,
    Rejected,
    Responded,
    get_header,
)
from searchengine.crawl.seeding import get_seeds
from searchengine.extract.session_signals import SessionSignals, extract_session_signals
from searchengine.fetch.credentials import Credentials
from searchengine.fetch.redirects import PERMANENT_REDIRECT_STATUSES
from searchengine.frontier.job_config import JobConfig
from searchengine.frontier.worker.frontier import FrontierWorker
from searchengine.frontier.worker.leases import Host
from searchengine.reasons import Reason
from searchengine.system.cache import GenerationalCache
from searchengine.system.terminal import sanitize_line
from searchengine.urls.actions import is_sign_in
from searchengine.urls.normalization import get_domain, get_host

if TYPE_CHECKING:
    from scrapy.http import Response

logger = logging.getLogger(__name__)

_PASSWORD_PROMPT = "it asks for a password"
_REFERENCE_PAGE_COUNT = 3
_MAX_PROMPT_STREAK = 10
_ENTRY_BYTES = 1000
_MAX_INSPECTED_SEEDS = 5000


def build_credentials(config: Config, job_config: JobConfig) -> Credentials:
    """Return the credentials in ``config``, and warn if none of them applies to a seed.

    Default headers that are credentials are sent only to the domains of the job and of its first
    seeds.
    """
    default_headers = config.http.credential_headers
    has_host_credentials = bool(config.cookies or config.host_headers)
    all_seeds = get_seeds(job_config, ())[0] if default_headers or has_host_credentials else ()
    seeds = list(islice(all_seeds, _MAX_INSPECTED_SEEDS))
    domains = {get_domain(host) for host in (*map(get_host, seeds), *job_config.domains)}
    credentials = Credentials(config.cookies, config.host_headers, default_headers, domains)
    if has_host_credentials and seeds and not any(map(credentials.has_credentials_for, seeds)):
        setting = "COOKIES_FILE" if config.cookies else "HOST_HEADERS"
        logger.warning("%s has nothing for %s, or any other seed", setting, get_host(seeds[0]))
    return credentials


@dataclass
class _LoginSession:
    # The URLs of recent pages that loaded normally, each with its signals at that time.
    reference_pages: deque[tuple[str, SessionSignals | None]] = field(default_factory=deque)
    # Consecutive responses that were login prompts.
    prompt_streak: int = 0


class LoginMonitor:
    """Checks the login session whenever a response is a *login prompt*, or may be one.

    The prompt may apply to only one page, so a *reference page* that loaded earlier is requested
    again. If that is no longer signed in either, the session has ended.
    """

    def __init__(self, credentials: Credentials, worker: FrontierWorker) -> None:
        self.credentials = credentials
        self._worker = worker
        # While a spider signs in, the crawl sends only the requests that are awaited.
        self.is_signing_in = False
        self._signed_out_hosts: dict[str, None] = {}
        self._sessions = GenerationalCache[str, _LoginSession](16 << 20)

    @property
    def error_message(self) -> str:
        hosts = ", ".join([*self._signed_out_hosts][:5])
        return hosts and f"signed out of {hosts}; to resume, run this again with valid credentials"

    def finish_sign_in(self) -> None:
        self.is_signing_in = False
        self._worker.synchronizer.request_sync()

    def mark_signed_in(self, host: Host) -> None:
        """Mark ``host`` as signed in, and move its cookies, now secrets, out of the job's state."""
        self.credentials.import_anonymous_cookies(host.name, host.state.cookies.jar)
        host.state.cookies.jar = []
        host.state.login.is_signed_in = True
        self._worker.frontier.save_host(host)

    async def check_outcome(
        self, fetch: Fetch, outcome: Outcome, download: Callable[[str], Awaitable[Outcome]]
    ) -> Outcome:
        """Return ``outcome``, or a replacement if it is a login prompt or the session has ended.

        ``download`` fetches a reference page.
        """
        if not (fetch.transfer and fetch.request.method == "GET"):
            return outcome
        lease = fetch.lease
        url = lease.entry.url
        session = self._get_session(lease.host, lease.origin)
        signals = _read_session_signals(outcome)
        earlier_signals = session.reference_pages[-1][1] if session.reference_pages else None
        if is_sign_in(url) and signals and signals.requests_password and not lease.entry.parent_key:
            return outcome
        prompt = _describe_login_prompt(outcome, signals, earlier_signals)
        if isinstance(outcome, Redirected) and outcome.target == lease.host.state.login.sign_in_url:
            prompt = "it redirects to the sign-in page"
        if prompt or _is_suspect(url, outcome, signals, earlier_signals):
            session.prompt_streak += bool(prompt)
            with self._worker.frontier.suspend_host(lease):
                is_alive = await self._check_reference_page(session, fetch.response, download)
            is_prompt_conclusive = prompt and (
                not session.reference_pages or session.prompt_streak >= _MAX_PROMPT_STREAK
            )
            if is_alive is False or (is_alive is None and is_prompt_conclusive):
                return self._end_session(
                    fetch, prompt or "its pages are no longer those of a signed-in user"
                )
            if prompt and not is_alive:
                return Aborted(Reason.from_detail("signed out", prompt))
            if prompt:
                session.prompt_streak = 0
                return Rejected("sign_in") if signals else outcome
        if signals:
            session.prompt_streak = 0
            session.reference_pages.append((url, signals))
            lease.host.state.login.offers_sign_out = (
                signals.has_sign_out_link and not signals.is_rendered
            )
        return outcome

    def _get_session(self, host: Host, origin: str) -> _LoginSession:
        if not (session := self._sessions.get(origin, _ENTRY_BYTES)):
            session = _LoginSession(deque(maxlen=_REFERENCE_PAGE_COUNT))
            if host.state.health.has_check_url(origin):
                offers_sign_out = host.state.login.offers_sign_out
                signals = SessionSignals(has_sign_out_link=True) if offers_sign_out else None
                session.reference_pages.append((host.state.health.check_url, signals))
            self._sessions.put(origin, session, _ENTRY_BYTES)
        return session

    async def _check_reference_page(
        self,
        session: _LoginSession,
        suspect: Response | None,
        download: Callable[[str], Awaitable[Outcome]],
    ) -> bool | None:
        """Download a reference page, and return whether ``session`` is alive, or None if unknown.

        ``suspect`` is the response that caused the check.
        """
        if not session.reference_pages:
            return None
        url, earlier_signals = session.reference_pages[-1]
        session.reference_pages.rotate()
        outcome = await download(url)
        if not isinstance(outcome, Responded):
            return None
        signals = _read_session_signals(outcome)
        summary = _summarize_response(outcome.response)
        is_alike = suspect and suspect.status != 200 and summary == _summarize_response(suspect)
        if (
            is_alike
            or is_sign_in(summary[1], url)
            or _describe_login_prompt(outcome, signals, earlier_signals)
        ):
            return False
        if signals and signals.has_sign_out_link:
            return True
        has_lost_sign_out_link = (
            signals
            and earlier_signals
            and earlier_signals.has_sign_out_link
            and not earlier_signals.is_rendered
        )
        return False if has_lost_sign_out_link else None

    def _end_session(self, fetch: Fetch, detail: str) -> Outcome:
        lease = fetch.lease
        state = lease.host.state
        reason = Reason.from_detail("signed out", detail)
        self._worker.failures.origins.close_origin(lease.host, lease.origin, reason)
        if lease.host.name not in self._signed_out_hosts:
            self._signed_out_hosts[lease.host.name] = None
            message = f"Signed out of {lease.host.name}; stopping it at {lease.entry.url}: {detail}"
            logger.warning("%s", sanitize_line(message))
        if state.checkpoint.redirect_target != lease.entry.url or detail != _PASSWORD_PROMPT:
            return Aborted(reason)
        # This is the sign-in page. The URLs to retry are those that redirected to it.
        state.login.sign_in_url = lease.entry.url
        for url, depth in state.checkpoint.redirected_urls.items():
            self._worker.links.requeue_entry(self._worker.links.make_entry(url, depth))
        return Rejected("sign_in")


def _summarize_response(response: Response) -> tuple[int, str]:
    return response.status, get_header(response, "Location").partition("?")[0]


def _read_session_signals(outcome: Outcome) -> SessionSignals | None:
    response = outcome.response if isinstance(outcome, Responded) else None
    if isinstance(response, HtmlContent) and response.status == 200:
        return extract_session_signals(response.body, response.encoding)
    return None


def _describe_login_prompt(
    outcome: Outcome, signals: SessionSignals | None, earlier_signals: SessionSignals | None
) -> str:
    """Describe how ``outcome`` asks the user to sign in, or return "" if it does not.

    ``earlier_signals`` are those of a reference page, since some sites have a login form on every
    page.
    """
    if signals and signals.is_sign_in_page:
        is_new = not earlier_signals.requests_password if earlier_signals else signals.is_short
        return _PASSWORD_PROMPT if is_new else ""
    match outcome:
        case Redirected(_, target) if is_sign_in(target, outcome.chain.visited_urls[-1]):
            return "it redirects to " + target.partition("?")[0]
        case Responded(response) if response.status == 401:
            return "HTTP 401"
        case Responded(page) if page.status == 403 and isinstance(page, HtmlContent):
            page_signals = extract_session_signals(page.body, page.encoding)
            if page_signals and page_signals.is_sign_in_page:
                return "HTTP 403"
    return ""


def _is_suspect(
    url: str,
    outcome: Outcome,
    signals: SessionSignals | None,
    earlier_signals: SessionSignals | None,
) -> bool:
    match outcome:
        case Redirected(status, target):
            return status not in PERMANENT_REDIRECT_STATUSES and target != url + "/"
        case Responded(response) if response.status == 403:
            return True
    return bool(
        signals
        and earlier_signals
        and earlier_signals.has_sign_out_link
        and not signals.has_sign_out_link
    )
