"""`loss-spike`, on curves of known shape."""

import numpy as np
import pytest

import layerboard
from layerboard.model.setup import DATA
from tests.core import logs

pytestmark = pytest.mark.filterwarnings("ignore::layerboard.LayerboardWarning")

STEPS = np.arange(600)
NOISE = np.random.default_rng(0).normal(size=600)
CALM = 1 + 2 * 0.97**STEPS + 0.02 * NOISE
FLAT = np.ones(600)


def raised(curve, start, stop, by):
    return curve + by * ((start <= STEPS) & (stop > STEPS))


def findings(*curves, **options):
    return [each for each in all_findings(*curves, **options) if each.rule == "loss-spike"]


def all_findings(loss, rate=FLAT, norm=FLAT, output=FLAT, inputs=FLAT, gan=False, **options):
    session, values = logs.started(**options), logs.weights_at(0)
    for step in range(len(loss)):
        if session.is_due(step):
            sample = session.sample(step)
            sample.add("data", (DATA, "inputs"), values * inputs[step % 600])
            sample.add("activations", ("a", 0), values, unit_axis=-1)
            sample.add(
                "activations", ("b", 0), np.tile(values, (4, 1)) * output[step % 600], unit_axis=-1
            )
            sample.facts.has_other_optimizers = gan
            sample.commit()
        session.rates(step, {"all": float(rate[step % 600])})
        session.log(step, {"loss": float(loss[step]), "grad_norm": float(norm[step % 600])})
        session.end_step(step)
    logs.sample(session, len(loss), final=True).commit()
    session.finish()
    assert layerboard.read(session.logdir).findings == session.findings
    return session.findings


@pytest.mark.parametrize("every", [None, 100])
def test_the_rate_moved_first_and_the_loss_stays_high(every):
    (found,) = findings(raised(CALM, 241, 600, 1.0), raised(FLAT, 240, 243, 99), every=every)
    assert (found.severity, found.since_step, found.cleared_step) == ("warning", 241, None)
    assert "learning rate moved first, from 1 to 100 at step 240" in found.message
    assert "the loss is still 2." in found.message


def test_one_that_passes_is_info():
    (found,) = findings(raised(CALM, 241, 250, 3.0), raised(FLAT, 240, 243, 99))
    assert (found.severity, found.since_step, found.cleared_step) == ("info", 241, None)
    assert "recovered by step 250" in found.message


@pytest.mark.parametrize("every", [None, 100])
@pytest.mark.parametrize("recovers_at", [250, 290, 350, 600])
def test_a_rate_that_leaves_dead_units_is_their_cause(every, recovers_at):
    loss, rate = raised(CALM, 241, recovers_at, 3.0), raised(FLAT, 240, 243, 99)
    announced = []
    output = raised(FLAT, 241, 600, -1)
    (found,) = all_findings(loss, rate, output=output, every=every, on_finding=announced.append)
    assert (found.rule, found.severity, found.since_step) == ("loss-spike", "warning", 241)
    assert found.evidence["consequences"] == ["dead-units"]
    assert [each.rule for each in announced if each.severity == "warning"] == ["loss-spike"]


@pytest.mark.parametrize("dead_from", [0, 310])
def test_units_that_die_before_or_after_a_spike_are_not_blamed_on_it(dead_from):
    loss, rate = raised(CALM, 241, 250, 3.0), raised(FLAT, 240, 243, 99)
    found = all_findings(loss, rate, output=raised(FLAT, dead_from, 600, -1))
    expected = [("dead-units", "warning"), ("loss-spike", "info")]
    assert [(each.rule, each.severity) for each in found] == expected


def test_a_late_recovery_clears_the_warning():
    (found,) = findings(raised(CALM, 241, 350, 3.0))
    assert (found.severity, found.step) == ("info", 308)
    assert 350 <= found.cleared_step < 358
    assert "had recovered" in found.message


def test_a_layer_is_compared_with_its_last_calm_sample():
    (found,) = findings(
        raised(CALM, 241, 600, 3.0),
        norm=raised(FLAT, 237, 245, 9),
        output=raised(FLAT, 238, 600, 4),
    )
    assert (found.layer, found.evidence["moved_first"]) == ("b", "layers")
    assert "norm rose first, from 1 to 10 at step 237" in found.message
    assert "at step 200 and" in found.message


@pytest.mark.parametrize(
    ("by", "stop", "severity"), [(0.8, 260, "info"), (0.8, 600, "info"), (3.3, 600, "warning")]
)
def test_a_language_model_far_below_its_first_loss(by, stop, severity):
    loss = 2.2 + 8.6 * np.exp(-STEPS / 15) + 0.02 * NOISE
    loss = np.concatenate([loss, raised(2.2 + 0.02 * NOISE, 241, stop, by)])
    assert [(each.since_step, each.severity) for each in findings(loss)] == [(841, severity)]


@pytest.mark.parametrize("rates", [[0] * 10 + [100], 2.0 ** np.arange(-4, 7), 1.4 ** np.arange(11)])
def test_a_rate_that_rises_from_zero_or_over_some_steps(rates):
    rate = FLAT.copy()
    rate[230:241] = rates
    (found,) = findings(raised(CALM, 241, 600, 0.5), rate)
    assert (found.severity, found.evidence["moved_first"]) == ("warning", "rate")


def test_tasks_that_take_turns_warn_at_most_once():
    steps, announced = np.arange(1280), []
    loss = np.where(steps // 100 % 2, 0.5, 2.3) + 0.02 * np.resize(NOISE, 1280)
    assert {each.severity for each in findings(loss, on_finding=announced.append)} == {"info"}
    assert sum(each.severity == "warning" for each in announced) == 1


def test_inputs_that_change():
    (found,) = findings(raised(CALM, 241, 600, 3.0), inputs=raised(FLAT, 241, 600, 254))
    assert found.evidence["moved_first"] == "data"
    assert "(data)/inputs" in found.message


def test_one_bad_batch():
    (found,) = findings(raised(CALM, 241, 242, 50.0))
    assert (found.severity, found.evidence["moved_first"]) == ("info", "data")


def test_a_hard_batch_is_compared_with_the_first_loss_of_a_quick_learner():
    assert findings(raised(0.01 + 0.1**STEPS, 241, 242, 0.9)) == []


def test_one_at_the_very_end():
    (found,) = findings(raised(CALM, 580, 600, 5.0))
    assert (found.severity, found.since_step, found.step) == ("warning", 580, 600)


def test_harmless_ones_leave_room_for_a_harmful_one():
    loss = np.concatenate([CALM, 1 + 0.02 * NOISE])
    loss[150:1000:100] = 50
    loss[1050:] = 5
    assert [each.severity for each in findings(loss)] == ["warning", "info", "info", "info"]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kind", ["exponential", "lognormal", "rare", "signed"])
def test_noise_is_silent(kind, seed):
    rng, trend = np.random.default_rng(seed), 2.3 * 0.995 ** np.arange(3000) + 0.01
    loss = {
        "exponential": trend * rng.exponential(size=3000),
        "lognormal": trend * rng.lognormal(-0.5, 1, 3000),
        "rare": trend + (rng.random(3000) < 0.005) * rng.uniform(0, 2, 3000),
        "signed": rng.standard_t(2, 3000) - 1,
    }[kind]
    assert findings(loss) == []


def test_a_warm_restart_is_silent():
    rate = 1.001 + np.cos(np.pi * (STEPS % 200) / 200)
    assert findings(raised(CALM, 401, 480, 0.5), rate) == []


def test_networks_that_take_turns_may_swing():
    assert findings(raised(CALM, 241, 600, 2.0), gan=True) == []
