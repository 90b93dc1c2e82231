"""The report and the notebook display, opened with no server and no network."""

import re
import shutil
import sys

import fsspec
import numpy as np
import pytest

import layerboard
from layerboard.cli import main
from tests.viewer.tab import Tab
from tests.viewer.training import HOSTILE


@pytest.fixture(scope="module")
def report(logs, tmp_path_factory):
    path = tmp_path_factory.mktemp("report") / "new" / "shared.html"
    assert main(["report", str(logs), "-o", str(path)]) == 0
    return path


def test_the_report_has_the_views_of_the_tab(browser, report, tab):
    offline = Tab.offline(browser, report, color_scheme="dark").settle()
    assert offline.choice[:2] == ("Dead share", HOSTILE)
    assert offline.find("html").get_attribute("data-theme") == "dark"

    for each in (offline, tab):
        each.open("dead").compare("healthy").measure("Update ratio").click_cell(1, 6)
        each.scroll_to_tensor(0)
    assert offline.choice == tab.choice == ("Update ratio", "dense2", "step 32")
    assert offline.texts(".findings") == tab.texts(".findings")
    for number in (0, 1):
        np.testing.assert_array_equal(offline.map(number), tab.map(number))
    assert offline.traces(".histogram")[0]["y"] == tab.traces(".histogram")[0]["y"]

    offline.check_console()
    assert all(url.startswith((report.as_uri(), "data:", "blob:")) for url in offline.requests)
    offline.close()


def test_a_run_inside_one_of_the_same_name_is_kept(logs, capsys):
    for name, folder in (("dead", "twice"), ("healthy", "twice/twice")):
        shutil.copytree(logs / name, folder)
    assert main(["report", "twice", "-o", "-"]) == 0
    assert re.findall(r'\["overview", "(.*?)"', capsys.readouterr().out) == [".", "twice"]


def test_a_report_names_the_runs_that_it_leaves_out(logs, tmp_path, capsys):
    for name in ("dead", "scalars-only"):
        shutil.copytree(logs / name, tmp_path / "logs" / name)
    assert main(["report", "logs"]) == 0
    assert "no layer statistics: scalars-only" in capsys.readouterr().err
    assert str(tmp_path) not in (tmp_path / "report.html").read_text()


def test_a_report_can_be_made_from_a_url(logs, tmp_path):
    fsspec.filesystem("memory").put(str(logs / "dead"), "/bucket/dead", recursive=True)
    assert main(["report", "memory://bucket/dead", "-o", "remote.html"]) == 0
    assert main(["report", str(logs / "dead"), "-o", "local.html"]) == 0
    assert (tmp_path / "remote.html").read_bytes() == (tmp_path / "local.html").read_bytes()


@pytest.mark.parametrize(
    ("run", "output", "message"),
    [
        ("missing", "report.html", "does not exist"),
        ("scalars-only", "report.html", "has layer statistics"),
        ("dead", ".", "is a folder"),
        ("dead", "new/", "is a folder"),
        ("dead", "memory://bucket/report.html", "is a URL"),
        ("dead", "events.out.tfevents.1", "named like an event file"),
    ],
)
def test_a_report_that_cannot_be_made_is_explained(logs, tmp_path, capsys, run, output, message):
    assert main(["report", str(logs / run), "-o", output]) == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_a_notebook_shows_the_findings_and_the_map(browser, logs, tmp_path):
    cell = tmp_path / "notebook.html"
    cell.write_text(layerboard.read(logs / "<b>markup")._repr_html_(), "utf-8")
    tab = Tab(browser, offline=True)
    tab.page.goto(cell.as_uri())
    tab.enter_frame()

    assert tab.texts(".finding code") == [HOSTILE]
    assert tab.measure("Activation size").map().shape == (9, 10)
    assert tab.find(".details").count() == 0
    assert "<b>markup" in tab.page.locator("p").inner_text()
    tab.check_console()
    tab.close()


def test_a_notebook_without_plotly_shows_the_findings_as_text(logs, monkeypatch):
    monkeypatch.setitem(sys.modules, "plotly", None)
    html = layerboard.read(logs / "<b>markup")._repr_html_()
    assert "dead-units in &lt;img" in html
    assert "pip install plotly" in html


def test_a_run_with_no_layers_keeps_its_plain_display(logs):
    assert layerboard.read(logs / "scalars-only")._repr_html_() is None
