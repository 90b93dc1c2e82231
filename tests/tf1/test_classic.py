"""`optimize_loss` and `create_train_op` beside tf-slim's."""

import importlib
import inspect

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from tensorflow.python.framework import ops

import layerboard.tf1 as ours
from tests.support.checks import assert_identical
from tests.tf1 import models
from tests.tf1.graphs import mean_square, new_graph, started, values, variable


@pytest.fixture(autouse=True)
def slim(monkeypatch):
    """tf-slim looks for two classes where TensorFlow no longer keeps them."""
    monkeypatch.setattr(ops, "Tensor", tf.Tensor, raising=False)
    monkeypatch.setattr(ops, "IndexedSlices", tf.IndexedSlices, raising=False)
    import tf_slim

    return tf_slim


def network():
    """With a sparse gradient, a variable that has none, and an update op."""
    with tf.name_scope("d"):
        table, kernel = variable(5, 4, name="table"), variable(4, 2, name="kernel")
    variable(2, name="unused")
    calls = tf.Variable(0.0, trainable=False, name="calls")
    tf.add_to_collection(tf.GraphKeys.UPDATE_OPS, calls.assign_add(1.0))
    return mean_square(3 * tf.matmul(tf.gather(table, [3, 0, 1]), kernel))


def named(name):
    return next(each for each in tf.global_variables() if each.op.name == name)


def outcome(build, model=lambda: (network(), None)):
    """The losses, the variables by name and the summaries by tag, after three steps."""
    with new_graph():
        loss, feed = model()
        train_op = build(loss)
        assert isinstance(train_op, tf.Tensor)
        classic = tf.get_collection(tf.GraphKeys.SUMMARIES, "(?!layerboard)")
        with started() as session:
            losses = [session.run(train_op, feed) for _ in range(3)]
            state = session.run({each.name: each for each in tf.global_variables()})
            summary = tf.Summary.FromString(b"".join(session.run(classic, feed)))
        collected = [each.name for each in tf.get_collection(tf.GraphKeys.TRAIN_OP)]
        return losses, state, {each.tag: each for each in summary.value}, collected


def assert_same(mine, theirs):
    assert_identical(mine[0], theirs[0])
    assert mine[1].keys() == theirs[1].keys()
    assert_identical(mine[1].values(), [theirs[1][name] for name in mine[1]])
    assert mine[2:] == theirs[2:]


def halved(pairs):
    return [(each if each is None else 0.5 * tf.convert_to_tensor(each), v) for each, v in pairs]


def decay(rate, step):
    return tf.train.exponential_decay(rate, step, 1, 0.5)


def step():
    return tf.train.get_or_create_global_step()


EVERYTHING = ["loss", "learning_rate", "gradients", "gradient_norm", "global_gradient_norm"]
OPTIMIZE_LOSS = {
    **{
        name: lambda name=name: {"optimizer": name}
        for name in ("Adagrad", "Adam", "Ftrl", "Momentum", "RMSProp", "SGD")
    },
    "class": lambda: {"optimizer": tf.train.AdadeltaOptimizer, "name": "Fit"},
    "instance": lambda: {"optimizer": tf.train.AdamOptimizer(0.3), "learning_rate": None},
    "function": lambda: {"optimizer": lambda rate: tf.train.MomentumOptimizer(rate, 0.5)},
    "function of nothing": lambda: {
        "optimizer": lambda: tf.train.AdagradOptimizer(0.2),
        "learning_rate": None,
    },
    "tensor rate": lambda: {"learning_rate": tf.constant(0.2), "learning_rate_decay_fn": decay},
    "decay": lambda: {"learning_rate_decay_fn": decay, "summaries": EVERYTHING},
    "noise, multipliers, clipping": lambda: {
        "gradient_noise_scale": 0.5,
        "gradient_multipliers": {named("d/table"): 3.0, "d/kernel:0": 0.1, "other": 9.0},
        "clip_gradients": 0.7,
        "summaries": ["gradient_norm"],
    },
    "sparse multiplier and clipping": lambda: {
        "gradient_multipliers": {"d/table:0": 7.0},
        "clip_gradients": 0.25,
    },
    "clipping function": lambda: {"clip_gradients": halved, "summaries": EVERYTHING},
    "some variables": lambda: {"variables": [named("d/kernel")], "update_ops": [], "summaries": []},
    "no increment": lambda: {"increment_global_step": False, "colocate_gradients_with_ops": True},
    "the graph's step": lambda: {"global_step": None},
}
CREATE_TRAIN_OP = {
    "defaults": dict,
    "no step": lambda: {"global_step": None, "check_numerics": False},
    "own step": lambda: {"global_step": tf.Variable(5, trainable=False, name="counter")},
    "multipliers and clipping": lambda: {
        "gradient_multipliers": {"d/kernel": 4.0, named("d/table"): tf.constant(0.5)},
        "clip_gradient_norm": 0.25,
        "variables_to_train": [named("d/kernel")],
        "summarize_gradients": True,
    },
    "summaries": lambda: {
        "summarize_gradients": True,
        "gradient_multipliers": {"d/table": 2.0},
        "update_ops": [],
        "gate_gradients": tf.train.Optimizer.GATE_GRAPH,
        "aggregation_method": tf.AggregationMethod.EXPERIMENTAL_TREE,
        "colocate_gradients_with_ops": True,
    },
}


