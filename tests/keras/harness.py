"""Training watched and unwatched, in either Keras."""

import contextlib
import functools
import os
import subprocess
import sys
import textwrap
import threading

import numpy as np

import layerboard
from layerboard.keras import Board
from tests.support.checks import assert_identical, assert_logged
from tests.support.problem import BATCH, HIDDEN, INPUTS, LEARNING_RATE, OUTPUTS, TABLE_ROWS


def network(keras, problem, optimizer=None, **compiling):
    keras.utils.set_random_seed(0)
    layers = keras.layers
    if problem.sparse:
        inputs, hidden = (
            keras.Input((), dtype="int32"),
            layers.Embedding(TABLE_ROWS, HIDDEN, name="hidden"),
        )
    else:
        inputs, hidden = keras.Input((INPUTS,)), layers.Dense(HIDDEN, name="hidden")
    hidden.trainable = not problem.frozen
    output = layers.Dense(OUTPUTS, name="output")
    noise = [layers.Dropout(0.3), layers.BatchNormalization()] if problem.noisy else []
    if problem.repeats:  # a Sequential takes each layer only once
        stack = [hidden, *noise, *[layers.Dense(HIDDEN, name="repeated")] * problem.repeats, output]
        model = keras.Model(inputs, functools.reduce(lambda x, layer: layer(x), stack, inputs))
    else:
        model = keras.Sequential([inputs, hidden, *noise, output])
    initial = problem.initial_weights()
    for name in dict.fromkeys(problem.calls()):
        model.get_layer(name).set_weights([initial[tag] for tag in initial if tag.startswith(name)])
    stock = keras.optimizers.Adam if problem.noisy else keras.optimizers.SGD
    model.compile(optimizer or stock(LEARNING_RATE), "mse", **compiling)
    return model


def batches(problem, steps, start=0):
    xs, ys = zip(*map(problem.batch, range(start, start + steps)), strict=True)
    return np.concatenate(xs), np.concatenate(ys)


def fit(model, x, y=None, callbacks=(), **arguments):
    if y is not None:
        arguments = {"batch_size": BATCH} | arguments
    return model.fit(x, y, shuffle=False, verbose=0, callbacks=list(callbacks), **arguments)


def state_of(model, history):
    """All that watching must leave as it is."""
    slots = model.optimizer.variables
    variables = [*model.variables, *(slots() if callable(slots) else slots)]
    return [*(each.numpy() for each in variables), *history.history.values()]


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype("float32")


def board(**options):
    return Board(**{"logdir": "run", "strict": True, "every": 1} | options)


def tags_of(run, kind):
    return {tag for tag, stats in run.stats.items() if stats.kind == kind}


def facts_of(run):
    return {table.step: table.facts for table in run._tables if not table.facts.final}


def assert_follows_problem(run, problem, steps, sampled, tolerance=1e-4):
    history = problem.expected(steps)
    assert list(run.stats["output/weights/gradients"].steps) == list(sampled)
    for step in sampled:
        for tag in history[step].keys() - {"loss"}:
            assert_logged(run, tag, step, history[step][tag], tolerance)


def assert_untapped(keras, model):
    assert "layerboard" not in keras.layers.Layer.__call__.__module__
    assert "layerboard" not in model.train_function.__module__
    assert "evaluate" not in vars(type(model))
    assert not hasattr(keras.callbacks.CallbackList.on_epoch_end, "__wrapped__")
    assert not {"apply", "stateless_apply", "apply_gradients"} & set(vars(model.optimizer))


def python(source, **environment):
    """Start a script, which can import the tests."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)} | environment
    command = [sys.executable, "-c", textwrap.dedent(source)]
    return subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True)


def split_tensorflow_cpu():
    import tensorflow as tf

    (cpu,) = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)


@functools.cache
def mirrored_strategy():
    """A second one in a process would clash with the first."""
    import tensorflow as tf

    return tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])


class Comparison:
    """A model trained twice: unwatched, for each step's weights, and watched, to the same end."""

    def __init__(self, keras, build, x, y=None, fitting=None, **options):
        keras.utils.set_random_seed(0)
        self.plain, self._history = build(), []

        class KeepWeights(keras.callbacks.Callback):
            def on_train_batch_end(callback, batch, logs=None):
                self._history.append([each.numpy().copy() for each in callback.model.weights])

        expected = state_of(self.plain, fit(self.plain, x, y, [KeepWeights()], **fitting or {}))
        keras.utils.set_random_seed(0)
        self.model = build()
        watched = fit(self.model, x, y, [board(**options)], **fitting or {})
        assert_identical(expected, state_of(self.model, watched))
        self.run = layerboard.read("run")

    def weight(self, variable, step):
        """A variable of the watched model as it was in the unwatched one, from step 1 on."""
        position = next(at for at, each in enumerate(self.model.weights) if each is variable)
        return self._history[step - 1][position].astype(np.float64)

    def assert_descends(self, tag, variable, step=1, rate=LEARNING_RATE, tolerance=1e-3):
        """Under plain gradient descent, the unwatched run's weights give the true gradient."""
        before, after = self.weight(variable, step), self.weight(variable, step + 1)
        assert np.abs(after - before).max() > 0
        assert_logged(self.run, tag, step, before)
        assert_logged(self.run, f"{tag}/updates", step, after - before, tolerance)
        assert_logged(self.run, f"{tag}/gradients", step, (before - after) / rate, tolerance)


@contextlib.contextmanager
def tensorflow_as_device(monkeypatch):
    """Take a GPU's path for single numbers. Gives the floats read outside our reading thread."""
    import tensorflow as tf

    eager, reads = type(tf.constant(0.0)), []

    def noting(original):
        def read(tensor, *args, **kwargs):
            is_ours = threading.current_thread().name.startswith("layerboard-reader")
            caller = sys._getframe(1).f_globals["__name__"]
            # What the gate keeps on the host is in float64.
            if caller.startswith("layerboard") and tensor.dtype != tf.float64 and not is_ours:
                reads.append(caller)
            return original(tensor, *args, **kwargs)

        return read

    with monkeypatch.context() as patch:
        patch.setattr("layerboard.backends.tensorflow.scalars._stands_for_device", True)
        for name in ("numpy", "__float__", "__int__", "__bool__", "__array__"):
            patch.setattr(eager, name, noting(getattr(eager, name)))
        yield reads
