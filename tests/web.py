"""Real, misbehaving servers on loopback addresses: HTTP, a proxy and DNS."""

import contextlib
import http.client
import ipaddress
import itertools
import random
import select
import socket
import socketserver
import string
import struct
import threading
import time
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

# The size in bytes of the address in a DNS record of type A and AAAA.
_ADDRESS_SIZES = {1: 4, 28: 16}


@dataclass
class Response:
    body: bytes | str = b""
    status: int = 200
    headers: dict = field(default_factory=dict)
    content_type: str | None = "text/html; charset=utf-8"


@dataclass
class LoggedRequest:
    time: float
    path: str
    headers: object
    method: str


def make_html(*hrefs, text=""):
    links = "".join(f'<a href="{href}">link</a>' for href in hrefs)
    return f"<html><body><p>{text}</p>{links}</body></html>"


def make_redirect(location, status=302, **headers):
    """Return a redirect response. An underscore in a name in ``headers`` is sent as a hyphen."""
    return Response(status=status, headers={"Location": location, **headers})


def serve_in_sequence(*routes):
    """Return a route that serves each of ``routes`` once, in order, and then repeats the last."""
    remaining_routes = itertools.chain(routes, itertools.repeat(routes[-1]))

    def handle_request(request):
        route = next(remaining_routes)
        return route(request) if callable(route) else route

    return handle_request


def hang_until_disconnect(request):
    """Send nothing until the client closes the connection."""
    select.select([request.connection], [], [], 100)


def reset_connection(request):
    """Close the connection with a TCP reset."""
    request.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))


def serve_leaf_page(request):
    """Return a page without links, whose text is unique to its URL."""
    return make_html(text=f"{request.headers['Host']}{request.path}")


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    timeout = 20

    def do_GET(self):
        site = self.server.site
        site.requests.append(LoggedRequest(time.monotonic(), self.path, self.headers, self.command))
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        not_found = Response("none", 404)
        route = site.routes.get(
            self.path, not_found if self.path == "/robots.txt" else site.default
        )
        response = route(self) if callable(route) else route or not_found
        if response is None:
            self.close_connection = True
        else:
            self.send_full_response(
                response if isinstance(response, Response) else Response(response)
            )

    do_POST = do_CONNECT = do_GET

    def send_full_response(self, response):
        body = response.body.encode() if isinstance(response.body, str) else response.body
        self.send_head(
            response.status,
            {"Content-Length": len(body), **response.headers},
            response.content_type,
        )
        self.wfile.write(body)

    def send_head(self, status=200, headers=None, content_type="text/html"):
        self.send_response(status)
        for name, value in {"Content-Type": content_type, **(headers or {})}.items():
            if value is not None:
                self.send_header(name.replace("_", "-"), value)
        self.end_headers()

    def log_message(self, *_):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, site):
        self.address_family = socket.AF_INET6 if ":" in site.address else socket.AF_INET
        self.site = site
        self._connections = []
        self._is_stopped = False
        super().__init__((site.address, site.port), _Handler)
        if site.tls:
            self.socket = site.tls.wrap_socket(
                self.socket, server_side=True, do_handshake_on_connect=False
            )
        self._thread = threading.Thread(target=self._accept_connections, daemon=True)
        self._thread.start()

    def server_bind(self):
        # HTTPServer's own method would do a reverse DNS lookup of the address.
        socketserver.TCPServer.server_bind(self)

    def _accept_connections(self):
        # Unlike serve_forever, this does not poll, so an idle site uses no CPU time.
        while not self._is_stopped:
            with contextlib.suppress(OSError):
                connection, peer = self.get_request()
                self._connections.append(connection)
                self.process_request(connection, peer)

    def stop(self):
        self._is_stopped = True
        # This interrupts the blocked accept call.
        with contextlib.suppress(OSError):
            socket.socket.shutdown(self.socket, socket.SHUT_RDWR)
        self._thread.join()
        self.socket.close()
        for connection in self._connections:
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def handle_error(self, *_):
        pass


