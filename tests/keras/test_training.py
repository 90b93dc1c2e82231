import contextlib
import copy
import gc
import inspect
import pickle
import sys
import threading
import types

import keras
import numpy as np
import pytest

import layerboard
from layerboard import LayerboardWarning
from layerboard.keras_common import taps
from tests.keras import training
from tests.keras.harness import (
    Comparison,
    assert_follows_problem,
    batches,
    board,
    facts_of,
    fit,
    network,
)
from tests.keras.training import NOISY, PLAIN
from tests.support.checks import assert_logged
from tests.support.problem import BATCH, LEARNING_RATE

BACKEND = keras.backend.backend()


MIRRORED = [training.Mirrored] if BACKEND == "tensorflow" else []


class TestTraining(training.Training, training.Replaying, *MIRRORED):
    keras, ops = keras, keras.ops
    compiling = {"jit_compile": True}  # noqa: RUF012

    def test_a_compiled_step_with_dropout_trains_as_it_would_unwatched(self):
        trained = self.compare(NOISY, 3, compiling=self.compiling)
        assert list(trained.run.stats["output/activations"].steps) == [0, 1, 2]


def test_a_replay_draws_the_real_steps_dropout_mask():
    def build():
        return network(keras, NOISY, keras.optimizers.SGD(LEARNING_RATE))

    trained = Comparison(keras, build, *batches(NOISY, 2))
    trained.assert_descends("hidden/weights", trained.model.weights[0])


class Batches(keras.utils.PyDataset):
    def __len__(self):
        return 3

    def __getitem__(self, index):
        return PLAIN.batch(index)


def own_kind_of_dataset():
    if BACKEND == "torch":
        import torch

        rows = torch.utils.data.TensorDataset(*map(torch.tensor, batches(PLAIN, 3)))
        return torch.utils.data.DataLoader(rows, BATCH)
    import tensorflow as tf

    return tf.data.Dataset.from_tensor_slices(batches(PLAIN, 3)).batch(BATCH).prefetch(1)


@pytest.mark.parametrize("data", [Batches, own_kind_of_dataset])
def test_datasets_lose_and_repeat_no_batch(data):
    fit(network(keras, PLAIN), data(), callbacks=[board(every=2)])
    assert_follows_problem(layerboard.read("run"), PLAIN, 3, [0, 2])


def test_accumulated_micro_batches_are_one_step_across_executions():
    def build():
        optimizer = keras.optimizers.SGD(LEARNING_RATE, gradient_accumulation_steps=2)
        return network(keras, PLAIN, optimizer, steps_per_execution=3)

    halves = {"batch_size": BATCH // 2}
    run = Comparison(keras, build, *batches(PLAIN, 3), fitting=halves).run
    assert_follows_problem(run, PLAIN, 3, range(3))
    assert list(run.stats["hidden/weights"].steps) == [0, 1, 2, 3]


def test_a_micro_batch_that_the_loss_scaler_skips_puts_off_the_update():
    inner = keras.optimizers.SGD(LEARNING_RATE, gradient_accumulation_steps=2)
    model = network(keras, PLAIN, keras.optimizers.LossScaleOptimizer(inner))
    x, y = batches(PLAIN, 2)
    half = BATCH // 2
    # Its loss is finite, but not once it is scaled.
    x, y = np.insert(x, half, 1e18 * x[:half], 0), np.insert(y, half, y[:half], 0)
    fit(model, x, y, [board()], batch_size=half)
    run = layerboard.read("run")
    assert_follows_problem(run, PLAIN, 2, range(2))
    assert not any(facts.skipped for facts in facts_of(run).values())


def test_a_fixed_loss_scale_is_taken_out():
    optimizer = keras.optimizers.SGD(LEARNING_RATE, loss_scale_factor=64.0)
    fit(network(keras, PLAIN, optimizer), *batches(PLAIN, 1), [board()])
    assert_follows_problem(layerboard.read("run"), PLAIN, 1, [0])


def test_more_samples_and_more_fits_call_the_model_no_more_often():
    calls = []

    class Counting(keras.layers.Layer):
        def call(self, x):
            calls.append(x)
            return x

    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3), Counting()])
    model.compile("sgd", "mse")
    callback = board()
    fit(model, *batches(PLAIN, 2), [callback])
    calls.clear()
    fit(model, *batches(PLAIN, 3), [callback])
    assert len(calls) == (3 if BACKEND == "torch" else 0)


