"""Reconstructs a PDF's paragraphs and headings from PDFium's text lines, and extracts its links."""

import ctypes
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from html import escape
from statistics import median
from typing import Any, NamedTuple

import pypdfium2 as pdfium
from pypdfium2 import raw

from searchengine.extract.dates import find_date
from searchengine.extract.documents.content import ConversionError, DocumentContent
from searchengine.extract.dom import normalize_text

# PDFium replaces a hyphen at the end of a line with one of these, and omits the line break.
_HYPHENS = "\ufffe\x02"
_LINE = re.compile(f"[^\\s{_HYPHENS}](?:[^\r\n{_HYPHENS}]*\\S)?")
# Ligatures, and the radicals that fonts often substitute for identical-looking Han characters.
_COMPATIBILITY_CHARACTER = re.compile("[\ufb00-\ufb06\u2f00-\u2fd5]")
_LIST_MARKER = re.compile(r"[•◦▪●■–*-] |\(?\d{1,2}[.)] |[（(]?[一二三四五六七八九十]+[）)、]")
_DIGITS = re.compile(r"\d+")
_MAX_HEADING_LENGTH = 150
_MIN_RUNNING_HEADER_PAGES = 3


class _Line(NamedTuple):
    """A line of text. Coordinates are in points, with the origin at the bottom left."""

    text: str
    left: float
    right: float
    baseline: float
    font_size: float


def parse_pdf(body: bytes) -> DocumentContent:
    """Parse the PDF `body`. Raise ConversionError if it is damaged, encrypted or scanned."""
    pages: list[list[_Line]] = []
    links: list[str] = []
    has_scanned_page = False
    try:
        with closing(pdfium.PdfDocument(body)) as document:
            for page in document:
                pages.append([*_iter_lines(page)])
                links += _iter_link_urls(document, page)
                if not (has_scanned_page or pages[-1]):
                    has_scanned_page = any(page.get_objects([raw.FPDF_PAGEOBJ_IMAGE]))
                page.close()
            title, author, timestamp = map(
                document.get_metadata_value, ("Title", "Author", "CreationDate")
            )
    except pdfium.PdfiumError as error:
        if error.err_code in (raw.FPDF_ERR_PASSWORD, raw.FPDF_ERR_SECURITY):
            raise ConversionError("encrypted") from None
        raise ConversionError("broken document", str(error)) from None
    if has_scanned_page and not any(pages):
        raise ConversionError("scanned")
    html = "\n".join(_render_paragraphs(_remove_running_headers(pages)))
    creation_date = find_date(timestamp.removeprefix("D:")[:8])
    return DocumentContent("pdf", html, title, author, creation_date, links)


