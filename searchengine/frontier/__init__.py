"""The frontier: which URLs to fetch next, and when."""
