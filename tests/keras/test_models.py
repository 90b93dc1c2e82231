import tracemalloc

import keras
import numpy as np
import pytest

import layerboard
from layerboard import LayerboardWarning
from layerboard.model.flow import MOST_SOURCES
from tests.keras import models
from tests.keras.harness import Comparison, board, facts_of, fit, normal, tags_of
from tests.support.checks import assert_logged
from tests.support.problem import BATCH, LEARNING_RATE
from tests.support.tensorboard_readers import python_reader

BACKEND = keras.backend.backend()
ROWS = 2 * BATCH


class TestModels(models.Models, *[models.TensorFlowModels] if BACKEND == "tensorflow" else []):
    keras, ops = keras, keras.ops


def descend(model, optimizer, variables, loss_of):
    """One update in the backend's own idiom, as in a hand-written `train_step`."""
    if BACKEND == "torch":
        import torch

        model.zero_grad()
        (loss := loss_of()).backward()
        with torch.no_grad():
            optimizer.apply([each.value.grad for each in variables], variables)
        return loss.detach()
    import tensorflow as tf

    with tf.GradientTape() as tape:
        loss = loss_of()
    optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables, strict=True))
    return loss


class Gan(keras.Model):
    def __init__(self):
        super().__init__()
        self.maker = keras.layers.Dense(3, name="maker")
        self.critic = keras.layers.Dense(1, name="critic")
        self.spare = keras.layers.Dense(1, name="spare")
        for layer, width in ((self.maker, 4), (self.critic, 3), (self.spare, 1)):
            layer.build((None, width))
        self.built = True
        self.compile(keras.optimizers.SGD(LEARNING_RATE))
        self.others = {"maker": keras.optimizers.SGD(0.2)}
        self.others["maker"].build(self.maker.weights)
        self.optimizer.build(self.critic.weights)

    def call(self, noise):
        return self.maker(noise)

    def critic_loss(self, noise, real):
        return keras.ops.mean(self.critic(self.maker(noise)) ** 2 + (self.critic(real) - 1) ** 2)

    def maker_loss(self, noise):
        return keras.ops.mean((self.critic(self.maker(noise)) - 1) ** 2)

    def train_step(self, *arguments):
        noise, real = arguments[-1]
        plan = {
            "d_loss": (self.optimizer, self.critic.weights, lambda: self.critic_loss(noise, real)),
            "g_loss": (self.others["maker"], self.maker.weights, lambda: self.maker_loss(noise)),
        }
        if BACKEND != "jax":
            return {name: descend(self, *each) for name, each in plan.items()}
        import jax

        state, logs = arguments[0], {}
        values = dict(zip(map(id, self.trainable_variables), state[0], strict=True))
        slots = {"d_loss": state[2], "g_loss": [each.value for each in plan["g_loss"][0].variables]}
        for name, (optimizer, variables, loss_of) in plan.items():

            def loss(own, variables=variables, loss_of=loss_of):
                everything = [(each, values[id(each)]) for each in self.trainable_variables]
                with keras.StatelessScope([*everything, *zip(variables, own, strict=True)]):
                    return loss_of()

            own = [values[id(each)] for each in variables]
            logs[name], slopes = jax.value_and_grad(loss)(own)
            own, slots[name] = optimizer.stateless_apply(slots[name], slopes, own)
            values.update(zip(map(id, variables), own, strict=True))
        return logs, (list(values.values()), state[1], slots["d_loss"], state[3])


def test_a_gan_with_its_own_step_and_two_optimizers():
    noise, real = normal(ROWS, 4), normal(ROWS, 3, seed=1)
    trained = Comparison(keras, Gan, noise, real)
    run, gan = trained.run, trained.model
    trained.assert_descends("critic/weights", gan.critic.kernel)
    trained.assert_descends("maker/weights", gan.maker.kernel, rate=0.2)
    kernel, bias = (trained.weight(each, 1) for each in gan.critic.weights)
    assert_logged(run, "critic/activations_1", 1, real[BATCH:] @ kernel + bias)
    assert list(run.scalars["d_loss"].steps) == [0, 1]
    assert run.scalars["g_loss"].values[1] == pytest.approx(gan.history.history["g_loss"][0])
    assert run.scalars["layerboard/learning_rate"].values[0] == pytest.approx(LEARNING_RATE)
    assert facts_of(run)[0].unoptimized == []  # the spare layer is never called
    assert run.clipping == "after"
    assert facts_of(run)[0].has_other_optimizers
    assert [(each.learning_rate, each.parameters) for each in facts_of(run)[1].groups] == [
        (pytest.approx(LEARNING_RATE), ["critic/weights", "critic/biases"]),
        (pytest.approx(0.2), ["maker/weights", "maker/biases"]),
    ]


