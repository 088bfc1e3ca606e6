"""Parses the URLs and host names that users enter in seeds, commands, forms and queries."""

import re

from searchengine.errors import InvalidInputError
from searchengine.urls.normalization import (
    WEB_SCHEMES,
    get_host,
    has_public_suffix,
    resolve_absolute_url,
)

MAX_INPUT_LENGTH = 65_536

SCHEME_PREFIX = re.compile(r"[a-z][a-z0-9+.-]*://", re.IGNORECASE)
_HOST = re.compile(
    r"(?P<host>\[[0-9a-f:.]+\]|localhost|(?:\d{1,3}\.){3}\d{1,3}|(?:[\w-]+[.。])+[^\W\d][\w-]*\.?"
    r"|[\w-]+(?=:\d))(?P<port>:\d+)?(?:[/?#].*)?",
    re.IGNORECASE,
)
_NORMALIZED_HOST = re.compile(r"(?:[a-z0-9][a-z0-9-]*\.)+[a-z]{2,}")
_SINGLE_LABEL_HOST = re.compile(r"[^\W\d][\w-]*(?:[/?#].*)?")
_PRIVATE_HOST = re.compile(
    r"[\d.]+|\[.*|(?:.*\.)?(?:localhost|test|example|invalid|local|internal|lan|corp|home)"
)
# A user name, a colon and everything up to the URL's last @, as a password may hold any character.
_USERINFO = re.compile(
    r"(?:(?<=(?P<scheme>://))|(?<![^\s,;|\"，]))(?P<user>[^\s/:,;|\"，\[]*+):"
    r"(?(scheme)|(?!//))"
    r"(?P<password>(?:(?!://)[^\t\n]){0,256})@(?P<host>[^\s/?#,@]*)"
)
_PORT = re.compile(r"\d+[/?#,;|\"，\s]")
# Everything between a scheme and an @, or everything after another colon unless it is a port.
_POSSIBLE_PASSWORD = re.compile(r"(?<=://).*@|(?<=\w:)(?!//)(?:.*@.*|(?!\d+(?:[/?#]|$))[^\]]*$)")


def parse_user_url(text: str, *, allow_single_label: bool = False) -> str:
    """Return the URL or host name `text` as a normalized URL. Raise ValueError if it is invalid.

    The default scheme is http. With `allow_single_label`, a word without a dot is a host name too.
    """
    if "xn--" not in text and _NORMALIZED_HOST.fullmatch(text):
        return f"http://{text}/"
    if not text:
        raise ValueError("the URL or host name is missing")
    if "\ufffd" in text or "\x00" in text:
        raise ValueError("this is not UTF-8 text; save the file as UTF-8")
    text = strip_userinfo(text)
    if not (looks_like_url(text) or (allow_single_label and _SINGLE_LABEL_HOST.fullmatch(text))):
        raise ValueError(f"{quote_redacted(text)} is not a URL or a host name")
    url = resolve_absolute_url(text if SCHEME_PREFIX.match(text) else f"http://{text}")
    if not url:
        raise ValueError(f"{quote_redacted(text)} is not a valid URL")
    if not url.startswith(WEB_SCHEMES):
        raise ValueError(f"{quote_redacted(text)} is not an http or https URL")
    return url


def parse_url_candidates(text: str, *, allow_single_label: bool = False) -> list[str]:
    """Return the normalized URL for `text`, or its https and http forms if it has no scheme.

    Raise InvalidInputError if `text` is invalid.
    """
    text = text.strip()
    if len(text) > MAX_INPUT_LENGTH:
        raise InvalidInputError(f"the URL is longer than {MAX_INPUT_LENGTH:,} characters")
    try:
        url = parse_user_url(
            text.encode(errors="replace").decode(), allow_single_label=allow_single_label
        )
        return [url] if SCHEME_PREFIX.match(text) else [parse_user_url("https://" + text), url]
    except ValueError as error:
        raise InvalidInputError(str(error)) from None


def parse_user_host(text: str) -> str:
    """Return the normalized host of `text`: a URL, or a name that may be an IDN or have a port."""
    return get_host(parse_url_candidates(text, allow_single_label=True)[0])


def looks_like_url(text: str) -> bool:
    return bool(SCHEME_PREFIX.match(text) or _HOST.fullmatch(text))


def has_plausible_host(text: str) -> bool:
    """Return whether `text` starts with a host that has a port or a public or private suffix.

    File names such as `seeds.txt` have the syntax of a host name, but fail this check.
    """
    match = _HOST.fullmatch(text)
    if not match:
        return False
    host = match["host"].lower().rstrip(".")
    return bool(match["port"] or _PRIVATE_HOST.fullmatch(host) or has_public_suffix(host))


def strip_userinfo(text: str) -> str:
    """Remove the user names and passwords from all URLs in `text`.

    This must precede parsing, which would mistake part of a password with `/` or `,` for a port, a
    path or the next URL. Raise ValueError if both readings are plausible.
    """

    def replace_userinfo(match: re.Match[str]) -> str:
        if not _PORT.match(match["password"]):
            return match["host"] if match["scheme"] else match[0]
        if has_plausible_host(match["user"]) or not has_plausible_host(match["host"]):
            return match[0]
        raise ValueError(
            f"the @ before {quote_redacted(match['host'])} may end a password or be part of a path;"
            " omit the password, or write the @ as %40"
        )

    return _USERINFO.sub(replace_userinfo, text) if "@" in text else text


def quote_redacted(text: str) -> str:
    """Return `text` quoted and shortened for a message, without anything that may be a password."""
    return repr(_POSSIBLE_PASSWORD.sub("", text[:1000])[:100])
