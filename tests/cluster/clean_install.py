"""Copies of the project and of its environment, as they would be on a clean machine."""

import shutil
import site
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

from tests.project import ROOT

_PROJECT_FILES = ("pyproject.toml", "setup.py", "scrapy.cfg", "requirements.txt", "README.md")


def copy_checkout(directory):
    """Copy the sources to `directory`, so that a build leaves no files in the checkout."""
    shutil.copytree(
        ROOT / "searchengine",
        directory / "searchengine",
        ignore=shutil.ignore_patterns("__pycache__"),
    )
    for name in _PROJECT_FILES:
        shutil.copy(ROOT / name, directory)
    return directory


def create_python_with_requirements(directory):
    """Return the Python of a new environment with the installed libraries but not this project."""
    venv.create(directory, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": directory}))
    (packages / "libraries.pth").write_text("\n".join(site.getsitepackages()))
    python = directory / "bin" / Path(sys.executable).name
    result = subprocess.run([python, "-I", "-c", "import searchengine"], capture_output=True)
    assert b"ModuleNotFoundError" in result.stderr
    return python
