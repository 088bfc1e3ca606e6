"""A page's machine-readable metadata (title, meta tags and JSON-LD) and its language."""

import re
from collections import deque
from contextlib import suppress
from functools import lru_cache
from html import unescape
from typing import Any

import orjson
from langcodes import Language, tag_is_valid
from turbohtml import Document
from turbohtml.detect import detect_language

from searchengine.extract.dom import CJK_RANGES, normalize_text

_MAX_VALUE_LENGTH = 1000
_MAX_JSON_LD_NODES = 500
_MAX_LIST_ITEMS = 10
# Suffixes of schema.org type names.
_ARTICLE_TYPES = ("Article", "Posting", "Report", "Recipe", "Question", "Episode")
_PAGE_TYPES = ("Page", "VideoObject")
# The JSON-LD keys whose values describe this page. Other keys may describe other pages.
_NESTED_KEYS = ("@graph", "mainEntity", "mainEntityOfPage", "author", "publisher")

# Language detection reads evenly spaced slices of the text.
_SLICE_COUNT = 8
_SLICE_LENGTH = 100
_CJK_RUN = re.compile(f"[{CJK_RANGES}]+")
# A CJK character carries as much information as this many letters.
_CJK_WEIGHT = 4
# In a shorter sample, languages that share an alphabet are confused with each other.
_RELIABLE_SAMPLE_LENGTH = 100
_MIN_SAMPLE_LENGTH = 30
_MIN_CONFIDENCE = 0.9

_JsonLdNode = dict[str, Any]


def normalize_value(value: object) -> str:
    """Return the string `value` as one line of bounded length, or "" for any other type."""
    text = value if isinstance(value, str) else ""
    return normalize_text(text[: 20 * _MAX_VALUE_LENGTH])[:_MAX_VALUE_LENGTH]


class PageMetadata:
    """The title, language, meta tags, `datetime` attributes and JSON-LD that a page declares."""

    def __init__(self, document: Document) -> None:
        self._meta_tags: dict[str, str] = {}
        for tag in document.select("meta[content]"):
            name = tag.attr("name") or tag.attr("property") or tag.attr("itemprop")
            if content := tag.attr("content"):
                self._meta_tags.setdefault((name or tag.attr("http-equiv") or "").lower(), content)
        titles = (normalize_value(title.text) for title in document.select("title:not(svg *)"))
        self.title = next(filter(None, titles), "") or self.get_meta_value("og:title")
        root = document.root
        self.language = (root and (root.attr("lang") or root.attr("xml:lang"))) or ""
        self.datetimes = [
            element.attr("datetime") or ""
            for element in document.select("[datetime]:not(ins, del)")
        ]
        self._json_ld_nodes = _parse_json_ld(document)

    def get_meta_values(self, *names: str) -> list[str]:
        """Return the non-empty contents of the meta tags called `names`, in that order."""
        values = (self._meta_tags[name] for name in names if name in self._meta_tags)
        return [*filter(None, map(normalize_value, values))]

    def get_meta_value(self, *names: str) -> str:
        return next(iter(self.get_meta_values(*names)), "")

    def has_type(self, *types: str) -> bool:
        """Return whether Open Graph or JSON-LD declares one of `types`.

        JSON-LD types match by suffix, so "Article" covers "NewsArticle".
        """
        return self.get_meta_value("og:type").title().startswith(types) or any(
            _has_node_type(node, types) for node in self._json_ld_nodes
        )

    def get_json_ld_values(self, key: str) -> list[str]:
        """Return the values of the property `key` of the article's node, or else of the page's."""
        nodes = (
            node
            for types in (_ARTICLE_TYPES, _PAGE_TYPES)
            for node in self._json_ld_nodes
            if _has_node_type(node, types)
        )
        values = (
            [*filter(None, map(self._resolve_value, _as_list(node.get(key))))] for node in nodes
        )
        return next(filter(None, values), [])

    def _resolve_value(self, value: object) -> str:
        """Return a JSON-LD `value` as text. A node or a reference to one resolves to its name."""
        if isinstance(value, dict):
            targets = [
                node
                for node in self._json_ld_nodes
                if "@id" in value and node.get("@id") == value["@id"]
            ]
            value = next((node["name"] for node in (value, *targets) if node.get("name")), None)
        return unescape(normalize_value(value))


def _as_list(value: object) -> list[Any]:
    return value[:_MAX_LIST_ITEMS] if isinstance(value, list) else [value]


def _has_node_type(node: _JsonLdNode, types: tuple[str, ...]) -> bool:
    return any(
        isinstance(name, str) and name.endswith(types) for name in _as_list(node.get("@type"))
    )


def _parse_json_ld(document: Document) -> list[_JsonLdNode]:
    queue: deque[object] = deque()
    for script in document.select('script[type="application/ld+json" i]'):
        with suppress(ValueError):
            # Many sites leave unescaped line breaks in strings.
            queue.append(orjson.loads(script.text.replace("\n", " ").replace("\r", " ")))
    nodes: list[_JsonLdNode] = []
    while queue and len(nodes) < _MAX_JSON_LD_NODES:
        match queue.popleft():
            case list(items):
                queue += items
            case dict(node):
                nodes.append(node)
                queue += (node[key] for key in _NESTED_KEYS if key in node)
    return nodes


def determine_language(text: str, declared_language: str) -> str:
    """Return the BCP 47 tag of the language of `text`, or an empty string if it is unknown.

    `declared_language` applies unless `text` is clearly in another language. Many sites never
    change their template's `lang="en"`.
    """
    step = max(_SLICE_LENGTH, len(text) // _SLICE_COUNT)
    sample = "".join(text[start : start + _SLICE_LENGTH] for start in range(0, len(text), step))
    cjk_text = "" if sample.isascii() else "".join(_CJK_RUN.findall(sample))
    is_cjk = bool(cjk_text) and (_CJK_WEIGHT + 1) * len(cjk_text) > sum(map(str.isalpha, sample))
    detection = detect_language(cjk_text if is_cjk else sample)
    detected_tag = _normalize_language_tag(detection.language or "")
    declared_tag = _normalize_language_tag(declared_language[:40])
    primary_subtag = declared_tag.partition("-")[0]
    # Japanese can run for a line or two without kana.
    is_short = len(sample) < _RELIABLE_SAMPLE_LENGTH and (not is_cjk or primary_subtag == "ja")
    is_confident = detection.confidence >= _MIN_CONFIDENCE
    if declared_tag and (detected_tag in ("", primary_subtag) or is_short or not is_confident):
        return declared_tag
    is_reliable = is_confident and (len(sample) >= _MIN_SAMPLE_LENGTH or not sample.isascii())
    return detected_tag if is_cjk or is_reliable or not is_short else ""


@lru_cache(1024)
def _normalize_language_tag(tags: str) -> str:
    """Return the standard form of the first of the comma-separated `tags`, or "" if invalid."""
    tag = tags.partition(",")[0].strip()
    if not (tag and tag_is_valid(tag)):
        return ""
    language = Language.get(tag).prefer_macrolanguage()
    return language.to_tag() if language.language else ""
