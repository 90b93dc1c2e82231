"""What is followed in every step, and how the schedule reacts, in Keras 3 and in Keras 2."""

import numpy as np
import pytest

import layerboard
from layerboard.session.schedule import OPENING
from tests.keras.harness import board, fit, normal, state_of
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
