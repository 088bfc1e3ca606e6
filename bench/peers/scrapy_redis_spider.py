"""A baseline: the stock Scrapy spider with scrapy-redis's scheduler and duplicate filter.

Usage: python -m bench.peers.scrapy_redis_spider REDIS_URL PAGE_DIRECTORY SEED...
"""

import sys
from pathlib import Path

from scrapy.crawler import AsyncCrawlerProcess

from bench.peers.stock_scrapy import SETTINGS, StockSpider

_REDIS_SETTINGS = {
    "SCHEDULER": "scrapy_redis.scheduler.Scheduler",
    "DUPEFILTER_CLASS": "scrapy_redis.dupefilter.RFPDupeFilter",
    "SCHEDULER_PERSIST": True,
}


def main(redis_url: str, page_directory: str, *seeds: str) -> None:
    Path(page_directory).mkdir()
    process = AsyncCrawlerProcess({**SETTINGS, **_REDIS_SETTINGS, "REDIS_URL": redis_url})
    process.crawl(StockSpider, list(seeds), Path(page_directory))
    process.start()


if __name__ == "__main__":
    main(*sys.argv[1:])
