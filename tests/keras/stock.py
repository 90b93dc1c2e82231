"""`Board` in the place of `keras.callbacks.TensorBoard`, in Keras 3 and in Keras 2."""

import io
import time
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

import layerboard
from layerboard import LayerboardWarning
from layerboard.keras import Board
from tests.keras.harness import assert_follows_problem, batches, board, fit, network, normal
from tests.support.checks import assert_identical
from tests.support.contract import event_files
from tests.support.problem import BATCH, Problem
from tests.support.tensorboard_readers import charts_in, python_reader

PLAIN = Problem()


def points(tag):
    series = layerboard.read("run").scalars[tag]
    return dict(zip(series.steps.tolist(), series.values, strict=True))


class Stock:
    keras = None

    def two_heads(self):
        """It does not learn, so each step's values can be worked out afterwards."""
        keras = self.keras
        inputs = keras.Input((4,))
        outputs = {name: keras.layers.Dense(1, name=name)(inputs) for name in "ab"}
        model = keras.Model(inputs, outputs)
        metrics = {"a": ["mae"], "b": [keras.metrics.RootMeanSquaredError(name="rmse")]}
        model.compile(keras.optimizers.SGD(0.0), dict.fromkeys("ab", "mse"), metrics=metrics)
        return model, normal(24, 4), {"a": normal(24, 1, seed=1), "b": normal(24, 1, seed=2)}

    def test_each_steps_metrics_and_loss_parts_and_one_chart_with_validation(self):
        model, x, y = self.two_heads()
        began = time.perf_counter()
        fit(model, x, y, [board(every=100)], batch_size=8, epochs=2, validation_data=(x, y))
        slowest = 6 / (time.perf_counter() - began)
        predicted = model.predict(x, verbose=0)
        a, b = (np.reshape(predicted[name] - y[name], (3, 8)) for name in "ab")
        running = np.sqrt(np.cumsum(np.mean(b**2, 1)) / [1, 2, 3])  # it is no mean
        expected = {"a_mae": np.abs(a).mean(1), "b_loss": np.mean(b**2, 1), "b_rmse": running}
        for tag, values in expected.items():
            assert points(tag) == pytest.approx(dict(enumerate([*values, *values])), 1e-4), tag
        assert list(points("steps_per_second")) == [0, 2, 5]
        assert points("steps_per_second")[5] > slowest
        assert charts_in(python_reader("run"))["a_mae"] == ["epoch/a_mae", "epoch/val_a_mae"]

    def test_an_evaluate_after_fit_is_logged_at_the_last_step(self):
        model, callback = network(self.keras, PLAIN), board(every=100, replay=False)
        fit(model, *batches(PLAIN, 2), [callback], validation_data=PLAIN.batch(0))
        loss = model.evaluate(*PLAIN.batch(5), callbacks=[callback], verbose=0)
        assert points("eval/loss") == pytest.approx({1: loss})

    @pytest.mark.parametrize(("frequency", "steps"), [(2, [0, 2]), ("epoch", None)])
    def test_update_freq_thins_the_metrics_but_not_the_loss(self, frequency, steps):
        model = network(self.keras, PLAIN, metrics=["mae"])
        callback = board(update_freq=frequency, write_steps_per_second=False, replay=False)
        fit(model, *batches(PLAIN, 4), [callback])
        found = {tag: list(each.steps) for tag, each in layerboard.read("run").scalars.items()}
        assert (found["loss"], found.get("mae")) == ([0, 1, 2, 3], steps)
        assert "steps_per_second" not in found

    def test_the_stock_keywords_work(self):
        layers = self.keras.layers
        stack = [
            layers.Embedding(3, 2, name="words"),
            layers.Flatten(),
            layers.Dense(2, name="out"),
        ]
        model = self.keras.Sequential([self.keras.Input((1,), dtype="int32"), *stack])
        model.compile("sgd", "mse")
        Path("run").mkdir()
        Path("run/words.tsv").write_text("a\nb\nc\n")
        callback = Board(
            log_dir="run",
            histogram_freq=2,
            write_graph=True,
            write_images=True,
            profile_batch=0,
            embeddings_freq=3,
            embeddings_metadata={"words": "words.tsv"},
            every=100,
            strict=True,
        )
        assert Path(callback.log_dir) == Path("run").absolute()
        fit(model, np.int32([[0], [1], [2]]), normal(3, 2), [callback], batch_size=1, epochs=4)
        assert list(layerboard.read("run").stats["out/weights"].steps) == [0, 3, 9, 12]
        table = np.loadtxt("run/00012/words/tensors.tsv", np.float32)
        np.testing.assert_array_equal(table, model.get_weights()[0])
        assert Path("run/00012/words/metadata.tsv").read_text() == "a\nb\nc\n"
        images = EventAccumulator("run", {"tensors": 0}).Reload().Tensors("words/embeddings/image")
        picture = np.asarray(Image.open(io.BytesIO(images[0].tensor_proto.string_val[2])))
        assert ([each.step for each in images], picture.shape) == ([3, 9], (3, 2))
        assert {0, 255} & set(picture.flat)

    @pytest.mark.parametrize(
        ("options", "message"),
        [
            ({"profile_batch": 2}, "no profiler"),
            ({"update_freq": "step"}, "whole number of steps, 'batch' or 'epoch', not 'step'"),
            ({"log_dir": "other"}, "logdir and log_dir"),
        ],
    )
    def test_a_stock_keyword_that_cannot_work_says_why(self, options, message):
        with pytest.raises((TypeError, ValueError), match=message):
            board(**options)

    def test_train_on_batch_driven_by_hand_is_followed_from_its_first_step(self):
        plain, model = network(self.keras, PLAIN), network(self.keras, PLAIN)
        callbacks = self.keras.callbacks.CallbackList([board()], model=model)
        callbacks.on_train_begin()
        callbacks.on_epoch_begin(0)
        for step in range(3):
            plain.train_on_batch(*PLAIN.batch(step))
            model.test_on_batch(*PLAIN.batch(step))
            callbacks.on_train_batch_begin(step)
            model.train_on_batch(*PLAIN.batch(step))
        callbacks.on_epoch_end(0, {"score": 1})
        callbacks.on_train_end()
        assert_identical(plain.get_weights(), model.get_weights())
        assert_follows_problem(layerboard.read("run"), PLAIN, 3, range(3))
        losses = [each["loss"] for each in PLAIN.expected(3)[:3]]
        assert points("loss") == pytest.approx(dict(enumerate(losses)), 1e-4)
        assert points("epoch/score") == {2: 1}
        assert "make_train_function" not in vars(model)

    @pytest.mark.parametrize("model", ["compiled", "plain", None])
    def test_a_step_of_the_users_own_is_told_where_to_go(self, model):
        plain = self.keras.Sequential([self.keras.Input((2,)), self.keras.layers.Dense(1)])
        held = {"compiled": network(self.keras, PLAIN), "plain": plain}.get(model)
        (callback := board()).set_model(held)

        def drive():
            callback.on_train_begin()
            callback.on_epoch_begin(0)
            callback.on_train_batch_begin(0)
            callback.on_epoch_end(0, {"score": 1})
            callback.on_train_end()

        with pytest.warns(LayerboardWarning, match="train_on_batch.*use `watch`") as caught:
            drive()
        assert sum(each.category is LayerboardWarning for each in caught) == 1
        assert model != "compiled" or points("epoch/score") == {0: 1}
        assert held is None or "make_train_function" not in vars(held)