def test_a_keras_without_a_train_function_still_gives_epochs_and_final_weights():
    class Moved(keras.Sequential):
        """As if Keras kept the function somewhere else."""

        train_function = property(
            lambda self: vars(self).get("moved"), lambda self, new: vars(self).update(moved=new)
        )

    model = Moved([keras.Input((4,)), keras.layers.Dense(3, name="dense")])
    model.compile("sgd", "mse")
    with pytest.warns(LayerboardWarning, match="no train_function"):
        fit(model, *batches(PLAIN, 2), [board()])
    run = layerboard.read("run")
    assert list(run.scalars["epoch/loss"].steps) == [1]
    assert_logged(run, "dense/weights", 2, model.get_weights()[0])


def test_two_boards_each_see_the_whole_step():
    callbacks = [board(logdir="one"), board(logdir="other", every=2)]
    fit(network(keras, PLAIN), *batches(PLAIN, 3), callbacks)
    assert_follows_problem(layerboard.read("one"), PLAIN, 3, [0, 1, 2])
    assert_follows_problem(layerboard.read("other"), PLAIN, 3, [0, 2])


def test_the_taps_of_many_boards_do_not_deepen_the_stack():
    depths = []

    class Probe(keras.layers.Layer):
        def call(self, x):
            depths.append(len(inspect.stack(0)))
            return x

    def depth_below_the_step(boards):
        class Net(keras.Sequential):
            def train_step(self, *arguments):
                depths[:] = [len(inspect.stack(0))]
                return super().train_step(*arguments)

        model = Net([keras.Input((4,)), keras.layers.Dense(3), Probe()])
        model.compile("sgd", "mse", run_eagerly=True)
        fit(model, *batches(PLAIN, 1), [board(logdir=f"{boards}/{at}") for at in range(boards)])
        return depths[-1] - depths[0]

    assert depth_below_the_step(5) == depth_below_the_step(1)


def test_two_boards_leave_an_interrupted_model_as_it_was():
    class Interrupting(keras.callbacks.Callback):
        def on_train_batch_begin(self, batch, logs=None):
            raise KeyboardInterrupt

    model = network(keras, PLAIN)
    model.make_train_function()
    own = model.train_function
    with pytest.raises(KeyboardInterrupt):
        fit(model, *batches(PLAIN, 1), [board(logdir="one"), board(), Interrupting()])
    assert model.train_function is own


@contextlib.contextmanager
def a_failed_fit_awaiting_the_collector():
    def fail():
        x, y = batches(PLAIN, 2)
        with pytest.raises(ValueError, match="cardinality") as _in_a_cycle:
            fit(network(keras, PLAIN), x, y, [board(every=100)], validation_data=(x[1:], y))

    gc.disable()
    try:
        fail()
        assert "evaluate" in vars(keras.Sequential)
        yield
    finally:
        gc.enable()
    assert_logged(
        layerboard.read("run"), "hidden/weights", 2, PLAIN.expected(2)[2]["hidden/weights"]
    )


def test_a_failed_fit_may_be_collected_while_another_is_tapping():
    def collect():
        with taps.patched(types.SimpleNamespace(method=print), "method", wrap):
            pass

    def wrap(method):
        gc.collect()
        return lambda: method()

    with a_failed_fit_awaiting_the_collector():
        (thread := threading.Thread(target=collect, daemon=True)).start()
        thread.join(60)
        assert not thread.is_alive()


if BACKEND != "torch":  # whose compiler does not trace the collector

    def test_a_failed_fit_may_be_collected_while_a_function_is_traced():
        def traced():
            gc.collect()

        with a_failed_fit_awaiting_the_collector():
            if BACKEND == "jax":
                assert not sys.modules["jax"].make_jaxpr(traced)().eqns
            else:
                function = sys.modules["tensorflow"].function(traced, autograph=False)
                assert not function.get_concrete_function().graph.get_operations()


