"""Serves a test web with a private nginx process that listens only on loopback addresses."""

import os
import random
import shutil
import socket
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from ipaddress import ip_address
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple
from urllib.parse import urlsplit

from bench.harness import webs
from bench.harness.real_pages import UnavailableError
from bench.harness.webs import WebSpec

_ECHO_MODULES = [
    Path(prefix, "nginx/modules/ngx_http_echo_module.so") for prefix in ("/usr/lib", "/usr/lib64")
]
_CONFIG_TEMPLATE = """{main_directives}
daemon off; pid nginx.pid; error_log error.log; worker_processes 1; worker_rlimit_nofile 16384;
events {{ worker_connections 8192; }}
http {{
    types {{ text/html html; text/plain txt; text/css css; }}
    default_type application/octet-stream;
    client_body_temp_path temp; proxy_temp_path temp; fastcgi_temp_path temp;
    uwsgi_temp_path temp; scgi_temp_path temp;
    log_format timed '$msec\\t$request_time\\t{host}\\t$request_uri\\t$status\\t'
        '$sent_http_content_type';
    access_log {access_log};
    sendfile on; tcp_nopush on; keepalive_requests 100000;
    server {{
        root "{root}/{host}";
        {server_directives}
    }}
}}
"""
# Makes nginx and the crawlers ignore the machine's openssl.cnf. That file may select a key exchange
# that costs several times as much as the default, and would not apply to wget2, which uses GnuTLS.
_DEFAULT_OPENSSL_ENV = {"OPENSSL_CONF": os.devnull}
_TRY_FILES = "try_files $uri ${uri}index.html =404;"


class AccessLogEntry(NamedTuple):
    """One request in nginx's access log. ``start`` and ``end`` are Unix timestamps."""

    start: float
    end: float
    host: str
    path: str
    status: int
    content_type: str


@dataclass(frozen=True)
class Site:
    """A web that nginx is serving. ``ca_file`` is the CA that HTTPS clients must trust."""

    seeds: list[str]
    seed_file: Path
    root: Path
    log_path: Path
    ca_file: Path | None
    web: WebSpec

    @property
    def env(self) -> dict[str, str]:
        """Return the environment variables that make a crawler trust the site's certificate."""
        return {"SSL_CERT_FILE": str(self.ca_file), **_DEFAULT_OPENSSL_ENV} if self.ca_file else {}

    def read_access_log(self) -> list[AccessLogEntry]:
        """Return the requests logged so far, without an incomplete last line."""
        rows = (line.split("\t") for line in self.log_path.read_text().split("\n")[:-1])
        return [
            AccessLogEntry(
                float(end) - float(duration), float(end), host, path, int(status), content_type
            )
            for end, duration, host, path, status, content_type in rows
        ]

    def clear_log(self) -> None:
        self.log_path.write_bytes(b"")


def find_free_port() -> int:
    """Return an unused four-digit TCP port."""
    # With a five-digit port, wget2 1.99 crashes on one of the real pages.
    for port in random.sample(range(2000, 10_000), 100):
        with suppress(OSError), socket.create_server((webs.get_address(0), port)):
            return port
    raise UnavailableError("found no free port between 2000 and 9999")


@contextmanager
def serve_web(web: WebSpec, *, seed: int = 0, access_log: bool = True) -> Iterator[Site]:
    """Generate ``web`` from the random ``seed`` in a temporary directory, and serve it."""
    with TemporaryDirectory(prefix="bench-web-") as directory_name:
        directory = Path(directory_name)
        seeds = webs.write_web(web, directory / "www", find_free_port(), seed)
        if not seeds:
            raise UnavailableError(f"none of the manuals is installed, such as {webs.MANUALS[0]}")
        with serve_files(directory / "www", seeds, directory, web, access_log=access_log) as site:
            yield site


