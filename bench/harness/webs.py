"""Generates reproducible test webs. A web is a set of linked hosts, each a directory of files."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from random import Random

from isal import igzip

from bench.harness.pages import PageGenerator
from bench.harness.real_pages import load_page_template, load_real_pages

ROBOTS_TXT = "User-agent: *\nDisallow: /private/\nDisallow: /*?print=\n"
# nginx replaces this with the request id, so a link that contains it is new in every response.
REQUEST_ID_PLACEHOLDER = "@fresh@"
MANUALS = (
    Path("/usr/share/doc/python3.11/html/index.html"),
    Path("/usr/share/doc/postgresql-doc-15/html/index.html"),
    Path("/usr/share/debian-reference/index.zh-cn.html"),
)
DOMAIN = "sites.test"
# The number of loopback addresses that the named hosts share.
ADDRESS_COUNT = 250
_SECTIONS = ("news", "sport", "tech", "finance", "auto")


@dataclass(frozen=True)
class WebSpec:
    """The size and content of a test web, and how it is served."""

    description: str
    host_count: int = 50
    pages_per_host: int = 100
    page_bytes: int = 60_000
    links_per_page: int = 200
    # How many of a page's links lead to a new URL in every response, which makes the web endless.
    new_links_per_page: int = 0
    charset: str = "utf-8"
    tls: bool = False
    gzip: bool = False
    latency_seconds: float = 0
    has_manuals: bool = False
    has_real_pages: bool = False
    # Whether the hosts are names under DOMAIN. Such hosts close a connection after one response.
    has_host_names: bool = False


WEBS = {
    "real": WebSpec(
        "200 hosts of 25 real pages, over HTTPS with gzip",
        host_count=200,
        pages_per_host=25,
        tls=True,
        gzip=True,
        has_real_pages=True,
    ),
    "portal": WebSpec("50 hosts of 100 pages, 60 KB, 200 links"),
    "small": WebSpec(
        "50 hosts of 200 pages, 3 KB, 10 links",
        pages_per_host=200,
        page_bytes=3000,
        links_per_page=10,
    ),
    "gbk": WebSpec(
        "50 hosts of 12 pages, 600 KB of GBK, 2,000 links",
        pages_per_host=12,
        page_bytes=600_000,
        links_per_page=2000,
        charset="gbk",
    ),
    "https": WebSpec("the portal web over HTTPS, with gzip", tls=True, gzip=True),
    "latency": WebSpec(
        "200 hosts of 25 pages, 20 KB, 60 links, 100 ms of latency",
        host_count=200,
        pages_per_host=25,
        page_bytes=20_000,
        links_per_page=60,
        latency_seconds=0.1,
    ),
    "open": WebSpec(
        "100 hosts with endless URLs, 20 KB, 60 links of which 30 are new",
        host_count=100,
        pages_per_host=40,
        page_bytes=20_000,
        links_per_page=60,
        new_links_per_page=30,
    ),
    "manuals": WebSpec("the Python, PostgreSQL and Chinese Debian manuals", has_manuals=True),
}


def get_address(host_index: int) -> str:
    """Return the loopback address of the host at ``host_index``."""
    return f"127.20.{host_index // 250}.{host_index % 250 + 1}"


def get_page_path(page_index: int) -> str:
    return f"/{_SECTIONS[page_index % len(_SECTIONS)]}/{page_index}.html" if page_index else "/"


def write_web(web: WebSpec, root: Path, port: int, seed: int = 0) -> list[str]:
    """Write each host's files under ``root/HOST``, and return one seed URL for each host."""
    root.mkdir(parents=True, exist_ok=True)
    if web.has_manuals:
        return list(_link_manuals(root, port))
    scheme = "https" if web.tls else "http"
    hosts = [
        f"h{index}.{DOMAIN}" if web.has_host_names else get_address(index)
        for index in range(web.host_count)
    ]
    origins = [f"{scheme}://{host}:{port}" for host in hosts]
    generator = PageGenerator(seed, web.charset)
    for host_index, host in enumerate(hosts):
        directory = root / host
        for section in _SECTIONS:
            (directory / section).mkdir(parents=True, exist_ok=True)
        (directory / "robots.txt").write_text(ROBOTS_TXT)
        for page_index in range(web.pages_per_host):
            body = _generate_body(web, host_index, page_index, origins, generator)
            path = directory / (get_page_path(page_index)[1:] or "index.html")
            # Uncompressed real pages would fill the disk, and every crawler here accepts gzip.
            path.write_bytes(b"" if web.has_real_pages else body)
            if web.gzip:
                Path(f"{path}.gz").write_bytes(igzip.compress(body, 2, mtime=0))
    return [f"{origin}/" for origin in origins]


