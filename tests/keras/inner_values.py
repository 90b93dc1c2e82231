"""Gradients of activations, optimizer state, attention, experts and taps, in either Keras."""

import numpy as np
import pytest

import layerboard
from layerboard import LayerboardWarning
from layerboard.backends.device.attention import MOST_LOGITS
from tests.keras.harness import Comparison, board, facts_of, fit, normal, tags_of
from tests.keras.surroundings import EAGER_OR_REPLAYED
from tests.support.checks import assert_logged
from tests.support.problem import BATCH

X, Y = normal(2 * BATCH, 4), normal(2 * BATCH, 3, seed=1)
LENGTH = 5
SEQUENCES = normal(BATCH, LENGTH, 4)
CAUSAL = np.tri(LENGTH, dtype=bool)


def arrays(layer):
    return [each.astype(np.float64) for each in layer.get_weights()]


def backward(first, last, x, y, repeats=1):
    """The gradients of the outputs of dense, tanh (each `repeats` times) and dense, under MSE."""
    (kernel, bias), (out_kernel, out_bias), tanhs = first, last, []
    for _ in range(repeats):
        tanhs.append(x := np.tanh(x @ kernel + bias))
    expected = {"last/activations": 2 * (x @ out_kernel + out_bias - y) / y.size}
    gradient = expected["last/activations"] @ out_kernel.T
    for number in reversed(range(repeats)):
        name = f"activations_{number}" if number else "activations"
        expected[f"tanh/{name}"] = gradient
        expected[f"first/{name}"] = gradient = gradient * (1 - tanhs[number] ** 2)
        gradient = gradient @ kernel.T
    return {f"{tag}/gradients": each for tag, each in expected.items()}


def assert_attention(run, layer, logits, allowed=True, tolerance=1e-4):
    """`logits` has the keys last."""
    allowed = np.broadcast_to(allowed, logits.shape).reshape(-1, logits.shape[-1])
    rows = [row[mask] for row, mask in zip(logits.reshape(allowed.shape), allowed, strict=True)]
    chances = [np.exp(row) / np.exp(row).sum() for row in rows if row.size]
    assert_logged(run, f"{layer}/attention_logits", 0, np.concatenate(rows), tolerance)
    entropy = [-(each * np.log(each)).sum() for each in chances]
    assert_logged(run, f"{layer}/attention_entropy", 0, entropy, tolerance)
    assert not run.stats[f"{layer}/attention_logits"].sampled[0]


