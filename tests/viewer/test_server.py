"""The plugin's routes, TensorBoard's start when things are wrong, and `layerboard show`."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import urllib.error
import urllib.parse
import urllib.request
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect
from werkzeug.test import Client

from _layerboard_tensorboard import Loader
from layerboard.cli import main
from tests.viewer.browser import PATIENCE_SECONDS, layerboard_show, tensorboard
from tests.viewer.tab import Tab

OURS = "data/plugin/layerboard/"


def get(server, route, **query):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    url = f"{server.root}{route}?{urllib.parse.urlencode(query)}"
    try:
        with opener.open(url, timeout=PATIENCE_SECONDS) as reply:
            return json.load(reply)
    except urllib.error.HTTPError as error:
        with error:
            return error.code


def test_only_runs_under_the_logdir_are_read(server, logs):
    outside = shutil.copytree(logs / "healthy", logs.parent / "outside")
    assert get(server, f"{OURS}overview", run="healthy")["samples"] == 11
    for name in ("../outside", str(outside), "healthy/../../outside", ""):
        assert get(server, f"{OURS}overview", run=name) == 404
    assert get(server, f"{OURS}measure", run="healthy", name="nonsense") == 400
    assert get(server, f"{OURS}layer", run="healthy", name="nonsense") is None


def test_tensorboard_starts_when_layerboard_cannot_be_imported(logs):
    prelude = "sys.modules['layerboard'] = None"
    with tensorboard(f"--logdir={logs / 'dead'}", prelude=prelude) as server:
        tabs = get(server, "data/plugins_listing")
    assert "scalars" in tabs
    assert "layerboard" not in tabs
    assert "TensorBoard starts without the Layers tab" in "".join(server.output)


@pytest.mark.one_browser
def test_tensorboard_starts_with_damaged_data_and_no_plotly(browser, logs, tmp_path):
    (file,) = shutil.copytree(logs / "healthy", tmp_path / "logs" / "torn").iterdir()
    data = file.read_bytes()
    file.write_bytes(data[: len(data) // 2] + bytes(50_000) + data[len(data) // 2 :])
    (tmp_path / "logs" / "events.out.tfevents.1").write_bytes(b"not events at all" * 100)

    flags = f"--logdir={tmp_path / 'logs'}", "--load_fast=false"
    with tensorboard(*flags, prelude="sys.modules['plotly'] = None") as server:
        assert get(server, f"{OURS}catalogue")["first"] == "torn"
        assert get(server, f"{OURS}overview", run=".")["samples"] == 0
        torn = get(server, f"{OURS}overview", run="torn")
        assert torn["samples"] >= 10
        assert torn["damage"][0].startswith(f"torn/{file.name}: skipped")
        assert len(get(server, f"{OURS}layer", run="torn", name="dense1")["tensors"]) == 7

        tab = Tab(browser)
        tab.page.goto(f"{server.root}data/plugin_entry.html?name=layerboard#lb.run=torn")
        expect(tab.find(".trouble")).to_contain_text("pip install plotly")
        tab.close()


def test_it_is_the_tab_that_says_why_a_url_cannot_be_read():
    plugin = Loader().load(SimpleNamespace(flags=SimpleNamespace(logdir="nowhere://bucket")))
    reply = Client(plugin.get_plugin_apps()["/catalogue"]).get()
    assert reply.status_code == 500
    assert "nowhere://bucket has an unknown scheme" in reply.text


def test_show_serves_the_logs_folder_on_localhost_until_interrupted(logs):
    with layerboard_show(cwd=logs.parent) as server:
        assert server.address.endswith("/#layerboard")
        assert "healthy" in get(server, f"{OURS}catalogue")["runs"]
        assert get(server, "data/plugins_listing")["layerboard"]["tab_name"] == "Layers"
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(PATIENCE_SECONDS) == 0
    assert len(server.output) == 1


def test_show_takes_an_event_file(logs):
    with layerboard_show(next((logs / "dead").iterdir())) as server:
        assert get(server, f"{OURS}overview", run=".")["findings"][0]["layer"] == "dense3"


def test_show_explains_a_port_that_is_taken(logs):
    with socket.create_server(("localhost", 0)) as taken:
        port = taken.getsockname()[1]
        command = [sys.executable, "-m", "layerboard", "show", logs / "dead", f"--port={port}"]
        done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_SECONDS)
    assert done.returncode == 2
    assert f"port {port}, it was already in use. Pass another --port" in done.stderr


def test_show_explains_a_wrong_argument(capsys):
    assert main(["show"]) == 2
    assert "logs does not exist. Pass a folder of runs" in capsys.readouterr().err
    with pytest.raises(SystemExit):
        main(["show", os.curdir, "--port", "70000"])
    assert "up to 65535" in capsys.readouterr().err
