"""One small network learns handwritten digits: once as it should, and then with four mistakes.

python examples/keras_mistakes.py
layerboard show logs/mistakes
"""

import keras
from sklearn.datasets import load_digits

from layerboard.keras import Board

SOUND = {"conv2_bias": 0.0, "brightest_pixel": 1, "from_logits": False, "restart_rate": 1e-3}
RUNS = {
    "healthy": {},
    # No input gets past the ReLU, and no gradient comes back to raise the bias.
    "negative-bias": {"conv2_bias": -3.0},
    # The images are used as they were loaded.
    "raw-pixels": {"brightest_pixel": 255},
    # The model ends in a softmax, and the loss applies another.
    "softmax-twice": {"from_logits": True},
    # A typing error in the schedule raises the rate for one epoch.
    "schedule-typo": {"restart_rate": 1e-1},
}


def train(name, conv2_bias, brightest_pixel, from_logits, restart_rate):
    digits = load_digits()
    images = (digits.images * brightest_pixel / 16).astype("float32")[..., None]
    keras.utils.set_random_seed(0)
    bias = keras.initializers.Constant(conv2_bias)
    model = keras.Sequential(
        [
            keras.Input((8, 8, 1)),
            keras.layers.Conv2D(16, 3, padding="same", activation="relu", name="conv1"),
            keras.layers.Conv2D(32, 3, activation="relu", bias_initializer=bias, name="conv2"),
            keras.layers.MaxPooling2D(name="pool"),
            keras.layers.Flatten(name="flatten"),
            keras.layers.Dense(64, activation="relu", name="dense"),
            keras.layers.Dense(10, activation="softmax", name="digit"),
        ]
    )
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=from_logits)
    model.compile(keras.optimizers.Adam(), loss, metrics=["accuracy"])
    schedule = keras.callbacks.LearningRateScheduler(
        lambda epoch: restart_rate if epoch == 6 else 1e-3
    )
    board = Board(logdir=f"logs/mistakes/{name}", hparams=SOUND | RUNS[name], budget=None)
    callbacks = [schedule, board]
    model.fit(
        images, digits.target, epochs=10, validation_split=0.2, callbacks=callbacks, verbose=0
    )


if __name__ == "__main__":
    for name, mistake in RUNS.items():
        train(name, **SOUND | mistake)
