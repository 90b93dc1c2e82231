"""The report and the notebook display, opened with no server and no network."""

import re
import shutil
import sys

import fsspec
import numpy as np
import pytest

import layerboard
from layerboard.cli import main
from layerboard.viewer import page
from tests.viewer.tab import Tab
from tests.viewer.training import HOSTILE


@pytest.fixture(scope="module")
def report(logs, tmp_path_factory):
    path = tmp_path_factory.mktemp("report") / "new" / "shared.html"
    assert main(["report", str(logs), "-o", str(path)]) == 0
    return path


def test_the_report_has_the_views_of_the_tab(browser, report, tab):
    offline = Tab.offline(browser, report).settle()
    assert offline.click(".sweep a", "<b>markup").choice[:2] == ("Dead share", HOSTILE)
    offline.click(".all-runs")

    for each in (offline, tab):
        each.open("dead").compare("healthy").measure("Update ratio").click_cell(1, 6)
        each.scroll_to_tensor(0)
    assert offline.choice == tab.choice == ("Update ratio", "dense2", "step 32")
    assert offline.texts(".findings") == tab.texts(".findings")
    for number in (0, 1):
        np.testing.assert_array_equal(offline.map(number), tab.map(number))
    assert offline.traces(".histogram")[0]["y"] == tab.traces(".histogram")[0]["y"]

    for each in (offline, tab):
        each.compare("inside").more("Tap: gate").click(".label", "mixture")
    for place in (".details .reading", ".gap:visible"):
        assert offline.texts(place)[:4] == tab.texts(place)[:4] != []
    for each in (offline, tab):
        each.click(".tabs button", "Training")
    assert offline.traces(".scalars") == tab.traces(".scalars")

    offline.check_console()
    assert all(url.startswith((report.as_uri(), "data:", "blob:")) for url in offline.requests)
    offline.close()


@pytest.mark.one_browser  # Playwright cannot set Firefox's theme
def test_a_report_of_one_run_opens_on_it_in_the_theme_of_the_system(browser, logs, tmp_path):
    assert main(["report", str(logs / "dead")]) == 0
    offline = Tab.offline(browser, tmp_path / "report.html", color_scheme="dark").settle()
    assert offline.choice[:2] == ("Dead share", "dense3")
    assert offline.find("html").get_attribute("data-theme") == "dark"
    offline.close()


def test_the_address_of_a_report_holds_the_view(browser, report):
    offline = Tab.offline(browser, report).settle()
    offline.open("deep").compare("healthy").measure("Update ratio").filter("blocks.7, dense")
    offline.click(".label", "blocks.7.project").press("ArrowLeft")
    before = offline.choice, offline.labels, offline.texts(".run-title b")
    assert before[0] == ("Update ratio", "blocks.7.project", "step 8")
    assert "#run=deep&compare=healthy&measure=updates&layer=blocks.7.project" in offline.address

    offline.reload()
    assert (offline.choice, offline.labels, offline.texts(".run-title b")) == before
    offline.check_console()
    offline.close()


def test_a_run_too_large_for_its_report_keeps_the_digits_and_shapes_on_show(
    browser, logs, tmp_path, monkeypatch
):
    shown, sizes = [], []
    for name, most_bytes in (("exact.html", 10**9), ("packed.html", 200_000)):
        monkeypatch.setattr(page, "_MOST_BYTES", most_bytes)
        assert main(["report", str(logs / "group" / "jolted"), "-o", name]) == 0
        sizes.append((tmp_path / name).stat().st_size)
        offline = Tab.offline(browser, tmp_path / name).settle().click_cell(1, 77)
        offline.scroll_to_tensor(0)
        bars = offline.traces(".histogram")[0]
        heights = np.array(bars["y"]) / max(bars["y"])
        shown.append((offline.map(), offline.texts(".curves .reading"), bars["x"], heights))
        offline.check_console()
        offline.close()

    (cells, readings, places, heights), packed = shown
    assert sizes[0] - sizes[1] > 500_000
    np.testing.assert_allclose(packed[0], cells, atol=np.log10(1.005))
    assert packed[1] == readings
    np.testing.assert_allclose(packed[2], places, atol=1e-6)
    np.testing.assert_allclose(packed[3], heights, atol=0.01)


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
