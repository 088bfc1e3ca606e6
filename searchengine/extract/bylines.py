"""Finds a page's publication date and author in its metadata and in the lines near its headline."""

import re
from collections.abc import Container, Iterable, Iterator
from itertools import chain, compress, islice

from turbohtml import Element

from searchengine.extract.blocks import TextBlock
from searchengine.extract.dates import (
    YEAR_PATTERN,
    count_days_between,
    find_date,
    find_date_in_path,
)
from searchengine.extract.element_flags import combine_flags
from searchengine.extract.metadata import PageMetadata, normalize_value
from searchengine.extract.template import SiteTemplate
from searchengine.extract.titles import normalize_name
from searchengine.urls.normalization import is_front_page

_DATE_META_NAMES = """article:published_time og:article:published_time datepublished publishdate
    pubdate publish_date publish-date published-date published_time
    og:published_time og:release_date citation_date
    citation_publication_date parsely-pub-date sailthru.date dc.date.issued dcterms.issued
    dcterms.created dc.date date firstpublishedtime bytedance:published_time""".split()  # noqa: SIM905
_AUTHOR_META_NAMES = ("author", "article:author", "citation_author", "parsely-author", "dc.creator")
_AUTHOR_SELECTOR = (
    "[rel~=author], [itemprop~=author] [itemprop=name], [itemprop~=author], a[href*='/author/'],"
    " [class*=author-name], [class*=author_name], [class*=author__name], [class*=authorName],"
    " .author, .byline, .username"
)
_BOILERPLATE_FLAGS = combine_flags("nav footer aside .comment .related .nav .side .popup")
# Search distances in blocks: next to the headline, lead or last block, and below the headline.
_NEAR_DISTANCE = 4
_FAR_DISTANCE = 25
_MAX_DATE_CANDIDATES = 25
_MAX_LINE_LENGTH = 200
_MAX_DATE_LINE_LENGTH = 50
_MAX_NAME_LENGTH = 100
_MAX_NAME_WORDS = 8

_REVISION_DATE = re.compile(
    r"(?:updated|modified|reviewed|edited|revised|更新|修改)\D{0,12}\d", re.I
)
_UNRELATED_DATE = re.compile(r"joined|member since|registered|注册|截止|deadline", re.I)
_PUBLICATION_LINE = re.compile(
    r"^(?:posted|published|(?:last )?updated)|发[布表]|"
    r"^[\d年月日 ./-]+(?:$|T|\d:)|^\w+\.? \w+,? \d{4}\b",
    re.I,
)
_HAN_NAME = "[\u4e00-\u9fff·]{2,4}"
_HAN_NAMES = f"{_HAN_NAME}(?:[ 、,，]{_HAN_NAME}(?![\u4e00-\u9fff:：]))*"
_BYLINE_KEYWORD = re.compile("[bB][yY]|uthor|UTHOR|[作记]者|撰|文 ?[:：|丨｜/／]")
_CHINESE_BYLINE = re.compile(
    r"(?<![工合创写制])(?:作者|撰文|撰稿人?|(?<![\u4e00-\u9fff])文) ?[:：|丨｜/／] ?(.{0,40}?)"
    r"(?= ?(?:$|[|丨｜）)】\]，。；]|\d{4}[-/年.]|(?<= )[^ ]{1,5}[:：]"
    r"|(?:责任|发布|发表|文章|更新|信息|稿件)?"
    r"(?:来源|编辑|时间|日期|责编|出处|浏览|阅读|点击|审核|校对|字号|字体)))"
)
_CHINESE_REPORTER = re.compile(f"记者[ :：]?({_HAN_NAMES})(?:[）)】]| ?(?:报道|电|$))")
_ENGLISH_BYLINE = re.compile(
    r"(?:^|[|•·] ?|\d,? |(?:written|posted|published|story|words) )(?:by|author:):? (.+)", re.I
)
_NAME_PREFIX = re.compile(
    r"^(?:(?:written |post(?:ed)? |published )?by\b:?|authors?:|作者 ?[:：]?|.{0,6}记者) ?", re.I
)
_NAME_END = re.compile(
    r" ?[|•»(（]| [-–—·/] |/(?=[\u4e00-\u9fff])|,? (?:on|in|at|for) "
    r"|,? ?(?:Updated|Published|Posted|Last )"
    r"|,? ?(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)[a-z]*\.? \d| \d"
)
_INVALID_NAME = re.compile(
    r"https?:|www\.|\S@|^[\d\W]+$|[:：]"
    r"|^(?:佚名|未知|不详|匿名|authors?|by|null)$",
    re.I,
)


