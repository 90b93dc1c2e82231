"""Board as a user meets it: in a script, in the demo, and beside the PyTorch adapter."""

import collections
import runpy
import sys
from pathlib import Path

import keras
import numpy as np
import pytest

import layerboard
from layerboard import LayerboardWarning
from tests.keras.harness import board, fit, normal, python, tags_of
from tests.support.checks import assert_logged
from tests.support.problem import BATCH, Problem

DEMO = Path(__file__).parents[2] / "examples" / "keras_digits.py"


def run_demo(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", [str(DEMO), "--epochs", "2", *arguments])
    runpy.run_path(str(DEMO), run_name="__main__")


def test_the_demo_learns_and_is_found_healthy(monkeypatch):
    run_demo(monkeypatch)
    run = layerboard.read("logs/demo/healthy")
    assert run.findings == []
    assert run.scalars["epoch/val_accuracy"].values[-1] > 0.6
    for layer in ("conv1", "conv2", "dense", "digit"):
        for tensor in ("activations", "weights", "biases/gradients", "weights/updates"):
            assert f"{layer}/{tensor}" in run.histograms


def test_the_broken_demo_is_blamed_on_its_dead_layer(monkeypatch):
    with pytest.warns(LayerboardWarning, match="dead-units"):
        run_demo(monkeypatch, "--broken")
    first = layerboard.read("logs/demo/broken").findings[0]
    assert (first.rule, first.layer) == ("dead-units", "conv2")


def test_ctrl_c_in_a_script_loses_nothing_and_only_its_own_backend_is_loaded():
    script = python("""
        import sys, keras
        before = set(sys.modules)
        from layerboard.keras import Board
        assert not {"jax", "tensorflow", "tf_keras", "torch"} & (set(sys.modules) - before)
        import signal
        from tests.keras.harness import batches, fit, network
        from tests.support.problem import Problem

        class Interrupt(keras.callbacks.Callback):
            def on_train_batch_end(self, batch, logs=None):
                if batch == 3:
                    signal.default_int_handler(signal.SIGINT, None)

        fit(network(keras, Problem()), *batches(Problem(), 9), [Board("run"), Interrupt()])
    """)
    errors = script.communicate(timeout=300)[1]
    assert errors.rstrip().endswith("KeyboardInterrupt"), errors
    run = layerboard.read("run")
    assert list(run.scalars["loss"].steps) == [0, 1, 2, 3]
    assert_logged(run, "hidden/weights", 4, Problem().expected(4)[4]["hidden/weights"])


def test_the_same_network_gives_the_same_tags_and_numbers_in_pytorch():
    import torch

    from layerboard.torch import watch

    layers, nn = keras.layers, torch.nn
    pairs = {
        "conv": (layers.Conv2D(3, 3, name="conv"), nn.Conv2d(2, 3, 3)),
        "norm": (layers.BatchNormalization(epsilon=1e-5, name="norm"), nn.BatchNorm2d(3)),
        "relu": (layers.ReLU(name="relu"), nn.ReLU()),
        "pool": (layers.AveragePooling2D(3, name="pool"), nn.AvgPool2d(3)),
        "flat": (layers.Flatten(name="flat"), nn.Flatten()),
        "head": (layers.Dense(2, name="head"), nn.Linear(3, 2)),
    }
    model = keras.Sequential([keras.Input((5, 5, 2)), *(each for each, _ in pairs.values())])
    twin = nn.Sequential(collections.OrderedDict({name: x[1] for name, x in pairs.items()}))
    for name, axes in {"conv": (2, 3, 1, 0), "head": (1, 0)}.items():
        layer, module = pairs[name]
        kernel, bias = (each.detach().numpy().copy() for each in module.parameters())
        layer.set_weights([kernel.transpose(axes), bias])
    x, y = normal(BATCH, 5, 5, 2), normal(BATCH, 2, seed=1)

    model.compile(keras.optimizers.SGD(0.1), "mse")
    fit(model, x, y, [board(logdir="keras")], epochs=2)
    optimizer = torch.optim.SGD(twin.parameters(), 0.1)
    with watch(twin, optimizer, logdir="torch", every=1, strict=True):
        for _ in range(2):
            optimizer.zero_grad()
            outputs = twin(torch.tensor(x).permute(0, 3, 1, 2))
            nn.functional.mse_loss(outputs, torch.tensor(y)).backward()
            optimizer.step()

    ours, theirs = layerboard.read("keras"), layerboard.read("torch")
    # Running statistics have other names and another momentum.
    shared = set(ours.stats) - tags_of(ours, "buffers")
    assert shared == set(theirs.stats) - tags_of(theirs, "buffers")
    for tag in shared:
        stats = ours.stats[tag]
        for field in ("steps", "count", "min", "max", "mean", "std", "norm", "units"):
            expected = getattr(theirs.stats[tag], field)
            np.testing.assert_allclose(getattr(stats, field), expected, 1e-3, 1e-5, err_msg=tag)
    assert [(each.name, each.kind, each.inputs, each.parameter_count) for each in ours.layers] == [
        (each.name, each.kind, each.inputs, each.parameter_count) for each in theirs.layers
    ]


@pytest.mark.parametrize("steps_per_execution", [1, 10])
def test_a_suspicion_is_followed_up(steps_per_execution):
    class Kill(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            if epoch == 1:
                self.model.layers[0].bias.assign(np.full(32, -100, "float32"))

    keras.utils.set_random_seed(0)
    layers = [keras.layers.Dense(32, "relu"), keras.layers.Dense(1)]
    model = keras.Sequential([keras.Input((4,)), *layers])
    model.compile("sgd", "mse", steps_per_execution=steps_per_execution)
    # The targets are noise, or the layer's death would raise the loss and set off a burst.
    x, y, callback = normal(32 * 80, 4), normal(32 * 80, 1, seed=1), board(every=None)
    with pytest.warns(LayerboardWarning, match="dead-units"):
        model.fit(x, y, epochs=2, callbacks=[Kill(), callback], verbose=0)
    first = callback.findings[0]
    assert (first.rule, first.since_step, first.step) == ("dead-units", 100, 150)
    assert callback.findings == layerboard.read(callback.logdir).findings
