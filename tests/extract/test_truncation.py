"""Text within the extractor's limits is complete. Past them, the page is reported as truncated."""

from html import escape

import anydoc
import pytest
from warcio.archiveiterator import ArchiveIterator

from searchengine.console import snapshots
from searchengine.extract import blocks, dom
from searchengine.extract.documents.convert import (
    convert_document,
    render_markdown,
    render_spreadsheet,
)
from searchengine.extract.text import PageText
from searchengine.search.index.progress import IndexProgress
from searchengine.store import Corpus
from tests.documents.test_documents import FILES, make_zip
from tests.search.conftest import Engine, make_url
from tests.store.test_commands import export_corpus
from tests.store.test_exports import read_rows

SCHEMAS = "http://schemas.openxmlformats.org"
RELATIONSHIPS = f"{SCHEMAS}/officeDocument/2006/relationships"


def make_xlsx(table):
    """Return a workbook with one sheet of the strings in `table`."""

    def make_relationship(kind, target):
        return (
            f'<Relationships xmlns="{SCHEMAS}/package/2006/relationships">'
            f'<Relationship Id="r1" Type="{RELATIONSHIPS}/{kind}" Target="{target}"/>'
            "</Relationships>"
        )

    namespace = f'xmlns="{SCHEMAS}/spreadsheetml/2006/main"'
    cell = '<c t="inlineStr"><is><t>{}</t></is></c>'
    data = "".join(f"<row>{''.join(map(cell.format, map(escape, row)))}</row>" for row in table)
    return make_zip(
        {
            "[Content_Types].xml": f'<Types xmlns="{SCHEMAS}/package/2006/content-types"/>',
            "_rels/.rels": make_relationship("officeDocument", "xl/workbook.xml"),
            "xl/_rels/workbook.xml.rels": make_relationship("worksheet", "sheet.xml"),
            "xl/workbook.xml": f'<workbook {namespace} xmlns:r="{RELATIONSHIPS}"><sheets>'
            '<sheet name="Counts" sheetId="1" r:id="r1"/></sheets></workbook>',
            "xl/sheet.xml": f"<worksheet {namespace}><sheetData>{data}</sheetData></worksheet>",
        }
    )


def test_spreadsheet_of_30000_rows_is_exported_and_indexed_completely(tmp_path):
    table = [[f"row{row}column{column}" for column in range(6)] for row in range(30_000)]
    html, _, _ = convert_document(make_xlsx(table), "office", "", make_url("a.xlsx"), 16 << 20)
    engine = Engine(tmp_path / "data")
    engine.update_index({"a.xlsx": html})
    assert engine.find_urls("row29999column5") == ["a.xlsx"]
    [row] = read_rows(export_corpus(engine.data_dir, "pages.jsonl"))
    assert row["truncated"] is False
    assert [line.split("\t") for line in row["text"].splitlines() if line] == table
    assert row["markdown"].endswith(f"| {' | '.join(table[-1])} |")


def test_spreadsheet_renderer_agrees_with_the_markdown_parser():
    cells = [
        "a|b",
        "\\|",
        "end\\",
        "*a* _b_ `c`",
        "<b>&amp;\"'>",
        "",
        "a\nb",
        "[x](y)",
        "中\u2028文",
    ]
    workbook = make_xlsx([cells, cells[::-1], ["---"] * len(cells), ["short row"]])
    for body in (workbook, make_xlsx([cells]), FILES["sample.xls"], FILES["sample.ods"]):
        markdown = anydoc.to_markdown_bytes(body, anydoc.format_from_bytes(body))
        markdown += f"\n## Second sheet\n\n{markdown}"
        assert render_spreadsheet(markdown) == render_markdown(markdown)


@pytest.mark.parametrize("depth", [12, 150])
@pytest.mark.parametrize("indent", ["  ", "> "])
def test_deeply_nested_markdown_is_not_truncated(depth, indent):
    source = "".join(f"{indent * level}- item{level}\n" for level in range(depth)) + "\nlast"
    html, _, _ = convert_document(source.encode(), "md", "", make_url("a.md"), 0)
    words = [word for word in PageText(html.encode()).text.split() if word.isalnum()]
    assert words == [*(f"item{level}" for level in range(depth)), "last"]


@pytest.mark.parametrize(
    ("limit_name", "limit", "expected"),
    [
        ("MAX_BLOCKS", 3, "one two three"),
        ("MAX_BLOCKS", 2, "one two"),
        ("MAX_TEXT_LENGTH", 11, "one two three"),
        ("MAX_TEXT_LENGTH", 10, "one two thre"),
        ("MAX_TEXT_LENGTH", 6, "one two"),
    ],
)
def test_page_is_marked_only_past_a_limit(monkeypatch, limit_name, limit, expected):
    monkeypatch.setattr(blocks, limit_name, limit)
    html = b"<div><p>one<br>two<pre>three</pre><p> </div>"
    article = PageText(html, selector="body").build_article()
    assert article.text.split() == article.markdown.replace("`", "").split() == expected.split()
    assert article.truncated == (expected != "one two three")


def test_small_body_cannot_reach_a_limit():
    smallest_block = "<p>a"
    assert dom.SMALL_BODY_BYTES // len(smallest_block) <= blocks.MAX_BLOCKS
    assert dom.SMALL_BODY_BYTES <= blocks.MAX_TEXT_LENGTH


def test_truncated_page_is_reported_and_marked_in_each_format(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(dom, "MAX_TAGS", 100)
    padding = f"<!--{' ' * dom.SMALL_BODY_BYTES}-->"
    pages = {
        "truncated": f"<p>early{'<br>' * 200}{padding}late",
        "complete": f"<p>early{padding} late",
    }
    engine = Engine(tmp_path / "data")
    messages = []
    progress = IndexProgress()
    progress.log_message = messages.append
    engine.update_index(pages, progress=progress)
    [message] = messages
    assert message.startswith(f"Truncated: the text of {make_url('truncated')} ")
    assert engine.find_urls("late") == ["complete"]
    with Corpus(engine.data_dir) as corpus:
        assert [document.truncated for document in corpus] == [True, False]
    for name in ("pages.jsonl", "pages.parquet"):
        rows = read_rows(export_corpus(engine.data_dir, name))
        assert [row["truncated"] for row in rows] == [True, False]
    with export_corpus(engine.data_dir, "pages.warc.gz").open("rb") as file:
        headers = [record.rec_headers["Searchengine-Truncated"] for record in ArchiveIterator(file)]
    assert headers == [None, "true", None]
    assert capsys.readouterr().err.splitlines() == [message] * 3


def test_truncated_snapshot_has_a_notice(monkeypatch):
    assert "truncated" not in snapshots.sanitize_page(b"<p>text", make_url("a"), "utf-8")
    monkeypatch.setattr(snapshots, "MAX_PARSE_SECONDS", 0.001)
    assert "truncated" in snapshots.sanitize_page(b"<p>text" * 100_000, make_url("a"), "utf-8")
