"""Installs the programs that the tests start, if they are not on PATH. ``make test`` runs it.

As root on Debian or Ubuntu, they come from apt. Otherwise redis-server comes from conda-forge and
is installed in the directory given as the argument, whose ``bin`` the Makefile adds to PATH. npm
installs the JavaScript frameworks there too. With ``--servers``, it installs OpenSearch and Kvrocks
from conda-forge, and pywb from PyPI.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

PACKAGES = {
    "redis-server": ["redis-server"],
    "chromedriver": ["chromium", "chromium-driver"],
    "apache2": ["apache2-bin"],
}
FRAMEWORKS = {
    "docsify": "5", "react": "19", "react-dom": "19", "react-router": "8", "vue": "3",
    "vue-router": "5", "esbuild": "0.28",
}  # fmt: skip
_RATTLER_SCRIPT = """
import asyncio, sys, rattler
async def main():
    system = rattler.VirtualPackage.detect()
    records = await rattler.solve(["conda-forge"], ["redis-server"], virtual_packages=system)
    await rattler.install(records, sys.argv[1], show_progress=False)
asyncio.run(main())
"""


def run_quietly(*command):
    """Run ``command`` without its standard output, and return whether it succeeded."""
    env = {**os.environ, "DEBIAN_FRONTEND": "noninteractive"}
    return subprocess.run(command, env=env, stdout=subprocess.DEVNULL).returncode == 0


def install_from_apt(programs):
    if programs and os.geteuid() == 0 and shutil.which("apt-get"):
        print(f"Installing {' and '.join(programs)} with apt-get", flush=True)
        run_quietly("apt-get", "update")
        for program in programs:
            run_quietly("apt-get", "install", "-y", "--no-install-recommends", *PACKAGES[program])


def install_redis_from_conda_forge(directory):
    print(f"Installing redis-server from conda-forge into {directory}", flush=True)
    if shutil.which("micromamba"):
        run_quietly(
            "micromamba", "create", "-y", "-p", directory, "-c", "conda-forge", "redis-server"
        )
    elif run_quietly(sys.executable, "-m", "pip", "install", "py-rattler"):
        run_quietly(sys.executable, "-c", _RATTLER_SCRIPT, directory)


def install_frameworks(directory):
    """Install the JavaScript frameworks, and return their ``node_modules``, or None without npm."""
    modules = directory / "node_modules"
    if not all((modules / name).exists() for name in FRAMEWORKS) and shutil.which("npm"):
        print(f"Installing {', '.join(FRAMEWORKS)} with npm into {directory}", flush=True)
        requirements = (f"{name}@{major}" for name, major in FRAMEWORKS.items())
        run_quietly(
            "npm",
            "install",
            "--prefix",
            directory,
            "--no-save",
            "--no-audit",
            "--ignore-scripts",
            *requirements,
        )
    return modules if modules.exists() else None


def install_servers(directory):
    """Install OpenSearch, Kvrocks and pywb in ``directory``."""
    if not (directory / "bin/opensearch").exists():
        print(f"Installing OpenSearch and Kvrocks from conda-forge into {directory}", flush=True)
        command = "micromamba", "create", "-y", "-p", directory, "-c", "conda-forge"
        if not (shutil.which("micromamba") and run_quietly(*command, "opensearch", "kvrocks")):
            sys.exit("These tests need micromamba, to install OpenSearch and Kvrocks.")
    if not (directory / "bin/wayback").exists():
        print(f"Installing pywb into {directory}", flush=True)
        # pywb pins old versions of our dependencies, so it needs a separate environment.
        run_quietly(sys.executable, "-m", "venv", directory / "pywb")
        if not run_quietly(directory / "pywb/bin/pip", "install", "-q", "pywb", "setuptools<81"):
            sys.exit("pywb could not be installed.")
        for name in ("wb-manager", "wayback"):
            (directory / "bin" / name).symlink_to(directory / "pywb/bin" / name)


def main(directory):
    install_from_apt([program for program in PACKAGES if not shutil.which(program)])
    if not shutil.which("redis-server"):
        install_redis_from_conda_forge(directory)
    if not install_frameworks(directory):
        print("The tests of docsify, React and Vue will be skipped: install npm to run them.")
    if not shutil.which("chromedriver"):
        print("The browser tests will be skipped: install Chromium and chromedriver to run them.")
    if not shutil.which("redis-server"):
        sys.exit("The tests need redis-server on PATH. Install it with your package manager.")


if __name__ == "__main__":
    (install_servers if "--servers" in sys.argv else main)(Path(sys.argv[1]).absolute())
