"""The crawl dashboard and the Prometheus metrics. Both are read-only."""

from searchengine.console.dashboard.routes import OpenFrontier, add_routes

__all__ = ["OpenFrontier", "add_routes"]
