"""Splits a page into text blocks (paragraphs, lines, cells) and the containers around them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from turbohtml import Document, Element, Text

from searchengine.extract.dom import normalize_text
from searchengine.extract.element_flags import FLAGS, TAG_FLAGS, compute_attribute_flags

# In characters. No page within the default DOWNLOAD_MAXSIZE has more.
MAX_TEXT_LENGTH = 20_000_000
MAX_BLOCKS = 750_000
# An operation on every element's subtree takes time in proportion to the sum of element depths.
_MAX_TOTAL_DEPTH = 3_000_000

_IGNORED_SELECTOR = (
    "script, style, template, svg, iframe, noembed, select, datalist, textarea, rt, rp, title,"
    " annotation, annotation-xml, video, audio, canvas, input, source, meta, link"
)
_HIDDEN_SELECTOR = '[hidden], [aria-hidden=true], [style*="display:none"], [style*="display: none"]'
_INLINE_TAGS = frozenset(
    """
    abbr acronym b bdi bdo big cite code data del dfn em font i img ins kbd mark nobr picture q
    ruby rb s samp small span strike strong sub sup time tt u var wbr o:p mi mn mo ms mtext mrow
    msub msup msubsup mfrac msqrt mstyle semantics math
    """.split()  # noqa: SIM905
)
_PERMALINK_LABELS = frozenset(("¶", "#", "§", "🔗", "\uf0c1"))
# Break levels, which index _SEPARATORS. Where several breaks precede a block, the highest applies.
CELL_BREAK, LINE_BREAK, PARAGRAPH_BREAK = range(1, 4)
_SEPARATORS = ("", "\t", "\n", "\n\n")
_TAG_BREAK_LEVELS = {
    **dict.fromkeys(("td", "th"), CELL_BREAK),
    **dict.fromkeys(("tr", "li", "dt", "dd"), LINE_BREAK),
}
# The flags and the break level of each tag, in one table for a single lookup.
_TAG_PROPERTIES = {
    tag: (TAG_FLAGS.get(tag, 0), _TAG_BREAK_LEVELS.get(tag, PARAGRAPH_BREAK))
    for tag in (*TAG_FLAGS, *_TAG_BREAK_LEVELS)
}
_DEFAULT_TAG_PROPERTIES = (0, PARAGRAPH_BREAK)


@dataclass(slots=True, eq=False)
class Container:
    """A block-level element that contains the text blocks in `range(start, end)`."""

    element: Element
    parent: Container | None
    flags: int
    # Its own flags and those of all its ancestors.
    inherited_flags: int
    break_level: int
    # Its index in `PageLayout.containers`.
    index: int
    start: int
    end: int = 0


@dataclass(slots=True, eq=False)
class TextBlock:
    """A run of inline text between two breaks."""

    text: str
    # The innermost container around the text.
    container: Container
    # The level of the break before the text.
    break_level: int
    # The text nodes that it consists of. A code block has none.
    nodes: list[Any]
    link_count: int
    # The number of characters in links to other pages.
    link_text_length: int
    # The number of characters in fragment, javascript:, mailto: and tel: links.
    local_link_text_length: int


def join_blocks(blocks: list[TextBlock], mask: list[bool]) -> str:
    """Return the text of the `blocks` that `mask` selects, with a blank line between paragraphs."""
    parts: list[str] = []
    break_level = 0
    for block, is_selected in zip(blocks, mask, strict=True):
        break_level = max(break_level, block.break_level)
        if is_selected:
            parts += _SEPARATORS[break_level], block.text
            break_level = 0
    return "".join(parts[1:])


class PageLayout:
    """The text blocks and containers of a page, both in document order.

    The constructor removes scripts, styles and other elements without readable text from
    `document`.
    """

    def __init__(self, document: Document) -> None:
        root = document.remove(_IGNORED_SELECTOR).select_one("body, frameset") or Element("body")
        self.blocks: list[TextBlock] = []
        self.containers = [Container(root, None, 0, 0, PARAGRAPH_BREAK, 0, 0)]
        # Whether text was dropped because of MAX_TEXT_LENGTH or MAX_BLOCKS.
        self.is_truncated = False
        self._remaining_characters = MAX_TEXT_LENGTH
        self._total_depth = 0
        self._attribute_flags = _collect_attribute_flags(root)
        # The state of the block that is being read.
        self._pending_nodes: list[Any] = []
        self._break_level = PARAGRAPH_BREAK
        self._link_count = self._link_length = self._local_link_length = 0
        self._walk_tree(self.containers[0])

    @property
    def is_too_complex(self) -> bool:
        """Return whether the tree is too large or too deep for operations on whole subtrees."""
        return self.is_truncated or self._total_depth > _MAX_TOTAL_DEPTH

    def compute_path_hashes(self) -> list[int]:
        """Return a hash of each block's DOM path, which is comparable between pages.

        The path consists of the flags and break levels of the block's ancestors.
        """
        hashes: dict[Container | None, int] = {None: 0}
        for container in self.containers:
            path = hashes[container.parent], container.flags, container.break_level
            hashes[container] = hash(path) >> 12
        return [hashes[block.container] for block in self.blocks]

    def _walk_tree(self, container: Container) -> None:
        stack: list[tuple[Iterator[Any], Container, str]] = []
        children: Iterator[Any] = iter(container.element)
        href = ""  # The href of the enclosing link, if there is one.
        pending_nodes = self._pending_nodes
        while not self.is_truncated:
            for node in children:
                if (node_type := type(node)) is Text:
                    if pending_nodes or not node.data.isspace():
                        pending_nodes.append(node)
                        if href:
                            self._count_link_text(href, node.data)
                elif node_type is not Element:
                    continue
                elif (tag := node.tag) == "br":
                    self._break_line(container)
                elif tag == "pre":
                    self._add_code_block(node, container)
                elif tag != "img":
                    stack.append((children, container, href))
                    self._total_depth += len(stack)
                    if tag == "a":
                        href = self._open_link(node)
                    elif tag not in _INLINE_TAGS:
                        container = self._open_container(node, tag, container)
                    children = iter(node)
                    break
            else:
                if not stack:
                    break
                inner_container = container
                children, container, href = stack.pop()
                if inner_container is not container:
                    self._close_container(inner_container)
        for unclosed in dict.fromkeys([container, *(outer for _, outer, _ in reversed(stack))]):
            self._close_container(unclosed)

    def _open_container(self, element: Element, tag: str, parent: Container) -> Container:
        if self._pending_nodes:
            self._flush_block(parent)
        flags, break_level = _TAG_PROPERTIES.get(tag, _DEFAULT_TAG_PROPERTIES)
        if break_level > self._break_level:
            self._break_level = break_level
        flags |= self._attribute_flags.get(element, 0) | compute_attribute_flags(
            element.attr("class")
        )
        container = Container(
            element,
            parent,
            flags,
            flags | parent.inherited_flags,
            break_level,
            len(self.containers),
            len(self.blocks),
        )
        self.containers.append(container)
        return container

    def _close_container(self, container: Container) -> None:
        if self._pending_nodes:
            self._flush_block(container)
        container.end = len(self.blocks)
        if container.end == container.start and container.parent:
            self.containers.pop()
        elif container.break_level > self._break_level:
            self._break_level = container.break_level

    def _break_line(self, container: Container) -> None:
        if self._pending_nodes:
            self._flush_block(container)
        self._break_level = PARAGRAPH_BREAK if self._break_level >= LINE_BREAK else LINE_BREAK

    def _open_link(self, link: Element) -> str:
        href = link.attr("href") or ""
        if "#" in href and link.text.strip() in _PERMALINK_LABELS:
            link.clear()
        elif (
            self._pending_nodes
            and type(sibling := link.previous_sibling) is Element
            and sibling.tag == "a"
        ):
            self._pending_nodes.append(Text(" "))  # Adjacent links are separate words.
        self._link_count += bool(href)
        return href

    def _count_link_text(self, href: str, text: str) -> None:
        if href.startswith(("#", "javascript:", "mailto:", "tel:")):
            self._local_link_length += len(text.strip())
        else:
            self._link_length += len(text.strip())

    def _add_code_block(self, element: Element, parent: Container) -> None:
        container = self._open_container(element, "pre", parent)
        for line_break in element.select("br"):
            line_break.replace_with(Text("\n"))
        if text := element.to_text().strip("\n").rstrip():
            self._add_block(text, container, [])
        self._close_container(container)

    def _flush_block(self, container: Container) -> None:
        nodes = self._pending_nodes
        raw_text = nodes[0].data if len(nodes) == 1 else "".join([node.data for node in nodes])
        if text := normalize_text(raw_text):
            self._add_block(text, container, nodes.copy())
        nodes.clear()

    def _add_block(self, text: str, container: Container, nodes: list[Any]) -> None:
        if len(self.blocks) >= MAX_BLOCKS or not self._remaining_characters:
            self.is_truncated = True
            return
        if len(text) > self._remaining_characters:
            self.is_truncated = True
            text = text[: self._remaining_characters]
        self.blocks.append(
            TextBlock(
                text,
                container,
                self._break_level,
                nodes,
                self._link_count,
                self._link_length,
                self._local_link_length,
            )
        )
        self._remaining_characters -= len(text)
        self._break_level = self._link_count = self._link_length = self._local_link_length = 0


def _collect_attribute_flags(root: Element) -> dict[Element, int]:
    """Return the flags that elements under `root` get from `id`, `role`, `itemprop` or hiding."""
    # Few elements have these attributes, so two selectors are faster than a check of each element.
    flags = dict.fromkeys(root.select(_HIDDEN_SELECTOR), FLAGS["hidden"])
    for element in root.select(":is([id], [role], [itemprop]):not(a, span, img)"):
        flags[element] = (
            flags.get(element, 0)
            | compute_attribute_flags(element.attr("id"))
            | compute_attribute_flags(element.attr("itemprop"))
            | TAG_FLAGS.get(element.attr("role") or "", 0)
        )
    return flags
