"""One run of a crawl: the parts that Scrapy's components share."""
