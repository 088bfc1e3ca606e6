"""Parsers for pages, documents, sitemaps and feeds, and the main-text extractor."""

# Increment this when a change to the extracted text or fields requires reindexing.
EXTRACTOR_VERSION = 4
