"""Benchmarks and the demo. They crawl only servers that they start on loopback."""
