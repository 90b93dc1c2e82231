"""What old scripts do around their train op."""

import os

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import layerboard
from layerboard import LayerboardWarning
from layerboard.tf1 import create_train_op, summarize_layers, watcher_of
from tests.support.checks import assert_identical, assert_logged
from tests.support.tensorboard_readers import python_reader
from tests.tf1.graphs import (
    finished,
    linear_loss,
    mean_square,
    small_loss,
    started,
    steps_of,
    trained,
    values,
    variable,
    writing,
    written,
)


def descent():
    return tf.train.GradientDescentOptimizer(0.05)


def minimizing(loss, **options):
    summarize_layers(loss, strict=True, **options)
    return descent().minimize(loss)


def with_pairs(loss):
    pairs = descent().compute_gradients(loss)
    summarize_layers(loss, pairs, strict=True)
    return descent().apply_gradients(pairs)


@pytest.mark.usefixtures("control_flow")
@pytest.mark.parametrize("control_flow", ["v1", "v2"], indirect=True)
@pytest.mark.parametrize("build", [writing, minimizing])
@pytest.mark.parametrize("logdir", ["run", None])
def test_an_imported_meta_graph_trains_on_and_logs_nothing(build, logdir):
    output = values(2, 4) @ variable(4, 3)
    looped = tf.while_loop(lambda i, x: i < 2, lambda i, x: (i + 1, tf.sin(x)), (0, output))[1]
    loss = mean_square(looped)
    tf.summary.scalar("layerboard/own", loss)
    train_op, merged = build(loss, logdir=logdir), tf.summary.merge_all()
    with started() as session:
        tf.train.Saver().save(session, "./saved")
        with tf.Graph().as_default() as copy, tf.Session() as other:
            tf.train.import_meta_graph("./saved.meta").restore(other, "./saved")
            other.run([train_op.name, merged.name, tf.summary.merge_all()])
            continued = other.run(loss.name)
        assert not os.path.exists("run")
        assert not any("PyFunc" in op.type for op in copy.get_operations())
        session.run(train_op)
        assert session.run(loss) == continued


@pytest.mark.parametrize(
    "build", [with_pairs, lambda loss: create_train_op(loss, descent(), strict=True)]
)
def test_gradients_that_wait_for_the_update_ops_do_not_make_the_summaries_run_them(build):
    mode = tf.placeholder_with_default(True, [])
    loss = mean_square(tf.layers.batch_normalization(tf.constant(values(8, 3)), training=mode))
    (slope,) = tf.gradients(loss, tf.trainable_variables()[0])
    with tf.control_dependencies(tf.get_collection(tf.GraphKeys.UPDATE_OPS)):
        build(loss)
    with started() as session:
        before = session.run(tf.global_variables())
        summary, gradient = session.run([tf.summary.merge_all(), slope])
        assert_identical(before, session.run(tf.global_variables()))
    assert_logged(written([summary]), "batch_normalization/weights/gradients", 0, gradient)


@pytest.mark.usefixtures("control_flow")
@pytest.mark.parametrize("control_flow", ["v1", "v2"], indirect=True)
def test_the_summaries_of_queues_and_branches_are_written():
    loss, scale = linear_loss()
    queue = tf.FIFOQueue(4, tf.float32, [])
    tf.summary.scalar("full", queue.size())
    tf.summary.scalar("sparsity", tf.nn.zero_fraction(scale * [0.0, 1, 2, 3]))
    tf.summary.scalar("branch", tf.cond(scale > 0, lambda: tf.constant(7.0), lambda: scale - 1))
    train_op = writing(loss, every=2)
    with started() as session:
        session.run(queue.enqueue(1.0))
        for each in (1, 1, 0):
            session.run(train_op, {scale: each})
        run = finished(train_op, session)
    logged = [list(run.scalars[tag].values) for tag in ("full", "sparsity", "branch")]
    assert logged == [[1, 1, 1], [0.25, 0.25, 1], [7, 7, -1]]


def test_the_user_s_loss_summary_stands_when_the_loss_is_not_finite():
    loss, scale = linear_loss()
    tf.summary.scalar("loss", tf.constant(7.0))
    with pytest.warns(LayerboardWarning, match="non-finite"):
        run = trained(writing(loss), feed={scale: np.nan})
    assert list(run.scalars["loss"].values) == [7]


def test_a_stray_item_among_the_summaries_ends_no_run():
    train_op = writing(linear_loss()[0], strict=False)
    tf.add_to_collection(tf.GraphKeys.SUMMARIES, None)
    with pytest.warns(LayerboardWarning, match="could not write the graph's own summaries"):
        assert steps_of(trained(train_op, 2), "linear/weights/updates") == [0, 1]


def test_one_bad_summary_costs_no_other():
    loss, _ = linear_loss()
    tf.summary.scalar("bad", tf.placeholder_with_default([1.0, 2.0], None))
    tf.summary.histogram("good", loss)
    with pytest.warns(LayerboardWarning, match="could not write the summary bad"):
        assert "good" in trained(writing(loss, strict=False)).histograms


