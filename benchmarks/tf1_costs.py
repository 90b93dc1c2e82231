"""`optimize_loss` with a `logdir`, beside a bare `minimize`."""

import tempfile
from functools import partial

import numpy as np
import tensorflow.compat.v1 as tf

from benchmarks import measure
from layerboard.tf1 import optimize_loss, watcher_of

RANDOM = np.random.default_rng(0)


def cnn():
    x = images = tf.placeholder(tf.float32, (100, 28, 28, 1))
    for channels in (32, 64):
        x = tf.layers.conv2d(x, channels, 5, padding="same", activation=tf.nn.relu)
        x = tf.layers.max_pooling2d(x, 2, 2)
    x = tf.layers.dense(tf.layers.flatten(x), 1024, tf.nn.relu)
    return tf.layers.dense(x, 10), {images: RANDOM.standard_normal(images.shape, np.float32)}


def transformer():
    def heads(x):
        return tf.transpose(tf.reshape(tf.layers.dense(x, 256), (8, 128, 4, 64)), (0, 2, 1, 3))

    tokens = tf.placeholder(tf.int32, (8, 128))
    x = tf.nn.embedding_lookup(tf.get_variable("table", (256, 256)), tokens)
    for _ in range(4):
        attended = tf.nn.softmax(tf.matmul(heads(x), heads(x), transpose_b=True) / 8) @ heads(x)
        attended = tf.reshape(tf.transpose(attended, (0, 2, 1, 3)), (8, 128, 256))
        x = tf.keras.layers.LayerNormalization()(x + tf.layers.dense(attended, 256))
        wide = tf.layers.dense(x, 1024, tf.nn.relu)
        x = tf.keras.layers.LayerNormalization()(x + tf.layers.dense(wide, 256))
    return tf.layers.dense(x, 256), {tokens: RANDOM.integers(256, size=(8, 128))}


def deep(depth=100):
    x = inputs = tf.placeholder(tf.float32, (64, 64))
    for _ in range(depth):
        x = tf.layers.dense(x, 64, tf.tanh, kernel_initializer=tf.orthogonal_initializer())
    return x, {inputs: RANDOM.standard_normal((64, 64), np.float32)}


def step_of(name, options):
    """A function that trains on one batch, and its watcher."""
    build = {"cnn": cnn, "transformer": transformer, "deep": deep, "tiny": lambda: deep(1)}[name]
    with tf.Graph().as_default():
        logits, feed = build()
        labels = RANDOM.integers(logits.shape[-1], size=logits.shape[:-1])
        loss = tf.losses.sparse_softmax_cross_entropy(labels, logits)
        step, watcher = tf.train.create_global_step(), None
        if options is None:
            train_op = [loss, tf.train.AdamOptimizer(1e-4).minimize(loss, step)]
        else:
            logdir = tempfile.mkdtemp(dir=".")
            train_op = optimize_loss(
                loss, step, 1e-4, "Adam", logdir=logdir, strict=True, **options
            )
            watcher = watcher_of(train_op)
        session = tf.Session()
        session.run(tf.global_variables_initializer())
    return partial(session.run, train_op, feed), watcher


measure.report_adapter(measure.timer_of(step_of), 0.02, steps=(25, 25, 61), graph_step=step_of)
