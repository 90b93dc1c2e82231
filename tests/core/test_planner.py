"""The default schedule reacts to jumps and to changes, and keeps to its budget."""

from types import SimpleNamespace

import numpy as np
import pytest

import layerboard
from layerboard.session import budget
from layerboard.session.options import Options
from layerboard.session.schedule import OPENING
from layerboard.tensors import Pending
from tests.core import logs

USUAL = [*OPENING, *range(100, 10_000, 100), *range(10_000, 1_000_000, 1_000)]


def calm(step):
    return 1 + 2 * 0.97**step + 0.02 * np.sin(step**2)


def spiky(*starts):
    return lambda step: calm(step) + 8 * any(0 <= step - each < 4 for each in starts)


class Run:
    """A loop on a clock of its own. On a `lag`, each loss arrives so many steps late."""

    def __init__(self, monkeypatch, step_seconds=0.01, sample_seconds=0.001, load=1, **options):
        self.now, self.spent, self.sampled, self.step = 0.0, 0.0, [], 0
        self.step_seconds, self.sample_seconds = step_seconds, sample_seconds
        clock = SimpleNamespace(perf_counter=lambda: self.now, process_time=lambda: self.now / load)
        monkeypatch.setattr(budget, "time", clock)
        self.session = logs.started(**options)

    def train(self, steps, loss=calm, rate=lambda step: 0.1, pause=lambda step: 0, lag=None):
        session = self.session
        for step in range(self.step, self.step + steps):
            self.step = step
            is_due = session.is_due(step)
            self.now += self.step_seconds + pause(step)
            if is_due:
                self.now += self.sample_seconds
                self.spent += self.sample_seconds
                self.sampled.append(step)
                logs.sample(session, step).commit()
            session.rates(step, {"all": rate(step)})
            value = float(loss(step))
            if lag is not None:
                value = Pending(lambda step=step: self.step > step + lag, lambda v=value: v)
            session.loss(step, value)
            session.end_step(step)
        self.step += 1
        return self

    @property
    def extra(self):
        return sorted(set(self.sampled) - set(USUAL))


@pytest.fixture
def run(monkeypatch):
    return lambda **options: Run(monkeypatch, **{"ignore": "loss-spike"} | options)