def head_logits(weights, x):
    """For layers without biases, whose first two kernels make the queries and the keys."""
    query, key = (np.einsum("btd,dhk->bhtk", x, each) for each in weights[:2])
    key = np.repeat(key, query.shape[1] // key.shape[1], axis=1)
    return query @ key.swapaxes(2, 3) / np.sqrt(query.shape[-1])


class InnerValues:
    keras = None
    # `keras.ops`, or TensorFlow's own functions under the same names.
    ops = None

    def compiled(self, model, eager=True, optimizer="sgd", **options):
        compiles = not eager and self.keras.backend.backend() != "tensorflow"
        model.compile(optimizer, "mse", run_eagerly=eager, jit_compile=compiles, **options)
        return model

    def train(self, build, x, y, fitting=None, **options):
        """Returns the log, and the same model untrained. Training must be bit-identical."""
        run = Comparison(self.keras, build, x, y, fitting, **options).run
        self.keras.utils.set_random_seed(0)
        return run, build()

    def chain(self, eager=True, optimizer=None, dtype=None, **options):
        layers = self.keras.layers
        stack = [
            self.keras.Input((4,)),
            layers.Dense(4, name="first", dtype=dtype),
            layers.Activation("tanh", name="tanh", dtype=dtype),
            layers.Dense(3, name="last", dtype=dtype),
        ]
        return self.compiled(self.keras.Sequential(stack), eager, optimizer or "sgd", **options)

    def assert_backward(self, run, model, x=X[:BATCH], y=Y[:BATCH], tolerance=1e-4):
        expected = backward(arrays(model.get_layer("first")), arrays(model.get_layer("last")), x, y)
        assert tags_of(run, "activation_gradients") == set(expected)
        for tag, values in expected.items():
            assert_logged(run, tag, 0, values, tolerance)

    # ---- The gradients of activations ----

    @EAGER_OR_REPLAYED
    def test_gradients_of_activations_and_moments(self, eager):
        def build():
            return self.chain(eager, self.keras.optimizers.Adam(0.01))

        run, model = self.train(build, X, Y, kinds="all")
        self.assert_backward(run, model)
        gradient = X[:BATCH].T @ backward(
            arrays(model.layers[0]), arrays(model.layers[2]), X[:BATCH], Y[:BATCH]
        ).get("first/activations/gradients")
        first, second = ("momentum", "velocity") if hasattr(self.keras, "ops") else ("m", "v")
        assert_logged(run, f"first/weights/{first}", 0, 0.1 * gradient, 1e-4)
        assert_logged(run, f"first/weights/{second}", 0, 0.001 * gradient**2, 1e-4)
        assert len(tags_of(run, "optimizer_state")) == 8

    @EAGER_OR_REPLAYED
    def test_gradients_of_activations_have_no_loss_scale(self, eager):
        def build():
            scaler = self.keras.mixed_precision.LossScaleOptimizer
            optimizer = scaler(self.keras.optimizers.SGD(momentum=0.9), initial_scale=512.0)
            return self.chain(eager, optimizer, "mixed_float16")

        run, model = self.train(build, X, Y, kinds=["activation_gradients", "optimizer_state"])
        self.assert_backward(run, model, tolerance=1e-2)
        assert len(tags_of(run, "optimizer_state")) == 4
        assert not tags_of(run, "activations") | tags_of(run, "gradients")

    @EAGER_OR_REPLAYED
    def test_gradients_of_activations_leave_out_padding(self, eager):
        layers = self.keras.layers
        tokens = np.arange(BATCH * LENGTH).reshape(BATCH, LENGTH) % 3
        y = normal(BATCH, LENGTH, 2)

        def build():
            stack = [
                self.keras.Input((LENGTH,), dtype="int32"),
                layers.Embedding(3, 4, mask_zero=True, name="table"),
                layers.Dense(2, name="last", trainable=False),
            ]
            return self.compiled(self.keras.Sequential(stack), eager)

        run, model = self.train(build, tokens, y, kinds="all")
        (table,), (kernel, bias) = map(arrays, model.layers)
        error = (table[tokens] @ kernel + bias - y)[tokens > 0]
        assert_logged(run, "last/activations/gradients", 0, 2 * error / error.size, 1e-4)
        assert_logged(
            run, "table/activations/gradients", 0, 2 * error @ kernel.T / error.size, 1e-4
        )

    def test_weights_of_one_name_keep_their_own_state(self):
        def build():
            inner = [self.keras.layers.Dense(size, name="dense") for size in (5, 3)]
            blocks = [self.keras.Sequential([each], name=f"b{at}") for at, each in enumerate(inner)]
            model = self.keras.Sequential([self.keras.Input((4,)), *blocks])
            return self.compiled(model, optimizer=self.keras.optimizers.Adagrad())

        run, _ = self.train(build, X, Y, kinds="all")
        sizes = {tag: run.stats[tag].count[0] for tag in tags_of(run, "optimizer_state")}
        assert sizes == {
            "b0.dense/weights/accumulator": 20,
            "b0.dense/biases/accumulator": 5,
            "b1.dense/weights/accumulator": 15,
            "b1.dense/biases/accumulator": 3,
        }

    # ---- Attention ----

    @EAGER_OR_REPLAYED
    def test_attention_layers(self, eager):
        layers = self.keras.layers
        allowed = normal(BATCH, LENGTH, LENGTH, seed=2) > -0.5
        allowed[0, 0] = False
        plain = {"num_heads": 2, "key_dim": 3, "use_bias": False}

        def build():
            x, mask = (
                self.keras.Input((LENGTH, 4)),
                self.keras.Input((LENGTH, LENGTH), dtype="bool"),
            )
            image = layers.Reshape((2, 2, 5))(x)
            outputs = [
                layers.MultiHeadAttention(**plain, name="causal")(x, x, use_causal_mask=True),
                layers.MultiHeadAttention(**plain, name="masked")(x, x, attention_mask=mask),
                layers.MultiHeadAttention(**plain, name="dropped", dropout=0.1)(
                    x, x, attention_mask=mask, use_causal_mask=True
                ),
                layers.MultiHeadAttention(**plain, name="image")(image, image),
                layers.MultiHeadAttention(**plain, name="excluded")(x, x),
                layers.Attention(use_scale=True, name="luong")([x, x], use_causal_mask=True),
                layers.AdditiveAttention(name="additive")([x, x]),
            ]
            total = layers.Add()([layers.Flatten()(each) for each in outputs])
            model = self.keras.Model([x, mask], total)
            model.get_layer("luong").set_weights([np.array(0.3)])
            return self.compiled(model, eager)

        run, model = self.train(build, [SEQUENCES, allowed], normal(BATCH, 20), exclude="excluded")
        x, own = SEQUENCES.astype(np.float64), {each.name: arrays(each) for each in model.layers}
        masks = {"causal": CAUSAL, "masked": allowed[:, None], "dropped": allowed[:, None] & CAUSAL}
        for name, mask in masks.items():
            assert_attention(run, name, head_logits(own[name], x), mask)
        assert_attention(run, "image", head_logits(own["image"], x.reshape(BATCH, 4, 5)))
        assert_attention(run, "luong", 0.3 * x @ x.swapaxes(1, 2), CAUSAL)
        assert_attention(run, "additive", np.tanh(x[:, :, None] + x[:, None]) @ own["additive"][0])
        assert len(tags_of(run, "attention")) == 12
        assert run.stats["causal/attention_logits"].replayed[0] != eager

    @EAGER_OR_REPLAYED
    def test_attention_leaves_out_padding_and_covers_layers_of_the_users_own(self, eager):
        layers, ops = self.keras.layers, self.ops
        tokens = np.arange(BATCH * LENGTH).reshape(BATCH, LENGTH) % 3

        class SelfAttention(layers.Layer):
            def call(self, x, mask=None):
                scores = ops.einsum("bqd,bkd->bqk", x, x)
                return ops.softmax(scores + ops.convert_to_tensor(np.float32(~CAUSAL * -1e9))) @ x

            def compute_mask(self, inputs, mask=None):
                return mask

        def build():
            given = self.keras.Input((LENGTH,), dtype="int32")
            table = layers.Embedding(3, 4, mask_zero=True, name="table")
            x, other = table(given), table(given)  # Keras 3 takes the mask off the heads' input
            heads = layers.MultiHeadAttention(2, 3, use_bias=False, name="heads")
            outputs = [
                heads(other, other),
                layers.Attention(name="luong")([x, x]),
                SelfAttention(name="own")(x),
            ]
            # A softmax over classes is no attention.
            model = self.keras.Model(given, layers.Activation("softmax")(layers.Add()(outputs)))
            model.get_layer("table").set_weights([normal(3, 4)])
            return self.compiled(model, eager)

        run, model = self.train(build, tokens, normal(BATCH, LENGTH, 4))
        x = normal(3, 4).astype(np.float64)[tokens]
        real = (tokens > 0)[:, :, None] & (tokens > 0)[:, None]
        logits = head_logits(arrays(model.get_layer("heads")), x)
        assert_attention(run, "heads", logits, real[:, None])
        assert_attention(run, "luong", x @ x.swapaxes(1, 2), real)
        assert_attention(run, "own", x @ x.swapaxes(1, 2), CAUSAL)
        assert len(tags_of(run, "attention")) == 6

    def test_a_long_attention_is_sampled_even_if_its_sizes_are_left_open(self):
        x = self.keras.Input((None, 2))
        model = self.keras.Model(x, self.keras.layers.MultiHeadAttention(2, 2, name="a")(x, x))
        weights, x = arrays(model.get_layer("a"))[::2], normal(5, 300, 2)
        fit(self.compiled(model, eager=False), x, x, [board()], batch_size=3)
        stats = layerboard.read("run").stats["a/attention_logits"]
        assert stats.sampled.all()
        assert all(MOST_LOGITS / 4 < each <= MOST_LOGITS / 2 for each in stats.count)
        assert stats.std[0] == pytest.approx(head_logits(weights, x[:3]).std(), rel=0.2)

    # ---- Experts ----

    @EAGER_OR_REPLAYED
    def test_the_shares_of_experts(self, eager):
        layers, ops = self.keras.layers, self.ops

        class Mixture(layers.Layer):
            """The first four units of a token are its scores."""

            def gates(self, x, k):
                return ops.sum(ops.one_hot(ops.top_k(x, k)[1], 4), axis=-2)

        class Listed(Mixture):
            def __init__(self, dispatches, **kwargs):
                super().__init__(**kwargs)
                self.experts, self.dispatches = [layers.Dense(4) for _ in range(4)], dispatches

            def call(self, x):
                gates = self.gates(x, 2)
                if self.dispatches:  # and the last expert's tokens are dropped
                    gates = gates * ops.convert_to_tensor([1.0, 1.0, 1.0, 0.0])
                    return sum(e(x * gates[..., at, None]) for at, e in enumerate(self.experts))
                return sum(e(x) * gates[..., at, None] for at, e in enumerate(self.experts))

        class Stacked(Mixture):
            def build(self, shape):
                self.kernel = self.add_weight(name="expert_kernels", shape=(4, 4, 4))

            def call(self, x):
                return ops.einsum("bti,eio,bte->bto", x, self.kernel, self.gates(x, 1))

        class Experts(layers.Layer):
            def build(self, shape):
                self.kernel = self.add_weight(name="kernel", shape=(4, 4, 4))

            def call(self, x):
                return ops.einsum("bti,eio->bteo", x, self.kernel)

        class Outer(layers.Layer):
            def __init__(self, **kwargs):
                super().__init__(**kwargs)
                self.bank = Experts(name="bank")

            def call(self, x):
                outputs = self.bank(x)
                return ops.einsum("bteo,bte->bto", outputs, ops.one_hot(ops.argmax(x, -1), 4))

        class Deep(Mixture):
            def __init__(self, **kwargs):
                super().__init__(**kwargs)
                self.blocks = [layers.Dense(4) for _ in range(4)]

            def call(self, x):
                return sum(each(x) for each in self.blocks) * self.gates(x, 1)

        def build():
            x = self.keras.Input((LENGTH, 4))
            kinds = [Listed(False, name="dense"), Listed(True, name="sparse"), Deep(name="deep")]
            kinds += [Stacked(name="stacked"), Outer(name="outer")]
            model = self.keras.Model(x, layers.Add()([each(x) for each in kinds]))
            return self.compiled(model, eager)

        run, _ = self.train(build, SEQUENCES, SEQUENCES)
        ranked = np.argsort(-SEQUENCES)
        one, two = (np.bincount(ranked[..., :k].ravel(), minlength=4).tolist() for k in (1, 2))
        expected = {"dense": two, "sparse": [*two[:3], 0], "stacked": one, "outer": one}
        assert facts_of(run)[0].expert_tokens == expected
        assert_logged(run, "stacked/expert_shares", 0, np.divide(one, sum(one)))

    # ---- Taps ----

    def tapped(self, inside, eager=True):
        class Tapped(self.keras.layers.Layer):
            def call(self, x):
                return inside(x)

        stack = [self.keras.Input((4,)), Tapped(name="own"), self.keras.layers.Dense(3)]
        return self.compiled(self.keras.Sequential(stack), eager)

    @EAGER_OR_REPLAYED
    def test_taps(self, eager):
        def inside(x):
            layerboard.tap("both", {"first": x, "second": (2 * x, None)})
            layerboard.tap("number", 0.5)
            return layerboard.tap("squares", x * x) + 1

        run, _ = self.train(lambda: self.tapped(inside, eager), X, Y)
        assert tags_of(run, "taps") == {"own/both", "own/number", "own/squares"}
        assert_logged(run, "own/squares", 1, X[BATCH:] ** 2)
        assert_logged(run, "own/both", 1, [X[BATCH:], 2 * X[BATCH:]])
        assert_logged(run, "own/number", 1, [0.5])
        assert run.stats["own/squares"].replayed[0] != eager

    def test_a_tap_of_no_tensor_costs_only_itself(self):
        model = self.tapped(lambda x: layerboard.tap("fine", x) if layerboard.tap("s", "a") else x)
        with pytest.warns(LayerboardWarning, match=r"measure a tap .*'s' in 'own'") as caught:
            fit(model, X, Y, [board(strict=False)])
        assert sum(each.category is LayerboardWarning for each in caught) == 1
        assert tags_of(layerboard.read("run"), "taps") == {"own/fine"}
