"""WARC_DIR archives each request and response as it was sent."""

import gzip
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from urllib.error import URLError
from urllib.request import ProxyHandler, build_opener

import pytest
from warcio import ArchiveIterator

from tests.cluster.conftest import create_tree_site
from tests.project import wait_until
from tests.redis_server import find_free_port
from tests.web import Response, generate_text, make_html, make_redirect

GBK = "<meta charset=gbk><p>你好，世界".encode("gbk")
LARGE = f"<p>{generate_text(1, 200_000)}".encode()


def send_chunked(request):
    request.send_head(headers={"Transfer-Encoding": "chunked"})
    request.wfile.write(b"5\r\n<p>in\r\n7\r\n chunks\r\n0\r\n\r\n")


def serve_with_etag(request):
    if request.headers["If-None-Match"] == '"7"':
        return Response("", 304, {"ETag": '"7"'})
    return Response("<p>tagged", 200, {"ETag": '"7"'})


def start_sample_site(web):
    return web.start_site(
        {
            "/robots.txt": Response("User-agent: *\nDisallow: /no", content_type="text/plain"),
            "/": make_html("/old", "/chunks", "/tagged", "/missing", "/large", "/no"),
            "/old": make_redirect("/older", 301),
            "/older": make_redirect("/gbk"),
            "/gbk": Response(
                gzip.compress(GBK), 200, {"Content-Encoding": "gzip", "X-By": "\xc4\xe3"}
            ),
            "/chunks": send_chunked,
            "/tagged": serve_with_etag,
            "/large": LARGE,
        }
    )


def read_verified_records(directory):
    """Check the digests, and return each record's headers and raw block, by type and URL."""
    paths = sorted(directory.glob("*.warc.gz"))
    check = subprocess.run(
        [Path(sys.executable).with_name("warcio"), "check", "-v", *paths],
        capture_output=True,
        text=True,
    )
    assert check.returncode == 0 and "digest pass" in check.stdout, check.stdout
    records = {}
    for path in paths:
        with path.open("rb") as file:
            for record in ArchiveIterator(file, no_record_parse=True):
                key = record.rec_type, record.rec_headers["WARC-Target-URI"]
                records.setdefault(key, []).append((record.rec_headers, record.raw_stream.read()))
    return records


def test_raw_messages_are_archived_and_unchanged_pages_are_revisit_records(web, project):
    site = start_sample_site(web)
    project.crawl(site, JOBDIR=None)
    for _ in range(2):
        project.crawl(site, JOBDIR=None, WARC_DIR="warc", WARC_MAX_BYTES=2000)
    records = read_verified_records(project.directory / "warc")
    assert len(records["warcinfo", None]) > 2 and not [*project.directory.glob("warc/*.open")]

    def get_block(path, record_type="response"):
        return records[record_type, site.url(path)][0][1]

    assert get_block("/robots.txt").endswith(b"Disallow: /no")
    assert get_block("/old").startswith(b"HTTP/1.1 301 Moved Permanently\r\n")
    assert b"\r\nLocation: /older\r\n" in get_block("/old") and b" 404 " in get_block("/missing")
    assert get_block("/gbk").endswith(b"X-By: \xc4\xe3\r\n\r\n" + site.routes["/gbk"].body)
    assert get_block("/chunks").endswith(
        b"\nX-Crawler-Transfer-Encoding: chunked\r\n\r\n<p>in chunks"
    )
    assert get_block("/large").endswith(LARGE) and get_block("/tagged").endswith(b"<p>tagged")
    assert get_block("/tagged", "metadata").startswith(
        b"status-line: HTTP/1.1 304 Not Modified\r\n"
    )
    gbk_requests = [request for request in site.requests if request.path == "/gbk"]
    sent_headers = gbk_requests[1].headers.items()
    lines = ["GET /gbk HTTP/1.1", *(f"{name}: {value}" for name, value in sent_headers), "", ""]
    assert get_block("/gbk", "request") == "\r\n".join(lines).encode()
    for path, profile in (("/large", "identical-payload-digest"), ("/tagged", "not-modified")):
        [(original, _)], [(revisit, _)] = (
            records[record_type, site.url(path)] for record_type in ("response", "revisit")
        )
        assert revisit["WARC-Profile"].endswith(profile)
        assert revisit["WARC-Refers-To"] == original["WARC-Record-ID"]
        assert revisit["WARC-Payload-Digest"] == original["WARC-Payload-Digest"]


