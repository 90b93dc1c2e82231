import runpy
from pathlib import Path

import numpy as np
import pytest

import layerboard
from tests.support.tensorboard_readers import python_reader

DATA = {"(data)/inputs", "(data)/targets"}

EXAMPLES = Path(__file__).parents[2] / "examples"


def run_example(name, capsys):
    """The numbers on each line that it prints."""
    runpy.run_path(str(EXAMPLES / f"tf1_{name}.py"), run_name="__main__")
    return np.array([line.split()[1:] for line in capsys.readouterr().out.splitlines()], float)


def tags(layer, suffixes=("", "/gradients", "/updates")):
    parameters = {f"{layer}/{name}{end}" for name in ("weights", "biases") for end in suffixes}
    return parameters | {f"{layer}/activations"}


def test_softmax_regression(capsys):
    assert run_example("softmax_regression", capsys) > 0.8
    loaded = python_reader("logs/softmax_regression")
    assert set(loaded.histograms) == tags("linear", ("", "/gradients")) | DATA
    assert loaded.scalars["cost"][0] == (0, pytest.approx(np.log(10)))
    groups = {node.name.partition("/")[0] for node in loaded.graph.node}
    assert {"input", "linear", "cross_entropy", "train"} <= groups


def test_least_squares_twice(capsys):
    assert run_example("least_squares", capsys).tolist() == [[2, 3, 5]]
    (file,) = Path("logs/least_squares").iterdir()
    first = file.read_bytes()
    run_example("least_squares", capsys)
    assert file.read_bytes() == first
    for folder in ("logs/least_squares", "logs/least_squares/run_2"):
        run = layerboard.read(folder)
        stats = run.stats["coefficients/weights"]
        assert (stats.dtype, stats.steps[-1]) == ("float64", 300)
        assert (stats.min[-1], stats.max[-1]) == pytest.approx((2, 5))
        assert run.histograms["coefficients/weights"].buckets[-1][:, 2].sum() == 3
        assert (np.diff(run.scalars["loss"].values) < 0).all()


def test_convolutions(capsys):
    assert (run_example("convolutions", capsys) > 0.7).tolist() == [[True], [True]]
    expected = DATA.union(*map(tags, ("conv1", "conv2", "hidden", "logits")))
    for function, classic in {
        "optimize_loss": "OptimizeLoss/global_norm/gradient_norm",
        "create_train_op": "summarize_grads/conv1/kernel_gradient_norm",
    }.items():
        run = layerboard.read(f"logs/convolutions/{function}")
        assert {tag for tag in run.histograms if not tag.startswith("summarize_")} == expected
        assert {"loss", "accuracy", classic} <= set(run.scalars)


def test_recurrent(capsys):
    assert run_example("recurrent", capsys) > 0.7
    run = layerboard.read("logs/recurrent")
    assert set(run.histograms) == tags("head") | tags("rnn.lstm_cell")
    assert run.stats["head/activations"].mean == pytest.approx(0.1)
    assert [(each.kind, each.activation) for each in run.layers] == [
        ("recurrent", None),
        ("dense", "softmax"),
    ]
