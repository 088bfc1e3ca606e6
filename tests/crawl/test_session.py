"""A crawl session needs no crawler: it is built from constructor arguments."""

import asyncio
import subprocess
import sys
from contextlib import AsyncExitStack
from dataclasses import replace

from scrapy.settings import Settings

from searchengine import defaults
from searchengine.config.job_config_update import FileValues
from searchengine.config.job_record import JobRecord
from searchengine.config.loader import load_config
from searchengine.crawl.session import CrawlSession
from searchengine.crawl.storage import DirectoryStorage, open_job
from searchengine.fetch.dns import DnsClient
from searchengine.frontier.worker.leases import FetchKind
from tests.project import ROOT, reserve_closed_port


def test_session_does_not_import_scrapy():
    code = "import sys, searchengine.crawl.session; print(*sys.modules)"
    output = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True)
    packages = {name.partition(".")[0] for name in output.split()}
    assert "searchengine" in packages
    assert not packages & {"scrapy", "twisted"}


def test_session_leases_its_seed_without_a_crawler(tmp_path):
    settings = Settings()
    settings.setmodule(defaults)
    settings["ROBOTSTXT_OBEY"] = False
    config = replace(load_config(settings), data_dir=tmp_path / "data")
    storage = DirectoryStorage(tmp_path / "job", False, 10_000)
    seed = "http://127.0.0.1/"
    errors = []

    async def lease_seed():
        async with AsyncExitStack() as resources:
            dns = DnsClient(servers=[reserve_closed_port()], cache_size=10, timeout=1)
            resources.push_async_callback(dns.close)
            may_have_lease = asyncio.Event()
            session = CrawlSession(
                config,
                open_job(storage, config, {"seeds": [seed]}, FileValues(), JobRecord()),
                dns=dns,
                resources=resources,
                wake=may_have_lease.set,
                on_error=errors.append,
                decode_body=str,
            )
            await session.start()
            await session.seeder.add_seeds(())
            while not (lease := session.worker.frontier.get_next_lease()):
                await may_have_lease.wait()
                may_have_lease.clear()
            assert session.has_pending_work
            assert await session.stop(is_finished=False) == ""
            return lease

    lease = asyncio.run(lease_seed())
    assert (lease.entry.url, lease.kind) == (seed, FetchKind.PAGE)
    assert not errors
