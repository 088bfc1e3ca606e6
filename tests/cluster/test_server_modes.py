"""The errors for a `REDIS_URL` that names a server other than a standalone Redis."""

import pytest
from scrapy.settings import Settings

from searchengine.config.location import open_view
from searchengine.errors import InvalidInputError
from tests.redis_server import RedisServer, find_free_port


class SentinelServer(RedisServer):
    """A Sentinel. Its only option is the port of the primary that it monitors."""

    def build_command(self):
        config_path = self.directory / "sentinel.conf"
        config_path.write_text(f"sentinel monitor primary 127.0.0.1 {self.options[0]} 1\n")
        return [super().build_command()[0], config_path, "--sentinel", "--logfile", "redis.log"]


def assert_rejected(web, project, server, message):
    for database in ("", "/2"):
        with pytest.raises(InvalidInputError, match=message):
            open_view(Settings({"REDIS_URL": server.url + database}))
    site = web.start_site()
    output = project.crawl(site, REDIS_URL=server.url, expected_status=1).output
    assert message in output
    assert "Traceback" not in output
    assert not site.requests


def test_cluster_node_is_rejected(web, project, tmp_path):
    options = ("--cluster-enabled", "yes", "--cluster-port", find_free_port())
    with RedisServer(tmp_path / "node", *options) as node:
        assert_rejected(web, project, node, "names a Redis Cluster node")


def test_sentinel_is_rejected_with_the_address_of_its_primary(web, project, tmp_path):
    with (
        RedisServer(tmp_path / "primary") as primary,
        SentinelServer(tmp_path / "sentinel", primary.port) as sentinel,
    ):
        message = f"no data; set it to the primary server, now at 127.0.0.1:{primary.port}"
        assert_rejected(web, project, sentinel, message)
