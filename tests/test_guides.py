"""Runs each guide's commands as written. A local proxy serves the sites that they name."""

import os
import re
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from textwrap import dedent

import pytest

from tests.project import ROOT
from tests.redis_server import find_free_port
from tests.web import Response, generate_text, make_html

pytestmark = pytest.mark.long

STORY = "<meta property=article:published_time content={}><title>{}</title><p>{} {}"
ROUTES = {
    "http://example.com/robots.txt": Response(
        "User-agent: *\nDisallow: /private/", content_type="text/plain"
    ),
    "http://example.com/": make_html(
        "/hours.html", "/draft.html", "/private/notes.html", "/lost.html"
    ),
    "http://example.com/hours.html": STORY.format(
        "2026-05-01", "Hours", "Opening hours", generate_text(1)
    ),
    "http://example.com/draft.html": STORY.format(
        "2026-03-01", "Draft", "The ferry", generate_text(2)
    ),
    "http://example.org/": make_html("/ferry.html"),
    "http://example.org/ferry.html": STORY.format(
        "2026-06-01", "Ferry", "A new ferry", generate_text(3)
    ),
}
# For each guide: a command's prefix, and a pattern that its output must eventually match.
EXPECTED_OUTPUT = {
    "search-my-sites": {
        "searchengine search": "example.com/hours.html",
        "curl": '"url":"http://example.com/hours.html"',
        "searchengine status": "robots",
        "searchengine remove": "Removed",
    },
    "keep-news-fresh": {
        "searchengine search": r"(?s)ferry\.html.*draft\.html",
        "searchengine status": "overdue",
    },
    "text-data-set": {"searchengine urls": "lost.html.*404", "import pandas": "2026-06-01 +Ferry"},
    "many-machines": {"searchengine status": "done", "searchengine search": "hours.html"},
}
READY_MESSAGES = {"redis-server": "Ready to accept", "searchengine crawl": "Crawling into"}


def iter_steps(guide):
    """Yield each shell command and Python block of ``guide``, with local addresses and ports."""
    text = (ROOT / "docs/guides" / f"{guide}.md").read_text()
    replacements = {
        "10.0.0.5": "127.0.0.1",
        "8000": str(find_free_port()),
        "6379": str(find_free_port()),
    }
    for language, block in re.findall(r"```(\w+)\n(.*?)```", text, re.DOTALL):
        block = re.sub(
            "|".join(replacements), lambda match: replacements[match[0]], dedent(block)
        ).strip()
        yield from [block] if language == "python" else block.replace("\\\n", "").splitlines()


def test_every_guide_has_expected_output():
    assert {path.stem for path in (ROOT / "docs/guides").iterdir()} == {*EXPECTED_OUTPUT}


@pytest.mark.parametrize("guide", EXPECTED_OUTPUT)
def test_guide_commands_give_the_expected_output(web, project, guide):
    env = project.env | {"http_proxy": web.start_site(ROUTES).url(""), "no_proxy": "127.0.0.1"}
    env["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), env["PATH"]])
    options = {"cwd": project.directory, "env": env, "text": True}
    options |= {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    background_processes = []
    seen_prefixes = set()
    try:
        for step in iter_steps(guide):
            command = ["python", "-c", step] if "\n" in step else ["bash", "-c", step.rstrip("& ")]
            if exported := re.fullmatch(r"export (\w+)='(.*)'", step):
                env[exported[1]] = exported[2]
            elif step.endswith("&") or step.startswith("searchengine run"):
                process = subprocess.Popen(command, **options)
                background_processes.append(process)
                prefix = next(filter(step.startswith, READY_MESSAGES), None)
                ready_message = READY_MESSAGES.get(prefix, "Serving on")
                assert any(ready_message in line for line in process.stdout)
            else:
                prefix = next(filter(step.startswith, EXPECTED_OUTPUT[guide]), None)
                seen_prefixes.add(prefix)
                pattern = EXPECTED_OUTPUT[guide].get(prefix, "")
                deadline = time.monotonic() + 60
                while True:
                    result = subprocess.run(command, timeout=100, **options)
                    if not result.returncode and re.search(pattern, result.stdout):
                        break
                    can_retry = background_processes and time.monotonic() < deadline
                    assert can_retry, f"{step}\n{result.stdout}"
                    time.sleep(1)
        assert seen_prefixes >= {*EXPECTED_OUTPUT[guide]}
    finally:
        for process in reversed(background_processes):
            process.send_signal(signal.SIGTERM)
            with suppress(subprocess.TimeoutExpired):
                process.communicate(timeout=30)
            process.kill()


def test_demo_crawls_and_searches(tmp_path):
    command = [sys.executable, "-m", "bench.demo.run", "--data", tmp_path]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    assert (
        "1. 大熊猫为什么吃竹子" in result.stdout and "Did you mean: bloom filter" in result.stdout
    )
