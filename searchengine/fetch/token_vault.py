"""Maps placeholders to the credentials that redirects put in URLs. They are held only in memory.

A response is redacted as soon as it is received, and a request is restored just before it is sent.
So the frontier, the corpus, the archive and the log handle only placeholders.
"""

import html
import re
from collections.abc import Callable
from dataclasses import dataclass
from urllib.parse import quote, unquote

from searchengine.system import clock
from searchengine.system.cache import GenerationalCache, put_bounded
from searchengine.urls.credentials import (
    PLACEHOLDER,
    PLACEHOLDER_PREFIX,
    create_placeholder,
    find_credentials,
    find_placeholders,
)
from searchengine.urls.normalization import WEB_SCHEMES, get_host, resolve_url, strip_credentials

# After this long a token may have expired, so a new one is requested before it is used.
TOKEN_LIFETIME_SECONDS = 60
_CACHE_BYTES = 8 << 20
_ENTRY_BYTES = 2000
# Each response of a host is searched for this many of its latest tokens.
_TOKENS_PER_HOST = 4
# A shorter value can be part of another identifier.
_UNIQUE_LENGTH = 20


@dataclass(frozen=True, slots=True)
class Secret:
    """A parameter's `name` and `value` as they were written, and the value's placeholder."""

    name: str
    value: str
    placeholder: str
    # If false, the value is redacted only where it follows its name.
    is_distinctive: bool

    def redact_occurrences(self, data: bytes, *, exact: bool = False) -> bytes:
        """Return `data` with the value redacted. Unless `exact`, its escaped forms are too."""
        decoded = unquote(self.value)
        spellings = [self.value]
        if not exact:
            escaped = quote(decoded, safe="")
            spellings += [decoded, escaped, quote(self.value, safe=""), html.escape(self.value)]
            spellings += [text.replace("/", "\\/") for text in (self.value, decoded)]
        prefix = "" if self.is_distinctive else f"{self.name}="
        replacement = (prefix + self.placeholder).encode()
        for spelling in dict.fromkeys(spellings):
            needle = (prefix + spelling).encode()
            if self.is_distinctive and len(spelling) >= _UNIQUE_LENGTH:
                data = data.replace(needle, replacement)
            elif needle in data:
                pattern = rb"(?:(?<![\w-])|(?<=%%[0-9a-fA-F]{2}))%s(?![\w-])" % re.escape(needle)
                data = re.sub(pattern, replacement.replace(b"\\", b"\\\\"), data)
        return data


@dataclass(slots=True)
class _Token:
    # None if the issuer did not return a token again.
    secret: Secret | None
    requires_https: bool
    # None from a renewal until the first use, which can be a crawl delay later.
    expires_at: float | None
    # A second request for this URL gets a new token, as the first may have consumed it.
    first_used_for: str = ""


