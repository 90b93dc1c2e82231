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


def steps_of(name, *each_options):
    """Functions that train one model on one batch, and the watcher. None stands for a plain one."""
    build = {"cnn": cnn, "transformer": transformer, "deep": deep, "tiny": lambda: deep(1)}[name]
    with tf.Graph().as_default():
        logits, feed = build()
        labels = RANDOM.integers(logits.shape[-1], size=logits.shape[:-1])
        loss = tf.losses.sparse_softmax_cross_entropy(labels, logits)
        step, optimizer = tf.train.create_global_step(), tf.train.AdamOptimizer(1e-4)
        train_ops, watcher = [], None
        for options in each_options:
            if options is None:
                train_ops.append([loss, optimizer.minimize(loss, step)])
            else:
                options = {"logdir": tempfile.mkdtemp(dir="."), "strict": True, **options}
                train_ops.append(optimize_loss(loss, step, 1e-4, optimizer, **options))
                watcher = watcher_of(train_ops[-1])
        session = tf.Session()
        session.run(tf.global_variables_initializer())
    return *(partial(session.run, each, feed) for each in train_ops), watcher


def pair_of(name, options):
    return steps_of(name, None, options)


measure.report_adapter(measure.timer_of(steps_of), 0.02, steps=(25, 25, 61), pair_of=pair_of)
