"""Parses seed lists: the `seeds` argument, text files, and tables such as top-site lists."""

import csv
import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from w3lib.encoding import read_bom

from searchengine.errors import InvalidInputError
from searchengine.urls.user_input import (
    MAX_INPUT_LENGTH,
    SCHEME_PREFIX,
    has_plausible_host,
    looks_like_url,
    parse_user_url,
    quote_redacted,
    strip_userinfo,
)

# The header names of a seed column, in order of preference.
_COLUMN_HEADERS = [
    re.compile(r"\b(?:url|uri|link|address|homepage)s?\b|网址|網址|链接|連結|地址"),
    re.compile(r"\b(?:domain|host|hostname|origin|seed)s?\b|域名"),
    re.compile(r"\b(?:site|website)s?\b(?! (?:name|title))|网站(?!名)|站点(?!名)"),
]
# The number of title and header lines that may precede the first seed.
_MAX_PREAMBLE_LINES = 5
_COMMENT = re.compile(r"\s+#.*")
# A spreadsheet's error value, such as #N/A, starts a row and not a comment.
_IGNORED_LINE = re.compile(r'"?#(?!N/A|[A-Z/0]+[!?]"?[,;\t])|sep=')
_SEPARATOR = re.compile(r'[\s,;|"，、；]')
_is_single_url = re.compile(r"https?://[!#-+\--:<-?A-{]++").fullmatch
_MAX_CACHED_ORIGINS = 120_000
_DELIMITERS = "\t,;|，、； "
# Where a URL ends and a site's name begins: at whitespace, or at a comma or semicolon that follows
# a trailing slash or page suffix, or that precedes text which cannot be part of a path.
_URL_CELL_END = re.compile(
    r"[\s|，、；]|(?<=/)[,;]|[,;](?=[\s\"]|[^\x00-\x7f]|[^/?=&.]*$(?<!\d))"
    r"|(?:(?<=\.html)|(?<=\.htm)|(?<=\.php))[,;](?![^/]*=)"
)
_URL_WITH_PATH = re.compile(r"(?:\w+://)?[^/,;|，、；\s\"]+[/?]")


def _split_seed_list(text: str) -> list[str]:
    """Split `text` at commas and line breaks, except at commas inside a URL's path or query."""
    seeds: list[str] = []
    for raw_item in re.split(r"[,，、\n]|[\s;；]+(?=https?://)", text):
        item = raw_item.strip()
        may_continue_url = (
            seeds and item and _URL_WITH_PATH.match(seeds[-1]) and not SCHEME_PREFIX.match(item)
        )
        if may_continue_url and (
            not has_plausible_host(item) or ("?" in seeds[-1] and item == raw_item)
        ):
            seeds[-1] += "," + raw_item
        elif item:
            seeds.append(item)
    return seeds


def parse_seed_argument(text: str) -> list[str] | Path:
    """Return the normalized seeds in the argument `text`, or the path of the file that it names."""
    if path := _find_existing_path(text.strip()):
        if not path.is_file():
            raise InvalidInputError(f"seeds: {text} is not a regular file")
        return path.resolve()
    try:
        seeds = list(map(_parse_inline_seed, _split_seed_list(strip_userinfo(text))))
    except ValueError as error:
        raise InvalidInputError(f"seeds: {error}") from None
    if not seeds:
        raise InvalidInputError("seeds: the list is empty")
    return seeds


def _parse_inline_seed(text: str) -> str:
    if not _is_seed(text):
        raise ValueError(
            f"there is no file {quote_redacted(text)}, and it is not a URL or a host name"
        )
    return parse_user_url(text)


def _find_existing_path(text: str) -> Path | None:
    try:
        path = Path(text).expanduser()
        return path if text and path.exists() else None
    except OSError, ValueError, RuntimeError:
        return None


def read_seed_file(path: Path, *, origins_only: bool = False) -> Iterator[str]:
    """Yield the normalized seeds in the file at `path`, which is a list or a table.

    With `origins_only`, an earlier seed with the same origin may be yielded instead of a later one,
    which is several times as fast.
    """
    lines = _iter_lines(path)
    first_line, column_index = _skip_preamble(path, lines)
    urls_by_origin: dict[str, str] = {}
    for line_number, line in chain([first_line], lines):
        origin = line[: line.find("/", 8) + 1] if origins_only and _is_single_url(line) else ""
        if origin in urls_by_origin:
            yield urls_by_origin[origin]
            continue
        try:
            for url in map(parse_user_url, _find_seed_cells(strip_userinfo(line), column_index)):
                yield url
            if origin and len(urls_by_origin) < _MAX_CACHED_ORIGINS:
                urls_by_origin[origin] = url
        except ValueError as error:
            raise InvalidInputError(f"{path}, line {line_number}: {error}") from None


