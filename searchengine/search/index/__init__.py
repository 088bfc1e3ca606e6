"""Incremental indexing of a corpus."""
