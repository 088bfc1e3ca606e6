"""Well-known markers of CAPTCHA and block pages.

A marker only lowers the evidence that the crawl's challenge policy requires. Pages without one are
recognized by behavior.
"""

import re
from contextlib import suppress
from itertools import batched

from ahocorasick_rs import AhoCorasick, BytesAhoCorasick, MatchKind

# Messages that challenge pages display, in lower case.
_PHRASES = (
    "are you a robot", "are you human", "not a robot", "you are human", "you are a human",
    "you're human", "not a bot", "unusual traffic", "checking your browser",
    "complete the security check", "you have been blocked", "ip has been blocked",
    "ip address has been blocked", "pardon our interruption", "being rate limited",
    "访问过于频繁", "请求过于频繁", "操作过于频繁", "访问太频繁", "请求太频繁", "访问频率过",
    "安全验证", "人机验证", "完成验证", "访问异常", "异常访问", "异常流量", "访问被拦截",
    "訪問過於頻繁", "請求過於頻繁", "安全驗證", "人機驗證",
    "ロボットではありません", "ロボットではない", "アクセスが集中",
    "로봇이 아닙니다", "자동입력 방지",
    "kein roboter", "ein mensch sind", "pas un robot", "êtes humain", "êtes un humain",
    "no soy un robot", "no eres un robot", "eres humano", "não sou um robô", "non sono un robot",
    "не робот",
)  # fmt: skip
# These also occur in ordinary forms and footers, so they count only in a title or a heading.
_HEADING_PHRASES = (
    "captcha", "just a moment", "attention required", "security check", "human verification",
    "too many requests", "验证码", "驗證碼",
)  # fmt: skip
# Identifiers in the interstitial pages of bot-management services, but not in protected pages.
_MARKUP_MARKERS = (
    b"_cf_chl_opt", b"captcha-delivery.com", b"px-captcha", b"window.gokuprops",
    b"anubis_challenge", b"__jsl_clearance", b"acw_sc__v2",
)  # fmt: skip
# Words in a redirect's target URL that name a CAPTCHA, and words that only suggest one.
PROMINENT_TARGET_MARKER = re.compile(
    r"captcha|antispider|antibot|unhuman|^sorry$|^punish$", re.IGNORECASE
)
TARGET_MARKER = re.compile(r"verif|^challenge$|yanzheng", re.IGNORECASE)
_MAX_SEARCHED_BYTES = 32 << 10
# A leftmost matcher with at most this many patterns uses SIMD instructions. Two such matchers are
# three times as fast as one with all the patterns.
_MAX_SIMD_PATTERNS = 64


def _encode_phrases() -> list[bytes]:
    """Return each phrase in UTF-8, GBK and Big5, lower-cased by `bytes.lower`."""
    encoded = set(_MARKUP_MARKERS)
    for phrase in (*_PHRASES, *_HEADING_PHRASES):
        for charset in ("utf-8", "gbk", "big5"):
            with suppress(UnicodeError):
                encoded.add(phrase.encode(charset).lower())
    return sorted(encoded)


_TEXT_MATCHER = AhoCorasick(_PHRASES)
_HEADING_MATCHER = AhoCorasick([*_PHRASES, *_HEADING_PHRASES])
_BODY_MATCHERS = [
    BytesAhoCorasick(phrases, matchkind=MatchKind.LeftmostFirst)
    for phrases in batched(_encode_phrases(), _MAX_SIMD_PATTERNS, strict=False)
]


def may_have_marker(body: bytes, title: bytes) -> bool:
    """Return whether the undecoded `body` has a marker. If it is large, search only `title`."""
    searched = (body if len(body) <= _MAX_SEARCHED_BYTES else title).lower()
    return any(matcher.find_matches_as_indexes(searched) for matcher in _BODY_MATCHERS)


def has_text_marker(text: str) -> bool:
    return bool(_TEXT_MATCHER.find_matches_as_indexes(text.lower()))


def has_heading_marker(heading: str) -> bool:
    return bool(_HEADING_MATCHER.find_matches_as_indexes(heading.lower()))


def has_markup_marker(body: bytes) -> bool:
    lowered = body.lower()
    return any(marker in lowered for marker in _MARKUP_MARKERS)
