"""Detection, conversion and storage of PDF, Office, text and Markdown files."""

import io
import os
import signal
import tarfile
import zipfile
import zlib
from contextlib import suppress
from pathlib import Path

import pytest

from searchengine.extract.documents.convert import convert_document
from searchengine.extract.documents.formats import MEDIA_TYPES, detect_document_kind
from searchengine.extract.text import PageText
from searchengine.search.query.searcher import Searcher
from tests.documents.make_samples import ARCHIVE_PATH, CHINESE, ENGLISH
from tests.formats import read_shard
from tests.project import wait_until
from tests.web import Response, make_html

with tarfile.open(ARCHIVE_PATH) as archive:
    FILES = {entry.name: archive.extractfile(entry).read() for entry in archive}
FILES["sample.txt"] = f"Notes\n\nquokkatxt <b>\n{CHINESE}".encode("gbk")
FILES["sample.md"] = f"# Notes\n\nquokkamd [next](/linked)\n\n{CHINESE}".encode()
PDF = FILES["sample.pdf"]
OCTET_STREAM = "application/octet-stream"


def serve_files(web, files):
    """Start a site that links to `files`, which maps a name to a body and its Content-Type."""
    routes = {
        f"/{name}": Response(body, content_type=content_type)
        for name, (body, content_type) in files.items()
    }
    return web.start_site({"/": make_html(*routes), "/linked": make_html(text="linked"), **routes})


def convert_to_article(body, content_type=OCTET_STREAM, url="http://h/file"):
    html, cause, _ = convert_document(
        body, detect_document_kind(body, content_type.partition(";")[0], url), content_type, url, 0
    )
    return cause or PageText(html.encode(), url).build_article()


def test_each_format_is_stored_as_a_page_and_indexed(web, project):
    site = serve_files(
        web,
        {f"sample.{suffix}": (FILES[f"sample.{suffix}"], OCTET_STREAM) for suffix in MEDIA_TYPES},
    )
    run = project.crawl(site, scope="host", DOCUMENTS_ENABLED=1)
    assert "Passed over" not in run.output
    assert site.url("/linked") in project.read_pages()
    assert all(body.decode() for _, _, body in read_shard(project.data_directory))
    (project.data_directory / "catalog.sqlite").unlink()
    project.start("verify", "--rebuild").wait()
    project.start("index").wait()
    searcher = Searcher(project.data_directory)
    pages = project.read_pages()
    for suffix, media_type in MEDIA_TYPES.items():
        url = site.url(f"/sample.{suffix}")
        assert [result.url for result in searcher.search(f"quokka{suffix}").results] == [url]
        assert (pages[url].media_type, CHINESE in pages[url].text) == (media_type, True)
    assert searcher.search('"停歇觅食"', fold=False).total == len(MEDIA_TYPES)


@pytest.mark.parametrize("name", ["sample.pdf", "restricted.pdf", "sample.docx", "sample.odt"])
def test_conversion_preserves_structure_and_links(name):
    html, _, _ = convert_document(
        FILES[name], detect_document_kind(FILES[name], "", ""), "", "http://h/", 0
    )
    assert 'href="http://docs.test/appendix"' in html and "<script" not in html
    article = convert_to_article(FILES[name])
    assert article.title == "Estuary survey"
    assert f"\n\n{ENGLISH}\n\n{CHINESE}\n\n" in article.text
    assert "<script>alert(1)</script>" in article.text
    assert article.markdown.startswith("# Wading birds\n") and "\n## Counts\n" in article.markdown


def test_format_is_detected_by_content_despite_content_type(web, project):
    files = {
        "download?id=1": (PDF, "text/html"),
        "download?id=2": (FILES["sample.docx"], "application/x-download"),
        "sheet.pdf": (FILES["sample.xlsx"], "application/pdf"),
        "sign-in.pdf": (b"<!DOCTYPE html><p>Please sign in", "application/pdf"),
        "archive": (make_zip({"a.bin": b"x"}), "application/zip"),
        "noise": (bytes(range(256)), "text/plain"),
        "data": (b"{}", "application/json"),
    }
    site = serve_files(web, files)
    project.crawl(site, scope="host", DOCUMENTS_ENABLED=1)
    media_types = {
        url.removeprefix(site.url()): document.media_type
        for url, document in project.read_pages().items()
    }
    assert media_types == {
        "": "text/html",
        "download?id=1": "application/pdf",
        "download?id=2": MEDIA_TYPES["docx"],
        "sheet.pdf": MEDIA_TYPES["xlsx"],
        "sign-in.pdf": "text/html",
    }
    assert project.read_url_state(site.url("/archive")) == "done: refused: binary"


def make_zip(parts):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as package:
        for name, data in parts.items():
            package.writestr(name, data)
    return buffer.getvalue()


def make_pdf(content, repeat_count=1):
    """Return a one-page PDF whose content stream is `content`, `repeat_count` times."""
    # A full flush makes the compressed block self-contained, so it is compressed only once.
    compressor = zlib.compressobj(wbits=-zlib.MAX_WBITS)
    block = compressor.compress(content) + compressor.flush(zlib.Z_FULL_FLUSH)
    checksum = zlib.adler32(b"")
    for _ in range(repeat_count):
        checksum = zlib.adler32(content, checksum)
    stream = b"\x78\x9c" + block * repeat_count + compressor.flush() + checksum.to_bytes(4)
    return b"""%%PDF-1.4
1 0 obj <</Type/Catalog/Pages 2 0 R>> endobj 2 0 obj <</Type/Pages/Kids[3 0 R]/Count 1>> endobj
3 0 obj <</Type/Page/Parent 2 0 R/MediaBox[0 0 600 800]/Contents 4 0 R/Resources<</Font<</F
<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>>>>>>> endobj
4 0 obj <</Length %d/Filter/FlateDecode>> stream
%s
endstream endobj trailer <</Root 1 0 R>>""" % (len(stream), stream)


