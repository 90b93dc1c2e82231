"""The ways in which a loop may be written."""

import copy
import gc
import threading
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import layerboard
from layerboard import LayerboardWarning
from layerboard.keras_common.tape import hooks
from layerboard.tensorflow import watch
from tests.keras.harness import assert_follows_problem, mirrored_strategy, normal
from tests.support.checks import assert_logged
from tests.support.contract import TAGS, layer_tags
from tests.support.problem import BATCH, LEARNING_RATE, Problem
from tests.support.scenarios import assert_step, scalars_of
from tests.tensorflow.training import build, compare, step_of

PROBLEM = Problem()
BATCHES = [PROBLEM.batch(step) for step in range(3)]
EXPECTED = PROBLEM.expected(3)
MODES = {"eager": lambda step: step, "function": tf.function}
each_mode = pytest.mark.parametrize("mode", MODES.values(), ids=MODES)
each_keras = pytest.mark.parametrize("library", [keras, tf_keras], ids=["keras3", "keras2"])


def assert_true_values(run, without=()):
    for step in range(3):
        assert_step(run, step, EXPECTED[step], without=without)
    losses = {step: EXPECTED[step]["loss"] for step in range(3)}
    assert scalars_of(run, "layerboard/loss") == pytest.approx(losses, rel=1e-4)


def feed(step, batches=BATCHES):
    for x, y in batches:
        step(x, y)


def plainly(mode):
    return lambda model, optimizer, _: feed(mode(step_of(model, optimizer)))


def dataset_of(batches):
    return tf.data.Dataset.from_tensor_slices(tuple(map(np.stack, zip(*batches, strict=True))))


class Dense(tf.Module):
    def __init__(self, name):
        initial = PROBLEM.initial_weights()
        self.weight = tf.Variable(initial[f"{name}/weights"])
        self.bias = tf.Variable(initial[f"{name}/biases"])

    def __call__(self, x):
        return x @ self.weight + self.bias


class Network(tf.Module):
    def __init__(self, function=lambda x: x):
        self.hidden, self.output, self.function = Dense("hidden"), Dense("output"), function

    def __call__(self, x, training=False):
        return self.output(self.function(self.hidden(x)))


