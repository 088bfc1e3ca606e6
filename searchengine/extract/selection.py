"""Selects a page's main text and its searchable text. Each selection is a mask over the blocks."""

import re
from collections.abc import Iterator
from itertools import accumulate, compress, pairwise

import numpy as np

from searchengine.extract.blocks import CELL_BREAK, PageLayout, TextBlock
from searchengine.extract.classifier import Floats
from searchengine.extract.dom import normalize_text
from searchengine.extract.element_flags import FLAGS, HEADING_FLAGS, combine_flags
from searchengine.extract.template import SiteTemplate

# The classifier's probabilities above which a block is main text, and below which it is not.
_HIGH_PROBABILITY = 0.5
_LOW_PROBABILITY = 0.05
# In a smaller sample, an apparent template may be one article under several titles.
_MIN_RELIABLE_TEMPLATE_PAGES = 6
_LABEL_FLAGS = HEADING_FLAGS | combine_flags("code term cell")
_PERIPHERAL_FLAGS = combine_flags("nav header footer aside dialog control noscript")
_NAVIGATION_FLAGS = combine_flags("nav footer")
_MENU_FLAGS = _NAVIGATION_FLAGS | combine_flags(".nav .paging .crumbs")
_BOILERPLATE_FLAGS = _NAVIGATION_FLAGS | combine_flags(
    "form control dialog .nav .paging .footer .legal .related .share .ad .signup .popup .comment"
    " .author .meta .toc"
)
_NON_LETTERS = re.compile(r"[\W\d_]+")
_SENTENCE_END = re.compile(r"""[.!?。！？:：]["'”’)）]?$""")
# In UTF-8 bytes, so that a Han character counts as three letters.
_MIN_PROSE_BYTES = 20
_MIN_LINKS_IN_LIST = 3
_MAX_SHORT_BLOCK_LENGTH = 200
# The headline is selected if main text starts within this many blocks of it.
_MAX_BYLINE_BLOCKS = 10


def _count_non_link_letters(block: TextBlock) -> int:
    """Return the size in UTF-8 bytes of the letters that `block` has outside links."""
    text = block.text[:_MAX_SHORT_BLOCK_LENGTH]
    if block.link_text_length or block.local_link_text_length:
        text = "".join(
            node.data
            for node in block.nodes
            if node.parent is None or node.parent.closest("a[href]") is None
        )
    return len(_NON_LETTERS.sub("", text).encode())


def _is_prose(block: TextBlock) -> bool:
    """Return whether `block` has enough text outside links to be more than a label."""
    link_length = block.link_text_length + block.local_link_text_length
    if len(block.text) - link_length > _MAX_SHORT_BLOCK_LENGTH:
        return True
    if link_length >= len(block.text):
        return False
    is_linked_sentence = link_length and _SENTENCE_END.search(block.text[-2:])
    return _count_non_link_letters(block) >= _MIN_PROSE_BYTES / (4 if is_linked_sentence else 1)


def _is_long(block: TextBlock) -> bool:
    return len(block.text) > _MAX_SHORT_BLOCK_LENGTH


def select_main_blocks(
    layout: PageLayout, probabilities: Floats, headline_index: int, template: SiteTemplate
) -> list[bool]:
    """Return the mask of the main text, given the classifier's `probabilities` for the blocks.

    The threshold is relative to the highest probability, so some block is selected even if all are
    improbable. The `probabilities` of navigation blocks are lowered in place.
    """
    for menu in _iter_menu_slices(layout, _NAVIGATION_FLAGS):
        probabilities[menu] *= _LOW_PROBABILITY
    threshold = min(_HIGH_PROBABILITY, float(probabilities.max()) / 2)
    mask: list[bool] = (probabilities >= threshold).tolist()
    if template.page_count:
        mask = _exclude_template_blocks(layout, probabilities, mask, template)
    headline = layout.blocks[headline_index]
    if (
        headline.container.inherited_flags & HEADING_FLAGS
        and not headline.container.inherited_flags & _NAVIGATION_FLAGS
        and not headline.link_text_length
        and not template.contains_text(headline.text)
    ):
        mask[headline_index] = any(mask[headline_index : headline_index + _MAX_BYLINE_BLOCKS])
    _complete_table_rows(layout.blocks, mask, template)
    return mask


def _iter_menu_slices(layout: PageLayout, flags: int) -> Iterator[slice]:
    """Yield the block range of each outermost container that has any of `flags` and no long block.

    A menu with a long block is probably an unclosed element that encloses the article.
    """
    long_block_counts = [0, *accumulate(map(_is_long, layout.blocks))]
    previous_end = 0
    for container in layout.containers:
        if (
            container.flags & flags
            and container.start >= previous_end
            and long_block_counts[container.start] == long_block_counts[container.end]
        ):
            yield slice(container.start, container.end)
            previous_end = container.end


def _exclude_template_blocks(
    layout: PageLayout, probabilities: Floats, initial_mask: list[bool], template: SiteTemplate
) -> list[bool]:
    """Return the main-text mask without the blocks of `template`.

    `initial_mask` is the classifier's selection. Its prose is restored if a template from a small
    sample would leave none.
    """
    blocks = layout.blocks
    is_template = [
        template.contains_text(block.text)
        or (path_hash in template.boilerplate_path_hashes and not _is_long(block))
        for block, path_hash in zip(blocks, layout.compute_path_hashes(), strict=True)
    ]
    scores = np.where(is_template, 0, probabilities)
    for menu in _iter_menu_slices(layout, _MENU_FLAGS):
        if any(_is_template_link(block, template) for block in blocks[menu]):
            scores[menu] = 0
    threshold = min(max(float(scores.max()) / 2, _LOW_PROBABILITY), _HIGH_PROBABILITY)
    mask: list[bool] = (scores >= threshold).tolist()
    is_reliable = template.page_count >= _MIN_RELIABLE_TEMPLATE_PAGES
    if not (is_reliable or any(map(_is_prose, compress(blocks, mask)))):
        for index in compress(range(len(blocks)), initial_mask):
            mask[index] |= _is_prose(blocks[index])
    _fill_gaps(blocks, probabilities, mask, template)
    return mask


