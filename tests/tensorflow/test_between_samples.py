"""What is followed in every step of a tape's loop, and that no step waits for it."""

from itertools import product

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import layerboard
from layerboard.session.budget import Budget
from layerboard.session.schedule import OPENING
from layerboard.tensorflow import watch
from tests.keras.harness import normal, tensorflow_as_device
from tests.support.scenarios import scalars_of
from tests.tensorflow.training import compare

NORM = "layerboard/gradient_norm"
MODES = {"eager": lambda step: step, "function": tf.function}
each_mode = pytest.mark.parametrize("mode", MODES.values(), ids=MODES)
each_keras = pytest.mark.parametrize("library", [keras, tf_keras], ids=["keras3", "keras2"])
X = normal(16, 4)
Y = X[:, :1]


def linear(library=keras, **arguments):
    library.utils.set_random_seed(0)
    model = library.Sequential([library.Input((4,)), library.layers.Dense(1, name="output")])
    return model, library.optimizers.SGD(0.01, **arguments)


def true_norm(model, y=Y):
    weight, bias = (each.numpy().astype(float) for each in model.weights)
    slopes = 2 * (X @ weight + bias - y) / len(X)
    return np.hypot(np.linalg.norm(X.T @ slopes), slopes.sum())


def step_of(model, optimizer, clip=None):
    """`clip` takes the gradients, and gives new ones and what the step is to return."""
    scale = getattr(optimizer, "scale_loss", lambda loss: loss)

    def step(y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(X) - y) ** 2)
            scaled = scale(loss)
        gradients = tape.gradient(scaled, model.weights)
        gradients, other = clip(gradients) if clip else (gradients, None)
        optimizer.apply_gradients(zip(gradients, model.weights, strict=True))
        return loss, other

    return step


def followed(make, mode, clip=None, steps=12, wrapped=False, **options):
    """The steps that have a norm, each of which is checked."""
    expected = {}

    def train(model, optimizer, wrap):
        step = mode(step_of(model, optimizer, clip))
        step = wrap(step) if wrapped else step
        for at in range(steps):
            expected[at] = true_norm(model)
            step(Y)

    norms = scalars_of(compare(make, train, **{"every": 100} | options), NORM)
    assert norms == pytest.approx({at: expected[at] for at in norms}, rel=1e-4)
    return list(norms)


def sampled(tag):
    return layerboard.read("run").stats[tag].steps.tolist()


def by_norm(gradients):
    return tf.clip_by_global_norm(gradients, 0.01)


