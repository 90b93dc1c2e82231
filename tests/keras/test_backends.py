"""What only one backend has. Each test is defined where it applies."""

import os

import keras
import numpy as np
import pytest

import layerboard
from layerboard import LayerboardWarning
from tests.keras.harness import (
    Comparison,
    assert_follows_problem,
    batches,
    board,
    fit,
    network,
    normal,
    python,
    tags_of,
)
from tests.support.checks import assert_logged
from tests.support.problem import BATCH, Problem

PLAIN = Problem()


class Jax:
    def data_parallel(self):
        return keras.distribution.DataParallel()

    def model_parallel(self):
        mesh = keras.distribution.DeviceMesh((1, 2), ["batch", "model"])
        layouts = keras.distribution.LayoutMap(mesh)
        layouts["hidden/kernel"], layouts["output/kernel"] = (None, "model"), ("model", None)
        return keras.distribution.ModelParallel(layout_map=layouts, batch_dim_name="batch")

    @pytest.mark.parametrize("distribution", [data_parallel, model_parallel])
    def test_sharded_tensors_give_the_whole_tensors_numbers(self, distribution):
        with distribution(self).scope():
            trained = Comparison(keras, lambda: network(keras, PLAIN), *batches(PLAIN, 2))
        assert len(trained.model.weights[0].value.devices()) == 2
        assert_follows_problem(trained.run, PLAIN, 2, [0, 1])

    def test_a_layer_inside_a_scan_gets_one_notice_and_keeps_its_gradients(self):
        class Repeat(keras.layers.Layer):
            def build(self, shape):
                self.inside = keras.layers.Dense(4, name="inside")
                self.inside.build(shape)

            def call(self, x):
                return keras.ops.scan(lambda x, _: (self.inside(x), None), x, length=2)[0]

        model = keras.Sequential([keras.Input((4,)), Repeat(name="repeat")])
        model.compile("sgd", "mse")
        with pytest.warns(LayerboardWarning, match="output of repeat.inside"):
            fit(model, normal(BATCH, 4), normal(BATCH, 4), [board()])
        run = layerboard.read("run")
        assert tags_of(run, "activations") == {"repeat/activations"}
        assert len(tags_of(run, "gradients")) == 2


class Torch:
    def test_an_output_is_logged_as_it_was_before_an_in_place_relu(self):
        class Net(keras.Model):
            def __init__(self):
                super().__init__()
                self.dense = keras.layers.Dense(4, name="dense")

            def call(self, x):
                return self.dense(x).relu_()

        model, x = Net(), normal(BATCH, 4)
        expected = keras.ops.convert_to_numpy(model.dense(x))
        model.compile("sgd", "mse")
        fit(model, x, x, [board()])
        run = layerboard.read("run")
        assert_logged(run, "dense/activations", 0, expected)
        assert_logged(run, "(root)/activations", 0, np.maximum(expected, 0))
        assert run.layers[0].followed_by == "relu"

    def test_a_torch_modules_parameters_keep_their_names(self):
        import torch

        wrapped = keras.layers.TorchModuleWrapper(torch.nn.Linear(4, 3), name="linear")
        model = keras.Sequential([wrapped])
        model.compile("sgd", "mse")
        fit(model, *batches(PLAIN, 1), [board()])
        assert tags_of(layerboard.read("run"), "weights") == {"linear/weights", "linear/biases"}

    def test_watching_makes_dynamo_compile_nothing_more(self, monkeypatch):
        import torch

        graphs, compile_ = [], torch.compile

        def backend(graph, inputs):
            graphs.append(graph)
            return graph

        monkeypatch.setattr(torch, "compile", lambda step: compile_(step, backend=backend))
        torch.compiler.reset()
        model = network(keras, PLAIN, jit_compile=True)
        fit(model, *batches(PLAIN, 3))
        compiled = len(graphs)
        fit(model, *batches(PLAIN, 3), [board()])
        assert 0 < compiled == len(graphs)
        assert list(layerboard.read("run").stats["output/activations"].steps) == [3, 4, 5]

    def test_the_first_process_writes_the_average_gradient_and_can_stop_both(self):
        script = """
            import os, sys, warnings, keras, torch
            from tests.keras.harness import board, fit, network
            from tests.support.problem import Problem

            rank, store = int(os.environ["RANK"]), "file://" + os.path.abspath("store")
            torch.distributed.init_process_group("gloo", store, rank=rank, world_size=2)
            x, y = Problem().batch(0)
            fit(network(keras, Problem()), x[rank::2], y[rank::2], [board()])

            def stop(finding):
                raise LookupError(finding.rule)

            stopping = board(logdir="stopped", on_finding=stop)
            try:
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")
                    fit(network(keras, Problem()), x * float("nan"), y, [stopping])
            except (LookupError, RuntimeError) as error:
                print(repr(error), file=sys.stderr)
            torch.distributed.destroy_process_group()
        """
        ranks = [python(script, RANK=rank, GLOO_SOCKET_IFNAME="lo") for rank in "01"]
        try:
            said = [each.communicate(timeout=300)[1] for each in ranks]
        finally:
            for each in ranks:
                each.kill()
        assert ["layerboard:" in each for each in said] == [True, False], said
        assert "LookupError('non-finite')" in said[0]
        assert "on_finding stopped the run on rank 0" in said[1]
        assert len(os.listdir("run")) == 1
        tag = "hidden/weights/gradients"
        assert_logged(layerboard.read("run"), tag, 0, PLAIN.expected(1)[0][tag])


class TensorFlow:
    def test_a_sparse_gradient_is_unscaled_without_being_made_dense(self, monkeypatch):
        import tensorflow as tf

        from layerboard.devices.tensorflow import Meter

        measured, measure = [], Meter.measure

        def spy(meter, tensor, unit_axis=None):
            measured.append(type(tensor))
            return measure(meter, tensor, unit_axis)

        monkeypatch.setattr(Meter, "measure", spy)
        table = keras.layers.Embedding(1000, 1, name="table")
        model = keras.Sequential([keras.Input((4,), dtype="int32"), table])
        optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD())
        model.compile(optimizer, lambda _, rows: 4 * keras.ops.mean(rows))
        fit(model, np.full((1, 4), 7), np.zeros((1, 4, 1)), [board(kinds="gradients")])
        assert measured == [tf.IndexedSlices]
        assert layerboard.read("run").stats["table/weights/gradients"].norm[0] == 4


TestBackend = type(
    "TestBackend",
    ({"jax": Jax, "torch": Torch, "tensorflow": TensorFlow}[keras.backend.backend()],),
    {},
)