class TestModels:
    @each_mode
    @each_keras
    def test_a_plain_module(self, mode, library):
        run = compare(lambda: (Network(), library.optimizers.SGD(LEARNING_RATE)), plainly(mode))
        assert_true_values(run)
        assert [each.kind for each in run.layers] == ["dense", "dense"]

    def test_keras_layers_in_a_list_of_a_module_and_built_by_the_first_step(self):
        class Stack(tf.Module):
            def __init__(self):
                keras.utils.set_random_seed(0)
                self.stack = [keras.layers.Dense(5), keras.layers.Dense(3)]

            def __call__(self, x, training):
                return self.stack[1](self.stack[0](x))

            @property
            def trainable_variables(self):
                return [each for layer in self.stack for each in layer.trainable_variables]

            variables = trainable_variables

        run = compare(lambda: (Stack(), keras.optimizers.Adam()), plainly(tf.function))
        renamed = {tag.replace("hidden", "stack.0").replace("output", "stack.1") for tag in TAGS}
        assert layer_tags(run.stats) == renamed
        assert all(list(run.stats[tag].steps[:3]) == [0, 1, 2] for tag in renamed)

    @each_mode
    def test_a_tap_and_the_further_kinds(self, mode):
        def make():
            model = Network(lambda x: layerboard.tap("doubled", 2 * x) / 2)
            return model, keras.optimizers.SGD(LEARNING_RATE, momentum=0.5)

        run, expected = compare(make, plainly(mode), kinds="all"), EXPECTED[0]
        slope = 2 * (expected["output/activations"] - BATCHES[0][1]) / BATCHES[0][1].size
        assert_logged(run, "(root)/doubled", 0, 2 * expected["hidden/activations"])
        assert_logged(run, "hidden/activations/gradients", 0, slope @ expected["output/weights"].T)
        assert sum(each.kind == "optimizer_state" for each in run.stats.values()) == 4

    def test_attention_is_computed_on_sampled_steps_only(self):
        x = normal(2, 8, 4)
        inputs = keras.Input((8, 4))
        layer = keras.layers.MultiHeadAttention(2, 2, name="attention")
        model, optimizer = keras.Model(inputs, layer(inputs, inputs)), keras.optimizers.SGD()
        query, key = (np.einsum("btd,dhk->bhtk", x, layer.weights[at]) for at in (0, 2))
        with watch(model, optimizer, logdir="run", strict=True):
            step = tf.function(step_of(model, optimizer))
            step(x, x)
        logits = query @ key.swapaxes(2, 3) / 2**0.5
        assert_logged(layerboard.read("run"), "attention/attention_logits", 0, logits)
        # The entropy's logarithm leads to nothing outside the branch, so it is not run there.
        graph = step.get_concrete_function(x, x).graph
        used = [each for each in graph.get_operations() if each.type == "Log"]
        assert used
        for operation in used:
            assert not operation.op_def.is_stateful
            used += [y for output in operation.outputs for y in output.consumers()]

    @each_mode
    @pytest.mark.parametrize("is_inside", [False, True])
    def test_a_dead_layer_with_a_plain_function(self, mode, is_inside):
        class Rectified(Dense):
            def __call__(self, x):
                return tf.nn.relu(super().__call__(x))

        model, optimizer = Network(tf.nn.relu), keras.optimizers.SGD(LEARNING_RATE)
        if is_inside:
            model.hidden, model.function = Rectified("hidden"), lambda x: x
        model.hidden.bias.assign(tf.fill([8], -20.0))
        with pytest.warns(LayerboardWarning), watch(model, optimizer, strict=True) as watcher:
            feed(mode(step_of(model, optimizer)), [(normal(512, 4), normal(512, 3))] * 20)
        assert [(each.rule, each.layer) for each in watcher.findings] == [("dead-units", "hidden")]

    @each_mode
    def test_layers_side_by_side_are_not_taken_for_a_chain(self, mode):
        def make():
            model = Network(lambda x: x + model.side(BATCHES[0][0]))
            model.side = Dense("hidden")
            return model, keras.optimizers.SGD(LEARNING_RATE)

        inputs = {each.name: set(each.inputs) for each in compare(make, plainly(mode)).layers}
        assert inputs == {"hidden": set(), "side": set(), "output": {"hidden", "side"}}

    def test_a_residual_block_rounds_as_it_does_unwatched(self):
        """TensorFlow joins the norm's sum with the next one, unless the first has another use."""

        def make():
            keras.utils.set_random_seed(0)
            layers, inputs = keras.layers, keras.Input((6, 6, 2))
            x = layers.BatchNormalization()(layers.Conv2D(2, 3, padding="same")(inputs))
            x = layers.Flatten()(layers.ReLU()(layers.Add()([inputs, x])))
            outputs = layers.Dense(3)(layers.Activation("gelu")(layers.Dense(8)(x)))
            return keras.Model(inputs, outputs), keras.optimizers.Adam()

        def train(model, optimizer, _):
            feed(tf.function(step_of(model, optimizer)), [(normal(8, 6, 6, 2), normal(8, 3))] * 4)

        run = compare(make, train, every=2)
        assert sum(tag.endswith("activations") for tag in run.stats) == 8


