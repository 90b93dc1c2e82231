"""The table of all runs, and what the server does to keep it."""

import json
import shutil
import weakref

import numpy as np
import pytest
from playwright.sync_api import expect

import layerboard
from layerboard.cli import main
from layerboard.viewer import following
from layerboard.viewer.logdir import Logdir
from layerboard.viewer.sweep import Sweep
from tests.viewer.training import LONG_NAME, Training, shallow


@pytest.fixture
def table(tab):
    expect(tab.find(".sweep header")).not_to_contain_text("to read")
    return tab


def names(tab):
    return tab.texts(".sweep .run")


def search(tab, text):
    tab.frame.get_by_label("Filter runs").fill(text)
    return names(tab.settle())


def test_each_run_has_its_verdict_finding_loss_and_what_sets_it_apart(table, logs):
    assert table.texts(".sweep th") == [
        *("Run", "Verdict", "First finding", "Loss"),
        *("rate", "Last step", "Began"),
    ]
    verdicts = dict(zip(names(table), table.texts(".sweep .verdict"), strict=True))
    assert names(table)[:3] == ["deep", LONG_NAME, "<b>markup"]
    assert [verdicts[each] for each in ("deep", "dead", "healthy", "scalars-only")] == [
        *("Error", "Warning", "Healthy", "No statistics")
    ]

    run, row = layerboard.read(logs / "stale"), table.find(".sweep tr", "Stale gradients")
    cells = row.locator("td").all_text_contents()
    assert cells[2].startswith("Stale gradients at step 2")
    assert cells[2].endswith(run.findings[0].message)
    assert cells[3:6] == [f"{run.scalars['loss'].values[-1]:.3g}", "0.1", "100"]
    assert row.locator("path").nth(1).get_attribute("d").count("L") > 40
    assert table.find(".sweep img").count() == 0

    assert table.click(".sweep .first", "in dense3").choice == ("Dead share", "dense3", "step 2")


def test_the_table_is_sorted_and_filtered_and_its_address_says_how(table):
    table.click(".sweep th button", "rate")
    assert names(table)[:2] == ["inside", "deep"]
    table.click(".sweep th button", "rate")
    assert names(table)[0] == "stale"
    assert table.texts(".sweep .hparam")[-1] == ""

    assert search(table, "rate=0.003") == ["deep"]
    assert search(table, "rate=0") == []
    assert search(table, "sick dense3, cut") == ["cut-off", "dead"]
    assert table.texts(".sweep header p")[0].startswith("2 of ")
    address = table.address
    assert len(names(table.reset())) > 10
    assert names(table.go(address)) == ["cut-off", "dead"]
    assert search(table, "nothing like it") == []


def test_sick_runs_are_marked_in_both_menus(table):
    table.open("dead")
    for label in ("Run", "Compare with"):
        options = table.texts(f'[aria-label="{label}"] option')
        assert {"⚠ deep", "⚠ stale", "healthy", "spikes"} <= set(options)
    assert table.find(".menu .badge").get_attribute("data-severity") == "warning"


def rows(sweep, seconds=np.inf):
    return {row["name"]: row for row in sweep.survey(seconds)["runs"]}


def test_the_verdicts_are_those_of_check_even_when_read_in_pieces(logs, capsys):
    main(["check", str(logs), "--json"])
    checked = json.loads(capsys.readouterr().out)["runs"]
    sweep = Sweep(Logdir({str(logs): None}))
    assert [row["status"] for row in rows(sweep, 0).values()][1:] == ["pending"] * (
        len(checked) - 1
    )
    while "pending" in [row["status"] for row in rows(sweep, 0).values()]:
        pass

    def gist(run):
        return run["status"], [(each["rule"], each["step"]) for each in run["findings"]]

    assert list(map(gist, rows(sweep).values())) == list(map(gist, checked))


def test_a_finished_run_is_read_once_and_only_a_growing_one_is_held(logs, tmp_path, monkeypatch):
    made = []

    class Counted(following.History):
        def __init__(self, path, **options):
            super().__init__(path, **options)
            made.append((path.rpartition("/")[2], weakref.ref(self)))

    monkeypatch.setattr(following, "History", Counted)
    shutil.copytree(logs / "dead", tmp_path / "ended")
    training, sweep = Training(shallow(), tmp_path / "live"), Sweep(Logdir({str(tmp_path): None}))
    for step in (0, 2, 4, 8):
        training.until(step)
        assert rows(sweep)["live"]["last_step"] == step
    training.watcher.close()

    assert [(name, bool(alive())) for name, alive in made] == [
        *(("ended", False), ("live", False), ("live", True))
    ]
    shutil.rmtree(tmp_path / "ended")
    assert list(rows(sweep)) == ["live"]


def test_a_run_that_cannot_be_read_does_not_hide_the_others(logs, tmp_path):
    shutil.copytree(logs / "dead", tmp_path / "dead")
    (tmp_path / "noise").mkdir()
    (tmp_path / "noise" / "events.out.tfevents.1").write_bytes(b"not events at all" * 100)
    found = rows(Sweep(Logdir({str(tmp_path): None})))
    assert [found[name]["status"] for name in ("dead", "noise")] == ["sick", "unreadable"]
    assert found["noise"]["trouble"].startswith("noise/events.out.tfevents.1: skipped")


def test_a_run_that_was_out_of_reach_for_a_moment_gets_its_verdict_back(
    logs, tmp_path, monkeypatch
):
    def time_out(folder):
        raise TimeoutError(folder)

    shutil.copytree(logs / "dead", tmp_path / "dead")
    sweep = Sweep(Logdir({str(tmp_path): None}))
    assert rows(sweep)["dead"]["status"] == "sick"
    with monkeypatch.context() as outage:
        outage.setattr("layerboard.viewer.sweep.run_files", time_out)
        assert rows(sweep)["dead"]["status"] == "unreadable"
    assert rows(sweep)["dead"]["status"] == "sick"