@pytest.mark.long
def test_kills_leave_valid_files_with_every_stored_page(web, project):
    site, urls = create_tree_site(web, 150)
    settings = {"WARC_DIR": "warc", "WARC_MAX_BYTES": 20_000, "DOWNLOAD_DELAY": 0.005}
    for request_count in (20, 60, 100):
        run = project.start_crawl(site, **settings)
        wait_until(lambda request_count=request_count: len(site.paths) > request_count)
        run.process.kill()
        run.wait(-signal.SIGKILL)
        for path in project.directory.glob("warc/*.open"):
            path.write_bytes(path.read_bytes() + gzip.compress(b"WARC/1.0 torn")[:15])
    project.crawl(site, **settings)
    records = read_verified_records(project.directory / "warc")
    archived_urls = {url for record_type, url in records if record_type == "response"}
    assert archived_urls == urls | {site.url("/robots.txt")}
    assert not [*project.directory.glob("warc/*.open")]


SPIDER = """
from searchengine.spiders.portal import PortalSpider

class Member(PortalSpider):
    name = "member"

    async def sign_in(self):
        await self.submit_login("{url}", {{"user": "me", "pass": "hunter-form"}})
"""


def test_no_credential_is_written(web, project):
    form = "<form method=post action=/in><input name=user><input type=password name=pass></form>"
    site = web.start_site({"/": make_html("/a"), "/a": "<p>inside", "/login": form})
    site.routes["/in"] = make_redirect("/", Set_Cookie="sid=hunter-session")
    (project.directory / "member.py").write_text(SPIDER.format(url=site.url("/login")))
    (project.directory / "jar").write_text(f"{site.address}\tFALSE\t/\tFALSE\t0\tc\thunter-jar\n")
    project.crawl(
        site,
        command=("runspider", "member.py"),
        WARC_DIR="warc",
        COOKIES_FILE="jar",
        HOST_HEADERS=f'{{"{site.address}": {{"X-Member": "hunter-host"}}}}',
        DEFAULT_REQUEST_HEADERS='{"X-Api-Key": "hunter-key"}',
        HTTPAUTH_USER="me",
        HTTPAUTH_PASS="hunter",
        HTTPAUTH_DOMAIN=site.address,
    )
    assert str(site.requests[-1].headers).count("hunter") == 4
    [archive] = (
        gzip.decompress(path.read_bytes()) for path in project.directory.glob("warc/*.warc.gz")
    )
    assert b"POST /in" in archive and b"<p>inside" in archive
    assert b"hunter" not in archive and b"Basic" not in archive


@pytest.mark.parametrize("directory", ["file", "file/below"])
def test_unusable_warc_directory_is_reported(web, project, directory):
    (project.directory / "file").touch()
    site = web.start_site()
    assert (
        "WARC_DIR: cannot use" in project.crawl(site, WARC_DIR=directory, expected_status=1).output
    )
    assert not site.requests


@pytest.mark.servers
def test_pywb_replays_a_site_through_its_redirects_and_revisits(web, project):
    site = start_sample_site(web)
    port = find_free_port()
    directory = project.directory
    for _ in range(2):
        project.crawl(site, JOBDIR=None, WARC_DIR="warc")
        time.sleep(1)
    site.stop()
    for arguments in (["init", "crawl"], ["add", "crawl", *directory.glob("warc/*.warc.gz")]):
        subprocess.run(["wb-manager", *arguments], cwd=directory, check=True)
    command = ["wayback", "--bind", "127.0.0.1", "--port", str(port)]

    def replay_path(path):
        address = f"http://127.0.0.1:{port}/crawl/2100mp_/{site.url(path)}"
        with suppress(URLError), build_opener(ProxyHandler({})).open(address) as response:
            return response.url.rpartition("/")[2], response.read()

    with subprocess.Popen(command, cwd=directory) as server:
        try:
            name, body = wait_until(lambda: replay_path("/old"))
            assert name == "gbk" and "你好，世界".encode("gbk") in body
            for path, text in (
                ("/chunks", b"in chunks"),
                ("/tagged", b"tagged"),
                ("/large", LARGE),
            ):
                assert text in replay_path(path)[1]
        finally:
            server.kill()
