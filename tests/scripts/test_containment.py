"""The browser has no network access, and a misbehaving page does not affect other pages."""

import os
import re
import select
import signal
import socket
from types import SimpleNamespace

import pytest

from tests.processes import is_running, list_descendants
from tests.project import wait_until
from tests.scripts.pages import (
    make_fetching_shell,
    make_script_response,
    make_shell,
    read_rendered_bodies,
)
from tests.scripts.test_rendered_pages import (
    assert_self_erasing_site_is_stored_unrendered,
    start_self_erasing_site,
)
from tests.web import Response, hang_until_disconnect, make_html, make_redirect, serve_leaf_page

pytestmark = pytest.mark.usefixtures("browser")

REQUESTING_TAGS = """
<script async src=URL></script><link rel=stylesheet href=URL><img src=URL><iframe src=URL></iframe>
<link rel=prefetch href=URL><link rel=preload as=fetch href=URL><link rel=preconnect href=URL>
<link rel=modulepreload href=URL><link rel=prerender href=URL><link rel=manifest href=URL>
<link rel=icon href=URL><video autoplay src=URL></video><object data=URL></object><embed src=URL>
<style>@import url(URL); @font-face {font-family: f; src: url(URL)} * {font-family: f}</style>
<script type=speculationrules>
{"prefetch": [{"urls": ["URL"]}], "prerender": [{"urls": ["URL"]}]}</script>
<iframe sandbox=allow-scripts
 srcdoc="<script>fetch('URL'); new WebSocket('ws://ADDRESS')</script>"></iframe>
<form id=form method=post action=URL target=_blank></form>
<a id=link href=/file ping=URL download></a>
"""
WORKER_REQUESTS = """
() => fetch('URL', {mode: 'no-cors'}), () => fetch('URL', {method: 'POST', keepalive: true}),
() => { const x = new XMLHttpRequest; x.open('GET', 'URL'); x.send() },
() => new WebSocket('ws://ADDRESS'), () => new WebSocket('wss://ADDRESS'),
() => new WebSocketStream('ws://ADDRESS'),
() => new EventSource('URL'), () => import('URL'), () => new WebTransport('https://ADDRESS'),
"""
WINDOW_REQUESTS = """
() => fetch('/redirect'), () => navigator.sendBeacon('URL'),
() => fetchLater('URL', {activateAfter: 0}),
() => open('URL'), () => form.submit(), () => link.click(), () => new Worker('/worker.js'),
() => new SharedWorker('/worker.js'), () => navigator.serviceWorker.register('/worker.js'),
() => new Worker(URL.createObjectURL(new Blob([CODE]))),
() => new SharedWorker(URL.createObjectURL(new Blob([CODE]))),
async () => {
  const urls = ['stun:ADDRESS', 'turn:ADDRESS', 'turn:ADDRESS?transport=tcp', 'turns:ADDRESS'];
  const peer = new RTCPeerConnection({iceServers: [{urls, username: 'a', credential: 'b'}]});
  peer.createDataChannel('a');
  await peer.setLocalDescription();
  app.append('connecting ');
},
"""


def build_attempt_script(functions):
    """Return a script that calls each of the JavaScript `functions`, ignoring their errors."""
    return f"for (const attempt of [{functions}]) (async () => attempt())().catch(() => {{}});"


def start_site_that_requests(web, address):
    """Start a site whose pages try every kind of request to `address`."""

    def insert_address(text):
        return re.sub(r"\bURL\b(?!\.)", f"http://{address}/", text).replace("ADDRESS", address)

    worker = insert_address(build_attempt_script(WORKER_REQUESTS + "() => importScripts('URL')"))
    code = insert_address(build_attempt_script(WORKER_REQUESTS + WINDOW_REQUESTS))
    code = code.replace("CODE", repr(worker))
    code += "await fetch('/wait/1'); await fetch('/wait/2'); app.append('done')"
    headers = {
        "Link": f"<http://{address}/>; rel=preconnect",
        "Reporting-Endpoints": f'default="http://{address}/"',
    }
    refresh = f"<meta http-equiv=refresh content='0;url=http://{address}/'>"
    routes = {
        "/": make_html("/all", "/navigate", "/refresh"),
        "/all": Response(make_shell(code) + insert_address(REQUESTING_TAGS), headers=headers),
        "/navigate": make_shell(f"location = 'http://{address}/' + 'a'"),
        "/refresh": refresh + make_shell(""),
        "/redirect": make_redirect(f"http://{address}/"),
        "/worker.js": make_script_response(worker),
    }
    return web.start_site(routes, serve_leaf_page)


