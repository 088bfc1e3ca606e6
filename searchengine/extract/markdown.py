"""Converts the selected blocks of a page to Markdown. Both public functions modify the tree."""

import re
from collections.abc import Iterable
from functools import partial
from itertools import accumulate, batched, compress

from turbohtml import Element, Markdown, Text

from searchengine.extract.blocks import PageLayout, TextBlock
from searchengine.extract.dom import normalize_characters
from searchengine.urls.normalization import WEB_SCHEMES, resolve_hrefs


def _render_emphasis(delimiter: str, _element: Element, content: str) -> str:
    """Wrap `content` in `delimiter`, unless it has several lines or punctuation at either end."""
    # Markdown may need inline HTML to express such emphasis.
    text = content.strip()
    is_safe = text[:1].isalnum() and text[-1].isalnum() and "\n" not in text
    return content.replace(text, f"{delimiter}{text}{delimiter}") if is_safe else content


_MARKDOWN_STYLE = Markdown(
    images=Markdown.Images(mode="ignore"),
    tables=Markdown.Tables(cell_blocks="text"),
    links=Markdown.Links(autolink=False),
    inline=Markdown.Inline(ignore_emphasis=True),
    converters={
        "b": partial(_render_emphasis, "**"),
        "strong": partial(_render_emphasis, "**"),
        "i": partial(_render_emphasis, "*"),
        "em": partial(_render_emphasis, "*"),
    },
)
_BLOCK_SELECTOR = "p, li, h1, h2, h3, h4, h5, h6, blockquote, tr, ul, ol, table"
_WIDE_SPACES = re.compile("[\xa0\u2000-\u200a\u3000]")
_MAX_CELL_SPAN = 50
# The limit on the total area of the spanning cells that are expanded in one table.
_MAX_EXPANDED_CELLS = 2000
# A new element takes about 2 KB, so the paragraphs of a huge page are rendered in batches.
_PARAGRAPH_BATCH_SIZE = 1000
_TABLE_PART_SELECTOR = "tbody, thead, tfoot, tr, td, th, caption"
# Content that a cell of a Markdown table cannot hold.
_COMPLEX_CELL_SELECTOR = "table, pre, h1, h2, h3, td > p + p + p, td > div + div + div, br + br"


def prune_tree(layout: PageLayout, mask: list[bool]) -> Element:
    """Remove the blocks that `mask` does not select from the tree. Return the body element."""
    prefix_counts = [0, *accumulate(mask)]
    # The body is never cleared.
    retained = {
        container
        for container in layout.containers
        if not container.parent or prefix_counts[container.start] < prefix_counts[container.end]
    }
    for container in layout.containers:
        if container not in retained and container.parent in retained:
            container.element.clear()
            if container.element.tag not in ("td", "th"):
                container.element.tag = "div"
    for block, is_selected in zip(layout.blocks, mask, strict=True):
        if not is_selected and block.container in retained:
            for node in block.nodes:
                node.data = ""
    return layout.containers[0].element


def convert_to_markdown(layout: PageLayout, mask: list[bool], base_url: str) -> str:
    """Return the blocks that `mask` selects as Markdown, without images and horizontal rules.

    HTTP and HTTPS links are resolved against `base_url`. Other links become plain text.
    """
    selected_blocks = compress(layout.blocks, mask)
    if layout.is_too_complex:
        batches = batched(selected_blocks, _PARAGRAPH_BATCH_SIZE, strict=False)
        return "\n\n".join(map(_render_paragraphs, batches))
    body = prune_tree(layout, mask).remove("img, picture, hr")
    for node in (node for block in selected_blocks for node in block.nodes):
        if not node.data.isascii():
            node.data = _WIDE_SPACES.sub(" ", normalize_characters(node.data))
    _resolve_links(body, base_url)
    for element in body.select(_BLOCK_SELECTOR):
        if not element.text.strip():
            element.extract()
    for table in body.select("table"):
        if table.select_one(_COMPLEX_CELL_SELECTOR) is not None or _expand_cell_spans(table) <= 1:
            # The table only serves the layout, or Markdown cannot express it.
            parts = table.select(_TABLE_PART_SELECTOR)
            for element in [*(part for part in parts if part.closest("table") == table), table]:
                element.tag = "div"
    for line_break in body.strip_tags("span, font").select("br"):
        visible_siblings = (
            node
            for node in line_break.previous_siblings
            if isinstance(node, Element) or node.text.strip()
        )
        previous = next(visible_siblings, line_break)
        if isinstance(previous, Element) and previous.tag in ("br", "div"):
            line_break.tag = "div"  # Two consecutive line breaks end a paragraph.
    return body.to_markdown(_MARKDOWN_STYLE)


def _render_paragraphs(blocks: Iterable[TextBlock]) -> str:
    paragraphs = (Element("p", {}, [Text(block.text)]) for block in blocks)
    return Element("div", {}, paragraphs).to_markdown(_MARKDOWN_STYLE)


def _resolve_links(body: Element, base_url: str) -> None:
    links = body.select("a")
    hrefs = [(link.attr("href") or "").strip() or "#" for link in links]
    for link, href, url in zip(links, hrefs, resolve_hrefs(hrefs, base_url, "utf-8"), strict=True):
        if url.startswith(WEB_SCHEMES) and href[0] != "#" and link.text.strip():
            link.attrs.clear()
            link.attrs["href"] = url + "".join(href.partition("#")[1:])
        else:
            link.tag = "span"


def _expand_cell_spans(table: Element) -> int:
    """Replace the row and column spans of `table` with empty cells.

    Return the number of columns that have text.
    """
    # For each column, the index of the first row that no spanning cell covers.
    span_end_rows: dict[int, int] = {}
    nonempty_columns = set()
    expanded_area = 0
    for row_index, row in enumerate(table.select("tr")):
        column = 0
        for cell in row.select("td, th"):
            while span_end_rows.get(column, 0) > row_index:
                cell.insert_before(Element("td"))
                column += 1
            width, height = _parse_span(cell, "colspan"), _parse_span(cell, "rowspan")
            cell.attrs.clear()
            if cell.text.strip():
                nonempty_columns.add(column)
            if width * height > 1:
                expanded_area += width * height
                if expanded_area < _MAX_EXPANDED_CELLS:
                    cell.insert_after(*(Element("td") for _ in range(width - 1)))
                    span_end_rows |= dict.fromkeys(
                        range(column, column + width), row_index + height
                    )
            column += width
    return len(nonempty_columns)


def _parse_span(cell: Element, attribute: str) -> int:
    value = (cell.attr(attribute) or "").strip()[:3]
    return min(max(int(value), 1), _MAX_CELL_SPAN) if value.isdecimal() else 1