class Site:
    """An HTTP server that logs its requests.

    ``routes`` maps a path to text, bytes, a ``Response``, or a function of the request that returns
    one of those. A function that returns None closes the connection, after whatever it wrote to
    ``request.wfile``. ``default`` is the route for all other paths.
    """

    def __init__(self, address, routes=None, default=None, tls=None):
        self.address = address
        self.port = 0
        self.tls = tls
        self.routes = dict(routes or {})
        self.default = default
        self.requests = []
        self.start()

    def start(self):
        """Start listening. After ``stop``, the site gets its previous port again."""
        self._server = _Server(self)
        self.port = self._server.server_address[1]

    def stop(self):
        self._server.stop()

    def url(self, path="/", host=None):
        host = host or (f"[{self.address}]" if ":" in self.address else self.address)
        return f"http{'s' if self.tls else ''}://{host}:{self.port}{path}"

    @property
    def paths(self):
        """The requested paths in order, without /robots.txt."""
        return [request.path for request in self.requests if request.path != "/robots.txt"]

    def get_request_times(self, path=None):
        return [request.time for request in self.requests if path in (None, request.path)]

    def get_request_intervals(self):
        """Return the seconds between each two consecutive requests."""
        times = sorted(self.get_request_times())
        return [later - earlier for earlier, later in itertools.pairwise(times)]


def make_proxy_route(site):
    """Return a ``default`` route that makes a site a proxy, which forwards to ``site``."""

    def forward_request(request):
        if request.command == "CONNECT":
            return _relay_tunnel(request, socket.create_connection((site.address, site.port)))
        url = urlsplit(request.path)
        with contextlib.closing(http.client.HTTPConnection(site.address, site.port)) as upstream:
            upstream.request("GET", url.path, headers={"Host": url.netloc})
            response = upstream.getresponse()
            return Response(response.read(), response.status, dict(response.getheaders()), None)

    return forward_request


def _relay_tunnel(request, upstream):
    request.send_head(content_type=None)
    peers = {upstream: request.connection, request.connection: upstream}
    with upstream:
        while readable := select.select(list(peers), [], [], 10)[0]:
            data = readable[0].recv(65536)
            if not data:
                return
            peers[readable[0]].sendall(data)


class DnsServer:
    """A DNS server that logs its queries, and drops them all while ``is_down`` is set.

    ``names`` maps a name to an IP address, to None to drop its queries, or to a function that
    returns one of those. ``*.domain`` matches subdomains, and other names get NXDOMAIN.
    """

    def __init__(self, names):
        self.names = names
        self.queried_names = []
        self.is_down = False
        self.ttl = 0
        self._server = socketserver.UDPServer(("127.0.0.1", 0), self._handle_query)
        self.address = f"127.0.0.1:{self._server.server_address[1]}"
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()

    def _handle_query(self, request, peer, server):
        query = request[0]
        labels = []
        offset = 12
        while query[offset]:
            labels.append(query[offset + 1 : offset + 1 + query[offset]].decode().lower())
            offset += query[offset] + 1
        name = ".".join(labels)
        record_type = int.from_bytes(query[offset + 1 : offset + 3])
        self.queried_names.append(name)
        address = self.names.get(name, self.names.get(".".join(["*", *labels[-2:]]), ""))
        address = address() if callable(address) else address
        if address is None or self.is_down:
            return
        packed = ipaddress.ip_address(address).packed if address else b""
        record = b""
        if len(packed) == _ADDRESS_SIZES.get(record_type):
            record = struct.pack(">HHHIH", 0xC00C, record_type, 1, self.ttl, len(packed)) + packed
        header = struct.pack(">HHHHH", 0x8180 if address else 0x8183, 1, bool(record), 0, 0)
        server.socket.sendto(query[:2] + header + query[12 : offset + 5] + record, peer)

    def stop(self):
        self._server.shutdown()
        self._server.server_close()

    close = stop


class Web:
    """Owns a test's servers. By default, each site gets a different loopback address."""

    def __init__(self):
        self._servers = []

    def start_site(self, routes=None, default=None, address=None, tls=None):
        number = len(self._servers)
        address = address or f"127.1.{number // 250}.{number % 250 + 1}"
        site = Site(address, routes, default, tls)
        self._servers.append(site)
        return site

    def start_dns(self, names):
        server = DnsServer(names)
        self._servers.append(server)
        return server

    def close(self):
        for server in self._servers:
            server.stop()


def generate_text(seed, word_count=40):
    """Return ``word_count`` random six-letter words, determined by ``seed``."""
    rng = random.Random(str(seed))
    return " ".join("".join(rng.choices(string.ascii_lowercase, k=6)) for _ in range(word_count))
