"""Recognizes action URLs, whose requests have side effects: sign out, delete, buy or vote."""

import re
from typing import NamedTuple
from urllib.parse import parse_qsl

from searchengine.urls.command_words import is_command, split_words
from searchengine.urls.normalization import get_path_and_query

_SIGN_OUT = r"(?:log|sign)[-_]?(?:out|off)|loginout|tuichu|zhuxiao"
_MUTATION = (
    r"delete|del|remove|destroy|trash|unsubscribe|unfollow|upvote|downvote"
    r"|add[-_]?to[-_]?(?:cart|basket|wishlist)|(?:empty|clear)[-_]?cart"
)
_SCRIPT_EXTENSION = r"\.(?:php|aspx?|jsp|do|action|cgi)"
# Words that are verbs only as the value of `action=` and the like.
_PARAMETER_VERB = (
    r"purge|rollback|revert|vote|approve|ban|reset|cancel|markread|exit|quit|(?:un)?watch"
)
# These two run on every new link. Each starts with its separator and is applied to lower-case text,
# which makes a search several times as fast.
_ACTION_PATH = re.compile(
    r"[/:](?:"
    rf"(?:user[-_]?|do[-_]?|member[-_]?|)(?:{_SIGN_OUT})(?:{_SCRIPT_EXTENSION}|\.s?html?|/|/\w+)?$"
    rf"|(?<=/)(?:{_MUTATION})(?:[-_]?(?:post|comment|item|user|account))?"
    rf"(?:{_SCRIPT_EXTENSION}|/|/\d+/?)?$|(?<=/)cart/(?:add|clear|empty)\b"
    r")"
)
_ACTION_QUERY = re.compile(
    r"&(?:"
    rf"(?:a|ac|act|action|cmd|do|job|method|mod|mode|op|r|route|task)=(?:[\w%]+(?:[./]|%2f))?"
    rf"(?:{_SIGN_OUT}|{_MUTATION}|{_PARAMETER_VERB})(?:[-_]?(?:post|comment|item|user|account|thread))?(?:&|$)"
    rf"|(?:{_SIGN_OUT}|{_MUTATION}|remove_item|delete_id)(?:=|&|$)"
    r"|title=[^&]*userlogout|(?:_wpnonce|sesskey|csrf_?token|csrfmiddlewaretoken|_method)="
    r")"
)
# In these path sections, a verb is the title of an article.
_MANUAL_SECTIONS = (
    r"wiki(?!/Special)|docs?|documentation|manual|help|faq|kb|guides?|how-?to|tutorials?|learn"
    r"|ref|reference|commands?|words?|dict|define|man|tree|blob"
)
_MANUAL_PATH = re.compile(rf"/(?:{_MANUAL_SECTIONS})/", re.IGNORECASE)
_ARTICLE_PATH = re.compile(
    rf"/(?:{_MANUAL_SECTIONS}|articles?|blog|news|tags?|category|topics?)/"
    r"(?!(?:[^/]+/)*\d+/[^/]+/?$(?<!\.html))",
    re.IGNORECASE,
)
_OBJECT_CHARACTER = re.compile(r"[\d.]")
_MANUAL_HOST = re.compile(r"https?://(?:docs?|help|developers?|learn|support)\.")
_HTML_SUFFIX = re.compile(r"\.[sx]?html?$", re.IGNORECASE)

