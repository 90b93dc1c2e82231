"""`watch` on a `GradientTape` loop. The variable STEP is "eager", "function" or "xla"."""

import os
from functools import partial

import keras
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


if __name__ == "__main__":
    in_graph = step_of if MODE == "function" else None
    time_steps = measure.timer_of(step_of)
    measure.report_adapter(time_steps, 0.01, (61, 41, 61), most_idle=50e-6, graph_step=in_graph)
