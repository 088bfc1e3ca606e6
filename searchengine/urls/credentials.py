"""Recognizes credentials among a URL's parameters, and defines the placeholders that replace them.

A placeholder is `redacted.ISSUER.INDEX`. ISSUER is the URL that redirected, in base64url, and
INDEX is the position of the parameter. So a placeholder is independent of the secret, stays the
same when the secret rotates, differs between the targets of different URLs, and says where a new
secret can be requested.
"""

import hashlib
import re
from base64 import urlsafe_b64decode, urlsafe_b64encode
from typing import NamedTuple
from urllib.parse import unquote

from searchengine.urls.normalization import WEB_SCHEMES, get_origin, get_path_and_query, resolve_url

PLACEHOLDER_PREFIX = "redacted."
PLACEHOLDER = re.compile(r"redacted\.([\w-]+)\.\d+", re.ASCII)

# An issuer can contain placeholders. This bounds their growth along a redirect chain.
_MAX_ISSUER_LENGTH = 500
_MAX_NESTING = 3
# These patterns match the end of a name, in lower case and without separators.
_SECRET_NAME = re.compile(
    r"(?:(?:access|refresh|id|auth|bearer|private|api|session|security|sso|login)token"
    r"|(?:api|access|secret|auth|private|subscription)key|password|passwd|pwd|secret)$"
)
_TOKEN_NAME = re.compile(
    r"(?:token|jwt|auth|authorization|bearer|credentials?|signature|sig|^sign|hmac|otp|assertion"
    r"|session|sess(?:ion)?(?:id|key)|authcode|verifier|saml(?:response|art)|^tk|^pass)$"
)
_AMBIGUOUS_NAME = re.compile(r"(?:key|code|ticket|^sid)$")
_PAGINATION_NAME = re.compile(r"page|paging|pagination|next|continu|cursor")
# A signature covers these, so they are valid only together with it.
_SIGNED_NAME = re.compile(
    r"xamz\w+|xgoog\w+|xoss\w+|expires?|exp|policy|timestamp|ts|nonce|state|sk?[et]"
)
_NAME_SEPARATOR = re.compile(r"[^a-z0-9]")
_WORD_OR_NUMBER = re.compile(r"[A-Z]?[a-z]{1,15}|\d{1,15}")
_SLUG = re.compile(r"(?:[a-zA-Z]{1,15}|\d{1,8})(?:[-_.+ ](?:[a-zA-Z]{1,15}|\d{1,8}))+")
_RANDOM_RUN = re.compile(r"(?=[^\W_]*\d)(?=[^\W_]*[a-zA-Z])[^\W_]{8}")
_JWT = re.compile(r"eyJ[\w-]{8,}\.[\w-]+\.")
_PATH_PARAMETER = re.compile(r";([^;/=]+)=([^;/]+)")
_QUERY_PARAMETER = re.compile(r"(?:^|&)([^&=]*)=([^&]+)")


class UrlParameter(NamedTuple):
    """A URL parameter as it is written. `position` counts all of the URL's parameters."""

    position: int
    name: str
    value: str
    # Whether every occurrence of the value in a page can be treated as the credential.
    is_distinctive: bool = False


def find_credentials(url: str, nesting: int = 0) -> list[UrlParameter]:
    """Return the parameters in the path, query and fragment of `url` that are credentials.

    If there are any, the result includes the parameters that a signature covers.
    """
    before_fragment, _, fragment = url.partition("#")
    path, _, query = before_fragment.partition("?")
    pairs = _PATH_PARAMETER.findall(path)
    for part in (query, *fragment.split("?")):
        pairs += _QUERY_PARAMETER.findall(part)
    parameters = [
        UrlParameter(position, name, value)
        for position, (name, value) in enumerate(pairs)
        if not PLACEHOLDER.fullmatch(value)
    ]
    credentials = {parameter for parameter in parameters if _is_credential(parameter, nesting)}
    if not credentials:
        return []
    return [
        parameter._replace(is_distinctive=parameter in credentials and _is_distinctive(parameter))
        for parameter in parameters
        if parameter in credentials or _SIGNED_NAME.fullmatch(_normalize_name(parameter.name))
    ]


def _normalize_name(name: str) -> str:
    return _NAME_SEPARATOR.sub("", unquote(name).lower())


def _is_credential(parameter: UrlParameter, nesting: int) -> bool:
    # The more ambiguous the name, the more random the value must look.
    name = _normalize_name(parameter.name)
    value = unquote(parameter.value)
    if _SECRET_NAME.search(name) or _JWT.match(value):
        return True
    if "=" in value and nesting < _MAX_NESTING and find_credentials(value, nesting + 1):
        return True  # A nested URL, as in `?next=`.
    if _PAGINATION_NAME.search(name):
        return False
    if _TOKEN_NAME.search(name):
        return _is_opaque(value) and (name.endswith("token") or not _SLUG.fullmatch(value))
    return bool(_AMBIGUOUS_NAME.search(name) and len(value) >= 20 and _RANDOM_RUN.search(value))


def _is_opaque(value: str) -> bool:
    return len(value) >= 8 and not _WORD_OR_NUMBER.fullmatch(value)


def _is_distinctive(credential: UrlParameter) -> bool:
    value = unquote(credential.value)
    has_secret_name = bool(_SECRET_NAME.search(_normalize_name(credential.name)))
    return _is_opaque(value) and (has_secret_name or not _SLUG.fullmatch(value))


def create_placeholder(issuer_url: str, target_url: str, position: int) -> str:
    """Return the placeholder for the parameter at `position` in a redirect to `target_url`."""
    is_same_origin = get_origin(issuer_url) == get_origin(target_url)
    issuer = get_path_and_query(issuer_url) if is_same_origin else issuer_url
    if len(issuer) > _MAX_ISSUER_LENGTH:
        issuer = "#" + hashlib.sha256(issuer.encode()).hexdigest()[:16]
    encoded_issuer = urlsafe_b64encode(issuer.encode()).decode().rstrip("=")
    return f"{PLACEHOLDER_PREFIX}{encoded_issuer}.{position}"


def find_placeholders(url: str) -> list[str]:
    """Return the placeholders in the path of `url`, and those that are a whole query value."""
    path, _, query = url.partition("?")
    values = (parameter.partition("=")[2] for parameter in query.split("&"))
    in_path = [match[0] for match in PLACEHOLDER.finditer(path)]
    return in_path + [value for value in values if PLACEHOLDER.fullmatch(value)]


def decode_issuer_url(placeholder: str, target_url: str) -> str | None:
    """Return the issuer of `placeholder` in `target_url`, or None if it is not an HTTP(S) URL."""
    try:
        issuer = urlsafe_b64decode(placeholder.split(".")[1] + "==").decode()
        url = resolve_url(get_origin(target_url) + issuer if issuer.startswith("/") else issuer)
    except ValueError:
        return None
    return url if url.startswith(WEB_SCHEMES) else None
