"""The wheel works without a checkout."""

import subprocess
import sys
import zipfile

from tests.cluster.clean_install import copy_checkout, create_python_with_requirements
from tests.web import make_html


def test_wheel_contains_every_file_and_crawls_from_any_directory(web, project):
    directory = project.directory
    source = copy_checkout(directory / "checkout")
    files = [path for path in (source / "searchengine").rglob("*") if path.is_file()]
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--skip-dependency-check"]
    subprocess.run(build, cwd=source, check=True)
    (wheel,) = source.glob("dist/*.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert {str(path.relative_to(source)) for path in files} <= set(archive.namelist())

    python = create_python_with_requirements(directory / "venv")
    env = {name: value for name, value in project.env.items() if name != "PYTHONPATH"}
    install = ["install", "--no-deps", "--no-index", "--no-compile", "--ignore-installed", wheel]
    subprocess.run([python, "-m", "pip", *install], cwd=directory, env=env, check=True)
    site = web.start_site({"/": make_html("/a"), "/a": make_html(text="a")})
    crawl = ["crawl", "portal", "-a", f"seeds={site.url()}", "-s", "DOWNLOAD_DELAY=0"]
    subprocess.run([python.with_name("searchengine"), *crawl], cwd=directory, env=env, check=True)
    assert set(project.read_pages()) == {site.url(), site.url("/a")}
