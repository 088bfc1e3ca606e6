"""Shared benchmark code: generating and serving sites, and running and measuring crawlers."""