class TokenVault:
    """Stores tokens, and restores each only in requests to the host that it was issued for."""

    def __init__(self, get_time: Callable[[], float] = clock.now) -> None:
        self._get_time = get_time
        # By host and placeholder.
        self._tokens: GenerationalCache[tuple[str, str], _Token] = GenerationalCache(_CACHE_BYTES)
        # For each host, its latest tokens by value, each with the first placeholder that it got.
        self._latest_secrets: GenerationalCache[str, dict[str, Secret]] = GenerationalCache(
            _CACHE_BYTES
        )
        self._is_empty = True

    def register_tokens(self, reference: str, issuer_url: str) -> list[Secret]:
        """Store the credentials in `reference`, a URL that `issuer_url` redirects to."""
        try:
            target_url = strip_credentials(resolve_url(reference, issuer_url))
        except ValueError:
            target_url = ""
        if not target_url.startswith(WEB_SCHEMES):
            target_url = issuer_url
        host = get_host(target_url)
        forwarded = self._get_url_secrets(issuer_url) if host == get_host(issuer_url) else []
        forwarded_placeholders = {secret.value: secret.placeholder for secret in forwarded}
        public_values = {parameter.value for parameter in find_credentials(issuer_url)}
        secrets = []
        for position, name, value, is_distinctive in find_credentials(reference):
            if value in public_values:
                continue  # A seed or a link has it, so the job has recorded it already.
            placeholder = forwarded_placeholders.get(value) or create_placeholder(
                issuer_url, target_url, position
            )
            secrets.append(Secret(name, value, placeholder, is_distinctive))
            if value not in forwarded_placeholders:
                self._add_token(host, secrets[-1], requires_https=target_url.startswith("https:"))
        return secrets

    def _add_token(self, host: str, secret: Secret, *, requires_https: bool) -> None:
        token = _Token(secret, requires_https, self._get_time() + TOKEN_LIFETIME_SECONDS)
        size = _ENTRY_BYTES + 2 * len(secret.value)
        self._tokens.put((host, secret.placeholder), token, size)
        self._is_empty = False
        if secret.is_distinctive:
            latest = self._latest_secrets.get(host, _ENTRY_BYTES) or {}
            put_bounded(latest, secret.value, latest.get(secret.value, secret), _TOKENS_PER_HOST)
            self._latest_secrets.put(host, latest, size)

    def get_secrets(self, url: str) -> list[Secret]:
        """Return the secrets that the response to `url` may repeat."""
        if self._is_empty:
            return []
        latest = self._latest_secrets.get(get_host(url), _ENTRY_BYTES) or {}
        return [*latest.values(), *self._get_url_secrets(url)]

    def _get_url_secrets(self, url: str) -> list[Secret]:
        secrets = (self._get_secret(placeholder, url) for placeholder in find_placeholders(url))
        return [secret for secret in secrets if secret]

    def _get_token(self, placeholder: str, url: str) -> _Token | None:
        return self._tokens.get((get_host(url), placeholder), _ENTRY_BYTES)

    def _get_secret(self, placeholder: str, url: str) -> Secret | None:
        token = self._get_token(placeholder, url)
        if not token or (token.requires_https and not url.startswith("https:")):
            return None
        return token.secret

    def has_token(self, placeholder: str, url: str) -> bool:
        return self._get_token(placeholder, url) is not None

    def needs_renewal(self, placeholder: str, url: str) -> bool:
        token = self._get_token(placeholder, url)
        return (
            token is None
            or token.first_used_for == url
            or (token.expires_at is not None and token.expires_at < self._get_time())
        )

    def mark_renewed(self, placeholder: str, url: str) -> None:
        """Accept the current token for its next use, even if the renewal returned none."""
        token = self._get_token(placeholder, url) or _Token(None, False, None)
        token.expires_at = None
        token.first_used_for = ""
        self._tokens.put((get_host(url), placeholder), token, _ENTRY_BYTES)

    def restore_url(self, url: str) -> str:
        """Return the URL to send for `url`. A parameter whose token is unknown is omitted.

        In the query only a whole value is restored. Otherwise a page could make the crawler pass
        a token to an open redirect.
        """
        if PLACEHOLDER_PREFIX not in url:
            return url
        path, _, query = url.partition("?")
        parameters = []
        for parameter in query.split("&") if query else ():
            name, _, value = parameter.partition("=")
            if not PLACEHOLDER.fullmatch(value):
                parameters.append(parameter)
            elif token := self._use_token(value, url):
                parameters.append(f"{name}={token}")
        path = PLACEHOLDER.sub(lambda match: self._use_token(match[0], url) or match[0], path)
        return resolve_url(f"{path}?{'&'.join(parameters)}" if parameters else path)

    def _use_token(self, placeholder: str, url: str) -> str:
        if token := self._get_token(placeholder, url):
            token.first_used_for = token.first_used_for or url
            token.expires_at = token.expires_at or self._get_time() + TOKEN_LIFETIME_SECONDS
        secret = self._get_secret(placeholder, url)
        return secret.value if secret else ""

    def restore_text(self, text: str, url: str, *, decode: bool) -> str:
        """Restore the tokens in a header or body for `url`, percent-decoded if `decode`."""

        def get_value(match: re.Match[str]) -> str:
            secret = self._get_secret(match[0], url)
            if not secret:
                return match[0]
            return unquote(secret.value) if decode else secret.value

        return PLACEHOLDER.sub(get_value, text) if PLACEHOLDER_PREFIX in text else text