@pytest.mark.parametrize("training", [False, None, True])
def test_a_layer_that_no_optimizer_gets_is_at_fault_unless_it_is_a_teacher(training):
    class Taught(Gan):
        def maker_loss(self, noise):
            return super().maker_loss(noise) + self.spare(noise[:, :1], training=training)[0, 0]

    fit(Taught(), normal(BATCH, 4), normal(BATCH, 3), [board()])
    expected = ["spare/weights", "spare/biases"] if training else []
    assert facts_of(layerboard.read("run"))[0].unoptimized == expected


if BACKEND != "jax":  # whose own steps are given their metrics' state, and pass it on by hand

    @pytest.mark.parametrize("training", [None, True])
    def test_a_step_that_forgets_training_is_in_eval_mode_but_its_teacher_does_not_count(training):
        def net(name):
            layers = [keras.layers.Dense(3), keras.layers.Dropout(0.5, name="drop")]
            return keras.Sequential([keras.Input((4,)), *layers], name=name)

        class Taught(keras.Model):
            def __init__(self):
                super().__init__()
                self.student, self.teacher = net("student"), net("teacher")
                self.built = True
                self.compile("sgd")

            def train_step(self, x):
                def loss_of():
                    given = self.student(x, training=training)
                    return keras.losses.MeanSquaredError()(self.teacher(x), given)

                return {"loss": descend(self, self.optimizer, self.student.weights, loss_of)}

        fit(Taught(), normal(BATCH, 4), callbacks=[board()])
        facts = facts_of(layerboard.read("run"))[0]
        modes = facts.layers_in_eval_mode, facts.layers_in_train_mode
        assert modes == (([], ["student.drop"]) if training else (["student.drop"], []))
        assert (facts.unoptimized, facts.losses[0].function) == ([], "squared")

    def test_a_running_mean_that_is_returned_under_another_name_gives_each_steps_loss():
        class Tracked(Gan):
            def __init__(self):
                super().__init__()
                self.means = [keras.metrics.Mean(name=name) for name in ("part", "total")]

            def train_step(self, data):
                loss = data[1][0, 0]
                self.means[0].update_state(16.0)  # which is the same, but only at first
                self.means[1].update_state(loss)
                return {"loss": self.means[1].result()}

        losses = np.array([[16.0], [0], [2], [0]], "float32")
        fit(Tracked(), losses, losses, [board(kinds="weights")], batch_size=1)
        assert list(layerboard.read("run").scalars["loss"].values) == [16, 0, 2, 0]


def test_a_step_that_calls_no_optimizer_says_that_gradients_are_missing():
    class Idle(Gan):
        def train_step(self, *arguments):
            logs = {"loss": keras.ops.mean(arguments[-1][0])}
            return (logs, arguments[0]) if BACKEND == "jax" else logs

    with pytest.warns(LayerboardWarning, match="no gradients were seen"):
        fit(Idle(), normal(BATCH, 4), normal(BATCH, 3), [board()])
    assert layerboard.read("run").scalars["loss"].values == pytest.approx(normal(BATCH, 4).mean())


def test_a_weight_that_the_forward_pass_assigns_is_restored_after_a_replay():
    class Shrinking(keras.layers.Dense):
        def call(self, x):
            self.bias.assign(self.bias / 2 + 1)
            return super().call(x)

    def build():
        model = keras.Sequential([keras.Input((4,)), Shrinking(3, name="dense")])
        model.compile("sgd", "mse", jit_compile=BACKEND != "tensorflow")
        return model

    run = Comparison(keras, build, normal(BATCH, 4), normal(BATCH, 3)).run
    assert run.stats["dense/biases"].norm[0] == 0
    assert run.stats["dense/activations"].replayed.all()


def test_a_wrapper_shows_as_a_whole_and_without_its_running_state():
    wrapper = keras.layers.SpectralNormalization(keras.layers.Dense(3, name="dense"), name="sn")
    model = keras.Sequential([keras.Input((4,)), wrapper])
    model.compile("sgd", "mse")
    fit(model, normal(BATCH, 4), normal(BATCH, 3), [board()])
    run = layerboard.read("run")
    assert tags_of(run, "weights") == {"sn.dense/weights", "sn.dense/biases"}
    assert tags_of(run, "activations") == {"sn/activations"}


def test_a_rematerialized_layer_is_logged_once():
    def build():
        inputs = keras.Input((4,))
        with keras.RematScope():
            hidden = keras.layers.Dense(3, activation="tanh", name="hidden")
            model = keras.Model(inputs, keras.layers.Dense(3, name="head")(hidden(inputs)))
        # Keras cannot compile this for TensorFlow.
        eager = BACKEND == "tensorflow"
        model.compile(keras.optimizers.SGD(LEARNING_RATE), "mse", run_eagerly=eager)
        return model

    trained = Comparison(keras, build, normal(ROWS, 4), normal(ROWS, 3))
    # TensorFlow returns a copy of the model's output, which counts as new.
    logged = tags_of(trained.run, "activations") - {"(root)/activations"}
    assert logged == {"hidden/activations", "head/activations"}
    trained.assert_descends("hidden/weights", trained.model.weights[0])


