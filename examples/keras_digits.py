"""A small convolutional network learns scikit-learn's handwritten digits, on any Keras backend.

python examples/keras_digits.py            # logs/demo/healthy
python examples/keras_digits.py --broken   # logs/demo/broken
tensorboard --logdir logs/demo
"""

import argparse

import keras
from sklearn.datasets import load_digits

from layerboard.keras import Board

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--broken", action="store_true", help="start conv2 with a bias of -3")
parser.add_argument("--epochs", type=int, default=12)
arguments = parser.parse_args()

digits = load_digits()
images = (digits.images / 16).astype("float32")[..., None]

keras.utils.set_random_seed(0)
# With so low a bias, no input gets past the ReLU, and no gradient comes back to raise it.
bias = -3.0 if arguments.broken else 0.0
model = keras.Sequential(
    [
        keras.Input((8, 8, 1)),
        keras.layers.Conv2D(16, 3, padding="same", activation="relu", name="conv1"),
        keras.layers.Conv2D(
            32,
            3,
            activation="relu",
            bias_initializer=keras.initializers.Constant(bias),
            name="conv2",
        ),
        keras.layers.MaxPooling2D(name="pool"),
        keras.layers.Flatten(name="flatten"),
        keras.layers.Dense(64, activation="relu", name="dense"),
        keras.layers.Dropout(0.2, name="dropout"),
        keras.layers.Dense(10, activation="softmax", name="digit"),
    ]
)
learning_rate = 1e-3
model.compile(
    keras.optimizers.Adam(learning_rate), "sparse_categorical_crossentropy", metrics=["accuracy"]
)

board = Board(
    logdir="logs/demo/broken" if arguments.broken else "logs/demo/healthy",
    hparams={"learning_rate": learning_rate, "conv2_bias": bias},
)
model.fit(
    images,
    digits.target,
    batch_size=32,
    epochs=arguments.epochs,
    validation_split=0.2,
    callbacks=[board],
    verbose=2,
)
