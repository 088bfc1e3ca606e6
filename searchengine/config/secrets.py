"""HTTP Basic credentials, and the checks that keep passwords out of logs and job state."""

import logging
import re
from base64 import b64encode
from typing import TYPE_CHECKING, NamedTuple, Self

from searchengine.errors import InvalidInputError
from searchengine.urls.normalization import get_host, get_port
from searchengine.urls.user_input import SCHEME_PREFIX, parse_url_candidates

if TYPE_CHECKING:
    from scrapy import Request, Spider

# An entry of a pretty-printed dictionary whose key names a secret, up to the next entry.
_SECRET_ENTRY = re.compile(
    r"^([{ ]'\w*(?:PASS|PASSWORD|SECRET_ACCESS_KEY|TOKEN|_HEADERS)': ).*?(?=,\n '|}\Z)", re.M | re.S
)
_PASSWORD_FIELD = re.compile(
    rb'(?:^|[&"_.\[]|%5B)(?:pw|pwd|pass|passwd|\w*password\w*)(?:%5D|\])?(?:=|")', re.I
)
_URL_USERINFO = re.compile(r"(?<=://)\S*@")
_PORT = re.compile(r":\d+(?:/|$)")


def _mask_settings(record: logging.LogRecord) -> bool:
    if isinstance(record.args, dict) and isinstance(text := record.args.get("settings"), str):
        record.args = {"settings": _URL_USERINFO.sub("", _SECRET_ENTRY.sub(r"\1'...'", text))}
    return True


def mask_logged_settings() -> None:
    """Redact secrets from the list of overridden settings that Scrapy logs at start-up."""
    logging.getLogger("scrapy.crawler").addFilter(_mask_settings)


def parse_host_and_port(text: str, *, setting_name: str) -> tuple[str, int | None]:
    """Return the normalized host of `text`, and its port if it has a port or a scheme.

    Raises `InvalidInputError`, naming `setting_name`, if `text` is neither a host nor a URL.
    """
    text = text.strip()
    try:
        url = parse_url_candidates(text, allow_single_label=True)[0]
    except InvalidInputError as error:
        raise InvalidInputError(f"{setting_name}: {error}") from None
    has_port = SCHEME_PREFIX.match(text) or _PORT.search(text)
    return get_host(url), get_port(url) if has_port else None


class BasicAuth(NamedTuple):
    """An `Authorization` header for `domain` and its subdomains, on `port`.

    An empty `domain` matches every host, and a `port` of None every port.
    """

    header: bytes
    domain: str = ""
    port: int | None = None

    @classmethod
    def from_credentials(cls, user: object, password: object, domain: object) -> Self:
        # Credentials are encoded as UTF-8, as browsers do (RFC 7617, 2.1).
        header = b"Basic " + b64encode(b":".join(map(_encode_credential, (user, password))))
        if not domain:
            return cls(header)
        return cls(
            header, *parse_host_and_port(str(domain).lstrip("."), setting_name="HTTPAUTH_DOMAIN")
        )

    def applies_to(self, url: str) -> bool:
        """Return whether the header may be sent to `url`, which is in normal form."""
        is_in_domain = not self.domain or f".{get_host(url)}".endswith(f".{self.domain}")
        return is_in_domain and self.port in (None, get_port(url))


def _encode_credential(value: object) -> bytes:
    if isinstance(value, bytes):
        return value
    return b"" if value is None else str(value).encode(errors="surrogateescape")


def get_basic_auth(spider: Spider) -> BasicAuth | None:
    """Return the HTTP Basic credentials of `spider`, if any. They must name a valid domain."""
    user, password = (getattr(spider, name, "") for name in ("http_user", "http_pass"))
    if user or password:
        if not hasattr(spider, "http_auth_domain"):
            raise InvalidInputError("instead of http_user, set HTTPAUTH_USER, _PASS and _DOMAIN")
        return BasicAuth.from_credentials(user, password, spider.http_auth_domain)
    settings = spider.settings
    user, password = settings["HTTPAUTH_USER"], settings["HTTPAUTH_PASS"]
    if not (user or password):
        return None
    if not settings.getpriority("HTTPAUTH_DOMAIN"):
        raise InvalidInputError(
            "HTTPAUTH_DOMAIN must name the domain that HTTPAUTH_USER signs in to"
        )
    return BasicAuth.from_credentials(user, password, settings["HTTPAUTH_DOMAIN"])


def get_authorization_header(spider: Spider) -> bytes | None:
    auth = get_basic_auth(spider)
    return auth.header if auth else None


def has_password_in_body(request: Request) -> bool:
    return bool(request.body and _PASSWORD_FIELD.search(request.body, 0, 1 << 16))


def has_password_in_query(url: str) -> bool:
    return bool(_PASSWORD_FIELD.search(url.partition("?")[2].encode()))


def has_credentials(request: Request) -> bool:
    return (
        has_password_in_body(request)
        or "Authorization" in request.headers
        or "Proxy-Authorization" in request.headers
        or bool(request.meta.get("http_pass"))
        or "@" in (request.meta.get("proxy") or "")
    )
