"""Renders pages in Chromium. It has no network access: the crawl's client sends its requests."""