class TestNorm:
    @each_mode
    @each_keras
    def test_that_the_loop_clips_by(self, mode, library):
        original = tf.clip_by_global_norm
        assert followed(lambda: linear(library), mode, by_norm) == list(range(12))
        assert tf.clip_by_global_norm is original
        assert layerboard.read("run")._tables[0].facts.norm_before_clipping

    @each_mode
    @each_keras
    def test_that_the_optimizer_clips_by(self, mode, library):
        assert followed(lambda: linear(library, global_clipnorm=0.01), mode) == list(range(12))

    @each_mode
    def test_a_loss_scale_is_taken_out(self, mode):
        def make():
            model, optimizer = linear()
            return model, keras.optimizers.LossScaleOptimizer(optimizer, initial_scale=64.0)

        assert followed(make, mode, by_norm) == list(range(12))

    @each_mode
    def test_the_optimizer_may_clip_inside_a_loss_scaler(self, mode):
        def make():
            model, optimizer = linear(global_clipnorm=0.01)
            return model, keras.optimizers.LossScaleOptimizer(optimizer, initial_scale=64.0)

        assert followed(make, mode) == list(range(12))

    @each_mode
    def test_or_after_accumulating(self, mode):
        model, optimizer = linear(global_clipnorm=0.01, gradient_accumulation_steps=2)
        step, expected = mode(step_of(model, optimizer)), {}
        with watch(model, optimizer, logdir="run", strict=True, every=100):
            for at in range(5):
                expected[at] = true_norm(model, 2 * Y)
                step(Y), step(3 * Y)
        assert scalars_of(layerboard.read("run"), NORM) == pytest.approx(expected, rel=1e-4)

    def test_that_a_wrapped_step_returns(self):
        xla = tf.function(jit_compile=True)
        assert followed(linear, xla, by_norm, wrapped=True) == list(range(12))

    @each_mode
    def test_the_clipping_of_other_tensors_is_not_taken_for_it(self, mode):
        def clip(gradients):
            return gradients, tf.clip_by_global_norm([3 * each for each in gradients], 1.0)[1]

        assert followed(linear, mode, clip) == [0]

    @each_mode
    @pytest.mark.parametrize("fits", [True, False])
    def test_an_eager_step_gets_our_own_if_that_fits_the_budget(self, mode, fits, monkeypatch):
        monkeypatch.setattr(Budget, "allows_every_step", lambda *_: fits)
        steps = followed(linear, mode, steps=110, every=None, budget=None)
        assert steps == [*OPENING, *range(100, 110 if fits and mode is not tf.function else 101)]

    @each_mode
    def test_the_loops_clipping_comes_before_the_optimizers(self, mode):
        assert followed(lambda: linear(global_clipnorm=0.001), mode, by_norm) == list(range(12))

    @each_mode
    def test_the_limit_may_be_a_variable(self, mode):
        limit = keras.Variable(0.01)
        assert followed(linear, mode, lambda x: tf.clip_by_global_norm(x, limit)) == list(range(12))

    @each_keras
    @pytest.mark.parametrize(
        ("mode", "source"),
        [("eager", "own"), *product(MODES, ["loop", "optimizer"])],
    )
    def test_a_tables_repeated_rows_are_summed_first(self, library, mode, source, monkeypatch):
        monkeypatch.setattr(Budget, "allows_every_step", lambda *_: True)
        model = library.Sequential([library.Input((4,)), library.layers.Embedding(5, 2)])
        optimizer = library.optimizers.SGD(global_clipnorm=1 if source == "optimizer" else None)

        @MODES[mode]
        def step():
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(model(tf.constant([[1, 1, 1, 3]])))
            gradients = tape.gradient(loss, model.weights)
            gradients = by_norm(gradients)[0] if source == "loop" else gradients
            optimizer.apply_gradients(zip(gradients, model.weights, strict=True))

        with watch(model, optimizer, logdir="run", strict=True, budget=None):
            for _ in range(104):
                step()
        assert scalars_of(layerboard.read("run"), NORM)[103] == pytest.approx(20**0.5)

    @each_mode
    def test_a_spike_in_it_alone_sets_off_a_burst_at_once(self, mode):
        model, optimizer = linear()
        factor = tf.Variable(1.0)
        step = mode(step_of(model, optimizer, lambda some: by_norm([factor * x for x in some])))
        with watch(model, optimizer, logdir="run", strict=True, budget=None):
            for at in range(120):
                factor.assign(1000 if at == 110 else 1)
                step(Y)
        assert sampled("output/activations")[len(OPENING) :] == [100, 113, 114, 115, 117]

    @each_mode
    def test_two_optimizers_norms_are_joined(self, mode):
        (a, first), (b, second) = linear(), linear(global_clipnorm=0.01)
        steps = mode(step_of(a, first, by_norm)), mode(step_of(b, second))
        expected = {}
        with watch({"a": a, "b": b}, [first, second], logdir="run", strict=True, every=100):
            for at in range(5):
                expected[at] = np.hypot(true_norm(a), true_norm(b, 2 * Y))
                steps[0](Y), steps[1](2 * Y)
        assert scalars_of(layerboard.read("run"), NORM) == pytest.approx(expected, rel=1e-4)


@each_keras
@pytest.mark.parametrize("how", ["eager", "function", "wrapped"])
def test_a_rate_that_is_assigned_for_three_steps(library, how):
    model, optimizer = linear(library)
    with watch(model, optimizer, logdir="run", strict=True, budget=None) as watcher:
        step = step_of(model, optimizer)
        step = step if how == "eager" else tf.function(step)
        step = watcher.wrap(step) if how == "wrapped" else step
        for at in range(90):
            optimizer.learning_rate = 0.0625 if 70 <= at < 73 else 0.015625
            step(Y)
    rates = scalars_of(layerboard.read("run"), "layerboard/learning_rate")
    assert [rates[at] for at in (69, 70, 72, 73)] == [0.015625, 0.0625, 0.0625, 0.015625]
    assert sampled("output/activations")[len(OPENING) :] == [71, 72, 73, 75, 87]


@pytest.mark.parametrize("how", ["eager", "function", "wrapped"])
def test_unfreezing_starts_the_opening_again(how):
    model, optimizer = linear()
    optimizer.build(model.weights)

    def step():
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(X) - Y) ** 2)
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)

    with watch(model, optimizer, logdir="run", strict=True, budget=None) as watcher:
        for is_trained, steps in ((False, 70), (True, 20)):
            model.weights[1].trainable = is_trained
            run = step if how == "eager" else tf.function(lambda: step())
            run = watcher.wrap(run) if how == "wrapped" else run
            for _ in range(steps):
                run()
    assert sampled("output/activations")[len(OPENING) :] == [71 + x for x in OPENING if x < 19]


