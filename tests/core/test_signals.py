"""The numbers of every step reach the rules, and are the same ones live and on reading."""

import numpy as np
import pytest

import layerboard
from layerboard.diagnosis.rules import BY_NAME
from tests.core import logs


@pytest.fixture
def seen(monkeypatch):
    """What a rule is given: by sampled step, the loss, the signal `entropy` and the loss's fact."""
    given = {}

    def note(now, past):
        loss, entropy = (now.signal(name).tolist() for name in ("loss", "entropy"))
        given[now.step] = loss, entropy, now.facts.loss

    monkeypatch.setattr(BY_NAME["saturation"].checks[0], "judge", note)
    return given


def train(steps, scalars_at, skipped=()):
    session = logs.started(steps[0], every=4)
    for step in steps:
        if session.is_due(step):
            logs.sample(session, step).commit(skipped=step in skipped)
        session.log(step, scalars_at(step))
        session.signal("entropy", step, step / 3)
        session.end_step(step)
    session.finish()


def same_on_reading(seen):
    live = dict(seen)
    seen.clear()
    run = layerboard.read("run")
    assert (seen, run.skipped) == (live, [])
    return run


def joined(seen, column):
    return [point for step in sorted(seen) for point in seen[step][column]]


@pytest.mark.parametrize("name", ["loss", "total_loss", "train/loss", "Loss/train"])
def test_the_training_loss_is_a_signal_whatever_its_name(seen, name):
    train(range(9), lambda step: {"kl_loss": 5.0, name: 1 / (step + 3), "val_loss": 7.0})
    assert joined(seen, 0) == [(step, 1 / (step + 3)) for step in range(8)]
    assert seen[8][2] == 0.1
    same_on_reading(seen)


def test_a_signal_is_exact_and_makes_no_chart(seen):
    train(range(9), lambda step: {})
    assert joined(seen, 1) == [(step, step / 3) for step in range(8)]
    assert "entropy" not in same_on_reading(seen).scalars


def test_those_of_a_skipped_step_come_with_the_next(seen):
    train(range(9), lambda step: {"loss": np.float32(step)}, skipped=[4])
    assert 4 not in seen
    assert joined(seen, 0) == [(step, step) for step in range(8)]
    same_on_reading(seen)


def test_those_that_a_resume_replaces_are_gone(seen):
    train(range(13), lambda step: {"loss": 1.0})
    seen.clear()
    train(range(5, 13), lambda step: {"loss": 0.5})
    assert joined(seen, 0) == [*((n, 1.0) for n in range(4)), *((n, 0.5) for n in range(5, 12))]
    same_on_reading(seen)


def test_the_users_loss_takes_over_when_the_adapters_own_stops():
    session = logs.started(every=5)
    for step in range(21):
        if session.is_due(step):
            logs.sample(session, step).commit()
        if step < 3:
            session.loss(step, 9.0)
        session.log(step, {"loss": float(step)})
    session.finish()
    assert layerboard.read("run")._tables[-1].facts.loss == 19