@pytest.mark.parametrize(
    ("use", "why"),
    [
        (lambda model, x, y, each: model.evaluate(x, y, callbacks=each, verbose=0), "to `fit`"),
        (lambda model, x, y, each: model.predict(x, callbacks=each, verbose=0), "to `fit`"),
        (lambda model, x, y, each: fit(model, x, y, each, initial_epoch=1), "no epoch"),
    ],
)
def test_a_board_that_sees_no_training_says_so(use, why):
    model, callbacks = network(keras, PLAIN), [board(kinds="weights")]
    with pytest.warns(LayerboardWarning, match=f"nothing was logged.*{why}"):
        use(model, *batches(PLAIN, 1), callbacks)


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))])
def test_a_copy_of_a_board_has_its_options_and_a_run_of_its_own(copied):
    callback = board(every=2)
    fit(network(keras, PLAIN), *batches(PLAIN, 1), [callback])
    fit(network(keras, PLAIN), *batches(PLAIN, 3), [copied(callback)])
    assert_follows_problem(layerboard.read("run/run_2"), PLAIN, 3, [0, 2])


if BACKEND != "jax":  # where Keras itself loses the state of such a step

    @pytest.mark.parametrize("raised", [KeyboardInterrupt, SystemExit])
    def test_a_signal_that_arrives_as_a_step_ends_puts_the_final_weights_after_it(raised):
        model = network(keras, PLAIN)
        model.make_train_function()
        train, calls = model.train_function, []

        def interrupted(*arguments):
            calls.append(train(*arguments))
            if len(calls) == 3:
                raise raised
            return calls[-1]

        model.train_function = interrupted
        with pytest.raises(raised):
            fit(model, *batches(PLAIN, 4), [board(every=100)])
        run = layerboard.read("run")
        assert list(run.stats["hidden/weights"].steps) == [0, 3]
        assert_logged(run, "hidden/weights", 3, PLAIN.expected(3)[3]["hidden/weights"])


def test_a_metric_with_a_value_per_class_is_logged_as_its_mean():
    model = network(keras, PLAIN, metrics=[keras.metrics.F1Score(name="f1")])
    x, y = batches(PLAIN, 1)
    history = fit(model, x, np.eye(3)[y.argmax(1)], [board(kinds="weights")])
    per_class = keras.ops.convert_to_numpy(history.history["f1"][0])
    assert per_class.std() > 0
    assert layerboard.read("run").scalars["epoch/f1"].values == pytest.approx([per_class.mean()])


def test_an_optimizer_whose_methods_take_more_arguments():
    class Verbose(keras.optimizers.SGD):
        def apply(self, grads, trainable_variables=None, note=None):
            return super().apply(grads, trainable_variables)

        def apply_gradients(self, grads_and_vars):
            return self.apply(*zip(*grads_and_vars, strict=True), note="a step")

    model = network(keras, PLAIN, Verbose(LEARNING_RATE), run_eagerly=True)
    fit(model, *batches(PLAIN, 1), [board()])
    assert_follows_problem(layerboard.read("run"), PLAIN, 1, [0])


def test_an_optimizer_whose_arguments_have_other_names():
    class Renaming(keras.optimizers.SGD):
        def apply(self, slopes, weights=None):
            return super().apply(slopes, weights)

        def apply_gradients(self, grads_and_vars):
            slopes, weights = zip(*grads_and_vars, strict=True)
            return self.apply(weights=weights, slopes=slopes)

    model = network(keras, PLAIN, Renaming(LEARNING_RATE), run_eagerly=True)
    fit(model, *batches(PLAIN, 1), [board()])
    assert_follows_problem(layerboard.read("run"), PLAIN, 1, [0])


def test_without_replay_an_execution_of_several_steps_gives_its_first_weights():
    model = network(keras, PLAIN, steps_per_execution=2)
    if BACKEND == "torch":  # whose executions can be taken apart
        expected = contextlib.nullcontext()
    else:
        expected = pytest.warns(LayerboardWarning, match="multiple of steps_per_execution")
    with expected:
        fit(model, *batches(PLAIN, 4), [board(replay=False, every=2)])
    for step in (0, 2, 4):
        weights = PLAIN.expected(4)[step]["hidden/weights"]
        assert_logged(layerboard.read("run"), "hidden/weights", step, weights)


def test_a_layer_that_is_frozen_between_fits_is_described_anew():
    model, callback = network(keras, PLAIN), board()
    fit(model, *batches(PLAIN, 1), [callback])
    model.get_layer("hidden").trainable = False
    model.compile("sgd", "mse")
    fit(model, *batches(PLAIN, 1), [callback])
    run = layerboard.read("run")
    assert [layer.parameters[0].trainable for layer in run.layers] == [False, True]
    assert list(run.stats["hidden/weights/updates"].steps) == [0]
    assert facts_of(run)[1].unoptimized == []
