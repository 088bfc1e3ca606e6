"""A baseline: Crawlee's ``ParselCrawler`` with its default disk queue, writing one file per page.

Usage: python -m bench.peers.crawlee_parsel SEED_FILE OUTPUT_DIRECTORY
"""

import asyncio
import re
import sys
from itertools import count
from pathlib import Path
from urllib.parse import urlsplit

from crawlee import ConcurrencySettings
from crawlee.configuration import Configuration
from crawlee.crawlers import ParselCrawler, ParselCrawlingContext
from crawlee.http_clients import ImpitHttpClient


async def main(seed_file: Path, output_directory: Path) -> None:
    seeds = seed_file.read_text().split()
    origin_pattern = "|".join(
        re.escape(f"{url.scheme}://{url.netloc}/") for url in map(urlsplit, seeds)
    )
    paths = (output_directory / "pages" / f"{number}.html" for number in count())
    crawler = ParselCrawler(
        configuration=Configuration(
            storage_dir=str(output_directory / "state"), log_level="WARNING"
        ),
        concurrency_settings=ConcurrencySettings(desired_concurrency=50, max_concurrency=100),
        http_client=ImpitHttpClient(verify=False),
        respect_robots_txt_file=True,
    )

    @crawler.router.default_handler
    async def save_page(context: ParselCrawlingContext) -> None:
        next(paths).write_bytes(await context.http_response.read())
        # The "same-domain" strategy would download the public suffix list.
        await context.enqueue_links(strategy="all", include=[re.compile(origin_pattern)])

    await crawler.run(seeds)


if __name__ == "__main__":
    asyncio.run(main(*map(Path, sys.argv[1:])))
