"""Export the link graph as TSV, with a source and a target URL on each line."""

from typing import BinaryIO

from searchengine.export.source import ExportSource
from searchengine.urls.normalization import WEB_SCHEMES


def write_link_graph(source: ExportSource, file: BinaryIO) -> None:
    """Write a line to `file` for each link between web pages in `source`.

    In an export of changes, a page that is removed or has no links gets a line without a target.
    """
    file.write(b"source\ttarget\n")
    for row, urls in source.iter_current_rows():
        links = source.corpus.links(row.id)
        # A spreadsheet never evaluates a cell that starts with a web scheme and is printable.
        targets = [url for url in links if url.startswith(WEB_SCHEMES) and url.isprintable()]
        if targets or source.delta:
            prefix = f"{urls[0]}\t"
            file.write((prefix + f"\n{prefix}".join(targets) + "\n").encode())
    file.writelines(f"{page.url}\t\n".encode() for page in source.iter_removed_pages())