@contextmanager
def serve_files(
    root: Path,
    seeds: Sequence[str],
    work_directory: Path,
    web: WebSpec,
    *,
    access_log: bool = True,
    locations: str = "",
) -> Iterator[Site]:
    """Run nginx on the address and port of each of ``seeds``, until the context exits.

    nginx serves the files in ``root/HOST``, unless ``locations`` gives other location blocks. Its
    configuration and logs are written to ``work_directory``.
    """
    program = shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin:/usr/local/sbin")
    if not program:
        raise UnavailableError("nginx is not installed")
    listeners = sorted(
        {(webs.resolve_host(url.hostname), url.port) for url in map(urlsplit, seeds)}
    )
    addresses = [address for address, _ in listeners]
    for address in addresses:
        if not ip_address(address).is_loopback:
            raise ValueError(f"seeds must have loopback addresses, got {address}")
    host_names = [f"*.{webs.DOMAIN}"] if web.has_host_names else addresses
    site = Site(
        seeds=list(seeds),
        seed_file=work_directory / "seeds.txt",
        root=root,
        log_path=work_directory / "access.log",
        ca_file=_issue_certificate(host_names, work_directory) if web.tls else None,
        web=web,
    )
    site.seed_file.write_text("".join(f"{url}\n" for url in seeds))
    config = _CONFIG_TEMPLATE.format(
        main_directives="\n".join(_iter_main_directives(web)),
        access_log="access.log timed" if access_log else "off",
        root=root.absolute(),
        host="$host" if web.has_host_names else "$server_addr",
        server_directives="\n        ".join(_iter_server_directives(web, listeners, locations)),
    )
    (work_directory / "nginx.conf").write_text(config)
    command = [program, "-p", work_directory.absolute(), "-c", "nginx.conf", "-e", "error.log"]
    with subprocess.Popen(command, env=os.environ | _DEFAULT_OPENSSL_ENV) as process:
        try:
            while not (work_directory / "nginx.pid").exists():
                if process.poll() is not None:
                    error_log = (work_directory / "error.log").read_text()
                    raise RuntimeError(f"nginx exited during startup: {error_log}")
                time.sleep(0.02)
            yield site
        finally:
            process.terminate()


def _iter_main_directives(web: WebSpec) -> Iterator[str]:
    if web.latency_seconds:
        module = next(filter(Path.exists, _ECHO_MODULES), None)
        if not module:
            raise UnavailableError("nginx's echo module (libnginx-mod-http-echo) is not installed")
        yield f"load_module {module};"
    if os.geteuid() == 0:
        yield "user root;"  # An unprivileged worker could not read the temporary directory.


def _iter_server_directives(
    web: WebSpec, listeners: Sequence[tuple[str, int]], locations: str
) -> Iterator[str]:
    for host, port in listeners:
        yield f"listen {host}:{port}{' ssl' if web.tls else ''};"
    if web.tls:
        yield "ssl_certificate server.pem; ssl_certificate_key server.pem;"
        yield "ssl_protocols TLSv1.2 TLSv1.3;"
    if web.gzip:
        yield "gzip_static on;"
    if web.has_real_pages:
        yield 'types { "text/html; charset=utf-8" html; text/plain txt; }'
    if web.has_host_names:
        yield "keepalive_timeout 0;"
    if web.new_links_per_page:
        yield r"rewrite ^(.+)-[0-9a-f]+\.html$ $1.html;"
        yield f"sub_filter {webs.REQUEST_ID_PLACEHOLDER} $request_id; sub_filter_once off;"
        yield "tcp_nopush off;"  # Otherwise the end of a filtered page may wait 40 ms for an ACK.
    if web.latency_seconds:
        yield f"location / {{ echo_sleep {web.latency_seconds}; echo_exec @files; }}"
    yield locations or f"location {'@files' if web.latency_seconds else '/'} {{ {_TRY_FILES} }}"


def _issue_certificate(hosts: Sequence[str], directory: Path) -> Path:
    """Write a certificate for ``hosts`` to ``directory``, and return the path of its CA."""
    import trustme

    authority = trustme.CA()
    certificate = authority.issue_cert(*hosts)
    certificate.private_key_and_cert_chain_pem.write_to_path(directory / "server.pem")
    authority.cert_pem.write_to_path(directory / "ca.pem")
    return directory / "ca.pem"
