"""A `tf.layers` digit classifier, trained with `optimize_loss` and then with `create_train_op`."""

import os

os.environ["TF_USE_LEGACY_KERAS"] = "1"  # tf.layers needs this, and the tf-keras package

import tensorflow.compat.v1 as tf
from sklearn.datasets import load_digits

from layerboard.tf1 import create_train_op, optimize_loss, watcher_of

images, digits = load_digits(return_X_y=True)
images = images.reshape(-1, 8, 8, 1) / 16


def classifier(x):
    for name, channels in (("conv1", 8), ("conv2", 16)):
        x = tf.layers.conv2d(x, channels, 3, padding="same", activation=tf.nn.relu, name=name)
        x = tf.layers.max_pooling2d(x, 2, 2)
    x = tf.layers.dense(tf.layers.flatten(x), 32, tf.nn.relu, name="hidden")
    return tf.layers.Dense(10, name="logits")(x)


def with_optimize_loss(loss):
    step = tf.train.get_or_create_global_step()
    return optimize_loss(loss, step, 3e-3, "Adam", logdir="logs/convolutions/optimize_loss")


def with_create_train_op(loss):
    optimizer = tf.train.AdamOptimizer(3e-3)
    logdir = "logs/convolutions/create_train_op"
    return create_train_op(loss, optimizer, summarize_gradients=True, logdir=logdir)


for make_train_op in (with_optimize_loss, with_create_train_op):
    with tf.Graph().as_default():
        x, y = tf.placeholder(tf.float32, [None, 8, 8, 1]), tf.placeholder(tf.int64, [None])
        logits = classifier(x)
        accuracy = tf.reduce_mean(tf.cast(tf.equal(tf.argmax(logits, 1), y), tf.float32))
        tf.summary.scalar("accuracy", accuracy)  # the train op writes this too
        train_op = make_train_op(tf.losses.sparse_softmax_cross_entropy(y, logits))

        with tf.Session() as session:
            session.run(tf.global_variables_initializer())
            for step in range(201):
                batch = slice(step % 30 * 50, step % 30 * 50 + 50)
                session.run(train_op, {x: images[batch], y: digits[batch]})
            watcher_of(train_op).finish(session)
            print(f"accuracy {session.run(accuracy, {x: images[1500:], y: digits[1500:]}):.2f}")
