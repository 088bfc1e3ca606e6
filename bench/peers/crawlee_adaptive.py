"""A baseline: Crawlee's ``AdaptivePlaywrightCrawler``, which writes each page's text to a file.

Usage: python -m bench.peers.crawlee_adaptive SEED_FILE OUTPUT_DIRECTORY
"""

import asyncio
import re
import sys
from datetime import timedelta
from itertools import count
from pathlib import Path
from urllib.parse import urlsplit

from crawlee import ConcurrencySettings
from crawlee.configuration import Configuration
from crawlee.crawlers import AdaptivePlaywrightCrawler

from searchengine.fetch.browser.options import find_browser

_LOOPBACK_ONLY_FLAG = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.*"


def _preserve_hash_route(options):
    """Return the request ``options``, changed so that each ``#/route`` is a distinct page."""
    url = options["url"].partition("?id=part")[0].removesuffix("#/")
    return {**options, "url": url, "keep_url_fragment": "#/" in url}


async def main(seed_file: Path, output_directory: Path) -> None:
    seeds = seed_file.read_text().split()
    origin_pattern = "|".join(
        re.escape(f"{url.scheme}://{url.netloc}/") for url in map(urlsplit, seeds)
    )
    paths = (output_directory / "pages" / f"{number}.html" for number in count())
    launch_options = {
        "executable_path": find_browser(),
        "args": [_LOOPBACK_ONLY_FLAG],
        "chromium_sandbox": False,
    }
    crawler = AdaptivePlaywrightCrawler.with_parsel_static_parser(
        configuration=Configuration(
            storage_dir=str(output_directory / "state"), log_level="WARNING"
        ),
        concurrency_settings=ConcurrencySettings(desired_concurrency=8, max_concurrency=100),
        playwright_crawler_specific_kwargs={
            "browser_launch_options": launch_options,
            "fingerprint_generator": None,
        },
        respect_robots_txt_file=True,
    )

    @crawler.router.default_handler
    async def save_page(context) -> None:
        # If the static HTML lacks the heading, this raises and Crawlee retries in a browser.
        article = await context.query_selector_one("article:has(h1)", timedelta(seconds=20))
        if not article:
            raise LookupError(f"{context.request.url} has no article with a heading")
        text = " ".join(article.css("::text").getall())
        next(paths).write_text(text)
        await context.push_data({"text": text})
        await context.enqueue_links(
            strategy="all",
            include=[re.compile(origin_pattern)],
            transform_request_function=_preserve_hash_route,
        )

    await crawler.run(seeds)


if __name__ == "__main__":
    asyncio.run(main(*map(Path, sys.argv[1:])))
