"""Run a long crawl of an endless web with many faults, under limits on memory and open files.

It passes if there is no traceback, every admitted URL is in one of the four queues, every finished
URL has a reason, and no host received two requests closer together than the delay.
"""

import argparse
import gzip
import random
import socket
import sqlite3
import time
from contextlib import closing
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from bench.harness.process import read_memory_bytes
from bench.harness.table import Table
from tests.processes import list_descendants
from tests.project import CommandRun, Project
from tests.web import (
    Response,
    Site,
    Web,
    generate_text,
    hang_until_disconnect,
    make_html,
    make_redirect,
    reset_connection,
)

_DELAY_SECONDS = 0.5
_DATA_LIMIT_BYTES = 1 << 30
_FAULT_PROBABILITY = 0.06
_PROGRESS_ROW_COUNT = 10
# Assigned to the sites in rotation.
_ROBOTS_ROUTES = [
    *["User-agent: *\nDisallow: /no\nSitemap: /map.xml"] * 16,
    hang_until_disconnect,
    reset_connection,
    Response("", 500),
]


def _send_oversized_body(request):
    request.send_head()
    for _ in range(10_000):
        request.wfile.write(b"<p>more" * 10_000)


def _send_slow_body(request):
    request.send_head()
    for _ in range(200):
        request.wfile.write(b"x")
        time.sleep(1)


def _send_truncated_body(request):
    request.send_head(headers={"Content-Length": 999})
    request.wfile.write(b"<p>part")


def _send_random_bytes(request):
    request.wfile.write(random.Random(request.path).randbytes(300))


def _build_faults(closed_port_url: str) -> list:
    """Return every kind of faulty response, each as a ``Response`` or a request handler."""
    return [
        hang_until_disconnect,
        reset_connection,
        _send_oversized_body,
        _send_slow_body,
        _send_truncated_body,
        _send_random_bytes,
        Response(gzip.compress(bytes(100 << 20)), headers={"Content-Encoding": "gzip"}),
        *(Response("", status) for status in (404, 500, 503)),
        Response("", 429, {"Retry-After": "3"}),
        Response(b"\x1f\x8bbroken", headers={"Content-Encoding": "gzip"}),
        Response(random.Random(0).randbytes(9000)),
        Response(bytes(1 << 20), content_type="video/mp4"),
        Response("<div>" * 100_000),
        Response('<meta name="robots" content="none">'),
        make_redirect("/loop"),
        make_redirect(Path(__file__).as_uri()),
        make_redirect(closed_port_url),
    ]


def _serve_page(origins: list[str], faults: list, request):
    """Respond with a trap, a sitemap, one of ``faults``, or a page of new links to ``origins``.

    The response depends only on the request's URL.
    """
    host = request.headers["Host"]
    rng = random.Random(host + request.path)
    if request.path.startswith(("/nest", "/cal")):
        return make_html("x/", f"/cal/{len(request.path) + rng.randrange(9000)}/01")
    if request.path == "/map.xml":
        return "".join(f"http://{host}/m{index}\n" for index in range(500))
    if request.path != "/" and rng.random() < _FAULT_PROBABILITY:
        fault = rng.choice(faults)
        return fault(request) if callable(fault) else fault
    links = [f"/p{rng.randrange(10**9)}" for _ in range(10)] + ["/nest/", "/no", "/a.zip"]
    links += [f"{rng.choice(origins)}/p{rng.randrange(10**9)}" for _ in range(3)]
    links.append(f"http://h{rng.randrange(2000)}.{rng.choice(['gone', 'hangs'])}.test/")
    text = f"新闻 {generate_text(rng.random(), 3)} " * 200
    body = make_html(*links, text=text).encode("gbk")
    return Response(body, content_type="text/html; charset=gb2312")


