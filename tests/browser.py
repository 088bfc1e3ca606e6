"""Headless Chromium, driven over the WebDriver protocol. It can reach only loopback."""

import base64
import http.client
import json
import os
import re
import shutil
import subprocess
import time
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

ENTER = "\ue007"
_ELEMENT_KEY = "element-6066-11e4-a52e-4f735466cecf"
_FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-dev-shm-usage",
    "--disable-background-networking",
    "--disable-component-update",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    *(["--no-sandbox"] if os.geteuid() == 0 else []),  # Chromium will not sandbox itself as root
]


@contextmanager
def launch_chromium():
    """Yield a `Browser`, or skip the test if chromedriver is not installed."""
    executable_path = shutil.which("chromedriver") or pytest.skip("needs chromedriver and Chromium")
    with subprocess.Popen(
        [executable_path, "--port=0"], stdout=subprocess.PIPE, text=True
    ) as driver:
        try:
            port_matches = (
                re.search(r"successfully on port (\d+)", line) for line in driver.stdout
            )
            with closing(Browser(int(next(filter(None, port_matches))[1]))) as browser:
                yield browser
        finally:
            driver.terminate()


class Browser:
    """A WebDriver session of the chromedriver that listens on `port`."""

    def __init__(self, port):
        self._port = port
        self._session_path = "/session"
        options = {"goog:chromeOptions": {"args": _FLAGS}, "goog:loggingPrefs": {"browser": "ALL"}}
        session = self.send_command("", capabilities={"alwaysMatch": options})
        self._session_path += f"/{session['sessionId']}"

    def send_command(self, path, /, method="POST", **body):
        with closing(http.client.HTTPConnection("127.0.0.1", self._port, timeout=90)) as client:
            payload = json.dumps(body) if method == "POST" else None
            client.request(method, self._session_path + path, payload)
            response = client.getresponse()
            value = json.load(response)["value"]
        assert response.status == 200, value["message"]
        return value

    def open_url(self, url):
        self.send_command("/url", url=url)

    def run_script(self, script, *args):
        """Run `script` as the body of a function with `args`, and return its result."""
        return self.send_command("/execute/sync", script=script, args=args)

    def wait_until(self, script, seconds=30):
        deadline = time.monotonic() + seconds
        while not (value := self.run_script(script)):
            assert time.monotonic() < deadline, f"timed out after {seconds} s waiting for: {script}"
            time.sleep(0.05)
        return value

    def get_texts(self, selector):
        return self.run_script(
            "return [...document.querySelectorAll(arguments[0])].map(e => e.innerText)", selector
        )

    def _find_element(self, selector):
        return self.send_command("/element", using="css selector", value=selector)[_ELEMENT_KEY]

    def click_element(self, selector):
        self.send_command(f"/element/{self._find_element(selector)}/click")

    def type_text(self, selector, text):
        self.send_command(f"/element/{self._find_element(selector)}/value", text=text)

    def enter_frame(self, number=0):
        self.send_command("/frame", id=number)

    def resize_viewport(self, width, height):
        size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": width < 600}
        self.send_command(
            "/goog/cdp/execute", cmd="Emulation.setDeviceMetricsOverride", params=size
        )

    def has_horizontal_overflow(self):
        return self.run_script(
            "const e = document.documentElement; return e.scrollWidth > e.clientWidth"
        )

    def read_console_errors(self):
        """Return the errors that the console has logged since the last call."""
        entries = self.send_command("/se/log", type="browser")
        return [entry["message"] for entry in entries if entry["level"] == "SEVERE"]

    def save_screenshot(self, path):
        Path(path).write_bytes(base64.b64decode(self.send_command("/screenshot", method="GET")))

    def close(self):
        self.send_command("", method="DELETE")
