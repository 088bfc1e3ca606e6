"""Scrapy extensions that open the crawl session, and that monitor and tune it."""
