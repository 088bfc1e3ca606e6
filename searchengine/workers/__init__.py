"""The worker processes of an embedded crawl, as its coordinator starts and serves them."""