def _is_template_link(block: TextBlock, template: SiteTemplate) -> bool:
    return block.link_text_length > 0 and template.contains_text(block.text)


def _fill_gaps(
    blocks: list[TextBlock], probabilities: Floats, mask: list[bool], template: SiteTemplate
) -> None:
    """Add to `mask` the blocks between selected paragraphs that the site's other pages lack.

    Sentences that follow the selection in the same container are added too, unless improbable.
    """
    selected_indexes = [*compress(range(len(blocks)), mask)]
    prose_indexes = (
        index
        for index in selected_indexes
        if not blocks[index].container.inherited_flags & HEADING_FLAGS and _is_prose(blocks[index])
    )
    first_index = next(prose_indexes, None)
    if first_index is None:
        return
    last_index = selected_indexes[-1]
    article = blocks[first_index].container
    while article.parent and (article.end <= last_index or article.end - article.start == 1):
        article = article.parent
    for index in reversed(range(first_index, article.end)):
        block = blocks[index]
        flags = block.container.inherited_flags & ~article.inherited_flags
        is_improbable = probabilities[index] < _LOW_PROBABILITY
        is_boilerplate = flags & _BOILERPLATE_FLAGS and is_improbable and not flags & FLAGS["code"]
        if mask[index] or is_boilerplate or 2 * block.link_text_length > len(block.text):
            continue
        is_repeated = template.is_repeated_text(block.text)
        if index > last_index:
            if not (is_improbable or is_repeated) and _SENTENCE_END.search(block.text[-2:]):
                mask[index] = True
                last_index = index
        elif is_repeated:
            # A label such as "Examples" is on every page, but belongs to the block below it.
            mask[index] = mask[index + 1] and bool(flags & _LABEL_FLAGS or block.text[-1] in ":：")
        else:
            mask[index] = bool(flags & _LABEL_FLAGS) or _is_prose(block)


def _complete_table_rows(blocks: list[TextBlock], mask: list[bool], template: SiteTemplate) -> None:
    """Extend `mask` to each table row whose text is mostly selected, except for template links."""
    row_starts = [index for index, block in enumerate(blocks) if block.break_level != CELL_BREAK]
    for start, end in pairwise([0, *row_starts, len(blocks)]):
        if end - start > 1:
            cells = blocks[start:end]
            lengths = [len(cell.text) for cell in cells]
            if 2 * sum(compress(lengths, mask[start:end])) > sum(lengths):
                mask[start:end] = [not _is_template_link(cell, template) for cell in cells]


def select_matching_blocks(layout: PageLayout, selector: str) -> list[bool]:
    body = layout.containers[0].element
    if body.matches(selector):
        return [True] * len(layout.blocks)
    nodes = {node for element in body.select(selector) for node in (element, *element.descendants)}
    return [
        block.container.element in nodes or not nodes.isdisjoint(block.nodes)
        for block in layout.blocks
    ]


def select_searchable_blocks(
    blocks: list[TextBlock], main_mask: list[bool], template: SiteTemplate
) -> list[bool]:
    """Return the mask of the blocks to index: all except `template` text, link lists and labels.

    Class names and ids are ignored, so prose in a sidebar is searchable.
    """
    # The final entry is the neighbor of both the first and the last block.
    is_link = [2 * block.link_text_length > len(block.text) for block in blocks] + [False]
    peripheral_flags = FLAGS["nav"] if template.page_count else _PERIPHERAL_FLAGS
    mask = []
    for index, block in enumerate(blocks):
        link_length = block.link_text_length + block.local_link_text_length
        if main_mask[index]:
            is_in_link_list = is_link[index] and (
                block.link_count >= _MIN_LINKS_IN_LIST or is_link[index - 1] or is_link[index + 1]
            )
            mask.append(not is_in_link_list or _is_prose(block))
        elif link_length >= len(block.text) or template.is_repeated_text(block.text):
            mask.append(False)
        else:
            is_peripheral = block.container.inherited_flags & peripheral_flags
            is_label = block.link_text_length and (
                is_link[index] or _count_non_link_letters(block) < _MIN_PROSE_BYTES / 2
            )
            mask.append(not (is_label or is_peripheral) or _is_prose(block))
    return mask


def get_fragment_keys(block: TextBlock) -> list[str]:
    """Return a template key for each text node of a short `block` that has enough letters."""
    keys = () if _is_long(block) else (_get_fragment_key(node.data) for node in block.nodes)
    return [*filter(None, keys)]


def remove_template_fragments(block: TextBlock, template: SiteTemplate) -> str:
    """Return the text of `block` without the text nodes that are in `template`, ignoring digits.

    For example, "start.txt · Last modified: 2024/05/01" becomes "start.txt".
    """
    if not (template.template_keys and any(map(template.contains_text, get_fragment_keys(block)))):
        return block.text
    texts = (node.data for node in block.nodes)
    return normalize_text(
        " ".join(text for text in texts if not template.contains_text(_get_fragment_key(text)))
    )


def _get_fragment_key(text: str) -> str:
    # The prefix distinguishes a fragment from a whole block with the same text.
    letters = _NON_LETTERS.sub("", text)
    return "\1" + letters if len(letters.encode()) >= _MIN_PROSE_BYTES / 2 else ""