def call_optimize_loss(function, changes, **options):
    def build(loss):
        usual = {"loss": loss, "global_step": step(), "learning_rate": 0.1, "optimizer": "SGD"}
        return function(**usual | changes(), **options)

    return build


def call_create_train_op(function, changes, **options):
    return lambda loss: function(loss, tf.train.AdamOptimizer(0.1), **changes(), **options)


@pytest.mark.parametrize("case", OPTIMIZE_LOSS)
def test_optimize_loss_does_what_slim_does(slim, case):
    mine = outcome(call_optimize_loss(ours.optimize_loss, OPTIMIZE_LOSS[case], strict=True))
    assert_same(mine, outcome(call_optimize_loss(slim.optimize_loss, OPTIMIZE_LOSS[case])))


@pytest.mark.parametrize("case", CREATE_TRAIN_OP)
def test_create_train_op_does_what_slim_does(slim, case):
    changes = CREATE_TRAIN_OP[case]
    mine = outcome(call_create_train_op(ours.create_train_op, changes, strict=True))
    assert_same(mine, outcome(call_create_train_op(slim.learning.create_train_op, changes)))


@pytest.mark.parametrize("model", [models.convolutional, lambda: models.transformer(blocks=1)])
def test_a_train_op_that_writes_trains_bit_for_bit_as_slim_s(slim, model):
    def changes():
        return {"optimizer": "Adam", "learning_rate": 1e-3, "summaries": []}

    options = {"logdir": "run", "every": 2, "strict": True}
    mine = outcome(call_optimize_loss(ours.optimize_loss, changes, **options), model)
    assert_same(mine, outcome(call_optimize_loss(slim.optimize_loss, changes), model))


def test_the_signatures_are_the_classic_ones(slim):
    for mine, theirs in (
        (ours.optimize_loss, slim.optimize_loss),
        (ours.create_train_op, slim.learning.create_train_op),
    ):
        classic = [
            p
            for p in inspect.signature(mine).parameters.values()
            if p.kind == p.POSITIONAL_OR_KEYWORD
        ]
        expected = inspect.signature(theirs).parameters.values()
        assert [(p.name, p.default) for p in classic] == [(p.name, p.default) for p in expected]


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        (lambda: {"learning_rate": 1}, ValueError, "learning_rate.*not 1"),
        (lambda: {"learning_rate": -0.1}, ValueError, "not -0.1"),
        (lambda: {"learning_rate": tf.ones([2])}, ValueError, "scalar tensor"),
        (lambda: {"learning_rate": None}, ValueError, "needs a learning_rate"),
        (lambda: {"optimizer": "adam"}, ValueError, "'adam'.*Adam"),
        (lambda: {"optimizer": lambda rate: "Adam"}, ValueError, "'Adam' is not"),
        (lambda: {"optimizer": tf.keras.optimizers.legacy.SGD()}, ValueError, "Keras"),
        (lambda: {"clip_gradients": 1}, ValueError, "float or a function, not 1"),
        (lambda: {"summaries": ["weights"]}, ValueError, "'weights'.*gradient_norm"),
        (lambda: {"variables": []}, ValueError, "variables"),
        (lambda: {"variables": [named("unused")], "summaries": []}, ValueError, "No gradients"),
        (lambda: {"loss": tf.ones([2])}, ValueError, "scalar"),
        (lambda: {"global_step": tf.Variable(0.0)}, TypeError, "integer"),
    ],
)
def test_optimize_loss_raises_what_slim_raises(slim, changes, error, message):
    with new_graph(), pytest.raises(error, match=message):
        call_optimize_loss(ours.optimize_loss, changes)(network())
    with new_graph(), pytest.raises(error):
        call_optimize_loss(slim.optimize_loss, changes)(network())


def test_decay_needs_a_step():
    with pytest.raises(ValueError, match="needs a global_step"):
        ours.optimize_loss(network(), None, 0.1, "SGD", learning_rate_decay_fn=decay)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        (lambda: {"variables_to_train": []}, AssertionError, "no variables"),
        (lambda: {"variables_to_train": [named("calls")]}, AssertionError, "calls.*not trainable"),
        (lambda: {"gradient_multipliers": {"unused": 2.0}}, ValueError, "names unused"),
        (lambda: {"gradient_multipliers": [2.0]}, ValueError, "must be a dict"),
    ],
)
def test_create_train_op_raises_what_slim_raises(slim, changes, error, message):
    with new_graph(), pytest.raises(error, match=message):
        call_create_train_op(ours.create_train_op, changes)(network())
    with new_graph(), pytest.raises(error):
        call_create_train_op(slim.learning.create_train_op, changes)(network())


