"""The content of a converted document, and the HTML page that is stored for it."""

import re
from dataclasses import dataclass, field
from html import escape
from urllib.parse import unquote

from turbohtml import parse

from searchengine.extract.documents.formats import MEDIA_TYPES, build_page_prefix
from searchengine.extract.dom import normalize_text
from searchengine.reasons import Cause

_BARE_URL = re.compile(r"https?://[!#-;=?-\[\]_a-z~]*[\w/=#-]", re.ASCII)
_INVALID_CHARACTER = re.compile("[\x00-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]")
# The default titles and authors that applications write.
_PLACEHOLDER_TITLE = re.compile(
    r"microsoft \w+ - .*|.*\.\w{2,4}|untitled.*|(?:powerpoint )?(?:presentation|演示文稿) ?\d*"
    r"|(?:word )?document ?\d*|(?:slide|幻灯片) ?\d+|无标题.*|\W*",
    re.IGNORECASE,
)
_PLACEHOLDER_AUTHOR = re.compile(
    r"admin\w*|user|unknown|anonymous|python-\w+|openpyxl|.*用户|\W*", re.I
)
_MAX_TITLE_LINE_LENGTH = 120
SPREADSHEET_SUFFIXES = ("xls", "xlsx", "ods")


@dataclass(eq=False)
class ConversionError(Exception):
    """A file cannot be converted. An empty `cause` means that the file is not a document."""

    cause: Cause
    detail: str = ""


@dataclass
class DocumentContent:
    # The format, as a key of MEDIA_TYPES.
    suffix: str
    # The text, with structural markup only.
    html: str
    title: str = ""
    author: str = ""
    creation_date: str = ""
    # The URLs of the links that `html` does not contain.
    links: list[str] = field(default_factory=list)

    def render_page(self, url: str) -> str:
        """Return the HTML page for the document at `url`, or an empty string if it has no text."""
        html = _INVALID_CHARACTER.sub("", self.html)
        tree = parse(html)
        text = tree.to_text().strip()
        if not text:
            return ""
        heading = tree.select_one("h1")
        first_line = heading.text if heading is not None else text.partition("\n")[0]
        # A spreadsheet starts with a sheet's name or its first row, and neither is a title.
        is_title = (
            len(first_line) <= _MAX_TITLE_LINE_LENGTH and self.suffix not in SPREADSHEET_SUFFIXES
        )
        title_candidates = (
            "" if _PLACEHOLDER_TITLE.fullmatch(self.title) else self.title,
            first_line if is_title else "",
            unquote(url.partition("?")[0].rpartition("/")[2]),
        )
        title = next(filter(None, map(normalize_text, title_candidates)), "")
        meta_tags = {
            "author": "" if _PLACEHOLDER_AUTHOR.fullmatch(self.author) else self.author,
            "date": self.creation_date,
        }
        links = dict.fromkeys([*self.links, *_BARE_URL.findall(text)])
        lines = [
            f"<title>{escape(title)}</title>",
            *(
                f'<meta name="{name}" content="{escape(value)}">'
                for name, value in meta_tags.items()
                if value
            ),
            html,
            *(f'<a href="{escape(link)}"></a>' for link in links),
        ]
        return build_page_prefix(MEDIA_TYPES[self.suffix]) + _INVALID_CHARACTER.sub(
            "", "\n".join(lines)
        )
