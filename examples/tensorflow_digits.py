"""A `GradientTape` loop learns scikit-learn's handwritten digits.

python examples/tensorflow_digits.py            # logs/tensorflow/healthy
python examples/tensorflow_digits.py --broken   # logs/tensorflow/broken
layerboard show logs/tensorflow
"""

import argparse

import keras
import numpy as np
import tensorflow as tf
from sklearn.datasets import load_digits

from layerboard.tensorflow import watch

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--broken", action="store_true", help="start the dense layer with a bias of -9")
parser.add_argument("--epochs", type=int, default=8)
arguments = parser.parse_args()

digits = load_digits()
images, labels = (digits.images / 16).astype("float32")[..., None], digits.target
TRAINING = 1440
dataset = tf.data.Dataset.from_tensor_slices((images[:TRAINING], labels[:TRAINING]))

keras.utils.set_random_seed(0)
# With so low a bias, no input gets past the ReLU, and no gradient comes back to raise it.
bias = keras.initializers.Constant(-9.0 if arguments.broken else 0.0)
model = keras.Sequential(
    [
        keras.Input((8, 8, 1)),
        keras.layers.Conv2D(16, 3, activation="relu", name="conv"),
        keras.layers.Flatten(name="flatten"),
        keras.layers.Dense(64, activation="relu", bias_initializer=bias, name="dense"),
        keras.layers.Dense(10, name="digit"),
    ]
)
optimizer = keras.optimizers.Adam(3e-3)
cross_entropy = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


@tf.function
def train_step(x, y):
    with tf.GradientTape() as tape:
        loss = cross_entropy(y, model(x, training=True))
    optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)


name = "broken" if arguments.broken else "healthy"
watcher = watch(model, optimizer, logdir=f"logs/tensorflow/{name}")
for epoch in range(arguments.epochs):
    for x, y in dataset.shuffle(TRAINING).batch(32):
        train_step(x, y)
    accuracy = np.mean(np.argmax(model(images[TRAINING:]), -1) == labels[TRAINING:])
    watcher.log(val_accuracy=accuracy)
    print(f"epoch {epoch}: accuracy {accuracy:.1%}")
watcher.close()
