"""Memory use and open files do not grow with the number of hosts or shards."""

import os
import re

import pytest

from searchengine.store.writer import CorpusWriter, PageWrite
from tests.project import wait_until
from tests.web import Response, hang_until_disconnect, make_html


def measure_peak_megabytes(web, project, host_count, kind):
    sites = [web.start_site(default=hang_until_disconnect) for _ in range(host_count)]
    for site in sites:
        urls = [site.url(f"/articles/of-the-year/{n:08}.html") for n in range(20_000)]
        entries = "".join(f"<url><loc>{url}</loc></url>" for url in urls) if kind == "map" else ""
        site.routes["/"] = (
            Response(f"<urlset>{entries}</urlset>", content_type="text/xml")
            if entries
            else make_html(*urls)
        )
    run = project.start_crawl(
        *sites, JOBDIR=f"{kind}-{host_count}", DATA_DIR=f"data-{host_count}", fork=False
    )
    wait_until(lambda: all(len(site.paths) > 1 for site in sites), 140)
    with open(f"/proc/{run.process.pid}/status") as status:
        peak_megabytes = int(re.search(r"VmHWM:\s*(\d+)", status.read())[1]) >> 10
    run.process.kill()
    return peak_megabytes


@pytest.mark.skipif(not os.path.exists("/proc/self/status"), reason="needs Linux")
@pytest.mark.parametrize("kind", ["map", "links"])
@pytest.mark.long
@pytest.mark.timeout(300)
def test_memory_use_barely_grows_with_the_number_of_hosts_with_huge_url_lists(web, project, kind):
    # Sixteen hosts fill the caches. Without a bound, each further host would add 6 MB.
    few_hosts_peak, many_hosts_peak = (
        measure_peak_megabytes(web, project, host_count, kind) for host_count in (16, 40)
    )
    assert many_hosts_peak < few_hosts_peak + 60, (few_hosts_peak, many_hosts_peak)


def test_merge_of_160_shards_needs_at_most_1024_open_files(project):
    for n in range(160):
        writer = CorpusWriter(project.directory / f"all/shard-{n:03}", job="j")
        writer.shard.catalog.retire_ids(n)
        writer._highest_id = n
        writer.write_pages([PageWrite.from_html(f"http://a.test/{n}", f"<p>{n}")])
        writer.close()
    limit_open_files = "import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))"
    run = project.start("merge", "all", preamble=limit_open_files).wait()
    assert "Shards: 160. Records: 160." in run.output
