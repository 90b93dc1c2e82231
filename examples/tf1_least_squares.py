"""Least squares by gradient descent, in float64. Each run of this script gets its own folder."""

import numpy as np
import tensorflow.compat.v1 as tf

from layerboard.tf1 import optimize_loss, watcher_of

inputs = np.random.default_rng(0).normal(size=(100, 3))
targets = inputs @ [[2.0], [3.0], [5.0]]

with tf.Graph().as_default():
    coefficients = tf.Variable(tf.zeros([3, 1], tf.float64), name="coefficients")
    loss = tf.reduce_mean(tf.square(tf.matmul(inputs, coefficients) - targets))
    train_op = optimize_loss(loss, None, 0.05, "SGD", logdir="logs/least_squares", every=10)

    with tf.Session() as session:
        session.run(tf.global_variables_initializer())
        for _ in range(300):
            session.run(train_op)
        watcher_of(train_op).finish(session)
        print("coefficients", *session.run(coefficients).ravel().round(6))
