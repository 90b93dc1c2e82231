"""`watch` on a `GradientTape` loop. The variable STEP is "eager", "function" or "xla"."""

import os

import keras
import tensorflow as tf

from benchmarks import measure
from benchmarks.keras_costs import build
from layerboard.tensorflow import watch

MODE = os.environ["STEP"]


def time_steps(name, steps, options):
    model, x, y = build(name)
    x, y, optimizer = tf.constant(x), tf.constant(y), model.optimizer
    cross_entropy = keras.losses.SparseCategoricalCrossentropy(from_logits=True)

    def step(x, y):
        with tf.GradientTape() as tape:
            loss = cross_entropy(y, model(x, training=True))
        optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
        return loss

    stopwatch = measure.Stopwatch(name)
    if MODE != "eager":
        step = tf.function(step, jit_compile=MODE == "xla")
    if watcher := options is not None and watch(model, optimizer, strict=True, **options):
        stopwatch.flush = watcher.flush
        step = watcher.wrap(step) if MODE == "xla" else step
    for _ in range(steps):
        stopwatch()
        step(x, y)
    stopwatch()
    if watcher:
        watcher.close()
    return stopwatch.steps


if __name__ == "__main__":
    measure.report_adapter(time_steps, 0.01, steps=(61, 41, 61), most_idle=50e-6)