SLOW_PDF = make_pdf(b"BT /F 9 Tf 9 9 Td (word) Tj ET\n" * 15_000, repeat_count=100)


def test_each_conversion_failure_has_its_cause_and_affects_no_other_file(web, project):
    files = {
        "truncated.pdf": (PDF[:300], "error: broken document"),
        "noise.pdf": (bytes(range(256)), "error: broken document"),
        "truncated.docx": (FILES["sample.docx"][:2000], "error: broken document"),
        "encrypted.pdf": (FILES["encrypted.pdf"], "error: encrypted"),
        "scanned.pdf": (FILES["scanned.pdf"], "error: scanned"),
        "blank.pdf": (make_pdf(b""), "error: no text"),
        "slow.pdf": (SLOW_PDF, "error: too complex"),
        "long.txt": (b"<" * 300_000, "error: too large"),
        "valid.pdf": (PDF, "done: stored"),
    }
    site = serve_files(web, {name: (body, OCTET_STREAM) for name, (body, _) in files.items()})
    limits = {"DOCUMENT_MAX_SECONDS": 1, "DOWNLOAD_MAXSIZE": 1_000_000}
    run = project.crawl(site, scope="host", DOCUMENTS_ENABLED=1, **limits)
    states = {name: project.read_url_state(site.url(f"/{name}")) for name in files}
    assert all(
        states[name].startswith(expected_state) for name, (_, expected_state) in files.items()
    ), states
    assert "3 URLs, for broken document" in run.output


def test_converter_memory_limit_is_enforced(web, project):
    bomb = make_pdf(b" " * 1_000_000, repeat_count=400)
    site = serve_files(web, {"bomb.pdf": (bomb, OCTET_STREAM), "valid.pdf": (PDF, OCTET_STREAM)})
    project.crawl(site, scope="host", DOCUMENTS_ENABLED=1, DOCUMENT_MAX_MEMORY_BYTES=200 << 20)
    assert "DOCUMENT_MAX_MEMORY_BYTES" in project.read_url_state(site.url("/bomb.pdf"))
    assert project.read_url_state(site.url("/valid.pdf")) == "done: stored"


def test_converter_exits_with_killed_crawl_and_resume_keeps_documents_enabled(web, project):
    def find_converter_stat_paths():
        tasks = Path(f"/proc/{run.process.pid}/task").glob("*/children")
        with suppress(OSError):
            children = [Path("/proc", pid) for task in tasks for pid in task.read_text().split()]
            return [
                child / "stat"
                for child in children
                if b"convert" in (child / "cmdline").read_bytes()
            ]

    site = serve_files(web, {"a.pdf": (SLOW_PDF, OCTET_STREAM)})
    run = project.start_crawl(site, scope="host", DOCUMENTS_ENABLED=1)
    stat_path, *_ = wait_until(find_converter_stat_paths)
    # After 100 clock ticks of user time, the converter is past its imports and is converting.
    wait_until(lambda: int(stat_path.read_text().split()[13]) > 100)
    os.kill(run.process.pid, signal.SIGKILL)
    run.wait(None)
    wait_until(lambda: not stat_path.exists() or stat_path.read_text().split()[2] == "Z", 5)
    site.routes["/a.pdf"] = Response(PDF, content_type=OCTET_STREAM)
    project.crawl()
    assert site.url("/a.pdf") in project.read_pages()


def test_disabled_documents_are_counted_and_stored_ones_are_retained(web, project):
    files = {
        "a.pdf": (PDF, OCTET_STREAM),
        "get": (PDF + b"\n", "application/pdf"),
        "b.txt": (b"x", "text/plain"),
    }
    site = serve_files(web, files | {"mislabelled": (PDF + b"\n\n", "text/html")})
    site.routes["/linked"] = make_html("/a.pdf", "/c.png", "http://other.test/d.pdf")
    site.routes["/"] += make_html("/linked")
    run = project.crawl(site, scope="host", JOBDIR="first")
    assert "Passed over 4 documents" in run.output and "DOCUMENTS_ENABLED=1" in run.output
    assert "/a.pdf" not in site.paths
    project.crawl(site, scope="host", JOBDIR="second", DOCUMENTS_ENABLED=1)
    stored_urls = set(project.read_pages())
    assert len(stored_urls) == 6
    project.crawl(site, scope="host", JOBDIR="third")
    assert set(project.read_pages()) == stored_urls


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "gbk"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_plain_text_is_decoded_in_any_encoding_and_line_ending(encoding, line_end):
    text = f"湿地笔记\n\n{CHINESE}\n1 < 2"
    article = convert_to_article(text.replace("\n", line_end).encode(encoding), "text/plain")
    assert (article.title, article.text, article.language) == ("湿地笔记", text, "zh")


def test_markdown_front_matter_is_parsed_and_raw_html_is_escaped():
    text = (
        '---\ntitle: "Notes"\ndate: 2024-05-01\nauthor: Lu Xun\n---\n## Part\n\n- one\n- two\n\n'
        "<meta name=robots content=noindex><script>x</script>\n\n```\nif a < b:\n    pass\n```"
    )
    html, _, _ = convert_document(text.encode(), "md", "", "http://h/a.md", 0)
    assert "<script" not in html and "<meta name=robots" not in html
    article = convert_to_article(text.encode(), "text/markdown")
    assert (article.title, article.published, article.author) == ("Notes", "2024-05-01", "Lu Xun")
    assert article.markdown.startswith("## Part\n\n- one\n- two\n")
    assert article.markdown.endswith("```\nif a < b:\n    pass\n```")