class BylineExtractor:
    """Finds the date and author in a page's metadata, header lines and footer lines.

    Header lines are the short blocks around the headline. Footer lines are those around the end of
    the main text.
    """

    def __init__(
        self,
        blocks: list[TextBlock],
        main_mask: list[bool],
        headline_index: int,
        metadata: PageMetadata,
        template: SiteTemplate,
    ) -> None:
        self._blocks = blocks
        self._metadata = metadata
        self._template = template
        main_indexes = [*compress(range(len(blocks)), main_mask)]
        paragraph_indexes = [
            index for index in main_indexes if len(blocks[index].text) > _MAX_LINE_LENGTH
        ]
        lead_index = (paragraph_indexes or main_indexes or [headline_index])[0]
        last_index = (main_indexes or [headline_index])[-1]
        adjacent_indexes = range(headline_index, headline_index + _NEAR_DISTANCE + 1)
        # In order of preference.
        header_indexes = chain(
            adjacent_indexes,
            range(headline_index, min(lead_index, headline_index + _FAR_DISTANCE)),
            range(headline_index - 1, headline_index - _NEAR_DISTANCE - 1, -1),
            range(lead_index - _NEAR_DISTANCE, lead_index),
            range(headline_index, headline_index + _FAR_DISTANCE),
        )
        self._header_blocks = _select_short_blocks(blocks, header_indexes, adjacent_indexes)
        self._footer_blocks = _select_short_blocks(
            blocks, range(last_index - _NEAR_DISTANCE, last_index + _NEAR_DISTANCE + 1)
        )
        self._lead_texts = [
            blocks[index].text[:_MAX_LINE_LENGTH] for index in main_indexes[:_NEAR_DISTANCE]
        ]

    def find_publication_date(self, url: str) -> str:
        """Return the publication date of the page at `url` as YYYY-MM-DD, or an empty string."""
        values = [
            *self._metadata.get_json_ld_values("datePublished"),
            *self._metadata.get_meta_values(*_DATE_META_NAMES),
        ]
        declared_date = _get_first(self._parse_dates(values))
        if is_front_page(url):
            return declared_date
        header_lines = sorted(
            self._iter_date_lines(self._header_blocks),
            key=lambda line: bool(_REVISION_DATE.search(line)),
        )
        visible_date = _get_first(self._parse_dates(header_lines))
        # Metadata is often in UTC, so a visible date that differs by one day is the local date.
        if declared_date and visible_date and count_days_between(declared_date, visible_date) == 1:
            return visible_date
        return declared_date or visible_date or self._find_fallback_date(url)

    def _find_fallback_date(self, url: str) -> str:
        candidates = [
            *self._metadata.get_json_ld_values("dateCreated"),
            find_date_in_path(url),
            *filter(_PUBLICATION_LINE.search, self._iter_date_lines(self._footer_blocks)),
            *self._metadata.get_json_ld_values("dateModified"),
            self._metadata.get_meta_value("article:modified_time", "og:updated_time"),
        ]
        return _get_first(self._parse_dates(candidates)) or self._find_unique_date()

    def _find_unique_date(self) -> str:
        """Return the date on which all date lines agree. A list of other pages has many dates."""
        blocks = (
            block
            for block in self._blocks
            if len(block.text) < _MAX_DATE_LINE_LENGTH
            and YEAR_PATTERN.search(block.text)
            and not _is_boilerplate(block)
        )
        lines = filter(_PUBLICATION_LINE.search, self._iter_date_lines(blocks))
        dates = set(self._parse_dates(islice(lines, _MAX_DATE_CANDIDATES))) or set(
            self._parse_dates(self._metadata.datetimes[:_MAX_DATE_CANDIDATES])
        )
        return dates.pop() if len(dates) == 1 else ""

    def _parse_dates(self, texts: Iterable[str]) -> Iterator[str]:
        month_first = self._metadata.language.lower() in ("", "en", "en-us", "en_us")
        return filter(None, (find_date(text, month_first=month_first) for text in texts))

    def _iter_date_lines(self, blocks: Iterable[TextBlock]) -> Iterator[str]:
        """Yield the texts and `datetime` attributes of `blocks` that may be publication dates."""
        for block in blocks:
            texts = [] if block.text.endswith(("。", "！", "？")) else [block.text]
            if self._metadata.datetimes:
                texts += (
                    element.attr("datetime") or ""
                    for element in _iter_ancestors(block, "[datetime]")
                )
            lines = [*filter(YEAR_PATTERN.search, texts)]
            # A date in the site's template is the current date.
            if lines and not (
                _UNRELATED_DATE.search(block.text) or self._template.contains_text(block.text)
            ):
                yield from lines

    def find_author(self) -> str:
        """Return the author's name, or an empty string. The site's name is the last resort."""
        metadata = self._metadata
        lines = [
            block.text
            for block in (*self._header_blocks, *self._footer_blocks)
            if _BYLINE_KEYWORD.search(block.text)
        ]
        site_name = normalize_name(metadata.get_meta_value("og:site_name", "application-name"))
        # A Chinese byline comes first, as the author meta tag of a Chinese site often holds the
        # site's name or an editor's id.
        names = chain(
            _iter_names(_CHINESE_BYLINE, lines),
            [", ".join(filter(None, map(_clean_name, metadata.get_json_ld_values("author"))))],
            _iter_names(_CHINESE_REPORTER, [*lines, *self._lead_texts]),
            map(_clean_name, metadata.get_meta_values(*_AUTHOR_META_NAMES)),
            (name for name in _iter_names(_ENGLISH_BYLINE, lines) if not name[:1].islower()),
            (
                _clean_name(element.text)
                for block in self._header_blocks
                for element in _iter_ancestors(block, _AUTHOR_SELECTOR)
            ),
        )
        author = _get_first(names)
        if normalize_name(author) == site_name:
            return _get_first(name for name in names if normalize_name(name) != site_name) or author
        return author