class TensorFlowSummaries:
    keras = None

    @pytest.fixture(autouse=True)
    def _let_tensorboard_see_tensorflow(self, monkeypatch):
        """`tf.summary.scalar` is TensorBoard's, from which the other tests hide TensorFlow."""
        import tensorflow as tf

        monkeypatch.setattr("tensorboard.plugins.scalar.summary_v2.tf", tf)

    def noting(self, **compiling):
        import tensorflow as tf

        class Noting(self.keras.layers.Layer):
            def call(self, x):
                with tf.name_scope("own/"):  # the slash leaves the layers' scopes out of the tag
                    tf.summary.scalar("seen", tf.reduce_mean(x))
                return x

        layers = [self.keras.Input((4,)), Noting(), self.keras.layers.Dense(3)]
        model = self.keras.Sequential(layers)
        model.compile("sgd", "mse", **compiling)
        return tf, model

    def scheduler(self, tf):
        def rate(epoch, value):
            tf.summary.scalar("rate", 0.5, step=epoch + 10)
            return value

        return self.keras.callbacks.LearningRateScheduler(rate)

    def test_those_of_callbacks_and_of_the_step_reach_the_runs_one_file(self):
        (tf, model), (x, y) = self.noting(), batches(PLAIN, 3)
        callbacks = [self.scheduler(tf), board(update_freq=2)]
        fit(model, x, y, callbacks, epochs=2, validation_data=(x + 1, y))
        means = x.reshape(3, BATCH, -1).mean((1, 2))
        assert list(layerboard.read("run").scalars["own/seen"].steps) == [0, 2, 4]
        assert points("own/seen") == pytest.approx(
            {0: means[0], 2: means[2], 4: means[1]}, abs=1e-6
        )
        assert python_reader("run").scalars["rate"] == [(10, 0.5), (11, 0.5)]
        assert len(event_files("run")) == 1
        # The traced step goes on working, and nothing of ours stays the default.
        fit(model, x, y)
        assert (tf.summary.experimental.get_step(), bool(tf.summary.scalar("x", 1, 0))) == (
            None,
            False,
        )
        fit(model, x, y, [board(logdir="second")])
        assert list(layerboard.read("second").scalars["own/seen"].steps) == [9, 10, 11]

    def test_the_users_own_default_writer_keeps_them(self):
        tf, model = self.noting(run_eagerly=True)
        with tf.summary.create_file_writer("own").as_default(step=0):
            fit(model, *batches(PLAIN, 1), [self.scheduler(tf), board()])
        assert set(layerboard.read("own").scalars) == {"rate", "own/seen"}
        assert not {"rate", "own/seen"} & set(layerboard.read("run").scalars)

    def test_xla_cannot_run_them_and_says_so(self):
        tf, model = self.noting(jit_compile=True)
        with pytest.warns(LayerboardWarning, match="XLA cannot run them"):
            fit(model, *batches(PLAIN, 1), [self.scheduler(tf), board()])
        assert {"rate", "own/seen"} & set(layerboard.read("run").scalars) == {"rate"}