_SIGN_IN = re.compile(
    r"(?:[/:=]|/wp-|/(?:user|member)[-_]?)(?:log[-_]?[io]n|sign[-_]?in|denglu|sessions?/new)"
    rf"(?:{_SCRIPT_EXTENSION}|\.s?html?)?/?(?:[?&#]|$)",
    re.IGNORECASE,
)
_SIGN_IN_HOST = re.compile(r"https?://(?:login|signin|passport|sso|cas|auth|accounts?)\.")
# The query parameters whose value selects an operation or a route.
_OPERATION_PARAMETER = re.compile(
    r"a|ac|act|\w*action|cmd|command|do|event|func|function|job|method|mod|mode|op|operation|r"
    r"|route|task"
)
# Values of those parameters that open an editor or a tool, but are not in the general verb lists.
_TOOL_OPERATIONS = frozenset(("admin", "draft", "protect", "recover"))
_TOKEN_PARAMETER = re.compile(
    r"sectok|formhash|sesc|sesskey|form_key|\w*nonce|\w*[cx]srf\w*"
    r"|(?:_|authenticity_|form_?|security_?|\w*verification_?)?token"
)
_ID_PARAMETER = re.compile(r"\w*(?:id|ids|key|pk)")
_OBJECT_ID = re.compile(r"(?:[A-Za-z]{1,5}[-_]?)?\d+|(?=.*\d)[0-9A-Fa-f-]{8,}")
_DATE_PATH = re.compile(r"/(?:19|20)\d\d/[01]?\d(?:/[0-3]?\d)?(?=/)")
_SCRIPT_SUFFIX = re.compile(rf"(?:{_SCRIPT_EXTENSION}|\.(?:ashx|cfm|pl))$", re.IGNORECASE)
_FORMAT_SUFFIX = re.compile(r"\.(?:[sx]?html?|json)$", re.IGNORECASE)


class UrlParts(NamedTuple):
    """The parts of a URL that can name an operation and its object."""

    # The path without a date, whose numbers are not object ids.
    path: str
    # Its segments, without the last one's suffix.
    segments: list[str]
    # The query's parameters, with lower-case names.
    parameters: list[tuple[str, str]]
    is_script: bool

    @property
    def names(self) -> list[str]:
        return [segment for segment in self.segments if not is_object_id(segment)]

    @property
    def has_id_parameter(self) -> bool:
        return any(
            _ID_PARAMETER.fullmatch(name) or (is_object_id(value) and "page" not in name)
            for name, value in self.parameters
        )

    @property
    def has_object_id(self) -> bool:
        return self.has_id_parameter or any(map(is_object_id, self.segments))


def split_url(url: str) -> UrlParts:
    path, _, query = get_path_and_query(url).partition("#")[0].partition("?")
    path = _DATE_PATH.sub("", path)
    stem, script_count = _SCRIPT_SUFFIX.subn("", path)
    segments = [segment for segment in _FORMAT_SUFFIX.sub("", stem).split("/") if segment]
    parameters = [(name.lower(), value) for name, value in parse_qsl(query, True)]
    return UrlParts(path, segments, parameters, bool(script_count))


def is_object_id(text: str) -> bool:
    """Return whether `text` is a number, a prefixed number such as "INV-5", a hash or a UUID."""
    return bool(_OBJECT_ID.fullmatch(text)) and not re.fullmatch(r"v\d", text)


def is_action(path: str, query: str) -> bool:
    """Return whether `path` or `query` unambiguously names an action."""
    if query and _ACTION_QUERY.search("&" + query.lower()):
        return True
    match = _ACTION_PATH.search(path.lower())
    if not match or _ARTICLE_PATH.search(path):
        return False
    # A verb at the end of a deep path of words, with no object id, names a page of a manual.
    is_manual = not query and path.rstrip("/").count("/") > 3 and not _OBJECT_CHARACTER.search(path)
    return not is_manual or bool(re.search(f"{_SIGN_OUT}|cart", match[0]))


def is_article(url: str) -> bool:
    """Return whether `url` has the form of an article, a manual's page or a front page.

    A link to such a URL is harmless even if its text is a verb, as in a manual's index.
    """
    path, _, query = url[url.find("/", 8) :].partition("?")
    return not query and bool(_is_article_path(path) or _MANUAL_HOST.match(url) or path == "/")


def is_sign_in(url: str, source_url: str = "") -> bool:
    """Return whether `url`, which may be relative, is a sign-in page.

    A host name such as `login.example.com` counts only if `source_url` is on an ordinary host.
    """
    is_sign_in_host = (
        source_url and _SIGN_IN_HOST.match(url) and not _SIGN_IN_HOST.match(source_url)
    )
    return bool(is_sign_in_host or _SIGN_IN.search("/" + url))