class TestSeveralOptimizers:
    def train(self, mode, count, factor):
        """The last network's targets are multiplied at step 110."""
        models, optimizers = zip(*(linear() for _ in range(count)), strict=True)
        steps, expected = list(map(mode, map(step_of, models, optimizers))), {}
        with watch(dict(zip("abc", models, strict=False)), optimizers, logdir="run", budget=None):
            for at in range(180):
                expected[at] = true_norm(models[-1])
                for number, step in enumerate(steps):
                    step(Y * np.float32(factor if (at, number) == (110, 0) else 1))
        return expected

    @each_mode
    def test_a_spike_in_the_first_ones_loss_sets_off_a_burst_at_once(self, mode):
        self.train(mode, 2, 9)
        assert sampled("a.output/activations")[len(OPENING) :][:4] == [100, 113, 114, 115]

    @each_mode
    def test_the_search_for_a_nan_keeps_the_steps_apart(self, mode):
        with pytest.warns(layerboard.LayerboardWarning, match="non-finite"):
            expected = self.train(mode, 3, np.inf)
        stats = layerboard.read("run").stats
        assert stats["c.output/weights"].steps[-1] == 180
        norms = np.hypot(*(stats[f"c.output/{x}/gradients"].norm for x in ("weights", "biases")))
        steps = stats["c.output/weights/gradients"].steps
        assert norms == pytest.approx([expected[each] for each in steps], rel=1e-3)


class TestOnADevice:
    @pytest.mark.parametrize("how", ["eager", "function", "wrapped"])
    def test_only_a_sample_reads_on_the_training_thread(self, how, monkeypatch):
        model, optimizer = linear()
        with (
            tensorflow_as_device(monkeypatch) as reads,
            watch(model, optimizer, logdir="run", strict=True, every=100) as watcher,
        ):
            step, losses, norms = step_of(model, optimizer, by_norm), [], []
            step = step if how == "eager" else tf.function(step)
            step = watcher.wrap(step) if how == "wrapped" else step
            for at in range(80):
                if at == 1:
                    assert reads
                    reads.clear()
                loss, norm = step(Y)
                losses.append(loss), norms.append(norm)
                if at % 30 == 29:
                    watcher.log(twice=2 * loss)
            # A graph's numbers are handed over in bunches.
            assert set(reads) <= (
                {"layerboard.backends.tensorflow.gate"} if how == "function" else set()
            )
            assert len(reads) < 20
        run = layerboard.read("run")
        assert run.scalars["layerboard/loss"].values == pytest.approx(np.array(losses))
        assert run.scalars[NORM].values == pytest.approx(np.array(norms), rel=1e-5)
        assert scalars_of(run, "twice") == {at: 2 * float(losses[at]) for at in (29, 59)}
        assert set(scalars_of(run, "layerboard/learning_rate").values()) == {
            float(np.float32(0.01))
        }

    @pytest.mark.parametrize("on_device", [True, False])
    def test_a_graph_looks_at_its_loss_only_on_the_host(self, on_device, monkeypatch):
        monkeypatch.setattr("layerboard.backends.tensorflow.scalars._stands_for_device", on_device)
        with tf.device("/CPU:1"):
            model, optimizer = linear()
            step = tf.function(step_of(model, optimizer))
            with watch(model, optimizer, logdir="run", strict=True, every=100):
                step(Y)
        operations = step.get_concrete_function(Y).graph.get_operations()
        on_host = {each for each in operations if each.device.endswith("CPU:0")}
        sources = {x for each in on_host for x in each.control_inputs}
        for each in on_host:  # a branch's inputs cross only if it is taken
            needed = each.inputs[:1] if each.type == "If" else each.inputs
            sources |= {x.op for x in needed if x.dtype != tf.resource}
        assert (sources <= on_host) == on_device

    @each_mode
    def test_a_spike_is_found_and_dated(self, mode, monkeypatch):
        model, optimizer = linear()
        step = mode(step_of(model, optimizer))
        with (
            tensorflow_as_device(monkeypatch),
            watch(model, optimizer, logdir="run", strict=True, budget=None) as watcher,
        ):
            for at in range(320):
                step(Y * (9 if at == 110 else 1))
        assert [(each.rule, each.since_step) for each in watcher.findings] == [("loss-spike", 110)]
        assert len(layerboard.read("run").stats["output/activations"].steps) > len(OPENING) + 3
