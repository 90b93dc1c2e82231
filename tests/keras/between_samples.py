"""What is followed in every step, and how the schedule reacts, in Keras 3 and in Keras 2."""

import numpy as np
import pytest

import layerboard
from layerboard.session.budget import Budget
from layerboard.session.schedule import OPENING
from tests.keras.harness import board, fit, normal, state_of, tensorflow_as_device
from tests.support.checks import assert_identical


def rates():
    chart = layerboard.read("run").scalars["layerboard/learning_rate"]
    return dict(zip(chart.steps.tolist(), chart.values.tolist(), strict=True))


def sampled():
    return layerboard.read("run").stats["output/weights/updates"].steps.tolist()


class BetweenSamples:
    keras = None

    def model(self, rate=0.01, **compiling):
        keras = self.keras
        keras.utils.set_random_seed(0)
        layers = [keras.layers.Dense(4, name="hidden"), keras.layers.Dense(1, name="output")]
        model = keras.Sequential([keras.Input((4,)), *layers])
        model.compile(keras.optimizers.SGD(rate), "mse", **compiling)
        return model

    def train(self, model, steps, *callbacks, scale=None):
        x = normal(16 * steps, 4)
        y = x[:, :1] * (1 if scale is None else np.repeat(scale, 16)[:, None])
        return state_of(model, fit(model, x, y, callbacks, batch_size=16))

    def watching(self):
        return board(every=None, budget=None, kinds=["weights", "updates"], replay=False)

    def test_a_rate_that_a_callback_sets_for_three_steps(self):
        class Bug(self.keras.callbacks.Callback):
            def on_train_batch_begin(self, batch, logs=None):
                if batch in (70, 73):
                    getattr(self.model, "jax_state_sync", lambda: None)()
                    self.model.optimizer.learning_rate.assign(0.0625 if batch == 70 else 0.015625)

        self.train(self.model(0.015625), 80, Bug(), self.watching())
        assert [rates()[n] for n in (69, 70, 72, 73)] == [0.015625, 0.0625, 0.0625, 0.015625]
        assert 71 <= sampled()[len(OPENING)] <= 72

    @pytest.mark.parametrize("together", [1, 4])
    def test_a_schedule_is_followed_at_every_step(self, together):
        def model():
            schedule = self.keras.optimizers.schedules.CosineDecay(
                0.0, 30, warmup_target=0.01, warmup_steps=10
            )
            return self.model(schedule, steps_per_execution=together)

        watching = board(every=20, kinds="weights", replay=together > 1)
        assert_identical(self.train(model(), 40), self.train(model(), 40, watching))
        steps = np.arange(40)
        expected = np.where(steps < 10, steps / 10, (1 + np.cos(np.pi * (steps - 10) / 30)) / 2)
        assert [rates()[n] for n in steps] == pytest.approx(expected / 100, rel=1e-3)

    def norms(self, steps, clip=None, **options):
        """The steps that have a norm, each of which is checked."""
        x, expected = normal(16, 4), []

        class Expect(self.keras.callbacks.Callback):
            def on_train_batch_begin(self, batch, logs=None):
                getattr(self.model, "jax_state_sync", lambda: None)()
                weight, bias = self.model.get_weights()
                slopes = 2 * (x @ weight + bias - x[:, :1]) / len(x)
                expected.append(np.hypot(np.linalg.norm(x.T @ slopes), slopes.sum()))

        def train(*callbacks):
            keras, data = self.keras, np.tile(x, (steps, 1))
            keras.utils.set_random_seed(0)
            model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1, name="output")])
            model.compile(keras.optimizers.SGD(0.01, global_clipnorm=clip), "mse", run_eagerly=True)
            return state_of(model, fit(model, data, data[:, :1], callbacks, batch_size=16))

        assert_identical(train(Expect()), train(board(**options)))
        chart = layerboard.read("run").scalars["layerboard/gradient_norm"]
        assert chart.values == pytest.approx([expected[each] for each in chart.steps], rel=1e-4)
        return chart.steps.tolist()

    def test_the_norm_that_an_eager_optimizer_clips_by(self):
        assert self.norms(8, clip=0.01, every=100) == list(range(8))

    @pytest.mark.parametrize("fits", [True, False])
    def test_without_clipping_it_is_computed_if_that_fits_the_budget(self, fits, monkeypatch):
        monkeypatch.setattr(Budget, "allows_every_step", lambda *_: fits)
        end = 104 if fits and self.keras.backend.backend() != "jax" else 101
        assert self.norms(104, every=None, budget=None) == [*OPENING, *range(100, end)]

    def test_a_norm_among_the_steps_results_is_followed_whatever_the_update_freq(self):
        class Returning(self.keras.Sequential):
            def compute_metrics(self, x, y, *args, **kwargs):
                return {**super().compute_metrics(x, y, *args, **kwargs), "grad_norm": y[0, 0] ** 2}

        model = Returning([self.keras.Input((4,)), self.keras.layers.Dense(1, name="output")])
        model.compile("sgd", "mse")
        y = np.repeat(np.arange(6, dtype="float32"), 16)[:, None]
        fit(model, normal(96, 4), y, [board(every=100, update_freq="epoch")], batch_size=16)
        assert layerboard.read("run").scalars["grad_norm"].values.tolist() == [0, 1, 4, 9, 16, 25]

    def test_a_spike_in_the_loss(self):
        scale = np.where(np.arange(90) == 70, 5, 1).astype("float32")
        watching = self.watching()
        self.train(self.model(), 90, watching, scale=scale)
        assert sampled() == [*OPENING, 73, 74, 75, 77, 89]
        assert [(each.rule, each.severity, each.since_step) for each in watching.findings] == [
            ("loss-spike", "info", 70)
        ]

    def test_a_recompile_opens_the_schedule_again_and_a_second_fit_does_not(self):
        model, watching = self.model(), self.watching()
        self.train(model, 35, watching)
        self.train(model, 35, watching)
        model.compile("sgd", "mse")
        self.train(model, 10, watching)
        assert sampled() == [*OPENING, 70, 71, 72, 74, 78]


class OnTensorFlow(BetweenSamples):
    def test_only_a_sample_reads_a_device_on_the_training_thread(self, monkeypatch):
        class Forget(self.keras.callbacks.Callback):
            def on_train_batch_begin(self, batch, logs=None):
                if batch == 1:
                    assert reads
                    reads.clear()
                waits[:] = reads

        def scalars(name, *callbacks):
            self.train(self.model(metrics=["mae"]), 20, board(logdir=name, every=100), *callbacks)
            logged = layerboard.read(name).scalars
            return [logged[x].values.tolist() for x in ("loss", "mae", "layerboard/learning_rate")]

        on_host, waits = scalars("host"), ["no step"]
        with tensorflow_as_device(monkeypatch) as reads:
            assert scalars("device", Forget()) == on_host
        assert (waits, len(on_host[0])) == ([], 20)
