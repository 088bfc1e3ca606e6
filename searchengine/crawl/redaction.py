"""Replaces tokens with placeholders in responses, and restores them in requests."""

import re
from contextlib import suppress

import stringzilla

from searchengine.crawl.fetch import SUBREQUEST, Fetch, Redirected
from searchengine.extract.page import parse_refresh_header
from searchengine.extract.scan import ParserPanicError, scan_page
from searchengine.extract.script_urls import find_redirect_targets
from searchengine.fetch.token_vault import Secret, TokenVault
from searchengine.fetch.transfer import Transfer
from searchengine.urls.credentials import PLACEHOLDER_PREFIX

# These limits keep the cost for each page low. A page that only redirects is small.
_META_SEARCH_BYTES = 64 << 10
_MAX_SCRIPT_PAGE_BYTES = 16 << 10
_META_REFRESH = re.compile(
    rb"""<meta\s[^<>]{0,4000}?http-equiv\s*=\s*["']?refresh[^<>]*+>""", re.IGNORECASE
)
_LOWERCASE_TABLE = bytes(range(256)).lower()
_SCRIPT_REDIRECT = re.compile(rb"location(?:\.\w+)?\s*[=(]")
_TEXT_TYPE = re.compile(r"^$|^text/|html|[/+](?:xml|json)|script", re.IGNORECASE)
_BODY_HEADERS = (b"content-encoding", b"content-length")


def restore_request(transfer: Transfer, vault: TokenVault) -> None:
    """Set the URL, headers and body to send, with tokens in place of their placeholders."""
    url = transfer.url
    transfer.wire_url = vault.restore_url(url)
    if PLACEHOLDER_PREFIX in "\n".join([value for _, value in transfer.headers]):
        transfer.headers = [
            (name, _restore_header(name, value, url, vault)) for name, value in transfer.headers
        ]
    if transfer.request_body and PLACEHOLDER_PREFIX.encode() in transfer.request_body:
        is_form = any(value.endswith("-urlencoded") for _, value in transfer.headers)
        text = transfer.request_body.decode(errors="surrogateescape")
        text = vault.restore_text(text, url, decode=not is_form)
        transfer.request_body = text.encode(errors="surrogateescape")


def _restore_header(name: str, value: str, url: str, vault: TokenVault) -> str:
    if name.lower() == "referer":
        return value
    return vault.restore_text(value, url, decode=name.lower() != "cookie")


def is_redirect_handled_by_spider(fetch: Fetch) -> bool:
    """Return whether a spider asked for the redirect itself, and so gets its real Location."""
    meta = fetch.request.meta
    return fetch.is_custom and bool(meta.get("dont_redirect")) and SUBREQUEST not in meta


def redact_transfer(transfer: Transfer, vault: TokenVault, *, is_signed_in: bool) -> bool:
    """Replace the tokens that an unpacked response issues or repeats with their placeholders.

    Returns whether there was a token to search for. The cookies of a host that ``is_signed_in``
    are not redacted, as they stay in memory.
    """
    issued_secrets = []
    for target in _find_redirect_targets(transfer):
        issued_secrets += vault.register_tokens(target, transfer.url)
    known_secrets = vault.get_secrets(transfer.url)
    if not (issued_secrets or known_secrets):
        return False
    # Longest first, as one value can contain another. The sort is stable.
    secrets = sorted(issued_secrets + known_secrets, key=lambda secret: -len(secret.value))
    headers = []
    for name, value in transfer.response_headers:
        if name.lower() != b"set-cookie":
            value = _redact_secrets(value, secrets)
        elif not is_signed_in:
            value = _redact_secrets(value, known_secrets, exact=True)
        headers.append((name, value))
    transfer.set_response_headers(headers)
    transfer.sent_headers = [
        (name, _redact_text(value, secrets)) for name, value in transfer.sent_headers
    ]
    transfer.request_body = _redact_secrets(transfer.request_body, secrets)
    _redact_response_body(transfer, secrets)
    return True


def _redact_response_body(transfer: Transfer, secrets: list[Secret]) -> None:
    is_text = _TEXT_TYPE.search(transfer.content_type)
    body = _redact_secrets(transfer.response_body, secrets) if is_text else transfer.response_body
    # The body is also empty if the raw body could not be decoded, and so was not searched.
    if body == transfer.response_body and (body or not transfer.raw_body):
        return
    transfer.response_body = transfer.raw_body = body
    transfer.content_codings = ""
    headers = [pair for pair in transfer.response_headers if pair[0].lower() not in _BODY_HEADERS]
    transfer.set_response_headers([*headers, (b"Content-Length", b"%d" % len(body))])


def _redact_text(text: str, secrets: list[Secret]) -> str:
    data = _redact_secrets(text.encode(errors="surrogateescape"), secrets)
    return data.decode(errors="surrogateescape")


def _redact_secrets(data: bytes, secrets: list[Secret], *, exact: bool = False) -> bytes:
    for secret in secrets:
        data = secret.redact_occurrences(data, exact=exact)
    return data


def _find_redirect_targets(transfer: Transfer) -> list[str]:
    """Return the URLs in the Location and Refresh headers, a meta refresh and redirect scripts."""
    targets: list[str | None] = []
    for value in transfer.header_values.get(b"Location", ()):
        targets.append(value.decode(errors="replace").strip())
    for value in transfer.header_values.get(b"Refresh", ()):
        targets.append(parse_refresh_header(value.decode(errors="replace")))
    may_be_html = "html" in (transfer.content_type.lower() or "html")
    if may_be_html and (html := _find_redirect_markup(transfer.response_body)):
        with suppress(ParserPanicError):
            markup = scan_page(html, transfer.url, "utf-8", include_scripts=True)
            targets += [markup.refresh_url, *find_redirect_targets(markup.scripts)]
    return [target for target in targets if target]


def _find_redirect_markup(body: bytes) -> bytes:
    """Return the part of ``body`` that may redirect. For most pages it is empty."""
    # StringZilla finds each pattern's keyword many times as fast as the pattern would.
    is_small = len(body) <= _MAX_SCRIPT_PAGE_BYTES
    if is_small and stringzilla.contains(body, b"location") and _SCRIPT_REDIRECT.search(body):
        return body
    head = stringzilla.translate(memoryview(body)[:_META_SEARCH_BYTES], _LOWERCASE_TABLE)
    tags = []
    offset = 0
    while (keyword_index := stringzilla.find(head, b"refresh", offset)) >= 0:
        tag_start = body.rfind(b"<", offset, keyword_index)
        if tag_start >= 0 and (tag := _META_REFRESH.match(body, tag_start, _META_SEARCH_BYTES)):
            tags.append(tag[0])
        offset = keyword_index + 1
    return b"".join(tags)


def redact_redirect(redirect: Redirected, vault: TokenVault) -> Redirected:
    """Redact a redirect that no response contained, because a script computed its target."""
    chain = redirect.chain
    secrets = vault.register_tokens(chain.exact_url or redirect.target, chain.visited_urls[-1])
    target = _redact_text(redirect.target, secrets)
    exact_url = _redact_text(chain.exact_url, secrets)
    return redirect.replace_target(target, exact_url=exact_url)
