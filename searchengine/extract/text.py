"""The text extractor, which the index, the exports and the corpus reader share."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import compress, filterfalse

import numpy as np

from searchengine.extract import selection
from searchengine.extract.blocks import (
    MAX_BLOCKS,
    MAX_TEXT_LENGTH,
    PageLayout,
    TextBlock,
    join_blocks,
)
from searchengine.extract.bylines import BylineExtractor
from searchengine.extract.classifier import Floats, compute_features, predict_probabilities
from searchengine.extract.documents.formats import HTML_MEDIA_TYPE, get_source_media_type
from searchengine.extract.dom import MAX_TAGS, PARSE_TIMEOUT_SECONDS, parse_html_within_limits
from searchengine.extract.element_flags import H1_FLAG, HEADING_FLAGS
from searchengine.extract.markdown import convert_to_markdown, prune_tree
from searchengine.extract.metadata import PageMetadata, determine_language, normalize_value
from searchengine.extract.template import (
    EMPTY_TEMPLATE,
    SiteTemplate,
    TemplateSample,
    compute_text_key,
)
from searchengine.extract.titles import normalize_name, remove_site_names, split_title
from searchengine.urls.normalization import get_host, is_front_page

_PAGE_NUMBER = re.compile(r"(?<=.)\W*(?:\bpage \d+(?: of \d+)?|第 ?\d+ ?页|[(（]\d+[)）])", re.I)
# A page with more blocks is a book or a table, so all its blocks get a probability of 1.
_MAX_CLASSIFIED_BLOCKS = 30_000
# The limits for lists of headings and highlighted texts. The length also applies to the title.
_MAX_PHRASES = 2000
_MAX_PHRASE_LENGTH = 300
# Distinguishes a part of a title from a block with the same text, in a template.
_TITLE_KEY_PREFIX = "\0"


def describe_truncation(url: str) -> str:
    return (
        f"Truncated: the text of {url} exceeds a limit ({MAX_TEXT_LENGTH:,} characters,"
        f" {MAX_BLOCKS:,} blocks, {MAX_TAGS:,} tags or {PARSE_TIMEOUT_SECONDS:g} s of parsing)."
        " The stored page is complete."
    )


@dataclass(frozen=True, slots=True)
class Article:
    """The extracted fields of a page, as docs/text.md describes them. A missing value is None."""

    title: str
    text: str
    markdown: str
    language: str | None
    published: str | None
    author: str | None
    description: str | None
    media_type: str
    truncated: bool


class PageText:
    """Extracts the text and metadata of the UTF-8 page `body`.

    `template` is the boilerplate of the page's site. If the CSS `selector` matches any text, that
    text is the main text. Neither applies to a converted document, whose text is all main text.

    `build_article` and `extract_highlighted_texts` prune the page's tree, so call only one of them,
    and call it last.
    """

    def __init__(
        self,
        body: bytes,
        url: str = "",
        template: SiteTemplate = EMPTY_TEMPLATE,
        selector: str = "",
    ) -> None:
        self.url = url
        self.media_type = get_source_media_type(body)
        self._is_html = self.media_type == HTML_MEDIA_TYPE
        self._template = template if self._is_html else EMPTY_TEMPLATE
        document, is_tree_truncated = parse_html_within_limits(body)
        self._base_url = document.base_url(url)
        self.metadata = PageMetadata(document)
        self._layout = layout = PageLayout(document)
        self.blocks = layout.blocks
        self.is_truncated = is_tree_truncated or layout.is_truncated
        self.main_mask = [True] * len(self.blocks)
        self._headline_index = 0
        self._has_selector_match = False
        if self.blocks and self._is_html:
            probabilities: Floats = np.ones(len(self.blocks))
            if len(self.blocks) <= _MAX_CLASSIFIED_BLOCKS:
                features = compute_features(layout, self.metadata)
                probabilities = predict_probabilities(features)
                self._headline_index = features.headline_index
            selector_mask = selection.select_matching_blocks(layout, selector) if selector else []
            self._has_selector_match = any(selector_mask)
            self.main_mask = (
                selector_mask
                if self._has_selector_match
                else selection.select_main_blocks(
                    layout, probabilities, self._headline_index, template
                )
            )

    @cached_property
    def text(self) -> str:
        return join_blocks(self.blocks, self.main_mask)

    @cached_property
    def _searchable_mask(self) -> list[bool]:
        if self._has_selector_match or not self._is_html:
            return self.main_mask
        return selection.select_searchable_blocks(self.blocks, self.main_mask, self._template)

    @property
    def searchable_text(self) -> str:
        """Return the text to index, with one block on each line and the main text first."""
        pairs = [*compress(zip(self.blocks, self.main_mask, strict=True), self._searchable_mask)]
        texts = [block.text for block, is_main in pairs if is_main] + [
            selection.remove_template_fragments(block, self._template)
            for block, is_main in pairs
            if not is_main
        ]
        return "\n".join(filter(None, map(" ".join, map(str.split, texts))))

    @property
    def non_link_text(self) -> str:
        return "\n".join(
            block.text
            for block in compress(self.blocks, self.main_mask)
            if 2 * block.link_text_length < len(block.text)
        )

    @cached_property
    def _heading_blocks(self) -> list[TextBlock]:
        return _filter_blocks(compress(self.blocks, self._searchable_mask), HEADING_FLAGS)

    @cached_property
    def headings(self) -> list[str]:
        return _deduplicate_phrases(block.text for block in self._heading_blocks)

    @cached_property
    def title(self) -> str:
        """Return the title without site and section names, which only a front page keeps.

        If the title consists of nothing else, the first heading replaces it.
        """
        title = self.metadata.title
        if title and (is_front_page(self.url) or not self._is_html):
            return title[:_MAX_PHRASE_LENGTH]
        parts = split_title(title)
        site_names = self._find_site_names(parts)
        if site_names.issuperset(map(normalize_name, parts)) and self._heading_blocks:
            return self._get_first_heading()[:_MAX_PHRASE_LENGTH]
        headlines = [block.text for block in _filter_blocks(self.blocks, H1_FLAG)[:10]]
        if self.blocks and title.startswith(self.blocks[self._headline_index].text):
            headlines.append(self.blocks[self._headline_index].text)
        if self.metadata.get_meta_value("og:title") != title:
            headlines.append(self.metadata.get_meta_value("og:title"))
        return remove_site_names(title, headlines, site_names)[:_MAX_PHRASE_LENGTH]

    def _find_site_names(self, title_parts: list[str]) -> set[str]:
        """Return the normalized site and section names from `title_parts`, meta tags and URL."""
        template = self._template
        names = [
            *(part for part in title_parts[:1] if template.contains_text(_TITLE_KEY_PREFIX + part)),
            *(
                part
                for part in title_parts[1:]
                if template.is_repeated_text(_TITLE_KEY_PREFIX + part)
            ),
            self.metadata.get_meta_value("og:site_name", "application-name"),
        ]
        if self.url:
            host = get_host(self.url).removeprefix("www.")
            names += [host, *host.split(".")[-2:-1]]
        return set(map(normalize_name, names))

    def _get_first_heading(self) -> str:
        """Return the first searchable `h1`, or else the first searchable heading, or else ""."""
        blocks = _filter_blocks(self._heading_blocks, H1_FLAG) or self._heading_blocks
        return blocks[0].text if blocks else ""

    def get_page_meta_value(self, *names: str) -> str:
        """Return the first value among the meta tags called `names` that is not site-wide."""
        values = self.metadata.get_meta_values(*names)
        return next((value for value in values if not self._template.contains_text(value)), "")

    @property
    def description(self) -> str:
        return self.get_page_meta_value("description", "og:description")

    @cached_property
    def language(self) -> str:
        return determine_language(
            self.text or self.title,
            self.metadata.language or self.metadata.get_meta_value("content-language", "og:locale"),
        )

    @cached_property
    def _byline(self) -> BylineExtractor:
        return BylineExtractor(
            self.blocks, self.main_mask, self._headline_index, self.metadata, self._template
        )

    @property
    def published(self) -> str:
        return self._byline.find_publication_date(self.url)

    @property
    def author(self) -> str:
        return self._byline.find_author()

    def build_article(self) -> Article:
        return Article(
            title=self.title,
            text=self.text,
            language=self.language or None,
            published=self.published or None,
            author=self.author or None,
            description=self.description or None,
            media_type=self.media_type,
            truncated=self.is_truncated,
            # This prunes the tree, so it must be evaluated last.
            markdown=convert_to_markdown(self._layout, self.main_mask, self._base_url),
        )

    def extract_highlighted_texts(self) -> list[str]:
        """Return the emphasized phrases and the images' alt texts in the searchable blocks."""
        if self._layout.is_too_complex:
            return []
        body = prune_tree(self._layout, self._searchable_mask)
        phrases = _deduplicate_phrases(
            normalize_value(element.text) for element in body.select("b, strong, em, mark, dfn")
        )
        return [*phrases, *filterfalse(self._template.is_repeated_text, self._get_alt_texts())]

    def _get_alt_texts(self) -> list[str]:
        images = self._layout.containers[0].element.select("img[alt]")
        return _deduplicate_phrases(normalize_value(image.attr("alt")) for image in images)

    def build_template_sample(self) -> TemplateSample:
        if not (self.blocks and self._is_html):
            return TemplateSample()
        title = self.metadata.title
        heading = self._get_first_heading()
        main_texts = [block.text for block in compress(self.blocks, self.main_mask)]
        all_texts = [
            *(block.text for block in self.blocks),
            *(_TITLE_KEY_PREFIX + part for part in split_title(title)),
            *self.metadata.get_meta_values("description", "og:description", "keywords"),
            *self._get_alt_texts(),
            *(
                key
                for block, is_main in zip(self.blocks, self.main_mask, strict=True)
                if not is_main
                for key in selection.get_fragment_keys(block)
            ),
        ]
        main_keys = set(map(compute_text_key, main_texts))
        path_hashes = self._layout.compute_path_hashes()
        return TemplateSample(
            identity_key=compute_text_key((heading or title) + max(main_texts, key=len)),
            subject_key=compute_text_key(_PAGE_NUMBER.sub("", title) + heading),
            main_keys=list(main_keys),
            other_keys=list(set(map(compute_text_key, all_texts)) - main_keys),
            path_hashes=list(set(path_hashes)),
            boilerplate_path_hashes=list(
                set(path_hashes).difference(compress(path_hashes, self.main_mask))
            ),
        )


def _filter_blocks(blocks: Iterable[TextBlock], flags: int) -> list[TextBlock]:
    """Return the `blocks` that have an ancestor with any of `flags`."""
    return [block for block in blocks if block.container.inherited_flags & flags]


def _deduplicate_phrases(texts: Iterable[str]) -> list[str]:
    return [*dict.fromkeys(text[:_MAX_PHRASE_LENGTH] for text in texts if text)][:_MAX_PHRASES]
