"""Benchmarks of a shared crawl, on Redis and on Kvrocks."""
