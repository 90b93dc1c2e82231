"""Small graphs, and ways to run them."""

import contextlib
import random

import numpy as np
import tensorflow.compat.v1 as tf

import layerboard
from layerboard.tf1 import optimize_loss, watcher_of


@contextlib.contextmanager
def new_graph():
    with tf.Graph().as_default() as graph:
        tf.set_random_seed(7)
        random.seed(7)  # tf.layers seeds its initializers from here
        yield graph


def started():
    session = tf.Session()
    session.run(tf.global_variables_initializer())
    return session


def values(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng([seed, *shape]).normal(0, 0.5, shape).astype(dtype)


def variable(*shape, seed=0, dtype=np.float32, **keywords):
    return tf.Variable(values(*shape, seed=seed, dtype=dtype), **keywords)


def mean_square(x):
    return tf.reduce_mean(tf.square(x - 0.3))


def small_loss():
    hidden = tf.layers.dense(tf.constant(values(16, 4)), 6, tf.tanh, name="hidden")
    return mean_square(tf.layers.dense(hidden, 2, name="output"))


def linear_loss(use_resource=True):
    """The cheapest graph with a layer, and the placeholder that scales its input."""
    scale = tf.placeholder_with_default(1.0, [], name="scale")
    with tf.name_scope("linear"):
        weights = variable(4, 3, use_resource=use_resource)
        output = tf.matmul(scale * values(16, 4), weights) + variable(3, use_resource=use_resource)
    return mean_square(output), scale


def writing(loss, global_step=None, **options):
    options = {"logdir": "run", "strict": True} | options
    return optimize_loss(loss, global_step, 0.05, "SGD", **options)


def finished(train_op, session):
    watcher = watcher_of(train_op)
    watcher.finish(session)
    return layerboard.read(watcher.logdir)


def trained(train_op, steps=1, feed=None):
    with started() as session:
        for _ in range(steps):
            session.run(train_op, feed)
        return finished(train_op, session)


def written(summaries, folder="own"):
    """The run that the stock `FileWriter` makes of these summaries, one a step."""
    with tf.summary.FileWriter(folder) as writer:
        for step, summary in enumerate(summaries):
            writer.add_summary(summary, step)
    return layerboard.read(folder)


def steps_of(run, tag):
    return list((run.stats | run.scalars)[tag].steps)
