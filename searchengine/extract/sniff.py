"""MIME sniffing: decides from a response's Content-Type and first bytes whether it is a page."""

import re
from collections.abc import Sequence

import stringzilla

PAGE_TYPES = frozenset({"text/html", "application/xhtml+xml"})

_UNKNOWN_TYPES = frozenset({"", "unknown/unknown", "application/unknown", "*/*"})
_XML_TYPE = re.compile(r"(?:text|application)/(?:(?:rss|atom|rdf)\+)?xml")
_HEADER_LIST_ITEM = re.compile(r'(?:[^,"]|"[^"]*+"?)++')
_SNIFF_BYTES = 2048
_CONTROL_BYTES = bytes({*range(32)} - {*b"\t\n\x0c\r\x1b"})
_BINARY_SIGNATURES = (
    b"%PDF-",
    b"%!PS",
    b"GIF8",
    b"\x89PNG",
    b"\xff\xd8\xff",
    b"PK\x03\x04",
    b"\x1f\x8b",
)
UTF16_BOMS = (b"\xff\xfe", b"\xfe\xff")
_HTML_TAG = re.compile(
    rb"<(?:!doctype\s+html|html|head|body|meta|title|script|div|table|p|a|h1|br)[\s>/]",
    re.IGNORECASE,
)


def select_content_type(values: Sequence[str]) -> str:
    """Return the effective Content-Type among the header `values`, or an empty string.

    The last valid type applies. If it has no charset, it inherits that of an earlier value with
    the same type, as in the Fetch standard's "extract a MIME type".
    """
    selected = ""
    for value in _HEADER_LIST_ITEM.findall(",".join(values)):
        media_type = parse_media_type(value)
        inherits_charset = (
            media_type == parse_media_type(selected) and "charset" not in value.lower()
        )
        if "/" in media_type and media_type != "*/*" and not inherits_charset:
            selected = value.strip()
    return selected


def parse_media_type(content_type: str) -> str:
    return content_type.partition(";")[0].strip().lower()


def is_xml_type(media_type: str) -> bool:
    return bool(_XML_TYPE.fullmatch(media_type))


def is_parseable_type(media_type: str) -> bool:
    return media_type in PAGE_TYPES or media_type in _UNKNOWN_TYPES or is_xml_type(media_type)


def is_binary(body: bytes) -> bool:
    """Return whether `body` starts with a binary file signature or has many control bytes."""
    head = body[:_SNIFF_BYTES]
    if head.startswith(UTF16_BOMS):
        return not looks_like_html(head)
    # Real pages have a few stray control bytes. In random data, a tenth of the bytes are such.
    control_count = stringzilla.count_byteset(head, _CONTROL_BYTES)
    return head.startswith(_BINARY_SIGNATURES) or control_count > max(2, len(head) // 32)


def looks_like_html(body: bytes) -> bool:
    head = body[:_SNIFF_BYTES].replace(b"\x00", b"")
    return not head.lstrip().startswith((b"{", b"[")) and bool(_HTML_TAG.search(head))
