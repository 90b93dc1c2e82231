"""The tab's routes and the optional extras, with no browser, so that old releases can be tried."""

import json
import re
import subprocess
import sys
import time
import urllib.request
from types import SimpleNamespace

import numpy as np

from layerboard import Writer
from layerboard.cli import main
from tests.support.processes import ROOT

STORED = ROOT / "tests" / "fixtures" / "format_2"


def test_show_serves_the_tab_and_a_run():
    command = [sys.executable, "-m", "layerboard", "show", str(STORED)]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            root = re.search(r"http://localhost:\d+/", process.stdout.readline())[0]

            def get(route):
                with opener.open(f"{root}data/{route}", timeout=60) as reply:
                    return reply.read()

            deadline = time.monotonic() + 60
            while not json.loads(get("plugins_listing"))["layerboard"]["enabled"]:
                assert time.monotonic() < deadline
                time.sleep(0.2)
            assert json.loads(get("plugin/layerboard/overview?run=."))["samples"] > 0
            assert b"plotly" in get("plugin/layerboard/plotly.js")
        finally:
            process.terminate()


def test_an_old_tensorboard_beside_a_new_setuptools_gets_the_remedy(monkeypatch, capsys):
    def start():
        raise ModuleNotFoundError(name="pkg_resources")

    old = SimpleNamespace(program=SimpleNamespace(TensorBoard=start))
    monkeypatch.setitem(sys.modules, "tensorboard", old)
    assert main(["show", str(STORED)]) == 2
    assert 'pip install "setuptools<82"' in capsys.readouterr().err


def test_a_video_reaches_the_file(tmp_path):
    with Writer("run", strict=True) as writer:
        writer.add_video("clip", np.linspace(0, 1, 96).reshape(1, 2, 3, 4, 4))
    assert b"GIF89a" in next((tmp_path / "run").iterdir()).read_bytes()
