"""The kinds of model that Board must see through, in Keras 3 and in Keras 2."""

import logging.handlers
import re
import types
from pathlib import Path

import numpy as np
import pytest

import layerboard
from layerboard import LayerboardWarning
from tests.keras.harness import Comparison, board, facts_of, fit, normal, tags_of
from tests.support.checks import assert_logged
from tests.support.problem import BATCH, LEARNING_RATE
from tests.support.tensorboard_readers import python_reader

ROWS = 2 * BATCH


class Models:
    # The Keras under test, and its backend's functions.
    keras = ops = None

    def compiled(self, model, **compiling):
        model.compile(self.keras.optimizers.SGD(LEARNING_RATE), "mse", **compiling)
        return model

    def test_nested_and_shared_layers_with_several_inputs_and_outputs(self):
        keras, layers = self.keras, self.keras.layers

        def build():
            left, right = keras.Input((4,), name="left"), keras.Input((4,), name="right")
            shared = layers.Dense(5, activation="relu", name="shared")
            tower = keras.Sequential([layers.Dense(3, name="inner")], name="tower")
            both = layers.Concatenate(name="both")([shared(left), shared(right)])
            outputs = [tower(both), layers.Dense(1, name="score")(both)]
            return self.compiled(keras.Model({"left": left, "right": right}, outputs))

        x = {"left": normal(ROWS, 4), "right": normal(ROWS, 4, seed=1)}
        trained = Comparison(keras, build, x, [normal(ROWS, 3), normal(ROWS, 1)])
        run, shared = trained.run, trained.model.get_layer("shared")
        assert tags_of(run, "activations") == {"shared/activations_1"} | {
            f"{name}/activations" for name in ("shared", "both", "tower.inner", "score")
        }
        trained.assert_descends("shared/weights", shared.kernel)
        trained.assert_descends("tower.inner/biases", trained.model.get_layer("tower").weights[1])
        kernel, bias = (trained.weight(each, 1) for each in shared.weights)
        outputs = [np.maximum(each[BATCH:] @ kernel + bias, 0) for each in x.values()]
        logged = [run.stats[f"shared/activations{suffix}"].norm[1] for suffix in ("", "_1")]
        assert sorted(logged) == pytest.approx(sorted(map(np.linalg.norm, outputs)), rel=1e-5)
        described = {layer.name: layer for layer in run.layers}
        assert described["shared"].activation == "relu"
        assert described["tower.inner"].inputs == described["score"].inputs == ("both",)
        assert {"left", "right"} <= {node.name for node in python_reader("run").graph.node}
        of_steps = {"loss", "tower_loss", "score_loss", "steps_per_second"}
        assert {tag for tag in run.scalars if "/" not in tag} == of_steps

    @pytest.mark.parametrize("eager", [False, True])
    def test_a_subclassed_model_that_is_built_by_its_first_step(self, eager):
        keras, ops, layers = self.keras, self.ops, self.keras.layers

        class Residual(layers.Layer):
            def build(self, shape):
                self.branch = layers.Dense(shape[-1], name="branch")

            def call(self, x):
                return x + ops.tanh(self.branch(x))

        class Net(keras.Model):
            def __init__(self):
                super().__init__()
                self.head = layers.Dense(2, name="head")
                self.block = Residual(name="block")
                self.stem = layers.Dense(4, name="stem")

            def call(self, x):
                return {"answer": self.head(2 * self.block(self.stem(x)))}

        x, y = normal(ROWS, 4), {"answer": normal(ROWS, 2)}
        trained = Comparison(keras, lambda: self.compiled(Net(), run_eagerly=eager), x, y)
        run, model = trained.run, trained.model
        assert [layer.name for layer in run.layers] == ["stem", "block.branch", "block", "head"]
        assert list(run.stats["block.branch/weights"].steps) == [0, 1, 2]
        assert list(run.stats["block.branch/activations"].steps) == [0, 1]
        assert run.stats["head/biases"].norm[0] == 0
        trained.assert_descends("block.branch/weights", model.block.branch.kernel)
        w1, b1, w2, b2 = (
            trained.weight(each, 1) for each in (*model.stem.weights, *model.block.weights)
        )
        stem = x[BATCH:] @ w1 + b1
        assert_logged(run, "block/activations", 1, stem + np.tanh(stem @ w2 + b2))
        _, branch, block, head = run.layers
        assert (head.inputs, head.output_shape, block.kind) == (("block",), (None, 2), "block")
        if not eager:  # an eager step of TensorFlow or JAX keeps no record of its operations
            assert set(block.inputs) == {"stem", "block.branch"}
            assert branch.followed_by == "tanh"

    def test_embedding_recurrent_and_attention_layers(self):
        keras, layers = self.keras, self.keras.layers

        def build():
            tokens = keras.Input((3,), dtype="int32")
            x = layers.Embedding(9, 4, name="embed")(tokens)
            x = layers.MultiHeadAttention(2, 2, name="attend")(x, x)
            x, _ = layers.GRU(3, return_state=True, name="gru")(x)
            return self.compiled(keras.Model(tokens, layers.Dense(1, name="head")(x)))

        x = np.random.default_rng(0).integers(0, 6, (ROWS, 3))
        trained = Comparison(keras, build, x, normal(ROWS, 1) + 3)
        run, model = trained.run, trained.model
        logged = {tag.partition("/")[0] for tag in tags_of(run, "activations")}
        assert logged == {"embed", "attend", "gru", "head"}
        trained.assert_descends("embed/weights", model.get_layer("embed").embeddings)
        cell = model.get_layer("gru").cell
        trained.assert_descends(f"gru.{cell.name}/biases", cell.bias)
        assert {f"gru.{cell.name}/recurrent_kernel/gradients", "attend.query/weights"} <= set(
            run.stats
        )
        kinds = {layer.name: layer.kind for layer in run.layers}
        assert (kinds["embed"], kinds["attend"], kinds["gru"]) == (
            "embedding",
            "attention",
            "recurrent",
        )
        assert run.stats["attend/activations"].units[0] == 4

    def test_disconnected_parameters_are_marked_and_running_statistics_are_left_out(self):
        keras, layers = self.keras, self.keras.layers

        class Net(keras.Model):
            def __init__(self):
                super().__init__()
                self.norm = layers.BatchNormalization(name="norm")
                self.unused = layers.Dense(1, name="unused")

            def call(self, x):
                self.unused(x)
                return self.norm(x)

        fit(self.compiled(Net()), normal(BATCH, 4), normal(BATCH, 4), [board()])
        run = layerboard.read("run")
        names = ("norm", "unused")
        assert tags_of(run, "weights") == {f"{a}/{b}" for a in names for b in ("weights", "biases")}
        assert tags_of(run, "gradients") == {"norm/weights/gradients", "norm/biases/gradients"}
        assert facts_of(run)[0].disconnected == ["unused/weights", "unused/biases"]
        assert facts_of(run)[0].unoptimized == []
        trainable = {layer.name: layer.parameters[0].trainable for layer in run.layers}
        assert trainable == {"norm": True, "unused": True}

    def test_layers_with_gradients_but_no_output_are_named_with_the_cause(self):
        keras, layers = self.keras, self.keras.layers

        class Boxed(layers.Dense):
            def __call__(self, x):
                return super().__call__(x).content

            def call(self, x):
                return types.SimpleNamespace(content=super().call(x))

        class Net(keras.Model):
            def __init__(self):
                super().__init__()
                self.direct, self.tied, self.idle, self.head = (
                    layers.Dense(4, name=name) for name in ("direct", "tied", "idle", "head")
                )
                self.boxed = Boxed(4, name="boxed")
                for each in self.layers:
                    each.build((None, 4))
                self.built = True

            def call(self, x):
                return self.head(self.boxed(self.direct.call(x) + self.tied.bias))

        with pytest.warns(LayerboardWarning) as caught:
            fit(
                self.compiled(Net()),
                normal(ROWS, 4),
                normal(ROWS, 4),
                [board(ignore="no-gradient")],
            )
        said = [str(each.message) for each in caught if each.category is LayerboardWarning]
        assert len(said) == 2
        assert re.search("output of boxed cannot.*no tensor of real numbers", said[0])
        assert re.search("output of direct, tied cannot.*not called", said[1])
        assert tags_of(layerboard.read("run"), "activations") == {"head/activations"}

    def test_units_are_channels_and_classes_select_layers(self):
        keras, layers = self.keras, self.keras.layers
        model = keras.Sequential(
            [
                keras.Input((6, 6, 1)),
                layers.Conv2D(5, 3, activation=layers.LeakyReLU(), name="conv"),
                layers.Permute((3, 1, 2)),
                layers.ZeroPadding2D(1, data_format="channels_first"),
                layers.ReLU(6, name="clip"),
                layers.Flatten(),
                layers.Dense(1, name="head"),
            ]
        )
        callback = board(include=[layers.Conv2D, "clip"], kinds=["activations", "gradients"])
        fit(self.compiled(model), normal(BATCH, 6, 6, 1), normal(BATCH, 1), [callback])
        run = layerboard.read("run")
        assert {tag: run.stats[tag].units[0] for tag in tags_of(run, "activations")} == {
            "conv/activations": 5,
            "clip/activations": 5,
        }
        assert [(each.kind, each.activation) for each in run.layers] == [
            ("convolution", "leaky_relu"),
            ("activation", "relu6"),
        ]
        # The norm is still the whole model's.
        logged = np.hypot(*(run.stats[tag].norm[0] for tag in tags_of(run, "gradients")))
        assert run.scalars["layerboard/gradient_norm"].values[0] > 1.01 * logged

    def test_extreme_values_are_binned_and_counted(self):
        keras = self.keras
        values = np.append(normal(9_999), 10_000).astype("float32")
        odd = {"outlier": values, "huge": [1e25, 3e25], "holed": [np.nan, np.inf, 1], "empty": []}

        class Holder(keras.layers.Layer):
            def build(self, shape):
                for name, each in odd.items():
                    held = self.add_weight(
                        name=name, shape=(len(each),), initializer="zeros", trainable=False
                    )
                    held.assign(np.array(each, "float32"))

            def call(self, x):
                return x

        model = keras.Sequential([keras.Input((2,)), Holder(name="odd"), keras.layers.Dense(1)])
        with pytest.warns(LayerboardWarning, match="non-finite"):
            fit(self.compiled(model), normal(BATCH, 2), normal(BATCH, 1), [board(kinds="weights")])
        run = layerboard.read("run")
        assert_logged(run, "odd/outlier", 0, values)
        assert run.histograms["odd/outlier"].buckets[0][:, 2].max() < 2_000
        assert_logged(run, "odd/huge", 0, odd["huge"])
        holed = run.stats["odd/holed"]
        assert (holed.nan[0], holed.inf[0], holed.max[0]) == (1, 1, 1)
        assert run.stats["odd/empty"].count[0] == 0