def _skip_preamble(
    path: Path, lines: Iterator[tuple[int, str]]
) -> tuple[tuple[int, str], int | None]:
    """Consume the title and header `lines`. Return the first data line and the seed column index.

    A file without seeds or a header has no preamble: its first line is returned, so that it is
    reported as an invalid seed.
    """
    preamble: list[tuple[int, str]] = []
    column_index = None
    for line_number, line in lines:
        cells = _split_cells(line)
        if any(map(_is_seed, cells)) or len(preamble) == _MAX_PREAMBLE_LINES or _is_data_line(line):
            return (line_number, line), column_index
        preamble.append((line_number, line))
        column_index = _find_seed_column(cells, column_index)
    if not preamble or column_index is not None:
        raise InvalidInputError(f"{path} contains no seeds")
    return preamble[0], None


def _is_seed(cell: str) -> bool:
    """Return whether `cell` is a URL or a host name, as opposed to a name such as `Vue.js`."""
    return bool(SCHEME_PREFIX.match(cell)) or has_plausible_host(cell)


def _is_data_line(line: str) -> bool:
    """Return whether `line` is meant as a seed, perhaps a malformed one, and not as a title."""
    is_host_label = re.fullmatch(r"[a-z0-9-]+", line) and _find_seed_column([line], None) is None
    return bool(is_host_label or re.search(r"://|\x00|^[^\s,;]*\.[a-z]\S*$|^\d+[,;\t]", line))


def _iter_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Yield the number and text of each line at `path`, without blank lines and comments."""
    try:
        with path.open("rb") as binary_file:
            encoding, _ = read_bom(binary_file.read(4))
        with path.open(encoding=encoding or "utf-8", errors="replace") as file:
            for line_number, line in enumerate(
                iter(lambda: file.readline(MAX_INPUT_LENGTH), ""), 1
            ):
                if len(line) == MAX_INPUT_LENGTH:
                    raise InvalidInputError(
                        f"{path}, line {line_number}: longer than {MAX_INPUT_LENGTH} characters"
                    )
                line = line.strip().strip("\ufeff\u200b\x1a")
                if line.strip(',;"\t ') and not _IGNORED_LINE.match(line):
                    yield line_number, _COMMENT.sub("", line) if "#" in line else line
    except OSError as error:
        raise InvalidInputError(f"seeds: cannot read {path}: {error.strerror}") from None


def _split_cells(line: str) -> list[str]:
    delimiter = next((character for character in _DELIMITERS if character in line), ",")
    if '"' not in line:
        return [cell.strip() for cell in line.split(delimiter)]
    return [*map(str.strip, next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)))]


def _find_seed_column(cells: list[str], default: int | None) -> int | None:
    names = [cell.lower().replace("_", " ") for cell in cells]
    indexes = (
        index
        for pattern in _COLUMN_HEADERS
        for index, name in enumerate(names)
        if pattern.search(name)
    )
    return next(indexes, default)


def _find_seed_cells(line: str, column_index: int | None) -> list[str]:
    """Return the unparsed seeds in `line`, or else the text to report as invalid."""
    if not _SEPARATOR.search(line):
        return [line]
    cells = _split_cells(line)
    if (
        column_index is not None
        and column_index < len(cells)
        and looks_like_url(cells[column_index])
    ):
        return [cells[column_index]]
    if column_index is None and "\t" not in line and _URL_WITH_PATH.match(line):
        # A comma or semicolon may be part of a URL, so `cells` cannot be trusted.
        return [_URL_CELL_END.split(seed, maxsplit=1)[0] for seed in _split_seed_list(line)]
    if cells[0] and all(map(_is_seed, filter(None, cells))):
        return list(filter(None, cells))
    absolute_urls = [*filter(SCHEME_PREFIX.match, cells)]
    candidates = absolute_urls or [*filter(_is_seed, cells)] or [*filter(looks_like_url, cells)]
    # A line with only spaces as delimiters may be a sentence that mentions a host.
    is_table_row = " " not in line or any(delimiter in line for delimiter in _DELIMITERS[:-1])
    if candidates and (
        absolute_urls or is_table_row or len(cells) == 2 or looks_like_url(cells[0])
    ):
        return candidates[:1]
    return cells[1:] if len(cells) == 2 and cells[0].isdigit() else [line]
