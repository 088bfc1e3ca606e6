"""Defines the searchable fields, and builds their values for a page. Both engines use them."""

import re
from datetime import date
from math import log2
from typing import Any, Literal

from searchengine.extract.directives import get_expiry_time
from searchengine.extract.documents.formats import MEDIA_TYPES
from searchengine.search.analysis.terms import (
    CJK_RUN,
    Dictionary,
    compute_heading_keys,
    compute_word_set_key,
    list_titles,
    load_simplified_forms,
    normalize_text,
    prepare_for_analyzer,
    segment_chinese,
)
from searchengine.search.index.content import Content
from searchengine.search.index.state import IndexedPage
from searchengine.urls.normalization import get_host, get_origin

FieldKind = Literal["number", "weight", "stems", "segmented", "words", "key", "facet"]

# The field names are part of the stored format.
FIELDS: dict[str, FieldKind] = {
    "id": "number",
    # The id of the page's cluster of near duplicates.
    "family": "number",
    # The score multiplier that is derived from PageRank.
    "weight": "weight",
    # All of the page's own text. "title", "headings" and "marked" repeat parts of it for weighting.
    "text": "stems",
    "title": "stems",
    "headings": "stems",
    "anchors": "stems",
    # The description and the highlighted text.
    "marked": "stems",
    # The segmenter's Chinese words.
    "text_words": "segmented",
    "title_words": "segmented",
    # The heading key of each title and heading.
    "names": "key",
    "sites": "key",
    "paths": "key",
    # The word set key of each title and heading.
    "bags": "key",
    # Unstemmed words, for suggestions and spelling correction.
    "spellings": "words",
    # Words that follow a dash, such as command-line options.
    "options": "key",
    "languages": "key",
    "date": "number",
    # The Unix time at which the page leaves the results. Most pages have no value.
    "expires": "number",
    # The number of other URLs that have the same body.
    "aliases": "number",
    "site": "facet",
    "lang": "facet",
    "filetype": "facet",
}
FACETS = [name for name, kind in FIELDS.items() if kind == "facet"]
# A score is multiplied by 1 + PAGERANK_WEIGHT * log2(1 + PageRank). The mean PageRank is 1.
PAGERANK_WEIGHT = 0.04
MAX_PATH_LENGTH = 200
_MAX_URLS = 100
# Highlighted text that occurs in this prefix of the body is not added to "text" again.
_BODY_PREFIX_LENGTH = 50_000
_FILE_TYPES = {media_type: suffix for suffix, media_type in MEDIA_TYPES.items()}
_COMMAND_OPTION = re.compile(r"-(?<![\w-]-)([a-z][a-z0-9]{1,30})")
# A separator that normalized text cannot contain, because it is in upper case.
_LINE_END = " N "
_SCRIPT_SAMPLE_LENGTH = 200
_MIN_TRADITIONAL_FRACTION = 0.05


def get_site(url: str) -> str:
    return get_origin(url).partition("//")[2]


def list_site_names(url: str) -> list[str]:
    """Return the `site:` values that match `url`: its host and port, and each parent domain."""
    host = get_host(url)
    labels = [host] if host.replace(".", "").isdigit() else host.split(".")
    return [get_site(url), *(".".join(labels[n:]) for n in range(len(labels)))]


def get_indexed_path(url: str) -> str:
    return url[len(get_origin(url)) :][:MAX_PATH_LENGTH]


def get_file_type(page: Content) -> str:
    return _FILE_TYPES.get(page.media_type, "html")


def compute_day_key(day: date) -> int:
    """Return the lowest "date" value for `day`. The low 33 bits hold a page's fetch time."""
    return day.toordinal() << 33


def build_fields(entry: IndexedPage, dictionary: Dictionary) -> dict[str, Any]:
    page = Content.from_bytes(entry.content)
    urls = entry.urls[:_MAX_URLS]
    title = normalize_text(page.title)
    body = normalize_text(page.text)
    highlighted = normalize_text("\n".join(filter(None, (page.description, *page.highlighted))))
    body_prefix = body[:_BODY_PREFIX_LENGTH]
    texts = [title, body, *(line for line in highlighted.split("\n") if line not in body_prefix)]
    full_text = " ".join(texts)
    day_key = compute_day_key(date.fromisoformat(page.published)) if page.published else 0
    return {
        "id": entry.id,
        "family": entry.cluster_id,
        # The engine multiplies by log2(2 + weight).
        "weight": 2 ** (1 + PAGERANK_WEIGHT * log2(1 + entry.pagerank)) - 2,
        "text": [*map(prepare_for_analyzer, texts)],
        "title": prepare_for_analyzer(title),
        "headings": _split_field_values(normalize_text("\n".join(page.headings))),
        "anchors": _split_field_values(normalize_text(entry.anchors)),
        "marked": _split_field_values(highlighted),
        "text_words": " ".join(segment_chinese(full_text, dictionary)),
        "title_words": " ".join(segment_chinese(title, dictionary)),
        "names": compute_heading_keys(page.title, page.headings),
        "sites": [*{site for url in urls for site in list_site_names(url)}],
        "paths": [*{*map(get_indexed_path, urls)}],
        "bags": [*{*map(compute_word_set_key, list_titles(page.title, page.headings))} - {""}],
        "spellings": full_text if full_text.isascii() else CJK_RUN.sub(" ", full_text),
        "options": [*{*_COMMAND_OPTION.findall(full_text)}],
        "languages": _list_language_tags(page),
        "date": day_key + max(0, int(page.fetch_time)),
        "expires": _get_expiry_values(page, entry.urls),
        "aliases": len(entry.urls) - 1,
        "site": [*{*map(get_site, urls)}],
        "lang": [page.language.partition("-")[0]] if page.language else [],
        "filetype": get_file_type(page),
    }


def _get_expiry_values(page: Content, urls: list[str]) -> list[int]:
    """Return the time when the last of `urls` expires, or an empty list if one never does."""
    expiry_times = []
    for url in urls:
        expiry_time = get_expiry_time(page.get_url_directives(url))
        if expiry_time is None:
            return []
        expiry_times.append(expiry_time)
    return [max(expiry_times)]


def _split_field_values(normalized: str) -> list[str]:
    """Return one field value for each line of `normalized`, so that no phrase spans two lines."""
    return prepare_for_analyzer(normalized.replace("\n", _LINE_END)).split(_LINE_END)


def _list_language_tags(page: Content) -> list[str]:
    """Return the `lang:` values that match `page`. The script of Chinese text is detected."""
    subtags = page.language.lower().split("-") if page.language else []
    if subtags[:1] != ["zh"]:
        return ["-".join(subtags[:end]) for end in range(1, len(subtags) + 1)]
    runs = CJK_RUN.findall(page.text[: 4 * _SCRIPT_SAMPLE_LENGTH] or page.title)
    sample = "".join(runs)[:_SCRIPT_SAMPLE_LENGTH]
    traditional_count = sum(map(load_simplified_forms().__contains__, map(ord, sample)))
    is_traditional = traditional_count > _MIN_TRADITIONAL_FRACTION * len(sample)
    return ["zh", "zh-hant" if is_traditional else "zh-hans"]
