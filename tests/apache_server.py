"""Runs Debian's Apache httpd with mod_deflate on a loopback port."""

import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.project import wait_until
from tests.redis_server import find_free_port

MODULES = ["mpm_event", "authz_core", "filter", "deflate"]


def is_listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def run_apache():
    """Yield the server's origin and its directory, which has ``htdocs`` and ``access.log``."""
    program = shutil.which("apache2") or pytest.skip("needs Debian's apache2-bin")
    module_directory = Path(program).parent.parent / "lib/apache2/modules"
    port = find_free_port()
    # Started as root, Apache reads files as nobody, who cannot enter pytest's tmp_path.
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        directory.chmod(0o755)
        (directory / "htdocs").mkdir()
        lines = [
            *(
                f"LoadModule {module}_module {module_directory}/mod_{module}.so"
                for module in MODULES
            ),
            f"Listen 127.0.0.1:{port}",
            "ServerName localhost",
            "User #65534",
            "Group #65534",
            "PidFile httpd.pid",
            "ErrorLog error.log",
            'CustomLog access.log "%U %>s"',
            f"DocumentRoot {directory}/htdocs",
            f"<Directory {directory}/htdocs>\nForceType text/html\n</Directory>",
            "AddOutputFilterByType DEFLATE text/html",
        ]
        (directory / "httpd.conf").write_text("\n".join(lines) + "\n")
        command = [program, "-d", directory, "-f", "httpd.conf", "-DFOREGROUND"]
        # On exit, Apache signals its whole process group.
        with subprocess.Popen(command, start_new_session=True) as process:
            try:
                wait_until(lambda: is_listening(port) or process.poll() is not None)
                assert process.poll() is None
                yield f"http://127.0.0.1:{port}", directory
            finally:
                process.terminate()
