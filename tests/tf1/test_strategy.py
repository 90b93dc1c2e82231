"""`MirroredStrategy` on two CPU devices, against one device that has the whole batch."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import layerboard
from layerboard import LayerboardWarning
from layerboard.tf1 import create_train_op, optimize_loss, summarize_layers, watcher_of
from tests.support.checks import assert_identical, assert_logged
from tests.tf1.graphs import finished, new_graph, steps_of, values, written

ROWS = np.array([[0, 1, 1, 2], [2, 3, 5, 5]])
LABELS = np.array([[0, 1, 2, 0], [1, 1, 0, 2]])
OPTIONS = {"logdir": "run", "every": 1, "strict": True}
RATE = 0.1


def start_at(*shape):
    return tf.constant_initializer(values(*shape))


def model(rows, labels, noise=0.0):
    """The loss, and each layer's output."""
    table = tf.get_variable("table/embeddings", [7, 4], initializer=start_at(7, 4))
    looked_up = tf.nn.embedding_lookup(table, rows)
    hidden = tf.layers.dense(
        looked_up, 6, tf.tanh, name="hidden", kernel_initializer=start_at(4, 6)
    )
    output = tf.layers.dense(
        tf.nn.dropout(hidden, rate=noise), 3, name="output", kernel_initializer=start_at(6, 3)
    )
    losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels=labels, logits=output)
    return tf.reduce_sum(losses), {"table": looked_up, "hidden": hidden, "output": output}


def on_one_device(steps):
    """For each step, the value of every tag."""
    with new_graph():
        loss, outputs = model(ROWS.ravel(), LABELS.ravel())
        wanted = {f"{name}/activations": output for name, output in outputs.items()}
        for variable in tf.trainable_variables():
            layer, name = variable.op.name.split("/")
            tag = f"{layer}/{'biases' if name == 'bias' else 'weights'}"
            gradient = tf.convert_to_tensor(tf.gradients(loss, variable)[0])
            wanted[tag], wanted[f"{tag}/gradients"] = variable, gradient
            wanted[f"{tag}/updates"] = -RATE * gradient
        update = tf.train.GradientDescentOptimizer(RATE).minimize(loss)
        with started() as session:
            return [(session.run((loss, wanted)), session.run(update))[0] for _ in range(steps)]


def mirrored(train, noise=0.0):
    strategy = tf.distribute.MirroredStrategy(["/cpu:0", "/cpu:1"])

    def step():
        replica = tf.distribute.get_replica_context().replica_id_in_sync_group
        loss, _ = model(tf.gather(ROWS, replica), tf.gather(LABELS, replica), noise)
        return train(loss, optimizer, global_step)

    with strategy.scope():
        optimizer = tf.train.GradientDescentOptimizer(RATE)
        global_step = tf.train.get_or_create_global_step()
        result = strategy.run(step)
    return result, strategy.experimental_local_results(result)


def started():
    session = tf.Session(config=tf.ConfigProto(device_count={"CPU": 2}))
    session.run(tf.global_variables_initializer())
    return session


def by_optimize_loss(loss, optimizer, step):
    return optimize_loss(loss, step, None, optimizer, **OPTIONS)


def by_create_train_op(loss, optimizer, step):
    return create_train_op(loss, optimizer, step, clip_gradient_norm=1e6, **OPTIONS)


def after_minimize_without_a_logdir(loss, optimizer, step):
    return (optimizer.minimize(loss, step), summarize_layers(loss, strict=True))[0]


def before_minimize(loss, optimizer, _):
    summarize_layers(loss, **OPTIONS)
    return optimizer.minimize(loss)


def with_pairs(loss, optimizer, step):
    pairs = optimizer.compute_gradients(loss)
    summarize_layers(loss, pairs, **OPTIONS)
    return optimizer.apply_gradients(pairs, step)