def _iter_lines(page: Any) -> Iterator[_Line]:
    with closing(page.get_textpage()) as text_page:
        text = text_page.get_text_range()
        x, y = ctypes.c_double(), ctypes.c_double()
        # PDFium's text indexes count UTF-16 code units.
        utf16_offset = previous_start = 0
        for match in _LINE.finditer(text):
            utf16_offset += len(text[previous_start : match.start()].encode("utf-16-le")) // 2
            previous_start = match.start()
            utf16_length = len(match[0].encode("utf-16-le")) // 2
            first, middle, last = (
                max(0, raw.FPDFText_GetCharIndexFromTextIndex(text_page, utf16_offset + position))
                for position in (0, (utf16_length - 1) // 2, utf16_length - 1)
            )
            raw.FPDFText_GetCharOrigin(text_page, middle, x, y)
            yield _Line(
                text=_COMPATIBILITY_CHARACTER.sub(
                    lambda character: unicodedata.normalize("NFKC", character[0]), match[0]
                ),
                left=text_page.get_charbox(first, loose=True)[0],
                right=text_page.get_charbox(last, loose=True)[2],
                baseline=y.value,
                font_size=median(
                    _get_font_size(text_page, index) for index in (first, middle, last)
                ),
            )


def _get_font_size(text_page: Any, index: int) -> float:
    # Some generators set all text in size 1, and scale it with the text matrix.
    matrix = raw.FS_MATRIX()
    raw.FPDFText_GetMatrix(text_page, index, matrix)
    scale: float = abs(complex(matrix.c, matrix.d)) or 1
    return round(float(raw.FPDFText_GetFontSize(text_page, index)) * scale, 1)


def _iter_link_urls(document: Any, page: Any) -> Iterator[str]:
    position = ctypes.c_int()
    link = raw.FPDF_LINK()
    while raw.FPDFLink_Enumerate(page, position, link):
        action = raw.FPDFLink_GetAction(link)
        if action and (size := raw.FPDFAction_GetURIPath(document, action, None, 0)):
            buffer = ctypes.create_string_buffer(size)
            raw.FPDFAction_GetURIPath(document, action, buffer, size)
            yield buffer.value.decode(errors="replace")


def _find_margin_lines(lines: list[_Line]) -> dict[_Line, tuple[str, int]]:
    """Return the top and bottom of a page's `lines`, if a gap separates them from the others.

    Each maps to its text without digits and its baseline, which are equal between pages.
    """
    ordered = sorted(lines, key=lambda line: line.baseline)
    edge_pairs = [(ordered[0], ordered[1]), (ordered[-1], ordered[-2])] if len(lines) > 2 else []
    return {
        line: (_DIGITS.sub("", line.text), round(line.baseline))
        for line, neighbor in edge_pairs
        if abs(line.baseline - neighbor.baseline) > 2 * line.font_size
        and len(_DIGITS.findall(line.text)) < 4
    }


def _remove_running_headers(pages: list[list[_Line]]) -> list[list[_Line]]:
    """Return `pages` without the headers, footers and page numbers that repeat on many of them."""
    margins = [_find_margin_lines(lines) for lines in pages]
    page_counts = Counter(key for margin in margins for key in margin.values())
    min_count = max(_MIN_RUNNING_HEADER_PAGES, len(pages) / 3)
    return [
        [line for line in lines if line not in margin or page_counts[margin[line]] < min_count]
        for lines, margin in zip(pages, margins, strict=True)
    ]


def _render_paragraphs(pages: list[list[_Line]]) -> Iterator[str]:
    """Yield an HTML element for each paragraph. Short text in a large font is a heading."""
    # The number of characters for each font size, and for each line spacing relative to the size.
    size_counts: Counter[float] = Counter()
    spacing_counts: Counter[float] = Counter()
    for lines in pages:
        for previous, line in zip([*lines[:1], *lines], lines, strict=False):
            size_counts[line.font_size] += len(line.text)
            distance = previous.baseline - line.baseline
            if 0 < distance < 2.5 * line.font_size:
                spacing_counts[round(distance / line.font_size, 1)] += len(previous.text)
    body_size = max(size_counts, key=size_counts.__getitem__, default=1)
    line_spacing = max(spacing_counts, key=spacing_counts.__getitem__, default=1.2)
    heading_sizes = sorted((size for size in size_counts if size > 1.15 * body_size), reverse=True)
    for lines in _group_paragraph_lines(pages, line_spacing):
        text = normalize_text(
            re.sub(f"[{_HYPHENS}]\n?", "", "\n".join(line.text for line in lines))
        )
        is_heading = lines[0].font_size in heading_sizes and len(text) <= _MAX_HEADING_LENGTH
        tag = f"h{min(heading_sizes.index(lines[0].font_size) + 1, 4)}" if is_heading else "p"
        yield f"<{tag}>{escape(text, quote=False)}</{tag}>"


def _group_paragraph_lines(pages: list[list[_Line]], line_spacing: float) -> list[list[_Line]]:
    paragraphs: list[list[_Line]] = []
    is_previous_full = False
    for lines in pages:
        for index, line in enumerate(lines):
            if not (
                is_previous_full and _continues_paragraph(paragraphs[-1][-1], line, line_spacing)
            ):
                paragraphs.append([])
            paragraphs[-1].append(line)
            is_previous_full = _is_full_line(lines, index)
    return paragraphs


def _is_full_line(lines: list[_Line], index: int) -> bool:
    """Return whether `lines[index]` was wrapped, as the next word would not have fitted on it."""
    line = lines[index]
    right_margin = max(
        other.right
        for other in lines[max(0, index - 3) : index + 4]
        if other.left <= line.right or other is line
    )
    next_word = lines[index + 1].text.partition(" ")[0] if index + 1 < len(lines) else ""
    word_width = max(0.6 * len(next_word) + 1, 2) if next_word.isascii() else 3
    is_long = line.right - line.left > 10 * line.font_size
    return line.text[-1] in _HYPHENS or (
        is_long and right_margin - line.right < word_width * line.font_size
    )


def _continues_paragraph(previous: _Line, line: _Line, line_spacing: float) -> bool:
    if previous.text[-1] in _HYPHENS:
        return True
    has_other_size = abs(line.font_size - previous.font_size) > 0.15 * previous.font_size
    if has_other_size or _LIST_MARKER.match(line.text):
        return False
    distance = previous.baseline - line.baseline
    ends_sentence = previous.text[-1] in ".!?:。！？："
    if distance <= 0:  # The line starts a column or a page.
        return not ends_sentence
    font_size = max(line.font_size, previous.font_size)
    if ends_sentence:
        is_indented = line.left - previous.left > 0.8 * line.font_size
        return distance < 1.25 * line_spacing * font_size and not is_indented
    return distance < max(1.25 * line_spacing, 1.9) * font_size