class TestBursts:
    def test_a_calm_run_has_the_usual_steps(self, run):
        assert run().train(1_001).sampled == USUAL[:18]

    def test_a_spike_in_the_loss(self, run):
        assert run().train(400, spiky(220)).extra == [223, 224, 225, 227, 239, 287]

    def test_a_spike_does_not_hide_the_next(self, run):
        assert run().train(700, spiky(220, 520)).extra[6:] == [523, 524, 525, 527, 539, 587]

    @pytest.mark.parametrize("lag", [0, 1, 2])
    def test_a_loss_on_a_device_gives_the_same_steps(self, run, lag):
        assert run().train(400, spiky(220), lag=lag).extra == [223, 224, 225, 227, 239, 287]

    def test_a_device_that_is_far_behind_is_not_waited_for(self, run):
        assert run().train(400, spiky(220), lag=9).extra[0] == 230

    def test_a_jump_in_the_rate(self, run):
        done = run().train(400, rate=lambda step: 1 if 220 <= step < 223 else 0.1)
        assert done.extra == [221, 222, 223, 225, 237, 285]

    @pytest.mark.parametrize(
        "rate", [lambda n: 1e-8 + min(n / 300, 1), lambda n: 0.1 ** (n // 110), lambda n: 0.0]
    )
    def test_not_a_warm_up_or_a_decay(self, run, rate):
        assert run().train(400, rate=rate).extra == []

    def test_a_norm_that_the_user_logs(self, run):
        done = run()
        for step in range(300):
            done.train(1).session.log(step, {"train/grad_norm": 30.0 if step == 220 else 1.0})
        assert done.extra[0] == 223

    def test_every_gets_none(self, run):
        assert run(every=100).train(400, spiky(220)).sampled == [0, 100, 200, 300]

    def test_they_are_bounded(self, run):
        def loss(step):
            return calm(step) + (step % 100 == 10) * 4 ** (step // 100)

        assert len(run().train(1_900, loss).extra) == 5 * 6

    def test_dear_ones_are_cut_to_an_openings_worth(self, run):
        done = run(sample_seconds=0.5).train(3_000, spiky(1_120, 2_120, 2_720))
        assert len(done.extra) == len(OPENING)


class TestOpenings:
    def test_a_change_starts_another(self, run):
        done = run().train(130)
        done.session.training_changed(130)
        assert done.train(100).extra == [130 + each for each in OPENING]

    def test_not_with_every(self, run):
        done = run(every=100).train(130)
        done.session.training_changed(130)
        assert done.train(100).sampled == [0, 100, 200]

    def test_they_are_bounded(self, run):
        done = run()
        for _ in range(30):
            done.train(100).session.training_changed(done.step + 1)
        assert len(done.extra) == 12 * len(OPENING)


class TestBudget:
    @pytest.mark.parametrize(("steps_worth", "share"), [(4, 0.01), (20, 0.01), (20, 0.05)])
    def test_a_long_run_keeps_to_it(self, run, capsys, steps_worth, share):
        done = run(sample_seconds=steps_worth * 0.01, budget=share).train(60_000)
        assert share / 8 < done.spent / done.now < share
        assert done.sampled[: len(OPENING)] == list(OPENING)
        assert done.extra == []
        assert capsys.readouterr().err.count("To stay within") == 1

    def test_it_says_what_it_has_measured(self, run, capsys):
        done = run(step_seconds=0.02, sample_seconds=0.032).train(1_001)
        assert done.sampled[len(OPENING) :] == [1_000]
        told = capsys.readouterr().err
        assert "a sample takes 0.032 s, as long as 1.6 steps. To stay within 1% " in told
        assert "every 1,000th step" in told

    def test_samples_are_fewer_until_the_opening_is_made_up_for(self, run):
        # Eleven samples cost 17.6 steps, over 0.5% of 3,000. Twelve are under 0.5% of 4,000.
        done = run(step_seconds=0.02, sample_seconds=0.032).train(5_001)
        assert done.sampled[len(OPENING) :] == [1_000, 2_000, 3_000, 4_000, 4_500, 5_000]

    def test_a_run_that_ends_before_a_step_is_left_out_hears_nothing(self, run, capsys):
        run(sample_seconds=0.032).train(90)
        assert "To stay within" not in capsys.readouterr().err

    @pytest.mark.parametrize(
        "options",
        [
            {"step_seconds": 0.0001, "sample_seconds": 0.01},
            {"step_seconds": 1, "sample_seconds": 0.4},
            {"sample_seconds": 1, "budget": None},
        ],
    )
    def test_not_thinned(self, run, options):
        assert run(**options).train(1_001).sampled == USUAL[:18]

    def test_every_is_obeyed(self, run):
        assert run(sample_seconds=1, every=50).train(300).sampled == list(range(0, 300, 50))

    def test_compilation_does_not_count(self, run):
        assert run().train(1_001, pause=lambda step: 60 * (step < 2)).sampled == USUAL[:18]

    def test_nor_does_a_slow_start(self, run):
        assert run().train(1_001, pause=lambda step: 0.5 * (step < 10)).sampled == USUAL[:18]

    def test_a_busy_machine_thins_no_small_run(self, run):
        assert run(sample_seconds=0.05, load=8).train(1_001).sampled == USUAL[:18]

    def test_waiting_for_a_device_counts_in_a_large_one(self, run, monkeypatch):
        monkeypatch.setattr(budget, "_FEW_VALUES", 100)
        assert run(sample_seconds=0.04, load=8).train(2_001).sampled == [*OPENING, 2_000]

    def test_nor_does_a_validation_before_each_sample(self, run):
        done = run().train(1_001, pause=lambda step: 5 * (step % 100 == 0))
        assert done.sampled == USUAL[:18]

    def test_slower_steps_afford_more_samples_again(self, run):
        done = run(step_seconds=0.02, sample_seconds=0.032).train(2_001)
        done.step_seconds = 1
        assert done.train(2_500).sampled[-3:] == [4_300, 4_400, 4_500]

    @pytest.mark.parametrize("value", [0, -0.1, 1.5, float("nan"), "1%", True])
    def test_a_wrong_one_raises(self, value):
        with pytest.raises((ValueError, TypeError), match=r"above 0 and at most 1.*or None"):
            Options.parse({"budget": value})


class TestCurves:
    def test_a_rate_is_charted_where_it_changes(self, run):
        done = run(every=1000).train(50, rate=lambda step: 1 if 20 <= step < 23 else 0.5)
        done.session.finish()
        chart = layerboard.read("run").scalars["layerboard/learning_rate"]
        assert (list(chart.steps), list(chart.values)) == ([19, 20, 22, 23], [0.5, 1, 1, 0.5])

    def test_a_late_loss_keeps_its_place_among_the_users_values(self, run):
        done = run(every=10)
        for step in range(25):
            done.train(1, lag=4).session.log(step, {"rank": float(step)})
        done.session.finish()
        scalars = layerboard.read("run").scalars
        assert list(scalars["rank"].values) == list(range(25))
        expected = calm(np.arange(25))
        np.testing.assert_allclose(scalars["layerboard/loss"].values, expected, rtol=1e-6)