def resolve_host(host: str) -> str:
    """Return the loopback address of ``host``, which is a name under ``DOMAIN`` or an address."""
    if not host.endswith(DOMAIN):
        return host
    host_index = int(host.removeprefix("h").partition(".")[0])
    return get_address(host_index % ADDRESS_COUNT)


def _generate_body(
    web: WebSpec, host_index: int, page_index: int, origins: list[str], generator: PageGenerator
) -> bytes:
    name = f"{host_index}-{page_index}"
    rng = generator.rng
    if not web.has_real_pages:
        hrefs = generate_hrefs(web, page_index, origins, rng)
        return generator.generate_page(name, hrefs, web.page_bytes)
    template_index = (host_index * web.pages_per_host + page_index) % len(load_real_pages())
    template = load_page_template(template_index)
    link_spec = replace(web, links_per_page=template.link_count + 10)
    hrefs = rng.sample(generate_hrefs(link_spec, page_index, origins, rng), template.link_count)
    return template.render_html(name, hrefs, _get_child_paths(web, page_index))


def _get_child_paths(web: WebSpec, page_index: int) -> list[str]:
    """Return the paths of the two children of ``page_index`` in a binary tree of the pages."""
    child_indexes = (2 * page_index + 1, 2 * page_index + 2)
    return [get_page_path(index % web.pages_per_host) for index in child_indexes]


def generate_hrefs(web: WebSpec, page_index: int, origins: list[str], rng: Random) -> list[str]:
    """Return the link targets of the page at ``page_index``.

    Of the links to existing pages, a fifth are navigation and a fifth lead to random ``origins``.
    The others are relative or root-relative, in equal parts. Each page also links to its two
    children in a binary tree, so that every page is reachable.
    """

    def choose_paths(count: int) -> list[str]:
        return [get_page_path(index) for index in rng.choices(range(web.pages_per_host), k=count)]

    existing_count = web.links_per_page - web.new_links_per_page
    hrefs = [get_page_path(index % web.pages_per_host) for index in range(existing_count // 5)]
    hrefs += _get_child_paths(web, page_index)
    hrefs += [rng.choice(origins) + path for path in choose_paths(existing_count // 5)]
    relative_root = ".." if page_index else "."
    hrefs += [relative_root + path for path in choose_paths(existing_count * 3 // 10)]
    hrefs += choose_paths(existing_count - len(hrefs))
    target_indexes = rng.sample(range(1, web.pages_per_host), web.new_links_per_page)
    for link_index, target_index in enumerate(target_indexes):
        origin = "" if link_index % 3 else rng.choice(origins)
        path = get_page_path(target_index).replace(".html", f"-{REQUEST_ID_PLACEHOLDER}.html")
        hrefs.append(origin + path)
    return hrefs


def _link_manuals(root: Path, port: int) -> Iterator[str]:
    """Symlink each installed manual into ``root`` as one host, and yield its front page's URL."""
    for host_index, front_page in enumerate(filter(Path.exists, MANUALS)):
        address = get_address(host_index)
        (root / address).symlink_to(front_page.parent)
        yield f"http://{address}:{port}/{front_page.name}"
