"""With a `logdir`, the train op writes a run by itself."""

import os
import tracemalloc

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import layerboard
from layerboard import LayerboardWarning
from layerboard.tf1 import create_train_op, summarize_layers, watcher_of
from tests.support.checks import assert_logged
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
)


def ops_run_by(session, fetch):
    metadata = tf.RunMetadata()
    session.run(fetch, options=tf.RunOptions(trace_level=3), run_metadata=metadata)
    nodes = (node for device in metadata.step_stats.dev_stats for node in device.node_stats)
    return {
        node.timeline_label.partition("= ")[2].partition("(")[0] for node in nodes if node.output
    }


def test_an_unsampled_step_calls_no_python_and_makes_no_summary():
    loss, _ = linear_loss()
    tf.summary.histogram("root", tf.sqrt(loss))
    train_op = writing(loss, every=2)
    with started() as session:
        sampled, unsampled = ops_run_by(session, train_op), ops_run_by(session, train_op)
    assert {"EagerPyFunc", "Sqrt", "L2Loss"} <= sampled - unsampled


@pytest.mark.parametrize("use_resource", [True, False])
def test_it_counts_steps_itself_without_a_global_step(use_resource):
    loss, _ = linear_loss(use_resource)
    train_op, weights = writing(loss, every=3), tf.trainable_variables()[0]
    with started() as session:
        history = []
        for _ in range(8):
            history.append(session.run(weights).copy())
            session.run(train_op)
        run = finished(train_op, session)
    assert tf.train.get_global_step() is None
    assert steps_of(run, "linear/weights") == [0, 3, 6, 8]
    assert_logged(run, "linear/weights", 6, history[6])
    assert_logged(run, "linear/weights/updates", 6, history[7] - history[6])


def test_the_default_schedule_thins_out():
    step = tf.Variable(9_890, trainable=False)
    run = trained(writing(linear_loss()[0], step, ignore="updates-too-small"), 1_200)
    opening = [9_890 + each for each in (0, 1, 2, 4, 8, 10, 16, 32, 64)]
    assert steps_of(run, "loss") == [*opening, 10_000, 11_000]


def test_a_step_that_another_op_counted_is_made_up_for():
    step = tf.train.get_or_create_global_step()
    train_op, other = writing(linear_loss()[0], step, every=4), step.assign_add(1).op
    with started() as session:
        for _ in range(5):
            session.run(other), session.run(train_op)
        assert steps_of(finished(train_op, session), "loss") == [5, 9]


def test_the_norm_is_the_whole_model_s_whatever_is_selected():
    loss = tf.reduce_sum(3 * variable(1, name="a") + 4 * variable(1, name="b"))
    run = trained(writing(loss, include="a", kinds="updates"))
    assert set(run.stats) == {"a/weights/updates"}
    assert run.scalars["layerboard/gradient_norm"].values[0] == pytest.approx(5)


def test_a_sparse_gradient_is_summed_and_not_densified():
    table = tf.Variable(tf.ones([2_000_000, 1]), name="table")
    train_op = writing(tf.reduce_sum(tf.gather(table, [7, 7, 7, 7])))
    with started() as session:
        tracemalloc.start()
        session.run(train_op)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        stats = finished(train_op, session).stats["table/weights/gradients"]
    assert (stats.norm[0], stats.max[0], stats.zeros[0]) == (4, 4, 1_999_999)
    assert peak < 4_000_000  # the table has 8 MB


def test_awkward_values():
    outlier = np.append(np.random.default_rng(0).normal(size=9_999), 10_000).astype(np.float32)
    arrays = {"huge": [1e25, 2e25], "constant": [3.0] * 4, "empty": [], "outlier": outlier}
    arrays["broken"] = [np.nan, np.inf, 1.0]
    variables = [tf.Variable(each, dtype=tf.float32, name=name) for name, each in arrays.items()]
    variables.append(tf.Variable([1e-9, 2e5], dtype=tf.bfloat16, name="narrow"))
    loss = tf.add_n([tf.cast(tf.reduce_sum(each), tf.float32) for each in variables])
    run = trained(writing(loss, ignore=["non-finite", "exploding", "precision"]))
    for name in ("huge", "constant", "outlier"):
        assert_logged(run, f"{name}/weights", 0, arrays[name])
    assert run.histograms["outlier/weights"].buckets[0][:, 2].max() < 2_000
    broken, narrow = run.stats["broken/weights"], run.stats["narrow/weights"]
    assert (broken.nan[0], broken.inf[0], broken.max[0]) == (1, 1, 1)
    assert (narrow.min[0], narrow.max[0]) == pytest.approx((1e-9, 2e5), rel=1e-2, abs=0)
    assert run.stats["empty/weights"].count[0] == 0


