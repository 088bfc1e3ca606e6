"""Detects whether a page is a sign-in form or belongs to a signed-in session."""

import re
from typing import NamedTuple

from frostwork import Page

from searchengine.extract.app_shell import RENDERED_META_NAME, count_text_bytes
from searchengine.extract.isolated_scan import needs_isolated_scan
from searchengine.extract.page import parse_refresh_header
from searchengine.extract.scan import run_query
from searchengine.extract.script_urls import find_redirect_targets
from searchengine.urls.actions import is_sign_in, is_sign_out

_SESSION_QUERY = (
    Page()
    .field_all("input_types", "input::attr(type)")
    .field_all("targets", "a::attr(href), form::attr(action)")
    .field_all("scripts", "script::text")
    .field_all("refreshes", "meta[http-equiv]::attr(content)")
    .field_all("labels", ":is(a, button) ::text")
    .field_all("texts", ":not(script, style, a, option)::text")
)
_SIGN_OUT_LABEL = re.compile(
    r"\W*(?:(?:log|sign)[- ]?(?:out|off)\b|(?:安全)?(?:退出|注销|登出)).{0,20}", re.I
)
_CONDITIONAL_CODE = re.compile(r"\b(?:if|function)\b|=>|&&|\|\|")
_SHORT_PAGE_BYTES = 1500


class SessionSignals(NamedTuple):
    # Whether the page has a password field, or redirects to a sign-in URL.
    requests_password: bool = False
    has_sign_out_link: bool = False
    is_short: bool = False
    is_rendered: bool = False

    @property
    def is_sign_in_page(self) -> bool:
        """Return whether the page requests a password and has no sign-out link.

        A signed-in user's page may request one too, for example to change it.
        """
        return self.requests_password and not self.has_sign_out_link


def extract_session_signals(body: bytes, encoding: str) -> SessionSignals | None:
    """Return the session signals in `body`, or None if it is too large to be a sign-in form."""
    if needs_isolated_scan(body):
        return None
    fields = run_query(_SESSION_QUERY, body, encoding)
    scripts = [script for script in fields.value("scripts") if not _CONDITIONAL_CODE.search(script)]
    redirects = [
        *find_redirect_targets(scripts),
        *filter(None, map(parse_refresh_header, fields.value("refreshes"))),
    ]
    redirects_to_sign_in = len(body) < _SHORT_PAGE_BYTES and any(map(is_sign_in, redirects))
    return SessionSignals(
        requests_password=redirects_to_sign_in
        or "password" in map(str.lower, fields.value("input_types")),
        has_sign_out_link=any(
            map(_SIGN_OUT_LABEL.fullmatch, map(str.strip, fields.value("labels")))
        )
        or any(is_sign_out(href[-60:]) for href in fields.value("targets") if href[:1] != "#"),
        is_short=count_text_bytes("".join(fields.value("texts"))) < _SHORT_PAGE_BYTES,
        is_rendered=RENDERED_META_NAME.encode() in body,
    )
