"""Detects a document's format, and records it in the page that is stored for the document."""

import re
from typing import Literal

from searchengine.extract import sniff

# "html" is a page with a wrong Content-Type. "damaged" is a file that has a document's Content-Type
# or suffix, but not its signature.
DocumentKind = Literal["pdf", "office", "txt", "md", "html", "damaged"]

HTML_MEDIA_TYPE = "text/html"
# The media type for each file suffix.
MEDIA_TYPES = {
    "pdf": "application/pdf",
    "doc": "application/msword",
    "docx": "application/vnd.openxmlformats-officedocument.wordprocessingml.document",
    "xls": "application/vnd.ms-excel",
    "xlsx": "application/vnd.openxmlformats-officedocument.spreadsheetml.sheet",
    "ppt": "application/vnd.ms-powerpoint",
    "pptx": "application/vnd.openxmlformats-officedocument.presentationml.presentation",
    "odt": "application/vnd.oasis.opendocument.text",
    "ods": "application/vnd.oasis.opendocument.spreadsheet",
    "odp": "application/vnd.oasis.opendocument.presentation",
    "rtf": "application/rtf",
    "txt": "text/plain",
    "md": "text/markdown",
}
DOCUMENT_TYPES = frozenset(MEDIA_TYPES.values())
_TYPE_ALIASES = {"application/x-pdf", "text/rtf", "text/x-markdown", "application/vnd.ms-word"}
_TEXT_SUFFIXES = {"txt", "text", "md", "markdown"}
_CODE_SUFFIXES = ("js", "mjs", "css", "json", "map")
# Servers send documents with all sorts of media types, but not with these.
_NON_DOCUMENT_TYPE = re.compile(r"(?:image|audio|video|font|model)/|.*(?:script|json|css|wasm)$")
OLE_SIGNATURE = b"\xd0\xcf\x11\xe0"
_PDF_HEADER = re.compile(rb"(?:[^<]{0,1000}[\s\xbf])?%PDF-\d\.\d")
_HTML_START = re.compile(rb"(?:\xef\xbb\xbf)?\s*<(?:!doctype\s+html|html)", re.IGNORECASE)

_PAGE_PREFIX = '<!DOCTYPE html><meta charset="utf-8"><meta name="searchengine:media-type" content="'
_SOURCE_TYPE = re.compile(re.escape(_PAGE_PREFIX).encode() + rb'([!#-~]{1,100})">')


def has_document_type_or_suffix(media_type: str, url: str = "") -> bool:
    """Return whether `media_type`, or else the suffix of `url`, names a supported format."""
    if media_type in DOCUMENT_TYPES or media_type in _TYPE_ALIASES:
        return True
    suffix = _get_url_suffix(url)
    return may_be_document_type(media_type) and (suffix in MEDIA_TYPES or suffix in _TEXT_SUFFIXES)


def _get_url_suffix(url: str) -> str:
    return url.partition("?")[0].rpartition(".")[2].lower()


def may_be_document_type(media_type: str) -> bool:
    return not _NON_DOCUMENT_TYPE.match(media_type)


def detect_document_kind(body: bytes, media_type: str, url: str) -> DocumentKind | None:
    """Return the kind of `body`, or None if it is neither a document nor a mislabelled page.

    Binary formats are detected by their signatures. Text has none, so `media_type` or the suffix of
    `url` must indicate it.
    """
    if b"%PDF-" in body[:1024] and _PDF_HEADER.match(body):
        return "pdf"
    if body.startswith((OLE_SIGNATURE, b"PK\x03\x04", b"{\\rtf")):
        return "office"
    if media_type in sniff.PAGE_TYPES:
        return None
    suffix = _get_url_suffix(url)
    if suffix not in _TEXT_SUFFIXES:
        if _HTML_START.match(body):
            return "html"
        if not media_type.startswith(("text/plain", "text/markdown", "text/x-markdown")):
            is_expected = has_document_type_or_suffix(media_type, url)
            return "damaged" if is_expected and not sniff.looks_like_html(body) else None
    if suffix in _CODE_SUFFIXES or (
        sniff.is_binary(body) and not body.startswith(sniff.UTF16_BOMS)
    ):
        return None
    return "md" if "markdown" in media_type or suffix in ("md", "markdown") else "txt"


def build_page_prefix(media_type: str) -> str:
    """Return the first tags of a converted page, which record the document's `media_type`."""
    return f'{_PAGE_PREFIX}{media_type}">'


def get_source_media_type(body: bytes) -> str:
    """Return the type of the document that the stored `body` was converted from, or text/html.

    The type is part of the body, so it survives a rebuild of the catalog.
    """
    match = _SOURCE_TYPE.match(body)
    return match[1].decode() if match and match[1].decode() in DOCUMENT_TYPES else HTML_MEDIA_TYPE
