"""Sends each host its credentials, and rejects links that may change state on a signed-in host."""

from scrapy import Request
from scrapy.http import Response

from searchengine.adapters import EndFetch, SessionComponent
from searchengine.config.secrets import has_password_in_body
from searchengine.crawl.fetch import SUBREQUEST, Fetch, Rejected, get_header
from searchengine.frontier.worker.leases import FetchKind
from searchengine.urls.actions import may_change_state


class CredentialsMiddleware(SessionComponent):
    def process_request(self, request: Request) -> None:
        fetch = Fetch.for_request(request)
        lease = fetch.lease
        monitor = self.session.login_monitor
        if not lease.host.state.login.is_signed_in:
            if not self._is_authenticated(fetch):
                return
            monitor.mark_signed_in(lease.host)
        url = lease.entry.url
        is_link = fetch.kind is FetchKind.PAGE and lease.entry.depth
        if (
            is_link
            and not self.session.job_config.actions
            and may_change_state(url, is_signed_in=True)
        ):
            raise EndFetch(Rejected("action"))
        if fetch.may_carry_credentials:
            cookie_header = get_header(request, "Cookie")
            fetch.credentials = monitor.credentials.build_headers(url, cookie_header)

    def _is_authenticated(self, fetch: Fetch) -> bool:
        """Return whether ``fetch`` has credentials, or is part of a login."""
        request = fetch.request
        monitor = self.session.login_monitor
        if monitor.credentials and monitor.credentials.has_credentials_for(fetch.lease.entry.url):
            return True
        if not fetch.is_custom:
            return bool(request.headers) and "Authorization" in request.headers
        is_login = monitor.is_signing_in or has_password_in_body(request)
        return is_login and SUBREQUEST not in request.meta

    def process_response(self, request: Request, response: Response) -> Response:
        fetch = Fetch.for_request(request)
        if fetch.credentials is not None and (headers := response.headers.getlist("Set-Cookie")):
            credentials = self.session.login_monitor.credentials
            credentials.store_response_cookies(fetch.lease.entry.url, headers)
        return response
