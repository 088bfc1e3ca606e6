"""Replacements for the components of Scrapy's engine, and all uses of private library APIs."""
