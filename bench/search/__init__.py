"""Benchmarks of the speed and quality of indexing and search."""