@pytest.mark.parametrize("build", [writing, minimizing])
@pytest.mark.parametrize("use_resource", [True, False])
def test_variables_that_another_op_maintains_are_not_forgotten_ones(build, use_resource):
    loss = small_loss()
    target, rival, _ = (
        variable(2, name=name, use_resource=use_resource) for name in ("target", "rival", "unused")
    )
    train_op = build(loss, logdir="run")
    target.assign(tf.trainable_variables()[3])
    descent().minimize(mean_square(rival))
    tf.train.Saver()
    run = trained(train_op)
    assert run._tables[0].facts.disconnected == ["unused/weights"]
    frozen = {each.name for each in run.layers if not each.parameters[0].trainable}
    assert frozen == {"target", "rival"}
    assert "rival/weights/updates" not in run.stats


def test_a_second_train_op_of_the_loss_gets_a_notice_or_a_run_of_its_own():
    loss = small_loss()
    halves = [descent().compute_gradients(loss, tf.trainable_variables(each)) for each in "ho"]
    train_op = tf.group(*map(descent().apply_gradients, halves))
    with pytest.warns(LayerboardWarning, match="minimizes the same loss"):
        whole = summarize_layers(loss, halves[0] + halves[1], logdir="whole", strict=True)
    apart = [summarize_layers(loss, each, logdir="apart", strict=True) for each in halves]
    with started() as session:
        session.run(train_op)
        runs = [finished(each, session) for each in (whole, *apart)]
    updated = [{e.layer for e in run.stats.values() if e.kind == "updates"} for run in runs]
    assert updated == [{"hidden"}, {"hidden"}, {"output"}]


def test_the_train_op_of_one_term_is_not_that_of_the_sum():
    weights = variable(2, name="w")
    first, second = tf.reduce_sum(2 * weights), tf.reduce_sum(3 * weights)
    total = first + second
    descent().minimize(first)
    train_op = descent().minimize(total, gate_gradients=tf.train.Optimizer.GATE_NONE)
    summarize_layers(total, logdir="run", strict=True)
    assert_logged(trained(train_op), "w/weights/gradients", 0, [5, 5])


def test_sessions_that_take_turns_are_not_mixed_in_one_run():
    loss, scale = linear_loss()
    train_op = writing(loss, tf.train.get_or_create_global_step(), every=1)
    with started() as older, started() as newer:
        for _ in range(3):
            older.run(train_op, {scale: 2})
        losses = [newer.run(train_op)]
        with pytest.warns(LayerboardWarning, match="a newer one has run the same train op"):
            older.run(train_op, {scale: 2})
        for _ in range(4):
            losses.append(newer.run(train_op))
            older.run(train_op, {scale: 2})
        watcher_of(train_op).finish(older)
        run = finished(train_op, newer)
    assert steps_of(layerboard.read("run"), "linear/weights") == [0, 1, 2]
    assert steps_of(run, "linear/weights") == [0, 1, 2, 3, 4, 5]
    assert np.array_equal(run.scalars["loss"].values, losses)


def test_attaching_too_late_is_told_at_the_first_step():
    loss, _ = linear_loss()
    train_op = descent().minimize(loss)
    with started() as session:
        summarize_layers(loss, logdir="run")
        with pytest.warns(LayerboardWarning, match="before any session has run"):
            session.run(train_op)


def test_merging_too_early_gets_a_warning():
    loss, _ = linear_loss()
    tf.summary.scalar("cost", loss)
    merged = tf.summary.merge_all()
    train_op = minimizing(loss)
    with started() as session:
        session.run([train_op, merged])
        with pytest.warns(LayerboardWarning, match="merged before layerboard"):
            watcher_of(train_op).finish(session)


def test_a_loss_may_wait_for_another_train_op():
    first = create_train_op(mean_square(variable(2, name="a")), descent(), None)
    later = variable(2, name="b")
    with tf.control_dependencies([first]):
        loss = mean_square(later.read_value())
    second = create_train_op(loss, descent(), None, variables_to_train=[later])
    fetches = [second, tf.get_collection(tf.GraphKeys.SUMMARIES)]
    with started() as session:
        summaries = session.run(fetches, options=tf.RunOptions(timeout_in_ms=60_000))[1]
    assert b"b/weights" in summaries[1]


def test_the_layers_of_two_losses_can_be_merged():
    loss = small_loss()
    for scope in ("hidden", "output"):
        create_train_op(loss, descent(), variables_to_train=tf.trainable_variables(scope))
    with started() as session, pytest.warns(LayerboardWarning, match="add only their histograms"):
        run = written([session.run(tf.summary.merge_all())])
    assert {"hidden/weights/gradients", "output/weights/gradients"} < set(run.histograms)
    assert "hidden/weights/gradients" in run.stats


def test_a_summary_of_the_user_s_may_have_one_of_our_tags():
    loss, _ = linear_loss()
    with tf.name_scope("linear/"):
        tf.summary.histogram("weights", [5.0, 7.0])
        tf.summary.histogram("weights", [9.0])
    summarize_layers(loss, logdir="run", strict=True)
    train_op = descent().minimize(loss)
    with started() as session:
        own = written([session.run(tf.summary.merge([tf.summary.merge_all()]))])
    assert own.histograms["linear/weights"].buckets[0][:, 2].sum() == 2
    assert own.stats["linear/weights"].count[0] == 12
    run = trained(train_op)
    assert python_reader("run").steps("linear/weights") == [0, 1]
    assert_logged(run, "linear/weights", 0, values(4, 3))
    assert_logged(run, "linear/weights_1", 0, [5, 7])
    assert_logged(run, "linear/weights_1_1", 0, [9])
