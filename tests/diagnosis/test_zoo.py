"""The quick part of the zoo: real training, cut short where the fault shows early."""

import json
from dataclasses import asdict, replace
from pathlib import Path

import pytest

from benchmarks.zoo import __main__ as zoo
from benchmarks.zoo.case import Fault, is_right
from benchmarks.zoo.torch_cases import HELD_OUT, TUNING
from layerboard import Finding
from tests.diagnosis.helpers import recorded

CASES = TUNING | HELD_OUT
HEALTHY = {
    "mlp-dropout": 101,
    "mlp-bias-before-norm": 101,
    "mlp-frozen": 101,
    "mlp-converged": 801,
    "mlp-tanh-converged": 401,
    "mlp-large-targets": 201,
    "mlp-zero-head": 301,
    "mlp-batch-of-one": 101,
    "mlp-loss-scaler": 101,
    "mlp-bfloat16-weights": 65,
    "resnet-zero-gain": 65,
    "lstm": 65,
    "transformer": 65,
    "transformer-layer-scale": 65,
    "sparse-embedding": 65,
    "mixture": 201,
}
BROKEN = {
    "missing-value": 140,
    "root-of-zero": 3,
    "log-of-zero": 3,
    "large-init": 17,
    "large-recurrence": 17,
    "deep-sigmoid": 65,
    "small-init": 65,
    "negative-bias": 65,
    "negative-bias-cnn": 17,
    "negative-bias-transformer": 17,
    "raw-inputs-tanh": 17,
    "large-sigmoid": 17,
    "adam-0.3": 101,
    "sgd-20": 65,
    "adam-1e-7": 65,
    "slow-group": 65,
    "clipped-to-nothing": 65,
    "nan-checkpoint": 2,
    "detached": 65,
    "rounded": 17,
    "head-left-out": 65,
    "constant-init": 17,
    "zero-init": 17,
    "float16-unscaled": 17,
    "bfloat16-small-steps": 65,
    "growing-logits": 201,
    "rate-glitch": 251,
    "large-queries": 3,
    "biased-router": 33,
    "stuck-router": 33,
}


def outcome_of(name, steps):
    recipe = replace(CASES[name], steps=steps)
    return recorded(lambda: recipe.train(0, logdir="run", strict=True))


@pytest.mark.parametrize(("name", "steps"), HEALTHY.items())
def test_a_healthy_run_gets_no_finding(name, steps):
    assert CASES[name].fault is None
    outcome = outcome_of(name, steps)
    assert outcome.findings == outcome.warnings == []


@pytest.mark.parametrize(("name", "steps"), BROKEN.items())
def test_one_fault_is_one_finding_and_one_warning(name, steps):
    outcome, fault = outcome_of(name, steps), CASES[name].fault
    assert is_right(fault, outcome.findings), outcome.summary
    (finding,) = outcome.findings
    assert finding.severity == ("error" if fault.rule == "non-finite" else "warning")
    assert finding.cleared_step is None
    assert any(name.startswith("expected") for name in finding.evidence)
    assert finding.advice
    json.dumps(asdict(finding), allow_nan=False)
    (warning,) = outcome.warnings
    assert f"{fault.rule} in {finding.label} at step {finding.step}" in warning


def test_a_rate_that_stays_too_high_is_named_at_once_and_its_spike_later():
    found = outcome_of("rate-leaps", 221).findings
    assert [each.rule for each in found] == ["loss-spike", "updates-too-large"]
    assert found[1].step < 160


def test_scoring_is_strict():
    dead = Finding("dead-units", "warning", "fc1", 2, {}, "")
    cleared = replace(dead, severity="info", cleared_step=8)
    assert is_right(Fault("dead-units", "fc1"), [dead])
    assert not is_right(Fault("dead-units", "fc0"), [dead])
    assert not is_right(Fault("saturation"), [dead, replace(dead, rule="saturation")])
    assert not is_right(Fault("dead-units"), [cleared])
    assert not is_right(None, [cleared])


def test_the_zoo_trains_once_and_scores_from_the_logs(capsys):
    arguments = ("torch", "tuning", 0, "torch/detached", Path("zoo"))
    zoo.train(*arguments)
    zoo.train(*arguments)
    assert len(list(Path("zoo").rglob("*tfevents*"))) == 1
    assert zoo.score(Path("zoo"), "*") == 0
    assert "right first finding: 1 of 1" in capsys.readouterr().out