def is_sign_out(url: str) -> bool:
    return bool(re.search(_SIGN_OUT, url, re.IGNORECASE))


def may_change_state(url: str, *, is_signed_in: bool, method: str = "GET") -> bool:
    """Return whether a request for `url`, from a link or a script, could have a side effect.

    An anonymous GET counts only if its URL unambiguously names an action. With credentials or with
    another `method`, a wrong request can destroy data, so an ambiguous URL counts too.
    """
    path, _, query = get_path_and_query(url).partition("?")
    if is_action(path, query):
        return True
    is_post = method == "POST"
    if not (is_signed_in or is_post):
        return False
    parts = split_url(url)
    # Every POST of a site may carry its CSRF token, including those that only read.
    has_token = not is_post and any(
        value and _TOKEN_PARAMETER.fullmatch(name) for name, value in parts.parameters
    )
    # Opening the sign-in form may end the session.
    is_sign_in_form = _SIGN_IN.search(f"{path}?{query}") and (
        query or not _ARTICLE_PATH.search(path)
    )
    return (
        bool(has_token or is_sign_in_form)
        or any(_is_command_parameter(name, value) for name, value in parts.parameters)
        or _has_command_segment(parts, is_post=is_post)
    )


def _is_command_parameter(name: str, value: str) -> bool:
    """Return whether the query parameter `name` has the form `action=ban` or `ban=5`."""
    if _OPERATION_PARAMETER.fullmatch(name):
        words = split_words(re.split(r"[./]", value)[-1])
        return value in _TOOL_OPERATIONS or is_command(words, include_nouns=True, any_object=True)
    return is_command(split_words(name)) and (is_object_id(value) or value in ("", "all", "true"))


def _has_command_segment(parts: UrlParts, *, is_post: bool) -> bool:
    is_manual = bool(_MANUAL_PATH.search(parts.path))
    if not parts.segments or (
        is_manual and _HTML_SUFFIX.search(parts.path) and not parts.parameters
    ):
        return False
    if _has_command_beside_id(parts):
        return True
    *parents, name = parts.segments
    words = split_words(name)
    if is_post or parts.is_script:
        # A script such as archive.php or watch.php only lists or shows.
        include_nouns = is_post or len(words) > 1 or words == ["edit"]
        return is_command(words, include_nouns=include_nouns, any_object=True)
    # A name such as "delete-5" contains its own object id.
    if len(words) == 1 and re.search(r"[-_]\d+$", name):
        return is_command(words)
    # In /articles/delete/some-title, the object is named by its slug.
    if parents and not is_manual and is_command(split_words(parents[-1])):
        return True
    return not _is_article_path(parts.path) and (words == ["edit"] or is_command(words))


def _has_command_beside_id(parts: UrlParts) -> bool:
    """Return whether a command precedes or follows an object id, as in /orders/5/cancel."""
    segments = parts.segments
    for index, segment in enumerate(segments):
        is_last = index == len(segments) - 1
        follows_id = index > 0 and is_object_id(segments[index - 1])
        precedes_id = parts.has_id_parameter if is_last else is_object_id(segments[index + 1])
        if not (follows_id or precedes_id):
            continue
        words = split_words(segment)
        # Slugs have hyphens or spaces, as in /news/5/ban-lifted. Identifiers in code have none.
        is_identifier = not (_is_article_path(parts.path) or re.search(r"-|%20", segment))
        any_object = is_identifier or _repeats_collection(words, segments[:index])
        include_nouns = (follows_id and is_last) or words == ["edit"]
        if is_command(words, include_nouns=include_nouns, any_object=any_object):
            return True
    return False


def _is_article_path(path: str) -> bool:
    return bool(_HTML_SUFFIX.search(path) or _ARTICLE_PATH.search(path))


def _repeats_collection(words: list[str], parents: list[str]) -> bool:
    """Return whether `words` name one of `parents`, as in /widgets/5/disable-widget."""
    return len(words) == 2 and any(parent.lower() == words[1] + "s" for parent in parents)
