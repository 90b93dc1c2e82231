"""Real servers on the loopback interface, and a real browser to look at them."""

import contextlib
import functools
import os
import queue
import re
import signal
import subprocess
import sys
import threading

from playwright.sync_api import sync_playwright

from tests.viewer.fetch_browsers import find

PATIENCE_SECONDS = 120
_QUIET_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
]
# The `tensorboard` command, with its own switch for not loading TensorFlow.
_TENSORBOARD = """
import sys, types
sys.modules["tensorboard.compat.notf"] = types.ModuleType("notf")
{prelude}
from tensorboard.main import run_main
run_main()
"""


@contextlib.contextmanager
def browsers():
    """Yields a function from "chromium" or "firefox" to that browser, which starts it once."""

    @functools.cache
    def started(name):
        if not (found := find(name)):
            raise RuntimeError(f"Run `make browsers`, or set {name.upper()} to its program's path.")
        # Through this channel, Playwright drives Mozilla's own build and not a patched one.
        options = {"channel": "moz-firefox"} if name == "firefox" else {"args": _QUIET_FLAGS}
        path, environment = found
        return getattr(playwright, name).launch(executable_path=path, env=environment, **options)

    with sync_playwright() as playwright:
        yield started


class Server:
    """A process that prints its address. `output` has the lines that it has printed."""

    def __init__(self, *arguments, cwd=None, environment=None):
        self.process = subprocess.Popen(
            [sys.executable, *map(str, arguments)],
            cwd=cwd,
            env=os.environ | (environment or {}),
            # A shell's background job ignores Ctrl-C, and would pass that on.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        self.output = []
        self._addresses = queue.Queue()
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def __enter__(self):
        self.address = self._addresses.get(timeout=PATIENCE_SECONDS)
        assert self.address, "".join(self.output)
        self.root = self.address.partition("#")[0]
        return self

    def __exit__(self, *_):
        self.process.terminate()
        self.process.wait(PATIENCE_SECONDS)

    def _read(self):
        with self.process.stdout as lines:
            for line in lines:
                self.output.append(line)
                if address := re.search(r"http://localhost:\d+\S*", line):
                    self._addresses.put(address[0])
        self._addresses.put(None)


def tensorboard(*flags, prelude=""):
    """`prelude` is Python code to run first."""
    return Server("-c", _TENSORBOARD.format(prelude=prelude), "--port=0", *flags)


def layerboard_show(*arguments, **options):
    return Server("-m", "layerboard", "show", *arguments, **options)
