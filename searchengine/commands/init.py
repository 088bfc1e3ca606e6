"""The `init` command, which writes a searchengine.toml for some seeds."""

import argparse
import asyncio
import json
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from scrapy.commands import ScrapyCommand

from searchengine import __version__
from searchengine.commands import DataCommand
from searchengine.config.job_record import PROJECT_FILE_NAME
from searchengine.config.values import get_string_list, is_proxied
from searchengine.errors import InvalidInputError
from searchengine.fetch.browser.options import get_install_instructions
from searchengine.system.terminal import sanitize_line
from searchengine.urls import seeds
from searchengine.urls.patterns import build_allow_patterns

if TYPE_CHECKING:
    from searchengine.crawl.seed_checks import SeedAddresses

_TEMPLATE = """\
# Every searchengine command in this directory reads this file. "searchengine run" crawls these
# sites, keeps them fresh, and serves a search page.

[crawl]
seeds = {seeds}
# "domain" includes their subdomains too, and "host" does not.
scope = "domain"
{allow}\
# Links to skip, as regular expressions.
# deny = ['/tag/', '/print/']

[settings]
# The directory for the pages and their index, and the one for the state of the crawl.
DATA_DIR = "data"
JOBDIR = "state"
# Seconds for which a page's old versions are kept. Without this line, they fill the disk.
KEEP_VERSIONS_SECONDS = 86400
{networks}\
# Also read PDF, Office, text and Markdown files.
DOCUMENTS_ENABLED = true
# Render the pages that need JavaScript in a browser.{browser_advice}
{comment_prefix}RENDER = "auto"
# Seconds between two requests to a host, and between two visits to a page that lists news.
# DOWNLOAD_DELAY = 1
# REVISIT_MIN_SECONDS = 60
# Identify yourself before you crawl other people's sites.
# USER_AGENT = "searchengine/{version} (+https://example.com/contact)"
"""
_ALLOW_TEMPLATE = """\
# Only links that match one of these regular expressions are followed. To crawl the whole sites,
# delete the list.
allow = [
{seed_patterns}\
    # Any other site that is in the scope.
    '{other_sites_pattern}',
]
"""
_NETWORKS_TEMPLATE = """\
# Some seeds are at private addresses. To crawl them, uncomment the next line.
# {setting}
"""
_DNS_TIMEOUT_SECONDS = 3


class InitCommand(DataCommand, ScrapyCommand):
    requires_project_file = False
    usage = "URL... | FILE"
    summary = f"Write a {PROJECT_FILE_NAME} for searching some sites"

    def run_command(self, args: list[str], opts: argparse.Namespace) -> None:
        if not args:
            raise InvalidInputError("name the sites to search, as in: init example.com")
        seed_source = seeds.parse_seed_argument("\n".join(args))
        allow_patterns = build_allow_patterns(seed_source) if isinstance(seed_source, list) else []
        urls = seed_source if isinstance(seed_source, list) else seeds.read_seed_file(seed_source)
        addresses = asyncio.run(self._resolve_seeds(urls))
        setting = addresses.format_setting(get_string_list(self.settings, "ALLOWED_NETWORKS"))
        install_instructions = get_install_instructions()
        # JSON strings and arrays are also valid TOML.
        text = _TEMPLATE.format(
            seeds=json.dumps(seed_source, default=str, ensure_ascii=False),
            allow=_format_allow_list(allow_patterns),
            networks=_NETWORKS_TEMPLATE.format(setting=setting) if addresses.private else "",
            version=__version__,
            browser_advice=install_instructions and f" For that,\n# {install_instructions}.",
            comment_prefix=install_instructions and "# ",
        )
        try:
            with Path(PROJECT_FILE_NAME).open("x", encoding="utf-8") as file:
                file.write(text)
        except FileExistsError:
            raise InvalidInputError(
                f"{PROJECT_FILE_NAME} exists; edit its seeds, or delete it first"
            ) from None
        lines = [f"Wrote {PROJECT_FILE_NAME}. To crawl, index and serve: searchengine run"]
        if allow_patterns:
            lines.append("Its allow list keeps the crawl under the directories of the seeds.")
        lines += addresses.describe_private_hosts()
        if addresses.private:
            lines.append(f"To allow that, uncomment this line in {PROJECT_FILE_NAME}: {setting}")
        for line in (*lines, *addresses.describe_unresolved_hosts()):
            print(sanitize_line(line))

    async def _resolve_seeds(self, urls: Iterable[str]) -> SeedAddresses:
        """Resolve the hosts of the first `urls` as a crawl would. Behind a proxy, resolve none."""
        from searchengine.crawl.seed_checks import SeedAddresses, resolve_seeds
        from searchengine.fetch.dns import DnsClient
        from searchengine.fetch.guard import AddressGuard

        if is_proxied(self.settings):
            return SeedAddresses()
        guard = AddressGuard(get_string_list(self.settings, "ALLOWED_NETWORKS"))
        dns = DnsClient(
            servers=get_string_list(self.settings, "DNS_SERVERS"),
            cache_size=1,
            timeout=_DNS_TIMEOUT_SECONDS,
        )
        try:
            return await resolve_seeds(urls, dns, guard)
        finally:
            await dns.close()


def _format_allow_list(patterns: list[str]) -> str:
    """Return the TOML `allow` list for `patterns`, the last of which matches other sites."""
    if not patterns:
        return ""
    return _ALLOW_TEMPLATE.format(
        seed_patterns="".join(f"    '{pattern}',\n" for pattern in patterns[:-1]),
        other_sites_pattern=patterns[-1],
    )
