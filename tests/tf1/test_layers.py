"""Which layers are found in a graph, what they are called, and what their outputs are."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from tf_keras import activations

from layerboard import LayerboardWarning
from layerboard.tf1 import optimize_loss, summarize_layers
from tests.support.checks import assert_logged
from tests.tf1.graphs import (
    mean_square,
    small_loss,
    started,
    trained,
    values,
    variable,
    writing,
    written,
)


def summarized(output, expected=None, **options):
    """Summarize a graph that ends in `output`, and check some tags against their tensors."""
    summary = summarize_layers(mean_square(output), strict=True, **options)
    with started() as session:
        serialized, arrays = session.run([summary, expected or {}])
    run = written([serialized])
    for tag, array in arrays.items():
        assert_logged(run, tag, 0, array)
    return run


def tensors_of(run):
    return {tag for tag, each in run.stats.items() if each.kind in ("weights", "activations")}


def whole(*layers):
    return {f"{layer}/{part}" for layer in layers for part in ("weights", "biases", "activations")}


def inputs(*shape):
    return tf.constant(values(*shape, seed=9))


def test_functions_and_objects_of_tf_layers():
    first = tf.layers.conv2d(inputs(2, 6, 6, 1), 3, 3, activation=tf.nn.relu)
    convolution = tf.layers.Conv2D(4, 3, activation=tf.tanh, name="second")
    second = convolution(tf.layers.max_pooling2d(first, 1, 1))
    third = tf.layers.dense(tf.layers.flatten(second), 5)
    dense = tf.layers.Dense(2, tf.nn.softmax, name="head")
    head = dense(tf.nn.elu(third))
    expected = {
        "conv2d/activations": first,
        "second/activations": second,
        "second/weights": convolution.kernel,
        "dense/activations": third,
        "head/activations": head,
        "head/biases": dense.bias,
        "head/weights/gradients": tf.gradients(mean_square(head), dense.kernel)[0],
    }
    run = summarized(head, expected)
    assert tensors_of(run) == whole("conv2d", "second", "dense", "head")
    assert [
        (each.name, each.type, each.activation, each.followed_by, each.output_shape, each.inputs)
        for each in run.layers
    ] == [
        ("conv2d", "Conv2D", "relu", None, (2, 4, 4, 3), ()),
        ("second", "Conv2D", "tanh", None, (2, 2, 2, 4), ("conv2d",)),
        ("dense", "Dense", None, "elu", (2, 5), ("second",)),
        ("head", "Dense", "softmax", None, (2, 2), ("dense",)),
    ]
    assert [run.stats[f"{each.name}/activations"].units[0] for each in run.layers] == [3, 4, 5, 2]


def test_activations_of_several_ops_and_unknown_ones():
    functions = {
        "silu": tf.nn.swish,
        "gelu": activations.gelu,
        "gelu_1": lambda x: activations.gelu(x, approximate=True),
        "leaky_relu": lambda x: tf.maximum(x, 0.1 * x),
        "odd": lambda x: 2 * tf.sin(x),
    }
    x, expected = inputs(2, 3, 4), {}
    for name, function in functions.items():
        x = expected[f"{name}/activations"] = tf.layers.dense(x, 4, function, name=name)
    run = summarized(x, expected)
    assert [each.activation for each in run.layers] == ["silu", "gelu", "gelu", "leaky_relu", None]


def test_other_convolutions_and_layers_without_a_bias():
    x, expected = inputs(2, 6, 6, 2), {}
    for name, build in {
        "dilated": lambda x, name: tf.layers.conv2d(x, 2, 2, dilation_rate=2, name=name),
        "separable": lambda x, name: tf.layers.separable_conv2d(x, 3, 2, name=name),
        "up": lambda x, name: tf.layers.conv2d_transpose(x, 2, 2, name=name),
        "line": lambda x, name: tf.layers.conv1d(x[:, 0], 3, 2, use_bias=False, name=name),
        "plain": lambda x, name: tf.layers.dense(x, 2, tf.tanh, use_bias=False, name=name),
    }.items():
        x = expected[f"{name}/activations"] = build(x, name)
    run = summarized(x, expected)
    types = ["Conv2D", "SeparableConv2D", "Conv2DTranspose", "Conv1D", "Dense"]
    assert [each.type for each in run.layers] == types
    assert {"separable/depthwise_kernel", "separable/pointwise_kernel"} < tensors_of(run)


def test_a_softmax_that_the_loss_goes_round_is_still_the_output():
    head = tf.layers.dense(inputs(4, 3), 5, tf.nn.softmax, name="head")
    run = summarized(head.op.inputs[0], {"head/activations": head})
    assert run.layers[0].activation == "softmax"


@pytest.mark.parametrize("shape", [(8, 3), (2, 4, 4, 3)])
def test_normalization_without_its_running_statistics(shape):
    mode = tf.placeholder_with_default(True, [])
    x, expected = inputs(*shape), {}
    for name, training in {"training": True, "frozen": False, "switched": mode}.items():
        x = tf.layers.batch_normalization(x, training=training, name=name)
        expected[f"{name}/activations"] = x
        x = tf.nn.relu(x)
    x = expected["across/activations"] = tf.keras.layers.LayerNormalization(name="across")(x)
    run = summarized(x, expected)
    assert tensors_of(run) == whole("training", "frozen", "switched", "across")
    assert {each.kind for each in run.layers} == {"normalization"}
    assert run.layers[0].followed_by == "relu"


def test_normalization_by_hand():
    x, expected = inputs(2, 4, 4, 3), {}
    for name, normalize in {
        "fused": lambda x, scale, offset, *_: tf.nn.fused_batch_norm(x, scale, offset)[0],
        "plain": lambda x, s, o, mean, spread: tf.nn.batch_normalization(x, mean, spread, o, s, 1),
        "own": lambda x, s, o, mean, spread: (x - mean) / tf.sqrt(spread + 1) * s + o,
    }.items():
        with tf.name_scope(name):
            offset, scale = variable(3, seed=1), variable(3, seed=2)
            x = normalize(x, scale, offset, *tf.nn.moments(x, [0, 1, 2]))
        expected |= {f"{name}/weights": scale, f"{name}/biases": offset, f"{name}/activations": x}
    assert {each.kind for each in summarized(x, expected).layers} == {"normalization"}


@pytest.mark.parametrize("use_resource", [True, False])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_hand_written_layers_are_named_by_role(use_resource, dtype):
    def make(*shape, **keywords):
        return variable(*shape, dtype=dtype, use_resource=use_resource, **keywords)

    with tf.name_scope("words"):
        table = make(9, 4)
        words = tf.nn.embedding_lookup(table, [1, 1, 5])
    with tf.name_scope("linear"):
        biases, weights = make(3), make(4, 3)
        linear = tf.matmul(words, weights) + biases
    outside = make(3, 5)
    with tf.name_scope("outer"), tf.name_scope("inner"):
        inner = tf.nn.relu(tf.nn.xw_plus_b(linear, outside, make(5)))
    bare = tf.sigmoid(make(1, 2, name="b") + inner @ make(5, 2, name="W"))
    gain = make(name="gain")
    expected = {
        "words/weights": table,
        "words/activations": words,
        "linear/weights": weights,
        "linear/biases": biases,
        "linear/activations": linear,
        "outer.inner/weights": outside,
        "outer.inner/activations": inner,
        "W/activations": bare,
        "gain/weights": gain,
    }
    run = summarized(bare * gain, expected)
    assert tensors_of(run) == whole("linear", "outer.inner", "W") | set(expected)
    assert run.stats["linear/weights"].dtype == np.dtype(dtype).name


def test_scopes_within_a_layer_and_layers_within_a_scope():
    with tf.name_scope("layer1"):
        with tf.name_scope("weights"):
            weights = variable(4, 3)
        with tf.name_scope("biases"):
            biases = variable(3)
        with tf.name_scope("Wx_plus_b"):
            x = tf.matmul(inputs(2, 4), weights) + biases
    with tf.name_scope("model"):
        x = tf.matmul(x, variable(3, 3, name="W1")) + variable(3)
        x = tf.matmul(x, variable(3, 2, name="W2")) + variable(2)
    with tf.name_scope("cell"):
        x = tf.tanh(x @ variable(2, 5) + inputs(2, 5) @ variable(5, 5, name="U") + variable(5))
    run = summarized(x, {"cell/activations": x})
    assert tensors_of(run) == whole("layer1", "model.W1", "model.W2", "cell") | {"cell/U"}


def test_units_follow_the_kernel_when_it_comes_first():
    output = tf.matmul(variable(5, 4, name="W"), inputs(4, 7))
    assert summarized(output).stats["W/activations"].units[0] == 5


def test_layers_left_out_of_the_optimizer_or_of_the_loss():
    x = tf.layers.dense(inputs(4, 3), 3, name="left_out")
    tf.layers.dense(tf.placeholder(tf.float32, [None, 3]), 2, name="side")
    loss = mean_square(tf.layers.dense(x, 2, name="head"))
    variables = tf.trainable_variables("side|head")
    run = trained(optimize_loss(loss, None, 0.1, "SGD", variables=variables, logdir="run"))
    assert tensors_of(run) == whole("left_out", "head") | {"side/weights", "side/biases"}
    assert {each.layer for each in run.stats.values() if each.kind == "gradients"} == {"head"}
    trainable = {each.name: each.parameters[0].trainable for each in run.layers}
    assert trainable == {"left_out": False, "head": True, "side": True}
    assert run._tables[0].facts.disconnected == ["side/weights", "side/biases"]


def test_an_unrolled_cell_has_its_output_for_each_step():
    outputs, _ = tf.nn.static_rnn(tf.nn.rnn_cell.LSTMCell(3), [inputs(2, 4)] * 2, dtype=tf.float32)
    expected = {
        "rnn.lstm_cell/activations": outputs[0],
        "rnn.lstm_cell/activations_1": outputs[1],
    }
    assert summarized(outputs[0] + outputs[1], expected).layers[0].kind == "recurrent"


@pytest.mark.usefixtures("control_flow")
@pytest.mark.parametrize("control_flow", ["v1", "v2"], indirect=True)
def test_a_cell_in_a_loop_has_the_sequence_or_the_state_that_the_loss_reads():
    cells, x = tf.nn.rnn_cell, inputs(2, 5, 4)
    sequence, _ = tf.nn.dynamic_rnn(cells.GRUCell(3), x, dtype=tf.float32, scope="low")
    both, _ = tf.nn.bidirectional_dynamic_rnn(
        cells.BasicRNNCell(2), cells.BasicRNNCell(2), sequence, dtype=tf.float32, scope="both"
    )
    _, state = tf.nn.dynamic_rnn(cells.LSTMCell(3), tf.concat(both, -1), dtype=tf.float32)
    expected = {
        "low.gru_cell/activations": sequence,
        "both.fw.basic_rnn_cell/activations": both[0],
        "rnn.lstm_cell/activations": state.h,
    }
    run = summarized(state.h + state.c, expected)
    assert run.stats["both.bw.basic_rnn_cell/activations"].count[0] == 20


def test_a_kernel_may_be_masked_or_normalized_before_its_product():
    x, expected = inputs(2, 4), {}
    for name, change in {
        "masked": lambda kernel: kernel * np.tri(4, dtype=np.float32),
        "normalized": lambda kernel: 2 * tf.nn.l2_normalize(kernel, 0),
    }.items():
        with tf.name_scope(name):
            x = expected[f"{name}/activations"] = tf.tanh(x @ change(variable(4, 4)) + variable(4))
    assert tensors_of(summarized(x, expected)) == whole("masked", "normalized")


def test_a_layer_whose_output_is_not_recognized_is_named():
    with tf.variable_scope("odd"):
        x = tf.reduce_max(inputs(2, 3, 1) * tf.get_variable("kernel", [3, 4]), 1)
    with pytest.warns(LayerboardWarning, match="output of odd was not recognized"):
        run = summarized(tf.layers.dense(x, 2, name="head"))
    assert "odd/weights/gradients" in run.stats


def test_a_class_selects_layers():
    x = tf.layers.conv2d(inputs(2, 4, 4, 1), 2, 3, name="convolution")
    run = summarized(tf.layers.dense(x, 2), exclude=tf.layers.Dense)
    assert tensors_of(run) == whole("convolution")


def in_a_loop(layer, x):
    return tf.while_loop(lambda i, x: i < 3, lambda i, x: (i + 1, layer(x)), (0, x))[1]


def in_a_branch(layer, x):
    return tf.cond(tf.placeholder_with_default(True, []), lambda: layer(x), lambda: x)


def in_xla(layer, x):
    return tf.function(layer, jit_compile=True, autograph=False)(x)


def in_a_jit_scope(layer, x):
    with tf.xla.experimental.jit_scope():
        return layer(x)


@pytest.mark.usefixtures("control_flow")
@pytest.mark.parametrize(
    ("place", "control_flow"),
    [
        *((place, version) for place in (in_a_loop, in_a_branch) for version in ("v1", "v2")),
        (in_xla, "v2"),
        (in_a_jit_scope, "v2"),
    ],
    indirect=["control_flow"],
)
def test_a_layer_out_of_reach_has_weights_gradients_and_one_notice(place):
    with tf.name_scope("inside"):
        weights, biases = variable(4, 4), variable(4)
    x = place(lambda x: tf.tanh(x @ weights + biases), inputs(2, 4))
    loss = mean_square(tf.layers.dense(x, 2, name="head"))
    (slope,) = tf.gradients(loss, weights)
    with started() as session:
        gradient = session.run(slope)
    with pytest.warns(LayerboardWarning, match="output of inside is computed inside") as caught:
        run = trained(writing(loss, every=2), 3)
    assert sum(each.category is LayerboardWarning for each in caught) == 1
    assert tensors_of(run) == whole("head") | {"inside/weights", "inside/biases"}
    assert_logged(run, "inside/weights", 0, values(4, 4))
    assert_logged(run, "inside/weights/gradients", 0, gradient)
    assert [each.inputs for each in run.layers] == [(), ("inside",)]


def test_under_a_strategy_there_is_a_notice():
    with (
        tf.distribute.OneDeviceStrategy("/cpu:0").scope(),
        pytest.warns(LayerboardWarning, match="no layer is logged.*strategy"),
    ):
        summarize_layers(mean_square(variable(2)))


def test_a_train_op_inside_a_branch_trains_with_a_notice():
    loss = small_loss()

    def build():
        return optimize_loss(loss, None, None, tf.train.GradientDescentOptimizer(0.1), summaries=[])

    tf.disable_control_flow_v2()
    try:
        with pytest.warns(LayerboardWarning, match="no layer is logged.*inside a function"):
            train_op = tf.cond(tf.constant(True), build, lambda: loss)
    finally:
        tf.enable_control_flow_v2()
    with started() as session:
        assert session.run(train_op) > session.run(train_op)