def assert_matches(run, expected, but=()):
    assert [each.name for each in run.layers] == ["table", "hidden", "output"]
    for step, (_, by_tag) in enumerate(expected):
        tags = {tag for tag in by_tag if not tag.endswith(but)}
        assert set(run.stats) == tags
        for tag in tags:
            assert_logged(run, tag, step, by_tag[tag], 1e-4)


@pytest.mark.parametrize(
    "train", [by_optimize_loss, by_create_train_op, before_minimize, with_pairs]
)
def test_a_run_has_the_numbers_of_the_whole_batch(train):
    train_op, fetches = mirrored(train)
    with started() as session:
        for _ in range(2):
            session.run(fetches)
        run = finished(train_op, session)
    expected = on_one_device(2)
    assert_matches(run, expected)
    assert steps_of(run, "hidden/weights") == [0, 1, 2]
    np.testing.assert_allclose(run.scalars["loss"].values, [loss for loss, _ in expected], 1e-5)
    norms = [
        np.sqrt(sum(np.sum(each**2) for tag, each in by_tag.items() if tag.endswith("gradients")))
        for _, by_tag in expected
    ]
    np.testing.assert_allclose(run.scalars["layerboard/gradient_norm"].values, norms, 1e-5)


def test_merge_all_has_them_too():
    _, fetches = mirrored(after_minimize_without_a_logdir)
    merged = tf.summary.merge_all()
    with started() as session:
        summaries = [session.run([merged, fetches])[0] for _ in range(2)]
    assert_matches(written(summaries), on_one_device(2), but="updates")


def test_training_with_dropout_is_unchanged():
    def weights_after(train):
        with new_graph():
            _, fetches = mirrored(train, noise=0.5)
            with started() as session:
                for _ in range(3):
                    session.run(fetches)
                copies = [each.values for each in tf.trainable_variables()]
                return tf.nest.flatten(session.run(copies))

    plain = weights_after(lambda loss, optimizer, _: optimizer.minimize(loss))
    assert_identical(weights_after(before_minimize), plain)


def test_a_nan_in_the_second_replica_is_logged_before_check_numerics_raises():
    def train(loss, optimizer, step):
        replica = tf.distribute.get_replica_context().replica_id_in_sync_group
        tf.get_variable("unused", [2])
        loss *= tf.gather(scales, replica)
        return create_train_op(loss, optimizer, step, **OPTIONS | {"every": 100})

    scales = tf.placeholder_with_default([1.0, 1.0], [2])
    train_op, fetches = mirrored(train)
    with started() as session:
        session.run(fetches)
        with (
            pytest.warns(LayerboardWarning, match="non-finite"),
            pytest.raises(tf.errors.InvalidArgumentError, match="LossTensor"),
        ):
            session.run(fetches, {scales: [1.0, np.nan]})
    run = layerboard.read(watcher_of(train_op).logdir)
    assert list(run.stats["output/biases/gradients"].nan) == [0, 3]
    assert run._tables[0].facts.disconnected == ["unused/weights"]


def test_a_loss_from_outside_the_replicas_gets_a_notice():
    _, losses = mirrored(lambda loss, *_: loss)
    with pytest.warns(LayerboardWarning, match="no layer is logged.*outside MirroredStrategy.run"):
        summarize_layers(tf.add_n(losses), strict=True)


def test_the_gradients_of_activations_are_those_of_the_whole_batch():
    with new_graph():
        loss, outputs = model(ROWS.ravel(), LABELS.ravel())
        with started() as session:
            expected = session.run(tf.gradients(loss, list(outputs.values())))
    result, fetches = mirrored(
        lambda loss, optimizer, step: optimize_loss(
            loss, step, None, optimizer, **OPTIONS, kinds="all"
        )
    )
    with started() as session:
        session.run(fetches)
        run = finished(result, session)
    for name, gradient in zip(outputs, expected, strict=True):
        assert_logged(run, f"{name}/activations/gradients", 0, gradient, 1e-4)
