"""Samples that a rule asks for when it suspects something."""

import numpy as np
import pytest

import layerboard
from benchmarks.zoo.torch_models import mlp
from layerboard.model.layers import Layer, Parameter
from layerboard.session.options import Options
from layerboard.session.ranks import Ranks
from layerboard.session.session import Session
from tests.diagnosis.helpers import kill, recorded, seeded, train

OPENING = [0, 1, 2, 4, 8, 16, 32, 64]


class Shared(Ranks):
    """Rank 0 of a job whose other ranks have a copy of the model, or else a shard of it."""

    is_alone = False

    def __init__(self, has_whole_model):
        self.can_sample_alone = lambda: has_whole_model


def run(steps, is_dead, rests=lambda step: False, ranks=None, ahead=1, **options):
    """The findings, and the steps after the opening that were sampled. It plans `ahead` steps."""
    session = Session(Options.parse({"logdir": "run", "strict": True} | options), "none", ranks)
    kernel, random = (Parameter("kernel", (8, 8), "float32"),), np.random.default_rng(0)

    def training():
        session.start(0)
        relu = Layer("fc", "Dense", "dense", "relu", parameters=kernel)
        session.describe([relu, Layer("expert", "Dense", "dense", parameters=kernel)])
        for first in range(0, steps, ahead):
            for step in [each for each in range(first, first + ahead) if session.is_due(each)]:
                sample, values = session.sample(step), random.normal(size=(32, 64))
                sample.add("activations", ("fc", 0), values.clip(0) * (not is_dead(step)), -1)
                sample.add("gradients", ("expert", "kernel"), None if rests(step) else values)
                sample.commit()
                session.end_step(step)
        session.finish()
        return session.findings

    findings = recorded(training).findings
    sampled = layerboard.read("run").stats["fc/activations"].steps.tolist()
    return findings, [step for step in sampled if step not in OPENING]


def test_a_layer_that_dies_is_seen_in_a_burst_and_confirmed_forty_steps_later():
    model = seeded(mlp)
    (finding,) = train(model, 301, at={90: kill(model.fc1)}).findings
    assert (finding.rule, finding.since_step, finding.step) == ("dead-units", 93, 134)
    assert "loss-spike" in finding.evidence["consequences"]


@pytest.mark.parametrize(
    "options",
    [
        {"every": 100},
        {"ignore": "dead-units"},
        {"ignore": "dead-units:fc"},
        {"ranks": Shared(has_whole_model=False)},
        {"ranks": Shared(has_whole_model=True), "on_finding": print},
    ],
)
def test_where_there_is_no_follow_up(options):
    assert run(301, lambda step: step >= 100, **options)[1] == [100, 200, 300]


def test_rank_zero_follows_up_by_itself_if_it_can():
    _, sampled = run(201, lambda step: step >= 100, ranks=Shared(has_whole_model=True))
    assert sampled == [100, 125, 150, 200]


def test_a_follow_up_comes_after_the_steps_that_were_planned_already():
    (finding,), sampled = run(240, lambda step: step >= 100, ahead=80)
    assert (sampled, finding.step) == ([100, 160, 200], 200)


def test_what_passes_within_fifty_steps_is_not_reported():
    assert run(301, lambda step: 100 <= step < 150) == ([], [100, 125, 150, 200, 300])


def test_follow_ups_are_bounded():
    findings, sampled = run(2601, lambda step: step > 0 and step % 100 == 0)
    assert (findings, sum(step % 100 > 0 for step in sampled)) == ([], 24)


def test_a_follow_up_does_not_hasten_a_rule_that_did_not_ask():
    findings, sampled = run(501, lambda step: step >= 200, rests=lambda step: 200 <= step <= 400)
    assert sampled == [100, 200, 225, 250, 300, 400, 500]
    assert [each.rule for each in findings] == ["dead-units"]
