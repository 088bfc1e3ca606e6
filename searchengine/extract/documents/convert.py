"""Converts a document to an HTML page. Office files are converted by way of Markdown.

Run as a module, it is a converter process of `ConverterPool`. Its argument is the memory limit in
bytes.
"""

import re
import resource
import sys
from contextlib import suppress
from dataclasses import replace
from html import escape
from io import BytesIO
from zipfile import ZipFile

import anydoc
from lxml import etree
from markdown_it import MarkdownIt
from markdown_it.common.utils import escapeHtml
from markdown_it.rules_block import StateBlock
from turbohtml.clean import Policy, sanitize
from turbohtml.detect import detect
from w3lib.encoding import http_content_type_encoding

from searchengine.extract.dates import find_date
from searchengine.extract.documents.content import (
    SPREADSHEET_SUFFIXES,
    ConversionError,
    DocumentContent,
)
from searchengine.extract.documents.formats import (
    MEDIA_TYPES,
    OLE_SIGNATURE,
    DocumentKind,
    has_document_type_or_suffix,
)
from searchengine.extract.documents.pdf import parse_pdf
from searchengine.extract.sniff import parse_media_type
from searchengine.system.child_process import serve_isolated_calls

_FRONT_MATTER = re.compile(r"---\n((?:\w[\w-]*:.*\n(?:[ -].*\n)*?)+)---\n")
_BLANK_LINES = re.compile(r"\n\s*\n")
# A compound file that holds an encrypted Office package has a stream of this name.
_ENCRYPTED_STREAM_NAME = "EncryptedPackage".encode("utf-16-le")
_PROPERTY_FILES = ("docProps/core.xml", "meta.xml")

_MAX_NESTING = 100
# A list opens two levels at once: the list and its item.
_MAX_CONTAINER_LEVEL = _MAX_NESTING - 2
_STRUCTURAL_MARKUP_POLICY = replace(
    Policy.relaxed(),
    tags=Policy.relaxed().tags | {"details", "summary", "kbd", "center", "picture"},
    add_link_rel=frozenset(),
)
_TABLE = re.compile(r"^(\| .* \|)\n\|(?: --- \|)+\n((?:\| .* \|\n)++)", re.MULTILINE)
_CELL_SEPARATOR = re.compile(r"(?<!\\)\|")
_INLINE_SYNTAX = re.compile(r"[\\`*_~\[<&\x00]")


def convert_document(
    body: bytes, kind: DocumentKind, content_type: str, url: str, max_bytes: int
) -> tuple[str, str, str]:
    """Convert the document `body`, and return the HTML page, an error cause and an error detail.

    On failure the page is empty. If the cause is empty too, `body` is not a document. `max_bytes`
    limits the size of the page, unless it is 0.
    """
    try:
        page = _parse_document(body, kind, content_type, url).render_page(url)
        if len(page.encode()) > max_bytes > 0:
            return "", "too large", f"its text is over the limit of {max_bytes} bytes"
        return page, "" if page else "no text", ""
    except ConversionError as error:
        return "", error.cause, error.detail
    except MemoryError:
        return "", "too complex", "conversion exceeded DOCUMENT_MAX_MEMORY_BYTES"


def _parse_document(
    body: bytes, kind: DocumentKind, content_type: str, url: str
) -> DocumentContent:
    if kind == "pdf":
        return parse_pdf(body)
    if kind == "office":
        return _parse_office_file(body, content_type, url)
    charset = http_content_type_encoding(content_type) or detect(body).codec or "utf-8"
    text = "\n".join(body.decode(charset, "replace").removeprefix("\ufeff").splitlines()) + "\n"
    return _parse_markdown(text) if kind == "md" else _parse_plain_text(text)


def _parse_plain_text(text: str) -> DocumentContent:
    paragraphs = (escape(part.strip(), quote=False) for part in _BLANK_LINES.split(text))
    return DocumentContent(
        "txt", "".join(f"<p>{part.replace('\n', '<br>')}</p>\n" for part in paragraphs if part)
    )


def _parse_markdown(text: str) -> DocumentContent:
    front_matter: dict[str, str] = {}
    if match := _FRONT_MATTER.match(text):
        front_matter = dict(re.findall(r"""^(\w+): *["']?(.*?)["']? *$""", match[1], re.MULTILINE))
        text = text[match.end() :]
    title, author, date = (front_matter.get(key, "") for key in ("title", "author", "date"))
    return DocumentContent("md", render_markdown(text), title, author, find_date(date))