class TensorFlowModels:
    """What only TensorFlow has."""

    def test_a_model_that_takes_strings(self):
        import tensorflow as tf

        keras = self.keras
        words = keras.layers.StringLookup(name="words")
        words.adapt(["a", "a", "b"])  # Keras 2 then counts the vocabulary among its weights
        inputs = keras.Input((1,), dtype="string")
        outputs = keras.layers.Embedding(3, 1, name="embed")(words(inputs))
        model = self.compiled(keras.Model(inputs, outputs))
        data = tf.data.Dataset.from_tensor_slices(([["a"], ["b"]], [[[1.0]], [[2.0]]])).batch(2)
        fit(model, data, callbacks=[board()])
        assert_logged(layerboard.read("run"), "words/activations", 0, [1, 2])
        assert [node.name for node in python_reader("run").graph.node][1:] == ["words", "embed"]

    def test_one_model_after_another_gets_no_warning_of_retracing(self, monkeypatch):
        import tensorflow as tf

        keras, heard = self.keras, logging.handlers.BufferingHandler(1000)
        monkeypatch.setattr(tf.get_logger(), "handlers", [heard])
        for _ in range(5):
            model = self.compiled(keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)]))
            fit(model, normal(1, 1), normal(1, 1), [board(kinds="activations")])
        assert not any("Saver" in each.getMessage() for each in heard.buffer)

    def summarizing(self, decorate=lambda call: call, **compiling):
        """Train a model that writes summaries and prints. Returns the steps that were written."""
        import tensorflow as tf

        keras, optimizer = self.keras, self.keras.optimizers.SGD(LEARNING_RATE)
        writer = tf.summary.create_file_writer("own")

        @decorate
        def note(x):
            step = tf.convert_to_tensor(optimizer.iterations)
            tf.print("noted", output_stream="file://printed")
            with writer.as_default(step):
                tf.summary.write("always", tf.reduce_mean(x))
                with tf.summary.record_if(step % 2 == 0):
                    tf.summary.write("even", tf.reduce_mean(x))

        class Noting(keras.layers.Layer):
            def call(self, x, training=False):
                if training:
                    note(x)
                return x

        model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(2), Noting()])
        model.compile(optimizer, "mse", jit_compile=False, **compiling)
        fit(model, normal(ROWS, 2), normal(ROWS, 2), [board()])
        writer.close()
        assert len(tags_of(layerboard.read("run"), "activations")) == 2
        (file,) = Path("own").iterdir()
        events = tf.compat.v1.train.summary_iterator(str(file))
        return sorted(
            (x.tag.split("/")[-1], each.step) for each in events for x in each.summary.value
        )

    @pytest.mark.parametrize("eager", [False, True])
    def test_a_replay_repeats_no_summary_and_no_print(self, eager):
        written = self.summarizing(run_eagerly=eager, steps_per_execution=1 + eager)
        assert written == [("always", 0), ("always", 1), ("even", 0)]
        assert Path("printed").read_text().split() == ["noted"] * 2

    def test_summaries_in_a_function_of_the_users_are_kept_and_get_a_notice(self):
        import tensorflow as tf

        with pytest.warns(LayerboardWarning, match="happen twice.*replay=False"):
            written = self.summarizing(tf.function)
        assert written.count(("always", 1)) == 2

    def test_raw_random_operations_keep_their_stream(self):
        import tensorflow as tf

        keras = self.keras

        class Noise(keras.layers.Layer):
            def call(self, x):
                return x + tf.random.normal(tf.shape(x))

        def build():
            stack = [keras.layers.Dense(3), Noise(), keras.layers.Dropout(0.5, seed=1)]
            return self.compiled(keras.Sequential(stack))

        rows = 4 * BATCH + 5
        run = Comparison(keras, build, normal(rows, 4), normal(rows, 3), every=2).run
        assert sorted(facts_of(run)) == [0, 2, 4]

    def test_a_layer_inside_a_branch_gets_one_notice_and_keeps_its_gradients(self):
        import tensorflow as tf

        keras = self.keras

        class Gate(keras.layers.Layer):
            def build(self, shape):
                self.inside = keras.layers.Dense(4, name="inside")
                self.inside.build(shape)

            def call(self, x):
                return tf.cond(tf.reduce_max(x) > 0, lambda: self.inside(x), lambda: x)

        def build():
            return self.compiled(keras.Sequential([keras.Input((4,)), Gate(name="gate")]))

        with pytest.warns(LayerboardWarning, match="output of gate.inside") as caught:
            trained = Comparison(keras, build, normal(ROWS, 4), normal(ROWS, 4))
        assert sum(each.category is LayerboardWarning for each in caught) == 1
        assert tags_of(trained.run, "activations") == {"gate/activations"}
        trained.assert_descends("gate.inside/weights", trained.model.weights[0])
