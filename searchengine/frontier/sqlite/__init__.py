"""The SQLite back end, which stores the frontier of an embedded crawl."""
