"""The runs in TensorFlow 1 graphs. A recipe with no `Fault` is healthy."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import tensorflow.compat.v1 as tf

from benchmarks.zoo import data
from benchmarks.zoo.case import Fault
from layerboard.tf1 import optimize_loss, watcher_of


@dataclass(frozen=True)
class Recipe:
    # From the inputs to the last hidden layer.
    body: Callable
    optimizer: str = "Adam"
    rate: float = 1e-3
    fault: Fault | None = None
    dataset: str = "digits"
    # A pattern for the variables to train.
    scope: str | None = None
    steps: int = 301

    def train(self, seed, **options):
        source = data.load(self.dataset)
        with tf.Graph().as_default():
            tf.set_random_seed(seed)
            x = tf.placeholder(tf.float32, (None, *source.x.shape[1:]))
            y = tf.placeholder(tf.int64, (None,))
            logits = _dense(self.body(x), int(source.y.max()) + 1, "head")
            loss = tf.losses.sparse_softmax_cross_entropy(y, logits)
            step = tf.train.get_or_create_global_step()
            variables = tf.trainable_variables(self.scope)
            train_op = optimize_loss(
                loss, step, self.rate, self.optimizer, variables=variables, **options
            )
            watcher = watcher_of(train_op)
            with tf.Session() as session:
                session.run(tf.global_variables_initializer())
                for inputs, targets in itertools.islice(source.batches(32, seed), self.steps):
                    session.run(train_op, {x: inputs, y: targets})
                watcher.finish(session)
        return watcher.findings


def dense(x, depth=2, activation=tf.nn.relu, **arguments):
    for at in range(depth):
        x = _dense(x, 32, f"fc{at}", activation, **arguments)
    return x


def convolutional(x, bias=0.0):
    with tf.variable_scope("conv0"):
        kernel = tf.get_variable("kernel", (3, 3, 1, 12))
        shift = tf.get_variable("bias", (12,), initializer=tf.constant_initializer(bias))
        x = tf.nn.relu(tf.nn.conv2d(tf.reshape(x, (-1, 8, 8, 1)), kernel, 1, "VALID") + shift)
    return tf.reshape(x, (-1, 6 * 6 * 12))


def _dense(x, units, name, activation=None, std=None):
    with tf.variable_scope(name):
        initializer = tf.random_normal_initializer(0, std) if std else None
        kernel = tf.get_variable("kernel", (x.shape[-1], units), initializer=initializer)
        bias = tf.get_variable("bias", (units,), initializer=tf.zeros_initializer())
        x = tf.nn.bias_add(tf.matmul(x, kernel), bias)
        return activation(x) if activation else x


TUNING = {
    "dense": Recipe(dense),
    "cnn-adagrad": Recipe(convolutional, "Adagrad", 0.05),
    # Broken
    "large-init": Recipe(partial(dense, depth=6, std=1.0), fault=Fault("exploding", "fc[0-2]")),
    "sgd-1e-7": Recipe(dense, "SGD", 1e-7, Fault("updates-too-small")),
}

HELD_OUT = {
    "tanh-momentum": Recipe(partial(dense, activation=tf.tanh), "Momentum", 0.02, dataset="cancer"),
    "head-only": Recipe(dense, rate=0.01, scope="head"),
    "cnn-rmsprop": Recipe(convolutional, "RMSProp", 3e-3),
    # Broken
    "negative-bias": Recipe(partial(convolutional, bias=-2.0), fault=Fault("dead-units", "conv0")),
    "deep-sigmoid": Recipe(
        partial(dense, depth=12, activation=tf.sigmoid),
        "SGD",
        0.1,
        Fault("vanishing-gradients", "fc*"),
    ),
    "adam-1": Recipe(dense, rate=1.0, fault=Fault("updates-too-large")),
}
