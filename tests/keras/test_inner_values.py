import contextlib
import functools

import keras
import numpy as np
import pytest
from keras import layers, ops

import layerboard
from layerboard import LayerboardWarning
from tests.keras import inner_values
from tests.keras.harness import board, fit, mirrored_strategy, normal, tags_of
from tests.keras.inner_values import (
    CAUSAL,
    LENGTH,
    SEQUENCES,
    X,
    Y,
    arrays,
    assert_attention,
    backward,
    head_logits,
)
from tests.keras.surroundings import EAGER_OR_REPLAYED
from tests.support.checks import assert_logged
from tests.support.problem import BATCH

BACKEND = keras.backend.backend()


class TracedAnew(layers.Layer):
    def rematerialized_call(self, call, *args, **kwargs):
        # `jax.checkpoint` would reuse its trace of the same method, with the weights of that time,
        # until the garbage collector happens to run. Training would then vary, watched or not.
        fresh = functools.wraps(call)(lambda *args, **kwargs: call(*args, **kwargs))
        return super().rematerialized_call(fresh, *args, **kwargs)


class Dense(TracedAnew, layers.Dense):
    def call(self, x):  # a TensorFlow graph cannot rematerialize a call that takes `training`
        return super().call(x)


class Repeating(TracedAnew):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.first, self.tanh = (
            Dense(4, name="first"),
            layers.Activation("tanh", name="tanh"),
        )

    def build(self, shape):
        self.first.build(shape)

    def call(self, x):
        return self.tanh(self.first(self.tanh(self.first(layerboard.tap("given", x)))))


