"""The demo of ``make demo``, which crawls, indexes and searches a small local site."""
