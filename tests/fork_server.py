"""A process that imports the product once and forks a child for each command of a test.

A real launch spends over a second of CPU time on imports. ``tests.fork_client`` starts this module
and sends it the requests. All children share one hash seed, and their memory use includes every
preloaded module, so a test of either needs a real launch.
"""

import atexit
import gc
import importlib
import importlib.metadata
import json
import os
import pkgutil
import runpy
import socket
import sys
import tempfile
from contextlib import suppress
from functools import cache

from tests.fork_clock import install_adjustable_time

# Every module of these packages is preloaded.
PACKAGES = (
    "searchengine",
    "scrapy.commands",
    "scrapy.downloadermiddlewares",
    "scrapy.extensions",
    "scrapy.spidermiddlewares",
)
# Modules that a command imports only at run time.
LAZY_MODULES = (
    "numpy.ma",
    "re2",
    "regex",
    "scrapy.cmdline",
    "scrapy.core.downloader.handlers.http11",
    "twisted.internet.asyncioreactor",
    "uvloop",
)


def cache_package_metadata():
    """Do once the searches of every installed package that Scrapy does for each command."""
    importlib.metadata.entry_points = cache(importlib.metadata.entry_points)
    importlib.metadata.version = cache(importlib.metadata.version)
    importlib.metadata.entry_points(group="scrapy.commands")
    for name in importlib.import_module("scrapy.settings.default_settings").LOG_VERSIONS:
        with suppress(importlib.metadata.PackageNotFoundError):
            importlib.metadata.version(name)


def preload_modules():
    module_names = list(LAZY_MODULES)
    for package_name in PACKAGES:
        package = importlib.import_module(package_name)
        modules = pkgutil.walk_packages(package.__path__, f"{package_name}.")
        module_names += [module.name for module in modules if not module.name.endswith("__main__")]
    for module_name in module_names:
        # An optional dependency may be missing. A command that needs it reports that itself.
        with suppress(ImportError):
            importlib.import_module(module_name)
    assert "twisted.internet.reactor" not in sys.modules, "children would share one reactor"


def serve_requests(connection):
    """Fork a child for each request on ``connection``, and return the request in that child.

    The child's parent exits at once, so that the client adopts it. The server exits at end of file.
    """
    with connection, connection.makefile("rb") as lines:
        for line in lines:
            read_descriptor, write_descriptor = os.pipe()
            intermediate_pid = os.fork()
            if intermediate_pid == 0:
                child_pid = os.fork()
                if child_pid == 0:
                    os.close(read_descriptor)
                    os.close(write_descriptor)
                    return json.loads(line)
                os.write(write_descriptor, b"%d\n" % child_pid)
                os._exit(0)
            os.close(write_descriptor)
            os.waitpid(intermediate_pid, 0)
            connection.sendall(os.read(read_descriptor, 32))
            os.close(read_descriptor)
    os._exit(0)


def configure_child(request):
    """Give this process the state that ``python -m`` would start with."""
    log_descriptor = os.open(request["log_path"], os.O_WRONLY)
    os.dup2(log_descriptor, sys.stdout.fileno())
    os.dup2(log_descriptor, sys.stderr.fileno())
    os.close(log_descriptor)
    os.chdir(request["directory"])
    # The first two entries are the server's working directory and its PYTHONPATH.
    sys.path[:2] = [os.getcwd(), *request["environment"]["PYTHONPATH"].split(os.pathsep)]
    os.environ.clear()
    os.environ.update(request["environment"])
    tempfile.tempdir = None
    sys.argv[1:] = request["arguments"]


def skip_teardown(exit_statuses):
    """Exit without freeing the preloaded modules, which would copy every shared memory page."""
    if exit_statuses:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(exit_statuses[0])


def main():
    # Registered first, so it runs after every other exit handler.
    exit_statuses = []
    atexit.register(skip_teardown, exit_statuses)
    install_adjustable_time()
    gc.disable()
    cache_package_metadata()
    preload_modules()
    gc.freeze()
    gc.enable()
    request = serve_requests(socket.socket(fileno=int(sys.argv[1])))
    configure_child(request)
    try:
        exec(request["preamble"], {})
        runpy.run_module(request["module"], run_name="__main__", alter_sys=True)
    except SystemExit as system_exit:
        if isinstance(system_exit.code, int | None):
            exit_statuses.append(system_exit.code or 0)
        raise
    exit_statuses.append(0)


if __name__ == "__main__":
    main()