class TestLoops:
    @each_keras
    def test_train_on_batch(self, library):
        run = compare(lambda: build(library), lambda model, *_: feed(model.train_on_batch))
        assert_true_values(run)
        assert_logged(run, "(data)/targets", 1, BATCHES[1][1])
        assert run._tables[0].facts.losses[0].function == "squared"

    def test_a_loop_inside_the_function(self):
        def train(model, optimizer, _):
            step, batches = step_of(model, optimizer), map(PROBLEM.batch, range(9))
            optimizer.build(model.trainable_variables)

            @tf.function
            def epoch(dataset):
                for x, y in dataset:
                    step(x, y)

            epoch(dataset_of(batches))

        assert_follows_problem(compare(lambda: build(keras), train, every=4), PROBLEM, 9, [0, 4, 8])

    @each_mode
    def test_micro_batches_by_hand_are_merged_and_other_passes_left_out(self, mode):
        def train(model, optimizer, _):
            @mode
            def step(x, y):
                x, total, variables = tf.convert_to_tensor(x), [], model.trainable_variables
                model(9 * x)
                with tf.GradientTape() as tape:
                    tape.watch(x)
                    saliency = model(5 * x)
                tape.gradient(saliency, x)
                for part in (slice(BATCH // 2), slice(BATCH // 2, None)):
                    with tf.GradientTape() as tape:
                        loss = tf.reduce_mean((model(x[part]) - y[part]) ** 2) / 2
                    total.append(tape.gradient(loss, variables))
                optimizer.apply([a + b for a, b in zip(*total, strict=True)], variables)

            feed(step)

        assert_true_values(compare(lambda: build(keras), train))

    @each_mode
    @pytest.mark.parametrize("clips", [False, True])
    @pytest.mark.parametrize("order", [1, -1])
    def test_a_batch_whose_gradients_are_dropped_is_left_out(self, mode, clips, order):
        def train(model, optimizer, _):
            def gradients_of(x, y):
                with tf.GradientTape() as tape:
                    loss = tf.reduce_mean((model(x) - y) ** 2)
                return tape.gradient(loss, model.weights)

            def step(x, y):
                gradients = [gradients_of(x * each, y) for each in (1, np.nan)[::order]][::order][0]
                gradients = tf.clip_by_global_norm(gradients, 1e6)[0] if clips else gradients
                optimizer.apply(gradients, model.weights)

            feed(mode(step))

        assert_true_values(compare(lambda: build(keras), train))

    @each_mode
    def test_a_loss_that_is_differentiated_for_each_layer_in_turn_counts_once(self, mode):
        def train(model, optimizer, _):
            def step(x, y):
                with tf.GradientTape(persistent=True) as tape:
                    loss = tf.reduce_mean((model(x) - y) ** 2)
                first, last = (tape.gradient(loss, each.weights) for each in model.layers)
                optimizer.apply(first + last, model.weights)

            feed(mode(step))

        assert_true_values(compare(lambda: build(keras), train))

    def test_an_update_that_fails_in_a_function_is_no_step(self):
        model, optimizer = build(keras)

        @tf.function
        def step(x, y):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((model(x) - y) ** 2)
            gradients = tape.gradient(loss, model.weights)
            optimizer.apply([tf.debugging.check_numerics(x, "") for x in gradients], model.weights)

        with watch(model, optimizer, logdir="run", strict=True, every=100):
            for x, y in BATCHES:
                step(x, y)
                with pytest.raises(tf.errors.InvalidArgumentError):
                    step(x * np.nan, y)
        losses = {step: EXPECTED[step]["loss"] for step in range(3)}
        assert scalars_of(layerboard.read("run"), "layerboard/loss") == pytest.approx(losses, 1e-4)

    def test_a_tape_in_another_function_than_the_update_gets_one_notice(self):
        def train(model, optimizer, _):
            @tf.function
            def gradients_of(x, y):
                with tf.GradientTape() as tape:
                    loss = tf.reduce_mean((model(x) - y) ** 2)
                return tape.gradient(loss, model.trainable_variables)

            feed(lambda x, y: optimizer.apply(gradients_of(x, y), model.trainable_variables))

        with pytest.warns(LayerboardWarning, match="another tf.function") as caught:
            run = compare(lambda: build(keras), train)
        assert len(caught) == 1
        assert_step(run, 2, EXPECTED[2], without=["hidden/activations", "output/activations"])

    @each_mode
    @pytest.mark.parametrize("order", ["ab", "ba", "bba"])
    def test_several_optimizers_make_one_step(self, mode, order):
        def make():
            (a, first), (b, second) = build(keras), build(keras)
            return {"a": a, "b": b}, [first, second]

        def train(models, optimizers, _):
            steps = {x: mode(step_of(models[x], y)) for x, y in zip("ab", optimizers, strict=True)}
            for x, y in BATCHES:
                for name in order:
                    steps[name](x, y * (1 if name == "a" else 2))

        run = compare(make, train, every=2)
        assert layer_tags(run.stats) == {f"{name}.{tag}" for name in "ab" for tag in TAGS}
        for tag in TAGS:
            assert list(run.stats[f"b.{tag}"].steps[:2]) == [0, 2]
            assert_logged(run, f"a.{tag}", 2, EXPECTED[2][tag], 1e-4)
        losses = [each["loss"] for each in EXPECTED[:3]]
        assert run.scalars["layerboard/loss"].values == pytest.approx(losses, rel=1e-4)
        assert (len(run._tables[1].facts.groups), run._tables[1].facts.unoptimized) == (2, [])

    @each_keras
    @pytest.mark.parametrize(
        ("how", "every"), [("eager", 4), ("function", 4), ("function", 70), ("wrapped", 4)]
    )
    def test_mirrored_strategy(self, library, how, every):
        strategy, steps = mirrored_strategy(), 9 if every == 4 else 72

        def make():
            with strategy.scope():
                return build(library)

        def train(model, optimizer, wrap):
            def step(x, y):
                losses = strategy.run(step_of(model, optimizer, replicas=2), (x, y))
                return strategy.reduce("SUM", losses, axis=None)

            def split(array):
                return strategy.experimental_distribute_values_from_function(
                    lambda context: tf.constant(
                        np.split(array, 2)[context.replica_id_in_sync_group]
                    )
                )

            step = step if how == "eager" else tf.function(step)
            batches = [map(split, PROBLEM.batch(at)) for at in range(steps)]
            feed(wrap(step) if how == "wrapped" else step, batches)

        run = compare(make, train, every=every)
        assert_follows_problem(run, PROBLEM, steps, [0, 4, 8] if every == 4 else [0, 70])
        losses = [each["loss"] for each in PROBLEM.expected(steps)[:steps]]
        assert run.scalars["layerboard/loss"].values == pytest.approx(losses, rel=1e-4)

    @each_mode
    def test_a_scheduled_rate_is_logged_at_every_step(self, mode):
        schedule = keras.optimizers.schedules.PolynomialDecay(0.01, 4, 0.0)
        run = compare(lambda: (Network(), keras.optimizers.SGD(schedule)), plainly(mode), every=50)
        rates = scalars_of(run, "layerboard/learning_rate")
        assert rates == pytest.approx({0: 0.01, 1: 0.0075, 2: 0.005})

    def test_a_sample_in_a_graph_repeats_no_product_of_matrices(self):
        model, optimizer = build(keras)

        @tf.function
        def step(x, y):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((model(x) - y) ** 2)
            halves = [each / 2 for each in tape.gradient(loss, model.weights)]
            optimizer.apply(halves, model.weights)

        with watch(model, optimizer, logdir="run", strict=True):
            step(*BATCHES[0])
        functions = step.get_concrete_function(*BATCHES[0]).graph.as_graph_def().library.function
        in_branches = {node.op for each in functions for node in each.node_def}
        assert "EagerPyFunc" in in_branches
        assert not [each for each in in_branches if "MatMul" in each]

    @each_mode
    def test_weights_are_read_after_what_the_forward_pass_writes(self, mode):
        def train(model, optimizer, _):
            step, bias = step_of(model, optimizer), model.hidden.bias

            def slowly_set(x):
                ones = tf.ones((600, 600)) + 0 * x[0, 0]
                bias.assign(tf.fill([8], tf.reduce_max(ones @ ones) / 600))

            feed(mode(lambda x, y: (slowly_set(x), step(x, y))))

        run = compare(lambda: (Network(), keras.optimizers.SGD(LEARNING_RATE)), train)
        for step in range(3):
            assert_logged(run, "hidden/biases", step, np.ones(8))

    @pytest.mark.parametrize("on_device", [False, True])
    def test_the_end_of_an_iterator_in_the_function_is_no_step(self, on_device, monkeypatch):
        monkeypatch.setattr("layerboard.backends.tensorflow.scalars._stands_for_device", on_device)
        losses = []

        def train(model, optimizer, _):
            step = tf.function(lambda data: step_of(model, optimizer)(*next(data)))
            losses.clear()
            for _ in range(4):
                iterator = iter(dataset_of(BATCHES))
                losses.extend(float(step(iterator)) for _ in BATCHES)
                with pytest.raises(tf.errors.OutOfRangeError):
                    step(iterator)
            optimizer.iterations.assign(0)  # the failed calls may or may not have counted

        run = compare(lambda: build(keras), train, every=100)
        assert scalars_of(run, "layerboard/loss") == pytest.approx(dict(enumerate(losses)))

    @pytest.mark.parametrize("logs_from", ["another thread", "the graph"])
    def test_a_log_in_the_midst_of_a_step_loses_none(self, logs_from):
        model, optimizer = build(keras)

        def log():
            if logs_from == "the graph":
                return watcher.log(number=1)
            with ThreadPoolExecutor(1) as pool:
                return pool.submit(watcher.log, number=1).result()

        @tf.function
        def step(x, y):
            tf.py_function(log, [], [])
            return step_of(model, optimizer)(x, y)

        with watch(model, optimizer, logdir="run", strict=True, every=50) as watcher:
            losses = [float(step(*PROBLEM.batch(at))) for at in range(120)]
        logged = scalars_of(layerboard.read("run"), "layerboard/loss")
        assert logged == pytest.approx(dict(enumerate(losses)))

    @each_mode
    def test_training_on_another_thread_logs_at_its_own_steps(self, mode):
        model, optimizer = build(keras)

        def train(step):
            for at in range(9):
                watcher.log(twice=2 * step(*PROBLEM.batch(at)))

        watcher = watch(model, optimizer, logdir="run", strict=True, every=50)
        with watcher, ThreadPoolExecutor(1) as pool:
            pool.submit(train, mode(step_of(model, optimizer))).result()
        assert list(scalars_of(layerboard.read("run"), "twice")) == list(range(9))

    def test_a_loss_near_the_largest_float_is_followed(self):
        model, optimizer = Network(), keras.optimizers.SGD(0.0)

        @tf.function
        def step():
            with tf.GradientTape() as tape:
                loss = 3e38 + tf.reduce_mean(model(BATCHES[0][0]))
            optimizer.apply(tape.gradient(loss, model.variables), model.variables)

        with (
            warnings.catch_warnings(),
            watch(model, optimizer, logdir="run", strict=True, every=99),
        ):
            warnings.simplefilter("error", RuntimeWarning)
            for _ in range(70):
                step()
        losses = scalars_of(layerboard.read("run"), "layerboard/loss")
        assert losses == pytest.approx(dict.fromkeys(range(70), 3e38))

    def test_a_graph_calls_python_on_few_steps(self, monkeypatch):
        model, optimizer = build(keras)
        with watch(model, optimizer, logdir="run", strict=True, every=1000) as watcher:
            step, calls = tf.function(step_of(model, optimizer)), []
            step(*BATCHES[0])
            monkeypatch.setattr(watcher._follower.graphs, "_on_hand_over", lambda: calls.append(1))
            feed(step, BATCHES[:1] * 200)
        assert len(calls) == 3
        assert len(layerboard.read("run").scalars["layerboard/loss"].steps) == 201

    def test_on_finding_runs_on_the_users_thread_in_a_loop_that_logs_nothing(self):
        def stop(finding):
            raise LookupError(threading.current_thread())

        model, optimizer = build(keras)
        batches = map(Problem(poisoned_step=3).batch, range(20))
        with (
            pytest.warns(LayerboardWarning, match="non-finite"),
            pytest.raises(LookupError) as caught,
            watch(model, optimizer, every=100, on_finding=stop),
        ):
            feed(tf.function(step_of(model, optimizer)), batches)
        assert (caught.value.args, int(optimizer.iterations)) == ((threading.current_thread(),), 5)

    def test_a_checkpoint_that_is_restored_after_watch_gives_the_step(self):
        model, optimizer = build(keras)
        with watch(model, optimizer, logdir="run", strict=True) as watcher:
            optimizer.iterations.assign(50)
            tf.function(model)(BATCHES[0][0])
            watcher.log(validation=1)
            feed(tf.function(step_of(model, optimizer)))
        assert list(layerboard.read("run").stats["hidden/activations"].steps) == [50, 51, 52]


class TestWrap:
    def test_the_users_metrics_and_generators_are_put_back(self, capfd):
        def train(model, optimizer, wrap):
            metric, noise = keras.metrics.Mean(), tf.random.Generator.from_seed(1)
            inner = tf.function(step_of(model, optimizer), jit_compile=True)

            @tf.function
            def step(x, y):
                tf.print("a step")
                metric.update_state(inner(x, y) + noise.normal(()))

            feed(wrap(step))
            return [metric]

        assert_true_values(compare(lambda: build(keras), train))
        assert capfd.readouterr().err.count("a step") == 2 * len(BATCHES)

    def test_a_gan_with_two_tapes_keeps_every_bit(self):
        entropy = keras.losses.BinaryCrossentropy(from_logits=True)

        def make():
            keras.utils.set_random_seed(0)
            networks = [[keras.Input((4,)), keras.layers.Dense(size)] for size in (4, 1)]
            models = dict(zip("gd", map(keras.Sequential, networks), strict=True))
            return models, [keras.optimizers.Adam(), keras.optimizers.Adam()]

        def train(models, optimizers, wrap):
            @wrap
            @tf.function
            def step(x, _):
                with tf.GradientTape() as first, tf.GradientTape() as second:
                    fake = models["d"](models["g"](tf.random.normal(x.shape)))
                    real, ones = models["d"](x), tf.ones_like(fake)
                    losses = entropy(ones, fake), entropy(ones, real) + entropy(0 * ones, fake)
                pairs = zip((first, second), losses, models.values(), strict=True)
                gradients = [tape.gradient(loss, model.weights) for tape, loss, model in pairs]
                for at, model in enumerate(models.values()):
                    optimizers[at].apply(gradients[at], model.weights)

            feed(step)

        run = compare(make, train)
        assert sum(each.kind == "gradients" for each in run.stats.values()) == 4

    @each_keras
    def test_train_on_batch_under_xla(self, library):
        def train(model, optimizer, wrap):
            model.compile(optimizer, "mse", jit_compile=True)
            feed(wrap(model.train_on_batch))

        assert_true_values(compare(lambda: build(library), train))

    def test_a_step_that_reads_its_own_batch_is_not_replayed(self):
        def train(model, optimizer, wrap):
            step = wrap(tf.function(lambda data: step_of(model, optimizer)(*next(data))))
            iterator = iter(dataset_of(BATCHES))
            for _ in BATCHES:
                step(iterator)

        with pytest.warns(LayerboardWarning, match="could not replay.*iterator"):
            run = compare(lambda: build(keras), train, strict=False)
        assert_logged(run, "hidden/weights/updates", 2, EXPECTED[2]["hidden/weights/updates"], 1e-4)

    @pytest.mark.parametrize("logs", [False, True])
    @pytest.mark.parametrize("cause", ["jit_compile=True", "traced before"])
    def test_without_it_training_goes_on_and_one_notice_names_it(self, cause, logs):
        model, optimizer = build(keras)
        step = tf.function(step_of(model, optimizer), jit_compile=cause == "jit_compile=True")
        if cause == "traced before":
            step.get_concrete_function(*BATCHES[0])
        watcher = watch(model, optimizer, logdir="run")

        def train():
            for x, y in BATCHES:
                loss = step(x, y)
                if logs:
                    watcher.log(loss=loss)

        with pytest.warns(LayerboardWarning, match=f"{cause}.*watcher.wrap") as caught:
            train()
        watcher.close()
        run = layerboard.read("run")
        assert sum(each.category is LayerboardWarning for each in caught) == 1
        assert_logged(run, "hidden/weights", 3, EXPECTED[3]["hidden/weights"])
        assert not logs or list(run.scalars["loss"].steps) == [0, 1, 2]

    @pytest.mark.parametrize("is_function", [True, False])
    def test_a_step_that_has_already_run_under_watch_is_counted_once(self, is_function):
        def train(model, optimizer, wrap):
            step = tf.function(step_of(model, optimizer)) if is_function else model.train_on_batch
            feed(step, BATCHES[:1])
            feed(wrap(step), BATCHES[1:])

        assert_true_values(compare(lambda: build(keras), train))

    def test_it_also_serves_a_function_that_was_traced_before(self):
        model, optimizer = build(keras)
        step = tf.function(step_of(model, optimizer))
        step.get_concrete_function(*BATCHES[0])
        with watch(model, optimizer, logdir="run", strict=True) as watcher:
            feed(watcher.wrap(step))
        assert_true_values(layerboard.read("run"))


class TestLifetime:
    def test_it_lasts_as_long_as_the_optimizer_and_then_writes_the_final_weights(self):
        def train():
            model, optimizer = build(keras)
            watch(model, optimizer, logdir="run", strict=True)
            gc.collect()
            feed(tf.function(step_of(model, optimizer)))
            return weakref.ref(model)

        model = train()
        gc.collect()
        gc.collect()
        assert (model(), hooks.listeners()) == (None, [])
        assert_logged(layerboard.read("run"), "hidden/weights", 3, EXPECTED[3]["hidden/weights"])

    def test_closing_inside_a_tape_leaves_no_layer_tapped(self):
        model, optimizer = build(keras)
        watcher = watch(model, optimizer, logdir="run", strict=True)
        feed(step_of(model, optimizer))
        with tf.GradientTape():
            watcher.close()
        assert "layerboard" not in keras.layers.Layer.__call__.__module__

    def test_a_function_goes_on_working_after_close(self):
        model, optimizer = build(keras)
        with watch(model, optimizer, logdir="run", strict=True):
            step = tf.function(step_of(model, optimizer))
            feed(step, BATCHES[:1])
        feed(step, BATCHES[1:])
        np.testing.assert_allclose(model.weights[0], EXPECTED[3]["hidden/weights"], atol=1e-6)
        assert list(layerboard.read("run").stats["hidden/weights"].steps) == [0, 1]

    def test_a_module_with_its_step_can_be_saved_and_its_optimizer_copied(self):
        model, optimizer = Network(), tf_keras.optimizers.legacy.SGD(LEARNING_RATE)
        model.optimizer, model.step = optimizer, tf.function(step_of(model, optimizer))
        with watch(model, logdir="run", strict=True):
            feed(model.step, BATCHES[:2])
            tf.saved_model.save(model, "saved")
            assert copy.deepcopy(vars(optimizer)["_layerboard_follower"]) is None
        loaded = tf.saved_model.load("saved")
        loaded.step(*BATCHES[2])
        np.testing.assert_allclose(loaded.hidden.weight, EXPECTED[3]["hidden/weights"], atol=1e-6)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda: (len, keras.optimizers.SGD()), "Keras model or a tf.Module"),
        (lambda: (Network(),), "needs the Keras optimizer"),
        (lambda: (Network(), "logs/run"), "Options go by keyword"),
    ],
)
def test_a_wrong_argument_raises_at_once(arguments, message):
    with pytest.raises(TypeError, match=message):
        watch(*arguments())


def test_wrap_takes_no_plain_function():
    with pytest.raises(TypeError, match="seen without it"):
        watch(*build(keras), enabled=False).wrap(lambda: None)