@pytest.fixture(scope="module")
def always_crawl(browser, module_web, create_module_project):
    """A crawl with RENDER=always, and two listening sockets that the address guard rejects."""
    with (
        socket.create_server(("127.0.0.1", 0)) as tcp,
        socket.socket(type=socket.SOCK_DGRAM) as udp,
    ):
        udp.bind(tcp.getsockname())
        site = start_site_that_requests(module_web, "{}:{}".format(*tcp.getsockname()))
        erasing_site = start_self_erasing_site(module_web)
        project = create_module_project()
        project.crawl(site, erasing_site, RENDER="always", DOWNLOAD_DELAY=0.3, scope="host")
        yield SimpleNamespace(
            project=project, site=site, erasing_site=erasing_site, sockets=[tcp, udp]
        )


def test_no_request_reaches_a_server_that_the_guard_rejects(always_crawl):
    site = always_crawl.site
    assert "connecting done" in read_rendered_bodies(always_crawl.project)[site.url("/all")]
    assert {"/redirect", "/worker.js"} <= {*site.paths}
    assert min(site.get_request_intervals()) >= 0.3
    assert select.select(always_crawl.sockets, [], [], 0)[0] == []


def test_always_stores_a_page_unrendered_if_its_scripts_remove_its_text(always_crawl):
    assert_self_erasing_site_is_stored_unrendered(always_crawl.project, always_crawl.erasing_site)


@pytest.mark.long
def test_page_that_exceeds_a_limit_fails_without_affecting_others(web, project):
    scripts = {
        "/loop": "fetch; for (;;);",
        "/grow": "fetch; const a = []; for (;;) a.push(new Uint8Array(1 << 24).fill(1))",
        "/long": "app.append('x'.repeat(2e6)); app.hidden = true",
    }
    routes = {path: make_shell(code) for path, code in scripts.items()} | {
        "/good": make_fetching_shell("/text")
    }
    site = web.start_site({"/": make_html(*routes), **routes}, "loaded")
    limits = {
        "RENDER_MAX_SECONDS": 6,
        "RENDER_MAX_MEMORY_BYTES": 250 << 20,
        "DOWNLOAD_MAXSIZE": 10**6,
    }
    run = project.crawl(site, RENDER="auto", **limits)
    assert "loaded" in read_rendered_bodies(project)[site.url("/good")]
    assert "3 URLs, for not rendered" in run.output
    for path, limit in zip(scripts, limits, strict=True):
        assert limit in project.read_url_state(site.url(path))


@pytest.mark.parametrize("process_name", ["driver", "browser"])
@pytest.mark.long
def test_page_is_retried_after_the_browser_is_killed(web, project, process_name):
    def serve_text(request):
        if site.paths.count("/text") == 1:
            os.kill(list_descendants(run.process.pid)[process_name == "browser"], signal.SIGKILL)
        return "loaded"

    site = web.start_site({"/": make_fetching_shell("/text"), "/text": serve_text})
    run = project.start_crawl(site, RENDER="auto")
    assert "Traceback" not in run.wait().output
    assert "loaded" in read_rendered_bodies(project)[site.url()]


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGINT])
def test_browser_exits_with_the_crawl(web, project, signal_number):
    code = "fetch('/hang'); await fetch('/now'); for (;;);"
    site = web.start_site({"/": make_shell(code), "/hang": hang_until_disconnect}, serve_leaf_page)
    run = project.start_crawl(site, RENDER="auto", CONCURRENT_REQUESTS_PER_DOMAIN=2)
    wait_until(lambda: len(site.paths) == 3)
    processes = list_descendants(run.process.pid)
    run.process.send_signal(signal_number)
    assert len(processes) > 3
    assert "Traceback" not in run.wait(None).output
    wait_until(lambda: not any(map(is_running, processes)), 30)
    assert project.read_url_state(site.url()).startswith(("waiting", "running"))
    assert not project.read_records()


@pytest.mark.long
def test_endless_loop_on_unload_does_not_fail_the_next_page(web, project):
    code = "app.innerHTML = '<a href=/next>next</a>'; onpagehide = () => { for (;;); }"
    site = web.start_site({"/": make_shell(code), "/next": make_fetching_shell("/text")}, "loaded")
    project.crawl(site, RENDER="auto", RENDER_TABS=1)
    assert "loaded" in read_rendered_bodies(project)[site.url("/next")]