def _select_short_blocks(
    blocks: list[TextBlock], indexes: Iterable[int], exempt_indexes: Container[int] = ()
) -> list[TextBlock]:
    """Return the short blocks at `indexes`. Boilerplate is skipped except at `exempt_indexes`."""
    return [
        blocks[index]
        for index in dict.fromkeys(indexes)
        if 0 <= index < len(blocks)
        and len(blocks[index].text) <= _MAX_LINE_LENGTH
        and (index in exempt_indexes or not _is_boilerplate(blocks[index]))
    ]


def _is_boilerplate(block: TextBlock) -> bool:
    container = block.container
    return bool((container.flags | (container.parent or container).flags) & _BOILERPLATE_FLAGS)


def _iter_ancestors(block: TextBlock, selector: str) -> Iterator[Element]:
    """Yield the nearest element that matches `selector` around each text node of `block`."""
    parents = dict.fromkeys(node.parent for node in block.nodes)
    ancestors = (parent.closest(selector) for parent in parents if parent is not None)
    return (element for element in ancestors if element is not None)


def _iter_names(pattern: re.Pattern[str], lines: list[str]) -> Iterator[str]:
    return (_clean_name(match[1]) for match in map(pattern.search, lines) if match)


def _clean_name(text: str) -> str:
    """Return the name in `text` without a label or trailing details, or "" if it is invalid."""
    if _INVALID_NAME.match(text):
        return ""
    name = _NAME_END.split(_NAME_PREFIX.sub("", normalize_value(text)), maxsplit=1)[0].strip(" ,，")
    is_short = len(name) <= _MAX_NAME_LENGTH and name.count(" ") < _MAX_NAME_WORDS
    return name if is_short and not _INVALID_NAME.search(name) else ""


def _get_first(values: Iterable[str]) -> str:
    return next(filter(None, values), "")