def test_a_nan_loss_raises_and_leaves_the_weights_alone():
    weights = variable(3)
    train_op = ours.create_train_op(tf.reduce_sum(weights) * np.nan, tf.train.AdamOptimizer())
    with started() as session:
        with pytest.raises(tf.errors.InvalidArgumentError, match="LossTensor is inf or nan"):
            session.run(train_op)
        assert_identical([session.run(weights)], [values(3)])


@pytest.mark.parametrize(
    ("call", "changes"),
    [
        (call_optimize_loss, {"clip_gradients": 0.25}),
        (call_create_train_op, {"clip_gradient_norm": 0.25}),
    ],
)
def test_repeated_rows_are_clipped_as_slim_clips_them(slim, call, changes):
    def model():
        return mean_square(5 * tf.gather(variable(5, 4), [3, 3, 0, 3, 1, 0])), None

    is_slims = call is call_create_train_op
    mine = ours.create_train_op if is_slims else ours.optimize_loss
    theirs = slim.learning.create_train_op if is_slims else slim.optimize_loss
    # The logged norms are the true ones, so only the training is compared.
    results = [outcome(call(each, lambda: changes), model)[:2] for each in (mine, theirs)]
    assert_same(*results)


def test_the_logged_norm_of_a_row_looked_up_four_times_is_four():
    table = tf.Variable(tf.zeros([10, 1]), name="table")
    loss = tf.reduce_sum(tf.gather(table, [2, 2, 2, 2]))
    train_op = ours.optimize_loss(loss, None, 1.0, "SGD", clip_gradients=3.0)
    with started() as session:
        summary = tf.Summary.FromString(session.run([tf.summary.merge_all(), train_op])[0])
        assert session.run(table)[2, 0] == -4  # by the original's count, the norm is 2
    scalars = {each.tag: each.simple_value for each in summary.value}
    assert (
        scalars["OptimizeLoss/global_norm/gradient_norm"]
        == scalars["layerboard/gradient_norm"]
        == 4
    )


@pytest.mark.parametrize(
    ("arguments", "keywords"),
    [
        ((), {"transform_grads_fn": halved, "summarize_gradients": True}),
        ((None, None, None, halved), {}),
        ((None, None, None, None, True, tf.train.Optimizer.GATE_OP, None, False, False), {}),
    ],
)
def test_create_train_op_also_does_what_contrib_training_does(slim, arguments, keywords):
    def build(function):
        return lambda loss: function(loss, tf.train.AdamOptimizer(0.1), *arguments, **keywords)

    theirs = importlib.import_module("tf_slim.training.training").create_train_op
    assert_same(outcome(build(ours.create_train_op)), outcome(build(theirs)))


def test_switched_off_the_graph_is_slim_s_and_merge_all_can_be_fetched(slim):
    mine = outcome(call_optimize_loss(ours.optimize_loss, dict, logdir="run", enabled=False))
    assert_same(mine, outcome(call_optimize_loss(slim.optimize_loss, dict)))
    ours.summarize_layers(loss := network(), enabled=False)
    train_op = tf.train.AdamOptimizer().minimize(loss)
    assert not [op for op in train_op.graph.get_operations() if "PyFunc" in op.type]
    with started() as session:
        assert session.run([tf.summary.merge_all(), train_op])[0] == b""
    assert ours.watcher_of(train_op).findings == []


def test_a_classic_histogram_takes_nan():
    loss = tf.reduce_sum(variable(3, name="w") * [1.0, np.nan, 2.0])
    ours.optimize_loss(loss, None, 0.1, "SGD", summaries=["gradients"], ignore="non-finite")
    with started() as session:
        summary = tf.Summary.FromString(session.run(tf.summary.merge_all()))
    (histogram,) = (each.histo for each in summary.value if each.tag.endswith("gradients/w_0"))
    assert (histogram.num, histogram.min, histogram.max) == (2, 1, 2)


def test_noise_multipliers_and_norms_work_in_float64():
    weights = variable(3, dtype=np.float64)
    loss = tf.reduce_sum(weights) + tf.cast(tf.reduce_sum(variable(2)), tf.float64)
    descent = tf.train.GradientDescentOptimizer(1.0)
    train_op = ours.optimize_loss(loss, None, None, descent, 1e-12, {weights: 0.1})
    with started() as session:
        session.run([train_op, tf.summary.merge_all()])
        assert session.run(weights) == pytest.approx(values(3, dtype=np.float64) - 0.1, abs=1e-11)
