"""`Board` on the backend that KERAS_BACKEND names, beside Keras's own callback."""

import sys

import keras
import numpy as np
from keras import layers

from benchmarks import measure
from benchmarks.measure import report
from layerboard.keras import Board

RANDOM = np.random.default_rng(0)


def cnn():
    stack = [keras.Input((28, 28, 1))]
    for channels in (32, 64):
        stack += [layers.Conv2D(channels, 5, padding="same", activation="relu"), layers.MaxPool2D()]
    stack += [layers.Flatten(), layers.Dense(1024, "relu"), layers.Dense(10)]
    return (
        keras.Sequential(stack),
        RANDOM.normal(size=(100, 28, 28, 1)),
        RANDOM.integers(10, size=100),
    )


def transformer():
    tokens = keras.Input((128,), dtype="int32")
    x = layers.Embedding(256, 256)(tokens)
    for _ in range(4):
        x = layers.LayerNormalization()(x + layers.MultiHeadAttention(4, 64)(x, x))
        x = layers.LayerNormalization()(x + layers.Dense(256)(layers.Dense(1024, "relu")(x)))
    return keras.Model(tokens, layers.Dense(256)(x)), *RANDOM.integers(256, size=(2, 8, 128))


def deep(depth=100):
    dense = [layers.Dense(64, "tanh", kernel_initializer="orthogonal") for _ in range(depth)]
    model = keras.Sequential([keras.Input((64,)), *dense])
    return model, RANDOM.normal(size=(64, 64)), RANDOM.integers(64, size=64)


def build(name):
    model, x, y = {"cnn": cnn, "transformer": transformer, "deep": deep, "tiny": lambda: deep(1)}[
        name
    ]()
    model.compile(keras.optimizers.Adam(1e-4), keras.losses.SparseCategoricalCrossentropy(True))
    return model, x.astype(model.inputs[0].dtype), y


class Clock(keras.callbacks.Callback):
    def __init__(self, stopwatch):
        super().__init__()
        self.on_train_batch_begin = self.on_epoch_end = stopwatch


class StockEverySecondStep(keras.callbacks.Callback):
    def on_train_begin(self, logs=None):
        self._stock = keras.callbacks.TensorBoard("stock", histogram_freq=1, write_graph=False)
        self._stock.set_model(self.model)

    def on_train_batch_begin(self, batch, logs=None):
        if batch % 2 == 0:
            self._stock.on_epoch_end(batch)


def time_steps(name, steps, options, *others):
    model, x, y = build(name)
    stopwatch = measure.Stopwatch(name)
    callbacks = [Clock(stopwatch), *others]
    if options is not None:
        callbacks.append(board := Board(strict=True, **options))
        stopwatch.flush = board.flush
    if keras.backend.backend() == "jax":
        # JAX returns before a step is done, which would put its time in the next one.
        callbacks.append(
            keras.callbacks.LambdaCallback(on_train_batch_end=lambda _, logs: float(logs["loss"]))
        )
    data = np.concatenate([x] * steps), np.concatenate([y] * steps)
    model.fit(*data, batch_size=len(x), shuffle=False, verbose=0, callbacks=callbacks)
    return stopwatch.steps


def time_ending(name):
    """From the end of the last epoch until `fit` returns, Keras's own part included."""
    model, x, y = build(name)
    stopwatch, board = measure.Stopwatch(), Board(strict=True, kinds="weights", replay=False)
    stopwatch.flush = board.flush
    model.fit(x, y, batch_size=len(x), verbose=0, callbacks=[Clock(stopwatch), board])
    stopwatch()
    return stopwatch.steps[-1]


def against_the_stock_callback(name):
    theirs = measure.sample_cost(time_steps(name, 21, None, StockEverySecondStep()))[1]
    # Many steps, since ours is far smaller than the noise of one.
    ours = measure.sample_cost(time_steps(name, 201, {"every": 2, "kinds": "weights"}))[1]
    figure = f"{ours * 1e3:.1f} ms against {theirs * 1e3:.0f} ms, {theirs / ours:.0f}x"
    report(
        f"{name}: weights alone, against keras.callbacks.TensorBoard",
        figure,
        "50x",
        theirs >= 50 * ours,
    )


def main():
    measure.report_adapter(time_steps, 0.01, steps=(61, 41, 61), time_ending=time_ending)
    on_tensorflow = keras.backend.backend() == "tensorflow"
    if on_tensorflow:
        for name in measure.MODELS:
            against_the_stock_callback(name)
    # TensorFlow's own peak varies by half from one process to the next.
    repeat = 5 if on_tensorflow else 1
    measure.report_memory("benchmarks.keras_costs", ("cnn", "transformer"), repeat=repeat)


if __name__ == "__main__":
    measure.print_peak_memory(time_steps) if sys.argv[1:] else main()
