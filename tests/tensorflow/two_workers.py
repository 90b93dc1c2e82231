"""A job in which only the second worker's loss has a spike, and only the first logs anything."""

import json
import os
import warnings

import numpy as np
import tensorflow as tf
import tf_keras

from layerboard.tensorflow import watch

RANK = json.loads(os.environ["TF_CONFIG"])["task"]["index"]
X = np.random.default_rng(0).standard_normal((16, 4), np.float32)

strategy = tf.distribute.MultiWorkerMirroredStrategy()
with strategy.scope():
    tf_keras.utils.set_random_seed(0)
    model = tf_keras.Sequential([tf_keras.Input((4,)), tf_keras.layers.Dense(1, name="output")])
    optimizer = tf_keras.optimizers.SGD(0.001)


def on_replica(y):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean((model(X) - y) ** 2) / 2
    optimizer.apply_gradients(zip(tape.gradient(loss, model.weights), model.weights, strict=True))


step = tf.function(lambda y: strategy.run(on_replica, (y,)))
warnings.filterwarnings("ignore", ".*several workers")
with watch(model, optimizer, logdir="run", strict=True, budget=None) as watcher:
    for at in range(120):
        step(X[:, :1] * np.float32(9 if (at, RANK) == (75, 1) else 1))
        if RANK == 0 and at % 7 == 0:
            watcher.log(epoch=at // 7)
print("trained")
