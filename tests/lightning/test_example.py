import runpy

import layerboard
from tests.support.processes import ROOT


def test_the_example_learns_and_logs_every_layer():
    runpy.run_path(ROOT / "examples/lightning_digits.py", run_name="__main__")
    run = layerboard.read("logs")
    assert {"hidden/weights/updates", "relu/activations", "scores/biases/gradients"} < set(
        run.histograms
    )
    assert run.scalars["val_accuracy"].values[-1] > 0.85
    assert run.hparams == {"width": 64, "learning_rate": 3e-3}
    assert run.findings == []
