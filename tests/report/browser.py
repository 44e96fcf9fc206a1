"""Headless Chromium, driven over its debugging pipe."""

import base64
import contextlib
import json
import os
import shutil
import signal
import subprocess

from tests.support.cluster import require

FLAGS = (
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND",
    "--hide-scrollbars",
    "--remote-debugging-pipe",
    *["--no-sandbox"] * (os.geteuid() == 0),
)


class Browser:
    def __init__(self, process):
        self.events = []
        self._process, self._unread, self._calls, self._session = process, b"", 0, {}
        target = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", flatten=True, **target)
        for domain in ("Page", "Network", "Log"):
            self.call(f"{domain}.enable")
        self.call("Page.setLifecycleEventsEnabled", enabled=True)

    def _receive(self):
        while b"\0" not in self._unread:
            chunk = self._process.stdout.read(1 << 20)
            assert chunk, "Chromium has gone"
            self._unread += chunk
        text, _, self._unread = self._unread.partition(b"\0")
        self.events.append(json.loads(text))
        return self.events[-1]

    def call(self, method, **params):
        self._calls += 1
        message = {"id": self._calls, "method": method, "params": params, **self._session}
        self._process.stdin.write(json.dumps(message).encode() + b"\0")
        while (reply := self._receive()).get("id") != self._calls:
            pass
        return reply["result"]

    def heard(self, method):
        return [event["params"] for event in self.events if event.get("method") == method]

    def open(self, path, width=1200, scheme="light"):
        size = {"width": width, "height": 900, "deviceScaleFactor": 1, "mobile": False}
        self.call("Emulation.setDeviceMetricsOverride", **size)
        self.call("Emulation.setEmulatedMedia", features=[{"name": "prefers-color-scheme", "value": scheme}])
        self.events.clear()
        # By its loader, since the blank page before it may be late to tell of its own load.
        loaded = ("load", self.call("Page.navigate", url=path.as_uri())["loaderId"])
        while loaded not in [(each["name"], each["loaderId"]) for each in self.heard("Page.lifecycleEvent")]:
            self._receive()

    def value(self, expression):
        result = self.call("Runtime.evaluate", expression=expression, returnByValue=True)
        assert "exceptionDetails" not in result, result
        return result["result"].get("value")

    def each(self, selector, expression="e.textContent"):
        return self.value(f"[...document.querySelectorAll({json.dumps(selector)})].map(e => {expression})")

    def requests(self):
        urls = (sent["request"]["url"] for sent in self.heard("Network.requestWillBeSent"))
        return [url for url in urls if not url.startswith("data:")]

    def screenshot(self, down_to="footer", scale=1):
        (bottom,) = self.each(down_to, "e.getBoundingClientRect().bottom + 11")
        clip = {"x": 0, "y": 0, "width": self.value("innerWidth"), "height": bottom, "scale": scale}
        shot = self.call("Page.captureScreenshot", clip=clip, captureBeyondViewport=True)
        return base64.b64decode(shot["data"])


@contextlib.contextmanager
def chromium(profile):
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    require(program, "the page is tested in Chromium, which is not on PATH")
    pipes = 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1'
    command = ["sh", "-c", pipes, "sh", program, *FLAGS, f"--user-data-dir={profile}"]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0, start_new_session=True
    ) as process:
        try:
            yield Browser(process)
        finally:
            os.killpg(process.pid, signal.SIGKILL)
