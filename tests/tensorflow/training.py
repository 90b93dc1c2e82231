"""The contract's problems in a loop with a `GradientTape`, in either Keras."""

import contextlib
import random

import numpy as np
import tensorflow as tf

import layerboard
from layerboard.tensorflow import watch
from tests.keras.harness import network
from tests.support import scenarios
from tests.support.checks import assert_identical
from tests.support.contract import Contract, Outcome
from tests.support.problem import LEARNING_RATE, LOSS_SCALE, Problem


def step_of(model, optimizer, replicas=1):
    def step(x, y):
        with tf.GradientTape() as tape:
            outputs = tf.cast(model(x, training=True), tf.float32)
            loss = tf.reduce_mean((outputs - y) ** 2) / replicas
            scaled = _call(optimizer, ("scale_loss", "get_scaled_loss"), loss)
        gradients = tape.gradient(scaled, model.trainable_variables)
        gradients = _call(optimizer, ("get_unscaled_gradients",), gradients)
        optimizer.apply_gradients(zip(gradients, model.trainable_variables, strict=True))
        return loss

    return step


def _call(optimizer, names, value):
    """The two Kerases scale a loss by different methods."""
    methods = [getattr(optimizer, each) for each in names if hasattr(optimizer, each)]
    return methods[0](value) if methods else value


def arrays_of(*owners):
    variables = (
        each.variables() if callable(each.variables) else each.variables for each in owners
    )
    return [each.numpy() for some in variables for each in some]


def build(keras, problem=Problem()):  # noqa: B008
    arguments = {"global_clipnorm": problem.clip_norm}
    if problem.micro_batches > 1:
        arguments["gradient_accumulation_steps"] = problem.micro_batches
    kind = keras.optimizers.Adam if problem.noisy else keras.optimizers.SGD
    optimizer, mixed = kind(LEARNING_RATE, **arguments), keras.mixed_precision
    if problem.overflowing_batches:
        optimizer = mixed.LossScaleOptimizer(optimizer, initial_scale=LOSS_SCALE)
        mixed.set_global_policy("mixed_float16")
    try:
        return network(keras, problem, optimizer), optimizer
    finally:
        mixed.set_global_policy("float32")


class TapeAdapter(
    scenarios.Clipping,
    scenarios.FrozenLayers,
    scenarios.Interrupts,
    scenarios.LossScalingWithMarkedSteps,
    scenarios.RepeatedCalls,
    scenarios.SparseGradients,
):
    keras = None
    # "eager", "function" or "xla".
    mode = "function"

    def expected_clipping(self, problem):
        return "before" if problem.clip_norm else "after"

    def train(self, problem, steps, *, start=0, options=None):
        model, optimizer = build(self.keras, problem)
        if start:
            optimizer.iterations.assign(start)
        watcher = None if options is None else self.attached(watch(model, optimizer, **options))
        step, losses = step_of(model, optimizer), []
        if self.mode != "eager":
            step = tf.function(step, jit_compile=self.mode == "xla")
        if watcher and self.mode == "xla":
            step = watcher.wrap(step)
        with watcher or contextlib.nullcontext():
            for at in range(start, start + steps):
                if at == problem.interrupted_step:
                    raise problem.interruption
                parts = (np.split(each, problem.micro_batches) for each in problem.batch(at))
                losses += [float(step(x, y)) for x, y in zip(*parts, strict=True)]
                if watcher:
                    watcher.log(loss=np.mean(losses[-problem.micro_batches :]))
        draws = [random.random(), np.random.random(), tf.random.normal(())]  # noqa: NPY002
        return Outcome([*arrays_of(model, optimizer), losses, *draws], watcher)

    def assert_detached(self):
        assert "layerboard" not in tf.GradientTape.gradient.__code__.co_filename
        assert "layerboard" not in self.keras.layers.Layer.__call__.__module__

    def test_its_own_loss_has_every_step_though_few_are_sampled(self, monkeypatch):
        monkeypatch.setattr(layerboard.tensorflow.Watcher, "log", lambda *_, **__: None)
        run = self.run(70, every=30)
        expected = [each["loss"] for each in Problem().expected(70)[:-1]]
        np.testing.assert_allclose(run.scalars["layerboard/loss"].values, expected, rtol=1e-3)
        assert list(run.stats["hidden/weights"].steps) == [0, 30, 60, 70]


class TapeContract(TapeAdapter, Contract):
    pass


def compare(make, train, **options):
    """Train watched and not, to the same bits. `make()` gives the models and the optimizers."""

    def final(options):
        model, optimizer = make()
        watcher = options and watch(model, optimizer, **options)
        with watcher or contextlib.nullcontext():
            others = train(model, optimizer, watcher.wrap if watcher else lambda step: step) or ()
        models = model.values() if isinstance(model, dict) else [model]
        optimizers = optimizer if isinstance(optimizer, list) else [optimizer]
        return arrays_of(*models, *optimizers, *others), watcher

    watched, watcher = final({"logdir": "run", "strict": True, "every": 1} | options)
    assert_identical(final(None)[0], watched)
    return layerboard.read(watcher.logdir)
