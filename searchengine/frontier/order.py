"""Crawl orders, which rank each link (the lowest rank goes first) and select the next host."""

import math
import re
from collections.abc import Collection, Sequence

from searchengine.extract.page import ParsedPage
from searchengine.frontier.worker.leases import Host

# The rank difference for one unit of `Request.priority`. It outweighs any depth or importance.
PRIORITY_STEP = 1e6
# A sitemap's entries are ranked as if each group of this many were one level deeper.
_SITEMAP_ENTRIES_PER_DEPTH = 100


class CrawlOrder:
    """Breadth-first order, and the base of the others: by depth, and round-robin among hosts."""

    # The maximum number of URLs to lease in advance from one host.
    lookahead = 32
    # Whether hosts are leased by the rank of their first URL, instead of by due time.
    ranks_hosts = False
    # Whether a host's next URL is leased only after its previous page's links have been added.
    waits_for_links = False
    # The number of pages that the job has fetched.
    fetched_count = 0

    def compute_rank(self, url: str, depth: int) -> float:
        return depth

    def compute_sitemap_rank(self, url: str, depth: int, position: int) -> float:
        return self.compute_rank(url, depth + position // _SITEMAP_ENTRIES_PER_DEPTH)

    def compute_link_boosts(self, page: ParsedPage) -> Sequence[float] | None:
        """Return the amount to subtract from the rank of each link of `page`, or None for none."""
        return None

    def select_host(self, ready_hosts: Collection[Host], now: float) -> Host | None:
        """Return the host that sends the next request, or None if all should wait."""
        return next(iter(ready_hosts))


class DepthFirstOrder(CrawlOrder):
    lookahead = 1
    waits_for_links = True

    def compute_rank(self, url: str, depth: int) -> float:
        return -depth

    def compute_sitemap_rank(self, url: str, depth: int, position: int) -> float:
        return 0.5  # After every link.


_TRUSTED_SUFFIX = re.compile(r"https?://[^/]+\.(?:edu|gov|ac)(?:\.[a-z]{2})?[:/]")
_SEED_IMPORTANCE = 100.0
_PRIOR_WEIGHT = 0.02
# The weight of any link, added to its share of the page, since a URL with many inlinks will
# probably gain more.
_BASE_LINK_WEIGHT = 0.03
_TOPIC_ANCHOR_BOOST = 3.0
_TOPIC_TITLE_BOOST = 0.5
_FAST_HOST_SECONDS = 0.1
# A URL waits if its importance is below this fraction of one that another fast host is fetching.
_MIN_RELATIVE_IMPORTANCE = 0.7


class BestFirstOrder(CrawlOrder):
    """Ranks each URL by its negated importance.

    The importance is a prior from the URL's form, plus a share of the weight of each page that
    links to it, as in one iteration of PageRank. Most links to a page are discovered after it is
    fetched, so its own importance is a poor estimate of that weight. Its position in the crawl is
    a better one, since PageRank decreases as a power of it.
    """

    lookahead = 1
    ranks_hosts = True

    def __init__(self, topics: str = "") -> None:
        words = map(re.escape, filter(None, re.split(r"\s*[,，、]\s*", topics.strip())))
        patterns = [rf"(?<![a-z0-9]){word}" if word.isascii() else word for word in words]
        self._topics = re.compile("|".join(patterns), re.IGNORECASE) if patterns else None
        # The rank and the time of each host's latest selection.
        self._recent_selections: dict[Host, tuple[float, float]] = {}

    @property
    def _page_weight(self) -> float:
        return math.pow(10 / (self.fetched_count + 10), 0.8)

    def compute_rank(self, url: str, depth: int) -> float:
        if not depth:
            return -_SEED_IMPORTANCE
        path, _, query = url[url.index("/", 8) :].partition("?")
        component_count = path.count("/") + bool(query) * (1 + query.count("&")) + (path != "/")
        trust_factor = 2 if _TRUSTED_SUFFIX.match(url) else 1
        return -self._page_weight * _PRIOR_WEIGHT * trust_factor / (component_count + depth / 4)

    def compute_sitemap_rank(self, url: str, depth: int, position: int) -> float:
        return self.compute_rank(url, depth)

    def compute_link_boosts(self, page: ParsedPage) -> Sequence[float]:
        self.fetched_count += 1
        boost = self._page_weight * (1 / max(1, len(page.links)) + _BASE_LINK_WEIGHT)
        if not self._topics:
            return [boost] * len(page.links)
        boost += _TOPIC_TITLE_BOOST if self._topics.search(page.title) else 0
        texts = (page.anchor_texts.get(url, "") for url in page.links)
        return [boost + (_TOPIC_ANCHOR_BOOST if self._topics.search(text) else 0) for text in texts]

    def select_host(self, ready_hosts: Collection[Host], now: float) -> Host | None:
        """Return the host in `ready_hosts` whose next URL has the lowest rank.

        If that host has no delay, return None while other fast hosts fetch much better URLs.
        """
        best_host = min(ready_hosts, key=_get_head_rank)
        rank = _get_head_rank(best_host)
        if best_host.state.timing.delay or rank < -_SEED_IMPORTANCE * 10:
            return best_host
        # A host with a high latency, or whose current request is slow, must not block the others.
        self._recent_selections = {
            host: (selected_rank, selected_at)
            for host, (selected_rank, selected_at) in self._recent_selections.items()
            if host.is_leased
            and host.state.timing.latency < _FAST_HOST_SECONDS
            and selected_at > now - _FAST_HOST_SECONDS
        }
        other_ranks = (
            selected_rank
            for host, (selected_rank, _) in self._recent_selections.items()
            if host is not best_host
        )
        if rank > _MIN_RELATIVE_IMPORTANCE * min(other_ranks, default=math.inf):
            return None
        self._recent_selections[best_host] = (rank, now)
        return best_host


def _get_head_rank(host: Host) -> float:
    return host.buffer[0].entry.rank if host.buffer and not host.unscheduled else -math.inf


def create_crawl_order(name: str, topics: str = "") -> CrawlOrder:
    if name == "best":
        return BestFirstOrder(topics)
    return DepthFirstOrder() if name == "dfs" else CrawlOrder()
