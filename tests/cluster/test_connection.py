"""Passwords, TLS, and the errors that users get when Redis cannot be used."""

import re
import socket

import pytest
import trustme
from scrapy.settings import Settings

from searchengine.config.location import open_view
from searchengine.config.redis import connect_redis
from searchengine.errors import InvalidInputError, UserError
from tests.cluster.conftest import create_tree_site
from tests.redis_server import RedisServer, find_free_port

PASSWORD = "s3cr3t"


@pytest.fixture
def secure_redis(tmp_path):
    """A Redis with a password. Its `tls_url` works once ca.pem in its directory is trusted."""
    authority = trustme.CA()
    key_path = tmp_path / "server.pem"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(key_path)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    port = find_free_port()
    options = ["--tls-port", port, "--tls-cert-file", key_path, "--tls-key-file", key_path]
    with RedisServer(tmp_path, *options, "--tls-auth-clients", "no", password=PASSWORD) as server:
        server.tls_url = f"rediss://:{PASSWORD}@127.0.0.1:{port}/2"
        yield server


@pytest.fixture
def closed_address():
    """The address of a socket that is bound but not listening, and so refuses connections."""
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        yield "{}:{}".format(*bound_socket.getsockname())


def test_crawl_over_tls_does_not_log_the_password(web, project, secure_redis):
    site, urls = create_tree_site(web, 3)
    url = f"{secure_redis.tls_url}?ssl_ca_certs={secure_redis.directory}/ca.pem"
    run = project.crawl(site, REDIS_URL=url, LOG_LEVEL="DEBUG")
    assert set(project.read_pages()) == urls
    assert PASSWORD not in run.output


def test_wrong_password_stops_a_worker_with_one_error_line(web, project, secure_redis):
    url = secure_redis.url.replace(PASSWORD, PASSWORD * 2)
    run = project.crawl(web.start_site(), REDIS_URL=url, expected_status=1)
    (error_line,) = (line for line in run.output.splitlines() if "ERROR" in line)
    assert "password" in error_line
    assert PASSWORD not in run.output and "Traceback" not in run.output


def test_each_connection_failure_names_its_cause(web, secure_redis, closed_address):
    for url, expected_message in [
        (secure_redis.tls_url, "certificate"),
        (f"{secure_redis.tls_url}?ssl_ca_certs={secure_redis.directory}/none.pem", "No such file"),
        (secure_redis.tls_url.replace("rediss", "redis"), "cannot reach"),
        (f"redis://127.0.0.1:{secure_redis.port}", "password"),
        (f"redis://:{PASSWORD}@{closed_address}", "cannot reach"),
        (web.start_site().url().replace("http", "redis"), "cannot reach|not Redis"),
        (secure_redis.url + "/99", "out of range"),
        (secure_redis.url, "there is no crawl"),
    ]:
        with pytest.raises(UserError, match=expected_message) as error_info:
            open_view(Settings({"REDIS_URL": url}))
        assert PASSWORD not in str(error_info.value)


@pytest.mark.parametrize(
    "url_template",
    [
        "{address}",
        "http://:{password}@{address}",
        "redis://:{password}/x@{address}",
        "redis://{password}:1#x@{address}",
        "redis://:{password}@127.0.0.1:port",
        "redis://:{password}@{address}/one",
        "redis://:{password}@{address}?colour=red",
        "redis://:{password}@{address}?socket_timeout=soon",
    ],
)
def test_invalid_url_is_rejected_without_showing_the_password(url_template, closed_address):
    url = url_template.format(password=PASSWORD, address=closed_address)
    with pytest.raises(InvalidInputError, match="REDIS_URL") as error_info:
        connect_redis(Settings({"REDIS_URL": url}))
    assert PASSWORD not in str(error_info.value)


def test_password_may_come_from_redis_params_or_the_environment(secure_redis, monkeypatch):
    url = f"redis://127.0.0.1:{secure_redis.port}"
    settings = {"REDIS_URL": url, "REDIS_PARAMS": f'{{"password": "{PASSWORD}"}}'}
    assert connect_redis(Settings(settings)).get_key_type("x") == "none"
    monkeypatch.setenv("REDISCLI_AUTH", PASSWORD)
    assert connect_redis(Settings({"REDIS_URL": url})).get_key_type("x") == "none"


def test_an_embedded_crawl_does_not_import_redis(web, project):
    site, urls = create_tree_site(web, 3)
    # Python then logs each module that it loads, in the crawl and in any of its subprocesses.
    project.env["PYTHONVERBOSE"] = "1"
    output = project.crawl(site, fork=False).output
    assert set(project.read_pages()) == urls
    modules = set(re.findall(r"import '([\w.]+)'", output))
    assert {"scrapy", "searchengine.frontier.sqlite.backend"} <= modules
    assert not modules & {"redis", "scrapy_redis"}
