"""`watch` on a `GradientTape` loop. The variable STEP is "eager", "function" or "xla"."""

import os
from functools import partial

import keras
import numpy as np
import tensorflow as tf

from benchmarks import measure
from benchmarks.keras_costs import build
from layerboard.tensorflow import watch

MODE = os.environ["STEP"]


def step_of(name, options):
    """A function that trains on one batch, and its watcher."""
    model, x, y = build(name)
    x, y, optimizer = tf.constant(x), tf.constant(y), model.optimizer
    cross_entropy = keras.losses.SparseCategoricalCrossentropy(from_logits=True)

    def step(x, y):
        with tf.GradientTape() as tape:
            loss = cross_entropy(y, model(x, training=True))
        optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
        return loss

    if MODE != "eager":
        step = tf.function(step, jit_compile=MODE == "xla")
    if watcher := options is not None and watch(model, optimizer, strict=True, **options):
        step = watcher.wrap(step) if MODE == "xla" else step
    return partial(step, x, y), watcher


def time_steps(name, steps, options):
    (step, watcher), stopwatch = step_of(name, options), measure.Stopwatch(name)
    if watcher:
        stopwatch.flush = watcher.flush
    for _ in range(steps):
        stopwatch()
        step()
    stopwatch()
    if watcher:
        watcher.close()
    return stopwatch.steps


def graph_cost(name, copies=3, rounds=100):
    """What `watch` adds to a graph grows with the model, so it is measured on each.

    Copies of one graph differ in speed, so several take turns, watched and not.
    """
    made = [step_of(name, each) for each in [None] * copies + [{"every": 10**6}] * copies]
    times, random = np.zeros((rounds, len(made))), np.random.default_rng(0)
    for row in times:
        for at in random.permutation(len(made)):
            row[at] = measure.best(made[at][0], repeat=1)
    for _, watcher in made[copies:]:
        watcher.close()
    return max(np.median(times[:, copies:].mean(1) - times[:, :copies].mean(1)), 0.0)


if __name__ == "__main__":
    idle_on = graph_cost if MODE == "function" else None
    measure.report_adapter(time_steps, 0.01, (61, 41, 61), most_idle=50e-6, idle_on=idle_on)
