"""Benchmarks of a single crawl: speed, politeness, scale and coverage."""
