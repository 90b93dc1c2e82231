"""The gradients that are read off the backward pass, against a backward pass of their own."""

import pytest
import tensorflow.compat.v1 as tf

from layerboard import LayerboardWarning
from layerboard.tf1 import create_train_op, optimize_loss, summarize_layers
from tests.support.checks import assert_identical, assert_logged
from tests.tf1.graphs import (
    mean_square,
    new_graph,
    small_loss,
    started,
    trained,
    values,
    variable,
    written,
)

OPTIONS = {"logdir": "run", "strict": True, "kinds": "all"}


def mixed():
    """A loss, and the outputs of its layers."""
    outputs = {}
    table = tf.get_variable("table/embeddings", initializer=values(7, 4))
    x = outputs["table"] = tf.nn.embedding_lookup(table, [[0, 1, 1, 6], [2, 3, 5, 5]])
    x = outputs["conv"] = tf.layers.conv2d(x[..., None], 3, 2, activation=tf.nn.relu, name="conv")
    x = outputs["norm"] = tf.layers.batch_normalization(x, training=True, name="norm")
    x = outputs["swish"] = tf.layers.dense(x, 3, tf.nn.swish, name="swish")
    outputs["branch"] = tf.layers.dense(x, 3, name="branch")
    x = tf.reshape(x + outputs["branch"], [6, 9])
    with tf.name_scope("plain"):  # whose sum leaves no op in the backward pass
        x = outputs["plain"] = tf.matmul(x[:1], variable(9, 4)) + variable(1, 4)
    x = outputs["gathered"] = tf.layers.dense(tf.tile(x, [3, 1]), 2, tf.tanh, name="gathered")
    x = outputs["last"] = tf.layers.dense(tf.gather(x, [0, 0]), 2, name="last")
    return mean_square(x) + 0.1 * tf.nn.l2_loss(table), outputs


def recurrent():
    first = tf.layers.dense(tf.constant(values(2, 3, 4)), 4, tf.tanh, name="first")
    states, _ = tf.nn.dynamic_rnn(tf.nn.rnn_cell.BasicRNNCell(3), first, dtype=tf.float32)
    last = tf.layers.dense(states, 2, name="last")
    return mean_square(last), {"first": first, "last": last}


def descent():
    return tf.train.GradientDescentOptimizer(0.1)


def by_minimize(loss):
    summarize_layers(loss, **OPTIONS)
    return descent().minimize(loss)


def by_a_scaler(loss):
    scaler = tf.mixed_precision.MixedPrecisionLossScaleOptimizer(descent(), 256.0)
    return create_train_op(loss, scaler, **OPTIONS)


def by_a_scale_of_the_users_own(loss):
    scaled = descent().compute_gradients(loss * 128)
    pairs = [(tf.convert_to_tensor(gradient) / 128, weight) for gradient, weight in scaled]
    summarize_layers(loss, pairs, **OPTIONS)
    return descent().apply_gradients(pairs)


def by_optimize_loss(loss, **options):
    return optimize_loss(loss, None, 0.1, "Adam", clip_gradients=0.01, **OPTIONS | options)


def expected_of(loss, outputs):
    gradients = map(tf.convert_to_tensor, tf.gradients(loss, list(outputs.values())))
    with started() as session:
        tags = (f"{name}/activations/gradients" for name in outputs)
        return session.run(dict(zip(tags, gradients, strict=True)))


def assert_all_logged(run, expected):
    kinds = {tag: each.kind for tag, each in run.stats.items()}
    assert {tag for tag in kinds if kinds[tag] == "activation_gradients"} == set(expected)
    for tag, gradient in expected.items():
        assert_logged(run, tag, 0, gradient, 1e-4)


@pytest.mark.parametrize(
    "train", [by_minimize, by_optimize_loss, by_a_scaler, by_a_scale_of_the_users_own]
)
def test_they_are_unscaled_and_unclipped(train):
    loss, outputs = mixed()
    run = trained(train(loss))
    assert_all_logged(run, expected_of(loss, outputs))


def test_they_are_in_a_fetched_summary():
    loss, outputs = mixed()
    summary = summarize_layers(loss, kinds=["activation_gradients"], strict=True)
    with started() as session:
        run = written([session.run(summary)])
    assert_all_logged(run, expected_of(loss, outputs))


@pytest.mark.parametrize("control_flow", ["v1", "v2"], indirect=True)
def test_they_pass_through_a_loop(control_flow):
    loss, outputs = recurrent()
    expected = expected_of(loss, outputs)
    assert_all_logged(trained(by_optimize_loss(loss, exclude="rnn*"), steps=30), expected)


def test_training_is_unchanged():
    def weights(**options):
        with new_graph():
            train_op = by_optimize_loss(mixed()[0], every=2, **options)
            with started() as session:
                for _ in range(4):
                    session.run(train_op)
                return session.run(tf.global_variables())

    assert_identical(weights(enabled=False), weights())


def test_a_backward_pass_that_cannot_be_read_gets_a_warning():
    loss, weights = small_loss(), tf.trainable_variables()
    pairs = list(zip(tf.gradients(loss, weights, name="backward"), weights, strict=True))
    with pytest.warns(LayerboardWarning, match="gradient of the output of hidden, output"):
        summarize_layers(loss, pairs, kinds="all")