def test_the_graph_is_the_user_s_without_large_constants_and_written_once():
    data = tf.constant(values(1_000, 1_000), name="data")
    run = trained(writing(mean_square(tf.layers.dense(data[:2, :3], 2))), 3)
    (file,) = os.scandir(run.path)
    assert file.stat().st_size < 100_000
    assert sum(bool(each.graph_def) for each in tf.train.summary_iterator(file.path)) == 1
    nodes = {node.name: node for node in python_reader(run.path).graph.node}
    assert [each.size for each in nodes["data"].attr["value"].tensor.tensor_shape.dim] == [1000] * 2
    assert nodes["dense/BiasAdd"].input[0] == "dense/MatMul"
    edges = {name.lstrip("^").partition(":")[0] for node in nodes.values() for name in node.input}
    assert edges <= nodes.keys()
    assert not any("layerboard" in name for name in nodes)


def test_the_user_s_summaries_are_written_whether_made_before_or_after():
    loss, scale = linear_loss()
    weights = tf.trainable_variables()[0]
    tf.summary.scalar("loss", 2 * loss * scale)
    tf.summary.histogram("doubled", 2 * weights)
    tf.summary.image("picture", tf.reshape(weights, [1, 4, 3, 1]))
    tf.summary.text("note", tf.as_string(loss))
    train_op = create_train_op(
        loss, tf.train.AdamOptimizer(), summarize_gradients=True, logdir="run", every=2, strict=True
    )
    tf.summary.scalar("returned", train_op)
    with started() as session:
        losses = np.array([session.run(train_op, {scale: 3}) for _ in range(3)])
        run = finished(train_op, session)
        assert session.run(tf.train.get_global_step()) == 3
    assert run.scalars["loss"].values == pytest.approx(6 * losses)
    assert run.scalars["returned"].values == pytest.approx(losses)
    assert_logged(run, "doubled", 0, 2 * values(4, 3))
    assert steps_of(run, "summarize_grads/linear/Variable_gradient_norm") == [0, 2]
    assert "summarize_grads/linear/Variable_gradient" in run.histograms
    (file,) = os.scandir("run")
    tags = [value.tag for e in tf.train.summary_iterator(file.path) for value in e.summary.value]
    assert tags.count("note") == sum(tag.startswith("picture/image") for tag in tags) == 2


@pytest.mark.parametrize("use_resource", [True, False])
def test_the_user_s_scalars_have_every_step_and_the_weights_before_its_update(use_resource):
    loss, _ = linear_loss(use_resource)
    weights = tf.trainable_variables()[0]
    tf.summary.scalar("total", tf.reduce_sum(weights))
    train_op, expected = writing(loss, tf.train.get_or_create_global_step(), every=5), []
    for _ in range(2):  # the second session begins another run
        with started() as session:
            for _ in range(12):
                expected.append(session.run(weights).sum())
                session.run(train_op)
            run = finished(train_op, session)
        assert steps_of(run, "total") == list(range(12))
        assert run.scalars["total"].values == pytest.approx(expected[:12], 1e-5)
        assert steps_of(run, "OptimizeLoss/loss") == [0, 5, 10]


def test_summaries_that_the_step_cannot_give_are_skipped_with_a_notice():
    loss, _ = linear_loss()
    validation = tf.data.make_one_shot_iterator(tf.data.Dataset.range(5)).get_next()
    tf.summary.scalar("fed", loss + tf.placeholder(tf.float32, [], name="extra"))
    tf.summary.scalar("consuming", validation)
    tf.summary.scalar("metric", tf.metrics.mean(loss)[0])
    with pytest.warns(LayerboardWarning) as caught:
        train_op = writing(loss)
    fed, consuming, metric = (str(e.message) for e in caught if e.category is LayerboardWarning)
    assert "summary fed, because it needs a feed for extra" in fed
    assert "side effects" in consuming
    assert "local variable" in metric
    with started() as session:
        session.run(train_op)
        assert session.run(validation) == 0
        assert "OptimizeLoss/loss" in finished(train_op, session).scalars


def test_layers_behind_a_placeholder_s_default_need_no_feed():
    base = tf.layers.dense(tf.placeholder(tf.float32, [None, 5]), 3, trainable=False, name="base")
    cached = tf.placeholder_with_default(base, [None, 3])
    loss = mean_square(tf.layers.dense(cached, 2, name="head"))
    run = trained(writing(loss), feed={cached: values(4, 3)})
    assert [each.name for each in run.layers] == ["head"]


