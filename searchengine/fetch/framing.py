"""Repairs the malformed response heads that browsers accept, before llhttp parses them."""

import re

MAX_HEAD_BYTES = 256 << 10
_FIELD_NAME = rb"[\w!#$%&'*+.^`|~-]++"
_WELL_FORMED_HEAD = re.compile(
    rb"HTTP/1\.[01] [2-5]\d\d[^\r\n]*+\r\n(?:%s:[^\r\n\0]*+\r\n)*+\r\n" % _FIELD_NAME
)
_HEAD_END = re.compile(rb"\n\r?\n")
_FIELD = re.compile(rb"(%s)[ \t]*:(.*)" % _FIELD_NAME)
_FRAMING_FIELD = re.compile(
    rb"\r\n(content-length|transfer-encoding):[ \t]*([^\r]*)", re.IGNORECASE
)
_INTERIM_HEADS = re.compile(rb"(?>\s*+HTTP/1\.[01] 1.*?\n\r?\n)++", re.DOTALL)
_BODILESS_STATUSES = (b"204", b"304")
_PAGE_END = re.compile(rb"</(?:html|body)", re.IGNORECASE)
_UNKNOWN_LENGTH = 1 << 62


class ResponseFramer:
    """Tracks where one response's head and body end.

    If `is_ambiguous`, the end was uncertain, and the connection must not be reused. If
    `is_truncated`, Content-Length is shorter than the page, and the download must fail.
    """

    def __init__(self, *, has_body: bool) -> None:
        self.has_body = has_body
        # The incomplete head, or None once the body has begun.
        self._head: bytes | None = b""
        self._remaining_bytes = _UNKNOWN_LENGTH
        self.is_chunked = self.is_ambiguous = self.is_truncated = False
        # The transfer codings other than chunked, separated by commas.
        self.transfer_codings = ""

    def feed_data(self, data: bytes) -> bytes:
        """Consume `data` from the socket, and return the bytes to pass to the HTTP parser."""
        if self._head is None:
            return self._consume_body(data)
        data = self._head + data
        match = _WELL_FORMED_HEAD.match(data)
        if not match and (interim_heads := _INTERIM_HEADS.match(data)):
            data = data[interim_heads.end() :]
            match = _WELL_FORMED_HEAD.match(data)
        if match:
            head = match[0]
        elif not b"HTTP/".startswith(data.lstrip()[:5]) or len(data) > MAX_HEAD_BYTES:
            self._head = None
            self.is_ambiguous = True
            return data
        elif match := _HEAD_END.search(data, len(data) - len(data.lstrip())):
            head = _repair_head(data[: match.start()].strip())
            self.is_ambiguous = True
        else:
            self._head = data
            return b""
        self._head = None
        head = self._normalize_framing_fields(head)
        body = self._consume_body(data[match.end() :])
        return head + body if self.is_ambiguous else data

    def _normalize_framing_fields(self, head: bytes) -> bytes:
        """Record the body length that `head` declares, and return it with its framing repaired."""
        framing_fields = _FRAMING_FIELD.findall(head)
        lengths = [value for name, value in framing_fields if name[0] in b"cC"]
        self.is_chunked = any(
            value.strip().lower().endswith(b"chunked") for _, value in framing_fields
        )
        if len(framing_fields) > len(lengths):
            codings = b",".join(value for name, value in framing_fields if name[0] in b"tT")
            names = codings.decode("latin-1").lower().replace(",", " ").split()
            self.transfer_codings = ",".join(name for name in names if name != "chunked")
        if len(framing_fields) > 1 or not (self.is_chunked or b"".join(lengths).isdigit()):
            self.is_ambiguous = True
            lengths = [*{part.strip() for value in lengths for part in value.split(b",")}]
            # Conflicting lengths are left for the parser to reject.
            if self.is_chunked or len(lengths) < 2:
                lengths = [] if self.is_chunked else list(filter(bytes.isdigit, lengths))
                fields = [b"Content-Length: " + length for length in lengths]
                fields += [b"Transfer-Encoding: chunked"] * self.is_chunked
                head = b"\r\n".join([_FRAMING_FIELD.sub(b"", head)[:-4], *fields, b"\r\n"])
        self.has_body = self.has_body and head[9:12] not in _BODILESS_STATUSES
        if not self.has_body:
            self._remaining_bytes = 0
        elif len(lengths) == 1 and len(lengths[0]) < 19:
            self._remaining_bytes = int(lengths[0])
        return head

    def _consume_body(self, data: bytes) -> bytes:
        self._remaining_bytes -= len(data)
        if self._remaining_bytes >= 0:
            return data
        body, excess = data[: self._remaining_bytes], data[self._remaining_bytes :]
        self._remaining_bytes = 0
        self.is_ambiguous = True
        if body and not _PAGE_END.search(body) and not excess.lstrip().startswith(b"HTTP/"):
            self.is_truncated = bool(_PAGE_END.search(excess))
        return body[:-1] if self.is_truncated else body


def _repair_head(head: bytes) -> bytes:
    """Return `head` with folded lines joined, and without lines that are not header fields."""
    status, *lines = re.sub(rb"\r?\n[ \t]+|\r(?!\n)|\0", b" ", head).splitlines()
    fields = [b"%s:%s" % field.groups() for field in map(_FIELD.fullmatch, lines) if field]
    return b"\r\n".join([status, *fields, b"\r\n"])
