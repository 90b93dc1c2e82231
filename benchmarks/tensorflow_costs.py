"""`watch` on a `GradientTape` loop. The variable STEP is "eager", "function" or "xla"."""

import os
from functools import partial

import keras
import tensorflow as tf

from benchmarks import measure
from benchmarks.keras_costs import build
from layerboard.tensorflow import watch

MODE = os.environ["STEP"]


def training_of(name):
    """A model, and what makes a new function that trains it on one batch."""
    model, x, y = build(name)
    x, y, optimizer = tf.constant(x), tf.constant(y), model.optimizer
    cross_entropy = keras.losses.SparseCategoricalCrossentropy(from_logits=True)

    def new_step(watcher=None):
        def step(x, y):
            with tf.GradientTape() as tape:
                loss = cross_entropy(y, model(x, training=True))
            variables = model.trainable_variables
            optimizer.apply(tape.gradient(loss, variables), variables)
            return loss

        if MODE != "eager":
            step = tf.function(step, jit_compile=MODE == "xla")
        return partial(watcher.wrap(step) if watcher and MODE == "xla" else step, x, y)

    return model, new_step


def step_of(name, options):
    model, new_step = training_of(name)
    watcher = options is not None and watch(model, strict=True, **options)
    return new_step(watcher), watcher


def pair_of(name, options):
    model, new_step = training_of(name)
    (plain := new_step())()  # traced before `watch`, it has nothing of ours in it
    watcher = watch(model, strict=True, **options)
    (watched := new_step(watcher))()
    return plain, watched, watcher


if __name__ == "__main__":
    in_graph = pair_of if MODE == "function" else None
    time_steps = measure.timer_of(step_of)
    measure.report_adapter(time_steps, 0.01, (61, 41, 61), most_idle=50e-6, pair_of=in_graph)