def test_under_a_monitored_session():
    class Finish(tf.train.SessionRunHook):
        def end(self, session):
            watcher_of(train_op).finish(session)

    train_op = writing(linear_loss()[0], tf.train.get_or_create_global_step(), every=2)
    tf.summary.scalar("late", tf.constant(1))
    hooks = [tf.train.StopAtStepHook(last_step=3), Finish()]
    with tf.train.MonitoredTrainingSession(hooks=hooks) as session:
        with pytest.warns(LayerboardWarning, match="late, because it was made after the train op"):
            session.run(train_op)
        while not session.should_stop():
            session.run(train_op)
    assert steps_of(layerboard.read("run"), "linear/weights") == [0, 2, 3]


def test_the_handle_needs_no_default_session():
    train_op = writing(linear_loss()[0], tf.train.get_or_create_global_step(), every=100)
    watcher = watcher_of(train_op)
    with tf.train.MonitoredSession() as session:
        for step in range(3):
            session.run(train_op)
            watcher.log(counted=step)
            watcher.sample()
        run = finished(train_op, session)
    assert steps_of(run, "counted") == steps_of(run, "linear/weights/updates") == [0, 1, 2]


def test_two_train_ops_keep_apart():
    loss, step = small_loss(), tf.train.get_or_create_global_step()
    first = writing(loss, step, variables=tf.trainable_variables("hidden"), name="First", every=2)
    second = writing(loss, step, name="Second", increment_global_step=False, every=2)
    with started() as session:
        for _ in range(3):
            session.run(first), session.run(second), session.run(second)
        one, other = finished(first, session), finished(second, session)
    assert other.path == os.path.join(one.path, "train_op_2")
    assert steps_of(one, "First/loss") == [0, 2]
    assert steps_of(other, "Second/loss") == [2, 4, 6]
    assert "Second/loss" not in one.scalars
    assert "First/loss" not in other.scalars


def test_summarize_layers_follows_the_train_op_of_its_loss():
    loss = small_loss()
    other = tf.train.AdamOptimizer().minimize(tf.nn.l2_loss(tf.trainable_variables()[0]))
    pairs = tf.train.AdamOptimizer().compute_gradients(loss)
    halved = [(gradient / 2, variable) for gradient, variable in pairs]
    train_op = tf.train.AdamOptimizer(0.01).apply_gradients(halved)
    summary = summarize_layers(loss, logdir="run", strict=True)
    with started() as session:
        session.run(other)
        handed, _, _ = session.run([halved[0][0], train_op, tf.summary.merge_all()])
        run = finished(summary, session)
    assert watcher_of(train_op) is watcher_of(summary)
    assert steps_of(run, "hidden/weights") == [0, 1]
    assert_logged(run, "hidden/weights/gradients", 0, handed)
    assert run.scalars["layerboard/learning_rate"].values[0] == pytest.approx(0.01)


@pytest.mark.parametrize("use_resource", [True, False])
@pytest.mark.parametrize(
    "kind", [tf.train.GradientDescentOptimizer, tf.train.AdamOptimizer, tf.train.AdagradOptimizer]
)
def test_summarize_layers_sees_a_sparse_gradient(kind, use_resource):
    table = variable(3, 1, name="table", use_resource=use_resource)
    loss = sum([tf.reduce_sum(tf.gather(table, [1, 1, 1, 1, 2]))])
    train_op = kind(0.01).minimize(loss)
    summarize_layers(loss, logdir="run", strict=True)
    assert_logged(trained(train_op), "table/weights/gradients", 0, [0, 4, 1])


@pytest.mark.parametrize("with_pairs", [False, True])
@pytest.mark.parametrize(
    ("clip", "clipped"),
    [
        (lambda each: tf.clip_by_global_norm(each, 2.5)[0], (1.5, 2)),
        (lambda each: [tf.clip_by_norm(one, 3.5) for one in each], (3, 3.5)),
        (lambda each: [tf.clip_by_value(each[0], -1, 1), each[1]], (1, 4)),
    ],
)
def test_summarize_layers_has_the_norm_from_before_the_user_s_clipping(clip, clipped, with_pairs):
    dense, table = variable(1, name="dense"), variable(2, 1, name="table")
    loss = tf.reduce_sum(3 * dense + 4 * tf.gather(table, [1]))
    pairs = list(zip(clip(tf.gradients(loss, [dense, table])), [dense, table], strict=True))
    train_op = tf.train.AdamOptimizer().apply_gradients(pairs)
    summarize_layers(loss, pairs if with_pairs else None, logdir="run", strict=True)
    run = trained(train_op)
    assert run.clipping == "after"
    assert run.scalars["layerboard/gradient_norm"].values == pytest.approx([5])
    assert_logged(run, "dense/weights/gradients", 0, [clipped[0]])
    assert_logged(run, "table/weights/gradients", 0, [0, clipped[1]])


