"""Parses and matches robots.txt rules (RFC 9309).

Paths are compared as bytes, decoded as Latin-1, so that a rule in any charset blocks only the path
that it names.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from w3lib.encoding import html_to_unicode, read_bom

from searchengine.system.key_map import KeyMap

MAX_BYTES = 500 * 1024
MAX_AGE_SECONDS = 24 * 3600
MAX_SITEMAPS = 1000

# This accepts the same misspellings as Google's crawler, and a missing colon.
_DIRECTIVE = re.compile(
    rb"^[ \t]*(?:(?P<agent>user[- ]?agent)|(?P<allow>allow)|(?P<delay>crawl[- ]?delay)"
    rb"|(?P<disallow>diss?all?ow|diasllow|disallaw)|(?P<sitemap>site-?map))"
    rb"(?=[ \t]*:|[ \t]+[^\s#]+[ \t]*[#\n])",
    re.IGNORECASE | re.MULTILINE,
)
_VALUE = re.compile(rb"[ \t]*:?([^#\n]*)")
_PRODUCT_TOKEN = re.compile(rb"\*(?!\S)|[\w-]+")
_ESCAPE = re.compile("%([0-9A-Fa-f]{2})")
_RESERVED_CHARACTERS = frozenset(":/?#[]@!$&()*+,;=%")
# In a query, these mean the same whether they are escaped or not (RFC 9309, 2.2.2).
_QUERY_ESCAPE = re.compile("%(3A|2F|3F|5B|5D|40|21|28|29|2C|3B)")


@dataclass(slots=True)
class RobotsRules:
    """The robots.txt `rules` and crawl `delay` that apply to one user agent.

    Each rule is a pattern prefixed with `+` (allow) or `-` (disallow). The longest comes first.
    """

    rules: list[str] = field(default_factory=list)
    delay: float = 0
    fetched_at: float = 0

    def is_allowed(self, url: str) -> bool:
        if not self.rules:
            return True
        path = (
            _normalize_escapes(url[url.index("/", 8) :].partition("#")[0])
            .replace("*", "%2A")
            .replace("$", "%24")
        )
        unescaped = _unescape_query(path) if "%" in path else path
        for rule in self.rules:
            if _matches_rule(rule, path) or (unescaped != path and _matches_rule(rule, unescaped)):
                return rule[0] == "+" or path == "/robots.txt"
        return True


ROBOTS_KEYS = KeyMap(RobotsRules, rules="rules", delay="delay", fetched_at="fetched")


def _normalize_escapes(path: str) -> str:
    def decode_escape(match: re.Match[str]) -> str:
        character = chr(int(match[1], 16))
        return match[0].upper() if character in _RESERVED_CHARACTERS else character

    return _ESCAPE.sub(decode_escape, path) if "%" in path else path


def _unescape_query(path: str) -> str:
    path, separator, query = path.partition("?")
    return path + separator + _QUERY_ESCAPE.sub(lambda match: chr(int(match[1], 16)), query)


def _matches_rule(rule: str, path: str) -> bool:
    is_anchored = rule[-1] == "$"
    if "*" not in rule:
        return path == rule[1:-1] if is_anchored else path.startswith(rule[1:])
    first, *middle, last = (rule[1:-1] if is_anchored else rule[1:]).split("*")
    if not path.startswith(first):
        return False
    offset = len(first)
    for part in middle:
        if (index := path.find(part, offset)) < 0:
            return False
        offset = index + len(part)
    return path.endswith(last, offset) if is_anchored else path.find(last, offset) >= 0


def parse_robots_txt(body: bytes, agent: str) -> tuple[RobotsRules, list[str]]:
    """Return the rules in `body` for the product token `agent`, and the sitemap URLs it lists."""
    if read_bom(body)[0]:
        body = html_to_unicode(None, body)[1].encode()
    body = body.replace(b"\r", b"\n") + b"\n"
    body = body[: body.rfind(b"\n", 0, MAX_BYTES + 1) + 1]
    groups: dict[bytes, list[tuple[str, bytes]]] = {}
    sitemaps = []
    agents: set[bytes] = set()
    in_rules = True
    for name, value in _iter_directives(body):
        if name == "sitemap":
            sitemaps.append(value.decode(errors="replace"))
        elif name == "agent":
            agents = set() if in_rules else agents
            in_rules = False
            token = _PRODUCT_TOKEN.match(value.lower())
            if token and token[0] in (b"*", agent.encode()):
                agents.add(token[0])
                groups.setdefault(token[0], [])
        else:
            # Only a rule ends the list of a group's agents (RFC 9309, 2.2.4).
            in_rules = in_rules or name != "delay"
            for group_agent in agents:
                groups[group_agent].append((name, value))
    directives = groups.get(agent.encode(), groups.get(b"*", []))
    return _build_rules(directives, body), sitemaps[:MAX_SITEMAPS]


def _iter_directives(body: bytes) -> Iterator[tuple[str, bytes]]:
    for line in _DIRECTIVE.finditer(body):
        if line.lastgroup and (value := _VALUE.match(body, line.end())):
            yield line.lastgroup, value[1].strip()


def _build_rules(directives: list[tuple[str, bytes]], body: bytes) -> RobotsRules:
    # A browser sends a path as UTF-8, so a rule in a legacy charset also matches its UTF-8 form.
    charsets = () if body.isascii() else {html_to_unicode(None, body)[0], "gb18030"} - {"utf-8"}
    delay = max((_parse_delay(value) for name, value in directives if name == "delay"), default=0.0)
    rules: set[str] = set()
    for name, value in directives:
        if value and name != "delay":
            spellings = {value, *(_transcode_to_utf8(value, charset) for charset in charsets)}
            rules.update(
                ("+" if name == "allow" else "-") + _normalize_pattern(spelling)
                for spelling in spellings
            )
    return RobotsRules(sorted(rules, key=lambda rule: (-len(rule), rule)), delay)


def _transcode_to_utf8(value: bytes, charset: str) -> bytes:
    try:
        return value.decode(charset).encode()
    except UnicodeError, LookupError:
        return value


def _normalize_pattern(value: bytes) -> str:
    pattern = _unescape_query(_normalize_escapes(value.decode("latin-1")))
    pattern = pattern[:-1].replace("$", "%24") + pattern[-1]
    return pattern if pattern[0] in "/*" else "/" + pattern


def _parse_delay(value: bytes) -> float:
    with suppress(ValueError):
        if float(value) > 0:  # This also excludes NaN.
            return min(float(value), 1e12)
    return 0.0
