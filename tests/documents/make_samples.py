"""`python -m tests.documents.make_samples` writes samples.tar.xz.

It requires LibreOffice, qpdf, poppler and a Chinese font. Each sample contains a unique search
term, which is `quokka` followed by the file's suffix.
"""

import subprocess
import tarfile
from pathlib import Path
from tempfile import TemporaryDirectory

ARCHIVE_PATH = Path(__file__).with_name("samples.tar.xz")
CHINESE = (
    "长江口的湿地是候鸟迁徙途中最重要的落脚点之一，每年秋天都有数十万只水鸟在这里停歇觅食，"
    "观察员从清晨一直记录到黄昏，直到潮水把滩涂完全淹没为止。"
)
ENGLISH = (
    "The survey of the estuary took three autumns, and in each of them the observers counted the "
    "wading birds from dawn until the tide had covered the whole of the mudflats again."
)
_NAMESPACES = " ".join(
    f'xmlns:{name}="urn:oasis:names:tc:opendocument:xmlns:{name}:1.0"'
    for name in ("office", "text", "table", "meta", "style")
)
_FLAT_ODF_TEMPLATE = f"""<?xml version="1.0" encoding="UTF-8"?><office:document {_NAMESPACES}
xmlns:draw="urn:oasis:names:tc:opendocument:xmlns:drawing:1.0"
xmlns:svg="urn:oasis:names:tc:opendocument:xmlns:svg-compatible:1.0"
office:mimetype="application/vnd.oasis.opendocument.{{0}}"><office:body>
<office:{{0}}>{{1}}</office:{{0}}></office:body></office:document>"""
_HTML = f"""<meta charset=utf-8><title>Estuary survey</title><h1>Wading birds</h1>
<p>{ENGLISH}</p><p>{CHINESE}</p><h2>Counts</h2><p>WORD &lt;script&gt;alert(1)&lt;/script&gt;</p>
<table><tr><th>Bird<th>Count<tr><td>Dunlin<td>4200</table>
<p><a href="http://docs.test/appendix">The appendix</a></p>"""


def _make_row(*cells):
    texts = "".join(
        f"<table:table-cell><text:p>{cell}</text:p></table:table-cell>" for cell in cells
    )
    return f"<table:table-row>{texts}</table:table-row>"


_ROWS = _make_row("Bird", "Note") + _make_row("WORD", CHINESE)
_SHEET = _FLAT_ODF_TEMPLATE.format(
    "spreadsheet", f'<table:table table:name="Counts">{_ROWS}</table:table>'
)
_SLIDES = _FLAT_ODF_TEMPLATE.format(
    "presentation",
    '<draw:page><draw:frame svg:width="20cm" svg:height="9cm"><draw:text-box><text:p>WORD</text:p>'
    f"<text:p>{CHINESE}</text:p></draw:text-box></draw:frame></draw:page>",
)
_SOURCES = {
    "html": (_HTML, ["pdf", "docx", "doc", "odt", "rtf"]),
    "fods": (_SHEET, ["xlsx", "xls", "ods"]),
    "fodp": (_SLIDES, ["pptx", "ppt", "odp"]),
}


def main():
    with TemporaryDirectory() as directory, tarfile.open(ARCHIVE_PATH, "w:xz") as archive:

        def run_command(*command):
            subprocess.run(command, cwd=directory, check=True, stdout=subprocess.DEVNULL)

        for source_suffix, (text, suffixes) in _SOURCES.items():
            filter_options = ["--infilter=HTML (StarWriter)"] if source_suffix == "html" else []
            for suffix in suffixes:
                Path(directory, f"source.{source_suffix}").write_text(
                    text.replace("WORD", f"quokka{suffix}")
                )
                run_command(
                    "soffice",
                    "--headless",
                    *filter_options,
                    "--convert-to",
                    suffix,
                    f"source.{source_suffix}",
                )
                archive.add(Path(directory, f"source.{suffix}"), f"sample.{suffix}")
        run_command(
            "qpdf", "--encrypt", "secret", "secret", "256", "--", "source.pdf", "encrypted.pdf"
        )
        run_command("qpdf", "--encrypt", "", "secret", "256", "--", "source.pdf", "restricted.pdf")
        run_command("pdftoppm", "-png", "-gray", "-r", "30", "-singlefile", "source.pdf", "scanned")
        run_command("soffice", "--headless", "--convert-to", "pdf", "scanned.png")
        for name in ("encrypted.pdf", "restricted.pdf", "scanned.pdf"):
            archive.add(Path(directory, name), name)


if __name__ == "__main__":
    main()
