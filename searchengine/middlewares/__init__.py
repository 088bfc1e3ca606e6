"""Downloader middlewares. Each has one job, and may end a fetch by raising EndFetch."""
