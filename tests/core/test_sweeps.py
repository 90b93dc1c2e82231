"""Many runs at once: `read_runs`, `dataframe`, and the hyperparameters that tell them apart."""

import cProfile
import csv
import io
import json
import math
import os
import shutil
import sys

import numpy as np
import pytest

import layerboard
from layerboard.cli import main
from layerboard.reading.hparams import differing
from layerboard.storage import files


@pytest.fixture(autouse=True)
def _sweep(_work_in_a_temporary_folder):
    trials = {1: {"lr": 0.1, "width": 8}, 2: {"lr": 0.01, "width": 8, "tag": "=b"}, 10: None}
    for number, hparams in trials.items():
        with layerboard.Writer(f"logs/run_{number}") as writer:
            for step in range(2):
                writer.add_scalar("loss", number + step, step)
            writer.add_histogram("noise", [0.0, number], 5)
            if hparams:
                writer.add_hparams(hparams)


def test_read_runs_gives_each_run_in_order():
    runs = layerboard.read_runs("logs")
    assert [list(each.scalars["loss"].values) for each in runs] == [[1, 2], [2, 3], [10, 11]]
    assert [each.hparams.get("lr") for each in runs] == [0.1, 0.01, None]
    assert [each.path for each in layerboard.read_runs("logs/run_2")] == ["logs/run_2"]
    with pytest.raises(FileNotFoundError, match="does not exist"):
        layerboard.read_runs("nowhere")


def test_dataframe_has_the_columns_of_export_and_every_hyperparameter():
    frame = layerboard.dataframe("logs")
    hparams = ["hparams/lr", "hparams/tag", "hparams/width"]
    assert list(frame) == ["run", "tag", "step", "wall_time", "value", *hparams]
    assert frame.groupby("hparams/lr")["value"].min().to_dict() == {0.1: 1, 0.01: 2}
    assert list(frame["hparams/tag"].isna()) == [True, True, False, False, True, True]
    statistics = layerboard.dataframe("logs", data="statistics")
    np.testing.assert_array_equal(statistics[["step", "max"]], [[5, 1], [5, 2], [5, 10]])
    assert list(layerboard.dataframe("logs/run_10"))[-1] == "value"


def test_dataframe_of_no_rows_is_empty():
    with layerboard.Writer("bare") as writer:
        writer.add_hparams({"lr": 1})
    assert layerboard.dataframe("bare", "statistics").empty


def test_dataframe_names_what_is_wrong(monkeypatch):
    with pytest.raises(ValueError, match="'scalars' or 'statistics', not 'stats'"):
        layerboard.dataframe("logs", data="stats")
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(ModuleNotFoundError, match="pip install pandas"):
        layerboard.dataframe("logs")


def test_check_and_export_show_only_what_differs(capsys):
    main(["check", "logs"])
    out = capsys.readouterr().out
    assert ("  lr=0.01, tag==b\n" in out, "width" in out) == (True, False)
    main(["check", "logs", "--json"])
    shown = [each["hparams"] for each in json.loads(capsys.readouterr().out)["runs"]]
    assert shown == [{"lr": 0.1}, {"lr": 0.01, "tag": "=b"}, {}]
    main(["export", "logs"])
    header, *rows = csv.reader(io.StringIO(capsys.readouterr().out, newline=""))
    assert header[4:] == ["value", "hparams/lr", "hparams/tag"]
    assert [row[4:] for row in rows[::2]] == [
        ["1.0", "0.1", ""],
        ["2.0", "0.01", "'=b"],
        ["10.0", "", ""],
    ]


def test_a_switch_differs_from_a_number_and_nan_not_from_itself():
    assert differing([{"a": True, "b": math.nan}, {"a": 1.0, "b": float("nan")}, {}]) == ["a"]


@pytest.mark.parametrize(
    "load",
    [layerboard.read_runs, layerboard.dataframe, lambda path: main(["export", path, "-o", "x"])],
)
def test_the_work_is_linear_in_the_number_of_runs(load):
    """Counted in Python calls, as time is noisy."""
    (file,) = files.event_files("logs/run_1")
    counts = []
    for size in (2, 20, 200):
        for number in range(size):
            shutil.copytree(os.path.dirname(file), f"{size}/{number}")
        profile = cProfile.Profile()
        profile.runcall(load, str(size))
        counts.append(sum(each.callcount for each in profile.getstats()))
    assert counts[2] < 11 * counts[1]
