"""A web crawler on Scrapy, with an index and a search page."""

__version__ = "0.2.1"