def _parse_office_file(body: bytes, content_type: str, url: str) -> DocumentContent:
    is_compound_file = body.startswith(OLE_SIGNATURE)
    suffix = anydoc.format_from_bytes(body)
    if not suffix or suffix not in MEDIA_TYPES:
        if is_compound_file and _ENCRYPTED_STREAM_NAME in body:
            raise ConversionError("encrypted")
        is_document = b"[Content_Types].xml" in body or has_document_type_or_suffix(
            parse_media_type(content_type), url
        )
        raise ConversionError("broken document" if is_document else "")
    render = render_spreadsheet if suffix in SPREADSHEET_SUFFIXES else render_markdown
    try:
        html = render(anydoc.to_markdown_bytes(body, suffix))
    except anydoc.EncryptedError:
        raise ConversionError("encrypted") from None
    except anydoc.ResourceLimitError as error:
        raise ConversionError("too complex", str(error)) from None
    except anydoc.ConvertError as error:
        raise ConversionError("broken document", str(error)) from None
    return DocumentContent(
        "xls" if suffix == "xlsx" and is_compound_file else suffix, html, *_read_properties(body)
    )


def _read_properties(body: bytes) -> tuple[str, str, str]:
    """Return the title, author and creation date of a ZIP-based document; "" on any error."""
    with suppress(Exception), ZipFile(BytesIO(body)) as package:
        name = next(name for name in _PROPERTY_FILES if name in package.namelist())
        root = etree.fromstring(package.read(name), etree.XMLParser(resolve_entities=False))
        title, author, ooxml_date, opendocument_date = (
            root.findtext(f".//{{*}}{tag}") or ""
            for tag in ("title", "creator", "created", "creation-date")
        )
        return title, author, find_date(ooxml_date or opendocument_date)
    return "", "", ""


def _parse_deep_block(state: StateBlock, start_line: int, end_line: int, silent: bool) -> bool:
    """Keep a line near the nesting limit verbatim, as a code block.

    At the limit itself, markdown-it drops the rest of the document without an error.
    """
    if state.level < _MAX_CONTAINER_LEVEL:
        return False
    state.line = start_line + 1
    token = state.push("code_block", "code", 0)
    token.content = state.getLines(start_line, state.line, state.blkIndent, True)
    return True


_PARSER = MarkdownIt("commonmark", {"maxNesting": _MAX_NESTING}).enable(["table", "strikethrough"])
_PARSER.block.ruler.before("table", "deep_block", _parse_deep_block)


def render_markdown(markdown: str) -> str:
    """Return the HTML of `markdown`. Tags that are not structural stay as text."""
    return sanitize(_PARSER.render(markdown), _STRUCTURAL_MARKUP_POLICY)


def render_spreadsheet(markdown: str) -> str:
    """Render the `markdown` that anydoc makes of a spreadsheet, exactly as `render_markdown` would.

    markdown-it keeps four tokens for each cell, and 300,000 cells take it 13 s and 400 MB. So
    tables are rendered here, and only the cells with inline syntax go through the parser.
    """
    parts = []
    offset = 0
    for table in _TABLE.finditer(markdown):
        parts.append(_PARSER.render(markdown[offset : table.start()]))
        parts.append(f"<table>\n<thead>\n{_render_row(table[1], 'th')}</thead>\n<tbody>\n")
        parts += (_render_row(line, "td") for line in table[2].split("\n")[:-1])
        parts.append("</tbody>\n</table>\n")
        offset = table.end()
    parts.append(_PARSER.render(markdown[offset:]))
    return sanitize("".join(parts), _STRUCTURAL_MARKUP_POLICY)


def _render_row(line: str, tag: str) -> str:
    cells = (cell.replace("\\|", "|").strip() for cell in _CELL_SEPARATOR.split(line)[1:-1])
    return f"<tr>\n{''.join(f'<{tag}>{_render_cell(cell)}</{tag}>\n' for cell in cells)}</tr>\n"


def _render_cell(cell: str) -> str:
    return str(_PARSER.renderInline(cell)) if _INLINE_SYNTAX.search(cell) else escapeHtml(cell)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_DATA, (int(sys.argv[1]),) * 2)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    serve_isolated_calls(convert_document)