def test_namesakes_are_kept_apart_from_the_calls_of_one_layer():
    class Loop(keras.Model):
        def __init__(self):
            super().__init__()
            self.twins = [keras.layers.Dense(4, name="twin") for _ in range(2)]

        def call(self, x):
            for _ in range(2):
                x = self.twins[0](x)
            return self.twins[1](x)

    model = Loop()
    model.compile("sgd", "mse")
    fit(model, normal(BATCH, 4), normal(BATCH, 4), [board(kinds="activations")])
    assert set(layerboard.read("run").stats) == {
        "twin/activations",
        "twin/activations_1",
        "twin_1/activations",
    }


def test_every_layer_of_a_stock_application_appears():
    def build():
        model = keras.applications.VGG16(weights=None, input_shape=(32, 32, 3), include_top=False)
        model.compile(keras.optimizers.SGD(LEARNING_RATE), "mse")
        return model

    x, y = normal(2, 32, 32, 3), normal(2, 1, 1, 512)
    trained = Comparison(keras, build, x, y, fitting={"batch_size": 1})
    model, run = trained.model, trained.run
    names = [layer.name for layer in model.layers[1:]]
    assert [layer.name for layer in run.layers] == names
    assert tags_of(run, "activations") == {f"{name}/activations" for name in names}
    assert len(tags_of(run, "gradients")) == len(model.weights)
    assert sum(layer.parameter_count for layer in run.layers) == model.count_params()
    assert_logged(run, "block1_conv1/weights", 1, trained.weight(model.weights[0], 1))
    trained.assert_descends("block5_conv3/biases", model.weights[-1])
    assert run.stats["block5_conv3/weights/updates"].sampled.all()
    assert np.isfinite(run.scalars["layerboard/update_ratio"].values).all()


def test_bfloat16_outputs_keep_their_range():
    relay = keras.layers.Activation("linear", dtype="bfloat16", name="relay")
    model = keras.Sequential([keras.Input((2,)), relay, keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    callback = board(include="relay", ignore="exploding")
    fit(model, np.array([[1e-9, 2e5]], "float32"), np.zeros((1, 1)), [callback])
    stats = layerboard.read("run").stats["relay/activations"]
    assert (stats.min[0], stats.max[0]) == pytest.approx((1e-9, 2e5), rel=2**-8, abs=0)


def test_a_large_kernel_is_measured_without_a_copy():
    wide = keras.layers.Dense(1024, kernel_initializer="ones", name="wide")
    model = keras.Sequential([keras.Input((2048,)), wide])
    model.compile("sgd", "mse")
    data, callback = (normal(1, 2048), normal(1, 1024)), board(kinds="weights")
    fit(model, *data, [callback])
    tracemalloc.start()
    try:
        fit(model, *data, [callback])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert list(layerboard.read("run").stats["wide/weights"].count) == [2**21] * 3
    assert peak < 4 * 2**20


def test_an_optional_input_may_be_left_out():
    class Maybe(keras.layers.Layer):
        def call(self, x, extra=None):
            return x if extra is None else x + extra

    def build():
        inputs = {"x": keras.Input((4,)), "extra": keras.Input((4,), optional=True)}
        outputs = keras.layers.Dense(3, name="dense")(Maybe()(inputs["x"], inputs["extra"]))
        model = keras.Model(inputs, outputs)
        model.compile(keras.optimizers.SGD(LEARNING_RATE), "mse")
        return model

    trained = Comparison(keras, build, {"x": normal(ROWS, 4), "extra": None}, normal(ROWS, 3))
    trained.assert_descends("dense/weights", trained.model.weights[0])


def test_a_running_sum_over_many_calls_gives_a_graph_of_linear_size():
    class Summing(keras.Model):
        def __init__(self):
            super().__init__()
            self.cell = keras.layers.Dense(2, name="cell")

        def call(self, x):
            for _ in range(2 * MOST_SOURCES):
                x = x + 0.01 * self.cell(x)
            return x

    model = Summing()
    model.compile("sgd", "mse", jit_compile=BACKEND == "jax")
    fit(model, normal(BATCH, 2), normal(BATCH, 2), [board()])
    assert max(len(node.input) for node in python_reader("run").graph.node) == MOST_SOURCES


def test_quantized_kernels_are_left_out_with_a_notice():
    layers = keras.layers.Dense(8, name="coded"), keras.layers.Dense(2, name="head")
    model = keras.Sequential([keras.Input((4,)), *layers])
    layers[0].quantize("int8")
    model.compile("sgd", "mse")
    with pytest.warns(LayerboardWarning, match="quantized weights are left out.*coded/"):
        fit(model, normal(ROWS, 4), normal(ROWS, 2), [board()])
    run = layerboard.read("run")
    assert "coded/weights" not in run.stats
    assert {"coded/activations", "coded/biases", "head/weights/updates"} <= set(run.stats)
