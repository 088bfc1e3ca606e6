"""Starts a private single-node OpenSearch cluster for a test."""

import json
import os
import shutil
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

from tests.project import wait_until
from tests.redis_server import find_free_port

_SETTINGS = """
discovery.type: single-node
network.host: 127.0.0.1
http.port: {port}
transport.port: {transport}
path.data: {directory}/data
path.logs: {directory}/logs
cluster.routing.allocation.disk.threshold_enabled: false
"""


class OpenSearchServer:
    """An OpenSearch process. It refuses to run as root, so root starts it as the user nobody."""

    def __init__(self):
        program = shutil.which("opensearch")
        assert program, "needs opensearch: run make test-servers"
        home = Path(program).resolve().parents[1]
        prefix = Path(program).parents[1]
        self.directory = Path(tempfile.mkdtemp(prefix="opensearch-"))
        self.port = find_free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self._user = "nobody" if os.geteuid() == 0 else None
        # Hard-link the installation, because its parent directories may be closed to that user.
        for name, source in (("home", home), ("jvm", prefix / "lib")):
            shutil.copytree(
                source, self.directory / name, symlinks=True, copy_function=_link_or_copy
            )
        config = shutil.copytree(home / "config", self.directory / "config")
        settings = _SETTINGS.format(
            port=self.port, transport=find_free_port(), directory=self.directory
        )
        (config / "opensearch.yml").write_text(settings)
        (config / "jvm.options").write_text(
            "".join(line for line in (config / "jvm.options").open() if "logs/" not in line)
        )
        if self._user:
            for path in (self.directory, self.directory / "home", config, *config.rglob("*")):
                shutil.chown(path, self._user)
        self.start()

    def start(self):
        env = {
            "PATH": os.defpath,
            "OPENSEARCH_JAVA_HOME": f"{self.directory}/jvm/jvm",
            "OPENSEARCH_PATH_CONF": f"{self.directory}/config",
            "OPENSEARCH_TMPDIR": str(self.directory),
            "OPENSEARCH_JAVA_OPTS": "-Xms768m -Xmx768m -XX:TieredStopAtLevel=1",
        }
        log_path = self.directory / "output.log"
        with log_path.open("w") as output:
            self.process = subprocess.Popen(
                [self.directory / "home/bin/opensearch"],
                env=env,
                user=self._user,
                cwd=self.directory,
                stdout=output,
                stderr=output,
            )

        def is_healthy():
            assert self.process.poll() is None, log_path.read_text()[-3000:]
            with suppress(OSError):
                return self.send_request("GET", "/_cluster/health?wait_for_status=yellow")

        wait_until(is_healthy, 140)

    def send_request(self, method, path):
        with build_opener(ProxyHandler({})).open(
            Request(self.url + path, method=method)
        ) as response:
            return json.load(response)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def close(self):
        self.kill()
        shutil.rmtree(self.directory)


def _link_or_copy(source, target):
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)
