"""Measure what each crawl order collects with a budget of a tenth of the pages.

The webs are generated power-law graphs. A page is linked to in proportion to a Pareto-distributed
popularity, which its URL does not reveal. A tenth of the pages are on the topic. Those link to each
other more often, and 70% of the links to them have the topic in their anchor text.
"""

import argparse
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np

from bench.harness import nginx
from bench.harness.crawlers import build_searchengine_command, format_settings
from bench.harness.process import measure_command
from bench.harness.table import Table
from bench.harness.webs import WebSpec, get_address
from searchengine.store import Corpus

_TOPIC = "足球"
_SEED_COUNT = 5


class GraphShape(NamedTuple):
    host_count: int
    page_count: int
    mean_link_count: int
    same_host_link_share: float
    pareto_exponent: float


class LinkGraph(NamedTuple):
    """A generated web. A page is identified by its index in ``hosts`` and ``links``."""

    hosts: list[int]
    links: list[list[int]]
    on_topic_pages: set[int]


SHAPES = {
    "one host": GraphShape(1, 6000, 12, 1.0, 1.1),
    "20 hosts": GraphShape(20, 8000, 10, 0.5, 1.2),
    "200 hosts": GraphShape(200, 10_000, 15, 0.3, 1.1),
    "sparse": GraphShape(10, 8000, 5, 0.7, 1.5),
}


def generate_graph(shape: GraphShape, seed: int) -> LinkGraph:
    """Return a random link graph of ``shape``, determined by ``seed``."""
    rng = Random(seed)
    pages = range(shape.page_count)
    host_weights = [1 / (host + 3) for host in range(shape.host_count)]
    hosts = rng.choices(range(shape.host_count), host_weights, k=len(pages))
    popularities = [rng.paretovariate(shape.pareto_exponent) for _ in pages]
    on_topic_pages = set(rng.sample(pages, len(pages) // 10))
    # The sets from which a link's target is drawn: all pages, the topic's, and each host's.
    groups = {"all": list(pages), "topic": sorted(on_topic_pages)}
    for page, host in enumerate(hosts):
        groups.setdefault(host, []).append(page)
    cumulative_weights = {
        key: list(accumulate(popularities[page] for page in group)) for key, group in groups.items()
    }

    def choose_target(source: int) -> int:
        key = hosts[source] if rng.random() < shape.same_host_link_share else "all"
        if source in on_topic_pages and rng.random() < 0.4:
            key = "topic"
        return rng.choices(groups[key], cum_weights=cumulative_weights[key])[0]

    links = []
    for source in pages:
        link_count = rng.randint(1, 2 * shape.mean_link_count)
        links.append(list({choose_target(source) for _ in range(link_count)} - {source}))
    return LinkGraph(hosts, links, on_topic_pages)


def compute_pagerank(links: list[list[int]]) -> np.ndarray:
    """Return the PageRank of each page, where ``links[page]`` lists that page's link targets."""
    edges = [
        (target, source, 1 / len(page_links))
        for source, page_links in enumerate(links)
        for target in page_links
    ]
    targets, sources, weights = map(np.array, zip(*edges, strict=True))
    ranks = np.full(len(links), 1 / len(links))
    for _ in range(60):
        ranks = 0.85 * np.bincount(targets, ranks[sources] * weights, len(links))
        ranks += (1 - ranks.sum()) / len(links)
    return ranks


def write_pages(root: Path, graph: LinkGraph, seed: int) -> list[str]:
    """Write the pages of ``graph`` under ``root``, and return their URLs."""
    port = nginx.find_free_port()
    rng = Random(seed)
    urls = [
        f"http://{get_address(host)}:{port}/{page}.html" for page, host in enumerate(graph.hosts)
    ]

    def generate_label(page: int, on_topic_probability: float) -> str:
        probability = on_topic_probability if page in graph.on_topic_pages else 0.02
        return f"{_TOPIC} news" if rng.random() < probability else "news"

    for page, host in enumerate(graph.hosts):
        anchors = "".join(
            f'<a href="{urls[target]}">{generate_label(target, 0.7)}</a>'
            for target in graph.links[page]
        )
        path = root / get_address(host) / f"{page}.html"
        path.parent.mkdir(parents=True, exist_ok=True)
        title = f"{generate_label(page, 0.8)} {page}"
        path.write_text(f"<meta charset=utf-8><title>{title}</title>{anchors}")
    return urls


def collect_pages(site: nginx.Site, budget: int, arguments: Sequence[str]) -> list[int]:
    """Crawl ``site`` with extra ``arguments``, and return the first ``budget`` pages stored."""
    with TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        command = [*build_searchengine_command(site, directory), "-a", "scope=web", *arguments]
        command += format_settings(CLOSESPIDER_ITEMCOUNT=budget, ALLOWED_NETWORKS="127.20.0.0/16")
        measure_command(command, directory / "log")
        with Corpus(directory / "data") as corpus:
            return [int(Path(row.url).stem) for row in corpus.iter_records()][:budget]


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench order", description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--delay", default="0")
    options = parser.parse_args(argv)
    headings = ("PageRank: bfs", "best", "possible", "Gap closed", "On topic: bfs", "topics")
    table = Table("Web", *headings)
    bfs_arguments = format_settings(DOWNLOAD_DELAY=options.delay)
    best_arguments = bfs_arguments + format_settings(CRAWL_ORDER="best")
    for shape_name in options.shapes:
        graph = generate_graph(SHAPES[shape_name], options.seed)
        budget = len(graph.links) // 10
        with TemporaryDirectory() as directory:
            root = Path(directory, "www")
            urls = write_pages(root, graph, options.seed)
            with nginx.serve_files(root, urls, Path(directory), WebSpec("")) as site:
                site.seed_file.write_text("\n".join(urls[:_SEED_COUNT]))
                bfs_pages = collect_pages(site, budget, bfs_arguments)
                best_pages = collect_pages(site, budget, best_arguments)
                topic_pages = collect_pages(
                    site, budget, [*best_arguments, "-a", f"topics={_TOPIC}"]
                )
        ranks = compute_pagerank(graph.links)
        bfs_rank = ranks[bfs_pages].sum()
        best_rank = ranks[best_pages].sum()
        max_rank = np.sort(ranks)[-budget:].sum()
        gap_closed = (best_rank - bfs_rank) / (max_rank - bfs_rank)
        table.print_row(
            shape_name,
            *(f"{share:.1%}" for share in (bfs_rank, best_rank, max_rank, gap_closed)),
            len(graph.on_topic_pages.intersection(bfs_pages)),
            len(graph.on_topic_pages.intersection(topic_pages)),
        )
    return 0
