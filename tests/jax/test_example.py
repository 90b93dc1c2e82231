import runpy

import pytest

import layerboard
from layerboard import LayerboardWarning
from tests.support.processes import ROOT


def run_example(monkeypatch, *arguments):
    monkeypatch.setattr("sys.argv", ["example", *arguments])
    runpy.run_path(str(ROOT / "examples/jax_digits.py"), run_name="__main__")


def test_the_example_learns_and_logs_every_layer(monkeypatch):
    run_example(monkeypatch, "--epochs", "4")
    run = layerboard.read("logs/jax/healthy")
    assert {"conv/weights/updates", "dense/activations", "digit/biases/gradients"} < set(run.stats)
    assert run.scalars["val_accuracy"].values[-1] > 0.85
    assert run.findings == []


def test_the_broken_example_has_a_dead_layer(monkeypatch):
    with pytest.warns(LayerboardWarning, match="dead-units"):
        run_example(monkeypatch, "--broken", "--epochs", "1")
    findings = layerboard.read("logs/jax/broken").findings
    assert [(each.rule, each.layer) for each in findings] == [("dead-units", "dense")]
