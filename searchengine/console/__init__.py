"""The web interface (search, snapshots and the crawl dashboard), and the supervisor of `run`."""
