"""The items that the portal spider yields."""

import time
from dataclasses import dataclass, field

from searchengine.extract.page import classify_link
from searchengine.reasons import StoreResult


@dataclass(slots=True)
class PageItem:
    """A page to store. The store pipeline sets ``doc_id`` and ``result``."""

    url: str
    html: str = field(repr=False)
    title: str = ""
    depth: int = 0
    fetched: float = field(default_factory=time.time)
    # The charset of the response, before the page was decoded.
    charset: str = "utf-8"
    links: list[str] = field(default_factory=list, repr=False)
    canonical: str | None = None
    # Robots directives in normal form, separated by spaces: "max-snippet:50 noarchive".
    directives: str = ""
    etag: str | None = None
    modified: str | None = None
    doc_id: int | None = None
    # "stored", "alias" (another URL has this body) or "unchanged".
    result: StoreResult | None = None

    def links_by_class(self) -> dict[str, list[str]]:
        """Return ``links`` grouped under the keys "internal", "external" and "other"."""
        groups: dict[str, list[str]] = {"internal": [], "external": [], "other": []}
        for link in self.links:
            groups[classify_link(link, self.url)].append(link)
        return groups
