"""A baseline: a stock Scrapy ``CrawlSpider`` with ``JOBDIR``, writing one file per page.

Usage: python -m bench.peers.stock_scrapy SEED_FILE OUTPUT_DIRECTORY
"""

import sys
from itertools import count
from pathlib import Path
from urllib.parse import urlsplit

from scrapy.crawler import AsyncCrawlerProcess
from scrapy.http import Response
from scrapy.spiders import CrawlSpider, Rule

SETTINGS = {
    "CONCURRENT_REQUESTS": 100,
    "CONCURRENT_REQUESTS_PER_DOMAIN": 8,
    "DOWNLOAD_DELAY": 0,
    "ROBOTSTXT_OBEY": True,
    "COOKIES_ENABLED": False,
    "LOG_LEVEL": "WARNING",
    "TELNETCONSOLE_ENABLED": False,
    "REMOTE_CONTROL_ENABLED": False,
}


class StockSpider(CrawlSpider):
    """Follows every link on the seeds' hosts, and writes each page to ``page_directory``."""

    name = "stock"
    rules = (Rule(callback="parse_start_url", follow=True),)

    def __init__(self, seeds: list[str], page_directory: Path) -> None:
        super().__init__()
        self.start_urls = seeds
        self.allowed_domains = [urlsplit(url).hostname for url in seeds]
        self._paths = (page_directory / f"{number}.html" for number in count())

    def parse_start_url(self, response: Response) -> None:
        next(self._paths).write_bytes(response.body)


def main(seed_file: Path, output_directory: Path) -> None:
    process = AsyncCrawlerProcess({**SETTINGS, "JOBDIR": str(output_directory / "state")})
    process.crawl(StockSpider, seed_file.read_text().split(), output_directory / "pages")
    process.start()


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