class TestInnerValues(inner_values.InnerValues):
    keras, ops = keras, ops

    @pytest.mark.parametrize(
        ("eager", "options"), [(True, {}), (False, {}), (False, {"steps_per_execution": 4})]
    )
    def test_accumulated_gradients_of_activations_are_those_of_the_whole_batch(
        self, eager, options
    ):
        def build():
            optimizer = keras.optimizers.SGD(momentum=0.9, gradient_accumulation_steps=2)
            return self.chain(eager, optimizer, **options)

        run, model = self.train(build, X, Y, {"batch_size": BATCH // 2}, kinds="all")
        self.assert_backward(run, model)
        assert {tag.rpartition("/")[2] for tag in tags_of(run, "optimizer_state")} == {"momentum"}

    @EAGER_OR_REPLAYED
    def test_rematerialized_layers_that_are_called_many_times(self, eager):
        def build():
            x = keras.Input((4,))
            entry = layers.Dense(4, kernel_initializer="identity", name="entry")
            with keras.RematScope():
                block = Repeating(name="block")
            y = layers.Dense(3, name="last")(block(block(entry(x))))
            return self.compiled(keras.Model(x, y), eager)

        run, model = self.train(build, X, Y, kinds="all")
        weights = arrays(model.get_layer("block")), arrays(model.get_layer("last"))
        for tag, values in backward(*weights, X[:BATCH], Y[:BATCH], repeats=4).items():
            assert_logged(run, tag if "last" in tag else f"block.{tag}", 0, values, 1e-4)
        assert run.stats["block.first/weights/updates"].norm[0] > 0
        assert run.stats["block/given"].count[0] == 2 * X[:BATCH].size

    def test_the_gradient_of_a_models_own_output_and_of_a_regularized_one(self):
        class Doubling(keras.Model):
            def __init__(self):
                super().__init__()
                self.dense = layers.Dense(3, name="dense", activity_regularizer=ops.sum)

            def call(self, x):
                return 2 * self.dense(x)

        def build():
            (model := Doubling())(X)
            return self.compiled(model, eager=False)

        run, model = self.train(build, X, Y, kinds="all")
        kernel, bias = arrays(model)
        gradient = 2 * (2 * (X[:BATCH] @ kernel + bias) - Y[:BATCH]) / Y[:BATCH].size
        assert_logged(run, "(root)/activations/gradients", 0, gradient, 1e-4)
        assert_logged(run, "dense/activations/gradients", 0, 2 * gradient + 1 / BATCH, 1e-4)

    @EAGER_OR_REPLAYED
    def test_grouped_heads_and_the_fused_function(self, eager):
        bias = normal(1, 4, LENGTH, LENGTH, seed=3)

        class Fused(layers.Layer):
            def call(self, x):
                heads = ops.reshape(x, (-1, LENGTH, 4, 1))
                given = {"bias": ops.convert_to_tensor(bias), "scale": 0.2, "is_causal": True}
                seen = ops.dot_product_attention(heads, *[heads[:, :, :2]] * 2, **given)
                return ops.reshape(seen, (-1, LENGTH, 4))

            def compute_output_shape(self, shape):
                return shape

        def build():
            x = keras.Input((LENGTH, 4))
            grouped = layers.GroupQueryAttention(3, 4, 2, use_bias=False, name="grouped")
            y = grouped(x, x, use_causal_mask=True) + Fused(name="fused")(x)
            return self.compiled(keras.Model(x, y), eager)

        run, model = self.train(build, SEQUENCES, SEQUENCES, kinds=["attention"])
        logits = head_logits(arrays(model.get_layer("grouped")), SEQUENCES)
        assert_attention(run, "grouped", logits, CAUSAL)
        heads = SEQUENCES.reshape(BATCH, LENGTH, 4, 1).swapaxes(1, 2)
        assert_attention(
            run, "fused", 0.2 * heads @ heads[:, [0, 0, 1, 1]].swapaxes(2, 3) + bias, CAUSAL
        )

    def test_a_tap_inside_a_traced_branch(self):
        def inside(x):
            return ops.cond(ops.sum(x * x) > 0, lambda: layerboard.tap("t", 2 * x), lambda: x)

        is_traced = BACKEND != "torch"
        warns = pytest.warns(LayerboardWarning, match="a tap of own cannot be logged")
        with warns if is_traced else contextlib.nullcontext():
            fit(self.tapped(inside, eager=False), X, Y, [board(strict=False)])
        assert tags_of(layerboard.read("run"), "taps") == (set() if is_traced else {"own/t"})

    if BACKEND == "jax":

        def test_gradients_of_activations_need_a_replay(self):
            with pytest.warns(LayerboardWarning, match="come only from a replay"):
                fit(self.chain(), X, Y, [board(kinds="all", replay=False, strict=False)])
            run = layerboard.read("run")
            assert len(tags_of(run, "activations")) == 3
            assert not tags_of(run, "activation_gradients")

    if BACKEND == "tensorflow":

        def test_replicas_give_the_gradients_of_the_whole_batch(self):
            def build():
                with mirrored_strategy().scope():
                    return self.chain(False, keras.optimizers.Adam())

            run, model = self.train(build, X, Y, kinds="all")
            self.assert_backward(run, model)
            assert len(tags_of(run, "optimizer_state")) == 8

        def test_a_replica_may_have_no_example_to_attend_to(self):
            with mirrored_strategy().scope():
                x = keras.Input((LENGTH, 4))
                layer = layers.MultiHeadAttention(2, 3, use_bias=False, name="a")
                model = self.compiled(keras.Model(x, layer(x, x)), eager=False)
            logits = head_logits(arrays(layer), SEQUENCES[:4])
            fit(model, SEQUENCES[:5], SEQUENCES[:5], [board()], batch_size=4)
            assert_attention(run := layerboard.read("run"), "a", logits)
            assert run.stats["a/attention_logits"].count[1] == logits[0].size

        def test_attention_under_xla(self):
            x = keras.Input((None, 4))
            layer = layers.MultiHeadAttention(2, 3, use_bias=False, name="a")
            model = keras.Model(x, layer(x, x, use_causal_mask=True))
            model.compile("sgd", "mse", jit_compile=True)
            logits = head_logits(arrays(layer), SEQUENCES[:3])
            fit(model, SEQUENCES[:5], SEQUENCES[:5], [board(kinds="all")], batch_size=3)
            assert_attention(layerboard.read("run"), "a", logits, CAUSAL)

        @EAGER_OR_REPLAYED
        def test_each_network_has_the_gradients_of_its_own_loss(self, eager):
            import tensorflow as tf

            class Rivals(keras.Model):
                def __init__(self):
                    super().__init__()
                    self.first, self.last = layers.Dense(4, name="a"), layers.Dense(1, name="b")
                    self.first.build((None, 4))
                    self.last.build((None, 4))
                    self.built = True
                    scaled = keras.optimizers.SGD(loss_scale_factor=8.0)
                    self.optimizers = [scaled, keras.optimizers.SGD()]

                def train_step(self, data):
                    with tf.GradientTape(persistent=True) as tape:
                        with tf.GradientTape() as inner:
                            score = self.last(made := self.first(data[0]))
                        inner.gradient(7 * score, made)  # as for a penalty
                        losses = [8.0 * tf.reduce_sum(score), -3 * tf.reduce_sum(score)]
                    weights = [self.last.trainable_weights, self.first.trainable_weights]
                    gradients = list(map(tape.gradient, losses, weights))
                    for optimizer, *update in zip(self.optimizers, gradients, weights, strict=True):
                        optimizer.apply(*update)
                    return {"loss": losses[1]}

            run, model = self.train(lambda: self.compiled(Rivals(), eager), X, Y, kinds="all")
            assert_logged(run, "b/activations/gradients", 0, np.ones(BATCH))
            assert_logged(run, "a/activations/gradients", 0, [-3 * arrays(model.last)[0]] * BATCH)