def start_sites(web: Web, host_count: int, closed_port_url: str) -> list[Site]:
    """Start ``host_count`` endless sites that link to each other."""
    origins = []
    default_route = partial(_serve_page, origins, _build_faults(closed_port_url))
    sites = []
    for index in range(host_count):
        robots_route = _ROBOTS_ROUTES[index % len(_ROBOTS_ROUTES)]
        routes = {"/robots.txt": robots_route, "/loop": make_redirect("/loop")}
        sites.append(web.start_site(routes, default=default_route))
        origins.append(sites[-1].url(""))
    return sites


def print_progress(project: Project, run: CommandRun, seconds: int) -> None:
    """Print the queue sizes of ``run`` and its processes' total usage, over ``seconds``."""
    headings = (
        "Seconds",
        "Processes",
        "Resident MB",
        "Coordinator MB",
        "Open files",
        "Waiting",
        "Done",
        "Error",
    )
    table = Table(*headings, label_count=0)
    for row_number in range(1, _PROGRESS_ROW_COUNT + 1):
        time.sleep(seconds / _PROGRESS_ROW_COUNT)
        counters = project.read_counters()
        pids = [run.process.pid, *list_descendants(run.process.pid)]
        table.print_row(
            row_number * seconds // _PROGRESS_ROW_COUNT,
            len(pids),
            sum(read_memory_bytes(pid, "VmRSS") for pid in pids) >> 20,
            read_memory_bytes(run.process.pid, "VmRSS") >> 20,
            sum(1 for pid in pids for _ in Path(f"/proc/{pid}").glob("fd/*")),
            *(counters[queue] for queue in ("waiting", "done", "error")),
        )


def check_crawl(project: Project, run: CommandRun, sites: list[Site]) -> bool:
    """Print the violations of each invariant by the finished ``run``. Return whether it passed."""
    counters = project.read_counters()
    with closing(sqlite3.connect(project.job_directory / "frontier.sqlite")) as database:
        url_count, missing_reason_count = database.execute(
            "SELECT count(*), sum(queue > 1 AND reason = '') FROM urls"
        ).fetchone()
    prefixes = ("error/", "refused/")
    print({name: count for name, count in counters.items() if name.startswith(prefixes)})
    intervals = [interval for site in sites for interval in site.get_request_intervals()]
    violations = {
        "exit status": run.process.returncode,
        "tracebacks": run.output.count("Traceback"),
        "URLs in no queue": url_count - counters["waiting"] - counters["done"] - counters["error"],
        "URLs with no reason": missing_reason_count,
        "intervals under the delay": sum(interval < _DELAY_SECONDS for interval in intervals),
        "exit status of verify": project.start("verify").wait(None).process.returncode,
    }
    print(f"{url_count} URLs;", ", ".join(f"{name}: {count}" for name, count in violations.items()))
    return not any(violations.values())


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench soak", description=__doc__)
    parser.add_argument("--seconds", type=int, default=600)
    parser.add_argument("--hosts", type=int, default=200)
    parser.add_argument("--workers", default="auto", help="the value of CRAWL_WORKERS")
    options = parser.parse_args(argv)
    with TemporaryDirectory() as directory, closing(Web()) as web, socket.socket() as closed_socket:
        # Binding without listening reserves a port that refuses connections.
        closed_socket.bind(("127.0.0.1", 0))
        closed_port_url = f"http://127.0.0.1:{closed_socket.getsockname()[1]}/"
        sites = start_sites(web, options.hosts, closed_port_url)
        dns = web.start_dns({"*.hangs.test": None})
        project = Project(Path(directory))
        run = project.start_crawl(
            *sites,
            prefix=("prlimit", "--nofile=1024:1024", f"--data={_DATA_LIMIT_BYTES}"),
            DOWNLOAD_DELAY=_DELAY_SECONDS,
            CRAWL_WORKERS=options.workers,
            DNS_SERVERS=dns.address,
            CLOSESPIDER_TIMEOUT=options.seconds + 5,
        )
        print_progress(project, run, options.seconds)
        run.wait(None)
        is_success = check_crawl(project, run, sites)
        if not is_success:
            print(run.output[-6000:])
    return int(not is_success)