@pytest.mark.parametrize(
    ("change", "clipping", "knows_norm"),
    [
        (lambda each: each, "before", True),
        (lambda each: tf.clip_by_norm(each, 1.0, name="limited"), "after", False),
        (lambda each: each / tf.maximum(tf.norm(each), 1.0), "after", False),
    ],
)
def test_pairs_that_were_changed_in_any_way_are_not_called_unclipped(change, clipping, knows_norm):
    loss, optimizer = tf.reduce_sum(3 * variable(2, name="w")), tf.train.AdamOptimizer()
    computed = optimizer.compute_gradients(loss, gate_gradients=optimizer.GATE_GRAPH)
    pairs = [(change(gradient), each) for gradient, each in computed]
    summarize_layers(loss, pairs, logdir="run", strict=True)
    run = trained(optimizer.apply_gradients(pairs))
    assert (run.clipping, run._tables[0].facts.norm_before_clipping) == (clipping, knows_norm)


def test_summarize_layers_asks_for_the_pairs_of_a_gradient_that_it_cannot_see():
    class Signs(tf.train.Optimizer):
        def _resource_apply_dense(self, gradient, variable):
            return variable.assign_sub(0.01 * tf.sign(gradient))

    loss = 2 * tf.reduce_sum(variable(5, name="w"))
    optimizer = Signs(use_locking=False, name="Signs")
    pairs = optimizer.compute_gradients(loss)
    train_op = optimizer.apply_gradients(pairs)
    with pytest.warns(LayerboardWarning, match="gradients of w are not logged"):
        blind = summarize_layers(loss, logdir="blind", strict=True)
    told = summarize_layers(loss, pairs, logdir="told", strict=True)
    with started() as session:
        session.run(train_op)
        assert_logged(finished(blind, session), "w/weights/updates", 0, [-0.01] * 5, 1e-4)
        assert_logged(finished(told, session), "w/weights/gradients", 0, [2] * 5)


def test_summarize_layers_gives_each_notice_once():
    loss = small_loss()
    tf.train.AdamOptimizer().minimize(loss)
    with pytest.warns(LayerboardWarning, match="matches no layer") as caught:
        summary = summarize_layers(loss, logdir="run", exclude="absent")
    assert sum(each.category is LayerboardWarning for each in caught) == 1
    with started() as session, pytest.warns(LayerboardWarning, match="no training step"):
        finished(summary, session)


def test_an_unused_layer_is_found_out():
    loss = small_loss()
    tf.layers.dense(tf.zeros([1, 3]), 2, name="forgotten")
    train_op = writing(loss)
    with pytest.warns(LayerboardWarning, match="no-gradient in forgotten"):
        run = trained(train_op, 17)
    assert [each.rule for each in watcher_of(train_op).findings] == ["no-gradient"]
    assert "forgotten/weights/gradients" not in run.stats


def test_the_rate_and_the_norm_of_clipping_are_followed_and_a_jump_gives_a_burst():
    loss, _ = linear_loss()
    rate, step = tf.placeholder(tf.float32, []), tf.train.get_or_create_global_step()
    true_norm = tf.linalg.global_norm(tf.gradients(loss, tf.trainable_variables()))
    optimizer = tf.train.GradientDescentOptimizer(rate)
    train_op = create_train_op(
        loss,
        optimizer,
        step,
        logdir="run",
        strict=True,
        transform_grads_fn=lambda pairs: list(
            zip(
                tf.clip_by_global_norm([g for g, _ in pairs], 0.5)[0],
                [v for _, v in pairs],
                strict=True,
            )
        ),
    )
    with started() as session:
        norms = []
        for number in range(80):
            norms.append(session.run(true_norm))
            session.run(train_op, {rate: 2**-7 if number == 70 else 2**-10})
        run = finished(train_op, session)
    assert steps_of(run, "linear/weights/updates")[-5:] == [64, 71, 72, 73, 75]
    chart = run.scalars["layerboard/learning_rate"]
    assert chart.steps[chart.values > 2**-10].tolist() == [70]
    assert run.scalars["layerboard/gradient_norm"].values == pytest.approx(norms, rel=1e-4)
