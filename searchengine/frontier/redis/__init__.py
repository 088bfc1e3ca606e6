"""The Redis back end of a shared crawl. Each operation is one atomic run of one Lua script."""
